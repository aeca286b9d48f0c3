//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/slotwise/slotwise/internal/localcluster"
)

// Slotwise pipelines conservatively, and so is slower, for the first second after it starts.
const (
	proxyWarmUp  = 1200 * time.Millisecond
	directWarmUp = 300 * time.Millisecond
	warmUpStep   = 200 * time.Millisecond
)

const defaultShardCount = 3

type benchmark struct {
	settings
	cluster        *localcluster.Cluster
	redisBenchmark string
	cores          []string
	// socketDirectory holds the targets' Unix sockets.
	socketDirectory string
	tlsFiles        *localcluster.TLSFiles
	// warmUpDuration is how long a proxy runs a workload before it is measured.
	warmUpDuration time.Duration

	// Only the latency set has roundTripTime, the delay in front of every server, and standalone, which replaces a
	// cluster node as the direct target.
	roundTripTime time.Duration
	standalone    *target
}

// sample is the measurement of one round on one target. CPU times are in microseconds per request.
type sample struct {
	loadStats
	proxyCPU, serverCPU float64
	// anonymousMebibytes is the proxy's anonymous resident memory (RssAnon) at the end of the round.
	anonymousMebibytes float64
}

// targetResult holds the samples of one workload on one target. It has none if the target cannot run the workload.
type targetResult struct {
	target
	measureRound roundFunc
	samples      []sample
}

// roundFunc runs and measures one round of a workload on one target.
type roundFunc func() (sample, error)

// workloadRow holds the results of one workload. A result is nil if its target does not apply to the workload.
type workloadRow struct {
	workload                         string
	slotwise, baseline, peer, direct *targetResult
}

// measureWorkloads returns a row for each workload that succeeds before ctx ends, and the errors of the others.
func (b benchmark) measureWorkloads(ctx context.Context, workloads []workload) (rows []workloadRow, failures error) {
	for _, w := range workloads {
		row := workloadRow{workload: w.name}
		if b.roundTripTime > 0 {
			w.name += fmt.Sprint(" at ", b.roundTripTime) // for messages and the name of the CPU profile
		}
		fmt.Fprintln(os.Stderr, "measuring", w.name)
		if err := b.compareTargets(ctx, w, &row); err == nil {
			rows = append(rows, row)
		} else if ctx.Err() != nil {
			break
		} else {
			failures = errors.Join(failures, fmt.Errorf("%s: %w", w.name, err))
		}
	}
	return rows, failures
}

// compareTargets starts and warms up each target that applies to w, and measures all in interleaved rounds into r. The
// proxies are new processes, so that no result depends on earlier workloads. A peer that fails to start or to warm up
// gets a result without samples.
func (b benchmark) compareTargets(ctx context.Context, w workload, r *workloadRow) (err error) {
	if w.shardCount > 0 {
		if b.cluster, err = b.startCluster(ctx, w.shardCount); err != nil {
			return err
		}
		defer b.cluster.Close()
	}
	for _, command := range resetCommands {
		if err := b.cluster.RunOnAllNodes(ctx, command...); err != nil {
			return err
		}
	}

	ctx, closeConnections := context.WithCancel(ctx)
	var results []*targetResult
	defer func() {
		closeConnections()
		for _, result := range results {
			err = errors.Join(err, result.stop())
		}
	}()
	addTarget := func(start func(context.Context, workload) (target, error)) (*targetResult, error) {
		t, err := start(ctx, w)
		if err != nil {
			return nil, err
		}
		measureRound, err := b.warmUp(ctx, t, w)
		if err != nil {
			return nil, errors.Join(fmt.Errorf("%s: %w", t.name, err), t.stop())
		}
		results = append(results, &targetResult{target: t, measureRound: measureRound})
		return results[len(results)-1], nil
	}

	if r.slotwise, err = addTarget(b.startSlotwise); err != nil {
		return err
	}
	if w.feature != nil {
		if r.baseline, err = addTarget(b.startBaselineSlotwise); err != nil {
			return err
		}
	} else if b.Peer != "" {
		if r.peer, err = addTarget(b.startPeer); err != nil {
			fmt.Fprintf(os.Stderr, "  %s cannot run this: %v\n", b.PeerName, err)
			r.peer = &targetResult{target: target{name: b.PeerName}}
		}
	}
	if b.Direct && !w.crossSlot && (b.Set != "wide" || w.alwaysDirect || len(results) == 1) {
		if r.direct, err = addTarget(b.startDirect); err != nil {
			return err
		}
	}
	return measureInterleaved(results, b.Rounds)
}

