package scripts_test

import (
	"runtime"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/test/harness"
)

func TestScriptRepliesMatchStandaloneServer(t *testing.T) {
	sha := computeSHA1(multiCallIncrementScript)
	const read = "redis.call('TYPE', KEYS[1]) return redis.call('GET', KEYS[1])"
	const tables = "redis.call('PING') redis.call('PING') return {#KEYS, KEYS, ARGV}"
	requireSameAsStandalone(t, map[string][][]string{
		"key counts": parseCommands("EVAL x -1", "EVAL x 2 a", "EVAL x 01 a", "EVAL x +1 a", "EVAL x 1.0 a", "EVALSHA "+sha+" x", "EVAL x", "EVAL_RO x 9"),
		"function key counts": append([][]string{{"FUNCTION", "LOAD", makeLibrary("count", incrementScript)}},
			parseCommands("FCALL count -1", "FCALL count 2 a", "FCALL count x", "FCALL nosuch 1 a", "FCALL COUNT 1 a", "FCALL_RO count 1 a")...),
		"keys and arguments": {{"EVAL", tables, "0"}, {"EVAL", tables, "0", "x"}, {"EVAL", tables, "2", "a", "{a}n", "x", "\r\n"}, {"EVAL", tables, "1", ""}},
		"unusual keys":       {{"EVAL", multiCallIncrementScript, "1", "{}a"}, {"EVAL", multiCallIncrementScript, "1", "a{"}, {"EVAL", multiCallIncrementScript, "1", strings.Repeat("k", 2000)}},
		"read-only": {
			{"SET", "a", "1"}, {"EVAL_RO", read, "1", "a"}, {"EVALSHA_RO", computeSHA1(read), "1", "a"}, {"EVAL_RO", multiCallIncrementScript, "1", "a"},
		},
		"errors":      {{"SET", "a", "x"}, {"EVAL", multiCallIncrementScript, "1", "a"}, {"EVAL", "\nerror('no')", "1", "a"}, {"EVAL", "return (", "0"}},
		"shebang":     {{"EVAL", "#!lua\n" + multiCallIncrementScript, "1", "a"}, {"EVAL", "#!lua flags=no-writes\n" + multiCallIncrementScript, "1", "a"}},
		"unknown SHA": parseCommands("EVALSHA "+sha+" 1 a", "EVALSHA short 0", "INCR a"),
		"cache": append([][]string{{"SCRIPT", "LOAD", multiCallIncrementScript}, {"SCRIPT", "LOAD", "return ("}}, parseCommands(
			"SCRIPT EXISTS "+sha+" "+computeSHA1("x"), "EVALSHA "+sha+" 1 a", "EVALSHA "+sha+" 1 b", "SCRIPT FLUSH BAD", "SCRIPT EXISTS "+sha,
			"SCRIPT FLUSH ASYNC", "SCRIPT EXISTS "+sha, "EVALSHA "+sha+" 1 a", "SCRIPT KILL", "SCRIPT NOSUCH")...),
		"libraries": append([][]string{
			{"FUNCTION", "LOAD", makeLibrary("count", "return 0")}, {"FUNCTION", "LOAD", makeLibrary("count", incrementScript)},
			{"FUNCTION", "LOAD", "REPLACE", makeLibrary("count", incrementScript)}, {"FUNCTION", "LOAD", "return 1"},
		}, parseCommands("FCALL count 1 a", "FCALL count 1 b", "FUNCTION LIST WITHCODE", "FUNCTION STATS", "FUNCTION KILL", "FUNCTION RESTORE x",
			"FUNCTION DELETE count", "FUNCTION DELETE count", "FUNCTION LIST")...),
		"other commands": parseCommands("NOSUCH a b", "OBJECT NOSUCH a", "GET", "ZADD a 1 x", "ZUNIONSTORE {a}n 1 a", "ZRANGE {a}n 0 -1 WITHSCORES",
			"XADD b 1-1 f v", "XREAD STREAMS b 0", "OBJECT ENCODING nothing", "LMPOP 1 c LEFT"),
	})
}

func TestCrossSlotCallIsRejected(t *testing.T) {
	cluster := harness.AcquireSharedCluster(t)
	conn := cluster.StartProxy().Dial()
	for _, method := range installCode(cluster, conn, "count", incrementScript) {
		for _, suffix := range listOf("", "_RO") {
			require.Regexp(t, `^CROSSSLOT .*"a" is in slot 15495 and "b" is in slot 3300.*hash tag`, conn.Do(method.command+suffix, method.code, "2", "a", "b").Text)
		}
	}
	require.Equal(t, "0", conn.Do("DBSIZE").String())
	require.Regexp(t, "non local key.*Pass every key in KEYS", conn.Do("EVAL", "return redis.call('GET', redis.call('ECHO', 'b'))", "1", "a").Text)
}

