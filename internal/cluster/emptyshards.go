package cluster

import (
	"context"
	"maps"
	"slices"
	"sync"

	"github.com/redis/go-redis/v9"

	"github.com/slotwise/slotwise/internal/recordstore"
	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/slots"
)

// CLUSTER SLOTS omits a new shard until its first slot has migrated, although that slot's keys are arriving. A client's
// redirect does not prove that the shard is a member, since a script can return any error. So the control plane asks the
// slot's owner for a key that never exists, and follows the redirect that it gets itself.

// maxReportedSlots bounds reportedSlots.
const maxReportedSlots = 16

// reportedSlots is the set of slots that may be migrating to unlisted shards. It is safe for concurrent use.
type reportedSlots struct {
	mutex sync.Mutex
	slots map[slots.Slot]struct{}
}

func (r *reportedSlots) addSlot(slot slots.Slot) {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	if r.slots == nil {
		r.slots = map[slots.Slot]struct{}{}
	}
	if len(r.slots) < maxReportedSlots {
		r.slots[slot] = struct{}{}
	}
}

// takeSlots empties r, and returns its slots in ascending order.
func (r *reportedSlots) takeSlots() []slots.Slot {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	defer clear(r.slots)
	return slices.Sorted(maps.Keys(r.slots))
}

// ReportUnknownTarget is Refresh, after a sign that slot is migrating to a node that the topology lacks.
func (p *ControlPlane) ReportUnknownTarget(slot slots.Slot) {
	p.discovery.reportedSlots.addSlot(slot)
	redisclient.SendSignal(p.wake)
}

// listShards returns the shards of the current view, and then those that it omits and that reported slots are migrating to.
func (d *topologyDiscovery) listShards(ctx context.Context) []*redisclient.Shard {
	shards, reported := d.current.Shards(), d.reportedSlots.takeSlots()
	if !d.current.IsPartial {
		return shards
	}
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	for _, slot := range reported {
		if target := d.findUnlistedTarget(ctx, shards, slot); target != nil {
			shards = append(shards, &redisclient.Shard{Primary: target})
			d.reportedSlots.addSlot(slot) // so that later refreshes keep the shard
		}
	}
	return shards
}

// findUnlistedTarget returns the node to which the owner of slot redirects. It returns nil if there is none, if shards have it, or
// if it does not prove to be in the same cluster.
func (d *topologyDiscovery) findUnlistedTarget(ctx context.Context, shards []*redisclient.Shard, slot slots.Slot) (target *redisclient.Node) {
	guardKey := "{" + slots.TagFor(slot) + "}" + recordstore.GuardSuffix
	owner, err := redisclient.FindOwner(shards, []byte(guardKey))
	if err != nil || owner.Failed || d.health.IsUnresponsive(owner.ID) {
		return nil
	}
	var address string
	_ = d.pool.WithClient(ctx, owner.Address, owner.ServerName, func(client *redis.Client) error {
		err := client.Exists(ctx, guardKey).Err()
		if address = redisclient.ParseRedirect(err, owner.Address); redisclient.IsServerError(err) {
			return nil // which keeps the connection
		}
		return err
	})
	if address == "" || slices.ContainsFunc(redisclient.ListNodes(shards...), func(node *redisclient.Node) bool { return node.HasAddress(address) }) {
		return nil
	}
	c := newCandidate(&redisclient.Member{Address: address})
	_ = d.pool.WithClient(ctx, address, c.host, func(client *redis.Client) error {
		view, err := redisclient.ReadView(ctx, client, d.config, "", c.host, d.current)
		if err != nil || !sharesMember(view, d.current) {
			return err
		}
		id, err := client.ClusterMyID(ctx).Result()
		if redisclient.IsDenied(err) {
			id, err = address, nil // until CLUSTER SLOTS lists the node
		}
		if err == nil && d.current.Members[id] == nil {
			target = &redisclient.Node{ID: id, Address: address, ServerName: c.host}
		}
		return err
	})
	return target
}
