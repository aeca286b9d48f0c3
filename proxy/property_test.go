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

var propertyKeys = []string{"a", "{a}2", "b"}

// operation is one line of a client's input, with the data that is needed to verify its reply.
type operation struct {
	// line is the command. One with a key either appends entry to it or reads it.
	line, key, entry string
	// isNested: the result is the first element of the reply.
	isNested bool
}

// recordingClient is a client with the operations that it has sent.
type recordingClient struct {
	*testClient
	name       string
	operations []operation
	mix        commandMix
}

// commandMix restricts the commands of a recordingClient, so that faults also hit fast path batches.
type commandMix int

const (
	allCommands commandMix = iota
	singleKeyCommands
	hotKeyCalls
)

// drawOperation appends a random command or transaction to c.operations. It uses no command in denied.
func (c *recordingClient) drawOperation(t *rapid.T, denied []string) {
	key := rapid.SampledFrom(propertyKeys).Draw(t, "key")
	if c.mix == hotKeyCalls {
		key = propertyKeys[0]
	}
	entry := fmt.Sprintf("<%s%d>", c.name, len(c.operations))
	forms := []string{"APPEND K E", "APPEND K E", "GET K", "MGET K a b", "EVALSHA SIMPLE 1 K E", "EVALSHA REWRITE 1 K E"}
	mayUseEval, mayUseMulti := !slices.Contains(denied, "EVAL"), !slices.Contains(denied, "MULTI")
	if mayUseEval {
		forms = append(forms, "EVAL BODY 1 K E")
	}
	// Without MULTI a function's guard is a round trip of its own, and without EVAL
	// or SCRIPT so is a transaction's reload. The cluster can change after either.
	if mayUseMulti {
		forms = append(forms, "FCALL DEL 1 K E", "MULTI; APPEND K E; EXEC")
	}
	if mayUseMulti && mayUseEval {
		forms = append(forms, "MULTI; EVALSHA REWRITE 1 K E; EXEC")
	}
	switch c.mix {
	case singleKeyCommands:
		forms = []string{"APPEND K E", "APPEND K E", "GET K", "MGET K c", "EVALSHA SIMPLE 1 K E", "EVALSHA REWRITE 1 K E"}
	case hotKeyCalls:
		forms = []string{"EVALSHA SIMPLE 1 K E"}
	}
	form := rapid.SampledFrom(forms).Draw(t, "form")
	lines := splitList(strings.NewReplacer(" K E", " "+key+" "+entry, " K", " "+key).Replace(form))
	if strings.Contains(form, "GET") {
		entry = ""
	}
	for _, line := range lines[:len(lines)-1] {
		c.operations = append(c.operations, operation{line: line})
	}
	last := lines[len(lines)-1]
	isNested := last == "EXEC" || strings.HasPrefix(last, "MGET")
	c.operations = append(c.operations, operation{line: last, key: key, entry: entry, isNested: isNested})
}

