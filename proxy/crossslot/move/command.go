package move

import (
	"strings"
	"time"

	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/internal/temporarykeys"
	"github.com/slotwise/slotwise/proxy/crossslot"
	"github.com/slotwise/slotwise/proxy/crossslot/keylease"
	"github.com/slotwise/slotwise/proxy/crossslot/nodeclock"
	"github.com/slotwise/slotwise/proxy/crossslot/pop"
	"github.com/slotwise/slotwise/proxy/memory"
	"github.com/slotwise/slotwise/proxy/task"
)

var (
	syntaxErrorReply = resp.Error(resp.SyntaxErrorText)
	noSuchKeyReply   = resp.Error("ERR no such key")
	wrongTypeReply   = resp.Error("WRONGTYPE Operation against a key holding the wrong kind of value")
)

// AcquireLease is keylease.Manager.Acquire for the user of t.
type AcquireLease func(t *task.Task, storedKeys [][]byte) (lease *keylease.Lease, failure []byte)

// Mover serves the moves of one worker.
type Mover struct {
	scheduler    *task.Scheduler
	acquireLease AcquireLease
	maxValueSize int
	clocks       *nodeclock.Clocks
}

// NewMover returns a Mover that refuses values which do not fit into budget.
func NewMover(scheduler *task.Scheduler, clocks *nodeclock.Clocks, acquireLease AcquireLease, budget *memory.Budget) *Mover {
	return &Mover{scheduler: scheduler, acquireLease: acquireLease, maxValueSize: getMaxValueSize(budget), clocks: clocks}
}

// getMaxValueSize allows for the copies of a value in the reply, the next command and the connection's buffer.
func getMaxValueSize(budget *memory.Budget) int {
	return max(min(budget.GetMaxRequestSize()/4, maxBulkLength), maxSmallValue+1)
}

// command is a client's move.
type command struct {
	// template lacks the ID and the deadlines, which each attempt chooses.
	template record
	// member has the one argument of a setMember, or the value that a listElement must have, if any.
	member [][]byte
	// successReply is nil if the reply is the value. absentReply is for a source without the value.
	successReply, absentReply []byte
	// hasBlocked: the client has waited for the source, and continues to if that is not a list.
	hasBlocked bool
	// awaitAdmission yields until the user is authorized and the lease is held, and otherwise returns the error reply.
	awaitAdmission func() (failure []byte)
}

// parseCommand returns false for a syntax error. database is the nodes' database of both keys.
func parseCommand(name string, args [][]byte, database int) (c command, ok bool) {
	r := &c.template
	r.Source, r.Destination = endpoint{Key: args[1], Database: database}, endpoint{Key: args[2], Database: database}
	switch name {
	case "rename":
		r.Kind, c.successReply, c.absentReply = wholeKey, resp.OKReply, noSuchKeyReply
	case "renamenx":
		r.Kind, r.KeepsDestination, c.successReply, c.absentReply = wholeKey, true, resp.Integer(1), noSuchKeyReply
	case "move": // which package keymap has given the arguments of RENAMENX
		r.Kind, r.KeepsDestination, c.successReply, c.absentReply = wholeKey, true, resp.Integer(1), resp.Integer(0)
	case "smove":
		r.Kind, c.member, c.successReply, c.absentReply = setMember, args[3:], resp.Integer(1), resp.Integer(0)
	case "rpoplpush", "brpoplpush":
		r.Kind, r.Source.Side, r.Destination.Side = listElement, "RIGHT", "LEFT"
	default:
		r.Kind, r.Source.Side, r.Destination.Side = listElement, parseSide(args[3]), parseSide(args[4])
	}
	return c, r.Kind != listElement || isSide(r.Source.Side) && isSide(r.Destination.Side)
}

func parseSide(arg []byte) string {
	for _, side := range []string{"left", "right"} {
		if resp.IsKeyword(arg, side) {
			return strings.ToUpper(side)
		}
	}
	return ""
}

// Serve returns the reply to the RENAME, RENAMENX, MOVE, SMOVE, LMOVE or RPOPLPUSH in e, whose keys are in the nodes' database.
func (m *Mover) Serve(e *crossslot.Executor, database int) []byte {
	c, ok := parseCommand(e.Command.Name, e.Args, database)
	if !ok {
		return rejectArguments(e, syntaxErrorReply)
	}
	if reply := m.runCommand(e, &c); reply != nil {
		return reply
	}
	return e.Protocol.Null()
}

