package proxy

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
)

// connectWatchingClient returns a client that has an idle dedicated connection to the owner of key a, whose value is "v".
func connectWatchingClient(t *testing.T) (*harness, *testClient) {
	h := newHarness(t)
	c := connectFastPathClient(h)
	c.runCommands("SET a v", "SET {a}2 w", "SET b x", "WATCH a", "UNWATCH")
	return h, c
}

func TestOnlyReadsOfTheWatchedSlotShareTheRoundTripOfWatch(t *testing.T) {
	for _, test := range []struct {
		pipeline, expected string
		roundTripCount     int
	}{
		{"WATCH a; GET a; GET {a}2", "OK; v; w", 1},
		{"WATCH a; GET b", "OK; x", 2},
		{"WATCH a; GET a; GET b; GET a", "OK; v; x; v", 2},
		{"WATCH a; GET a; APPEND a 1; GET a", "OK; v; 2; v1", 2},
	} {
		h, c := connectWatchingClient(t)
		c.sendCommands(splitList(test.pipeline)...)
		replies, roundTripCount := c.countRoundTrips(len(splitList(test.expected)))
		require.Equal(t, splitList(test.expected), replies, test.pipeline)
		require.Equal(t, test.roundTripCount, roundTripCount, test.pipeline)
		h.requireCleanShutdown()
	}
}

func TestReadThatPrecededItsWatchIsRepeated(t *testing.T) {
	for _, key := range []string{"a", "{a}2"} {
		h, c := connectWatchingClient(t)
		h.faults = []fault{{argument: "a", errorText: loadingText}}
		c.sendCommands("WATCH a", "GET "+key)
		conn := h.getBusyConn()
		for conn.processNextCommand() { //nolint:revive // the condition has the side effect
		}
		h.values[key] = "changed" // no watch would notice this
		require.Equal(t, splitList("OK; changed"), c.awaitReplies())
		h.requireCleanShutdown()
	}
}

func TestReadBehindWatchSurvivesItsConnectionAndAnError(t *testing.T) {
	h, c := connectWatchingClient(t)
	c.sendCommands("WATCH a", "GET a")
	h.dropConn(h.getBusyConn())
	require.Equal(t, splitList("OK; v"), c.awaitReplies())

	c.runCommands("UNWATCH")
	h.faults = []fault{{argument: "a", errorText: "ERR refused"}}
	requireReplies(t, splitList("-ERR refused; v; 2; OK; QUEUED; [v1]"), c.runCommands("WATCH a", "GET a", "APPEND a 1", "MULTI", "GET a", "EXEC"))
	h.requireCleanShutdown()
}

func TestRepeatedReadWaitsForItsWatch(t *testing.T) {
	h, c := connectWatchingClient(t)
	h.faults = []fault{{argument: "a", errorText: loadingText}, {argument: "a", errorText: loadingText, skipCount: 1}}
	readCount := h.commandCounts["GET"]
	require.Equal(t, splitList("OK; v"), c.runCommands("WATCH a", "GET a"))
	require.Empty(t, h.faults)
	require.Equal(t, 2, h.commandCounts["GET"]-readCount)
	h.requireCleanShutdown()
}

func TestTransactionBehindAFailedWatchIsAbortedDespiteLaterInput(t *testing.T) {
	h, c := connectWatchingClient(t)
	c.sendCommands("WATCH a b", "GET a", "MULTI", "APPEND a 1")
	c.sendCommands("EXEC")
	requireReplies(t, splitList("-CROSSSLOT; v; OK; QUEUED; -EXECABORT"), c.awaitReplies())

	requireReplies(t, splitList("-CROSSSLOT"), c.runCommands("WATCH a b"))
	require.Equal(t, splitList("OK; QUEUED; [2]"), c.runCommands("MULTI", "APPEND a 1", "EXEC"))
	h.requireCleanShutdown()
}

func TestDeepPipelineOfReadsBehindWatch(t *testing.T) {
	h, c := connectWatchingClient(t)
	const readCount = 4 * maxWindow
	pipeline := slices.Concat([]string{"WATCH a"}, slices.Repeat([]string{"GET a"}, readCount), splitList("MULTI; APPEND a 1; EXEC"))
	expected := slices.Concat([]string{"OK"}, slices.Repeat([]string{"v"}, readCount), splitList("OK; QUEUED; [2]"))
	require.Equal(t, expected, c.runCommands(pipeline...))
	h.requireCleanShutdown()
}
