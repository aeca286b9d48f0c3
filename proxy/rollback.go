package proxy

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/acl"
	"github.com/slotwise/slotwise/proxy/passthrough"
	"github.com/slotwise/slotwise/proxy/task"
)

// This file holds the clients of the cluster, and moves them back to a migration's source: worker implements passthrough.Worker.

// messageDrainTimeout bounds how long a subscriber that leaves the cluster waits for the messages that are on their way.
const messageDrainTimeout = 100 * time.Millisecond

// loginRetention is how long a login without clients still counts as in use.
const loginRetention = time.Minute

var cachingYesFrame = resp.Command("CLIENT", "CACHING", "YES")

// rollbackWorkerState has the work on the cluster that worker.clients does not show.
type rollbackWorkerState struct {
	// closedClients had commands pending when they closed.
	closedClients []*client
	// undoCount counts the pops that may have to be undone.
	undoCount int
	// deferredConns have replies that arrived without a lease.
	deferredConns []*backendConn
}

// replayState has the commands of a client that a switch between the source and the cluster repeats.
type replayState struct {
	// endIndex is the inputState.commandIndex that follows those that are being replayed.
	endIndex uint64
	log      passthrough.InputLog
}

// ListLogins returns the distinct credentials of the cluster's clients, other than lent ones. The zero value stands for clients that
// send none. No event loop may call it.
func (p *Proxy) ListLogins(ctx context.Context) ([]redisclient.Credentials, error) {
	logins, done := map[redisclient.Credentials]bool{}, make(chan struct{}, 1)
	for _, w := range p.workers {
		w.loop.Post(func() {
			for _, a := range w.accounts {
				if a.Kind == acl.ClientUser && w.now-a.usedAt < loginRetention || a.Kind != acl.ControlUser && a.clientCount > 0 {
					logins[redisclient.Credentials{User: a.Name, Password: a.Password}] = true
				}
			}
			done <- struct{}{}
		})
		select {
		case <-done:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
	return slices.Collect(maps.Keys(logins)), nil
}

func (c *client) logCommand(parsed *resp.Request) {
	c.getReplay().log.AppendFrame(parsed.Frame, c.input.commandIndex)
}

func (c *client) clearInputLog() {
	if c.input.replay != nil {
		c.input.replay.log = passthrough.InputLog{}
	}
}

// getReplay returns c.input.replay, which it creates if there is none.
func (c *client) getReplay() *replayState {
	if c.input.replay == nil {
		c.input.replay = new(replayState)
	}
	return c.input.replay
}

// isReplaying reports whether the current command has been dispatched before.
func (c *client) isReplaying() bool {
	return c.input.replay != nil && c.input.commandIndex < c.input.replay.endIndex
}

// needsLease reports whether the connection's next reply may concern data, unlike those of a handshake or a login.
func (conn *backendConn) needsLease() bool {
	return !conn.isIdle() && conn.isReady && conn.session.account.Kind != acl.AuthChecker
}

// deferReplies stores data, and stops reading until ResumeClusterReplies.
func (conn *backendConn) deferReplies(data []byte) {
	w := conn.worker
	w.memory.RetainReplyInput(&conn.input, conn.input.Join(data))
	conn.socket.PauseInput(true)
	w.rollback.deferredConns = append(w.rollback.deferredConns, conn)
}

// ResumeClusterReplies implements passthrough.Worker.
func (w *worker) ResumeClusterReplies() {
	conns := w.rollback.deferredConns
	w.rollback.deferredConns = nil
	for _, conn := range conns {
		if !conn.isClosed {
			conn.socket.PauseInput(conn.isPaused)
			conn.Received(nil)
		}
	}
}

// pruneRollbackState removes the clients and connections that have no work left.
func (w *worker) pruneRollbackState() {
	state := &w.rollback
	state.closedClients = slices.DeleteFunc(state.closedClients, func(c *client) bool { return c.replies.pendingCount == 0 })
	state.deferredConns = slices.DeleteFunc(state.deferredConns, func(conn *backendConn) bool { return conn.isClosed })
}

// isBlockedOnCluster reports whether the client waits in a command that can be withdrawn.
func (c *client) isBlockedOnCluster() bool { return c.blocked != nil && !c.replies.head.answersExec }

// hasWriteOnCluster reports whether the client has a command in flight on the cluster, other than a blocked read or SLOTWISE TOP.
func (c *client) hasWriteOnCluster() bool {
	if r := c.replies.head; r != nil && r.command != nil && r.command.Name == topCommandName && c.replies.pendingCount == 1 {
		return false
	}
	return c.source == nil && (c.debugger.IsActive() ||
		c.replies.pendingCount > 0 && (!c.isBlockedOnCluster() || !passthrough.IsBlockingRead(c.lastCommand)))
}

// DrainCluster implements passthrough.Worker.
func (w *worker) DrainCluster(mayDisconnect bool) passthrough.DrainLevel {
	level := passthrough.Drained
	if w.pruneRollbackState(); len(w.rollback.closedClients)+w.rollback.undoCount > 0 {
		level = passthrough.Busy
	}
	for _, c := range w.clients {
		switch {
		case !c.hasWriteOnCluster():
		case c.isBlockedOnCluster():
			level = min(level, c.blocked.withdrawCommand(mayDisconnect))
		default:
			level = passthrough.Busy
		}
	}
	return level
}

// CloseBusyClusterClients implements passthrough.Worker.
func (w *worker) CloseBusyClusterClients() {
	for _, c := range w.clients {
		if c.hasWriteOnCluster() {
			c.Close()
		}
	}
}

// ClearReplyCache implements passthrough.Worker.
func (w *worker) ClearReplyCache() {
	if w.cache != nil {
		w.cache.Clear()
	}
}

// VisitClient implements passthrough.Worker.
func (w *worker) VisitClient(t *task.Task, id int64, visit func(*passthrough.Conn)) {
	w.forEachWorker(t, func(w *worker) {
		if c := w.clients[id]; c != nil {
			visit(c.source)
		}
	})
}

// MoveClientsToSource implements passthrough.Worker.
func (w *worker) MoveClientsToSource() (isDone bool) {
	isDone = true
	for _, c := range w.clients {
		switch isIdle := c.replies.pendingCount == 0 && !c.input.isSuspended(); {
		case c.source != nil || c.IsClosing():
			continue
		case c.isBlockedOnCluster():
			c.blocked.withdrawCommand(true)
		case !isIdle:
		case c.debugger != nil: // the source would run its next script for real
			c.closeWithError(resp.Error("ERR the data has moved to the source, which ends SCRIPT DEBUG"))
		case c.session == nil:
			c.mustAuthenticate = false
			continue
		case c.subscriber == nil:
			c.moveToSource()
			continue
		default:
			c.suspendDuring(func(t *task.Task) {
				if t.RestartTimeout(t.Now() + messageDrainTimeout - t.Routing.WaitTimeout); c.subscriber != nil {
					c.subscriber.AwaitDelivery(t)
				}
				if !c.isClosed() && w.source.IsActive() {
					c.moveToSource()
				}
			})
		}
		isDone = false
	}
	return isDone
}

// moveToSource ends the session of an idle client on the cluster, and has its state rebuilt on the source.
func (c *client) moveToSource() {
	state := passthrough.SessionState{
		IsAuthenticated: true, IsWatching: c.watch != nil || c.followsFailedWatch(c.input.buffer.Len()), Tracking: c.getTrackingSettings(),
		HasCopiedWrites: c.writes.Reset() || c.hasCopiedWrites,
	}
	if state.SetProtocol(c.GetProtocol()); c.subscriber != nil {
		state.Subscriptions = c.subscriber.ListSubscriptions()
	}
	if user := c.GetUser(); user.Kind == acl.ClientUser {
		state.Credentials = [][]byte{[]byte(user.Name), []byte(user.Password)}
	}
	var frames []byte
	var frameCount int
	if tx := c.transaction; tx != nil {
		frames, frameCount = c.getReplay().log.FormatTransaction(c.input.commandIndex, tx.isAborted)
	}
	// Without its CLIENT CACHING, an OPTOUT client only gets more invalidations.
	if settings := &state.Tracking; settings.HasCaching && settings.IsOptIn {
		frames, frameCount = slices.Concat(cachingYesFrame, frames), frameCount+1
	}
	c.resetSession()
	state.Database, state.Tracking.HasCaching = c.attributes.GetDatabase(), false // now without a queued SELECT
	c.attributes.SetDatabase(0)
	c.mustAuthenticate, c.hasSelectFailed, c.input.splitCheckReply = false, false, nil
	c.clearInputLog()
	c.ReplayInput(frames, slices.Repeat([]bool{true}, frameCount))
	c.source = c.worker.source.Restore(c, state)
}

// withdrawCommand takes the next step in ending the command without effect, after which it returns to the client's input.
func (b *blockedCommand) withdrawCommand(mayDisconnect bool) passthrough.DrainLevel {
	w, conn := b.client.worker, b.conn
	if !b.isInterrupted {
		b.isInterrupted, b.isWithdrawn = true, true
		b.wakeTask()
		w.wakeWaiters()
	}
	switch {
	case conn == nil || b.isUnblocking:
	case b.isUnblockDenied:
		if mayDisconnect && conn.input.Len() == 0 {
			conn.sendEOF()
		}
		return passthrough.Quiet
	default:
		b.isUnblocking = true
		frame := conn.prepareUnblock("TIMEOUT")
		w.scheduler.Spawn(func(t *task.Task) {
			b.isUnblockDenied = resp.IsError(t.QueryNode(w.GetControlSession(), conn.node, frame))
			b.isUnblocking = false
		})
	}
	return passthrough.Busy
}

// requeueIfWithdrawn returns the command to the client's input if its final reply, which is then void, shows that it was withdrawn.
func (b *blockedCommand) requeueIfWithdrawn(reply []byte) (isRequeued bool) {
	c := b.client
	if len(reply) == 0 || b.unblockReply != nil || c.worker.now >= b.deadline || c.IsClosing() {
		return false
	}
	// The reply to a WAIT counts the replicas of the side that no longer holds the data.
	if c.lastCommand.Class == commands.Blocking && !resp.IsNull(reply) ||
		c.lastCommand.Class != commands.Blocking && (resp.IsError(reply) || !passthrough.IsBlockingRead(c.lastCommand)) {
		return false
	}
	frames, isMuted := c.getReplay().log.FormatCommand(b.pinnedPositions), []bool{c.replies.head.isMuted}
	if settings := c.getTrackingSettings(); settings.HasCaching && settings.IsOptIn {
		frames, isMuted = slices.Concat(cachingYesFrame, frames), append([]bool{true}, isMuted...)
	}
	c.ReplayInput(frames, isMuted)
	return true
}
