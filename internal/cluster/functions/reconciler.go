// Package functions keeps the function libraries of a cluster's primaries identical. It copies a library to a primary
// that lacks it only when that cannot undo a deletion, and reports every other difference as Drift.
package functions

import (
	"context"
	"slices"
	"strings"
	"sync"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sync/semaphore"

	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/scripts"
)

// minPassInterval is the minimum time between the starts of two passes.
const minPassInterval = 100 * time.Millisecond

// Health is the state of the nodes' health checks, by node ID.
type Health interface {
	// IsHealthy reports whether the node passed its last check.
	IsHealthy(id string) bool
	// IsUnresponsive reports whether the node has timed out and has not replied since. MarkUnresponsive records a timeout.
	IsUnresponsive(id string) bool
	MarkUnresponsive(id string)
}

// Memory is the memory limit of the process.
type Memory interface {
	// GetMaxLibrarySize returns the size of the largest library that may be analysed.
	GetMaxLibrarySize() int
	// GetMaxPayloadSize returns the size of the largest reply that may be read, and the most memory that the results of
	// all analyses may hold.
	GetMaxPayloadSize() int
	// RunAnalysis calls analyze, which analyses sourceSize bytes of Lua code, once there is memory for it.
	RunAnalysis(sourceSize int, analyze func())
}

// DefaultMemory is the Memory of a process that has no configured limit.
type DefaultMemory struct{}

// GetMaxLibrarySize implements Memory.
func (DefaultMemory) GetMaxLibrarySize() int { return scripts.MaxLibraryBytes }

// GetMaxPayloadSize implements Memory. It is the servers' default limit of an argument.
func (DefaultMemory) GetMaxPayloadSize() int { return 512 << 20 }

// RunAnalysis implements Memory.
func (DefaultMemory) RunAnalysis(_ int, analyze func()) { analyze() }

// Nodes is this package's access to a cluster.
type Nodes struct {
	Pool   *redisclient.Pool
	Health Health
	Memory Memory
}

// Reconciler runs reconciliation passes, one at a time, on the goroutine that calls Run. It is safe for concurrent use.
type Reconciler struct {
	nodes        Nodes
	log          *zap.Logger
	onRestricted func(map[string]*scripts.Library)
	preloader
	// changeLock is held while a worker or a pass changes libraries.
	changeLock *semaphore.Weighted
	wake       chan struct{}

	// These belong to Run's goroutine.
	history   *libraryHistory
	versions  *versionCache
	conflicts map[string]*scripts.Library
	// isUnlisted is true if the last pass could not list a primary's libraries, for lack of permission or memory.
	isUnlisted bool
	// lastSnapshot is the last snapshot of the previous pass.
	lastSnapshot snapshot

	mutex   sync.Mutex
	shards  []*redisclient.Shard
	waiters []func()
	stopped bool
	// drift is written only by Run's goroutine, which may read it without mutex.
	drift    []Drift
	copiedAt map[nodeFunction]time.Time
	// anyLoading is true if a primary replied LOADING in the last pass.
	anyLoading bool
}

// nodeFunction is a lower-case function name on the node at address.
type nodeFunction struct{ address, function string }

// NewReconciler returns a Reconciler that loads preloads once on every primary, replacing other versions. After each
// pass it calls onRestricted with the library of each restricted function, by lower-case name, or nil if there are none.
func NewReconciler(nodes Nodes, preloads []scripts.Library, onRestricted func(map[string]*scripts.Library), log *zap.Logger) *Reconciler {
	return &Reconciler{
		nodes: nodes, log: log, onRestricted: onRestricted,
		preloader:  preloader{nodes: nodes, libraries: preloads, loaded: map[string]bool{}},
		changeLock: semaphore.NewWeighted(1), wake: make(chan struct{}, 1),
		history: newLibraryHistory(), versions: newVersionCache(nodes.Memory, log), copiedAt: map[nodeFunction]time.Time{},
	}
}

