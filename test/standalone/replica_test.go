package standalone_test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/test/harness"
)

func TestReplicaReadsUseReplicaAndFallBackToPrimary(t *testing.T) {
	t.Parallel()
	cluster := newStableCluster(t, 1)
	writer, proxy := cluster.StartProxy().Dial(), cluster.StartProxy("--replica-reads")
	reader, primary, replica := proxy.Dial(), cluster.PrimaryOf("a"), cluster.ReplicaOf("a")
	makeLibrary := func(name string) string {
		return "#!lua name=" + name + "\nredis.register_function{function_name='" + name +
			"', callback=function(keys) return redis.call('GET', keys[1]) end, flags={'no-writes'}}"
	}
	const script = "return(redis.call('GET',KEYS[1]))"
	writer.MustDo("MSET", "a", "old", "b", "old")
	writer.MustDo("FUNCTION", "LOAD", makeLibrary("early"))
	sha := reader.MustDo("SCRIPT", "LOAD", script).Text
	require.NoError(t, cluster.AwaitReplication(t.Context()))

	direct := harness.Dial(t, replica.Address())
	direct.MustDo("SCRIPT", "FLUSH")
	for _, read := range []string{"EVALSHA_RO " + sha + " 1 a", "EVAL_RO " + script + " 1 a", "FCALL_RO early 1 a"} {
		harness.WaitUntil(t, read+" on the replica", func() bool {
			direct.MustDo("CONFIG", "RESETSTAT")
			require.NoError(t, primary.Client().ConfigResetStat(t.Context()).Err())
			require.Equal(t, "old", runCommand(reader, read))
			return strings.Contains(direct.MustDo("INFO", "commandstats").Text, "cmdstat_get:") &&
				!strings.Contains(primary.Client().Info(t.Context(), "commandstats").Val(), "cmdstat_get:")
		})
	}

	// A replica that cannot authenticate to its primary keeps the old value, which shows which node served a read.
	direct.MustDo("CONFIG", "SET", "masteruser", "nobody", "masterauth", "wrong")
	require.NoError(t, primary.Client().ClientKillByFilter(t.Context(), "TYPE", "replica").Err())
	writer.MustDo("SET", "a", "new")
	writer.MustDo("FUNCTION", "LOAD", makeLibrary("late"))

	waitForReply(t, reader, "GET a", "old")
	require.Equal(t, "[old old]", runCommand(reader, "MGET a b"))
	require.Equal(t, "new", runCommand(reader, "FCALL_RO late 1 a"), "the replica lacks the function")
	require.Equal(t, "new", runCommand(writer, "GET a"), "replica reads are off by default")
	require.Equal(t, "new", runCommand(proxy.Dial(), "EVAL "+script+" 1 a"))
	require.Equal(t, []string{"OK", "QUEUED", "[new]"}, runPipeline(proxy.Dial(), "MULTI", "GET a", "EXEC"))
	require.Equal(t, []string{"OK", "new"}, runPipeline(proxy.Dial(), "WATCH a", "GET a"))
	require.Equal(t, []string{"OK", "mine"}, runPipeline(proxy.Dial(), "SET a mine", "GET a"))

	waitForReply(t, reader, "GET a", "old")
	require.NoError(t, replica.Freeze())
	require.Equal(t, "mine", runCommand(reader, "GET a"))
	replica.Kill()
	require.Equal(t, []string{"mine", "mine"}, runPipeline(reader, "GET a", "FCALL_RO early 1 a"))
}
