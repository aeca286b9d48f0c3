package namespaces_test

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/test/harness"
)

// makeOtherSlotTag returns a hash tag for another slot on the node of the namespace shop.
func makeOtherSlotTag() string { return harness.KeyInSlot(harness.SlotOf("{shop}")+1, "") }

// scansBySlot reports whether the servers limit a pattern with a hash tag to its slot.
func scansBySlot(cluster *harness.Cluster) bool {
	return cluster.Version().AtLeast(localcluster.Redis, 7, 4) || cluster.Version().AtLeast(localcluster.Valkey, 8, 0)
}

func TestInfoCountsTheDatabasesOfANamespace(t *testing.T) {
	cluster := harness.AcquireSharedCluster(t)
	storeKeys(t, cluster, sameSlotTag, 7)
	storeKeys(t, cluster, "{shop:99}", 2)
	createUser(cluster, "exporter", "+info")
	proxy := startShopProxy(t, cluster)
	conn := proxy.Dial()
	runPipeline(conn, "MSET a 1 b 1; SET c 1 EX 1000; SET d 1 EX 3000; SELECT 5; SET e 1; SELECT 300; SET f 1; HELLO 3")
	const expected = `^db0:keys=4,expires=2,avg_ttl=(19\d{5}|2000000) db5:keys=1,expires=0,avg_ttl=0 db99:keys=2,expires=0,avg_ttl=0 db300:keys=1,expires=0,avg_ttl=0$`
	for _, conn := range []*harness.Conn{conn, dialAs(proxy, "exporter"), startShopProxy(t, cluster).Dial()} {
		require.Regexp(t, expected, strings.Join(readKeyspace(conn), " "))
	}
	require.Contains(t, conn.MustDo("INFO").Text, "\r\ndb5:keys=1,")

	storeKeys(t, cluster, "{shop:5}", 12_000)
	require.Contains(t, readKeyspace(conn), "db5:keys=12001,expires=0,avg_ttl=0")
	runPipeline(conn, "SELECT 5; DEL 1 2")
	require.Contains(t, readKeyspace(conn), "db5:keys=11999,expires=0,avg_ttl=0")
	conn.MustDo("FLUSHALL")
	require.Empty(t, readKeyspace(conn))
	require.EqualValues(t, 7, dialOwner(t, cluster, "{shop}").MustDo("CLUSTER", "COUNTKEYSINSLOT", fmt.Sprint(harness.SlotOf("{shop}"))).Int)
}

func TestSmallNamespaceDoesNotVisitItsNode(t *testing.T) {
	cluster := harness.AcquireSharedCluster(t)
	proxy := startShopProxy(t, cluster)
	conn, oracle := proxy.Dial(), harness.Dial(t, harness.NewStandalone(t, localcluster.Options{}).Address())
	storeKeys(t, cluster, makeOtherSlotTag(), 30_000)
	storeKeys(t, cluster, sameSlotTag, 50)
	cluster.MustDoOnAllNodes("CONFIG", "RESETSTAT")

	const fill = "SET a 1; SADD b x; "
	for _, commands := range []string{
		"DBSIZE; RANDOMKEY; KEYS *; SCAN 0; SET a 1; RANDOMKEY; SCAN 0; DBSIZE",
		fill + "KEYS [^a]; KEYS a*; KEYS \\a; KEYS ??; SCAN 0 MATCH b; SCAN 0 TYPE SET; SCAN 0 COUNT 0; SCAN 0 COUNT; SCAN 0 COUNT x; SCAN 0 NO x; DBSIZE",
		fill + "FLUSHDB; DBSIZE; " + fill + "FLUSHDB ASYNC; SET c 1; KEYS *; FLUSHALL; DBSIZE; FLUSHDB ASYNC x",
		fill + "MULTI; DBSIZE; KEYS b; FLUSHDB ASYNC; RANDOMKEY; SET c 1; DBSIZE; EXEC",
		fill + "EVAL return(redis.call('SCAN',0,'TYPE','set','COUNT',200)) 0; EVAL return(redis.call('SCAN',0,'MATCH','a*','COUNT',200)) 0; EVAL return(redis.call('DBSIZE')) 0; FLUSHALL ASYNC",
	} {
		require.Equal(t, runPipeline(oracle, commands), runPipeline(conn, commands), commands)
	}
	for command, expected := range map[string]string{"DBSIZE": "0", "KEYS *": "[]", "SCAN 0": "[0 []]"} {
		require.Equal(t, "OK; "+expected, runPipeline(conn, "SET expired 1 PXAT 1; "+command))
	}
	require.Less(t, countCalls(t, cluster, "scan"), 15, "each SCAN sends one that checks its options")
	if !scansBySlot(cluster) {
		require.Zero(t, countCalls(t, cluster, "keys"))
	}

	storeKeys(t, cluster, "{shop}", 4000)
	result := scanAllKeys(conn, "COUNT", "100")
	require.Equal(t, makeNames("", 4000), result.keys)
	require.Less(t, result.callCount, 60)
	require.Less(t, result.maxPageSize, 400)
	require.Equal(t, "4000; OK; 0", runPipeline(conn, "DBSIZE; FLUSHDB ASYNC; DBSIZE"))
	node := dialOwner(t, cluster, "{shop}")
	require.EqualValues(t, 30_050, node.MustDo("DBSIZE").Int-node.MustDo("EVAL", "return #redis.call('KEYS', ARGV[1])", "0", recordKey).Int)
}

