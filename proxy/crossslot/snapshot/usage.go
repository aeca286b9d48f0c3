package snapshot

import (
	"bytes"
	"time"

	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/crossslot"
	"github.com/slotwise/slotwise/proxy/crossslot/compute"
	"github.com/slotwise/slotwise/proxy/memory"
)

// These limits hold at any --max-memory. Beyond them, one command could occupy a node for as long as it takes to be failed over.
const (
	maxKeyCount     = 50_000
	maxElementCount = 5_000_000
	maxByteCount    = 1 << 30
)

const (
	// The memory of a command is estimated from the elements and bytes that it reads.
	memoryPerElement, memoryPerByte = 128, 3
	// minReservation is the estimate from which a command waits for the memory that others have reserved.
	minReservation          = 1 << 20
	reservationPollInterval = 5 * time.Millisecond
	// maxStatusReplySize bounds the replies to commands other than queries, which are never discarded.
	maxStatusReplySize = 64
	// maxInlineReplySize is the most bytes of replies that are parsed on the event loop.
	maxInlineReplySize = 128 << 10
)

var (
	// discardedReplyPrefix also begins the error with which the core replaces a reply that it cannot buffer.
	discardedReplyPrefix = []byte("-ERR outcome unknown")
	discardedReply       = resp.Error("ERR outcome unknown")
)

// usage limits the size of one command. A reservation keeps concurrent large commands from starting, and what has
// really been allocated is charged to the client.
type usage struct {
	executor *crossslot.Executor
	budget   *memory.Budget
	// elementCount and byteCount are what the current attempt's queries are expected to return, and replySize what they have.
	elementCount, byteCount, replySize int
	reservedSize, chargedSize          int
}

func formatKeyLimitError(commandName string) []byte {
	return resp.Errorf("ERR not run: '%s' over several slots is limited to %d keys", commandName, maxKeyCount)
}

// getElementLimit returns the most elements that one command may read.
func getElementLimit(budget *memory.Budget) int {
	return min(maxElementCount, budget.GetMaxRequestSize()/memoryPerElement)
}

const sizeErrorPrefix = "ERR not run: the keys are too large"

func isSizeError(reply []byte) bool { return bytes.HasPrefix(reply, []byte("-"+sizeErrorPrefix)) }

func (u *usage) formatSizeError(limit int, unit string) []byte {
	return resp.Errorf(sizeErrorPrefix+" for '%s' over several slots, whose size limit is %d %s; give them one hash tag",
		u.executor.Command.Name, limit, unit)
}

func (u *usage) formatMemoryError() []byte {
	return resp.Errorf(sizeErrorPrefix+" for '%s' over several slots, whose size limit is %d bytes of memory; "+
		"give them one hash tag, or raise the proxy's --max-memory", u.executor.Command.Name, u.budget.GetMaxRequestSize())
}

// beginAttempt forgets the previous attempt's reads. The reservation stays.
func (u *usage) beginAttempt() {
	u.elementCount, u.byteCount, u.replySize = 0, 0, 0
	u.chargeClient(-u.chargedSize)
}

func (u *usage) releaseAll() {
	u.beginAttempt()
	u.budget.AddReservation(-u.reservedSize)
}

func (u *usage) chargeClient(size int) {
	u.chargedSize += size
	u.executor.Client.ChargeTaskReplies(size, 0)
}

// admitQueries returns an error reply unless the expected replies to queries are within the limits. It may wait for memory.
func (u *usage) admitQueries(queries []compute.Query) (failure []byte) {
	for _, query := range queries {
		u.elementCount, u.byteCount = u.elementCount+query.ElementCount, u.byteCount+query.ByteCount
	}
	switch {
	case u.elementCount > maxElementCount:
		return u.formatSizeError(maxElementCount, "elements")
	case u.byteCount > maxByteCount:
		return u.formatSizeError(maxByteCount, "bytes")
	}
	return u.reserveMemory(u.elementCount*memoryPerElement + u.byteCount*memoryPerByte)
}

// admitReply reports whether a reply of size bytes may be kept, and if so counts it.
func (u *usage) admitReply(size int) bool {
	if size > maxStatusReplySize && 2*(u.replySize+size) > u.budget.GetMaxRequestSize() {
		return false
	}
	u.replySize += size
	u.chargeClient(size)
	return true
}

// admitComputation is admitQueries for the size bytes with which the result is derived from the replies.
func (u *usage) admitComputation(size int) (failure []byte) {
	if failure = u.reserveMemory(u.replySize + size); failure == nil {
		u.chargeClient(size)
	}
	return failure
}

// reserveMemory raises the reservation to size. Only a command that has none waits, so no two wait for each other.
func (u *usage) reserveMemory(size int) (failure []byte) {
	switch e := u.executor; {
	case size > u.budget.GetMaxRequestSize():
		return u.formatMemoryError()
	case size < minReservation || size <= u.reservedSize:
		return nil
	case u.reservedSize > 0:
		u.budget.AddReservation(size - u.reservedSize)
	default:
		for !u.budget.TryReservation(size) {
			if e.IsExpired() {
				return resp.Errorf("ERR not run: '%s' over several slots has waited in vain for %d bytes of the proxy's --max-memory", e.Command.Name, size)
			}
			e.Sleep(reservationPollInterval)
		}
	}
	u.reservedSize = size
	return nil
}
