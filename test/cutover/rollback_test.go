package cutover

import (
	"flag"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/internal/recordstore"
	"github.com/slotwise/slotwise/test/harness"
)

var testsAllMappings = flag.Bool("all-mappings", false, "repeat cutover and rollback under load with every key mapping, not only key rules, and roll back twice")

// newIsolatedMigration returns a migration to a new cluster, which the test may reconfigure.
func newIsolatedMigration(t *testing.T, options localcluster.Options, flags ...string) *migration {
	options.NodeTimeout = time.Minute
	source := harness.NewStandalone(t, localcluster.Options{})
	return &migration{t: t, source: source, cluster: harness.NewCluster(t, options), flags: append(flags, "--source="+source.Address())}
}

// completeRollback runs `migrate --rollback` with flags, and requires that it commits.
func (m *migration) completeRollback(flags ...string) {
	m.t.Helper()
	process := m.startMigrate(append(flags, "--rollback", "--max-pause=5s")...)
	defer func() { m.t.Log(process.Stdout()) }()
	require.Zero(m.t, process.Wait(), process.Logs())
	require.Contains(m.t, process.Stdout(), "Rolled back.")
}

// requireMigrateError runs migrate with flags, and requires an error that contains each of reasons.
func (m *migration) requireMigrateError(flags []string, reasons ...string) {
	m.t.Helper()
	process := m.startMigrate(append(flags, "--max-pause=5s")...)
	require.Equal(m.t, 1, process.Wait(), process.Stdout()+process.Logs())
	for _, reason := range reasons {
		require.Contains(m.t, process.Logs(), reason)
	}
}

// queryServer sends lines to the server at address, over a connection that is closed before a later cutover can detect it.
func queryServer(t *testing.T, address string, lines ...string) []string {
	conn := harness.Dial(t, address)
	defer conn.Close()
	return runPipeline(conn, lines...)
}

// listSourceKeys returns the sorted keys of the source's database, without reserved ones.
func (m *migration) listSourceKeys(database string) []string {
	conn := m.dialSource()
	defer conn.Close()
	conn.MustDo("SELECT", database)
	keys := slices.DeleteFunc(conn.MustDo("KEYS", "*").Strings(), func(key string) bool { return recordstore.IsMigrationKey([]byte(key)) })
	slices.Sort(keys)
	return keys
}

func formatLibrary(name, result string) string {
	return fmt.Sprintf("#!lua name=%s\nredis.register_function('%[1]s', function(keys) redis.call('EXISTS', keys[1]) return '%s' end)", name, result)
}

// listDatabaseArguments returns the server arguments that give a cluster native databases 0 and 1, if it can have them.
func listDatabaseArguments(t *testing.T) []string {
	server, err := localcluster.FindServer()
	require.NoError(t, err)
	version, err := localcluster.ReadBinaryVersion(t.Context(), server)
	require.NoError(t, err)
	if version.AtLeast(localcluster.Valkey, 9, 0) {
		return []string{"--cluster-databases", "2"}
	}
	return nil
}

func TestRepeatedCutoverAndRollbackUnderLoad(t *testing.T) {
	t.Parallel()
	for name, flags := range map[string][]string{"plain": nil, "rules": {"--key-rule={scr*}0", "--key-rule={job}:*"}, "namespace": {namespaceFlag}} {
		t.Run(name, func(t *testing.T) {
			if name != "rules" && !*testsAllMappings {
				t.Skip("needs -all-mappings")
			}
			t.Parallel()
			m := newIsolatedMigration(t, localcluster.Options{Args: listDatabaseArguments(t)}, flags...)
			first, second := m.startProxy(), m.startProxy()
			client := first.Dial()
			runPipeline(client, "SET job:deleted 1", "SET job:kept 1", "SET job:changed 1", "SELECT 1", "SET job:deleted 1", "SELECT 0")
			client.MustDo("FUNCTION", "LOAD", formatLibrary("deleted", "1"))
			load := startWriteLoad(t, first, second)
			m.runCutover()

			require.Equal(t, "OK", m.cluster.StartProxy("--namespace=other").Dial().MustDo("SET", "foreign", "1").Text)
			runPipeline(client, "DEL job:deleted", "SET job:changed 2 PXAT 99999999999999", "FUNCTION DELETE deleted",
				"SELECT 1", "DEL job:deleted", "RPUSH job:list a b", "SELECT 5", "HSET job:hash f v", "SELECT 0")
			client.MustDo("FUNCTION", "LOAD", formatLibrary("added", "1"))
			sha := client.MustDo("SCRIPT", "LOAD", "return 'loaded in the cluster'").Text
			load.waitForProgress()
			m.completeRollback()

			require.Equal(t, []string{
				"forging0", "forging1", "job:changed", "job:kept", "plain0", "plain1", "script0", "script1", "transaction0", "transaction1",
			}, m.listSourceKeys("0"))
			require.Equal(t, []string{"job:list"}, m.listSourceKeys("1"))
			require.Equal(t, []string{"2", "99999999999999", "loaded in the cluster", "OK", "v"},
				queryServer(t, m.source.Address(), "GET job:changed", "PEXPIRETIME job:changed", "EVALSHA "+sha+" 0", "SELECT 5", "HGET job:hash f"))
			direct := m.dialSource()
			libraries := direct.MustDo("FUNCTION", "LIST", "WITHCODE").Raw
			direct.Close()
			require.Contains(t, libraries, formatLibrary("added", "1"))
			require.NotContains(t, libraries, "deleted")
			require.NotContains(t, libraries, "slotwise")

			// The cluster still holds the old data, which the next cutover must replace or delete.
			runPipeline(client, "DEL job:kept", "SET job:changed 3", "SELECT 5", "HSET job:hash f w", "SELECT 0")
			client.MustDo("FUNCTION", "LOAD", "REPLACE", formatLibrary("added", "2"))
			query := []string{"EXISTS job:kept", "GET job:changed", "FCALL added 1 k", "SELECT 1", "LLEN job:list", "SELECT 5", "HGET job:hash f", "SELECT 0"}
			expected := []string{"0", "3", "2", "OK", "2", "OK", "w", "OK"}
			load.waitForProgress()
			m.runCutover()
			require.Equal(t, expected, runPipeline(client, query...))
			if *testsAllMappings {
				load.waitForProgress()
				m.completeRollback()
				require.Equal(t, expected, queryServer(t, m.source.Address(), query...))
				client = m.dialSource()
			}
			load.stopAndVerify(client)
		})
	}
}

