package scripts_test

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/test/harness"
)

const (
	// builtReplaceScript is replaceScript for a key that it builds. It fails unless it sees its own KEYS and ARGV.
	builtReplaceScript = "assert(#KEYS == 0 and #ARGV == 1) local key = 'stock:' .. ARGV[1] local n = redis.call('GET', key) or 10 " +
		"redis.call('DEL', key) redis.call('SET', key, n + 1) return n + 1"
	builtReadScript = "return redis.call('GET', 'stock:' .. ARGV[1])"
)

// installKnownCode is installCode without the script whose body the proxy does not have.
func installKnownCode(cluster *harness.Cluster, conn *harness.Conn, name, body string) []callMethod {
	return slices.DeleteFunc(installCode(cluster, conn, name, body), func(method callMethod) bool { return method.name == "unknown-sha" })
}

// dialWithRules returns a proxy connection of a new user that has all commands and then rules.
func dialWithRules(cluster *harness.Cluster, proxy *harness.Proxy, name, rules string) *harness.Conn {
	return aclProfile{name, rules}.dialAsUser(cluster, proxy)
}

func TestBuiltKeys(t *testing.T) {
	t.Parallel()
	cluster := newStableCluster(t, 2, 1)
	proxy := cluster.StartProxy("--wait-timeout", "2m")
	for _, test := range []struct {
		name string
		run  func(*testing.T, *harness.Cluster, *harness.Proxy)
	}{
		{"match a standalone server", testBuiltKeysMatchStandalone},
		{"are refused if they must span slots", testBuiltKeysCrossSlot},
		{"decide the slot of a transaction", testBuiltKeysInTransactions},
		{"route the functions of another proxy", testBuiltKeysOfAnotherProxy},
		{"are read from replicas", testBuiltKeysOnReplicas},
		{"need no permission in a namespace", testExtraKeyInNamespace},
		{"wait for a slot migration", testBuiltKeysDuringSlotMigration},
		{"follow key rules", testBuiltKeysUnderRules},
	} {
		t.Run(test.name, func(t *testing.T) { test.run(t, cluster, proxy) })
	}
}

func testBuiltKeysMatchStandalone(t *testing.T, cluster *harness.Cluster, proxy *harness.Proxy) {
	standalone := harness.NewStandalone(t, localcluster.Options{})
	for index, rules := range listOf("~*", "%R~*", "~stock:*", "~stock:7 ~stock:8", "%R~* -multi", "~stock:7 ~stock:8 -multi -exists") {
		user := fmt.Sprint("user", index)
		direct := dialNode(t, standalone)
		direct.MustDo(append(listOf("ACL", "SETUSER", user, "on", ">secret", "+@all"), strings.Fields(rules)...)...)
		library := "#!lua name=shop\nlocal prefix = 'stock:' redis.register_function{function_name = 'read', flags = {'no-writes'}, " +
			"callback = function(keys, args) return {#keys, redis.call('GET', prefix .. args[1])} end}"
		for _, conn := range []*harness.Conn{direct, proxy.Dial()} {
			conn.MustDo("MSET", "stock:7", "70", "stock:8", "80")
			if index == 0 {
				conn.MustDo("FUNCTION", "LOAD", library)
			}
		}
		direct.MustDo("AUTH", user, "secret")
		conn := dialWithRules(cluster, proxy, user, rules)
		var calls [][]string
		for _, id := range listOf("7", "8") {
			calls = append(calls, listOf("EVAL", builtReadScript, "0", id), listOf("EVALSHA_RO", computeSHA1(builtReadScript), "0", id),
				listOf("EVAL", "#!lua flags=no-writes\nreturn {#KEYS, redis.call(unpack(ARGV))}", "0", "GET", "stock:"+id),
				listOf("FCALL", "read", "0", id), listOf("FCALL_RO", "READ", "0", id), listOf("EVAL", "return #redis.call('TIME')", "0"))
		}
		for _, call := range calls {
			require.Equal(t, direct.MustDo(call...).Raw, conn.Do(call...).Raw, "%s: %q", rules, call)
		}
		require.Equal(t, runPipeline(direct, calls...), runPipeline(conn, calls...), rules)
		if !strings.Contains(rules, "-multi") {
			transaction := slices.Concat(parseCommands("MULTI"), calls[:len(calls)/2], parseCommands("EXEC"))
			require.Equal(t, runPipeline(direct, transaction...), runPipeline(conn, transaction...), rules)
		}
	}
	require.NotEqual(t, cluster.PrimaryOf("stock:7"), cluster.PrimaryOf("stock:8"))
}

