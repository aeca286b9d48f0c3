package scripts_test

import (
	"fmt"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/test/harness"
)

func TestPlannedFailoverLosesNoCallsAndLimitsReloads(t *testing.T) {
	t.Parallel()
	const clientCount, workerCount = 200, 2
	cluster := newStableCluster(t, 3, 1)
	proxy := cluster.StartProxy("--workers", strconv.Itoa(workerCount))
	admin := proxy.Dial()
	sha := admin.MustDo("SCRIPT", "LOAD", multiCallIncrementScript).Text
	replica := cluster.ReplicaOf("a")

	var (
		group sync.WaitGroup
		count atomic.Int64
		stop  atomic.Bool
	)
	stopClients := func() { stop.Store(true); group.Wait() }
	defer stopClients()
	for range clientCount {
		conn := proxy.Dial()
		group.Go(func() {
			for last := int64(0); !stop.Load(); count.Add(1) {
				reply, err := conn.TryDo("EVALSHA", sha, "1", "a")
				if !assert.NoError(t, err) || !assert.Greater(t, reply.Int, last, reply.String()) {
					return
				}
				last = reply.Int
			}
		})
	}
	waitForProgress := func() {
		targetCount := count.Load() + 5*clientCount
		harness.WaitUntil(t, "more calls to complete", func() bool { return count.Load() >= targetCount })
	}
	waitForProgress()
	dialNode(t, replica).MustDo("SCRIPT", "FLUSH")
	before := countCalls(t, replica, "script|load")
	require.NoError(t, cluster.Promote(t.Context(), replica))
	waitForProgress()
	stopClients()
	require.Equal(t, strconv.FormatInt(count.Load(), 10), admin.Do("GET", "a").String())
	require.Less(t, countCalls(t, replica, "script|load")-before, clientCount/4, "reloads")
}

func TestCodeLoadedWhileReplicaIsDownRunsAfterPromotion(t *testing.T) {
	t.Parallel()
	cluster := newStableCluster(t, 3, 1)
	conn := cluster.StartProxy().Dial()
	conn.MustDo("GET", "a")
	replica := cluster.ReplicaOf("a")
	replica.Kill()
	sha := conn.MustDo("SCRIPT", "LOAD", multiCallIncrementScript).Text
	conn.MustDo("FUNCTION", "LOAD", makeLibrary("count", incrementScript))
	require.NoError(t, replica.Restart(t.Context(), localcluster.RestartOptions{}))
	require.NoError(t, cluster.WaitForConvergence(t.Context()))
	require.NoError(t, cluster.Promote(t.Context(), replica))
	require.Equal(t, listOf("1", "2"), runPipeline(conn, parseCommands("EVALSHA "+sha+" 1 a", "FCALL count 1 a")...))
}

func TestCallsResumeAfterPrimaryFailure(t *testing.T) {
	t.Parallel()
	for name, failNode := range map[string]func(*localcluster.Node) error{
		"killed": func(node *localcluster.Node) error { node.Kill(); return nil },
		"frozen": (*localcluster.Node).Freeze,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			cluster := harness.NewCluster(t, localcluster.Options{Replicas: 1})
			proxy := cluster.StartProxy()
			conn, probe, transactionConn := proxy.Dial(), proxy.Dial(), proxy.Dial()
			sha := conn.MustDo("SCRIPT", "LOAD", multiCallIncrementScript).Text
			conn.MustDo("FUNCTION", "LOAD", makeLibrary("count", incrementScript))
			scriptAndFunctionCalls := parseCommands("EVALSHA "+sha+" 1 a", "FCALL count 1 a")
			require.Equal(t, listOf("1", "2"), runPipeline(conn, scriptAndFunctionCalls...))
			otherShardKey := cluster.KeyOnPrimary(cluster.OtherPrimary("a"), "n")
			require.NoError(t, cluster.AwaitReplication(t.Context()))
			transactionConn.Pipeline(parseCommands("MULTI", "FCALL count 1 {a}n")...)

			require.NoError(t, failNode(cluster.PrimaryOf("a")))
			// The proxy first checks that the node has the function, and can safely retry that check.
			transactionConn.Send("EXEC")
			// Only a command that was sent before the proxy detected the failure may fail.
			probe.Send("GET", "a")
			require.Equal(t, "1", conn.Do("INCR", otherShardKey).String())
			require.Regexp(t, "^(2|ERR outcome unknown.*)$", probe.Read().Text)
			require.Equal(t, listOf("3", "4"), runPipeline(conn, scriptAndFunctionCalls...))
			require.Equal(t, "[1]", transactionConn.Read().String())
			require.Equal(t, "later", conn.Do("FUNCTION", "LOAD", makeLibrary("later", incrementScript)).String())
		})
	}
}

