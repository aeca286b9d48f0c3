package memory

import "github.com/slotwise/slotwise/internal/resp"

// MaxQueuedSize is how much a consumer may hold while it waits for more memory, without counting as stalled.
const MaxQueuedSize = 2 << 20

// scriptBacklogsPerLimit divides the limit into the bound of MayQueueScriptBody.
const scriptBacklogsPerLimit = 64

// poolsPerLimit divides the limit into the bound of MayPoolBuffers.
const poolsPerLimit = 256

// PartialRequest describes the incomplete command and the open transaction of a client.
type PartialRequest struct {
	// FrameSize is a lower bound on the size of the incomplete command, or 0. TransactionSize is 0 outside a transaction.
	FrameSize, TransactionSize int
	// HasManyArgumentsLeft: the command may be far larger than FrameSize.
	HasManyArgumentsLeft bool
}

// GrowRequestBuffer makes room in buffer for the next read of a client's input. A large request of unknown size stops at
// sharedLevel unless it gets the privilege. The caller must call EndPrivilege after the request.
func (a *Account) GrowRequestBuffer(buffer *resp.InputBuffer, request PartialRequest) Grant {
	growUpToLevel := func(level int64) Grant {
		grant := a.growUpToLevel(buffer, request.FrameSize, a.GetMaxRequestSize(), level)
		if grant == Granted && request.TransactionSize > SmallSize && a.used.Load() > a.getLevel(level) {
			return MustWait
		}
		return grant
	}
	heldSize, level := request.TransactionSize+buffer.Len(), int64(exhaustionLevel)
	if (request.HasManyArgumentsLeft || request.TransactionSize > SmallSize) && !a.isSmallFrame(heldSize) {
		level = sharedLevel
	}
	grant := growUpToLevel(level)
	if grant != MustWait || request == (PartialRequest{}) || heldSize <= SmallSize || !a.requestPrivilege.tryAcquire(buffer) {
		return grant
	}
	if grant = growUpToLevel(privilegedRequestLevel); grant == MustWait && request.TransactionSize+buffer.Cap() <= MaxQueuedSize {
		a.EndPrivilege(buffer) // it is never evicted as stalled, so it would block the others until their timeout
	}
	return grant
}

// CountSplitBytes adds size, which may be negative, to the memory of the parts of all large split commands.
func (b *Budget) CountSplitBytes(size int) { b.splitBytes.Add(int64(size)) }

// MaySplit reports whether another large command may be split. Its parts can take a hundred times its size, and
// evicting its client would not free those that are in flight.
func (b *Budget) MaySplit() bool {
	return b.splitBytes.Load() < b.getLevel(splitLevel) || !b.IsUnderPressure()
}

// MayQueueScriptBody reports whether a backend connection with unsentSize bytes of output may take a script's body only
// so that its call can have followers. The copies belong to no consumer.
func (b *Budget) MayQueueScriptBody(unsentSize int) bool {
	return int64(unsentSize) < b.limit/scriptBacklogsPerLimit
}

// MayPoolBuffers reports whether a value may keep size bytes of buffers when it joins pooledCount others in a pool.
// A pool belongs to no consumer, so this bounds it, at the limit divided by poolsPerLimit, times the logarithm of its length.
func (b *Budget) MayPoolBuffers(size, pooledCount int) bool {
	return int64(size)*int64(pooledCount) <= b.limit/poolsPerLimit && !b.IsUnderPressure()
}
