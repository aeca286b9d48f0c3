package cursors_test

import (
	"maps"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/test/harness"
)

// newTransactionCaller returns a caller that queues each call after paddingCount scans of an absent key.
func newTransactionCaller(conn *harness.Conn, paddingCount int) caller {
	return func(command []string) harness.Reply {
		padding := slices.Repeat([][]string{{command[0], "{app}absent", "0"}}, paddingCount)
		replies := conn.Pipeline(slices.Concat([][]string{{"MULTI"}}, padding, [][]string{command, {"EXEC"}})...)
		if results := replies[len(replies)-1].Elements; len(results) > 0 {
			return results[paddingCount]
		}
		return replies[len(replies)-1]
	}
}

// readScriptFingerprint returns the fingerprint that the cursors of scripts have on node.
func readScriptFingerprint(t *testing.T, node *localcluster.Node) int64 {
	t.Helper()
	return harness.Dial(t, node.Address()).MustDo("EVAL", "return tonumber(string.match(tostring(string), '%x+$'), 16) % 16381", "0").Int
}

func TestCollectionScansReturnEveryMember(t *testing.T) {
	t.Parallel()
	cluster := newStableCluster(t, 1)
	ctx, slot, members := t.Context(), harness.SlotOf("app"), harness.FormatNames("member:", 2000)
	first, second := cluster.StartProxy("--workers", "2"), cluster.StartProxy("--replica-reads")
	resp3Conn, namespaceConn := first.Dial(), cluster.StartProxy("--namespace", "app").Dial()
	resp3Conn.MustDo("HELLO", "3")
	commands := resp3Conn.CreateCollections("{app}", members)
	require.NoError(t, cluster.AwaitReplication(ctx))
	callers := map[string]caller{
		"one connection":   newRoundRobinCaller(first.Dial()),
		"two proxies":      newRoundRobinCaller(resp3Conn, second.Dial(), second.Dial()),
		"transaction":      newTransactionCaller(first.Dial(), 0),
		"long transaction": newTransactionCaller(first.Dial(), 40),
		"namespace": func(command []string) harness.Reply {
			return namespaceConn.Do(slices.Concat(command[:1], []string{command[1][len("{app}"):]}, command[2:])...)
		},
	}
	// The script takes and returns a cursor. Under the namespace it is wrapped differently.
	const script = `local command = 'zscan'
if ARGV[1] == 'SSCAN' then return redis.call('SSCAN', KEYS[1], ARGV[2], 'COUNT', 200) end
if ARGV[1] == 'HSCAN' then command = 'hscan' end
local _, page = pcall(redis.call, command, KEYS[1], tonumber(ARGV[2]), unpack(ARGV, 3))
return {page[1], page[2]}`
	for _, name := range []string{"one connection", "namespace"} {
		conn, prefix := first.Dial(), ""
		if name == "namespace" {
			conn, prefix = namespaceConn, "{app}"
		}
		callers["script, "+name] = func(command []string) harness.Reply {
			return conn.Do(slices.Concat([]string{"EVAL", script, "1", strings.TrimPrefix(command[1], prefix), command[0]}, command[2:])...)
		}
	}
	// scanAcross runs each command with each caller, and calls injectFault in the middle of all those scans.
	scanAcross := func(t *testing.T, injectFault func()) (scans []*harness.Scan) {
		var finishers []func()
		for name, call := range callers {
			for _, command := range commands {
				scan := &harness.Scan{Command: command, Options: []string{"COUNT", "200"}}
				advanceScan(t, scan, call, len(members)/2)
				scans, finishers = append(scans, scan), append(finishers, func() {
					t.Log(name, command)
					finishScan(t, scan, call, members)
					requireSmallCursors(t, scan)
				})
			}
		}
		injectFault()
		for _, finish := range finishers {
			finish()
		}
		return scans
	}

	t.Run("no fault", func(t *testing.T) {
		for _, scan := range scanAcross(t, func() {}) {
			require.Less(t, scan.ElementCount, len(members)*5/4, "the scan has restarted")
		}
	})
	// One change of process in 16,381 leaves a script's fingerprint as it is. So scripts are tested only with a fault whose
	// two processes are known beforehand, and only if their fingerprints differ.
	removeScriptCallers := func() {
		maps.DeleteFunc(callers, func(name string, _ caller) bool { return strings.HasPrefix(name, "script") })
	}
	if readScriptFingerprint(t, cluster.PrimaryOf("app")) == readScriptFingerprint(t, cluster.ReplicaOf("app")) {
		t.Log("scripts are not tested with a failover, because the primary and its replica have the same fingerprint")
		removeScriptCallers()
	}
	t.Run("failover", func(t *testing.T) {
		scanAcross(t, func() {
			_, err := cluster.Failover(ctx, cluster.PrimaryOf("app"))
			require.NoError(t, err)
		})
	})
	removeScriptCallers()
	t.Run("restart", func(t *testing.T) {
		scanAcross(t, func() {
			require.NoError(t, cluster.PrimaryOf("app").Restart(ctx, localcluster.RestartOptions{KeepData: true}))
		})
		require.NoError(t, cluster.WaitForConvergence(ctx))
	})
	for name, moveSlot := range listSlotMovers(cluster) {
		t.Run(name+" migration", func(t *testing.T) {
			scanAcross(t, func() { require.NoError(t, moveSlot(ctx, slot, cluster.OtherPrimary("app"))) })
		})
	}
	t.Run("ASK", func(t *testing.T) {
		delete(callers, "long transaction") // its absent key would wait for the end of the migration
		migration, err := cluster.BeginSlotMigration(ctx, slot, cluster.OtherPrimary("app"))
		require.NoError(t, err)
		scanAcross(t, func() { require.NoError(t, migration.MigrateKeys(ctx, "{app}set", "{app}hash", "{app}zset")) })
		require.NoError(t, migration.Finish(ctx))
	})
	t.Run("a migration after every call", func(t *testing.T) {
		scan := &harness.Scan{Command: commands[0]}
		finishScan(t, scan, func(command []string) harness.Reply {
			require.Less(t, scan.CallCount, 4, "the scan does not end")
			require.NoError(t, cluster.MigrateSlot(ctx, slot, cluster.OtherPrimary("app")))
			return callers["two proxies"](command)
		}, members)
		require.Less(t, scan.ElementCount, 2*len(members))
	})
	t.Run("order in a pipeline", func(t *testing.T) {
		var pipeline [][]string
		for index := range 50 {
			pipeline = append(pipeline, []string{"SADD", "ordered", strconv.Itoa(index)}, []string{"SSCAN", "ordered", "0"})
		}
		replies := cluster.StartProxy().Dial().Pipeline(pipeline...) // whose connection has yet to learn its process
		for index := range 50 {
			require.Len(t, replies[2*index+1].Elements[1].Elements, index+1)
		}
	})
	t.Run("a large page", func(t *testing.T) {
		scan, manyMembers := &harness.Scan{Options: []string{"COUNT", "5000"}}, harness.FormatNames("a-long-name-of-a-member:", 12_000)
		scan.Command = resp3Conn.CreateCollections("large:", manyMembers)[0]
		finishScan(t, scan, callers["two proxies"], manyMembers)
		require.Less(t, scan.ElementCount, len(manyMembers)*5/4, "the scan has restarted")
	})
}

