package scripts_test

import (
	"cmp"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/internal/recordstore"
	"github.com/slotwise/slotwise/internal/scripts"
	"github.com/slotwise/slotwise/test/harness"
)

const storeKey = recordstore.ScriptStoreKey

// storeFixture is an empty cluster for one subtest.
type storeFixture struct {
	*harness.Cluster
	t *testing.T
	// flags are given to every proxy.
	flags []string
}

func (f storeFixture) startProxy(flags ...string) *harness.Proxy {
	return harness.StartProxy(f.t, harness.ProxyOptions{Cluster: f.Seeds(), Flags: slices.Concat(f.flags, flags)})
}

func (f storeFixture) dialStoreNode() *harness.Conn { return dialNode(f.t, f.PrimaryOf(storeKey)) }

func (f storeFixture) isStored(body string) bool {
	return f.dialStoreNode().Do("HGET", storeKey, computeSHA1(body)).Text == body
}

// loadAndExit loads bodies through a proxy, kills that, and empties the nodes' caches. Only the store then has them.
func (f storeFixture) loadAndExit(bodies ...string) {
	proxy := f.startProxy()
	conn := proxy.Dial()
	for _, body := range bodies {
		conn.MustDo("SCRIPT", "LOAD", body)
	}
	proxy.Kill()
	f.MustDoOnAllNodes("SCRIPT", "FLUSH")
}

// loadOnPrimaries sends SCRIPT LOAD of body through conn until each of primaries has the script and expectedSHAs. One
// command may not suffice, since it does not wait for a slow node.
func (f storeFixture) loadOnPrimaries(conn *harness.Conn, primaries []*localcluster.Node, body string, expectedSHAs ...string) {
	checkExistence := append(listOf("SCRIPT", "EXISTS", computeSHA1(body)), expectedSHAs...)
	harness.WaitUntil(f.t, "the primaries to have the script", func() bool {
		return conn.Do("SCRIPT", "LOAD", body).Text == computeSHA1(body) && !slices.ContainsFunc(primaries, func(primary *localcluster.Node) bool {
			return slices.Contains(dialNode(f.t, primary).MustDo(checkExistence...).Strings(), "0")
		})
	})
}

// dialWithWaitTimeout starts a proxy with --wait-timeout, and returns a connection through which a GET of key has
// succeeded. On a loaded machine, any later command may time out too.
func (f storeFixture) dialWithWaitTimeout(timeout, key string) (conn *harness.Conn) {
	proxy := f.startProxy("--wait-timeout", timeout)
	harness.WaitUntil(f.t, "the proxy to admit a client", func() bool {
		conn = proxy.Dial()
		return !conn.Do("GET", key).IsError()
	})
	return conn
}

func (f storeFixture) listOtherPrimaries() []*localcluster.Node {
	storeNode := f.PrimaryOf(storeKey)
	return slices.DeleteFunc(f.Shards(), func(node *localcluster.Node) bool { return node == storeNode })
}

func computeMarkerSHA(body string) string { return string(scripts.NewMarker(computeSHA1(body)).SHA) }

func makeLabeledScript(label string) string { return multiCallIncrementScript + " -- " + label }

func callBySHA(body string) []string { return listOf("EVALSHA", computeSHA1(body), "1", "counter") }

func isNoScript(reply harness.Reply) bool { return strings.HasPrefix(reply.Text, "NOSCRIPT") }

// runStoreTests runs tests in sequence on a new cluster.
func runStoreTests(t *testing.T, replicaCount int, tests map[string]func(*testing.T, storeFixture)) {
	t.Parallel()
	cluster := newStableCluster(t, 3, replicaCount)
	for _, name := range slices.Sorted(maps.Keys(tests)) {
		cluster.Reset()
		t.Run(name, func(t *testing.T) { tests[name](t, storeFixture{Cluster: cluster, t: t}) })
	}
}

func TestScriptStoreSharesScripts(t *testing.T) {
	tests := map[string]func(*testing.T, storeFixture){
		"checks": testStoreAppliesChecks, "permissions": testStorePermissions, "flood": testStoreFloods,
		"unknown SHAs": testStoreUnknownSHAs, "hidden": testStoreIsHidden, "FLUSHALL": testStoreSurvivesFlushAll,
		"commands": testScriptCommands, "creation": testKeyCountDuringStoreCreation, "unstored": testUnstoredScriptsNeedChecks,
		"preloaded": testPreloadedScriptsAreStored,
	}
	for _, mapping := range []string{"none", "namespace", "rule"} {
		tests["mapping "+mapping] = func(t *testing.T, f storeFixture) {
			switch mapping {
			case "namespace":
				f.flags = listOf("--namespace", "shop")
			case "rule":
				f.flags = f.RegisterKeyRules("{counter}*")
			}
			testStoreSharing(t, f)
		}
	}
	runStoreTests(t, 0, tests)
}

