package cluster

import (
	"context"
	"reflect"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/slots"
)

const (
	// incompleteInterval caps Options.Interval while any slot has no known owner.
	incompleteInterval = 250 * time.Millisecond
	// reconcileTimeout bounds how long a topology is withheld while a new primary receives its libraries.
	reconcileTimeout = 500 * time.Millisecond
)

// Run tracks the cluster, which need not be up yet, until ctx ends. It leaves no goroutine or connection behind, and can
// be called once.
func (p *ControlPlane) Run(ctx context.Context) {
	defer p.pool.CloseIdle()
	defer p.tasks.Wait()
	p.tasks.Go(func() { p.Reconciler.Run(ctx) })

	var loggedError string
	for wasRequested := false; ctx.Err() == nil; {
		startedAt, previous := time.Now(), p.Topology()
		p.refreshTopology(ctx, p.schedule.takeScope(startedAt, p.hasUnhealthyOwner()))
		if ctx.Err() == nil {
			loggedError = p.logErrorChange(loggedError)
		}

		interval, current := p.schedule.interval, p.Topology()
		if current == nil || redisclient.CountSlots(current.Shards...) < slots.Count {
			interval = min(interval, incompleteInterval)
		}
		isRepeated := wasRequested && previous != nil && previous.Version == current.Version && p.hasUnhealthyOwner()
		nextRefreshAt := time.Now().Add(min(redisclient.ApplyJitter(interval), time.Until(p.schedule.nextFullCheckAt)))
		_ = redisclient.Sleep(ctx, min(interval, p.schedule.getBackoff(startedAt, isRepeated))-time.Since(startedAt))
		wasRequested = len(p.wake) > 0
		_ = redisclient.SleepUntilSignal(ctx, time.Until(nextRefreshAt), p.wake)
	}
}

// hasUnhealthyOwner reports whether a primary with slots is failed, or has not passed its last check.
func (p *ControlPlane) hasUnhealthyOwner() bool {
	topology := p.Topology()
	return topology != nil && slices.ContainsFunc(topology.Shards, func(shard *redisclient.Shard) bool {
		return len(shard.Slots) > 0 && (shard.Primary.Failed || !p.health.IsHealthy(shard.Primary.ID))
	})
}

// logErrorChange logs the control plane's error, or its recovery, unless the error's text equals previous. It returns
// that text, which is empty without an error.
func (p *ControlPlane) logErrorChange(previous string) (current string) {
	if err := p.LastError(); err != nil {
		if current = err.Error(); current != previous {
			p.log.Warn("the control plane is failing", zap.Error(err))
		}
	} else if previous != "" {
		p.log.Info("the control plane has recovered")
	}
	return current
}

// refreshTopology reads the topology, checks the nodes that scope selects, updates their scripts and libraries, and
// publishes the result.
func (p *ControlPlane) refreshTopology(ctx context.Context, scope refreshScope) {
	shards, err := p.readShards(ctx, scope)
	if demoted := p.health.findDemotedOwner(shards); demoted != nil { // the view predates a failover
		shards, err = p.readShards(ctx, refreshScope{hints: []string{demoted.Address}})
	}
	if ctx.Err() != nil {
		return
	}
	p.refreshError.Store(&err)
	if p.discovery.current == nil {
		return
	}
	previous, nodes := p.Topology(), redisclient.ListNodes(shards...)
	p.pool.CloseIdle(nodes...)
	shards = p.health.regroupDemotedPrimaries(shards)

	changed := p.nodeRecovered.Swap(false) || !previous.hasShards(shards)
	p.replicator.ReplicateScripts(ctx, &p.tasks, nodes)
	p.SetShards(shards)
	deadline := time.Now().Add(getPublishDelay(previous, shards))
	reconciled, commandsRead := make(chan struct{}), make(chan struct{})
	if changed || scope.libraries || p.NeedsPass() {
		p.Reconcile(func() { close(reconciled) })
	} else {
		close(reconciled)
	}
	if changed || scope.full {
		p.tasks.Go(func() {
			defer close(commandsRead)
			if previous != nil {
				<-reconciled // running both at once would need a second connection
			}
			p.refreshCommandTable(ctx, shards)
		})
	}
	_ = redisclient.SleepUntilSignal(ctx, time.Until(deadline), reconciled)
	if previous == nil {
		_ = redisclient.SleepUntilSignal(ctx, time.Until(deadline), commandsRead)
	}
	// Each publication wakes every worker.
	if ctx.Err() == nil && len(shards) > 0 && (changed || scope.full && err == nil || !reflect.DeepEqual(previous.Shards, shards)) {
		p.publishShards(shards)
	}
}

