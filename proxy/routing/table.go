// Package routing maps hash slots to nodes for one worker, and tracks the health of those nodes.
package routing

import (
	"slices"
	"time"

	"github.com/slotwise/slotwise/internal/cluster"
	"github.com/slotwise/slotwise/internal/metrics"
	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/slots"
)

// Commands without keys are routed by one of two pseudo-slots.
const (
	// PubSubSlot belongs to the first shard on every proxy, so that publishers and
	// subscribers use one node and its subscriber counts are complete.
	PubSubSlot slots.Slot = slots.Count + iota
	// AnySlot belongs to the first healthy primary.
	AnySlot
)

// UnstablePeriod is how long after any sign of a topology change a node is considered able
// to reject one pipelined command and run the next.
const UnstablePeriod = time.Second

// replacementPeriod covers the time for which a subscriber keeps its old connection after it has dialed a new one.
const replacementPeriod = 5 * time.Second

// Discovery finds the topology. Its methods must not block.
type Discovery interface {
	// Refresh requests a new topology, preferably from the address in hint.
	Refresh(hint string)
	// ReportDialFailure records that a shared connection to the member with the given node ID could not be opened.
	ReportDialFailure(id string)
	// ReportUnknownTarget requests a new topology, after a sign that slot is migrating to a node that the current one lacks.
	ReportUnknownTarget(slot slots.Slot)
	// LastError returns why the topology cannot be read, or nil.
	LastError() error
}

// Options are the dependencies of a Table.
type Options struct {
	Discovery Discovery
	Counters  *metrics.Counters
	// Now points to the event loop's clock.
	Now *time.Duration
	// WaitTimeout bounds how long a command waits for the cluster.
	WaitTimeout time.Duration
}

// Table is a worker's copy of the topology, amended by the redirects that it has received since.
type Table struct {
	Options
	// Topology is nil until the first Update. Primaries has the primary of each of its shards.
	Topology  *cluster.Topology
	Primaries []*Node
	// Generation increases whenever the commands of a slot may start to use another connection.
	Generation uint64
	// NeedsSlotCheck is false if every node is known to lack the bug that package scripthealth detects.
	NeedsSlotCheck bool
	// OnAsk, if set, is called with the slot of each ASK redirection.
	OnAsk func(slots.Slot)

	unstableUntil, replacingUntil time.Duration
	// nodes is indexed by Node.Index. It has nil at 0, which stands for no owner, and at free indexes.
	nodes     []*Node
	byAddress map[string]*Node
	owners    ownerTable
	// ownerChanges has the latest change of each slot since the table was last stable.
	ownerChanges map[slots.Slot]ownerChange
}

// NewTable returns a table with no nodes.
func NewTable(options Options) *Table {
	return &Table{Options: options, NeedsSlotCheck: true, nodes: []*Node{nil}, byAddress: map[string]*Node{}}
}

// Update replaces the topology, and reports whether its version differs. If not, redirects stay in effect.
func (t *Table) Update(topology *cluster.Topology) (changed bool) {
	changed = t.Topology == nil || t.Topology.Version != topology.Version
	if t.IsStable() {
		t.ownerChanges = nil
	}
	previousPubSubNode := t.GetOwner(PubSubSlot)
	t.Topology, t.Primaries, t.NeedsSlotCheck = topology, nil, len(topology.Shards) == 0
	clear(t.byAddress)
	for _, n := range t.nodes {
		if n != nil {
			n.Member, n.IsPrimary, n.Replicas, n.replicaGroups = nil, false, nil, [2][]*Node{}
			t.byAddress[n.Address] = n
		}
	}
	for _, shard := range topology.Shards {
		primary := t.addMember(shard.Primary)
		primary.IsPrimary, primary.hasDiskError = true, primary.hasDiskError || shard.Primary.HasDiskError
		t.Primaries = append(t.Primaries, primary)
		for _, replica := range shard.Replicas {
			primary.addReplica(t.addMember(replica), replica)
		}
	}
	if changed {
		previous := t.owners
		t.owners = ownerTable{}
		for i, shard := range topology.Shards {
			for _, owned := range shard.Slots {
				t.owners.setOwner(owned.First, owned.Last, t.Primaries[i].Index)
			}
		}
		t.recordOwnerChanges(&previous, previousPubSubNode)
		t.MarkUnstable()
	}
	return changed
}

// addMember returns the node for member's address, which it creates if necessary.
func (t *Table) addMember(member *redisclient.Node) *Node {
	t.NeedsSlotCheck = t.NeedsSlotCheck || member.RunID == "" || member.Scripts != redisclient.ScriptsUnaffected
	n := t.byAddress[member.Address]
	if n == nil || n.Address != member.Address {
		index := slices.Index(t.nodes[1:], nil) + 1
		if index == 0 {
			index, t.nodes = len(t.nodes), append(t.nodes, nil)
		}
		n = &Node{Address: member.Address, Index: uint16(index), MinLatency: unmeasuredLatency, Series: t.Counters.Node(member.Address)}
		t.nodes[index], t.byAddress[n.Address] = n, n
	}
	if !n.IsUsable() { // a failed member can still be listed with a live one's address
		n.Member = member
	}
	for _, alias := range member.Aliases {
		if t.byAddress[alias] == nil {
			t.byAddress[alias] = n
		}
	}
	return n
}

