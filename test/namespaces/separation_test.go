package namespaces_test

import (
	"encoding/json"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/test/harness"
)

// repeatUntilStopped runs commands on conn again and again, until stop is called or the test ends.
func repeatUntilStopped(t *testing.T, conn *harness.Conn, commands ...[]string) (stop func()) {
	var isStopped atomic.Bool
	var group sync.WaitGroup
	group.Go(func() {
		for i := 0; !isStopped.Load(); i++ {
			if reply, err := conn.TryDo(commands[i%len(commands)]...); !assert.NoError(t, err) || !assert.False(t, reply.IsError(), reply.String()) {
				return
			}
		}
	})
	stop = func() {
		isStopped.Store(true)
		group.Wait()
	}
	t.Cleanup(stop)
	return stop
}

func TestNamespacesSurviveOtherProxiesFlushes(t *testing.T) {
	cluster := harness.AcquireSharedCluster(t)
	// These keys are from before the record existed.
	storeKeys(t, cluster, "{shop}old", 3000)
	storeKeys(t, cluster, "{shop:99}old", 1)
	shopProxy := startShopProxy(t, cluster)
	require.Equal(t, "OK; OK; OK; OK", runPipeline(shopProxy.Dial(), "SELECT 3; SET three 1; SELECT 40; SET forty 1"))
	shopProxy.Stop()

	for _, flags := range [][]string{nil, cluster.RegisterKeyRules("{shop}:*")} {
		conn := cluster.StartProxy(flags...).Dial()
		names := []string{"a", "b", "x{shop}", "{shop2}a", "{shop:01}a", sameSlotTag + "a"}
		if flags != nil {
			names = append(names, "shop:renamed") // its stored name has the namespace's tag
		}
		slices.Sort(names)
		for _, flush := range []string{"FLUSHDB", "FLUSHALL", "FLUSHDB ASYNC", "flushall sync"} {
			for _, name := range names {
				conn.MustDo("SET", name, "1")
			}
			require.ElementsMatch(t, names, conn.MustDo("KEYS", "*").Strings())
			require.Equal(t, names, scanAllKeys(conn, "COUNT", "1000").keys)
			require.EqualValues(t, len(names), conn.MustDo("DBSIZE").Int)
			require.Contains(t, names, conn.MustDo("RANDOMKEY").Text)
			require.Regexp(t, fmt.Sprintf(`^\[db0:keys=%d,expires=0,avg_ttl=0\S*\]$`, len(names)), fmt.Sprint(readKeyspace(conn)))
			require.Equal(t, "OK; 0; []; (nil); (nil); OK; 1", runPipeline(conn, flush+"; DBSIZE; KEYS *; RANDOMKEY; GET a; SET a 1; DEL a"))
			require.Empty(t, readKeyspace(conn))
		}
		require.Equal(t, "(error) ERR syntax error; 1; [{shop:3}three]", runPipeline(conn, "FLUSHDB NOW; GET {shop:3}three; KEYS {shop:3}*"))
	}
	shopProxy.Restart()
	require.Equal(t, "3000; OK; 1; OK; 1; OK; 1", runPipeline(shopProxy.Dial(), "DBSIZE; SELECT 3; DBSIZE; SELECT 40; DBSIZE; SELECT 99; DBSIZE"))
}

func TestNamespaceIsProtectedFromItsFirstWrite(t *testing.T) {
	cluster := harness.AcquireSharedCluster(t)
	plain := cluster.StartProxy()
	plain.Dial().MustDo("FLUSHDB")
	require.Equal(t, len(cluster.Shards()), countCalls(t, cluster, "flushdb"), "without namespaces the command is native")

	stopFlushing := repeatUntilStopped(t, plain.Dial(), []string{"FLUSHDB"})
	shop := cluster.StartProxy("--namespace", "shop").Dial()
	shop.MustDo("SET", "first", "1")
	plain.Dial().MustDo("FLUSHALL")
	stopFlushing()
	require.Equal(t, "1", shop.MustDo("GET", "first").String())

	repeatUntilStopped(t, shop, []string{"SET", "a", "1"}, []string{"DEL", "a"})
	conn := plain.Dial()
	conn.MustDo("SET", "own", "1")
	for range 30 {
		require.EqualValues(t, 1, conn.MustDo("DBSIZE").Int, "the namespace's writes must not change the count")
	}
}

