package proxy

import (
	"slices"
	"time"

	"github.com/slotwise/slotwise/internal/collections"
	"github.com/slotwise/slotwise/proxy/routing"
	"github.com/slotwise/slotwise/proxy/task"
)

// With network latency to the nodes, a pipeline would take a round trip for each window. So a
// client that fills its window leases connections of its own. Those can be left unread, which
// bounds its replies by their actual size, and the window no longer has to.
const (
	// minLeaseRoundTrip is the round-trip time below which maxWindow keeps a node busy.
	minLeaseRoundTrip = 300 * time.Microsecond
	// maxLeasedConns bounds a worker's leases times the number of shards.
	maxLeasedConns = 256
	// leaseRedialDelay follows a failed dial of a leased connection. Shared connections serve meanwhile.
	leaseRedialDelay = 5 * time.Second
)

// connLease gives a client exclusive use of the sessions with one leaseIndex, until it has
// nothing pending. Their connections stay open for the next holder.
type connLease struct {
	index int
	// leased is the latest result of getLeasedSession, for the session base.
	base, leased *session
	// sendOrder has slot queues, by the sequence number of their first unsent request.
	sendOrder collections.MinHeap[*slotQueue]
	// isBlocked: the first request in sendOrder has no connection yet, and the others wait for it.
	isBlocked, isScheduled bool
}

func (w *worker) hasDistantPrimary() bool {
	return slices.ContainsFunc(w.routing.Primaries, func(n *routing.Node) bool { return n.GetRoundTripTime() >= minLeaseRoundTrip })
}

// expectsLease reports whether a lease is likely, assuming that the unparsed input has more commands like the current one,
// which has frameSize bytes and takes unitCount units of the window.
func (c *client) expectsLease(frameSize, unitCount int) bool {
	followerCount := c.input.unparsedBytes/frameSize - 1
	return followerCount > 0 && c.replies.getUsedUnits()+followerCount*unitCount >= c.replies.window && c.worker.hasDistantPrimary()
}

// tryLease gives a client with a full window a lease, if that saves round trips and one is free.
func (c *client) tryLease() {
	w := c.worker
	if c.lease != nil || c.session == nil || c.replies.window < initialWindow || !w.hasDistantPrimary() {
		return
	}
	index := slices.Index(w.leaseHolders, c)
	if index < 0 {
		index = slices.IndexFunc(w.leaseHolders, (*client).hasFinishedWithLease)
	}
	if index < 0 {
		if index = len(w.leaseHolders); index >= max(2, maxLeasedConns/len(w.routing.Primaries)) {
			return
		}
		w.leaseHolders = append(w.leaseHolders, nil)
	}
	c.convertToRequests() // the fast path uses only shared connections
	w.leaseHolders[index], c.lease = c, &connLease{index: index + 1}
}

// hasFinishedWithLease reports whether the client's latest lease can pass to another. Its
// WAIT needs the connections that carried its writes, and the next holder could pause those.
func (c *client) hasFinishedWithLease() bool {
	return c.lease == nil && !c.mayWaitOn(func(conn *backendConn) bool { return conn.session.leaseIndex != 0 })
}

func (c *client) releaseLease() {
	c.resumeBackendConns()
	c.lease = nil
}

// getLeasedSession returns the lease's session with the same user and settings as base.
func (l *connLease) getLeasedSession(base *session) *session {
	if l.base != base {
		key := base.sessionKey
		key.leaseIndex = l.index
		l.base, l.leased = base, base.account.getSession(key)
	}
	return l.leased
}

// getPipelineConn is session.getSharedConn for request r, which takes a leased connection if its client has a lease.
//
// A connection can be paused only if the client's next reply is near its front. So a request is not
// sent behind much later ones: it waits until they have been answered. If they are not being read, or
// there is no leased connection, the oldest requests use the shared connection, as they would without a lease.
func (c *client) getPipelineConn(r *request, s *session, n *routing.Node) (*backendConn, []byte) {
	if c.lease == nil {
		return c.getUnleasedConn(r, s, n)
	}
	c.lease.isBlocked = false
	conn, _ := c.lease.getLeasedSession(s).getSharedConn(n)
	if conn != nil && conn.isIdle() {
		conn.newestSequence = 0
	}
	switch sequence := r.order.sequence; {
	case conn != nil && sequence+maxWindow > conn.newestSequence:
		return conn, nil
	case (conn == nil || conn.isPaused) && sequence < c.order.getOldestSequence()+uint64(c.replies.window):
		return c.getUnleasedConn(r, s, n)
	}
	c.lease.isBlocked = true
	return nil, nil
}

// addToSendOrder enters a queue that has an unsent request in the lease's sendOrder, unless that request is there already.
func (q *slotQueue) addToSendOrder() {
	if sequence := q.unsent.order.sequence; q.heapSequence != sequence {
		q.heapSequence = sequence
		q.client.lease.sendOrder.Push(sequence, q)
	}
}

// scheduleLease has sendInSequence called before the loop iteration ends.
func (c *client) scheduleLease() {
	if !c.lease.isScheduled {
		c.lease.isScheduled = true
		c.worker.readyLeases.Push(c)
	}
}

// sendInSequence sends the requests of the scheduled queues, oldest first, until one has no connection.
// Without a lease each queue sends all that it can at once; merging them keeps each connection in sequence order.
func (c *client) sendInSequence() {
	l := c.lease
	if l == nil {
		return
	}
	for l.isScheduled = false; l.sendOrder.Len() > 0; {
		sequence, q := l.sendOrder.Pop()
		if q.client != c || q.heapSequence != sequence {
			continue // the entry is stale
		}
		if q.heapSequence = 0; q.unsent == nil {
			continue
		}
		l.isBlocked = false
		switch sent := q.sendNext(); {
		case sent && q.unsent != nil:
			q.addToSendOrder()
		case !sent && l.isBlocked:
			q.inFlight.run = scriptRun{}
			q.parkUntil(c.worker.now + task.PollInterval)
			q.addToSendOrder()
			return
		default:
			q.finishSending()
		}
	}
}
