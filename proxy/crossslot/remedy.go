package crossslot

import (
	"fmt"
	"slices"

	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/slots"
)

// FormatKeysError returns the CROSSSLOT error text for stored keys that span slots. It names the remedies for all the keys,
// among them requiredMode unless that is commands.CrossSlotNever.
func FormatKeysError(w Worker, keys [][]byte, requiredMode commands.CrossSlotMode) string {
	firstSlot := slots.Of(keys[0])
	otherIndex := max(0, slices.IndexFunc(keys, func(key []byte) bool { return slots.Of(key) != firstSlot }))
	names := make([][]byte, len(keys))
	for i, key := range keys {
		names[i] = w.GetClientName(key)
	}
	remedy := "--namespace"
	if rule := slots.SuggestRule(names); rule != "" {
		remedy = fmt.Sprintf("--key-rule '%s'", rule)
	}
	if requiredMode != commands.CrossSlotNever {
		remedy = fmt.Sprintf("--cross-slot %s or with %s", requiredMode, remedy)
	}
	return fmt.Sprintf("CROSSSLOT Keys in request don't hash to the same slot: %s is in slot %d and %s is in slot %d. "+
		"Give them one hash tag, as in {tag}a and {tag}b, or run the proxy with %s.",
		resp.Quote(names[0]), firstSlot, resp.Quote(names[otherIndex]), slots.Of(keys[otherIndex]), remedy)
}
