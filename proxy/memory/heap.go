package memory

import (
	"runtime"
	"runtime/metrics"
)

const (
	// Before a buffer of largeBufferLevel is allocated, garbage is collected if the heap would pass collectionLevel.
	largeBufferLevel, collectionLevel = 1, 12
	// The memory that is in no buffer, such as idle connections, may reach fixedLevel.
	fixedLevel = 16 - evictionLevel
)

func readHeapMetric(name string) int64 {
	sample := []metrics.Sample{{Name: name}}
	metrics.Read(sample)
	return int64(sample[0].Value.Uint64())
}

// collectBeforeAllocating makes room for a buffer of size bytes. The runtime's own collection would start only after
// the allocation, by when a few large buffers in a row have passed the limit.
func (b *Budget) collectBeforeAllocating(size int64) {
	if size >= b.getLevel(largeBufferLevel) && readHeapMetric("/memory/classes/heap/objects:bytes")+size > b.getLevel(collectionLevel) {
		runtime.GC()
	}
}

// CheckHeap updates IsFull. It may block for two garbage collections, and may be called from any goroutine.
func (b *Budget) CheckHeap() {
	exceedsShare := func() bool {
		live := readHeapMetric("/gc/heap/live:bytes")
		return live > b.getLevel(collectionLevel) && live-b.used.Load() > b.getLevel(fixedLevel)
	}
	if exceedsShare() {
		runtime.GC() // pooled buffers survive one collection
		runtime.GC()
	}
	b.isFull.Store(exceedsShare())
}

// IsFull reports whether new clients must be rejected, because the memory that is in no buffer has reached its share.
func (b *Budget) IsFull() bool { return b.isFull.Load() }
