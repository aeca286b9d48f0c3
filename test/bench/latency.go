//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/slotwise/slotwise/internal/localcluster"
)

// runLatencySet prints a table for each round-trip time. A failed workload has no row, and is reported in the error.
func (b benchmark) runLatencySet(ctx context.Context, out io.Writer, workloads []workload) (failures error) {
	for _, b.roundTripTime = range b.RoundTripTimes {
		failures = errors.Join(failures, b.runAtRoundTripTime(ctx, out, workloads))
		if ctx.Err() != nil {
			return ctx.Err()
		}
	}
	return failures
}

// runAtRoundTripTime measures workloads with a delay of b.roundTripTime in front of every server, and prints a table.
func (b benchmark) runAtRoundTripTime(ctx context.Context, out io.Writer, workloads []workload) (err error) {
	if b.cluster, err = b.startCluster(ctx, defaultShardCount); err != nil {
		return err
	}
	defer b.cluster.Close()
	server, err := localcluster.StartStandalone(ctx, localcluster.Options{RoundTripTime: b.roundTripTime})
	if err != nil {
		return err
	}
	defer server.Close()
	b.standalone = &target{address: server.AnnouncedAddress(), name: "direct", stop: func() error { return nil }}
	pingMilliseconds, err := measurePing(ctx, *b.standalone, b.roundTripTime)
	if err != nil {
		return err
	}

	rows, failures := b.measureWorkloads(ctx, workloads)
	if ctx.Err() != nil {
		return ctx.Err()
	}
	fmt.Fprintf(out, "\n%s. Round-trip time %s (a PING through the relay took %.2f ms). Median of %d rounds of one client's pipeline.\n",
		b.cluster.Version(), b.roundTripTime, pingMilliseconds, b.Rounds)
	printLatencyTable(out, rows, b.settings)
	return failures
}

// warmUpPipeline runs the pipeline of w on t at least once, and until the warm-up time has passed. It returns the
// function that times one more pipeline, as the sample's p50. The connection closes when ctx ends.
func (b benchmark) warmUpPipeline(ctx context.Context, t target, w workload) (roundFunc, error) {
	client, err := openPipelineClient(ctx, t, w, b.roundTripTime)
	if err != nil {
		return nil, err
	}
	measureRound := func() (sample, error) {
		milliseconds, err := client.measurePipeline(ctx)
		return sample{loadStats: loadStats{p50: milliseconds}}, err
	}
	for deadline := b.computeWarmUpDeadline(t); ; {
		if _, err := measureRound(); err != nil || time.Now().After(deadline) {
			return measureRound, err
		}
	}
}
