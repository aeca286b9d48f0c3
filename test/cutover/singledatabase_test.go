package cutover

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/test/harness"
)

// startDatabaseLoad is startWriteLoad for connections that select database.
func startDatabaseLoad(t *testing.T, database int, proxies ...*harness.Proxy) *writeLoad {
	dial := func(proxy *harness.Proxy) *harness.Conn { return dialDatabase(t, proxy.Address, database) }
	return startWriters(t, getLongLoadInterval(), makeWriters(proxies, dial)...)
}

// startGatedSwitch starts migrate with modeFlag and without --allow.
func (m *migration) startGatedSwitch(modeFlag string) *harness.Process {
	return harness.Start(m.t, nil, append([]string{"migrate", "--cluster", m.cluster.Seeds(), modeFlag, "--max-pause=5s"}, m.flags...)...)
}

func dialDatabase(t *testing.T, address string, database int) *harness.Conn {
	conn := harness.Dial(t, address)
	conn.MustDo("SELECT", strconv.Itoa(database))
	return conn
}

// newDatabaseMigration returns the migration of one database of source.
func newDatabaseMigration(t *testing.T, source *localcluster.Node, cluster *harness.Cluster, database int, flags ...string) *migration {
	return &migration{t: t, source: source, cluster: cluster, flags: append(flags, fmt.Sprintf("--source=redis://%s?db=%d", source.Address(), database))}
}

func TestTwoDatabasesMoveSeparatelyWhileAThirdStays(t *testing.T) {
	t.Parallel()
	source, cluster := harness.NewSource(t, localcluster.Options{}), acquireCluster(t)
	two, three := newDatabaseMigration(t, source, cluster, 2), newDatabaseMigration(t, source, cluster, 3)
	first, second, third := two.startProxy(), two.startProxy(), three.startProxy()
	twoLoad, threeLoad := startDatabaseLoad(t, 2, first, second), startDatabaseLoad(t, 3, third)
	directLoad := startWriters(t, getLongLoadInterval(), &writer{conn: two.dialSource(), key: "direct", step: makeWriteSteps("")["transaction"]})

	twoCutover, threeCutover := two.startGatedSwitch("--cutover"), three.startGatedSwitch("--cutover")
	flusher := dialDatabase(t, source.Address(), 4)
	harness.WaitUntil(t, "the copy to be verified", func() bool {
		runPipeline(flusher, "SET other 1", "FLUSHDB")
		return strings.Contains(twoCutover.Stdout(), "Verified") || twoCutover.Logs() != ""
	})
	two.requireCommit(twoCutover)
	three.requireCommit(threeCutover)
	require.NotContains(t, twoCutover.Stdout(), "Copying everything again")

	twoLoad.waitForProgress()
	threeAddress := third.Address
	if *testsAllSourceSteps {
		rollback := three.startGatedSwitch("--rollback")
		require.Zero(t, rollback.Wait(), rollback.Stdout()+rollback.Logs())
		threeAddress = source.Address()
	}
	threeLoad.stopAndVerify(dialDatabase(t, threeAddress, 3))
	directLoad.stopAndVerify(two.dialSource())
	source.Kill()
	withoutSource := cluster.StartProxy()
	twoLoad.stopAndVerify(dialDatabase(t, withoutSource.Address, 2))
	require.Equal(t, ":0\r\n", withoutSource.Dial().Do("DBSIZE").Raw)
}

func TestClientsOfOneDatabaseCannotUseAnother(t *testing.T) {
	t.Parallel()
	const selectScript = "redis.call('SELECT', ARGV[1]) return redis.call('SET', KEYS[1], 1)"
	m := newDatabaseMigration(t, harness.NewSource(t, localcluster.Options{}), acquireCluster(t), 2, namespaceFlag)
	conn := m.startProxy().Dial()
	requireRejected := func(command ...string) {
		t.Helper()
		require.Contains(t, conn.Do(command...).Raw, "ERR not run: this proxy migrates only database 2", command)
	}
	sha := conn.MustDo("SCRIPT", "LOAD", selectScript).Text
	for _, database := range []string{"0", "3"} {
		conn.MustDo("SELECT", database)
		conn.MustDo("PUBLISH", "events", "1")
		for _, line := range []string{"SET a 1", "GET a", "MSET a 1", "BLPOP a 1", "WATCH a", "FLUSHDB", "DBSIZE", "SCAN 0", "EVAL return 0"} {
			requireRejected(strings.Fields(line)...)
		}
	}
	runPipeline(conn, "MULTI", "SELECT 2", "DISCARD")
	requireRejected("SET", "a", "1")
	require.NotContains(t, strings.Join(runPipeline(conn, "MULTI", "SELECT 2", "SET a 1", "EXEC", "SET a 1"), " "), "ERR")
	for _, line := range []string{"MOVE a 3", "COPY a b REPLACE db 3", "FLUSHALL", "EVALSHA " + sha + " 1 a 3"} {
		requireRejected(strings.Fields(line)...)
	}
	requireRejected("EVAL", "return redis.call('move', KEYS[1], redis.call('GET', KEYS[1]))", "1", "a")
	requireRejected("EVAL", "return redis.call('flushall')", "0")
	requireRejected("EVAL", "return redis.pcall('SWAPDB', 2, 3)", "0")
	conn.MustDo("EVALSHA", sha, "1", "a", "2")
	conn.MustDo("MULTI")
	requireRejected("SELECT", "3")
	conn.MustDo("SET", "b", "1")
	require.Contains(t, conn.Do("EXEC").Raw, "EXECABORT")
	if replies := runPipeline(conn, "MULTI", "RESET", "SET b 1"); replies[1] == "RESET" { // Redis 6.2 added it
		require.Contains(t, replies[2], "the connection uses database 0")
	}
	require.Regexp(t, `^# Keyspace\r\ndb2:keys=1,\S*\r\n$`, m.dialSource().MustDo("INFO", "keyspace").Text)
}

func TestCheckCoversOnlyTheNamedDatabase(t *testing.T) {
	t.Parallel()
	source := harness.NewSource(t, localcluster.Options{})
	exitCodes, processes := map[string]int{}, map[string]*harness.Process{}
	for _, suffix := range []string{"/2", "?db=0", "/3", "/0"} {
		processes[suffix] = harness.Start(t, nil, "check", "--duration=10m", "--source=redis://"+source.Address()+suffix)
	}
	for _, process := range processes {
		process.WaitForLog("Watching")
	}
	for _, database := range []int{0, 2} {
		dialDatabase(t, source.Address(), database).MustDo("SET", "a", "1")
	}
	dialDatabase(t, source.Address(), 3).MustDo("EVAL", "return redis.call('MSET', KEYS[1], 1, KEYS[2], 2)", "2", "a", "b")
	for suffix, process := range processes {
		process.Signal(os.Interrupt)
		exitCodes[suffix] = process.Wait()
	}
	require.Equal(t, map[string]int{"/2": 0, "?db=0": 0, "/3": 1, "/0": 1}, exitCodes)
}
