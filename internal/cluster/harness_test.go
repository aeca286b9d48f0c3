package cluster_test

import (
	"context"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/slotwise/slotwise/internal/cluster"
	"github.com/slotwise/slotwise/internal/localcluster"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func startCluster(t *testing.T, options localcluster.Options) *localcluster.Cluster {
	t.Helper()
	servers, err := localcluster.Start(t.Context(), options)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, servers.Close()) })
	return servers
}

// startControlPlane runs a control plane until stop is called or the test ends.
func startControlPlane(t *testing.T, options cluster.Options, subscribers ...func(*cluster.Topology)) (plane *cluster.ControlPlane, stop func()) {
	plane = cluster.New(options)
	for _, subscriber := range subscribers {
		plane.Subscribe(subscriber)
	}
	ctx, cancel := context.WithCancel(t.Context())
	var running sync.WaitGroup
	running.Go(func() { plane.Run(ctx) })
	stop = func() {
		cancel()
		running.Wait()
	}
	t.Cleanup(stop)
	return plane, stop
}

func waitUntil(t *testing.T, description string, condition func() bool) {
	t.Helper()
	require.Eventually(t, condition, 20*time.Second, 10*time.Millisecond, description)
}

func waitUntilReady(t *testing.T, plane *cluster.ControlPlane) {
	t.Helper()
	waitUntil(t, "ready", func() bool { return plane.Ready() == nil })
}

func reconcileLibraries(plane *cluster.ControlPlane) {
	done := make(chan struct{})
	plane.Reconcile(func() { close(done) })
	<-done
}

// buildLibrary returns the code of a library with one function, name_Get.
func buildLibrary(name, result string) string {
	return fmt.Sprintf("#!lua name=%s\nredis.register_function('%[1]s_Get', function() return %s end)", name, result)
}

// readLibraryCode returns the code of the library called name on node, or "".
func readLibraryCode(t *testing.T, node *localcluster.Node, name string) string {
	listed, _ := node.Client().FunctionList(t.Context(), redis.FunctionListQuery{LibraryNamePattern: name, WithCode: true}).Result()
	if len(listed) == 0 {
		return ""
	}
	return listed[0].Code
}