// readShards refreshes the view, checks the nodes that scope selects, and returns the view's shards with their health.
// After an error those are the previous view's, whose nodes are checked too, because all of them may be busy.
func (p *ControlPlane) readShards(ctx context.Context, scope refreshScope) ([]*redisclient.Shard, error) {
	latestHint := ""
	if len(scope.hints) > 0 {
		latestHint = scope.hints[len(scope.hints)-1]
	}
	err := p.discovery.refreshView(ctx, latestHint, scope.full)
	if ctx.Err() != nil || p.discovery.current == nil {
		return nil, err
	}
	shards := p.discovery.listShards(ctx)
	nodes := redisclient.ListNodes(shards...)
	p.health.annotateNodes(nodes)
	scope.full = scope.full || err != nil
	timeout := optionalReplyTimeout
	if p.Topology() == nil {
		timeout = requestTimeout // without the nodes' run IDs, other proxies' scan cursors could not be resolved
	}
	p.health.checkNodes(ctx, p.selectNodesToCheck(shards, scope), timeout)
	p.health.annotateNodes(nodes)
	return shards, err
}

// selectNodesToCheck returns the nodes of shards that scope selects. It always includes the shards that differ from the
// published ones, unhealthy nodes, those that refuse connections, and primaries without slots, which may have been demoted.
func (p *ControlPlane) selectNodesToCheck(shards []*redisclient.Shard, scope refreshScope) (selected []*redisclient.Node) {
	published := map[string]*Topology{} // one shard each, by the ID of its primary
	if topology := p.Topology(); topology != nil {
		for _, shard := range topology.Shards {
			published[shard.Primary.ID] = &Topology{Shards: []*redisclient.Shard{shard}}
		}
	}
	isHinted := func(node *redisclient.Node) bool { return slices.ContainsFunc(scope.hints, node.HasAddress) }
	for index, shard := range shards {
		nodes := redisclient.ListNodes(shard)
		isWholeShard := scope.full || !published[shard.Primary.ID].hasShards(shards[index:index+1]) || slices.ContainsFunc(nodes, isHinted)
		for _, node := range nodes {
			if isWholeShard || node == shard.Primary && (scope.primaries || len(shard.Slots) == 0) || !p.health.IsHealthy(node.ID) || p.health.getHealth(node.ID).hasRefusedConn {
				selected = append(selected, node)
			}
		}
	}
	return selected
}

// getPublishDelay returns how long the publication of shards may wait for reconciliation. Only a primary that is new or
// restarted since previous justifies a delay. A failover cancels it: the promoted replica has its libraries, and clients
// are waiting for it.
func getPublishDelay(previous *Topology, shards []*redisclient.Shard) (delay time.Duration) {
	if previous == nil {
		return requestTimeout
	}
	type process struct{ id, runID string }
	wasPrimary := map[process]bool{}
	for _, shard := range previous.Shards {
		for _, node := range redisclient.ListNodes(shard) {
			wasPrimary[process{node.ID, node.RunID}] = node == shard.Primary
		}
	}
	for _, shard := range shards {
		if primary, known := wasPrimary[process{shard.Primary.ID, shard.Primary.RunID}]; !known {
			delay = reconcileTimeout
		} else if !primary && len(shard.Slots) > 0 {
			return 0
		}
	}
	return delay
}