func TestRecordIsRestoredListedAndRemoved(t *testing.T) {
	cluster := harness.AcquireSharedCluster(t)
	runCommand := func(args ...string) harness.Result {
		return harness.Run(t, append(args, "--cluster", cluster.Seeds())...)
	}
	require.Zero(t, runCommand("namespaces", "add", "blog").ExitCode)
	storeKeys(t, cluster, "{blog}", 2)
	storeKeys(t, cluster, sameSlotTag, 5)
	shop := startShopProxy(t, cluster)
	runPipeline(shop.Dial(), "MSET a 1 b 1 c 1; SELECT 20; SET d 1")

	recordNode := dialOwner(t, cluster, recordKey)
	for _, damage := range [][]string{{"DEL", recordKey}, {"SET", recordKey, "garbage"}} {
		recordNode.MustDo(damage...)
		harness.WaitUntil(t, "the record to be restored", func() bool { return json.Valid([]byte(recordNode.MustDo("GET", recordKey).Text)) })
	}
	shopShard := 1 + slices.Index(cluster.Shards(), cluster.PrimaryOf("{shop}"))
	require.Regexp(t, fmt.Sprintf(`(?m)^blog +0 +\d +\d+ +2\nshop +0 +%d +%d +3\nshop +20 +\d +\d+ +1$`, shopShard, harness.SlotOf("{shop}")), runCommand("status").Stdout)
	var report struct {
		Namespaces []struct {
			Name        string
			Shard, Keys int
		}
	}
	require.NoError(t, json.Unmarshal([]byte(runCommand("status", "--json").Stdout), &report))
	require.Equal(t, fmt.Sprintf("{shop %d 4}", shopShard), fmt.Sprint(report.Namespaces[1]))

	plain := cluster.StartProxy().Dial()
	require.Contains(t, runCommand("namespaces", "remove", "wiki").Stderr, "not registered")
	require.Contains(t, runCommand("namespaces", "remove", "shop").Stderr, "stop its proxies first")
	require.Zero(t, runCommand("namespaces", "remove", "blog").ExitCode)
	require.Equal(t, "7; OK; 0; 1", runPipeline(plain, "DBSIZE; FLUSHDB; EXISTS {blog}1; EXISTS {shop}a"))

	recordNode.MustDo("SET", recordKey, `{"format":2}`)
	require.Regexp(t, `^\(error\) ERR not run: .* newer format.*; 1$`, runPipeline(plain, "FLUSHALL; EXISTS {shop}a"))
}

