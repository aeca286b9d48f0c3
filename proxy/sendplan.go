package proxy

import (
	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/scripts"
	"github.com/slotwise/slotwise/proxy/acl"
	"github.com/slotwise/slotwise/proxy/routing"
	"github.com/slotwise/slotwise/proxy/scriptcall"
	"github.com/slotwise/slotwise/proxy/task"
)

// A node can reject one pipelined command and run the next, after which the first
// cannot be retried in order. This file chooses a form for each request that rules
// that out, without ever putting two of a client's commands in one MULTI:
//
//   - A slot that is migrating away rejects a command only if it names an absent key.
//     Plain commands on one key are therefore rejected alike. Any other write that
//     follows a request in flight carries the guard, so it is rejected if its
//     predecessor was.
//   - A call that has followers carries its script, as EVAL or with SCRIPT LOAD in a
//     MULTI of its own (scriptload.go).
//   - A node that is gaining a slot, or recovering, starts to accept commands at an
//     arbitrary point. So after a sign of change it must accept one request before it
//     is sent a pipeline.
//   - A read needs none of this. If it runs too early, it is repeated.
//
// A request's followers are the later requests of its slot queue that are sent before its reply arrives.

// mayFollow reports whether r may be sent, in some form, behind the requests in flight.
func (q *slotQueue) mayFollow(r *request) bool {
	switch {
	case q.inFlight.isSealed && !q.inFlight.run.continuesSharedLoad():
		return false
	case r.redirect != nil || r.connUse > useReplica || q.client.mustDrop(r):
		return false
	case q.head.isWatch():
		return r.mayFollowWatch(q.conn)
	}
	return q.isTrustedOwner(q.conn.node, r)
}

// isTrustedOwner reports whether r may be pipelined to node n: n has just accepted a request on the slot,
// or nothing suggests that the slot's owner is changing.
func (q *slotQueue) isTrustedOwner(n *routing.Node, r *request) bool {
	return q.acceptedBy == n || r.attemptCount == 0 && (q.client.worker.routing.IsStable() || r.isReadOnly())
}

// needsOrderGuard reports whether r could run although a request in flight is rejected.
func (q *slotQueue) needsOrderGuard(r *request) bool {
	state := &q.inFlight
	if state.count == 0 || r.isReadOnly() {
		return false
	}
	notification := r.getNotification()
	return state.needsGuard || r.coversSlot ||
		state.hasData && notification != commands.NoNotification || state.hasPush && notification == commands.Publish
}

// mayUseOrderGuard reports whether r can be sent in a MULTI of its own, behind the guard.
func (q *slotQueue) mayUseOrderGuard(r *request) bool {
	account := r.session.account
	return !r.noMulti && !r.isUnguarded && account.worker.now >= q.guardsRejectedUntil &&
		!account.permissions.IsGuardCheckDenied() && !account.permissions.IsDenied(acl.OrderGuardKey) && account.permissions.Check(acl.Multi) == acl.Allowed
}

// sendCommand sends a request that is neither a call nor a transaction. Like sendCall and
// sendTransaction, it returns false if the queue must wait.
func (q *slotQueue) sendCommand(r *request, conn *backendConn) bool {
	r.hasOrderGuard = q.needsOrderGuard(r)
	if r.command.Notification == commands.Publish {
		if q.delayPublish() {
			return false
		}
		decision := q.checkShardPublishGuard(r, conn)
		if decision == acl.Unknown {
			return q.waitForPermissions(r)
		}
		r.hasOrderGuard = r.hasOrderGuard || decision == acl.Allowed
	}
	switch {
	case r.hasOrderGuard && !q.mayUseOrderGuard(r):
		return false
	case r.hasOrderGuard:
		q.sendInMulti(r, conn)
	case r.hasHiddenKeys():
		return q.sendWithHiddenKeys(r, conn)
	case r.connUse == useBlocking:
		q.beginRequest(r, conn)
		q.client.blocked.sendAttempt(conn)
	case r.isUnderKeyLease() || r.isCollectionScan():
		q.beginRequest(r, conn)
		conn.sendFrame(r.getFrameFor(conn, r), r)
	default:
		q.beginRequest(r, conn)
		conn.socket.WriteOwned(r.frame) // the request outlives its reply, or the connection
		conn.expectReplies(r, 1)
	}
	q.markSent(conn, false)
	return true
}

// sendWithHiddenKeys is sendCommand for a request that needs the guard, but not for its order.
func (q *slotQueue) sendWithHiddenKeys(r *request, conn *backendConn) bool {
	permissions := r.session.account.permissions
	if multi := permissions.Check(acl.Multi); multi == acl.Unknown {
		return q.waitForPermissions(r)
	} else if multi == acl.Denied || r.noMulti || permissions.IsGuardCheckDenied() {
		r.dropGuard()
	}
	switch {
	case !r.isUnguarded:
		q.sendInMulti(r, conn)
	case !q.hasPreflight(r, conn):
		return q.startPreflight(r, conn)
	default:
		q.beginRequest(r, conn)
		conn.sendFrame(r.frame, r)
	}
	q.markSent(conn, r.isUnguarded)
	return true
}

