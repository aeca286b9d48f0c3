package netloop

import (
	"io"
	"os"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
)

func TestUnknownDriver(t *testing.T) {
	_, err := New("kqueue")
	require.ErrorContains(t, err, `unknown driver "kqueue"`)
}

func TestPostPreservesOrderPerCaller(t *testing.T) {
	forEachDriver(t, func(t *testing.T, s testConfig) {
		loop := s.startLoop(t, false)
		var seen [4][]int
		var posters sync.WaitGroup
		for poster := range seen {
			posters.Go(func() {
				for i := range 1000 {
					loop.Post(func() { seen[poster] = append(seen[poster], i) })
				}
			})
		}
		posters.Wait()
		loop.runOnLoop(func() {})
		for _, numbers := range seen {
			require.Len(t, numbers, 1000)
			require.IsIncreasing(t, numbers)
		}
		loop.stop()
		loop.Post(func() { t.Error("ran after the loop stopped") })
	})
}

func TestWakeAt(t *testing.T) {
	forEachDriver(t, func(t *testing.T, s testConfig) {
		loop := s.startLoop(t, false)
		for _, delay := range []time.Duration{-time.Nanosecond, time.Millisecond, 3 * maxRawWait} {
			due, before := Now()+delay, loop.iterationCount.Load()
			loop.runOnLoop(func() { loop.wakeAt = due })
			require.GreaterOrEqual(t, receiveWithTimeout(t, loop.woken), due)
			require.Less(t, loop.iterationCount.Load()-before, int64(20))
		}
	})
}

func TestEventForReusedDescriptorIsDropped(t *testing.T) {
	forEachDriver(t, func(t *testing.T, s testConfig) {
		loop, server, client := s.openConnPair(t)
		stale := server.Conn.(*conn).id
		stale.generation--
		var delivered int
		loop.runOnLoop(func() {
			_, _ = client.Write([]byte("for the new owner"))
			loop.runIteration(Now(), []event{{stale, readable}})
			delivered = len(server.input)
		})
		require.Zero(t, delivered)
	})
}

func countOpenDescriptors(t *testing.T) int {
	entries, err := os.ReadDir("/dev/fd")
	require.NoError(t, err)
	return len(entries)
}

func TestStopLeaksNoGoroutineOrDescriptor(t *testing.T) {
	forEachTransport(t, func(t *testing.T, s testConfig) {
		silent := testConfig{}.openListener(t)
		goroutines, descriptors := goleak.IgnoreCurrent(), countOpenDescriptors(t)
		loop, listener := s.startServer(t, false)
		// Under TLS, these two are stuck in their handshakes.
		stalled := testConfig{}.connectClient(t, listener)
		loop.runOnLoop(func() { loop.Dial(silent.Addr(), s.client, newRecordingHandler()) })
		client := s.connectClient(t, listener)
		server := receiveWithTimeout(t, loop.accepted)

		loop.stop()
		for _, peer := range []stream{client, stalled} {
			_, err := io.ReadAll(peer)
			require.NotErrorIs(t, err, os.ErrDeadlineExceeded)
			_ = peer.Close()
		}
		require.Empty(t, server.closed)
		goleak.VerifyNone(t, goroutines)
		require.Equal(t, descriptors, countOpenDescriptors(t))
	})
}

func TestBatchingNeedsSeveralClients(t *testing.T) {
	var b batcher
	b.beginIteration(time.Second)
	singleClient := &conn{accepted: true}
	for range 10 * batchMinClients {
		b.recordInput(singleClient, 1)
		b.recordInput(&conn{}, 1)
		reconnecting := &conn{accepted: true}
		b.recordInput(reconnecting, 1)
		b.removeClient(reconnecting)
	}
	require.Zero(t, b.computeDelay(1, time.Second))

	for range batchMinClients {
		b.recordInput(&conn{accepted: true}, 1)
	}
	require.Equal(t, batchDelayCeiling, b.computeDelay(batchMaxEvents, time.Second))
	require.Zero(t, b.computeDelay(batchMaxEvents+1, batchDelayFloor))
	require.Zero(t, b.computeDelay(1, batchDelayFloor-1))
	b.recordInput(singleClient, batchMaxBytes)
	require.Zero(t, b.computeDelay(1, batchDelayFloor))

	b.beginIteration(time.Second + batchWindow)
	require.Equal(t, batchDelayFloor, b.computeDelay(1, batchDelayFloor))
	b.beginIteration(time.Second + 2*batchWindow)
	require.Zero(t, b.computeDelay(1, batchDelayFloor))
}

func TestDelayNeedsAQueueAtTheNodes(t *testing.T) {
	const queueingDelay = 900 * time.Microsecond
	estimateDelay := func(queueingDelay time.Duration, averagePendingCount int, isUnshared bool, pendingCount int) time.Duration {
		var e DelayEstimator
		for range 1000 {
			e.RecordRead(isUnshared)
			e.RecordReply(queueingDelay, averagePendingCount)
		}
		return e.GetMaxDelay(pendingCount)
	}
	require.InDelta(t, queueingDelay/3, estimateDelay(queueingDelay, 20, false, 0), float64(time.Microsecond))
	require.Zero(t, estimateDelay(0, 20, false, 20))
	require.Zero(t, estimateDelay(queueingDelay, minDelayedPending-1, false, 20))
	require.Equal(t, shortBatchDelay, estimateDelay(queueingDelay, 20, true, 20))
	require.Zero(t, estimateDelay(queueingDelay, 20, true, 0))
}
