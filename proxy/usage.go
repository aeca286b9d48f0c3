package proxy

import (
	"time"

	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/memory"
)

// This file connects the core to package memory: client implements memory.Consumer, and worker memory.Worker.

// maxOptionCount is how many arguments may follow a large one while the size of their command still counts as known.
const maxOptionCount = 8

// usageState is what a client records for GetMemoryUsage.
type usageState struct {
	// requestBytes is the sum of chargedBytes of the client's requests.
	requestBytes int
	// sentBytes is the socket's count of sent bytes, which was last seen to rise at progressedAt. emptyAt is when
	// the output queue was last seen empty.
	sentBytes             uint64
	progressedAt, emptyAt time.Duration
	// sourcePause is the state of the client's connection to a migration's source.
	sourcePause pauseState
}

// chargeBytes adds size, which may be negative, to the memory that the request counts against its client until it is released.
func (r *request) chargeBytes(size int) {
	r.chargedBytes += size
	r.client.usage.requestBytes += size
	r.client.worker.memory.CountGrowth(max(size, 0))
}

// ChargeTaskReplies implements task.Client. A task's request, if it has one, is its client's oldest.
func (c *client) ChargeTaskReplies(size, mergeCost int) bool {
	fits := mergeCost <= c.worker.memory.GetMaxRequestSize()
	if fits && c.replies.head != nil {
		c.replies.head.chargeBytes(size)
	}
	return fits
}

// getRequestBytes returns the memory of the commands that the client has sent, and that are parsed and unfinished.
func (c *client) getRequestBytes() int {
	size := c.usage.requestBytes
	if c.input.replay != nil {
		size += c.input.replay.log.GetMemoryUsage()
	}
	if c.transaction != nil {
		size += c.transaction.queued.size
	}
	if c.source != nil {
		size += c.source.GetMemoryUsage()
	}
	return size
}

func (c *client) getPartialRequest() memory.PartialRequest {
	parser := &c.input.parser
	request := memory.PartialRequest{FrameSize: parser.MinSize(), HasManyArgumentsLeft: parser.GetRemainingCount() > maxOptionCount}
	if c.transaction != nil {
		request.TransactionSize = c.transaction.queued.size
	}
	return request
}

// isQueuedForMemory reports whether the client, which holds size bytes, waits for memory that others will release.
// Large clients could wait for each other forever, unless one has the privilege to finish its request.
func (c *client) isQueuedForMemory(size int) bool {
	awaitsPrivilege := c.replies.pendingCount == 0 && c.getPartialRequest() != memory.PartialRequest{} &&
		!c.worker.memory.HasPrivilege(&c.input.buffer)
	if c.usage.sourcePause.waitingSince != 0 && c.source != nil && !c.source.HasMemoryPrivilege() {
		return true
	}
	return c.input.splitWait == splitWaiting || c.input.waitingSince != 0 && awaitsPrivilege ||
		c.input.waitingSince+c.usage.sourcePause.waitingSince != 0 && size <= memory.MaxQueuedSize
}

// measureOutput returns the memory of the client's output queue, and for how long the kernel has accepted none of it.
func (c *client) measureOutput() (size int, stalledFor time.Duration) {
	size, sentBytes := c.socket.GetOutputStatistics()
	if sentBytes != c.usage.sentBytes {
		c.usage.sentBytes, c.usage.progressedAt = sentBytes, c.worker.now
	}
	if size == 0 {
		c.usage.emptyAt = c.worker.now
	}
	return size, c.worker.now - max(c.usage.progressedAt, c.usage.emptyAt)
}

// GetMemoryUsage implements memory.Consumer.
func (c *client) GetMemoryUsage() (size int, isStalled bool) {
	outputSize, stalledFor := c.measureOutput()
	size = outputSize + c.replies.heldBytes + c.input.buffer.Cap() + c.getRequestBytes() +
		c.subscriber.GetMemoryUsage() + c.attributes.GetMemoryUsage() + c.tracking.getMemoryUsage() + c.getMonitorUsage()
	if c.watch != nil {
		size += len(c.watch.key)
	}
	for b := c.replies.firstBatch; b != nil; b = b.next {
		for _, nb := range b.nodeBatches {
			size += cap(nb.frames) + cap(nb.replies)
		}
	}
	// Held replies count too, because the reply that they wait for may itself be waiting for their memory.
	awaitsMemory := 2*c.replies.heldBytes > size || c.usage.sourcePause.waitingSince != 0
	if outputSize == 0 && (c.replies.pendingCount == 0 || c.blocked != nil || awaitsMemory) && !c.isQueuedForMemory(size) {
		stalledFor = c.worker.now - max(c.input.readAt, c.input.resumedAt, c.usage.progressedAt)
	}
	return size, stalledFor >= memory.StallTimeout
}

// EvictForMemory implements memory.Consumer. The client gets an error unless that would have to follow unread output.
func (c *client) EvictForMemory(size int) {
	c.worker.counters.MemoryEvictions++
	c.recordEviction("closing a client to free memory", "--max-memory")
	switch prefix := "ERR not run"; {
	case c.socket.Buffered() > 0 || c.replies.isStreaming:
		c.socket.Abort()
	case c.replies.pendingCount > 0:
		prefix = "ERR outcome unknown"
		fallthrough
	default:
		c.socket.Write(resp.Errorf("%s: the proxy is at its --max-memory, and closes this connection, which holds %d bytes", prefix, size))
	}
	c.Close()
}

// IterateConsumers implements memory.Worker.
func (w *worker) IterateConsumers(yield func(memory.Consumer) bool) {
	for _, c := range w.clients {
		if !yield(c) {
			return
		}
	}
}

// GetSharedUsage implements memory.Worker.
func (w *worker) GetSharedUsage() (size int) {
	for _, conns := range w.backendConns {
		for conn := range conns {
			size += conn.input.Cap()
		}
	}
	if w.cache != nil {
		size += int(w.cache.GetSize())
	}
	return size
}

// SetReadSize implements memory.Worker.
func (w *worker) SetReadSize(size int) { w.loop.SetReadSize(size) }

// RequestMemoryCheck implements memory.Worker.
func (w *worker) RequestMemoryCheck(isStarved bool) {
	w.loop.Post(func() {
		if !isStarved || w.now >= w.starvationCheckAt {
			w.checkMemory(isStarved)
		}
	})
}

// countMemoryGrowth follows a read or a write of size bytes. It may evict any client.
func (w *worker) countMemoryGrowth(size int) {
	if w.memory.CountGrowth(size); w.memory.IsCheckDue() {
		w.checkMemory(false)
	}
}

// checkMemory calls memory.Account.Check. It must not be called while a command is dispatched.
func (w *worker) checkMemory(isStarved bool) {
	if isStarved {
		w.starvationCheckAt = w.now + pauseCheckInterval/2
	}
	if w.cache != nil && (isStarved || w.memory.IsUnderPressure()) {
		w.cache.ReleaseMemory()
	}
	w.memory.Check(isStarved)
	w.counters.BufferBytes = w.memory.GetTotal()
	if w.memory.IsUnderPressure() {
		w.releaseBuffers()
		w.requests.Clear()
		w.nodeBatches.Clear()
	}
}

// releaseBuffers frees what the worker's reused buffers have kept of large commands and replies.
func (w *worker) releaseBuffers() {
	w.keyMapper.ReleaseBuffers()
	w.splitter.ReleaseBuffers()
	w.scratch, w.parsed, w.reparsed, w.keyIndexes = resetBuffer(w.scratch), resp.Request{}, resp.Request{}, nil
}
