package cluster_test

import (
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/slotwise/slotwise/internal/cluster"
	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/internal/scripts"
)

func TestFunctionReconciliation(t *testing.T) {
	t.Parallel()
	servers := startCluster(t, localcluster.Options{NodeTimeout: time.Minute})
	ctx, nodes := t.Context(), servers.Nodes()
	code := buildLibrary("stock", "1")
	noPolling := cluster.Options{Seeds: servers.Addresses(), Interval: time.Hour}
	// startWithLibrary loads the library on every primary, and starts a control plane that has observed it.
	startWithLibrary := func(t *testing.T, options cluster.Options, subscribers ...func(*cluster.Topology)) (*cluster.ControlPlane, func()) {
		require.NoError(t, servers.RunOnPrimaries(ctx, "FUNCTION", "FLUSH"))
		require.NoError(t, servers.RunOnPrimaries(ctx, "CONFIG", "RESETSTAT"))
		require.NoError(t, servers.RunOnPrimaries(ctx, "FUNCTION", "LOAD", code))
		plane, stop := startControlPlane(t, options, subscribers...)
		waitUntilReady(t, plane)
		reconcileLibraries(plane)
		return plane, stop
	}

	t.Run("a flushed primary is reconciled, and other proxies detect the copy", func(t *testing.T) {
		plane, _ := startWithLibrary(t, noPolling)
		other, _ := startControlPlane(t, noPolling)
		waitUntilReady(t, other)
		require.NoError(t, nodes[0].Client().FunctionFlush(ctx).Err())
		assert.False(t, plane.CopiedSince(nodes[0].Address(), "stock_get", time.Minute))
		reconcileLibraries(plane)
		assert.Equal(t, code, readLibraryCode(t, nodes[0], "stock"))
		reconcileLibraries(other)
		for _, proxy := range []*cluster.ControlPlane{plane, other} {
			assert.True(t, proxy.CopiedSince(nodes[0].Address(), "STOCK_GET", time.Minute))
			assert.False(t, proxy.CopiedSince(nodes[0].Address(), "stock_get", 0))
			assert.False(t, proxy.CopiedSince(nodes[1].Address(), "stock_get", time.Minute))
			assert.Empty(t, proxy.Drift())
		}
	})

	t.Run("nothing is copied while the functions are locked", func(t *testing.T) {
		plane, _ := startWithLibrary(t, noPolling)
		require.True(t, plane.TryLockFunctions())
		require.False(t, plane.TryLockFunctions())
		require.NoError(t, nodes[0].Client().FunctionFlush(ctx).Err())
		reconcileLibraries(plane)
		assert.Empty(t, readLibraryCode(t, nodes[0], "stock"))
		assert.Empty(t, plane.Drift())
		plane.UnlockFunctions()
		waitUntil(t, "reconciled", func() bool { return readLibraryCode(t, nodes[0], "stock") == code })
	})

	t.Run("a deletion is reported once and never undone", func(t *testing.T) {
		core, logs := observer.New(zap.WarnLevel)
		options := noPolling
		options.Log = zap.New(core)
		plane, _ := startWithLibrary(t, options)
		require.NoError(t, nodes[0].Client().FunctionDelete(ctx, "stock").Err())
		later, _ := startControlPlane(t, noPolling)
		waitUntilReady(t, later)
		for _, proxy := range []*cluster.ControlPlane{plane, later, plane} {
			reconcileLibraries(proxy)
			assert.Equal(t, []cluster.Drift{{
				Library: "stock", Missing: []string{nodes[0].Address()},
				Versions: [][]string{{nodes[1].Address(), nodes[2].Address()}},
			}}, proxy.Drift())
		}
		assert.Empty(t, readLibraryCode(t, nodes[0], "stock"))
		assert.Equal(t, 1, logs.FilterMessage("function drift").Len())
	})

	t.Run("code is listed only after a change, and differing versions are not copied", func(t *testing.T) {
		plane, _ := startWithLibrary(t, noPolling)
		readListStats := func() string {
			info, err := nodes[1].Info(ctx, "commandstats")
			require.NoError(t, err)
			return info["cmdstat_function|list"]
		}
		before := readListStats()
		reconcileLibraries(plane)
		assert.Equal(t, before, readListStats())

		require.NoError(t, nodes[1].Client().FunctionLoadReplace(ctx, buildLibrary("stock", "2")).Err())
		require.NoError(t, nodes[0].Client().FunctionFlush(ctx).Err())
		reconcileLibraries(plane)
		require.Len(t, plane.Drift(), 1)
		assert.Len(t, plane.Drift()[0].Versions, 2)
		assert.Empty(t, readLibraryCode(t, nodes[0], "stock"))
	})

	t.Run("restricted functions are published", func(t *testing.T) {
		plane, _ := startWithLibrary(t, noPolling)
		before := plane.Topology()
		assert.Nil(t, before.Restricted)
		require.NoError(t, servers.RunOnPrimaries(ctx, "FUNCTION", "LOAD", buildLibrary("all", "redis.call('DBSIZE')")))
		reconcileLibraries(plane)
		require.Len(t, plane.Topology().Restricted, 1)
		assert.Equal(t, "all", plane.Topology().Restricted["all_get"].Name)
		assert.Equal(t, before.Version, plane.Topology().Version)
		assert.False(t, plane.CopiedSince(nodes[0].Address(), "all_get", time.Minute))
	})

	t.Run("libraries are preloaded once", func(t *testing.T) {
		_, stop := startWithLibrary(t, noPolling)
		stop()
		options := noPolling
		options.Libraries = []scripts.Library{{Name: "stock", Code: buildLibrary("stock", "3")}}
		plane, _ := startControlPlane(t, options)
		waitUntilReady(t, plane)
		for _, node := range nodes {
			assert.Equal(t, buildLibrary("stock", "3"), readLibraryCode(t, node, "stock"))
		}
		require.NoError(t, servers.RunOnPrimaries(ctx, "FUNCTION", "DELETE", "stock"))
		reconcileLibraries(plane)
		assert.Empty(t, readLibraryCode(t, nodes[0], "stock"))
	})

	t.Run("a rejected library is reported as an error", func(t *testing.T) {
		options := noPolling
		options.Libraries = []scripts.Library{{Name: "broken", Code: buildLibrary("broken", "(")}}
		plane, _ := startControlPlane(t, options)
		waitUntil(t, "a topology", func() bool { return plane.Topology() != nil && plane.LastError() != nil })
		assert.ErrorContains(t, plane.LastError(), `cannot preload library "broken": ERR Error compiling`)
		assert.Equal(t, plane.LastError().Error(), plane.Ready().Error())
	})

	t.Run("a primary that restarts empty is reconciled", func(t *testing.T) {
		plane, _ := startWithLibrary(t, noPolling)
		before := plane.Topology().Shards[1].Primary.RunID
		require.NoError(t, nodes[1].Restart(ctx, localcluster.RestartOptions{}))
		waitUntil(t, "a new run id", func() bool {
			plane.Refresh("")
			return plane.Topology().Shards[1].Primary.RunID != before
		})
		waitUntil(t, "reconciled", func() bool { return plane.CopiedSince(nodes[1].Address(), "stock_get", time.Minute) })
		assert.Equal(t, code, readLibraryCode(t, nodes[1], "stock"))
	})

	t.Run("a new shard is reconciled before it is published, while another is frozen", func(t *testing.T) {
		var added atomic.Pointer[localcluster.Node]
		var atPublication atomic.Pointer[string]
		plane, _ := startWithLibrary(t, noPolling, func(topology *cluster.Topology) {
			if len(topology.Shards) == 4 {
				loadedCode := readLibraryCode(t, added.Load(), "stock")
				atPublication.CompareAndSwap(nil, &loadedCode)
			}
		})
		node, err := servers.AddShard(ctx, 0)
		require.NoError(t, err)
		added.Store(node)
		require.NoError(t, nodes[2].Freeze())
		defer func() { require.NoError(t, nodes[2].Thaw()) }()
		plane.Refresh(nodes[2].Address())
		waitUntil(t, "published", func() bool { return atPublication.Load() != nil })
		assert.Equal(t, code, *atPublication.Load())
	})
}
