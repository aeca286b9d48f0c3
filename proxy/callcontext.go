package proxy

import (
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/internal/scripts"
	"github.com/slotwise/slotwise/proxy/scriptcall"
	"github.com/slotwise/slotwise/proxy/task"
	"github.com/slotwise/slotwise/slots"
)

// This file gives calls the call context of package scripts: subscriber counts, and key layouts from the command table.

// requestContext returns what call, whose target, keys and argv are the client's, needs in its context, or nil.
func (c *client) requestContext(call *scriptCall, target []byte, keys, argv [][]byte) *scripts.ContextRequest {
	w := c.worker
	if call.Script != nil {
		return call.Script.RequestContext(w.commands.Table, keys, argv)
	}
	if library := w.findRestrictedLibrary(target); library != nil {
		return library.RequestContext(w.commands.Table, c.getKeyMapping(), string(target), keys, argv)
	}
	return nil
}

// fetchContext returns the context for request, of a call on slot. t may be nil if the call needs no counts.
func (c *client) fetchContext(t *task.Task, s *session, request *scripts.ContextRequest, slot slots.Slot) fetchedContext {
	var subscribers scripts.Subscribers
	if broker := c.worker.pubSub; broker.NeedsCounts(request, slot) {
		var errorText string
		if subscribers, errorText = broker.CountForScript(t, s, s.account.Identity, request, slot); errorText != "" {
			return fetchedContext{errorText: errorText}
		}
	}
	return fetchedContext{text: request.FormatContext(subscribers)}
}

// takeContext returns the context for the call at where, outside a transaction. ok is false if it has suspended the client to
// count subscribers. That precedes the call, since a subscriber may leave as soon as it has received a message.
func (c *client) takeContext(where *location) (context fetchedContext, ok bool) {
	request, slot, s := where.script.contextRequest, where.slot, c.session
	fetched := c.input.fetchedContext
	switch c.input.fetchedContext = nil; {
	case request == nil:
		return context, true
	case fetched != nil && fetched.commandIndex == c.input.commandIndex:
		return *fetched, true
	case !c.worker.pubSub.NeedsCounts(request, slot):
		return c.fetchContext(nil, s, request, slot), true
	}
	return context, c.suspendDuring(func(t *task.Task) {
		context := c.fetchContext(t, s, request, slot)
		context.commandIndex, c.input.fetchedContext = c.input.commandIndex, &context
	})
}

// attachContexts gives each call in tx its context. If one cannot have it, it returns the error text that rejects tx.
func (c *client) attachContexts(t *task.Task, s *session, tx *transaction) (errorText string) {
	for i := 0; i < len(tx.queued.requests); i++ {
		r := tx.queued.requests[i]
		if r.isFinished || r.script.contextRequest == nil {
			continue
		}
		context := c.fetchContext(t, s, r.script.contextRequest, tx.getSlotOf(r))
		if c.transaction != tx {
			return "" // the client has closed, and the requests are released
		}
		if tx.queued.size += r.attachContext(context.text); context.errorText != "" {
			return context.errorText
		}
	}
	return ""
}

// attachContext appends text, unless it is nil, to the arguments of the call r. It returns the growth of the frame in bytes.
func (r *request) attachContext(text []byte) (growth int) {
	if r.script.contextRequest = nil; text == nil {
		return 0
	}
	w := r.client.worker
	var parsed, extended resp.Request
	parsed.Index(r.frame)
	args := append(parsed.Args, text) //nolint:gocritic // parsed is not used again
	if r.script.Kind == scriptcall.FCall && !scripts.IsDatabaseFunction(args[1]) {
		args[1] = append([]byte(scripts.ContextFunctionPrefix), w.keyMapper.GetClientFunctionName(args[1])...)
	}
	extended.Set(args)
	if growth, r.frame = len(extended.Frame)-len(r.frame), extended.Frame; r.key.end > 0 {
		r.key = findArgumentSpan(&extended, scriptcall.FirstKeyIndex)
	}
	r.script.SetOffsets(&extended)
	return growth
}