func testStoreSharing(t *testing.T, f storeFixture) {
	const readScript = "return redis.call('GET', KEYS[1])"
	single, pipelined, queued, checked, uncalled := makeLabeledScript("1"), makeLabeledScript("2"), makeLabeledScript("3"), makeLabeledScript("4"), makeLabeledScript("5")
	f.loadAndExit(single, pipelined, queued, checked, uncalled, readScript)
	admin := harness.NewAdmin(t)
	conn, increment := f.startProxy("--admin", admin.Address).Dial(), listOf("INCR", "counter")
	require.Equal(t, "1", conn.Do("EVALSHA", strings.ToUpper(computeSHA1(single)), "1", "counter").String())
	require.Equal(t, listOf("2", "3", "4", "5", "5"), runPipeline(conn,
		increment, callBySHA(pipelined), increment, callBySHA(pipelined), listOf("EVALSHA_RO", computeSHA1(readScript), "1", "counter")))
	require.Equal(t, "[6 7]", runPipeline(conn, listOf("MULTI"), increment, callBySHA(queued), listOf("EXEC"))[3])
	require.Equal(t, "[1 0 0]", conn.Do("SCRIPT", "EXISTS", computeSHA1(checked), computeSHA1("absent"), "invalid").String())
	require.EqualValues(t, 5, admin.ScrapeMetrics()["slotwise_store_fetches_total"], "only what is called is fetched")
	if f.Version().AtLeast(localcluster.Valkey, 8, 0) {
		require.Equal(t, uncalled, conn.Do("SCRIPT", "SHOW", computeSHA1(uncalled)).Text)
	}

	other := f.startProxy().Dial()
	for index, send := range []func(body string){
		func(body string) { other.MustDo("EVAL", body, "1", "counter") },
		func(body string) {
			other.Pipeline(listOf("MULTI"), listOf("EVAL", body, "1", "counter"), listOf("EXEC"))
		},
		func(body string) {
			other.Pipeline(listOf("MULTI"), listOf("SCRIPT", "LOAD", body), increment, listOf("EXEC"))
		},
	} {
		body := makeLabeledScript(fmt.Sprint("evaluated ", index))
		send(body)
		require.Equal(t, fmt.Sprintf("[%d %d]", 9+3*index, 10+3*index), runPipeline(conn, listOf("MULTI"), increment, callBySHA(body), listOf("EXEC"))[3])
	}
}

func testScriptCommands(t *testing.T, f storeFixture) {
	commands := listScriptCommands("counter")
	require.Equal(t, runPipeline(dialNode(t, harness.NewStandalone(t, localcluster.Options{})), commands...), runPipeline(f.startProxy().Dial(), commands...))
}

func testStoreAppliesChecks(t *testing.T, f storeFixture) {
	const body = "for _, key in ipairs(redis.call('KEYS', 'cache:*')) do redis.call('DEL', key) end"
	first, second := f.startProxy().Dial(), f.startProxy().Dial()
	first.CreateKeys(harness.FormatNames("cache:", 30))
	sha := first.MustDo("SCRIPT", "LOAD", body).Text
	expected := first.Do("EVALSHA", sha, "0")
	require.True(t, expected.IsError())
	require.Equal(t, expected, second.Do("EVALSHA", sha, "0"))
	require.EqualValues(t, 30, second.MustDo("DBSIZE").Int)
}

func testPreloadedScriptsAreStored(t *testing.T, f storeFixture) {
	const body = "return redis.call('INCR', 'preloaded:' .. ARGV[1])"
	directory := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(directory, "increment.lua"), []byte(body), 0o600))
	f.startProxy().Dial().MustDo("SCRIPT", "FLUSH") // an earlier flush must not remove it
	loader := f.startProxy("--scripts", directory)
	harness.WaitUntil(t, "the script to be stored", func() bool { return f.isStored(body) })
	loader.Kill()
	f.MustDoOnAllNodes("SCRIPT", "FLUSH")
	require.Equal(t, "1", f.startProxy().Dial().Do("EVALSHA", computeSHA1(body), "0", "7").String())
}