func testBuiltKeysCrossSlot(t *testing.T, cluster *harness.Cluster, proxy *harness.Proxy) {
	conn, near, far := proxy.Dial(), cluster.KeyOnShard(1, "near"), cluster.KeyOnShard(0, "far")
	const body = "redis.call('INCR', KEYS[1] or ARGV[2]) if ARGV[3] then return 0 end return redis.pcall('INCR', ARGV[1])"
	for index, method := range installKnownCode(cluster, conn, "spans", body) {
		for _, call := range [][]string{method.makeCall(listOf(near), far), method.makeCall(nil, far, near)} {
			reply := conn.Do(call...).String()
			require.Regexp(t, "CROSSSLOT .*near.*far", reply, method.name)
			require.Contains(t, runPipeline(conn, listOf("MULTI"), listOf("INCR", near), call, listOf("EXEC"))[3], "EXECABORT", method.name)
		}
		require.Equal(t, "0", conn.Do(method.makeCall(nil, far, near, "return early")...).String(), method.name)
		require.Equal(t, listOf(strconv.Itoa(index+1), "(nil)"), conn.MustDo("MGET", near, far).Strings(), method.name)
	}
	// The first call can take the fast path, and the second repeats it up to its key.
	sha := conn.MustDo("SCRIPT", "LOAD", "redis.call('GET', KEYS[1]) return redis.call('GET', ARGV[1])").Text
	replies := runPipeline(proxy.Dial(), listOf("EVALSHA", sha, "1", near, near), listOf("EVALSHA", sha, "1", near, far))
	require.Equal(t, "3", replies[0])
	require.Contains(t, replies[1], "CROSSSLOT")
	require.Equal(t, "3", conn.Do("EVAL", "return redis.call('GET', ARGV[1]) or redis.call('GET', ARGV[2])", "0", near, far).String())

	subscriber := proxy.Dial()
	subscriber.MustDo("SUBSCRIBE", "jobs")
	const publishScript = "local n = redis.call('PUBLISH', 'jobs', 1) if n == 0 then redis.call('INCR', ARGV[1]) end return n"
	require.Equal(t, "1", conn.Do("EVAL", publishScript, "0", near).String())
}

func testBuiltKeysInTransactions(t *testing.T, cluster *harness.Cluster, proxy *harness.Proxy) {
	conn, first, second := proxy.Dial(), cluster.KeyOnShard(0, "tx"), cluster.KeyOnShard(1, "tx")
	certain := listOf("EVAL", "return redis.call('INCR', ARGV[1])", "0", second)
	possible := listOf("EVAL", "if redis.call('TIME')[1] == '0' then redis.call('INCR', ARGV[1]) end return 0", "0", second)
	runTransaction := func(commands ...[]string) string {
		replies := runPipeline(conn, slices.Concat(parseCommands("MULTI"), commands, parseCommands("EXEC"))...)
		return replies[len(replies)-1]
	}
	require.Equal(t, "[1 2]", runTransaction(certain, listOf("INCR", second)))
	require.Contains(t, runTransaction(certain, listOf("INCR", first)), "EXECABORT")
	require.Contains(t, runTransaction(listOf("INCR", first), certain), "EXECABORT")
	require.Equal(t, "[0 1 0]", runTransaction(possible, listOf("INCR", first), possible))
	conn.MustDo("WATCH", second)
	require.Equal(t, "[3]", runTransaction(certain))
	conn.MustDo("WATCH", first)
	require.Contains(t, runTransaction(certain), "EXECABORT")
	conn.MustDo("WATCH", first)
	require.Equal(t, "[0]", runTransaction(possible))
}

// callReplacedFunction returns the reply to call, whose function has just been replaced elsewhere. Unless a periodic reconciliation
// came first, one attempt fails in the previous version's slot.
func callReplacedFunction(t *testing.T, conn *harness.Conn, call ...string) string {
	reply := conn.Do(call...)
	if reply.IsError() {
		require.Regexp(t, "non local key|same slot", reply.Text)
		reply = conn.Do(call...)
	}
	return reply.String()
}

