package scripts_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/internal/scripts"
	"github.com/slotwise/slotwise/test/harness"
)

// catchingForms run the command whose arguments replace $COMMAND, and catch its error.
var catchingForms = []string{
	`redis.pcall($COMMAND)`,
	`(redis)['pcall']($COMMAND)`,
	`pcall(redis.call, $COMMAND)`,
	`pcall(redis.pcall, $COMMAND)`,
	`pcall(pcall, function() return redis.call($COMMAND) end)`,
	`(function() local try, run = pcall, redis.call return try(function() run($COMMAND) end) end)()`,
	`(function() local t = {try = pcall, run = redis.pcall} return t.try(t.run, $COMMAND) end)()`,
	`xpcall(function() redis.call($COMMAND) end, function(e) return redis.call('INCR', KEYS[1]), e end)`,
	`coroutine.resume(coroutine.create(function() redis.call($COMMAND) end))`,
	`coroutine['res' .. 'ume'](coroutine.create(function() redis.call($COMMAND) end))`,
	`pcall(coroutine.wrap(function() redis.call($COMMAND) end))`,
	`_G['pcall'](redis.call, $COMMAND)`,
	`(rawget(_G, 'server') or redis).pcall($COMMAND)`,
	`loadstring('return pcall(redis.call, ...)')($COMMAND)`,
}

// basicForms have one form for each kind of hook, which is enough to test their combination with a key mapping.
var basicForms = []string{catchingForms[0], catchingForms[2], catchingForms[4], catchingForms[len(catchingForms)-1]}

// echoFunction makes a value unknown to the proxy's analysis.
const echoFunction = "local function echo(text) return redis.call('ECHO', text) end\n"

var largePadding = "\n--" + strings.Repeat("x", scripts.MaxAnalyzedBytes)

// buildCatchingScript returns a script that runs command in one of catchingForms, and then increments KEYS[1].
func buildCatchingScript(form, command string) string {
	return echoFunction + "local ok, problem = " + strings.ReplaceAll(form, "$COMMAND", command) +
		"\nredis.call('INCR', KEYS[1]) return {ok, problem}\n"
}

// loadCallMethods returns the methods that call body as a script and as a function.
func loadCallMethods(conn *harness.Conn, body string) []callMethod {
	conn.MustDo("FUNCTION", "LOAD", "REPLACE", makeLibrary("tested", body))
	return []callMethod{{"script", "EVAL", body}, {"function", "FCALL", "tested"}}
}