// testUnstoredScriptsNeedChecks loads scripts through a proxy that stops before it can store them.
func testUnstoredScriptsNeedChecks(t *testing.T, f storeFixture) {
	const partialView = "return #redis.call('KEYS', '*')"
	loader, node, key := f.startProxy(), f.dialStoreNode(), f.KeyOnPrimary(f.OtherPrimary(storeKey), "counter")
	node.MustDo("CONFIG", "SET", "min-replicas-to-write", "1")
	defer node.MustDo("CONFIG", "SET", "min-replicas-to-write", "0")
	f.loadOnPrimaries(loader.Dial(), f.Shards(), partialView, computeMarkerSHA(partialView))
	f.loadOnPrimaries(loader.Dial(), f.Shards(), incrementScript)
	loader.Kill()
	conn, call, safeCall := f.startProxy().Dial(), listOf("EVALSHA", computeSHA1(partialView), "1", key), listOf("EVALSHA", computeSHA1(incrementScript), "1", key)
	replies := conn.Pipeline(call, safeCall, listOf("MULTI"), call, safeCall, listOf("EXEC"))
	require.True(t, isNoScript(replies[0]), replies[0])
	require.Equal(t, listOf(replies[0].String(), "2"), replies[5].Strings())
	checkExistence := listOf("SCRIPT", "EXISTS", strings.ToUpper(computeSHA1(partialView)), computeSHA1(incrementScript))
	require.Equal(t, "[0 1]", conn.Do(checkExistence...).String())
	conn.MustDo("SCRIPT", "LOAD", partialView)
	require.Contains(t, conn.Do(call...).Text, "would cover only one shard")
}

func testStorePermissions(t *testing.T, f storeFixture) {
	loaded, denied := makeLabeledScript("loaded"), makeLabeledScript("denied")
	f.loadAndExit(loaded)
	proxy := f.startProxy()
	conn := aclProfile{"no-scripts", "~* -@scripting"}.dialAsUser(f.Cluster, proxy)
	for _, command := range [][]string{
		callBySHA(loaded), {"SCRIPT", "EXISTS", computeSHA1(loaded)}, {"SCRIPT", "FLUSH"}, {"SCRIPT", "LOAD", denied}, {"EVAL", denied, "1", "counter"},
	} {
		require.Contains(t, conn.Do(command...).Text, "NOPERM", command)
	}
	require.Contains(t, aclProfile{"other-keys", "~other"}.dialAsUser(f.Cluster, proxy).Do(callBySHA(loaded)...).Text, "NOPERM")
	require.Contains(t, aclProfile{"no-flush", "~* -flushall"}.dialAsUser(f.Cluster, proxy).Do("FLUSHALL").Text, "NOPERM")
	require.True(t, proxy.Dial().Do("EVAL", "syntax error", "0").IsError())
	require.Equal(t, []bool{true, false, false}, []bool{f.isStored(loaded), f.isStored(denied), f.isStored("syntax error")})
}

func testStoreFloods(t *testing.T, f storeFixture) {
	const oneOffCount = 1000
	loaded, reused, late := makeLabeledScript("loaded"), makeLabeledScript("reused"), makeLabeledScript("late")
	f.loadAndExit(loaded)
	admin := harness.NewAdmin(t)
	proxy := f.startProxy("--admin", admin.Address)
	conn, flood := proxy.Dial(), make([][]string, oneOffCount)
	for index := range flood {
		flood[index] = listOf("EVAL", fmt.Sprint("return ", index), "0")
	}
	for index, reply := range conn.Pipeline(flood...) {
		require.EqualValues(t, index, reply.Int)
	}
	require.Positive(t, admin.ScrapeMetrics()["slotwise_store_skips_total"])
	proxy.Dial().MustDo("EVAL", late, "1", "counter")
	require.True(t, f.isStored(late), "another client's flood must not exclude a body")
	require.True(t, f.isStored(loaded))

	// A body that is too large for its first tier is stored once it is used again.
	reused += strings.Repeat(" ", 2<<20)
	conn.MustDo("EVAL", reused, "1", "counter")
	require.False(t, f.isStored(reused))
	conn.MustDo(callBySHA(reused)...)
	node := f.dialStoreNode()
	harness.WaitUntil(t, "the reused body to be stored", func() bool { return node.MustDo("HEXISTS", storeKey, computeSHA1(reused)).Int == 1 })
}