// ServeBlocking is Serve for BLMOVE and BRPOPLPUSH, which wait for the source in pops.
func (m *Mover) ServeBlocking(e *crossslot.Executor, database int, pops *pop.Service) []byte {
	c, ok := parseCommand(e.Command.Name, e.Args, database)
	if !ok {
		return rejectArguments(e, syntaxErrorReply)
	}
	deadline, errorReply := pop.ParseTimeout(e, e.Args[len(e.Args)-1])
	if errorReply != nil {
		return rejectArguments(e, errorReply)
	}
	undo := func(e *crossslot.Executor, reply []byte) {
		reverse := command{template: c.template, member: [][]byte{resp.Text(reply)}, awaitAdmission: func() []byte { return nil }}
		reverse.template.Source, reverse.template.Destination = c.template.Destination, c.template.Source
		reverse.absentReply = resp.Error("ERR the element is no longer at the end of the destination")
		pops.CheckUndoReply(e, c.template.Source.Key, m.retryAttempts(e, &reverse))
	}
	return pops.BlockWithUndo(e, pop.Wait{Keys: e.Args[1:2], Kind: pop.Lists, Deadline: deadline}, undo, func(readyIndexes []int) []byte {
		c.hasBlocked = readyIndexes != nil
		return m.runCommand(e, &c)
	})
}

// rejectArguments returns errorReply, unless the user may not run the command, which a server checks first.
func rejectArguments(e *crossslot.Executor, errorReply []byte) []byte {
	if denial := e.Authorize(); denial != nil {
		return denial
	}
	return errorReply
}

// runCommand returns the reply to c, or nil if its source list is empty.
func (m *Mover) runCommand(e *crossslot.Executor, c *command) []byte {
	authorize := e.Authorize
	if e.Command.Name == "move" { // the probe of Authorize would be a RENAMENX
		if denial := authorizeMove(e, c.template.Source.Database); denial != nil {
			return denial
		}
		authorize = func() []byte { return nil }
	} else {
		e.StartAuthorization()
	}
	var lease *keylease.Lease
	var leaseFailure []byte
	awaitLease := func() {}
	if names := c.listLeasedNames(); names != nil {
		awaitLease = e.Fork(func(t *task.Task) { lease, leaseFailure = m.acquireLease(t, names) })
	}
	defer func() {
		if awaitLease(); lease != nil {
			lease.Release()
		}
	}()
	c.awaitAdmission = func() []byte {
		if denial := authorize(); denial != nil {
			return denial
		}
		awaitLease()
		return leaseFailure
	}
	if c.template.KeepsDestination { // the result of Prepare must still hold at Deliver
		if failure := c.awaitAdmission(); failure != nil {
			return failure
		}
	}
	return m.retryAttempts(e, c)
}

// listLeasedNames returns the names that c leases from Take to Deliver. Otherwise RENAME a b beside RENAME b a would swap
// the keys, and a RENAMENX that loses its destination to another would have removed its source meanwhile. A setMember
// leases only that member of both keys. A listElement leases nothing, so that the workers of a queue run concurrently.
func (c *command) listLeasedNames() [][]byte {
	keys := [][]byte{c.template.Source.Key, c.template.Destination.Key}
	switch c.template.Kind {
	case listElement:
		return nil
	case setMember:
		for i, key := range keys {
			keys[i] = temporarykeys.FormatSlotKey(key, string(key)+":"+string(c.member[0]))
		}
	}
	return keys
}

// retryAttempts runs attempts of c until one has a result, which is that of runCommand.
func (m *Mover) retryAttempts(e *crossslot.Executor, c *command) []byte {
	for delay := time.Duration(0); ; delay = task.PollInterval {
		a := attempt{mover: m, executor: e, command: c, record: c.template}
		reply, retryCause := a.run()
		if retryCause == "" {
			return reply
		}
		if e.Sleep(delay); e.IsExpired() {
			return resp.Errorf("ERR not run: '%s' over several slots was retried for %v: %s", e.Command.Name, e.Routing.WaitTimeout, retryCause)
		}
	}
}

// formatRefusal returns the reply for a result of Reserve, Prepare, Take or Deliver that ends the command.
func (c *command) formatRefusal(name string, result stepResult) []byte {
	switch result.status {
	case statusAbsent:
		return c.absentReply
	case statusWrongType:
		return wrongTypeReply
	case statusExists:
		return resp.Integer(0)
	case statusDenied:
		return formatDenial(name, "it may not run "+string(result.getText())+" on the keys")
	}
	if redisclient.IsDeniedReply(result.failure) {
		return formatDenial(name, string(resp.Text(result.failure)))
	}
	return result.failure
}

func formatDenial(name, cause string) []byte {
	return resp.Errorf("NOPERM '%s' over several slots needs these ACL rules for the proxy's control user: %s (%s)", name, RequiredRules, cause)
}
