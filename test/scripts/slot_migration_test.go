package scripts_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/test/harness"
)

const (
	// Without a guard, replaceScript is partially applied on the source of a slot migration: its SET fails after its
	// DEL.
	replaceScript = "local n = redis.call('GET', KEYS[1]) redis.call('DEL', KEYS[1]) redis.call('SET', KEYS[1], n + 1) return n + 1"
	// transferScript needs two keys, which a slot migration can put on different nodes.
	transferScript = "redis.call('DECR', KEYS[2]) return redis.call('INCR', KEYS[1])"
)

func TestCallsWaitUntilSlotMigrationEnds(t *testing.T) {
	t.Parallel()
	cluster := newStableCluster(t, 2, 0)
	proxy := cluster.StartProxy("--wait-timeout", "2m")
	admin, source := proxy.Dial(), dialNode(t, cluster.PrimaryOf("{a}"))
	type pendingCall struct {
		conn       *harness.Conn
		context    callContext
		label, key string
		call       []string
	}
	var (
		pendingCalls []pendingCall
		migratedKeys []string
	)
	for name, body := range map[string]string{"replace": replaceScript, "transfer": transferScript} {
		methods := installCode(cluster, admin, name, body)
		for _, user := range aclProfiles {
			user.forEachCase(methods, func(entry callMethod, s callContext, label string) {
				key := "{a}" + name + "/" + label
				keys := listOf(key)
				if body == transferScript {
					keys, migratedKeys = append(keys, key+"/other"), append(migratedKeys, key+"/other")
				}
				source.MustDo("MSET", key, "10", key+"/other", "10", key+"/n", "0")
				pendingCalls = append(pendingCalls, pendingCall{user.dialAsUser(cluster, proxy, key, key+"/other", key+"/n"), s, name + "/" + label, key, entry.makeCall(keys)})
			})
		}
	}

	migration, err := cluster.BeginSlotMigration(t.Context(), harness.SlotOf("{a}"), cluster.OtherPrimary("{a}"))
	require.NoError(t, err)
	require.NoError(t, migration.MigrateKeys(t.Context(), migratedKeys...))
	for _, entry := range pendingCalls {
		entry.conn.Write(encodeCommands(entry.context.surroundCall(entry.call, entry.key+"/n")...))
	}
	time.Sleep(noReplyPeriod) // no call may run during this period
	for _, entry := range pendingCalls {
		require.Equal(t, "10", source.Do("GET", entry.key).String(), entry.label)
	}
	other := cluster.KeyOnPrimary(migration.To, "n")
	require.Equal(t, "1", admin.Do("EVAL", multiCallIncrementScript, "1", other).String(), "other slots must stay available")

	require.NoError(t, migration.Finish(t.Context()))
	for _, entry := range pendingCalls {
		require.Equal(t, "11", entry.context.readCallReply(t, entry.conn, entry.label), entry.label)
		require.Equal(t, "11", admin.Do("GET", entry.key).String(), entry.label)
	}
}

func TestGuardAppliesWithoutScriptLoadPermission(t *testing.T) {
	t.Parallel()
	cluster := newStableCluster(t, 2, 0)
	cluster.MustDoOnAllNodes("ACL", "SETUSER", "control", "on", ">secret", "~*", "+@all", "-script|load")
	proxy := cluster.StartProxy("--cluster-user", "control", "--cluster-password", "secret")
	admin := proxy.Dial()
	sha := admin.MustDo("SCRIPT", "LOAD", replaceScript).Text
	admin.MustDo("SET", "a", "10")
	conn := aclProfile{"calls-only", "~* -multi -eval -script|load"}.dialAsUser(cluster, proxy)
	require.Equal(t, "11", conn.Do("EVALSHA", sha, "1", "a").String())

	migration, err := cluster.BeginSlotMigration(t.Context(), harness.SlotOf("a"), cluster.OtherPrimary("a"))
	require.NoError(t, err)
	conn.Send("EVALSHA", sha, "1", "a")
	conn.RequireNoReply(noReplyPeriod)
	require.NoError(t, migration.Finish(t.Context()))
	require.Equal(t, "12", conn.Read().String())
}

// The migration's retryable errors hide the NOPERM for the guard until the migration has ended.
func TestTransactionSucceedsWhenGuardIsDeniedAfterMigration(t *testing.T) {
	t.Parallel()
	cluster := newStableCluster(t, 2, 0)
	conn := aclProfile{"no-exists", "~* -exists"}.dialAsUser(cluster, cluster.StartProxy())
	migration, err := cluster.BeginSlotMigration(t.Context(), harness.SlotOf("a"), cluster.OtherPrimary("a"))
	require.NoError(t, err)
	conn.Pipeline(listOf("MULTI"), listOf("EVAL", multiCallIncrementScript, "1", "a"))
	conn.Send("EXEC")
	conn.RequireNoReply(noReplyPeriod)
	require.NoError(t, migration.Finish(t.Context()))
	require.Equal(t, "[1]", conn.Read().String())
}

