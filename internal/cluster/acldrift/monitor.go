package acldrift

import (
	"context"
	"reflect"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/slotwise/slotwise/internal/redisclient"
)

const (
	// The time between two comparisons is intervalPerNode for each node, so that their cost does not grow with the cluster.
	intervalPerNode, minInterval = time.Second, 5 * time.Second
	// maxInterval also keeps a control user without +acl|list from filling the nodes' ACL log.
	maxInterval = time.Minute
	// startDelay leaves the pool's connections to the rest of the start-up.
	startDelay = time.Second
)

// Monitor compares the nodes' users periodically, and logs new drift. It is safe for concurrent use.
type Monitor struct {
	Pool *redisclient.Pool
	// GetNodes returns the nodes of the cluster, or none while they are unknown.
	GetNodes func() []*redisclient.Node
	Log      *zap.Logger

	latest atomic.Pointer[Report]
}

// GetReport returns the latest comparison, which is empty before the first.
func (m *Monitor) GetReport() Report {
	if report := m.latest.Load(); report != nil {
		return *report
	}
	return Report{}
}

// Run compares the users until ctx ends.
func (m *Monitor) Run(ctx context.Context) {
	for interval := startDelay; redisclient.Sleep(ctx, redisclient.ApplyJitter(interval)) == nil; {
		nodes := m.GetNodes()
		if len(nodes) == 0 {
			continue
		}
		previous, report := m.GetReport(), ReadReport(ctx, m.Pool, nodes)
		m.latest.Store(&report)
		if len(report.Drift) > 0 && !reflect.DeepEqual(report.Drift, previous.Drift) {
			m.Log.Warn("ACL users differ between nodes", zap.Int("users", len(report.Drift)), zap.Stringer("first", report.Drift[0]))
		}
		if report.IsDenied && !previous.IsDenied {
			m.Log.Warn("cannot compare the nodes' ACL users; grant the control user +acl|list +acl|getuser")
		}
		if interval = min(max(time.Duration(len(nodes))*intervalPerNode, minInterval), maxInterval); report.IsDenied {
			interval = maxInterval
		}
	}
}
