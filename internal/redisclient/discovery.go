package redisclient

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"

	"github.com/redis/go-redis/v9"

	"github.com/slotwise/slotwise/slots"
)

// loadShards returns the cached topology, or reads it if it is stale.
func (r *Router) loadShards(ctx context.Context) ([]*Shard, error) {
	if r.GetShards != nil {
		return r.GetShards(), nil
	}
	if !r.current.Load() {
		return r.RefreshShards(ctx)
	}
	r.mutex.Lock()
	defer r.mutex.Unlock()
	return r.shards, nil
}

// ListMembers returns the nodes that had not failed at the last successful RefreshShards.
func (r *Router) ListMembers() []*Node {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	return slices.DeleteFunc(ListNodes(r.shards...), func(n *Node) bool { return n.Failed })
}

// RefreshShards reads and caches the topology from the first member or seed that knows an owner for every slot.
func (r *Router) RefreshShards(ctx context.Context) ([]*Shard, error) {
	r.current.Store(false)
	candidates := r.ListMembers()
	for _, seed := range r.Config.Seeds {
		candidates = append(candidates, &Node{Address: seed})
	}
	err := errors.New("no seed address is configured")
	firstIndex := int(r.firstCandidate.Load())
	for i := range candidates {
		node := candidates[(firstIndex+i)%len(candidates)]
		var shards []*Shard
		if shards, err = r.readShardsFrom(ctx, node); err == nil && CountSlots(shards...) < slots.Count {
			err = fmt.Errorf("%s: the cluster serves %d of %d slots", node.Address, CountSlots(shards...), slots.Count)
		}
		if err == nil {
			r.mutex.Lock()
			defer r.mutex.Unlock()
			r.shards = shards
			r.current.Store(true)
			return shards, nil
		}
		r.firstCandidate.Store(int64(firstIndex + 1))
		if ctx.Err() != nil {
			break
		}
	}
	return nil, err
}

// readShardsFrom reads the topology as node reports it, over a temporary connection.
func (r *Router) readShardsFrom(ctx context.Context, node *Node) (shards []*Shard, err error) {
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	pool := NewPool(r.Config)
	defer pool.CloseIdle()
	host, _, _ := net.SplitHostPort(node.Address)
	err = pool.WithClient(ctx, node.Address, node.ServerName, func(client *redis.Client) error {
		if _, err := CheckIdentity(node, r.Config.AddressMap, func() (string, error) { return client.ClusterMyID(ctx).Result() }); err != nil {
			return err
		}
		view, err := ReadView(ctx, client, r.Config, node.ID, host, nil)
		if err == nil {
			shards = view.Shards()
		}
		return err
	})
	return shards, err
}
