package standalone_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/test/harness"
)

func TestSelectUsesClusterDatabases(t *testing.T) {
	if !harness.AcquireSharedCluster(t).Version().AtLeast(localcluster.Valkey, 9, 0) {
		t.Skip("only Valkey 9 has databases in a cluster")
	}
	cluster := newStableCluster(t, 0, "--cluster-databases", "4")
	proxy := cluster.StartProxy()
	conn, other := proxy.Dial(), dialWithProtocol(proxy, "3")
	require.Equal(t, []string{"OK", "OK", "OK", "[2 2 (nil)]", "2", "2", "OK", "[0 (nil)]"},
		runPipeline(conn, "SET a 0", "SELECT 2", "MSET a 2 b 2", "MGET a b c", "DBSIZE", "EVAL return(redis.call('GET','a')) 1 a", "SELECT 0", "MGET a b"))
	conn.Write(encodeCommands("SELECT 3", "BLPOP list 0"))
	require.Equal(t, []string{"1", "OK", "1"}, runPipeline(other, "RPUSH list zero", "SELECT 3", "RPUSH list three"))
	require.Equal(t, []string{"OK", "[list three]"}, harness.FormatReplies(conn.ReadN(2)))
	require.Equal(t, []string{"OK", "OK", "[0 []]", "RESET", "2"}, runPipeline(conn, "SELECT 2", "FLUSHDB", "SCAN 0", "RESET", "DBSIZE"))

	// Database 4 is emulated, since the nodes lack it.
	require.Equal(t, []string{"OK", "OK", "(error) ERR DB index is out of range", "OK", "1", "OK", "4", "1", "OK", "4", "OK", "0"},
		runPipeline(conn, "SELECT 4", "SET a 4", "SELECT 16", "SELECT 4", "COPY a a DB 2", "SELECT 2", "GET a", "MOVE a 5", "SELECT 5", "GET a", "SELECT 0", "GET a"))
	node := harness.Dial(t, cluster.PrimaryOf("a").Address())
	require.Equal(t, []string{"OK", "OK", "OK", "native"}, append(runPipeline(conn, "SELECT 3", "SET a native"), runPipeline(node, "SELECT 3", "GET a")...))
}
