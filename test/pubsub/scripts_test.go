package pubsub_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/test/harness"
)

// countingBodies use subscriber counts. ARGV is "news" and "PUBLISH".
var countingBodies = []string{
	`return redis.call('PUBLISH', 'news', 'literal')`,
	`return {redis.call('publish', ARGV[1], #ARGV), redis.pcall('publish', 'none', 1), #KEYS, ARGV[#ARGV]}`,
	`if redis.call('PUBLISH', 'n' .. ARGV[1]:sub(2), 'computed') == 3 then return 'all' end return 'some'`,
	`return redis.call('PUBLISH', ('swen'):reverse(), 'reversed')`,
	`return {redis.call(ARGV[2], 'news', 'argument'), redis.call(ARGV[2]:lower(), 7, 'number')}`,
	`return select(2, pcall(({redis.call})[1], 'publish', 'notes', 'indirect'))`,
	`return redis.call('PUBLISH', '__keyspace@0__:p:1:a', 'forged')`,
	`redis.call('PUBLISH', '__keyevent@0__:forged', 'p:1:a') return 1`,
	`redis.call('PUBLISH', string.format('__keyspace@%d__:p:1:a', 0), 'formatted') return 1`,
	`redis.setresp(3) return {redis.call('PUBSUB', 'NUMSUB', 'news', unpack(ARGV)), redis.call('pubsub', 'numpat')}`,
	`local names = redis.call('PUBSUB', 'CHANNELS') table.sort(names) return {names, redis.call('PUBSUB', 'CHANNELS', 'ne[w]s')}`,
	`return {redis.call('PUBSUB', 'SHARDNUMSUB', 'news', 'a'), redis.call('PUBSUB', 'SHARDCHANNELS', 'n*')}`,
	`return {redis.call('PUBLISH', 'news', 1), redis.pcall('PUBLISH', 'news').err ~= nil}`,
}

// batchBody runs a command whose name is nowhere in its source, and is no whole argument.
const batchBody = "return redis.call(unpack(cjson.decode(ARGV[1])))"

// shardBodies publish to shard channels of every shard.
var shardBodies = []string{
	`return {redis.call('SPUBLISH', 'news', 1), redis.call('SPUBLISH', 'a', 2), redis.call('SPUBLISH', 'b', 3), redis.call('SPUBLISH', 'c', 4)}`,
	`redis.call('SPUBLISH', ARGV[1], 'ignored') return redis.call('spublish', ARGV[1]:lower(), 'computed')`,
}

