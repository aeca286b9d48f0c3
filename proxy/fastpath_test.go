package proxy

import (
	"maps"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/slotwise/slotwise/internal/recordstore"
	"github.com/slotwise/slotwise/proxy/keymap"
	"github.com/slotwise/slotwise/proxy/routing"
	"github.com/slotwise/slotwise/slots"
)

func TestCallsThatShareASlotCarryTheirBody(t *testing.T) {
	for _, script := range []string{"SIMPLE", "REWRITE"} {
		h := newHarness(t)
		c := connectFastPathClient(h)
		c.refreshPermissions()
		flushScripts(h)
		multiCount := h.commandCounts["MULTI"]
		c.sendCommands("EVALSHA "+script+" 1 a x", "EVALSHA "+script+" 1 a x", "EVALSHA "+script+" 1 {a}2 y")
		require.NotNil(t, c.handler.(*client).replies.firstBatch)
		replies, roundTrips := c.countRoundTrips(3)
		require.Equal(t, splitList("1; 2; 1"), replies)
		require.Equal(t, 1, roundTrips)
		require.Equal(t, multiCount, h.commandCounts["MULTI"])
		h.requireCleanShutdown()
	}
}

func TestOneBatchCallsSeveralScripts(t *testing.T) {
	h := newHarness(t)
	c := connectFastPathClient(h)
	c.refreshPermissions()
	getCallCount := func(body string) uint64 { return h.getCounters().ScriptBytes([]byte(computeSHA(body))).Requests() }
	simpleCount, rewriteCount := getCallCount(simpleBody), getCallCount(rewriteBody)
	c.sendCommands("EVALSHA SIMPLE 1 a x", "EVALSHA REWRITE 1 a y", "EVALSHA SIMPLE 1 a z", "EVALSHA REWRITE 1 b x", "EVALSHA SIMPLE 1 c x")
	require.Len(t, c.handler.(*client).replies.firstBatch.order, 5)
	require.Equal(t, splitList("1; 2; 3; 1; 1"), c.awaitReplies())
	require.Equal(t, "xyz", h.values["a"])
	require.Equal(t, []uint64{3, 2}, []uint64{getCallCount(simpleBody) - simpleCount, getCallCount(rewriteBody) - rewriteCount})
	h.requireCleanShutdown()
}

// Calls on a present key run during the migration of its slot, which a guard would prevent.
func TestSimpleCallsOnOneKeyNeedNoGuard(t *testing.T) {
	h := newHarness(t)
	c := connectFastPathClient(h)
	c.refreshPermissions()
	h.values["a"] = "w"
	h.beginSlotMigration("a")
	c.sendCommands("EVALSHA SIMPLE 1 a x", "EVALSHA SIMPLE 1 a y", "EVALSHA SIMPLE 1 a z")
	replies, roundTripCount := c.countRoundTrips(3)
	require.Equal(t, splitList("2; 3; 4"), replies)
	require.Equal(t, 1, roundTripCount)
	h.requireCleanShutdown()
}

func TestInlineCallsAreRewrittenLikeOthers(t *testing.T) {
	h := newHarness(t)
	c := connectFastPathClient(h)
	c.refreshPermissions()
	longKey := strings.Repeat("k", 2000)
	input := "evalsha " + strings.ToUpper(computeSHA(rewriteBody)) + " 1 "
	h.runIteration(func() { c.handler.Received([]byte(input + "a x\r\n" + input + "a y\r\n" + input + longKey + " z\r\n")) })
	require.NotNil(t, c.handler.(*client).replies.firstBatch)
	require.Equal(t, splitList("1; 2; 1"), c.awaitReplies())
	require.Equal(t, "z", h.values[longKey])
	h.requireCleanShutdown()
}

func TestSimpleCallsThatShareASlotRunWhileItMigrates(t *testing.T) {
	h := newHarness(t)
	c := connectFastPathClient(h)
	c.refreshPermissions()
	h.values["a"] = "w"
	h.beginSlotMigration("a")
	require.Equal(t, splitList("2; 1; 3"), c.runCommands("EVALSHA SIMPLE 1 a x", "EVALSHA SIMPLE 1 {a}2 y", "EVALSHA SIMPLE 1 a z"))
	h.requireCleanShutdown()
}

