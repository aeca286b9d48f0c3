package scripts_test

import (
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/test/harness"
)

const functionNotFound = "(error) ERR Function not found"

// callOnEveryShard calls function once on each shard, and returns the replies.
func callOnEveryShard(cluster *harness.Cluster, conn *harness.Conn, function string) (actual []string) {
	for shard := range cluster.Shards() {
		actual = append(actual, conn.Do("FCALL", function, "1", cluster.KeyOnShard(shard, "n")).String())
	}
	return actual
}

func TestLibraryChangesReachEveryPrimary(t *testing.T) {
	cluster := harness.AcquireSharedCluster(t)
	conn := cluster.StartProxy().Dial()
	conn.MustDo("FUNCTION", "LOAD", makeLibrary("count", incrementScript))
	require.Equal(t, listOf("1", "1", "1"), callOnEveryShard(cluster, conn, "count"))
	dump := conn.MustDo("FUNCTION", "DUMP").Text
	require.Contains(t, conn.Do("FUNCTION", "RESTORE", dump).Text, "already exists")
	conn.MustDo("FUNCTION", "FLUSH")
	require.Equal(t, listOf(functionNotFound, functionNotFound, functionNotFound), callOnEveryShard(cluster, conn, "count"))
	conn.MustDo("FUNCTION", "RESTORE", dump)
	require.Equal(t, listOf("2", "2", "2"), callOnEveryShard(cluster, conn, "count"))
}

func TestFlushedFunctionsAreRestoredInCommandOrder(t *testing.T) {
	cluster := harness.AcquireSharedCluster(t)
	proxy := cluster.StartProxy()
	proxy.Dial().MustDo("FUNCTION", "LOAD", makeLibrary("count", incrementScript))
	node := dialNode(t, cluster.PrimaryOf("a"))
	for _, user := range []aclProfile{{"everything", "~*"}, {"no-multi", "~* -multi -function|load"}} {
		conn := user.dialAsUser(cluster, proxy)
		require.Equal(t, listOf("OK", "1"), runPipeline(conn, parseCommands("SET a 0", "FCALL count 1 a")...), user.name)
		node.MustDo("FUNCTION", "FLUSH")
		require.Equal(t, listOf("2", "3", "OK", "100"), runPipeline(conn, parseCommands("FCALL count 1 a", "FCALL count 1 a", "SET a 100", "GET a")...), user.name)
	}
	node.MustDo("FUNCTION", "FLUSH")
	require.Equal(t, "[101 102]", runPipeline(proxy.Dial(), parseCommands("MULTI", "INCR a", "FCALL count 1 a", "EXEC")...)[3])
}

func TestLibraryDriftIsReportedButNotReconciled(t *testing.T) {
	cluster := harness.AcquireSharedCluster(t)
	conn := cluster.StartProxy().Dial()
	conn.MustDo("FUNCTION", "LOAD", makeLibrary("version", "return 1"))
	divergentNode := cluster.Shards()[1]
	dialNode(t, divergentNode).MustDo("FUNCTION", "LOAD", "REPLACE", makeLibrary("version", "return 2"))
	for _, command := range parseCommands("FUNCTION LIST WITHCODE", "FUNCTION LIST", "FUNCTION DUMP") {
		require.Regexp(t, `disagree.*"version" has 2 versions.*`+divergentNode.Address(), conn.Do(command...).Text)
	}
	for _, reply := range callOnEveryShard(cluster, conn, "version") {
		require.Contains(t, reply, `ERR not run: the function's library "version" has 2 versions`)
	}
	conn.MustDo("FUNCTION", "LOAD", "REPLACE", makeLibrary("version", "return 3"))
	require.Equal(t, listOf("3", "3", "3"), callOnEveryShard(cluster, conn, "version"))
	conn.MustDo("FUNCTION", "LIST")
}

func TestDeletedLibraryStaysDeleted(t *testing.T) {
	cluster := harness.AcquireSharedCluster(t)
	conn, other := cluster.StartProxy().Dial(), cluster.StartProxy().Dial()
	conn.MustDo("FUNCTION", "LOAD", makeLibrary("count", incrementScript))
	require.Equal(t, listOf("1", "1", "1"), callOnEveryShard(cluster, other, "count"))

	dialNode(t, cluster.Shards()[0]).MustDo("FUNCTION", "DELETE", "count")
	require.Equal(t, listOf(functionNotFound, "2", "2"), callOnEveryShard(cluster, other, "count"))
	require.Contains(t, conn.Do("FUNCTION", "LIST").Text, "is missing from "+cluster.Shards()[0].Address())
	conn.MustDo("FUNCTION", "DELETE", "count")
	require.Equal(t, listOf(functionNotFound, functionNotFound, functionNotFound), callOnEveryShard(cluster, other, "count"))
}

func TestPartialFunctionLoadIsReported(t *testing.T) {
	cluster := harness.AcquireSharedCluster(t)
	conn := aclProfile{"uneven", "~*"}.dialAsUser(cluster, cluster.StartProxy())
	divergentNode := cluster.Shards()[2]
	dialNode(t, divergentNode).MustDo("ACL", "SETUSER", "uneven", "-function|load")
	require.Regexp(t, "only partly done: it failed on "+divergentNode.Address()+".*NOPERM", conn.Do("FUNCTION", "LOAD", makeLibrary("count", incrementScript)).Text)
}

func TestReloadWorksWithMinimalControlUserPermissions(t *testing.T) {
	cluster := harness.AcquireSharedCluster(t)
	cluster.MustDoOnAllNodes(strings.Fields("ACL SETUSER control on >secret +cluster|shards +cluster|nodes +info +command +script|load +script|exists " +
		"+function|list +function|load +function|delete +exists +getrange ~* +client|unblock")...)
	proxy := cluster.StartProxy("--cluster-user", "control", "--cluster-password", "secret")
	admin, node := proxy.Dial(), dialNode(t, cluster.PrimaryOf("a"))
	sha := admin.MustDo("SCRIPT", "LOAD", multiCallIncrementScript).Text
	admin.MustDo("FUNCTION", "LOAD", makeLibrary("count", incrementScript))
	node.Pipeline(parseCommands("SCRIPT FLUSH", "FUNCTION FLUSH", "ACL LOG RESET")...)

	conn := aclProfile{"calls-only", "~a -multi -eval -script|load -exists"}.dialAsUser(cluster, proxy)
	require.Equal(t, listOf("1", "2"), runPipeline(conn, parseCommands("EVALSHA "+sha+" 1 a", "FCALL count 1 a")...))
	// These belong to the checks of users, output limits and broken scripts, to the script store and to the recovery of moves, which run on timers.
	optionalCommands := listOf("acl|list", "config|get", "eval_ro", "eval", "hmget", "hkeys")
	for _, entry := range node.MustDo("ACL", "LOG").Elements {
		if fields := entry.Strings(); fields[slices.Index(fields, "username")+1] == "control" {
			require.Contains(t, optionalCommands, fields[slices.Index(fields, "object")+1])
		}
	}
}