// Under any faults, and in any order of serving the backend connections, no write
// runs twice or out of order and every reply agrees with the final values.
func TestGuaranteesHoldUnderRandomFaults(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		denied := rapid.SampledFrom([][]string{nil, nil, {"MULTI", "ASKING"}, {"SCRIPT"}, {"SCRIPT", "EVAL"}}).Draw(t, "denied")
		h := newHarness(t, denied...)
		h.hasOutputLimit = rapid.Bool().Draw(t, "output limit")
		h.publishTopology()
		mix := rapid.SampledFrom([]commandMix{allCommands, singleKeyCommands, hotKeyCalls}).Draw(t, "command mix")
		clients := []*recordingClient{
			{testClient: h.connectClient(), name: "p"},
			{testClient: connectFastPathClient(h), name: "q", mix: mix},
		}
		hasDroppedConn, transferCount := false, 0
		drawKey := func() string { return rapid.SampledFrom(propertyKeys).Draw(t, "key") }
		actions := map[string]func(){
			"send commands": func() {
				c := clients[rapid.IntRange(0, 1).Draw(t, "client")]
				firstIndex := len(c.operations)
				for range rapid.IntRange(1, 5).Draw(t, "depth") {
					c.drawOperation(t, denied)
				}
				var lines []string
				for _, op := range c.operations[firstIndex:] {
					lines = append(lines, op.line)
				}
				c.sendCommands(lines...)
			},
			"process command":  func() { h.withRandomBusyConn(t, func(conn *nodeConn) { conn.processNextCommand() }) },
			"serve connection": func() { h.withRandomBusyConn(t, h.serveConn) },
			"deliver replies": func() {
				h.withRandomBusyConn(t, func(conn *nodeConn) { h.deliverReplies(conn, rapid.IntRange(0, 20).Draw(t, "bytes")) })
			},
			"drop connection": func() { h.withRandomBusyConn(t, func(conn *nodeConn) { h.dropConn(conn); hasDroppedConn = true }) },
			"flush scripts":   func() { clear(h.getOwner(drawKey()).scripts) },
			"set error": func() {
				h.getOwner(drawKey()).errorText = rapid.SampledFrom([]string{
					"", "", loadingText, clusterDownText,
				}).Draw(t, "error text")
			},
			"transfer slot": func() { h.transferSlot(drawKey()); transferCount++ },
			"migrate slot": func() {
				// No client can distinguish a current ASK from one that predates a migration to the other node and back.
				if transferCount >= 2 {
					h.advanceClock(100 * time.Millisecond)
					transferCount = 0
				}
				h.beginSlotMigration(drawKey()).keysOnSource[drawKey()] = false
			},
			"publish topology": h.publishTopology,
			"run iteration": func() {
				h.clock += rapid.SampledFrom([]time.Duration{time.Millisecond, 60 * time.Millisecond}).Draw(t, "duration")
				h.runIteration(func() {})
			},
			"advance clock": func() {
				h.advanceClock(rapid.SampledFrom([]time.Duration{0, 100 * time.Millisecond, 2 * routing.UnstablePeriod}).Draw(t, "duration"))
			},
		}
		weightedActions := []string{
			"process command", "send commands", "serve connection", "process command", "send commands", "deliver replies",
			"serve connection", "process command", "advance clock", "flush scripts", "transfer slot", "set error",
			"migrate slot", "run iteration", "publish topology", "drop connection",
		}
		for range rapid.IntRange(20, 150).Draw(t, "actions") {
			actions[rapid.SampledFrom(weightedActions).Draw(t, "action")]()
		}

		for _, key := range propertyKeys {
			if h.migrations[getKeySlot(key)] != nil {
				h.transferSlot(key)
			}
		}
		for _, n := range h.nodes {
			n.errorText = ""
		}
		h.advanceClock(5 * time.Second)
		for _, c := range clients {
			c.verifyReplies(t, h.values, hasDroppedConn)
		}
		h.requireCleanShutdown()
	})
}

// verifyReplies compares the client's replies with the final values, which are append-only.
func (c *recordingClient) verifyReplies(t *rapid.T, values map[string]string, hasDroppedConn bool) {
	replies := c.readReplies()
	require.Len(t, replies, len(c.operations))
	// observedLength is how many bytes of each value the client's operations have read or written.
	observedLength := map[string]int{}
	for i, op := range c.operations {
		reply, value := replies[i], values[op.key]
		description := fmt.Sprintf("%s: %s, with the final value %s", op.line, reply, value)
		if op.key == "" {
			require.Contains(t, []string{"OK", "QUEUED"}, reply, description)
			continue
		}
		if op.isNested && reply[0] == '[' {
			reply = strings.Fields(strings.Trim(reply, "[]"))[0]
		}
		isUnknown := strings.HasPrefix(reply, "-ERR outcome unknown") && hasDroppedConn
		isNotRun := strings.HasPrefix(reply, "-ERR not run")
		require.Equal(t, isUnknown || isNotRun, reply[0] == '-', description)

		if op.entry == "" {
			if readValue := strings.TrimPrefix(reply, "nil"); reply[0] != '-' {
				require.True(t, strings.HasPrefix(value, readValue), description)
				require.GreaterOrEqual(t, len(readValue), observedLength[op.key], "a read missed an earlier write: %s", description)
				observedLength[op.key] = len(readValue)
			}
			continue
		}
		runCount, offset := strings.Count(value, op.entry), strings.Index(value, op.entry)
		require.LessOrEqual(t, runCount, 1, "ran twice: %s", description)
		if !isUnknown {
			require.Equal(t, isNotRun, runCount == 0, description)
		}
		if runCount == 1 {
			require.GreaterOrEqual(t, offset, observedLength[op.key], "out of order: %s", description)
			observedLength[op.key] = offset + len(op.entry)
			require.True(t, isUnknown || reply == strconv.Itoa(observedLength[op.key]), "another command's reply: %s", description)
		}
	}
}
