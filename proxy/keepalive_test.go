package proxy

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/resp"
)

func TestIdleConnsAreNeverSilentForASecond(t *testing.T) {
	h := newHarness(t)
	c, consumer := h.connectClient(), h.connectClient()
	h.values["a"] = "element"
	require.Equal(t, []string{"nil", "OK"}, c.runCommands("GET b", "WATCH a"))
	require.Equal(t, []string{"[a element]"}, consumer.runCommands("BLPOP a 0"))

	activeAt := map[*nodeConn]time.Duration{}
	h.onDeliver = func(conn *nodeConn, _ []byte) {
		if previous := activeAt[conn]; previous != 0 {
			require.Less(t, h.clock-previous, 700*time.Millisecond)
		}
		activeAt[conn] = h.clock
	}
	h.advanceClock(10 * time.Second)
	require.Len(t, activeAt, 4, "a shared connection to each node, the watching one and the pooled one")
	for _, at := range activeAt {
		require.Less(t, h.clock-at, 700*time.Millisecond)
	}

	h.advanceClock(idleConnTimeout)
	require.EqualValues(t, 1, h.getCounters().DedicatedConns, "keepalives must not keep a spare connection open")
	require.Equal(t, []string{"OK", "QUEUED", "[1]"}, c.runCommands("MULTI", "APPEND a x", "EXEC"))
	h.requireCleanShutdown()
}

func TestSilentWatchConnIsClosedBeforeItsExec(t *testing.T) {
	h := newHarness(t)
	c := h.connectClient()
	c.runCommands("WATCH a")
	silentConn := h.nodeConns[len(h.nodeConns)-1]
	silentConn.isInputPaused = true
	h.advanceClock(harnessTimeout + 2*time.Second)
	require.True(t, silentConn.isClosed)
	require.Equal(t, []string{"OK", "QUEUED", "nil"}, c.runCommands("MULTI", "APPEND a x", "EXEC"))
	h.requireCleanShutdown()
}

func TestBlockedCommandEndsOnlyIfItsNodeNoLongerBlocksIt(t *testing.T) {
	for name, c := range map[string]struct {
		clientList []byte
		expected   []string
	}{
		"blocked":   {resp.Bulk("id=1 flags=b\n"), nil},
		"denied":    {resp.Error("NOPERM no permissions"), nil},
		"unblocked": {resp.Bulk("id=1 flags=N\n"), []string{"-ERR outcome unknown"}},
		"closed":    {resp.Bulk(""), []string{"-ERR outcome unknown"}},
	} {
		t.Run(name, func(t *testing.T) {
			h := newHarness(t)
			h.clientList = c.clientList
			consumer := h.connectClient()
			consumer.sendCommands("BLPOP a 0")
			h.advanceClock(2*blockedCheckInterval + lateReplyTimeout + time.Second)
			requireReplies(t, c.expected, consumer.readReplies())
			if h.advanceClock(time.Minute); resp.IsError(c.clientList) {
				require.Equal(t, 1, h.commandCounts["CLIENT"])
			}
			h.requireCleanShutdown()
		})
	}
}
