package cutover

import (
	"flag"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/test/harness"
)

const (
	masterName       = "main"
	sentinelPassword = "sentinel-secret"
)

var testsAllSourceSteps = flag.Bool("all-source-steps", false, "also fail a source over during the fence and before a rollback, and roll back one database")

// sentinelDeployment is a primary with two replicas, and the Sentinels that monitor them.
type sentinelDeployment struct {
	t                 *testing.T
	nodes             []*localcluster.Node
	sentinelAddresses []string
}

func startSentinelDeployment(t *testing.T) *sentinelDeployment {
	d := &sentinelDeployment{t: t}
	for range 3 {
		d.nodes = append(d.nodes, harness.NewSource(t, localcluster.Options{Args: []string{"--repl-diskless-sync-delay", "0"}}))
	}
	host, port, _ := net.SplitHostPort(d.nodes[0].Address())
	for _, replica := range d.nodes[1:] {
		harness.Dial(t, replica.Address()).MustDo("REPLICAOF", host, port)
	}
	for range 2 {
		d.sentinelAddresses = append(d.sentinelAddresses, startSentinel(t, host, port))
	}
	d.waitForReplicas(d.nodes[0], 2)
	return d
}

// startSentinel returns the address of a new Sentinel that monitors the primary at host and port. It fails over only on
// request, whatever the machine's load.
func startSentinel(t *testing.T, host, port string, extraSettings ...string) string {
	server, err := localcluster.FindServer()
	require.NoError(t, err)
	address, directory := harness.ReserveAddress(t), t.TempDir()
	ownHost, ownPort, _ := net.SplitHostPort(address)
	configPath, logPath := filepath.Join(directory, "sentinel.conf"), filepath.Join(directory, "sentinel.log")
	settings := fmt.Sprintf("bind %s\nport %s\nlogfile %q\nrequirepass %s\nsentinel monitor %s %s %s 1\nsentinel down-after-milliseconds %[5]s 600000\n",
		ownHost, ownPort, logPath, sentinelPassword, masterName, host, port)
	require.NoError(t, os.WriteFile(configPath, []byte(settings+strings.Join(extraSettings, "\n")), 0o600))
	process := exec.CommandContext(t.Context(), server, configPath, "--sentinel")
	process.Dir = directory
	require.NoError(t, process.Start())
	t.Cleanup(func() {
		_ = process.Wait()
		if log, _ := os.ReadFile(logPath); t.Failed() {
			t.Logf("log of the Sentinel %s:\n%s", address, log)
		}
	})
	harness.WaitUntil(t, "the Sentinel to start", func() bool {
		log, _ := os.ReadFile(logPath)
		return strings.Contains(string(log), "+monitor")
	})
	dialSentinel(t, address).MustDo("SENTINEL", "DEBUG", "tilt-trigger", "600000", "info-period", "200", "publish-period", "200")
	return address
}

func dialSentinel(t *testing.T, address string) *harness.Conn {
	conn := harness.Dial(t, address)
	conn.MustDo("AUTH", sentinelPassword)
	return conn
}

// formatSourceFlag returns --source with the Sentinels in the order of the two indexes.
func (d *sentinelDeployment) formatSourceFlag(firstIndex, secondIndex int) string {
	return fmt.Sprintf("--source=redis://:%s@%s?master_name=%s&addr=%s",
		sentinelPassword, d.sentinelAddresses[firstIndex], masterName, d.sentinelAddresses[secondIndex])
}

// getPrimary returns the node that the Sentinel with index announces.
func (d *sentinelDeployment) getPrimary(index int) *localcluster.Node {
	conn := dialSentinel(d.t, d.sentinelAddresses[index])
	defer conn.Close()
	parts := conn.MustDo("SENTINEL", "GET-MASTER-ADDR-BY-NAME", masterName).Strings()
	return d.nodes[slices.IndexFunc(d.nodes, func(node *localcluster.Node) bool { return node.Address() == net.JoinHostPort(parts[0], parts[1]) })]
}

// waitForReplicas waits until count replicas have all earlier writes of primary, and the first Sentinel knows that they are linked.
func (d *sentinelDeployment) waitForReplicas(primary *localcluster.Node, count int) {
	readOffset := func(node *localcluster.Node) (offset int64) {
		info, _ := node.Info(d.t.Context(), "replication")
		if node == primary || info["master_link_status"] == "up" && info["master_port"] == fmt.Sprint(primary.Port()) {
			_, _ = fmt.Sscan(info["master_repl_offset"], &offset)
			return offset
		}
		return -1
	}
	primaryOffset, sentinel := readOffset(primary), dialSentinel(d.t, d.sentinelAddresses[0])
	harness.WaitUntil(d.t, "the replicas to catch up", func() bool {
		syncedCount, linkedCount := 0, 0
		for _, node := range d.nodes {
			if node != primary && node.Running() && readOffset(node) >= primaryOffset {
				syncedCount++
			}
		}
		for _, replica := range sentinel.MustDo("SENTINEL", "REPLICAS", masterName).Elements {
			if fields := strings.Join(replica.Strings(), " "); strings.Contains(fields, " flags slave ") && strings.Contains(fields, " master-link-status ok ") {
				linkedCount++
			}
		}
		return syncedCount == count && linkedCount == count
	})
}

