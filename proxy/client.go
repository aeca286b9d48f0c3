package proxy

import (
	"time"

	"go.uber.org/zap"

	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/netloop"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/clientstate"
	"github.com/slotwise/slotwise/proxy/crossslot/keylease"
	"github.com/slotwise/slotwise/proxy/debugger"
	"github.com/slotwise/slotwise/proxy/memory"
	"github.com/slotwise/slotwise/proxy/passthrough"
	"github.com/slotwise/slotwise/proxy/pubsub"
	"github.com/slotwise/slotwise/proxy/replicawait"
	"github.com/slotwise/slotwise/proxy/sentinel"
	"github.com/slotwise/slotwise/proxy/slowlog"
)

// lifecycle is the stage of a client connection. It only increases.
type lifecycle uint8

const (
	// clientOpen: input is parsed.
	clientOpen lifecycle = iota
	// clientClosing: no more input is parsed, and the connection closes after the pending replies.
	clientClosing
	// clientCancelled: also, requests not yet sent never are, and their replies are discarded.
	clientCancelled
	// clientClosed: the socket is closed. Requests in flight finish, and their replies are discarded.
	clientClosed
)

// client is one connection from an application. Its small fields are adjacent, so that padding does not put it in a larger
// size class of the allocator.
type client struct {
	worker      *worker
	socket      netloop.Conn
	id          int64
	connectedAt time.Duration
	lifecycle   lifecycle
	// isScheduled: the client is in worker.readyClients.
	isScheduled bool
	// mustAuthenticate: the cluster has denied anonymous access. hasSelectFailed: no database is selected.
	mustAuthenticate, hasSelectFailed bool
	// hasCopiedWrites: a cutover has copied writes that no WAITAOF has followed.
	hasCopiedWrites bool
	pause           clientPause

	input    inputState
	replies  replyQueue
	usage    usageState
	delivery deliveryState
	sessionState
	orderingState

	tracking *clientTracking
	cache    cacheClientState
	sentinel *sentinel.Conn
	slowLog  *slowlog.Client
	monitor  monitorClientState
}

// sessionState is what a client has set up by its commands.
type sessionState struct {
	attributes clientstate.Attributes
	// session is nil until the client may use the cluster. In a namespace or an emulated database its
	// database is 0, because the selected database is part of each stored name.
	session *session
	// source is set while the client is served by a migration's source instead of the cluster.
	source      *passthrough.Conn
	transaction *transaction
	watch       *watch
	blocked     *blockedCommand
	subscriber  *pubsub.Subscriber
	// debugger is set after SCRIPT DEBUG YES or SYNC.
	debugger *debugger.Debugger
	writes   replicawait.WriteLog[*backendConn]
	// dedicatedConns has the dedicated connections that the client was the last to use.
	dedicatedConns []*backendConn
	lastCommand    *commands.Command
	// anonymousSince is the start of the authentication timeout.
	anonymousSince time.Duration
	// watchFailedBytes is the value of input.receivedBytes when the proxy last failed a WATCH, or 0.
	watchFailedBytes uint64
}

// orderingState keeps a client's forwarded requests in order.
type orderingState struct {
	slotQueues slotQueueTable
	// order is nil while slotQueues is empty.
	order *notificationOrder
	// lastSequence is the sequence number of the newest request in a slot queue.
	lastSequence uint64
	lease        *connLease
	// keyLease is that of the newest cross-slot MSET, until its commands have finished.
	keyLease *keylease.Batch
	// dropped is nil unless the client's input has ended and the cluster could not serve it.
	dropped *droppedCommands
	// timedOutAt is when a request last timed out. progressedAt is when the oldest request last
	// succeeded; waiting behind that does not count as waiting for the cluster.
	timedOutAt, progressedAt time.Duration
}

// Accept implements netloop.Core.
func (w *worker) Accept(socket netloop.Conn) netloop.Handler {
	c := &client{
		worker: w, socket: socket, id: w.proxy.lastClientID.Add(1), connectedAt: w.now,
		input: inputState{readAt: w.now}, replies: replyQueue{window: initialWindow}, anonymousSince: w.now,
	}
	w.clients[c.id] = c
	w.counters.Clients++
	if isAtLimit := w.proxy.clientCount.Add(1) > int64(w.proxy.Limits.MaxClients); isAtLimit || w.memory.IsFull() {
		errorText := "ERR max number of clients reached"
		if w.counters.Rejected++; !isAtLimit {
			errorText += ": the proxy is at its --max-memory"
			w.proxy.Log.Warn("rejecting a new client", zap.String("limit", "--max-memory"))
		}
		socket.Write(resp.Error(errorText))
		c.Close()
		return c
	}
	w.counters.Accepted++
	if w.isDraining {
		c.scheduleRun()
	}
	return c
}

// IsClosing reports whether no more input is parsed.
func (c *client) IsClosing() bool { return c.lifecycle != clientOpen }

func (c *client) isCancelled() bool { return c.lifecycle >= clientCancelled }

func (c *client) isClosed() bool { return c.lifecycle == clientClosed }

// scheduleRun has runScheduled called before the loop iteration ends, or in the next if the client has yielded.
func (c *client) scheduleRun() {
	if !c.isScheduled && !c.input.hasYielded {
		c.isScheduled = true
		c.worker.readyClients.Push(c)
	}
}

// runScheduled resumes whatever the client was waiting for, and closes the client if it has finished.
func (c *client) runScheduled() {
	c.isScheduled = false
	if c.order != nil {
		c.order.scheduleDeferred()
	}
	c.resumeBackendConns()
	if c.lease != nil {
		c.scheduleLease()
	}
	if c.tracking != nil {
		c.checkInvalidationBacklog()
	}
	if c.isClosed() {
		return
	}
	c.parseBufferedInput()
	if c.worker.isDraining {
		c.closeIfDrainable()
		if c.socket.Buffered() > 0 {
			return // the process exits as soon as the clients are closed
		}
	}
	c.closeIfFinished()
}

