package keymap_test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/test/harness"
)

// keyedCommands have keys in every kind of argument position, or key names in their replies. expandCommand expands each
// @.
var keyedCommands = strings.Split(`RPUSH @list 1 2 3 4 5 6 7 8 9;BLPOP @none @list 1;BRPOP @list 1;LMPOP 2 @none @list LEFT;`+
	`BLMPOP 1 2 @none @list RIGHT COUNT 2;BLMOVE @list @other LEFT LEFT 1;LMPOP 1 @none LEFT;`+
	`ZADD @zset 1 a 2 b 3 c 4 d 5 e;BZPOPMIN @none @zset 1;BZPOPMAX @zset 1;ZMPOP 2 @none @zset MIN;BZMPOP 1 1 @zset MAX;`+
	`ZUNIONSTORE @union 2 @zset @none WEIGHTS 2 3;ZRANGESTORE @range @union 0 -1;`+
	`XADD @stream 1-1 f @value;XADD @second 1-1 f v;XREAD COUNT 1 STREAMS @stream @none 0 0;XGROUP CREATE @stream streams 0;`+
	`XREADGROUP GROUP streams streams STREAMS @stream >;XREADGROUP GROUP absent c STREAMS @stream >;XPENDING @none g;XINFO GROUPS @none;`+
	`MSET @weight:4 3 @weight:5 2 @weight:6 1;MSETNX @a 1 @b 2;MSETNX @a 1 @b;MGET @a @b @none;SORT @list LIMIT 0 2 STORE @sorted;`+
	`GEOADD @places 13 38 here;GEORADIUS @places 13 38 1 km STORE @near;PFADD @seen x;PFMERGE @merged @seen;BITOP NOT @not @a;`+
	`RENAME @a @renamed;COPY @b @copy;LCS @b @copy;OBJECT REFCOUNT @none;MEMORY USAGE @none;EXISTS @a @b @copy;INCR @list;PUBLISH @channel @text`, ";")

// expandCommand replaces each @ in command with "product:1:", and splits the result at spaces.
func expandCommand(command string) []string {
	return strings.Fields(strings.ReplaceAll(command, "@", "product:1:"))
}

const (
	forwardingScript  = "return redis.pcall(unpack(ARGV))"
	forwardingLibrary = "#!lua name=relay\nredis.register_function('relay', function(_, ARGV) " + forwardingScript + " end)"
)

// callMethods convert a command to the commands that run it directly, in a transaction, or from Lua.
var callMethods = map[string]func(command []string) [][]string{
	"directly":         func(c []string) [][]string { return [][]string{c} },
	"in a transaction": func(c []string) [][]string { return [][]string{{"MULTI"}, c, {"EXEC"}} },
	"from a script": func(c []string) [][]string {
		return [][]string{append([]string{"EVAL", forwardingScript, "1", "product:1:home"}, c...)}
	},
	"from a function": func(c []string) [][]string {
		return [][]string{append([]string{"FCALL", "relay", "1", "product:1:home"}, c...)}
	},
}

// requireSameKeys requires that the cluster holds exactly the keys of the reference server, each prefixed with tag.
func requireSameKeys(t *testing.T, reference *harness.Conn, cluster *harness.Cluster, tag string) {
	t.Helper()
	var expected []string
	for _, key := range sortElements(reference.MustDo("KEYS", "*")) {
		expected = append(expected, tag+key)
	}
	require.ElementsMatch(t, expected, listStoredKeys(t, cluster))
}

func TestKeyedCommandsMatchStandaloneServer(t *testing.T) {
	server := harness.NewStandalone(t, localcluster.Options{})
	forEachMapping(t, func(t *testing.T, mapping keyMapping, cluster *harness.Cluster, proxy *harness.Proxy) {
		reference, conn := harness.Dial(t, server.Address()), proxy.Dial()
		for _, protocol := range []string{"2", "3"} {
			for method, makeBatch := range callMethods {
				for _, c := range []*harness.Conn{reference, conn} {
					c.MustDo("HELLO", protocol)
					c.MustDo("FLUSHALL")
					c.MustDo("FUNCTION", "LOAD", "REPLACE", forwardingLibrary)
				}
				for _, command := range keyedCommands {
					batch := makeBatch(expandCommand(command))
					expected, actual := reference.Pipeline(batch...), conn.Pipeline(batch...)
					require.Equal(t, expected, actual, "%s %s in RESP%s", command, method, protocol)
				}
				requireSameKeys(t, reference, cluster, mapping.tag)
			}
		}
	})
}

func TestBlockingRepliesContainClientKeyNames(t *testing.T) {
	forEachMapping(t, func(t *testing.T, _ keyMapping, _ *harness.Cluster, proxy *harness.Proxy) {
		waiter, conn := proxy.Dial(), proxy.Dial()
		for _, test := range [][3]string{
			{"BRPOP @none @queue 0", "LPUSH @queue job", "[product:1:queue job]"},
			{"XREAD BLOCK 0 STREAMS @stream 0", "XADD @stream 1-1 f v", "[[product:1:stream [[1-1 [f v]]]]]"},
		} {
			waitForReply(t, conn, "INFO clients", "blocked_clients:0")
			waiter.Send(expandCommand(test[0])...)
			waitForReply(t, conn, "INFO clients", "blocked_clients:1")
			conn.MustDo(expandCommand(test[1])...)
			require.Equal(t, test[2], waiter.Read().String())
		}
	})
}

