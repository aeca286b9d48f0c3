package proxy

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/slotwise/slotwise/proxy/routing"
)

// repeatCommands returns count copies of the commands in pattern, with # replaced by the copy's index.
func repeatCommands(pattern string, count int) (lines []string) {
	for i := range count {
		lines = append(lines, splitList(strings.ReplaceAll(pattern, "#", strconv.Itoa(i)))...)
	}
	return lines
}

func TestPipelineTakesOneRoundTripForEachStage(t *testing.T) {
	for pattern, expected := range map[string]int{
		"SET {a}# x":                  1,
		"GET key#":                    1,
		"MGET a# b# c#":               1,
		"RPUSH key# x":                1,
		"EVALSHA SIMPLE 1 {a}# x":     1,
		"EVALSHA LARGE 1 {a}# x":      1,
		"FCALL f 1 {a}# x":            1,
		"EVAL BODY 1 a x; APPEND a y": 1,
		"EVALSHA REWRITE 1 a x; APPEND a y; GET a":  1,
		"EVALSHA LARGE 1 a x; APPEND a y":           1,
		"MULTI; APPEND a x; APPEND a y; EXEC":       1,
		"MULTI; EVALSHA LARGE 1 a x; EXEC":          1,
		"APPEND {a}# x; RPUSH a y":                  1,
		"MULTI; FCALL f 1 a x; EXEC":                2, // one preflight checks the function for all
		"SET key# x; PUBLISH news y":                2,
		"SET key# x; RPUSH jobs y":                  2,
		"RPUSH key# x; APPEND key# y":               2,
		"MULTI; SET key# x; RPUSH key# y; EXEC":     2,
		"SET key# x; RPUSH list# y; PUBLISH news z": 3,
	} {
		t.Run(pattern, func(t *testing.T) {
			h := newHarness(t)
			c := connectFastPathClient(h)
			lines := repeatCommands(pattern, 300)
			var roundTrips int
			for range 2 { // the first pass opens the leased connections
				h.advanceClock(2 * routing.UnstablePeriod)
				c.refreshPermissions()
				h.setRoundTripTime(20 * time.Millisecond)
				c.sendCommands(lines...)
				var replies []string
				replies, roundTrips = c.countRoundTrips(len(lines))
				require.NotContains(t, strings.Join(replies, " "), "-")
			}
			require.Equal(t, expected, roundTrips)
			h.requireCleanShutdown()
		})
	}
}

func TestNodeThatMayBeGainingASlotAcceptsOneWriteBeforeAPipeline(t *testing.T) {
	h := newHarness(t)
	c := connectFastPathClient(h)
	h.publishTopology()
	h.faults = []fault{{argument: "x", errorText: movedText}}
	require.Equal(t, splitList("1; 2; 3"), c.runCommands("APPEND a x", "APPEND a y", "APPEND a z"))

	h.publishTopology()
	c.sendCommands(repeatCommands("APPEND a #", 10)...)
	_, roundTrips := c.countRoundTrips(10)
	require.Equal(t, 2, roundTrips)
	h.requireCleanShutdown()
}

func TestMigratingSlotCostsEachCommandFewAttempts(t *testing.T) {
	const count = 50
	h := newHarness(t)
	c := connectFastPathClient(h)
	h.values["a"] = ""
	h.beginSlotMigration("a")
	attemptsBefore := h.commandCounts["APPEND"]
	replies := c.runCommands(repeatCommands("EVALSHA SIMPLE 1 a x; APPEND a y", count)...)
	require.Len(t, replies, 2*count)
	require.Equal(t, strings.Repeat("xy", count), h.values["a"])
	require.LessOrEqual(t, h.commandCounts["APPEND"]-attemptsBefore, 2*count)
	h.requireCleanShutdown()
}

func TestRunOfALargeScriptSharesOneLoadUntilTheNodeLosesIt(t *testing.T) {
	const count = 10
	h := newHarness(t)
	c := connectFastPathClient(h)
	calls := repeatCommands("EVALSHA LARGE 1 a #", count)
	countLoads := func() int {
		loadsBefore := h.commandCounts["SCRIPT"]
		clear(h.values)
		require.Len(t, c.runCommands(calls...), count)
		require.Equal(t, "0123456789", h.values["a"])
		return h.commandCounts["SCRIPT"] - loadsBefore
	}
	require.Equal(t, 1, countLoads())
	h.getOwner("a").evictsScripts = true
	countLoads()
	require.Equal(t, count, countLoads())
	h.requireCleanShutdown()
}

