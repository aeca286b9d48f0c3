package keywatch

import (
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/acl"
	"github.com/slotwise/slotwise/proxy/routing"
	"github.com/slotwise/slotwise/slots"
)

// FormatProbe returns a read-only command whose reply is null if key does not exist. Unlike EXISTS, it causes no
// keymiss event and does not count in keyspace_misses.
func FormatProbe(key string) []byte { return resp.Command("MEMORY", "USAGE", key, "SAMPLES", "1") }

// IsRefusal reports whether reply says that a node's ACL or configuration does not allow a command.
func IsRefusal(reply []byte) bool { return resp.HasAnyCode(reply, "NOPERM", "ERR") }

type keyID struct {
	database int
	name     string
}

// watchedKey is a key that has waiters, or has had some since the latest sweep.
type watchedKey struct {
	keyID
	// user is that of the newest waiter.
	user   acl.Identity
	queues map[queueID]*queue
	// trackedOn, if set, will get an invalidation when the key changes.
	trackedOn *watchConn
	// exists is the result of the latest probe.
	exists bool
	// isProbePending: a probe is in flight, or the key is in the watcher's dialingKeys or polledKeys.
	isProbePending bool
}

// denialID stands for a node's refusal of CLIENT TRACKING, or else of a probe, to user.
type denialID struct {
	user       acl.Identity
	isTracking bool
}

func (w *Watcher) recordDenial(id denialID) { w.denials[id] = w.scheduler.Now() }

func (w *Watcher) isDenied(id denialID) bool {
	deniedAt, isKnown := w.denials[id]
	return isKnown && w.scheduler.Now()-deniedAt <= acl.MaxDenialAge
}

// chooseUser returns the user that probes key: one that may track it if possible, and preferably the control user,
// whose connections serve all waiters.
func (w *Watcher) chooseUser(key *watchedKey) (user acl.Identity, mayProbe bool) {
	for _, needsTracking := range []bool{true, false} {
		for _, user := range []acl.Identity{{Kind: acl.ControlUser}, key.user} {
			if !w.isDenied(denialID{user, false}) && (!needsTracking || !w.isDenied(denialID{user, true})) {
				return user, true
			}
		}
	}
	return acl.Identity{}, false
}

func (w *Watcher) getOwner(key *watchedKey) *routing.Node {
	return w.routing.GetOwner(slots.Of([]byte(key.name)))
}

// probeKey asks the owner of key whether it exists, which also starts its tracking, unless a probe is pending.
func (w *Watcher) probeKey(key *watchedKey) {
	if key.isProbePending || len(key.queues) == 0 {
		return
	}
	n := w.getOwner(key)
	if !n.IsUsable() {
		w.routing.Discovery.Refresh("")
		key.trackedOn = nil
		w.deferProbe(key, &w.polledKeys)
		return
	}
	user, mayProbe := w.chooseUser(key)
	if !mayProbe {
		w.pollByWaiters(key)
		return
	}
	switch conn, failure := w.backend.GetWatchConn(user, key.database, n); {
	case failure != nil:
		w.recordDenial(denialID{user, false})
		w.probeKey(key)
	case conn == nil:
		w.deferProbe(key, &w.dialingKeys)
	default:
		key.isProbePending = true
		w.getConn(conn, user, key.database, n).sendProbe(key)
	}
}

// deferProbe appends key to the watcher's dialingKeys or polledKeys, unless a probe is pending.
func (w *Watcher) deferProbe(key *watchedKey, keys *[]*watchedKey) {
	if !key.isProbePending {
		key.isProbePending, *keys = true, append(*keys, key)
	}
}

// retryProbes empties the watcher's dialingKeys or polledKeys, and probes them.
func (w *Watcher) retryProbes(keys *[]*watchedKey) {
	deferred := *keys
	*keys = nil
	for _, key := range deferred {
		key.isProbePending = false
		w.probeKey(key)
	}
}

// pollDialingKeys polls the keys whose nodes refuse the watcher's connections, perhaps only because of maxclients.
func (w *Watcher) pollDialingKeys() {
	deferred := w.dialingKeys
	w.dialingKeys = nil
	for _, key := range deferred {
		key.isProbePending = false
		if n := w.getOwner(key); n != nil && n.HasDialError() {
			w.pollByWaiters(key)
		} else {
			w.deferProbe(key, &w.dialingKeys)
		}
	}
}

// pollByWaiters has a waiter of each queue check a key that cannot be probed now. Its own command follows redirects.
func (w *Watcher) pollByWaiters(key *watchedKey) {
	key.trackedOn = nil
	w.deferProbe(key, &w.polledKeys)
	w.markReady(key, func(*queue) bool { return true })
}

// probe is the task.Receiver of one probe.
type probe struct {
	conn *watchConn
	key  *watchedKey
}

// ReceiveReply implements task.Receiver.
func (p probe) ReceiveReply(reply []byte) bool {
	w, key := p.conn.watcher, p.key
	switch key.isProbePending = false; {
	case IsRefusal(reply):
		w.recordDenial(denialID{p.conn.user, false})
		key.trackedOn = nil
		w.probeKey(key)
	case resp.IsError(reply):
		if err := resp.ParseRetryable(reply); err.IsClusterError() {
			w.routing.HandleError(err, p.conn.node)
		}
		w.pollByWaiters(key)
	default:
		p.recordResult(!resp.IsNull(reply))
	}
	return true
}

func (p probe) recordResult(exists bool) {
	w, key := p.conn.watcher, p.key
	mayHaveChanged := key.trackedOn != p.conn
	if key.exists, key.trackedOn = exists, p.conn; !p.conn.isTracking {
		key.trackedOn = nil
		w.deferProbe(key, &w.polledKeys)
	}
	for _, q := range key.queues {
		if !exists && !q.isInRound() {
			q.round = nil
		}
	}
	// What a consumer may take can change without an invalidation, so each sweep notifies one.
	w.markReady(key, func(q *queue) bool { return q.mayHaveData() && (mayHaveChanged || q.id.reader == nil) })
}

// HandleConnLoss implements task.Receiver.
func (p probe) HandleConnLoss(error) {
	p.key.isProbePending, p.key.trackedOn = false, nil
	p.conn.watcher.deferProbe(p.key, &p.conn.watcher.polledKeys)
}
