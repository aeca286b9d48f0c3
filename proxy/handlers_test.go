package proxy

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/task"
)

// Forwarding one of these to a single node would give a plausible wrong reply.
func TestEveryCommandThatCannotBeForwardedHasAHandler(t *testing.T) {
	table := newHarness(t).core.(*worker).commands
	handlers := table.handlersByName
	classes := []commands.Class{commands.Cluster, commands.Connection, commands.Transaction, commands.Subscribe}
	for _, command := range commands.Builtin().All() {
		if slices.Contains(classes, command.Class) {
			require.Contains(t, handlers, command.Name)
		}
	}
	for name := range handlers {
		if name == topCommandName || slices.Contains(commands.ListGatheringNames(), name) {
			continue // no server lists it, or only one with the module
		}
		command := commands.Builtin().LookupName(name)
		require.NotNil(t, command, name)
		require.NotEqual(t, commands.Refused, command.Class, "the handler of %s is never reached", name)
	}
}

// connectWithTaskGET returns a client of a proxy whose KEYS command is a GET that a task sends.
func connectWithTaskGET(t *testing.T) (*harness, *testClient) {
	h := newHarness(t)
	h.core.(*worker).commands = newCommandTable(new(commandTableCache), map[string]task.Handler{"keys": func(t *task.Task) []byte {
		request := task.Request{Session: t.Session, Frame: resp.Command("GET", string(t.Args[1]))}
		return t.Send(request, task.KeyTarget(t.Args[1])).Reply
	}})
	h.publishTopology()
	return h, h.connectClient()
}

func TestTaskOfAClosedClientFollowsRedirects(t *testing.T) {
	for name, prepare := range map[string]func(*harness){
		"MOVED": func(h *harness) { h.transferSlot("a") },
		"ASK":   func(h *harness) { h.beginSlotMigration("a") },
	} {
		t.Run(name, func(t *testing.T) {
			h, c := connectWithTaskGET(t)
			prepare(h)
			c.sendCommands("KEYS a", "RPUSH b x")
			c.sendEOF()
			require.Equal(t, splitList("nil; 1"), c.awaitReplies())
			h.requireCleanShutdown()
		})
	}
}

func TestTaskFollowsRedirectsForAKey(t *testing.T) {
	for name, test := range map[string]struct {
		denied   []string
		prepare  func(*harness)
		expected string
	}{
		"MOVED":    {nil, func(h *harness) { h.transferSlot("a") }, "value"},
		"ASK":      {nil, func(h *harness) { delete(h.beginSlotMigration("a").keysOnSource, "a") }, "value"},
		"TRYAGAIN": {nil, func(h *harness) { h.faults = []fault{{argument: "a", errorText: tryAgainText}} }, "value"},
		"ASK without +asking": {
			[]string{"ASKING"}, func(h *harness) { delete(h.beginSlotMigration("a").keysOnSource, "a") }, "-NOPERM",
		},
		"MOVED to a non-member": {nil, func(h *harness) {
			h.faults = []fault{{argument: "a", errorText: formatRedirect("MOVED", "a", "127.0.0.1:1")}}
		}, "value"},
	} {
		t.Run(name, func(t *testing.T) {
			h, c := connectWithTaskGET(t)
			h.values["a"], h.denied = "value", test.denied
			test.prepare(h)
			requireReplies(t, []string{test.expected}, c.runCommands("KEYS a"))
			h.requireCleanShutdown()
		})
	}
}
