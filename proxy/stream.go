package proxy

import (
	"bytes"
	"errors"

	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/keymap"
	"github.com/slotwise/slotwise/proxy/pubsub"
)

// minStreamedReply is the size from which an incomplete reply is passed on as it arrives, where
// possible, instead of being buffered whole.
const minStreamedReply = 64 << 10

var (
	// discardedReply replaces a reply that can be neither streamed nor buffered.
	discardedReply   = resp.Error("ERR outcome unknown: the command has run, but its reply does not fit into the proxy's --max-memory")
	errInputTooLarge = errors.New("a message from the node does not fit into the proxy's --max-memory")
)

func isDiscardedReply(reply []byte) bool { return bytes.Equal(reply, discardedReply) }

// streamPartialReply passes on or discards what it can of the incomplete reply in data, and returns the rest.
func (conn *backendConn) streamPartialReply(data []byte) (rest []byte) {
	isLarge := max(len(data), conn.scanner.MinSize()) >= minStreamedReply
	if isLarge && !conn.isDiscarding && pubsub.IsUnusedMessage(conn.pushHandler, data) {
		conn.isDiscarding, conn.isDiscardingPush = true, true
	}
	if conn.isDiscarding {
		return data[conn.scanner.Release(len(data)):]
	}
	if conn.streamTarget == nil {
		if !isLarge || conn.isIdle() || resp.IsError(data) || resp.IsPush(data) {
			return data
		}
		if conn.streamTarget, conn.streamedBytes = conn.pending[conn.firstPending].receiver.getStreamTarget(), 0; conn.streamTarget == nil {
			return data
		}
	}
	size := conn.scanner.Release(len(data))
	conn.writeStreamPart(data[:size])
	return data[size:]
}

// getStreamTarget returns r if its reply is certain to be, unchanged, the next output to its client.
func (r *request) getStreamTarget() *request {
	if r != r.client.replies.head || r != r.queue.head || !r.mayStreamReply() || r.mayDiscardReply() || r.queue.conn.mayBeClosedForOthers() {
		return nil
	}
	return r
}

// mayStreamReply reports whether a successful reply to r reaches the client unchanged, and with no push inside it.
func (r *request) mayStreamReply() bool {
	isRewritten := keymap.HasKeysInReply(r.command) && r.client.worker.keyMapper.MayBeRenamed(r.command, r.getKey())
	return !r.isMuted && r.onFinish == nil && r.client.subscriber == nil && !r.isCollectionScan() && !isRewritten
}

func (conn *backendConn) writeStreamPart(part []byte) {
	conn.streamedBytes += len(part)
	conn.streamTarget.client.writePartialReply(part)
}

// writePartialReply writes a part of the reply to the client's oldest request.
func (c *client) writePartialReply(part []byte) {
	c.replies.isStreaming = true
	c.socket.Write(part)
	c.markDirty()
	c.checkOutputLimit()
}

// finishStream writes lastPart, and completes the request with a muted placeholder reply.
func (conn *backendConn) finishStream(lastPart []byte) {
	conn.writeStreamPart(lastPart)
	conn.streamTarget.client.replies.adjustWindow(conn.streamedBytes)
	conn.streamTarget.isMuted, conn.streamTarget = true, nil
	conn.popReceiver(1).receiveReply(conn, resp.OKReply)
}

// abortStream closes a client that has been sent part of a reply, since no error can follow that.
func (conn *backendConn) abortStream() {
	if conn.streamTarget != nil {
		conn.streamTarget.client.Close()
		conn.streamTarget = nil
	}
}

// discardPartialReply gives up on the incomplete reply. If that is no request's, or cannot be skipped, it closes the connection.
func (conn *backendConn) discardPartialReply() {
	if !conn.mayDiscardInput() {
		conn.closeWithError(errInputTooLarge)
		return
	}
	conn.isDiscarding = true
	conn.worker.memory.RetainReplyInput(&conn.input, conn.streamPartialReply(conn.input.Join(nil)))
}

// mayDiscardInput reports whether the buffered input is the start of a reply.
func (conn *backendConn) mayDiscardInput() bool {
	return !conn.isDiscarding && conn.streamTarget == nil && !conn.isIdle() && !resp.IsPush(conn.input.Join(nil))
}

// finishDiscard ends the discarding of a frame, and completes the command that it was the reply to, if any.
func (conn *backendConn) finishDiscard() {
	isReply := !conn.isDiscardingPush
	if conn.isDiscarding, conn.isDiscardingPush = false, false; isReply {
		conn.worker.counters.DiscardedReplies++
		conn.popReceiver(1).receiveReply(conn, discardedReply)
	}
}
