// Package keywatch tells blocked clients when their keys may have data, without reading or changing that data. It
// learns of changes from CLIENT TRACKING, and polls where that is not available.
//
// One Watcher serves all of a proxy's workers, so that the waiters on a key share its probes and form one FIFO queue.
package keywatch

import (
	"container/list"
	"time"

	"github.com/slotwise/slotwise/proxy/acl"
	"github.com/slotwise/slotwise/proxy/routing"
	"github.com/slotwise/slotwise/proxy/task"
)

const (
	// tickInterval is the period of the watcher's timer, and the shortest polling interval.
	tickInterval = task.PollInterval
	// TimeoutLead is how long before its timeout a waiter gets OnTimeoutNear at the earliest.
	TimeoutLead = 3 * tickInterval
	// A sweep probes every key again, because a node sends no invalidation for a key that is created on the target of a
	// slot migration, or for a change of a consumer group. unstableSweepInterval applies while the routes are unstable.
	sweepInterval, unstableSweepInterval = time.Second, 2 * tickInterval
	// minProbeSpacing lengthens the intervals of sweeps and polls, so that each averages at most one command in this time.
	minProbeSpacing = 500 * time.Microsecond
)

// Backend is what a Watcher needs from the proxy's core.
type Backend interface {
	// GetWatchConn is task.Session.GetConn for a RESP3 connection of user in database, which only the watcher uses.
	GetWatchConn(user acl.Identity, database int, n *routing.Node) (conn Conn, failure []byte)
}

// Conn is a backend connection that can receive push messages.
type Conn interface {
	task.Conn
	SetPushHandler(handler task.PushHandler)
}

// Kind says what a waiter does with the data in its keys.
type Kind struct {
	// Name is the same for waiters that compete for the data. They are notified in FIFO order, and only as many as
	// find data. If it is empty, the waiter consumes nothing, and is notified of every change.
	Name string
	// NeedsKey: the deletion of a key ends the wait too.
	NeedsKey bool
}

// Waiter is one blocked command. Its exported fields must not change after Watcher.Add. Its functions are called on
// the watcher's event loop.
type Waiter struct {
	// User may read Keys, which are stored names in the nodes' own Database.
	User     acl.Identity
	Database int
	Keys     [][]byte
	Kind     Kind
	// Timeout counts from Watcher.Add, and may be task.Never.
	Timeout time.Duration
	// OnReady receives the ascending indexes of the keys that may have data. It is not called again before Watcher.Resume.
	OnReady func(keyIndexes []int)
	// OnTimeoutNear is called once. Until then the waiter needs no timer, of which an event loop handles only few cheaply.
	OnTimeoutNear func()

	// subscriptions is parallel to Keys.
	subscriptions []subscription
	// isNotified: OnReady has been called since the latest Resume, at notifiedAt.
	isNotified bool
	notifiedAt time.Duration
}

// Watcher runs on one event loop. Its methods may be called from any goroutine, and take effect in order.
type Watcher struct {
	backend   Backend
	scheduler *task.Scheduler
	routing   *routing.Table
	post      func(func())

	keys       map[keyID]*watchedKey
	queueCount int
	// deadlines has the waiters that await OnTimeoutNear.
	deadlines map[*Waiter]time.Duration
	// dialingKeys wait for a connection, and polledKeys for the next poll.
	dialingKeys, polledKeys []*watchedKey
	conns                   map[Conn]*watchConn
	denials                 map[denialID]time.Duration

	isTimerRunning bool
	// tickedAt, polledAt and sweptAt are when those last ran. generation was the routing table's at tickedAt.
	tickedAt, polledAt, sweptAt time.Duration
	generation                  uint64
}

// New returns a watcher for the event loop that has scheduler and table, and on which post runs functions.
func New(backend Backend, scheduler *task.Scheduler, table *routing.Table, post func(func())) *Watcher {
	return &Watcher{
		backend: backend, scheduler: scheduler, routing: table, post: post, keys: map[keyID]*watchedKey{},
		deadlines: map[*Waiter]time.Duration{}, conns: map[Conn]*watchConn{}, denials: map[denialID]time.Duration{},
	}
}

// Add starts the wait of waiter, which has found no data. It is also notified of data that has arrived since.
func (w *Watcher) Add(waiter *Waiter) {
	w.post(func() {
		if waiter.Timeout != task.Never {
			w.deadlines[waiter] = w.scheduler.Now() + waiter.Timeout
		}
		waiter.subscriptions = make([]subscription, len(waiter.Keys))
		for i, name := range waiter.Keys {
			q := w.getQueue(keyID{waiter.Database, string(name)}, waiter)
			waiter.subscriptions[i] = subscription{queue: q, element: q.waiters.PushBack(waiter)}
		}
		w.advanceQueuesOf(waiter)
		if !w.isTimerRunning {
			w.isTimerRunning, w.sweptAt = true, w.scheduler.Now()
			w.scheduler.Spawn(w.runTimer)
		}
	})
}