// failOver has the first Sentinel promote a replica, and returns it once both Sentinels announce it and the other running
// nodes replicate it.
func (d *sentinelDeployment) failOver() (primary *localcluster.Node) {
	oldPrimary, sentinel := d.getPrimary(0), dialSentinel(d.t, d.sentinelAddresses[0])
	harness.WaitUntil(d.t, "the Sentinel to promote a replica", func() bool {
		if primary = d.getPrimary(0); primary == oldPrimary {
			sentinel.Do("SENTINEL", "FAILOVER", masterName) // rejected while one is in progress, or no replica qualifies yet
		}
		return primary != oldPrimary && d.getPrimary(1) == primary
	})
	d.waitForReplicas(primary, len(slices.DeleteFunc(slices.Clone(d.nodes), func(node *localcluster.Node) bool { return !node.Running() }))-1)
	return primary
}

// requireNoWritableNode requires that each running node denies writes by its ACL, if it has one, and accepts Sentinel's messages.
func (d *sentinelDeployment) requireNoWritableNode() {
	for _, node := range d.nodes {
		if node.Running() && node.Version().Major >= 6 {
			conn := harness.Dial(d.t, node.Address())
			require.Contains(d.t, conn.Do("SET", "late", "1").Raw, "NOPERM", node.Address())
			require.Contains(d.t, conn.Do("PUBLISH", "events", "1").Raw, "NOPERM", node.Address())
			conn.MustDo("SUBSCRIBE", "__sentinel__:hello")
			require.Contains(d.t, conn.Read().Raw, masterName, "a Sentinel's hello message")
		}
	}
}

func TestCutoverFollowsSentinelFailovers(t *testing.T) {
	t.Parallel()
	d := startSentinelDeployment(t)
	cluster := harness.NewCluster(t, localcluster.Options{Primaries: 2, NodeTimeout: time.Minute})
	m := &migration{t: t, cluster: cluster, flags: []string{namespaceFlag, d.formatSourceFlag(0, 1)}}
	first, second := m.startProxy(), m.cluster.StartProxy(namespaceFlag, d.formatSourceFlag(1, 0))
	subscriber, idle := first.Dial(), second.Dial()
	subscriber.MustDo("SUBSCRIBE", "events")
	runPipeline(idle, "SELECT 3", "SET idle 1", "CLIENT SETNAME idle", "WATCH idle")
	load := startDatabaseLoad(t, 0, first, second)

	// The load pauses, because asynchronous replication can lose the last writes of any failover.
	load.stopAndVerify(first.Dial())
	follower := m.startMigrate()
	waitForCopy := func(count int) {
		t.Helper()
		harness.WaitUntil(t, "migrate to complete a copy", func() bool { return strings.Count(follower.Stdout(), "Following changes") == count })
	}
	waitForCopy(1)
	d.waitForReplicas(d.nodes[0], 2)
	primary := d.failOver()
	waitForCopy(2)
	load.resumeWriters()
	require.Equal(t, []string{"$1\r\n1\r\n", "$4\r\nidle\r\n"}, []string{idle.Do("GET", "idle").Raw, idle.Do("CLIENT", "GETNAME").Raw})
	idle.MustDo("MULTI")
	require.Equal(t, "*-1\r\n", idle.Do("EXEC").Raw, "the new primary has not watched the key")
	publisher := second.Dial()
	harness.WaitUntil(t, "the subscriber to reconnect", func() bool { return publisher.MustDo("PUBLISH", "events", "hello").Raw == ":1\r\n" })
	require.Equal(t, []string{"message", "events", "hello"}, subscriber.Read().Strings())

	load.stopAndVerify(first.Dial())
	d.waitForReplicas(primary, 2)
	blocked := first.Dial()
	sendPipeline(blocked, "BLPOP queue 0")
	harness.WaitUntil(t, "the client to block", func() bool {
		info, _ := primary.Info(t.Context(), "clients")
		return info["blocked_clients"] == "1"
	})
	crashed := primary
	crashed.Kill()
	require.Contains(t, blocked.Read().Raw, "ERR outcome unknown")
	primary = d.failOver()
	waitForCopy(3)
	follower.Stop()
	load.resumeWriters()
	m.requireCommit(m.startGatedSwitch("--cutover"))
	load.waitForProgress()
	d.requireNoWritableNode()
	if !*testsAllSourceSteps {
		load.stopAndVerify(second.Dial())
		return
	}

	require.NoError(t, crashed.Restart(t.Context(), localcluster.RestartOptions{}))
	d.waitForReplicas(primary, 2)
	harness.WaitUntil(t, "a proxy to fence the restarted server", func() bool {
		return crashed.Version().Major < 6 || strings.HasPrefix(fmt.Sprint(crashed.Client().Get(t.Context(), "plain0").Err()), "NOPERM")
	})
	primary = d.failOver()
	d.requireNoWritableNode()
	rollback := m.startGatedSwitch("--rollback")
	require.Zero(t, rollback.Wait(), rollback.Stdout()+rollback.Logs())
	load.stopAndVerify(harness.Dial(t, primary.Address()))
	for _, node := range d.nodes {
		harness.Dial(t, node.Address()).MustDo("GET", "plain0")
	}
}

