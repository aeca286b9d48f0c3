package routing

import (
	"fmt"
	"slices"
	"strings"

	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/slots"
)

// ValkeyMigrationsFrame lists a Valkey node's atomic slot migrations. It must not be modified.
var ValkeyMigrationsFrame = resp.Command("CLUSTER", "GETSLOTMIGRATIONS")

// IsSlotExported reports whether a reply to ValkeyMigrationsFrame lists an unfinished export of slot.
func IsSlotExported(reply []byte, slot slots.Slot) bool {
	for _, job := range resp.Elements(reply) {
		getField := func(name string) string { return strings.ToLower(resp.FieldText(job, name)) }
		if getField("operation") != "export" || slices.Contains([]string{"success", "failed", "cancelled"}, getField("state")) { //nolint:misspell // the server's word
			continue
		}
		if ContainsSlot(getField("slot_ranges"), slot) {
			return true
		}
	}
	return false
}

// ContainsSlot reports whether the ranges of an atomic slot migration, such as "0-5 9-9", include slot or are invalid.
func ContainsSlot(ranges string, slot slots.Slot) bool {
	for slotRange := range strings.FieldsSeq(ranges) {
		var first, last slots.Slot
		if _, err := fmt.Sscanf(slotRange, "%d-%d", &first, &last); err != nil || first <= slot && slot <= last {
			return true
		}
	}
	return false
}
