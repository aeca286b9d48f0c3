package proxy

import (
	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/proxy/crossslot"
)

// listKeys returns the keys among args, which are those of the command spec.
func listKeys(spec *commands.Command, args [][]byte) (keys [][]byte) {
	indexes, _ := spec.Keys(args, nil)
	for _, index := range indexes {
		keys = append(keys, args[index])
	}
	return keys
}

// formatKeysError counts a command that is refused because its stored keys span slots, and returns its error text.
// requiredMode would serve it.
func (w *worker) formatKeysError(keys [][]byte, requiredMode commands.CrossSlotMode) string {
	w.counters.CrossSlot++
	return crossslot.FormatKeysError(w, keys, requiredMode)
}
