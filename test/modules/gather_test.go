package modules_test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/test/harness"
)

func TestGatheringCommands(t *testing.T) {
	t.Parallel()
	cluster := harness.NewCluster(t, newDataOptions(t, 0))

	t.Run("time series need a user who may refresh the topology", func(t *testing.T) {
		cluster.MustDoOnAllNodes("ACL", "SETUSER", "limited", "on", ">secret", "~*", "+@all", "-timeseries.refreshcluster")
		proxy := harness.StartProxy(t, harness.ProxyOptions{Cluster: "redis://limited:secret@" + cluster.Addresses()[0]})
		limited := proxy.Dial()
		limited.MustDo("AUTH", "limited", "secret")
		harness.WaitUntil(t, "the refusal", func() bool {
			return strings.Contains(runCommand(limited, "TS.MGET FILTER a=1"), "grant one of them +timeseries.refreshcluster")
		})
		assert.Equal(t, "all shards", runCommand(proxy.Dial(), "TS.MGET FILTER a=1"))
		assert.Equal(t, "all shards", runCommand(limited, "TS.MGET FILTER a=1"))
		assert.Equal(t, "all shards", runCommand(limited, "TS.MGET FILTER interrupted=1"))

		cluster.MustDoOnAllNodes("ACL", "SETUSER", "limited", "-ts.mget")
		assert.Contains(t, runCommand(limited, "TS.MGET FILTER a=1"), "NOPERM")
	})

	searchModule := buildModule(t, "search")
	idOfOwner := func(key string) string { return cluster.PrimaryOf(key).ID() }
	for build, expectedByCommand := range map[string]map[string]string{
		"redisearch": {
			"FT.SEARCH a *": "has no coordinator", "FT.CREATE a SCHEMA f TEXT": "has no coordinator", "FT._LIST": "has no coordinator",
			"FT.CREATE {a}index PREFIX 2 {a}x b SCHEMA f TEXT": "has no coordinator", "FT.SEARCH {a}wide *": "has no coordinator",
			"FT.CREATE {a}index SCHEMA prefix 1 {a}": "has no coordinator", "FT.CREATE {a}index PREFIX 9 {a}": "has no coordinator",
			"FT.CREATE {a}index ON HASH PREFIX 2 {a}x {a}y SCHEMA f TEXT": idOfOwner("a"),
			"FT.SEARCH {a}index *": idOfOwner("a"), "FT.CURSOR READ {b}index 1": idOfOwner("b"),
		},
		"redisearch-coordinator": {
			"FT.CREATE a SCHEMA f TEXT": idOfOwner("a"), "FT.SEARCH b localonly": idOfOwner("b"), "FT.INFO a": "prefixes",
			"FT.AGGREGATE c * WITHCURSOR": idOfOwner("c"), "FT.CURSOR READ c 1": idOfOwner("c"),
			"FT._LIST": cluster.Shards()[0].ID(), "FT.CURSOR": cluster.Shards()[0].ID(),
		},
		"valkey": {"FT.SEARCH a *": "use-coordinator", "FT.CREATE a SCHEMA f TAG": "use-coordinator"},
		"valkey-coordinator": {
			"FT.SEARCH a *": idOfOwner("a"), "FT.SEARCH a * LOCALONLY": "only one shard",
			"FT.INFO a": "add PRIMARY or CLUSTER", "FT.INFO a PRIMARY": "prefixes", "FT.INFO {a}index": "prefixes",
		},
	} {
		t.Run(build, func(t *testing.T) {
			cluster.MustDoOnAllNodes("MODULE", "LOAD", searchModule, build)
			defer cluster.MustDoOnAllNodes("MODULE", "UNLOAD", "search")
			conn := startProxy(t, cluster).Dial()
			assertReplies(t, conn, expectedByCommand)
			assert.Contains(t, runCommand(conn, "FT.CONFIG GET *"), "the search module of one node")
			conn.MustDo("MULTI")
			assert.Contains(t, runCommand(conn, "FT.SEARCH a *"), "cannot run inside MULTI")
			assertReplies(t, startProxy(t, cluster, "--namespace", "shop").Dial(), map[string]string{
				"FT.SEARCH a *": "indexes stored names", "FT.CREATE a SCHEMA f TEXT": "indexes stored names", "FT.SUGADD a text 1": "[{shop}a text 1]",
			})
		})
	}

	t.Run("time series cover all shards after a restart", func(t *testing.T) {
		conn := startProxy(t, cluster).Dial()
		require.Equal(t, "all shards", runCommand(conn, "TS.QUERYINDEX a=1"))
		require.NoError(t, cluster.Shards()[0].Restart(t.Context(), localcluster.RestartOptions{}))
		assert.Equal(t, "all shards", runCommand(conn, "TS.QUERYINDEX a=1"))
		assert.Equal(t, "all shards", runCommand(harness.Dial(t, cluster.Nodes()[0].Address()), "TS.QUERYINDEX a=1"))
	})

	t.Run("no index shows another database", func(t *testing.T) {
		cluster.MustDoOnAllNodes("MODULE", "LOAD", searchModule, "redisearch-coordinator")
		conn := startProxy(t, cluster).Dial()
		conn.MustDo("SELECT", "1")
		assertReplies(t, conn, map[string]string{
			"FT.SEARCH a *": "use database 0", "TS.MGET FILTER a=1": "use database 0", "TS.INFO a": "[sourceKey a keySelfName a ",
			"EVAL return(redis.call('TS.INFO',KEYS[1])) 1 a": "[sourceKey a keySelfName a ",
		})
		conn.MustDo("SELECT", "0")
		assertReplies(t, conn, map[string]string{
			"FT.SEARCH a *": idOfOwner("a"), "FT.CREATE a PREFIX 1 a SCHEMA f TEXT": idOfOwner("a"), "TS.MGET FILTER a=1": "all shards",
			"FT.SEARCH wide *": "create it with a PREFIX", "FT.CREATE a SCHEMA f TEXT": "create it with a PREFIX",
			"FT.CREATE a PREFIX 1 { SCHEMA f TEXT": "create it with a PREFIX", "TS.MGET FILTER database=1": "of the emulated database 1",
		})
	})
}
