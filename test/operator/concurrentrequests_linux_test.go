package operator

import (
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/test/harness"
)

// Each request fits into max-memory, and all of them together do not.
func TestConcurrentRequestsWaitForMemory(t *testing.T) {
	harness.UseReleaseBinary(t)
	cluster, value := harness.AcquireSharedCluster(t), strings.Repeat("x", 100<<10)
	mset := []string{"MSET"}
	for _, key := range harness.FormatNames("value", 25) {
		mset = append(mset, key, value)
	}
	script := "return 1 --" + strings.Repeat("x", mebibyte)
	sha := cluster.Shards()[0].Client().ScriptLoad(t.Context(), script).Val()
	for _, test := range []struct {
		name, input, expected string
		clientCount           int
	}{
		{"MSET of large values", harness.EncodeCommand(mset...), "+OK\r\n", 12},
		{
			"transaction", "MULTI\r\n" + strings.Repeat(harness.EncodeCommand("SET", "value", value), 25) + "EXEC\r\n",
			"+OK\r\n" + strings.Repeat("+QUEUED\r\n", 25) + "*25\r\n" + strings.Repeat("+OK\r\n", 25), 12,
		},
		{
			"MGET of many slots", harness.EncodeCommand(append([]string{"MGET"}, harness.FormatNames("absent", 1500)...)...),
			"*1500\r\n" + strings.Repeat("$-1\r\n", 1500), 40,
		},
		{"EVALSHA of a large script", strings.Repeat(harness.EncodeCommand("EVALSHA", sha, "1", "key"), 32), strings.Repeat(":1\r\n", 32), 3},
	} {
		t.Run(test.name, func(t *testing.T) {
			proxy, admin := startProxyWithAdmin(t, cluster.Seeds(), "--max-memory", "32MiB", "--workers", "2")
			proxy.Dial().MustDo("SCRIPT", "LOAD", script)
			var clients sync.WaitGroup
			for range test.clientCount {
				conn := proxy.Dial()
				clients.Go(func() {
					assert.NoError(t, conn.TryWrite(test.input))
					assert.NoError(t, readRepeats(conn, test.expected, "", 0))
				})
			}
			clients.Wait()
			require.Zero(t, admin.ScrapeMetrics()["slotwise_memory_evictions_total"])
			require.Less(t, readStatusKibibytes(t, proxy, "VmHWM")>>10, 80, "peak resident MiB")
		})
	}
}

// The size of an array is known only at its end, so each reply fits into max-memory, and their beginnings together do not.
func TestConcurrentRequestsWaitForMemoryOnSource(t *testing.T) {
	harness.UseReleaseBinary(t)
	const elementCount, clientCount = 3000, 24
	source, element := harness.NewStandalone(t, localcluster.Options{}), strings.Repeat("x", 1<<10)
	require.NoError(t, source.Client().RPush(t.Context(), "list", slices.Repeat([]string{element}, elementCount)).Err())
	proxy, admin := startProxyWithAdmin(t, harness.AcquireSharedCluster(t).Seeds(), "--max-memory", "32MiB", "--source", source.Address())
	var clients sync.WaitGroup
	for range clientCount {
		conn := proxy.Dial()
		clients.Go(func() {
			assert.NoError(t, conn.TryWrite(harness.EncodeCommand("LRANGE", "list", "0", "-1")))
			assert.NoError(t, readRepeats(conn, fmt.Sprintf("*%d\r\n", elementCount), encodeBulk(element), elementCount))
		})
	}
	clients.Wait()
	require.Zero(t, admin.ScrapeMetrics()["slotwise_memory_evictions_total"])
}
