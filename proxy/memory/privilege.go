package memory

import (
	"sync/atomic"

	"github.com/slotwise/slotwise/internal/resp"
)

// privilege lets one buffer at a time grow beyond sharedLevel. Partial frames of unknown size could otherwise fill
// the memory and wait for each other forever. Requests and replies have one each, since a request may wait for replies.
type privilege struct {
	holder atomic.Pointer[resp.InputBuffer]
}

func (p *privilege) isHeldBy(buffer *resp.InputBuffer) bool { return p.holder.Load() == buffer }

// tryAcquire reports whether buffer holds the privilege afterwards.
func (p *privilege) tryAcquire(buffer *resp.InputBuffer) bool {
	return p.isHeldBy(buffer) || p.holder.CompareAndSwap(nil, buffer)
}

func (p *privilege) releaseIfHeldBy(buffer *resp.InputBuffer) {
	if p.isHeldBy(buffer) {
		p.holder.Store(nil)
	}
}

// HasPrivilege reports whether buffer may grow beyond the level at which others wait.
func (b *Budget) HasPrivilege(buffer *resp.InputBuffer) bool {
	return b.requestPrivilege.isHeldBy(buffer) || b.replyPrivilege.isHeldBy(buffer)
}

// EndPrivilege lets another buffer have the privilege that buffer has, if any.
func (b *Budget) EndPrivilege(buffer *resp.InputBuffer) {
	b.requestPrivilege.releaseIfHeldBy(buffer)
	b.replyPrivilege.releaseIfHeldBy(buffer)
}

// RetainReplyInput is resp.InputBuffer.Retain, and ends the privilege of a reply that has been consumed.
func (b *Budget) RetainReplyInput(buffer *resp.InputBuffer, rest []byte) {
	if len(rest) < buffer.Len() {
		b.replyPrivilege.releaseIfHeldBy(buffer)
	}
	buffer.Retain(rest)
}
