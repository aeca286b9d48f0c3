package proxy

import (
	"slices"

	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/proxy/routing"
)

// A node with maxmemory-clients, or with a client-output-buffer-limit for normal clients, closes a whole connection
// for one large reply. Connections to such a node are therefore shared only where that harms nobody else.

// maxExclusiveDials bounds the concurrent dials of a route's exclusive connections.
const maxExclusiveDials = 4

// isolation says which commands may be in flight on one connection to a node that has an output limit.
type isolation uint8

const (
	// withSmallWrites: writes whose replies cannot reach the limit, on the session's ordinary connections.
	withSmallWrites isolation = iota
	// withReads: reads, which are repeated as exclusive ones if their connection is closed.
	withReads
	// exclusive: the commands of one client.
	exclusive
)

func (w *worker) classifyIsolation(spec *commands.Command, frame []byte) isolation {
	switch {
	case len(frame) > maxPooledBuffer || spec.Class == commands.Script:
		return exclusive
	case spec.Has(commands.ReadOnly):
		return withReads
	case spec.IsSmallReplyWrite(frame, &w.reparsed):
		return withSmallWrites
	}
	return exclusive
}

// getUnleasedConn is session.getSharedConn for request r, which is isolated if node n has an output limit.
func (c *client) getUnleasedConn(r *request, s *session, n *routing.Node) (*backendConn, []byte) {
	if !n.Member.HasOutputLimit || s.purpose != purposeDefault {
		return s.getSharedConn(n)
	}
	q, level := r.queue, c.worker.classifyIsolation(r.command, r.frame)
	// The commands of one slot can be pipelined only on one connection.
	if q.inFlight.count > 0 && q.conn.session.purpose == purposeExclusive || level == withReads && (r.attemptCount > 0 || r.queueNext != nil) {
		level = exclusive
	}
	return s.getIsolatedConn(n, level, c)
}

// isolateBatch moves each node batch to a connection of the isolation that its commands need. It reports whether all are ready.
func (b *fastPathBatch) isolateBatch() (isReady bool) {
	for _, nb := range b.nodeBatches {
		if !nb.conn.node.Member.HasOutputLimit {
			continue
		}
		conn, _ := b.session.getIsolatedConn(nb.conn.node, nb.classifyIsolation(), b.client)
		if conn == nil || b != b.client.replies.firstBatch {
			return false
		}
		nb.conn, b.isIsolated = conn, true
	}
	return true
}

// classifyIsolation returns the isolation that all of the node batch's commands have, or else exclusive.
func (nb *nodeBatch) classifyIsolation() (level isolation) {
	frames := nb.frames
	for i, e := range nb.entries {
		entryLevel := nb.conn.worker.classifyIsolation(e.command, frames[:e.frameSize])
		if entryLevel == exclusive || i > 0 && entryLevel != level {
			return exclusive
		}
		level, frames = entryLevel, frames[e.frameSize:]
	}
	return level
}

// getIsolatedConn is getSharedConn for commands with the given isolation. tenant is their client, or nil for a task.
// The caller must send them before it asks for another connection.
func (s *session) getIsolatedConn(n *routing.Node, level isolation, tenant *client) (*backendConn, []byte) {
	conn, failure := s.getSharedConn(n) // the fast path needs this one in any case
	key := s.sessionKey
	switch {
	case failure != nil || level == withSmallWrites:
		return conn, failure
	case level == withReads:
		key.purpose = purposeSharedReads
		return s.account.getSession(key).getSharedConn(n)
	}
	key.purpose = purposeExclusive
	return s.account.getSession(key).getExclusiveConn(n, tenant)
}

// getExclusiveConn returns a connection on which only commands of tenant, which may be nil, are in flight.
func (s *session) getExclusiveConn(n *routing.Node, tenant *client) (conn *backendConn, failure []byte) {
	route, w := s.getRoute(n), s.account.worker
	if index := slices.IndexFunc(route.shared, func(conn *backendConn) bool {
		return tenant != nil && conn.owner == tenant && conn.isReady && !conn.isStalled && !conn.waitRounds.IsBlocked()
	}); index >= 0 {
		return route.shared[index], nil
	}
	dialCount, stalledCount := 0, 0
	for _, conn := range route.shared {
		switch {
		case !conn.isReady:
			dialCount++
		case conn.isStalled:
			stalledCount++
		case conn.isUnused():
			conn.owner = tenant
			return conn, nil
		}
	}
	switch w.awaitsExclusiveConn = true; {
	case dialCount >= maxExclusiveDials || len(route.shared) >= maxSharedConns+stalledCount || stalledCount >= maxSharedConns:
	case w.now < route.redialAt:
		return nil, route.failureReply
	default:
		route.shared = append(route.shared, s.dialNode(n, sharedConn, nil))
	}
	return nil, nil
}

// releaseIfExclusive lets waiting commands take an exclusive connection that has no more replies pending.
func (conn *backendConn) releaseIfExclusive() {
	if w := conn.worker; w.awaitsExclusiveConn && conn.session.purpose == purposeExclusive && conn.isUnused() {
		w.awaitsExclusiveConn = false
		w.wakeWaiters()
	}
}

// mayBeClosedForOthers reports whether the node may close the connection because of another client's reply.
func (conn *backendConn) mayBeClosedForOthers() bool {
	return conn.session.purpose == purposeSharedReads || conn.isToReplica() && conn.node.IsUsable() && conn.node.Member.HasOutputLimit
}