func TestRollbackInSharedCluster(t *testing.T) {
	t.Parallel()
	m := newPooledMigration(t, 2)
	client, other := m.startProxy().Dial(), m.cluster.StartProxy().Dial()
	m.requireMigrateError([]string{"--rollback"}, "source")
	client.MustDo("SET", "own", "1")
	m.runCutover()
	runPipeline(other, "SET other:string 1", "HSET other:hash f 1", "SET both 1", "SET deleted 1", "RPUSH other:queue job")

	// A writer that does not follow the rollback aborts it. The node paces the pipeline, so a stall of this process cannot pause it.
	writer := harness.Dial(t, m.cluster.PrimaryOf("counter").Address())
	writer.Write(strings.Repeat("INCR {counter}other\r\nBLPOP {counter}empty 0.02\r\n", 3000))
	m.requireMigrateError([]string{"--rollback"}, `changed "{counter}other"`, "--allow cluster-writers")
	writer.Close()
	require.NotContains(t, strings.Join(m.listInternalKeys(), " "), "baseline")
	require.Positive(t, client.MustDo("INCR", "{counter}other").Int)
	require.Contains(t, queryServer(t, m.source.Address(), "SET own 0")[0], "NOPERM")

	// What the other application writes after the rollback survives the next cutover.
	m.completeRollback()
	runPipeline(other, "SET other:string 2", "HSET other:hash f 2", "SET other:new 2", "SET both cluster", "SET deleted cluster")
	runPipeline(client, "SET own 2", "SET both source", "DEL deleted")
	m.requireMigrateError([]string{"--dry-run"}, `"both"`, "--allow diverged-keys")
	m.requireMigrateError([]string{"--cutover"}, `"both"`)
	require.Equal(t, "cluster", other.MustDo("GET", "both").Text)
	runPipeline(other, "DEL both", "LPOP other:queue")
	m.requireMigrateError([]string{"--once"}, `"other:queue"`, "--allow diverged-keys")
	client.MustDo("DEL", "other:queue")

	// A key that migrate itself has deleted in the cluster is copied again, even with its value of the rollback.
	client.MustDo("DEL", "own")
	once := m.startMigrate("--once")
	require.Zero(t, once.Wait(), once.Logs())
	client.MustDo("SET", "own", "1")
	m.runCutover()
	require.Equal(t, []string{"1", "2", "2", "2", "source", "cluster", "0"},
		runPipeline(client, "GET own", "GET other:string", "HGET other:hash f", "GET other:new", "GET both", "GET deleted", "LLEN other:queue"))
	require.NotContains(t, strings.Join(m.listInternalKeys(), " "), "baseline")
}

func TestRollbackToRestartedSource(t *testing.T) {
	t.Parallel()
	m := newPooledMigration(t, 1, namespaceFlag)
	client := m.startProxy().Dial()
	client.MustDo("SET", "key", "1")
	m.runCutover()
	require.NoError(t, m.source.Restart(t.Context(), localcluster.RestartOptions{}))
	require.Equal(t, []string{"0", "OK"}, queryServer(t, m.source.Address(), "EXISTS key", "SET direct 1"))
	m.requireMigrateError([]string{"--rollback", "--dry-run"}, "--allow unfenced-source")
	m.requireMigrateError([]string{"--rollback"}, "--allow unfenced-source")
	require.Equal(t, []string{"1"}, queryServer(t, m.source.Address(), "DEL direct"))

	dryRun := m.startMigrate("--rollback", "--dry-run")
	require.Zero(t, dryRun.Wait(), dryRun.Logs())
	require.Empty(t, m.listSourceKeys("0"))
	m.completeRollback()
	require.Equal(t, int64(2), client.MustDo("INCR", "key").Int)
	require.Equal(t, []string{"2"}, queryServer(t, m.source.Address(), "GET key"))
}

