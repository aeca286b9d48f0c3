package keymap_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/test/harness"
)

const stockScript = `local stock = tonumber(redis.call('GET', KEYS[1]))
if stock < tonumber(ARGV[1]) then return -1 end
redis.call('INCRBY', KEYS[2], ARGV[1])
return redis.call('DECRBY', KEYS[1], ARGV[1])`

func TestSuggestedRuleFixesCrossSlotScriptAndUsesAllShards(t *testing.T) {
	cluster := harness.AcquireSharedCluster(t)
	withoutMapping := cluster.StartProxy()
	errorText := withoutMapping.Dial().Do("EVAL", stockScript, "2", "product:555:stock", "product:555:sold", "1").Text
	require.Regexp(t, "^CROSSSLOT ", errorText)
	require.Contains(t, errorText, "--key-rule '"+productRule+"'")
	require.Contains(t, runCommand(withoutMapping.Dial(), "RENAME apples pears"), "--namespace")

	conn := cluster.StartProxy("--key-rule", productRule).Dial()
	conn.MustDo("SCRIPT", "LOAD", stockScript)
	for product := range 30 {
		stock, sold := fmt.Sprintf("product:%d:stock", product), fmt.Sprintf("product:%d:sold", product)
		conn.MustDo("SET", stock, "5")
		require.Equal(t, "2", conn.Do("EVALSHA", computeSHA1(stockScript), "2", stock, sold, "3").String())
		require.Equal(t, "-1", conn.Do("EVALSHA", computeSHA1(stockScript), "2", stock, sold, "3").String())
		require.Equal(t, "[2 3]", conn.Do("MGET", stock, sold).String())
	}
	for _, primary := range cluster.Shards() {
		require.NotEmpty(t, primary.Client().Keys(t.Context(), "{product:*}product:*:sold").Val(), primary)
	}
	errorText = runCommand(conn, "RENAME product:1:stock product:2:stock")
	require.Contains(t, errorText, fmt.Sprintf(`"product:1:stock" is in slot %d`, harness.SlotOf("product:1")))
}

func TestScriptRepliesKeepOriginalSHAsLineNumbersAndKeys(t *testing.T) {
	server := harness.NewStandalone(t, localcluster.Options{})
	forEachMapping(t, func(t *testing.T, mapping keyMapping, cluster *harness.Cluster, proxy *harness.Proxy) {
		reference, conn := harness.Dial(t, server.Address()), proxy.Dial()
		reference.MustDo("FLUSHALL")
		for _, script := range []string{
			"return {KEYS, ARGV, #KEYS}",
			"redis.call('SET', KEYS[1], KEYS[2]) return redis.call('GET', KEYS[1])",
			"redis.call('SET', ARGV[1], 'x')\n\nreturn redis.call('LPUSH', ARGV[1], 1)",
			"#!lua\nlocal call = redis.call\ncall('SET', KEYS[2] .. ':built', 'x')\ncall('INCR', KEYS[2] .. ':built')\nreturn 1",
			"\n\nerror('failed on ' .. KEYS[1])",
			"local a\nreturn a.b",
			"return redis.call('XPENDING', KEYS[1] .. ':absent', 'group')",
			"return redis.error_reply('MOVED 1 ' .. KEYS[1])",
			"\nreturn (",
		} {
			call := expandCommand("2 @a @b @c")
			for _, command := range [][]string{
				append([]string{"EVAL", script}, call...), {"SCRIPT", "LOAD", script},
				{"SCRIPT", "EXISTS", computeSHA1(script), computeSHA1("unknown")}, append([]string{"EVALSHA_RO", computeSHA1(script)}, call...),
			} {
				expected, actual := reference.Do(command...), conn.Do(command...)
				if strings.HasPrefix(expected.Text, "NOSCRIPT") { // Valkey's message is shorter
					require.Contains(t, actual.Text, expected.Text)
				} else {
					require.Equal(t, expected.Raw, actual.Raw, "%q", command)
				}
			}
		}
		requireSameKeys(t, reference, cluster, mapping.tag)
	})
}

func TestScriptUnknownToProxyDoesNotRunUnwrapped(t *testing.T) {
	forEachMapping(t, func(t *testing.T, _ keyMapping, cluster *harness.Cluster, proxy *harness.Proxy) {
		const script = "return redis.call('SET', KEYS[1] .. ':built', 1)"
		cluster.MustDoOnAllNodes("SCRIPT", "LOAD", script)
		conn := proxy.Dial()
		require.Equal(t, "[0]", runCommand(conn, "SCRIPT EXISTS "+computeSHA1(script)))
		require.Contains(t, runCommand(conn, "EVALSHA "+computeSHA1(script)+" 1 product:1:a"), "NOSCRIPT")
		require.Empty(t, listStoredKeys(t, cluster))
	})
}

func TestIndirectRedisCallsAreMappedOrRejected(t *testing.T) {
	expressions := []string{
		"_G.redis.call('SET', key, 1)",
		"_G['red' .. 'is']['pc' .. 'all']('SET', key, 1)",
		"rawget(_G, 'redis').call('SET', key, 1)",
		"local r = redis; r.call('set', key, 1)",
		"pcall(redis.call, 'SET', key, 1)",
		"server.call('SET', key, 1)",
		"loadstring('return redis.call(...)')('SET', key, 1)",
		"loadstring('return _G.redis')().call('SET', key, 1)",
		"getfenv(0).redis.call('SET', key, 1)",
		"for name, value in pairs(_G) do if name == 'redis' then value.call('SET', key, 1) end end",
		"coroutine.wrap(function() redis.call('SET', key, 1) end)()",
		"redis.call(('tes'):reverse(), key, 1)",
		"redis.call(unpack({'SET', key, 1}))",
		"KEYS[1] = key; redis.call('SET', KEYS[1], 1)",
		"local KEYS = {key}; redis.call('SET', KEYS[1], 1)",
	}
	forEachMapping(t, func(t *testing.T, mapping keyMapping, cluster *harness.Cluster, proxy *harness.Proxy) {
		// The unmapped key hashes to the script's slot, so a node would accept it.
		conn, key := proxy.Dial(), "product:1:"+mapping.tag
		for _, expression := range expressions {
			body := "local key = ARGV[1] " + expression
			conn.MustDo("FUNCTION", "LOAD", "REPLACE", "#!lua name=route\nredis.register_function('route', function(KEYS, ARGV) "+body+" end)")
			for _, call := range [][]string{{"EVAL", body}, {"FCALL", "route"}} {
				if reply := conn.Do(append(call, "1", "product:1:home", key)...); reply.IsError() {
					require.Regexp(t, "^(server|loadstring|getfenv)", expression, "%s was rejected: %s", call, reply)
				} else {
					require.Equal(t, "1", runCommand(conn, "DEL "+key), call)
				}
				require.Empty(t, listStoredKeys(t, cluster), call)
			}
		}
	})
}
