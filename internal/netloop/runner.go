package netloop

import (
	"context"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// maxWait caps a wait's timeout at a value that every driver can represent.
	maxWait = time.Hour
	// sweepInterval is how often closing connections are checked for their deadline.
	sweepInterval = 500 * time.Millisecond
)

// Bounds on the work of one loop iteration. Each ready connection gets one read and one write.
const (
	maxEvents          = 512
	maxAccepts         = 32
	readBufferSize     = 256 << 10
	maxSegments        = 64
	maxCiphertextBytes = 256 << 10
)

// socketOwner is the owner of a registered descriptor.
type socketOwner interface {
	// handleReadiness handles one event from the driver.
	handleReadiness(conditions readiness)
	// releaseSocket closes the descriptor without calling the core. It is idempotent.
	releaseSocket()
}

type registration struct {
	owner      socketOwner
	generation int32
}

// task is work posted to a loop. If the loop stops first, discard (when set) runs instead, to free the task's
// resources.
type task struct{ run, discard func() }

// Runner is one event loop. Apart from Post, its methods belong to the goroutine that calls Run.
type Runner struct {
	driver         driver
	core           Core
	batcher        batcher
	iterationCount uint64

	registrations  []registration // indexed by descriptor
	lastGeneration int32
	// interestChanges lists connections whose interest may differ from the driver's. It is applied at the end of the
	// loop iteration, by which time most of them have been closed.
	interestChanges []*conn
	// closeDeadlines holds the deadline of each connection that outlived its Close.
	closeDeadlines map[*conn]time.Duration
	nextSweep      time.Duration

	readBuffer [readBufferSize]byte
	readSize   int
	segments   [maxSegments][]byte
	tlsBuffers *tlsBuffers // allocated for the first TLS connection

	// Dials and handshakes run in background, and end with lifetime.
	background sync.WaitGroup
	lifetime   context.Context
	cancel     context.CancelFunc

	hasTasks atomic.Bool
	mutex    sync.Mutex // guards the fields below
	tasks    []task
	stopped  bool
}

var _ Loop = (*Runner)(nil)

// New returns a loop that uses the named driver. It holds descriptors until its Run returns.
func New(name Driver) (*Runner, error) {
	d, err := newDriver(name)
	if err != nil {
		return nil, err
	}
	lifetime, cancel := context.WithCancel(context.Background())
	return &Runner{driver: d, readSize: readBufferSize, closeDeadlines: map[*conn]time.Duration{}, lifetime: lifetime, cancel: cancel}, nil
}

// Run drives core, starting with an immediate iteration, and returns nil when ctx ends. By then it has closed every
// connection, without calling their handlers, and left no goroutine. It may be called once.
func (r *Runner) Run(ctx context.Context, core Core) error {
	defer r.releaseResources()
	running := true
	defer context.AfterFunc(ctx, func() { r.Post(func() { running = false }) })()

	r.core = core
	events := make([]event, 0, maxEvents)
	for {
		now := Now()
		timeout, maxBatchDelay := r.runIteration(now, events)
		if !running {
			return nil
		}
		batchDelay := min(r.batcher.computeDelay(len(events), maxBatchDelay), timeout)
		var err error
		if events, err = r.driver.waitForEvents(events[:0], now, timeout, batchDelay); err != nil {
			return err
		}
	}
}

// runIteration delivers events and runs the posted tasks. It returns the timeout of the next wait, and the core's
// maxBatchDelay.
func (r *Runner) runIteration(now time.Duration, events []event) (timeout, maxBatchDelay time.Duration) {
	r.iterationCount++
	r.batcher.beginIteration(now)
	r.core.BeginIteration(now)
	for _, e := range events {
		if entry := r.registrations[e.fd]; entry.owner != nil && entry.generation == e.generation {
			entry.owner.handleReadiness(e.ready)
		}
	}
	if r.hasTasks.Load() {
		for _, posted := range r.takeTasks() {
			posted.run()
		}
	}
	wakeAt, maxBatchDelay := r.core.EndIteration()

	for _, c := range r.interestChanges {
		c.applyInterest()
	}
	clear(r.interestChanges)
	r.interestChanges = r.interestChanges[:0]

	timeout = maxWait
	if wakeAt != 0 {
		timeout = min(max(wakeAt, now)-now, maxWait)
	}
	if len(r.closeDeadlines) > 0 {
		r.expireClosingConns(now)
		timeout = min(timeout, r.nextSweep-now)
	}
	return timeout, maxBatchDelay
}

// expireClosingConns releases the connections whose close deadline has passed, at most once per sweepInterval.
func (r *Runner) expireClosingConns(now time.Duration) {
	if now < r.nextSweep {
		return
	}
	r.nextSweep = now + sweepInterval
	for c, deadline := range r.closeDeadlines {
		if now >= deadline {
			c.releaseSocket()
		}
	}
}

// SetReadSize implements [Loop].
func (r *Runner) SetReadSize(size int) { r.readSize = size }

// Post implements [Loop].
func (r *Runner) Post(f func()) { r.postTask(task{run: f}) }

// postTask queues t and interrupts the loop's wait, or discards t if the loop has stopped.
func (r *Runner) postTask(t task) {
	r.mutex.Lock()
	stopped := r.stopped
	if !stopped {
		r.tasks = append(r.tasks, t)
		if !r.hasTasks.Swap(true) {
			r.driver.interruptWait()
		}
	}
	r.mutex.Unlock()
	if stopped && t.discard != nil {
		t.discard()
	}
}

// postSocket runs open on the loop, or closes fd if the loop has stopped.
func (r *Runner) postSocket(fd int, open func()) {
	r.postTask(task{run: open, discard: func() { closeDescriptor(fd) }})
}

func (r *Runner) takeTasks() []task {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	tasks := r.tasks
	r.tasks = nil
	r.hasTasks.Store(false)
	return tasks
}

// releaseResources discards the posted tasks, closes every socket and the driver, and waits for background goroutines.
func (r *Runner) releaseResources() {
	r.mutex.Lock()
	r.stopped = true
	r.mutex.Unlock()
	r.cancel()
	for _, posted := range r.takeTasks() {
		r.postTask(posted) // discards it
	}
	for _, entry := range r.registrations {
		if entry.owner != nil {
			entry.owner.releaseSocket()
		}
	}
	r.background.Wait()
	r.driver.closeDriver()
}

// registerSocket starts polling fd for owner. It closes fd if it fails.
func (r *Runner) registerSocket(fd int, owner socketOwner, interest readiness) (socketID, error) {
	if missing := fd + 1 - len(r.registrations); missing > 0 {
		r.registrations = append(r.registrations, make([]registration, missing)...)
	}
	r.lastGeneration++
	id := socketID{int32(fd), r.lastGeneration}
	if err := r.driver.addSocket(id, interest); err != nil {
		return socketID{}, err
	}
	r.registrations[fd] = registration{owner, id.generation}
	return id, nil
}

// unregisterSocket closes a registered descriptor.
func (r *Runner) unregisterSocket(id socketID) {
	r.registrations[id.fd] = registration{}
	r.driver.closeSocket(id)
}
