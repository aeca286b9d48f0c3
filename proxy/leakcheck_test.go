package proxy

import (
	"bytes"
	"runtime"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/collections"
)

// requireCleanShutdown disconnects every client, and requires that the model has recorded no violation
// and that the worker has no pending work and has leaked nothing.
func (h *harness) requireCleanShutdown() {
	h.t.Helper()
	for _, c := range h.clients {
		c.sendEOF()
	}
	h.advanceClock(time.Second)
	require.Empty(h.t, h.violations)
	for i, c := range h.clients {
		require.True(h.t, c.isClosed, "client %d is still open", i)
		state := c.handler.(*client)
		require.Zero(h.t, state.slotQueues.count, "slot queues of client %d", i)
		require.Nil(h.t, state.lease, "lease of client %d", i)
		require.Zero(h.t, state.replies.pendingCount, "requests of client %d", i)
		require.Zero(h.t, state.usage.requestBytes, "request bytes of client %d", i)
		require.Zero(h.t, state.replies.heldBytes, "replies of client %d", i)
	}
	counters := h.getCounters()
	require.Zero(h.t, h.core.(*worker).sharedPendingCount)
	require.Zero(h.t, counters.Clients)
	require.Zero(h.t, counters.Blocked)
	require.EqualValues(h.t, len(h.nodeConns), counters.SharedConns+counters.DedicatedConns)
	require.Greater(h.t, h.wakeAt, h.clock, "the worker requests another loop iteration")
	require.Zero(h.t, countRunningTasks()-h.initialTaskCount, "tasks")

	w := h.core.(*worker)
	requireFreedOnce(h.t, &w.requests)
	requireFreedOnce(h.t, &w.slotQueues)
	requireFreedOnce(h.t, &w.notificationOrders)
	requireFreedOnce(h.t, &w.multiBlocks)
	requireFreedOnce(h.t, &w.fastPathBatches)
	requireFreedOnce(h.t, &w.nodeBatches)
}

// countRunningTasks counts the coroutines of the whole process, so tests that use a
// harness are never parallel.
func countRunningTasks() int {
	return bytes.Count(stackBuffer[:runtime.Stack(stackBuffer, true)], []byte("created by iter.Pull"))
}

var stackBuffer = make([]byte, 1<<20)

func requireFreedOnce[T any](t testingT, pool *collections.Pool[T]) {
	t.Helper()
	freeCount, distinct := pool.Len(), map[*T]bool{}
	for range freeCount {
		distinct[pool.Get()] = true
	}
	require.Len(t, distinct, freeCount, "a pooled value was released twice")
}
