package proxy

import (
	"time"

	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/acl"
	"github.com/slotwise/slotwise/proxy/routing"
	"github.com/slotwise/slotwise/proxy/scriptcall"
)

const (
	maxBackoff = 50 * time.Millisecond
	// immediateRetryCount is the number of retries that are not delayed, since a redirect or reload usually works.
	immediateRetryCount = 2
)

// receiveReply retries or completes a request that was sent outside a multiBlock.
func (r *request) receiveReply(conn *backendConn, reply []byte) {
	if r.connUse == useOversize {
		conn.returnToPool()
	}
	if resp.IsError(reply) {
		err := resp.ParseRetryable(reply)
		if err.IsClusterError() && r.script.IsOpaque() && !conn.isToReplica() {
			r.queue.verifyRejection(r, conn, reply)
			return
		}
		if r.retryIfNotRun(err, conn, reply) || r.retryIfRewriteDenied(reply) {
			return
		}
	}
	r.completeWithReply(conn, reply)
}

// handleConnLoss retries a request that is harmless to repeat, and fails any other with an unknown outcome.
func (r *request) handleConnLoss(conn *backendConn) {
	switch {
	case conn.isToReplica():
		r.retryOnPrimary()
	case r.connUse == useBlocking && (r.isReadOnly() || r.client.isCancelled()), r.isWatch(),
		conn.session.purpose == purposeSharedReads, conn.kind == dedicatedConn && r.connUse == useShared: // the last is a read behind a WATCH
		r.queue.retryLater(r, r.countAttempt())
	default:
		r.queue.acceptedBy = nil
		r.queue.completeRequest(r, conn.worker.routing.ReportUnknownOutcome(conn.node, conn.closeError))
	}
}

// completeWithReply finishes a request with a node's reply, which is verified first if it is a replica's.
func (r *request) completeWithReply(conn *backendConn, reply []byte) {
	switch {
	case conn.isToReplica():
		r.verifyReplicaReply(conn, reply)
	case r.isUnderKeyLease() && r.retryIfFenceFailed(conn, reply):
	default:
		r.acceptReply(conn, reply)
	}
}

// acceptReply finishes a request with a node's reply.
func (r *request) acceptReply(conn *backendConn, reply []byte) {
	elapsed := conn.worker.now - r.sentAt
	conn.node.Series.Observe(elapsed, resp.IsError(reply))
	r.client.recordReply(r.command, conn, elapsed)
	r.observeNodeReply(conn, reply)
	r.recordIfLogged(conn, reply, elapsed)
	if r.script.Kind == scriptcall.FCall && r.queue.inFlight.isSealed && resp.ParseRetryable(reply).Cause != resp.NoFunction {
		conn.node.AddFunction(r.getCallTarget())
	}
	r.queue.completeRequest(r, r.restoreReply(conn, reply, elapsed))
}

// restoreReply converts a node's reply into the client's, undoing the effects of script wrapping and key mapping.
func (r *request) restoreReply(conn *backendConn, reply []byte, elapsed time.Duration) []byte {
	if r.script.IsCall() {
		return r.handleCallReply(conn, reply, elapsed)
	}
	reply = r.restoreCursor(reply)
	if mapper := r.client.worker.keyMapper; r.key.end > 0 && mapper.MayBeRenamed(r.command, r.getKey()) {
		return mapper.RestoreReply(r.command, r.getKey(), reply)
	}
	return reply
}

// recordReply records that a node has run one of the client's commands.
func (c *client) recordReply(command *commands.Command, conn *backendConn, elapsed time.Duration) {
	if conn.kind == sharedConn {
		c.worker.batchDelay.RecordReply(conn.node.RecordLatency(elapsed), c.worker.sharedPendingCount)
	}
	if command.MayWrite() {
		c.writes.Record(c, conn, c.worker.now)
	}
}

// retryIfNotRun leaves a request in its slot queue if the reply is a rejection that
// proves that it did not run, and reports whether it did so.
func (r *request) retryIfNotRun(err resp.RetryableError, conn *backendConn, reply []byte) bool {
	q := r.queue
	if err.Cause == resp.NotRetryable || (err.Cause == resp.Moved || err.Cause == resp.Ask) && q.slot < routing.PubSubSlot && err.Slot != q.slot {
		return false
	}
	if (err.Cause == resp.Ask || err.Cause == resp.TryAgain) && !conn.isToReplica() {
		q.guardsRejectedUntil = conn.worker.now + routing.UnstablePeriod
		if r.hasOrderGuard && !r.needsGuard() { // only the guard key is known to be absent
			conn.worker.routing.HandleError(err, conn.node)
			r.retryAfterError(reply, 0)
			return true
		}
	}
	delay, isUnservable := r.countAttempt(), false
	switch {
	case err.Cause == resp.NoScript:
		if !r.recordNoScript(conn) {
			return false
		}
	case conn.isToReplica():
		r.connUse, delay = useShared, 0
	case err.Cause == resp.NoFunction:
		if r.script.Kind != scriptcall.FCall {
			return false
		}
		r.script.isFunctionMissing, delay = true, 0
		conn.node.ClearFunctions()
	case r.followRedirect(err, conn):
	default:
		r.hasWaited, delay = true, max(delay, time.Millisecond)
		// A redirect to a node that is not known yet, or before ASKING has been probed, holds only briefly.
		isUnservable = err.Cause == resp.TryAgain || err.Cause == resp.Unavailable || err.Cause == resp.Ask && r.checkAskAllowed() == acl.Denied
	}
	if err.Cause == resp.NoScript || err.Cause == resp.NoFunction {
		r.recordMiss(conn, reply)
	}
	r.retryAfterError(reply, delay)
	r.isUnservable = isUnservable
	return true
}

// retryAfterError leaves a request that got the error in reply in its slot queue, to be sent again after delay.
func (r *request) retryAfterError(reply []byte, delay time.Duration) {
	r.reply, r.isUnservable = append(r.reply[:0], reply...), false
	if r.isUnderKeyLease() {
		r.parent.split.keyLease.CountWrite(r.queue.slot, -1)
	}
	r.queue.retryLater(r, delay)
}

// followRedirect updates the routes from a node's cluster error, and reports whether another attempt
// is worth making at once.
func (r *request) followRedirect(err resp.RetryableError, conn *backendConn) bool {
	q, w := r.queue, conn.worker
	target := w.routing.HandleError(err, conn.node)
	switch {
	case err.Cause == resp.Moved && q.slot >= routing.PubSubSlot:
		// The node found a key in arguments that it is going to reject.
		r.redirect = target
	case err.Cause == resp.Moved:
		q.guardsRejectedUntil = 0
	case err.Cause == resp.Ask || err.Cause == resp.TryAgain:
		if err.Cause == resp.TryAgain || r.checkAskAllowed() != acl.Allowed {
			return false
		}
		r.redirect = target
	}
	return target != nil
}

// checkAskAllowed says whether the request can run on a slot's future owner.
// A guarded request cannot: it waits for the slot migration to end.
func (r *request) checkAskAllowed() acl.Decision {
	if r.needsGuard() || r.connUse == useWatch {
		return acl.Denied
	}
	return r.session.account.permissions.Check(acl.Asking)
}

// countAttempt counts an attempt and returns how long to wait before the next.
func (r *request) countAttempt() time.Duration {
	r.attemptCount = min(r.attemptCount+1, immediateRetryCount+8)
	if r.attemptCount <= immediateRetryCount {
		return 0
	}
	return min(time.Millisecond<<(r.attemptCount-immediateRetryCount-1), maxBackoff)
}
