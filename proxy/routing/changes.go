package routing

import (
	"time"

	"github.com/slotwise/slotwise/slots"
)

// ownerChange says that a slot had the owner previous until at.
type ownerChange struct {
	previous *Node
	at       time.Duration
}

// GetOwnerChange reports whether slot, which may be PubSubSlot, has changed owner within UnstablePeriod. If so, it
// returns the previous owner and the time of the change.
func (t *Table) GetOwnerChange(slot slots.Slot) (previous *Node, at time.Duration, isRecent bool) {
	if t.IsStable() {
		return nil, 0, false
	}
	change, found := t.ownerChanges[slot]
	return change.previous, change.at, found && *t.Now-change.at < UnstablePeriod
}

// recordOwnerChange records that slot has a new owner, unless previous is nil or still owns it.
func (t *Table) recordOwnerChange(slot slots.Slot, previous *Node) {
	if previous == nil || previous == t.GetOwner(slot) {
		return
	}
	if t.ownerChanges == nil {
		t.ownerChanges = map[slots.Slot]ownerChange{}
	}
	t.ownerChanges[slot] = ownerChange{previous, *t.Now}
}

// recordOwnerChanges calls recordOwnerChange for every slot and for PubSubSlot.
func (t *Table) recordOwnerChanges(previous *ownerTable, previousPubSubNode *Node) {
	for slot, index := range &previous.bySlot {
		t.recordOwnerChange(slots.Slot(slot), t.nodes[index])
	}
	t.recordOwnerChange(PubSubSlot, previousPubSubNode)
}
