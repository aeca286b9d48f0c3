package proxy

import (
	"bytes"
	"slices"

	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/acl"
	"github.com/slotwise/slotwise/proxy/routing"
)

// multiBlock is one MULTI ... EXEC on the wire. It carries one request, which is a
// client's transaction or a single command, together with steps of the proxy's own:
// the guard, and SCRIPT LOAD. A node's rejection is then a top-level reply, whereas
// whatever a script returns is an element of EXEC's, so a script cannot forge a rejection.
//
// It never carries two requests, because other clients could tell: a server freezes
// TIME, and serves no blocked client, until EXEC ends.
type multiBlock struct {
	singleReplyReceiver
	request *request
	conn    *backendConn
	// steps has an entry for each command between MULTI and EXEC: the client's, or nil for the proxy's.
	steps         []*request
	receivedCount int
	// errors holds the first error reply of each source.
	errors [errorSourceCount][]byte
	// isMultiDenied: the node rejected MULTI, so it ran the commands one by one.
	isMultiDenied bool
}

// errorSource says which command got an error reply in a multiBlock. The sources are in
// descending order of how well they explain why nothing ran.
type errorSource uint8

const (
	nodeUnavailable errorSource = iota
	clientStep
	proxyStep
	execStep
	errorSourceCount
)

// sendInMulti writes r in a multiBlock, with the guard if its order or its script needs one.
func (q *slotQueue) sendInMulti(r *request, conn *backendConn) {
	b := conn.worker.multiBlocks.Get()
	b.request, b.conn, q.inFlight.hasMulti = r, conn, true
	q.beginRequest(r, conn)
	conn.socket.Write(resp.MultiFrame)
	hasGuard := q.slot < routing.PubSubSlot && (r.hasOrderGuard || r.needsGuard() && !r.isUnguarded)
	// A failover pauses the node at SPUBLISH, which a replica accepts. Only a guard behind it sees the demotion.
	isGuardLast := r.command.Notification == commands.Publish
	if hasGuard && !isGuardLast {
		b.writeGuard(q)
	}
	if r.transaction == nil {
		b.writeStep(r, r)
	} else {
		b.steps = slices.Grow(b.steps, len(r.transaction.queued.entries))
		needsSlotRepair := r.checkSlotRepair() == acl.Allowed
		for stored, expanded := range r.transaction.queued.iterateCommands {
			if !stored.isFinished {
				if b.writeStep(stored, expanded); needsSlotRepair && stored.script.IsCall() {
					b.writeSlotRepair()
				}
			}
		}
	}
	if hasGuard && isGuardLast {
		b.writeGuard(q)
	}
	conn.socket.Write(resp.ExecFrame)
	conn.expectReplies(b, len(b.steps)+2)
}

func (b *multiBlock) writeGuard(q *slotQueue) {
	b.conn.socket.Write(q.getGuardCheck())
	b.steps = append(b.steps, nil)
}

// writeStep writes one of the client's commands, after SCRIPT LOAD if it needs that. r has its frame, and
// stored stands for it in steps.
func (b *multiBlock) writeStep(stored, r *request) {
	if r.script.load == loadByCommand {
		b.conn.loadScript(&r.script)
		b.steps = append(b.steps, nil)
	}
	b.steps = append(b.steps, stored)
	if r.script.IsCall() {
		r.writeCall(b.conn, false)
	} else {
		writeOrGive(b.conn.socket, r.getFrameFor(b.conn, stored))
	}
}

// receiveReply implements receiver, for each reply from MULTI's to EXEC's.
func (b *multiBlock) receiveReply(_ *backendConn, reply []byte) {
	step := b.receivedCount - 1
	b.receivedCount++
	switch {
	case step == len(b.steps):
		b.handleExecReply(reply)
		b.releaseToPool()
	case step < 0:
		if b.isMultiDenied = resp.IsError(reply); b.isMultiDenied {
			b.conn.session.account.permissions.Invalidate()
		}
	case b.isMultiDenied && b.steps[step] != nil:
		b.steps[step].reply = append(b.steps[step].reply[:0], reply...)
	case resp.IsError(reply) && b.steps[step] != nil:
		b.recordError(clientStep, reply)
	case resp.IsError(reply):
		b.recordError(proxyStep, reply)
	}
}

// handleConnLoss is called for each missing reply, and tells the request at the last.
func (b *multiBlock) handleConnLoss(conn *backendConn) {
	if b.receivedCount++; b.receivedCount == len(b.steps)+2 {
		b.request.handleConnLoss(conn)
		b.releaseToPool()
	}
}

// getClient implements receiver.
func (b *multiBlock) getClient() *client { return b.request.client }

// awaitsCall implements receiver.
func (b *multiBlock) awaitsCall() bool {
	return slices.ContainsFunc(b.steps, func(r *request) bool { return r != nil && r.script.IsCall() })
}