// measureInterleaved adds roundCount samples to each result. Each round starts with a different target, so that drift
// in the machine's speed affects all targets equally.
func measureInterleaved(results []*targetResult, roundCount int) error {
	for round := range roundCount {
		for offset := range results {
			result := results[(round+offset)%len(results)]
			measured, err := result.measureRound()
			if err != nil {
				return fmt.Errorf("%s: %w", result.name, err)
			}
			result.samples = append(result.samples, measured)
		}
	}
	return nil
}

func (b benchmark) startCluster(ctx context.Context, primaries int) (*localcluster.Cluster, error) {
	return localcluster.Start(ctx, localcluster.Options{Primaries: primaries, NodeTimeout: time.Minute, RoundTripTime: b.roundTripTime})
}

// prepareWorkload stores the data that w reads, and checks that t runs one batch of w without an error.
func (b benchmark) prepareWorkload(ctx context.Context, t target, w workload) error {
	var setup [][]string
	if w.prefill {
		setup = makeNumberedCommands(prefixKeys(spreadSET, t.keyPrefix), keyCount)
	}
	for _, command := range w.setup {
		setup = append(setup, prefixKeys(command, t.keyPrefix))
	}
	if err := t.runCommands(ctx, setup...); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, operationTimeout)
	defer cancel()
	for index := range max(1, len(w.rotation)) {
		if _, err := b.generateLoad(ctx, t, w.selectRound(index), w.batchSize(), func() {}); err != nil {
			return err
		}
	}
	return nil
}

// warmUp prepares t for w and runs w unmeasured, to find the number of requests that takes --duration. It returns the
// function that measures a round of that many requests.
func (b benchmark) warmUp(ctx context.Context, t target, w workload) (roundFunc, error) {
	if w.pipelineCommands != nil {
		return b.warmUpPipeline(ctx, t, w)
	}
	if err := b.prepareWorkload(ctx, t, w); err != nil {
		return nil, err
	}
	// The load generators send whole batches, so any other count would differ from the number actually sent.
	roundToBatches := func(count float64) int { return max(1, int(count)/w.batchSize()) * w.batchSize() }
	var rate float64
	for deadline := b.computeWarmUpDeadline(t); time.Now().Before(deadline); {
		requestCount := roundToBatches(rate * warmUpStep.Seconds())
		measured, err := b.measureRound(ctx, w.selectRound(0), t, requestCount)
		if err != nil {
			return nil, err
		}
		// A run too short for redis-benchmark's millisecond clock has no finite rate.
		rate = min(measured.throughput, float64(requestCount)*1000)
	}
	roundCount := 0
	return func() (sample, error) {
		roundCount++
		return b.measureRound(ctx, w.selectRound(roundCount), t, roundToBatches(rate*b.Duration.Seconds()))
	}, nil
}

// computeWarmUpDeadline returns the end of a warm-up of t that starts now.
func (b benchmark) computeWarmUpDeadline(t target) time.Time {
	if len(t.pids) == 0 {
		return time.Now().Add(min(b.warmUpDuration, directWarmUp))
	}
	return time.Now().Add(b.warmUpDuration)
}

// measureRound sends requestCount requests of w to t, and measures the CPU time of its proxy and servers meanwhile.
func (b benchmark) measureRound(ctx context.Context, w workload, t target, requestCount int) (sample, error) {
	ctx, cancel := context.WithTimeout(ctx, time.Minute+10*b.Duration)
	defer cancel()
	var serverPIDs []int
	for _, node := range t.servers {
		serverPIDs = append(serverPIDs, node.PID())
	}
	var proxyTimes, serverTimes []time.Duration
	var clockErr error
	stats, err := b.generateLoad(ctx, t, w, requestCount, func() {
		proxyTime, proxyErr := readCPUTime(t.pids)
		serverTime, serverErr := readCPUTime(serverPIDs)
		proxyTimes, serverTimes = append(proxyTimes, proxyTime), append(serverTimes, serverTime)
		clockErr = errors.Join(clockErr, proxyErr, serverErr)
	})
	mebibytes, memoryErr := readAnonymousMebibytes(t.pids)
	if err := errors.Join(err, clockErr, memoryErr); err != nil {
		return sample{}, err
	}
	perRequest := func(times []time.Duration) float64 {
		return (times[1] - times[0]).Seconds() * 1e6 / float64(requestCount)
	}
	return sample{stats, perRequest(proxyTimes), perRequest(serverTimes), mebibytes}, nil
}
