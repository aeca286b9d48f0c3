package localcluster

import (
	"context"
	"fmt"
	"time"
)

// failoverRetryInterval is just over the five seconds after which a server abandons a planned failover, as it does when
// the shard held an election too recently.
const failoverRetryInterval = 5200 * time.Millisecond

// Failover transfers the slots of primary to one of its replicas without losing a write, waits for the cluster to
// converge, and returns the new primary.
func (c *Cluster) Failover(ctx context.Context, primary *Node) (*Node, error) {
	replica, err := c.FindReplica(ctx, primary)
	if err != nil {
		return nil, err
	}
	return replica, c.Promote(ctx, replica)
}

// Promote is Failover to a chosen replica.
func (c *Cluster) Promote(ctx context.Context, replica *Node) error {
	var requestTime time.Time
	err := waitUntil(ctx, "a planned failover", func() error {
		pending := replica.checkInfoField(ctx, "role", "master")
		if pending != nil && time.Since(requestTime) > failoverRetryInterval {
			if err := replica.runCommand(ctx, "CLUSTER", "FAILOVER"); err != nil {
				return err
			}
			requestTime = time.Now()
		}
		return pending
	})
	if err != nil {
		return err
	}
	return c.WaitForConvergence(ctx)
}

// AwaitReplication waits until every running replica has reached the replication offset that its primary had at the
// time of the call.
func (c *Cluster) AwaitReplication(ctx context.Context) error {
	primaries, err := c.Primaries(ctx)
	if err != nil {
		return err
	}
	for _, primary := range primaries {
		written, err := primary.getReplicationOffset(ctx)
		if err != nil {
			return err
		}
		replicas, err := c.Replicas(ctx, primary)
		if err != nil {
			return err
		}
		for _, replica := range replicas {
			if err := replica.waitForOffset(ctx, written); err != nil {
				return err
			}
		}
	}
	return nil
}

func (n *Node) waitForOffset(ctx context.Context, minOffset int64) error {
	return waitUntil(ctx, "replication", func() error {
		offset, err := n.getReplicationOffset(ctx)
		if err == nil && offset < minOffset {
			return fmt.Errorf("%s is at offset %d of %d", n, offset, minOffset)
		}
		return err
	})
}

func (n *Node) getReplicationOffset(ctx context.Context) (offset int64, err error) {
	info, err := n.Info(ctx, "replication")
	if err == nil {
		_, err = fmt.Sscan(info["master_repl_offset"], &offset)
	}
	return offset, err
}
