package migrate

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/slotwise/slotwise/internal/migrate/cutover"
	"github.com/slotwise/slotwise/internal/recordstore"
	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/slots"
)

const (
	// nodeTimeout bounds each query of a primary, after which its stream counts as lost.
	nodeTimeout = 5 * time.Second
	// clusterFailoverTimeout bounds the attempts to follow all primaries. It outlasts a failover at the default node timeout.
	clusterFailoverTimeout = 30 * time.Second
)

// clusterStream is the changeSource of a rollback: the replication streams of all primaries. A slot migration appears as a
// deletion in one stream and a write in another. Their order is irrelevant, because a copy reads the key from its owner.
type clusterStream struct {
	streams  []*replicationStream
	controls []*redisclient.Conn
	// primaries is the result of describePrimaries for the nodes of streams.
	primaries []string
	// isOutdated is set once the cluster has other primaries.
	isOutdated atomic.Bool
}

// describePrimaries returns the sorted IDs of the primaries of shards, and whether each owns slots.
func describePrimaries(shards []*redisclient.Shard) (descriptions []string) {
	for _, shard := range shards {
		descriptions = append(descriptions, fmt.Sprint(shard.Primary.ID, len(shard.Slots) > 0))
	}
	slices.Sort(descriptions)
	return descriptions
}

// openClusterStream returns a stream that records in changes which of the application's keys change in the cluster.
func (m *migration) openClusterStream(ctx context.Context, changes *changeSet) (*clusterStream, error) {
	for startedAt := time.Now(); ; {
		s := &clusterStream{}
		shards, err := m.listPrimaries(ctx)
		for i := 0; err == nil && i < len(shards); i++ {
			err = m.followPrimary(ctx, s, shards[i], changes)
		}
		if err == nil {
			s.primaries = describePrimaries(shards)
			return s, nil
		}
		s.stopRecording()
		if redisclient.IsDenied(err) {
			return nil, fmt.Errorf("a rollback reads the replication stream of each primary, so the cluster's user needs PSYNC and REPLCONF: %w", err)
		}
		if redisclient.IsRejected(err) || time.Since(startedAt) > clusterFailoverTimeout || redisclient.Sleep(ctx, 100*time.Millisecond) != nil {
			return nil, fmt.Errorf("cannot read the replication stream of each primary: %w", err)
		}
	}
}

// followPrimary adds the stream of shard's primary to s.
func (m *migration) followPrimary(ctx context.Context, s *clusterStream, shard *redisclient.Shard, changes *changeSet) error {
	endpoint := m.Cluster.Endpoint(shard.Primary.Address, shard.Primary.ServerName)
	control, err := endpoint.Dial(ctx)
	if err != nil {
		return err
	}
	s.controls = append(s.controls, control)
	readOffset := func(ctx context.Context) (int64, error) {
		queryContext, cancel := context.WithTimeout(ctx, nodeTimeout)
		defer cancel()
		info, err := control.ReadInfo(queryContext, "replication")
		if err == nil && info.Get("role") != "master" {
			err = fmt.Errorf("%s has become a replica", endpoint.Address)
		}
		if err != nil {
			s.isOutdated.Store(true)
		}
		if ctx.Err() != nil {
			return 0, context.Cause(ctx)
		}
		return info.Int("master_repl_offset"), classifyNodeError(err)
	}
	if _, err := readOffset(ctx); err != nil {
		return err
	}
	stream, err := openStream(ctx, streamOptions{
		endpoint: endpoint, control: control, changes: changes, commandTable: m.commandTable, readServerOffset: readOffset,
		translateKey: func(commandName string, nodeDatabase int, nodeName []byte) (int, []byte, bool) {
			database, name, ok := m.keyFilter.translateKey(nodeDatabase, nodeName)
			if ok {
				m.fencedWrites.recordWrite(commandName, database, name)
			}
			return database, name, ok
		},
	})
	if err != nil {
		return err
	}
	s.streams = append(s.streams, stream)
	if m.Mode == DryRun {
		return nil
	}
	return selectStreamDatabase(ctx, control, shard)
}

// selectStreamDatabase makes 0 the current database of the replication stream of shard's primary, to which control is
// connected. A stream that starts midway contains no SELECT until the database changes.
func selectStreamDatabase(ctx context.Context, control *redisclient.Conn, shard *redisclient.Shard) error {
	info, err := control.ReadInfo(ctx, "keyspace")
	if err != nil {
		return err
	}
	// A node that rejects SELECT has one database, or the user is confined to one and scanCluster reports any other.
	if err := control.SelectDatabase(ctx, 1); redisclient.IsRejected(err) {
		return nil
	} else if err != nil {
		return err
	}
	if err := control.SelectDatabase(ctx, 0); err != nil {
		return err
	}
	if len(shard.Slots) == 0 {
		if len(info.KeyCounts()) > 0 {
			return errors.New("a primary is importing its first slot")
		}
		return nil
	}
	const writeScript = recordstore.IgnoreMaxMemory + `return redis.call('SET', KEYS[1], '', 'PX', '1')`
	// Two slots are tried, because a migrating one redirects the write.
	for _, slot := range []slots.Slot{shard.Slots[0].First, shard.Slots[len(shard.Slots)-1].Last} {
		if _, err = control.Do(ctx, "EVAL", writeScript, "1", cutover.ProbeKey+":{"+slots.TagFor(slot)+"}"); err == nil {
			break
		}
	}
	return err
}

func (s *clusterStream) waitForChanges(ctx context.Context) error {
	if s.isOutdated.Load() {
		return errChangesLost
	}
	for _, stream := range s.streams {
		if err := stream.waitForChanges(ctx); err != nil {
			return err
		}
	}
	return nil
}

func (s *clusterStream) hasEnded() bool {
	return s.isOutdated.Load() || slices.ContainsFunc(s.streams, (*replicationStream).hasEnded)
}

func (s *clusterStream) stopRecording() {
	for _, stream := range s.streams {
		stream.stopRecording()
	}
	for _, control := range s.controls {
		control.Close()
	}
}

// checkPrimaries returns errChangesLost, and ends the change source, if that does not follow exactly today's primaries.
func (m *migration) checkPrimaries(ctx context.Context) error {
	stream := m.changeSource.(*clusterStream)
	if shards, err := m.listPrimaries(ctx); err != nil || !slices.Equal(describePrimaries(shards), stream.primaries) {
		stream.isOutdated.Store(true)
		return errors.Join(errChangesLost, err)
	}
	return nil
}
