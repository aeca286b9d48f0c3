package cutover

import (
	"flag"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/internal/migrate/cutover"
	"github.com/slotwise/slotwise/test/harness"
)

var testsAllProfiles = flag.Bool("all-profiles", false, "cut over each provider's profile both with rename-command and with ACL rules, with large keys, and after a rollback")

// withheldCommands has what each provider's documentation lists as unavailable. All of them withhold replication.
var withheldCommands = map[string]string{
	"elasticache": "acl|setuser acl|deluser acl|load acl|save bgrewriteaof bgsave config debug migrate psync replicaof save shutdown slaveof sync",
	"memorydb":    "acl|setuser acl|deluser acl|load acl|save bgrewriteaof bgsave config debug migrate module psync replicaof save shutdown slaveof sync",
	"memorystore": "acl bgrewriteaof bgsave client cluster command config debug lastsave migrate monitor object psync replicaof save shutdown sync",
	"azure":       "acl bgrewriteaof bgsave config debug migrate psync replconf replicaof save shutdown slaveof sync",
	"rediscloud": "acl|setuser acl|deluser acl|genpass acl|load acl|log acl|save bgrewriteaof bgsave config|resetstat debug failover migrate " +
		"module|load move psync replconf replicaof role save shutdown slaveof swapdb sync",
}

func TestManagedSources(t *testing.T) {
	t.Parallel()
	cluster := acquireCluster(t)
	tracked, untracked := profile{renamed: withheldCommands["azure"]}, profile{renamed: withheldCommands["memorystore"]}
	profiles := map[string]profile{"memorystore_rename": untracked, "dangerous_acl": {denied: "@admin @dangerous"}}
	if *testsAllProfiles {
		profiles["psync_rename"] = profile{renamed: "psync"}
		profiles["client_rename"] = profile{renamed: "psync acl config client"}
		for name, p := range map[string]profile{"rollback_rename": untracked, "rollback_acl": {denied: withheldCommands["elasticache"]}} {
			t.Run(name, func(t *testing.T) {
				newManagedMigration(t, cluster, name, p).requireCutoverUnderLoad("--cutover", "--rollback")
			})
		}
		t.Run("large", func(t *testing.T) { testLargeBusyKeys(newManagedMigration(t, cluster, "large", tracked)) })
		t.Run("large_unchecked", func(t *testing.T) {
			testLargeBusyKeys(newManagedMigration(t, cluster, "large_unchecked", profile{denied: "psync info"}), "--allow=unchecked")
		})
		for provider, withheld := range withheldCommands {
			profiles[provider+"_rename"], profiles[provider+"_acl"] = profile{renamed: withheld}, profile{denied: withheld}
		}
	}
	for name, p := range profiles {
		t.Run(name, func(t *testing.T) { newManagedMigration(t, cluster, name, p).requireCutoverUnderLoad() })
	}
	var serverArgs []string
	if cluster.Shards()[0].Version().Kind == localcluster.Valkey && os.Getenv("SLOTWISE_TEST_SOURCE_SERVER") == "" { // SCRIPT SHOW would end the wait of testBypassingWriter
		serverArgs = strings.Fields("--user default on nopass ~* &* +@all -script +script|load +script|exists")
	}
	for name, p := range map[string]profile{"tracked": tracked, "untracked": untracked} {
		t.Run("commands_"+name, func(t *testing.T) { testReportedCommands(newManagedMigration(t, cluster, "commands_"+name, p)) })
		t.Run("bypass_"+name, func(t *testing.T) {
			testBypassingWriter(newManagedMigration(t, cluster, "bypass_"+name, p, slices.Clone(serverArgs)...))
		})
	}
	t.Run("withheld_info", func(t *testing.T) {
		testWithheldInfoAndRestore(newManagedMigration(t, cluster, "withheld_info", profile{denied: "info restore"}))
	})
	t.Run("withheld_eval", func(t *testing.T) {
		m := newManagedMigration(t, cluster, "withheld_eval", profile{renamed: "client eval"})
		m.requireMigrateError([]string{"--dry-run"}, "--offline", "needs: EVAL;")
	})
	t.Run("undetectable_writers", func(t *testing.T) {
		m := newManagedMigration(t, cluster, "undetectable_writers", profile{renamed: "psync client", denied: "info"})
		m.startProxy().Dial().MustDo("SET", "a", "1")
		require.Contains(t, m.runGatedMigrate("unchecked", "--dry-run"), "neither copied nor noticed")
	})
	t.Run("script_cache", func(t *testing.T) {
		testScriptCache(newManagedMigration(t, cluster, "script_cache", profile{renamed: "psync client"}))
	})
	t.Run("shared_library", func(t *testing.T) { testSharedLibrary(newManagedMigration(t, cluster, "shared_library", untracked)) })
	t.Run("invalidations", func(t *testing.T) {
		testUnrelatedInvalidations(newManagedMigration(t, cluster, "invalidations", tracked))
	})
	t.Run("eviction", func(t *testing.T) {
		testEviction(newManagedMigration(t, cluster, "eviction", profile{renamed: "psync client"}))
	})
	t.Run("killed", func(t *testing.T) { testKilledProcesses(newManagedMigration(t, cluster, "killed", untracked)) })
}

