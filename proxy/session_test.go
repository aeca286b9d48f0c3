package proxy

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/proxy/acl"
)

// cacheSelectPermissions probes SELECT for each of databases, so that c's next SELECT of one reaches the handshake.
func cacheSelectPermissions(h *harness, c *client, databases ...int) {
	for _, database := range databases {
		h.runIteration(func() { c.session.account.permissions.Authorize(acl.SelectDatabase(database), 0) })
		h.runUntilIdle()
	}
}

func TestFailedSelectKeepsTheSessionOfAnotherClient(t *testing.T) {
	h := newHarness(t)
	selected, failing, later := h.connectClient(), h.connectClient(), h.connectClient()
	require.Equal(t, []string{"OK"}, selected.runCommands("SELECT 1"))
	for _, conn := range h.nodeConns {
		h.dropConn(conn)
	}
	h.advanceClock(time.Second)
	cacheSelectPermissions(h, failing.handler.(*client), 1)
	h.denied = []string{"SELECT"}
	requireReplies(t, []string{"-NOPERM"}, failing.runCommands("SELECT 1"))
	h.denied = nil
	h.advanceClock(time.Second)

	require.Equal(t, []string{"OK"}, later.runCommands("SELECT 1"))
	require.Same(t, selected.handler.(*client).session, later.handler.(*client).session)
	h.requireCleanShutdown()
}

func TestFailedSelectLeaksNoSession(t *testing.T) {
	h := newHarness(t)
	c := h.connectClient()
	account := c.handler.(*client).session.account
	cacheSelectPermissions(h, c.handler.(*client), 1, 2)
	sessionCount := len(account.sessions)
	h.denied = []string{"SELECT"}
	c.sendCommands("SELECT 1", "SELECT 2")
	h.runUntilIdle()
	requireReplies(t, []string{"-NOPERM", "-NOPERM"}, c.readReplies())
	require.Len(t, account.sessions, sessionCount)
	h.requireCleanShutdown()
}
