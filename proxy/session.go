package proxy

import (
	"slices"
	"time"

	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/acl"
	"github.com/slotwise/slotwise/proxy/routing"
	"github.com/slotwise/slotwise/proxy/task"
	"github.com/slotwise/slotwise/proxy/tracking"
)

const (
	// A route stops dialing at these numbers of stalled and of all shared connections.
	maxStalledConns = 2
	maxSharedConns  = 64
	// maxIdleAccounts bounds the accounts that keep their connections although they have no clients.
	maxIdleAccounts = 256
)

// account is a worker's state for one identity.
type account struct {
	worker *worker
	acl.Identity
	// permissions probes in sessions[0], which has defaultSessionKey and is never removed.
	permissions *acl.Cache
	sessions    []*session
	// clientCount and connCount are the totals of sessions.
	clientCount, connCount int
	usedAt                 time.Duration
}

// purpose separates connections that must not be used in place of each other.
type purpose uint8

const (
	purposeDefault purpose = iota
	// purposeReplicaReads connections send READONLY. On a connection to a primary, that would make a
	// demoted node start a script instead of redirecting it.
	purposeReplicaReads
	// purposeUrgent connections carry commands that must not queue behind a running script.
	purposeUrgent
	// purposeSelectProbe connections only test whether the user may send a SELECT, so their database varies.
	purposeSelectProbe
	// purposeSharedReads and purposeExclusive connections carry commands whose replies may be large; see isolation.go.
	purposeSharedReads
	purposeExclusive
	// purposeKeyWatch connections have CLIENT TRACKING on, for clients that are blocked on several slots.
	purposeKeyWatch
	// purposeCache connections receive the invalidations of the reply cache.
	purposeCache
	// purposeInvalidations connections are those of a tracking.Feed.
	purposeInvalidations
)

// session is all the state that a backend connection has. Clients share connections only within one session.
type session struct {
	account *account
	sessionKey
	// referenceCount counts the session's clients, connections and pending SELECTs.
	referenceCount int
	// routes is indexed by routing.Node.Index.
	routes []route
	// extraKeyPermissions is indexed by the name of a command that calls code.
	extraKeyPermissions map[string]extraKeyPermission
	// isEmptinessProbeDenied: the user may not send the command of an emptinessProbe.
	isEmptinessProbeDenied bool
}

// sessionKey distinguishes the sessions of one account.
type sessionKey struct {
	protocol resp.Protocol
	database int
	purpose  purpose
	// isNoTouch: the session's connections have CLIENT NO-TOUCH on, if its user may send that.
	isNoTouch bool
	// leaseIndex is 0 unless the session's connections serve one client at a time; see lease.
	leaseIndex int
	// feed, if set, is told when a key changes that was read on the session's connections.
	feed *tracking.Feed
}

var defaultSessionKey = sessionKey{protocol: resp.RESP2, purpose: purposeDefault}

// route holds a session's connections to one node.
type route struct {
	// current is the shared connection that takes new requests, if one is ready.
	current *backendConn
	// idle has the dedicated connections that no client has claimed.
	shared, idle []*backendConn
	// After a failed dial there is no other until redialAt. Until then failureReply, if set, is the
	// reply to whatever needs a new connection.
	redialAt     time.Duration
	failureReply []byte
}

// getAccount returns the account of user, which it creates if there is none.
func (w *worker) getAccount(user acl.Identity) *account {
	a := w.accounts[user]
	if a == nil {
		a = &account{worker: w, Identity: user}
		a.permissions = acl.NewCache(w.scheduler, a.getSession(defaultSessionKey), w.wakeWaiters)
		w.accounts[user] = a
	}
	a.usedAt = w.now
	return a
}

// getDefaultSession returns the session of a new connection that has authenticated as user.
func (w *worker) getDefaultSession(user acl.Identity) *session {
	return w.getAccount(user).getSession(defaultSessionKey)
}

func (w *worker) getAuthCheckSession() task.Session {
	return w.getDefaultSession(acl.Identity{Kind: acl.AuthChecker})
}

// getCredentials returns the user name and password of the account. Both are empty if it has none.
func (a *account) getCredentials() redisclient.Credentials {
	if a.Kind == acl.ControlUser {
		return a.worker.proxy.Credentials()
	}
	return redisclient.Credentials{User: a.Name, Password: a.Password}
}

// getSession returns the session with key, which it creates if there is none.
func (a *account) getSession(key sessionKey) *session {
	for _, s := range a.sessions {
		if s.sessionKey == key {
			return s
		}
	}
	s := &session{account: a, sessionKey: key}
	a.sessions = append(a.sessions, s)
	return s
}

