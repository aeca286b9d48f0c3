package routing

import (
	"testing"

	"pgregory.net/rapid"

	"github.com/slotwise/slotwise/slots"
)

func TestOwnerTableReturnsTheLatestOwner(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var (
			table    ownerTable
			expected [slots.Count]uint16
		)
		for range rapid.IntRange(1, 8).Draw(t, "changes") {
			first := rapid.IntRange(0, slots.Count-1).Draw(t, "first")
			last, index := rapid.IntRange(first, slots.Count-1).Draw(t, "last"), rapid.Uint16Max(3).Draw(t, "node")
			table.setOwner(slots.Slot(first), slots.Slot(last), index)
			for slot := first; slot <= last; slot++ {
				expected[slot] = index
			}
		}
		for slot, index := range expected {
			if actual := table.getOwner(slots.Slot(slot)); actual != index {
				t.Fatalf("slot %d: expected owner %d, actual %d", slot, index, actual)
			}
		}
	})
}
