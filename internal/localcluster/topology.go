package localcluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/slots"
)

const defaultMeetDelay = 400 * time.Millisecond

var errFailoverPending = errors.New("a failover is pending")

// fetchView returns the cluster's topology as n reports it.
func (n *Node) fetchView(ctx context.Context) (*redisclient.View, error) {
	text, err := n.Client().ClusterNodes(ctx).Result()
	if err != nil {
		return nil, fmt.Errorf("CLUSTER NODES on %s: %w", n, err)
	}
	return redisclient.ParseView(text)
}

// ownsSlot reports whether view assigns slot to n.
func (n *Node) ownsSlot(view *redisclient.View, slot slots.Slot) bool {
	return slices.ContainsFunc(view.Assignments, func(a redisclient.Assignment) bool {
		return a.Owner.ID == n.id && a.Contains(slot)
	})
}

// findFirstSlot returns the lowest slot that view assigns to n, or slots.Count if there is none.
func (n *Node) findFirstSlot(view *redisclient.View) slots.Slot {
	if member := view.Members[n.id]; member != nil && len(member.Slots) > 0 {
		return member.Slots[0].First
	}
	return slots.Count
}

// fetchView returns the view of the first running node that replies.
func (c *Cluster) fetchView(ctx context.Context) (view *redisclient.View, err error) {
	err = errors.New("no node is running")
	for _, node := range c.listRunningNodes() {
		if view, err = node.fetchView(ctx); err == nil {
			break
		}
	}
	return view, err
}

// Owner returns the primary that owns slot, even if it is dead.
func (c *Cluster) Owner(ctx context.Context, slot slots.Slot) (*Node, error) {
	view, err := c.fetchView(ctx)
	if err != nil {
		return nil, err
	}
	for _, node := range c.Nodes() {
		if node.ownsSlot(view, slot) {
			return node, nil
		}
	}
	return nil, fmt.Errorf("no node owns slot %d", slot)
}

// OwnerOfKey returns the primary that owns the slot of key.
func (c *Cluster) OwnerOfKey(ctx context.Context, key string) (*Node, error) {
	return c.Owner(ctx, slots.Of([]byte(key)))
}

// FirstSlot returns the lowest slot that primary owns.
func (c *Cluster) FirstSlot(ctx context.Context, primary *Node) (slots.Slot, error) {
	view, err := c.fetchView(ctx)
	if err != nil {
		return 0, err
	}
	first := primary.findFirstSlot(view)
	if first == slots.Count {
		return 0, fmt.Errorf("%s owns no slot", primary)
	}
	return first, nil
}

// Primaries returns the running primaries in the order of their lowest slots. Those without slots come last.
func (c *Cluster) Primaries(ctx context.Context) ([]*Node, error) {
	return c.listNodesWithPrimary(ctx, "")
}

// Replicas returns the running replicas of primary.
func (c *Cluster) Replicas(ctx context.Context, primary *Node) ([]*Node, error) {
	return c.listNodesWithPrimary(ctx, primary.ID())
}

// FindReplica returns a running replica of primary, or an error if there is none.
func (c *Cluster) FindReplica(ctx context.Context, primary *Node) (*Node, error) {
	replicas, err := c.Replicas(ctx, primary)
	if len(replicas) == 0 {
		return nil, cmp.Or(err, fmt.Errorf("%s has no running replica", primary))
	}
	return replicas[0], nil
}

// listNodesWithPrimary returns the running replicas of primaryID, or the running primaries if primaryID is empty.
func (c *Cluster) listNodesWithPrimary(ctx context.Context, primaryID string) ([]*Node, error) {
	view, err := c.fetchView(ctx)
	if err != nil {
		return nil, err
	}
	nodes := slices.DeleteFunc(c.listRunningNodes(), func(n *Node) bool {
		return view.Members[n.id] == nil || view.Members[n.id].PrimaryID != primaryID
	})
	slices.SortStableFunc(nodes, func(a, b *Node) int { return cmp.Compare(a.findFirstSlot(view), b.findFirstSlot(view)) })
	return nodes, nil
}

