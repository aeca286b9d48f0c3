package proxy

import (
	"context"
	"errors"
	"net"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/tidwall/redcon"

	"github.com/slotwise/slotwise/internal/migrate/cutover"
	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/passthrough"
)

// replyToWait has source answer a WAIT of c with one replica. It calls duringRead while the proxy reads the number of replicas, and
// returns once that read has ended.
func (h *sourceHarness) replyToWait(c *testClient, source *nodeConn, duringRead func()) {
	h.asyncPosts = make(chan func(), 1)
	c.sendCommands("WAIT 1 0")
	h.replyFromSource(source, resp.Integer(1))
	duringRead()
	h.runIteration(<-h.asyncPosts)
	h.asyncPosts = nil
}

func TestPausedWaitReplyTimesOutWithoutALease(t *testing.T) {
	h := newSourceHarness(t, sourceStatus)
	h.source.Dial = func(context.Context) (*redisclient.Conn, error) { return nil, errors.New("unreachable") }
	c, source := h.connectToSource()
	for _, n := range h.nodes {
		n.isPaused = true // a deferred reply to a keepalive would start the timeout too
	}
	h.replyToWait(c, source, func() { h.watcher.isLeaseExpired = true })
	require.Empty(t, c.awaitReplies())

	h.advanceClock(max(harnessTimeout, cutover.OutcomeTimeout) + time.Second)
	require.Equal(t, []string{"-" + passthrough.LostErrorText + " (the proxy's lease has expired)"}, c.readReplies())
	require.True(t, c.isClosed)
}

func TestReplicaCountReadsShareAConnectionUntilItIsIdleOrClosed(t *testing.T) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer listener.Close()
	var closesAfterReply atomic.Bool
	go func() {
		_ = redcon.Serve(listener, func(conn redcon.Conn, _ redcon.Command) {
			if conn.WriteBulkString("slave0:ip=10.0.0.2,port=6379,state=online,offset=1,lag=0\r\n"); closesAfterReply.Swap(false) {
				_ = conn.Close()
			}
		}, nil, nil)
	}()
	h, dialCount := newSourceHarness(t, sourceStatus), 0
	h.source.Dial = func(ctx context.Context) (*redisclient.Conn, error) {
		dialCount++
		return redisclient.Endpoint{Address: listener.Addr().String()}.Dial(ctx)
	}
	c, source := h.connectToSource()
	for index, step := range []struct {
		closesAfterReply  bool
		idleDuration      time.Duration
		expectedDialCount int
	}{{false, 2 * time.Second, 1}, {true, 2 * time.Second, 1}, {false, time.Minute, 2}, {false, time.Minute, 3}} {
		closesAfterReply.Store(step.closesAfterReply)
		h.replyToWait(c, source, func() {})
		h.advanceClock(step.idleDuration)
		require.Equal(t, []string{"1"}, c.readReplies(), "step %d", index)
		require.Equal(t, step.expectedDialCount, dialCount, "step %d", index)
	}
}
