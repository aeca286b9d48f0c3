package proxy

import (
	"crypto/tls"
	"errors"
	"fmt"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/slotwise/slotwise/internal/netloop"
	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/internal/scripts"
	"github.com/slotwise/slotwise/proxy/cursor"
	"github.com/slotwise/slotwise/proxy/replicawait"
	"github.com/slotwise/slotwise/proxy/routing"
	"github.com/slotwise/slotwise/proxy/task"
)

// receiver consumes replies from a backend connection. For each reply that it expects, exactly one of
// receiveReply and handleConnLoss is called, unless receiveRun has taken that reply.
type receiver interface {
	// receiveReply borrows reply until it returns.
	receiveReply(conn *backendConn, reply []byte)
	// handleConnLoss says that conn has closed first. The command may have run.
	handleConnLoss(conn *backendConn)
	// receiveRun may take several complete replies from the start of data at once, and returns the rest.
	receiveRun(data []byte) (rest []byte)
	// getStreamTarget returns the request whose client can be sent the next reply as it arrives, or nil.
	getStreamTarget() *request
	// getClient returns the client that the replies are for, or nil if they are for the proxy.
	getClient() *client
	// awaitsCall reports whether one of the expected replies is to a script or function call.
	awaitsCall() bool
}

// singleReplyReceiver has the defaults of a receiver's optional methods.
type singleReplyReceiver struct{}

func (singleReplyReceiver) receiveRun(data []byte) []byte { return data }
func (singleReplyReceiver) getStreamTarget() *request     { return nil }
func (singleReplyReceiver) getClient() *client            { return nil }
func (singleReplyReceiver) awaitsCall() bool              { return false }

// discardReceiver receives a reply that no client needs.
type discardReceiver struct{ singleReplyReceiver }

func (discardReceiver) handleConnLoss(*backendConn) {}

func (discardReceiver) receiveReply(conn *backendConn, reply []byte) {
	if resp.HasCode(reply, "NOPERM") {
		conn.session.account.permissions.Invalidate()
	}
}

// pendingReplies is a run of consecutive replies that one receiver expects.
type pendingReplies struct {
	receiver receiver
	count    int
}

type connKind uint8

const (
	// sharedConn carries the commands of many clients, none of which may leave state on it or block it.
	sharedConn connKind = iota
	// dedicatedConn is claimed by one client at a time.
	dedicatedConn
	// subscriptionConn carries one client's subscriptions, or its debugging session.
	subscriptionConn
)

var errClosedByNode = errors.New("the node closed the connection")

// backendConn is one pipelined connection to a node, in one session.
type backendConn struct {
	worker  *worker
	socket  netloop.Conn
	node    *routing.Node
	session *session
	kind    connKind
	input   resp.InputBuffer
	scanner resp.ReplyScanner

	// pending[firstPending:] are the expected replies, in order.
	pending      []pendingReplies
	firstPending int
	// pushHandler receives the RESP3 pushes. If it is nil, they are discarded.
	pushHandler task.PushHandler
	// streamTarget is the request whose reply is being passed on in parts, streamedBytes so far.
	streamTarget  *request
	streamedBytes int
	// isDiscarding: the frame that is arriving is dropped in parts. isDiscardingPush: that frame is no reply.
	isDiscarding, isDiscardingPush bool
	pauseState
	// delayingSince is when the connection was first paused although other clients' replies wait on it, or 0.
	delayingSince time.Duration

	// lastActiveAt is when the node last sent anything, or was last sent a command while idle.
	lastActiveAt time.Duration
	// serverID is the node's CLIENT ID for the connection.
	serverID int64
	// process is unknown until a scan needs it, and is not asked for again before processQueryAt.
	process        cursor.Process
	processQueryAt time.Duration
	// reloadedAt has the time at which each script was last loaded here after a miss.
	reloadedAt map[*scripts.Script]time.Duration
	// closeError is why the connection was closed. It is nil if the connection was merely not needed.
	closeError error
	waitRounds replicawait.Rounds
	// newestSequence is, on a leased connection, the highest sequence number among its requests.
	newestSequence uint64
	dedicatedState
	keepaliveState
	catchUpState

	// isReady: the handshake has succeeded. isStalled: see stallTimeout.
	isReady, isStalled, isDirty, isClosed bool
}

