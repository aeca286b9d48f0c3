package cursor

import (
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/slots"
)

// NodeState says which slots' keys a node has, by its own account. It is immutable.
type NodeState struct {
	ID        string
	IsPrimary bool
	// Epoch is the highest config epoch that the node knows. It rises if a slot leaves a node and returns.
	Epoch uint64
	Owned SlotSet
	// Migrating and Importing have the other node's ID for each slot in a key-by-key migration.
	Migrating, Importing map[slots.Slot]string
}

// ParseNodeState parses a node's reply to CLUSTER NODES.
func ParseNodeState(text string) (*NodeState, error) {
	var highestEpoch uint64
	var ownLine string
	for line := range strings.Lines(text) {
		if columns := strings.SplitN(line, " ", 8); len(columns) == 8 {
			epoch, _ := strconv.ParseUint(columns[6], 10, 64)
			if highestEpoch = max(highestEpoch, epoch); strings.Contains(columns[2], "myself") {
				ownLine = line
			}
		}
	}
	view, err := redisclient.ParseView(ownLine) // the other lines would make each page of a large cluster slow
	if err != nil {
		return nil, err
	}
	var owned []redisclient.Range
	for _, assignment := range view.Assignments {
		owned = append(owned, assignment.Range)
	}
	self := view.Self
	return &NodeState{
		ID: strings.Clone(self.ID), IsPrimary: self.PrimaryID == "", Epoch: highestEpoch,
		Owned: NewSlotSet(owned...), Migrating: self.Migrating, Importing: self.Importing,
	}, nil
}

// Equal reports whether s and other have the same content.
func (s *NodeState) Equal(other *NodeState) bool {
	return s.ID == other.ID && s.IsPrimary == other.IsPrimary && s.Epoch == other.Epoch && slices.Equal(s.Owned, other.Owned) &&
		maps.Equal(s.Migrating, other.Migrating) && maps.Equal(s.Importing, other.Importing)
}

// GetStableSlots returns the slots of which the node has every key.
func (s *NodeState) GetStableSlots() SlotSet {
	return s.Owned.Subtract(collectAllSlots(s.Migrating))
}

// CheckSlotState returns resp.OKReply if the node whose reply to CLUSTER NODES is nodesReply owns slot and is not migrating
// it. Otherwise it returns the error that the guard would get, or another if the state is unknown.
func CheckSlotState(nodesReply []byte, slot slots.Slot) (reply []byte) {
	switch state, err := ParseNodeState(string(resp.Text(nodesReply))); {
	case resp.IsError(nodesReply):
		return resp.Errorf("ERR not run: cannot check whether slot %d is migrating: %s", slot, resp.Text(nodesReply))
	case err != nil:
		return resp.Errorf("ERR not run: cannot check whether slot %d is migrating: %v", slot, err)
	case !state.GetStableSlots().Contains(slot):
		return resp.Error("TRYAGAIN Multiple keys request during rehashing of slot")
	}
	return resp.OKReply
}
