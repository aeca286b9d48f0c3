package proxy

import (
	"math"

	"github.com/slotwise/slotwise/internal/collections"
	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/proxy/routing"
	"github.com/slotwise/slotwise/slots"
)

// Slots run concurrently, but a notification (a list push, XADD, ZADD or publish) tells other clients to read
// what its client wrote earlier. So each request belongs to a stage, and a notification is not
// sent until the client's earlier requests of lower stages have finished. A pipeline
// then takes one round trip for each stage that it uses, whatever its length.
type stage uint8

const (
	// dataStage has the scripts and writes that a push must follow.
	dataStage stage = iota
	// pushWithWriteStage has the writes that also push, and so had to wait for dataStage.
	pushWithWriteStage
	// pushStage has the pushes and the reads, which only a publish must follow.
	pushStage
	shardPublishStage
	publishStage
	stageCount
)

// orderEntry is a request's part of its client's notificationOrder.
type orderEntry struct {
	previous, next *request
	// sequence rises with each request of a client.
	sequence uint64
	stage    stage
	// The request waits for earlier ones whose stage is less than awaitedStage.
	awaitedStage stage
	// isData: a notification on the same slot must not overtake the request.
	isData bool
}

// stageList holds a client's unfinished requests of one stage, oldest first.
type stageList struct {
	head, tail *request
	// Unless spansSlots is set, all requests since the list was last empty are on slot.
	slot       slots.Slot
	spansSlots bool
}

// notificationOrder orders one client's notifications after its requests on other slots.
type notificationOrder struct {
	stages [stageCount]stageList
	// deferred lists the slot queues whose first unsent request must wait.
	deferred collections.Queue[*slotQueue]
}

// getNotification returns how the request signals other clients. A call without keys
// could do anything, so it is assumed to publish.
func (r *request) getNotification() commands.Notification {
	if r.transaction != nil {
		return r.transaction.notification
	}
	if r.script.isBarrier() {
		return commands.Publish
	}
	return r.command.Notification
}

func (r *request) isNotification() bool { return r.getNotification() != commands.NoNotification }

// isBarrier reports whether the request is a call that scriptCall.isBarrier reports, or a transaction that
// has one or publishes. It is dispatched only if followsAllRequests.
func (r *request) isBarrier() bool {
	return r.getNotification() == commands.Publish && r.command.Notification != commands.Publish
}

// followsAllRequests reports whether a request on slot would run after all the client's
// earlier ones. If not, it stalls the client until they have finished.
func (c *client) followsAllRequests(slot slots.Slot) bool {
	return c.replies.firstBatch == nil && (c.order == nil || !c.order.hasOtherSlots(stageCount, slot)) || c.requireIdle()
}

func (s *orderingState) nextSequence() uint64 {
	s.lastSequence++
	return s.lastSequence
}

// addRequest assigns a stage and sequence to r, which is about to be appended to r.queue.
func (o *notificationOrder) addRequest(r *request, sequence uint64) {
	q, entry := r.queue, &r.order
	*entry = orderEntry{sequence: sequence, stage: pushStage}

	notification := r.getNotification()
	switch {
	case r.isBarrier(), r.transaction != nil && r.parent != nil: // a split transaction orders its own parts
		entry.isData = true
	case notification == commands.Publish && q.slot == routing.PubSubSlot:
		entry.stage, entry.awaitedStage = publishStage, publishStage
	case notification == commands.Publish:
		entry.stage, entry.awaitedStage = shardPublishStage, shardPublishStage
	case notification == commands.PushWithWrite:
		entry.awaitedStage, entry.isData = pushWithWriteStage, true
	case notification == commands.Push:
		entry.awaitedStage = pushStage
	default:
		entry.isData = r.script.IsCall() || r.command.MayWrite()
	}
	if entry.isData {
		entry.stage = dataStage
	}

	// A request that waits for a stage joins the next one, and so do those queued behind it.
	// Otherwise LPUSH and LTRIM on each of many keys would take a round trip per key.
	if last := q.lastDeferred; last != nil && o.mustWait(last) {
		entry.stage = max(entry.stage, last.order.stage)
	}
	if o.hasOtherSlots(entry.awaitedStage, q.slot) {
		entry.stage, q.lastDeferred = max(entry.stage, entry.awaitedStage), r
	} else {
		entry.awaitedStage = dataStage // the slot queue keeps that order
	}
	o.stages[entry.stage].appendRequest(r, q.slot)
}

// hasOtherSlots reports whether a stage below limit may have a request on another slot.
func (o *notificationOrder) hasOtherSlots(limit stage, slot slots.Slot) bool {
	for i := range limit {
		if list := &o.stages[i]; list.head != nil && (list.spansSlots || list.slot != slot) {
			return true
		}
	}
	return false
}

// mustWait reports whether a request that r has to follow is unfinished.
func (o *notificationOrder) mustWait(r *request) bool {
	for i := range r.order.awaitedStage {
		if oldest := o.stages[i].head; oldest != nil && oldest.order.sequence < r.order.sequence {
			return true
		}
	}
	return false
}

// getOldestSequence returns the sequence number of the oldest unfinished request.
func (o *notificationOrder) getOldestSequence() uint64 {
	oldest := uint64(math.MaxUint64)
	for _, list := range o.stages {
		if list.head != nil {
			oldest = min(oldest, list.head.order.sequence)
		}
	}
	return oldest
}

// deferQueue has q scheduled again when the oldest request of a stage has finished.
func (o *notificationOrder) deferQueue(q *slotQueue) {
	if !q.isDeferred {
		q.isDeferred = true
		o.deferred.Push(q)
	}
}

// removeRequest unregisters a finished request.
func (o *notificationOrder) removeRequest(r *request) {
	if r.order.previous == nil && o.deferred.Len() > 0 {
		r.client.scheduleRun() // so that the deferred queues are checked once for a whole read of replies
	}
	o.stages[r.order.stage].removeRequest(r)
}

// scheduleDeferred schedules all queues that were passed to deferQueue.
func (o *notificationOrder) scheduleDeferred() {
	o.deferred.Drain(func(q *slotQueue) {
		q.isDeferred = false
		q.scheduleSend()
	})
}

func (l *stageList) appendRequest(r *request, slot slots.Slot) {
	if l.tail == nil {
		*l = stageList{head: r, tail: r, slot: slot}
		return
	}
	r.order.previous, l.tail.order.next, l.tail = l.tail, r, r
	l.spansSlots = l.spansSlots || slot != l.slot
}

func (l *stageList) removeRequest(r *request) {
	previous, next := r.order.previous, r.order.next
	if previous == nil {
		l.head = next
	} else {
		previous.order.next = next
	}
	if next == nil {
		l.tail = previous
	} else {
		next.order.previous = previous
	}
}