// orderedWrite is a write of a random pipeline. Its entry is unique.
type orderedWrite struct {
	key, entry string
	isScript   bool
	stage      stage
}

// drawOrderedWrite returns the commands of one write. Pushes go to slots that have nothing
// else, because a command that is queued behind a waiting push delays no later push.
func drawOrderedWrite(t *rapid.T, index int) (lines []string, write orderedWrite) {
	form := rapid.SampledFrom([]string{
		"APPEND K E", "EVALSHA SIMPLE 1 K E", "EVALSHA REWRITE 1 K E", "EVALSHA LARGE 1 K E; GET K", "EVAL BODY 1 K E", "FCALL DEL 1 K E",
		"MULTI; APPEND K E; EXEC", "MULTI; EVALSHA LARGE 1 K E; EXEC", "MGET K {a}2 b; APPEND K E", "RPUSH K E", "PUBLISH K E",
	}).Draw(t, "form")
	write = orderedWrite{key: rapid.SampledFrom(propertyKeys).Draw(t, "key"), entry: fmt.Sprintf("<%d>", index)}
	switch strings.Fields(form)[0] {
	case "RPUSH":
		write.key, write.stage = rapid.SampledFrom([]string{"c", "d"}).Draw(t, "list"), pushStage
	case "PUBLISH":
		write.key, write.stage = "news", publishStage
	case "EVALSHA", "EVAL", "FCALL", "MULTI;":
		write.isScript = true
	}
	return splitList(strings.NewReplacer(" K E", " "+write.key+" "+write.entry, " K", " "+write.key).Replace(form)), write
}

// During slot migrations, failovers and script flushes, a client sees no error, its writes run
// in the guaranteed order, also if it closes, and no two of them share a MULTI.
func TestPlannedChangesKeepOrderWithoutErrors(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		h := newHarness(t, rapid.SampledFrom([][]string{nil, nil, {"SCRIPT"}, {"ASKING"}}).Draw(t, "denied")...)
		c := connectFastPathClient(h)
		c.refreshPermissions()
		clear(h.values)
		h.writeLog = nil
		var (
			writes          []orderedWrite
			lineCount       int
			hasMigrated     bool
			transferredKeys = map[string]bool{}
		)
		drawKey := func() string { return rapid.SampledFrom([]string{"a", "b", "c"}).Draw(t, "key") }
		actions := map[string]func(){
			"send commands": func() {
				var pipeline []string
				for range rapid.SampledFrom([]int{1, 2, 5, 12, 12, 150}).Draw(t, "depth") {
					lines, write := drawOrderedWrite(t, len(writes))
					pipeline, writes = append(pipeline, lines...), append(writes, write)
				}
				h.setRoundTripTime(rapid.SampledFrom([]time.Duration{0, time.Millisecond}).Draw(t, "round-trip time"))
				lineCount += len(pipeline)
				c.sendCommands(pipeline...)
			},
			"process command":  func() { h.withRandomBusyConn(t, func(conn *nodeConn) { conn.processNextCommand() }) },
			"serve connection": func() { h.withRandomBusyConn(t, h.serveConn) },
			"deliver replies": func() {
				h.withRandomBusyConn(t, func(conn *nodeConn) { h.deliverReplies(conn, rapid.IntRange(0, 20).Draw(t, "bytes")) })
			},
			"flush scripts": func() { clear(h.getOwner(drawKey()).scripts) },
			// Each slot changes owner once: a node that regains one in mid-pipeline cannot be detected in advance.
			"migrate slot": func() {
				if key := drawKey(); !transferredKeys[key] {
					hasMigrated = true
					h.beginSlotMigration(key).keysOnSource[rapid.SampledFrom(propertyKeys).Draw(t, "migrated key")] = false
				}
			},
			"transfer slot": func() {
				if key := drawKey(); !transferredKeys[key] {
					transferredKeys[key] = true
					h.transferSlot(key)
				}
			},
			"publish topology": h.publishTopology,
			"advance clock": func() {
				h.advanceClock(rapid.SampledFrom([]time.Duration{0, 60 * time.Millisecond, routing.UnstablePeriod}).Draw(t, "duration"))
			},
		}
		weightedActions := []string{
			"process command", "send commands", "serve connection", "process command", "flush scripts", "process command",
			"deliver replies", "process command", "migrate slot", "process command", "serve connection", "transfer slot",
			"publish topology", "advance clock",
		}
		for range rapid.IntRange(20, 120).Draw(t, "actions") {
			if h.clock < harnessTimeout/2 {
				actions[rapid.SampledFrom(weightedActions).Draw(t, "action")]()
			}
		}
		for _, key := range []string{"a", "b", "c"} {
			if h.migrations[getKeySlot(key)] != nil {
				h.transferSlot(key)
			}
		}
		if !hasMigrated && rapid.Bool().Draw(t, "closes") {
			c.sendEOF()
		}
		h.advanceClock(5 * time.Second)

		replies := c.readReplies()
		require.Len(t, replies, lineCount)
		require.NotContains(t, strings.Join(replies, " "), "-")
		require.LessOrEqual(t, h.maxWritesPerExec, 1)
		requireGuaranteedOrder(t, writes, h.writeLog)
		h.requireCleanShutdown()
	})
}

