package proxy

import (
	"slices"

	"github.com/slotwise/slotwise/proxy/routing"
)

// maxIdleCandidates is how many idle connections getDedicatedConn considers, and so how many a route
// keeps for the WAITs of their last owners.
const maxIdleCandidates = 64

// dedicatedState is the part of a backendConn that only a dedicated connection uses.
type dedicatedState struct {
	// owner is the client that has claimed the connection, or claimed it last.
	owner *client
	// idlePosition is one more than the connection's index in route.idle, or 0 if it is not there.
	idlePosition int
	// mustClose: the connection is closed instead of being reused.
	mustClose bool
	// isHalfClosed: EOF has been sent behind a blocking command, because its client has closed.
	isHalfClosed bool
	// isDialPending: the connection counts in its node's pending dials.
	isDialPending bool
}

// getDedicatedConn is like session.getSharedConn, for a connection in session s that the client may claim.
func (c *client) getDedicatedConn(s *session, n *routing.Node) (conn *backendConn, failure []byte) {
	c.dedicatedConns = slices.DeleteFunc(c.dedicatedConns, func(conn *backendConn) bool { return conn.owner != c })
	for _, conn := range c.dedicatedConns {
		if conn.node == n && conn.session == s {
			if !conn.isReady {
				return nil, nil
			}
			if conn.idlePosition > 0 && !conn.isKeepaliveOverdue() {
				return conn, nil
			}
		}
	}
	// Another client's idle connection will do, but one that its WAIT may need is the last choice.
	idle := s.getRoute(n).idle
	var oldest *backendConn
	for _, conn := range idle[:min(len(idle), maxIdleCandidates)] {
		if conn.isKeepaliveOverdue() {
			continue
		}
		if conn.owner == nil || !conn.owner.mayWaitOn(func(written *backendConn) bool { return written == conn }) {
			return conn, nil
		}
		if oldest == nil || conn.getLastUse() < oldest.getLastUse() {
			oldest = conn
		}
	}
	if oldest != nil && (len(idle) >= maxIdleCandidates || c.worker.isAtDedicatedLimit()) {
		return oldest, nil
	}
	dial := s.dialDedicated
	if c.blocked != nil && c.blocked.isWaiting {
		dial = s.dialReplacement
	}
	if conn, failure = dial(n, dedicatedConn, nil); conn != nil {
		c.claimConn(conn)
	}
	return nil, failure
}

// claimConn gives the client exclusive use of a dedicated connection until returnToPool.
func (c *client) claimConn(conn *backendConn) {
	conn.getRoute().removeIdle(conn)
	if conn.owner = c; !slices.Contains(c.dedicatedConns, conn) {
		c.dedicatedConns = append(c.dedicatedConns, conn)
	}
}

// returnToPool makes a dedicated connection that has no state on its node idle, or closes it if it must not be reused.
func (conn *backendConn) returnToPool() {
	switch {
	case conn.isClosed || conn.idlePosition > 0:
	case conn.mustClose || conn.worker.isAtDedicatedLimit() && conn.owner != nil && conn.owner.isClosed():
		conn.Close()
	default:
		route := conn.getRoute()
		route.idle = append(route.idle, conn)
		conn.idlePosition = len(route.idle)
		conn.worker.proxy.idleConnCount.Add(1)
	}
}

// preventReuse has returnToPool close the connection.
func (conn *backendConn) preventReuse() { conn.mustClose = true }

// sendEOF half-closes the connection, once.
func (conn *backendConn) sendEOF() {
	if !conn.isHalfClosed {
		conn.isHalfClosed, conn.mustClose, conn.lastActiveAt = true, true, conn.worker.now
		conn.socket.CloseWrite()
	}
}

// removeIdle removes conn from the idle list, if it is there, in constant time.
func (r *route) removeIdle(conn *backendConn) {
	if conn.idlePosition == 0 {
		return
	}
	conn.worker.proxy.idleConnCount.Add(-1)
	last := len(r.idle) - 1
	r.idle[last].idlePosition, r.idle[conn.idlePosition-1] = conn.idlePosition, r.idle[last]
	r.idle[last], conn.idlePosition = nil, 0
	r.idle = r.idle[:last]
}