func TestInvalidScansGetTheServersErrors(t *testing.T) {
	t.Parallel()
	proxyConn := harness.AcquireSharedCluster(t).StartProxy().Dial()
	serverConn := harness.Dial(t, harness.NewStandalone(t, localcluster.Options{}).Address())
	commands := [][]string{
		{"SADD", "set", "a"}, {"HSET", "hash", "a", "1"},
		{"SSCAN", "set", "x"}, {"SSCAN", "set", ""}, {"SSCAN", "set", "18446744073709551616"}, {"SSCAN", "absent", "7"}, {"ZSCAN", "set", "7"},
		{"SSCAN", "set", "7", "MATCH"}, {"SSCAN", "set", "7", "COUNT"}, {"SSCAN", "set", "7", "COUNT", "0"}, {"SSCAN", "set", "7", "COUNT", "x"},
		{"SSCAN", "set", "7", "other", "x"}, {"HSCAN", "hash", "7", "NOVALUES"}, {"HSCAN", "hash", "7", "MATCH", "count"}, {"SSCAN", "set"},
		{"SCAN", "x"}, {"SCAN", "7", "COUNT", "0"}, {"SCAN", "7", "COUNT", "x"}, {"SCAN", "7", "MATCH"}, {"SCAN", "7", "other", "x"},
		{"SCAN", "0", "COUNT", "9223372036854775807", "TYPE", "zset"},
	}
	require.Equal(t, harness.FormatReplies(serverConn.Pipeline(commands...)), harness.FormatReplies(proxyConn.Pipeline(commands...)))
}