func requireGuaranteedOrder(t *rapid.T, writes []orderedWrite, writeLog []string) {
	require.Len(t, writeLog, len(writes))
	runIndex := map[string]int{}
	for i, entry := range writeLog {
		runIndex[entry] = i
	}
	require.Len(t, runIndex, len(writes))
	for i, later := range writes {
		for _, earlier := range writes[:i] {
			sharesSlot := getKeySlot(earlier.key) == getKeySlot(later.key)
			isOrdered := earlier.key == later.key || sharesSlot && (earlier.isScript || later.isScript) || earlier.stage < later.stage
			if isOrdered && runIndex[later.entry] < runIndex[earlier.entry] {
				t.Fatalf("%+v ran before %+v", later, earlier)
			}
		}
	}
}

// withRandomBusyConn calls action with a random connection that has commands or replies in flight, if there is one.
func (h *harness) withRandomBusyConn(t *rapid.T, action func(*nodeConn)) {
	busyConns := slices.DeleteFunc(slices.Clone(h.nodeConns), func(conn *nodeConn) bool {
		return conn.isClosed || len(conn.flushed)+len(conn.replies) == 0
	})
	if len(busyConns) > 0 {
		action(busyConns[rapid.IntRange(0, len(busyConns)-1).Draw(t, "connection")])
	}
}

func TestPushDoesNotOvertakeAWriteOnItsOwnMigratingSlot(t *testing.T) {
	h := newHarness(t)
	c := connectFastPathClient(h)
	h.values["a"] = ""
	h.beginSlotMigration("a")
	h.writeLog = nil
	require.Equal(t, splitList("3; 2"), c.runCommands("APPEND {a}new job", "RPUSH a id"))
	require.Equal(t, splitList("job; id"), h.writeLog)
	h.requireCleanShutdown()
}

func TestPushWaitsOnlyForEarlierWrites(t *testing.T) {
	h := newHarness(t)
	c := connectFastPathClient(h)
	h.getOwner("a").isPaused = true
	h.writeLog = nil
	c.sendCommands("GET a", "RPUSH b first", "APPEND a data", "RPUSH b second")
	h.advanceClock(10 * time.Millisecond)
	require.Equal(t, splitList("first"), h.writeLog)
	h.getOwner("a").isPaused = false
	require.Len(t, c.awaitReplies(), 4)
	require.Equal(t, splitList("first; data; second"), h.writeLog)
	h.requireCleanShutdown()
}

