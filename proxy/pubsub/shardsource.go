package pubsub

import (
	"cmp"
	"time"
)

// shardSource records which node has confirmed a shard channel's subscription. Publishers wait only PublishDelay after a
// slot has changed owner, so a proxy that takes longer to subscribe on the new owner must report a gap.
type shardSource struct {
	// conn is nil before the first confirmation, and after a close, which reports its own gap.
	conn *subscriptionConn
	// revokedAfter, if not 0, is the last time known to precede the node's loss of the slot.
	revokedAfter time.Duration
}

// recordRevocation is called when the node of c has ended the subscription, because it has lost the slot.
func (s *shardSource) recordRevocation(c *subscriptionConn) {
	if s.conn == c {
		s.revokedAfter = cmp.Or(s.revokedAfter, c.completeUntil)
	}
}

// recordShardSubscription is called when the delivering connection c has confirmed the shard channel t.
func (t *topic) recordShardSubscription(c *subscriptionConn) {
	b, previous, now := c.pool.broker, t.shardSource, c.getTime()
	if previous.conn == c { // a demoted primary accepts the subscription again, but may not get its successor's messages
		return
	}
	t.shardSource = shardSource{conn: c}
	if previous.conn == nil || t.getEstablishedCount() == 0 || now < b.lateReportAt {
		return
	}
	if now-cmp.Or(previous.revokedAfter, previous.conn.completeUntil) > PublishDelay {
		b.lateReportAt = now + checkInterval // one report covers the many channels that move together
		b.reportGap(c.node, "the proxy was slow to follow a shard channel to its new node")
	}
}