// closeIfFinished closes a client that is closing and has no pending replies. While much of its output is
// unsent, it stays open so that its memory is counted, unless it reads nothing for netloop.LingerTimeout.
func (c *client) closeIfFinished() {
	if c.replies.pendingCount > 0 || !c.IsClosing() && (!c.input.hasEnded || c.input.isStalled) {
		return
	}
	switch size, stalledFor := c.measureOutput(); {
	case size <= memory.SmallSize:
		c.Close()
	case stalledFor >= netloop.LingerTimeout:
		c.socket.Abort()
		c.Close()
	}
}

// closeIfDrainable interrupts a blocking command for a shutdown, and stops parsing unless a command
// or a transaction is incomplete.
func (c *client) closeIfDrainable() {
	if c.blocked != nil {
		c.blocked.interruptForShutdown()
	}
	if c.input.buffer.Len() == 0 && c.transaction == nil && c.watch == nil && (c.source == nil || !c.source.IsInTransaction()) {
		c.lifecycle = max(c.lifecycle, clientClosing)
	}
}

// CloseAfterReplies stops parsing. The connection closes after the pending replies.
func (c *client) CloseAfterReplies() {
	c.lifecycle = max(c.lifecycle, clientClosing)
	c.scheduleRun()
}

// closeWithError discards the client's input, and closes it after the pending replies and errorReply.
func (c *client) closeWithError(errorReply []byte) {
	c.attributes.EnableReplies()
	c.attributes.CancelReplay()
	if c.source != nil {
		c.source.SendError(errorReply)
	} else {
		c.replyLocally(nil, errorReply)
	}
	c.input.discardBuffer()
	c.CloseAfterReplies()
}

// cancelRequests makes sure that nothing more of the client's reaches the cluster, and that it gets no
// more replies. A server does the same to a client that is killed, or that closes while it is blocked.
func (c *client) cancelRequests() { c.cancelAndEnter(clientCancelled) }

// cancelAndEnter advances the lifecycle to stage, which is clientCancelled or clientClosed.
func (c *client) cancelAndEnter(stage lifecycle) {
	wasCancelled := c.isCancelled()
	if c.lifecycle = max(c.lifecycle, stage); wasCancelled {
		return
	}
	c.scheduleRun()
	c.slotQueues.forEach((*slotQueue).scheduleSend)
	if c.blocked != nil {
		c.blocked.cancelAttempt()
	}
}

// Close closes the socket, after the output that is queued, and releases all that the client holds.
func (c *client) Close() {
	if c.isClosed() {
		return
	}
	c.cancelAndEnter(clientClosed)
	c.logDropped()
	c.socket.Close()
	c.replies.discardHeldReplies()
	c.input.discardBuffer()
	c.worker.memory.EndPrivilege(&c.input.buffer)
	if c.source != nil {
		c.source.Close()
		c.source = nil
	} else if state := &c.worker.rollback; c.worker.source != nil && c.replies.pendingCount > 0 {
		state.closedClients = append(state.closedClients, c)
	}
	c.debugger.Close()
	c.resetSession()
	delete(c.worker.clients, c.id)
	c.worker.counters.Clients--
	c.worker.proxy.clientCount.Add(-1)
}

// evictSlowReader aborts a client whose unread output exceeds the limit that the setting limitName sets.
func (c *client) evictSlowReader(limitName string) {
	c.recordEviction("closing a client that does not read", limitName)
	c.socket.Abort()
	c.Close()
}

// recordEviction counts and logs a client that is closed because of the setting limitName.
func (c *client) recordEviction(message, limitName string) {
	size, _ := c.GetMemoryUsage()
	c.worker.counters.Evicted++
	c.worker.proxy.Log.Warn(message, zap.String("client", c.socket.RemoteAddr()), zap.String("limit", limitName), zap.Int("bytes", size))
}

// resetSession ends the client's transaction, watch, subscriptions and tracking, and logs it out.
func (c *client) resetSession() {
	c.discardTransaction()
	c.UnsubscribeAll()
	c.stopTracking()
	c.setSession(nil)
}

// setSession makes the client's later commands run in s, which may be nil.
func (c *client) setSession(s *session) {
	if c.session != nil {
		c.session.countClient(-1)
	}
	if c.isClosed() {
		s = nil
	}
	if c.session = s; s != nil {
		s.countClient(1)
	}
}

// GetProtocol returns the protocol that the client has selected.
func (c *client) GetProtocol() resp.Protocol {
	switch {
	case c.source != nil:
		return c.source.GetState().GetProtocol()
	case c.session != nil:
		return c.session.protocol
	}
	return resp.RESP2
}

// sweepResources enforces the authentication timeout, and releases memory that the client no longer needs.
func (c *client) sweepResources() {
	c.input.overlapSweepCount -= min(c.input.overlapSweepCount, 1)
	c.checkAuthTimeout()
	if !c.input.isStalled {
		c.input.newScript = nil
	}
	if c.transaction == nil && c.replies.pendingCount == 0 {
		c.clearInputLog()
	}
	if c.input.waitingSince == 0 && c.worker.now-max(c.input.readAt, c.input.resumedAt) >= memory.StallTimeout {
		c.worker.memory.EndPrivilege(&c.input.buffer)
	}
	if c.slotQueues.shrinkIfEmpty(); c.tracking != nil {
		c.sendOwedFlush(sweepInterval)
	}
	if c.IsClosing() || c.input.hasEnded {
		c.scheduleRun()
	}
}
