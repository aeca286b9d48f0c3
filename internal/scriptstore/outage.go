package scriptstore

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/internal/scripts"
)

// This file answers lookups while the store's primary does not, from its replicas and the other primaries' script caches.

const (
	// fallbackDelay is how long a lookup waits for the primary before each attempt without it.
	fallbackDelay = 250 * time.Millisecond
	// nodeTimeout bounds each command of such an attempt.
	nodeTimeout = 500 * time.Millisecond
	// maxFallbackCount bounds the concurrent attempts, and so their connections.
	maxFallbackCount = 4
	// maxReplicaLag is the age that a replica's answer is assumed to have, so that a flush which the replica has missed
	// still removes the script.
	maxReplicaLag = time.Hour
)

// lookUpSHAs returns the primary's metadata for shas, or else the result of lookUpWithoutPrimary.
func (s *Store) lookUpSHAs(ctx context.Context, shas []string) jobResult {
	j, delay := s.queueJob(&job{shas: shas}), fallbackDelay
	if s.isUnreadable.Load() {
		delay = 0
	}
	for ; ; delay = fallbackDelay {
		result, isDone := jobResult{}, false
		select {
		case result = <-j.done:
			if isDone = true; result.err == nil || errors.Is(result.err, errDenied) {
				return result
			}
		case <-ctx.Done():
			s.cancelJob(j)
			return jobResult{err: errTimeout}
		case <-time.After(delay):
		}
		if fallback, isDecided := s.lookUpWithoutPrimary(ctx, shas); isDecided {
			s.cancelJob(j)
			return fallback
		} else if isDone {
			return result
		}
	}
}

// lookUpWithoutPrimary looks shas up on a replica of the store. A replica lacks what was loaded during the outage, so a
// script counts as absent only if no node has it either. It also does if the nodes can run it from their caches.
func (s *Store) lookUpWithoutPrimary(ctx context.Context, shas []string) (result jobResult, isDecided bool) {
	select {
	case s.fallbackSemaphore <- struct{}{}:
		defer func() { <-s.fallbackSemaphore }()
	case <-ctx.Done():
		return result, false
	}
	shards := s.hash.Router.GetShards()
	owner, _ := redisclient.FindOwner(shards, []byte(s.hash.Key))
	result = jobResult{found: make([]metadata, len(shas)), foundAt: time.Now().Add(-maxReplicaLag), flushStamp: s.registry.GetFlushStamp()}
	var otherPrimaries []*redisclient.Node
	for _, shard := range shards {
		if shard.Primary == owner {
			s.readReplicas(ctx, shard.Replicas, shas, &result)
		} else if len(shard.Slots) > 0 {
			otherPrimaries = append(otherPrimaries, shard.Primary)
		}
	}
	var absentSHAs, markerSHAs []string
	for index, sha := range shas {
		if result.found[index].tier == scripts.NoTier && s.registry.FindBySHA([]byte(sha)) == nil {
			absentSHAs, markerSHAs = append(absentSHAs, sha), append(markerSHAs, string(scripts.NewMarker(sha).SHA))
		}
	}
	if len(absentSHAs) == 0 || !s.isUnreadable.Load() { // a primary that is only slow may be ahead of its replicas
		return result, len(absentSHAs) == 0
	}
	cachedCounts, nodeCount := s.countCachedScripts(ctx, otherPrimaries, slices.Concat(absentSHAs, markerSHAs))
	for index := range absentSHAs {
		isUnknown := cachedCounts[index] == 0 && result.replica != nil
		canRunFromCache := cachedCounts[index] == nodeCount && cachedCounts[len(absentSHAs)+index] == 0 && !s.registry.HasKeyMapping()
		if !isUnknown && !canRunFromCache {
			return result, false
		}
	}
	return result, nodeCount > 0
}

// readReplicas sets result.found and result.replica from the first of replicas that answers.
func (s *Store) readReplicas(ctx context.Context, replicas []*redisclient.Node, shas []string, result *jobResult) {
	for _, replica := range replicas {
		if replica.Failed {
			continue
		}
		h := &Hash{Router: s.replicaRouter, Key: s.hash.Key, node: replica}
		ctx, cancel := context.WithTimeout(ctx, nodeTimeout)
		current, found, err := h.readMetadata(ctx, shas)
		cancel()
		if err == nil && (current.id != "" || s.usage.Load().Count == 0) { // otherwise it has not synchronized yet
			result.found, result.replica = omitFlushed(found, result.flushStamp), h
			return
		}
	}
}

// countCachedScripts returns, for each of shas, how many of the nodeCount nodes that answer have it in their cache.
func (s *Store) countCachedScripts(ctx context.Context, nodes []*redisclient.Node, shas []string) (cachedCounts []int, nodeCount int) {
	ctx, cancel := context.WithTimeout(ctx, nodeTimeout)
	defer cancel()
	var mutex sync.Mutex
	cachedCounts = make([]int, len(shas))
	forEachLiveNode(nodes, func(node *redisclient.Node) {
		isCached, err := s.queryScriptCache(ctx, node, shas)
		if err != nil && !redisclient.HasCode(err, "ERR unknown command") { // without SCRIPT, nothing has been loaded
			return
		}
		mutex.Lock()
		defer mutex.Unlock()
		nodeCount++
		for index := range shas {
			if isCached[index] {
				cachedCounts[index]++
			}
		}
	})
	return cachedCounts, nodeCount
}

// queryScriptCache reports, for each of shas, whether node has it. After an error, all are false.
func (s *Store) queryScriptCache(ctx context.Context, node *redisclient.Node, shas []string) (isCached []bool, err error) {
	reply, err := s.bodies.Router.DoOnNode(ctx, node, 0, append([]string{"SCRIPT", "EXISTS"}, shas...)...)
	isCached = make([]bool, len(shas))
	for index, element := range resp.Elements(reply) {
		if index < len(shas) {
			isCached[index] = resp.Int(element) == 1
		}
	}
	return isCached, err
}

// forEachLiveNode calls visit concurrently for those of nodes that have not failed, and waits for the calls.
func forEachLiveNode(nodes []*redisclient.Node, visit func(*redisclient.Node)) {
	var tasks sync.WaitGroup
	for _, node := range nodes {
		if !node.Failed {
			tasks.Go(func() { visit(node) })
		}
	}
	tasks.Wait()
}