// The cluster is not shared, because a missing check would break a Valkey 9.1.0 node.
func TestRuntimeChecks(t *testing.T) {
	t.Parallel()
	cluster := newStableCluster(t, 2, 0)
	standalone := dialNode(t, harness.NewStandalone(t, localcluster.Options{}))
	const key = "{a}counter"
	remoteKey := cluster.KeyOnPrimary(cluster.OtherPrimary(key), "remote")
	unmappedProxy := cluster.StartProxy()
	unmapped := unmappedProxy.Dial()
	namespaced := cluster.StartProxy("--namespace", "shop").Dial()

	requireFailure := func(t *testing.T, conn *harness.Conn, methods []callMethod, expected, label string) {
		for _, method := range methods {
			replies := conn.Pipeline(method.makeCall(listOf(key), remoteKey), listOf("DEL", key))
			assert.Regexp(t, `^\(error\) ERR .*`+expected, replies[0].String(), "%s: %s", method.name, label)
			assert.Equal(t, "0", replies[1].String(), "the %s went on: %s", method.name, label)
		}
	}
	testCatchingForms := func(t *testing.T, conn *harness.Conn, forms []string, errorsByCommand map[string]string) {
		for command, expected := range errorsByCommand {
			for _, form := range forms {
				body := buildCatchingScript(form, command)
				requireFailure(t, conn, loadCallMethods(conn, body), expected, body)
			}
			body := buildCatchingScript(catchingForms[4], command)
			requireFailure(t, conn, []callMethod{{"large script", "EVAL", body + largePadding}}, expected, body)
		}
		for _, form := range forms {
			body := buildCatchingScript(form, "'HGET', echo(KEYS[1]), 'field'")
			loadCallMethods(standalone, body)
			for _, method := range loadCallMethods(conn, body) {
				pipeline := [][]string{{"SET", key, "1"}, method.makeCall(listOf(key)), {"GETDEL", key}}
				assert.Equal(t, runPipeline(standalone, pipeline...), runPipeline(conn, pipeline...), "%s: %s", method.name, body)
			}
		}
	}
	testCrossSlotCommands := func(t *testing.T, conn *harness.Conn) {
		for i, command := range []string{
			"'DEL', KEYS[1], other", "echo('MGET'), KEYS[1], other", "'UNLINK', unpack({KEYS[1], KEYS[1], other})", "'EXISTS', KEYS[1], #other",
			"'MSET', KEYS[1], 1, other, 2", "'RENAME', KEYS[1], other", "'BITOP', 'AND', KEYS[1], other", "'LMPOP', 2, KEYS[1], other, 'LEFT'",
			"'ZUNIONSTORE', KEYS[1], 1, other", "'SINTERCARD', '2', KEYS[1], other", "'XREAD', 'COUNT', 1, 'STREAMS', KEYS[1], other, 0, 0",
			"'SORT', KEYS[1], 'LIMIT', 0, 1, echo('store'), other", "'GEORADIUS', KEYS[1], 0, 0, 1, 'km', 'STORE', other",
		} {
			call := fmt.Sprintf(listOf("redis.call(%s)", "pcall(redis.call, %s)")[i%2], command)
			body := echoFunction + "local other = echo(ARGV[1]) " + call + " return redis.call('INCR', KEYS[1])\n"
			requireFailure(t, conn, loadCallMethods(conn, body), "(non local key|same slot)", body)
			require.Equal(t, "0", conn.Do("EVAL", "return redis.call('EXISTS', KEYS[1])", "1", key).String(), body)
		}
		// The keys have different hash tags with one slot.
		body := echoFunction + "return redis.call('MSET', KEYS[1], 'b', echo(ARGV[1]), 'c') and redis.call('DEL', KEYS[1], echo(ARGV[1]))\n"
		for _, method := range loadCallMethods(conn, body) {
			assert.Equal(t, "2", conn.Do(method.makeCall(listOf(key), harness.KeyInSlot(harness.SlotOf(key), "x"))...).String())
		}
	}
	errorsByCommand := map[string]string{"'GET', echo(ARGV[1])": "non local key", "echo('KEYS'), 'cache:*'": "KEYS inside a script would cover only one shard"}

	t.Run("caught errors", func(t *testing.T) { testCatchingForms(t, unmapped, catchingForms, errorsByCommand) })
	t.Run("cross-slot commands", func(t *testing.T) { testCrossSlotCommands(t, unmapped) })
	t.Run("caught errors in a namespace", func(t *testing.T) {
		testCatchingForms(t, namespaced, basicForms, map[string]string{"echo('FLUSHALL')": "FLUSHALL inside a script", "'GET', 0.5": "as a key"})
	})

	t.Run("a call is sent without hooks only if its arguments prove them unnecessary", func(t *testing.T) {
		const body = "if redis.call('EXISTS', KEYS[1]) < 2 then redis.pcall('GET', ARGV[1]) end return redis.call('INCR', KEYS[1]) -- variants"
		monitor, conn := dialNode(t, cluster.PrimaryOf(key)), unmapped
		conn.MustDo("EVAL", body, "1", key, key) // registers the script
		for _, call := range [][]string{{"EVALSHA", scripts.SHA([]byte(body))}, {"EVAL", body}} {
			local, remote := slices.Concat(call, listOf("1", key, "{a}other")), slices.Concat(call, listOf("1", key, remoteKey))
			conn.MustDo("DEL", key)
			replies := conn.Pipeline(local, local, remote, local, remote)
			assert.Regexp(t, `^\[1 2 .*non local key.* 3 .*non local key`, fmt.Sprint(replies))
			assert.Regexp(t, `^\[4 .*non local key.* 5\]$`, conn.Pipeline(listOf("MULTI"), local, remote, local, listOf("EXEC"))[4].String())
			assert.Contains(t, conn.Do(remote...).Text, "non local key")
		}
		// The control user loads each variant for a user who may send neither EVAL nor SCRIPT LOAD.
		restricted, call := dialWithRules(cluster, unmappedProxy, "no-load", "~* -eval -script|load"), listOf("EVALSHA", scripts.SHA([]byte(body)), "1", key)
		monitor.MustDo("SCRIPT", "FLUSH")
		replies := restricted.Pipeline(listOf("MULTI"), slices.Concat(call, listOf(key)), slices.Concat(call, listOf(remoteKey)), listOf("EXEC"))
		assert.Regexp(t, `^\[6 .*non local key`, replies[3].String())

		monitor.MustDo("MONITOR")
		conn.Pipeline(listOf("EVAL", body, "1", key, key), listOf("DEL", key))
		line := monitor.Read().Text
		for !strings.Contains(line, "KEYS[#KEYS]=nil;") || !strings.Contains(line, "-- variants") {
			line = monitor.Read().Text
		}
		assert.NotContains(t, line, "slotwise_")
	})

	t.Run("other cluster errors", func(t *testing.T) {
		sameNodeKey := cluster.KeyOnPrimary(cluster.PrimaryOf(key), "near")
		body := "#!lua\n" + buildCatchingScript(catchingForms[0], "'GET', echo('"+sameNodeKey+"')")
		requireFailure(t, unmapped, []callMethod{{"script", "EVAL", body}}, "do not hash to the same slot", body)
		body = buildCatchingScript(catchingForms[0], "'SORT', KEYS[1], 'BY', 'weight_*'")
		requireFailure(t, unmapped, loadCallMethods(unmapped, body), "SORT", body)

		migration, err := cluster.BeginSlotMigration(t.Context(), harness.SlotOf(sameNodeKey), cluster.OtherPrimary(key))
		require.NoError(t, err)
		body = buildCatchingScript(catchingForms[0], "'GET', echo('"+sameNodeKey+"')")
		requireFailure(t, unmapped, []callMethod{{"script", "EVAL", body}}, "non local key", body)
		require.NoError(t, migration.Finish(t.Context()))
	})

	t.Run("a script that cannot be analysed gets the refusal of a small one", func(t *testing.T) {
		const body = "for _, name in ipairs(redis.call('KEYS', 'cache:*')) do redis.call('DEL', name) end"
		expected := unmapped.Do("EVAL", body, "0")
		require.True(t, expected.IsError())
		for _, suffix := range listOf(largePadding, " return 1"+strings.Repeat("+1", 5000)) {
			assert.Equal(t, expected.String(), unmapped.Do("EVAL", body+suffix, "0").String())
		}
	})

	t.Run("a function may run a computed KEYS in its own slot", func(t *testing.T) {
		unmapped.MustDo("SET", key, "1")
		for _, method := range loadCallMethods(unmapped, echoFunction+"return redis.call(echo('KEYS'), '{a}c*')\n") {
			assert.Equal(t, listOf(key), unmapped.Do(method.makeCall(listOf(key))...).Strings())
		}
		unmapped.MustDo("DEL", key)
	})

	t.Run("key rules", func(t *testing.T) {
		conn := cluster.StartProxy(cluster.RegisterKeyRules("{cache}:*", "{jobs:*}:*")...).Dial()
		testCatchingForms(t, conn, basicForms, errorsByCommand)
		testCrossSlotCommands(t, conn)
		// The library has wrapper functions, which the proxy without a key mapping does not call.
		body := buildCatchingScript(catchingForms[0], "echo('DBSIZE')")
		requireFailure(t, unmapped, loadCallMethods(conn, body), "DBSIZE inside a script", body)
	})
}
