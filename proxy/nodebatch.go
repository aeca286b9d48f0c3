package proxy

import (
	"slices"

	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/routing"
	"github.com/slotwise/slotwise/proxy/scriptcall"
	"github.com/slotwise/slotwise/slots"
)

// nodeBatch is the part of a fastPathBatch that uses one connection. Its commands are written in one
// piece, and their replies are consumed a whole read at a time. It is their receiver.
type nodeBatch struct {
	// batch is nil once it has been converted to requests.
	batch           *fastPathBatch
	conn            *backendConn
	entries         []batchEntry
	frames, replies []byte
	// The first repliedCount entries have their replies. takeReply has returned the first takenCount of
	// those, which end at takenBytes in replies.
	repliedCount, takenCount, takenBytes int
	// requests stand for the entries that had no reply when the batch was converted.
	// convertedBytes is the offset in frames that the conversion has reached.
	requests       []*request
	convertedBytes int
}

// batchEntry is one command of a node batch.
type batchEntry struct {
	command              *commands.Command
	slot                 slots.Slot
	frameSize, replySize uint16
	// scriptIndex is, for a call, the index of its script in fastPathBatch.scripts.
	scriptIndex uint8
	// sharing is set only in batches of calls or of an MGET.
	sharing slotSharing
}

func (e batchEntry) isCall() bool { return e.command.Class == commands.Script }

// getKeyIndex returns the index of the command's only key among its arguments.
func (e batchEntry) getKeyIndex() int {
	if e.isCall() {
		return scriptcall.FirstKeyIndex
	}
	return max(e.command.SingleKey(), 1) // SingleKey is 0 for an MGET's part
}

// openNodeBatch adds a nodeBatch for node n, which may be nil. It returns nil if no connection is ready.
func (b *fastPathBatch) openNodeBatch(n *routing.Node) *nodeBatch {
	if !n.IsUsable() || b.session.getRoute(n).current == nil {
		return nil
	}
	w := b.client.worker
	nb := w.nodeBatches.Get()
	nb.batch, nb.conn = b, b.session.getRoute(n).current
	b.nodeBatches, w.latestNodeBatches[n.Index] = append(b.nodeBatches, nb), nb
	return nb
}

// fitsFastPath reports whether frame is a small, successful reply.
func fitsFastPath(frame []byte) bool {
	return !resp.IsError(frame) && !resp.IsPush(frame) && len(frame) <= maxFastPathFrame
}

// receiveRun takes the replies at the start of data for as long as they are complete and fit the fast path.
func (nb *nodeBatch) receiveRun(data []byte) (rest []byte) {
	if nb.batch == nil {
		return data
	}
	entries, count := nb.entries[nb.repliedCount:], 0
	for rest = data; count < len(entries) && len(rest) > 0; count++ {
		size, _ := nb.conn.scanner.Scan(rest) // the connection gets any error again
		if size == 0 || !fitsFastPath(rest[:size]) {
			break
		}
		entries[count].replySize, rest = uint16(size), rest[size:]
	}
	if count > 0 {
		nb.conn.popReceiver(count)
		nb.storeReplies(data[:len(data)-len(rest)], count)
	}
	return rest
}

// receiveReply passes a reply that receiveRun did not take to its request, converting the batch if necessary.
func (nb *nodeBatch) receiveReply(conn *backendConn, reply []byte) {
	nb.popRequest().receiveReply(conn, reply)
}

func (nb *nodeBatch) handleConnLoss(conn *backendConn) { nb.popRequest().handleConnLoss(conn) }

func (nb *nodeBatch) getStreamTarget() *request { return nb.peekRequest().getStreamTarget() }

func (nb *nodeBatch) getClient() *client {
	if nb.batch != nil {
		return nb.batch.client
	}
	return nb.requests[len(nb.requests)-1].client
}

func (nb *nodeBatch) awaitsCall() bool {
	return slices.ContainsFunc(nb.entries[nb.repliedCount:], batchEntry.isCall)
}

// storeReplies stores the next count replies, whose sizes are in their entries, and has the client write what it can.
func (nb *nodeBatch) storeReplies(replies []byte, count int) {
	b := nb.batch
	nb.observeReplies(count)
	nb.replies = append(nb.replies, replies...)
	nb.recordIfLogged(count, len(replies))
	for entries := nb.entries[nb.repliedCount:][:count]; len(entries) > 0; {
		runLength := 1
		for runLength < len(entries) && entries[runLength].command == entries[0].command && entries[runLength].scriptIndex == entries[0].scriptIndex {
			runLength++
		}
		nb.recordMetrics(entries[0], runLength)
		entries = entries[runLength:]
	}
	nb.repliedCount, b.inFlightCount = nb.repliedCount+count, b.inFlightCount-count
	b.client.writeBatchReplies()
}

// recordMetrics records that the node has run count commands with the name and script of e.
func (nb *nodeBatch) recordMetrics(e batchEntry, count int) {
	b, w := nb.batch, nb.conn.worker
	elapsed := w.now - b.arrivedAt
	nb.conn.node.Series.ObserveMany(elapsed, count)
	b.client.recordReply(e.command, nb.conn, elapsed)
	if !b.isMGET {
		w.counters.Command(e.command.ID).ObserveMany(elapsed, count)
	}
	if e.isCall() {
		w.getScriptSeries(b.getScript(e)).ObserveMany(elapsed, count)
	}
}

// takeReply advances to the next entry and returns its reply, which is empty if it has none yet.
func (nb *nodeBatch) takeReply() []byte {
	start := nb.takenBytes
	nb.takenBytes += int(nb.entries[nb.takenCount].replySize)
	nb.takenCount++
	return nb.replies[start:nb.takenBytes]
}

func (nb *nodeBatch) releaseToPool() {
	w := nb.conn.worker
	frames, replies := w.resetPooledBuffers(nb.frames, nb.replies, w.nodeBatches.Len())
	*nb = nodeBatch{entries: nb.entries[:0], requests: nb.requests[:0], frames: frames, replies: replies}
	w.nodeBatches.Put(nb)
}
