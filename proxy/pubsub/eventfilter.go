package pubsub

import (
	"bytes"
	"maps"
	"time"

	"github.com/slotwise/slotwise/proxy/routing"
	"github.com/slotwise/slotwise/proxy/task"
	"github.com/slotwise/slotwise/slots"
)

const (
	// maxEventDelay and maxQueueBytes bound an eventQueue. An event that reaches either is delivered unclassified.
	maxEventDelay = 2 * time.Second
	maxQueueBytes = 8 << 20
	// queuedEventOverhead is roughly the memory of a queuedEvent, beyond its channel and payload.
	queuedEventOverhead = 256
	// minBarrierInterval is the minimum time between two barriers, and minQueryInterval that between two queries of one node.
	minBarrierInterval = 10 * time.Millisecond
	minQueryInterval   = 2 * time.Millisecond
	// barrierTimeout bounds how long a del event waits for a node that does not answer.
	barrierTimeout = 200 * time.Millisecond
	// transferTimeout is how long a restore event waits for its del, and how long the pair is then remembered.
	transferTimeout = time.Second
	// maxTransfers bounds eventFilter.transfers.
	maxTransfers = 1 << 17
)

// eventFilter passes on the keyspace events that one server would generate. It removes three kinds that a cluster adds:
//
//   - A message that a client has published on an event channel reaches every node. Only the copy from the node that
//     serves the key's slot is kept.
//   - MIGRATE generates restore on the importing node and then del on the owner. Both are removed.
//   - In an atomic slot migration, the importing node generates events for the keys and writes that it receives.
//
// An event that needs more information to be classified waits in its connection's queue, as do those behind it.
type eventFilter struct {
	broker *Broker
	// queuedConns are the connections whose queue is not empty.
	queuedConns set[*subscriptionConn]
	// transfers is keyed by stored key.
	transfers map[string]*keyTransfer
	views     map[*routing.Node]*nodeView
	imports   map[importKey]*slotImport
	history   eventHistory
	barrier   eventBarrier
	expiredAt time.Duration
}

// eventQueue has the events of one connection that have not been classified yet, oldest first.
type eventQueue struct {
	events []queuedEvent
	size   int
}

// queuedEvent is an event in stored form that node has sent for topic.
type queuedEvent struct {
	keyspaceEvent
	topic      *topic
	node       *routing.Node
	sequence   uint64
	receivedAt time.Duration
	// owner owned the key's slot when the event arrived.
	owner *routing.Node
	// isVerified: node is known to have served the key.
	isVerified bool
	// slotImport is set if the event was not verified when it arrived.
	slotImport *slotImport
}

func (e *queuedEvent) getSize() int {
	return len(e.beforeKey) + len(e.key) + len(e.afterKey) + len(e.keyless) + queuedEventOverhead
}

// keyTransfer is a restore event from a node, target, that was not the established owner of the key's slot.
type keyTransfer struct {
	target *routing.Node
	// source is nil until another node has sent del for the key.
	source *routing.Node
	// sequence is that of the restore event.
	sequence  uint64
	updatedAt time.Duration
	// isVerified: the restore event is not part of an atomic slot migration.
	isVerified bool
}

// eventBarrier finds out when every node's events up to some point have arrived.
type eventBarrier struct {
	// fences has the fences of the barrier in progress, which started at startedAt, after the message numbered sequence.
	fences    map[*subscriptionConn]uint64
	startedAt time.Duration
	sequence  uint64
	// Whatever nodes generated before the message numbered completedSequence has arrived.
	completedSequence uint64
}

// decision is the result of classifying an event.
type decision uint8

const (
	undecided decision = iota
	deliver
	discard
)

func newEventFilter(b *Broker) eventFilter {
	return eventFilter{
		broker: b, queuedConns: set[*subscriptionConn]{}, transfers: map[string]*keyTransfer{},
		views: map[*routing.Node]*nodeView{}, imports: map[importKey]*slotImport{},
	}
}