// WaitForConvergence waits until the running nodes agree on each other's addresses, roles and slots, serve every slot from a
// running primary, and have their replicas connected. After a primary is killed or frozen, it thus waits for the
// failover.
func (c *Cluster) WaitForConvergence(ctx context.Context) error {
	lastMeetTime, delay := time.Now(), cmp.Or(c.options.MeetDelay, defaultMeetDelay)
	return waitUntil(ctx, "the cluster to converge", func() error {
		reason := c.checkConverged(ctx)
		if reason != nil && !errors.Is(reason, errFailoverPending) && time.Since(lastMeetTime) > delay {
			lastMeetTime, delay = time.Now(), 2*delay
			return errors.Join(reason, c.sendMeets(ctx, c.listRunningNodes()...))
		}
		return reason
	})
}

// checkConverged returns nil if every running node is healthy and reports the same topology.
func (c *Cluster) checkConverged(ctx context.Context) error {
	var agreed map[string]string
	for _, observer := range c.listRunningNodes() {
		view, err := observer.fetchView(ctx)
		if err != nil {
			return err
		}
		summaries, err := c.summarizeView(view)
		if err != nil {
			return fmt.Errorf("in the view of %s: %w", observer, err)
		}
		if agreed != nil && !maps.Equal(agreed, summaries) {
			return fmt.Errorf("%s reports %v, but other nodes report %v", observer, summaries, agreed)
		}
		agreed = summaries
		_, hasRunningPrimary := summaries[view.Self.PrimaryID]
		if err := observer.checkServing(ctx, hasRunningPrimary); err != nil {
			return err
		}
	}
	return nil
}

// summarizeView returns, by ID, the address, role, epoch and slots of each running node, in a form that is equal for
// all observers once they agree. It fails if view shows a pending failover, a handshake, an unreachable running node or
// an epoch collision.
func (c *Cluster) summarizeView(view *redisclient.View) (map[string]string, error) {
	nodes := c.Nodes()
	for _, node := range nodes {
		if !node.Running() && node.findFirstSlot(view) != slots.Count {
			return nil, fmt.Errorf("%w: %s is down but still owns slots", errFailoverPending, node)
		}
	}
	if view.HandshakeCount > 0 || len(view.Members) > len(nodes) {
		return nil, errors.New("a handshake is in progress")
	}
	summaries, usedEpochs := map[string]string{}, map[uint64]bool{}
	for _, node := range c.listRunningNodes() {
		member, portSuffix := view.Members[node.id], fmt.Sprint(":", node.endpoint.Load().announcedPort)
		switch {
		case member == nil || member.Failed || member.Suspected || !strings.HasSuffix(member.Address, portSuffix):
			return nil, fmt.Errorf("%s is unreachable", node)
		case member.PrimaryID != "":
			summaries[node.id] = member.Address + " replicates " + member.PrimaryID
		case usedEpochs[member.Epoch]:
			return nil, fmt.Errorf("%s shares its epoch with another primary", node)
		default:
			usedEpochs[member.Epoch] = true
			summaries[node.id] = fmt.Sprintf("%s has epoch %d and slots %v", member.Address, member.Epoch, member.Slots)
		}
	}
	return summaries, nil
}

// checkServing returns nil if n reports cluster_state:ok, and is connected to its primary if hasRunningPrimary is set,
// or else is not loading.
func (n *Node) checkServing(ctx context.Context, hasRunningPrimary bool) error {
	state, err := n.Client().ClusterInfo(ctx).Result()
	switch {
	case err != nil:
		return fmt.Errorf("CLUSTER INFO on %s: %w", n, err)
	case redisclient.ParseInfo(state).Get("cluster_state") != "ok":
		return fmt.Errorf("%s reports that the cluster is down", n)
	case hasRunningPrimary:
		return n.checkInfoField(ctx, "master_link_status", "up")
	}
	return n.checkInfoField(ctx, "loading", "0")
}
