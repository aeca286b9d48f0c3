// Package memory keeps the buffers of all workers within the memory limit of the process.
//
// Each worker has an Account. It measures the worker's clients whenever their buffers may have grown by a small
// fraction of the limit, so that forwarding only adds to a counter. A large input buffer is reserved before it is
// allocated. As the total rises, reads shrink, then sockets are paused, and last the largest consumers are evicted.
package memory

import (
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"
)

// The levels of buffer memory, in sixteenths of the limit. The rest is for the script registry, idle connections,
// the copies that are made while a request or reply is processed, and garbage.
const (
	// From pressureLevel, reads are small, and a client's replies are read only as fast as it takes them.
	pressureLevel = 4
	// Large frames of unknown size stop at sharedLevel, which leaves room for one of them to finish below evictionLevel.
	sharedLevel = 5
	// At exhaustionLevel, no client's input may grow, and clients that hold requests are not read.
	exhaustionLevel = 8
	// privilegedRequestLevel replaces both for the request that may finish.
	privilegedRequestLevel = 9
	// Above evictionLevel, the largest consumers are evicted until the total is at exhaustionLevel.
	evictionLevel = 10
	// Above emergencyLevel, a worker does not wait for another worker to evict a larger consumer.
	emergencyLevel = 12
	// Exempt consumers keep their exemption while together they are within exemptLevel, beside which the largest request fits.
	exemptLevel = 1

	maxRequestLevel  = 7
	maxReplyLevel    = 4
	maxRegistryLevel = 4
	splitLevel       = 1
	analysisLevel    = 4
)

const (
	// StallTimeout is how long a consumer must have made no progress to count as stalled.
	StallTimeout = time.Second
	// SmallSize is the size up to which a buffer needs no reservation, and a consumer is never paused.
	SmallSize = 64 << 10
	// checksPerLimit is the number of measurements while all workers' buffers grow by the limit.
	checksPerLimit = 32
)

// Budget is the memory limit that the workers share.
type Budget struct {
	limit int64
	// used is the sum of the accounts' totals.
	used                             atomic.Int64
	accounts                         []*Account
	isFull                           atomic.Bool
	replyPrivilege, requestPrivilege privilege
	splitBytes, reservedBytes        atomic.Int64
	analyses                         *semaphore.Weighted
}

// NewBudget returns the budget of a process whose memory is limited to limit bytes.
func NewBudget(limit int64) *Budget {
	b := &Budget{limit: limit}
	b.analyses = semaphore.NewWeighted(b.getLevel(analysisLevel))
	return b
}

// GetLimit returns the limit of the whole process.
func (b *Budget) GetLimit() int64 { return b.limit }

// GetMaxRegistrySize returns the most memory that the script registry may take.
func (b *Budget) GetMaxRegistrySize() int64 { return b.getLevel(maxRegistryLevel) }

func (b *Budget) getLevel(sixteenths int64) int64 { return b.limit / 16 * sixteenths }

func (b *Budget) isSmallFrame(size int) bool { return int64(size) < b.limit/smallFramesPerLimit }

// GetMaxRequestSize returns the most memory that one command, one transaction or a client's unparsed input may take.
func (b *Budget) GetMaxRequestSize() int { return int(b.getLevel(maxRequestLevel)) }

// GetMaxReplySize returns the size of the largest reply that may be buffered whole.
func (b *Budget) GetMaxReplySize() int { return int(b.getLevel(maxReplyLevel)) }

// IsUnderPressure reports whether backpressure applies at small backlogs.
func (b *Budget) IsUnderPressure() bool { return b.used.Load() > b.getLevel(pressureLevel) }

// IsExhausted reports whether no client's input may grow.
func (b *Budget) IsExhausted() bool { return b.used.Load() > b.getLevel(exhaustionLevel) }

// tryReserve adds size to the used memory, unless that would exceed level.
func (b *Budget) tryReserve(size, level int64) bool {
	return addIfWithin(&b.used, size, b.getLevel(level))
}

// addIfWithin adds size to counter unless the sum exceeds limit, and reports whether it did.
func addIfWithin(counter *atomic.Int64, size, limit int64) bool {
	for {
		used := counter.Load()
		if used+size > limit {
			return false
		}
		if counter.CompareAndSwap(used, used+size) {
			return true
		}
	}
}
