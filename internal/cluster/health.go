package cluster

import (
	"context"
	"errors"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"
	"go.uber.org/zap"

	"github.com/slotwise/slotwise/internal/addressmap"
	"github.com/slotwise/slotwise/internal/cluster/scripthealth"
	"github.com/slotwise/slotwise/internal/redisclient"
)

// nodeHealth is the accumulated result of one node's health checks.
type nodeHealth struct {
	runID string
	// primaryAddress is the "host:port" of the node's primary, if the node reports that it is a replica.
	primaryAddress string
	// err is the error of the last finished check.
	err error
	// unresponsive is true from a timeout until the node next completes a check. Waits for such a node are shortened.
	unresponsive bool
	// recoveryCount counts the node's first reply, restarts and recoveries: the times it may have missed or lost scripts.
	recoveryCount int
	checking      bool
	// hasDiskError: the node's last snapshot or AOF write failed. isFull: it has reached its maxclients setting.
	hasDiskError, isFull bool
	// hasRefusedConn: a worker has failed to connect, and no check has found the node below maxclients since.
	hasRefusedConn bool
	outputLimit    outputLimit
	scripts        scripthealth.Result
	// zone is the one that the node reports, if any.
	zone     string
	identity identityCheck
}

// identityCheck has the results of redisclient.CheckIdentity: isConclusive of the latest call, and err of the latest conclusive one.
type identityCheck struct {
	err          error
	isConclusive bool
}

// healthChecker checks nodes with INFO, with at most one check in flight per node. It is safe for concurrent use, and
// implements functions.Health.
type healthChecker struct {
	pool  *redisclient.Pool
	tasks *sync.WaitGroup
	// onRecovery is called when a node's recoveryCount has risen.
	onRecovery func(wasUnresponsive bool)
	addressMap *addressmap.Map
	zones      Zones
	log        *zap.Logger

	mutex sync.Mutex
	nodes map[string]nodeHealth // by node ID
}

func (c *healthChecker) getHealth(id string) nodeHealth {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	return c.nodes[id]
}

// updateHealth applies update to the health of the node id atomically, and returns the previous health.
func (c *healthChecker) updateHealth(id string, update func(*nodeHealth)) (previous nodeHealth) {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	previous, health := c.nodes[id], c.nodes[id]
	update(&health)
	c.nodes[id] = health
	return previous
}

// getRecoveryCount returns the recoveryCount of the node id, or 0 if its last check failed or it is unresponsive.
func (c *healthChecker) getRecoveryCount(id string) int {
	if health := c.getHealth(id); health.err == nil && !health.unresponsive {
		return health.recoveryCount
	}
	return 0
}

func (c *healthChecker) IsHealthy(id string) bool { return c.getRecoveryCount(id) > 0 }

func (c *healthChecker) IsUnresponsive(id string) bool { return c.getHealth(id).unresponsive }

func (c *healthChecker) MarkUnresponsive(id string) {
	c.updateHealth(id, func(h *nodeHealth) { h.unresponsive = true })
}

// checkNodes checks those of nodes that have an address. It waits at most timeout, and not at all for unresponsive or
// failed nodes; later replies are still recorded.
func (c *healthChecker) checkNodes(ctx context.Context, nodes []*redisclient.Node, timeout time.Duration) {
	awaited := map[string]chan struct{}{}
	for _, node := range nodes {
		if node.Address == "" {
			continue
		}
		previous := c.updateHealth(node.ID, func(h *nodeHealth) { h.checking = true })
		if previous.checking {
			continue
		}
		done := make(chan struct{})
		if !previous.unresponsive && !node.Failed {
			awaited[node.ID] = done
		}
		c.tasks.Go(func() {
			defer close(done)
			c.checkNode(ctx, node)
		})
	}
	deadline := time.Now().Add(timeout)
	for id, done := range awaited {
		_ = redisclient.SleepUntilSignal(ctx, time.Until(deadline), done)
		c.updateHealth(id, func(h *nodeHealth) { h.unresponsive = h.unresponsive || h.checking })
	}
}

