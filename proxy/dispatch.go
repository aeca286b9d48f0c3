package proxy

import (
	"bytes"
	"fmt"
	"strings"

	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/keymap"
	"github.com/slotwise/slotwise/proxy/memory"
	"github.com/slotwise/slotwise/proxy/scriptcall"
	"github.com/slotwise/slotwise/proxy/task"
	"github.com/slotwise/slotwise/slots"
)

// maxSharedFrame is the size above which a command gets a dedicated connection. A server can be
// configured to close a connection for a larger one, but never for a smaller one.
const maxSharedFrame = 1<<20 - 64<<10

// parsedCommand is a client's command during its dispatch. It borrows the worker's buffers.
type parsedCommand struct {
	spec *commands.Command
	// Request is the command as the cluster must receive it, and original as it was before key mapping.
	*resp.Request
	original *resp.Request
}

// dispatchCommand validates a command, maps its keys, and passes it to the open transaction, to its
// handler or to forwardCommand. Like them, it returns false if it has stalled the client, in which
// case the command is parsed again later.
func (c *client) dispatchCommand(parsed *resp.Request) (isConsumed bool) {
	if c.debugger.IsActive() {
		return c.dispatchToDebugger(parsed)
	}
	w, args := c.worker, parsed.Args
	spec := w.commands.Lookup(args)
	if c.watch != nil && !c.awaitWatch(spec) {
		return false
	}
	if w.source != nil {
		if isHandled, isConsumed := c.dispatchDuringMigration(spec, parsed); isHandled {
			return isConsumed
		}
	}
	if w.proxy.sentinel != nil {
		if isHandled, isConsumed := c.dispatchToSentinel(spec, parsed); isHandled {
			return isConsumed
		}
	}
	if c.session == nil && !resp.IsHTTPWord(args[0]) {
		if c.source != nil {
			return c.dispatchToSource(spec, parsed)
		}
		if w.source.IsActive() || !c.mustAuthenticate && !isAuthCommand(spec, args) {
			c.startAdmission()
			return false
		}
	}
	if spec == nil && resp.IsHTTPWord(args[0]) {
		c.closeForHTTP()
		return true
	}
	if spec == nil || !spec.AcceptsCount(len(args)) {
		return c.rejectCommand(spec, w.commands.FormatCallError(args))
	}
	c.lastCommand = spec
	if c.session == nil || c.subscriber != nil || c.hasSelectFailed {
		if errorText := c.checkSessionState(spec); errorText != "" {
			return c.rejectCommand(spec, errorText)
		}
	}
	if w.pause != nil && c.postponeIfPaused(spec, args) {
		return false
	}
	if spec.Class >= commands.Standalone {
		return c.dispatchUnforwarded(spec, parsed)
	}
	if len(parsed.Frame) > memory.SmallSize {
		if errorText := w.memory.CheckCodeSize(spec.Name, args); errorText != "" {
			return c.rejectCommand(spec, errorText)
		}
	}
	if mayHaveDigest(spec, len(args)) && hasInvalidDigest(args) && w.supportsDigests() {
		return c.rejectCommand(spec, invalidDigestText)
	}
	if isAllowed, isConsumed := c.checkAccess(spec, args); !isAllowed {
		return isConsumed
	}
	if spec.Class == commands.Cluster {
		if isReady, isConsumed := c.awaitMovesBeforeFlush(spec); !isReady {
			return isConsumed
		}
		if w.isTrackedFlush(spec) {
			return c.dispatchTrackedFlush(parsed)
		}
	}
	command := parsedCommand{spec: spec, Request: parsed, original: parsed}
	namesDatabase := keymap.MayNameDatabase(spec)
	if namesDatabase {
		if isReady, isConsumed := c.prepareTargetDatabase(command); !isReady {
			return isConsumed
		}
	}
	if c.needsKeyMapping() || namesDatabase {
		if w.keyMapper.IsNamespace() {
			if isHandled, isConsumed := c.dispatchInNamespace(command); isHandled {
				return isConsumed
			}
		} else if isReady, isConsumed := c.prepareWrite(command); !isReady {
			return isConsumed
		}
		result := w.keyMapper.MapCommand(w.commands.Table, spec, parsed, c.attributes.GetDatabase())
		switch {
		case result.AwaitsRecord:
			return c.awaitRuleRecord(result.Command)
		case result.ErrorText != "":
			return c.rejectCommand(result.Command, result.ErrorText)
		}
		if command.spec, command.Request = result.Command, result.Request; result.IsMixedMove {
			return c.dispatchMixedMove(command)
		}
	}
	if w.cache != nil && c.tryCache(command) {
		return true
	}
	switch h := w.commands.getHandler(command.spec); {
	case c.tracking != nil && !c.trackCommand(command):
		return false
	case c.isDebugged(command.spec):
		return c.dispatchDebuggedCall(command)
	case c.transaction != nil && (h == nil || !h.bypassesMulti):
		return c.queueInTransaction(command)
	case h != nil:
		return c.runHandler(h, command)
	}
	return c.forwardCommand(command)
}

// needsKeyMapping reports whether all commands of the client must go through the key mapper.
func (c *client) needsKeyMapping() bool {
	return c.worker.keyMapper.IsActive() || c.isInEmulatedDatabase()
}

