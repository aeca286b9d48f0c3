package proxy

import (
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

// openLeasedConns leaves the proxy with idle leased connections, and a round-trip time at which it leases them.
func (c *testClient) openLeasedConns() {
	c.harness.setRoundTripTime(time.Millisecond)
	c.runCommands(repeatCommands("GET key#", 2*maxWindow)...)
	c.harness.setRoundTripTime(time.Millisecond)
}

func TestLeaseRequiresAMinimumRoundTripTime(t *testing.T) {
	for roundTripTime, expected := range map[time.Duration]bool{minLeaseRoundTrip / 2: false, minLeaseRoundTrip: true} {
		h := newHarness(t)
		c := connectFastPathClient(h)
		h.setRoundTripTime(roundTripTime)
		c.sendCommands(repeatCommands("GET key#", 2*maxWindow)...)
		require.Equal(t, expected, c.handler.(*client).lease != nil)
		require.Len(t, c.awaitReplies(), 2*maxWindow)
		h.requireCleanShutdown()
	}
}

func TestDeepPipelineOfMGETsTakesOneRoundTrip(t *testing.T) {
	h := newHarness(t)
	c := connectFastPathClient(h)
	c.openLeasedConns()
	c.sendCommands(append([]string{"GET a"}, repeatCommands("MGET a b", maxWindow)...)...)
	replies, roundTripCount := c.countRoundTrips(1 + maxWindow)
	require.Len(t, replies, 1+maxWindow)
	require.Equal(t, 1, roundTripCount)
	h.requireCleanShutdown()
}

// A client that shares its connection among concurrent tasks sends each call in a write of its own.
func TestOverlappingCallsShareARoundTripToADistantNode(t *testing.T) {
	for _, script := range []string{"SIMPLE", "REWRITE", "LARGE"} {
		for roundTripTime, expected := range map[time.Duration]int{minLeaseRoundTrip / 2: 2, 20 * time.Millisecond: 1} {
			h := newHarness(t)
			c := connectFastPathClient(h)
			c.runCommands("EVALSHA " + script + " 1 {a}warm x")
			var replies []string
			var roundTripCount int
			for range 3 { // the first round shows the overlap, and starts the probes of permissions
				h.setRoundTripTime(roundTripTime)
				c.sendCommands("EVALSHA " + script + " 1 a x")
				c.sendCommands("EVALSHA " + script + " 1 a y")
				replies, roundTripCount = c.countRoundTrips(2)
			}
			require.Equal(t, splitList("5; 6"), replies, script)
			require.Equal(t, expected, roundTripCount, "%s at %v", script, roundTripTime)

			h.advanceClock(maxOverlapSweeps * sweepInterval)
			c.sendCommands("EVALSHA " + script + " 1 a z")
			require.NotNil(t, c.handler.(*client).replies.firstBatch, "a client that has stopped overlapping returns to the fast path")
			require.Equal(t, splitList("7"), c.awaitReplies())
			h.requireCleanShutdown()
		}
	}
}

func TestLeasedConnsAreNotReadWhileRepliesAccumulate(t *testing.T) {
	const valueSize, count = 256 << 10, 4 * windowBytes / (256 << 10)
	for name, test := range map[string]struct {
		first, command string
		block, unblock func(*harness, *testClient)
	}{
		"the client does not read": {
			"GET b", "GET a", func(_ *harness, c *testClient) { c.isFlushBlocked = true },
			func(h *harness, c *testClient) {
				c.isFlushBlocked = false
				c.Flush()
				h.runIteration(c.handler.Drained)
			},
		},
		"an earlier reply is late": {
			"GET b", "GET a", func(h *harness, _ *testClient) { h.getOwner("b").isPaused = true },
			func(h *harness, _ *testClient) { h.getOwner("b").isPaused = false },
		},
		"a part of each MGET is late": {
			"GET b", "MGET a b", func(h *harness, _ *testClient) { h.getOwner("b").isPaused = true },
			func(h *harness, _ *testClient) { h.getOwner("b").isPaused = false },
		},
	} {
		t.Run(name, func(t *testing.T) {
			h := newHarness(t)
			c, other := connectFastPathClient(h), h.connectClient()
			c.openLeasedConns()
			h.values["a"], h.replyChunkSize = strings.Repeat("v", valueSize), valueSize
			test.block(h, c)
			c.sendCommands(append([]string{test.first}, repeatCommands(test.command, count)...)...)
			h.advanceClock(10 * time.Second)
			require.Less(t, c.handler.(*client).getBacklog(), windowBytes+4*valueSize)
			require.Equal(t, splitList("nil"), other.runCommands("GET {a}2"), "other clients are still served")

			test.unblock(h, c)
			replies := c.awaitReplies()
			require.Len(t, replies, 1+count)
			require.Contains(t, replies[count], h.values["a"])
			h.requireCleanShutdown()
		})
	}
}

func TestDeferredRequestsKeepReplyMemoryBounded(t *testing.T) {
	const valueSize, count = 64 << 10, 4 * windowBytes / (64 << 10)
	// Keys a, d and e have three slots of one node, and b is on the other.
	for name, pipeline := range map[string][]string{
		"alternating slots": repeatCommands("GET a; GET d", count/2),
		"a deferred push":   append(splitList("APPEND b x; RPUSH e y"), repeatCommands("GET a", count)...),
		"a reloaded script": append(splitList("EVALSHA LARGE 1 e x"), repeatCommands("GET a", count)...),
	} {
		t.Run(name, func(t *testing.T) {
			h := newHarness(t)
			c := connectFastPathClient(h)
			c.openLeasedConns()
			flushScripts(h)
			h.values["a"], h.values["d"] = strings.Repeat("v", valueSize), strings.Repeat("v", valueSize)
			h.replyChunkSize = valueSize
			peakBytes := 0
			h.onDeliver = func(*nodeConn, []byte) { peakBytes = max(peakBytes, c.handler.(*client).getBacklog()) }
			h.getOwner("b").isPaused = true
			c.sendCommands(pipeline...)
			h.advanceClock(10 * time.Millisecond)
			h.getOwner("b").isPaused = false
			require.Len(t, c.awaitReplies(), len(pipeline))
			require.Less(t, peakBytes, windowBytes+4*valueSize)
			h.requireCleanShutdown()
		})
	}
}

func TestSharedConnsServeWhenALeasedConnCannotBeOpened(t *testing.T) {
	const count = 5 * maxWindow
	h := newHarness(t)
	c := connectFastPathClient(h)
	h.getOwner("a").rejectsConnections = true
	h.setRoundTripTime(time.Millisecond)
	helloCount := h.commandCounts["HELLO"]
	c.sendCommands(repeatCommands("APPEND a x", count)...)
	c.sendEOF()
	require.Len(t, c.awaitReplies(), count)
	require.Equal(t, strings.Repeat("x", count), h.values["a"])
	require.Equal(t, 1, h.commandCounts["HELLO"]-helloCount)
	h.requireCleanShutdown()
}

func TestLeaseIsKeptForTheWaitOfItsLastHolder(t *testing.T) {
	h := newHarness(t)
	writer, reader, next := connectFastPathClient(h), connectFastPathClient(h), connectFastPathClient(h)
	runPipeline := func(c *testClient, command string) (leaseIndex int) {
		h.setRoundTripTime(time.Millisecond)
		c.sendCommands(repeatCommands(command, 2*maxWindow)...)
		leaseIndex = c.handler.(*client).lease.index
		require.Len(t, c.awaitReplies(), 2*maxWindow)
		return leaseIndex
	}
	require.Equal(t, 1, runPipeline(writer, "SET key# x"))
	require.Equal(t, 2, runPipeline(reader, "GET key#"))
	require.Equal(t, 2, runPipeline(next, "GET key#"))
	require.Equal(t, 1, runPipeline(writer, "GET key#"))
	h.requireCleanShutdown()
}

// Whatever happens to its backend connections, a deep pipeline completes, with its writes run at most once and in order.
func TestDeepPipelineSurvivesConnLossAndClientClose(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		h := newHarness(t)
		c := connectFastPathClient(h)
		c.openLeasedConns()
		h.writeLog = nil
		var (
			lines  []string
			writes []orderedWrite
		)
		for i := range rapid.IntRange(maxWindow, 3*maxWindow).Draw(t, "depth") {
			commands, write := drawOrderedWrite(t, i)
			lines, writes = append(lines, commands...), append(writes, write)
		}
		c.sendCommands(lines...)
		isKilled := false
		actions := []func(){
			func() { h.withRandomBusyConn(t, func(conn *nodeConn) { conn.processNextCommand() }) },
			func() { h.withRandomBusyConn(t, h.serveConn) },
			func() { h.withRandomBusyConn(t, h.serveConn) },
			func() { h.withRandomBusyConn(t, h.dropConn) },
			func() { h.getOwner("a").rejectsConnections = !h.getOwner("a").rejectsConnections },
			func() { h.transferSlot("a") },
			func() { h.advanceClock(60 * time.Millisecond) },
			c.sendEOF,
			func() { isKilled = true; h.runIteration(c.handler.(*client).Close) },
		}
		for range rapid.IntRange(1, 8).Draw(t, "actions") {
			actions[rapid.IntRange(0, len(actions)-1).Draw(t, "action")]()
		}
		for _, n := range h.nodes {
			n.rejectsConnections = false
		}
		h.advanceClock(2 * time.Second)
		if !isKilled {
			require.Len(t, c.readReplies(), len(lines))
		}
		for _, key := range propertyKeys {
			var expected strings.Builder
			for _, write := range writes {
				if write.key == key && strings.Contains(h.values[key], write.entry) {
					expected.WriteString(write.entry)
				}
			}
			require.Equal(t, expected.String(), h.values[key])
		}
		h.requireCleanShutdown()
	})
}
