package namespaces_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/test/harness"
)

// Many clients send INFO when they connect, so a restart of an application sends many at once.
func TestConcurrentInfosShareAMeasurement(t *testing.T) {
	const keyCount, clientCount = 3000, 40
	cluster := harness.AcquireSharedCluster(t)
	proxy := cluster.StartProxy("--namespace", "shop", "--workers", "1")
	storeKeys(t, cluster, "{shop}", keyCount)
	var conns []*harness.Conn
	for range clientCount {
		conn := proxy.Dial()
		conn.MustDo("GET", "1")
		conns = append(conns, conn)
	}

	callCountBefore := countCalls(t, cluster, "pttl")
	for _, conn := range conns {
		conn.Send("INFO", "keyspace")
	}
	for _, conn := range conns {
		require.Contains(t, conn.Read().Text, "db0:keys=3000,expires=0,")
	}
	require.Less(t, countCalls(t, cluster, "pttl")-callCountBefore, keyCount*clientCount/2)

	conns[0].MustDo("EXPIRE", "1", "1000")
	require.Contains(t, conns[0].MustDo("INFO", "keyspace").Text, "db0:keys=3000,expires=1,")

	// Clients send INFO without a section to connect, and that reuses the measurement unless the machine stalls.
	harness.WaitUntil(t, "an INFO that reads no TTL", func() bool {
		callCountBefore := countCalls(t, cluster, "pttl")
		require.Contains(t, conns[0].MustDo("INFO").Text, "db0:keys=3000,expires=1,")
		return countCalls(t, cluster, "pttl") == callCountBefore
	})
}
