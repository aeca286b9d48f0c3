package snapshot

import (
	"slices"

	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/crossslot"
	"github.com/slotwise/slotwise/proxy/task"
)

// probePermission returns the client's reply unless its user may run each of commands, which must have no effect.
// A node checks permissions before it checks slots and arguments.
func probePermission(t *task.Task, commands ...[][]byte) (denial []byte) {
	frames := make([][]byte, len(commands))
	for i, args := range commands {
		frames[i] = resp.AppendArgs(nil, args)
	}
	replies, wasAnswered := t.SendToAny(t.Session, frames...)
	if !wasAnswered {
		return replies[0]
	}
	if index := slices.IndexFunc(replies, crossslot.IsDenied); index >= 0 {
		return replies[index]
	}
	return nil
}

// checkAuthorization returns the client's reply unless its user may run the command.
func (x *execution) checkAuthorization() (denial []byte) {
	if x.command.isAuthorized {
		return nil
	}
	return x.Authorize()
}

// authorizeDiscoveredKeys returns the client's reply if the control user has read a key that the command does not name,
// and that the client's user may not read.
func (x *execution) authorizeDiscoveredKeys() (denial []byte) {
	if !x.command.discoversKeys || !x.usesControlUser[sourceRole] && !x.usesControlUser[destinationRole] {
		return nil
	}
	// One MGET usually decides. Keys of two slots keep the node from running it.
	combinedProbe, keyProbes := [][]byte{[]byte("MGET"), []byte("a"), []byte("b")}, [][][]byte{}
	for _, key := range x.keys.sources {
		combinedProbe, keyProbes = append(combinedProbe, key.name), append(keyProbes, [][]byte{x.Args[0], key.name, invalidOption})
	}
	if len(keyProbes) == 0 || probePermission(x.Task, combinedProbe) == nil {
		return nil
	}
	return probePermission(x.Task, keyProbes...)
}