// testWithheldInfoAndRestore cuts over from a source that permits ACL but denies INFO, and rolls back without RESTORE.
func testWithheldInfoAndRestore(m managedMigration) {
	conn := m.startProxy().Dial()
	conn.MustDo("RPUSH", "list", "source")
	m.runCutover()
	conn.MustDo("RPUSH", "list", "cluster")
	m.completeRollback()
	require.Equal(m.t, []string{"source", "cluster"}, m.dialSource().MustDo("LRANGE", "list", "0", "-1").Strings())
}

// testReportedCommands follows each kind of write without a further full pass.
func testReportedCommands(m managedMigration) {
	proxy := m.startProxy()
	conn, blocked := proxy.Dial(), proxy.Dial()
	runPipeline(conn, "SELECT 1", "SET other 1", "SELECT 0", "RPUSH list 3 1 2", "SET moved 1", "XADD s1 1-1 f v", "XADD s2 1-1 f v", "XGROUP CREATE s1 g 0", "XGROUP CREATE s2 g 0")
	blocked.Send("BRPOPLPUSH", "queue", "served", "0")
	m.waitForBlockedClients("1")
	migrate := m.startFollowing()

	const readGroup = `"return #redis.call('XREADGROUP', 'GROUP', 'g', 'c', 'STREAMS', 's' .. ARGV[1], '>')"`
	replies := runPipeline(conn, "LPUSH queue job", "SORT list STORE sorted", "MOVE moved 1", "XREADGROUP GROUP g c STREAMS s1 >", "MULTI", "SELECT 1", "INCR other",
		`EVAL "redis.call('SET', 'built' .. 1, 1) error('raised')" 0`, "SELECT 0", "EVAL "+readGroup+" 0 2", "EXEC", "SET after 1",
		`EVAL "redis.call('SELECT', 1) redis.call('SET', 'built' .. 2, 2)" 0`)
	require.NotContains(m.t, strings.Join(replies, " "), "SLOTWISE")
	require.Equal(m.t, "job", blocked.Read().Text)
	m.waitForCopy("LRANGE served 0 -1", "LRANGE sorted 0 -1", "MGET moved after", "XPENDING s1 g", "XPENDING s2 g", "SELECT 1", "MGET moved other built1 built2")
	require.NotContains(m.t, migrate.Stdout(), "Copying everything again")

	runPipeline(conn, "FLUSHDB")
	m.waitForCopy("EXISTS list s1")
}

