package scriptstore

import (
	"context"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/slotwise/slotwise/internal/recordstore"
	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/scripts"
)

const (
	// clockSampleCount is how often the node's clock is read to convert a flush stamp. The fastest reply decides.
	clockSampleCount = 3
	// purgeTimeout bounds one check of the nodes for flushed scripts.
	purgeTimeout = 250 * time.Millisecond
	// purgeRetryTimeout is how long that check is repeated while a node does not answer.
	purgeRetryTimeout = 5 * time.Second
)

// flushStore is the action of Flush.
func (s *Store) flushStore(ctx context.Context) error {
	ctx, cancel := context.WithTimeoutCause(ctx, recordstore.Timeout, errTimeout)
	defer cancel()
	current, err := s.hash.applyUpdate(ctx, update{operation: "flush"}, max(s.known.flushStamp, s.registry.GetFlushStamp()))
	if redisclient.HasCode(err, "MISCONF", "NOREPLICAS") {
		return s.deferFlush(ctx)
	} else if err != nil {
		return err
	}
	// The caller flushes the nodes afterwards, so purgeNodes has nothing to do. It also reports a failure of the disk.
	_, _ = s.registry.FlushBefore(time.Now(), current.flushStamp)
	s.lostAt, s.reportedLostAt, s.flushedSHAs = time.Time{}, time.Time{}, nil
	s.known.id = "" // a loss before the flush does not matter
	if err := s.applyHeader(ctx, current); err != nil {
		return err
	}
	s.waitForReplicas(ctx)
	return s.retireMigrationHashes(ctx, func(Hash) error { return nil })
}

// deferFlush is flushStore for a node that rejects writes. It applies the flush to this proxy, and leaves it to
// maintainStore to record it, like a flush that the store has lost.
func (s *Store) deferFlush(ctx context.Context) error {
	sample, err := s.readClock(ctx)
	if err != nil {
		return err
	}
	s.known.flushStamp, s.isFlushLost, s.hasImported = max(sample.ServerTime.UnixMicro(), s.known.flushStamp+1), true, true
	_, _ = s.registry.FlushBefore(time.Now(), s.known.flushStamp)
	return nil
}

// readClock samples the clock of the store's node.
func (s *Store) readClock(ctx context.Context) (sample redisclient.ClockSample, err error) {
	err = s.hash.Router.WithOwner(ctx, s.hash.Key, func(conn *redisclient.Conn) (err error) {
		sample, err = conn.ReadClock(ctx)
		return err
	})
	return sample, err
}

// followFlush applies another proxy's flush with flushStamp to the registry. Scripts that clients have sent since remain.
func (s *Store) followFlush(ctx context.Context, flushStamp int64) error {
	flushedAt, err := s.convertNodeTime(ctx, flushStamp)
	if err != nil {
		return err
	}
	removedSHAs, err := s.registry.FlushBefore(flushedAt, flushStamp)
	if err != nil {
		s.log.Warn("cannot apply SCRIPT FLUSH to the state directory", zap.Error(err))
	}
	s.nextMaintenanceAt = time.Time{}
	if len(removedSHAs) > 0 {
		// Until now, calls of the removed scripts have reloaded them on the nodes.
		s.flushedSHAs = slices.Compact(slices.Sorted(slices.Values(append(s.flushedSHAs, removedSHAs...))))
		s.flushedSHAs = s.flushedSHAs[:min(len(s.flushedSHAs), int(tierLimits[scripts.TierLoaded].Count))]
		s.purgeUntil = time.Now().Add(recordstore.PollInterval / 2)
		s.purgeNodes(ctx)
	}
	return nil
}

// convertNodeTime returns the local time of nodeTime, which is in Unix microseconds on the clock of the store's node.
// The result is early by at most one round trip, and never late, so the two clocks need not agree.
func (s *Store) convertNodeTime(ctx context.Context, nodeTime int64) (local time.Time, err error) {
	for range clockSampleCount {
		sample, err := s.readClock(ctx)
		if err != nil {
			return local, err
		}
		if estimate := sample.SentAt.Add(-max(sample.ServerTime.Sub(time.UnixMicro(nodeTime)), 0)); estimate.After(local) {
			local = estimate
		}
	}
	return local, nil
}

// purgeNodes flushes the script cache of each node that has one of flushedSHAs, unless that script is in the store
// again. Otherwise a call by SHA would still find it there. It forgets flushedSHAs after a check that begins after
// purgeUntil and does not time out, or else purgeRetryTimeout later.
func (s *Store) purgeNodes(ctx context.Context) {
	shas := slices.DeleteFunc(slices.Clone(s.flushedSHAs), func(sha string) bool { return s.registry.FindBySHA([]byte(sha)) != nil })
	startedAt := time.Now()
	ctx, cancel := context.WithTimeout(ctx, purgeTimeout)
	defer cancel()
	if len(shas) > 0 {
		forEachLiveNode(redisclient.ListNodes(s.hash.Router.GetShards()...), func(node *redisclient.Node) { s.purgeNode(ctx, node, shas) })
	}
	hasTimedOut := time.Since(startedAt) >= purgeTimeout
	if startedAt.After(s.purgeUntil) && !hasTimedOut || startedAt.Sub(s.purgeUntil) > purgeRetryTimeout {
		s.flushedSHAs = nil
	}
}

func (s *Store) purgeNode(ctx context.Context, node *redisclient.Node, shas []string) {
	isCached, _ := s.queryScriptCache(ctx, node, shas)
	var cachedSHAs []string
	for index, sha := range shas {
		if isCached[index] {
			cachedSHAs = append(cachedSHAs, sha)
		}
	}
	if len(cachedSHAs) == 0 {
		return
	}
	if _, found, err := s.bodies.readMetadata(ctx, cachedSHAs); err == nil && slices.Contains(found, metadata{}) {
		_, _ = s.bodies.Router.DoOnNode(ctx, node, 0, "SCRIPT", "FLUSH")
	}
}
