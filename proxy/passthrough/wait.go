package passthrough

import (
	"context"
	"math"
	"slices"
	"strconv"
	"time"

	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/migrate/cutover"
	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/acl"
	"github.com/slotwise/slotwise/proxy/replicawait"
	"github.com/slotwise/slotwise/proxy/task"
)

// This file corrects the source's replies to WAIT and WAITAOF.
//
// The source counts migrate as a replica at offset 0. That is the offset of each connection that has written nothing since the source
// got its first replica, so their counts are limited to the number of other replicas.

const (
	// maxReplicaCountAge is how long a replicaCounter's count confirms replies that do not exceed it.
	maxReplicaCountAge = time.Second
	// minReplicaReadInterval and replicaReadTimeout apply to the reads of a replicaCounter.
	minReplicaReadInterval, replicaReadTimeout = 20 * time.Millisecond, 5 * time.Second
	// replicaConnIdleTimeout is how long a replicaCounter keeps its connection after a read.
	replicaConnIdleTimeout = 5 * time.Second
	// maxRoundTimeout is the timeout of a WAIT that continues one which migrate has satisfied. A reply that arrives more than
	// roundTolerance before it is due is the result of CLIENT UNBLOCK.
	maxRoundTimeout, roundTolerance = 250 * time.Millisecond, 5 * time.Millisecond
)

var (
	lostWritesReply   = resp.Error("ERR cannot vouch for this client's writes on the source: it has failed over")
	copiedWritesReply = resp.Error("ERR cannot vouch for this client's writes on the source: a rollback has copied them")
)

func isWait(command *commands.Command) bool {
	return command.Name == "wait" || command.Name == "waitaof"
}

// replicaCounter has the number of the source's online replicas other than migrate, for one Gateway.
type replicaCounter struct {
	// count or err is the result of the latest read, which ended at readAt.
	count  int64
	err    error
	readAt time.Duration
	// startedCount and finishedCount count the reads. At most one is in progress.
	startedCount, finishedCount uint64
	// idleConn is the connection of the latest read, or nil. A read in progress owns its connection.
	idleConn *redisclient.Conn
}

// waitProgress is the state of a request whose reply has a count of replicas.
type waitProgress struct {
	// requiredRead is the replicaCounter.finishedCount from which its count is newer than the pending reply, or 0.
	requiredRead uint64
	// roundArgs is the command that is in flight instead of the client's, if any. It times out at roundDeadline.
	roundArgs     [][]byte
	roundDeadline time.Duration
}

// queuedWait is a WAIT or WAITAOF in a transaction, and the index of its result in the reply to EXEC.
type queuedWait struct {
	args  [][]byte
	index int
}

// mapWaitResults replaces each successful result of a WAIT or WAITAOF in reply, the reply to r, with what convert returns for it.
func (s *SessionState) mapWaitResults(r *request, reply []byte, convert func(args [][]byte, result []byte) []byte) []byte {
	switch {
	case r.command == nil || resp.IsError(reply):
	case s.transaction == nil && isWait(r.command) && (reply[0] == ':' || reply[0] == '*'):
		return convert(r.args, reply)
	case s.transaction != nil && r.command.Name == "exec" && s.queuedWaits != nil && reply[0] == '*' && !resp.IsNull(reply):
		results := resp.Elements(reply)
		for _, wait := range s.queuedWaits {
			if wait.index < len(results) && !resp.IsError(results[wait.index]) {
				results[wait.index] = convert(wait.args, results[wait.index])
			}
		}
		return resp.Array(results...)
	}
	return reply
}

// mustReadReplicaCount reports whether reply, the next frame from the source, must wait for a read of the number of replicas. If
// so, Gateway.releaseHolds follows that read.
func (c *Conn) mustReadReplicaCount(reply []byte) bool {
	if c.heldCount > 0 || len(c.requests) == 0 {
		return false
	}
	g, r, highestCount := c.gateway, c.requests[0], int64(0)
	c.state.mapWaitResults(r, reply, func(_ [][]byte, result []byte) []byte {
		highestCount = max(highestCount, replicawait.GetReplicaCount(result))
		return result
	})
	counter := &g.replicas
	if r.requiredRead == 0 {
		if highestCount == 0 || highestCount <= counter.count && g.options.Scheduler.Now()-counter.readAt < maxReplicaCountAge {
			return false
		}
		r.requiredRead = counter.startedCount + 1
	}
	if counter.finishedCount < r.requiredRead && counter.finishedCount == counter.startedCount {
		counter.startedCount++
		credentials := c.state.Credentials
		g.options.Scheduler.Spawn(func(t *task.Task) { g.readReplicaCount(t, credentials) })
	}
	return counter.finishedCount < r.requiredRead
}

// readReplicaCount updates g.replicas. If INFO is denied both to the proxy's own user and with credentials, the count is unlimited.
func (g *Gateway) readReplicaCount(t *task.Task, credentials [][]byte) {
	counter := &g.replicas
	if delay := counter.readAt + minReplicaReadInterval - t.Now(); counter.finishedCount > 0 && delay > 0 {
		t.Sleep(delay)
	}
	g.closeStaleReplicaConn()
	var info redisclient.Info
	var err error
	conn := counter.idleConn
	counter.idleConn = nil
	t.RunBlocking(func() {
		ctx, cancel := context.WithTimeout(context.Background(), replicaReadTimeout)
		defer cancel()
		if conn != nil {
			if info, err = conn.ReadInfo(ctx, "replication"); err == nil {
				return
			}
			conn.Close() // the source may have closed it, or revoked the permission of its user
		}
		if conn, err = g.options.Dial(ctx); err == nil {
			info, err = readReplicationInfo(ctx, conn, credentials)
		}
	})
	if err == nil {
		counter.idleConn = conn
	} else {
		conn.Close()
	}
	counter.count, counter.err, counter.readAt = int64(len(cutover.ListReplicaOffsets(info))), err, t.Now()
	if redisclient.IsDenied(err) {
		counter.count, counter.err = math.MaxInt64, nil
	}
	counter.finishedCount++
	g.hasDeferredReplies = g.hasDeferredReplies || !g.HasLease() // so that Sweep bounds the wait for the lease
	g.releaseHolds()
}