func TestRollbackFollowsTopologyChanges(t *testing.T) {
	t.Parallel()
	m := newIsolatedMigration(t, localcluster.Options{Primaries: 2, Replicas: 1})
	proxy := m.startProxy()
	client := proxy.Dial()
	m.runCutover()
	keys := []string{"{moved}a", "{moved}b", "{moved}c", m.cluster.KeyOnPrimary(m.cluster.OtherPrimary("moved"), "failed-over")}
	for _, key := range keys {
		client.MustDo("SET", key, "1")
	}
	slotMigration, err := m.cluster.BeginSlotMigration(t.Context(), harness.SlotOf("moved"), m.cluster.OtherPrimary("moved"))
	require.NoError(t, err)
	require.NoError(t, slotMigration.MigrateKeys(t.Context(), "{moved}a"))

	// An open move delays the fence for as long as the topology changes.
	journal := recordstore.MoveIndexKeys[0]
	runOnJournal := func(command string) {
		queryServer(t, m.cluster.PrimaryOf(journal).Address(), strings.ReplaceAll(command, "$K", journal))
	}
	runOnJournal("HSET $K unknown-format value")
	process := m.startMigrate("--rollback", "--max-pause=5s")
	harness.WaitUntil(t, "the first pass to end", func() bool { return strings.Contains(process.Stdout(), "Verified") || process.Exited() })
	require.NoError(t, slotMigration.MigrateKeys(t.Context(), "{moved}b"))
	require.NoError(t, slotMigration.Finish(t.Context()))
	_, err = m.cluster.Failover(t.Context(), m.cluster.PrimaryOf(keys[3]))
	require.NoError(t, err)
	for _, key := range keys[1:] {
		client.MustDo("INCR", key)
	}
	require.False(t, process.Exited(), process.Stdout()+process.Logs())
	client = proxy.Dial() // WAIT fails for a client that has written to the former primary
	require.Equal(t, []string{"OK", "1"}, runPipeline(client, "SET {moved}d 1", "WAIT 1 0"))
	require.Equal(t, []string{"1"}, runPipeline(client, "WAIT 2 100"), "migrate is no replica")

	// Keys that move between nodes under the fence are neither deleted nor taken for a client's writes.
	runOnJournal("DEL $K")
	for !process.Exited() {
		require.NoError(t, m.cluster.MigrateSlot(t.Context(), harness.SlotOf("moved"), m.cluster.OtherPrimary("moved")))
	}
	require.Zero(t, process.Wait(), process.Stdout()+process.Logs())
	require.Equal(t, []string{"1", "2", "2", "2"}, queryServer(t, m.source.Address(), "GET "+keys[0], "GET "+keys[1], "GET "+keys[2], "GET "+keys[3]))
}

func TestRollbackOfLargeKeyWithDocumentedPermissions(t *testing.T) {
	t.Parallel()
	m := newPooledMigration(t, 1)
	client := m.startProxy().Dial()
	m.runCutover()
	const elementCount = 3000
	client.MustDo("EVAL", "for i = 1, ARGV[1] do redis.call('RPUSH', KEYS[1], string.rep('v', 1000) .. i) end", "1", "list", fmt.Sprint(elementCount))

	_, clusterRules := readDocumentedACLRules(t)
	grantRules := func(rules string) {
		m.cluster.MustDoOnAllNodes(strings.Fields("ACL SETUSER mover on >secret " + rules)...)
	}
	arguments := slices.Concat([]string{"migrate", "--rollback", "--max-pause=5s", "--cluster", "redis://mover:secret@" + m.cluster.Addresses()[0]}, m.flags)
	grantRules(clusterRules + " +command")
	require.Contains(t, harness.Run(t, arguments...).Stderr, "needs PSYNC and REPLCONF")
	grantRules("+psync +replconf")
	process, length := harness.Start(t, nil, arguments...), int64(elementCount)
	ticks := time.Tick(20 * time.Millisecond)
	harness.WaitUntil(t, "the rollback to end", func() bool {
		<-ticks
		length++
		require.Equal(t, length, client.MustDo("RPUSH", "list", "appended").Int)
		return process.Exited()
	})
	require.Zero(t, process.Wait(), process.Stdout()+process.Logs())
	expected := client.MustDo("LRANGE", "list", "0", "-1").Strings()
	require.Len(t, expected, int(length))

	m.runCutover()
	require.True(t, slices.Equal(expected, client.MustDo("LRANGE", "list", "0", "-1").Strings()))
}
