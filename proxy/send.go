package proxy

import (
	"time"

	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/routing"
	"github.com/slotwise/slotwise/proxy/task"
)

// sendNext sends, or fails, the first unsent request. It returns false when the
// queue must wait.
func (q *slotQueue) sendNext() bool {
	r, c := q.unsent, q.client
	w, isFollower := c.worker, q.inFlight.count > 0
	if isFollower && !q.mayFollow(r) {
		return false
	}
	if c.mustDrop(r) {
		q.dropRequests("an earlier write that it must follow was dropped")
		return true
	}
	if c.order.mustWait(r) {
		c.order.deferQueue(q)
		return false
	}
	if r.connUse == useBlocking && c.blocked.finishIfOver() {
		return true
	}
	if w.now < q.retryAt {
		return q.waitOrFail(r, q.retryAt, r.isUnservable)
	}

	conn, failure := q.getConn(r)
	switch {
	case isFollower && conn != q.conn, conn == nil && c.lease != nil && c.lease.isBlocked:
		return false
	case failure != nil:
		q.failRequest(r, failure)
		return true
	case conn == nil:
		return q.waitOrFail(r, w.now+task.PollInterval, w.routing.IsUnreachable(w.routing.GetOwner(q.slot)))
	case r.mustAwaitProcess(conn):
		return !isFollower && q.waitOrFail(r, w.now+task.PollInterval, false)
	case r.isUnderKeyLease():
		return q.sendUnderKeyLease(r, conn)
	case r.transaction != nil:
		return q.sendTransaction(r, conn)
	case r.script.IsCall():
		return q.sendCall(r, conn)
	}
	return q.sendCommand(r, conn)
}

// waitOrFail parks the queue until the given time and returns false, or else fails r:
// after the wait timeout, or at once if isUnservable is set and its client has closed.
func (q *slotQueue) waitOrFail(r *request, until time.Duration, isUnservable bool) bool {
	c, w := q.client, q.client.worker
	if isUnservable && c.input.hasEnded {
		q.dropRequests(w.routing.DescribeUnavailability(w.routing.GetOwner(q.slot), r.reply))
		return true
	}
	// A request that spent its wait behind another still gets time to connect.
	isConnecting := !r.hasWaited && r.attemptCount == 0 && w.now-c.timedOutAt < task.PollInterval
	if w.now-max(r.arrivedAt, c.progressedAt) < w.proxy.Limits.WaitTimeout || isConnecting {
		q.parkUntil(until)
		return false
	}
	c.recordTimeout()
	c.recordDroppedWrite(r.command, r.order.sequence)
	q.failRequest(r, w.routing.FormatTimeout(w.routing.GetOwner(q.slot), r.reply))
	return true
}

func (c *client) recordTimeout() {
	c.timedOutAt = c.worker.now
	c.worker.counters.Timeouts++
}

// recordProgress restarts the wait timeout of the client's other requests, if r, which has succeeded, is its oldest.
// After a timeout it does not, so that the rest of a pipeline does not wait for the same shard all over again.
func (c *client) recordProgress(r *request) {
	if (r == c.replies.head || r.parent == c.replies.head) && c.timedOutAt <= r.arrivedAt {
		c.progressedAt = c.worker.now
	}
}

// getConn returns the connection that r should take now, or a reply to fail it with, or
// neither if it must wait.
func (q *slotQueue) getConn(r *request) (conn *backendConn, failure []byte) {
	if r != q.head && q.head.isWatch() {
		return q.conn, nil
	}
	c := q.client
	n := r.redirect
	if !n.IsUsable() {
		r.redirect, n = nil, c.worker.routing.GetOwner(q.slot)
	}
	if !n.IsUsable() {
		r.hasWaited = true
		c.worker.proxy.ControlPlane.Refresh("")
		return nil, nil
	}

	switch r.connUse {
	case useReplica:
		if conn = q.getReplicaConn(r, n); conn != nil {
			return conn, nil
		}
		fallthrough
	case useShared:
		conn, failure = c.getPipelineConn(r, r.session, n)
	case useWatch:
		conn, failure = c.getWatchConn(r, n)
	case useOversize, useBlocking:
		conn, failure = c.getDedicatedConn(r.session, n)
	}
	if conn == nil {
		r.hasWaited = r.hasWaited || n.HasDialError()
		c.closeIfRevoked(failure)
	}
	return conn, failure
}

// beginRequest prepares conn for the first frame of r: it claims a dedicated connection, sends a replica the
// key check, and sends ASKING after an ASK.
func (q *slotQueue) beginRequest(r *request, conn *backendConn) {
	if conn.kind == dedicatedConn {
		q.client.claimConn(conn)
	}
	if conn.isToReplica() {
		r.sendKeyCheck(conn)
	}
	if r.connUse == useWatch {
		q.client.watch.setConn(conn)
	}
	if r.redirect != nil && q.slot < routing.PubSubSlot {
		conn.sendFrame(resp.AskingFrame, discardReceiver{})
	}
}
