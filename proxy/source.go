package proxy

import (
	"bytes"
	"cmp"
	"time"

	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/internal/scripts"
	"github.com/slotwise/slotwise/proxy/acl"
	"github.com/slotwise/slotwise/proxy/clientstate"
	"github.com/slotwise/slotwise/proxy/passthrough"
	"github.com/slotwise/slotwise/proxy/routing"
	"github.com/slotwise/slotwise/proxy/scriptcall"
	"github.com/slotwise/slotwise/proxy/task"
	"github.com/slotwise/slotwise/proxy/tracking"
)

// This file connects the core to package passthrough: client implements passthrough.Client.

// redirectPollInterval is how often a client checks, at the cutover, whether the target of its invalidations has moved too.
const redirectPollInterval = 2 * time.Millisecond

// connectToSource admits a suspended client, once it is known whether the source or the cluster serves it.
func (c *client) connectToSource(t *task.Task) {
	switch conn, errorText := c.worker.source.Connect(t, c); {
	case conn != nil:
		c.source = conn
		c.stallInput(0)
	case errorText != "":
		c.closeWithError(resp.Error(errorText))
	default:
		c.resumeInput()
	}
}

// dispatchToSource is dispatchCommand for a client of the source. spec is nil for an unknown command.
func (c *client) dispatchToSource(spec *commands.Command, parsed *resp.Request) (isConsumed bool) {
	if spec != nil && !spec.AcceptsCount(len(parsed.Args)) {
		spec = nil // the source reports the error
	}
	if c.source.MustWait(spec, parsed.Args) {
		c.stallInput(0)
		return false
	}
	if spec != nil && spec.Name == "monitor" {
		return c.dispatchSourceMonitor(parsedCommand{spec: spec, Request: parsed, original: parsed})
	}
	if c.isTopOnSource(spec) {
		return c.serveInTask(parsedCommand{spec: spec, Request: parsed, original: parsed}, (*client).serveTop)
	}
	var script *scripts.Script
	if isEval := scriptcall.GetKind(spec) == scriptcall.Eval; isEval || spec != nil && spec.Name == "script|load" {
		body := parsed.Args[2]
		if isEval {
			body = parsed.Args[1]
		}
		if script, _ = c.getScriptByBody(body); script == nil {
			return false
		}
	}
	if spec != nil && spec.Name == "script|debug" {
		c.recordDebugMode(parsed.Args) // so that an EVAL after the cutover does not run for real
	}
	if c.source.WouldBlock(spec, parsed.Args) {
		if c.input.hasEnded {
			c.cancelRequests()
			return true
		}
		for _, lookup := range listPositionLookups(spec, parsed.Args) {
			c.source.PinArgument(lookup.index, lookup.frame, lookup.parsePosition)
		}
	}
	if c.lastCommand = cmp.Or(spec, c.lastCommand); c.source.SendCommand(spec, parsed, script) {
		c.stallInput(0)
	}
	return true
}

// GetAttributes implements passthrough.Client.
func (c *client) GetAttributes() *clientstate.Attributes { return &c.attributes }

// GetRemoteAddress implements passthrough.Client.
func (c *client) GetRemoteAddress() string { return c.socket.RemoteAddr() }

// GetID implements passthrough.Client.
func (c *client) GetID() int64 { return c.id }

// SetSource implements passthrough.Client.
func (c *client) SetSource(conn *passthrough.Conn) { c.source = conn }

// ResumePostponed implements passthrough.Client.
func (c *client) ResumePostponed() { c.scheduleRun() }

// RejectInput implements passthrough.Client.
func (c *client) RejectInput(errorReply []byte) (isRejected bool) {
	if c.replies.pendingCount == 0 && !c.IsClosing() {
		c.rejectInputAndClose(errorReply)
	}
	return c.IsClosing()
}

// rejectOnEitherSide is rejectCommand for a client that may be on the source.
func (c *client) rejectOnEitherSide(spec *commands.Command, errorText string) (isConsumed bool) {
	if c.source == nil {
		return c.rejectCommand(spec, errorText)
	}
	c.source.SendError(resp.Error(errorText))
	return true
}

// AdoptID implements passthrough.Client.
func (c *client) AdoptID(id int64) {
	if clients := c.worker.clients; clients[id] == nil && id < passthrough.FirstProxyID && c.id >= passthrough.FirstProxyID { // a restarted source reuses IDs
		delete(clients, c.id)
		c.id, clients[id] = id, c
	}
}

// AddPending implements passthrough.Client.
func (c *client) AddPending(count int) { c.replies.pendingCount += count }

// WriteReply implements passthrough.Client.
func (c *client) WriteReply(reply []byte) {
	c.monitorSourceReply(reply)
	c.replies.adjustWindow(len(reply))
	c.replies.isFlushDue = true
	c.writeReplies(reply, 1)
	c.checkOutputLimit()
}

// HandleReset implements passthrough.Client.
func (c *client) HandleReset() {
	c.attributes.Reset()
	c.anonymousSince = c.worker.now
	c.stallInput(0)
}

