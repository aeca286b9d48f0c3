package keymap_test

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/test/harness"
)

func TestRulesPrefixStoredKeysWithHashTag(t *testing.T) {
	cluster := harness.AcquireSharedCluster(t)
	conn := startProxyWithRules(t, cluster, productRule, "{bull:first}:*", "{bull}:*").Dial()
	stored := map[string]string{
		"product:555:stock": "{product:555}product:555:stock", "product:5:a:b": "{product:5}product:5:a:b",
		"bull:mail:wait": "{bull}bull:mail:wait", "bull:first:wait": "{bull:first}bull:first:wait",
		"bull:{mail}:wait": "{bull}bull:{mail}:wait", "product:555": "product:555", "{bull}other": "{bull}other",
	}
	for name, expected := range stored {
		conn.MustDo("SET", name, name)
		require.Equal(t, name, dialOwner(t, cluster, expected).Do("GET", expected).String())
	}
	for name, reason := range map[string]string{"{bull}bull:mail:wait": "stores another key", "product:{1}:a": "holds a brace"} {
		require.Contains(t, runCommand(conn, "SET "+name+" 1"), reason)
		require.Contains(t, runCommand(conn, "MSET new 1 "+name+" 1"), reason)
		require.Contains(t, conn.Do("EVAL", "redis.call('SET', ARGV[1], 1)", "1", "bull:a", name).Text, reason)
	}
	require.Len(t, listStoredKeys(t, cluster), len(stored))

	for _, test := range [][3]string{{"--key-rule", productRule, "product:555"}, {"--namespace", "shop", "shop"}} {
		result := harness.Run(t, "slot", test[0], test[1], "product:555:stock", "product:555:sold")
		require.Zero(t, result.ExitCode, result.Stderr)
		require.Contains(t, result.Stdout, fmt.Sprint(harness.SlotOf(test[2])))
	}
}

func TestKeyRulesRecordIsHiddenAndRestored(t *testing.T) {
	cluster := harness.AcquireSharedCluster(t)
	withRule, withoutMapping, owner := startProxyWithRules(t, cluster, productRule).Dial(), cluster.StartProxy().Dial(), dialOwner(t, cluster, recordKey)
	record := runCommand(owner, "GET "+recordKey)
	for _, conn := range []*harness.Conn{withRule, withoutMapping} {
		require.Equal(t, "(nil); 0; []; (nil)", runPipeline(conn, "GET a; DBSIZE; KEYS *; RANDOMKEY"))
		require.Empty(t, scanAllKeys(conn))
		require.NotContains(t, runCommand(conn, "INFO keyspace"), "db0")
		for _, command := range []string{"GET ", "DEL a ", "RENAME a ", "EVAL return 1 "} {
			require.Contains(t, runCommand(conn, command+recordKey), "is reserved")
		}
		for _, flush := range []string{"FLUSHALL", "FLUSHDB"} {
			conn.MustDo(flush)
			require.Equal(t, record, runCommand(owner, "GET "+recordKey))
		}
	}
	for _, corruption := range []string{"DEL " + recordKey, "SET " + recordKey + " nonsense"} {
		runCommand(owner, corruption)
		waitForReply(t, owner, "GET "+recordKey, record)
	}
}

// A proxy can receive commands before it has first read the key rules record.
func TestNewProxyHidesAndPreservesKeyRulesRecord(t *testing.T) {
	cluster := harness.AcquireSharedCluster(t)
	startProxyWithRules(t, cluster, productRule).Stop()
	for command, expected := range map[string]string{"DBSIZE": "0", "FLUSHALL": "OK"} {
		proxy := cluster.StartProxy()
		require.Equal(t, expected, runCommand(proxy.Dial(), command))
		proxy.Kill()
		require.Equal(t, "1", runCommand(dialOwner(t, cluster, recordKey), "EXISTS "+recordKey))
	}
}

