package redisclient

import (
	"context"
	"math/rand/v2"
	"time"
)

// Sleep waits for duration, or returns the cause of ctx's cancellation.
func Sleep(ctx context.Context, duration time.Duration) error {
	return SleepUntilSignal(ctx, duration, nil)
}

// SleepUntilSignal is Sleep, but also returns nil as soon as it receives from signal.
func SleepUntilSignal(ctx context.Context, duration time.Duration, signal <-chan struct{}) error {
	select {
	case <-ctx.Done():
		return context.Cause(ctx)
	case <-signal:
	case <-time.After(duration):
	}
	return nil
}

// SendSignal sends on signal, which has a capacity of one, unless a signal is already pending.
func SendSignal(signal chan<- struct{}) {
	select {
	case signal <- struct{}{}:
	default:
	}
}

// An idle process spends more CPU time on waking up than on its polls, so these share the ticks of one clock. Its phase and
// its period, from 450 to 500 ms, are random, so the ticks of different processes do not coincide.
var (
	tickPeriod  = 500*time.Millisecond - rand.N(50*time.Millisecond)
	firstTickAt = time.Now().Add(-rand.N(tickPeriod))
)

// maxAlignedInterval is the longest interval that is aligned with the ticks. Longer ones belong to checks of every node, which
// would compete for its pooled connection if they coincided.
const maxAlignedInterval = time.Second

// ApplyJitter returns a duration from 80% to 100% of interval, so that proxies which start or fail together drift apart,
// and interval remains an upper bound. From tickPeriod to maxAlignedInterval, the result ends at a tick, or else as soon
// after one as possible, so a loop of short polls reaches the ticks within ten iterations. Otherwise it is random.
func ApplyJitter(interval time.Duration) time.Duration {
	maxJitter := max(interval/5, 0)
	if sinceTick := (time.Since(firstTickAt) + interval) % tickPeriod; tickPeriod <= interval && interval <= maxAlignedInterval && sinceTick >= 0 {
		return interval - min(sinceTick, maxJitter)
	}
	return interval - rand.N(maxJitter+1)
}