func TestLargeNamespaceIsServedInSteps(t *testing.T) {
	const keyCount, otherCount = 105_000, 3000
	cluster := harness.AcquireSharedCluster(t)
	conn := startShopProxy(t, cluster).Dial()
	storeKeys(t, cluster, "{shop}", keyCount)
	storeKeys(t, cluster, sameSlotTag, otherCount)
	cluster.MustDoOnAllNodes("CONFIG", "RESETSTAT")

	require.EqualValues(t, keyCount, conn.MustDo("DBSIZE").Int)
	require.Greater(t, countCalls(t, cluster, "scan"), keyCount/4000, "no step may visit more than a few thousand keys")
	require.EqualValues(t, otherCount, cluster.StartProxy().Dial().MustDo("DBSIZE").Int)
	result := scanAllKeys(conn, "COUNT", "1000")
	require.True(t, slices.Equal(makeNames("", keyCount), result.keys), "got %d keys", len(result.keys))
	require.Less(t, result.callCount, 2*keyCount/1000)
	require.Less(t, result.maxPageSize, 10_000)

	require.Equal(t, "OK; OK; 1; 1", runPipeline(conn, "FLUSHDB ASYNC; SET after 1; WAIT 1 0; DBSIZE"))
	require.Zero(t, countCalls(t, cluster, "keys"))
	require.Greater(t, countCalls(t, cluster, "unlink"), keyCount/4000)
	replica := harness.Dial(t, cluster.ReplicaOf("{shop}").Address())
	require.EqualValues(t, otherCount+1, replica.MustDo("CLUSTER", "COUNTKEYSINSLOT", fmt.Sprint(harness.SlotOf("{shop}"))).Int)
}

func TestAsyncFlushEndsAtOneMoment(t *testing.T) {
	cluster := harness.AcquireSharedCluster(t)
	proxy := startShopProxy(t, cluster)
	conn, writer := proxy.Dial(), proxy.Dial()
	storeKeys(t, cluster, "{shop}old", 20_000)
	// Each call adds one key and counts it.
	stop := repeatUntilStopped(t, writer, []string{"EVAL", "redis.call('SET', table.concat(redis.call('TIME'), '.'), redis.call('INCR', 'count'))", "0"})
	harness.WaitUntil(t, "the first write", func() bool { return conn.MustDo("EXISTS", "count").Int == 1 })
	conn.MustDo("FLUSHDB", "ASYNC")
	harness.WaitUntil(t, "a later write", func() bool { return conn.MustDo("EXISTS", "count").Int == 1 })
	stop()
	count, err := strconv.Atoi(conn.MustDo("GET", "count").Text)
	require.NoError(t, err)
	require.EqualValues(t, count+1, conn.MustDo("DBSIZE").Int, "the counter and the keys must have been deleted at one moment")
}