// dialNode opens a connection to n. It carries nothing of any client until it is ready.
func (s *session) dialNode(n *routing.Node, kind connKind, pushHandler task.PushHandler) *backendConn {
	w := s.account.worker
	conn := &backendConn{worker: w, node: n, session: s, kind: kind, pushHandler: pushHandler}
	var config *tls.Config
	if w.proxy.TLS != nil {
		config = w.proxy.TLS(n.Member.ServerName)
	}
	conn.socket = w.loop.Dial(w.proxy.AddressMap.TranslateAddress(n.Address), config, conn)
	if w.backendConns[n] == nil {
		w.backendConns[n] = map[*backendConn]struct{}{}
	}
	w.backendConns[n][conn] = struct{}{}
	s.countConn(kind, 1)
	conn.sendHandshake()
	return conn
}

// IsReady implements pubsub.Conn.
func (conn *backendConn) IsReady() bool { return conn.isReady }

// isIdle reports whether no reply is expected.
func (conn *backendConn) isIdle() bool { return conn.firstPending == len(conn.pending) }

// sendFrame queues one command, whose reply goes to receiver. A large frame must stay unchanged until then.
func (conn *backendConn) sendFrame(frame []byte, receiver receiver) {
	writeOrGive(conn.socket, frame)
	conn.expectReplies(receiver, 1)
}

// expectReplies names the receiver of the last count commands written to the socket, and has that flushed.
func (conn *backendConn) expectReplies(receiver receiver, count int) {
	if conn.isIdle() {
		conn.lastActiveAt = conn.worker.now
	}
	if conn.firstPending > 0 && len(conn.pending) == cap(conn.pending) && 2*conn.firstPending >= len(conn.pending) {
		conn.pending, conn.firstPending = append(conn.pending[:0], conn.pending[conn.firstPending:]...), 0
	}
	conn.pending = append(conn.pending, pendingReplies{receiver, count})
	conn.countPending(count)
	if !conn.isDirty {
		conn.isDirty = true
		conn.worker.dirtyBackendConns.Push(conn)
	}
}

// expectNextReply gives the next reply to receiver, ahead of all that are expected.
func (conn *backendConn) expectNextReply(receiver receiver) {
	conn.pending = slices.Insert(conn.pending, conn.firstPending, pendingReplies{receiver, 1})
	conn.countPending(1)
}

// popReceiver returns the receiver of the next count replies, which are then no longer expected.
func (conn *backendConn) popReceiver(count int) receiver {
	first := &conn.pending[conn.firstPending]
	if conn.worker.cache != nil {
		conn.recordWrites(first.receiver, count)
	}
	if first.count -= count; first.count == 0 {
		conn.firstPending++
	}
	if conn.isIdle() {
		conn.pending, conn.firstPending = conn.pending[:0], 0
	}
	conn.countPending(-count)
	return first.receiver
}

func (conn *backendConn) countPending(change int) {
	if conn.kind == sharedConn {
		conn.worker.sharedPendingCount += change
	}
}

func (conn *backendConn) flushSocket() {
	conn.isDirty = false
	conn.socket.Flush()
}

// Received implements netloop.Handler.
func (conn *backendConn) Received(data []byte) {
	readSize := len(data)
	conn.lastActiveAt = conn.worker.now
	if conn.isStalled {
		conn.clearStall()
	}
	if gateway := conn.worker.source; gateway != nil && conn.needsLease() && gateway.MustDeferReplies() {
		conn.deferReplies(data)
		return
	}
	if missing := conn.scanner.MinSize() - conn.input.Len(); conn.input.Len() > 0 && missing > 0 && missing < len(data) {
		// If this completes the buffered reply, the rest of the read need not be copied.
		conn.dispatchReplies(data[:missing])
		data = data[missing:]
	}
	conn.dispatchReplies(data)
	conn.releaseIfExclusive()
	conn.worker.countMemoryGrowth(readSize)
	if conn.input.Len() > 0 || !conn.isIdle() {
		conn.updatePause()
	}
	if index := conn.session.leaseIndex; index != 0 && conn.worker.leaseHolders[index-1].lease != nil {
		conn.worker.leaseHolders[index-1].scheduleRun() // a blocked request may have a connection now
	}
}

