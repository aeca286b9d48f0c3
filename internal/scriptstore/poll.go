package scriptstore

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/slotwise/slotwise/internal/recordstore"
	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/scripts"
)

// maxLookupCount is the number of SHAs from which no further job joins a read of the store.
const maxLookupCount = 2048

// pollState is the part of a Store that only the poll goroutine uses.
type pollState struct {
	// known is the latest header, but with the highest flushStamp that this process has seen.
	known header
	// ownerID is the node that had the store's slot at the latest poll.
	ownerID string
	// isFlushLost is true if the store's flushStamp is lower than that of known.
	isFlushLost            bool
	hasImported, hasWarned bool
	// lostAt is when this proxy last found that the store may lack scripts, and reportedLostAt when another did.
	lostAt, reportedLostAt              time.Time
	nextMaintenanceAt, nextIndexCheckAt time.Time
	deniedUntil, skipWaitUntil          time.Time
	// flushedSHAs are those of scripts that a flush has removed, and that calls in flight may reload until purgeUntil.
	flushedSHAs []string
	purgeUntil  time.Time
	closeOnce   sync.Once
}

// runPoll is the store's recordstore.PollFunc. It runs the queued jobs, and maintains the store when that is due.
func (s *Store) runPoll(ctx context.Context) (interval time.Duration, isComplete bool) {
	s.closeOnce.Do(func() {
		context.AfterFunc(ctx, s.hash.Router.CloseIdle)
		context.AfterFunc(ctx, s.replicaRouter.CloseIdle)
	})
	jobs := s.takeJobs()
	err := s.checkPermissions(ctx)
	if err = s.runLookups(ctx, jobs, err); err == nil {
		s.hasPolled.Store(true)
	}
	s.runWrites(ctx, jobs, err)
	if !time.Now().Before(s.nextMaintenanceAt) {
		s.nextMaintenanceAt = time.Now().Add(redisclient.ApplyJitter(recordstore.PollInterval))
		if err == nil {
			s.purgeNodes(ctx)
			s.isFailing.Store(s.recordError(ctx, s.maintainStore(ctx)) != nil)
		}
	}
	return max(time.Until(s.nextMaintenanceAt), time.Millisecond), true
}

// takeJobs removes the oldest jobs from the queue, until they have maxLookupCount SHAs.
func (s *Store) takeJobs() (jobs []*job) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	for shaCount := 0; len(jobs) < len(s.jobs) && shaCount < maxLookupCount; jobs = append(jobs, s.jobs[len(jobs)]) {
		shaCount += len(s.jobs[len(jobs)].shas)
	}
	if s.jobs = slices.Delete(s.jobs, 0, len(jobs)); len(s.jobs) > 0 {
		s.watch.RequestPoll()
	}
	return jobs
}

// recordError updates the store's status for the result err of an operation. It returns errDenied for a denial, and
// otherwise err.
func (s *Store) recordError(ctx context.Context, err error) error {
	switch {
	case err == nil || errors.Is(err, errDenied) || ctx.Err() != nil:
	case redisclient.IsDenied(err):
		s.isDenied.Store(true)
		s.deniedUntil = time.Now().Add(recordstore.DeniedInterval)
		if !s.hasWarned {
			s.hasWarned = true
			s.log.Warn("the script store is off, so proxies do not share scripts; grant the control user the rules of \"Script store\" in docs/security.md", zap.Error(err))
		}
		return errDenied
	default:
		if s.errorCount.Add(1); !s.isFailing.Swap(true) {
			s.log.Warn("cannot use the script store; this proxy keeps its scripts, and stores them later", zap.Error(err))
		}
	}
	return err
}

// checkPermissions returns errDenied while the control user lacks a permission, and tests that again at deniedUntil.
func (s *Store) checkPermissions(ctx context.Context) error {
	if !s.isDenied.Load() {
		return nil
	} else if time.Now().Before(s.deniedUntil) {
		return errDenied
	}
	s.deniedUntil = time.Now().Add(recordstore.DeniedInterval)
	if s.hash.checkPermissions(ctx) != nil {
		return errDenied
	}
	s.isDenied.Store(false)
	s.log.Info("the script store is on")
	return nil
}

