package routing

import (
	"math"
	"slices"

	"github.com/slotwise/slotwise/slots"
)

const (
	slotsPerBlock = 64
	// mixedOwners marks a block whose slots do not all have one owner.
	mixedOwners = math.MaxUint16
)

// ownerTable maps each slot to its owner's Node.Index. Nodes own slots in long ranges, so most
// lookups end in byBlock, which is small enough to stay in the CPU cache.
type ownerTable struct {
	byBlock [slots.Count / slotsPerBlock]uint16
	bySlot  [slots.Count]uint16
}

func (t *ownerTable) getOwner(slot slots.Slot) uint16 {
	if index := t.byBlock[slot/slotsPerBlock]; index != mixedOwners {
		return index
	}
	return t.bySlot[slot]
}

// setOwner assigns the slots from first to last, inclusive, to the node with the given index.
func (t *ownerTable) setOwner(first, last slots.Slot, index uint16) {
	for slot := first; slot <= last; slot++ {
		t.bySlot[slot] = index
	}
	for block := first / slotsPerBlock; block <= last/slotsPerBlock; block++ {
		t.byBlock[block] = index
		if slices.ContainsFunc(t.bySlot[block*slotsPerBlock:][:slotsPerBlock], func(other uint16) bool { return other != index }) {
			t.byBlock[block] = mixedOwners
		}
	}
}

// hasOwner reports whether any slot belongs to the node with the given index.
func (t *ownerTable) hasOwner(index uint16) bool {
	for block, owner := range t.byBlock {
		if owner == index || owner == mixedOwners && slices.Contains(t.bySlot[block*slotsPerBlock:][:slotsPerBlock], index) {
			return true
		}
	}
	return false
}