func testBuiltKeysOfAnotherProxy(t *testing.T, cluster *harness.Cluster, proxy *harness.Proxy) {
	loader, conn := cluster.StartProxy().Dial(), proxy.Dial()
	loader.MustDo("FUNCTION", "LOAD", makeLibrary("declared", "return redis.call('GET', 'b')"))
	require.Contains(t, conn.Do("FCALL", "declared", "1", "a").String(), "CROSSSLOT")

	keys := listOf(cluster.KeyOnShard(1, "one"), cluster.KeyOnShard(0, "two"), cluster.KeyOnShard(0, "three"))
	call := slices.Concat(listOf("FCALL", "fresh", "0"), keys)
	replaceFunction := func(body string) {
		// Unlike FUNCTION LOAD through a proxy, this waits for no reconciliation. Functions that use no pcall need no hooks.
		for _, node := range cluster.Shards() {
			dialNode(t, node).MustDo("FUNCTION", "LOAD", "REPLACE", makeLibrary("fresh", body))
		}
	}
	increment := func(position int) string { return fmt.Sprintf("return redis.call('INCR', ARGV[%d])", position) }
	replaceFunction("return 0")
	require.Equal(t, "0", conn.Do(call...).String())
	for index := range keys { // from no slot, from another node, and from another slot of the same node
		replaceFunction(increment(index + 1))
		require.Equal(t, "1", callReplacedFunction(t, conn, call...), index)
	}

	replaceFunction(increment(1))
	require.Equal(t, "[2 3]", runPipeline(conn, listOf("MULTI"), call, listOf("INCR", keys[0]), listOf("EXEC"))[3])
	replaceFunction(increment(2))
	require.Equal(t, "[2 3]", runPipeline(conn, listOf("MULTI"), listOf("INCR", keys[1]), call, listOf("EXEC"))[3])

	// A misrouted call cannot be repeated behind a later command. It succeeds if a periodic reconciliation came first.
	replaceFunction(increment(1))
	replies := runPipeline(conn, call, listOf("GET", keys[0]))
	require.Regexp(t, "^(4,4|.*non local key.*,3)$", strings.Join(replies, ","))
	require.False(t, conn.Do(call...).IsError())

	// This version writes before it fails, so its call is not repeated.
	replaceFunction("redis.call('INCR', ARGV[1]) return redis.call('GET', redis.call('ECHO', ARGV[2]))")
	conn.MustDo("DEL", keys[0])
	require.Contains(t, conn.Do(call...).String(), "non local key")
	require.Equal(t, "1", conn.Do("GET", keys[0]).String())

	replaceFunction("redis.call('GET', 'a') return redis.call('GET', 'b')")
	conn.MustDo("FUNCTION", "DUMP") // which reconciles
	require.Contains(t, conn.Do(call...).String(), "CROSSSLOT")
	replaceFunction(increment(1))
	require.Equal(t, "2", conn.Do(call...).String())

	// This version writes on the node that runs calls without a slot, and then returns the text of a node's error.
	replaceFunction("return 0")
	conn.MustDo("FUNCTION", "DUMP")
	conn.MustDo("DEL", keys[1])
	replaceFunction("redis.call('INCR', ARGV[2]) return redis.error_reply('ERR job tried to access keys that do not hash to the same slot')")
	require.Contains(t, conn.Do(call...).String(), "job tried")
	require.Equal(t, "1", conn.Do("GET", keys[1]).String())
}

func testBuiltKeysOnReplicas(t *testing.T, cluster *harness.Cluster, proxy *harness.Proxy) {
	proxy.Dial().MustDo("MSET", "stock:7", "70", "stock:8", "80")
	require.NoError(t, cluster.AwaitReplication(t.Context()))
	conn := cluster.StartProxy("--replica-reads").Dial()
	for _, id := range listOf("7", "8") {
		harness.WaitUntil(t, "a call on a replica", func() bool {
			require.Equal(t, id+"0", conn.Do("EVAL_RO", builtReadScript, "0", id).String())
			return countCalls(t, cluster.ReplicaOf("stock:"+id), "get") > 0
		})
	}
}