// Run runs the requested passes until ctx ends.
func (r *Reconciler) Run(ctx context.Context) {
	for stopped := false; !stopped; {
		select {
		case <-r.wake:
		case <-ctx.Done():
		}
		started := time.Now()
		stopped = ctx.Err() != nil
		r.mutex.Lock()
		shards, waiters := r.shards, r.waiters
		r.waiters, r.stopped = nil, stopped
		r.mutex.Unlock()

		if len(shards) > 0 && !stopped {
			r.preloadLibraries(ctx, shards)
			r.runPass(ctx, shards)
			r.versions.evictUnused(r.history.latest)
			r.onRestricted(findRestricted(r.history.latest, r.conflicts))
		}
		for _, done := range waiters {
			done()
		}
		_ = redisclient.Sleep(ctx, minPassInterval-time.Since(started))
	}
}

// ListFunctions returns, by the lower-case name of each function in the latest pass, whether it provably uses no key outside
// KEYS. It returns nil if a primary's libraries cannot be listed. Only onRestricted may call it.
func (r *Reconciler) ListFunctions() map[string]bool {
	if r.isUnlisted {
		return nil
	}
	usesOnlyKeys, isSeen := map[string]bool{}, map[string]bool{}
	for _, i := range r.history.latest {
		for _, l := range i.libraries {
			if isSeen[l.digest] && l.digest != "" {
				continue
			}
			isSeen[l.digest] = true
			isKeysOnly := map[string]bool{}
			for _, function := range l.keysOnlyFunctions {
				isKeysOnly[function] = true
			}
			for _, function := range l.functions {
				inOtherVersions, hasOtherVersions := usesOnlyKeys[function]
				usesOnlyKeys[function] = isKeysOnly[function] && (inOtherVersions || !hasOtherVersions)
			}
		}
	}
	return usesOnlyKeys
}

// SetShards sets the shards whose primaries later passes examine.
func (r *Reconciler) SetShards(shards []*redisclient.Shard) {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	r.shards = shards
}

// Reconcile requests a pass that starts after this call; concurrent requests share one. After that pass and its call of
// onRestricted, or once Run has stopped, done is called from another goroutine. done must not block, and may be nil.
func (r *Reconciler) Reconcile(done func()) {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	switch {
	case done == nil:
	case r.stopped:
		go done()
	default:
		r.waiters = append(r.waiters, done)
	}
	redisclient.SendSignal(r.wake)
}

// NeedsPass reports whether the last pass left work to retry: preloading, or a primary that was loading its data.
func (r *Reconciler) NeedsPass() bool {
	finished, _ := r.PreloadStatus()
	r.mutex.Lock()
	defer r.mutex.Unlock()
	return r.anyLoading || !finished
}

// CopiedSince reports whether a pass that ended within maxAge copied function to the node at address, or detected
// another proxy's copy. A library that is new to the whole cluster is not a copy. Only after a copy can "Function not
// found" be attributed to the server, since a function can return the same error.
func (r *Reconciler) CopiedSince(address, function string, maxAge time.Duration) bool {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	copiedAt, ok := r.copiedAt[nodeFunction{address, strings.ToLower(function)}]
	return ok && time.Since(copiedAt) <= maxAge
}

// Drift returns the libraries on which the primaries disagreed after the last pass.
func (r *Reconciler) Drift() []Drift {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	return slices.Clone(r.drift)
}

// TryLockFunctions prevents copies until UnlockFunctions. It fails while another caller or a pass holds the lock.
func (r *Reconciler) TryLockFunctions() bool { return r.changeLock.TryAcquire(1) }

// UnlockFunctions releases the lock of a successful TryLockFunctions, and requests a pass to record the caller's change.
func (r *Reconciler) UnlockFunctions() {
	r.changeLock.Release(1)
	r.Reconcile(nil)
}