// testBypassingWriter writes once over a short connection, after the copy has been verified and before the fence.
func testBypassingWriter(m managedMigration) {
	body := "return '" + m.name + "'" // migrate would import a body that another subtest has stored in the cluster
	conn, direct := m.startProxy().Dial(), m.dialSource()
	conn.MustDo("EVALSHA", direct.MustDo("SCRIPT", "LOAD", body).Text, "0") // the cutover waits for its body
	conn.MustDo("HSET", "hash", "field", "proxied")
	direct.Close()
	requestedKey := cutover.NewIdentity(m.source.Address(), m.getKeyMapping()).Key() + ":wanted"
	primary := harness.Dial(m.t, m.cluster.PrimaryOf(requestedKey).Address())
	harness.WaitUntil(m.t, "the proxy to request the script", func() bool { return primary.MustDo("EXISTS", requestedKey).Raw == ":1\r\n" })
	migrate := m.startCutover()
	m.waitForOutput(migrate, "Waiting, because")
	require.Contains(m.t, conn.Do("HSET", "hash", "field").Raw, "wrong number of arguments") // which must not offset the direct write
	direct = m.dialSource()
	direct.MustDo("HSET", "hash", "field", "direct")
	direct.Close()
	conn.MustDo("SCRIPT", "LOAD", body)
	require.NotZero(m.t, migrate.Wait())
	require.Contains(m.t, migrate.Logs(), "the source has run HSET more often than the proxies have sent it, by at least 1")
	require.Contains(m.t, migrate.Logs(), "--allow bypassing-writes")
	m.runCutover()
	m.source.Kill()
	require.Equal(m.t, "direct", conn.MustDo("HGET", "hash", "field").Text)
}

// testScriptCache calls a script through one proxy, as a user without EVAL, after it has been flushed and loaded again.
func testScriptCache(m managedMigration) {
	const body = "return redis.call('INCR', 'count' .. ARGV[1])"
	first, second := m.startProxy(), m.startProxy().Dial()
	admin, caller := first.Dial(), first.Dial()
	if m.source.Version().Major >= 6 {
		m.dialSource().MustDo(strings.Fields("ACL SETUSER caller on nopass ~* +evalsha +incr")...)
		caller.MustDo("AUTH", "caller", "password")
	}
	sha := admin.MustDo("SCRIPT", "LOAD", body).Text
	m.startFollowing()
	for index, connections := range [][2]*harness.Conn{{second, second}, {admin, admin}, {admin, second}} {
		for range 5 {
			connections[0].MustDo("SCRIPT", "FLUSH")
			connections[1].MustDo("SCRIPT", "LOAD", body)
			caller.MustDo("EVALSHA", sha, "0", strconv.Itoa(index))
		}
	}
	for range 10 {
		second.Pipeline([]string{"MULTI"}, []string{"SCRIPT", "FLUSH"}, []string{"SCRIPT", "LOAD", body}, []string{"EXEC"})
		caller.MustDo("EVALSHA", sha, "0", "3")
	}
	for _, command := range [][]string{{"MULTI"}, {"SCRIPT", "FLUSH"}, {"SCRIPT", "LOAD", body}} {
		admin.MustDo(command...)
	}
	first.Dial().MustDo("SCRIPT", "LOAD", body)
	admin.MustDo("EVALSHA", sha, "0", "4")
	admin.MustDo("EXEC")
	require.Equal(m.t, []string{"5", "5", "5", "10", "1"}, admin.MustDo("MGET", "count0", "count1", "count2", "count3", "count4").Strings())
	m.waitForCopy("MGET count0 count1 count2 count3 count4")
}

// selectDatabase returns the migration of only that database of m's source.
func (m managedMigration) selectDatabase(database int) managedMigration {
	return managedMigration{newDatabaseMigration(m.t, m.source, m.cluster, database, m.flags[0]), m.name}
}

// testSharedLibrary follows the calls of one library's function with the migrations of two databases.
func testSharedLibrary(m managedMigration) {
	if m.source.Version().Major < 7 {
		m.t.Skip("the source has no functions")
	}
	direct := m.dialSource()
	direct.MustDo("FUNCTION", "LOAD", m.formatLibrary())
	libraries := direct.MustDo("FUNCTION", "LIST", "WITHCODE").Raw
	var conns []*harness.Conn
	var followers []*harness.Process
	for database := range 2 {
		conns = append(conns, dialDatabase(m.t, m.selectDatabase(database).startProxy().Address, database))
		followers = append(followers, m.selectDatabase(database).startFollowing())
	}
	for firstDatabase, follower := range followers {
		for database := firstDatabase; database < len(conns); database++ {
			id := strings.Trim(conns[database].MustDo("FCALL", m.name, "1", "id", "value").Raw, ":\r\n")
			m.waitForCopy("SELECT "+strconv.Itoa(database), "GET id:"+id)
		}
		require.Contains(m.t, direct.MustDo("FUNCTION", "LIST").Raw, "slotwise_records")
		follower.Stop()
		require.NotContains(m.t, follower.Stdout(), "Copying everything again")
	}
	require.Equal(m.t, libraries, direct.MustDo("FUNCTION", "LIST", "WITHCODE").Raw)
}

