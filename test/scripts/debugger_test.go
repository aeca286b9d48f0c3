package scripts_test

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/test/harness"
)

const debuggedScript = `-- empties an account
local balance = redis.call('GET', KEYS[1])
redis.debug(KEYS[1], ARGV[1])
redis.call('DEL', KEYS[1])
local function describe(amount)
  return 'had ' .. amount
end
return describe(balance)`

// recordSession debugs script in mode with commands, and returns every reply until the connection closes.
func recordSession(conn *harness.Conn, mode, script string, commands ...string) (transcript []string) {
	conn.MustDo("SCRIPT", "DEBUG", mode)
	transcript = []string{conn.Do("EVAL", script, "1", "account:1", "argument").String()}
	for _, command := range parseCommands(commands...) {
		transcript = append(transcript, conn.Do(command...).String())
	}
	transcript = append(transcript, conn.Read().String())
	conn.RequireClosed()
	return transcript
}

func TestDebuggingSessionsMatchStandaloneServer(t *testing.T) {
	t.Parallel()
	source := harness.NewStandalone(t, localcluster.Options{})
	var inspections []string
	largeSize := 0
	// The output of Valkey 9.1.0 for inspections is not valid RESP, and a health probe can enter its debugger while a large call arrives.
	if source.Version().Kind != localcluster.Valkey {
		largeSize = 300 << 10
		inspections = listOf("print", "redis EXISTS account:1", "eval 1+1", "eval redis.call('GET', KEYS[1])", "eval 1 +")
	}
	steps := slices.Concat(listOf("list", "step", "break 6", "continue", "trace", "whole", "nonsense"), inspections)
	sessions := []struct {
		name, mode, script string
		commands           []string
	}{
		{"steps", "YES", debuggedScript, append(steps, "continue")},
		{"synchronous", "SYNC", debuggedScript, listOf("step", "break 8", "continue", "redis SET account:1 7", "continue")},
		// One server can fork for this script, but would corrupt its wrapped form without padding.
		{"padding", "YES", "local a = 1\n" + strings.Repeat("a=a+1 ", 2000) + "return {a, #KEYS, #ARGV, redis.pcall('GET', 'account:1')}", listOf("continue")},
		{"no return", "YES", "local a = redis.pcall('GET', 'account:1')\nredis.call('DEL', KEYS[1]) -- last\n\n", slices.Concat(listOf("step"), inspections, listOf("step"))},
		{"subscriber count", "YES", "local count = redis.call('PUBLISH', 'channel', ARGV[1])\nreturn {count, #ARGV}", listOf("continue")},
		{"flags", "YES", "#!lua flags=no-writes\n\nreturn KEYS[1]", listOf("whole", "continue")},
		{"error", "SYNC", "local a = 1\nredis.call('LPUSH', KEYS[1], a)\nreturn a", listOf("continue")},
		{"forged redirect", "SYNC", "redis.call('INCR', KEYS[1])\nreturn redis.error_reply('MOVED 1 127.0.0.1:1')", listOf("continue")},
		{"syntax error", "SYNC", "local a = 1\nreturn +", nil},
		{"large", "SYNC", "local a = 1\na = '" + strings.Repeat("x", largeSize) + "'\nreturn redis.call('INCR', KEYS[1]) + #a", listOf("continue")},
	}
	for name, flags := range map[string][]string{
		"no mapping": nil, "namespace": {"--namespace", "account"}, "key rule": {"--key-rule", "{account}:*"},
		"source": {"--source", source.Address()},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			// A synchronous session blocks its node, so it gets servers of its own.
			proxy := harness.NewCluster(t, localcluster.Options{NodeTimeout: time.Minute}).StartProxy(flags...)
			standalone := harness.NewStandalone(t, localcluster.Options{})
			proxy.Dial().MustDo("SUBSCRIBE", "channel")
			dialNode(t, standalone).MustDo("SUBSCRIBE", "channel")
			for _, session := range sessions {
				runSession := func(address string) string {
					conn := harness.Dial(t, address)
					conn.MustDo("SET", "account:1", "100")
					transcript := recordSession(harness.Dial(t, address), session.mode, session.script, session.commands...)
					return strings.Join(append(transcript, conn.Do("GET", "account:1").String()), "\n")
				}
				// The debugger's log of commands has stored names.
				require.Equal(t, runSession(standalone.Address()), strings.ReplaceAll(runSession(proxy.Address), "{account}", ""), session.name)
			}
		})
	}
}

