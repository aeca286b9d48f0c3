package proxy

import (
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/internal/temporarykeys"
	"github.com/slotwise/slotwise/proxy/acl"
	"github.com/slotwise/slotwise/proxy/routing"
	"github.com/slotwise/slotwise/proxy/task"
	"github.com/slotwise/slotwise/proxy/tracking"
	"github.com/slotwise/slotwise/slots"
)

// This file assigns tracking clients to groups that share connections, and makes backendConn a tracking.Conn.

const (
	// maxPrefixGroups bounds a worker's groups whose prefixes the nodes filter by. Other groups receive all keys.
	maxPrefixGroups = 8
	// maxNoLoopConns bounds a worker's NOLOOP groups times the number of shards. Other NOLOOP clients are told of their own writes.
	maxNoLoopConns = 256
	// groupLinger is how long a shared group outlives its last member.
	groupLinger = 5 * time.Second
	// unresponsiveTimeout is the silence after which a connection may have lost invalidations.
	unresponsiveTimeout = 2 * time.Second
	// trackingMemoryDivisor is the ratio of --max-memory to the tables of all workers.
	trackingMemoryDivisor = 8
)

type trackingProxyState struct {
	// clientCount counts the clients that have tracking on.
	clientCount atomic.Int64
}

type trackingWorkerState struct {
	groups map[trackingGroupKey]*trackingGroup
	// migratingSlots has the slots that invalidateMigratingSlot has invalidated since the last updateTracking.
	migratingSlots map[slots.Slot]bool
	// reservedBytes is the part of the memory budget that the groups' tables have reserved.
	reservedBytes int
	// flushCount counts the flushes by clients of any worker that this one has yet to announce.
	flushCount         atomic.Int32
	isDispatchingFlush bool
}

// trackingGroupKey is what the clients of a group have in common. Users are apart so that none learns of another's keys.
type trackingGroupKey struct {
	user        acl.Identity
	isBroadcast bool
	// prefixes encodes the prefixes that the nodes filter by, if any.
	prefixes string
	// owner is the only member of a NOLOOP group. A node can tell its writes from others' only if it has its own connections.
	owner *client
}

type trackingGroup struct {
	trackingGroupKey
	*tracking.Group
	feed *tracking.Feed
	// usedAt is when the group last had a member. joiningCount clients are about to become members.
	usedAt       time.Duration
	joiningCount int
}

// getSessionFeed returns the sessionKey.feed of the members of g, which may be nil.
func (g *trackingGroup) getSessionFeed() *tracking.Feed {
	if g == nil || g.isBroadcast && g.owner == nil {
		return nil
	}
	return g.feed
}

// joinTrackingGroup makes the client, which has tracking on, a member of the group that its settings and user need.
func (c *client) joinTrackingGroup(t *task.Task) {
	if c.isClosed() {
		return
	}
	state, g := c.tracking, c.getTrackingGroup()
	if g == state.group && !state.IsBroadcast {
		return
	}
	g.joiningCount++
	g.feed.AwaitStart(t)
	g.feed.Sync(t) // earlier writes are not reported
	if g.joiningCount--; c.isClosed() {
		return
	}
	member := g.Join(c, state.Prefixes) // before the previous membership ends, so that no write falls between the two
	if state.member != nil && g != state.group {
		state.group.feed.Sync(t)
	}
	if c.isClosed() {
		member.Leave()
		return
	}
	if state.member != nil && !state.IsBroadcast && state.member.AwaitsInvalidation() {
		state.member.InvalidateAll()
	}
	c.leaveTrackingGroup()
	if state.group, state.member = g, member; !c.mustKeepSession() {
		c.useTrackingSession()
	}
}

func (c *client) leaveTrackingGroup() {
	if state := c.tracking; state.member != nil {
		state.member.Leave()
		state.group.usedAt = c.worker.now
		state.group, state.member = nil, nil
	}
}

// useTrackingSession moves a client that has no request in flight to the session that its group needs.
func (c *client) useTrackingSession() {
	c.setSession(c.session.withFeed(c.tracking.group.getSessionFeed()))
}

// withFeed returns the session that differs from s only in its feed.
func (s *session) withFeed(feed *tracking.Feed) *session {
	key := s.sessionKey
	key.feed = feed
	return s.account.getSession(key)
}

// getTrackingGroup returns the group for the client's settings and user, which it creates if there is none.
func (c *client) getTrackingGroup() *trackingGroup {
	w, mode := c.worker, c.tracking.Mode
	prefixGroupCount, noLoopGroupCount := 0, 0
	for key := range w.tracking.groups {
		if key.owner != nil && key.owner != c {
			noLoopGroupCount++
		} else if key.prefixes != "" {
			prefixGroupCount++
		}
	}
	key := trackingGroupKey{user: c.session.account.Identity, isBroadcast: mode.IsBroadcast}
	if mode.IsNoLoop = mode.IsNoLoop && noLoopGroupCount*len(w.routing.Primaries) < maxNoLoopConns; mode.IsNoLoop {
		key.owner = c
	}
	if mode.IsBroadcast && mode.Prefixes[0] != "" && w.storesClientNames() {
		key.prefixes = fmt.Sprintf("%q", mode.Prefixes)
	}
	if key.prefixes == "" || w.tracking.groups[key] == nil && prefixGroupCount >= maxPrefixGroups {
		key.prefixes, mode.Prefixes = "", nil
	}
	if w.tracking.groups[key] == nil {
		w.tracking.groups[key] = w.newTrackingGroup(key, mode)
	}
	return w.tracking.groups[key]
}

