package cutover

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	protocol "github.com/slotwise/slotwise/internal/migrate/cutover"
	"github.com/slotwise/slotwise/test/harness"
)

// This file tests migrations in which the earlier release takes part. Package test/upgrade covers its other stored formats.

func (m *migration) startEarlierProxy() *harness.Proxy {
	return harness.StartProxy(m.t, harness.ProxyOptions{Binary: harness.EarlierBinaryPath(m.t), Cluster: m.cluster.Seeds(), Flags: m.flags})
}

func (m *migration) startEarlierMigrate(flags ...string) *harness.Process {
	return harness.StartBinary(m.t, harness.EarlierBinaryPath(m.t), nil, slices.Concat([]string{"migrate", "--cluster", m.cluster.Seeds()}, m.flags, flags)...)
}

// interruption is a run of migrate, and the state in which it leaves the record.
type interruption struct {
	mode  string
	state protocol.State
	// killText, if not empty, kills migrate when the record has state and the source is about to receive it.
	killText string
}

// runInterruption runs migrate, which start starts, as interruption describes.
func (m *steppedMigration) runInterruption(start func(flags ...string) *harness.Process, interruption interruption) {
	started, expectedExitCode := make(chan *harness.Process, 1), 0
	if interruption.killText != "" {
		expectedExitCode = -1
		m.trigger.Store(&stepTrigger{switchStep{state: interruption.state, text: interruption.killText}, func() { (<-started).Kill() }})
	}
	migrate := start(interruption.mode, "--max-pause="+m.maxPause.String())
	started <- migrate
	require.Equal(m.t, expectedExitCode, migrate.Wait(), migrate.Stdout()+migrate.Logs())
	if interruption.state != protocol.StateFencing { // a proxy aborts that attempt at its deadline
		require.Equal(m.t, interruption.state, m.readRecord().State)
	}
}

// testMigrationAcrossReleases runs interruptions with the migrate of one release, and finishes with that of the other, while a proxy of
// each release has writers. name is the namespace.
func testMigrationAcrossReleases(t *testing.T, cluster *harness.Cluster, name string, isEarlierFirst bool, interruptions []interruption) {
	m := addForwarder(&migration{t: t, source: harness.NewStandalone(t, localcluster.Options{}), cluster: cluster}, name)
	m.maxPause = 5 * time.Second // the earlier release is built without optimizations
	startFirst, startSecond := m.startMigrate, m.startEarlierMigrate
	if isEarlierFirst {
		startFirst, startSecond = startSecond, startFirst
	}
	startProxies := func() []*harness.Proxy {
		return []*harness.Proxy{m.startEarlierProxy(), harness.StartProxy(t, harness.ProxyOptions{Cluster: cluster.Seeds(), Flags: m.flags})}
	}
	proxies := startProxies()
	conn := proxies[0].Dial()
	conn.MustDo("MSET", "deleted", "1", "changed", "old")
	conn.MustDo("FUNCTION", "LOAD", "#!lua name="+name+"\nredis.register_function('"+name+"', function(keys) return redis.call('GET', keys[1]) end)")
	shas := []string{conn.MustDo("SCRIPT", "LOAD", "return '"+name+"0'").Text, proxies[1].Dial().MustDo("SCRIPT", "LOAD", "return '"+name+"1'").Text}
	load := startWriteLoadWithInterval(t, 400*time.Millisecond, proxies...)

	for _, interruption := range interruptions {
		m.runInterruption(startFirst, interruption)
	}
	// The second migrate may overwrite and delete only the keys that the first one has listed as copied.
	conn.MustDo("DEL", "deleted")
	conn.MustDo("SET", "changed", "new")
	if m.readRecord().State != protocol.StateCommitted {
		m.requireCommit(startSecond("--cutover", "--max-pause=5s"))
	}
	load.stopAndVerify(conn)
	require.Contains(t, m.dialSource().Do("GET", "changed").Text, "NOPERM")
	rerun := startSecond("--once")
	require.Equal(t, 1, rerun.Wait())
	require.Contains(t, rerun.Logs(), "committed")

	m.source.Kill()
	for _, proxy := range startProxies() {
		conn := proxy.Dial()
		require.Equal(t, []string{"0", "new"}, runPipeline(conn, "EXISTS deleted", "FCALL "+name+" 1 changed"))
		require.Len(t, conn.MustDo("KEYS", "*").Elements, len(load.writers)+1)
		for index, sha := range shas {
			harness.WaitUntil(t, "the proxy to read the shared script "+sha, func() bool { return !conn.Do("EVALSHA", sha, "0").IsError() })
			require.Equal(t, name+"01"[index:index+1], conn.MustDo("EVALSHA", sha, "0").Text)
		}
	}
}