func testStoreUnknownSHAs(t *testing.T, f storeFixture) {
	const callCount = 1000
	conn, calls := f.startProxy().Dial(), make([][]string, callCount)
	for index := range calls {
		calls[index] = callBySHA(makeLabeledScript(fmt.Sprint(index)))
	}
	for _, reply := range conn.Pipeline(calls...) {
		require.True(t, isNoScript(reply), reply)
	}
	require.Less(t, countCalls(t, f.PrimaryOf(storeKey), "hmget"), callCount/10)

	// A miss is not remembered, even for a call that waits in the same pipeline.
	other, body := f.startProxy().Dial(), makeLabeledScript("0")
	conn.SendPipeline(calls[0], listOf("BLPOP", "queue", "0"), calls[0])
	require.True(t, isNoScript(conn.Read()))
	other.MustDo("EVAL", body, "1", "counter")
	other.MustDo("RPUSH", "queue", "element")
	require.Equal(t, listOf("[queue element]", "2"), harness.FormatReplies(conn.ReadN(2)))
}

func testStoreIsHidden(t *testing.T, f storeFixture) {
	f.MustDoOnAllNodes("CONFIG", "SET", "notify-keyspace-events", "KA")
	defer f.MustDoOnAllNodes("CONFIG", "SET", "notify-keyspace-events", "")
	proxy := f.startProxy()
	conn, subscriber := proxy.Dial(), proxy.Dial()
	subscriber.MustDo("PSUBSCRIBE", "__keyspace@0__:*")
	conn.MustDo("SCRIPT", "LOAD", incrementScript)
	require.True(t, f.isStored(incrementScript))
	require.Equal(t, listOf("0", "[]"), runPipeline(conn, parseCommands("DBSIZE", "KEYS *")...))
	require.True(t, conn.MustDo("RANDOMKEY").Nil)
	require.NotContains(t, conn.MustDo("INFO", "keyspace").Text, "db0")
	for cursor := ""; cursor != "0"; {
		page := conn.MustDo("SCAN", cmp.Or(cursor, "0")).Elements
		require.Empty(t, page[1].Elements)
		cursor = page[0].Text
	}
	require.True(t, conn.Do("DEL", storeKey).IsError())
	key := harness.KeyInSlot(harness.SlotOf(storeKey), "visible")
	conn.MustDo("SET", key, "value")
	require.Equal(t, "__keyspace@0__:"+key, subscriber.Read().Elements[2].Text)
}

func testKeyCountDuringStoreCreation(t *testing.T, f storeFixture) {
	conn, node := f.startProxy().Dial(), f.dialStoreNode()
	conn.CreateKeys(harness.FormatNames("key:", 5))
	for roundTripCount := range 40 {
		conn.Send("DBSIZE")
		for range roundTripCount / 2 { // varies the step of the DBSIZE at which the store appears
			node.MustDo("PING")
		}
		node.Pipeline(listOf("MULTI"), listOf("SADD", recordstore.MigrationIndexKey, recordstore.MigrationIndexKey, storeKey),
			listOf("HSET", storeKey, "revision", "1"), listOf("EXEC"))
		require.Equal(t, "5", conn.Read().String())
		node.MustDo("DEL", storeKey, recordstore.MigrationIndexKey)
	}
}

func testStoreSurvivesFlushAll(t *testing.T, f storeFixture) {
	f.loadAndExit(incrementScript, "")
	proxy := f.startProxy()
	requireOnlyStoreSurvives := func(conn *harness.Conn, command ...string) {
		conn.CreateKeys(harness.FormatNames("key:", 20))
		require.Equal(t, "OK", conn.Do(command...).Text)
		require.True(t, f.isStored(incrementScript), command)
		require.EqualValues(t, 0, conn.MustDo("DBSIZE").Int, command)
	}
	for _, conn := range []*harness.Conn{proxy.Dial(), aclProfile{"no-eval", "~key:* -eval"}.dialAsUser(f.Cluster, proxy)} {
		requireOnlyStoreSurvives(conn, "FLUSHALL")
		requireOnlyStoreSurvives(conn, "FLUSHDB", "ASYNC")
		require.Equal(t, "ERR syntax error", conn.Do("FLUSHALL", "LATER").Text)
	}
	migration, err := f.BeginSlotMigration(t.Context(), harness.SlotOf(storeKey), f.OtherPrimary(storeKey))
	require.NoError(t, err)
	conn := proxy.Dial()
	require.Equal(t, "OK", conn.Do("FLUSHALL").Text)
	require.NoError(t, migration.Finish(t.Context()))
	require.Equal(t, "1", conn.Do(callBySHA(incrementScript)...).Text)
	require.True(t, conn.MustDo("EVALSHA", computeSHA1(""), "0").Nil)
}
