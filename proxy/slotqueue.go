package proxy

import (
	"bytes"
	"time"

	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/routing"
	"github.com/slotwise/slotwise/slots"
)

// slotQueue holds one client's unfinished requests on one slot, oldest first, and
// keeps them in order through every retry.
//
// Requests in flight are all on one connection. They are sent in forms that make rejections
// monotonic: if the node rejects one, it rejects every later write that could
// conflict with it (see sendplan.go). After a rejection nothing more is sent until all
// are answered; then the queue starts again from its oldest request.
type slotQueue struct {
	client *client
	slot   slots.Slot
	// next chains the queues of one bucket in the client's table.
	next *slotQueue

	// Requests from head up to unsent are in flight or rejected.
	head, tail, unsent *request
	conn               *backendConn
	inFlight           inFlightState

	// acceptedBy is the node that ran the latest request as the slot's owner. It is
	// nil after a rejection.
	acceptedBy *routing.Node
	// Until guardsRejectedUntil the slot is taken to be migrating, so that a request waits for
	// its predecessors instead of following them with a guard. After that, one request tries
	// the guard, and its success sets this to zero.
	guardsRejectedUntil time.Duration
	// lastDeferred is the newest notification that had to wait for other slots.
	lastDeferred *request
	// The requests up to sequence number preflightThrough have had their preflight on conn's
	// node. It holds only in the loop iteration at preflightAt.
	preflightThrough uint64
	preflightAt      time.Duration
	// heapSequence is that of the queue's valid entry in lease.sendOrder, or 0.
	heapSequence uint64

	retryAt, wakeAt time.Duration
	// These say which work lists hold the queue.
	isScheduled, isParked, isDeferred bool
}

// inFlightState describes the requests that a slotQueue has sent since it last had none in flight.
type inFlightState struct {
	count int
	// isSealed: nothing more is sent until count is zero.
	isSealed bool
	// needsGuard: one of the requests can be rejected while a plain write runs.
	needsGuard bool
	// hasMulti: one of them is in a multiBlock.
	hasMulti bool
	// hasData and hasPush: one of them is a write that a push, or a publish, must follow.
	hasData, hasPush bool
	// guardCheck is the EXISTS command that all of them share as their guard, once one has needed it.
	guardCheck []byte
	// run is the run of calls that is being sent.
	run scriptRun
	// rejected has those that the node has rejected so far.
	rejected rejectedRequests
}

// getSlotQueue returns the client's queue for slot, which it creates if there is none.
func (c *client) getSlotQueue(slot slots.Slot) *slotQueue {
	q := c.slotQueues.findQueue(slot)
	if q == nil {
		if c.order == nil {
			c.order = c.worker.notificationOrders.Get()
		}
		q = c.worker.slotQueues.Get()
		q.client, q.slot = c, slot
		c.slotQueues.insertQueue(q)
	}
	return q
}

func (q *slotQueue) appendRequest(r *request) {
	r.queue = q
	q.client.order.addRequest(r, q.client.nextSequence())
	if q.tail == nil {
		q.head = r
	} else {
		q.tail.queueNext, r.queuePrevious = r, q.tail
	}
	q.tail = r
	if q.unsent == nil {
		q.unsent = r
	}
	q.scheduleSend()
}

func (q *slotQueue) removeRequest(r *request) {
	if r.queuePrevious == nil {
		q.head = r.queueNext
	} else {
		r.queuePrevious.queueNext = r.queueNext
	}
	if r.queueNext == nil {
		q.tail = r.queuePrevious
	} else {
		r.queueNext.queuePrevious = r.queuePrevious
	}
	if q.unsent == r {
		q.unsent = r.queueNext
	}
	if q.lastDeferred == r {
		q.lastDeferred = nil
	}
	q.client.order.removeRequest(r)
	r.queue, r.queuePrevious, r.queueNext = nil, nil, nil
}

// scheduleSend has sendRequests called before the loop iteration ends.
func (q *slotQueue) scheduleSend() {
	if !q.isScheduled {
		q.isScheduled = true
		q.client.worker.readySlotQueues.Push(q)
	}
}

// parkUntil schedules the queue at the given time, or earlier if a connection, a permission or the topology changes.
func (q *slotQueue) parkUntil(until time.Duration) {
	w := q.client.worker
	q.wakeAt, w.unparkAt = until, min(w.unparkAt, until)
	if !q.isParked {
		q.isParked = true
		w.parkedSlotQueues.Push(q)
	}
}

