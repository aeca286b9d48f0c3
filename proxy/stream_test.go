package proxy

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/proxy/routing"
)

var largeValue = strings.Repeat("0123456789", 3*minStreamedReply/10)

// connectFastPathClient returns a client whose plain commands use the fast path.
func connectFastPathClient(h *harness) *testClient {
	c := h.connectClient()
	c.cachePermissions()
	c.runCommands("GET a", "GET b")
	h.advanceClock(2 * routing.UnstablePeriod)
	return c
}

func TestLargeValuesKeepTheirOrderAtAnyChunkSize(t *testing.T) {
	for _, chunkSize := range []int{0, 1000, minStreamedReply + 7} {
		t.Run(fmt.Sprint(chunkSize), func(t *testing.T) {
			h := newHarness(t)
			c := connectFastPathClient(h)
			h.replyChunkSize = chunkSize
			for input := encodeCommands("SET a " + largeValue); len(input) > 0; input = input[min(5000, len(input)):] {
				h.runIteration(func() { c.handler.Received(input[:min(5000, len(input))]) })
			}
			require.Equal(t, []string{"OK"}, c.awaitReplies())
			require.Equal(t, []string{largeValue, "OK", largeValue, "small"}, c.runCommands("GET a", "SET b small", "GET a", "GET b"))
			h.requireCleanShutdown()
		})
	}
}

func TestTruncatedReplyClosesItsClient(t *testing.T) {
	h := newHarness(t)
	c, other := connectFastPathClient(h), h.connectClient()
	h.values["a"] = largeValue
	c.sendCommands("GET a")
	conn := h.getBusyConn()
	header := fmt.Sprintf("$%d\r\n", len(largeValue))
	h.runIteration(func() { conn.handler.Received([]byte(header + largeValue[:minStreamedReply])) })
	require.Len(t, c.flushed, len(header)+minStreamedReply, "the start of the reply is forwarded immediately")

	h.dropConn(conn)
	h.advanceClock(time.Second)
	require.True(t, c.isClosed)
	require.Len(t, c.flushed, len(header)+minStreamedReply, "nothing may follow a truncated reply")
	require.Equal(t, []string{largeValue}, other.runCommands("GET a"))
}

func TestPushOnASharedConnectionIsNotTakenForAReply(t *testing.T) {
	const push = ">2\r\n$10\r\ninvalidate\r\n*1\r\n$1\r\na\r\n"
	for name, pipeline := range map[string][]string{"fast path": {"GET a", "GET a"}, "slot queue": {"MGET a", "MGET a"}} {
		t.Run(name, func(t *testing.T) {
			h := newHarness(t)
			c := connectFastPathClient(h)
			h.values["a"] = "value"
			expected := c.runCommands(pipeline...)

			c.sendCommands(pipeline...)
			conn := h.getBusyConn()
			for range pipeline {
				conn.replies = append(conn.replies, push...)
				conn.processNextCommand()
			}
			conn.replies = append(conn.replies, push...)
			require.Equal(t, expected, c.awaitReplies())
			require.False(t, conn.isClosed)
			h.requireCleanShutdown()
		})
	}
}
