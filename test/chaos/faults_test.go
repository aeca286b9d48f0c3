package chaos

import (
	"context"
	"fmt"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/internal/recordstore"
	"github.com/slotwise/slotwise/slots"
	"github.com/slotwise/slotwise/test/harness"
)

// fault is a disruption of a slot or its shard. inject returns when the cluster is healthy again.
type fault struct {
	name   string
	inject func(s *suite, slot slots.Slot)
}

var (
	plannedFailover = fault{"planned failover", func(s *suite, slot slots.Slot) {
		_, err := s.cluster.Failover(s.t.Context(), s.getSlotOwner(slot))
		require.NoError(s.t, err)
	}}

	keyByKeyMigration = fault{"key-by-key slot migration", func(s *suite, slot slots.Slot) {
		ctx := s.t.Context()
		migration, err := s.cluster.BeginSlotMigration(ctx, slot, s.pickOtherPrimary(slot))
		require.NoError(s.t, err)
		for range 3 { // clients run with no key, some keys, and then perhaps all keys migrated
			sleepContext(ctx, time.Duration(s.random.IntN(100))*time.Millisecond)
			_, err = migration.MigrateBatch(ctx, 1)
			require.NoError(s.t, err)
		}
		require.NoError(s.t, migration.Finish(ctx))
	}}

	storeSlotMigration = fault{"migration of the script store's slot", func(s *suite, _ slots.Slot) {
		keyByKeyMigration.inject(s, harness.SlotOf(recordstore.ScriptStoreKey))
	}}

	atomicMigration = fault{"atomic slot migration", func(s *suite, slot slots.Slot) {
		require.NoError(s.t, s.cluster.MigrateSlotAtomically(s.t.Context(), slot, s.pickOtherPrimary(slot)))
	}}

	primaryKilled = fault{"primary killed", func(s *suite, slot slots.Slot) {
		primary := s.getSlotOwner(slot)
		primary.Kill()
		s.waitForHealthyCluster()
		s.restartNode(primary)
	}}

	// The node restarts before any failover, with no keys, scripts or functions.
	primaryRestarted = fault{"primary restarted", func(s *suite, slot slots.Slot) { s.restartNode(s.getSlotOwner(slot)) }}

	primaryFrozen = fault{"primary frozen", func(s *suite, slot slots.Slot) {
		primary := s.getSlotOwner(slot)
		require.NoError(s.t, primary.Freeze())
		s.waitForHealthyCluster()
		require.NoError(s.t, primary.Thaw())
		s.waitForHealthyCluster()
	}}

	replicaRestarted = fault{"replica restarted", func(s *suite, slot slots.Slot) {
		replicas, err := s.cluster.Replicas(s.t.Context(), s.getSlotOwner(slot))
		require.NoError(s.t, err)
		require.NotEmpty(s.t, replicas)
		s.restartNode(replicas[0])
	}}
)

func (s *suite) getSlotOwner(slot slots.Slot) *localcluster.Node {
	node, err := s.cluster.Owner(s.t.Context(), slot)
	require.NoError(s.t, err)
	return node
}

// pickOtherPrimary returns a random primary that does not own slot.
func (s *suite) pickOtherPrimary(slot slots.Slot) *localcluster.Node {
	owner, primaries := s.getSlotOwner(slot), s.cluster.Shards()
	for {
		if other := primaries[s.random.IntN(len(primaries))]; other != owner {
			return other
		}
	}
}

func (s *suite) restartNode(node *localcluster.Node) {
	require.NoError(s.t, node.Restart(s.t.Context(), localcluster.RestartOptions{}))
	s.waitForHealthyCluster()
}

func (s *suite) waitForHealthyCluster() {
	require.NoError(s.t, s.cluster.WaitForConvergence(s.t.Context()))
}

// scriptCacheFault is an operation on each node's script cache that repeats at interval during a round.
type scriptCacheFault struct {
	name     string
	interval time.Duration
	apply    func(ctx context.Context, node *redis.Client) error
}

var scriptCacheFaults = []scriptCacheFault{
	{"script flushes", 10 * time.Millisecond, func(ctx context.Context, node *redis.Client) error {
		return node.ScriptFlush(ctx).Err()
	}},
	// Redis 8 and Valkey keep only the latest 500 scripts that were cached by EVAL.
	{"script evictions", 250 * time.Millisecond, func(ctx context.Context, node *redis.Client) error {
		_, err := node.Pipelined(ctx, func(pipeline redis.Pipeliner) error {
			for i := range 600 {
				pipeline.Eval(ctx, fmt.Sprint("return ", i), nil)
			}
			return nil
		})
		return err
	}},
	{"pings", time.Second, func(ctx context.Context, node *redis.Client) error { return node.Ping(ctx).Err() }},
}

// applyRepeatedly applies the fault to every running node until ctx is canceled, and returns the number of successful
// operations. An operation fails if its node is down.
func (s scriptCacheFault) applyRepeatedly(ctx context.Context, cluster *harness.Cluster) (successCount int) {
	for ; ctx.Err() == nil; sleepContext(ctx, s.interval) {
		for _, node := range cluster.Nodes() {
			if node.Running() && s.apply(ctx, node.Client()) == nil {
				successCount++
			}
		}
	}
	return successCount
}