// maySendGuardedBody reports whether a call can be pipelined without MULTI, as EVAL of its wrapped form. That needs
// the user's permission, a slot that has not rejected a guard lately, and a request that may carry the guard. It
// cannot follow a multiBlock, which a node may reject for reasons of its own.
func (q *slotQueue) maySendGuardedBody(r *request) bool {
	call := &r.script
	return call.Script != nil && !call.HidesExtraKey && !r.isUnguarded && !q.inFlight.hasMulti && q.client.worker.now >= q.guardsRejectedUntil &&
		r.session.account.maySendGuardedBody(call.Script, call.IsReadOnly, call.Kind == scriptcall.EvalSHA)
}

// maySendGuardedBody reports whether the user's calls of script can each carry the body and a
// guard key. Key patterns could deny the guard key of one call and allow that of the next.
func (a *account) maySendGuardedBody(script *scripts.Script, isReadOnly, calledBySHA bool) bool {
	if script.Wrapped == nil || len(script.Wrapped.Body) > maxSmallScript || a.permissions.IsDenied(acl.GuardKey) {
		return false
	}
	mayUseBody := !calledBySHA || a.permissions.CheckEvalAndEvalSHA(isReadOnly) == acl.Allowed
	return a.permissions.Check(acl.AllKeys) == acl.Allowed && mayUseBody
}

// sendCall sends a script or function call in the cheapest form that keeps its order and that the
// user's permissions allow, or starts the preflight that it needs.
func (q *slotQueue) sendCall(r *request, conn *backendConn) bool {
	call, account := &r.script, r.session.account
	r.hasOrderGuard = q.needsOrderGuard(r)
	isPipelined := r.hasOrderGuard || r.queueNext != nil || r.redirect == nil && r.client.expectsLateFollowers(call.Script, conn.node)
	if isPipelined && r.connUse <= useReplica && q.maySendGuardedBody(r) {
		call.load = loadByBody
		q.sendCallWithoutMulti(r, conn, false)
		return true
	}
	if r.hasOrderGuard && !q.mayUseOrderGuard(r) {
		return false
	}
	if call.isFunctionMissing {
		return q.startPreflight(r, conn)
	}
	// If nothing is known about the code, its guard and its errors need a MULTI.
	needsMulti := call.IsOpaque() || r.needsSeparateGuard()
	if needsMulti && !r.isUnguarded {
		if multi := account.permissions.Check(acl.Multi); multi == acl.Unknown {
			return q.waitForPermissions(r)
		} else if multi == acl.Denied || r.noMulti || r.needsGuard() && account.permissions.IsGuardCheckDenied() {
			r.dropGuard()
		}
	} else if r.needsGuard() && account.permissions.IsDenied(acl.GuardKey) {
		r.dropGuard()
	}

	mayMiss := q.chooseScriptLoad(r, conn)
	switch {
	case call.load == loadUndecided:
		return q.waitForPermissions(r)
	case (call.load == loadByControlPlane || r.isUnguarded && r.needsGuard()) && !q.hasPreflight(r, conn):
		return q.startPreflight(r, conn)
	case r.hasOrderGuard, needsMulti && !r.isUnguarded,
		call.load == loadByCommand && !r.noMulti && !r.isUnguarded && !account.permissions.IsGuardCheckDenied() && account.permissions.Check(acl.Multi) == acl.Allowed:
		q.sendInMulti(r, conn)
		q.markSent(conn, mayMiss)
	default:
		q.sendCallWithoutMulti(r, conn, mayMiss || r.isUnguarded)
	}
	return true
}

// sendCallWithoutMulti writes the call r, after SCRIPT LOAD if it needs that. mustSeal is passed to markSent.
func (q *slotQueue) sendCallWithoutMulti(r *request, conn *backendConn, mustSeal bool) {
	if r.script.load == loadByCommand {
		conn.loadScript(&r.script)
		conn.expectReplies(discardReceiver{}, 1)
		mustSeal = true // outside MULTI, a flush can come between the two commands
	}
	q.beginRequest(r, conn)
	r.writeCall(conn, !r.isUnguarded)
	conn.expectReplies(r, 1)
	q.markSent(conn, mustSeal)
}

// sendTransaction loads every script that the transaction calls, since a server runs
// the other commands of a transaction even if one gets NOSCRIPT.
func (q *slotQueue) sendTransaction(exec *request, conn *backendConn) bool {
	if exec.transaction.notification == commands.Publish && q.delayPublish() {
		return false
	}
	if exec.hasOrderGuard = q.needsOrderGuard(exec); exec.hasOrderGuard && !q.mayUseOrderGuard(exec) {
		return false
	}
	if !exec.transaction.chooseScriptLoads() || exec.checkSlotRepair() == acl.Unknown {
		return q.waitForPermissions(exec)
	}
	if exec.session.account.permissions.IsGuardCheckDenied() {
		exec.dropGuard()
	}
	if exec.needsPreflight() && !q.hasPreflight(exec, conn) {
		return q.startPreflight(exec, conn)
	}
	q.sendInMulti(exec, conn)
	q.markSent(conn, false)
	return true
}

// waitForPermissions parks the queue while the user's permissions are being probed. A
// follower is tried again when its predecessors have been answered.
func (q *slotQueue) waitForPermissions(r *request) bool {
	return q.inFlight.count == 0 && q.waitOrFail(r, q.client.worker.now+task.PollInterval, false)
}
