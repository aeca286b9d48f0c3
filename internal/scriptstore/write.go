package scriptstore

import (
	"bytes"
	"cmp"
	"context"
	"iter"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/slotwise/slotwise/internal/recordstore"
	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/scripts"
)

// This file has the poll goroutine's writes: those of jobs, and those that maintain the store.

const (
	// maxBatchCount and maxBatchBytes bound one write, unless a single body is larger. maxBatchCount also bounds the
	// bodies from EVAL that are written in the background in each poll interval.
	maxBatchCount = 128
	maxBatchBytes = 512 << 10
	// replicaTimeout bounds a write's wait for replicas. After it has expired, no write waits for replicaBackoff.
	replicaTimeout = 200 * time.Millisecond
	replicaBackoff = 2 * time.Second
	// The index of reserved keys is read every indexCheckInterval, or every indexMemberDelay for each of its members if that is
	// longer. During a migration it has a member for each proxy, so a fixed interval would cost the square of their number.
	indexCheckInterval, indexMemberDelay = 5 * time.Second, 50 * time.Millisecond
)

// runWrites completes the jobs that are not lookups. If err is set, it only fails them with that.
func (s *Store) runWrites(ctx context.Context, jobs []*job, err error) {
	var items []scripts.StoreItem
	for _, j := range jobs {
		items = append(items, j.items...)
	}
	slices.SortFunc(items, func(a, b scripts.StoreItem) int {
		return cmp.Or(bytes.Compare(a.SHA, b.SHA), cmp.Compare(b.Tier, a.Tier))
	})
	items = slices.CompactFunc(items, func(a, b scripts.StoreItem) bool { return bytes.Equal(a.SHA, b.SHA) })
	// A flush that another proxy has just made precedes items, since their clients are still waiting.
	putErr := err
	for batch := range splitIntoBatches(items) {
		for isStored := false; !isStored && putErr == nil; {
			isStored, putErr = s.putItems(ctx, batch, obeyMaxMemory)
			putErr = s.recordError(ctx, putErr)
		}
	}
	if putErr == nil && slices.ContainsFunc(items, isLoaded) {
		s.waitForReplicas(ctx)
	}
	for _, j := range jobs {
		switch {
		case j.items != nil:
			j.done <- jobResult{err: putErr}
		case j.action != nil && err != nil:
			j.done <- jobResult{err: err}
		case j.action != nil:
			j.done <- jobResult{err: s.recordError(ctx, j.action(ctx))}
		}
	}
}

func isLoaded(item scripts.StoreItem) bool { return item.Tier == scripts.TierLoaded }

// splitIntoBatches yields items in parts within maxBatchCount and maxBatchBytes.
func splitIntoBatches(items []scripts.StoreItem) iter.Seq[[]scripts.StoreItem] {
	return func(yield func([]scripts.StoreItem) bool) {
		for remaining := items; len(remaining) > 0; {
			count, size := 1, len(remaining[0].Body)
			for ; count < min(len(remaining), maxBatchCount) && size+len(remaining[count].Body) <= maxBatchBytes; count++ {
				size += len(remaining[count].Body)
			}
			if !yield(remaining[:count]) {
				return
			}
			remaining = remaining[count:]
		}
	}
}

// applyUpdate is Hash.applyUpdate, and applies the resulting header.
func (s *Store) applyUpdate(ctx context.Context, u update) error {
	ctx, cancel := context.WithTimeout(ctx, recordstore.Timeout)
	defer cancel()
	if isRecent(s.lostAt) { // for proxies that start before all scripts are back
		u.lostAt = s.lostAt
	}
	current, err := s.hash.applyUpdate(ctx, u, s.known.flushStamp)
	if err != nil {
		return err
	}
	return s.applyHeader(ctx, current)
}

// writeHeader creates the store if it is absent, and restores its flush stamp and its entry in the index.
func (s *Store) writeHeader(ctx context.Context) error {
	return s.applyUpdate(ctx, newPutUpdate(nil, ignoreMaxMemory))
}

