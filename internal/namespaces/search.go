package namespaces

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
)

const (
	searchTimeout = time.Hour
	// searchRetryInterval is the time from the end of a failed search to the next.
	searchRetryInterval = time.Minute
)

// databaseSearch scans the cluster in the background for the databases that a namespace used before it was
// registered. Its methods belong to one goroutine.
type databaseSearch struct {
	Options
	// notify is called when a search has ended.
	notify func()

	isStarted bool
	// cancel ends the latest search. It is nil until there is one.
	cancel context.CancelFunc
	// outcome is nil unless the latest search has ended.
	outcome atomic.Pointer[searchOutcome]
}

type searchOutcome struct {
	// found has the Coverage Unsearched if the search failed.
	found   Entry
	endedAt time.Time
}

// getResult returns what the latest search has found, if it has ended.
func (s *databaseSearch) getResult() (databases []int, coverage Coverage) {
	if outcome := s.outcome.Load(); outcome != nil {
		return outcome.found.Databases, outcome.found.Coverage
	}
	return nil, Unsearched
}

// advanceState starts a search if the recorded coverage calls for one. It reports whether a result is still to be recorded.
func (s *databaseSearch) advanceState(ctx context.Context, recorded Coverage) (isPending bool) {
	outcome := s.outcome.Load()
	if outcome != nil && (recorded != Unsearched || time.Since(outcome.endedAt) >= searchRetryInterval) {
		s.outcome.Store(nil)
		outcome, s.isStarted = nil, false
	}
	if recorded != Unsearched && s.cancel != nil { // another proxy may have finished first
		s.cancel()
	}
	if recorded == Unsearched && !s.isStarted {
		ctx, s.cancel = context.WithCancel(ctx)
		s.isStarted = true
		s.Poller.StartTask(func() {
			found, err := s.findDatabases(ctx)
			if err != nil && ctx.Err() == nil {
				s.Log.Warn("cannot search for the databases of the namespace, so its FLUSHALL scans every primary", zap.Error(err))
			}
			s.outcome.Store(&searchOutcome{found, time.Now()})
			s.notify()
		})
	}
	return recorded == Unsearched && (outcome == nil || outcome.found.Coverage != Unsearched)
}

// findDatabases returns an entry with the databases that have keys.
func (s *databaseSearch) findDatabases(ctx context.Context) (Entry, error) {
	ctx, cancel := context.WithTimeout(ctx, searchTimeout)
	defer cancel()
	topology, found := s.ControlPlane.Topology(), Entry{Coverage: Complete}
	for _, shard := range topology.Shards {
		if err := s.Poller.Router.ScanNode(ctx, shard.Primary, "{"+s.Name+":*", func(key []byte) {
			if _, database, ok := ParseKey(key); ok {
				found = found.withDatabases([]int{database}, Unsearched)
			}
		}); err != nil {
			return Entry{Coverage: Unsearched}, err
		}
	}
	if s.ControlPlane.Topology().Layout != topology.Layout {
		return Entry{Coverage: Unsearched}, errors.New("slots have migrated during the search")
	}
	return found, nil
}
