package cluster_test

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/cluster"
	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/scripts"
	"github.com/slotwise/slotwise/test/harness"
)

func TestTopologyTracksClusterChanges(t *testing.T) {
	t.Parallel()
	servers := startCluster(t, localcluster.Options{Replicas: 1, Args: []string{"--busy-reply-threshold", "20"}})
	ctx, nodes := t.Context(), servers.Nodes()
	registry, err := scripts.NewRegistry(scripts.Options{})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, registry.Close()) })
	script := registry.Prepare([]byte("return 7"))
	require.NoError(t, registry.RegisterLoaded(script))
	hasScript := func(node *localcluster.Node) bool {
		return slices.Equal(node.Client().ScriptExists(ctx, string(script.Original.SHA)).Val(), []bool{true})
	}

	plane, _ := startControlPlane(t, cluster.Options{
		Seeds:   []string{fmt.Sprint("localhost:", nodes[0].Port())},
		Scripts: registry, Interval: 50 * time.Millisecond,
	})
	waitUntilReady(t, plane)
	first := plane.Topology()
	require.Len(t, first.Shards, 3)
	for i, shard := range first.Shards {
		assert.Equal(t, nodes[i].ID(), shard.Primary.ID)
		assert.Equal(t, nodes[i].Address(), shard.Primary.Address)
		require.Len(t, shard.Replicas, 1)
	}
	waitUntil(t, "the servers' commands", func() bool { return plane.Topology().Commands != commands.Builtin() })
	for _, node := range nodes {
		waitUntil(t, "script replicated", func() bool { return hasScript(node) })
	}

	t.Run("a busy node keeps readiness and the version", func(t *testing.T) {
		version := plane.Topology().Version
		evalResult := make(chan error)
		go func() { evalResult <- nodes[1].Client().Eval(ctx, "while true do end", nil).Err() }()
		waitUntil(t, "busy", func() bool { return plane.Topology().Shards[1].Primary.Busy })
		assert.NoError(t, plane.Ready())
		require.NoError(t, nodes[1].Client().ScriptKill(ctx).Err())
		require.Error(t, <-evalResult)
		waitUntil(t, "not busy", func() bool { return !plane.Topology().Shards[1].Primary.Busy })
		assert.Equal(t, version, plane.Topology().Version)
	})

	t.Run("failover changes the version and not the layout", func(t *testing.T) {
		promoted, err := servers.Failover(ctx, nodes[0])
		require.NoError(t, err)
		waitUntil(t, "promoted", func() bool { return plane.Topology().Shards[0].Primary.ID == promoted.ID() })
		assert.Greater(t, plane.Topology().Version, first.Version)
		assert.Equal(t, first.Layout, plane.Topology().Layout)
	})

	t.Run("the seed returns as a replica on a new port and gets its scripts", func(t *testing.T) {
		require.NoError(t, nodes[0].Restart(ctx, localcluster.RestartOptions{NewPort: true}))
		waitUntil(t, "new address", func() bool {
			replicas := plane.Topology().Shards[0].Replicas
			return len(replicas) == 1 && replicas[0].Address == nodes[0].Address() && replicas[0].RunID != first.Shards[0].Primary.RunID
		})
		waitUntil(t, "script replicated", func() bool { return hasScript(nodes[0]) })
	})

	t.Run("a slot migration changes the layout", func(t *testing.T) {
		require.NoError(t, servers.WaitForConvergence(ctx))
		require.NoError(t, servers.MigrateSlot(ctx, 0, nodes[2]))
		waitUntil(t, "slot migrated", func() bool { return plane.Topology().Shards[0].Primary.ID == nodes[2].ID() })
		assert.NotEqual(t, first.Layout, plane.Topology().Layout)
	})
}

func TestClusterStartsLateAndStops(t *testing.T) {
	t.Parallel()
	servers := startCluster(t, localcluster.Options{Primaries: 1})
	ctx, node := t.Context(), servers.Nodes()[0]
	node.Kill()
	plane, stop := startControlPlane(t, cluster.Options{Seeds: servers.Addresses(), Interval: 50 * time.Millisecond})
	waitUntil(t, "a refresh error", func() bool { return plane.LastError() != nil })
	assert.ErrorContains(t, plane.Ready(), "connection refused")
	assert.Nil(t, plane.Topology())
	reconcileLibraries(plane)

	require.NoError(t, node.Restart(ctx, localcluster.RestartOptions{}))
	waitUntilReady(t, plane)
	assert.NoError(t, plane.LastError())
	node.Kill()
	waitUntil(t, "not ready", func() bool { return plane.Ready() != nil })
	stop()
	reconcileLibraries(plane)
}

