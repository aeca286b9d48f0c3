package proxy

import "github.com/slotwise/slotwise/proxy/scriptcall"

// convertToRequests replaces the client's fast path batches with the requests that they stand for.
func (c *client) convertToRequests() {
	b := c.replies.firstBatch
	c.replies.firstBatch, c.replies.lastBatch = nil, nil
	for b != nil {
		for _, nb := range b.nodeBatches {
			for _, e := range nb.entries[:nb.takenCount] {
				nb.convertedBytes += int(e.frameSize)
			}
		}
		if b.isMGET {
			b.convertToSplit()
		} else {
			b.convertEntries()
		}
		c.replies.tail.endsRead = b.isSent
		next := b.next
		b.releaseToPool()
		b = next
	}
}

// convertEntries appends a request to the client's reply queue for each command whose reply has not been written.
func (b *fastPathBatch) convertEntries() {
	for _, nb := range b.order[b.writtenCount:] {
		r, reply := nb.convertNextEntry()
		if b.client.replies.appendRequest(r); len(reply) > 0 {
			r.holdReply(reply)
		}
	}
}

// convertNextEntry returns the request for the node batch's next entry, and its reply if it has one.
// If not, the request is put in its slot queue, as in flight if the batch was sent.
func (nb *nodeBatch) convertNextEntry() (r *request, reply []byte) {
	b, e := nb.batch, nb.entries[nb.takenCount]
	c, parsed := b.client, &b.client.worker.reparsed
	parsed.Index(nb.frames[nb.convertedBytes:][:e.frameSize])
	nb.convertedBytes += int(e.frameSize)
	where := location{slot: e.slot, keyIndex: e.getKeyIndex()}
	if e.isCall() {
		where.script.Call = scriptcall.New(e.command, parsed, 1, 1)
		where.script.SetScript(b.getScript(e))
	}
	r = c.newForwardedRequest(e.command, parsed, &where)
	r.session, r.arrivedAt = b.session, b.arrivedAt
	if reply = nb.takeReply(); len(reply) > 0 {
		return r, reply
	}
	q := c.getSlotQueue(e.slot)
	if q.appendRequest(r); b.isSent {
		if e.sharing != sharesNothing {
			r.hasOrderGuard, r.script.load = e.sharing == sharesSlot, loadByBody
		}
		q.markSent(nb.conn, e.isCall() && e.sharing == sharesNothing)
		r.sentAt, nb.requests = b.arrivedAt, append(nb.requests, r)
	}
	return r, nil
}

// peekRequest returns the request for the node batch's first command in flight, converting the batch if necessary.
func (nb *nodeBatch) peekRequest() *request {
	if nb.batch != nil {
		nb.batch.client.convertToRequests()
	}
	return nb.requests[len(nb.requests)-(len(nb.entries)-nb.repliedCount)]
}

// popRequest is peekRequest for a command that is no longer in flight. It releases the node batch after the last.
func (nb *nodeBatch) popRequest() *request {
	r := nb.peekRequest()
	if nb.repliedCount++; nb.repliedCount == len(nb.entries) {
		nb.releaseToPool()
	}
	return r
}
