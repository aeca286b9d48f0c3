package localcluster

import (
	"context"
	"fmt"
	"time"

	"github.com/slotwise/slotwise/internal/redisclient"
)

const (
	waitTimeout  = time.Minute
	pollInterval = 20 * time.Millisecond
)

// waitUntil polls check until it returns nil. After waitTimeout, or when ctx ends, it returns an error with description
// and the last error from check.
func waitUntil(ctx context.Context, description string, check func() error) error {
	ctx, cancel := context.WithTimeout(ctx, waitTimeout)
	defer cancel()
	for {
		reason := check()
		if reason == nil {
			return nil
		}
		if err := redisclient.Sleep(ctx, pollInterval); err != nil {
			return fmt.Errorf("waiting for %s: %w: %w", description, err, reason)
		}
	}
}
