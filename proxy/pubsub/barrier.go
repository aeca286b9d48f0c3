package pubsub

import (
	"slices"
	"time"

	"github.com/slotwise/slotwise/proxy/routing"
	"github.com/slotwise/slotwise/proxy/task"
)

// This file orders a subscriber's commands with the messages on the connections that it shares.

// deliveryBarrier has the connections that deliver some topics, and for each whether that includes keyspace events.
type deliveryBarrier map[*subscriptionConn]bool

func newDeliveryBarrier(topics []*topic) deliveryBarrier {
	barrier := deliveryBarrier{}
	for _, t := range topics {
		for c := range t.iterateDeliveringConns() {
			barrier[c] = barrier[c] || t.needsEvents()
		}
	}
	return barrier
}

// awaitFences sends a fence on each connection, and waits for the replies. At deadline it returns a node that has not
// answered, and otherwise nil.
func (b deliveryBarrier) awaitFences(t *task.Task, deadline time.Duration) (silentNode *routing.Node) {
	fences := map[*subscriptionConn]uint64{}
	for c := range b {
		fences[c] = c.sendFence()
	}
	for c, fenceNumber := range fences {
		for ; c.answeredFenceCount < fenceNumber; c.awaitChange(t) {
			if t.Now() >= deadline {
				return c.node
			}
		}
	}
	return nil
}

// awaitMessages is awaitFences, which also waits, until deadline at most, for the received events to leave their queues.
func (b deliveryBarrier) awaitMessages(t *task.Task, deadline time.Duration) (silentNode *routing.Node) {
	if silentNode = b.awaitFences(t, deadline); silentNode != nil {
		return silentNode
	}
	receivedAt := t.Now()
	for c, hasEvents := range b {
		for hasEvents && len(c.queue.events) > 0 && c.queue.events[0].receivedAt <= receivedAt && t.Now() < deadline {
			c.awaitChange(t)
		}
	}
	return nil
}

// skipEarlierMessages waits, until the deadline of t at most, for a moment at which a subscription that is added to
// topics receives neither a message from before the call nor one that a gap follows.
func skipEarlierMessages(t *task.Task, topics []*topic) {
	newDeliveryBarrier(topics).awaitFences(t, t.GetDeadline())
	for !t.IsExpired() {
		var conn *subscriptionConn
		if !slices.ContainsFunc(topics, func(shared *topic) bool {
			conn = shared.findUnsubscribingConn()
			return conn != nil
		}) {
			return
		}
		conn.awaitChange(t)
	}
}

// findUnsubscribingConn returns a connection on which the topic's messages can arrive only until a command ends them, or nil.
func (t *topic) findUnsubscribingConn() *subscriptionConn {
	nodes := []*routing.Node{t.route.source}
	if mayMatchEvents(t.kind, t.name) {
		nodes = append(nodes, t.route.pool.broker.Routing.Primaries...)
	}
	for _, n := range nodes {
		if c := t.route.pool.findConn(n, 0); c != nil {
			if entry := c.entries[t]; entry != nil && !entry.isRequested && entry.isConfirmed {
				return c
			}
		}
	}
	return nil
}

// release is a topic that conn, which may be nil, is to unsubscribe from.
type release struct {
	conn  *subscriptionConn
	topic *topic
}

// getLatestRelease returns the release by which the topic's node stops counting the subscription that has just left.
func (t *topic) getLatestRelease() release {
	owner := t.route.getOwner()
	return release{t.route.pool.findConn(owner, t.connCounts[owner]), t}
}

// awaitReleases waits, until deadline at most, for each release to finish or to be cancelled by a new subscription.
func awaitReleases(t *task.Task, releases []release, deadline time.Duration) {
	for _, r := range releases {
		for r.conn != nil && r.conn.entries[r.topic] != nil && !r.conn.entries[r.topic].isRequested && t.Now() < deadline {
			r.conn.awaitChange(t)
		}
	}
}
