package debugger

import (
	"bytes"

	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/routing"
	"github.com/slotwise/slotwise/proxy/task"
)

// nodeConn is a Conn with its receivers. It has one command in flight at a time, since a debugger discards pipelined input.
type nodeConn struct {
	Conn
	debugger *Debugger
	node     *routing.Node
	// waiter is the task that awaits output, if there is one. result is the script's, once the session has ended.
	waiter         *task.Task
	output, result []byte
	closeError     error
	isClosed       bool
}

// exchangeFrame returns the reply to frame, or nil if the connection closes first.
func (c *nodeConn) exchangeFrame(t *task.Task, frame []byte) []byte {
	if c.isClosed {
		return nil
	}
	c.waiter, c.output = t, nil
	for c.Send(frame, c); c.waiter != nil; {
		t.Pause(task.Never)
	}
	return c.output
}

func (c *nodeConn) wakeWaiter() {
	c.waiter.Wake()
	c.waiter = nil
}

// ReceiveReply implements task.Receiver.
func (c *nodeConn) ReceiveReply(reply []byte) (isLast bool) {
	if c.output != nil {
		c.result = bytes.Clone(reply)
	} else if c.output = bytes.Clone(reply); !resp.IsError(reply) && bytes.HasSuffix(reply, endOfSession) {
		return false
	}
	c.wakeWaiter()
	return true
}

// HandleConnLoss implements task.Receiver.
func (c *nodeConn) HandleConnLoss(error) { c.wakeWaiter() }

// HandlePush implements task.PushHandler.
func (c *nodeConn) HandlePush([]byte) {}

// HandleClose implements task.PushHandler.
func (c *nodeConn) HandleClose(cause error) {
	if c.isClosed, c.closeError = true, cause; c.debugger.isActive {
		c.debugger.client.CloseAfterReplies()
	}
}
