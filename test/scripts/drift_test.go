package scripts_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/test/harness"
)

func TestCallsSucceedOnceAnotherProxyHasResolvedDrift(t *testing.T) {
	cluster := harness.AcquireSharedCluster(t)
	conn, otherConn := cluster.StartProxy().Dial(), cluster.StartProxy().Dial()
	conn.MustDo("FUNCTION", "LOAD", makeLibrary("version", "return 1"))
	dialNode(t, cluster.Shards()[1]).MustDo("FUNCTION", "LOAD", "REPLACE", makeLibrary("version", "return 2"))
	require.Contains(t, conn.Do("FUNCTION", "DUMP").Text, "has 2 versions")

	otherConn.MustDo("FUNCTION", "LOAD", "REPLACE", makeLibrary("version", "return 3"))
	require.Equal(t, listOf("3", "3", "3"), callOnEveryShard(cluster, conn, "version"))
}
