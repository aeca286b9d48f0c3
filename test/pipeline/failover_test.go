package pipeline_test

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/test/harness"
)

// After the write pause of a failover, Valkey 9.1 can leave the end of a long
// pipeline unprocessed until the connection has more input.
func TestLongPipelinesCompleteThroughPlannedFailovers(t *testing.T) {
	t.Parallel()
	const key, pairCount = "counter", 12
	cluster := harness.NewCluster(t, localcluster.Options{Replicas: 1, NodeTimeout: 10 * time.Second, RoundTripTime: 2 * time.Millisecond})
	proxy := cluster.StartProxy("--workers", "4")
	sha := proxy.Dial().MustDo("SCRIPT", "LOAD", "return redis.call('INCR', KEYS[1]) --"+strings.Repeat("x", 3000)).Text
	input := strings.Repeat(harness.EncodeCommand("EVALSHA", sha, "1", key)+harness.EncodeCommand("INCR", key), pairCount)

	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	var writers errgroup.Group
	for range 8 {
		conn := proxy.Dial()
		writers.Go(func() error {
			for ctx.Err() == nil {
				if err := conn.TryWrite(input); err != nil {
					return err
				}
				for range 2 * pairCount {
					reply, err := conn.TryRead()
					if err != nil {
						return err
					}
					if reply.IsError() {
						return fmt.Errorf("unexpected error reply: %s", reply.Text)
					}
				}
			}
			return nil
		})
	}
	for range 2 {
		_, err := cluster.Failover(t.Context(), cluster.PrimaryOf(key))
		require.NoError(t, err)
	}
	stop()
	require.NoError(t, writers.Wait())
}