func TestRestrictedUsersNeverFlushANamespace(t *testing.T) {
	cluster := harness.AcquireSharedCluster(t)
	minimalSeed := createMinimalControlUser(cluster)
	createUser(cluster, "cache", "~cache:* +get +set +flushdb +dbsize")
	createUser(cluster, "reader", "~* +@read")

	shopProxy := harness.StartProxy(t, harness.ProxyOptions{Cluster: minimalSeed, Flags: []string{"--namespace", "shop"}})
	require.Equal(t, "OK; OK; OK; OK; 0; OK", runPipeline(shopProxy.Dial(), "SELECT 77; SET a 1; FLUSHALL; SELECT 0; DBSIZE; SET kept 1"))
	require.Zero(t, dialOwner(t, cluster, "{shop:77}").MustDo("EXISTS", "{shop:77}a").Int)
	shopProxy.WaitForLog("registered the namespace with a marker")
	require.Zero(t, harness.Run(t, "namespaces", "add", "shop", "--cluster", cluster.Seeds()).ExitCode)
	status := harness.Run(t, "status", "--cluster", minimalSeed)
	require.Zero(t, status.ExitCode)
	require.Regexp(t, `(?m)^shop +0 .* \?$`, status.Stdout)

	minimal, privileged := harness.StartProxy(t, harness.ProxyOptions{Cluster: minimalSeed}), cluster.StartProxy()
	require.Regexp(t, `^OK; \(error\) NOPERM .*needs SCAN and UNLINK.*; 1$`, runPipeline(dialAs(minimal, "cache"), "SET cache:a 1; FLUSHDB; GET cache:a"))
	require.Regexp(t, `^1; \(error\) NOPERM .*'flushdb' command$`, runPipeline(dialAs(minimal, "reader"), "DBSIZE; FLUSHDB"))
	require.Regexp(t, `^\(error\) NOPERM .*'flushall' command; 1; OK; 0$`, runPipeline(dialAs(privileged, "cache"), "FLUSHALL; DBSIZE; FLUSHDB; DBSIZE"))
	require.Equal(t, "OK; OK; []; 1", runPipeline(minimal.Dial(), "SET a 1; FLUSHALL; KEYS *; GET {shop}kept"))
}

func TestFlushCoversTheClustersOtherDatabases(t *testing.T) {
	t.Parallel()
	if !harness.NewStandalone(t, localcluster.Options{}).Version().AtLeast(localcluster.Valkey, 9, 0) {
		t.Skip("requires Valkey 9")
	}
	cluster := harness.NewCluster(t, localcluster.Options{Args: []string{"--cluster-databases", "3"}})
	shop, plain := startShopProxy(t, cluster).Dial(), cluster.StartProxy().Dial()
	shop.MustDo("SET", "kept", "1")
	require.Equal(t, "OK; OK; OK; [{shop}two]; OK; OK; OK; OK; 0", runPipeline(plain, "SET zero 1; SELECT 2; SET {shop}two 1; KEYS *; SELECT 1; SET one 1; FLUSHDB; SET one 1; EXISTS zero"))
	require.Len(t, readKeyspace(plain), 3)
	require.Equal(t, []string{"db0:keys=1,expires=0,avg_ttl=0"}, readKeyspace(shop))
	plain.MustDo("FLUSHALL")
	require.Empty(t, readKeyspace(plain))
	require.Equal(t, "[kept]", shop.MustDo("KEYS", "*").String())
}

func TestNewKeyRulesLeaveNamespacesAlone(t *testing.T) {
	cluster := harness.AcquireSharedCluster(t)
	shop := startShopProxy(t, cluster).Dial()
	shop.MustDo("SET", "user:1", "1")
	result := harness.Run(t, "rules", "add", "--move-keys", "*:{*}", "--cluster", cluster.Seeds())
	require.Zero(t, result.ExitCode, result.Stderr)
	require.NotContains(t, dialOwner(t, cluster, "{handover:namespaces}").MustDo("KEYS", "{handover*").String(), recordKey)
	require.Equal(t, "[user:1]", shop.MustDo("KEYS", "*").String())
}

func TestMigrationRegistersItsNamespace(t *testing.T) {
	cluster := harness.AcquireSharedCluster(t)
	source := harness.NewStandalone(t, localcluster.Options{Args: []string{"--repl-diskless-sync-delay", "0"}})
	harness.Dial(t, source.Address()).MustDo("SET", "copied", "1")
	result := harness.Run(t, "migrate", "--once", "--namespace", "shop", "--source", source.Address(), "--cluster", cluster.Seeds())
	require.Zero(t, result.ExitCode, result.Stderr)
	require.Equal(t, "0; OK; 1", runPipeline(cluster.StartProxy().Dial(), "DBSIZE; FLUSHALL; GET {shop}copied"))
}