// unparkIfDue schedules a parked queue if its time has come or wakeAll is set, and otherwise parks it again.
func (q *slotQueue) unparkIfDue(wakeAll bool) {
	if q.isParked = false; wakeAll || q.client.worker.now >= q.wakeAt {
		q.scheduleSend()
	} else {
		q.parkUntil(q.wakeAt)
	}
}

// sendRequests sends as many requests as may be sent now.
func (q *slotQueue) sendRequests() {
	if c := q.client; c.lease != nil && q.unsent != nil {
		q.isScheduled = false
		q.addToSendOrder()
		c.scheduleLease()
		return
	}
	for q.unsent != nil && q.sendNext() { //nolint:revive // sendNext does the work
	}
	q.isScheduled = false
	q.finishSending()
}

// finishSending ends a series of writes. A shared script load holds only for what is written together with it.
func (q *slotQueue) finishSending() {
	q.inFlight.run = scriptRun{}
	q.releaseIfEmpty()
}

// releaseIfEmpty returns the queue to the pool if it has no requests and is in no work list.
func (q *slotQueue) releaseIfEmpty() {
	if q.head == nil && !q.isScheduled && !q.isParked && !q.isDeferred {
		w := q.client.worker
		q.client.removeSlotQueue(q)
		*q = slotQueue{inFlight: inFlightState{guardCheck: q.inFlight.guardCheck[:0]}}
		w.slotQueues.Put(q)
	}
}

func (c *client) removeSlotQueue(q *slotQueue) {
	if c.slotQueues.deleteQueue(q); c.slotQueues.count == 0 {
		c.worker.notificationOrders.Put(c.order)
		c.order = nil
	}
}

// markSent records that the first unsent request has been written to conn. If seals
// is set, nothing may follow it before it is answered.
func (q *slotQueue) markSent(conn *backendConn, mustSeal bool) {
	r, state := q.unsent, &q.inFlight
	r.sentAt, r.sentAsking, r.redirect, r.isAborted = conn.worker.now, r.redirect != nil, nil, false
	q.unsent, q.conn, conn.newestSequence = r.queueNext, conn, max(conn.newestSequence, r.order.sequence)
	state.count++
	state.isSealed = state.isSealed || mustSeal || r.sentAsking || r.connUse > useReplica && !r.isWatch() || r.hasOrderGuard && q.guardsRejectedUntil != 0
	state.needsGuard = state.needsGuard || r.coversSlot || r.hasOrderGuard
	state.hasData = state.hasData || r.order.isData
	state.hasPush = state.hasPush || r.command.Notification == commands.Push
}

// markAnswered records that one request is no longer in flight.
func (q *slotQueue) markAnswered() {
	if q.inFlight.count--; q.inFlight.count > 0 {
		return
	}
	q.inFlight, q.unsent = inFlightState{guardCheck: q.inFlight.guardCheck[:0]}, q.head
	if q.head != nil {
		q.scheduleSend()
	} else {
		q.releaseIfEmpty()
	}
}

// retryLater leaves a request that did not run in the queue, to be sent again after delay.
func (q *slotQueue) retryLater(r *request, delay time.Duration) {
	if q.inFlight.count > 1 {
		q.inFlight.rejected.addRequest(r)
	}
	q.retryAt, q.inFlight.isSealed, q.acceptedBy = max(q.retryAt, q.client.worker.now+delay), true, nil
	q.markAnswered()
}

// completeRequest gives a request that was in flight its reply. If the request overtook a
// rejected one on its key but changed nothing, the reply is discarded and it is sent again.
func (q *slotQueue) completeRequest(r *request, reply []byte) {
	if r != q.head {
		reply = bytes.Clone(reply) // it may be in the worker's scratch buffer, which failing a split command overwrites
		if !q.failOvertaken(r, r.changedNothing(reply)) {
			r.countAttempt()
			q.retryLater(r, 0)
			return
		}
	}
	if !resp.IsError(reply) {
		q.recordSuccess(r)
	}
	q.removeRequest(r)
	q.markAnswered()
	r.finishRequest(reply)
}

// recordSuccess notes what the successful reply to r proves about the slot's owner.
func (q *slotQueue) recordSuccess(r *request) {
	if !r.sentAsking {
		q.acceptedBy = q.conn.node
	}
	if r.hasOrderGuard && r == q.head {
		q.guardsRejectedUntil = 0
	}
	q.client.recordProgress(r)
}

// failRequest gives a request that is not in flight its reply.
func (q *slotQueue) failRequest(r *request, reply []byte) {
	q.removeRequest(r)
	r.finishRequest(reply)
}
