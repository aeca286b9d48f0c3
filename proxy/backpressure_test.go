package proxy

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/slotwise/slotwise/proxy/memory"
)

// limitMemory replaces the worker's budget with one of limit bytes.
func (h *harness) limitMemory(limit int64) {
	w := h.core.(*worker)
	w.memory = memory.NewBudget(limit).NewAccount(w)
}

// resumeReading makes a client that was not reading take all of its output.
func (c *testClient) resumeReading() {
	if c.isFlushBlocked = false; !c.isClosed {
		c.Flush()
		c.harness.runIteration(c.handler.Drained)
	}
}

// Whichever clients read, and in whatever order the nodes reply, memory stays bounded, a client that is not evicted
// gets every reply, and a client with small replies is never evicted.
func TestLargeRepliesArriveWholeUnderMemoryPressure(t *testing.T) {
	const limit = 8 << 20
	values := map[string]string{"a": strings.Repeat("a", 300<<10), "b": strings.Repeat("b", 200<<10), "c": "small"}
	lines := []string{"GET a", "GET b", "GET c", "MGET a b", "MGET b c a", "MGET" + strings.Repeat(" a b", 5) + " {a}2 {b}2"}
	getExpectedReply := func(line string) string {
		var elements []string
		for _, key := range strings.Fields(line)[1:] {
			if elements = append(elements, values[key]); values[key] == "" {
				elements[len(elements)-1] = "nil"
			}
		}
		if strings.HasPrefix(line, "GET") {
			return elements[0]
		}
		return "[" + strings.Join(elements, " ") + "]"
	}
	rapid.Check(t, func(t *rapid.T) {
		h := newHarness(t)
		clients := []*testClient{connectFastPathClient(h), h.connectClient(), h.connectClient()}
		h.values, h.replyChunkSize = values, 100<<10
		h.limitMemory(limit)
		sent := make([][]string, len(clients))
		for range rapid.IntRange(5, 30).Draw(t, "actions") {
			index := rapid.IntRange(1, len(clients)-1).Draw(t, "client")
			switch rapid.IntRange(0, 5).Draw(t, "action") {
			case 0, 1:
				pipeline := rapid.SliceOfN(rapid.SampledFrom(lines), 1, 4).Draw(t, "pipeline")
				if !clients[index].isClosed {
					clients[index].sendCommands(pipeline...)
				}
				clients[0].sendCommands("GET c")
				sent[index], sent[0] = append(sent[index], pipeline...), append(sent[0], "GET c")
			case 2:
				clients[index].isFlushBlocked = true
			case 3:
				clients[index].resumeReading()
			case 4:
				h.withRandomBusyConn(t, func(conn *nodeConn) {
					conn.processNextCommand()
					h.deliverReplies(conn, h.replyChunkSize)
				})
			default:
				h.advanceClock(rapid.SampledFrom([]time.Duration{0, 100 * time.Millisecond, 2 * time.Second}).Draw(t, "duration"))
			}
			require.Less(t, len(clients[1].queued)+len(clients[2].queued), limit)
		}
		h.advanceClock(2 * maxSharedPause)
		require.Equal(t, slices.Repeat([]string{"small"}, len(sent[0])), append([]string{}, clients[0].readReplies()...), "while others do not read")
		for _, c := range clients {
			c.resumeReading()
		}
		h.advanceClock(5 * time.Second)
		for i, c := range clients[1:] {
			if c.isClosed {
				require.Positive(t, h.getCounters().MemoryEvictions)
				continue
			}
			replies := c.readReplies()
			require.Len(t, replies, len(sent[i+1]))
			for j, line := range sent[i+1] {
				require.True(t, replies[j] == getExpectedReply(line) || strings.Contains(replies[j], "--max-memory"), "%s: %.100s", line, replies[j])
			}
		}
		h.requireCleanShutdown()
	})
}

func TestUnreadRepliesStayOnTheNodeWithoutDelayingOthers(t *testing.T) {
	h := newHarness(t)
	slowReader, other := connectFastPathClient(h), h.connectClient()
	h.values["a"], h.replyChunkSize = strings.Repeat("x", 2<<20), 256<<10
	slowReader.isFlushBlocked = true
	slowReader.sendCommands(slices.Repeat([]string{"GET a"}, 20)...)
	h.advanceClock(2 * harnessTimeout)
	require.InDelta(t, windowBytes, len(slowReader.queued), float64(2*h.replyChunkSize))

	other.sendCommands("GET {a}absent")
	h.runUntilIdle()
	require.Equal(t, []string{"nil"}, other.readReplies())
	slowReader.resumeReading()
	require.Len(t, slowReader.awaitReplies(), 20)
	h.requireCleanShutdown()
}

func TestFailedPartOfAStreamedMGETClosesItsClient(t *testing.T) {
	h := newHarness(t)
	c := connectFastPathClient(h)
	h.values["a"] = strings.Repeat("x", minStreamedSplit)
	h.getOwner("b").isPaused = true
	c.sendCommands("MGET a b")
	h.advanceClock(2 * flushDelay)
	streamedSize := len(c.flushed)
	require.Greater(t, streamedSize, minStreamedSplit)

	h.dropConn(h.getBusyConn())
	require.True(t, c.isClosed)
	require.Len(t, c.flushed, streamedSize, "nothing may follow a truncated reply")
	h.getOwner("b").isPaused = false
	h.requireCleanShutdown()
}

func TestBlockingCommandThatReachesNoNodeGetsAnError(t *testing.T) {
	h := newHarness(t)
	c := h.connectClient()
	h.getOwner("a").errorText = clusterDownText
	c.sendCommands("BLPOP a 0.5")
	require.Regexp(t, "^-CLUSTERDOWN not run", c.awaitReplies()[0])
	h.requireCleanShutdown()
}
