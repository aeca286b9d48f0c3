// Package scriptstore keeps script bodies in the cluster, so that every proxy can run a script that any proxy has seen.
//
// The store is one hash. A proxy writes a body when a node has accepted it, fetches one when a client calls an unknown
// SHA, and polls the hash's header. A new flush stamp there means SCRIPT FLUSH: the proxy removes the scripts that it
// registered earlier. A new id means a loss: the proxy writes its scripts again.
//
// One goroutine, in poll.go and write.go, does all writes and all reads of the header on the primary, so they are totally ordered. The
// methods here queue jobs for it, and concurrent jobs share round trips.
package scriptstore

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sync/singleflight"
	"golang.org/x/time/rate"

	"github.com/slotwise/slotwise/internal/metrics"
	"github.com/slotwise/slotwise/internal/recordstore"
	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/scripts"
)

const (
	// evaluatedRate and evaluatedBurst limit how many new EVAL bodies each rate limiter admits per second, and at once.
	// A body counts once more for each evaluatedCostBytes.
	evaluatedRate      = 100
	evaluatedBurst     = 400
	evaluatedCostBytes = 8 << 10
	// maxReservedBodies is how many new bodies of each client may use Store.reservedLimiter.
	maxReservedBodies = 32
)

// errDenied is the result of every job while the control user lacks a permission.
var errDenied = errors.New("the control user may not use the script store")

var errTimeout = errors.New("its node has not answered in time")

// Memory bounds the memory for fetching and analysing bodies, as *memory.Budget does.
type Memory interface {
	RunAnalysis(sourceSize int, analyze func())
	GetMaxScriptSize() int
	GetMaxRegistrySize() int64
}

// Options configure a Store. Only Log may be nil.
type Options struct {
	Poller   *recordstore.Poller
	Registry *scripts.Registry
	Memory   Memory
	Log      *zap.Logger
}

// Store is one proxy's access to the script store. It is safe for concurrent use.
type Store struct {
	registry *scripts.Registry
	memory   Memory
	log      *zap.Logger
	// hash is for the poll goroutine, whose connection must be idle when it waits for replicas. bodies is the same key,
	// for any goroutine.
	hash, bodies Hash
	// replicaRouter has connections that may read from replicas.
	replicaRouter *redisclient.Router
	// fallbackSemaphore holds an element for each running lookUpWithoutPrimary.
	fallbackSemaphore chan struct{}
	watch             *recordstore.Watch
	fetches           singleflight.Group
	snapshotLock      chan struct{} // holds an element while a Snapshot exists
	// reservedLimiter admits the first bodies of each client, so that another client's one-off bodies cannot exclude them.
	reservedLimiter, sharedLimiter *rate.Limiter

	// isUnreadable: the latest read of the header has failed. isFailing is also set by a failed write.
	isDenied, isFailing, isUnreadable, hasPolled                        atomic.Bool
	usage                                                               atomic.Pointer[Usage]
	fetchCount, missCount, writeCount, skipCount, lossCount, errorCount atomic.Uint64

	mutex sync.Mutex
	jobs  []*job

	pollState
}

// job is work for the poll goroutine. It has a lookup of shas, items to store or an action.
type job struct {
	shas  []string
	items []scripts.StoreItem
	// action runs after the header has been read.
	action func(context.Context) error
	// done receives the result once. It is buffered, since the caller may have timed out.
	done chan jobResult
}

// jobResult is the outcome of a job. All but err is for a lookup.
type jobResult struct {
	err     error
	found   []metadata
	foundAt time.Time
	// replica, if set, has given found in place of the primary.
	replica *Hash
	// flushStamp is the registry's at foundAt.
	flushStamp int64
	// mayBeRestoring is true if the store was lost so recently that other proxies may not have restored their scripts,
	// or if the scripts of migrations have yet to be imported.
	mayBeRestoring bool
}

// New returns a store that works while options.Poller runs. It must be called before that, and before options.Registry
// is used concurrently.
func New(options Options) *Store {
	shared := options.Poller.Router
	s := &Store{
		registry: options.Registry, memory: options.Memory, log: cmp.Or(options.Log, zap.NewNop()), snapshotLock: make(chan struct{}, 1),
		hash:          Hash{Router: recordstore.NewRouter(shared.Config, shared.GetShards), Key: recordstore.ScriptStoreKey},
		bodies:        Hash{Router: shared, Key: recordstore.ScriptStoreKey},
		replicaRouter: recordstore.NewRouter(shared.Config, shared.GetShards), fallbackSemaphore: make(chan struct{}, maxFallbackCount),
		reservedLimiter: rate.NewLimiter(evaluatedRate, evaluatedBurst), sharedLimiter: rate.NewLimiter(evaluatedRate, evaluatedBurst),
	}
	s.replicaRouter.OnConnect = func(ctx context.Context, conn *redisclient.Conn) error {
		_, err := conn.Do(ctx, "READONLY")
		return err
	}
	s.usage.Store(new(Usage))
	s.registry.HideRestored()
	s.watch = options.Poller.AddWatch(s.runPoll)
	return s
}

