package server

import (
	"context"
	"fmt"
	"runtime"
	"runtime/debug"
	runtimemetrics "runtime/metrics"
	"time"

	"github.com/KimMachineGun/automemlimit/memlimit"

	"github.com/slotwise/slotwise/config"
	"github.com/slotwise/slotwise/internal/metrics"
	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/proxy/memory"
)

const (
	// idlePeriod is how long the proxy must have had no traffic before it returns memory to the operating system.
	idlePeriod = 5 * time.Second
	// minReleaseBytes is how much must have been allocated since the previous release to justify another.
	// The health checks alone allocate that much in each idlePeriod for a large cluster, so it is at least releaseBytesPerNode
	// for each node.
	minReleaseBytes, releaseBytesPerNode = 1 << 20, 160 << 10
)

// defaultMemoryShare is the default of max-memory, as a share of the available memory. The rest is for the pages
// of the binary, the kernel's socket buffers, and the moments in which the Go heap exceeds its limit.
const defaultMemoryShare = 0.75

// resolveMemoryLimit returns configured, or if that is 0, a share of the cgroup's limit or of the machine's memory.
func resolveMemoryLimit(configured config.Size) (int64, error) {
	if configured != 0 {
		return int64(configured), nil
	}
	limit, err := memlimit.ApplyRatio(memlimit.ApplyFallback(memlimit.FromCgroup, memlimit.FromSystem), defaultMemoryShare)()
	if err != nil {
		return 0, fmt.Errorf("find the available memory, for the default of max-memory: %w", err)
	}
	return max(int64(limit), int64(config.MinMemory)), nil
}

// heapCheckInterval is the period of memory.Budget.CheckHeap.
const heapCheckInterval = 500 * time.Millisecond

// watchHeap keeps budget.IsFull current until ctx ends.
func watchHeap(ctx context.Context, budget *memory.Budget) {
	for redisclient.Sleep(ctx, redisclient.ApplyJitter(heapCheckInterval)) == nil {
		budget.CheckHeap()
	}
}

// releaseMemoryWhenIdle returns unused memory to the operating system after each idlePeriod in which readCounters shows
// no request, new connection or subscriber, until ctx ends. Forwarding does not allocate, so nothing else would start
// the collector, and the garbage from start-up or from one load spike would stay resident for minutes.
func releaseMemoryWhenIdle(ctx context.Context, readCounters func(context.Context) (*metrics.Counters, error), getShards func() []*redisclient.Shard) {
	allocated := []runtimemetrics.Sample{{Name: "/gc/heap/allocs:bytes"}}
	var allocatedAtRelease, previousEvents uint64
	for redisclient.Sleep(ctx, idlePeriod) == nil {
		counters, err := readCounters(ctx)
		if err != nil {
			continue
		}
		events := counters.Accepted
		for i := range counters.Commands {
			events += counters.Commands[i].Requests()
		}
		// Published messages are not counted, so any subscriber may be receiving traffic.
		idle := events == previousEvents && counters.Subscribers == 0
		previousEvents = events
		runtimemetrics.Read(allocated)
		threshold := max(minReleaseBytes, releaseBytesPerNode*uint64(len(redisclient.ListNodes(getShards()...))))
		if total := allocated[0].Value.Uint64(); idle && total-allocatedAtRelease >= threshold {
			allocatedAtRelease = total
			runtime.GC() // pooled buffers survive one collection
			debug.FreeOSMemory()
		}
	}
}
