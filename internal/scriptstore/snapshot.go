package scriptstore

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/slotwise/slotwise/internal/scripts"
)

// Snapshot is a copy of the store, from which it is restored after a command that deletes all keys.
type Snapshot struct {
	store *Store
	items []scripts.StoreItem
	// flushStamp is the registry's when items were read.
	flushStamp int64
}

// TakeSnapshot copies the store, as far as it fits the largest size of a registry, higher tiers first. It blocks for at
// most timeout. Only one snapshot exists at a time, so the caller must call Restore unless there is an error.
func (s *Store) TakeSnapshot(timeout time.Duration) (*Snapshot, error) {
	select {
	case s.snapshotLock <- struct{}{}:
	case <-time.After(timeout):
		return nil, errors.New("an earlier flush is still restoring it")
	}
	snapshot := &Snapshot{store: s}
	if err := retryAttempts(timeout, snapshot.readItems); err != nil {
		<-s.snapshotLock
		return nil, err
	}
	// The write is for wasDeleted. A node that rejects it rejects the flush too.
	_ = s.retryJob(timeout, job{action: s.writeHeader})
	return snapshot, nil
}

func (snapshot *Snapshot) readItems(ctx context.Context) error {
	s := snapshot.store
	shas, err := s.bodies.ListSHAs(ctx)
	lookup := s.runJob(ctx, &job{shas: shas})
	if err = cmp.Or(lookup.err, err); err != nil {
		return err
	}
	snapshot.items, snapshot.flushStamp = nil, lookup.flushStamp
	remainingBytes := s.memory.GetMaxRegistrySize()
	for tier := scripts.TierLoaded; tier > scripts.NoTier; tier-- {
		for index, stored := range lookup.found {
			if stored.tier != tier || int64(stored.size) > remainingBytes {
				continue
			}
			body, err := s.bodies.readBody(ctx, shas[index])
			if errors.Is(err, errCorrupt) {
				continue
			} else if err != nil {
				return err
			}
			remainingBytes -= int64(len(body))
			snapshot.items = append(snapshot.items, scripts.StoreItem{SHA: []byte(shas[index]), Body: body, Tier: tier, RegisteredAt: lookup.foundAt})
		}
	}
	return nil
}

// Restore writes the snapshot's scripts to the store, unless that has been flushed since. It blocks for at most timeout.
func (snapshot *Snapshot) Restore(timeout time.Duration) error {
	s := snapshot.store
	defer func() { <-s.snapshotLock }()
	deadline := time.Now().Add(timeout)
	for batch := range splitIntoBatches(snapshot.items) {
		restoreBatch := func(ctx context.Context) error {
			if s.registry.GetFlushStamp() != snapshot.flushStamp {
				return nil
			}
			s.lostAt = time.Now()
			_, err := s.putItems(ctx, batch, ignoreMaxMemory) // an asynchronous flush may not have freed memory yet
			if err == nil {
				s.waitForReplicas(ctx)
			}
			return err
		}
		if err := s.retryJob(time.Until(deadline), job{action: restoreBatch}); err != nil {
			return err
		}
	}
	return nil
}
