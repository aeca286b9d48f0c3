package scripts_test

import (
	"context"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/test/harness"
)

func TestFunctionThatForgesNotFoundRunsOnceAfterItsLibraryWasCopied(t *testing.T) {
	cluster := harness.AcquireSharedCluster(t)
	conn, node := cluster.StartProxy().Dial(), dialNode(t, cluster.PrimaryOf("a"))
	for _, test := range []struct{ name, errorExpression, argument string }{
		{"literal", "'ERR Function not found'", ""},
		{"argument", "ARGV[1]", "ERR Function not found"},
	} {
		conn.MustDo("FUNCTION", "FLUSH")
		library := makeLibrary(test.name, "redis.call('INCR', KEYS[1]) return redis.error_reply("+test.errorExpression+")")
		conn.MustDo("FUNCTION", "LOAD", library)
		conn.MustDo("FUNCTION", "DUMP") // which waits for the libraries to be compared
		// To the proxy, this looks like another proxy's copy to a flushed node.
		node.Pipeline(listOf("MULTI"), listOf("FUNCTION", "FLUSH"), listOf("FUNCTION", "LOAD", library), listOf("EXEC"))
		require.Equal(t, functionNotFound, conn.Do("FCALL", test.name, "1", "{a}"+test.name, test.argument).String())
		require.Equal(t, "1", conn.Do("GET", "{a}"+test.name).String(), test.name)
	}
}

func TestCallsResumeOnceAnotherProxyHasResolvedDrift(t *testing.T) {
	cluster := harness.AcquireSharedCluster(t)
	conn, other := cluster.StartProxy().Dial(), cluster.StartProxy().Dial()
	conn.MustDo("FUNCTION", "LOAD", makeLibrary("version", "return 1"))
	conn.MustDo("FUNCTION", "LOAD", makeLibrary("unaffected", "return 1"))
	dialNode(t, cluster.Shards()[1]).MustDo("FUNCTION", "LOAD", "REPLACE", makeLibrary("version", "return 2"))
	require.True(t, conn.Do("FUNCTION", "DUMP").IsError())
	replies := runPipeline(conn, parseCommands("FCALL unaffected 0", "MULTI", "INCR a", "FCALL VERSION 1 a", "EXEC", "GET a")...)
	require.Regexp(t, `^1 OK QUEUED \(error\) ERR not run: .* has 2 versions .* \(error\) EXECABORT .* \(nil\)$`, strings.Join(replies, " "))
	other.MustDo("FUNCTION", "LOAD", "REPLACE", makeLibrary("version", "return 3"))
	harness.WaitUntil(t, "the call to run", func() bool { return conn.Do("FCALL", "version", "0").Text == "3" })
}

func TestSlotMigrationsWithAControlUserThatCannotCheckThem(t *testing.T) {
	t.Parallel()
	cluster := harness.NewCluster(t, localcluster.Options{})
	cluster.MustDoOnAllNodes(strings.Fields("ACL SETUSER control on >secret +@all -exists -cluster +cluster|nodes +cluster|shards ~*")...)
	proxy := cluster.StartProxy("--cluster-user", "control", "--cluster-password", "secret")

	t.Run("a call waits although nobody may check the guard", func(t *testing.T) {
		conn := aclProfile{"no-guard", "~* -multi -exists"}.dialAsUser(cluster, proxy)
		conn.MustDo("FUNCTION", "LOAD", makeLibrary("replace", "redis.call('DEL', KEYS[1]) return redis.call('SET', KEYS[1], 'new')"))
		conn.MustDo("FCALL", "replace", "1", "b")
		migration, err := cluster.BeginSlotMigration(t.Context(), harness.SlotOf("b"), cluster.OtherPrimary("b"))
		require.NoError(t, err)
		conn.Send("FCALL", "replace", "1", "b")
		conn.RequireNoReply(noReplyPeriod)
		require.NoError(t, migration.Finish(t.Context()))
		require.Equal(t, "OK", conn.Read().String())
	})

	// The proxy cannot see this migration, just as it cannot see one that begins right after its check.
	t.Run("a write after a script in a transaction survives an atomic migration", func(t *testing.T) {
		if !cluster.Version().AtLeast(localcluster.Valkey, 9, 0) {
			t.Skip("only Valkey 9 can lose the write")
		}
		conn, source, target := proxy.Dial(), dialNode(t, cluster.PrimaryOf("a")), cluster.OtherPrimary("a")
		source.MustDo("DEBUG", "SLOTMIGRATION", "PREVENT-PAUSE", "1")
		migrationResult := make(chan error, 1)
		go func() {
			migrationResult <- cluster.MigrateSlotAtomically(context.WithoutCancel(t.Context()), harness.SlotOf("a"), target)
		}()
		harness.WaitUntil(t, "the snapshot to be complete", func() bool {
			return strings.Contains(source.MustDo("CLUSTER", "GETSLOTMIGRATIONS").String(), "waiting-to-pause")
		})
		call, write := listOf("EVAL", incrementScript, "1", "{a}calls"), listOf("INCR", "{a}writes")
		require.Equal(t, "[1 1 2 2]", runPipeline(conn, listOf("MULTI"), call, write, call, write, listOf("EXEC"))[5])
		source.MustDo("DEBUG", "SLOTMIGRATION", "PREVENT-PAUSE", "0")
		require.NoError(t, <-migrationResult)
		require.Equal(t, "[2 2]", conn.MustDo("MGET", "{a}calls", "{a}writes").String())
	})
}

func TestFunctionFlushInANamespaceSparesOtherNamespaces(t *testing.T) {
	cluster := harness.AcquireSharedCluster(t)
	shop := cluster.StartProxy("--namespace", "shop").Dial()
	shop.MustDo("FUNCTION", "FLUSH")
	emptyPayload := shop.MustDo("FUNCTION", "DUMP").Text
	blog := cluster.StartProxy("--namespace", "blog").Dial()
	blog.MustDo("FUNCTION", "LOAD", makeLibrary("count", incrementScript))
	blog.MustDo("FCALL", "count", "1", "a")
	for _, command := range [][]string{{"FUNCTION", "FLUSH"}, {"FUNCTION", "RESTORE", emptyPayload, "FLUSH"}} {
		require.Contains(t, shop.Do(command...).Text, "would delete the function libraries of other namespaces")
	}
	require.Equal(t, "2", blog.Do("FCALL", "count", "1", "a").String())
}
