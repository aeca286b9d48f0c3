package nodestate

import (
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/test/harness"
)

// formatUserSeed returns a seed URL with the credentials of a user that harness.MakeSetUserCommand created.
func formatUserSeed(cluster *harness.Cluster, user string) string {
	return "redis://" + user + ":" + harness.UserPassword + "@" + cluster.Shards()[0].Address()
}

func scanAllKeys(t *testing.T, conn *harness.Conn) []string {
	var keys []string
	for cursor := "0"; ; {
		reply := conn.MustDo("SCAN", cursor, "COUNT", "10")
		require.Len(t, reply.Elements, 2)
		if cursor, keys = reply.Elements[0].String(), append(keys, reply.Elements[1].Strings()...); cursor == "0" {
			slices.Sort(keys)
			return slices.Compact(keys)
		}
	}
}

func TestTopologyWithoutClusterNodes(t *testing.T) {
	t.Parallel()
	cluster := harness.NewCluster(t, localcluster.Options{Primaries: 2, Replicas: 1, NodeTimeout: time.Minute})
	var conns []*harness.Conn
	rulesByUser := map[string]string{"slots": "-cluster +cluster|slots", "shards": "-cluster|nodes -cluster|slots", "nodes": "-cluster|shards"}
	for user, rules := range rulesByUser {
		cluster.MustDoOnAllNodes(harness.MakeSetUserCommand(user, "+@all ~* &* "+rules)...)
		result := harness.Run(t, "status", "--cluster", formatUserSeed(cluster, user))
		require.Zero(t, result.ExitCode, result.Stdout+result.Stderr)
		for _, node := range cluster.Nodes() {
			require.Contains(t, result.Stdout, node.Address())
		}
		if user != "nodes" {
			conns = append(conns, harness.StartProxy(t, harness.ProxyOptions{Cluster: formatUserSeed(cluster, user)}).Dial())
		}
	}
	cluster.MustDoOnAllNodes(harness.MakeSetUserCommand("none", "+@all -cluster")...)
	require.Contains(t, harness.Run(t, "status", "--cluster", formatUserSeed(cluster, "none")).Stderr, "+cluster|slots")

	movingKeys := harness.FormatNames(cluster.KeyOnShard(1, "moving"), 10)
	keys := slices.Sorted(slices.Values(append(harness.FormatNames("key", 30), movingKeys...)))
	conns[0].CreateKeys(keys)
	requireKeyspace := func() {
		t.Helper()
		for _, conn := range conns {
			require.Equal(t, keys, scanAllKeys(t, conn))
			require.ElementsMatch(t, keys, conn.MustDo("KEYS", "*").Strings())
			require.Equal(t, strconv.Itoa(len(keys)), conn.MustDo("DBSIZE").String())
			require.Equal(t, strconv.Itoa(len(keys)), conn.MustDo(append([]string{"EXISTS"}, keys...)...).String())
		}
	}
	requireKeyspace()
	migration, err := cluster.BeginSlotMigration(t.Context(), harness.SlotOf(movingKeys[0]), cluster.Shards()[0])
	require.NoError(t, err)
	require.NoError(t, migration.MigrateKeys(t.Context(), movingKeys[:5]...))
	for _, conn := range conns { // the target's pass precedes the source's, and does not cover the slot
		require.Equal(t, keys, scanAllKeys(t, conn))
		require.Equal(t, strconv.Itoa(len(keys)), conn.MustDo("DBSIZE").String())
		conn.MustDo("GET", movingKeys[0])
	}
	require.NoError(t, migration.Finish(t.Context()))
	_, err = cluster.Failover(t.Context(), cluster.Shards()[0])
	require.NoError(t, err)
	requireKeyspace()

	// CLUSTER SLOTS does not list the new shard while its first slot migrates.
	added, err := cluster.AddShard(t.Context(), 0)
	require.NoError(t, err)
	for user, rules := range rulesByUser {
		harness.Dial(t, added.Address()).MustDo(harness.MakeSetUserCommand(user, "+@all ~* &* "+rules)...)
	}
	migration, err = cluster.BeginSlotMigration(t.Context(), harness.SlotOf("key0"), added)
	require.NoError(t, err)
	require.NoError(t, migration.MigrateKeys(t.Context(), "key0"))
	for _, conn := range conns {
		require.Equal(t, "1", conn.MustDo("EXISTS", "key0").String())
		require.Equal(t, strconv.Itoa(len(keys)), conn.MustDo("DBSIZE").String())
		require.Equal(t, keys, scanAllKeys(t, conn))
	}
	require.NoError(t, migration.Finish(t.Context()))
	requireKeyspace()

	require.NoError(t, cluster.AwaitReplication(t.Context()))
	crashed, successor := cluster.PrimaryOf(movingKeys[0]), cluster.ReplicaOf(movingKeys[0])
	crashed.Kill()
	require.NoError(t, successor.Client().Do(t.Context(), "CLUSTER", "FAILOVER", "TAKEOVER").Err())
	for _, node := range cluster.Nodes() {
		if node != crashed { // which would count as an empty shard until the node timeout
			require.NoError(t, node.Client().ClusterForget(t.Context(), crashed.ID()).Err())
		}
	}
	for _, conn := range conns {
		harness.WaitUntil(t, "a read from the promoted replica", func() bool { return conn.Do("EXISTS", movingKeys[0]).String() == "1" })
	}
	requireKeyspace()
	conns[0].MustDo("FLUSHALL")
	require.Equal(t, "0", conns[1].MustDo("DBSIZE").String())
}
