// Package sourcecopy decides which commands of a split transaction can run on copies of their sources in other slots.
// The proxy and `slotwise check` share it.
package sourcecopy

import (
	"slices"

	"github.com/slotwise/slotwise/slots"
)

// MaxCount is the number of keys that one transaction may copy between slots.
const MaxCount = 1000

// storeCommands write their first key from their other keys, whose names and TTLs do not matter. None accepts a hash as a source.
var storeCommands = []string{
	"sunionstore", "sinterstore", "sdiffstore", "zunionstore", "zinterstore", "zdiffstore", "zrangestore", "geosearchstore", "bitop", "pfmerge",
}

// SupportsCommand reports whether the command name can run in the slot of its first key on copies of its other keys.
func SupportsCommand(name string) bool { return slices.Contains(storeCommands, name) }

// Graph has the keys that a transaction copies between slots. The commands of each slot run in one step,
// after the steps that read its copies, so the graph must be acyclic. The zero value is empty.
type Graph struct {
	sourcesByDestination map[slots.Slot][]slots.Slot
	copyCount            int
}

// AddCommand records the copies for a command whose keys are in keySlots, of which the first is the destination. It reports
// whether the graph stays acyclic and within MaxCount, and otherwise leaves it unchanged.
func (g *Graph) AddCommand(keySlots []slots.Slot) bool {
	destination := keySlots[0]
	sources := slices.DeleteFunc(slices.Clone(keySlots), func(slot slots.Slot) bool { return slot == destination })
	if g.copyCount+len(sources) > MaxCount {
		return false
	}
	isVisited := map[slots.Slot]bool{}
	for pending := slices.Clone(sources); len(pending) > 0; pending = pending[1:] {
		if slot := pending[0]; !isVisited[slot] {
			isVisited[slot], pending = true, append(pending, g.sourcesByDestination[slot]...)
		}
	}
	if isVisited[destination] {
		return false
	}
	if g.sourcesByDestination == nil {
		g.sourcesByDestination = map[slots.Slot][]slots.Slot{}
	}
	g.sourcesByDestination[destination] = append(g.sourcesByDestination[destination], sources...)
	g.copyCount += len(sources)
	return true
}
