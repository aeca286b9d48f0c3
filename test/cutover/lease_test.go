package cutover

import (
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	protocol "github.com/slotwise/slotwise/internal/migrate/cutover"
	"github.com/slotwise/slotwise/slots"
	"github.com/slotwise/slotwise/test/harness"
)

func skipUnlessAllCrashes(t *testing.T) {
	if !*runsAllCrashes {
		t.Skip("waits for timeouts; run with -all-crashes")
	}
}

// requireServiceBeyondLease requires that conn can write key for longer than a lease lasts.
func requireServiceBeyondLease(conn *harness.Conn, key string) {
	ticks := time.Tick(20 * time.Millisecond)
	for deadline := time.Now().Add(2500 * time.Millisecond); time.Now().Before(deadline); <-ticks {
		conn.MustDo("INCR", key)
	}
}

func TestClusterServesWithoutTheSourceAndTheRecord(t *testing.T) {
	t.Parallel()
	cluster := harness.NewCluster(t, localcluster.Options{NodeTimeout: time.Minute, Args: []string{"--cluster-require-full-coverage", "no"}})
	source := harness.NewStandalone(t, localcluster.Options{})
	m := &migration{t: t, source: source, cluster: cluster, flags: []string{"--source=" + source.Address()}}
	recordKey := protocol.NewIdentity(source.Address(), nil).Key()
	m.startProxy().Dial().MustDo("INCR", "count")
	m.runCutover()
	source.Kill()

	// A heartbeat gets TRYAGAIN while the keys of the roster are on two nodes.
	resharding, err := cluster.BeginSlotMigration(t.Context(), slots.Of([]byte(recordKey)), cluster.OtherPrimary(recordKey))
	require.NoError(t, err)
	require.NoError(t, resharding.MigrateKeys(t.Context(), recordKey+":roster"))
	require.EqualValues(t, 2, m.startProxy().Dial().MustDo("INCR", "count").Int)
	require.NoError(t, resharding.Finish(t.Context()))

	conn := harness.StartProxy(t, harness.ProxyOptions{Cluster: resharding.To.Address(), Flags: m.flags}).Dial()
	key := cluster.KeyOnPrimary(resharding.From, "count")
	conn.MustDo("INCR", key)
	resharding.To.Kill() // the only seed, which has the record
	requireServiceBeyondLease(conn, key)
}

func TestSourceServesWhileTheClusterStopsDuringAnArmedFence(t *testing.T) {
	skipUnlessAllCrashes(t)
	t.Parallel()
	source := harness.NewStandalone(t, localcluster.Options{Args: []string{"--rename-command", "ACL", ""}})
	m := addForwarder(&migration{t: t, source: source, cluster: harness.NewCluster(t, localcluster.Options{NodeTimeout: time.Minute})}, "stepped")
	conn := m.startProxy().Dial()
	conn.MustDo("SET", "count", "0")
	isStopped := make(chan struct{})
	m.trigger.Store(&stepTrigger{leaseCutoverSteps[1], func() {
		_ = m.cluster.Close()
		close(isStopped)
	}})
	m.startCutover()
	<-isStopped
	direct := m.dialSource()
	harness.WaitUntil(t, "the witness key to expire", func() bool { return direct.MustDo("EXISTS", m.store.Identity.Key()+":armed").Int == 0 })
	requireServiceBeyondLease(conn, "count")
}

func TestLeaseFenceHoldsNewProxyAndProvesTheCommit(t *testing.T) {
	skipUnlessAllCrashes(t)
	t.Parallel()
	m := newSteppedMigration(t, false)
	first := m.startProxy()
	first.Dial().MustDo("SET", "count", "1")
	isFenced, mayContinue := make(chan struct{}), make(chan struct{})
	m.trigger.Store(&stepTrigger{leaseCutoverSteps[3], func() {
		close(isFenced)
		<-mayContinue
	}})
	migrate := m.startCutover()
	<-isFenced
	conn := m.startProxy().Dial()
	conn.Send("INCR", "count")
	close(mayContinue)
	m.requireCommit(migrate)
	require.EqualValues(t, 2, conn.Read().Int)

	first.Kill()
	m.deleteInternalKeys()
	require.Equal(t, "2", m.startProxy().Dial().MustDo("GET", "count").Text)
}