func TestNotificationFollowsWritesThatAreThemselvesWaiting(t *testing.T) {
	for _, pipeline := range []string{
		"APPEND a first; MULTI; APPEND b second; RPUSH b third; EXEC; RPUSH c last",
		"APPEND a first; SPUBLISH b second; APPEND b third; PUBLISH news last",
		"APPEND a first; RPUSH b second; APPEND b third; SPUBLISH c last",
	} {
		h := newHarness(t)
		c := connectFastPathClient(h)
		c.refreshPermissions()
		h.writeLog = nil
		c.sendCommands(splitList(pipeline)...)
		for _, expected := range []string{"first", "first; second; third", "first; second; third; last"} {
			c.runRoundTrip()
			require.Equal(t, splitList(expected), h.writeLog, pipeline)
		}
		h.requireCleanShutdown()
	}
}

func TestQueueingBehindSuccessfulCommandsDoesNotTimeOut(t *testing.T) {
	const count = 100
	h := newHarness(t)
	c := connectFastPathClient(h)
	h.values["a"] = ""
	h.beginSlotMigration("a")
	h.setRoundTripTime(time.Second)
	c.sendCommands(repeatCommands("EVALSHA SIMPLE 1 a x; APPEND a y", count)...)
	var replies []string
	for ; len(replies) < 2*count-10; replies = append(replies, c.readReplies()...) {
		c.runRoundTrip()
		h.clock += harnessTimeout / count
	}
	h.getOwner("a").errorText = loadingText
	h.advanceClock(time.Second)
	h.getOwner("a").errorText = ""
	h.advanceClock(time.Second)
	require.Equal(t, strings.Repeat("xy", count), h.values["a"])
	h.requireCleanShutdown()
}

func TestPipelineWaitsOnlyOnceForAShardThatIsDown(t *testing.T) {
	const count = 3 * maxWindow
	for _, roundTripTime := range []time.Duration{0, time.Millisecond} {
		h := newHarness(t)
		c := connectFastPathClient(h)
		h.getOwner("b").rejectsConnections = true
		for _, conn := range h.nodeConns {
			if conn.node == h.getOwner("b") {
				h.dropConn(conn)
			}
		}
		h.setRoundTripTime(roundTripTime)
		c.sendCommands(repeatCommands("APPEND a x; GET key#", count)...)
		h.advanceClock(harnessTimeout + 2*time.Second)
		require.Len(t, c.readReplies(), 2*count)
		require.Equal(t, strings.Repeat("x", count), h.values["a"])
		h.getOwner("b").rejectsConnections = false
		h.requireCleanShutdown()
	}
}

func TestCallWithoutKeysIsNotOvertaken(t *testing.T) {
	h := newHarness(t)
	c := connectFastPathClient(h)
	h.getOwner("a").isPaused = true
	c.sendCommands("APPEND a x", "EVALSHA SIMPLE 0", "SET c later")
	h.advanceClock(10 * time.Millisecond)
	require.NotContains(t, h.values, "c", "the call may use that key")
	h.getOwner("a").isPaused = false
	require.Len(t, c.awaitReplies(), 3)
	h.requireCleanShutdown()
}

func TestUserWithoutMultiPipelinesSmallScripts(t *testing.T) {
	h := newHarness(t, "MULTI", "ASKING")
	c := h.connectClient()
	lines := repeatCommands("EVALSHA REWRITE 1 a x; EVALSHA SIMPLE 2 a {a}2 y; GET a", 10)
	c.runCommands(lines...)
	c.sendCommands(lines...)
	replies, roundTrips := c.countRoundTrips(len(lines))
	require.Equal(t, strings.Repeat("xy", 20), replies[len(lines)-1])
	require.LessOrEqual(t, roundTrips, 2)
	h.requireCleanShutdown()
}

func TestWritesOnPresentKeysOvertakeRejectedOnesOnAMigratingSlot(t *testing.T) {
	const count = 200
	h := newHarness(t)
	c := connectFastPathClient(h)
	c.openLeasedConns()
	h.values["a"] = ""
	h.beginSlotMigration("a")
	replies := c.runCommands(repeatCommands("APPEND {a}absent# x; APPEND a y", count)...)
	require.Len(t, replies, 2*count)
	require.NotContains(t, strings.Join(replies, " "), "-")
	require.Equal(t, strings.Repeat("y", count), h.values["a"])
	h.requireCleanShutdown()
}
