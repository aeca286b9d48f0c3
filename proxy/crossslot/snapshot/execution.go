package snapshot

import (
	"math/rand/v2"
	"slices"
	"time"

	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/crossslot"
	"github.com/slotwise/slotwise/proxy/crossslot/keylease"
	"github.com/slotwise/slotwise/proxy/routing"
	"github.com/slotwise/slotwise/proxy/task"
)

const (
	// A command gives up on keys that keep changing after minConflictCount conflicts, which narrow down the cause among a
	// thousand keys, and maxConflictTime. If its attempts are fast, maxConflictCount conflicts and minConflictTime suffice.
	minConflictCount, maxConflictCount = 12, 100
	minConflictTime, maxConflictTime   = 2 * time.Second, 10 * time.Second
	// After minConflictCount conflicts, each retry waits for up to maxConflictDelay.
	maxConflictDelay = 4 * time.Millisecond
	// busyConflictCount is the number of its conflicts from which a destination is written without a watch, if it can be.
	busyConflictCount = 2
	// maxImmediateRedirects is the number of redirects after which a retry waits, in case they form a loop.
	maxImmediateRedirects = 4
	// maxConnLossCount bounds the lost connections of a command, since its own reply may be why a node closes them.
	maxConnLossCount = 4
)

// role says whether steps read sources, or use the connection of the destination. Each may run as another user.
type role uint8

const (
	sourceRole role = iota
	destinationRole
	roleCount
)

// cause is why an attempt has ended early.
type cause uint8

const (
	failed       cause = iota // reply is the client's
	conflicted                // key has changed, or another in its group
	redirected                // the routes have changed
	unavailable               // node cannot serve for now, and reply is its error
	denied                    // reply is NOPERM for a step of role
	disconnected              // the connection to node has closed, and reply is the client's if that keeps happening
	leaseLost                 // reply is the client's if the command has timed out
)

// interruption ends an attempt that has changed nothing.
type interruption struct {
	cause cause
	reply []byte
	node  *routing.Node
	role  role
	key   *trackedKey
}

func newFailure(reply []byte) *interruption { return &interruption{cause: failed, reply: reply} }

// execution is the state of one command over all its attempts.
type execution struct {
	*crossslot.Executor
	server  *Server
	command *command
	keys    keyTable
	usage   usage
	// lease is nil for a read.
	lease *keylease.Lease
	// conns are the claimed connections.
	conns []*connection
	// usesControlUser is indexed by role.
	usesControlUser [roleCount]bool
	// watchDenial is set once the control user too was denied the steps of a read. The client's user then reads without
	// WATCH, and watchDenial is the reply if that fails.
	watchDenial []byte

	// leaveFallback is set while command is a busyDestinationFallback. It restores the original, without a fallback.
	leaveFallback func()

	conflictCount, redirectCount, connLossCount int
	firstConflictAt                             time.Duration
}

func newExecution(s *Server, e *crossslot.Executor, c *command) *execution {
	x := &execution{Executor: e, server: s, command: c, usage: usage{executor: e, budget: s.Memory}}
	for r := range roleCount {
		if record, isKnown := s.findDenial(x.getDenialKey(r), e.Now()); isKnown {
			x.usesControlUser[r], x.watchDenial = record.watchDenial == nil, record.watchDenial
		}
	}
	return x
}

// runCommand makes attempts until one gives the client's reply.
func (x *execution) runCommand() []byte {
	if len(x.command.sources) > maxKeyCount {
		return formatKeyLimitError(x.Command.Name)
	}
	x.keys = newKeyTable(x.command)
	defer x.releaseLease()
	defer x.usage.releaseAll()
	defer x.releaseConns()
	for {
		if failure := x.acquireLease(); failure != nil {
			return failure
		}
		reply, stop := x.runAttempt()
		if stop == nil {
			return reply
		}
		switch failure := x.prepareRetry(stop); {
		case failure == nil:
		case x.leaveFallback != nil && (crossslot.IsDenied(failure) || isSizeError(failure)):
			x.leaveFallback()
		default:
			return failure
		}
	}
}

// acquireLease leases all keys of a command with a destination, unless it has that lease. Watching alone would let
// COPY a c and COPY c a both validate their source before either writes.
func (x *execution) acquireLease() (failure []byte) {
	if d := x.command.destination; d != nil && x.lease == nil {
		x.lease, failure = x.server.Worker.AcquireKeyLease(x.Task, append(slices.Clip(x.command.sources), d.key))
	}
	return failure
}

func (x *execution) releaseLease() {
	if x.lease != nil {
		x.lease.Release()
		x.lease = nil
	}
}

