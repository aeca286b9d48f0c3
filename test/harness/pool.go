package harness

import (
	"context"
	"errors"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
)

// clusterShape is the number of a cluster's primaries, and of the replicas of each.
type clusterShape struct{ primaryCount, replicaCount int }

// clusterPool has the clusters that no test is using. Its zero value is empty.
type clusterPool struct {
	mutex       sync.Mutex
	idleByShape map[clusterShape][]*localcluster.Cluster
}

var pooledClusters clusterPool

// AcquirePooledCluster is AcquireSharedCluster for parallel tests: it starts another cluster if all of that shape are in use.
// replicaCount is the number of replicas of each primary. The test must not change the topology, the settings or the default user.
func AcquirePooledCluster(t testing.TB, primaryCount, replicaCount int) *Cluster {
	t.Helper()
	requireMainRunning(t)
	shape := clusterShape{primaryCount, replicaCount}
	c := &Cluster{Cluster: pooledClusters.takeIdle(shape), t: t}
	isReused := c.Cluster != nil
	if !isReused {
		var err error
		// The long timeout keeps a loaded machine from causing a failover.
		c.Cluster, err = localcluster.Start(context.Background(), localcluster.Options{Primaries: primaryCount, Replicas: replicaCount, NodeTimeout: time.Minute})
		require.NoError(t, err)
	}
	t.Cleanup(func() {
		if t.Failed() { // Reset may not undo what it has left
			require.NoError(t, c.Close())
		} else {
			pooledClusters.storeIdle(shape, c.Cluster)
		}
	})
	if isReused {
		c.Reset()
	}
	return c
}

// takeIdle removes and returns a cluster of shape, or nil.
func (p *clusterPool) takeIdle(shape clusterShape) (cluster *localcluster.Cluster) {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	if idle := p.idleByShape[shape]; len(idle) > 0 {
		cluster, p.idleByShape[shape] = idle[0], idle[1:]
	}
	return cluster
}

func (p *clusterPool) storeIdle(shape clusterShape, cluster *localcluster.Cluster) {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	if p.idleByShape == nil {
		p.idleByShape = map[clusterShape][]*localcluster.Cluster{}
	}
	p.idleByShape[shape] = append(p.idleByShape[shape], cluster)
}

// closeIdle closes all clusters, once the tests have ended.
func (p *clusterPool) closeIdle() (err error) {
	for _, clusters := range p.idleByShape {
		for _, cluster := range clusters {
			err = errors.Join(err, cluster.Close())
		}
	}
	return err
}