// removeIdleAccounts removes the accounts of client users that have neither clients nor connections.
// Beyond maxIdleAccounts, it first closes their idle connections.
func (w *worker) removeIdleAccounts() {
	hasTooMany := len(w.accounts) > len(w.clients)+maxIdleAccounts
	for user, a := range w.accounts {
		if a.clientCount > 0 || a.Kind != acl.ClientUser || w.now-a.usedAt <= sweepInterval {
			continue
		}
		for r := range a.iterateRoutes {
			for _, conn := range slices.Concat(r.shared, r.idle) {
				if hasTooMany && conn.isUnused() {
					conn.Close()
				}
			}
		}
		if a.connCount == 0 {
			delete(w.accounts, user)
		}
	}
}

// iterateRoutes is an iter.Seq of the routes of all sessions.
func (a *account) iterateRoutes(yield func(*route) bool) {
	for _, s := range a.sessions {
		for i := range s.routes {
			if !yield(&s.routes[i]) {
				return
			}
		}
	}
}

// countClient adds change to the number of the session's clients.
func (s *session) countClient(change int) {
	s.referenceCount += change
	s.account.clientCount += change
	s.account.usedAt = s.account.worker.now
}

// countConn adds change to the number of the session's connections, of the given kind.
func (s *session) countConn(kind connKind, change int) {
	s.referenceCount += change
	s.account.connCount += change
	if w := s.account.worker; kind == sharedConn {
		w.counters.SharedConns += int64(change)
	} else {
		w.counters.DedicatedConns += int64(change)
		w.proxy.dedicatedConnCount.Add(int64(change))
	}
}

// releaseOrRemove undoes countClient(1), and removes the session if nothing else uses it, so that
// failed SELECTs leave nothing behind.
func (s *session) releaseOrRemove() {
	if s.countClient(-1); s.referenceCount == 0 && s != s.account.sessions[0] {
		s.account.sessions = slices.DeleteFunc(s.account.sessions, func(other *session) bool { return other == s })
	}
}

// GetUrgentSession implements task.Session.
func (s *session) GetUrgentSession() task.Session {
	return s.account.getSession(sessionKey{protocol: s.protocol, purpose: purposeUrgent})
}

// GetConn implements task.Session.
func (s *session) GetConn(n *routing.Node) (task.Conn, []byte) {
	level := withSmallWrites
	if n.Member.HasOutputLimit && s.purpose == purposeDefault && s.account.Kind != acl.AuthChecker {
		level = exclusive
	}
	conn, failure := s.getIsolatedConn(n, level, nil)
	if conn == nil {
		return nil, failure
	}
	return conn, nil
}

// getRoute returns the route to n. The pointer is valid until the next call.
func (s *session) getRoute(n *routing.Node) *route {
	if missingCount := int(n.Index) + 1 - len(s.routes); missingCount > 0 {
		s.routes = append(s.routes, make([]route, missingCount)...)
	}
	return &s.routes[n.Index]
}

func (conn *backendConn) getRoute() *route { return conn.session.getRoute(conn.node) }

// getSharedConn returns a ready shared connection to the usable node n. If there is none, it starts a
// dial and returns either an error reply or nothing, which means wait.
func (s *session) getSharedConn(n *routing.Node) (conn *backendConn, failure []byte) {
	route := s.getRoute(n)
	if route.current != nil {
		return route.current, nil
	}
	stalledCount := 0
	for _, conn := range route.shared {
		switch {
		case !conn.isReady:
			return nil, nil
		case conn.isPaused:
		case conn.isStalled:
			stalledCount++
		case !conn.waitRounds.IsBlocked():
			route.current = conn
			return conn, nil
		}
	}
	switch {
	case stalledCount >= maxStalledConns || len(route.shared) >= maxSharedConns:
	case s.account.worker.now < route.redialAt:
		return nil, route.failureReply
	default:
		route.shared = append(route.shared, s.dialNode(n, sharedConn, nil))
	}
	return nil, nil
}

// delayDial prevents dials until redialAt. failureReply, if set, is the reply to what needs one until then.
func (r *route) delayDial(redialAt time.Duration, failureReply []byte) {
	r.redialAt, r.failureReply = redialAt, failureReply
}

// divertNewRequests makes new requests use another shared connection than conn.
func (r *route) divertNewRequests(conn *backendConn) {
	if r.current == conn {
		r.current = nil
		conn.worker.routing.NextGeneration()
	}
}

// removeConn forgets a connection that has closed.
func (r *route) removeConn(conn *backendConn) {
	r.divertNewRequests(conn)
	r.shared = slices.DeleteFunc(r.shared, func(other *backendConn) bool { return other == conn })
	r.removeIdle(conn)
	conn.endPendingDial()
	if !conn.isReady && conn.closeError != nil {
		conn.reportDialFailure()
	}
}