// testUnrelatedInvalidations cuts one database over while its hash's fields expire, and while another application writes to a
// key of the same name in another database.
func testUnrelatedInvalidations(m managedMigration) {
	if m.source.Version().Major < 6 {
		m.t.Skip("the source has no client tracking")
	}
	m = m.selectDatabase(0)
	conn, other := m.startProxy().Dial(), dialDatabase(m.t, m.source.Address(), 1)
	conn.MustDo("SET", "counter", "own")
	if strings.Contains(harness.Dial(m.t, m.cluster.Shards()[0].Address()).MustDo("COMMAND", "INFO", "HPEXPIRE").Raw, "hpexpire") {
		for index := range 400 { // a source without field expiry rejects these
			conn.Pipeline([]string{"HSET", "hash", strconv.Itoa(index), "1"}, []string{"HPEXPIRE", "hash", strconv.Itoa(20 * index), "FIELDS", "1", strconv.Itoa(index)})
		}
	}
	migrate := m.startCutover()
	for ticks := time.Tick(3 * time.Millisecond); !migrate.Exited(); <-ticks {
		other.MustDo("INCR", "counter")
	}
	m.requireCommit(migrate)
	require.Equal(m.t, "own", conn.MustDo("GET", "counter").Text)
}

// testEviction follows the eviction of a key, which no proxy reports.
func testEviction(m managedMigration) {
	m.startProxy().Dial().MustDo("SET", "evicted", "1", "EX", "1000")
	m.startFollowing()
	direct := m.dialSource()
	evictVolatileKeys(direct)
	require.Equal(m.t, []string{"0"}, runPipeline(direct, "EXISTS evicted"))
	m.waitForCopy("EXISTS evicted")
}

// evictVolatileKeys makes conn's server evict the keys that have an expiry.
func evictVolatileKeys(conn *harness.Conn) {
	for _, line := range []string{"MULTI", "CONFIG SET maxmemory-policy volatile-ttl", "CONFIG SET maxmemory 1", "EXEC", "PING", "CONFIG SET maxmemory 0"} {
		_, _ = conn.TryDo(strings.Fields(line)...)
	}
}

// TestChangesUnderTheLeaseFence changes the source directly after the last reports have been collected. A write refuses the
// cutover, and an eviction reaches the cluster.
func TestChangesUnderTheLeaseFence(t *testing.T) {
	t.Parallel()
	m := newSteppedMigration(t, true)
	m.maxPause = cutover.MaxPause // the attempt after a timeout would copy the direct write, and commit
	direct := m.dialSource()
	runPipeline(direct, "ACL SETUSER direct on nopass ~* +@all", "AUTH direct password", "ACL SETUSER default -psync -acl")
	conn := m.startProxy().Dial()
	afterAudit := switchStep{state: cutover.StateFencing, text: harness.EncodeCommand("INFO")}
	for _, c := range []struct {
		rule     string
		step     switchStep
		expected string
	}{
		{"-info", switchStep{state: cutover.StateFencing, text: "DBSIZE"}, `key "hash" changed while the proxies held all writes`},
		{"-client", afterAudit, "the source has run HSET more often than the proxies have sent it"},
	} {
		direct.MustDo("ACL", "SETUSER", "default", "+info", c.rule)
		migrate := m.runUntilStep("--cutover", c.step, func(*harness.Process) { direct.Do("HSET", "hash", "field", c.rule) })
		require.NotZero(t, migrate.Wait(), migrate.Stdout())
		require.Contains(t, migrate.Logs(), c.expected)
		require.Equal(t, c.rule, conn.MustDo("HGET", "hash", "field").Text)
	}
	conn.MustDo("SET", "evicted", "1", "EX", "1000")
	m.requireCommit(m.runUntilStep("--cutover", afterAudit, func(*harness.Process) { evictVolatileKeys(direct) }))
	require.Equal(t, []string{"0", "1"}, runPipeline(conn, "EXISTS evicted", "EXISTS hash"))
}

