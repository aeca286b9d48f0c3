package proxy

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

const droppedError = "-ERR not run: the client has closed its connection"

func TestClosedClientIsServedDespiteASlowNode(t *testing.T) {
	const count = 3 * maxWindow
	h := newHarness(t)
	c := h.connectClient()
	flushScripts(h)
	h.getOwner("a").isPaused = true
	c.sendCommands(repeatCommands("EVALSHA SIMPLE 1 a x; APPEND a y; RPUSH b z", count)...)
	c.sendEOF()
	h.advanceClock(10 * time.Second)
	h.getOwner("a").isPaused = false
	require.Len(t, c.awaitReplies(), 3*count)
	require.Equal(t, map[string]string{"a": strings.Repeat("xy", count), "b": strings.Repeat("z", count)}, h.values)
	require.Zero(t, h.getCounters().Dropped)
	h.requireCleanShutdown()
}

func TestClosedClientFollowsRedirects(t *testing.T) {
	for name, prepare := range map[string]func(*harness){
		"MOVED": func(h *harness) { h.transferSlot("a") },
		"ASK":   func(h *harness) { h.beginSlotMigration("a") },
	} {
		t.Run(name, func(t *testing.T) {
			h := newHarness(t)
			c := connectFastPathClient(h)
			prepare(h)
			c.sendCommands("EVALSHA SIMPLE 1 a x", "APPEND a y")
			c.sendEOF()
			require.Equal(t, splitList("1; 2"), c.awaitReplies())
			h.requireCleanShutdown()
		})
	}
}

func TestClosedClientsCommandsAreDroppedWhileTheClusterCannotServeThem(t *testing.T) {
	for name, test := range map[string]struct{ pipeline, expected string }{
		"a write":                  {"APPEND a x; APPEND b y", "DROPPED; 1"},
		"a call and its follower":  {"EVALSHA SIMPLE 1 a x; APPEND a y", "DROPPED; DROPPED"},
		"a transaction":            {"MULTI; APPEND a x; EXEC", "OK; QUEUED; DROPPED"},
		"a split read":             {"MGET a b; RPUSH b y", "DROPPED; 1"},
		"a push behind a write":    {"APPEND a x; RPUSH b y; PUBLISH news z", "DROPPED; DROPPED; DROPPED"},
		"a write behind a push":    {"APPEND c w; RPUSH b x; APPEND a y", "1; 1; DROPPED"},
		"a push and its follower":  {"APPEND a x; RPUSH b y; APPEND b z", "DROPPED; DROPPED; DROPPED"},
		"a pop":                    {"BLPOP a 0; APPEND b y", "DROPPED; 1"},
		"a pop behind a write":     {"APPEND a x; APPEND b y; BLPOP b 0", "DROPPED; 1; DROPPED"},
		"commands beyond a window": {strings.Repeat("APPEND a x; ", 200) + "APPEND b y", strings.Repeat("DROPPED; ", 200) + "1"},
	} {
		for _, closesFirst := range []bool{true, false} {
			t.Run(name, func(t *testing.T) {
				h := newHarness(t)
				c := h.connectClient()
				h.getOwner("a").errorText = clusterDownText
				if c.sendCommands(splitList(test.pipeline)...); !closesFirst {
					h.advanceClock(time.Second)
				}
				c.sendEOF()
				replies := c.awaitReplies()
				requireReplies(t, splitList(strings.ReplaceAll(test.expected, "DROPPED", droppedError)), replies)
				require.True(t, slices.ContainsFunc(replies, func(reply string) bool { return strings.HasSuffix(reply, clusterDownText) }))
				require.EqualValues(t, strings.Count(test.expected, "DROPPED"), h.getCounters().Dropped)
				h.getOwner("a").errorText = ""
				h.requireCleanShutdown()
				require.NotContains(t, h.values, "a")
			})
		}
	}
}

func TestClosedClientsScriptIsDroppedOnAMigratingSlot(t *testing.T) {
	h := newHarness(t)
	c := h.connectClient()
	h.beginSlotMigration("a")
	c.sendCommands("EVALSHA REWRITE 1 a x")
	c.sendEOF()
	requireReplies(t, splitList(droppedError), c.awaitReplies())
	h.requireCleanShutdown()
}

func TestClosedClientsBlockingCommandRunsOnlyIfItNeedNotBlock(t *testing.T) {
	for name, test := range map[string]struct{ pipeline, expected, finalValue string }{
		"with an element":    {"RPUSH a x; BLPOP a 0; APPEND b y", "1; [a x]; 1", "y"},
		"without an element": {"APPEND b x; BLPOP a 0; APPEND b y", "1", "x"},
	} {
		for _, closesFirst := range []bool{true, false} {
			t.Run(name, func(t *testing.T) {
				h := newHarness(t)
				c := h.connectClient()
				if c.sendCommands(splitList(test.pipeline)...); !closesFirst {
					h.advanceClock(time.Second)
				}
				c.sendEOF()
				require.Equal(t, splitList(test.expected), c.awaitReplies())
				require.True(t, c.isClosed)
				require.Equal(t, map[string]string{"b": test.finalValue}, h.values)
				require.Zero(t, h.getCounters().UnknownOutcomes)
				h.requireCleanShutdown()
			})
		}
	}
}