// Resume continues the wait of a notified waiter that has found no data. If isIncomplete is set, it could not check
// all the keys that were ready, and they are polled.
func (w *Watcher) Resume(waiter *Waiter, isIncomplete bool) {
	w.post(func() {
		waiter.isNotified = false
		for i := range waiter.subscriptions {
			if s := &waiter.subscriptions[i]; s.leaveRound(false) && isIncomplete {
				s.queue.key.trackedOn = nil
				w.deferProbe(s.queue.key, &w.polledKeys)
			}
		}
		w.advanceQueuesOf(waiter)
	})
}

// Remove ends the wait of waiter. If it has been notified, its keys may have data for the next waiters.
func (w *Watcher) Remove(waiter *Waiter) {
	w.post(func() {
		delete(w.deadlines, waiter)
		for i := range waiter.subscriptions {
			s := &waiter.subscriptions[i]
			s.leaveRound(true)
			if s.queue.waiters.Remove(s.element); s.queue.waiters.Len() == 0 {
				delete(s.queue.key.queues, s.queue.id)
				w.queueCount--
			}
		}
		w.advanceQueuesOf(waiter)
	})
}

// getQueue returns the queue of waiter on the key with id. It creates both if necessary.
func (w *Watcher) getQueue(id keyID, waiter *Waiter) *queue {
	key := w.keys[id]
	if key == nil {
		key = &watchedKey{keyID: id, queues: map[queueID]*queue{}}
		w.keys[id] = key
	}
	key.user = waiter.User
	kindID := queueID{Kind: waiter.Kind}
	if waiter.Kind.Name == "" {
		kindID.reader = waiter
	}
	q := key.queues[kindID]
	if q == nil {
		q = &queue{id: kindID, key: key, waiters: list.New()}
		q.isReady = key.trackedOn != nil && q.mayHaveData()
		key.queues[kindID] = q
		w.queueCount++
	}
	return q
}

// runTimer does the periodic work until no key is watched. A connection that becomes ready also ends its Pause.
func (w *Watcher) runTimer(t *task.Task) {
	for ; len(w.keys) > 0; t.Pause(w.tickedAt + tickInterval) {
		now := t.Now()
		w.retryProbes(&w.dialingKeys)
		if now < w.tickedAt+tickInterval {
			continue
		}
		w.tickedAt = now
		w.announceTimeouts()
		w.followOwnerChanges()
		if now-w.polledAt >= time.Duration(countQueues(w.polledKeys))*minProbeSpacing {
			w.polledAt = now
			w.retryProbes(&w.polledKeys)
		}
		w.pollDialingKeys()
		interval := sweepInterval
		if !w.routing.IsStable() {
			interval = unstableSweepInterval
		}
		if now-w.sweptAt >= max(interval, time.Duration(w.queueCount)*minProbeSpacing) {
			w.sweptAt = now
			w.sweepKeys()
		}
	}
	w.isTimerRunning = false
}

func countQueues(keys []*watchedKey) (queueCount int) {
	for _, key := range keys {
		queueCount += len(key.queues)
	}
	return queueCount
}

func (w *Watcher) announceTimeouts() {
	for waiter, deadline := range w.deadlines {
		if deadline-w.scheduler.Now() <= TimeoutLead {
			delete(w.deadlines, waiter)
			waiter.OnTimeoutNear()
		}
	}
}

// followOwnerChanges probes the keys whose slots have changed owners.
func (w *Watcher) followOwnerChanges() {
	if w.generation == w.routing.Generation {
		return
	}
	w.generation = w.routing.Generation
	for _, key := range w.keys {
		if key.trackedOn != nil && key.trackedOn.node != w.getOwner(key) {
			key.trackedOn = nil
			w.probeKey(key)
		}
	}
}

// sweepKeys probes the keys that have waiters, and forgets the others and expired denials.
func (w *Watcher) sweepKeys() {
	now := w.scheduler.Now()
	for id, key := range w.keys {
		if len(key.queues) == 0 && !key.isProbePending {
			delete(w.keys, id)
		}
		for _, q := range key.queues {
			q.abandonOverdueRound(now)
			w.advanceQueue(q)
		}
		w.probeKey(key)
	}
	for id := range w.denials {
		if !w.isDenied(id) {
			delete(w.denials, id)
		}
	}
}
