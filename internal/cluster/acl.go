package cluster

import (
	"github.com/slotwise/slotwise/internal/cluster/acldrift"
	"github.com/slotwise/slotwise/internal/redisclient"
)

// NewACLMonitor returns a monitor of the cluster's ACL users that shares the control plane's connections. The caller runs it.
func (p *ControlPlane) NewACLMonitor() *acldrift.Monitor {
	return &acldrift.Monitor{Pool: p.pool, Log: p.log, GetNodes: func() []*redisclient.Node {
		if topology := p.Topology(); topology != nil {
			return redisclient.ListNodes(topology.Shards...)
		}
		return nil
	}}
}
