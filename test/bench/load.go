//go:build linux

package main

import (
	"context"
	"fmt"
	"io"
	"net"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/slotwise/slotwise/test/harness"
)

// loadStats is a load generator's result: requests per second, and latency percentiles in milliseconds.
type loadStats struct {
	throughput, p50, p99 float64
}

// generateLoad sends requestCount requests of w to t. It calls sampleClocks just before and just after them, so that
// the AUTH and SUBSCRIBE of a command sequence are not measured.
func (b benchmark) generateLoad(ctx context.Context, t target, w workload, requestCount int, sampleClocks func()) (loadStats, error) {
	if w.sequence != nil {
		return runSequence(ctx, t, w, requestCount, sampleClocks)
	}
	w.command = prefixKeys(w.command, t.keyPrefix)
	sampleClocks()
	defer sampleClocks()
	if w.rate > 0 {
		return runAtFixedRate(ctx, t, w, requestCount)
	}
	return runRedisBenchmark(ctx, b.redisBenchmark, t, w, requestCount)
}

// runRedisBenchmark sends requests at the maximum rate to t, which must not use TLS. redis-benchmark exits with a
// failure at the first error reply.
func runRedisBenchmark(ctx context.Context, redisBenchmark string, t target, w workload, requestCount int) (loadStats, error) {
	destination := []string{"-s", t.address}
	if t.transport != overUnix {
		host, port, err := net.SplitHostPort(t.address)
		if err != nil {
			return loadStats{}, err
		}
		destination = []string{"-h", host, "-p", port}
	}
	var stderr strings.Builder
	command := exec.CommandContext(ctx, redisBenchmark, slices.Concat(destination, []string{
		"--csv", "-n", strconv.Itoa(requestCount), "-r", strconv.Itoa(keyCount),
		"-c", strconv.Itoa(w.clientCount), "-P", strconv.Itoa(w.pipelineDepth),
	}, w.extraFlags, w.command)...)
	command.Stderr = &stderr
	output, err := command.Output()
	if err != nil {
		return loadStats{}, fmt.Errorf("%s: %w: %s", redisBenchmark, err, strings.TrimSpace(stderr.String()))
	}
	return parseBenchmarkReport(string(output))
}

// parseBenchmarkReport parses the last fields of the report, which is not valid CSV: the command comes first,
// unescaped.
func parseBenchmarkReport(report string) (loadStats, error) {
	const numberCount = 7
	fields := strings.Split(strings.TrimSuffix(report, "\"\n"), `","`)
	var stats loadStats
	var mean, lowest, p95, highest float64
	tail := strings.Join(fields[max(0, len(fields)-numberCount):], " ")
	if _, err := fmt.Sscan(tail, &stats.throughput, &mean, &lowest, &stats.p50, &p95, &stats.p99, &highest); err != nil {
		return stats, fmt.Errorf("read redis-benchmark's report %.200q: %w", tail, err)
	}
	return stats, nil
}

// runAtFixedRate sends requests at w.rate without waiting for replies, so that a stall delays every affected request.
func runAtFixedRate(ctx context.Context, t target, w workload, requestCount int) (loadStats, error) {
	group, ctx := errgroup.WithContext(ctx)
	connections := make([]*connection, w.clientCount)
	for i := range connections {
		var err error
		if connections[i], err = t.dialConnection(ctx); err != nil {
			return loadStats{}, err
		}
	}

	sendTimes, replyTimes := make([]time.Time, requestCount), make([]time.Time, requestCount)
	for first, connection := range connections {
		group.Go(func() error {
			for i := first; i < requestCount; i += w.clientCount {
				if err := connection.discardReplies(1); err != nil {
					return err
				}
				replyTimes[i] = time.Now()
			}
			return nil
		})
	}
	startTime := time.Now()
	group.Go(func() error {
		for i := range requestCount {
			frame := harness.EncodeCommand(substituteNumbers(w.command, i)...)
			// Go's own timers are too coarse for gaps below a millisecond.
			if gap := time.Until(startTime.Add(time.Duration(i) * time.Second / time.Duration(w.rate))); gap > 0 {
				pause := unix.NsecToTimespec(int64(gap))
				_ = unix.Nanosleep(&pause, nil) // an interrupted sleep only sends one request early
			}
			sendTimes[i] = time.Now()
			if _, err := io.WriteString(connections[i%w.clientCount], frame); err != nil {
				return err
			}
		}
		return nil
	})
	if err := group.Wait(); err != nil {
		return loadStats{}, err
	}
	throughput := float64(requestCount) / time.Since(startTime).Seconds()
	latencies := make([]float64, requestCount)
	for i := range latencies {
		latencies[i] = replyTimes[i].Sub(sendTimes[i]).Seconds() * 1000
	}
	return loadStats{throughput: throughput, p50: computeQuantile(latencies, 0.5), p99: computeQuantile(latencies, 0.99)}, nil
}

// computeQuantile returns the quantile of values at fraction (0 to 1), by linear interpolation.
func computeQuantile(values []float64, fraction float64) float64 {
	sorted := slices.Sorted(slices.Values(values))
	position := fraction * float64(len(sorted)-1)
	below := int(position)
	above := min(below+1, len(sorted)-1)
	return sorted[below] + (position-float64(below))*(sorted[above]-sorted[below])
}