// getKeyMapping returns the mapping of the client's database, or nil if its keys keep their names.
func (c *client) getKeyMapping() *slots.Naming {
	return c.worker.keyMapper.GetMappingOf(c.attributes.GetDatabase())
}

// forwardCommand sends a command that needs no handler: on the fast path, or else through the queue of its slot.
func (c *client) forwardCommand(command parsedCommand) (isConsumed bool) {
	return c.tryFastPath(command) || c.routeCommand(command)
}

// routeCommand is forwardCommand without the fast path.
func (c *client) routeCommand(command parsedCommand) (isConsumed bool) {
	where, ok := c.locateCommand(command)
	switch {
	case !ok || !c.awaitWatchOfOtherSlot(where.slot):
		return false
	case where.crossSlotIndex > 0:
		return c.dispatchCrossSlot(command, &where)
	case where.errorText != "":
		return c.rejectCommand(command.spec, where.errorText)
	case command.spec.Class == commands.Blocking && where.keyIndex > 0:
		if timeout, mayBlock := command.spec.FindTimeout(command.Args); mayBlock {
			return c.startBlocking(command, &where, timeout)
		}
	}
	if where.script.isBarrier() && !c.followsAllRequests(where.slot) {
		return false
	}
	context, ok := c.takeContext(&where)
	switch {
	case !ok:
		return false
	case context.errorText != "":
		return c.rejectCommand(command.spec, context.errorText)
	case c.isDebugged(command.spec):
		return c.startDebuggingSession(command, where, context.text)
	}
	r := c.newForwardedRequest(command.spec, command.Request, &where)
	if where.script.contextRequest != nil {
		r.chargeBytes(r.attachContext(context.text))
	}
	if r.script.Kind == scriptcall.EvalSHA && !r.script.BySHA {
		// No socket buffer slows the client down for a body that the proxy adds.
		if r.chargeBytes(len(r.script.GetCode().Body)); c.usage.requestBytes > maxSharedFrame {
			c.stallInput(c.replies.pendingCount / 2)
		}
	}
	r.chooseConnUse()
	c.submitRequest(r, where.slot)
	return true
}

// preparation is the result of prepareCommand for the command whose inputState.commandIndex is commandIndex.
type preparation struct {
	commandIndex uint64
	failure      []byte
}

// prepareCommand is suspendDuring for a body that returns nil or an error reply. When the current command is dispatched again,
// getPreparation has that result.
func (c *client) prepareCommand(body func(*task.Task) (failure []byte)) (isConsumed bool) {
	return c.suspendDuring(func(t *task.Task) {
		failure := bytes.Clone(body(t))
		c.input.preparation = &preparation{c.input.commandIndex, failure}
	})
}

// getPreparation returns the result of the latest prepareCommand for the current command, or nil.
func (c *client) getPreparation() *preparation {
	if p := c.input.preparation; p != nil && p.commandIndex == c.input.commandIndex {
		return p
	}
	return nil
}

// submitRequest appends r to the client's reply queue, and to its queue for slot.
func (c *client) submitRequest(r *request, slot slots.Slot) {
	c.enqueueRequest(r)
	q := c.getSlotQueue(slot)
	if q.appendRequest(r); q.inFlight.count > 0 && q.conn.node.GetRoundTripTime() >= minLeaseRoundTrip {
		c.input.overlapSweepCount = maxOverlapSweeps
	}
}

// rejectCommand replies to a command, whose spec may be nil, with an error. As on a server, that
// aborts an open transaction. It returns true, the result of dispatchCommand.
func (c *client) rejectCommand(spec *commands.Command, errorText string) (isConsumed bool) {
	if c.transaction != nil {
		c.transaction.isAborted = true
		if spec != nil && spec.Name == "exec" {
			c.discardTransaction()
			errorText = formatExecAbort(strings.TrimPrefix(errorText, resp.ExecAbortPrefix))
		}
	}
	return c.replyLocally(spec, resp.Error(errorText))
}

// checkSessionState returns the error text for a command that the connection's state rules out, or "".
func (c *client) checkSessionState(spec *commands.Command) string {
	switch {
	case c.session == nil && !spec.Has(commands.NoAuth):
		return "NOAUTH Authentication required."
	case c.isInSubscribedMode() && !spec.IsAllowedWhileSubscribed():
		return fmt.Sprintf("ERR Can't execute '%s': only (P|S)SUBSCRIBE / (P|S)UNSUBSCRIBE / PING / QUIT / RESET are allowed in this context", spec.Name)
	case c.hasSelectFailed && spec.UsesDatabase():
		return "ERR no database is selected, because the last SELECT failed; send SELECT 0 to use database 0, or raise --databases if the index was out of range"
	}
	return ""
}

// awaitRuleRecord suspends the client until the record of key rules changes, or rejects the command after the wait timeout.
func (c *client) awaitRuleRecord(spec *commands.Command) (isConsumed bool) {
	w := c.worker
	record, deadline := w.keyMapper.GetRecord(), c.input.readAt+w.proxy.Limits.WaitTimeout
	if w.now >= deadline {
		return c.rejectCommand(spec, "CLUSTERDOWN not run: the key rules recorded in the cluster could not be read or registered in time")
	}
	return c.suspendDuring(func(t *task.Task) {
		for w.keyMapper.GetRecord() == record && w.now < deadline && !c.isClosed() {
			t.Pause(deadline)
		}
	})
}
