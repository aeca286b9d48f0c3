package proxy

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestCallsOfUnlistedFunctionsShareOneReconciliation(t *testing.T) {
	h := newHarness(t)
	c := h.connectClient()
	var lines []string
	for i := range 100 {
		lines = append(lines, fmt.Sprintf("FCALL unlisted%d 1 a x", i))
	}
	for expectedCount := 1; expectedCount <= 2; expectedCount++ {
		require.Len(t, c.runCommands(lines...), len(lines))
		require.Equal(t, expectedCount, h.reconcileCount)
	}
	c.runCommands("FCALL f 1 a x")
	require.Equal(t, 2, h.reconcileCount)
}

func TestRepeatedCallsAreCheckedForBuiltKeys(t *testing.T) {
	c := newHarness(t).connectClient()
	c.cachePermissions()
	replies := c.runCommands("EVALSHA PREFIXED 1 {a} x", "EVALSHA PREFIXED 1 {b} x", "EVALSHA PREFIXED 1 c x", "EVALSHA PREFIXED 1 {d} x")
	require.Contains(t, replies[2], "CROSSSLOT")
	require.Equal(t, []string{replies[0], replies[0], replies[0]}, slices.Delete(replies, 2, 3))
}

func TestCostlyPredictionsYieldToOtherClients(t *testing.T) {
	h := newHarness(t)
	c := h.connectClient()
	c.cachePermissions()
	// Each call takes thousands of steps, and is then rejected without a round trip.
	const body, callCount = "for i = 1, 1e6 do end redis.call('DEL','a','b')", 100
	input := strings.Repeat(fmt.Sprintf("*3\r\n$4\r\nEVAL\r\n$%d\r\n%s\r\n$1\r\n0\r\n", len(body), body), callCount)
	h.runIteration(func() { c.handler.Received([]byte(input)) })
	rejectedCount := int(h.core.(*worker).counters.CrossSlot)
	require.Positive(t, rejectedCount)
	require.LessOrEqual(t, rejectedCount, 10)
	require.Len(t, c.awaitReplies(), callCount)
}