func (f *eventFilter) hasQueuedEvents() bool { return len(f.queuedConns) > 0 }

// receiveEvent delivers, discards or queues a borrowed event that c has received for t.
func (f *eventFilter) receiveEvent(c *subscriptionConn, t *topic, event keyspaceEvent) {
	b, slot := f.broker, slots.Of(event.key)
	if _, isVisible := event.toClientForm(b.KeyMapper.GetMapping()); !isVisible || !c.node.IsPrimary && c.failover == nil {
		return
	}
	previousOwner, changedAt, hasChanged := b.Routing.GetOwnerChange(slot)
	e := queuedEvent{keyspaceEvent: event, topic: t, node: c.node, sequence: b.sequence, receivedAt: b.Scheduler.Now(), owner: b.Routing.GetOwner(slot)}
	isOwner := e.owner == c.node
	// The previous owner's events can arrive late. Except in a failover, those that it generates later are from a new import.
	isFailover := c.failover != nil || e.owner == nil || !e.owner.IsPrimary
	isLate := hasChanged && previousOwner == c.node && !c.isDemoted && (c.completeUntil < changedAt || isFailover)
	e.isVerified = isOwner && !hasChanged || isLate
	f.trackImport(c, &e, slot)
	if event.hasAction("restore") && (!isOwner || hasChanged) {
		f.recordRestore(&e)
	}
	if len(c.queue.events) == 0 && c.failover == nil && isOwner && !hasChanged && !event.hasAction("del") {
		f.deliverEvent(&e)
		return
	}
	e.keyspaceEvent, _ = parseEvent(formatEvent(event)) // a copy
	c.queue.events, c.queue.size = append(c.queue.events, e), c.queue.size+e.getSize()
	f.queuedConns[c] = struct{}{}
	b.scheduleRun()
}

func (f *eventFilter) deliverEvent(e *queuedEvent) {
	event, _ := e.toClientForm(f.broker.KeyMapper.GetMapping())
	channel, payload := formatEvent(event)
	var namespacePrefix []byte // as with KEYS, a namespace's key is visible only to a name that spells its prefix
	if f.broker.Backend.IsNamespaceKey(e.key) {
		namespacePrefix = e.key[:bytes.IndexByte(e.key, '}')+1]
	}
	e.topic.deliverEvent(&e.keyspaceEvent, channel, payload, string(namespacePrefix), e.sequence)
}

func (f *eventFilter) recordRestore(e *queuedEvent) {
	if transfer := f.transfers[string(e.key)]; transfer != nil && transfer.target == e.node {
		transfer.sequence = e.sequence // the same event, for another topic
	} else if len(f.transfers) < maxTransfers {
		f.transfers[string(e.key)] = &keyTransfer{target: e.node, sequence: e.sequence, updatedAt: e.receivedAt}
	}
}

// processQueues delivers or discards the queued events that can be classified, and returns when it must run again at the latest.
func (f *eventFilter) processQueues() (wakeAt time.Duration) {
	hasFailover := false
	for _, p := range f.broker.pools {
		for _, failover := range p.failovers {
			hasFailover = !failover.finishIfDue() || hasFailover
		}
	}
	f.checkBarrier()
	for hasProgress := true; hasProgress; { // an event in one queue can decide another's
		hasProgress = false
		for c := range f.queuedConns {
			hasProgress = c.failover == nil && f.processQueue(c) || hasProgress
		}
	}
	if !hasFailover && !f.hasQueuedEvents() {
		return task.Never
	}
	return f.broker.Scheduler.Now() + minQueryInterval
}

// processQueue removes the events of c up to the first that cannot be classified, and reports whether there were any.
func (f *eventFilter) processQueue(c *subscriptionConn) (hasProgress bool) {
	for q := &c.queue; len(q.events) > 0; hasProgress = true {
		e := &q.events[0]
		result := f.classifyEvent(c, e)
		if result == undecided && q.size < maxQueueBytes && f.broker.Scheduler.Now()-e.receivedAt < maxEventDelay {
			return hasProgress
		}
		if result != discard {
			f.deliverEvent(e)
		}
		q.events, q.size = q.events[1:], q.size-e.getSize()
		if !hasProgress {
			c.wakeWaiters()
		}
	}
	c.queue = eventQueue{}
	delete(f.queuedConns, c)
	return hasProgress
}

