package proxy

import (
	"slices"
	"time"

	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/cursor"
	"github.com/slotwise/slotwise/proxy/task"
)

// This file connects the core to package cursor. The cursor of SSCAN, HSCAN or ZSCAN is converted for each attempt,
// since only then is it known which process runs the command.

// processQueryTimeout is how long a node has to name its process, and the time until it is asked again if it does not.
const processQueryTimeout = time.Second

// dispatchCollectionScan forwards a scan past the fast path, and never to a replica, so that its calls reach one process.
func (c *client) dispatchCollectionScan(command parsedCommand) (isConsumed bool) {
	where, ok := c.locateCommand(command)
	if !ok {
		return false
	}
	r := c.newForwardedRequest(command.spec, command.Request, &where)
	if r.chooseConnUse(); r.connUse == useReplica {
		r.connUse = useShared
	}
	c.submitRequest(r, where.slot)
	return true
}

func (r *request) isCollectionScan() bool { return cursor.IsCollectionScan(r.command.Name) }

// mustAwaitProcess reports whether r is or has a collection scan, and the process behind conn is still being asked for.
// The topology's run ID would not do, since a node can restart and serve before its next health check.
func (r *request) mustAwaitProcess(conn *backendConn) bool {
	if !r.isCollectionScan() && (r.transaction == nil || !slices.ContainsFunc(r.transaction.queued.requests, (*request).isCollectionScan)) {
		return false
	}
	if w := conn.worker; w.now >= conn.processQueryAt {
		conn.processQueryAt = never
		w.scheduler.Spawn(conn.queryProcess)
	}
	return conn.process == 0
}

// queryProcess sets conn.process. The control user's connection reaches the same process, if conn is still open afterwards.
func (conn *backendConn) queryProcess(t *task.Task) {
	w, nodeID := conn.worker, ""
	if member := conn.node.Member; member != nil {
		nodeID = member.ID
	}
	request := task.Request{Session: w.GetControlSession(), Frame: redisclient.ServerInfoFrame, Deadline: t.Now() + processQueryTimeout}
	reply := t.Send(request, task.Target{Node: conn.node}).Reply
	if !resp.IsError(reply) || conn.process == 0 {
		conn.process = cursor.ParseProcess(nodeID, reply)
	}
	if resp.IsError(reply) {
		conn.processQueryAt = t.Now() + processQueryTimeout
	}
	w.wakeWaiters()
}

// getFrameFor returns the frame that conn must be sent for r, which is no call. It records conn's process in stored,
// which is the request that the reply is restored for.
func (r *request) getFrameFor(conn *backendConn, stored *request) []byte {
	if r.isUnderKeyLease() {
		return r.getFencedFrame(conn)
	} else if !r.isCollectionScan() {
		return r.frame
	}
	stored.process = conn.process
	return conn.worker.proxy.cursors.ConvertRequest(r.frame, conn.process)
}

// restoreCursor replaces the node's cursor in the reply to a collection scan with the client's.
func (r *request) restoreCursor(reply []byte) []byte {
	if r.process == 0 {
		return reply
	}
	return r.client.worker.proxy.cursors.ConvertReply(r.frame, r.process, reply)
}
