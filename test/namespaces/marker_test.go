package namespaces_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/test/harness"
)

// readOnlyControlRules are all that the manual of earlier releases required. They allow no write to any key.
const readOnlyControlRules = "+ping +info +command +cluster|shards +cluster|nodes +script|exists +script|load +function|list " +
	"+function|load +function|delete +exists +getrange +smembers +client|unblock ~*"

const exampleLibrary = "#!lua name=app\nredis.register_function('f', function() return 1 end)"

func TestNamespaceIsProtectedWhenNoUserMayWriteTheRecord(t *testing.T) {
	t.Parallel()
	cluster := harness.NewCluster(t, localcluster.Options{Primaries: 2})
	createUser(cluster, "control", readOnlyControlRules)
	createUser(cluster, "app", "~{my-Shop}* ~{my-Shop:*}* +@all")
	seed := "redis://control:secret@" + cluster.Addresses()[0]
	startProxy := func(flags ...string) *harness.Proxy {
		return harness.StartProxy(t, harness.ProxyOptions{Cluster: seed, Flags: flags})
	}
	runCommand := func(args ...string) string {
		result := harness.Run(t, append(args, "--cluster", seed)...)
		require.Zero(t, result.ExitCode, result.Stdout+result.Stderr)
		return result.Stdout
	}
	requireFlushSparesNamespace := func(conn *harness.Conn) {
		t.Helper()
		require.Equal(t, "OK; 1; [a]; OK; 0; OK; 1; 1",
			runPipeline(conn, "SET a 1; DBSIZE; KEYS *; FLUSHDB; DBSIZE; FLUSHALL; EXISTS {my-Shop}k; EXISTS {my-Shop:40}k"))
	}
	plain, shop := startProxy().Dial(), startProxy("--namespace", "my-Shop")
	require.Equal(t, "OK; OK; OK", runPipeline(dialAs(shop, "app"), "SET k 1; SELECT 40; SET k 1"))
	requireFlushSparesNamespace(plain)

	// A running proxy restores the marker after a flush that bypasses the proxies.
	for _, primary := range cluster.Shards() {
		harness.Dial(t, primary.Address()).MustDo("FUNCTION", "FLUSH")
	}
	harness.WaitUntil(t, "the marker to be loaded again", func() bool {
		return len(dialOwner(t, cluster, recordKey).MustDo("FUNCTION", "LIST").Elements) == 1
	})
	shop.Stop()

	// Clients neither see nor delete the marker.
	oracle := harness.Dial(t, harness.NewStandalone(t, localcluster.Options{}).Address())
	runFunctionCommands := func(conn *harness.Conn) (replies []string) {
		conn.MustDo("FUNCTION", "LOAD", exampleLibrary)
		payload := conn.MustDo("FUNCTION", "DUMP").Text
		require.NotContains(t, payload, "slotwise")
		for _, arguments := range [][]string{{"RESTORE", payload}, {"FLUSH"}, {"RESTORE", payload}, {"RESTORE", payload, "FLUSH"}, {"RESTORE", "invalid"}, {"FLUSH"}} {
			replies = append(replies, conn.Do(append([]string{"FUNCTION"}, arguments...)...).String(), runPipeline(conn, "FUNCTION LIST; FUNCTION STATS"))
		}
		return replies
	}
	require.Equal(t, runFunctionCommands(oracle), runFunctionCommands(plain))
	cluster.MustDoOnAllNodes("CONFIG", "SET", "maxmemory", "1")
	require.Regexp(t, `^ERR not run: .* markers .*OOM`, plain.Do("FUNCTION", "FLUSH").Text)
	cluster.MustDoOnAllNodes("CONFIG", "SET", "maxmemory", "0")
	requireFlushSparesNamespace(startProxy().Dial())

	require.Regexp(t, `(?m)^my-Shop +0 `, runCommand("status"))
	runCommand("namespaces", "remove", "my-Shop")
	runCommand("namespaces", "add", "blog")
	require.Equal(t, "OK; OK; 0; 1", runPipeline(plain, "SET {blog}k 1; FLUSHDB; EXISTS {my-Shop}k; EXISTS {blog}k"))
}
