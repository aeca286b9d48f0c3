package proxy

import (
	"time"

	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/acl"
)

// A node with a `timeout` setting closes an idle connection, which would lose its WATCH, its writes' WAIT, and any
// command that is sent at that moment. The setting can be as low as one second and can change at any time, so each
// sweep sends a HELLO on each idle connection. Unlike PING, that works for every user and in every state of a node.
// It also exposes a dead connection, to the limits in health.go.
const (
	// minKeepaliveSilence is the silence from which a sweep sends a keepalive. Silence never exceeds this plus sweepInterval.
	minKeepaliveSilence = 100 * time.Millisecond
	// maxPendingKeepalives bounds the unanswered keepalives of a connection that the proxy is not reading.
	maxPendingKeepalives = 128
)

// keepaliveState is the part of a backendConn that distinguishes keepalives from use.
type keepaliveState struct {
	pendingKeepaliveCount int
	// While lastActiveAt equals keepaliveActiveAt, the connection has carried only keepalives since usedAt.
	keepaliveActiveAt, usedAt time.Duration
}

// getLastUse returns when the connection last carried anything but a keepalive.
func (conn *backendConn) getLastUse() time.Duration {
	if conn.lastActiveAt == conn.keepaliveActiveAt {
		return conn.usedAt
	}
	return conn.lastActiveAt
}

// isUnused reports whether only the replies to keepalives are expected.
func (conn *backendConn) isUnused() bool {
	return len(conn.pending)-conn.firstPending == conn.pendingKeepaliveCount
}

// isKeepaliveOverdue reports whether the connection has been silent for too long after a keepalive.
func (conn *backendConn) isKeepaliveOverdue() bool {
	return conn.pendingKeepaliveCount > 0 && !conn.isPaused && conn.isSilentFor(stallTimeout)
}

// keepAlive sends a keepalive if one is due. A node never times out a subscriber, and an acl.AuthChecker's commands can be repeated.
func (conn *backendConn) keepAlive() {
	w := conn.worker
	switch {
	case conn.isClosed || !conn.isReady || conn.isHalfClosed || conn.kind == subscriptionConn || conn.session.account.Kind == acl.AuthChecker:
	case conn.kind == sharedConn && conn.isKeepaliveOverdue():
		conn.markStalled()
	case conn.isPaused && conn.pendingKeepaliveCount < maxPendingKeepalives, conn.isIdle() && w.now-conn.lastActiveAt >= minKeepaliveSilence:
		if conn.usedAt = conn.getLastUse(); conn.isPaused {
			conn.usedAt = w.now
		}
		conn.sendFrame(resp.HelloFrame, keepaliveReceiver{})
		conn.keepaliveActiveAt = conn.lastActiveAt
		conn.countKeepalive(1)
	}
}

// countKeepalive adds change to pendingKeepaliveCount. It offsets countPending, since neither a drain nor batching waits for a keepalive.
func (conn *backendConn) countKeepalive(change int) {
	conn.pendingKeepaliveCount += change
	conn.countPending(-change)
}

// keepaliveReceiver receives the reply to a keepalive.
type keepaliveReceiver struct{ singleReplyReceiver }

func (keepaliveReceiver) handleConnLoss(conn *backendConn) { conn.countKeepalive(-1) }

func (keepaliveReceiver) receiveReply(conn *backendConn, _ []byte) {
	if conn.countKeepalive(-1); conn.isIdle() {
		conn.keepaliveActiveAt = conn.lastActiveAt
	}
}