func TestKeyspaceCommandInScriptIsRejected(t *testing.T) {
	conn := harness.AcquireSharedCluster(t).StartProxy().Dial()
	conn.MustDo("SET", "{a}1", "x")
	for _, arguments := range listOf("'KEYS', '*'", "'SCAN', 0", "'DBSIZE'", "'RANDOMKEY'", "'FLUSHALL'", "'FLUSHDB'", "ARGV[1]") {
		body := "redis.call('INCR', KEYS[1]) return redis.call(" + arguments + ")"
		require.Contains(t, conn.Do("EVAL", body, "1", "a", "dbsize").Text, "would cover only one shard", arguments)
	}
	conn.MustDo("FUNCTION", "LOAD", makeLibrary("size", "return redis.call('DBSIZE')"))
	require.Contains(t, conn.Do("FCALL", "size", "1", "a").Text, "would cover only one shard")
	require.Equal(t, "[{a}1]", conn.Do("EVAL", "return redis.call('KEYS', ARGV[1])", "1", "a", "{a}*").String())
	require.Equal(t, "1", conn.Do("DBSIZE").String())
}

func TestPipelinesKeepTheirOrderOnEveryDriver(t *testing.T) {
	cluster := harness.AcquireSharedCluster(t)
	drivers := listOf("portable")
	if runtime.GOOS == "linux" {
		drivers = append(drivers, "epoll")
	}
	for _, driver := range drivers {
		proxy := cluster.StartProxy("--driver", driver, "--workers", "3")
		methods := installCode(cluster, proxy.Dial(), driver, multiCallIncrementScript)
		const clientCount, keyCount, length = 6, 5, 400
		conns, expected := make([]*harness.Conn, clientCount), make([]string, length)
		for c := range conns {
			pipeline := make([][]string, length)
			for i := range pipeline {
				key := driver + strconv.Itoa(c*keyCount+i%keyCount)
				if pipeline[i], expected[i] = listOf("INCR", key), strconv.Itoa(i/keyCount+1); i%7 < len(methods) {
					pipeline[i] = methods[i%7].makeCall(listOf(key))
				}
			}
			conns[c] = proxy.Dial()
			conns[c].Write(encodeCommands(pipeline...))
		}
		for _, conn := range conns {
			require.Equal(t, expected, harness.FormatReplies(conn.ReadN(length)), driver)
		}
	}
}

func TestCommandsSentBeforeCloseAreExecuted(t *testing.T) {
	proxy := harness.AcquireSharedCluster(t).StartProxy("--workers", "1")
	conn := proxy.Dial()
	pipeline := [][]string{{"INCR", "a"}, {"EVAL", multiCallIncrementScript, "1", "a"}, {"INCR", "b"}}
	conn.Pipeline(pipeline...) // opens the backend connections, so that no later command waits for one
	closingConn := proxy.Dial()
	closingConn.MustDo("PING")
	closingConn.Write(encodeCommands(pipeline...) + encodeCommands(parseCommands("MULTI", "INCR b")...))
	closingConn.Close()
	harness.WaitUntil(t, "the writes to be applied", func() bool { return conn.Do("MGET", "a", "b").String() == "[4 2]" })
}

func TestMalformedInputClosesOnlyItsClient(t *testing.T) {
	proxy := harness.AcquireSharedCluster(t).StartProxy()
	standalone := harness.NewStandalone(t, localcluster.Options{})
	otherConn := proxy.Dial()
	for i, input := range listOf("*x\r\n", "*1\r\n+PING\r\n", "*1\r\n$-2\r\n", "*1\r\n$9223372036854775807\r\n", "*1\r\n$536870913\r\n",
		"*99999999999\r\n", "SET \"a\r\n", strings.Repeat("x", 64<<10+1)) {
		reference, conn := dialNode(t, standalone), proxy.Dial()
		reference.Write(input)
		conn.Write("*0\r\nINCR \"a\"\r\n" + input)
		require.Equal(t, listOf(strconv.Itoa(i+1), reference.Read().String()), harness.FormatReplies(conn.ReadN(2)), "%.30q", input)
		conn.RequireClosed()
		require.Equal(t, strconv.Itoa(i+1), otherConn.Do("GET", "a").String())
	}
}

func TestScriptCommandsEnforceClientPermissions(t *testing.T) {
	cluster := harness.AcquireSharedCluster(t)
	proxy := cluster.StartProxy()
	admin := proxy.Dial()
	longScript := multiCallIncrementScript + " --" + strings.Repeat("x", 1<<10)
	sha := admin.MustDo("SCRIPT", "LOAD", longScript).Text
	require.Regexp(t, "^WRONGPASS", proxy.Dial().Do("AUTH", "nobody", "secret").Text)
	for rules, command := range map[string][]string{
		"~* -eval":          {"EVAL", longScript, "1", "a"},
		"~* -evalsha":       {"EVALSHA", sha, "1", "a"},
		"~b":                {"EVALSHA", sha, "1", "a"},
		"~* -script|load":   {"SCRIPT", "LOAD", "return 1"},
		"~* -script|exists": {"SCRIPT", "EXISTS", sha},
		"~* -script|flush":  {"SCRIPT", "FLUSH"},
		"~* -function|load": {"FUNCTION", "LOAD", makeLibrary("count", incrementScript)},
	} {
		conn := aclProfile{computeSHA1(rules), rules}.dialAsUser(cluster, proxy)
		require.Regexp(t, "^NOPERM", conn.Do(command...).Text, rules)
	}
	require.Equal(t, listOf("0", "[1 0]", "[]"), runPipeline(admin, parseCommands("DBSIZE", "SCRIPT EXISTS "+sha+" "+computeSHA1("return 1"), "FUNCTION LIST")...))
	require.Equal(t, "1", aclProfile{"no-evalsha", "~* -evalsha"}.dialAsUser(cluster, proxy).Do("EVAL", longScript, "1", "a").String())
}
