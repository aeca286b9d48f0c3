package passthrough

import (
	"context"
	"errors"
	"time"

	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/migrate/cutover"
	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/task"
)

// This file holds the commands of all clients, on either side, and the replies that arrive without a lease.

const (
	// pollInterval is how often a drain or a switch checks its condition.
	pollInterval = 2 * time.Millisecond
	// switchDelay is how long commands wait after a switch, so that the subscribers on all proxies are in place for their
	// messages. It starts once the worker's own clients have moved, or after maxRestoreWait.
	switchDelay, maxRestoreWait = 150 * time.Millisecond, 250 * time.Millisecond
)

var (
	holdTimeoutReply = resp.Error("CLUSTERDOWN not run: it is not known whether the source or the cluster holds the data, " +
		"because the migration's record cannot be read")
	errLeaseExpired = errors.New("the proxy's lease has expired")
)

// DrainLevel says which commands are in flight on the serving side.
type DrainLevel uint8

// The levels, in ascending order of progress.
const (
	// Busy: a command is in flight.
	Busy DrainLevel = iota
	// Quiet: only blocked writes are, which CLIENT UNBLOCK cannot end. Their connections may be half-closed once no proxy
	// writes. Before that, a server would discard the reply to a pop that it serves just as it reads the EOF.
	Quiet
	// Drained: only blocked reads are.
	Drained
)

// HasLease reports whether a reply that has been read by now may be delivered.
func (g *Gateway) HasLease() bool {
	return g.status.Phase == cutover.Unknown || g.options.Watcher.HasLease(g.status)
}

// IsFenced reports whether a lease fence is up.
func (g *Gateway) IsFenced() bool { return g.status.Fence != "" }

// mustHold reports whether a fence, an expired lease or a failover forbids commands. It reads the lease once in each loop iteration, which
// suffices because replies are checked too.
func (g *Gateway) mustHold() bool {
	if now := g.options.Scheduler.Now(); now != g.leaseCheckedAt {
		g.leaseCheckedAt, g.isLeaseExpired = now, !g.HasLease()
	}
	return g.isLeaseExpired || g.IsFenced() || g.isAwaitingPrimary()
}

// PostponeCommand reports whether client's command, which may be nil, must wait. If so, it calls PostponeClient.
// isReplay says whether the command was already sent before the latest switch.
func (g *Gateway) PostponeCommand(client Client, command *commands.Command, isReplay bool) bool {
	switch {
	case !g.mustHold() && g.switchCount == 0:
		return false
	case command == nil:
	case command.Name == "script|kill", command.Name == "function|kill":
		return false
	case (command.Name == "auth" || command.Name == "hello") && !g.IsActive() && !g.IsFenced() && g.switchCount == 0:
		return false // so that a new client can kill the script that keeps the lease from being renewed
	case isReplay && IsBlockingRead(command) && !g.mustHold():
		return false // so that an XREAD from "$" precedes the writes on all proxies
	}
	g.PostponeClient(client)
	return true
}

// PostponeClient has Client.ResumePostponed called once no hold applies, or Client.RejectInput after a timeout.
func (g *Gateway) PostponeClient(client Client) {
	if _, isPostponed := g.postponedAt[client]; !isPostponed {
		g.postponedAt[client] = g.options.Scheduler.Now()
	}
}

// IsBlockingRead reports whether command can block and changes nothing, and so may stay blocked under a fence.
func IsBlockingRead(command *commands.Command) bool {
	return isWait(command) || command.Class == commands.Blocking && !command.Has(commands.Write)
}

// releaseHolds resumes the replies and commands that need not wait any longer.
func (g *Gateway) releaseHolds() {
	if g.leaseCheckedAt = -1; !g.HasLease() {
		return
	}
	g.options.Worker.ResumeClusterReplies()
	for conn := range g.conns {
		conn.resumeReplies()
		conn.checkCutover()
	}
	if !g.IsFenced() && g.switchCount == 0 && !g.isAwaitingPrimary() {
		for client := range g.postponedAt {
			client.ResumePostponed()
		}
		clear(g.postponedAt)
	}
}

// Sweep must be called periodically. It ends the waits that have timed out.
func (g *Gateway) Sweep() {
	if len(g.postponedAt) > 0 || g.hasDeferredReplies {
		g.hasDeferredReplies = !g.HasLease()
		g.releaseHolds()
	}
	g.closeStaleReplicaConn()
	deadline := g.options.Scheduler.Now() - max(g.options.WaitTimeout, cutover.OutcomeTimeout)
	for conn, closedAt := range g.closingConns {
		if closedAt < deadline {
			conn.finishClose()
		}
	}
	if g.hasDeferredReplies {
		for conn := range g.conns {
			if conn.deferredAt != 0 && conn.deferredAt < deadline {
				conn.failRequests(errLeaseExpired)
			}
		}
	}
	timeoutReply := holdTimeoutReply
	if g.isAwaitingPrimary() {
		timeoutReply = noPrimaryReply
	}
	for client, postponedAt := range g.postponedAt {
		if postponedAt < deadline && client.RejectInput(timeoutReply) {
			delete(g.postponedAt, client)
		}
	}
}

// MustDeferReplies reports whether the replies that have just been read must wait for Worker.ResumeClusterReplies. Without a
// lease, the other side may have taken over without the writes that they acknowledge.
func (g *Gateway) MustDeferReplies() bool {
	mustDefer := !g.HasLease()
	g.hasDeferredReplies = g.hasDeferredReplies || mustDefer
	return mustDefer
}

