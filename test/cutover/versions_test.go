package cutover

import (
	"encoding/json"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/test/harness"
)

// newMixedMigration is newMigration for the tests that need a source of another version than the cluster's.
func newMixedMigration(t *testing.T, flags ...string) *migration {
	if os.Getenv("SLOTWISE_TEST_SOURCE_SERVER") == "" {
		t.Skip("SLOTWISE_TEST_SOURCE_SERVER is not set")
	}
	return newMigration(t, flags...)
}

// writeEveryType creates a key of each core type through conn.
func writeEveryType(t *testing.T, conn *harness.Conn) {
	for _, reply := range runPipeline(conn,
		"SET string v", "PEXPIRE string 1000000", "SETBIT bitmap 3000000 1", "PFADD hyperloglog a b c", "RPUSH list a b a", "SADD set 3 1 2",
		"ZADD zset 0.5 a -inf b", "HSET hash f v", "XADD stream 1-1 f v", "XADD stream 2-2 f v", "XGROUP CREATE stream g 0",
		"XREADGROUP GROUP g c STREAMS stream >", "XDEL stream 2-2", "XADD empty MAXLEN 0 5-5 f v", "SELECT 2", "SET other v", "SELECT 0",
	) {
		require.NotContains(t, reply, "(error)")
	}
}

// readEveryType returns what conn reads from the keys of writeEveryType.
func readEveryType(t *testing.T, conn *harness.Conn) []string {
	require.InDelta(t, 950_000, conn.MustDo("PTTL", "string").Int, 50_010)
	return runPipeline(conn,
		"GET string", "BITPOS bitmap 1", "PFCOUNT hyperloglog", "LRANGE list 0 -1", "SMEMBERS set", "ZRANGE zset 0 -1 WITHSCORES", "HGETALL hash",
		"XRANGE stream - +", "XPENDING stream g", "TYPE empty", "XADD empty 5-5 f v", "SELECT 2", "GET other", "SELECT 0")
}

func TestMixedVersionsCutOverUnderLoad(t *testing.T) {
	t.Parallel()
	for name, flags := range map[string][]string{"plain": nil, "namespace": {namespaceFlag}} {
		t.Run(name, func(t *testing.T) {
			m := newMixedMigration(t, flags...)
			first, second := m.startProxy(), m.startProxy()
			client := first.Dial()
			writeEveryType(t, client)
			expected := readEveryType(t, client)
			payload := m.dialSource().MustDo("DUMP", "string").Text
			isRestorable := !harness.Dial(t, m.cluster.PrimaryOf("probe").Address()).Do("RESTORE", "probe", "1", payload, "ABSTTL").IsError()

			load := startWriteLoad(t, first, second)
			migrate := m.startCutover()
			m.requireCommit(migrate)
			require.Equal(t, !isRestorable, strings.Contains(migrate.Stdout(), "copied by type"), migrate.Stdout())
			m.source.Kill()
			load.stopAndVerify(second.Dial())
			require.Equal(t, expected, readEveryType(t, client))
		})
	}
}

func TestMixedVersionsRollBackUnderLoad(t *testing.T) {
	m := newMixedMigration(t, namespaceFlag)
	first, second := m.startProxy(), m.startProxy()
	client := first.Dial()
	m.runCutover()
	writeEveryType(t, client)
	expected := readEveryType(t, client)

	load := startWriteLoad(t, first, second)
	rollback := m.startMigrate("--rollback", "--max-pause=5s")
	require.Zero(t, rollback.Wait(), rollback.Stdout()+rollback.Logs())
	source := m.dialSource()
	load.stopAndVerify(source)
	require.Equal(t, expected, readEveryType(t, source))
	require.Equal(t, expected, readEveryType(t, client))
}

func TestMixedVersionsRefuseOrKeepFieldExpiry(t *testing.T) {
	m := newMixedMigration(t)
	source := m.dialSource()
	source.MustDo("HSET", "session", "token", "v", "user", "v")
	if source.Do("HPEXPIREAT", "session", "4000000000000", "FIELDS", "1", "token").IsError() {
		t.Skip("the source has no field expiry")
	}
	readExpiry := func() harness.Reply {
		return harness.Dial(t, m.cluster.PrimaryOf("session").Address()).Do("HPEXPIRETIME", "session", "FIELDS", "2", "token", "user")
	}
	if readExpiry().IsError() {
		migrate := m.startMigrate("--dry-run")
		require.Equal(t, 1, migrate.Wait())
		require.Contains(t, migrate.Logs(), `key "session" has an expiry time on its field "token"`)
		return
	}
	migrate := m.startMigrate("--once")
	require.Zero(t, migrate.Wait(), migrate.Logs())
	require.Equal(t, "[4000000000000 -1]", readExpiry().String())
}