// storesClientNames reports whether every key is stored under its client name, so that a node can match a client's prefixes.
func (w *worker) storesClientNames() bool {
	return !w.keyMapper.RenamesKeys() && !w.proxy.Databases.HasEmulated()
}

func (w *worker) newTrackingGroup(key trackingGroupKey, mode tracking.Mode) *trackingGroup {
	g := &trackingGroup{trackingGroupKey: key, Group: tracking.NewGroup(w.getInvalidatedName), usedAt: w.now}
	g.feed = tracking.NewFeed(tracking.FeedOptions{
		Mode: mode, Listener: g.Group, Routing: w.routing,
		Dial: func(n *routing.Node) tracking.Conn {
			s := w.getDefaultSession(key.user).account.getSession(sessionKey{protocol: resp.RESP3, purpose: purposeInvalidations, feed: g.feed})
			if w.now < s.getRoute(n).redialAt {
				return nil
			}
			return s.dialNode(n, sharedConn, nil)
		},
		GetWriterConn: func(n *routing.Node) tracking.Conn {
			if s := key.owner.session; s != nil && s.account.Identity == key.user && n.IsUsable() {
				if conn, _ := s.withFeed(g.feed).getSharedConn(n); conn != nil {
					return conn
				}
			}
			return nil
		},
	})
	return g
}

// getInvalidatedName returns the client name of a stored key of any database, unless the proxy's clients cannot see the key.
func (w *worker) getInvalidatedName(storedKey []byte) (name []byte, isVisible bool) {
	name, isVisible = w.keyMapper.GetNameInAnyDatabase(storedKey)
	return name, isVisible && !temporarykeys.IsTemporary(storedKey) && !w.namespaces.IsHiddenByLatestRecord(storedKey)
}

// invalidateMigratingSlot follows an ASK for slot, and invalidates its tracked keys on all workers. An absent key that was read
// before the migration began is tracked only by the source, which does not see its creation on the target.
func (w *worker) invalidateMigratingSlot(slot slots.Slot) {
	if w.proxy.tracking.clientCount.Load() == 0 || w.tracking.migratingSlots[slot] {
		return
	}
	w.tracking.migratingSlots[slot] = true
	w.proxy.postToWorkers(func(other *worker) {
		for _, g := range other.tracking.groups {
			if !g.isBroadcast {
				g.InvalidateSlots(func(tracked slots.Slot) bool { return tracked == slot })
			}
		}
	})
}

// updateTracking follows each sweep and each change of the topology.
func (w *worker) updateTracking() {
	clear(w.tracking.migratingSlots)
	for key, g := range w.tracking.groups {
		if g.IsEmpty() && g.joiningCount == 0 && (key.owner != nil || w.now-g.usedAt > groupLinger) {
			g.feed.Close()
			delete(w.tracking.groups, key)
			continue
		}
		if g.feed.Prefixes != nil && !w.storesClientNames() {
			g.feed.RemovePrefixes()
		}
		g.feed.Update()
		g.RemoveObsoleteReads()
	}
	w.limitTrackingMemory()
	for _, a := range w.accounts {
		a.sessions = slices.DeleteFunc(a.sessions, func(s *session) bool { return s.hasClosedFeed() && s.referenceCount == 0 })
	}
}

func (s *session) hasClosedFeed() bool { return s.feed != nil && s.feed.IsClosed() }

// limitTrackingMemory evicts keys from the largest table until all fit into the worker's share, and reserves their memory.
func (w *worker) limitTrackingMemory() {
	limit := int(w.memory.GetLimit()) / trackingMemoryDivisor / len(w.proxy.workers)
	for {
		var largest *trackingGroup
		size := 0
		for _, g := range w.tracking.groups {
			if size += g.GetMemoryUsage(); largest == nil || g.GetMemoryUsage() > largest.GetMemoryUsage() {
				largest = g
			}
		}
		if size <= limit {
			w.memory.AddReservation(size - w.tracking.reservedBytes)
			w.tracking.reservedBytes = size
			return
		}
		largest.EvictKey()
	}
}

// attachToFeed ends the handshake of a connection whose session has a feed. elapsed is the handshake's round trip.
func (conn *backendConn) attachToFeed(elapsed time.Duration) {
	if feed := conn.session.feed; conn.session.purpose == purposeInvalidations {
		conn.finishHandshake(elapsed)
		feed.Update()
	} else {
		feed.Attach(conn, conn.node, func() { conn.finishHandshake(elapsed) })
	}
}

// isLeftByFeed reports whether the connection's feed has closed, and no client needs the connection any more.
func (conn *backendConn) isLeftByFeed() bool {
	if !conn.session.hasClosedFeed() {
		return false
	}
	for _, c := range conn.worker.clients {
		if c.session == conn.session || c.mayWaitOn(func(written *backendConn) bool { return written == conn }) {
			return false
		}
	}
	return true
}

// GetServerID implements tracking.Conn.
func (conn *backendConn) GetServerID() int64 { return conn.serverID }

// IsUnresponsive implements tracking.Conn. An idle connection gets a keepalive in each sweep.
func (conn *backendConn) IsUnresponsive() bool {
	return !conn.isIdle() && conn.isSilentFor(unresponsiveTimeout)
}