func TestCommandsWaitForPrimaryRestartOnNewAddress(t *testing.T) {
	t.Parallel()
	cluster := newStableCluster(t, 3, 0)
	proxy, shortTimeoutProxy := cluster.StartProxy(), cluster.StartProxy("--wait-timeout", "1s")
	conn, closingConn, shortTimeoutConn := proxy.Dial(), proxy.Dial(), shortTimeoutProxy.Dial()
	sha := conn.MustDo("SCRIPT", "LOAD", multiCallIncrementScript).Text
	conn.MustDo("FUNCTION", "LOAD", makeLibrary("count", incrementScript))
	closingConn.MustDo("PING")
	harness.WaitUntil(t, "the proxy to serve keys", func() bool { return shortTimeoutConn.Do("GET", "a").Nil })
	primary, other := cluster.PrimaryOf("a"), cluster.OtherPrimary("a")
	otherShardKey := cluster.KeyOnPrimary(other, "n")
	primary.Kill()

	require.Regexp(t, "^(CLUSTERDOWN not run|ERR outcome unknown)", shortTimeoutConn.Do("GET", "a").Text)
	require.Regexp(t, "^CLUSTERDOWN not run: .*1s.*"+primary.Address(), shortTimeoutConn.Do("INCR", "{a}late").Text)
	require.Regexp(t, "^CLUSTERDOWN not run", shortTimeoutConn.Do("FUNCTION", "LOAD", makeLibrary("refused", incrementScript)).Text)
	require.Equal(t, "[]", dialNode(t, other).Do("FUNCTION", "LIST", "LIBRARYNAME", "refused").String())

	conn.Write(encodeCommands(parseCommands("EVALSHA "+sha+" 1 a", "FCALL count 1 a", "INCR a")...))
	closingConn.Send("INCR", "{a}left")
	closingConn.RequireNoReply(noReplyPeriod)
	closingConn.CloseWrite()
	require.Regexp(t, "^ERR not run", closingConn.Read().Text)
	closingConn.RequireClosed()
	require.Equal(t, "1", proxy.Dial().Do("INCR", otherShardKey).String())

	require.NoError(t, primary.Restart(t.Context(), localcluster.RestartOptions{NewPort: true}))
	require.Equal(t, listOf("1", "2", "3"), harness.FormatReplies(conn.ReadN(3)))
	require.Equal(t, "[(nil) (nil)]", conn.Do("MGET", "{a}late", "{a}left").String())
}

func TestProxyStartsBeforeItsCluster(t *testing.T) {
	t.Parallel()
	cluster := newStableCluster(t, 1, 0)
	node := cluster.Nodes()[0]
	node.Kill()
	conn := harness.StartProxy(t, harness.ProxyOptions{Cluster: fmt.Sprintf("localhost:%d", node.Port())}).Dial()
	conn.Send("EVAL", multiCallIncrementScript, "1", "a")
	conn.RequireNoReply(noReplyPeriod)
	require.NoError(t, node.Restart(t.Context(), localcluster.RestartOptions{}))
	require.Equal(t, "1", conn.Read().String())
}

func TestCommandsWaitWhileNodeIsLoading(t *testing.T) {
	t.Parallel()
	cluster := harness.NewCluster(t, localcluster.Options{Primaries: 1, NodeTimeout: time.Minute, Args: listOf(
		"--key-load-delay", "1000", "--loading-process-events-interval-bytes", "1024", "--rdbcompression", "no")})
	node := cluster.Nodes()[0]
	dialNode(t, node).MustDo("EVAL", "for i = 1, 1000 do redis.call('SET', KEYS[1] .. i, string.rep('x', 1024)) end", "1", "{a}")
	conn := cluster.StartProxy().Dial()
	sha := conn.MustDo("SCRIPT", "LOAD", multiCallIncrementScript).Text
	conn.MustDo("SET", "a", "10")
	require.NoError(t, node.Restart(t.Context(), localcluster.RestartOptions{KeepData: true}))
	require.Equal(t, listOf("11", "12", "13"), runPipeline(conn, parseCommands("INCR a", "EVALSHA "+sha+" 1 a", "INCR a")...))
}

func TestKillReachesBusyNode(t *testing.T) {
	t.Parallel()
	cluster := newStableCluster(t, 2, 0)
	cluster.MustDoOnAllNodes("CONFIG", "SET", "busy-reply-threshold", "50")
	proxy := cluster.StartProxy("--workers", "1")
	conn, busyConn := proxy.Dial(), proxy.Dial()
	node, otherShardKey := dialNode(t, cluster.PrimaryOf("a")), cluster.KeyOnPrimary(cluster.OtherPrimary("a"), "n")
	const infiniteLoop = "while true do end"
	conn.MustDo("FUNCTION", "LOAD", makeLibrary("spin", infiniteLoop))
	for family, call := range map[string][]string{"SCRIPT": {"EVAL", infiniteLoop, "1", "a"}, "FUNCTION": {"FCALL", "spin", "1", "a"}} {
		require.Regexp(t, "^NOTBUSY", conn.Do(family, "KILL").Text)
		busyConn.Send(call...)
		harness.WaitUntil(t, "the node to be busy", func() bool { return strings.HasPrefix(node.Do("PING").Text, "BUSY") })
		busyConn.RequireNoReply(noReplyPeriod)
		require.Regexp(t, "^BUSY", conn.Do("INCR", "a").Text)
		require.Regexp(t, "^BUSY", conn.Do("FCALL", "spin", "1", "a").Text)
		conn.MustDo("INCR", otherShardKey)
		if family == "FUNCTION" {
			require.Contains(t, conn.MustDo("FUNCTION", "STATS").String(), "name spin")
		}
		require.Equal(t, "OK", proxy.Dial().Do(family, "KILL").String())
		require.Contains(t, busyConn.Read().Text, "killed by user")
		require.Equal(t, "(nil)", conn.Do("GET", "a").String())
	}
}