// checkNode sends INFO to node and records the result. A node that denies INFO counts as healthy.
func (c *healthChecker) checkNode(ctx context.Context, node *redisclient.Node) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	var info redisclient.Info
	known := c.getHealth(node.ID)
	limit, scriptResult, identity := known.outputLimit, known.scripts, known.identity
	err := c.pool.WithClient(ctx, node.Address, node.ServerName, func(client *redis.Client) error {
		pipeline := client.Pipeline()
		infoCommand, configGet := pipeline.Info(ctx, "server", "replication", "persistence", "clients"), limit.queueConfigGet(ctx, pipeline)
		_, err := pipeline.Exec(ctx)
		text := infoCommand.Val()
		if text != "" && redisclient.IsServerError(err) {
			err = nil // it is that of configGet
		}
		if info = redisclient.ParseInfo(text); redisclient.IsDenied(err) {
			err = nil
		}
		if err == nil && (!identity.isConclusive || known.err != nil || known.runID != info.Get("run_id")) {
			var identityErr error
			identity.isConclusive, identityErr = redisclient.CheckIdentity(node, c.addressMap, func() (string, error) { return client.ClusterMyID(ctx).Result() })
			if identity.isConclusive {
				identity.err = identityErr
			}
			err = identity.err
		}
		if err == nil {
			limit = readOutputLimit(ctx, client, configGet, limit)
			scriptResult = scripthealth.CheckNode(ctx, client, info, scriptResult)
		}
		return err
	})
	recovered := false
	previous := c.updateHealth(node.ID, func(h *nodeHealth) {
		if err == nil {
			runID := info.Get("run_id")
			if recovered = h.recoveryCount == 0 || h.err != nil || h.runID != runID; recovered {
				h.recoveryCount++
			}
			h.runID, h.primaryAddress, h.outputLimit, h.scripts = runID, "", limit, scriptResult
			h.zone = info.Get("availability_zone")
			h.hasDiskError = info.Get("rdb_last_bgsave_status") == "err" || info.Get("aof_last_write_status") == "err"
			h.isFull = info.Int("maxclients") > 0 && info.Int("connected_clients")+info.Int("connected_slaves")+info.Int("cluster_connections") >= info.Int("maxclients")
			h.hasRefusedConn = h.hasRefusedConn && h.isFull
			if info.Get("role") == "slave" {
				h.primaryAddress = net.JoinHostPort(info.Get("master_host"), info.Get("master_port"))
			}
		}
		h.err, h.unresponsive, h.checking = err, errors.Is(err, context.DeadlineExceeded), false
		h.identity = identity
	})
	isFirstFailure := previous.recoveryCount == 0 && previous.err == nil && err != nil && !redisclient.IsServerError(err)
	if isFirstFailure && !node.Failed && !errors.Is(err, context.Canceled) || identity.err != nil && previous.identity.err == nil {
		c.log.Warn("cannot reach a node that the cluster announces", zap.Error(err))
	}
	if recovered {
		c.onRecovery(previous.unresponsive)
	}
}

// annotateNodes sets the results of the health checks in each of nodes, and discards the health of all other nodes.
func (c *healthChecker) annotateNodes(nodes []*redisclient.Node) {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	kept := make(map[string]nodeHealth, len(nodes))
	for _, node := range nodes {
		health := c.nodes[node.ID]
		kept[node.ID] = health
		node.RunID, node.Busy, node.HasDiskError = health.runID, redisclient.HasCode(health.err, "BUSY"), health.hasDiskError
		node.HasOutputLimit, node.LogThresholds, node.Scripts = health.outputLimit.isSet, health.outputLimit.logThresholds, health.scripts.State
		node.IsInProxyZone = c.zones.containsNode(node, health.zone)
		node.MappingError, node.Failed = health.identity.err, node.Failed || health.identity.err != nil
	}
	c.nodes = kept
}

// findDemotedOwner returns a primary with slots in shards that has reported being a replica, or nil.
func (c *healthChecker) findDemotedOwner(shards []*redisclient.Shard) *redisclient.Node {
	for _, shard := range shards {
		if len(shard.Slots) > 0 && c.IsHealthy(shard.Primary.ID) && c.getHealth(shard.Primary.ID).primaryAddress != "" {
			return shard.Primary
		}
	}
	return nil
}

// regroupDemotedPrimaries moves each primary without slots that reports being a replica into its own primary's shard.
// After a failover, other nodes list the old primary as an empty shard until gossip updates them, and its keys would be
// counted twice.
func (c *healthChecker) regroupDemotedPrimaries(shards []*redisclient.Shard) (kept []*redisclient.Shard) {
	for _, shard := range shards {
		primaryAddress := c.getHealth(shard.Primary.ID).primaryAddress
		i := slices.IndexFunc(kept, func(s *redisclient.Shard) bool { return s.Primary.HasAddress(primaryAddress) })
		if len(shard.Slots) > 0 || primaryAddress == "" || i < 0 {
			kept = append(kept, shard)
		} else {
			kept[i].Replicas = append(kept[i].Replicas, redisclient.ListNodes(shard)...)
		}
	}
	return kept
}
