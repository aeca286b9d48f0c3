// Package task runs work that takes several round trips as coroutines on a worker's event loop,
// and sends their commands to the cluster. The packages that implement commands are written
// against it, and so do not depend on the proxy's core.
package task

import (
	"iter"
	"math"
	"time"

	"github.com/slotwise/slotwise/internal/collections"
	"github.com/slotwise/slotwise/proxy/routing"
)

// Never is a time that the clock does not reach.
const Never = time.Duration(math.MaxInt64)

// Scheduler runs the tasks of one event loop. Only that loop's goroutine may use it.
type Scheduler struct {
	routing *routing.Table
	post    func(func())

	ready, sleeping collections.Queue[*Task]
	nextTimer       time.Duration
}

// NewScheduler returns a scheduler whose tasks use table and its clock. post runs a function on
// the event loop, and may be called from any goroutine.
func NewScheduler(table *routing.Table, post func(func())) *Scheduler {
	return &Scheduler{routing: table, post: post, nextTimer: Never}
}

// Now returns the event loop's time.
func (s *Scheduler) Now() time.Duration { return *s.routing.Now }

// Spawn starts a background task, which first runs in the next RunReady.
func (s *Scheduler) Spawn(body func(*Task)) { s.SpawnFor(Origin{ArrivedAt: s.Now()}, body) }

// SpawnFor is like Spawn, for a task that serves a client's command.
func (s *Scheduler) SpawnFor(origin Origin, body func(*Task)) {
	t := &Task{Origin: origin, Routing: s.routing, scheduler: s}
	t.resume, _ = iter.Pull(func(yield func(struct{}) bool) {
		t.yield = yield
		body(t)
	})
	t.Wake()
}

// HasReady reports whether RunReady has a task to run.
func (s *Scheduler) HasReady() bool { return s.ready.Len() > 0 }

// RunReady runs each woken task until it waits again or ends.
func (s *Scheduler) RunReady() {
	s.ready.Drain(func(t *Task) {
		t.isReady = false
		_, isRunning := t.resume()
		t.isDone = !isRunning
	})
}

// GetNextTimer returns when FireTimers next has a task to wake, or Never.
func (s *Scheduler) GetNextTimer() time.Duration { return s.nextTimer }

// FireTimers wakes the tasks whose Pause has expired or, if wakeAll is set, all that have a time limit.
func (s *Scheduler) FireTimers(wakeAll bool) {
	s.nextTimer = Never
	s.sleeping.Drain(func(t *Task) {
		t.isSleeping = false
		if wakeAll || s.Now() >= t.wakeAt {
			t.Wake()
		} else {
			t.setTimer(t.wakeAt)
		}
	})
}
