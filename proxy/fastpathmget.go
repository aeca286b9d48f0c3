package proxy

import (
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/slots"
)

// The header of an MGET with one key, and that of its reply.
const oneKeyMGETHeader, oneValueHeader = "*2\r\n$4\r\nMGET\r\n", "*1\r\n"

// tryFastPathMGET sends an MGET whose keys are all in different slots as a batch of its own, with a
// command for each part that splitCommand would make. It reports whether it could.
func (c *client) tryFastPathMGET(command parsedCommand) bool {
	keys := command.Args[1:]
	if c.expectsLease(len(command.Frame), countMGETUnits(len(keys))) {
		return false // later commands would use other connections, and so wait for the replies to what is sent now
	}
	c.sendOpenBatch()
	if last := c.replies.lastBatch; len(keys) < 2 || len(keys) > maxWindow || !c.mayUseFastPath(command.Frame) || last != nil && !last.mayPrecede(nil) {
		return false
	}
	b := c.newBatch()
	for _, key := range keys {
		slot := slots.Of(key)
		nb := b.getNodeBatch(slot)
		if nb == nil {
			break
		}
		start := len(nb.frames)
		nb.frames = resp.AppendBulk(append(nb.frames, oneKeyMGETHeader...), key)
		b.addEntry(nb, batchEntry{command: command.spec, slot: slot}, len(nb.frames)-start)
	}
	if len(b.order) < len(keys) || b.markSharedSlots() {
		b.releaseToPool()
		return false
	}
	b.isMGET = true
	c.replies.appendBatch(b)
	c.replies.pendingCount++
	c.sendOpenBatch()
	return true
}

// writeMGETReply writes the MGET's reply if all of its parts have theirs, and reports whether it did.
func (b *fastPathBatch) writeMGETReply() bool {
	if b.inFlightCount > 0 {
		return false
	}
	w := b.client.worker
	out := resp.AppendHeader(w.scratch[:0], '*', len(b.order))
	for _, nb := range b.order {
		out = append(out, nb.takeReply()[len(oneValueHeader):]...)
	}
	w.scratch = out
	w.counters.Command(b.nodeBatches[0].entries[0].command.ID).Observe(w.now-b.arrivedAt, false)
	b.observeMGETReply(len(out))
	b.client.writeReplies(out, 1)
	return true
}

// convertToSplit appends the split request that the MGET's batch stands for to the client's reply queue.
func (b *fastPathBatch) convertToSplit() {
	parent := b.client.newRequest(b.nodeBatches[0].entries[0].command)
	parent.arrivedAt = b.arrivedAt
	b.client.replies.appendRequest(parent)
	s := &parent.split
	for i, nb := range b.order {
		part, reply := nb.convertNextEntry()
		part.parent = parent
		parent.holdPartReply(part, reply)
		s.parts, s.order = append(s.parts, part), append(s.order, uint16(i))
		if len(reply) == 0 {
			s.unfinishedCount++
		}
	}
	if s.unfinishedCount == 0 { // it was only waiting for earlier replies
		parent.holdReply(parent.joinParts())
	}
}