func testExtraKeyInNamespace(t *testing.T, cluster *harness.Cluster, _ *harness.Proxy) {
	proxy := cluster.StartProxy("--namespace", "shop")
	admin := proxy.Dial()
	admin.MustDo("SET", "stock:7", "70")
	methods := installKnownCode(cluster, admin, "namespaced", "return {#KEYS, #ARGV, redis.call('GET', 'stock:' .. ARGV[1])}")
	for index, rules := range listOf("%R~*", "~{shop}stock:*", "~{shop}*", "%R~* -multi", "~{shop}stock:7 -multi -exists") {
		conn := dialWithRules(cluster, proxy, fmt.Sprint("namespaced", index), rules)
		for _, method := range methods {
			call, label := method.makeCall(nil, "7"), rules+" "+method.name
			require.Equal(t, "[0 1 70]", conn.Do(call...).String(), label)
			require.Equal(t, listOf("[0 1 70]", "70", "[0 1 70]"), runPipeline(conn, call, listOf("GET", "stock:7"), call), label)
			if !strings.Contains(rules, "-multi") {
				require.Equal(t, "[[0 1 70]]", runPipeline(conn, listOf("MULTI"), call, listOf("EXEC"))[2], label)
			}
		}
		require.Equal(t, "[0 a]", conn.Do("EVAL", "return {#KEYS, unpack(ARGV)}", "0", "a").String(), rules)
		require.Equal(t, "[stock:7]", conn.Do("KEYS", "*").String(), rules)
	}
	for _, method := range methods {
		for _, context := range []callContext{singleCall, transactionCall} {
			user := "restricted-" + method.name + string(context)
			conn, commands := dialWithRules(cluster, proxy, user, "~*"), [][]string{method.makeCall(nil, "7")}
			if context == transactionCall {
				commands = [][]string{{"MULTI"}, commands[0], {"EXEC"}}
			}
			runPipeline(conn, commands...)
			expected := runPipeline(conn, commands...)
			cluster.MustDoOnAllNodes("ACL", "SETUSER", user, "resetkeys", "%R~*")
			require.Equal(t, expected, runPipeline(conn, commands...), user)
		}
	}
	reader := dialWithRules(cluster, proxy, "reader", "%R~*")
	require.True(t, reader.Do("EVAL", builtReplaceScript, "0", "7").IsError())
	require.Equal(t, "70", admin.Do("GET", "stock:7").String())
}

func testBuiltKeysDuringSlotMigration(t *testing.T, cluster *harness.Cluster, proxy *harness.Proxy) {
	type pendingCall struct {
		conn      *harness.Conn
		context   callContext
		label, id string
		method    callMethod
	}
	var pendingCalls []pendingCall
	admin, source := proxy.Dial(), dialNode(t, cluster.PrimaryOf("{m}"))
	methods := installKnownCode(cluster, admin, "replace", builtReplaceScript)
	for _, user := range aclProfiles {
		user.forEachCase(methods, func(method callMethod, s callContext, label string) {
			key := "stock:{m}" + label
			if user.name != "key-prefix" {
				source.MustDo("MSET", key, "10", key+"/n", "0")
				pendingCalls = append(pendingCalls, pendingCall{user.dialAsUser(cluster, proxy, key, key+"/n"), s, label, "{m}" + label, method})
			}
		})
	}
	migration, err := cluster.BeginSlotMigration(t.Context(), harness.SlotOf("{m}"), cluster.OtherPrimary("{m}"))
	require.NoError(t, err)
	for _, call := range pendingCalls {
		call.conn.Write(encodeCommands(call.context.surroundCall(call.method.makeCall(nil, call.id), "stock:"+call.id+"/n")...))
	}
	pendingCalls[0].conn.RequireNoReply(noReplyPeriod)
	for _, call := range pendingCalls {
		require.Equal(t, "10", source.Do("GET", "stock:"+call.id).String(), call.label)
	}
	require.NoError(t, migration.Finish(t.Context()))
	for _, call := range pendingCalls {
		require.Equal(t, "11", call.context.readCallReply(t, call.conn, call.label), call.label)
	}

	_, err = cluster.Failover(t.Context(), migration.To)
	require.NoError(t, err)
	for _, method := range methods {
		require.Equal(t, "11", admin.Do(method.makeCall(nil, "{m}"+method.name)...).String(), "after a failover")
	}
}

func testBuiltKeysUnderRules(t *testing.T, cluster *harness.Cluster, _ *harness.Proxy) {
	conn := cluster.StartProxy(cluster.RegisterKeyRules("{user:*}:*")...).Dial()
	const body = "local prefix = 'user:' .. ARGV[1] local id = redis.call('INCR', prefix .. ':id') " +
		"redis.call('SET', 'user:' .. ARGV[2] .. ':item:' .. id, #KEYS) return id"
	for index, method := range installKnownCode(cluster, conn, "ruled", body) {
		id := strconv.Itoa(index + 1)
		for _, user := range listOf("1", "2", "3", "4") {
			require.Equal(t, id, conn.Do(method.makeCall(nil, user, user)...).String(), method.name)
			require.Equal(t, "0", conn.Do("GET", "user:"+user+":item:"+id).String(), method.name)
		}
		require.Regexp(t, `CROSSSLOT .*"user:1:id".*"user:2:item:\*"`, conn.Do(method.makeCall(nil, "1", "2")...).String(), method.name)
	}

	cluster.StartProxy("--key-rule", "{user:*}:*").Dial().MustDo("FUNCTION", "LOAD", "REPLACE", makeLibrary("ruled", "return redis.call('INCR', 'user:' .. ARGV[#ARGV] .. ':id')"))
	require.Equal(t, "4", callReplacedFunction(t, conn, "FCALL", "ruled", "0", "1", "1", "2"))
}
