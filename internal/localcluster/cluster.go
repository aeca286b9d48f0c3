package localcluster

import (
	"context"
	"errors"
	"slices"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/slotwise/slotwise/slots"
)

// Cluster is a set of nodes in cluster mode. Queries may run at any time; operations that change the topology should
// run one at a time.
type Cluster struct {
	options Options

	mutex sync.Mutex
	nodes []*Node
}

// Start starts a cluster whose primaries share the slots in equal, ascending ranges, and returns once it has converged.
// That takes a little over the two seconds for which a new primary refuses to serve. The caller must Close it.
func Start(ctx context.Context, options Options) (*Cluster, error) {
	c := &Cluster{options: options.withDefaults()}
	if err := c.formCluster(ctx); err != nil {
		return nil, errors.Join(err, c.Close())
	}
	return c, nil
}

// formCluster starts the nodes, assigns the slots and joins the nodes into one cluster.
func (c *Cluster) formCluster(ctx context.Context) error {
	count := c.options.Primaries
	nodes, err := c.startNodes(ctx, count*(1+c.options.Replicas))
	if err != nil {
		return err
	}
	for i, node := range nodes {
		// Distinct epochs spare the nodes a round of collision resolution.
		if err := node.runCommand(ctx, "CLUSTER", "SET-CONFIG-EPOCH", strconv.Itoa(len(nodes)-i)); err != nil {
			return err
		}
	}
	for i, node := range nodes[:count] {
		first, last := i*slots.Count/count, (i+1)*slots.Count/count-1
		if err := node.runCommand(ctx, "CLUSTER", "ADDSLOTSRANGE", strconv.Itoa(first), strconv.Itoa(last)); err != nil {
			return err
		}
	}
	return c.joinNodes(ctx, nodes[:count], nodes[count:])
}

// AddShard adds a primary that owns no slots, with that many replicas. It joins by bare CLUSTER MEET, so it is given no
// scripts or functions.
func (c *Cluster) AddShard(ctx context.Context, replicas int) (*Node, error) {
	nodes, err := c.startNodes(ctx, 1+replicas)
	if err != nil {
		return nil, err
	}
	return nodes[0], c.joinNodes(ctx, nodes[:1], nodes[1:])
}

// startNodes starts count servers concurrently. Those that start belong to the cluster even if others fail, so that
// Close finds them.
func (c *Cluster) startNodes(ctx context.Context, count int) ([]*Node, error) {
	nodes := make([]*Node, count)
	var group errgroup.Group
	for i := range nodes {
		group.Go(func() (err error) {
			nodes[i], err = startNode(ctx, c.options, true)
			return err
		})
	}
	err := group.Wait()
	nodes = slices.DeleteFunc(nodes, func(n *Node) bool { return n == nil })
	c.mutex.Lock()
	defer c.mutex.Unlock()
	c.nodes = append(c.nodes, nodes...)
	return nodes, err
}

// joinNodes adds new nodes to the cluster, assigns replicas to primaries round-robin, and waits for convergence.
func (c *Cluster) joinNodes(ctx context.Context, primaries, replicas []*Node) error {
	if err := c.sendMeets(ctx, slices.Concat(primaries, replicas)...); err != nil {
		return err
	}
	for i, replica := range replicas {
		err := waitUntil(ctx, "a replica to know its primary", func() error {
			return replica.runCommand(ctx, "CLUSTER", "REPLICATE", primaries[i%len(primaries)].ID())
		})
		if err != nil {
			return err
		}
	}
	// A replica is listed as loading until other nodes learn of a replication offset above zero. FLUSHALL is replicated
	// even when it changes nothing.
	for i, replica := range replicas {
		err := waitUntil(ctx, "a replica's first sync", func() error {
			return replica.checkInfoField(ctx, "master_link_status", "up")
		})
		if err != nil {
			return err
		}
		if err := primaries[i%len(primaries)].runCommand(ctx, "FLUSHALL"); err != nil {
			return err
		}
		if err := replica.waitForOffset(ctx, 1); err != nil {
			return err
		}
	}
	if err := c.sendMeets(ctx, replicas...); err != nil {
		return err
	}
	return c.WaitForConvergence(ctx)
}

// sendMeets makes each of nodes MEET every other running node. Between nodes that already know each other, this
// propagates state without waiting for gossip. It also drops their bus links briefly, which would lose the votes of an
// election.
func (c *Cluster) sendMeets(ctx context.Context, nodes ...*Node) error {
	for _, node := range nodes {
		for _, other := range c.listRunningNodes() {
			if other == node {
				continue
			}
			if err := node.runCommand(ctx, "CLUSTER", "MEET", c.options.Host, strconv.Itoa(other.Port())); err != nil {
				return err
			}
		}
	}
	return nil
}

// Close kills every server and removes its files. It may be called again.
func (c *Cluster) Close() error {
	var errs []error
	for _, node := range c.Nodes() {
		errs = append(errs, node.Close())
	}
	return errors.Join(errs...)
}

// Nodes returns every node, running or not: first the original primaries in slot order, then their replicas, then added
// nodes.
func (c *Cluster) Nodes() []*Node {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	return slices.Clone(c.nodes)
}

func (c *Cluster) listRunningNodes() []*Node {
	return slices.DeleteFunc(c.Nodes(), func(n *Node) bool { return !n.Running() })
}

// Addresses returns the announced address of every node.
func (c *Cluster) Addresses() []string {
	var addresses []string
	for _, node := range c.Nodes() {
		addresses = append(addresses, node.AnnouncedAddress())
	}
	return addresses
}

// Seeds returns the addresses as one comma-separated value for --cluster.
func (c *Cluster) Seeds() string { return strings.Join(c.Addresses(), ",") }

// Version returns the kind and version of the servers.
func (c *Cluster) Version() Version { return c.Nodes()[0].Version() }

// RunOnAllNodes runs a command on every running node, replicas included.
func (c *Cluster) RunOnAllNodes(ctx context.Context, command ...string) error {
	return runOnNodes(ctx, c.listRunningNodes(), command...)
}

// RunOnPrimaries runs a command on every running primary.
func (c *Cluster) RunOnPrimaries(ctx context.Context, command ...string) error {
	primaries, err := c.Primaries(ctx)
	if err != nil {
		return err
	}
	return runOnNodes(ctx, primaries, command...)
}

func runOnNodes(ctx context.Context, nodes []*Node, command ...string) error {
	var errs []error
	for _, node := range nodes {
		errs = append(errs, node.runCommand(ctx, command...))
	}
	return errors.Join(errs...)
}