// putItems stores items, and marks them in the registry. isStored is false if it has applied a flush instead. Where
// policy is obeyMaxMemory, bodies from SCRIPT LOAD get limitOverrun, since that command works over maxmemory.
func (s *Store) putItems(ctx context.Context, items []scripts.StoreItem, policy memoryPolicy) (isStored bool, err error) {
	fitting := slices.DeleteFunc(slices.Clone(items), func(item scripts.StoreItem) bool { return !fitsTier(len(item.Body), item.Tier) })
	flushStamp := s.known.flushStamp
	if err = s.applyUpdate(ctx, newPutUpdate(fitting, policy)); redisclient.HasCode(err, "OOM") && slices.ContainsFunc(fitting, isLoaded) {
		err = s.applyUpdate(ctx, newPutUpdate(fitting, limitOverrun))
	}
	if err != nil || s.known.flushStamp != flushStamp {
		return false, err
	}
	if skipCount := len(items) - len(fitting); skipCount > 0 {
		s.skipCount.Add(uint64(skipCount))
		s.log.Warn("scripts are too large for the script store, so other proxies do not get them", zap.Int("count", skipCount))
	}
	s.writeCount.Add(uint64(len(fitting)))
	for _, item := range items {
		s.registry.MarkStored(item.SHA, item.Tier)
	}
	return true, nil
}

// waitForReplicas waits briefly until the replicas have the latest write. The write stands if they do not.
func (s *Store) waitForReplicas(ctx context.Context) {
	if time.Now().Before(s.skipWaitUntil) {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, 2*replicaTimeout)
	defer cancel()
	if s.hash.Router.WaitForReplicas(ctx, replicaTimeout) != nil {
		s.skipWaitUntil = time.Now().Add(replicaBackoff)
	}
}

// maintainStore restores a lost flush stamp or index entry, writes one batch of the scripts that the store lacks, and
// imports the scripts of migrations once.
func (s *Store) maintainStore(ctx context.Context) error {
	ctx, cancel := context.WithTimeoutCause(ctx, recordstore.Timeout, errTimeout)
	defer cancel()
	isRepairDue := s.isFlushLost
	if s.known.id != "" && !isRepairDue && !time.Now().Before(s.nextIndexCheckAt) {
		keys, err := s.readIndex(ctx)
		if isRepairDue = err == nil && !slices.Contains(keys, s.hash.Key); err == nil && !isRepairDue {
			s.nextIndexCheckAt = time.Now().Add(redisclient.ApplyJitter(max(indexCheckInterval, time.Duration(len(keys))*indexMemberDelay)))
		}
	}
	if isRepairDue {
		if err := s.writeHeader(ctx); err != nil {
			return err
		}
	}
	if err := s.putUnstored(ctx); err != nil || s.hasImported {
		return err
	}
	err := s.importMigrations(ctx)
	if s.hasImported = err == nil; redisclient.IsDenied(err) {
		return err
	}
	return nil // a migration's hash can be on a shard that is down
}

// putUnstored writes one batch of the registry's scripts that the store lacks. If more loaded ones may remain, it makes
// the next maintenance due.
func (s *Store) putUnstored(ctx context.Context) error {
	items, flushStamp := s.registry.ListUnstored(maxBatchCount), s.known.flushStamp
	if len(items) == 0 {
		return nil
	}
	hasMoreLoaded := len(items) == maxBatchCount && isLoaded(items[len(items)-1])
	shas := make([]string, len(items))
	for index, item := range items {
		shas[index] = string(item.SHA)
	}
	found, err := s.readMetadata(ctx, shas)
	if err != nil {
		return err
	}
	var absent []scripts.StoreItem
	for index, item := range items {
		if found[index].tier < item.Tier {
			absent = append(absent, item)
		} else {
			s.registry.MarkStored(item.SHA, found[index].tier)
		}
	}
	for batch := range splitIntoBatches(absent) {
		if s.known.flushStamp != flushStamp { // items may have been flushed
			return nil
		} else if _, err := s.putItems(ctx, batch, obeyMaxMemory); err != nil {
			return err
		}
	}
	if hasMoreLoaded {
		s.nextMaintenanceAt = time.Time{}
	}
	return nil
}
