package cluster

import (
	"context"
	"fmt"

	"github.com/slotwise/slotwise/internal/cluster/functions"
	"github.com/slotwise/slotwise/internal/redisclient"
)

// Inspection is the state of a cluster at one moment.
type Inspection struct {
	// Shards are as in Topology.
	Shards []*redisclient.Shard
	// CheckErrors has the error of each node that failed its health check, by node ID.
	CheckErrors map[string]error
	functions.Report
}

// Inspect reads the topology, health and function libraries of a cluster once, and changes nothing.
func Inspect(ctx context.Context, config redisclient.Config) (*Inspection, error) {
	p := New(Options{Config: config})
	ctx, cancel := context.WithCancel(ctx)
	defer p.pool.CloseIdle()
	defer p.tasks.Wait()
	defer cancel()

	if err := p.discovery.refreshView(ctx, "", true); err != nil {
		return nil, err
	}
	shards := p.discovery.current.Shards()
	nodes := redisclient.ListNodes(shards...)
	p.health.checkNodes(ctx, nodes, requestTimeout)
	p.health.annotateNodes(nodes)
	checkErrors := map[string]error{}
	for _, node := range nodes {
		if health := p.health.getHealth(node.ID); health.err != nil {
			checkErrors[node.ID] = health.err
		} else if health.unresponsive {
			checkErrors[node.ID] = fmt.Errorf("%s: no answer", node.Address)
		}
	}
	report := functions.Nodes{Pool: p.pool, Health: p.health, Memory: functions.DefaultMemory{}}.ReadReport(ctx, shards)
	return &Inspection{shards, checkErrors, report}, ctx.Err()
}
