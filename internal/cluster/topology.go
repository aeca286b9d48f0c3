// Package cluster tracks the topology and node health of a Redis or Valkey Cluster. Its control plane also drives the
// packages functions and scriptsync, which keep function libraries and scripts loaded on the nodes.
package cluster

import (
	"fmt"
	"hash/fnv"
	"slices"

	"github.com/slotwise/slotwise/internal/cluster/functions"
	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/scripts"
)

// Drift is a library on which the primaries disagree.
type Drift = functions.Drift

// Topology is a snapshot of the cluster. Everything reachable from it is immutable.
type Topology struct {
	// Shards are ordered by lowest slot, so that all proxies agree. Healthy primaries without slots come last; failed
	// ones are omitted.
	Shards []*redisclient.Shard
	// Layout is a hash of the slot ranges in shard order, independent of their owners. It is the same on every proxy.
	Layout uint64
	// Version rises only when members, roles, addresses, run IDs, Failed or slots change.
	Version uint64
	// Commands comes from a server, or is the built-in table when COMMAND is denied.
	Commands *commands.Table
	// Restricted maps a lower-case function name to its library, for the functions that Library.NeedsAnalysis reports.
	// It is nil when there are none.
	Restricted map[string]*scripts.Library
	// Functions has the lower-case name of every function that was considered for Restricted. The value is true if the
	// function provably uses no key outside KEYS. It is nil if the libraries cannot be listed.
	Functions map[string]bool
}

// hashLayout computes Topology.Layout. Shards without slots do not affect it.
func hashLayout(shards []*redisclient.Shard) uint64 {
	hash := fnv.New64a()
	for i, shard := range shards {
		for _, slotRange := range shard.Slots {
			_, _ = fmt.Fprintf(hash, "%d:%d-%d,", i, slotRange.First, slotRange.Last)
		}
	}
	return hash.Sum64()
}

// hasShards reports whether t, which may be nil, matches shards in every field that affects Version.
func (t *Topology) hasShards(shards []*redisclient.Shard) bool {
	equalNodes := func(a, b *redisclient.Node) bool {
		return a.ID == b.ID && a.Address == b.Address && a.ServerName == b.ServerName && a.RunID == b.RunID && a.Failed == b.Failed
	}
	return t != nil && slices.EqualFunc(t.Shards, shards, func(a, b *redisclient.Shard) bool {
		return slices.EqualFunc(redisclient.ListNodes(a), redisclient.ListNodes(b), equalNodes) && slices.Equal(a.Slots, b.Slots)
	})
}

// ListBrokenScriptNodes returns the addresses of the nodes on which every redis.call fails. t may be nil.
func (t *Topology) ListBrokenScriptNodes() (addresses []string) {
	if t == nil {
		return nil
	}
	for _, node := range redisclient.ListNodes(t.Shards...) {
		if node.Scripts == redisclient.ScriptsBroken {
			addresses = append(addresses, node.Address)
		}
	}
	return addresses
}
