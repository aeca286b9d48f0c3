package pubsub

import (
	"math/rand/v2"

	"github.com/slotwise/slotwise/proxy/acl"
	"github.com/slotwise/slotwise/proxy/routing"
	"github.com/slotwise/slotwise/slots"
)

// maxRetainedConns bounds the connections on which a topic stays subscribed during a switchover, so that the
// previous node still counts its subscribers for the proxies that have not noticed the change.
const maxRetainedConns = 128

// pool has the subscriptions and connections of one user.
type pool struct {
	broker *Broker
	user   acl.Identity
	// id distinguishes the pool's markers from those of all other pools and proxies.
	id     uint64
	topics [kindCount]map[string]*topic
	routes map[slots.Slot]*route
	conns  map[*routing.Node][]*subscriptionConn
	// failovers is keyed by the demoted node.
	failovers map[*routing.Node]*eventFailover
}

func newPool(b *Broker, user acl.Identity) *pool {
	return &pool{
		broker: b, user: user, id: rand.Uint64(), topics: [kindCount]map[string]*topic{{}, {}, {}},
		routes: map[slots.Slot]*route{}, conns: map[*routing.Node][]*subscriptionConn{}, failovers: map[*routing.Node]*eventFailover{},
	}
}

// getSlot returns the slot whose owner has the subscribers of name.
func getSlot(kind Kind, name string) slots.Slot {
	if kind == ShardChannel {
		return slots.Of([]byte(name))
	}
	return routing.PubSubSlot
}

// getTopic returns the topic with the given kind and name, which it creates if there is none.
func (p *pool) getTopic(kind Kind, name string) *topic {
	if t := p.topics[kind][name]; t != nil {
		return t
	}
	slot := getSlot(kind, name)
	if p.routes[slot] == nil {
		p.routes[slot] = &route{pool: p, slot: slot, source: p.broker.Routing.GetOwner(slot), topics: set[*topic]{}}
	}
	t := newTopic(p.routes[slot], kind, name)
	p.topics[kind][name], t.route.topics[t] = t, struct{}{}
	return t
}

// removeIfUnused forgets a topic that has no subscriptions and is on no connection.
func (p *pool) removeIfUnused(t *topic) {
	if len(t.subscriptions) > 0 || t.entryCount > 0 || p.topics[t.kind][t.name] != t {
		return
	}
	delete(p.topics[t.kind], t.name)
	if delete(t.route.topics, t); len(t.route.topics) == 0 {
		delete(p.routes, t.route.slot)
	}
}

// getConn returns the connection to n with the given index, which it creates if necessary. It is dialed once it has a topic.
func (p *pool) getConn(n *routing.Node, index int) *subscriptionConn {
	for len(p.conns[n]) <= index {
		p.conns[n] = append(p.conns[n], newSubscriptionConn(p, n, len(p.conns[n])))
	}
	return p.conns[n][index]
}

// findConn is getConn for a connection that exists, and otherwise returns nil. n may be nil.
func (p *pool) findConn(n *routing.Node, index int) *subscriptionConn {
	if index < len(p.conns[n]) {
		return p.conns[n][index]
	}
	return nil
}

// assignTopic requests t on exactly the connections that need it.
func (p *pool) assignTopic(t *topic) {
	connCounts := map[*routing.Node]int{}
	if t.needsEvents() {
		for _, n := range p.broker.Routing.Primaries {
			connCounts[n] = 1
		}
		for n := range p.failovers {
			connCounts[n] = 1
		}
	}
	if count := max(t.clientCount, 1); t.getActiveCount() > 0 {
		connCounts[t.route.source] = min(count, maxRetainedConns)
		connCounts[t.route.getOwner()] = count
		delete(connCounts, nil)
	}
	for n, previousCount := range t.connCounts {
		for index := connCounts[n]; index < previousCount; index++ {
			p.conns[n][index].setRequested(t, false)
		}
	}
	for n, count := range connCounts {
		for index := t.connCounts[n]; index < count; index++ {
			p.getConn(n, index).setRequested(t, true)
		}
	}
	t.connCounts = connCounts
	p.removeIfUnused(t)
}

func (p *pool) markRoutesStale() {
	for _, r := range p.routes {
		r.markStale()
	}
}

// removeUnusedConns closes the connections that have no topic, and reports whether the pool is then empty.
func (p *pool) removeUnusedConns() (isEmpty bool) {
	for n, conns := range p.conns {
		usedCount := 0
		for index, c := range conns {
			if len(c.entries) > 0 || len(c.queue.events) > 0 || c.failover != nil {
				usedCount = index + 1
			} else if c.conn != nil {
				c.conn.Close()
			}
		}
		clear(conns[usedCount:])
		if p.conns[n] = conns[:usedCount]; usedCount == 0 {
			delete(p.conns, n)
		}
	}
	return len(p.conns)+len(p.routes) == 0
}
