package operator

import (
	"context"
	"net/http"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/test/harness"
)

func TestSIGTERMDrainsInFlightRequests(t *testing.T) {
	t.Parallel()
	cluster := harness.AcquireSharedCluster(t)
	proxy, admin := startProxyWithAdmin(t, cluster.Seeds(), "--shutdown-timeout", "5m")
	idle, blocked, subscribed, inTransaction, writer := proxy.Dial(), proxy.Dial(), proxy.Dial(), proxy.Dial(), proxy.Dial()
	idle.MustDo("PING")
	subscribed.MustDo("SUBSCRIBE", "news")
	inTransaction.MustDo("MULTI")
	inTransaction.MustDo("SET", "k", "v")
	blocked.Send("BLPOP", "jobs", "0")
	waitForBlockedClient(t, cluster, "jobs")

	// A paused node keeps the writes in flight. The PING's reply shows that the proxy has read them.
	const count = 100
	node := cluster.PrimaryOf("counter").Client()
	require.NoError(t, node.Do(t.Context(), "CLIENT", "PAUSE", 60_000, "WRITE").Err())
	unpause := func() { node.ClientUnpause(context.Background()) }
	t.Cleanup(unpause)
	writer.Write(harness.EncodeCommand("PING") + strings.Repeat(harness.EncodeCommand("INCR", "counter"), count))
	writer.Read()

	proxy.Signal(syscall.SIGTERM)
	require.Contains(t, admin.WaitForStatus("/readyz", http.StatusServiceUnavailable), "shutting down")
	idle.RequireClosed()
	subscribed.RequireClosed()
	admin.WaitForStatus("/healthz", http.StatusOK)
	unpause()
	requireOnlyErrorsUntilClosed(t, blocked)
	for i, reply := range writer.ReadN(count) {
		require.Equal(t, strconv.Itoa(i+1), reply.String())
	}
	writer.RequireClosed()
	require.Equal(t, "[OK]", inTransaction.MustDo("EXEC").String())
	require.Zero(t, proxy.Wait())

	jobs := cluster.PrimaryOf("jobs").Client()
	require.NoError(t, jobs.RPush(t.Context(), "jobs", "one").Err())
	require.EqualValues(t, 1, jobs.LLen(t.Context(), "jobs").Val(), "no blocked client may remain to pop the job")
}

func TestShutdownUnderLoadRepliesToEveryExecutedWrite(t *testing.T) {
	t.Parallel()
	cluster := harness.AcquireSharedCluster(t)
	proxy := cluster.StartProxy()
	conn := proxy.Dial()
	go func() {
		for batch := strings.Repeat(harness.EncodeCommand("INCR", "counter"), 20); conn.TryWrite(batch) == nil; {
			time.Sleep(time.Millisecond) // limits the write rate
		}
	}()
	replyCount := int(conn.ReadN(500)[499].Int)
	proxy.Signal(syscall.SIGTERM)
	for reply, err := conn.TryRead(); err == nil; reply, err = conn.TryRead() {
		replyCount++
		require.EqualValues(t, replyCount, reply.Int)
	}
	require.Zero(t, proxy.Wait())
	require.Equal(t, strconv.Itoa(replyCount), cluster.PrimaryOf("counter").Client().Get(t.Context(), "counter").Val())
}

func TestShutdownTimeoutAndDelayApply(t *testing.T) {
	t.Parallel()
	cluster := harness.AcquireSharedCluster(t)
	shortTimeoutProxy := cluster.StartProxy("--shutdown-timeout", "100ms")
	shortTimeoutProxy.Dial().MustDo("MULTI")
	shortTimeoutProxy.Stop()
	require.Contains(t, shortTimeoutProxy.Logs(), "still have work in flight")

	delayed, admin := startProxyWithAdmin(t, cluster.Seeds(), "--shutdown-delay", "5m")
	admin.WaitForStatus("/readyz", http.StatusOK)
	delayed.Signal(syscall.SIGTERM)
	admin.WaitForStatus("/readyz", http.StatusServiceUnavailable)
	delayed.Dial().MustDo("SET", "k", "v")
	delayed.Signal(syscall.SIGTERM)
	require.Equal(t, 1, delayed.Wait())
}