// dispatchReplies passes each complete reply in the buffered input and data to its receiver, and buffers the rest.
func (conn *backendConn) dispatchReplies(data []byte) {
	for data = conn.input.Join(data); len(data) > 0 && !conn.isClosed; {
		if !conn.isIdle() && !conn.isDiscarding {
			if rest := conn.pending[conn.firstPending].receiver.receiveRun(data); len(rest) < len(data) {
				data = rest
				continue
			}
		}
		size, err := conn.scanner.Scan(data)
		if err != nil {
			conn.closeWithError(err)
		}
		if size == 0 {
			break
		}
		switch frame := data[:size]; {
		case conn.streamTarget != nil:
			conn.finishStream(frame)
		case conn.isDiscarding:
			conn.finishDiscard()
		case resp.IsPush(frame):
			if conn.pushHandler != nil {
				conn.pushHandler.HandlePush(frame)
			}
		case !conn.isIdle():
			if resp.HasCode(frame, "MISCONF") {
				conn.worker.routing.RecordDiskError(conn.node, true)
			}
			conn.popReceiver(1).receiveReply(conn, frame)
		default:
			conn.closeWithError(fmt.Errorf("the node sent the unexpected reply %s", resp.Quote(resp.Text(frame))))
		}
		data = data[size:]
	}
	if conn.isClosed {
		data = nil
	} else if len(data) > 0 {
		data = conn.streamPartialReply(data)
	}
	conn.worker.memory.RetainReplyInput(&conn.input, data)
}

// Drained implements netloop.Handler.
func (conn *backendConn) Drained() {}

// InputEnded implements netloop.Handler.
func (conn *backendConn) InputEnded() { conn.Closed(errClosedByNode) }

// Closed implements netloop.Handler.
func (conn *backendConn) Closed(err error) {
	if conn.isHalfClosed {
		conn.closeWithError(errClientClosed)
		return
	}
	if conn.session.purpose == purposeExclusive && conn.isReady {
		err = fmt.Errorf("%w, perhaps because of its maxmemory-clients or client-output-buffer-limit", err)
	}
	conn.handleFailure(err)
	// A node closes the connections of a user that it has deleted.
	conn.session.account.permissions.Invalidate()
}

// handleFailure closes the connection for an error that may mean that its node is down. Unless the error is a
// failed dial for a lease or the cache, it also marks the routes unstable, forgets the node's functions and refreshes the topology.
func (conn *backendConn) handleFailure(err error) {
	w, n := conn.worker, conn.node
	logFailure := func(message string) { w.proxy.Log.Warn(message, zap.String("node", n.Address), zap.Error(err)) }
	switch {
	case !conn.isReady && conn.session.purpose == purposeCache: // reads are forwarded without it
		conn.closeWithError(err)
		return
	case !conn.isReady && conn.session.leaseIndex != 0: // the node may well keep serving its other connections
		conn.getRoute().delayDial(w.now+leaseRedialDelay, nil)
		logFailure("cannot open a connection for a deep pipeline")
		conn.closeWithError(err)
		return
	case !conn.isReady:
		conn.getRoute().delayDial(w.now+redisclient.ApplyJitter(routing.RedialDelay), nil)
		if n.GetRoundTripTime() == 0 { // the node has never replied
			err = fmt.Errorf("%w%s", err, w.proxy.AddressMap.FormatHint(n.Address))
		}
		if !n.HasDialError() {
			logFailure("cannot connect to a node")
		}
		n.RecordDial(err, w.now)
	case !conn.isUnused():
		logFailure("lost a connection with commands in flight")
	}
	n.ClearFunctions() // the node may have restarted
	w.routing.MarkUnstable()
	w.proxy.ControlPlane.Refresh("")
	conn.closeWithError(err)
}

// Close closes a connection that is no longer needed.
func (conn *backendConn) Close() { conn.closeWithError(nil) }

// closeWithError closes the connection, and notifies all receivers. cause may be nil.
func (conn *backendConn) closeWithError(cause error) {
	if conn.isClosed {
		return
	}
	conn.isClosed, conn.closeError = true, cause
	conn.socket.Abort()
	conn.clearStall()
	conn.getRoute().removeConn(conn)
	if delete(conn.worker.backendConns[conn.node], conn); len(conn.worker.backendConns[conn.node]) == 0 {
		delete(conn.worker.backendConns, conn.node)
	}
	conn.session.countConn(conn.kind, -1)
	conn.worker.memory.EndPrivilege(&conn.input)
	conn.abortStream()
	for !conn.isIdle() {
		conn.popReceiver(1).handleConnLoss(conn)
	}
	conn.pending, conn.reloadedAt, conn.owner = nil, nil, nil
	if conn.pushHandler != nil {
		conn.pushHandler.HandleClose(cause)
	}
	if cause != nil {
		conn.worker.wakeWaiters()
	}
}
