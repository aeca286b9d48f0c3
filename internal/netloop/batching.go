package netloop

import "time"

// Load-aware batching: while the core's maxBatchDelay allows it, a short sleep before polling lets requests accumulate,
// so each system call here and on the nodes carries a larger batch.
const (
	// A delay below batchDelayFloor would be mostly the kernel's timer slack.
	batchDelayFloor   = 30 * time.Microsecond
	batchDelayCeiling = 400 * time.Microsecond
	// The last poll must have been small, or the loop is itself the bottleneck.
	batchMaxEvents = 128
	batchMaxBytes  = 512 << 10
	// batchMinClients different clients must have sent something during the last batchWindow, so that a single client
	// never waits, however deep its pipeline.
	batchMinClients = 4
	batchWindow     = 5 * time.Millisecond
)

// batcher decides how long a loop sleeps before polling, to increase the batch size. It counts active clients in
// numbered windows of batchWindow; conn.activeWindow is the last window in which a client was counted.
type batcher struct {
	windowNumber        uint32 // never zero after the first loop iteration
	windowEnd           time.Duration
	clientCount         int // counted in this window and still connected
	previousClientCount int // clientCount at the end of the previous window
	inputBytes          int // read in this loop iteration
}

// beginIteration resets inputBytes, and starts a new window if the current one has ended.
func (b *batcher) beginIteration(now time.Duration) {
	b.inputBytes = 0
	if now < b.windowEnd {
		return
	}
	b.previousClientCount = b.clientCount
	if now >= b.windowEnd+batchWindow {
		b.previousClientCount = 0
	}
	b.clientCount = 0
	b.windowNumber = max(b.windowNumber+1, 1)
	b.windowEnd = now + batchWindow
}

// recordInput counts size bytes read from c and, if c is a client, counts c once per window.
func (b *batcher) recordInput(c *conn, size int) {
	b.inputBytes += size
	if c.accepted && c.activeWindow != b.windowNumber {
		c.activeWindow = b.windowNumber
		b.clientCount++
	}
}

// removeClient uncounts a closed client, so that one that reconnects for each request does not count as many.
func (b *batcher) removeClient(c *conn) {
	if c.accepted && c.activeWindow == b.windowNumber {
		b.clientCount--
	}
}

// computeDelay returns how long to sleep before the next poll, given the eventCount of the last poll and the core's
// maxBatchDelay.
func (b *batcher) computeDelay(eventCount int, maxBatchDelay time.Duration) time.Duration {
	if maxBatchDelay < batchDelayFloor || eventCount > batchMaxEvents || b.inputBytes > batchMaxBytes ||
		max(b.clientCount, b.previousClientCount) < batchMinClients {
		return 0
	}
	return min(maxBatchDelay, batchDelayCeiling)
}

// When the nodes have a queue, a request that is sent a little later, in a larger batch, is answered no later. The
// queue shows as latency above a node's minimum, so network distance alone causes no delay.
const (
	// minDelayedPending is the average number of pending replies below which the loop never delays.
	minDelayedPending = 4
	// maxQueueingSample keeps one slow command from being mistaken for a queue.
	maxQueueingSample = 4 * time.Millisecond
	// shortBatchDelay is the limit if over a quarter of the reads are unshared.
	shortBatchDelay = 60 * time.Microsecond
	// averageScale is the fixed-point representation of 1. Each sample has a weight of 1/2^weightBits in its average.
	averageScale, weightBits = 1 << 16, 6
)

// DelayEstimator has the moving averages from which a Core derives its maxBatchDelay. Its zero value is ready.
type DelayEstimator struct {
	// queueingDelay is how long requests wait at the nodes.
	queueingDelay time.Duration
	// pendingCount is the number of replies that are pending when one arrives, and unsharedRatio the fraction of client
	// reads that are unshared. Both are in units of 1/averageScale.
	pendingCount, unsharedRatio int
}

// RecordReply adds a sample for a reply whose latency was queueingDelay above its node's minimum, and that left
// pendingCount others pending.
func (e *DelayEstimator) RecordReply(queueingDelay time.Duration, pendingCount int) {
	e.queueingDelay += (min(queueingDelay, maxQueueingSample) - e.queueingDelay) >> weightBits
	e.pendingCount += (pendingCount*averageScale - e.pendingCount) >> weightBits
}

// RecordRead adds a sample for a read from a client. An unshared read is one whose cost is mostly in system calls that it
// cannot share with other clients, such as those on a dedicated connection or on a new socket.
func (e *DelayEstimator) RecordRead(isUnshared bool) {
	sample := 0
	if isUnshared {
		sample = averageScale
	}
	e.unsharedRatio += (sample - e.unsharedRatio) >> weightBits
}

// GetMaxDelay returns how long the loop may wait while pendingCount replies are pending. The wait itself adds
// to the measured queueing delay, so using a third of that prevents positive feedback.
func (e *DelayEstimator) GetMaxDelay(pendingCount int) time.Duration {
	switch isMostlyUnshared := e.unsharedRatio > averageScale/4; {
	case e.pendingCount < minDelayedPending*averageScale, isMostlyUnshared && pendingCount < minDelayedPending:
		return 0
	case isMostlyUnshared:
		return min(e.queueingDelay/3, shortBatchDelay)
	}
	return e.queueingDelay / 3
}
