// Package cutover tests proxies and their clients through a migration from a standalone server to a cluster, with the
// commands that an operator runs.
package cutover

import (
	"flag"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/internal/recordstore"
	"github.com/slotwise/slotwise/test/harness"
)

func TestMain(m *testing.M) {
	// The parallel tests mostly wait for clusters to form and leases to expire. -parallel overrides this default.
	_ = flag.Set("test.parallel", strconv.Itoa(max(4, runtime.GOMAXPROCS(0))))
	harness.Main(m)
}

const namespaceFlag = "--namespace=shop"

// migration is a source server, a destination cluster, and the flags that `serve` and `migrate` share.
type migration struct {
	t       *testing.T
	source  *localcluster.Node
	cluster *harness.Cluster
	flags   []string
}

// newMigration makes t parallel, and returns a migration to a pooled cluster of three primaries with a replica each.
func newMigration(t *testing.T, flags ...string) *migration {
	t.Parallel()
	source := harness.NewSource(t, localcluster.Options{})
	return &migration{t, source, acquireCluster(t), append(flags, "--source="+source.Address())}
}

// newPooledMigration returns a migration to a pooled cluster without replicas.
func newPooledMigration(t *testing.T, primaryCount int, flags ...string) *migration {
	source := harness.NewStandalone(t, localcluster.Options{})
	return &migration{t, source, harness.AcquirePooledCluster(t, primaryCount, 0), append(flags, "--source="+source.Address())}
}

// acquireCluster returns a pooled cluster of three primaries with a replica each.
func acquireCluster(t *testing.T) *harness.Cluster { return harness.AcquirePooledCluster(t, 3, 1) }

// forEachMapping runs test in two subtests: without key mapping, and with a namespace.
func forEachMapping(t *testing.T, test func(*testing.T, *migration)) {
	t.Parallel()
	t.Run("plain", func(t *testing.T) { test(t, newMigration(t)) })
	t.Run("namespace", func(t *testing.T) { test(t, newMigration(t, namespaceFlag)) })
}

func (m *migration) startProxy(flags ...string) *harness.Proxy {
	return m.cluster.StartProxy(slices.Concat(m.flags, flags)...)
}

// releasedControlRules are what the control user of a proxy with --source needed in the release that has no roster.
const releasedControlRules = "~* +ping +info +command +cluster|shards +cluster|nodes +script|exists +script|load +function|list " +
	"+function|load +function|delete +exists +getrange +smembers +client|unblock +asking " +
	"+eval +time +get +set +wait +sadd +hget +hkeys +hlen +hsetnx +hincrby"

// startRestrictedProxy is startProxy with a control user that has only releasedControlRules.
func (m *migration) startRestrictedProxy() *harness.Proxy {
	m.cluster.MustDoOnAllNodes(harness.MakeSetUserCommand("released", releasedControlRules)...)
	return harness.StartProxy(m.t, harness.ProxyOptions{
		Cluster: "redis://released:" + harness.UserPassword + "@" + m.cluster.Addresses()[0], Flags: m.flags,
	})
}

// dialSource connects directly to the source server, bypassing the proxies.
func (m *migration) dialSource() *harness.Conn { return harness.Dial(m.t, m.source.Address()) }

// startMigrate allows the causes that follow from dialSource, and from a test that starts its proxies later.
func (m *migration) startMigrate(flags ...string) *harness.Process {
	arguments := []string{"migrate", "--cluster", m.cluster.Seeds(), "--allow=no-proxy", "--allow=direct-clients"}
	return harness.Start(m.t, nil, slices.Concat(arguments, m.flags, flags)...)
}

// startCutover starts `migrate --cutover` with the largest --max-pause, which a loaded machine may need.
func (m *migration) startCutover() *harness.Process {
	return m.startMigrate("--cutover", "--max-pause=5s")
}

func (m *migration) runCutover() {
	m.t.Helper()
	m.requireCommit(m.startCutover())
}

// requireCommit waits for the migrate process to exit, and requires that it committed the cutover.
func (m *migration) requireCommit(migrate *harness.Process) {
	m.t.Helper()
	require.Zero(m.t, migrate.Wait(), migrate.Stdout()+migrate.Logs())
	require.Contains(m.t, migrate.Stdout(), "Committed.")
}

// waitForBlockedClients waits until the source reports count blocked clients.
func (m *migration) waitForBlockedClients(count string) {
	m.t.Helper()
	direct := m.dialSource()
	harness.WaitUntil(m.t, "clients to block on the source", func() bool {
		return strings.Contains(direct.MustDo("INFO", "clients").Text, "blocked_clients:"+count+"\r")
	})
}

// listInternalKeys returns the keys in which the migration stores its own state in the cluster.
func (m *migration) listInternalKeys() (keys []string) {
	for _, shard := range m.cluster.Shards() {
		keys = append(keys, harness.Dial(m.t, shard.Address()).MustDo("KEYS", recordstore.MigrationPrefix+"*").Strings()...)
	}
	return keys
}

func (m *migration) deleteInternalKeys() {
	for _, key := range m.listInternalKeys() {
		harness.Dial(m.t, m.cluster.PrimaryOf(key).Address()).MustDo("DEL", key)
	}
}

// runPipeline sends lines as inline commands in one write, and returns their replies.
func runPipeline(conn *harness.Conn, lines ...string) []string {
	sendPipeline(conn, lines...)
	return harness.FormatReplies(conn.ReadN(len(lines)))
}

// sendPipeline sends lines as inline commands in one write, without reading their replies.
func sendPipeline(conn *harness.Conn, lines ...string) {
	conn.Write(strings.Join(lines, "\r\n") + "\r\n")
}
