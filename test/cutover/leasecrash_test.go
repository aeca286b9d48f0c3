package cutover

import (
	"bytes"
	"context"
	"flag"
	"fmt"
	"io"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	protocol "github.com/slotwise/slotwise/internal/migrate/cutover"
	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/slots"
	"github.com/slotwise/slotwise/test/harness"
)

var runsAllCrashes = flag.Bool("all-crashes", false, "kill migrate and a proxy at every step of a cutover and a rollback, instead of a sample")

// switchStep is the moment at which the record has state, and the source is about to receive data that contains text.
type switchStep struct {
	name  string
	state protocol.State
	text  string
}

// fenceConnection is sent on each connection that reads or changes a fence.
const fenceConnection = "\r\nSETNAME\r\n$14\r\nslotwise-fence\r\n"

var (
	leaseCutoverSteps = []switchStep{
		{"before arming", protocol.StateCopying, ":armed\r\n$0\r\n"},
		{"while copying", protocol.StateCopying, "\r\nDUMP\r\n"},
		{"before the marker", protocol.StateFencing, `"committed":false`},
		{"before the commit", protocol.StateFencing, "\r\nCLIENT\r\n$4\r\nLIST\r\n"},
		{"after the commit", protocol.StateCommitted, fenceConnection},
	}
	aclCutoverSteps = []switchStep{
		{"while copying", protocol.StateCopying, "\r\nDUMP\r\n"},
		{"before the marker", protocol.StateFencing, "\r\n-@scripting\r\n"},
		{"before the commit", protocol.StateFencing, "\r\nCLIENT\r\n$4\r\nLIST\r\n"},
		{"after the commit", protocol.StateCommitted, fenceConnection},
	}
	rollbackSteps = []switchStep{
		{"after the claim", protocol.StateRollbackCopying, fenceConnection},
		{"while copying", protocol.StateRollbackCopying, "\r\nRESTORE\r\n"},
		{"before the commit", protocol.StateRollbackFencing, fenceConnection},
		{"after the commit", protocol.StateRolledBack, fenceConnection},
	}
)

// steppedMigration reaches its source through a TCP forwarder, which runs an action at a switchStep.
type steppedMigration struct {
	*migration
	store   *protocol.Store
	trigger atomic.Pointer[stepTrigger]
	// maxPause is the --max-pause of runUntilStep. The fence of a killed migrate lasts 2 s longer.
	maxPause time.Duration
	// streamMutex delays the source's replication stream while it is locked.
	streamMutex sync.Mutex
}

type stepTrigger struct {
	step   switchStep
	action func()
}

// newSteppedMigration returns a migration into a namespace on a pooled cluster. Without ACL, the source gets the lease fence.
func newSteppedMigration(t *testing.T, hasACL bool) *steppedMigration {
	cluster := harness.AcquirePooledCluster(t, 3, 0)
	var options localcluster.Options
	if !hasACL {
		options.Args = []string{"--rename-command", "ACL", ""}
	}
	return addForwarder(&migration{t: t, source: harness.NewStandalone(t, options), cluster: cluster}, "stepped")
}

// addForwarder replaces the flags of base with those for a new forwarder to its source, and for namespace unless that is empty.
func addForwarder(base *migration, namespace string) *steppedMigration {
	t := base.t
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	address := listener.Addr().String()
	var keyMapping *slots.Naming
	if base.flags = []string{"--source=" + address}; namespace != "" {
		base.flags = append(base.flags, "--namespace="+namespace)
		keyMapping, err = slots.NewNamespace(namespace)
		require.NoError(t, err)
	}
	m := &steppedMigration{
		migration: base, maxPause: 3 * time.Second,
		store: protocol.NewStore(redisclient.Config{Seeds: base.cluster.Addresses()}, protocol.NewIdentity(address, keyMapping)),
	}
	t.Cleanup(m.store.Close)
	go func() {
		for client, err := listener.Accept(); err == nil; client, err = listener.Accept() {
			go m.forwardToSource(client)
		}
	}()
	return m
}

