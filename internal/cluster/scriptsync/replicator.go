// Package scriptsync loads the registry's scripts on nodes that may lack them, for other proxies and clients that know
// only a script's SHA.
package scriptsync

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"
	"go.uber.org/zap"

	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/scripts"
)

const (
	// batchSize is how many scripts are checked, and loaded, in one round trip, and batchTimeout bounds both steps.
	batchSize    = 128
	batchTimeout = 10 * time.Second
)

// Replicator loads scripts on new, restarted and recovered nodes. It is safe for concurrent use. Set its fields before
// the first call.
type Replicator struct {
	Pool *redisclient.Pool
	// GetRecoveryCount returns a count that rises whenever the node may have missed or lost scripts, or 0 while the
	// node is not healthy.
	GetRecoveryCount func(nodeID string) int
	// Registry may be nil, in which case nothing is loaded.
	Registry *scripts.Registry
	Log      *zap.Logger

	mutex sync.Mutex
	loads map[string]*nodeLoad // by node ID
	// runningCount counts the loads in flight. ready becomes true, permanently, when it is 0 after ReplicateScripts.
	runningCount int
	ready        bool
}

// nodeLoad is the replication state of one node.
type nodeLoad struct {
	// recoveryCount is the node's count at the start of its last completed load.
	recoveryCount int
	running       bool
}

// ReplicateScripts starts a load, as a goroutine in tasks, on each of nodes that has recovered since its last load.
func (r *Replicator) ReplicateScripts(ctx context.Context, tasks *sync.WaitGroup, nodes []*redisclient.Node) {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	previous := r.loads
	r.loads = make(map[string]*nodeLoad, len(nodes))
	for _, node := range nodes {
		load, recoveryCount := cmp.Or(previous[node.ID], &nodeLoad{}), r.GetRecoveryCount(node.ID)
		r.loads[node.ID] = load
		if r.Registry != nil && recoveryCount != 0 && recoveryCount != load.recoveryCount && !load.running {
			load.running = true
			r.runningCount++
			tasks.Go(func() { r.recordResult(load, recoveryCount, r.loadScripts(ctx, node)) })
		}
	}
	r.ready = r.ready || r.runningCount == 0
}

// recordResult ends a load that started at recoveryCount. A load that failed transiently remains due.
func (r *Replicator) recordResult(load *nodeLoad, recoveryCount int, err error) {
	rejected := redisclient.IsRejected(err)
	if rejected {
		r.Log.Warn("a node refused to load scripts", zap.Error(err))
	}
	r.mutex.Lock()
	defer r.mutex.Unlock()
	if load.running = false; err == nil || rejected {
		load.recoveryCount = recoveryCount
	}
	r.runningCount--
	r.ready = r.ready || r.runningCount == 0
}

// IsReady reports whether the initial loads have ended.
func (r *Replicator) IsReady() bool {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	return r.ready
}

// loadScripts loads the registry's scripts on node. It continues after a rejected script, and returns the last rejection.
func (r *Replicator) loadScripts(ctx context.Context, node *redisclient.Node) (rejection error) {
	var variants []scripts.Variant
	for _, script := range r.Registry.ListLoaded() {
		variants = append(variants, script.ListCacheEntries()...)
	}
	for batch := range slices.Chunk(variants, batchSize) {
		ctx, cancel := context.WithTimeout(ctx, batchTimeout)
		err := r.Pool.WithClient(ctx, node.Address, node.ServerName, func(client *redis.Client) error {
			return loadMissingScripts(ctx, client, batch)
		})
		cancel()
		if redisclient.IsRejected(err) {
			rejection = err
		} else if err != nil {
			return err
		}
	}
	return rejection
}

// loadMissingScripts loads the scripts in batch that client's node lacks, or all of them if SCRIPT EXISTS is denied.
func loadMissingScripts(ctx context.Context, client *redis.Client, batch []scripts.Variant) error {
	hashes := make([]string, len(batch))
	for i, script := range batch {
		hashes[i] = string(script.SHA)
	}
	exists, err := client.ScriptExists(ctx, hashes...).Result()
	if err != nil && !redisclient.IsDenied(err) {
		return err
	}
	pipeline := client.Pipeline()
	for i, script := range batch {
		if i >= len(exists) || !exists[i] {
			pipeline.ScriptLoad(ctx, string(script.Body))
		}
	}
	_, err = pipeline.Exec(ctx)
	return err
}