func TestDebugModeNeverRunsAScriptForReal(t *testing.T) {
	t.Parallel()
	cluster := harness.AcquireSharedCluster(t)
	proxy := cluster.StartProxy()
	const deleteScript = "return redis.call('DEL', KEYS[1])"
	observer := proxy.Dial()
	observer.MustDo("SET", "balance", "100")
	sha := observer.MustDo("SCRIPT", "LOAD", deleteScript).Text

	conn := proxy.Dial()
	conn.MustDo("SCRIPT", "DEBUG", "YES")
	require.True(t, conn.Do("SCRIPT", "DEBUG", "MAYBE").IsError())
	require.Equal(t, "ERR Please use EVAL instead of EVALSHA for debugging", conn.Do("EVALSHA", sha, "1", "balance").Text)
	require.Contains(t, conn.Do("EVAL", deleteScript, "2", "balance", "other").Text, "CROSSSLOT")
	require.Contains(t, conn.Pipeline(listOf("MULTI"), listOf("EVAL", deleteScript, "1", "balance"), listOf("EXEC"))[2].Text, "EXECABORT")
	require.Contains(t, conn.Do("EVAL", deleteScript, "1", "balance").String(), "Stopped at 1")
	require.Contains(t, conn.Do("redis", "FLUSHALL").String(), "only one node")
	require.Contains(t, conn.Do("redis", "DEL", "balance", "other").String(), "CROSSSLOT")
	require.Equal(t, "100", observer.MustDo("GET", "balance").Text, "during a session")
	conn.Close()
	harness.WaitUntil(t, "the end of the session", func() bool {
		return !strings.Contains(observer.MustDo("CLIENT", "LIST").Text, conn.Socket.LocalAddr().String())
	})
	require.Equal(t, "100", observer.MustDo("GET", "balance").Text)

	// A node rejects SCRIPT DEBUG behind other commands, which on a shared connection are those of other clients.
	conns := make([]*harness.Conn, 30)
	for i := range conns {
		conns[i] = proxy.Dial()
	}
	for _, conn := range conns {
		conn.SendPipeline(listOf("SCRIPT", "DEBUG", "YES"), listOf("EVALSHA", sha, "1", "balance"))
	}
	for _, conn := range conns {
		require.Equal(t, "OK", conn.Read().Text)
		require.Contains(t, conn.Read().Text, "Please use EVAL")
	}

	observer.MustDo("SCRIPT", "DEBUG", "YES")
	observer.MustDo("SCRIPT", "DEBUG", "NO")
	require.Equal(t, "1", observer.MustDo("EVAL", deleteScript, "1", "balance").String())

	cluster.MustDoOnAllNodes("ACL", "SETUSER", "developer", "on", ">secret", "~*", "+@all", "-script|debug")
	observer.MustDo("AUTH", "developer", "secret")
	require.Contains(t, observer.Do("SCRIPT", "DEBUG", "YES").Text, "NOPERM")
}

func TestDebuggingNeedsNoExtraKeyPermission(t *testing.T) {
	t.Parallel()
	cluster := harness.AcquireSharedCluster(t)
	proxy := cluster.StartProxy()
	proxy.Dial().MustDo("SET", "account:1", "100")
	const script = "return redis.pcall('GET', 'account:' .. ARGV[1])"
	for profile, call := range map[aclProfile][]string{
		{"exact", "~account:1 +@all"}: {"EVAL", script, "1", "account:1", "1"},
		{"reader", "%R~* +@all"}:      {"EVAL", script, "0", "1"},
	} {
		conn := profile.dialAsUser(cluster, proxy)
		conn.MustDo("SCRIPT", "DEBUG", "YES")
		require.Contains(t, conn.Do(call...).String(), "Stopped at 1", profile)
		conn.MustDo("continue")
		require.Equal(t, "100", conn.Read().Text, profile)
	}

	// A rejected call must not leave its node's debugger enabled, which can crash Valkey 9.1.0.
	conn, node := aclProfile{"other", "~other:*"}.dialAsUser(cluster, proxy), cluster.PrimaryOf("account:1")
	conn.MustDo("SCRIPT", "DEBUG", "YES")
	callCount := countCalls(t, node, "script|debug")
	require.Contains(t, conn.Do("EVAL", script, "1", "account:1", "1").Text, "NOPERM")
	require.Equal(t, callCount+3, countCalls(t, node, "script|debug"), "the probe, YES and NO")
	require.Equal(t, "100", proxy.Dial().MustDo("EVAL", script, "0", "1").Text)
}

func TestDebuggingSessionWaitsForSlotMigration(t *testing.T) {
	t.Parallel()
	cluster := newStableCluster(t, 3, 0)
	conn := cluster.StartProxy().Dial()
	conn.MustDo("SET", "balance", "100")
	migration, err := cluster.BeginSlotMigration(t.Context(), harness.SlotOf("balance"), cluster.OtherPrimary("balance"))
	require.NoError(t, err)
	conn.MustDo("SCRIPT", "DEBUG", "YES")
	conn.Send("EVAL", "redis.call('DEL', KEYS[1]) return redis.call('SET', KEYS[1], 0)", "1", "balance")
	conn.RequireNoReply(noReplyPeriod)
	require.NoError(t, migration.Finish(t.Context()))
	require.Contains(t, conn.Read().String(), "Stopped at 1")
	conn.MustDo("continue")
	require.Equal(t, "OK", conn.Read().Text)
	require.Equal(t, "100", dialNode(t, cluster.PrimaryOf("balance")).MustDo("GET", "balance").Text)
}
