package pipeline_test

import (
	"fmt"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/test/harness"
)

// serverOptions keep a loaded machine from causing a failover or a BUSY reply.
var serverOptions = localcluster.Options{
	Primaries:   shardCount,
	NodeTimeout: time.Minute,
	Args: []string{
		"--busy-reply-threshold", "60000", "--cluster-require-full-coverage", "no",
	},
}

// target is a proxy with its cluster, or a standalone server.
type target struct {
	keyMapping
	address string
	// nodes are the servers that hold the data.
	nodes []*localcluster.Node
	// cluster is nil for a standalone server.
	cluster   *harness.Cluster
	startTime time.Time
	// oracle is a standalone server that uses the same client key names.
	oracle *target
}

// deployment is a cluster that is configured for one key mapping.
type deployment struct {
	mapping keyMapping
	cluster *harness.Cluster
	flags   []string
	oracle  *target
}

// forEachMapping runs test in parallel subtests, each with its own cluster.
func forEachMapping(t *testing.T, test func(*testing.T, *deployment)) {
	for _, mapping := range keyMappings {
		t.Run(mapping.name, func(t *testing.T) {
			t.Parallel()
			cluster := harness.NewCluster(t, serverOptions)
			test(t, &deployment{mapping, cluster, mapping.configure(cluster), startStandalone(t, mapping)})
		})
	}
}

func (d *deployment) startProxy(t *testing.T) *target {
	proxy := harness.StartProxy(t, harness.ProxyOptions{Cluster: d.cluster.Seeds(), Flags: d.flags})
	return &target{
		keyMapping: d.mapping, address: proxy.Address, nodes: d.cluster.Nodes(),
		cluster: d.cluster, startTime: time.Now(), oracle: d.oracle,
	}
}

func startStandalone(t *testing.T, mapping keyMapping) *target {
	node := harness.NewStandalone(t, serverOptions)
	return &target{keyMapping: mapping, address: node.Address(), nodes: []*localcluster.Node{node}}
}

// waitUntilSteady waits until the end of the second after its first topology, in which a proxy
// pipelines conservatively. Clients cannot observe that state, so the condition is the proxy's age.
func (s *target) waitUntilSteady(t *testing.T) {
	harness.WaitUntil(t, "the proxy to be 1.5 s old", func() bool { return time.Since(s.startTime) > 1500*time.Millisecond })
}

func (s *target) dialClient(t *testing.T) *harness.Conn { return harness.Dial(t, s.address) }

// resetKeyspace deletes all keys, after the clients of earlier tests have stopped blocking.
func (s *target) resetKeyspace(t *testing.T) {
	t.Helper()
	s.waitForBlockedClients(t, 0)
	conn := s.dialClient(t)
	defer conn.Close()
	conn.MustDo("FLUSHALL")
}

// getNodeKey returns the name that the nodes, and so their ACLs, have for a client key.
func (s *target) getNodeKey(group int, name string) string {
	if s.cluster == nil {
		return s.makeKey(group, name)
	}
	return s.makeStoredKey(group, name)
}

// getNode returns the server that holds the keys of a group.
func (s *target) getNode(group int) *localcluster.Node {
	if s.cluster == nil {
		return s.nodes[0]
	}
	return s.cluster.PrimaryOf(s.makeStoredKey(group, ""))
}

// runOnNodes runs a command on every node, bypassing the proxy.
func (s *target) runOnNodes(t *testing.T, command ...string) {
	t.Helper()
	for _, node := range s.nodes {
		conn := harness.Dial(t, node.Address())
		conn.MustDo(command...)
		conn.Close()
	}
}

// setConfig changes a setting on every node until the test ends.
func (s *target) setConfig(t *testing.T, name, value string) {
	t.Helper()
	for _, node := range s.nodes {
		conn := harness.Dial(t, node.Address())
		previous := conn.MustDo("CONFIG", "GET", name).Elements[1].Text
		conn.MustDo("CONFIG", "SET", name, value)
		t.Cleanup(func() { conn.MustDo("CONFIG", "SET", name, previous) })
	}
}

// stallNodes makes every node unresponsive for the next 400 ms, and returns at once.
func (s *target) stallNodes(t *testing.T) {
	t.Helper()
	for _, node := range s.nodes {
		conn := harness.Dial(t, node.Address())
		conn.MustDo("PING")
		conn.Send("DEBUG", "SLEEP", "0.4")
		t.Cleanup(func() { require.Equal(t, "OK", conn.Read().String()) })
	}
}

// countBlockedClients includes the connections that CLIENT PAUSE has suspended.
func countBlockedClients(t *testing.T, nodes ...*localcluster.Node) (total int) {
	t.Helper()
	for _, node := range nodes {
		info, err := node.Info(t.Context(), "clients")
		require.NoError(t, err)
		count, err := strconv.Atoi(info["blocked_clients"])
		require.NoError(t, err)
		total += count
	}
	return total
}

func (s *target) waitForBlockedClients(t *testing.T, expected int) {
	t.Helper()
	harness.WaitUntil(t, fmt.Sprint(expected, " blocked clients"), func() bool { return countBlockedClients(t, s.nodes...) == expected })
}

// startBlockedClient sends a blocking command on a new connection, and returns
// once it has blocked, so that successive clients queue in a known order.
func (s *target) startBlockedClient(t *testing.T, command ...string) *harness.Conn {
	t.Helper()
	count, conn := countBlockedClients(t, s.nodes...), s.dialClient(t)
	conn.Send(command...)
	s.waitForBlockedClients(t, count+1)
	return conn
}