func (m *steppedMigration) forwardToSource(client net.Conn) {
	defer client.Close()
	server, err := net.Dial("tcp", m.source.Address())
	if err != nil {
		return
	}
	var isStream atomic.Bool
	go func() {
		defer server.Close()
		_, _ = io.Copy(server, io.TeeReader(client, inspector(func(data []byte) {
			isStream.CompareAndSwap(false, bytes.Contains(data, []byte("\r\nPSYNC\r\n")))
			m.runTrigger(data)
		})))
	}()
	_, _ = io.Copy(client, io.TeeReader(server, inspector(func([]byte) {
		if isStream.Load() {
			m.streamMutex.Lock()
			defer m.streamMutex.Unlock()
		}
	})))
}

// inspector is an io.Writer that only looks at the data.
type inspector func(data []byte)

func (inspect inspector) Write(data []byte) (int, error) {
	inspect(data)
	return len(data), nil
}

// runTrigger runs the trigger's action if data, which is about to be sent to the source, marks its step.
func (m *steppedMigration) runTrigger(data []byte) {
	if trigger := m.trigger.Load(); trigger != nil && bytes.Contains(data, []byte(trigger.step.text)) {
		if record, _ := m.store.Read(m.t.Context()); record.State == trigger.step.state && m.trigger.CompareAndSwap(trigger, nil) {
			trigger.action()
		}
	}
}

// startMigrate logs the output of migrate if the test fails.
func (m *steppedMigration) startMigrate(flags ...string) *harness.Process {
	migrate := m.migration.startMigrate(flags...)
	m.t.Cleanup(func() {
		if m.t.Failed() {
			m.t.Logf("output of migrate %v:\n%s", flags, migrate.Stdout())
		}
	})
	return migrate
}

func (m *steppedMigration) readRecord() protocol.Record {
	record, err := m.store.Read(m.t.Context())
	require.NoError(m.t, err)
	return record
}

// runSwitch runs migrate with mode, which is --cutover or --rollback, and requires that it succeeds.
func (m *steppedMigration) runSwitch(mode string) string {
	m.t.Helper()
	migrate := m.startMigrate(mode, "--max-pause=5s")
	require.Zero(m.t, migrate.Wait(), migrate.Stdout()+migrate.Logs())
	return migrate.Stdout()
}

// runUntilStep runs migrate with mode, calls action at step, and waits for migrate to exit.
func (m *steppedMigration) runUntilStep(mode string, step switchStep, action func(migrate *harness.Process)) *harness.Process {
	m.t.Helper()
	started := make(chan *harness.Process, 1)
	m.trigger.Store(&stepTrigger{step, func() { action(<-started) }})
	migrate := m.startMigrate(mode, "--max-pause="+m.maxPause.String())
	started <- migrate
	migrate.Wait()
	require.Nil(m.t, m.trigger.Load(), "the step was not reached: %s", migrate.Stdout()+migrate.Logs())
	return migrate
}

// killMigrateAfterFence starts a cutover, and kills migrate once it has raised the ACL fence. At least one client must be
// blocked on the source, or migrate sends no CLIENT UNBLOCK.
func (m *steppedMigration) killMigrateAfterFence() {
	m.t.Helper()
	step := switchStep{state: protocol.StateFencing, text: "\r\nERROR\r\n"}
	migrate := m.runUntilStep("--cutover", step, (*harness.Process).Kill)
	require.Equal(m.t, -1, migrate.Wait(), migrate.Stdout()+migrate.Logs())
}

// startCounter increments a key through proxy until the connection fails. The returned function ends that, and requires that
// reader finds each acknowledged increment, and at most one more.
func startCounter(t *testing.T, proxy *harness.Proxy) (verify func(reader *harness.Conn)) {
	conn, isStopped := proxy.Dial(), atomic.Bool{}
	acknowledgedCount, done := conn.MustDo("INCR", "counter").Int, make(chan error, 1)
	go func() {
		defer close(done)
		for !isStopped.Load() {
			reply, err := conn.TryDo("INCR", "counter")
			if err != nil || reply.IsError() {
				return
			}
			if acknowledgedCount++; reply.Int != acknowledgedCount {
				done <- fmt.Errorf("increment %d returned %d", acknowledgedCount, reply.Int)
				return
			}
			_ = redisclient.Sleep(t.Context(), 10*time.Millisecond)
		}
	}()
	return func(reader *harness.Conn) {
		t.Helper()
		isStopped.Store(true)
		require.NoError(t, <-done)
		require.Contains(t, []int64{acknowledgedCount, acknowledgedCount + 1}, reader.MustDo("INCRBY", "counter", "0").Int)
	}
}