// prepareRetry removes the cause of stop or waits for it to pass. It returns the client's reply if there is no retry.
func (x *execution) prepareRetry(stop *interruption) (failure []byte) {
	switch stop.cause {
	case failed:
		return stop.reply
	case conflicted:
		return x.handleConflict(stop.key)
	case denied:
		return x.handleDenial(stop.role, stop.reply)
	case redirected:
		if x.redirectCount++; x.redirectCount%maxImmediateRedirects != 0 {
			return nil
		}
	case disconnected:
		if x.connLossCount++; x.connLossCount == maxConnLossCount {
			return stop.reply
		}
		return x.awaitCluster(stop.node, nil)
	case leaseLost:
		x.releaseLease()
		if x.IsExpired() {
			return stop.reply
		}
		return x.awaitCluster(stop.node, nil)
	case unavailable:
	}
	return x.awaitCluster(stop.node, stop.reply)
}

// awaitCluster delays the next attempt, after node n has answered lastError, which may be nil.
func (x *execution) awaitCluster(n *routing.Node, lastError []byte) (failure []byte) {
	if x.IsExpired() {
		return x.Routing.FormatTimeout(n, lastError)
	}
	if lastError != nil && resp.HasAnyCode(lastError, "MOVED", "ASK") {
		lastError = nil // a redirect does not mean that the cluster cannot serve the command
	}
	if failure := x.Client.CheckAbandoned(x.Command, n, lastError); failure != nil {
		return failure
	}
	x.Sleep(task.PollInterval)
	x.keys.forgetRedirects()
	return nil
}

func (x *execution) handleConflict(key *trackedKey) (failure []byte) {
	if x.conflictCount++; x.conflictCount == 1 {
		x.firstConflictAt = x.Now()
	}
	if key == x.keys.destination && key.conflictCount >= busyConflictCount && x.command.busyDestinationFallback != nil {
		x.enterFallback()
	}
	if elapsed := x.Now() - x.firstConflictAt; x.IsExpired() ||
		x.conflictCount >= minConflictCount && elapsed >= maxConflictTime || x.conflictCount >= maxConflictCount && elapsed >= minConflictTime {
		if x.watchDenial != nil {
			delete(x.server.denials, x.getDenialKey(sourceRole))
			return x.watchDenial
		}
		return resp.Errorf("ERR not run: key %s kept changing during %d attempts at '%s' over several slots; "+
			"try again, or give the command's keys one hash tag", resp.Quote(x.GetClientName(key.name)), x.conflictCount, x.Command.Name)
	}
	if x.conflictCount >= minConflictCount {
		x.Sleep(rand.N(maxConflictDelay))
	}
	return x.Client.CheckAbandoned(x.Command, key.getNode(x.Routing), nil)
}

// enterFallback switches to the busyDestinationFallback, which needs other permissions and reads each source in full.
func (x *execution) enterFallback() {
	original, usedControlUser := x.command, x.usesControlUser
	x.command, original.busyDestinationFallback = original.busyDestinationFallback, nil
	x.leaveFallback = func() { x.command, x.usesControlUser, x.leaveFallback = original, usedControlUser, nil }
}

// handleDenial makes the control user run the steps of r, if the client's user may run the command itself.
func (x *execution) handleDenial(r role, denial []byte) (failure []byte) {
	if failure := x.checkAuthorization(); failure != nil {
		return failure
	}
	switch {
	case x.watchDenial != nil:
		failure = x.watchDenial
	case !x.usesControlUser[r]:
		x.usesControlUser[r] = true
	case x.command.destination == nil:
		x.usesControlUser[r], x.watchDenial = false, x.FormatStepDenial(denial)
	default:
		failure = x.FormatStepDenial(denial)
	}
	if failure != nil {
		delete(x.server.denials, x.getDenialKey(r)) // either user may be the one who is granted the permission
	} else if x.leaveFallback == nil {
		x.server.recordDenial(x.getDenialKey(r), denialRecord{deniedAt: x.Now(), watchDenial: x.watchDenial})
	}
	return failure
}

func (x *execution) getDenialKey(r role) denialKey {
	return denialKey{session: x.Session, commandName: x.Command.Name, role: r, hasDestination: x.command.destination != nil}
}

// getSession returns the session in which the steps of r run.
func (x *execution) getSession(r role) task.Session {
	sessions := &sessionPair{client: x.Session, control: x.ControlSession}
	if r == destinationRole && x.command.destination.sessions != nil {
		sessions = x.command.destination.sessions
	}
	if x.usesControlUser[r] {
		return sessions.control
	}
	return sessions.client
}

// runStep calls step, on another goroutine if it is slow, has many bytes of replies to parse, or may expand patterns.
func (x *execution) runStep(isSlow bool, step func()) {
	if isSlow || x.command.discoversKeys || x.usage.replySize > maxInlineReplySize {
		x.RunBlocking(step)
	} else {
		step()
	}
}
