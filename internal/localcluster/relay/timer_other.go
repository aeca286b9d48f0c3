//go:build !linux

package relay

import (
	"context"
	"time"

	"github.com/slotwise/slotwise/internal/redisclient"
)

// timer uses Go's timers, which may expire about a millisecond late.
type timer struct{}

func newTimer() (*timer, error) { return &timer{}, nil }

// waitUntil blocks until dueTime. It fails if ctx is cancelled first.
func (*timer) waitUntil(ctx context.Context, dueTime time.Time) error {
	return redisclient.Sleep(ctx, time.Until(dueTime))
}

func (*timer) Close() {}