// resumeAfterCommit resumes proxy once it has timed out of the roster and migrate has committed. Otherwise migrate would wait
// for it until SwitchTimeout.
func resumeAfterCommit(ctx context.Context, proxy *harness.Proxy, migrate *harness.Process) {
	for delay := protocol.MemberTimeout; redisclient.Sleep(ctx, delay) == nil; delay = 100 * time.Millisecond {
		if strings.Contains(migrate.Stdout(), "Writes paused for") {
			_ = proxy.Process.Process.Signal(syscall.SIGCONT)
			return
		}
	}
}

// testCrash interrupts a switch at step with fault, and requires that it can be completed without losing or repeating a write.
func testCrash(t *testing.T, m *steppedMigration, mode string, step switchStep, fault string) {
	survivor, victim := m.startProxy(), m.startRestrictedProxy()
	load, verifyCounter := startWriteLoad(t, survivor), startCounter(t, victim)
	expectedEpoch := uint64(1)
	if mode == "--rollback" {
		m.runSwitch("--cutover")
		expectedEpoch++
	}
	migrate := m.runUntilStep(mode, step, func(migrate *harness.Process) {
		switch fault {
		case "kill migrate":
			migrate.Kill()
		case "kill proxy":
			victim.Kill()
		case "suspend proxy":
			victim.Signal(syscall.SIGSTOP)
			go resumeAfterCommit(t.Context(), victim, migrate)
		}
	})
	if fault == "suspend proxy" {
		victim.Signal(syscall.SIGCONT)
	}
	if fault != "kill migrate" {
		require.Zero(t, migrate.Wait(), migrate.Stdout()+migrate.Logs())
	}
	load.waitForProgress()
	if m.readRecord().Epoch < expectedEpoch {
		m.runSwitch(mode)
	}
	require.Equal(t, expectedEpoch, m.readRecord().Epoch)
	reader := survivor.Dial()
	load.stopAndVerify(reader)
	verifyCounter(reader)
	if fault != "kill proxy" {
		require.Equal(t, reader.MustDo("GET", "counter").Text, victim.Dial().MustDo("GET", "counter").Text)
	}
	reader.MustDo("SET", "side", "current")
	require.Equal(t, mode == "--rollback", m.dialSource().Do("GET", "side").Text == "current")
}

func TestSwitchSurvivesCrashAtEachStep(t *testing.T) {
	t.Parallel()
	sample := map[string]bool{
		"lease cutover/suspend proxy before the marker": true,
		"ACL rollback/kill migrate after the commit":    true,
	}
	for _, kind := range []struct {
		name, mode string
		hasACL     bool
		steps      []switchStep
	}{
		{"ACL cutover", "--cutover", true, aclCutoverSteps},
		{"lease cutover", "--cutover", false, leaseCutoverSteps},
		{"lease rollback", "--rollback", false, rollbackSteps},
		{"ACL rollback", "--rollback", true, rollbackSteps},
	} {
		for _, step := range kind.steps {
			for _, fault := range []string{"kill migrate", "kill proxy", "suspend proxy"} {
				if name := kind.name + "/" + fault + " " + step.name; *runsAllCrashes || sample[name] {
					t.Run(name, func(t *testing.T) {
						t.Parallel()
						testCrash(t, newSteppedMigration(t, kind.hasACL), kind.mode, step, fault)
					})
				}
			}
		}
	}
}

func TestSourceCanStopAsSoonAsCutoverExits(t *testing.T) {
	m := newMigration(t)
	first, second := m.startProxy(), m.startRestrictedProxy()
	load, migrate := startWriteLoad(t, first, second), m.startCutover()
	m.requireCommit(migrate)
	m.source.Kill()
	require.Contains(t, migrate.Stdout(), "Every proxy has switched.")
	require.NotContains(t, migrate.Stdout(), "does not report")
	load.stopAndVerify(first.Dial())
}
