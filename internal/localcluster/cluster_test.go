package localcluster_test

import (
	"context"
	"os"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/slots"
)

func startCluster(t *testing.T, options localcluster.Options) (context.Context, *localcluster.Cluster) {
	t.Parallel()
	startTime := time.Now()
	cluster, err := localcluster.Start(t.Context(), options)
	require.NoError(t, err)
	t.Logf("%s started in %s", cluster.Version(), time.Since(startTime))
	t.Cleanup(func() { require.NoError(t, cluster.Close()) })
	return t.Context(), cluster
}

func getOwner(t *testing.T, cluster *localcluster.Cluster, key string) *localcluster.Node {
	node, err := cluster.OwnerOfKey(t.Context(), key)
	require.NoError(t, err)
	return node
}

func TestFailoversKeepData(t *testing.T) {
	ctx, cluster := startCluster(t, localcluster.Options{Replicas: 1, NodeTimeout: time.Second, Password: "open sesame"})
	for _, node := range cluster.Nodes() {
		shards := node.Client().ClusterShards(ctx).Val()
		require.Len(t, shards, 3)
		for _, shard := range shards {
			require.Len(t, shard.Nodes, 2, "%s lists a primary and a replica", node)
			for _, member := range shard.Nodes {
				require.Equal(t, "online", member.Health)
			}
		}
	}
	first := getOwner(t, cluster, "a")
	require.NoError(t, first.Client().Set(ctx, "a", "kept", 0).Err())

	second, err := cluster.Failover(ctx, first)
	require.NoError(t, err)
	require.NotSame(t, first, second)
	require.Same(t, second, getOwner(t, cluster, "a"))

	require.NoError(t, cluster.AwaitReplication(ctx))
	require.NoError(t, second.Freeze())
	require.NoError(t, cluster.WaitForConvergence(ctx))
	require.Same(t, first, getOwner(t, cluster, "a"))
	require.Equal(t, "kept", first.Client().Get(ctx, "a").Val())

	require.NoError(t, second.Thaw())
	old := second.Address()
	require.NoError(t, second.Restart(ctx, localcluster.RestartOptions{NewPort: true}))
	require.NoError(t, cluster.WaitForConvergence(ctx))
	require.NotEqual(t, old, second.Address())
	require.EqualValues(t, 1, second.Client().DBSize(ctx).Val())
}

func TestKilledPrimaryReturnsAsAReplica(t *testing.T) {
	ctx, cluster := startCluster(t, localcluster.Options{Replicas: 1, NodeTimeout: time.Second})
	killed := getOwner(t, cluster, "a")
	address := killed.Address()
	killed.Kill()
	require.NoError(t, cluster.WaitForConvergence(ctx))
	require.NoError(t, killed.Restart(ctx, localcluster.RestartOptions{}))
	require.NoError(t, cluster.WaitForConvergence(ctx))

	require.Equal(t, address, killed.Address())
	replicas, err := cluster.Replicas(ctx, getOwner(t, cluster, "a"))
	require.NoError(t, err)
	require.Equal(t, []*localcluster.Node{killed}, replicas)
}

func TestSlotsMigrateToAnAddedShard(t *testing.T) {
	ctx, cluster := startCluster(t, localcluster.Options{Password: "secret"})
	source, slot := getOwner(t, cluster, "a"), slots.Of([]byte("a"))
	require.NoError(t, source.Client().MSet(ctx, "{a}1", "1", "{a}2", "2").Err())
	added, err := cluster.AddShard(ctx, 1)
	require.NoError(t, err)

	move, err := cluster.BeginSlotMigration(ctx, slot, added)
	require.NoError(t, err)
	require.NoError(t, move.MigrateKeys(ctx, "{a}1"))
	require.ErrorContains(t, source.Client().Get(ctx, "{a}1").Err(), "ASK")
	require.Equal(t, "2", source.Client().Get(ctx, "{a}2").Val())
	require.NoError(t, move.Finish(ctx))
	require.Same(t, added, getOwner(t, cluster, "a"))
	require.Equal(t, "2", added.Client().Get(ctx, "{a}2").Val())

	if cluster.SupportsAtomicMigration() {
		require.NoError(t, cluster.MigrateSlotAtomically(ctx, slot, source))
	} else {
		require.ErrorContains(t, cluster.MigrateSlotAtomically(ctx, slot, source), "no atomic slot migration")
		require.NoError(t, cluster.MigrateSlot(ctx, slot, source))
	}
	require.Equal(t, "1", source.Client().Get(ctx, "{a}1").Val())
	primaries, err := cluster.Primaries(ctx)
	require.NoError(t, err)
	require.Equal(t, cluster.Nodes()[:4], primaries)
}

func TestStandaloneRestartsAndCleansUp(t *testing.T) {
	directory, ctx := t.TempDir(), t.Context()
	t.Setenv("TMPDIR", directory)
	node, err := localcluster.StartStandalone(ctx, localcluster.Options{})
	require.NoError(t, err)
	defer node.Close()
	require.NoError(t, node.Client().Set(ctx, "a", "kept", 0).Err())

	require.NoError(t, node.Restart(ctx, localcluster.RestartOptions{KeepData: true}))
	require.Eventually(t, func() bool { return node.Client().Get(ctx, "a").Val() == "kept" }, 10*time.Second, 10*time.Millisecond)
	require.NoError(t, node.Restart(ctx, localcluster.RestartOptions{}))
	require.ErrorIs(t, node.Client().Get(ctx, "a").Err(), redis.Nil)

	require.NoError(t, node.Close())
	require.ErrorIs(t, syscall.Kill(node.PID(), 0), syscall.ESRCH)
	entries, err := os.ReadDir(directory)
	require.NoError(t, err)
	require.Empty(t, entries)
}

func TestStartNamesTheCause(t *testing.T) {
	_, err := localcluster.Start(t.Context(), localcluster.Options{Args: []string{"--no-such-setting", "1"}})
	require.ErrorContains(t, err, "no-such-setting")

	t.Setenv("REDIS_SERVER", filepath.Join(t.TempDir(), "absent"))
	_, err = localcluster.Start(t.Context(), localcluster.Options{})
	require.ErrorContains(t, err, "REDIS_SERVER")
}
