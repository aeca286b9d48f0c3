package proxy

import (
	"bytes"
	"errors"

	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/routing"
	"github.com/slotwise/slotwise/proxy/task"
	"github.com/slotwise/slotwise/slots"
)

var unwatchFrame = resp.Command("UNWATCH")

// watch is a client's WATCH. It holds a dedicated connection, on which EXEC must be sent too. If that
// connection can no longer be used, EXEC replies nil.
type watch struct {
	// key is the first key watched.
	key  []byte
	slot slots.Slot
	conn *backendConn
	// isEstablished: a node has accepted a WATCH. isExecuted: EXEC has ended it there.
	isEstablished, isExecuted bool
	// isBroken: a later WATCH could not use conn, so its keys are not watched even if the slot returns to that node.
	isBroken bool
	// isOpening: the client has not been idle since its latest WATCH.
	isOpening bool
}

func (w *watch) setConn(conn *backendConn) { w.conn = conn }

func (w *watch) setExecuted(isExecuted bool) { w.isExecuted = isExecuted }

// dispatchWatch forwards a WATCH whose keys are in the slot of all earlier ones.
func (c *client) dispatchWatch(command parsedCommand) (isConsumed bool) {
	if c.transaction != nil {
		return c.replyLocally(command.spec, resp.Error("ERR WATCH inside MULTI is not allowed"))
	}
	if !c.requireIdle() {
		return false
	}
	where, _ := c.locateCommand(command)
	rejectKeys := func(keys ...[]byte) bool {
		c.watchFailedBytes = c.input.receivedBytes
		return c.replyLocally(command.spec, resp.Error(c.worker.formatKeysError(keys, commands.CrossSlotNever)))
	}
	switch key := command.Args[where.keyIndex]; {
	case where.crossSlotIndex > 0:
		return rejectKeys(command.Args[1:]...)
	case c.watch == nil:
		c.watch = &watch{key: bytes.Clone(key), slot: where.slot}
	case c.watch.slot != where.slot && !c.watch.isBroken:
		return rejectKeys(c.watch.key, key)
	}
	r := c.newForwardedRequest(command.spec, command.Request, &where)
	r.connUse, r.onFinish, r.coversSlot, c.watch.isOpening = useWatch, c.handleWatchReply, true, true
	c.submitRequest(r, where.slot)
	return true
}

// awaitWatch reports whether a command with spec, which may be nil, can be dispatched behind the client's latest WATCH.
// If not, it stalls the client. Only a read of one key in the watched slot need not wait for the reply.
func (c *client) awaitWatch(spec *commands.Command) (isReady bool) {
	if c.watch.isOpening = c.watch.isOpening && c.replies.pendingCount > 0; !c.watch.isOpening {
		return true
	}
	isRead := spec != nil && spec.Class == commands.Keyed && spec.Has(commands.ReadOnly) && spec.SingleKey() > 0
	return isRead && c.tracking == nil && c.worker.commands.getHandler(spec) == nil || c.requireIdle()
}

// awaitWatchOfOtherSlot is the part of awaitWatch that needs the slot of the read.
func (c *client) awaitWatchOfOtherSlot(slot slots.Slot) (isReady bool) {
	return c.watch == nil || !c.watch.isOpening || c.watch.slot == slot || c.requireIdle()
}

// isWatch reports whether r is a WATCH.
func (r *request) isWatch() bool { return r.connUse == useWatch && r.transaction == nil }

// mayFollowWatch reports whether r may be sent on the connection of the WATCH that is in flight. If the node rejects that,
// r is repeated like any read that ran too early, but then alone: its reply may have made the node close the connection. A request
// with hidden keys needs a MULTI, which would end the watch.
func (r *request) mayFollowWatch(conn *backendConn) bool {
	return r.attemptCount == 0 && conn.node.IsUsable() && !conn.node.Member.HasOutputLimit &&
		r.connUse == useShared && r.session == conn.session && r.isReadOnly() && !r.hasHiddenKeys() && !r.isCollectionScan()
}

// handleWatchReply updates the watch with the final reply to a WATCH, which it returns.
func (c *client) handleWatchReply(reply []byte) []byte {
	switch {
	case c.watch == nil: // the client has closed
	case !resp.IsError(reply):
		c.watch.isEstablished = true
	case !c.watch.isEstablished:
		c.endWatch()
	}
	if resp.HasCode(reply, "CLUSTERDOWN") || bytes.Equal(reply, task.DedicatedLimitReply) {
		c.watchFailedBytes = c.input.receivedBytes
	}
	return reply
}

// followsFailedWatch reports whether the command that begins unparsedBytes before the end of the input had arrived when
// the proxy failed a WATCH.
func (c *client) followsFailedWatch(unparsedBytes int) bool {
	return c.watchFailedBytes != 0 && c.input.receivedBytes < c.watchFailedBytes+uint64(unparsedBytes)
}

func (c *client) endWatchAfterExec(reply []byte) []byte {
	c.endWatch()
	return reply
}

// getWatchConn is getDedicatedConn for r, which is a WATCH or the EXEC that follows it.
func (c *client) getWatchConn(r *request, n *routing.Node) (conn *backendConn, reply []byte) {
	switch w := c.watch; {
	case w.conn != nil && !w.conn.isClosed && !w.isBroken && w.conn.node == n && w.conn.session == r.session:
		return w.conn, nil
	case r.transaction != nil:
		return nil, r.session.protocol.NullArray()
	case w.isEstablished:
		w.isBroken = true
		return nil, resp.OKReply
	case w.conn != nil:
		w.conn.returnToPool()
		w.conn = nil
	}
	return c.getDedicatedConn(r.session, n)
}

func (c *client) serveUnwatch([][]byte) []byte {
	c.endWatch()
	return resp.OKReply
}

// endWatch ends the client's watch, if it has one, and releases its connection.
func (c *client) endWatch() {
	w := c.watch
	c.watch, c.watchFailedBytes = nil, 0
	switch {
	case w == nil || w.conn == nil || w.conn.isClosed:
	case w.isExecuted:
		w.conn.returnToPool()
	default:
		w.conn.sendFrame(unwatchFrame, unwatchReceiver{})
	}
}

// unwatchReceiver releases a connection once its node has processed UNWATCH.
type unwatchReceiver struct{ discardReceiver }

func (unwatchReceiver) receiveReply(conn *backendConn, reply []byte) {
	if resp.IsError(reply) {
		conn.closeWithError(errors.New(string(resp.Text(reply))))
	}
	conn.returnToPool()
}
