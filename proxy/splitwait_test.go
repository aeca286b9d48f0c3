package proxy

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

const wideKeyCount = 1500

// formatWideMGET returns an MGET whose parts put a budget of 4 MiB under pressure.
func formatWideMGET(prefix string) string {
	var line strings.Builder
	for i := range wideKeyCount {
		fmt.Fprint(&line, " ", prefix, i)
	}
	return "MGET" + line.String()
}

func TestSplitCommandsWaitForMemoryInOrder(t *testing.T) {
	h := newHarness(t)
	first, second, halfClosed, other := connectFastPathClient(h), h.connectClient(), h.connectClient(), h.connectClient()
	h.limitMemory(4 << 20)
	h.values["b"], h.getOwner("a").isPaused = "1", true
	first.sendCommands(formatWideMGET("first"))
	second.sendCommands(formatWideMGET("second"), "GET b")
	halfClosed.sendCommands(formatWideMGET("third"))
	halfClosed.sendEOF()
	other.sendCommands("MGET b c")
	h.advanceClock(2 * pauseCheckInterval)
	require.Equal(t, []string{"[1 nil]"}, other.readReplies(), "a small command does not wait")
	require.Len(t, h.core.(*worker).splitWaitQueue.waiters, 2)

	h.getOwner("a").isPaused = false
	h.advanceClock(time.Second)
	nils := "[nil" + strings.Repeat(" nil", wideKeyCount-1) + "]"
	require.Equal(t, []string{nils}, first.readReplies())
	require.Equal(t, []string{nils, "1"}, second.readReplies())
	require.Equal(t, []string{nils}, halfClosed.readReplies())
	require.Zero(t, h.getCounters().MemoryEvictions)
	h.requireCleanShutdown()
}

func TestSplitCommandWaitsAtMostForWaitTimeout(t *testing.T) {
	h := newHarness(t)
	holder, c := connectFastPathClient(h), h.connectClient()
	h.limitMemory(4 << 20)
	h.getOwner("a").isPaused = true
	holder.sendCommands(formatWideMGET("holder"))
	h.core.(*worker).proxy.Limits.WaitTimeout = 10 * pauseCheckInterval
	c.sendCommands(formatWideMGET("key"))
	h.advanceClock(20 * pauseCheckInterval)
	require.Regexp(t, "^-ERR not run: .*--max-memory", strings.Join(c.readReplies(), ""))
	h.getOwner("a").isPaused = false
	require.Equal(t, []string{"nil"}, c.runCommands("GET key1"))
	h.requireCleanShutdown()
}