// readReplicationInfo returns that section of INFO. If conn's user is denied it, conn logs in with a client's credentials, which are the
// arguments of AUTH or nil.
func readReplicationInfo(ctx context.Context, conn *redisclient.Conn, credentials [][]byte) (redisclient.Info, error) {
	info, err := conn.ReadInfo(ctx, "replication")
	if !redisclient.IsDenied(err) {
		return info, err
	}
	auth := []string{"AUTH", acl.DefaultUser, ""} // which succeeds if that user needs no password
	for index, credential := range credentials {
		auth[len(auth)-len(credentials)+index] = string(credential)
	}
	if _, authErr := conn.Do(ctx, auth...); authErr != nil {
		return nil, err
	}
	return conn.ReadInfo(ctx, "replication")
}

// closeStaleReplicaConn closes the idle connection of g.replicas after replicaConnIdleTimeout, or if its server is no longer the primary.
func (g *Gateway) closeStaleReplicaConn() {
	if counter := &g.replicas; counter.idleConn != nil && (g.options.Scheduler.Now()-counter.readAt > replicaConnIdleTimeout ||
		g.options.RequestProbe != nil && counter.idleConn.GetAddress() != g.primary.Address) {
		counter.idleConn.Close()
		counter.idleConn = nil
	}
}

// limitReplicaCounts returns reply, the reply to r, without migrate in its counts. It returns nil if r is no longer satisfied and
// continues to wait.
func (c *Conn) limitReplicaCounts(r *request, reply []byte) []byte {
	counter := &c.gateway.replicas
	limited := c.state.mapWaitResults(r, reply, func(_ [][]byte, result []byte) []byte {
		if counter.err != nil && replicawait.GetReplicaCount(result) > 0 {
			return resp.Errorf("ERR cannot vouch for this client's writes on the source: its replicas cannot be listed: %v", counter.err)
		}
		return replicawait.LimitReplicaCount(result, counter.count)
	})
	if r.requiredRead = 0; r.command == nil || c.state.transaction != nil || !isWait(r.command) || resp.IsError(limited) ||
		replicawait.IsSatisfied(r.args, limited) || !c.continueWait(r, reply) {
		return limited
	}
	return nil
}

// continueWait sends r, a WAIT or WAITAOF, again for one replica more than reply counts, or has it replayed if it is being withdrawn.
// It returns false instead if r has timed out or has been unblocked.
func (c *Conn) continueWait(r *request, reply []byte) (isContinued bool) {
	now, timeoutIndex, sentArgs := c.gateway.options.Scheduler.Now(), len(r.args)-1, r.args
	if r.roundArgs != nil {
		sentArgs = r.roundArgs
	}
	if !replicawait.IsSatisfied(sentArgs, reply) && (r.roundArgs == nil || now < r.roundDeadline-roundTolerance) {
		return false
	}
	roundMillis := maxRoundTimeout.Milliseconds()
	if timeoutMillis, _ := resp.ParseInt(r.args[timeoutIndex]); timeoutMillis > 0 {
		roundMillis = min(roundMillis, timeoutMillis-(now-r.sentAt).Milliseconds())
	}
	if roundMillis <= 0 {
		return false
	}
	if (c.isHalfClosed || !c.gateway.IsActive()) && c.getBlockedRequest() == r {
		r.filterReply(nil)
		c.requeueBlockedRequest()
		c.checkCutover()
		return true
	}
	requestedCount, _ := resp.ParseInt(r.args[timeoutIndex-1])
	r.roundArgs, r.roundDeadline = slices.Clone(r.args), now+time.Duration(roundMillis)*time.Millisecond
	r.roundArgs[timeoutIndex-1] = strconv.AppendInt(nil, max(requestedCount, replicawait.GetReplicaCount(reply)+1), 10)
	r.roundArgs[timeoutIndex] = strconv.AppendInt(nil, roundMillis, 10)
	c.socket.Write(resp.AppendArgs(nil, r.roundArgs))
	c.socket.Flush()
	return true
}

// recordWait applies result, the successful result of the WAIT or WAITAOF in args, and returns what the client receives. A server counts
// only the writes of its own connection, so the first of those after a failover gets an error if earlier writes are unconfirmed.
func (s *SessionState) recordWait(args [][]byte, result []byte) []byte {
	switch isWaitAOF := resp.IsKeyword(args[0], "waitaof"); {
	case s.mayHaveLostWrites:
		s.mayHaveLostWrites, s.HasUnpersistedWrites = false, s.HasUnpersistedWrites && !isWaitAOF
		return lostWritesReply
	case s.HasCopiedWrites && isWaitAOF: // a rollback waits for the replicas, but not for an fsync
		s.HasCopiedWrites = false
		return copiedWritesReply
	case !replicawait.IsConfirmation(args, result):
	case isWaitAOF:
		s.HasUnpersistedWrites = false
	default:
		s.hasUnconfirmedWrites = false
	}
	return result
}
