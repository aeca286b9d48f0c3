package cluster

import (
	"github.com/slotwise/slotwise/internal/recordstore"
	"github.com/slotwise/slotwise/internal/redisclient"
)

// NewRecordPoller returns a poller that follows the control plane's topology, and polls after each change to it. config
// supplies Credentials and TLS. The caller adds the watches before it runs the control plane, and runs the poller.
func (p *ControlPlane) NewRecordPoller(config redisclient.Config) *recordstore.Poller {
	poller := recordstore.NewPoller(config, func() []*redisclient.Shard {
		if topology := p.Topology(); topology != nil {
			return topology.Shards
		}
		return nil
	})
	var version uint64
	p.Subscribe(func(topology *Topology) {
		if topology.Version != version {
			version = topology.Version
			poller.RequestPolls()
		}
	})
	return poller
}
