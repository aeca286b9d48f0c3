// Package cursors_test holds black-box tests of scans and other whole-keyspace commands on a cluster that changes.
package cursors_test

import (
	"context"
	"math"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/slots"
	"github.com/slotwise/slotwise/test/harness"
)

func TestMain(m *testing.M) { harness.Main(m) }

// maxCallCount bounds a scan that fails to end.
const maxCallCount = 5000

// newStableCluster starts a cluster whose node timeout is too long for a loaded machine to cause a failover.
func newStableCluster(t *testing.T, replicaCount int) *harness.Cluster {
	t.Helper()
	return harness.NewCluster(t, localcluster.Options{Replicas: replicaCount, NodeTimeout: time.Minute})
}

// caller sends one call of a scan, and returns its reply.
type caller func(command []string) harness.Reply

// newRoundRobinCaller returns a caller that uses conns in turn.
func newRoundRobinCaller(conns ...*harness.Conn) caller {
	callCount := 0
	return func(command []string) harness.Reply {
		callCount++
		return conns[callCount%len(conns)].Do(command...)
	}
}

func newKeyspaceScan(options ...string) *harness.Scan {
	return &harness.Scan{Command: []string{"SCAN"}, Options: options}
}

// advanceScan reads pages until the scan has returned elementCount elements, and requires that it has not ended then.
func advanceScan(t *testing.T, scan *harness.Scan, call caller, elementCount int) {
	t.Helper()
	for scan.ElementCount < elementCount {
		require.NoError(t, scan.RecordPage(call(scan.FormatCall())))
		require.False(t, scan.IsDone(), "%v ended after %d elements", scan.Command, scan.ElementCount)
	}
}

// finishScan reads the remaining pages, and requires that the scan has returned exactly the elements in expected.
func finishScan(t *testing.T, scan *harness.Scan, call caller, expected []string) {
	t.Helper()
	for !scan.IsDone() {
		require.NoError(t, scan.RecordPage(call(scan.FormatCall())))
		require.Less(t, scan.CallCount, maxCallCount, "%v does not end", scan.Command)
	}
	require.Zero(t, scan.CountMissing(expected), "elements that %v missed", scan.Command)
	require.Equal(t, len(expected), len(scan.ListElements()))
	require.Less(t, scan.MaxCursor, uint64(1<<53), "a JavaScript number must represent every cursor")
}

func requireSmallCursors(t *testing.T, scan *harness.Scan) {
	t.Helper()
	require.LessOrEqual(t, scan.MaxCursor, uint64(math.MaxInt32), scan.Command)
}

// slotMover migrates a slot to another primary.
type slotMover func(context.Context, slots.Slot, *localcluster.Node) error

// listSlotMovers returns the kinds of slot migration that the servers have, by name.
func listSlotMovers(cluster *harness.Cluster) map[string]slotMover {
	movers := map[string]slotMover{"key by key": cluster.MigrateSlot}
	if cluster.SupportsAtomicMigration() {
		movers["atomic"] = cluster.MigrateSlotAtomically
	}
	return movers
}

// repeatDuring calls check, at least once, until change has returned.
func repeatDuring(t *testing.T, change func(context.Context) error, check func()) {
	t.Helper()
	ctx, cancel := context.WithCancel(t.Context())
	var group errgroup.Group
	group.Go(func() error {
		defer cancel()
		return change(t.Context())
	})
	defer func() { require.NoError(t, group.Wait()) }()
	for check(); ctx.Err() == nil; {
		check()
	}
}