func TestUsersWithoutClusterCommandsKeepWorking(t *testing.T) {
	cluster := harness.AcquireSharedCluster(t)
	proxy := harness.StartProxy(t, harness.ProxyOptions{Cluster: createMinimalControlUser(cluster), Flags: []string{"--namespace", "shop"}})
	storeKeys(t, cluster, makeOtherSlotTag(), 20_000)
	const common = "~{shop}* ~{shop:*}* +get +set +select +eval +eval_ro +del +unlink +dbsize +randomkey +flushdb +flushall "
	for _, listing := range []string{"keys", "scan"} {
		createUser(cluster, listing, common+"+"+listing)
		conn := dialAs(proxy, listing)
		require.Equal(t, "OK; 1; a; OK; 0; OK; OK; 0", runPipeline(conn, "SET a 1; DBSIZE; RANDOMKEY; FLUSHDB ASYNC; DBSIZE; SET a 1; FLUSHDB; DBSIZE"), listing)
		require.Equal(t, "OK; OK; OK; OK; OK; (nil); OK; (nil)", runPipeline(conn, "SET a 1; SELECT 50; SET b 1; SELECT 0; FLUSHALL; GET a; SELECT 50; GET b"), listing)
	}
	conn := dialAs(proxy, "scan")
	conn.MustDo("SET", "only", "1")
	result := scanAllKeys(conn)
	require.Equal(t, []string{"only"}, result.keys)
	require.Less(t, result.callCount, 4)
	require.Regexp(t, `NOPERM .*'scan' command`, runPipeline(dialAs(proxy, "keys"), "SCAN 0"))
}

func TestNamespaceStaysCompleteWhileItsSlotMoves(t *testing.T) {
	t.Parallel()
	const keyCount = 300
	cluster := harness.NewCluster(t, localcluster.Options{Primaries: 2, Replicas: 1, NodeTimeout: time.Minute})
	proxy, plain := startShopProxy(t, cluster), cluster.StartProxy().Dial()
	conn, other := proxy.Dial(), startShopProxy(t, cluster).Dial()
	storeKeys(t, cluster, "{shop}", keyCount)
	storeKeys(t, cluster, sameSlotTag, 10)

	page := conn.MustDo("SCAN", "0", "COUNT", "100").Elements
	keys := page[1].Strings()
	require.NoError(t, cluster.AwaitReplication(t.Context()))
	_, err := cluster.Failover(t.Context(), cluster.PrimaryOf("{shop}"))
	require.NoError(t, err)
	migration, err := cluster.BeginSlotMigration(t.Context(), harness.SlotOf("{shop}"), cluster.OtherPrimary("{shop}"))
	require.NoError(t, err)
	_, err = migration.MigrateBatch(t.Context(), keyCount/2)
	require.NoError(t, err)

	require.Empty(t, readKeyspace(conn), "INFO neither waits nor miscounts")
	require.Equal(t, "OK; []", runPipeline(plain, "FLUSHDB; KEYS *"))
	conn.Send("DBSIZE")
	other.Send("SCAN", page[0].Text, "COUNT", "1000")
	plain.Send("DBSIZE")
	conn.RequireNoReply(100 * time.Millisecond)
	require.NoError(t, migration.Finish(t.Context()))
	require.EqualValues(t, keyCount, conn.Read().Int)
	require.Equal(t, "0", plain.Read().String())
	page = other.Read().Elements
	require.Equal(t, "0", page[0].Text)
	require.Equal(t, makeNames("", keyCount), slices.Sorted(slices.Values(append(keys, page[1].Strings()...))))

	migration, err = cluster.BeginSlotMigration(t.Context(), harness.SlotOf("{shop}"), cluster.OtherPrimary("{shop}"))
	require.NoError(t, err)
	_, err = migration.MigrateBatch(t.Context(), keyCount/2)
	require.NoError(t, err)
	conn.Send("FLUSHDB", "ASYNC")
	conn.RequireNoReply(100 * time.Millisecond)
	require.NoError(t, migration.Finish(t.Context()))
	require.Equal(t, "OK; 0", conn.Read().String()+"; "+other.MustDo("DBSIZE").String())
}