func TestCallsAreSentByTheirSHAOnceEvalIsDenied(t *testing.T) {
	h := newHarness(t)
	c := connectFastPathClient(h)
	c.refreshPermissions()
	h.denied = []string{"EVAL"}
	require.Equal(t, splitList("1; 2"), c.runCommands("EVALSHA SIMPLE 1 a x", "EVALSHA SIMPLE 1 a y"))
	h.requireCleanShutdown()
}

func TestCallsOnTheFastPathAreGuarded(t *testing.T) {
	h := newHarness(t)
	c := h.connectClient()
	c.runCommands("APPEND a w")
	h.beginSlotMigration("a")
	c.sendCommands("EVALSHA REWRITE 1 b x", "APPEND c x", "EVALSHA REWRITE 1 d x", "EVALSHA REWRITE 1 a x")
	require.NotNil(t, c.handler.(*client).replies.firstBatch)
	require.Equal(t, splitList("1; 1; 1"), c.awaitReplies())
	h.transferSlot("a")
	require.Equal(t, splitList("2"), c.awaitReplies())
	h.requireCleanShutdown()
}

// Wherever a pipeline of similar commands is split between reads, each command gets its own reply.
func TestRepeatedCommandsAtEverySplit(t *testing.T) {
	longValue := strings.Repeat("v", 1000)
	lines := []string{
		"APPEND a x", "APPEND b yy", "APPEND a " + longValue[:100], "APPEND c z", "GET b", "GET c", "GET b c", "GET d",
		"APPEND a " + longValue, "APPEND a x",
	}
	expected := splitList("1; 2; 101; 1; yy; z; -ERR wrong number; nil; 1101; 1102")
	input := encodeCommands(lines...)
	h := newHarness(t)
	c := h.connectClient()
	for offset := 1; offset < len(input); offset++ {
		clear(h.values)
		for _, part := range [][]byte{input[:offset], input[offset:]} {
			h.runIteration(func() { c.handler.Received(slices.Clone(part)) })
		}
		requireReplies(t, expected, c.awaitReplies())
	}
	h.requireCleanShutdown()
}

func TestMalformedRepeatIsNotForwarded(t *testing.T) {
	for _, suffix := range []string{
		"$1\r\naXX", "$01\r\na\r\n", "$-1\r\n", ":1\r\na\r\n", "$1\rXa\r\n",
		"$100\rX" + strings.Repeat("a", 100) + "\r\n",
	} {
		h := newHarness(t)
		c := h.connectClient()
		h.runIteration(func() { c.handler.Received(append(encodeCommands("GET a"), "*2\r\n$3\r\nGET\r\n"+suffix...)) })
		requireReplies(t, splitList("nil; -ERR Protocol error"), c.awaitReplies())
		h.requireCleanShutdown()
	}
}

func TestRepeatedCommandsAreRenamedAndChecked(t *testing.T) {
	h := newHarness(t)
	c := h.connectClient()
	mapping, err := slots.NewRules([]string{"{job:*}:*"})
	require.NoError(t, err)
	h.core.(*worker).keyMapper = keymap.New(mapping, false)
	for _, rejectedKey := range []string{"{job:1}job:1:a", "job:{:a", recordstore.KeyRulesKey} {
		clear(h.values)
		requireReplies(t, splitList("1; 1; 1; 2; -ERR; 2"), c.runCommands(
			"APPEND job:1:a x", "APPEND plain x", "APPEND job:22:b x", "APPEND job:1:a y", "APPEND "+rejectedKey+" x", "APPEND plain y",
		))
		require.Equal(t, map[string]string{"{job:1}job:1:a": "xy", "plain": "xy", "{job:22}job:22:b": "x"}, h.values)
	}
	require.Zero(t, h.getCounters().MovedRedirects)
	h.requireCleanShutdown()
}

