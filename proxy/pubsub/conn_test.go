package pubsub

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/routing"
	"github.com/slotwise/slotwise/proxy/task"
)

// thresholdConn is a ready Conn that records its input threshold and the receiver of the latest Send.
type thresholdConn struct {
	Conn
	threshold int
	receiver  task.Receiver
}

func (*thresholdConn) IsReady() bool                           { return true }
func (c *thresholdConn) SetInputThreshold(size int)            { c.threshold = size }
func (c *thresholdConn) Send(_ []byte, receiver task.Receiver) { c.receiver = receiver }

// The reply to a fence is smaller than discardBatchSize, so it would stay unread under that threshold.
func TestCountingConnLowersItsInputThresholdForAFence(t *testing.T) {
	table := routing.NewTable(routing.Options{Now: new(time.Second)})
	broker := NewBroker(Options{Scheduler: task.NewScheduler(table, nil), Routing: table})
	c, socket := newSubscriptionConn(broker.getPool(controlUser), &routing.Node{}, 1), &thresholdConn{threshold: 1}
	c.conn = socket
	message := []byte(">3\r\n$7\r\nmessage\r\n$1\r\nc\r\n$1\r\nm\r\n")

	c.HandlePush(message)
	require.Equal(t, discardBatchSize, socket.threshold)

	c.sendFence()
	require.Equal(t, 1, socket.threshold)
	c.HandlePush(message)
	require.Equal(t, 1, socket.threshold, "a message raised the threshold before the fence was answered")

	socket.receiver.ReceiveReply(resp.OKReply)
	c.HandlePush(message)
	require.Equal(t, discardBatchSize, socket.threshold)
}