func TestRedirectsAreHiddenFromClients(t *testing.T) {
	t.Parallel()
	cluster := newStableCluster(t, 2, 0)
	proxy := cluster.StartProxy()
	conn, watcher, multiKeyConn, closingConn := proxy.Dial(), proxy.Dial(), proxy.Dial(), proxy.Dial()
	noAskingConn := aclProfile{"no-asking", "~* -asking"}.dialAsUser(cluster, proxy)
	shortTimeoutConn := cluster.StartProxy("--wait-timeout", "300ms").Dial()
	sha := conn.MustDo("SCRIPT", "LOAD", incrementScript).Text
	conn.MustDo("MSET", "{a}gone", "0", "{a}stays", "0", "{a}watched", "0")
	watcher.MustDo("WATCH", "{a}watched")

	migration, err := cluster.BeginSlotMigration(t.Context(), harness.SlotOf("a"), cluster.OtherPrimary("a"))
	require.NoError(t, err)
	require.NoError(t, migration.MigrateKeys(t.Context(), "{a}gone"))
	dialNode(t, migration.To).MustDo("SCRIPT", "FLUSH")

	// Single-key commands complete during the migration.
	require.Equal(t, listOf("1", "1", "2", "2", "3", "OK", "QUEUED", "QUEUED", "[4 5]"), runPipeline(conn, parseCommands(
		"INCR {a}gone", "INCR {a}stays", "EVALSHA "+sha+" 1 {a}gone", "EVALSHA "+sha+" 1 {a}stays", "INCR {a}gone",
		"MULTI", "INCR {a}gone", "INCR {a}gone", "EXEC")...))

	multiKeyConn.Write(encodeCommands(parseCommands("MULTI", "INCRBY {a}stays 10", "INCR {a}new", "EXEC", "GET {a}stays")...))
	require.Equal(t, listOf("OK", "QUEUED", "QUEUED"), harness.FormatReplies(multiKeyConn.ReadN(3)))
	noAskingConn.Send("INCR", "{a}gone")
	closingConn.Send("EVAL", multiCallIncrementScript, "1", "{a}left")
	closingConn.RequireNoReply(noReplyPeriod)
	closingConn.CloseWrite()
	require.Regexp(t, "^ERR not run", closingConn.Read().Text)
	closingConn.RequireClosed()
	require.Regexp(t, "^CLUSTERDOWN not run: .*300ms", shortTimeoutConn.Do("EVAL", multiCallIncrementScript, "1", "{a}late").Text)
	multiKeyConn.RequireNoReply(time.Millisecond)
	noAskingConn.RequireNoReply(time.Millisecond)

	require.NoError(t, migration.Finish(t.Context()))
	require.Equal(t, listOf("[12 1]", "12"), harness.FormatReplies(multiKeyConn.ReadN(2)))
	require.Equal(t, "6", noAskingConn.Read().String())
	require.Equal(t, "(nil)", runPipeline(watcher, parseCommands("MULTI", "INCR {a}watched", "EXEC")...)[2])
	require.Equal(t, "[0 (nil) (nil)]", conn.Do("MGET", "{a}watched", "{a}left", "{a}late").String())
}

func TestSlotMigrationBetweenWatchesAbortsTransaction(t *testing.T) {
	t.Parallel()
	cluster := newStableCluster(t, 2, 0)
	proxy := cluster.StartProxy("--workers", "1")
	watcher, other := proxy.Dial(), proxy.Dial()
	originalOwner, temporaryOwner := cluster.PrimaryOf("a"), cluster.OtherPrimary("a")
	watcher.MustDo("WATCH", "{a}first")
	require.NoError(t, cluster.MigrateSlot(t.Context(), harness.SlotOf("a"), temporaryOwner))
	watcher.MustDo("WATCH", "{a}second")
	require.NoError(t, cluster.MigrateSlot(t.Context(), harness.SlotOf("a"), originalOwner))
	other.MustDo("SET", "{a}second", "theirs")
	require.Equal(t, "(nil)", runPipeline(watcher, parseCommands("MULTI", "SET {a}second mine", "EXEC")...)[2])
}

func TestNewShardGetsScriptsAndFunctions(t *testing.T) {
	t.Parallel()
	cluster := newStableCluster(t, 2, 0)
	conn := cluster.StartProxy().Dial()
	sha := conn.MustDo("SCRIPT", "LOAD", multiCallIncrementScript).Text
	conn.MustDo("FUNCTION", "LOAD", makeLibrary("count", incrementScript))
	scriptAndFunctionCalls := parseCommands("FCALL count 1 a", "EVALSHA "+sha+" 1 a")

	node, err := cluster.AddShard(t.Context(), 0)
	require.NoError(t, err)
	require.NoError(t, cluster.MigrateSlot(t.Context(), harness.SlotOf("a"), node))
	require.Equal(t, listOf("1", "2"), runPipeline(conn, scriptAndFunctionCalls...))

	nodeConn := dialNode(t, node)
	harness.WaitUntil(t, "the script to be replicated", func() bool { return nodeConn.Do("SCRIPT", "EXISTS", sha).String() == "[1]" })
	require.Equal(t, listOf("3", "4"), runPipeline(cluster.StartProxy().Dial(), scriptAndFunctionCalls...))
}

func TestNewProxyLoadsFunctionsOnNewShard(t *testing.T) {
	t.Parallel()
	cluster := newStableCluster(t, 2, 0)
	require.NoError(t, cluster.RunOnPrimaries(t.Context(), "FUNCTION", "LOAD", makeLibrary("count", incrementScript)))
	node, err := cluster.AddShard(t.Context(), 0)
	require.NoError(t, err)
	require.NoError(t, cluster.MigrateSlot(t.Context(), harness.SlotOf("a"), node))
	require.Equal(t, listOf("OK", "QUEUED", "QUEUED", "[1 2]"),
		runPipeline(cluster.StartProxy().Dial(), parseCommands("MULTI", "INCR a", "FCALL count 1 a", "EXEC")...))
}