// deferReplies stores data, and stops reading until resumeReplies.
func (c *Conn) deferReplies(data []byte) {
	c.gateway.options.Memory.RetainReplyInput(&c.input, c.input.Join(data))
	c.pauseReplies()
}

// pauseReplies stops reading until resumeReplies.
func (c *Conn) pauseReplies() {
	if c.socket.PauseInput(true); c.deferredAt == 0 {
		c.deferredAt = c.gateway.options.Scheduler.Now()
	}
}

func (c *Conn) resumeReplies() {
	if c.deferredAt == 0 {
		return
	}
	c.deferredAt = 0
	c.socket.PauseInput(c.isInputPaused)
	if c.Received(nil); c.deferredError != nil {
		c.Closed(c.deferredError)
	}
}

// DrainCommands implements cutover.Clients.
func (s *Source) DrainCommands(ctx context.Context, status cutover.Status) error {
	for mayDisconnect := false; ; {
		level, err := s.pollGateways(ctx, func(g *Gateway) DrainLevel {
			if g.status.Fence != status.Fence {
				return Busy
			}
			return min(g.drainSource(mayDisconnect), g.options.Worker.DrainCluster(mayDisconnect))
		})
		switch {
		case err != nil:
		case level == Drained && status.Phase == cutover.OnCluster:
			return s.AwaitMoves(ctx)
		case level == Drained:
			return nil
		case level == Quiet && !mayDisconnect:
			mayDisconnect, err = true, s.Watcher.WaitUntilQuiet(ctx, status)
		default:
			err = redisclient.Sleep(ctx, pollInterval)
		}
		if err != nil {
			return err
		}
	}
}

// WaitUntilSwitched implements cutover.Clients.
func (s *Source) WaitUntilSwitched(ctx context.Context, status cutover.Status) error {
	for {
		level, err := s.pollGateways(ctx, func(g *Gateway) DrainLevel {
			if g.status.Epoch < status.Epoch || g.isMovingClients {
				return Busy
			}
			return Drained
		})
		if err != nil || level == Drained {
			return err
		}
		if err := redisclient.Sleep(ctx, pollInterval); err != nil {
			return err
		}
	}
}

// pollGateways calls getLevel on each gateway's event loop, and returns the lowest result.
func (s *Source) pollGateways(ctx context.Context, getLevel func(*Gateway) DrainLevel) (DrainLevel, error) {
	levels, lowest := make(chan DrainLevel, len(s.gateways)), Drained
	for _, g := range s.gateways {
		g.options.Loop.Post(func() { levels <- getLevel(g) })
	}
	for range s.gateways {
		select {
		case level := <-levels:
			lowest = min(lowest, level)
		case <-ctx.Done():
			return Busy, ctx.Err()
		}
	}
	return lowest, nil
}

// SetStatus applies a new status of the migration, or the renewal of an expired lease.
func (g *Gateway) SetStatus(status cutover.Status) {
	previous := g.status
	if g.status = status; previous.Phase != cutover.Unknown && (status.Epoch != previous.Epoch || status.Phase != previous.Phase) {
		if !status.AreRepliesValid {
			g.closeBusyClients()
		}
		g.options.Worker.ClearReplyCache()
		g.switchCount++
		g.options.Scheduler.Spawn(g.delayCommands)
		g.StartMovingClients()
	} else if status.LapseCount != previous.LapseCount {
		g.closeBusyClients()
		g.options.Worker.ClearReplyCache()
	}
	g.releaseHolds()
}

// closeBusyClients closes the clients with commands in flight, which the other side may lack. There are none unless a
// switch was committed without this proxy's acknowledgement.
func (g *Gateway) closeBusyClients() {
	g.options.Worker.CloseBusyClusterClients()
	for conn := range g.conns {
		if conn.hasWriteInFlight() {
			conn.failRequests(errLeaseExpired)
		}
	}
}

// delayCommands ends the hold that follows a switch.
func (g *Gateway) delayCommands(t *task.Task) {
	if epoch := g.status.Epoch; g.IsActive() {
		t.RunBlocking(func() { g.options.loadScripts(g.options.Scripts, epoch, g.options.Log) })
	}
	for t.Sleep(pollInterval); (g.isMovingClients || len(g.restoringClients) > 0) && t.Now() < t.ArrivedAt+maxRestoreWait; {
		t.Sleep(pollInterval)
	}
	t.Sleep(switchDelay)
	g.switchCount--
	g.releaseHolds()
}

// StartMovingClients has the clients that are on the side that does not serve moved, as soon as each is idle.
func (g *Gateway) StartMovingClients() {
	if g.isMovingClients {
		return
	}
	g.isMovingClients = true
	g.options.Scheduler.Spawn(func(t *task.Task) {
		for !g.moveClients() {
			t.Sleep(min(pollInterval+(t.Now()-t.ArrivedAt)/10, task.PollInterval))
		}
		g.isMovingClients = false
	})
}

func (g *Gateway) moveClients() (isDone bool) {
	if g.IsActive() {
		return g.options.Worker.MoveClientsToSource()
	}
	g.drainSource(true) // after which each Conn moves its client
	return len(g.conns) == 0
}