func TestScriptsPublishAsOnOneServer(t *testing.T) {
	t.Parallel()
	cluster, standalone := newStableCluster(t, 0), harness.NewStandalone(t, localcluster.Options{})
	const namespace = "a"
	require.NotSame(t, cluster.PrimaryOf(cluster.KeyOnShard(0, "key")), cluster.PrimaryOf(namespace), "the first shard has the subscribers")
	startProxy := func(t *testing.T, flags ...string) string {
		return harness.StartProxy(t, harness.ProxyOptions{Cluster: cluster.Seeds(), Flags: flags}).Address
	}
	subscribe := func(t *testing.T, address string) (subscribers []*harness.Conn) {
		for _, command := range []string{
			"SUBSCRIBE news", "SUBSCRIBE news", "SUBSCRIBE 7", "PSUBSCRIBE n*", "PSUBSCRIBE __s*", "SUBSCRIBE __keyspace@0__:p:1:a",
			"SUBSCRIBE __keyevent@0__:forged", "SSUBSCRIBE news", "SSUBSCRIBE news", "SSUBSCRIBE a", "SSUBSCRIBE b",
		} {
			subscribers = append(subscribers, dialAndRun(t, address, command))
		}
		return subscribers
	}
	library := "#!lua name=publishers\nredis.register_function('fail', function() error(redis.call('publish', 'none', 1)) end)\n"
	for i, body := range slices.Concat(countingBodies, shardBodies) {
		library += fmt.Sprintf("redis.register_function('f%d', function(KEYS, ARGV) %s end)\n", i, body)
	}

	for _, mode := range []struct {
		name     string
		getFlags func() []string
		setup    []string
	}{
		{"no mapping", func() []string { return nil }, nil},
		{"rule", func() []string { return cluster.RegisterKeyRules("{p:*}:*") }, []string{"HELLO 3"}},
		{"namespace", func() []string { return []string{"--namespace", namespace} }, nil},
		{"another database", func() []string { return []string{"--namespace", namespace} }, []string{"HELLO 3", "SELECT 5"}},
	} {
		t.Run(mode.name, func(t *testing.T) {
			cluster.Reset()
			drainClusterBus(t, cluster)
			flags, bodies := mode.getFlags(), countingBodies
			if flags != nil {
				bodies = slices.Concat(countingBodies, shardBodies)
			}
			conn, oracle := dialAndRun(t, startProxy(t, flags...), mode.setup...), dialAndRun(t, standalone.Address(), mode.setup...)
			for _, c := range []*harness.Conn{conn, oracle} {
				waitForReply(t, c, "PUBSUB CHANNELS", "[]")
				waitForReply(t, c, "PUBSUB SHARDCHANNELS", "[]")
				c.MustDo("FUNCTION", "LOAD", "REPLACE", library)
			}
			subscribers, oracleSubscribers := subscribe(t, startProxy(t, flags...)), subscribe(t, standalone.Address())

			for i, body := range bodies {
				for _, call := range [][]string{{"EVAL", body}, {"FCALL", fmt.Sprint("f", i)}} {
					var pipeline [][]string
					for _, keys := range []string{"0", "1 a", "1 b", "1 p:2:c"} {
						pipeline = append(pipeline, slices.Concat(call, strings.Fields(keys+" news PUBLISH")))
					}
					pipeline = append(pipeline, []string{"MULTI"}, pipeline[1], pipeline[1], []string{"EXEC"})
					for _, command := range pipeline {
						conn.Send(command...)
						oracle.Send(command...)
					}
					for _, command := range pipeline {
						assert.Equal(t, oracle.Read().String(), conn.Read().String(), "%q: %s", command, body)
					}
				}
			}
			const batchLibrary = "#!lua name=batch\nredis.register_function('batch', function(KEYS, ARGV) " + batchBody + " end)"
			for _, command := range [][]string{
				{"FUNCTION", "LOAD", "REPLACE", batchLibrary},
				{"FCALL", "batch", "1", "a", `["publish", "news", "JSON"]`},
				{"EVAL", batchBody, "1", "a", `["PubSub", "numsub", "news"]`},
				{"EVAL", "return redis.call(unpack((cmsgpack.unpack(ARGV[1]))))", "1", "a", "\x93\xa7publish\xa4news\xa1m"},
				{"EVAL", "redis.call('PUBLISH', ARGV[1], 'p:1:a')", "1", "a", "__keyevent@0__:forged"},
				{"EVAL", "redis.call('PUBLISH', ARGV[1], 'p:1:a')", "1", "a", "news"},
				{"MULTI"},
				{"PUBLISH", "__keyspace@0__:p:1:a", "queued"},
				{"PUBLISH", "news", "queued"},
				{"PUBLISH", "__keyevent@3__:forged", "p:1:a"},
				{"PUBLISH", "__keyevent@0__:forged", "p:1:a"},
				{"EXEC"},
			} {
				assert.Equal(t, oracle.Do(command...).String(), conn.Do(command...).String(), "%q", command)
			}
			for i, subscriber := range subscribers {
				requireMessages(t, subscriber, readUntilPong(t, oracleSubscribers[i]), fmt.Sprint("subscriber ", i))
			}
			assert.Contains(t, conn.Do("FUNCTION", "LIST", "WITHCODE").String(), library)
			assert.NotContains(t, conn.Do("FUNCTION", "LIST").String(), "slotwise")
			if flags == nil {
				oracle.MustDo("FUNCTION", "RESTORE", conn.MustDo("FUNCTION", "DUMP").Text, "FLUSH")
				assert.NotContains(t, oracle.Do("FUNCTION", "LIST", "WITHCODE").String(), "slotwise")
			}
			assert.Equal(t, runCommand(oracle, "FCALL fail 1 a"), runCommand(conn, "FCALL fail 1 a"))
		})
	}
	cluster.Reset()

	t.Run("a transaction counts at EXEC", func(t *testing.T) {
		address := startProxy(t)
		conn := dialAndRun(t, address, "MULTI")
		conn.MustDo("EVAL", "return redis.call('PUBLISH', 'late', 1)", "1", cluster.KeyOnShard(1, "key"))
		dialAndRun(t, address, "SUBSCRIBE late")
		assert.Equal(t, "[1]", runCommand(conn, "EXEC"))
	})

	t.Run("any bytes in names", func(t *testing.T) {
		address, key := startProxy(t), cluster.KeyOnShard(1, "key")
		conn, oracle := dialAndRun(t, address), dialAndRun(t, standalone.Address())
		waitForReply(t, conn, "PUBSUB NUMPAT", "0")
		waitForReply(t, oracle, "PUBSUB NUMPAT", "0")
		random := rand.New(rand.NewPCG(1, 2))
		generateName := func() (name string) {
			const alphabet = "1,:C\n\x00\xff*?[]\\^-"
			for range random.IntN(4) {
				name += alphabet[random.IntN(len(alphabet)):][:1]
			}
			return name
		}
		subscriber, oracleSubscriber := dialAndRun(t, address), dialAndRun(t, standalone.Address())
		names := []string{}
		for i := range 40 {
			command := []string{[]string{"SUBSCRIBE", "PSUBSCRIBE"}[i%2], generateName()}
			subscriber.MustDo(command...)
			oracleSubscriber.MustDo(command...)
			names = append(names, command[1], generateName())
		}
		for _, body := range []string{
			"return redis.call('PUBLISH', ARGV[1], 1)", "return redis.call('PUBLISH', ARGV[1]:sub(1), 1)",
		} {
			for _, name := range names {
				assert.Equal(t, oracle.Do("EVAL", body, "1", key, name).String(), conn.Do("EVAL", body, "1", key, name).String(), "%q", name)
			}
		}
	})

	t.Run("a script that is too large to analyse", func(t *testing.T) {
		address := startProxy(t)
		dialAndRun(t, address, "SUBSCRIBE large")
		body := "return {redis.call('PUBLISH', 'large', 1), #ARGV} --" + strings.Repeat("x", 300_000)
		assert.Equal(t, "[1 0]", dialAndRun(t, address).Do("EVAL", body, "1", cluster.KeyOnShard(1, "key")).String())
	})

	t.Run("a script that ignores the count causes no query", func(t *testing.T) {
		first := harness.Dial(t, cluster.PrimaryOf(cluster.KeyOnShard(0, "key")).Address())
		conn := dialAndRun(t, startProxy(t))
		first.MustDo("CONFIG", "RESETSTAT")
		conn.MustDo("EVAL", "redis.call('PUBLISH', 'news', 1) return redis.call(ARGV[1]:lower(), KEYS[1])", "1", cluster.KeyOnShard(1, "key"), "GET")
		assert.NotContains(t, first.MustDo("INFO", "commandstats").Text, "cmdstat_pubsub")
	})

	t.Run("SPUBLISH without a mapping", func(t *testing.T) {
		address := startProxy(t)
		conn, key := dialAndRun(t, address), cluster.KeyOnShard(1, "key")
		dialAndRun(t, address, "SSUBSCRIBE "+key)
		const body = "return redis.call('SPUBLISH', ARGV[1], 1)"
		assert.Equal(t, "1", conn.Do("EVAL", body, "1", key, key).String())
		assert.Regexp(t, "SPUBLISH|CROSSSLOT", conn.Do("EVAL", body, "1", key, cluster.KeyOnShard(2, "channel")).Text)
	})

	t.Run("too many channels could match", func(t *testing.T) {
		conn, key := dialAndRun(t, startProxy(t)), cluster.KeyOnShard(1, "key")
		subscriber := harness.Dial(t, cluster.PrimaryOf(cluster.KeyOnShard(0, "key")).Address())
		subscriber.MustDo("SUBSCRIBE", "long:"+strings.Repeat("x", 600_000))
		const body = "redis.call('SET', KEYS[1], 1) return redis.call('PUBLISH', 'long:' .. ARGV[1]:lower(), 1)"
		require.Contains(t, conn.Do("EVAL", body, "1", key, "A").Text, "ERR not run: the script uses a count of subscribers")
		conn.MustDo("MULTI")
		conn.MustDo("EVAL", body, "1", key, "A")
		require.Contains(t, runCommand(conn, "EXEC"), "EXECABORT")
		assert.Equal(t, "0", runCommand(conn, "EXISTS "+key))
		assert.Equal(t, "publish", conn.Do("EVAL", batchBody, "1", key, `["echo", "publish"]`).Text, "the call needs no count")
	})

	t.Run("restricted users", func(t *testing.T) {
		cluster.MustDoOnAllNodes("ACL", "SETUSER", "publisher", "on", "nopass", "~*", "&news", "+eval", "+publish", "+spublish", "+ssubscribe", "+ping")
		channel := cluster.KeyOnShard(0, "channel")
		cluster.MustDoOnAllNodes("ACL", "SETUSER", "publisher", "&"+channel)
		address := startProxy(t, "--namespace", namespace)
		conn, subscriber := dialAndRun(t, address, "AUTH publisher x"), dialAndRun(t, address, "AUTH publisher x", "SSUBSCRIBE "+channel)
		dialAndRun(t, address, "SUBSCRIBE news")
		assert.Equal(t, "1", conn.Do("EVAL", "return redis.call('PUBLISH', 'news', 1)", "0").String())
		assert.True(t, conn.Do("EVAL", "return redis.call('PUBSUB', 'NUMSUB', 'secret')", "0").IsError())
		const body = "return redis.call('SPUBLISH', ARGV[1], 'text')"
		assert.Contains(t, conn.Do("EVAL", body, "0", channel).Text, "+publish and &__slotwise:1:shard:*")
		cluster.MustDoOnAllNodes("ACL", "SETUSER", "publisher", "&__slotwise:1:shard:*")
		assert.True(t, conn.Do("EVAL", body, "0", "secret").IsError())
		assert.Equal(t, "1", conn.Do("EVAL", body, "0", channel).String())
		requireMessages(t, subscriber, []string{"[smessage " + channel + " text]"}, "the shard channel")
	})
}

