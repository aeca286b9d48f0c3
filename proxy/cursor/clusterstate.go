package cursor

import (
	"maps"
	"slices"

	"github.com/slotwise/slotwise/slots"
)

// ClusterState has the state of each primary. The primaries have not reported them at the same instant.
type ClusterState struct {
	Nodes []*NodeState
	// MigrateStatistics has, by node ID, a text that changes with each MIGRATE that the node runs. It need only
	// have the sources of migrations, and lacks a node that does not say.
	MigrateStatistics map[string]string
}

// findOpenSlots returns the slots that a node is migrating or importing key by key.
func (c ClusterState) findOpenSlots() (open SlotSet) {
	for _, node := range c.Nodes {
		open = open.Union(collectAllSlots(node.Migrating)).Union(collectAllSlots(node.Importing))
	}
	return open
}

// findDisputedSlots returns the slots that do not have exactly one owner, or all if c is not a state of all the primaries.
func (c ClusterState) findDisputedSlots() (disputed SlotSet, isComplete bool) {
	var owned SlotSet
	for _, node := range c.Nodes {
		for _, targetID := range node.Migrating {
			if !slices.ContainsFunc(c.Nodes, func(other *NodeState) bool { return other.ID == targetID }) {
				return AllSlots, false
			}
		}
		if !node.IsPrimary {
			return AllSlots, false
		}
		disputed, owned = disputed.Union(owned.Intersect(node.Owned)), owned.Union(node.Owned)
	}
	return disputed.Union(AllSlots.Subtract(owned)), true
}

// HasEachKeyOnce reports whether the nodes count every key exactly once, as long as no key moves. They do not while an
// atomic migration or a failover changes a slot's owner.
func (c ClusterState) HasEachKeyOnce() bool {
	disputed, isComplete := c.findDisputedSlots()
	return isComplete && disputed.Subtract(c.findOpenSlots()).IsEmpty()
}

// FindMovedSlots returns the slots whose keys may have moved between the nodes from the state c until the state after.
func (c ClusterState) FindMovedSlots(after ClusterState) SlotSet {
	if !slices.EqualFunc(c.Nodes, after.Nodes, func(a, b *NodeState) bool { return a.ID == b.ID && a.Epoch == b.Epoch }) {
		return AllSlots
	}
	disputedBefore, _ := c.findDisputedSlots()
	disputedAfter, _ := after.findDisputedSlots()
	moved := disputedBefore.Union(disputedAfter)
	for index, old := range c.Nodes {
		current := after.Nodes[index]
		moved = moved.Union(old.Owned.Subtract(current.Owned)).Union(current.Owned.Subtract(old.Owned))
		statistics, isKnown := c.MigrateStatistics[old.ID]
		if !isKnown || statistics != after.MigrateStatistics[old.ID] || !maps.Equal(old.Migrating, current.Migrating) {
			moved = moved.Union(collectAllSlots(old.Migrating)).Union(collectAllSlots(current.Migrating))
		}
	}
	return moved
}

func collectAllSlots(migrations map[slots.Slot]string) SlotSet {
	return collectSlots(migrations, func(slots.Slot, string) bool { return true })
}
