package cursor

import (
	"math"
	"slices"

	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/slots"
)

// SlotSet is an immutable set of slots. It lists, in strictly ascending order, the first slot of each range and the
// slot after its last. Equal sets are equal slices.
type SlotSet []slots.Slot

// AllSlots has every slot.
var AllSlots = SlotSet{0, slots.Count}

// NewSlotSet returns the union of ranges, which must be ascending and disjoint.
func NewSlotSet(ranges ...redisclient.Range) (set SlotSet) {
	for _, r := range ranges {
		if len(set) > 0 && set[len(set)-1] == r.First {
			set[len(set)-1] = r.Last + 1
		} else {
			set = append(set, r.First, r.Last+1)
		}
	}
	return set
}

// collectSlots returns the set of the keys of values for which isSelected returns true.
func collectSlots[V any](values map[slots.Slot]V, isSelected func(slots.Slot, V) bool) SlotSet {
	var ranges []redisclient.Range
	for slot, value := range values {
		if isSelected(slot, value) {
			ranges = append(ranges, redisclient.Range{First: slot, Last: slot})
		}
	}
	slices.SortFunc(ranges, func(a, b redisclient.Range) int { return int(a.First) - int(b.First) })
	return NewSlotSet(ranges...)
}

// IsEmpty reports whether s has no slot.
func (s SlotSet) IsEmpty() bool { return len(s) == 0 }

// CountSlots returns the number of slots in s.
func (s SlotSet) CountSlots() (count int) {
	for i := 0; i < len(s); i += 2 {
		count += int(s[i+1] - s[i])
	}
	return count
}

// Contains reports whether slot is in s.
func (s SlotSet) Contains(slot slots.Slot) bool {
	index, _ := slices.BinarySearch(s, slot+1)
	return index%2 == 1
}

// Union returns the slots that are in s or in other.
func (s SlotSet) Union(other SlotSet) SlotSet {
	return combineSets(s, other, func(a, b bool) bool { return a || b })
}

// Intersect returns the slots that are in both s and other.
func (s SlotSet) Intersect(other SlotSet) SlotSet {
	return combineSets(s, other, func(a, b bool) bool { return a && b })
}

// Subtract returns the slots of s that are not in other.
func (s SlotSet) Subtract(other SlotSet) SlotSet {
	return combineSets(s, other, func(a, b bool) bool { return a && !b })
}

// combineSets returns the slots for which isMember returns true, given their membership of a and of b.
func combineSets(a, b SlotSet, isMember func(isInA, isInB bool) bool) (result SlotSet) {
	getBoundary := func(set SlotSet, index int) slots.Slot {
		if index == len(set) {
			return math.MaxUint16
		}
		return set[index]
	}
	for i, j := 0, 0; i < len(a) || j < len(b); {
		boundary := min(getBoundary(a, i), getBoundary(b, j))
		if getBoundary(a, i) == boundary {
			i++
		}
		if getBoundary(b, j) == boundary {
			j++
		}
		if isMember(i%2 == 1, j%2 == 1) != (len(result)%2 == 1) {
			result = append(result, boundary)
		}
	}
	return result
}
