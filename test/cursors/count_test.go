package cursors_test

import (
	"context"
	"fmt"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/slots"
	"github.com/slotwise/slotwise/test/harness"
)

// runReshard migrates slotCount slots between two primaries with the server's own tool.
func runReshard(ctx context.Context, from, to *localcluster.Node, slotCount int) error {
	tool, err := localcluster.FindTool("cli")
	if err != nil {
		return err
	}
	output, err := exec.CommandContext(ctx, tool, "--cluster", "reshard", from.Address(), "--cluster-yes",
		"--cluster-from", from.ID(), "--cluster-to", to.ID(), "--cluster-slots", strconv.Itoa(slotCount)).CombinedOutput()
	if err != nil {
		return fmt.Errorf("%w: %s", err, output[max(len(output)-500, 0):])
	}
	return nil
}

func TestWholeKeyspaceCommandsAreExactWhileSlotsMove(t *testing.T) {
	t.Parallel()
	cluster := newStableCluster(t, 0)
	const slot, reshardedSlotCount = 14000, 200
	ctx, shards, proxy := t.Context(), cluster.Shards(), cluster.StartProxy()
	slotKeys := harness.FormatNames(harness.KeyInSlot(slot, ""), 500)
	keys := slices.Concat(harness.FormatNames("key:", 500), slotKeys)
	firstSlot, err := cluster.FirstSlot(ctx, shards[1])
	require.NoError(t, err)
	for offset := range slots.Slot(reshardedSlotCount) {
		keys = append(keys, harness.FormatNames(harness.KeyInSlot(firstSlot+offset, ""), 10)...)
	}
	conn := proxy.Dial()
	conn.CreateKeys(keys)
	requireExactCounts := func(t *testing.T) {
		for range 50 {
			require.EqualValues(t, len(keys), conn.MustDo("DBSIZE").Int)
		}
		require.Equal(t, len(keys), len(conn.MustDo("KEYS", "*").Elements))
		if _, counts, isListed := strings.Cut(conn.MustDo("INFO", "keyspace").Text, "db0:"); isListed {
			require.Contains(t, counts, fmt.Sprintf("keys=%d,", len(keys)))
		}
	}

	t.Run("resharding", func(t *testing.T) {
		repeatDuring(t, func(ctx context.Context) error { return runReshard(ctx, shards[1], shards[0], reshardedSlotCount) }, func() {
			requireExactCounts(t)
			finishScan(t, newKeyspaceScan("COUNT", "500"), newRoundRobinCaller(conn), keys)
		})
		require.NoError(t, cluster.WaitForConvergence(ctx))
	})
	for name, moveSlot := range listSlotMovers(cluster) {
		t.Run(name+" migration", func(t *testing.T) {
			target := cluster.OtherPrimary(slotKeys[0])
			repeatDuring(t, func(ctx context.Context) error { return moveSlot(ctx, slot, target) }, func() { requireExactCounts(t) })
		})
	}

	migration, err := cluster.BeginSlotMigration(ctx, slot, cluster.OtherPrimary(slotKeys[0]))
	require.NoError(t, err)
	t.Run("an open migration", func(t *testing.T) {
		_, err := migration.MigrateBatch(ctx, 100)
		require.NoError(t, err)
		requireExactCounts(t)
		require.Contains(t, conn.MustDo("INFO", "keyspace").Text, "db0:")
	})
	t.Run("RANDOMKEY weighs shards by size", func(t *testing.T) {
		conn.MustDo("FLUSHALL")
		conn.CreateKeys(append(harness.FormatNames(cluster.KeyOnShard(0, ""), 1000), cluster.KeyOnShard(1, "rare")))
		replies := harness.FormatReplies(conn.Pipeline(slices.Repeat([][]string{{"RANDOMKEY"}}, 100)...))
		require.Less(t, strings.Count(strings.Join(replies, " "), "rare"), 10)
		require.NotContains(t, replies, "(nil)")
	})
	require.NoError(t, migration.Finish(ctx))
}

// With a round-trip time, keys have the time to move from a shard that has yet to be flushed to one that has been.
func TestFlushLeavesNoKeyOfAMigratingSlot(t *testing.T) {
	t.Parallel()
	cluster := harness.NewCluster(t, localcluster.Options{NodeTimeout: time.Minute, RoundTripTime: 4 * time.Millisecond})
	const slot = 14000
	shards, conn := cluster.Shards(), cluster.StartProxy().Dial()
	conn.CreateKeys(harness.FormatNames(harness.KeyInSlot(slot, ""), 20_000))
	migration, err := cluster.BeginSlotMigration(t.Context(), slot, shards[0])
	require.NoError(t, err)

	hasFlushed := false
	repeatDuring(t, func(ctx context.Context) error {
		for movedCount := 1; movedCount > 0; {
			if movedCount, err = migration.MigrateBatch(ctx, 5); err != nil {
				return err
			}
		}
		return nil
	}, func() {
		if !hasFlushed && shards[0].Client().DBSize(t.Context()).Val() > 0 {
			hasFlushed = conn.MustDo("FLUSHALL").Text == "OK"
		}
	})
	require.True(t, hasFlushed)
	for _, shard := range shards {
		require.Zero(t, shard.Client().DBSize(t.Context()).Val(), "keys left on %s", shard)
	}
}
