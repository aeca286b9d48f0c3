package recordstore

import (
	"context"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/redisclient"
)

// newTestPoller returns a poller with a topology. Its PollFuncs must not use the router.
func newTestPoller() *Poller {
	return NewPoller(redisclient.Config{}, func() []*redisclient.Shard { return []*redisclient.Shard{{}} })
}

// measureWait returns how long AwaitPoll takes to call done, which panics if it is called twice.
func measureWait(w *Watch, timeout time.Duration) time.Duration {
	start, done := time.Now(), make(chan struct{})
	w.AwaitPoll(timeout, func() { close(done) })
	<-done
	return time.Since(start)
}

func TestWaiterNeedsACompletePollThatStartsAfterIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const pollDuration = 10 * time.Millisecond
		var failureCount atomic.Int64
		poller := newTestPoller()
		watch := poller.AddWatch(func(ctx context.Context) (time.Duration, bool) {
			_ = redisclient.Sleep(ctx, pollDuration)
			return time.Hour, failureCount.Add(-1) < 0
		})
		go poller.Run(t.Context())
		synctest.Wait()
		require.Equal(t, 2*pollDuration, measureWait(watch, time.Second), "the poll in progress does not count")
		failureCount.Store(2)
		require.Equal(t, 3*pollDuration+2*RetryInterval, measureWait(watch, time.Second))
		failureCount.Store(1000)
		require.Equal(t, time.Second, measureWait(watch, time.Second))
		synctest.Wait()
		require.Empty(t, watch.waiters)
	})
}

func TestBlockedPollDoesNotDelayOtherRecords(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		poller := newTestPoller()
		blocked := poller.AddWatch(func(ctx context.Context) (time.Duration, bool) {
			<-ctx.Done()
			return PollInterval, true
		})
		other := poller.AddWatch(func(context.Context) (time.Duration, bool) { return PollInterval, true })
		go poller.Run(t.Context())
		require.Equal(t, time.Second, measureWait(blocked, time.Second))
		require.Zero(t, measureWait(other, time.Second))
	})
}
