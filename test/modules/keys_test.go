package modules_test

import (
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/test/harness"
)

func TestKeysThatModulesDoNotReport(t *testing.T) {
	t.Parallel()
	options := newDataOptions(t, 1)
	cluster, standalone := harness.NewCluster(t, options), harness.NewStandalone(t, options)
	const fillCommand = "MSET a 1 b 2 c 3 {a}2 4"

	for name, getFlags := range map[string]func() []string{
		"no mapping":    func() []string { return nil },
		"replica reads": func() []string { return []string{"--replica-reads"} },
		"namespace":     func() []string { return []string{"--namespace", "shop"} },
		"rule":          func() []string { return cluster.RegisterKeyRules("{p:*}:*") },
	} {
		t.Run("replies equal one server's/"+name, func(t *testing.T) {
			cluster.Reset()
			proxy := startProxy(t, cluster, getFlags()...)
			if name == "namespace" {
				runCommand(startProxy(t, cluster).Dial(), "MSET b foreign missing foreign")
			}
			for _, protocol := range []string{"2", "3"} {
				conn, oracle := proxy.Dial(), harness.Dial(t, standalone.Address())
				conn.MustDo("HELLO", protocol)
				oracle.MustDo("HELLO", protocol)
				for _, command := range []string{
					fillCommand, "MSET p:1:x 5 p:1:y 6 p:2:x 7", "JSON.MGET a b c $", "JSON.MGET a $", "JSON.MGET a {a}2 $",
					"json.mget p:1:x b missing a p:2:x {a}2 a p:1:y $", "JSON.MGET a b invalid-path", "JSON.MGET a",
					"MULTI", "JSON.MGET a {a}2 $", "EXEC",
				} {
					assert.Equal(t, oracle.Do(strings.Fields(command)...).Raw, conn.Do(strings.Fields(command)...).Raw, command)
				}
			}
		})
	}
	cluster.Reset()

	t.Run("keys in several slots", func(t *testing.T) {
		conn := startProxy(t, cluster).Dial()
		assertReplies(t, conn, map[string]string{
			"CMS.MERGE a 1 b": "CROSSSLOT", "TDIGEST.MERGE a 2 {a}2 b OVERRIDE": "CROSSSLOT",
			"TS.CREATERULE a b AGGREGATION avg 1": "CROSSSLOT", "TS.DELETERULE a b": "CROSSSLOT",
			"TS.MADD a 1 1 b 1 1": "CROSSSLOT", "JSON.MSET a $ 1 b $ 1": "CROSSSLOT",
			"CMS.MERGE a 1 {a}2 WEIGHTS 3": "[a 1 {a}2 WEIGHTS 3]",
		})
		conn.MustDo("MULTI")
		assert.Contains(t, runCommand(conn, "JSON.MGET a b $"), "CROSSSLOT")
		conn.MustDo("DISCARD")
		largeCommand := slices.Concat([]string{"JSON.MGET"}, slices.Repeat([]string{"a", "b"}, 100), []string{strings.Repeat("x", 100_000)})
		assert.Contains(t, conn.Do(largeCommand...).Text, "ERR not run: splitting")
	})

	t.Run("namespace", func(t *testing.T) {
		conn := startProxy(t, cluster, "--namespace", "shop").Dial()
		assertReplies(t, conn, map[string]string{
			"CMS.MERGE a 2 b c WEIGHTS 1 2":       "[{shop}a 2 {shop}b {shop}c WEIGHTS 1 2]",
			"TDIGEST.MERGE a 1 b OVERRIDE":        "[{shop}a 1 {shop}b OVERRIDE]",
			"TS.CREATERULE a b AGGREGATION avg 1": "[{shop}a {shop}b AGGREGATION avg 1]",
			"TS.DELETERULE a b":                   "[{shop}a {shop}b]",
			"JSON.DEBUG MEMORY a $":               "[MEMORY {shop}a $]",
			"TS.INFO a":                           "[sourceKey a keySelfName a labels {shop}a rules [[a AVG]]]",
			"TS.MRANGE - + FILTER a=1":            "the module indexes stored names",
		})
		conn.MustDo("HELLO", "3")
		assert.Equal(t, "[sourceKey a keySelfName a labels {shop}a rules [a [AVG]]]", runCommand(conn, "TS.INFO a"))
	})

	t.Run("a write that is reported as a read runs on the primary", func(t *testing.T) {
		proxy := startProxy(t, cluster, "--replica-reads")
		hasReplicaRun := func(command string) bool {
			info, err := cluster.ReplicaOf("a").Info(t.Context(), "commandstats")
			require.NoError(t, err)
			return info["cmdstat_"+command] != ""
		}
		conn := proxy.Dial()
		harness.WaitUntil(t, "a read on the replica", func() bool { return runCommand(conn, "TS.INFO a") != "" && hasReplicaRun("ts.info") })
		conn.MustDo("CF.COMPACT", "a")
		assert.False(t, hasReplicaRun("cf.compact"))
	})

	t.Run("blocked commands do not delay other clients", func(t *testing.T) {
		proxy := startProxy(t, cluster, "--workers", "1")
		key := cluster.KeyOnShard(0, "series")
		proxy.Dial().Send("TS.READ", key, "0", "BLOCK", "0", "1")
		proxy.Dial().Send("TS.MGET", "FILTER", "slow=1")
		harness.WaitUntil(t, "both commands to block", func() bool {
			info, err := cluster.PrimaryOf(key).Info(t.Context(), "clients")
			return err == nil && info["blocked_clients"] == "2"
		})
		assertReplies(t, proxy.Dial(), map[string]string{"TS.READ " + key + " 0": key, "TS.MGET FILTER a=1": "all shards"})
		proxy.Kill()
	})

	t.Run("TS.READ keeps its position when it is sent again", func(t *testing.T) {
		proxy, key := startProxy(t, cluster), cluster.KeyOnShard(1, "series")
		node := harness.Dial(t, cluster.PrimaryOf(key).Address())
		for position, expected := range map[string]string{"+": "7", "$": "8"} {
			conn, blockedClient := proxy.Dial(), regexp.MustCompile(`(?m)^id=(\d+) .* flags=b .*cmd=ts\.read `)
			conn.Send("TS.READ", key, position, "BLOCK", "0", "1")
			var match []string
			harness.WaitUntil(t, "the command to block", func() bool {
				match = blockedClient.FindStringSubmatch(node.MustDo("CLIENT", "LIST").Text)
				return match != nil
			})
			node.MustDo("CLIENT", "KILL", "ID", match[1])
			assert.Equal(t, []string{key, expected, "BLOCK", "0", "1"}, conn.Read().Strings(), position)
		}
	})

	t.Run("scripts", func(t *testing.T) {
		conn := startProxy(t, cluster).Dial()
		runCommand(conn, fillCommand)
		for body, expected := range map[string]string{
			"redis.call('JSON.MGET', KEYS[1], KEYS[2], '$')":                        "[1 4]",
			"redis.call('JSON.MGET', KEYS[1], '{a}' .. (1 + #ARGV), '$')":           "[1 4]",
			"redis.call('JSON.MGET', KEYS[1], 'b', '$')":                            "CROSSSLOT JSON.MGET inside a script",
			"redis.call('JSON.MGET', KEYS[1], ARGV[1], '$')":                        "CROSSSLOT JSON.MGET inside a script",
			"redis.pcall('JSON.MGET', unpack({KEYS[1], ARGV[1]:lower(), '$'}))":     "CROSSSLOT Keys in request don't hash to the same slot",
			"redis.call('TS.MRANGE', '-', '+', 'FILTER', 'a=1')":                    "ERR TS.MRANGE inside a script would cover only one shard",
			"redis.pcall(('TS.MGET'):lower(), 'FILTER', 'a=1')":                     "ERR TS.MGET inside a script would cover only one shard",
			"({redis.call})[1](('XEDNIYREUQ.ST'):reverse(), 'a=1')":                 "ERR TS.QUERYINDEX inside a script",
			"redis.call(('JSON.DEBUG'):lower(), 'MEMORY', KEYS[1])":                 "[MEMORY a]",
			"redis.call(('JSON.MGET'):lower(), unpack({KEYS[2], KEYS[1], '$'}))":    "[4 1]",
			"redis.pcall('JSON.MGET', KEYS[1], redis.call('GET', KEYS[1]), '$')":    "CROSSSLOT JSON.MGET inside a script",
			"redis.call(('JSON.MGET'):lower(), KEYS[2], 7, unpack({KEYS[1], '$'}))": "CROSSSLOT Keys in request don't hash to the same slot",
		} {
			assert.Contains(t, conn.Do("EVAL", "return "+body, "2", "a", "{a}2", "b").String(), expected, body)
		}
		conn.MustDo("FUNCTION", "LOAD", `#!lua name=documents
			redis.register_function('read', function(keys, args) return redis.call('JSON.MGET', keys[1], args[1], '$') end)
			redis.register_function('query', function() return redis.call('TS.MGET', 'FILTER', 'a=1') end)`)
		assertReplies(t, conn, map[string]string{
			"FCALL read 1 a {a}2": "[1 4]", "FCALL read 1 a b": "CROSSSLOT JSON.MGET", "FCALL query 0": "would cover only one shard",
		})
	})

	t.Run("a key has left a migrating slot", func(t *testing.T) {
		proxy := startProxy(t, cluster, "--replica-reads")
		cluster.MustDoOnAllNodes("ACL", "SETUSER", "reader", "on", "nopass", "~*", "+json.mget")
		runCommand(proxy.Dial(), fillCommand)
		source := cluster.PrimaryOf("a")
		migration, err := cluster.BeginSlotMigration(t.Context(), harness.SlotOf("a"), cluster.OtherPrimary("a"))
		require.NoError(t, err)
		require.NoError(t, migration.MigrateKeys(t.Context(), "{a}2"))
		require.NoError(t, cluster.AwaitReplication(t.Context()))

		expectedByPipeline := map[string]string{
			"JSON.MGET a {a}2 $": "[1 4]", "JSON.MGET b a {a}2 $": "[2 1 4]", "AUTH reader x;JSON.MGET a {a}2 $": "[1 4]",
			"MULTI;JSON.MGET a {a}2 $;EXEC": "[[1 4]]",
		}
		conns := map[string]*harness.Conn{}
		for pipeline := range expectedByPipeline {
			conns[pipeline] = proxy.Dial()
			for command := range strings.SplitSeq(pipeline, ";") {
				conns[pipeline].Send(strings.Fields(command)...)
			}
		}
		harness.WaitUntil(t, "the source to reject repeated attempts", func() bool {
			info, err := source.Info(t.Context(), "errorstats")
			var rejectionCount int
			_, _ = fmt.Sscanf(info["errorstat_ASK"], "count=%d", &rejectionCount)
			return err == nil && rejectionCount > 10*len(conns)
		})
		require.NoError(t, migration.Finish(t.Context()))
		for pipeline, conn := range conns {
			replies := conn.ReadN(strings.Count(pipeline, ";") + 1)
			assert.Equal(t, expectedByPipeline[pipeline], replies[len(replies)-1].String(), pipeline)
		}
	})
}

func TestCheckKnowsTheKeysOfModuleCommands(t *testing.T) {
	t.Parallel()
	server := harness.NewStandalone(t, newDataOptions(t, 0))
	process := harness.Start(t, nil, "check", "--source", server.Address(), "--duration", "1m")
	process.WaitForLog("Watching")
	conn := harness.Dial(t, server.Address())
	for _, command := range []string{"JSON.MGET a b $", "CMS.MERGE total 1 today", "TS.MGET FILTER a=1"} {
		conn.MustDo(strings.Fields(command)...)
	}
	process.Signal(os.Interrupt)
	require.Equal(t, 1, process.Wait())
	assert.Regexp(t, `CMS.MERGE.*its keys span slots`, process.Stdout())
	assert.Regexp(t, `TS.MGET.*refuses it under key rules or a namespace`, process.Stdout())
	assert.NotContains(t, process.Stdout(), "JSON.MGET")
}
