package pubsub

import (
	"slices"
	"time"

	"github.com/slotwise/slotwise/proxy/routing"
)

const (
	// replayTimeout is how long a demoted node has to replay the first events that its successor has sent.
	replayTimeout = 500 * time.Millisecond
	// maxFailoverDuration bounds an eventFailover. It is less than maxEventDelay.
	maxFailoverDuration = 1500 * time.Millisecond
)

// eventFailover moves the keyspace events of a shard from a demoted primary to its successor. As a replica, the demoted
// node generates events for the successor's writes, including those from before the successor was subscribed to. So
// both nodes' events are held until they overlap, and the demoted node's are delivered up to that point.
type eventFailover struct {
	demoted, successor *subscriptionConn
	// confirmedAt is 0 until the successor has confirmed every topic.
	startedAt, confirmedAt time.Duration
	// successorKeys has the keys in the successor's first indexedCount events.
	successorKeys set[string]
	indexedCount  int
}

// startEventFailover starts an eventFailover if the pool receives events from demoted, which has lost its last slot to successor.
func (p *pool) startEventFailover(demoted, successor *routing.Node) {
	c := p.findConn(demoted, 0)
	if !c.isReady() || !demoted.IsUsable() || successor == nil || !c.hasEventTopic() {
		return
	}
	next := p.getConn(successor, 0)
	for _, previous := range []*subscriptionConn{c, next} {
		if previous.failover != nil {
			previous.failover.finishAt(len(previous.failover.demoted.queue.events))
		}
	}
	failover := &eventFailover{demoted: c, successor: next, startedAt: c.getTime(), successorKeys: set[string]{}}
	p.failovers[demoted], c.failover, next.failover, next.isDemoted = failover, failover, failover, false
}

func (c *subscriptionConn) hasEventTopic() bool {
	for t := range c.entries {
		if t.needsEvents() {
			return true
		}
	}
	return false
}

// finishIfDue ends the failover once the events overlap or at a limit, and reports whether it has.
func (f *eventFailover) finishIfDue() (isFinished bool) {
	now, events := f.demoted.getTime(), f.demoted.queue.events
	if f.confirmedAt == 0 && f.isSuccessorConfirmed() {
		f.confirmedAt = now
	}
	// Keys are compared instead of events, because a replica runs some commands in another form, such as DEL for an expiry.
	for _, e := range f.successor.queue.events[f.indexedCount:] {
		f.successorKeys[string(e.key)] = struct{}{}
	}
	f.indexedCount = len(f.successor.queue.events)
	overlapIndex := slices.IndexFunc(events, func(e queuedEvent) bool {
		_, found := f.successorKeys[string(e.key)]
		return found
	})
	switch {
	case overlapIndex >= 0 && f.confirmedAt != 0:
	case f.confirmedAt != 0 && now-f.confirmedAt >= replayTimeout, now-f.startedAt >= maxFailoverDuration,
		f.demoted.queue.size+f.successor.queue.size >= maxQueueBytes:
		if overlapIndex < 0 {
			overlapIndex = len(events)
		}
	default:
		return false
	}
	f.finishAt(overlapIndex)
	return true
}

func (f *eventFailover) isSuccessorConfirmed() bool {
	for t := range f.demoted.entries {
		if t.needsEvents() && !f.successor.isConfirmed(t) {
			return false
		}
	}
	return true
}

// finishAt moves the demoted node's first eventCount events in front of the successor's, and discards the others.
func (f *eventFailover) finishAt(eventCount int) {
	p, kept, queue := f.demoted.pool, f.demoted.queue.events[:eventCount], &f.successor.queue
	for i := range kept {
		queue.size += kept[i].getSize()
	}
	queue.events, f.demoted.queue = slices.Concat(kept, queue.events), eventQueue{}
	p.broker.events.queuedConns[f.successor] = struct{}{}
	f.demoted.failover, f.successor.failover, f.demoted.isDemoted = nil, nil, true
	delete(p.failovers, f.demoted.node)
	p.markRoutesStale()
	if f.demoted.isReplica || !f.demoted.node.IsPrimary {
		p.broker.reportGap(f.demoted.node, "during a failover, keyspace events came from a replica")
	}
}