func TestScriptCountsWithSourceAndReplicaReads(t *testing.T) {
	t.Parallel()
	cluster, source := newStableCluster(t, 1), harness.NewStandalone(t, localcluster.Options{})
	const (
		publishBody = "return {redis.call('PUBLISH', 'news', 1), #ARGV}"
		countBody   = "return {redis.call('PUBSUB', 'NUMSUB', 'news')[2], #ARGV}"
	)
	address, key := cluster.StartProxy("--source", source.Address(), "--replica-reads").Address, cluster.KeyOnShard(1, "key")
	conn := dialAndRun(t, address)
	conn.MustDo("FUNCTION", "LOAD", "#!lua name=counts\nredis.register_function('publish', function(KEYS, ARGV) "+publishBody+" end)\n"+
		"redis.register_function{function_name = 'count', flags = {'no-writes'}, callback = function(KEYS, ARGV) "+countBody+" end}")
	conn.MustDo("SET", key, "1")
	requireCounts := func(calls ...[]string) {
		for _, call := range calls {
			require.Equal(t, "[1 1]", conn.Do(append(call, "1", key, "argument")...).String(), call[0])
		}
	}
	writes, reads := [][]string{{"EVAL", publishBody}, {"FCALL", "publish"}}, [][]string{{"EVAL_RO", countBody}, {"FCALL_RO", "count"}}
	dialAndRun(t, address, "SUBSCRIBE news")
	requireCounts(slices.Concat(writes, reads)...)

	result := harness.Run(t, "migrate", "--source", source.Address(), "--cluster", cluster.Seeds(), "--cutover", "--max-pause=5s")
	require.Zero(t, result.ExitCode, result.Stdout+result.Stderr)
	waitForReply(t, harness.Dial(t, cluster.PrimaryOf(cluster.KeyOnShard(0, "key")).Address()), "PUBSUB NUMSUB news", "[news 1]")
	require.NoError(t, cluster.AwaitReplication(t.Context()))
	replica := harness.Dial(t, cluster.ReplicaOf(key).Address())
	harness.WaitUntil(t, "the calls to run on a replica", func() bool {
		requireCounts(reads...)
		statistics := replica.MustDo("INFO", "commandstats").Text
		return strings.Contains(statistics, "cmdstat_fcall_ro") && strings.Contains(statistics, "cmdstat_eval")
	})
	requireCounts(writes...)
}