func TestSuspendedProxyDoesNotUndoRollback(t *testing.T) {
	skipUnlessAllCrashes(t)
	t.Parallel()
	m := newSteppedMigration(t, true)
	running, suspended := m.startProxy(), m.startProxy()
	conn := suspended.Dial()
	conn.MustDo("SET", "count", "1")
	m.runSwitch("--cutover")
	conn.MustDo("INCR", "count")
	suspended.Signal(syscall.SIGSTOP)
	m.runSwitch("--rollback")
	running.Dial().MustDo("INCR", "count")
	running.Stop()
	m.deleteInternalKeys()
	conn.Send("INCR", "count")
	suspended.Signal(syscall.SIGCONT)
	require.EqualValues(t, 4, conn.Read().Int)
	require.Equal(t, "4", m.dialSource().MustDo("GET", "count").Text)
	harness.WaitUntil(t, "the record to be restored", func() bool { return m.readRecord().State != "" })
	require.Equal(t, protocol.StateRolledBack, m.readRecord().State)
}

func TestAbortEndsRollback(t *testing.T) {
	skipUnlessAllCrashes(t)
	t.Parallel()
	m := newSteppedMigration(t, true)
	proxy := m.startProxy()
	load := startWriteLoad(t, proxy)
	m.runSwitch("--cutover")
	rollback := m.runUntilStep("--rollback", rollbackSteps[2], func(*harness.Process) { m.startMigrate("--abort").Wait() })
	require.Equal(t, 1, rollback.Wait())
	require.Equal(t, protocol.StateCommitted, m.readRecord().State)
	require.True(t, strings.HasPrefix(m.dialSource().Do("GET", "plain0").Text, "NOPERM"))
	for _, mode := range []string{"--rollback", "--cutover", "--rollback"} {
		load.waitForProgress()
		m.runSwitch(mode)
	}
	require.EqualValues(t, 4, m.readRecord().Epoch)
	load.stopAndVerify(proxy.Dial())
}

func TestCutoverNamesProxyThatHasNotSwitched(t *testing.T) {
	skipUnlessAllCrashes(t)
	t.Parallel()
	m := newSteppedMigration(t, true)
	proxy := m.startProxy()
	conn := proxy.Dial()
	conn.MustDo("SET", "count", "1")
	members, err := m.store.ReadRoster(t.Context())
	require.NoError(t, err)
	migrate := m.runUntilStep("--cutover", aclCutoverSteps[1], func(*harness.Process) { proxy.Signal(syscall.SIGSTOP) })
	m.requireCommit(migrate)
	require.Contains(t, migrate.Stdout(), "have not switched: "+members[0].Name)
	proxy.Signal(syscall.SIGCONT)
	require.EqualValues(t, 2, conn.MustDo("INCR", "count").Int)
}

func TestRollbackRefusesProxyWithAnotherSpellingOfTheSource(t *testing.T) {
	m := newMigration(t)
	m.runCutover()
	_, port, _ := strings.Cut(m.source.Address(), ":")
	m.cluster.StartProxy("--source=localhost:"+port).Dial().MustDo("SET", "a", "1")
	harness.WaitUntil(t, "a refusal", func() bool {
		migrate := m.startMigrate("--rollback", "--dry-run")
		return migrate.Wait() == 1 && strings.Contains(migrate.Logs(), "would not follow this rollback")
	})
}

func TestOnceCopiesWritesMadeDuringTheVerification(t *testing.T) {
	t.Parallel()
	m := newSteppedMigration(t, true)
	source, dumpStep := m.source.Client(), leaseCutoverSteps[1]
	require.NoError(t, source.Set(t.Context(), "early", "1", 0).Err())
	verification := &stepTrigger{dumpStep, func() {
		m.streamMutex.Lock()
		time.AfterFunc(time.Second, m.streamMutex.Unlock)
		source.Set(t.Context(), "late", "1", 0)
	}}
	m.runUntilStep("--once", dumpStep, func(*harness.Process) { m.trigger.Store(verification) })
	require.Equal(t, "1", m.cluster.StartProxy(m.flags[1]).Dial().MustDo("GET", "late").Text)
}
