package keymap_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/test/harness"
)

func TestNamespaceHasIsolatedDatabases(t *testing.T) {
	cluster := harness.AcquireSharedCluster(t)
	shop, otherNamespace := cluster.StartProxy("--namespace", "shop").Dial(), cluster.StartProxy("--namespace", "shop2").Dial()
	foreignKeys := []string{"queues", "{shop2}queues", "{shop:01}queues", "{shop:x}queues"}
	for _, key := range foreignKeys {
		dialOwner(t, cluster, key).MustDo("SET", key, "theirs")
	}
	require.Equal(t, "0; (nil); []", runPipeline(shop, "DBSIZE; RANDOMKEY; KEYS *"))
	require.Equal(t, "OK; OK; OK; OK; 1; queues; twelve", runPipeline(shop, "SET queues zero; SET {shop:12}queues 0; SELECT 12; SET queues twelve; DBSIZE; RANDOMKEY; GET queues"))
	require.Equal(t, []string{"queues"}, scanAllKeys(shop))
	require.Equal(t, "twelve", shop.Do("EVAL", "return redis.call('GET', 'queues')", "0").String())
	require.ElementsMatch(t, append([]string{"{shop}queues", "{shop}{shop:12}queues", "{shop:12}queues"}, foreignKeys...), listStoredKeys(t, cluster))
	require.Contains(t, runCommand(shop, "MOVE queues 0"), "another database of a namespace spans slots, which needs --cross-slot split")
	require.Equal(t, "1; OK; twelve; 1; OK", runPipeline(shop, "COPY queues other DB 0; SELECT 0; GET other; DEL other; SELECT 12"))

	require.Equal(t, "OK; 0; OK; 1; OK; 2", runPipeline(shop, "FLUSHDB; DBSIZE; SET a 1; DBSIZE; SELECT 0; DBSIZE"))
	require.Equal(t, "OK; QUEUED; QUEUED; QUEUED; QUEUED; QUEUED; [2 OK OK 1 [b]]", runPipeline(shop, "MULTI; DBSIZE; FLUSHDB ASYNC; SET b 1; DBSIZE; KEYS *; EXEC"))
	require.Regexp(t, `^OK; \(error\) ERR 'flushall' cannot run inside MULTI.*EXECABORT.*; 1$`, runPipeline(shop, "MULTI; FLUSHALL; EXEC; DBSIZE"))
	require.Equal(t, "(error) ERR syntax error; (error) ERR syntax error", runPipeline(shop, "FLUSHALL NOW; FLUSHDB NOW"))
	require.Equal(t, "OK; OK; OK; [after]", runPipeline(shop, "SET before 1; FLUSHALL; SET after 1; KEYS *"))
	require.ElementsMatch(t, append([]string{"{shop}after"}, foreignKeys...), listStoredKeys(t, cluster))
	require.Equal(t, "1; theirs", runPipeline(otherNamespace, "DBSIZE; GET queues"))
}

func TestNamespaceKeysWithBracesDoNotCollide(t *testing.T) {
	conn := harness.AcquireSharedCluster(t).StartProxy("--namespace", "shop").Dial()
	names := []string{"", "a", "{shop}a", "{shop}{shop}a", "{}", "}", "{", "{a}", ":1}a", recordKey}
	for _, name := range names {
		require.Equal(t, "1", conn.Do("INCR", name).String(), name)
	}
	require.ElementsMatch(t, names, conn.MustDo("KEYS", "*").Strings())
	require.EqualValues(t, len(names), conn.MustDo(append([]string{"EVAL", "return redis.call('DEL', unpack(KEYS))", fmt.Sprint(len(names))}, names...)...).Int)
}

func TestNamespaceIgnoresKeyRulesRecord(t *testing.T) {
	cluster := harness.AcquireSharedCluster(t)
	startProxyWithRules(t, cluster, productRule).Stop()
	require.Equal(t, "OK", runCommand(cluster.StartProxy("--namespace", "shop").Dial(), "SET product:1:a 1"))
	require.Equal(t, []string{"{shop}product:1:a"}, listStoredKeys(t, cluster))
}

func TestACLAppliesToStoredKeysAndEmulatedCommands(t *testing.T) {
	cluster := harness.AcquireSharedCluster(t)
	cluster.MustDoOnAllNodes(strings.Fields("ACL SETUSER clerk on >secret ~{shop}* +@all -dbsize -keys -randomkey -flushdb -flushall")...)
	cluster.MustDoOnAllNodes(strings.Fields("ACL SETUSER owner on >secret ~{shop}* +@all")...)
	cluster.MustDoOnAllNodes(strings.Fields("ACL SETUSER unaware on >secret ~queues* +@all")...)
	conn := cluster.StartProxy("--namespace", "shop").Dial()
	require.Regexp(t, `^OK; \(error\) NOPERM [^{]*$`, runPipeline(conn, "AUTH unaware secret; SET queues 1"))
	require.Equal(t, "OK; OK", runPipeline(conn, "AUTH clerk secret; SET queues 1"))
	for _, command := range []string{"dbsize", "keys *", "randomkey", "flushdb", "flushall"} {
		require.Regexp(t, `^\(error\) NOPERM .* to run the '`+strings.Fields(command)[0]+`' command$`, runCommand(conn, command))
	}
	require.Equal(t, "OK; 1; OK; OK; OK", runPipeline(conn, "AUTH owner secret; DBSIZE; FLUSHDB; SET a 1; FLUSHALL"))
	require.Empty(t, listStoredKeys(t, cluster))
}
