package keywatch

import (
	"container/list"
	"time"
)

// roundTimeout is how long a round may last before a sweep starts the next, in case its waiters await a slow node.
const roundTimeout = 250 * time.Millisecond

// sequentialCount is how many waiters in a row are served one at a time, and so in exact order, before rounds grow.
const sequentialCount = 4

// queueID distinguishes the queues of one key.
type queueID struct {
	Kind
	// reader is the only waiter of a queue whose Kind has no name.
	reader *Waiter
}

// queue holds the waiters that compete for the data of one key, oldest first. They are notified in rounds. The
// first ones have one waiter. Later rounds double while all their waiters are served and otherwise shrink, so failed
// attempts stay proportional to the data, and the oldest waiter cannot keep losing to the others in its round.
type queue struct {
	id      queueID
	key     *watchedKey
	waiters *list.List
	// isReady: the key may have data that no waiter has been notified of.
	isReady bool
	// round is the latest round, or nil if the next is to count as the first.
	round *round
	// servedCount counts the waiters that have been served in rounds since the first.
	servedCount int
}

// round is a group of waiters that are notified together.
type round struct {
	startedAt time.Duration
	// pendingCount counts the waiters that have yet to report, and servedCount those that have left the queue.
	pendingCount, servedCount int
	// hasFailure: a waiter has found no data.
	hasFailure bool
}

// subscription is the membership of one waiter in one queue.
type subscription struct {
	queue   *queue
	element *list.Element
	// round is set while the waiter is pending in one.
	round *round
}

func (q *queue) isInRound() bool { return q.round != nil && q.round.pendingCount > 0 }

// mayHaveData interprets the latest probe of the key for the queue's waiters.
func (q *queue) mayHaveData() bool { return q.key.exists || q.id.NeedsKey }

func (q *queue) abandonOverdueRound(now time.Duration) {
	if q.isInRound() && now-q.round.startedAt >= roundTimeout {
		q.round, q.isReady = nil, true
	}
}

// joinRound adds the waiter to the queue's round, which it starts if none is running.
func (s *subscription) joinRound(now time.Duration) {
	q := s.queue
	if q.round == nil || q.round.hasFailure && !q.isInRound() && q.round.servedCount == 0 {
		q.servedCount = 0
	}
	if !q.isInRound() {
		q.round = &round{startedAt: now}
	}
	s.round, q.isReady = q.round, false
	s.round.pendingCount++
}

// leaveRound records the result of a waiter's attempt, and reports whether it was pending in a round.
func (s *subscription) leaveRound(wasServed bool) (wasPending bool) {
	if s.round == nil {
		return false
	}
	s.round.pendingCount--
	if s.round.hasFailure = s.round.hasFailure || !wasServed; wasServed {
		s.round.servedCount++
		s.queue.servedCount++
		// There may be more data. If the key has changed or can be probed now, the probe will tell.
		key := s.queue.key
		s.queue.isReady = s.queue.isReady || key.trackedOn != nil && s.queue.mayHaveData() || key.trackedOn == nil && key.isProbePending
	}
	s.round = nil
	return true
}

func (w *Watcher) advanceQueuesOf(waiter *Waiter) {
	for _, s := range waiter.subscriptions {
		w.advanceQueue(s.queue)
	}
}

// advanceQueue starts a round if q is ready, or else makes sure that a change of its key will be noticed. It does
// neither during a round, whose pops would only invalidate the key again.
func (w *Watcher) advanceQueue(q *queue) {
	switch {
	case q.isInRound() || q.waiters.Len() == 0:
	case q.isReady:
		w.startRound(q)
	case q.key.trackedOn == nil:
		w.probeKey(q.key)
	}
}

// startRound notifies the oldest waiters of q that are not busy with another notification. A round of one waits for a
// busy waiter, for up to roundTimeout, since that may yet need the key.
func (w *Watcher) startRound(q *queue) {
	waiterCount := 1
	if q.round != nil && q.round.hasFailure {
		waiterCount = max(q.round.servedCount, 1)
	} else if q.round != nil && q.servedCount >= sequentialCount {
		waiterCount = 2 * q.round.servedCount
	}
	isSequential := waiterCount == 1
	for element := q.waiters.Front(); element != nil && waiterCount > 0; element = element.Next() {
		switch waiter := element.Value.(*Waiter); {
		case !waiter.isNotified:
			w.notifyWaiter(waiter, q)
			waiterCount--
		case isSequential && w.scheduler.Now()-waiter.notifiedAt < roundTimeout:
			return
		}
	}
}

// notifyWaiter adds waiter to the rounds of cause and of its other ready queues.
func (w *Watcher) notifyWaiter(waiter *Waiter, cause *queue) {
	var keyIndexes []int
	for i := range waiter.subscriptions {
		s := &waiter.subscriptions[i]
		if s.queue == cause || s.queue.isReady {
			s.joinRound(w.scheduler.Now())
			keyIndexes = append(keyIndexes, i)
		}
	}
	waiter.isNotified, waiter.notifiedAt = true, w.scheduler.Now()
	waiter.OnReady(keyIndexes)
}

// markReady marks the queues of key for which isReady is true, and advances all of them.
func (w *Watcher) markReady(key *watchedKey, isReady func(*queue) bool) {
	for _, q := range key.queues {
		q.isReady = q.isReady || isReady(q)
		w.advanceQueue(q)
	}
}
