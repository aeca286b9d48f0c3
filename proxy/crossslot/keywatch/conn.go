package keywatch

import (
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/acl"
	"github.com/slotwise/slotwise/proxy/routing"
	"github.com/slotwise/slotwise/proxy/tracking"
)

var trackingFrame = resp.Command("CLIENT", "TRACKING", "ON")

// watchConn carries probes to one node, and receives the invalidations of their keys.
type watchConn struct {
	watcher  *Watcher
	conn     Conn
	user     acl.Identity
	database int
	node     *routing.Node
	// isTracking: the node has accepted CLIENT TRACKING. isEnabling: that command is in flight.
	isTracking, isEnabling bool
}

// getConn returns the state of conn, which it creates if there is none.
func (w *Watcher) getConn(conn Conn, user acl.Identity, database int, n *routing.Node) *watchConn {
	c := w.conns[conn]
	if c == nil {
		c = &watchConn{watcher: w, conn: conn, user: user, database: database, node: n}
		w.conns[conn] = c
		conn.SetPushHandler(c)
	}
	return c
}

func (c *watchConn) sendProbe(key *watchedKey) {
	if !c.isTracking && !c.isEnabling && !c.watcher.isDenied(denialID{c.user, true}) {
		c.isEnabling = true
		c.conn.Send(trackingFrame, c)
	}
	c.conn.Send(FormatProbe(key.name), probe{c, key})
}

// ReceiveReply implements task.Receiver for CLIENT TRACKING.
func (c *watchConn) ReceiveReply(reply []byte) bool {
	if c.isEnabling, c.isTracking = false, !resp.IsError(reply); IsRefusal(reply) {
		c.watcher.recordDenial(denialID{c.user, true})
	}
	return true
}

// HandleConnLoss implements task.Receiver. HandleClose follows.
func (c *watchConn) HandleConnLoss(error) {}

// HandlePush implements task.PushHandler.
func (c *watchConn) HandlePush(push []byte) {
	names, isFlush := tracking.ParseInvalidation(push)
	if isFlush {
		c.forgetTracking()
	}
	for _, name := range names {
		if key := c.watcher.keys[keyID{c.database, string(name)}]; key != nil {
			// A waiter tries at once, which saves the round trip of a probe. A running round is followed by a probe.
			key.trackedOn = nil
			c.watcher.markReady(key, func(q *queue) bool { return !q.isInRound() })
		}
	}
}

// HandleClose implements task.PushHandler.
func (c *watchConn) HandleClose(error) {
	delete(c.watcher.conns, c.conn)
	c.forgetTracking()
}

// forgetTracking has the keys that were tracked on the connection probed by the next poll.
func (c *watchConn) forgetTracking() {
	for _, key := range c.watcher.keys {
		if key.trackedOn == c {
			key.trackedOn = nil
			c.watcher.deferProbe(key, &c.watcher.polledKeys)
		}
	}
}
