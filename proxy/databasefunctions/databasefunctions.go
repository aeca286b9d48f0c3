// Package databasefunctions gives a function library that is already on the nodes the wrapper functions that calls in emulated
// databases need. A library has none until then, so that calls in database 0 cost nothing more.
package databasefunctions

import (
	"bytes"
	"errors"
	"fmt"
	"slices"

	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/internal/scripts"
	"github.com/slotwise/slotwise/proxy/crossslot/keylease"
	"github.com/slotwise/slotwise/proxy/functionlock"
	"github.com/slotwise/slotwise/proxy/routing"
	"github.com/slotwise/slotwise/proxy/task"
)

// maxAttempts bounds the reads, and the loads, of a library that others keep changing.
const maxAttempts = 16

var (
	listFrame        = resp.Command("FUNCTION", "LIST")
	errKeepsChanging = errors.New("another client changed it during every attempt")
	errLockExpired   = errors.New("the lock on the function libraries has expired; send the call again")
)

// Memory is the memory limit of the process.
type Memory interface {
	GetMaxLibrarySize() int
	RunAnalysis(sourceSize int, analyze func())
}

// Upgrader replaces libraries as the control user, whose session is Session.
type Upgrader struct {
	Session task.Session
	Lock    functionlock.Lock
	Memory  Memory
}

// UpgradeLibrary adds the wrapper functions to the library of function, on each primary that lacks them. It returns nil or an
// error reply.
func (u Upgrader) UpgradeLibrary(t *task.Task, function []byte) (failure []byte) {
	t.RestartTimeout(t.Now())
	return u.Lock.RunLocked(t, func(lease *keylease.Lease) []byte {
		if err := u.upgradePrimaries(t, lease, function); err != nil {
			return resp.Errorf("ERR not run: the library of function %s cannot be prepared for emulated databases: %v", resp.Quote(function), err)
		}
		return nil
	})
}

// upgradePrimaries changes nothing unless every primary answers, since their libraries must stay identical.
func (u Upgrader) upgradePrimaries(t *task.Task, lease *keylease.Lease, function []byte) error {
	if failure := t.AwaitSlotCoverage(); failure != nil {
		return redisclient.ParseError(failure)
	}
	results := t.SendToEach(task.Request{Session: u.Session, Frame: listFrame}, t.GetShardTargets()...)
	if failure := task.FindError(results); failure != nil {
		return redisclient.ParseError(failure)
	}
	var wrapped wrappedLibrary
	for _, result := range results {
		name := findLibrary(result.Reply, function)
		if name == "" || findLibrary(result.Reply, append([]byte(scripts.DatabaseFunctionPrefix), function...)) != "" {
			continue
		}
		if err := u.upgradeNode(t, lease, result.Node, name, &wrapped); err != nil {
			return err
		}
	}
	return nil
}

// findLibrary returns the name of the library that has function in list, a reply to FUNCTION LIST, or "".
func findLibrary(list, function []byte) string {
	for _, library := range resp.Elements(list) {
		if slices.ContainsFunc(resp.Elements(resp.Field(library, "functions")), func(entry []byte) bool {
			return bytes.EqualFold(resp.Text(resp.Field(entry, "name")), function)
		}) {
			return resp.FieldText(library, "library_name")
		}
	}
	return ""
}

// wrappedLibrary is the latest argument and result of wrapLibrary.
type wrappedLibrary struct{ stored, upgraded string }