func TestProxyWithDifferentRulesRejectsOnlyAffectedKeys(t *testing.T) {
	cluster := harness.AcquireSharedCluster(t)
	startProxyWithRules(t, cluster, "{bull:first}:*", "{bull}:*").Dial().MustDo("SET", "bull:first:a", "1")
	withoutMapping := cluster.StartProxy().Dial()
	require.Contains(t, runCommand(withoutMapping, "GET bull:mail:wait"), "start the proxy with --key-rule '{bull}:*'")
	require.Contains(t, runCommand(withoutMapping, "GET {bull}bull:mail:wait"), "stores another key")
	require.Regexp(t, "is refused.*EXECABORT", runPipeline(withoutMapping, "MULTI; SET bull:a 1; EXEC"))
	require.Equal(t, "OK", runCommand(withoutMapping, "SET other 1"))

	reordered := cluster.StartProxy("--key-rule", "{bull}:*", "--key-rule", "{bull:first}:*").Dial()
	require.Contains(t, runCommand(reordered, "GET bull:first:a"), "in the order of slotwise rules list")
	require.Equal(t, "OK; 1", runPipeline(reordered, "SET bull:mail:a 1; GET other"))
	require.Equal(t, []string{"other", "{bull:first}bull:first:a", "{bull}bull:mail:a"}, listStoredKeys(t, cluster))
}

func TestRuleThatWouldHideKeysRequiresMoveKeys(t *testing.T) {
	cluster, admin := harness.AcquireSharedCluster(t), harness.NewAdmin(t)
	runRules := func(arguments ...string) harness.Result {
		return harness.Run(t, slices.Concat([]string{"rules"}, arguments, []string{"--cluster", cluster.Seeds()})...)
	}
	withoutMapping := cluster.StartProxy().Dial()
	withoutMapping.MustDo("SET", "product:1:stock", "7", "EXAT", "9999999999")
	withRule := cluster.StartProxy("--key-rule", productRule, "--admin", admin.Address).Dial()
	require.Contains(t, runCommand(withRule, "GET product:1:stock"), "would hide keys")
	require.Contains(t, admin.WaitForStatus("/readyz", http.StatusServiceUnavailable), "would hide keys")
	require.Equal(t, "OK", runCommand(withRule, "SET other 1"))
	require.Equal(t, "7", runCommand(withoutMapping, "GET product:1:stock"))
	require.Contains(t, runRules("add", productRule).Stderr, "--move-keys")
	require.Contains(t, runRules("list").Stdout, "No key rules")

	require.Contains(t, runRules("add", "--move-keys", productRule).Stdout, "Keys renamed: 1.")
	require.Equal(t, []string{"STATE", "RULE", "active", productRule}, strings.Fields(runRules("list").Stdout))
	admin.WaitForStatus("/readyz", http.StatusOK)
	require.Equal(t, "7; 9999999999", runPipeline(withRule, "GET product:1:stock; EXPIRETIME product:1:stock"))
	waitForReply(t, withoutMapping, "GET product:1:stock", "this proxy lacks it")

	require.Contains(t, runRules("remove", productRule).Stderr, "--move-keys")
	require.Contains(t, runRules("remove", "--move-keys", productRule).Stdout, "Keys renamed: 1.")
	waitForReply(t, withRule, "GET product:1:stock", "was removed")
	harness.WaitUntil(t, "the unmapped key to be readable", func() bool { return runCommand(withoutMapping, "GET product:1:stock") == "7" })
	require.Equal(t, []string{"other", "product:1:stock"}, listStoredKeys(t, cluster))
}

func TestKeyRulesWorkWithMinimalControlUserPermissions(t *testing.T) {
	cluster := harness.AcquireSharedCluster(t)
	cluster.MustDoOnAllNodes(strings.Fields("ACL SETUSER slotwise on >secret +ping +info +command +cluster|shards +cluster|nodes +script|exists +script|load " +
		"+function|list +function|load ~" + recordKey + " +getrange +exists +eval +type +set +asking +scan +select")...)
	seed := "redis://slotwise:secret@" + cluster.Addresses()[0]
	proxy := harness.StartProxy(t, harness.ProxyOptions{Cluster: seed, Flags: []string{"--key-rule", productRule}})
	require.Equal(t, "OK; 1", runPipeline(proxy.Dial(), "SET product:1:a 1; DBSIZE"))

	cluster.MustDoOnAllNodes(strings.Fields("ACL SETUSER slotwise ~product:* ~{product:* +@read +restore +unlink")...)
	result := harness.Run(t, "rules", "remove", "--move-keys", "--cluster", seed, productRule)
	require.Contains(t, result.Stdout, "Keys renamed: 1.", result.Stderr)
}
