package proxy

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/resp"
)

func TestLargeNewScriptDelaysOnlyItsOwnClient(t *testing.T) {
	body := strings.Repeat("-- padding\n", maxAnalysisBytesPerIteration) + rewriteBody
	encodeCall := func(entry string) string { return string(resp.Command("EVAL", body, "1", "a", entry)) }
	for name, test := range map[string]struct{ input, earlyReplies, lateReplies string }{
		"pipelined": {
			string(encodeCommands("APPEND a w")) + encodeCall("x") + encodeCall("y") + string(encodeCommands("APPEND a z")),
			"1", "2; 3; 4",
		},
		"queued": {
			string(encodeCommands("MULTI")) + encodeCall("wx") + encodeCall("yz") + string(encodeCommands("EXEC")), "OK",
			"QUEUED; QUEUED; [2 4]",
		},
	} {
		t.Run(name, func(t *testing.T) {
			h := newHarness(t)
			c, other := h.connectClient(), h.connectClient()
			h.asyncPosts = make(chan func(), 1)
			h.runIteration(func() { c.handler.Received([]byte(test.input)) })
			require.Equal(t, []string{"1"}, other.runCommands("APPEND b x"))
			require.Equal(t, splitList(test.earlyReplies), c.readReplies())

			h.runIteration(<-h.asyncPosts)
			require.Equal(t, splitList(test.lateReplies), c.awaitReplies(), "one analysis serves both calls")
			require.Equal(t, "wxyz", h.values["a"])
			h.requireCleanShutdown()
		})
	}
}

func TestHalfClosedPipelineSurvivesAShortInputPause(t *testing.T) {
	const earlierCount = 2000
	body := strings.Repeat("-- padding\n", maxAnalysisBytesPerIteration) + rewriteBody
	for cause, waitingInput := range map[string][]byte{
		"script analysis":  resp.Command("EVAL", body, "1", "a", "y"),
		"permission probe": encodeCommands("PING", "APPEND a y"),
	} {
		t.Run(cause, func(t *testing.T) {
			h := newHarness(t)
			c := h.connectClient()
			earlierInput := encodeCommands(slices.Repeat([]string{"APPEND a x"}, earlierCount-1)...)
			input := slices.Concat(earlierInput, encodeCommands("APPEND a w"), waitingInput, encodeCommands("APPEND a z"))
			h.asyncPosts = make(chan func(), 1)
			h.runIteration(func() { c.handler.Received(input) })
			c.sendEOF()
			for len(h.values["a"]) < earlierCount-maxWindow {
				h.clock += 30 * time.Millisecond
				conn := h.getBusyConn()
				h.serveConn(conn)
				h.deliverReplies(conn, 0)
			}
			if h.runUntilIdle(); c.handler.(*client).input.isAnalyzing {
				h.runIteration(<-h.asyncPosts)
			}
			c.awaitReplies()
			require.Equal(t, "wyz", h.values["a"][earlierCount-1:])
			h.requireCleanShutdown()
		})
	}
}
