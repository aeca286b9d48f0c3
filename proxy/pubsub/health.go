package pubsub

import (
	"time"

	"github.com/slotwise/slotwise/proxy/acl"
	"github.com/slotwise/slotwise/proxy/routing"
	"github.com/slotwise/slotwise/proxy/task"
)

const (
	// checkInterval is the period of checkPools.
	checkInterval = 100 * time.Millisecond
	// A connection is sent a fence after this much silence: a delivering one, or one that only counts a subscriber.
	deliveringFenceInterval = 500 * time.Millisecond
	countingFenceInterval   = 2 * time.Second
	// replyTimeout is the silence after a fence at which the node is probed.
	replyTimeout = time.Second
	// probeTimeout bounds a probe. deadConnTimeout is how long after a successful one the silent connection is closed.
	probeTimeout    = 2 * time.Second
	deadConnTimeout = 500 * time.Millisecond
)

// nodeProbe opens a new connection, to tell a dead connection from a slow node. Replacing the connections
// to a node that only runs a long command would lose messages.
type nodeProbe struct {
	// answeredAt is 0 until the node has answered the handshake.
	startedAt, answeredAt time.Duration
	isRunning, isClosed   bool
}

// checkPools checks the health of all connections, advances switchovers and failovers, and removes what is no longer used.
func (b *Broker) checkPools() {
	now, checkedNodes := b.Scheduler.Now(), set[*routing.Node]{}
	for user, p := range b.pools {
		for _, r := range p.routes {
			r.checkSwitchover()
		}
		for n, conns := range p.conns {
			for _, c := range conns {
				c.checkHealth()
			}
			// The reply has the node's role, which reveals a failover sooner than the next topology refresh.
			if _, isChecked := checkedNodes[n]; !isChecked && conns[0].isReady() && !conns[0].isAwaitingReply() {
				checkedNodes[n] = struct{}{}
				conns[0].sendFence()
			}
		}
		if p.removeUnusedConns() {
			delete(b.pools, user)
		}
	}
	for n, probe := range b.probes {
		if !probe.isRunning && now-probe.startedAt > probeTimeout+deadConnTimeout {
			delete(b.probes, n)
		}
	}
	b.events.removeExpired()
}

// checkHealth sends a fence on a silent connection. It closes one that stays silent although its node answers a probe.
func (c *subscriptionConn) checkHealth() {
	b, now := c.pool.broker, c.getTime()
	silence, probe := c.getSilence(), b.probes[c.node]
	switch {
	case c.conn == nil:
	case c.conn.IsReceiving():
		c.waitingSince = now
	case c.conn.IsReady() && !c.isAwaitingReply():
		if silence >= countingFenceInterval || c.isDelivering() && silence >= deliveringFenceInterval {
			c.sendFence()
		}
	case silence < replyTimeout || probe != nil && probe.isRunning:
	case probe == nil || probe.answeredAt == 0 || probe.startedAt < now-silence:
		b.startProbe(c.pool.user, c.node)
	case now-probe.answeredAt >= deadConnTimeout:
		c.conn.Close()
	}
}

// startProbe starts a nodeProbe of n as user.
func (b *Broker) startProbe(user acl.Identity, n *routing.Node) {
	probe := &nodeProbe{startedAt: b.Scheduler.Now(), isRunning: true}
	b.probes[n] = probe
	b.Scheduler.Spawn(func(t *task.Task) {
		var conn Conn
		var failure []byte
		for deadline := t.Now() + probeTimeout; t.Now() < deadline && n.IsUsable(); t.Pause(t.Now() + task.PollInterval) {
			if conn == nil || probe.isClosed {
				probe.isClosed = false
				conn, failure = b.Backend.DialSubscription(user, n, true, probe)
			}
			if failure != nil || conn != nil && conn.IsReady() { // a rejected password is an answer too
				probe.answeredAt = t.Now()
				break
			}
		}
		if probe.isRunning = false; conn != nil {
			conn.Close()
		}
	})
}

// HandlePush implements task.PushHandler.
func (*nodeProbe) HandlePush([]byte) {}

// HandleClose implements task.PushHandler.
func (p *nodeProbe) HandleClose(error) { p.isClosed = true }
