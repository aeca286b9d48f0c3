package proxy

import (
	"cmp"
	"slices"
	"strings"

	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/internal/scripts"
	"github.com/slotwise/slotwise/proxy/acl"
	"github.com/slotwise/slotwise/proxy/crossslot"
	"github.com/slotwise/slotwise/proxy/routing"
	"github.com/slotwise/slotwise/slots"
)

// transaction collects the commands between MULTI and EXEC. Nothing reaches the cluster before EXEC, so
// a rejected transaction has run nothing, and a redirected one can be sent again whole.
type transaction struct {
	queued queuedCommands
	// key is the first key queued or watched, which determines slot. scriptKey is the first that a call
	// declares or builds. Each is nil until there is one.
	key, scriptKey []byte
	slot           slots.Slot
	// isSlotTentative: only some runs of a call use key, so any other key replaces it.
	isSlotTentative bool
	// carriedScripts has, by SHA, the scripts whose bodies are in queued commands.
	carriedScripts map[string]*scripts.Script
	// nextResult is the result that a task has computed for the command that is next in the client's input.
	nextResult []byte
	// notification is the strongest among the queued commands.
	notification      commands.Notification
	isAborted         bool
	subscriberQueries subscriberQueries
	// commandCount is the number of commands that the client has queued.
	commandCount int
	// split is nil unless the keys span slots.
	split *splitTransaction
	sole  *soleCommand
	// session is that of the watch, or of the first command that uses a database. It is nil until there is one.
	session *session
	// spansSessions: a later one has another session. hasTransfer: a command may use two databases.
	spansSessions, hasTransfer bool
	// originalSelection is set once a queued SELECT has replaced it.
	originalSelection *databaseSelection
}

var multiDeniedReply = resp.Error("ERR outcome unknown: the user lost the right to MULTI after it was accepted, so the queued commands may have run one by one")

func (c *client) serveMulti([][]byte) []byte {
	if c.transaction != nil {
		return resp.Error("ERR MULTI calls can not be nested")
	}
	// A client that sent MULTI in one write with a WATCH that failed relies on a protection that it does not have.
	c.transaction = &transaction{slot: routing.PubSubSlot, isAborted: c.followsFailedWatch(c.input.unparsedBytes)}
	if c.watchFailedBytes = 0; c.watch != nil {
		c.transaction.key, c.transaction.slot, c.transaction.session = c.watch.key, c.watch.slot, c.session
	}
	return resp.OKReply
}

func (c *client) serveDiscard([][]byte) []byte {
	if c.transaction == nil {
		return resp.Error("ERR DISCARD without MULTI")
	}
	c.discardTransaction()
	return resp.OKReply
}

// discardTransaction ends the client's transaction and watch, where it has them.
func (c *client) discardTransaction() {
	if c.transaction != nil {
		if original := c.transaction.originalSelection; original != nil {
			c.setSelection(*original)
		}
		c.transaction.queued.releaseRequests()
		c.transaction = nil
	}
	c.endWatch()
}

// queueInTransaction adds command to the open transaction, or rejects it. Its result is that of dispatchCommand.
func (c *client) queueInTransaction(command parsedCommand) (isConsumed bool) {
	where, result, errorText, ok := location{}, []byte(nil), "", true
	if sole := c.transaction.sole; sole != nil {
		c.transaction.sole, c.transaction.queued.size = nil, 0
		errorText = c.queueWithOthers(sole)
	}
	switch spec := command.spec; {
	case errorText != "":
	case spec.Has(commands.NoMulti):
		errorText = "ERR Command not allowed inside a transaction"
	case spec.Class <= commands.AnyNode:
		if where, ok = c.locateCommand(command); !ok || !c.maySplitTransaction() && !c.confirmSlotConflict(command.Args, &where) {
			return false
		}
		if where.crossSlotIndex > 0 && spec.Class != commands.Split {
			return c.queueMultiKeyCommand(command)
		}
		if errorText = c.checkTransactionSession(spec); errorText == "" {
			result, errorText = c.checkTransactionSlot(command, &where)
		}
	case spec.Class >= commands.Standalone: // dispatchUnforwarded has computed the result
		result, c.transaction.nextResult = c.transaction.nextResult, nil
	case spec.IsFlush() && c.transaction.commandCount == 0 && c.watch == nil && !c.worker.keyMapper.IsNamespace():
		return c.queueSoleCommand(spec, command.original)
	case spec.IsRefusedInMulti():
		errorText = spec.FormatMultiRefusal()
	case spec.Name == "unwatch":
		result = resp.OKReply
	case spec.Name == "monitor":
		result = monitorInMultiReply
	case spec.Name == "select":
		result, errorText, ok = c.prepareSelect(command.Args[1])
	case spec.Name == "script|load", spec.Name == "script|exists":
		result, errorText, ok = c.locateScriptCommand(command, &where)
	case spec.Name == "client|caching": // it takes effect at once, since that ends with the transaction even if it does not run
		if isAllowed, isConsumed := c.requirePermission(spec, acl.ClientCaching); !isAllowed {
			return isConsumed
		}
		result = c.serveClientCaching(command.Args)
	}
	if !ok {
		return false
	}
	if errorText != "" {
		return c.rejectCommand(command.spec, errorText)
	}
	if c.transaction.commandCount++; where.crossSlotIndex > 0 {
		c.queuePieces(command, where.keyIndexes)
	} else {
		r := c.newForwardedRequest(command.spec, command.Request, &where)
		r.reply, r.isFinished = append(r.reply, result...), result != nil
		c.transaction.appendRequest(r, &where)
	}
	return c.replyLocally(nil, resp.QueuedReply)
}

