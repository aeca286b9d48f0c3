package keyrules

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/slotwise/slotwise/internal/recordstore"
	"github.com/slotwise/slotwise/internal/redisclient"
)

// store reads and writes the record. It caches the rules that it has seen, and writes back any that the cluster loses. It
// is safe for concurrent use.
type store struct {
	keyspace keyspace
	records  recordstore.Store
	// ownRules are the rules that this process registers at start.
	ownRules []string
	log      *zap.Logger

	// updateMutex is held through each update.
	updateMutex sync.Mutex
	cache       atomic.Pointer[cachedRecord]
}

// cachedRecord is the last record that a store read or wrote. It is immutable.
type cachedRecord struct {
	record
	// text was the content of the record's key at readTime. It is empty if the key did not exist.
	text     string
	readTime time.Time
}

// isLoaded reports whether any read has succeeded.
func (c *cachedRecord) isLoaded() bool { return !c.readTime.IsZero() }

// newStore returns a store that uses router. log may be nil.
func newStore(router *redisclient.Router, ownRules []string, log *zap.Logger) *store {
	return &store{
		keyspace: keyspace{router}, ownRules: ownRules, log: cmp.Or(log, zap.NewNop()),
		records: recordstore.Store{Router: router, Key: recordKey, MaxBytes: maxRecordBytes},
	}
}

func (s *store) getCached() *cachedRecord { return cmp.Or(s.cache.Load(), &cachedRecord{}) }

// refreshRecord reads the record, and restores it from the cache if necessary.
func (s *store) refreshRecord(ctx context.Context) (record, error) {
	return s.updateRecord(ctx, func(r record) (record, error) { return r, nil })
}

// updateRecord replaces the current record with the result of edit by compare-and-set, so edit may be called again.
func (s *store) updateRecord(ctx context.Context, edit func(record) (record, error)) (record, error) {
	s.updateMutex.Lock()
	defer s.updateMutex.Unlock()
	for range recordstore.MaxAttempts {
		text, stored, err := s.readRecord(ctx)
		if err != nil {
			return record{}, err
		}
		current := stored.mergeRecord(s.getRestorableRecord(ctx, stored))
		s.cache.Store(&cachedRecord{current, text, time.Now()})
		next, err := edit(current)
		if err == nil && next.exceedsRuleLimit() {
			err = errTooManyRules
		}
		if err != nil || slices.Equal(next.Rules, stored.Rules) {
			return current, err
		}
		writeContext, cancel := context.WithTimeout(ctx, recordstore.Timeout)
		written, err := s.records.CompareAndSet(writeContext, text, next.encodeJSON(), 0)
		cancel()
		if errors.Is(err, recordstore.ErrConflict) {
			continue
		} else if err != nil {
			return current, fmt.Errorf("write the record of key rules: %w", err)
		}
		if !slices.Equal(current.Rules, stored.Rules) {
			s.log.Info("restored the record of key rules", zap.Int64("generation", next.Generation))
		}
		s.cache.Store(&cachedRecord{next, written.Text, time.Now()})
		return next, nil
	}
	return record{}, fmt.Errorf("the record of key rules changed during each of %d attempts to write it", recordstore.MaxAttempts)
}

// readRecord returns the stored text and its decoding. A corrupt record decodes as empty, so the next write replaces it.
func (s *store) readRecord(ctx context.Context) (text string, stored record, err error) {
	ctx, cancel := context.WithTimeout(ctx, recordstore.Timeout)
	defer cancel()
	value, err := s.records.Read(ctx)
	if err != nil {
		return "", record{}, fmt.Errorf("read the record of key rules: %w", err)
	}
	if value.Text == "" {
		return "", record{}, nil
	}
	if stored, err = decodeRecord(value.Text); errors.Is(err, errCorrupt) {
		if value.Text != s.getCached().text {
			s.log.Warn(err.Error(), zap.String("key", recordKey))
		}
		err = nil
	}
	return value.Text, stored, err
}

// getRestorableRecord returns the part of the cached record that may be merged into stored. A cache older than
// recordstore.PropagationDelay may have missed the removal of a rule that stored lacks. Such a rule is kept only if keys are stored
// under it, which excludes a removal, or if this process could register it again. If a scan fails or times out, the rule
// is kept, since that rejects keys and hides none.
func (s *store) getRestorableRecord(ctx context.Context, stored record) record {
	cached := s.getCached().record
	if time.Since(s.getCached().readTime) > recordstore.PropagationDelay {
		ctx, cancel := context.WithTimeout(ctx, recordstore.Timeout)
		defer cancel()
		for _, e := range cached.listLiveEntries() {
			if stored.findEntry(e.Rule).Phase != "" || s.keyspace.checkNoKeysHidden(ctx, cached, e.Rule, false) != nil {
				continue
			}
			if !slices.Contains(s.ownRules, e.Rule) || isHiddenKeyError(s.keyspace.checkNoKeysHidden(ctx, cached, e.Rule, true)) {
				cached = cached.withoutRule(e.Rule)
			}
		}
	}
	if stored.mergeRecord(cached).exceedsRuleLimit() {
		return record{}
	}
	return cached
}