// testKilledProcesses kills a proxy that has not reported a write, and then a migrate that has replaced a library.
func testKilledProcesses(m managedMigration) {
	killed, survivor := m.startProxy(), m.startProxy().Dial()
	hasFunctions := m.source.Version().Major >= 7
	var libraries string
	if hasFunctions {
		survivor.MustDo("FUNCTION", "LOAD", m.formatLibrary())
		libraries = survivor.MustDo("FUNCTION", "LIST", "WITHCODE").Raw
	}
	migrate := m.startFollowing()
	killed.Dial().MustDo("SET", "unreported", "1")
	killed.Kill()
	m.startProxy().Dial().MustDo("SET", "late", "1")
	m.waitForCopy("MGET unreported late")
	m.waitForOutput(migrate, "Copying everything again: proxy")
	migrate.Kill()
	if hasFunctions {
		direct := m.dialSource()
		require.Contains(m.t, direct.MustDo("FUNCTION", "LIST").Raw, "slotwise_records")
		require.Equal(m.t, libraries, survivor.MustDo("FUNCTION", "LIST", "WITHCODE").Raw)
		require.Zero(m.t, m.startMigrate("--abort").Wait())
		require.Equal(m.t, libraries, direct.MustDo("FUNCTION", "LIST", "WITHCODE").Raw)
	}
}

// testLargeBusyKeys cuts over while a client appends to a large list and changes a large hash.
func testLargeBusyKeys(m managedMigration, flags ...string) {
	const initialLength = 200_000
	const finishJob = "redis.call('HSET', KEYS[1], ARGV[1] + 0, 'done') redis.call('ZADD', 'scores', -1, ARGV[1]) redis.call('XADD', 'events', '*', 'id', ARGV[1])"
	conn := m.startProxy().Dial()
	conn.MustDo("EVAL", "for i = 1, ARGV[1] do redis.call('ZADD', 'scores', i, i) redis.call('XADD', 'events', '*', 'id', i) end", "0", strconv.Itoa(initialLength))
	conn.MustDo("EVAL", "for i = 1, ARGV[1] do redis.call('RPUSH', KEYS[1], i) redis.call('HSET', KEYS[2], i, i) end", "2", "list", "hash", strconv.Itoa(initialLength))
	migrate, length := m.startMigrate(append(flags, "--cutover", "--max-pause=5s")...), initialLength
	defer func() { m.t.Log(migrate.Stdout()) }()
	var appended []string
	for ticks := time.Tick(20 * time.Millisecond); !strings.Contains(migrate.Stdout(), "Committed.") && migrate.Logs() == ""; <-ticks {
		length++
		appended = append(appended, strconv.Itoa(length))
		conn.Pipeline([]string{"RPUSH", "list", strconv.Itoa(length)}, []string{"HINCRBY", "hash", "count", "1"},
			[]string{"EVAL", finishJob, "1", "hash", strconv.Itoa(len(appended))})
	}
	m.requireCommit(migrate)
	m.source.Kill()
	require.Equal(m.t, appended, conn.MustDo("LRANGE", "list", strconv.Itoa(initialLength), "-1").Strings())
	require.Equal(m.t, strconv.Itoa(len(appended)), conn.MustDo("HGET", "hash", "count").Text)
	require.Equal(m.t, "done", conn.MustDo("HGET", "hash", strconv.Itoa(len(appended))).Text)
	require.EqualValues(m.t, len(appended), conn.MustDo("ZCOUNT", "scores", "-1", "-1").Int)
	require.EqualValues(m.t, length, conn.MustDo("XLEN", "events").Int)
	_, reportedOutput, isReported := strings.Cut(migrate.Stdout(), "the proxies will report its commands")
	require.True(m.t, isReported)
	require.NotContains(m.t, reportedOutput, "again and again")
}