// recordError keeps reply if it is the first error of its source. A cluster error counts as nodeUnavailable.
func (b *multiBlock) recordError(source errorSource, reply []byte) {
	if resp.ParseRetryable(reply).IsClusterError() {
		source = nodeUnavailable
	}
	if b.errors[source] == nil {
		b.errors[source] = bytes.Clone(reply)
	}
}

// getAbortCause returns the error that best explains why the node discarded the block.
func (b *multiBlock) getAbortCause() (errorSource, []byte) {
	source := nodeUnavailable
	for b.errors[source] == nil {
		source++
	}
	return source, b.errors[source]
}

// handleExecReply completes or retries the block's request, given the reply to EXEC.
func (b *multiBlock) handleExecReply(reply []byte) {
	r := b.request
	if r.connUse == useOversize {
		b.conn.returnToPool()
	}
	if resp.IsError(reply) && !isDiscardedReply(reply) {
		if cause, ok := bytes.CutPrefix(resp.Text(reply), []byte(resp.ExecAbortPrefix)); ok {
			reply = resp.Error(string(cause))
		}
		b.recordError(execStep, reply)
		r.isAborted = !b.isMultiDenied
	}
	switch {
	case r.transaction != nil:
		b.completeTransaction(reply)
	case b.isMultiDenied:
		b.completeWithoutMulti()
	case isDiscardedReply(reply):
		r.completeWithReply(b.conn, reply)
	case resp.IsError(reply):
		b.handleAbortedCommand()
	default:
		results := b.newResultReader(reply)
		result := results.readNext()
		if err := resp.ParseRetryable(result); err.IsClusterError() || !r.retryIfNotRun(err, b.conn, result) {
			r.completeWithReply(b.conn, result)
		}
	}
}

// resultReader reads the results of the client's commands from the array that EXEC has returned.
type resultReader struct {
	steps  []*request
	frames []byte
}

func (b *multiBlock) newResultReader(reply []byte) resultReader {
	_, frames := resp.Contents(reply)
	return resultReader{b.steps, frames}
}

// readNext returns the result of the client's next command, and skips those of the proxy's steps.
func (reader *resultReader) readNext() (result []byte) {
	for isClientStep := false; !isClientStep; reader.steps = reader.steps[1:] {
		if isClientStep, result = reader.steps[0] != nil, resp.UnexpectedReply; len(reader.frames) > 0 {
			result, reader.frames = resp.Cut(reader.frames)
		}
	}
	return result
}

// handleAbortedCommand gives a single command the reply that it would have got outside MULTI.
func (b *multiBlock) handleAbortedCommand() {
	r := b.request
	source, cause := b.getAbortCause()
	// Over maxmemory, Redis 7.0 queues nothing at all, although it still runs DEL.
	queuesNothing := resp.HasCode(cause, "OOM") && (b.errors[proxyStep] != nil || len(b.steps) == 1)
	switch {
	case source == nodeUnavailable && r.retryIfNotRun(resp.ParseRetryable(cause), b.conn, cause):
	case source == clientStep && acl.IsCommandDenied(cause) && r.retryIfRewriteDenied(cause):
	case source == clientStep && r.hideDeniedExtraKeys(cause):
		r.retryAfterError(cause, 0)
	case source == clientStep && !queuesNothing:
		r.completeWithReply(b.conn, cause)
	default:
		r.noMulti = !b.recordDeniedStep()
		r.retryAfterError(cause, r.countAttempt())
	}
}

// recordDeniedStep reports whether the block was discarded because the user may not run
// one of the proxy's steps. If so, the next attempt is planned without that step.
func (b *multiBlock) recordDeniedStep() bool {
	source, cause := b.getAbortCause()
	if source < proxyStep || !resp.HasCode(cause, "NOPERM") {
		return false
	}
	if source == execStep {
		b.conn.session.account.permissions.Invalidate()
		return false
	}
	b.conn.session.account.permissions.RecordDeniedStep(cause, b.request.hasOrderGuard)
	return true
}

// completeWithoutMulti handles a command that ran on its own, because the user has just lost MULTI.
func (b *multiBlock) completeWithoutMulti() {
	r := b.request
	reply := bytes.Clone(r.reply)
	if r.script.IsOpaque() && r.queue.inFlight.count > 1 && resp.ParseRetryable(reply).IsClusterError() {
		// The call may have forged the rejection, and its followers leave no time to check.
		b.conn.worker.counters.UnknownOutcomes++
		reply = resp.Error("ERR outcome unknown: the user lost the right to MULTI during the call, which returned: " + resp.DescribeError(reply))
	}
	r.receiveReply(b.conn, reply)
}

func (b *multiBlock) releaseToPool() {
	w := b.conn.worker
	clear(b.steps)
	if *b = (multiBlock{steps: b.steps[:0]}); cap(b.steps) > maxWindow {
		b.steps = nil
	}
	w.multiBlocks.Put(b)
}