// IsEnabled is false for a nil store, and while the control user lacks a permission.
func (s *Store) IsEnabled() bool { return s != nil && !s.isDenied.Load() }

// Stats returns the current counters.
func (s *Store) Stats() metrics.ScriptStore {
	usage := s.usage.Load()
	return metrics.ScriptStore{
		Scripts: usage.Count, Bytes: usage.Bytes, IsAvailable: s.hasPolled.Load() && s.IsEnabled() && !s.isFailing.Load(),
		FetchCount: s.fetchCount.Load(), MissCount: s.missCount.Load(), WriteCount: s.writeCount.Load(),
		SkipCount: s.skipCount.Load(), LossCount: s.lossCount.Load(), ErrorCount: s.errorCount.Load(),
	}
}

// queueJob queues j for the poll goroutine, and returns j.
func (s *Store) queueJob(j *job) *job {
	j.done = make(chan jobResult, 1)
	s.mutex.Lock()
	defer s.mutex.Unlock()
	s.jobs = append(s.jobs, j)
	s.watch.RequestPoll()
	return j
}

// cancelJob removes j from the queue, unless it has started.
func (s *Store) cancelJob(j *job) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	s.jobs = slices.DeleteFunc(s.jobs, func(queued *job) bool { return queued == j })
}

// runJob queues j, and waits for its result or the end of ctx. A job that has not started by then never does.
func (s *Store) runJob(ctx context.Context, j *job) jobResult {
	select {
	case result := <-s.queueJob(j).done:
		return result
	case <-ctx.Done():
		s.cancelJob(j)
		return jobResult{err: errTimeout}
	}
}

// retryAttempts calls attempt until it succeeds, a node rejects it or timeout has passed, and returns the last error.
// It returns nil for errDenied.
func retryAttempts(timeout time.Duration, attempt func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	for {
		err := attempt(ctx)
		if errors.Is(err, errDenied) {
			return nil
		}
		isFinal := err == nil || redisclient.IsRejected(err) || redisclient.HasCode(err, "BUSY", "OOM", "MISCONF", "NOREPLICAS")
		if isFinal || redisclient.Sleep(ctx, recordstore.RetryInterval) != nil {
			return err
		}
	}
}

// retryJob is retryAttempts for runs of j. Each has its own copy, since the poll goroutine may still hold an earlier one.
func (s *Store) retryJob(timeout time.Duration, j job) error {
	return retryAttempts(timeout, func(ctx context.Context) error { return s.runJob(ctx, new(j)).err })
}

// AdmitEvaluated reports whether the reply to an EVAL of script should wait for Save. bodyCount counts the client's new
// bodies. A script that is not admitted is stored in the background once it is used again. It does not block.
func (s *Store) AdmitEvaluated(script *scripts.Script, bodyCount *int) bool {
	if tier, isRegistered := s.registry.GetStoredTier(script); tier != scripts.NoTier || !isRegistered {
		return false
	}
	// A body is charged once, however many calls bring it before it is stored.
	if sha := script.Original.SHA; s.registry.GetRequestedTier(sha) == scripts.NoTier {
		size, now := len(script.Original.Body), time.Now()
		cost := 1 + size/evaluatedCostBytes
		if *bodyCount++; !fitsTier(size, scripts.TierEvaluated) ||
			(*bodyCount > maxReservedBodies || !s.reservedLimiter.AllowN(now, cost)) && !s.sharedLimiter.AllowN(now, cost) {
			s.skipCount.Add(1)
			return false
		}
		s.registry.RequestTier(sha, scripts.TierEvaluated)
	}
	return !s.isFailing.Load()
}

// Save stores items, whose scripts a node has accepted and the registry has. It blocks for at most recordstore.Timeout.
// After a failure the scripts are stored in the background, so it reports none.
func (s *Store) Save(items ...scripts.StoreItem) {
	if !s.IsEnabled() {
		return
	}
	for index := range items {
		items[index].RegisteredAt = time.Now()
	}
	timeout := recordstore.Timeout
	if s.isFailing.Load() {
		timeout = recordstore.PollInterval / 2 // so that an outage does not delay each of an application's scripts as much
	}
	if s.retryJob(timeout, job{items: items}) != nil {
		for _, item := range items {
			s.registry.RequestTier(item.SHA, item.Tier)
		}
	}
}

// Flush empties the store and the registry, and blocks for at most timeout. Other proxies follow at their next poll.
func (s *Store) Flush(timeout time.Duration) error {
	if s == nil {
		return nil
	}
	return s.retryJob(timeout, job{action: s.flushStore})
}