// runLookups reads the header, and completes the lookups among jobs. If err is set, it only fails them with that.
func (s *Store) runLookups(ctx context.Context, jobs []*job, err error) error {
	var shas []string
	for _, j := range jobs {
		shas = append(shas, j.shas...)
	}
	var found []metadata
	foundAt := time.Now()
	if err == nil {
		// After an outage, other proxies have yet to write the scripts that they got meanwhile.
		if found, err = s.readMetadata(ctx, shas); err == nil && (s.isUnreadable.Load() || !s.hasPolled.Load() && s.wasDeleted(ctx)) {
			s.lostAt = time.Now()
			s.replicaRouter.CloseIdle()
		}
		s.registry.RevealRestored() // before a denial makes clients stop waiting for the store
		err = s.recordError(ctx, err)
		s.isUnreadable.Store(err != nil && !errors.Is(err, errDenied))
	}
	result := jobResult{
		err: err, foundAt: foundAt, flushStamp: s.registry.GetFlushStamp(),
		mayBeRestoring: err == nil && (!s.hasPolled.Load() || isRecent(s.lostAt) || isRecent(s.reportedLostAt)),
	}
	for _, j := range jobs {
		if j.items == nil && j.action == nil {
			if err == nil {
				result.found, found = found[:len(j.shas)], found[len(j.shas):]
			}
			j.done <- result
		}
	}
	return err
}

// isRecent reports whether proxies may still be restoring the store after a loss at lostAt.
func isRecent(lostAt time.Time) bool { return time.Since(lostAt) < recordstore.PropagationDelay }

// wasDeleted reports whether the store is absent although a proxy has written it. Each write leaves indexScript in the
// node's script cache, which outlives the keys.
func (s *Store) wasDeleted(ctx context.Context) bool {
	if s.known.id != "" {
		return false
	}
	ctx, cancel := context.WithTimeout(ctx, recordstore.Timeout)
	defer cancel()
	reply, _ := s.hash.Router.DoIdempotent(ctx, s.hash.Key, "SCRIPT", "EXISTS", scripts.SHA([]byte(indexScript)))
	return slices.Equal(redisclient.ParseStrings(reply), []string{"1"})
}

// readMetadata is Hash.readMetadata, and applies the header. It leaves out scripts that a lost flush has removed.
func (s *Store) readMetadata(ctx context.Context, shas []string) ([]metadata, error) {
	ctx, cancel := context.WithTimeout(ctx, recordstore.Timeout)
	defer cancel()
	current, found, err := s.hash.readMetadata(ctx, shas)
	if err != nil {
		return nil, err
	}
	if err = s.applyHeader(ctx, current); s.isFlushLost {
		omitFlushed(found, s.known.flushStamp)
	}
	return found, err
}

// applyHeader reacts to a loss or a flush that current shows.
func (s *Store) applyHeader(ctx context.Context, current header) error {
	if current.flushStamp > max(s.known.flushStamp, s.registry.GetFlushStamp()) {
		if err := s.followFlush(ctx, current.flushStamp); err != nil {
			return err
		}
	}
	if current.lossStamp > s.known.lossStamp {
		lostAt, err := s.convertNodeTime(ctx, current.lossStamp)
		if err != nil {
			return err
		}
		s.reportedLostAt = lostAt
	}
	// A promoted replica can lack the latest writes, although other proxies have raised its revision since.
	ownerID := s.findOwnerID()
	isLost := s.known.id != "" && (current.id != s.known.id || current.revision < s.known.revision)
	if isLost || ownerID != s.ownerID {
		s.registry.ForgetStored()
		s.nextMaintenanceAt = time.Time{}
	}
	if isLost {
		s.lossCount.Add(1)
		s.lostAt = time.Now()
	}
	s.isFlushLost = current.flushStamp < s.known.flushStamp
	current.flushStamp = max(current.flushStamp, s.known.flushStamp)
	s.known, s.ownerID = current, ownerID
	s.usage.Store(&current.usage)
	return nil
}

// findOwnerID returns the ID of the primary that has the store's slot, or "".
func (s *Store) findOwnerID() string {
	owner, err := redisclient.FindOwner(s.hash.Router.GetShards(), []byte(s.hash.Key))
	if err != nil {
		return ""
	}
	return owner.ID
}