func TestMigrationIsFinishedByOtherRelease(t *testing.T) {
	t.Parallel()
	harness.EarlierBinaryPath(t)
	cluster := harness.AcquirePooledCluster(t, 3, 0)
	copied := interruption{mode: "--once", state: protocol.StateCopying}
	for name, interruptions := range map[string][]interruption{
		"copying":     {copied},
		"aborted":     {copied, {mode: "--abort", state: protocol.StateAborted}},
		"fencing":     {{"--cutover", protocol.StateFencing, "\r\nCLIENT\r\n$4\r\nLIST\r\n"}},
		"unpersisted": {{"--cutover", protocol.StateCommitted, "\r\nSETUSER\r\n"}},
		"committed":   {{mode: "--cutover", state: protocol.StateCommitted}},
	} {
		for _, first := range []string{"earlier", "current"} {
			if name := name + "_by_" + first; first == "earlier" || strings.HasPrefix(name, "fencing") || *runsAllCrashes {
				t.Run(name, func(t *testing.T) {
					t.Parallel()
					testMigrationAcrossReleases(t, cluster, name, first == "earlier", interruptions)
				})
			}
		}
	}
}

func TestCutoverOfEarlierReleaseIsRolledBack(t *testing.T) {
	t.Parallel()
	harness.EarlierBinaryPath(t)
	m := newPooledMigration(t, 2, "--key-rule={count}*", "--key-rule={plain*}")
	earlierProxy, proxy := m.startEarlierProxy(), m.startProxy()
	earlierConn, load := earlierProxy.Dial(), startWriteLoad(t, proxy)
	require.Equal(t, "1", harness.RunCommand(earlierConn, "INCR count"))
	m.requireCommit(m.startEarlierMigrate("--cutover", "--max-pause=5s"))

	m.requireMigrateError([]string{"--rollback"}, "a proxy of an earlier release")
	require.Equal(t, "2", harness.RunCommand(earlierConn, "INCR count"))
	earlierProxy.Stop()
	m.completeRollback()
	load.stopAndVerify(proxy.Dial())
	require.Equal(t, "2", m.dialSource().MustDo("GET", "count").Text)
}

func TestRollbackEndsForEarlierProxyThatStartsAfterTheClaim(t *testing.T) {
	t.Parallel()
	harness.EarlierBinaryPath(t)
	m := addForwarder(newPooledMigration(t, 1), "")
	earlierProxy := m.startEarlierProxy()
	earlierProxy.Dial().MustDo("SET", "count", "1")
	m.startProxy().Dial().MustDo("PING")
	require.Contains(t, m.runGatedMigrate("", "--cutover"), "will switch: 2.")
	earlierProxy.Kill()

	isClaimed, mayContinue := make(chan struct{}), make(chan struct{})
	m.trigger.Store(&stepTrigger{rollbackSteps[0], func() {
		close(isClaimed)
		<-mayContinue
	}})
	migrate := m.startMigrate("--rollback")
	<-isClaimed
	earlierProxy.Restart()
	require.Equal(t, "2", harness.RunCommand(earlierProxy.Dial(), "INCR count"))
	close(mayContinue)
	require.Equal(t, 1, migrate.Wait(), migrate.Stdout())
	require.Contains(t, migrate.Logs(), "a proxy of an earlier release")
	require.Equal(t, protocol.StateCommitted, m.readRecord().State)
}