func TestCredentialsAndPermissions(t *testing.T) {
	t.Parallel()
	servers := startCluster(t, localcluster.Options{Primaries: 1, Password: "right-secret"})
	require.NoError(t, servers.RunOnAllNodes(t.Context(), "ACL", "SETUSER", "minimal", "on", ">minimal-secret", "+cluster|nodes"))
	var credentials atomic.Pointer[redisclient.Credentials]
	credentials.Store(&redisclient.Credentials{Password: "wrong-secret"})
	plane, _ := startControlPlane(t, cluster.Options{
		Seeds:       servers.Addresses(),
		Credentials: func() redisclient.Credentials { return *credentials.Load() },
	})
	waitUntil(t, "a refresh error", func() bool { return plane.LastError() != nil })
	assert.ErrorContains(t, plane.LastError(), "check the user and password")
	assert.NotContains(t, plane.LastError().Error(), "secret")

	credentials.Store(&redisclient.Credentials{User: "minimal", Password: "minimal-secret"})
	waitUntilReady(t, plane)
	assert.Same(t, commands.Builtin(), plane.Topology().Commands)
	assert.Equal(t, servers.Addresses()[0], plane.Topology().Shards[0].Primary.Address)
	assert.Empty(t, plane.Topology().Shards[0].Primary.RunID)
}

func TestInspectRejectsStandaloneServers(t *testing.T) {
	t.Parallel()
	server, err := localcluster.StartStandalone(t.Context(), localcluster.Options{})
	require.NoError(t, err)
	defer server.Close()
	_, err = cluster.Inspect(t.Context(), redisclient.Config{Seeds: []string{server.Address()}})
	assert.ErrorContains(t, err, "this is a standalone server")

	withoutAuth, err := localcluster.StartStandalone(t.Context(), localcluster.Options{
		Args: strings.Fields("--rename-command AUTH other-auth --rename-command HELLO other-hello"),
	})
	require.NoError(t, err)
	defer withoutAuth.Close()
	_, err = cluster.Inspect(t.Context(), redisclient.Config{
		Seeds:       []string{withoutAuth.Address()},
		Credentials: func() redisclient.Credentials { return redisclient.Credentials{Password: "secret"} },
	})
	require.ErrorContains(t, err, "unknown command")
	assert.NotContains(t, err.Error(), "secret")
}

func TestRebuiltClusterIsFoundThroughItsSeed(t *testing.T) {
	t.Parallel()
	old, rebuilt := startCluster(t, localcluster.Options{Primaries: 1}), startCluster(t, localcluster.Options{Primaries: 1})
	replacement := rebuilt.Nodes()[0]
	replacement.Kill()
	plane, _ := startControlPlane(t, cluster.Options{Seeds: slices.Concat(old.Addresses(), rebuilt.Addresses()), Interval: 50 * time.Millisecond})
	waitUntilReady(t, plane)
	old.Nodes()[0].Kill()
	require.NoError(t, replacement.Restart(t.Context(), localcluster.RestartOptions{}))
	waitUntil(t, "replacement discovered", func() bool { return plane.Topology().Shards[0].Primary.ID == replacement.ID() })
	waitUntilReady(t, plane)
}

func TestTLSAndAnnouncedHostnames(t *testing.T) {
	t.Parallel()
	files := harness.NewTLSFiles(t)
	servers := startCluster(t, localcluster.Options{Primaries: 1, TLS: files, Args: []string{"--cluster-announce-hostname", "localhost"}})
	require.NoError(t, servers.RunOnAllNodes(t.Context(), "CONFIG", "SET", "cluster-preferred-endpoint-type", "hostname"))
	certificate, err := tls.LoadX509KeyPair(files.Certificate, files.Key)
	require.NoError(t, err)
	buildConfig := func(roots *x509.CertPool) redisclient.Config {
		return redisclient.Config{Seeds: servers.Addresses(), TLS: func(serverName string) *tls.Config {
			return &tls.Config{ServerName: serverName, RootCAs: roots, Certificates: []tls.Certificate{certificate}}
		}}
	}
	_, err = cluster.Inspect(t.Context(), buildConfig(x509.NewCertPool()))
	assert.ErrorContains(t, err, "certificate")

	roots := x509.NewCertPool()
	roots.AddCert(certificate.Leaf)
	plane, _ := startControlPlane(t, cluster.Options{Config: buildConfig(roots)})
	waitUntilReady(t, plane)
	primary := plane.Topology().Shards[0].Primary
	assert.Equal(t, fmt.Sprint("localhost:", servers.Nodes()[0].Port()), primary.Address)
	assert.Equal(t, "localhost", primary.ServerName)
	assert.NotEmpty(t, primary.RunID)
}