// RemoveFormerMembers removes the nodes that have left the topology, own no slot and have no connection.
func (t *Table) RemoveFormerMembers(hasConnection func(*Node) bool) {
	for index, n := range t.nodes {
		if n != nil && n.Member == nil && !hasConnection(n) && !t.OwnsSlots(n) {
			t.nodes[index] = nil
			t.Counters.ForgetNode(n.Address)
			delete(t.byAddress, n.Address)
		}
	}
}

// NextGeneration records that the commands of some slot may start to use another connection.
func (t *Table) NextGeneration() { t.Generation++ }

// MarkUnstable starts an UnstablePeriod.
func (t *Table) MarkUnstable() {
	t.unstableUntil = *t.Now + UnstablePeriod
	t.NextGeneration()
}

// IsStable reports whether the latest UnstablePeriod has ended.
func (t *Table) IsStable() bool { return *t.Now >= t.unstableUntil }

// RecordConnReplacement records that a blocked client or a subscriber is being given a new connection.
func (t *Table) RecordConnReplacement() { t.replacingUntil = *t.Now + replacementPeriod }

// IsReplacingConns reports whether RecordConnReplacement has been called within replacementPeriod.
func (t *Table) IsReplacingConns() bool { return *t.Now < t.replacingUntil }

// GetIndexLimit returns a number that exceeds every Node.Index.
func (t *Table) GetIndexLimit() int { return len(t.nodes) }

// GetOwnerIndex returns the Node.Index of the owner of slot, which is no pseudo-slot, or 0.
func (t *Table) GetOwnerIndex(slot slots.Slot) uint16 { return t.owners.getOwner(slot) }

// GetOwner returns the node that serves slot, or nil.
func (t *Table) GetOwner(slot slots.Slot) *Node {
	switch {
	case slot < slots.Count:
		return t.nodes[t.owners.getOwner(slot)]
	case len(t.Primaries) == 0:
		return nil
	case slot == AnySlot:
		return t.Primaries[max(slices.IndexFunc(t.Primaries, t.isHealthy), 0)]
	}
	return t.Primaries[0]
}

func (t *Table) isHealthy(n *Node) bool {
	return n.IsUsable() && !n.HasDialError() && !n.IsSuspect(*t.Now) && !n.Member.Busy
}

// RecordDiskError records whether n has just rejected a command with MISCONF, because it cannot persist its data.
func (t *Table) RecordDiskError(n *Node, hasDiskError bool) {
	if hasDiskError && !n.hasDiskError {
		t.Discovery.Refresh("") // which informs the other workers
	}
	n.hasDiskError = hasDiskError
}

// FindDiskError returns a usable primary that may be rejecting writes with MISCONF, or nil.
func (t *Table) FindDiskError() *Node {
	for _, n := range t.Primaries {
		if n.hasDiskError && n.IsUsable() {
			return n
		}
	}
	return nil
}

// GetNode returns the node with the given address or alias, or nil.
func (t *Table) GetNode(address string) *Node { return t.byAddress[address] }

// GetMembers returns a new slice of all nodes in the topology, primaries first.
func (t *Table) GetMembers() []*Node {
	members := slices.Clone(t.Primaries)
	for _, primary := range t.Primaries {
		members = append(members, primary.Replicas...)
	}
	return members
}

// OwnsSlots reports whether any slot belongs to n.
func (t *Table) OwnsSlots(n *Node) bool { return t.owners.hasOwner(n.Index) }

// CoversAllSlots reports whether every slot has an owner.
func (t *Table) CoversAllSlots() bool { return !t.owners.hasOwner(0) }

// HandleError updates the table after the node sender has returned a cluster error. It returns the
// usable member that the error redirects to, or nil.
func (t *Table) HandleError(err resp.RetryableError, sender *Node) *Node {
	t.MarkUnstable()
	switch err.Cause {
	case resp.Moved:
		t.Counters.MovedRedirects++
	case resp.Ask:
		if t.Counters.AskRedirects++; t.OnAsk != nil {
			t.OnAsk(err.Slot)
		}
	default:
		t.Counters.Waits++
		if err.Cause == resp.Unavailable {
			t.Discovery.Refresh("")
		}
		return nil
	}
	target := t.byAddress[redisclient.CompleteAddress(err.Host, err.Port, sender.Address)]
	if !target.IsUsable() || target == sender {
		if err.Cause == resp.Ask && !target.IsUsable() {
			t.Discovery.ReportUnknownTarget(err.Slot)
		}
		t.Discovery.Refresh(sender.Address)
		return nil
	}
	if err.Cause == resp.Moved {
		previous := t.GetOwner(err.Slot)
		t.owners.setOwner(err.Slot, err.Slot, target.Index)
		t.recordOwnerChange(err.Slot, previous)
		t.Discovery.Refresh(target.Address)
	}
	return target
}
