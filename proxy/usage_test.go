package proxy

import (
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestRecycledBuffersCountAgainstTheirClient(t *testing.T) {
	h := newHarness(t)
	c := connectFastPathClient(h)
	h.values["a"] = strings.Repeat("x", 32<<10)
	c.runCommands("MGET a {a}2 b {b}2") // each part keeps the buffer of its reply

	h.getOwner("a").isPaused = true
	c.sendCommands("MGET {a}1 {a}2 {b}1 {b}2")
	size, _ := c.handler.(*client).GetMemoryUsage()
	require.Greater(t, size, len(h.values["a"]))
	h.getOwner("a").isPaused = false
	require.Equal(t, []string{"[nil nil nil nil]"}, c.awaitReplies())
	h.requireCleanShutdown()
}

func TestPooledRequestsKeepBoundedBuffers(t *testing.T) {
	const limit = 32 << 20
	h := newHarness(t)
	c := connectFastPathClient(h)
	h.limitMemory(limit)
	h.values["a"], h.getOwner("b").isPaused = strings.Repeat("x", 32<<10), true
	c.sendCommands(append([]string{"GET b"}, slices.Repeat([]string{"GET a"}, 30)...)...)
	h.runUntilIdle()
	h.getOwner("b").isPaused = false
	require.Len(t, c.awaitReplies(), 31)

	size := 0
	for pool := &h.core.(*worker).requests; pool.Len() > 0; {
		size += cap(pool.Get().reply)
	}
	require.Less(t, size, limit/64)
	h.requireCleanShutdown()
}

func TestPipelineIsShallowUnderMemoryPressure(t *testing.T) {
	h := newHarness(t)
	holder, c := connectFastPathClient(h), h.connectClient()
	h.limitMemory(4 << 20)
	h.getOwner("a").isPaused = true
	holder.sendCommands(formatWideMGET("holder"))
	c.sendCommands(slices.Repeat([]string{"GET {a}" + strings.Repeat("x", 16<<10)}, 20)...)
	require.Equal(t, 4, c.handler.(*client).replies.pendingCount)

	h.getOwner("a").isPaused = false
	require.Equal(t, slices.Repeat([]string{"nil"}, 20), c.awaitReplies())
	h.requireCleanShutdown()
}