// getTransactionMode returns the mode that a transaction of the client needs if its keys span slots.
func (c *client) getTransactionMode() commands.CrossSlotMode {
	if c.watch != nil {
		return commands.CrossSlotNever
	}
	return commands.CrossSlotSplit
}

func (c *client) maySplitTransaction() bool {
	return c.getTransactionMode() <= c.worker.proxy.CrossSlot
}

// checkTransactionSlot checks command, at where, against the open transaction. It returns a result
// that EXEC gives for the command without running it, or an error text that rejects it, or neither.
func (c *client) checkTransactionSlot(command parsedCommand, where *location) (result []byte, errorText string) {
	w, tx, args := c.worker, c.transaction, command.Args
	switch isConflict := where.conflictsWith(tx, args); {
	case where.crossSlotIndex > 0 && !c.maySplitTransaction():
		return nil, w.formatKeysError(listKeys(command.spec, args), c.getTransactionMode())
	case where.crossSlotIndex > 0:
		return nil, crossslot.CheckSize(command.Request, where.keyIndexes)
	case isConflict && !c.maySplitTransaction():
		return nil, w.formatKeysError([][]byte{tx.key, where.getKey(args)}, c.getTransactionMode())
	case isConflict:
		tx.markSplit()
	}
	switch name := command.spec.Name; {
	case (name == "mset" || name == "msetnx") && len(args)%2 == 0 && c.maySplitTransaction(): // a node would report the keys' slots first
		return resp.Errorf("ERR wrong number of arguments for '%s' command", name), ""
	case where.errorText != "" && !where.script.IsCall():
		return resp.Error(where.errorText), "" // a server, too, reports an invalid key count only in EXEC
	}
	return nil, where.errorText
}

// appendRequest queues r, whose location is where. r must not be used afterwards.
func (tx *transaction) appendRequest(r *request, where *location) {
	if call := &r.script; call.Script != nil && (call.isUnregistered || !call.IsCall()) {
		if tx.carriedScripts == nil {
			tx.carriedScripts = map[string]*scripts.Script{}
		}
		tx.carriedScripts[string(call.Script.Original.SHA)] = call.Script
	}
	if where.keyIndex > 0 || where.builtKey != nil {
		tx.recordKey(r.getKey(), where)
	}
	if tx.session == nil && r.command.UsesDatabase() {
		tx.session = r.session
	}
	tx.recordNotification(r)
	tx.subscriberQueries.recordRequest(r)
	tx.queued.appendCommand(r, where)
}

func (tx *transaction) recordNotification(r *request) {
	if notification := r.getNotification(); notification != commands.NoNotification {
		tx.notification = max(tx.notification, notification, commands.PushWithWrite)
	}
}

// recordKey notes key, which selects the slot of a queued command at where.
func (tx *transaction) recordKey(key []byte, where *location) {
	if tx.key == nil || tx.isSlotTentative && !where.isSlotTentative {
		tx.key, tx.slot, tx.isSlotTentative = append([]byte{}, key...), where.slot, where.isSlotTentative
		if tx.scriptKey != nil {
			tx.scriptKey = tx.key
		}
	}
	if where.script.HasSlot() && tx.scriptKey == nil {
		if tx.scriptKey = tx.key; where.slot == tx.slot {
			tx.scriptKey = append([]byte{}, key...)
		}
	}
}