func TestMixedVersionsRefuseAModuleTypeThatCannotBeRestored(t *testing.T) {
	m := newMixedMigration(t)
	source := m.dialSource()
	if source.Do("VADD", "vectors", "VALUES", "1", "1", "element").IsError() {
		t.Skip("the source has no vector sets")
	}
	payload := source.MustDo("DUMP", "vectors").Text
	reply := harness.Dial(t, m.cluster.PrimaryOf("probe").Address()).Do("RESTORE", "probe", "1", payload, "ABSTTL")
	migrate := m.startMigrate("--dry-run")
	require.Equal(t, reply.IsError(), migrate.Wait() == 1, migrate.Logs())
	require.Equal(t, reply.IsError(), strings.Contains(migrate.Logs(), `key "vectors" has a type that only RESTORE can create`), migrate.Logs())
}

// newOldMigration is newMixedMigration for the tests that need Redis 5 or 6 as the source.
func newOldMigration(t *testing.T) *migration {
	m := newMixedMigration(t)
	if m.source.Version().Major >= 7 {
		t.Skip("the source is not Redis 5 or 6")
	}
	return m
}

func TestMixedVersionsFollowScriptsThatAreReplicatedVerbatim(t *testing.T) {
	m := newOldMigration(t)
	m.dialSource().MustDo("DEBUG", "LUA-ALWAYS-REPLICATE-COMMANDS", "0")
	client := m.startProxy().Dial()
	migrate := m.startMigrate()
	harness.WaitUntil(t, "migrate to follow changes", func() bool { return migrate.Exited() || strings.Contains(migrate.Stdout(), "in sync") })
	require.Contains(t, migrate.Stdout(), "lua-replicate-commands", migrate.Logs())
	client.MustDo("EVAL", "return redis.call('INCR', 'undeclared')", "0")
	node := harness.Dial(t, m.cluster.PrimaryOf("undeclared").Address())
	harness.WaitUntil(t, "the script's write to be copied", func() bool { return node.Do("GET", "undeclared").Text == "1" })
}

// The credentials are those that docs/migration-sources.md gives.
func TestMixedVersionsCutOverWithDocumentedCredentials(t *testing.T) {
	m := newOldMigration(t)
	source, user := m.dialSource(), ""
	if m.source.Version().Major == 6 {
		page, err := os.ReadFile("../../docs/migration-sources.md")
		require.NoError(t, err)
		user = "mover"
		source.MustDo(strings.Fields(string(regexp.MustCompile(`ACL SETUSER mover .*\+exec .*`).Find(page)))...)
	}
	source.MustDo("CONFIG", "SET", "requirepass", "PASSWORD")
	source.MustDo("AUTH", "PASSWORD")
	source.MustDo("SET", "key", "value", "EX", "1000")
	m.flags = []string{"--source=redis://:PASSWORD@" + m.source.Address()}
	client := m.startProxy().Dial()
	require.Contains(t, client.Do("GET", "key").Text, "NOAUTH")

	m.flags = []string{"--source=redis://" + user + ":PASSWORD@" + m.source.Address(), "--allow=open-cluster"}
	m.runCutover()
	require.Equal(t, "value", harness.Dial(t, m.cluster.PrimaryOf("key").Address()).MustDo("GET", "key").Text)
	require.Equal(t, user != "", source.Do("SET", "key", "bypass").IsError(), "only Redis 6 has an ACL fence")
}

func TestMixedVersionsStartNoSnapshot(t *testing.T) {
	m := newOldMigration(t)
	source := m.dialSource()
	settings := source.MustDo("CONFIG", "GET", "repl-diskless-*").String()
	migrate := m.startMigrate("--once")
	require.Zero(t, migrate.Wait(), migrate.Logs())
	require.Equal(t, settings, source.MustDo("CONFIG", "GET", "repl-diskless-*").String())
	require.Contains(t, m.source.Log(), "Partial resynchronization request")
	require.NotContains(t, m.source.Log(), "Starting BGSAVE")
}

func TestMixedVersionsGiveTheSameCheckReport(t *testing.T) {
	m := newMixedMigration(t)
	listFindings := func(address string) (report struct {
		Findings []struct{ Level, Kind, Subject string }
	}) {
		check := harness.Start(t, nil, "check", "--source", address, "--duration=1m", "--json")
		check.WaitForLog("Watching")
		conn := harness.Dial(t, address)
		conn.MustDo("EVAL", "redis.call('INCR', KEYS[1]) redis.call('INCR', ARGV[1])", "1", "declared", "undeclared")
		runPipeline(conn, "MULTI", "SET a 1", "SET b 1", "EXEC", "MGET a b", "SUNION c d")
		check.Signal(os.Interrupt)
		require.Equal(t, 1, check.Wait(), check.Logs())
		require.NoError(t, json.Unmarshal([]byte(check.Stdout()), &report))
		return report
	}
	expected := listFindings(harness.NewStandalone(t, localcluster.Options{}).Address())
	require.NotEmpty(t, expected.Findings)
	require.Equal(t, expected, listFindings(m.source.Address()))
}