// ReplayInput implements passthrough.Client.
func (c *client) ReplayInput(input []byte, isMuted []bool) {
	c.recordReplay(len(isMuted))
	c.attributes.BeginReplay(isMuted)
	input = append(input, c.input.buffer.Join(nil)...)
	c.input.discardBuffer()
	c.input.buffer.Retain(input)
	c.input.parser, c.input.readAt = resp.RequestParser{}, c.worker.now
	c.stallInput(c.getWindow())
	c.scheduleRun()
}

// MoveToCluster implements passthrough.Client.
func (c *client) MoveToCluster(state passthrough.SessionState) {
	c.source, c.anonymousSince = nil, c.worker.now
	c.hasCopiedWrites = state.HasUnpersistedWrites || state.HasCopiedWrites
	c.suspendDuring(func(t *task.Task) {
		failure := c.restoreSession(t, &state)
		if failure == nil && !state.Subscriptions.IsEmpty() && !c.isClosed() {
			c.getSubscriber().Restore(state.Subscriptions)
		}
		if c.worker.source.EndRestore(c); failure == nil && state.Tracking.IsOn && !c.isClosed() {
			failure = c.restoreTracking(t, state.Tracking)
		}
		if failure != nil {
			c.closeWithError(resp.Errorf("ERR the data has moved to the cluster, which does not take this connection: %s", resp.Text(failure)))
			return
		}
		if state.IsWatching {
			c.watch = &watch{slot: routing.PubSubSlot, isEstablished: true, isBroken: true}
		}
	})
}

// restoreSession authenticates the client on the cluster and selects its database, as on the source,
// or returns an error reply. A client that had not authenticated is admitted later, like a new one.
func (c *client) restoreSession(t *task.Task, state *passthrough.SessionState) (failure []byte) {
	w, user := c.worker, acl.Identity{}
	switch {
	case !state.IsAuthenticated:
		return nil
	case state.Credentials != nil:
		if user, failure = w.authenticator.Verify(t, state.Credentials); failure != nil {
			return failure
		}
	case w.proxy.LendCredentials:
		user.Kind = acl.ControlUser
	}
	s := w.getAccount(user).getSession(sessionKey{protocol: state.GetProtocol(), isNoTouch: c.attributes.IsNoTouch()})
	if c.setSession(s); state.Database == 0 || w.keyMapper.IsNamespace() {
		c.attributes.SetDatabase(state.Database)
	} else if reply := c.selectDatabase(t, s, state.Database); resp.IsError(reply) {
		return reply
	}
	return nil
}

// restoreTracking turns tracking on with the settings that the client had on the source, or returns an error reply. It then
// invalidates all keys, since the cluster does not know which of them the client has read.
func (c *client) restoreTracking(t *task.Task, settings tracking.Settings) (failure []byte) {
	for settings.RedirectID != 0 && c.worker.isLeavingSource(t, settings.RedirectID) { // it could not receive invalidations yet
		if t.IsExpired() {
			return resp.Errorf("ERR client %d, to which it redirects invalidations, is still waiting for the source", settings.RedirectID)
		}
		t.Sleep(redirectPollInterval)
	}
	if c.isClosed() {
		return nil
	}
	if reply := c.setTracking(t, passthrough.FormatTracking(settings)); resp.IsError(reply) {
		return reply
	}
	if !c.isClosed() {
		c.invalidateAllKeys()
	}
	return nil
}

// isLeavingSource reports whether any worker has a client with id whose state is not on the cluster yet.
func (w *worker) isLeavingSource(t *task.Task, id int64) (isLeaving bool) {
	w.forEachWorker(t, func(w *worker) {
		if c := w.clients[id]; c != nil {
			isLeaving = c.source != nil || w.source.IsRestoring(c)
		}
	})
	return isLeaving
}

// dispatchDuringMigration begins dispatchCommand on a proxy that has a source. Unless isHandled, the dispatch goes on.
func (c *client) dispatchDuringMigration(spec *commands.Command, parsed *resp.Request) (isHandled, isConsumed bool) {
	gateway, isReplay := c.worker.source, c.isReplaying()
	switch {
	case c.session != nil && gateway.IsActive():
		gateway.StartMovingClients()
		gateway.PostponeClient(c)
		fallthrough
	case gateway.PostponeCommand(c, spec, isReplay):
		c.stallInput(0)
		return true, false
	case isReplay && bytes.Equal(parsed.Frame, passthrough.LostFrame):
		return true, c.rejectOnEitherSide(nil, passthrough.LostErrorText)
	case c.session == nil, c.replies.isExecPending: // a soleCommand that stalls returns to its transaction
	case c.transaction == nil:
		if c.clearInputLog(); spec != nil && (spec.Class == commands.Blocking || passthrough.IsBlockingRead(spec)) {
			c.logCommand(parsed)
		}
	case spec == nil || spec.Name != "multi" && spec.Name != "watch" && spec.Name != "exec":
		c.logCommand(parsed)
	}
	return false, false
}