// dispatchExec submits the open transaction as one request.
func (c *client) dispatchExec(command parsedCommand) (isConsumed bool) {
	tx := c.transaction
	switch {
	case tx == nil:
		return c.replyLocally(command.spec, resp.Error("ERR EXEC without MULTI"))
	case tx.isAborted:
		return c.failTransaction(command.spec, resp.Error("EXECABORT Transaction discarded because of previous errors."))
	case tx.sole != nil:
		return c.dispatchSoleCommand()
	case tx.split != nil:
		return c.dispatchSplitExec(command)
	case tx.notification == commands.Publish && !c.followsAllRequests(tx.slot), !tx.subscriberQueries.fetchResults(c):
		return false
	case tx.subscriberQueries.errorText != "":
		return c.rejectCommand(command.spec, tx.subscriberQueries.errorText)
	}
	r := c.newExecRequest(command.spec)
	if c.watch != nil {
		r.connUse = useWatch
		c.stallInput(0)
	} else if tx.queued.size > maxSharedFrame {
		r.connUse = useOversize
	}
	c.submitRequest(r, tx.slot)
	return true
}

// failTransaction discards the open transaction, and answers its EXEC, whose command is spec, with errorReply. It returns true.
func (c *client) failTransaction(spec *commands.Command, errorReply []byte) (isConsumed bool) {
	c.discardTransaction()
	return c.replyLocally(spec, errorReply)
}

// newExecRequest returns a request for EXEC, whose command is spec, that takes over the open transaction.
func (c *client) newExecRequest(spec *commands.Command) *request {
	r, tx := c.newRequest(spec), c.transaction
	r.transaction, r.coversSlot, c.transaction = tx, true, nil
	r.chargeBytes(tx.queued.size)
	c.input.mayRegisterScript = c.input.mayRegisterScript || tx.carriedScripts != nil
	if r.session = cmp.Or(tx.session, r.session); c.watch != nil {
		r.onFinish = c.endWatchAfterExec
	}
	if tx.originalSelection != nil {
		c.undoSelectUnlessRun(r)
	}
	return r
}

// completeTransaction handles the node's reply to a client's EXEC.
func (b *multiBlock) completeTransaction(reply []byte) {
	exec := b.request
	if exec.connUse == useWatch && exec.client.watch != nil {
		exec.client.watch.setExecuted(!b.isMultiDenied)
	}
	switch {
	case b.isMultiDenied:
		reply = multiDeniedReply
	case isDiscardedReply(reply):
	case resp.IsError(reply):
		if reply = b.retryTransaction(); reply == nil {
			return
		}
	case !resp.IsNull(reply):
		reply = b.buildExecReply(reply)
	}
	exec.completeWithReply(b.conn, reply)
}

// retryTransaction leaves a transaction that the node discarded in its slot queue and returns nil, or else returns the client's reply.
func (b *multiBlock) retryTransaction() []byte {
	exec := b.request
	_, cause := b.getAbortCause()
	switch err, isStepDenied := resp.ParseRetryable(cause), b.recordDeniedStep() || exec.hideDeniedExtraKeys(cause); {
	case exec.connUse == useWatch && (err.IsClusterError() || isStepDenied):
		// The attempt has ended the watch, so the client must start again.
		if err.IsClusterError() {
			b.conn.worker.routing.HandleError(err, b.conn.node)
		}
		return exec.session.protocol.NullArray()
	case err.IsClusterError() && exec.retryIfNotRun(err, b.conn, cause):
		return nil
	case isStepDenied:
		exec.retryAfterError(cause, exec.countAttempt())
		return nil
	}
	if exec.parent != nil && resp.HasCode(cause, "NOPERM") { // which the transaction's authorization did not foresee
		exec.session.account.permissions.Invalidate()
	}
	return resp.Error(formatExecAbort(resp.DescribeError(cause)))
}

// formatExecAbort returns the error text of an EXEC that is rejected for the error text cause.
func formatExecAbort(cause string) string {
	return resp.ExecAbortPrefix + strings.TrimPrefix(cause, "ERR ")
}

// buildExecReply converts the node's EXEC array into the client's, in the worker's scratch buffer.
func (b *multiBlock) buildExecReply(reply []byte) []byte {
	w, queued, results := b.conn.worker, &b.request.transaction.queued, b.newResultReader(reply)
	elapsed := w.now - b.request.sentAt
	out := resp.AppendHeader(slices.Grow(w.scratch[:0], len(reply)), '*', len(queued.entries))
	for _, r := range queued.iterateCommands {
		result := r.reply
		if !r.isFinished {
			result = b.request.transaction.subscriberQueries.replaceResult(r.command, results.readNext())
			w.counters.Command(r.command.ID).Observe(elapsed, resp.IsError(result))
			r.observeQueuedResult(result, elapsed)
			result = r.restoreReply(b.conn, result, elapsed)
		}
		if r.script.Script != nil && !r.script.IsCall() && !resp.IsError(result) {
			w.proxy.Scripts.RegisterEvaluated(r.script.Script) // from SCRIPT LOAD
		}
		out = append(out, result...)
	}
	w.scratch = out
	return out
}
