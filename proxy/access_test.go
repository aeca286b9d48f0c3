package proxy

import (
	"testing"

	"github.com/slotwise/slotwise/internal/recordstore"
)

// The fast path does not dispatch a command that repeats the previous one up to its key.
func TestRepeatedCommandCannotNameAReservedKey(t *testing.T) {
	for _, key := range []string{recordstore.KeyRulesKey, recordstore.MigrationIndexKey, "a" + recordstore.GuardSuffix} {
		h := newHarness(t)
		c := connectFastPathClient(h)
		h.values["a"] = "v"
		requireReplies(t, []string{"v", "v", "-ERR the key", "v"}, c.runCommands("GET a", "GET a", "GET "+key, "GET a"))
		h.requireCleanShutdown()
	}
}