// classifyEvent decides what happens to e, which is first in the queue of c, or else requests the information that is missing.
func (f *eventFilter) classifyEvent(c *subscriptionConn, e *queuedEvent) decision {
	now, transfer := f.broker.Scheduler.Now(), f.transfers[string(e.key)]
	isPartOfTransfer := transfer != nil && transfer.target == e.node && e.sequence <= transfer.sequence && (e.hasAction("restore") || e.hasAction("new"))
	if !e.isVerified {
		result := f.verifyEvent(c, e)
		if result == discard && isPartOfTransfer {
			delete(f.transfers, string(e.key))
		}
		if e.isVerified = result == deliver; !e.isVerified {
			return result
		}
	}
	if isPartOfTransfer && !transfer.isVerified { // its del event, which waits for this, gets time to be processed
		transfer.isVerified, transfer.updatedAt = true, max(transfer.updatedAt, now-transferTimeout+minBarrierInterval)
	}
	switch isDel := e.hasAction("del"); {
	case isDel && transfer != nil && transfer.target != e.node && (transfer.source == nil || transfer.source == e.node):
		if !transfer.isVerified {
			return undecided
		}
		transfer.source, transfer.updatedAt = e.node, now
		return discard
	case isDel && e.sequence > f.barrier.completedSequence: // its restore event may be in transit
		f.startBarrier()
		return undecided
	case !isPartOfTransfer:
		return deliver
	case transfer.source != nil:
		return discard
	case now-transfer.updatedAt < transferTimeout:
		return undecided
	}
	delete(f.transfers, string(e.key)) // a client has sent RESTORE
	return deliver
}

// startBarrier sends a fence to every primary that sends events, unless a barrier is in progress or has just started.
func (f *eventFilter) startBarrier() {
	b, barrier := f.broker, &f.barrier
	if barrier.fences != nil || b.Scheduler.Now()-barrier.startedAt < minBarrierInterval {
		return
	}
	barrier.fences, barrier.startedAt, barrier.sequence = map[*subscriptionConn]uint64{}, b.Scheduler.Now(), b.sequence
	for _, p := range b.pools {
		for _, n := range b.Routing.Primaries {
			if c := p.findConn(n, 0); c != nil && (!c.isAwaitingReply() || c.getSilence() < barrierTimeout) {
				barrier.fences[c] = c.sendFence()
			}
		}
	}
}

// checkBarrier completes the barrier in progress if all its fences have been answered, or at barrierTimeout.
func (f *eventFilter) checkBarrier() {
	barrier := &f.barrier
	maps.DeleteFunc(barrier.fences, func(c *subscriptionConn, fenceNumber uint64) bool { return c.answeredFenceCount >= fenceNumber })
	if barrier.fences != nil && (len(barrier.fences) == 0 || f.broker.Scheduler.Now()-barrier.startedAt >= barrierTimeout) {
		barrier.fences, barrier.completedSequence = nil, barrier.sequence
	}
}

// removeExpired forgets the transfers, imports and views that are too old to explain an event.
func (f *eventFilter) removeExpired() {
	now := f.broker.Scheduler.Now()
	if now-f.expiredAt < transferTimeout {
		return
	}
	f.expiredAt = now
	maps.DeleteFunc(f.transfers, func(_ string, transfer *keyTransfer) bool { return now-transfer.updatedAt > maxEventDelay })
	maps.DeleteFunc(f.imports, func(_ importKey, current *slotImport) bool { return now-current.updatedAt > maxEventDelay })
	maps.DeleteFunc(f.views, func(_ *routing.Node, view *nodeView) bool {
		return !view.isPending && now-view.queriedAt > transferTimeout
	})
}