func TestFastPathCountsEachCommand(t *testing.T) {
	h := newHarness(t)
	c := h.connectClient()
	before := h.getCounters()
	require.Equal(t, splitList("nil; nil; OK; nil; x"), c.runCommands("GET a", "GET b", "SET a x", "GET {a}2", "GET a"))
	after := h.getCounters()
	for name, count := range map[string]uint64{"get": 4, "set": 1} {
		id := h.core.(*worker).commands.Table.LookupName(name).ID
		require.Equal(t, count, after.Command(id).Requests()-before.Command(id).Requests(), name)
	}
}

// Runs of repeated commands get the replies of a standalone server, under any faults.
func TestRepeatedCommandsUnderRandomFaults(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		h := newHarness(t)
		c := connectFastPathClient(h)
		clear(h.values)
		expected := map[string]string{
			"a": strings.Repeat("=", rapid.SampledFrom([]int{1, 1, 4085, 70000}).Draw(t, "size")), "{a}2": "=", "b": "=",
			"c": "=",
		}
		maps.Copy(h.values, expected)
		var sent []string
		drawKey := func() string { return rapid.SampledFrom([]string{"a", "a", "a", "{a}2", "b"}).Draw(t, "key") }
		for range rapid.IntRange(10, 80).Draw(t, "actions") {
			switch rapid.IntRange(0, 13).Draw(t, "action") {
			case 0, 1, 2:
				firstIndex := len(sent)
				for range rapid.IntRange(1, 3).Draw(t, "runs") {
					form := rapid.SampledFrom([]string{
						"APPEND K x", "EVALSHA SIMPLE 1 K x", "EVALSHA SIMPLE 1 K x", "APPEND K y",
						"EVALSHA SIMPLE 1 K y", "GET K", "MGET K c", "MGET K", "EVALSHA REWRITE 1 K x",
					}).Draw(t, "form")
					line := strings.Replace(form, "K", drawKey(), 1)
					sent = append(sent, slices.Repeat([]string{line}, rapid.IntRange(1, 4).Draw(t, "run length"))...)
				}
				c.sendCommands(sent[firstIndex:]...)
			case 3, 4, 5:
				h.withRandomBusyConn(t, func(conn *nodeConn) { conn.processNextCommand() })
			case 6:
				h.withRandomBusyConn(t, h.serveConn)
			case 7:
				h.withRandomBusyConn(t, func(conn *nodeConn) {
					h.deliverReplies(conn, rapid.SampledFrom([]int{0, 1, 3, 7, 20, 4000, 66000}).Draw(t, "bytes"))
				})
			case 8:
				if n := h.getOwner(drawKey()); len(n.scripts) > 0 {
					clear(n.scripts)
				} else {
					n.loadScript(simpleBody)
				}
			case 9:
				h.faults = append(h.faults, fault{argument: drawKey(), errorText: loadingText, skipCount: rapid.IntRange(0, 3).Draw(t, "skip")})
			case 10:
				h.transferSlot(drawKey())
			case 11:
				h.clock += 60 * time.Millisecond
				h.runIteration(func() {})
			default:
				h.advanceClock(2 * routing.UnstablePeriod)
			}
		}
		h.advanceClock(5 * time.Second)
		replies := c.readReplies()
		require.Len(t, replies, len(sent))
		for i, line := range sent {
			args := strings.Fields(line)
			if strings.HasPrefix(replies[i], "-ERR not run") {
				continue
			}
			switch args[0] {
			case "GET":
				require.True(t, expected[args[1]] == replies[i], "command %d: %s", i, line)
			case "MGET":
				require.True(t, expected[args[1]] == strings.Fields(strings.Trim(replies[i], "[]"))[0], "command %d: %s", i, line)
			default:
				key := args[len(args)-2]
				expected[key] += args[len(args)-1]
				require.Equal(t, strconv.Itoa(len(expected[key])), replies[i], "command %d: %s", i, line)
			}
		}
		require.Equal(t, expected, h.values)
		h.requireCleanShutdown()
	})
}