func TestSortPatternsUseClientKeyNames(t *testing.T) {
	forEachMapping(t, func(t *testing.T, _ keyMapping, cluster *harness.Cluster, proxy *harness.Proxy) {
		conn := proxy.Dial()
		conn.MustDo(expandCommand("RPUSH @list a b")...)
		conn.MustDo(expandCommand("MSET @weight:a 2 @weight:b 1 @name:a first @name:b second")...)
		require.Equal(t, "[a b]", conn.Do(expandCommand("SORT @list BY nosort")...).String())
		for method, makeBatch := range callMethods {
			conn.MustDo("FUNCTION", "LOAD", "REPLACE", forwardingLibrary)
			actual := strings.Join(harness.FormatReplies(conn.Pipeline(makeBatch(expandCommand("SORT @list BY @weight:* GET @name:*"))...)), " ")
			if v := cluster.Version(); v.Kind == localcluster.Redis && !v.AtLeast(localcluster.Redis, 7, 4) && method != "directly" {
				require.Contains(t, actual, "denied in Cluster mode", method)
			} else {
				require.Contains(t, actual, "[second first]", method)
			}
		}
	})
}

func TestKeysAndScanReturnClientKeyNames(t *testing.T) {
	server := harness.NewStandalone(t, localcluster.Options{})
	forEachMapping(t, func(t *testing.T, _ keyMapping, _ *harness.Cluster, proxy *harness.Proxy) {
		reference, conn := harness.Dial(t, server.Address()), proxy.Dial()
		for _, c := range []*harness.Conn{reference, conn} {
			c.MustDo(strings.Fields("MSET product:1:a 1 product:1:b 1 product:22:a 1 product:3 1 plain 1 {tag}x 1 {product:1}own 1 a*b 1")...)
		}
		for _, pattern := range strings.Fields(`* product:* product:1:* product:?:a *:a product:1:a {* {product:1}* *} [p{]* a\*b ?shop* *key-rules* none`) {
			expected := sortElements(reference.MustDo("KEYS", pattern))
			require.Equal(t, expected, sortElements(conn.MustDo("KEYS", pattern)), "KEYS %s", pattern)
			require.Equal(t, expected, scanAllKeys(conn, "MATCH", pattern, "COUNT", "2"), "SCAN %s", pattern)
		}
		allKeys := sortElements(reference.MustDo("KEYS", "*"))
		require.Equal(t, allKeys, scanAllKeys(conn, "TYPE", "string"))
		require.EqualValues(t, len(allKeys), conn.MustDo("DBSIZE").Int)
		for range 20 {
			require.Contains(t, allKeys, conn.MustDo("RANDOMKEY").Text)
		}
		require.ElementsMatch(t, expandCommand("@a @b"), conn.MustDo("EVAL", "return redis.call('KEYS', 'product:1:*')", "1", "product:1:a").Strings())
	})
}

func TestKeyspaceEventsContainClientKeyNames(t *testing.T) {
	forEachMapping(t, func(t *testing.T, mapping keyMapping, cluster *harness.Cluster, proxy *harness.Proxy) {
		cluster.MustDoOnAllNodes("CONFIG", "SET", "notify-keyspace-events", "KEA")
		defer cluster.MustDoOnAllNodes("CONFIG", "SET", "notify-keyspace-events", "")
		byKey, byEvent, conn := proxy.Dial(), proxy.Dial(), proxy.Dial()
		byKey.MustDo("PSUBSCRIBE", "__keyspace@*__:product:*")
		byEvent.MustDo("SUBSCRIBE", "__keyevent@0__:set")

		// No client key maps to either of these stored keys, so their events must not be delivered.
		dialOwner(t, cluster, "product:1:plain").MustDo("SET", "product:1:plain", "1")
		dialOwner(t, cluster, recordKey).MustDo("APPEND", recordKey, "")
		conn.MustDo("EVAL", "redis.call('SET', KEYS[1] .. ':built', 1)", "1", "product:1:a")
		require.Equal(t, "[pmessage __keyspace@*__:product:* __keyspace@0__:product:1:a:built set]", byKey.Read().String())
		require.Equal(t, "[message __keyevent@0__:set product:1:a:built]", byEvent.Read().String())
		if mapping.name == "namespace" {
			runPipeline(conn, "SELECT 12; SET product:2:b 1")
			require.Equal(t, "[pmessage __keyspace@*__:product:* __keyspace@12__:product:2:b set]", byKey.Read().String())
		}
		require.Equal(t, "[pong ]", runCommand(byEvent, "PING"))
	})
}
