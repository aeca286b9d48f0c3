package databases

import (
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/internal/scripts"
	"github.com/slotwise/slotwise/test/harness"
)

func TestCallsAndMovesWaitForASlotMigrationAndSurviveAFailover(t *testing.T) {
	t.Parallel()
	const body = "local key = KEYS[1] or ARGV[1] local count = redis.call('GET', key) redis.call('DEL', key) return redis.call('INCRBY', key, count + 1)"
	cluster := harness.NewCluster(t, localcluster.Options{Primaries: 2, Replicas: 1})
	proxy := cluster.StartProxy()
	conn := dialDatabase(proxy, 1)
	mustRunCommands(conn, "SET a 0", "SET {a}unmoved 1")
	conn.MustDo("SCRIPT", "LOAD", body)
	conn.MustDo("FUNCTION", "LOAD", formatLibrary("f", body))
	sha := scripts.SHA([]byte(body))
	sendRound := func() {
		conn.SendPipeline([]string{"EVALSHA", sha, "1", "a"}, []string{"EVALSHA", sha, "0", "a"}, []string{"FCALL", "f", "1", "a"},
			[]string{"MOVE", "a", "2"}, []string{"SELECT", "2"}, []string{"FCALL", "f", "0", "a"}, []string{"MOVE", "a", "1"}, []string{"SELECT", "1"})
	}
	requireRound := func(round int) {
		t.Helper()
		formatCount := func(callNumber int) string { return strconv.Itoa(4*round + callNumber) }
		require.Equal(t, []string{formatCount(1), formatCount(2), formatCount(3), "1", "OK", formatCount(4), "1", "OK"}, harness.FormatReplies(conn.ReadN(8)))
	}

	target := cluster.OtherPrimary("a")
	migration, err := cluster.BeginSlotMigration(t.Context(), harness.SlotOf("a"), target)
	require.NoError(t, err)
	require.NoError(t, migration.MigrateKeys(t.Context(), formatStoredName(1, "a")))
	require.Equal(t, []string{"0", "1"}, runPipeline(conn, "GET a", "GET {a}unmoved"))
	sendRound()
	require.NoError(t, migration.Finish(t.Context()))
	requireRound(0)

	require.NoError(t, cluster.AwaitReplication(t.Context()))
	_, err = cluster.Failover(t.Context(), target)
	require.NoError(t, err)
	sendRound()
	requireRound(1)
	require.Equal(t, []string{formatStoredName(1, "a")}, listStoredKeys(t, cluster, "*:a"))
}