// upgradeNode replaces the library called name on n. No analysis separates its last read from its load. Servers have no
// conditional FUNCTION LOAD, so if the load has overwritten a change that was made without lease, that is applied again.
func (u Upgrader) upgradeNode(t *task.Task, lease *keylease.Lease, n *routing.Node, name string, wrapped *wrappedLibrary) error {
	for range maxAttempts {
		replies, err := u.sendFrames(t, n, formatReadFrame(name))
		if err == nil {
			err = findError(replies)
		}
		if err != nil {
			return err
		}
		switch stored := findCode(replies[0], name); {
		case stored == "" || scripts.HasDatabaseFunctions(stored):
			return nil
		case stored != wrapped.stored:
			wrapped.stored = stored
			if wrapped.upgraded, err = u.wrapLibrary(t, stored); err != nil {
				return err
			}
		case lease.Confirm(t) != nil:
			return errLockExpired
		default:
			if isReplaced, err := u.replaceLibrary(t, n, name, stored, wrapped.upgraded); isReplaced || err != nil {
				return err
			}
		}
	}
	return errKeepsChanging
}

// replaceLibrary replaces expected, the code of the library called name on n, with code. If the library had other code, it
// restores that and reports false.
func (u Upgrader) replaceLibrary(t *task.Task, n *routing.Node, name, expected, code string) (isReplaced bool, err error) {
	for attempt := range maxAttempts {
		previous, err := u.swapLibrary(t, n, name, code)
		if err != nil || previous == expected || previous == code {
			return attempt == 0, err
		}
		expected, code = code, previous
	}
	return false, errKeepsChanging
}

// swapLibrary sets the code of the library called name on n, and returns its previous code. "" stands for no library. That is
// atomic if the control user may use MULTI. If not, the node runs the two commands without it.
func (u Upgrader) swapLibrary(t *task.Task, n *routing.Node, name, code string) (previous string, err error) {
	change := resp.Command("FUNCTION", "LOAD", "REPLACE", code)
	if code == "" {
		change = resp.Command("FUNCTION", "DELETE", name)
	}
	replies, err := u.sendFrames(t, n, resp.MultiFrame, formatReadFrame(name), change, resp.ExecFrame)
	if err != nil {
		return "", err
	}
	results := replies[1:3]
	if !resp.IsError(replies[0]) {
		if err := findError(replies); err != nil {
			return "", err
		}
		results = resp.Elements(replies[3])
	}
	if err = findError(results); err != nil && !redisclient.HasCode(err, "ERR Library not found") {
		return "", err
	}
	return findCode(results[0], name), nil
}

func formatReadFrame(name string) []byte {
	return resp.Command("FUNCTION", "LIST", "LIBRARYNAME", name, "WITHCODE")
}

// wrapLibrary is scripts.AddDatabaseFunctions within the memory limit, off the event loop.
func (u Upgrader) wrapLibrary(t *task.Task, stored string) (upgraded string, err error) {
	t.RunBlocking(func() {
		source, _ := scripts.UnwrapLibrary(stored)
		if maxSize := u.Memory.GetMaxLibrarySize(); len(source) > maxSize {
			err = fmt.Errorf("it has %d bytes, and the proxy's --max-memory allows %d", len(source), maxSize)
		} else {
			u.Memory.RunAnalysis(len(source), func() { upgraded, err = scripts.AddDatabaseFunctions(stored) })
		}
	})
	t.RestartTimeout(t.Now())
	return upgraded, err
}

// sendFrames sends frames to n at most once.
func (u Upgrader) sendFrames(t *task.Task, n *routing.Node, frames ...[]byte) (replies [][]byte, err error) {
	result := t.SendPipeline(u.Session, n, true, frames...)
	if result.Failure != nil {
		return nil, redisclient.ParseError(result.Failure)
	}
	if result.Replies == nil {
		return nil, errors.New(n.Address + " is no longer a primary; send the call again")
	}
	return result.Replies, nil
}

// findError returns the first error among replies, or nil.
func findError(replies [][]byte) error {
	if index := slices.IndexFunc(replies, resp.IsError); index >= 0 {
		return redisclient.ParseError(replies[index])
	}
	return nil
}

// findCode returns the code of the library called name in list, a reply to FUNCTION LIST WITHCODE, or "".
func findCode(list []byte, name string) string {
	for _, library := range resp.Elements(list) {
		if resp.FieldText(library, "library_name") == name {
			return string(resp.Text(resp.Field(library, "library_code")))
		}
	}
	return ""
}
