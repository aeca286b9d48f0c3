package standalone_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/test/harness"
)

func TestWaitCountsReplicasOfWrittenShards(t *testing.T) {
	t.Parallel()
	cluster := newStableCluster(t, 1, "--appendonly", "yes", "--appendfsync", "always")
	proxy := cluster.StartProxy("--workers", "1")
	conn, other := proxy.Dial(), proxy.Dial()
	require.Equal(t, []string{"1", "OK", "1"}, runPipeline(conn, "WAIT 1 0", "MSET a 1 b 1 c 1", "WAIT 1 0"))
	require.Equal(t, []string{"(error) ERR timeout is negative", "(error) ERR value is not an integer or out of range"},
		runPipeline(conn, "WAIT 1 -1", "WAIT x 0"))
	if isAtLeastRedis72(cluster) {
		require.Equal(t, []string{"OK", "[1 1]"}, runPipeline(conn, "MSET a 1 b 1", "WAITAOF 1 1 0"))
	} else {
		require.Contains(t, runCommand(conn, "WAITAOF 1 1 0"), "unknown command")
	}

	replica := cluster.ReplicaOf("a")
	require.NoError(t, replica.Freeze())
	for _, write := range [][]string{{"SET a 2"}, {"MSET b 2 a 2"}, {"RPUSH {a}l x", "BLPOP {a}l 0"}, {"WATCH a", "MULTI", "SET a 3", "EXEC"}} {
		replies := runPipeline(proxy.Dial(), append(write, "WAIT 1 20")...)
		require.Equal(t, "0", replies[len(write)], "%s has not reached the frozen replica", write)
	}
	require.Equal(t, []string{"OK", "1"}, runPipeline(proxy.Dial(), "SET b 2", "WAIT 1 0"), "another shard's replica does not matter")

	// These writes precede every WAIT, so they share one backend connection, on which the timeouts must not add up.
	waiters := make([]*harness.Conn, 100)
	for i := range waiters {
		waiters[i] = proxy.Dial()
		waiters[i].MustDo("INCR", "{a}n")
	}
	startTime := time.Now()
	for _, waiter := range waiters {
		waiter.Send("WAIT", "1", "100")
	}
	for _, waiter := range waiters {
		require.Equal(t, "0", waiter.Read().String())
	}
	require.Less(t, time.Since(startTime), 5*time.Second)

	// Each of these writes follows a WAIT and gets a new backend connection. One must remain for other clients.
	for i, waiter := range waiters {
		waiter.MustDo("INCR", "{a}n")
		waiter.Send("WAIT", "1", "0")
		harness.WaitUntil(t, "WAIT to begin", func() bool { return getInfo(other, "clients")["blocked_clients"] == fmt.Sprint(i+1) })
	}
	require.Equal(t, "200", runCommand(other, "GET {a}n"))
	waiters[0].RequireNoReply(noReplyPeriod)
	require.NoError(t, replica.Thaw())
	for _, waiter := range waiters {
		require.Equal(t, "1", waiter.Read().String())
	}

	// Writes that no WAIT has confirmed may be lost in a failover.
	confirmed, unconfirmed := proxy.Dial(), proxy.Dial()
	require.Equal(t, []string{"OK", "1"}, runPipeline(confirmed, "SET b 3", "WAIT 1 0"))
	require.NotContains(t, runPipeline(unconfirmed, "SET b 4", "WAIT 2 10")[1], "error")
	runFailover(t, cluster, cluster.PrimaryOf("b"))
	require.Contains(t, runCommand(unconfirmed, "WAIT 1 0"), "cannot vouch")
	require.Equal(t, []string{"OK", "1"}, runPipeline(unconfirmed, "SET b 5", "WAIT 1 0"))
	require.Equal(t, []string{"OK", "1"}, runPipeline(confirmed, "SET b 6", "WAIT 1 0"))
}