func TestSentinelFailoverDuringFenceAbortsAttempt(t *testing.T) {
	if !*testsAllSourceSteps {
		t.Skip("needs -all-source-steps")
	}
	d := startSentinelDeployment(t)
	m := &migration{t: t, cluster: acquireCluster(t), flags: []string{d.formatSourceFlag(0, 1)}}
	first, second := m.startProxy(), m.startProxy()
	load := startDatabaseLoad(t, 0, first, second)
	// The drain waits for this replica, which keeps the fence up for long enough to observe it.
	replica := harness.Dial(t, m.cluster.ReplicaOf("plain0").Address())
	replica.MustDo("CLIENT", "PAUSE", "120000", "WRITE")
	migrate := m.startGatedSwitch("--cutover")
	isFenced := func() bool {
		return d.nodes[2].Client().Do(t.Context(), "ACL", "GETUSER", "slotwise-fence").Err() == nil
	}
	require.Eventually(t, isFenced, 2*time.Minute, 10*time.Millisecond, "before the fence, migrate waits for the replica up to 20 times")
	migrate.Signal(syscall.SIGSTOP)
	replica.MustDo("CLIENT", "UNPAUSE")
	d.failOver()
	migrate.Signal(syscall.SIGCONT)

	t.Cleanup(func() { t.Log(migrate.Stdout()) })
	hasEnded := func() bool { return strings.Contains(migrate.Stdout(), "Committed.") || migrate.Logs() != "" }
	require.Eventually(t, hasEnded, 2*time.Minute, 10*time.Millisecond, "migrate aborts the attempt, and copies everything again")
	m.requireCommit(migrate)
	require.Contains(t, migrate.Stdout(), "the source has failed over")
	d.requireNoWritableNode()
	load.stopAndVerify(second.Dial())
}

func TestSentinelWithOwnUserAndTLS(t *testing.T) {
	t.Parallel()
	files := harness.NewTLSFiles(t)
	source := harness.NewStandalone(t, localcluster.Options{TLS: files, Password: "source-secret"})
	host, port, _ := net.SplitHostPort(source.Address())
	tlsAddress := harness.ReserveAddress(t)
	_, tlsPort, _ := net.SplitHostPort(tlsAddress)
	plainAddress := startSentinel(t, host, port, "sentinel auth-pass "+masterName+" source-secret",
		"user reader on >reader-secret +sentinel|master +sentinel|get-master-addr-by-name +sentinel|replicas",
		"tls-port "+tlsPort, "tls-replication yes", "tls-auth-clients no",
		"tls-cert-file "+files.Certificate, "tls-key-file "+files.Key, "tls-ca-cert-file "+files.CA)
	passwordFile := filepath.Join(t.TempDir(), "password")
	require.NoError(t, os.WriteFile(passwordFile, []byte("reader-secret\n"), 0o600))
	formatFlags := func(address, options string) []string {
		return []string{
			"--source=rediss://reader@" + address + "?password=source-secret&" + options,
			"--source-ca", files.CA, "--source-sentinel-password-file", passwordFile,
		}
	}
	m := &migration{t: t, cluster: acquireCluster(t), flags: formatFlags(tlsAddress, "master_name="+masterName)}
	conn := m.startProxy("--lend-credentials").Dial()
	conn.MustDo("SET", "stock", "1")
	require.Equal(t, "1", source.Client().Get(t.Context(), "stock").Val())
	migrate := m.startMigrate("--once")
	require.Zero(t, migrate.Wait(), migrate.Stdout()+migrate.Logs())

	runCheck := func(options string) harness.Result {
		return harness.Run(t, append([]string{"check", "--duration=1ms", "--allow-unknown"}, formatFlags(plainAddress, options+"&sentinel_tls=false")...)...)
	}
	require.Contains(t, runCheck("master_name="+masterName).Stderr, "Watching sentinel:"+masterName)
	require.Contains(t, runCheck("master_name=other").Stderr, `no Sentinel reports the master "other"`)
}
