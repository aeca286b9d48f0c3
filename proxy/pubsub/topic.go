package pubsub

import (
	"iter"
	"strings"

	"go.uber.org/zap"

	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/internal/scripts"
	"github.com/slotwise/slotwise/proxy/routing"
	"github.com/slotwise/slotwise/slots"
)

// role says why a subscription exists. All but roleClient are auxiliary: they belong to a client's subscription.
type role uint8

const (
	// roleClient is a name that a client has subscribed to.
	roleClient role = iota
	// roleEventSource receives those keyspace events of its parent whose stored form the parent's own name does not match.
	roleEventSource
	// roleMigrationEvents receives the events by which the eventFilter recognizes a slot migration.
	roleMigrationEvents
	// roleMarker makes a pattern visible to other proxies; see counts.go.
	roleMarker
	// roleRelay receives the messages that scripts publish to its parent, a shard channel, from another slot; see relay.go.
	roleRelay
)

// subscription is one reference to a topic.
type subscription struct {
	subscriber *Subscriber
	topic      *topic
	role       role
	parent     *subscription
	auxiliary  []*subscription
	// connIndex is the index of the connection on which the node counts and authorizes the subscription.
	connIndex int
	// startSequence is the value of Broker.sequence when the subscription was added.
	startSequence uint64
	// failure is the error reply with which a node has rejected a pending subscription.
	failure []byte
	// isUnannounced: the client has not been sent the confirmation yet. isLeaving: nodes are to stop counting the
	// subscription, which still delivers the messages that they have counted.
	isUnannounced, isLeaving bool
}

// topic is a channel, pattern or shard channel in a pool.
type topic struct {
	route *route
	kind  Kind
	name  string
	// matchesStoredEvents: a node sends the topic all keyspace events that its name matches in client form, and there can be some.
	// Those that emulatedSource delivers are excepted.
	matchesStoredEvents bool
	emulatedSource      emulatedSource

	// pending are the subscriptions that their subscriber has not seen confirmed yet.
	subscriptions, pending set[*subscription]
	// clientCount counts the subscriptions with roleClient, except the leavingCount that are leaving.
	// eventSubscriptionCount counts those that need events from every shard.
	clientCount, leavingCount, eventSubscriptionCount int
	// dependents has the parents of the subscriptions with roleEventSource, by kind and name.
	dependents [ShardChannel]map[string]set[*subscription]

	// startedIn is the switchover, if any, during which the topic got its first subscription. The two nodes' messages
	// then begin at different points, so only the target's are delivered.
	startedIn *switchover

	// shardSource is used only for a shard channel.
	shardSource shardSource

	// connCounts says on how many of each node's connections the topic is requested. entryCount counts its connEntry values.
	connCounts map[*routing.Node]int
	entryCount int
}

func newTopic(r *route, kind Kind, name string) *topic {
	mapping := r.pool.broker.KeyMapper.GetMapping()
	t := &topic{
		route: r, kind: kind, name: name, subscriptions: set[*subscription]{}, pending: set[*subscription]{},
		matchesStoredEvents: mayMatchEvents(kind, name) && isUnaffectedByMapping(mapping, kind, name),
	}
	if t.matchesStoredEvents && mapping.Namespace() == "" {
		t.emulatedSource = chooseEmulatedSource(kind, name)
	}
	return t
}

func (t *topic) needsEvents() bool { return t.eventSubscriptionCount > 0 }

func (t *topic) getEstablishedCount() int { return t.getActiveCount() - len(t.pending) }

// getActiveCount returns the number of subscriptions that are not leaving.
func (t *topic) getActiveCount() int { return len(t.subscriptions) - t.leavingCount }

// addSubscription adds a pending subscription. parent is nil for roleClient.
func (t *topic) addSubscription(subscriber *Subscriber, role role, parent *subscription) *subscription {
	p := t.route.pool
	s := &subscription{subscriber: subscriber, topic: t, role: role, parent: parent, startSequence: p.broker.sequence}
	if role == roleClient {
		s.connIndex = t.clientCount
	} else {
		parent.auxiliary = append(parent.auxiliary, s)
	}
	if role == roleEventSource {
		kind, name := parent.topic.kind, parent.topic.name
		if t.dependents[kind] == nil {
			t.dependents[kind] = map[string]set[*subscription]{}
		}
		if t.dependents[kind][name] == nil {
			t.dependents[kind][name] = set[*subscription]{}
		}
		t.dependents[kind][name][parent] = struct{}{}
	}
	if len(t.subscriptions) == 0 {
		t.startedIn = t.route.switchover
	}
	t.subscriptions[s], t.pending[s] = struct{}{}, struct{}{}
	s.updateCounts(1)
	p.assignTopic(t)
	p.broker.scheduleRun()
	return s
}

// isRemoved reports whether removeFromTopic has been called.
func (s *subscription) isRemoved() bool {
	_, found := s.topic.subscriptions[s]
	return !found
}

// startLeaving has the nodes stop counting an established subscription with roleClient.
func (s *subscription) startLeaving() {
	t := s.topic
	s.isLeaving, t.clientCount, t.leavingCount = true, t.clientCount-1, t.leavingCount+1
	t.route.pool.assignTopic(t)
}

// hasChangedOnSource reports whether the delivering node has run the command that adds or ends the subscription, or needs none to add it.
func (s *subscription) hasChangedOnSource() bool {
	entry := s.topic.findSourceEntry()
	return s.isLeaving != (entry != nil && entry.isConfirmed)
}

// findSourceEntry returns the topic's entry on the connection that delivers its published messages, or nil.
func (t *topic) findSourceEntry() *connEntry {
	if c := t.route.pool.findConn(t.route.source, 0); c != nil {
		return c.entries[t]
	}
	return nil
}

// removeFromTopic ends the subscription and its auxiliary ones. It is idempotent.
func (s *subscription) removeFromTopic() {
	if s.isRemoved() {
		return
	}
	t := s.topic
	for _, auxiliary := range s.auxiliary {
		auxiliary.removeFromTopic()
	}
	if s.role == roleEventSource {
		byName, name := t.dependents[s.parent.topic.kind], s.parent.topic.name
		if delete(byName[name], s.parent); len(byName[name]) == 0 {
			delete(byName, name)
		}
	}
	delete(t.subscriptions, s)
	delete(t.pending, s)
	s.updateCounts(-1)
	t.route.pool.assignTopic(t)
}

func (s *subscription) updateCounts(change int) {
	if s.isLeaving {
		s.topic.leavingCount += change
	} else if s.role == roleClient {
		s.topic.clientCount += change
	}
	if s.role == roleClient && s.topic.matchesStoredEvents || s.role == roleEventSource || s.role == roleMigrationEvents {
		s.topic.eventSubscriptionCount += change
	}
}

// getConnIndex returns connIndex, or the highest index in use if earlier subscriptions have been removed.
func (s *subscription) getConnIndex() int { return min(s.connIndex, max(s.topic.clientCount-1, 0)) }

// iterateDeliveringConns yields the first connection to each node on which the topic is requested.
func (t *topic) iterateDeliveringConns() iter.Seq[*subscriptionConn] {
	return func(yield func(*subscriptionConn) bool) {
		for n := range t.connCounts {
			if !yield(t.route.pool.conns[n][0]) {
				return
			}
		}
	}
}

// findUnconfirmed returns a connection that must confirm the topic before it delivers everything. conn is nil if there is
// none, and also if isFound is set because the slot has no owner.
func (t *topic) findUnconfirmed() (conn *subscriptionConn, isFound bool) {
	for c := range t.iterateDeliveringConns() {
		if !c.isConfirmed(t) {
			return c, true
		}
	}
	return nil, t.connCounts[t.route.getOwner()] == 0
}

// findUnconfirmed is topic.findUnconfirmed, including the connection that counts the subscription.
func (s *subscription) findUnconfirmed() (conn *subscriptionConn, isFound bool) {
	t := s.topic
	if conn, isFound = t.findUnconfirmed(); isFound {
		return conn, true
	}
	conn = t.route.pool.findConn(t.route.getOwner(), s.getConnIndex())
	return conn, conn == nil || !conn.isConfirmed(t)
}

// handleFailure handles the error reply with which the connection at connIndex could not subscribe to the topic.
func (t *topic) handleFailure(connIndex int, failure []byte) {
	hasPending := false
	for s := range t.pending {
		if connIndex == 0 || s.getConnIndex() == connIndex {
			s.failure, hasPending = failure, true
		}
	}
	// The subscription for which the command was sent may have been removed, or have moved to a lower index.
	isForNewSubscription := connIndex > 0 && (hasPending || connIndex >= t.getEstablishedCount())
	if isForNewSubscription || !isDenial(failure) {
		return
	}
	for s := range t.subscriptions {
		switch _, isPending := t.pending[s]; {
		case isPending:
		case s.role == roleClient || s.role == roleEventSource:
			// Closing the connection is the only way to tell a client that it is no longer subscribed.
			t.route.pool.broker.Log.Warn("closing a subscriber that cannot be subscribed again", zap.ByteString("cause", resp.Text(failure)))
			s.subscriber.client.Close()
		default:
			s.removeFromTopic()
		}
	}
}

// deliverMessage passes push, which was received with the given sequence number, to the topic's clients.
func (t *topic) deliverMessage(push []byte, sequence uint64) {
	if t.kind == Channel && strings.HasPrefix(t.name, scripts.RelayChannelPrefix) {
		t.deliverRelayed(push, sequence)
	}
	t.route.pool.broker.deliverToClients(t.subscriptions, push, sequence)
}

// deliverToClients passes push to each client's subscription in subscriptions that is older than the sequence number.
func (b *Broker) deliverToClients(subscriptions set[*subscription], push []byte, sequence uint64) {
	b.message = message{frame: push}
	for s := range subscriptions {
		if s.role == roleClient && sequence > s.startSequence {
			s.subscriber.deliverMessage(s, &b.message)
		}
	}
	b.message = message{}
}

// deliverEvent passes the keyspace event stored, whose client form is channel and payload, to the topic's clients and
// dependents that it matches, if their name contains requiredText.
func (t *topic) deliverEvent(stored *keyspaceEvent, channel, payload []byte, requiredText string, sequence uint64) {
	isMatch := func(kind Kind, name string) bool {
		return matchesChannel(kind, name, channel) && strings.Contains(name, requiredText)
	}
	if !t.usesAuxiliarySource(stored) && t.clientCount+t.leavingCount > 0 && isMatch(t.kind, t.name) {
		t.deliverMessage(formatMessage(t.kind, t.name, channel, payload), sequence)
	}
	needsEvent := func(dependents set[*subscription]) bool {
		for dependent := range dependents { // they have the same name, and so the same sources
			return dependent.topic.usesAuxiliarySource(stored)
		}
		return false
	}
	b := t.route.pool.broker
	if dependents := t.dependents[Channel][string(channel)]; needsEvent(dependents) && isMatch(Channel, string(channel)) {
		b.deliverToClients(dependents, formatMessage(Channel, string(channel), channel, payload), sequence)
	}
	for pattern, dependents := range t.dependents[Pattern] {
		if isMatch(Pattern, pattern) && needsEvent(dependents) {
			b.deliverToClients(dependents, formatMessage(Pattern, pattern, channel, payload), sequence)
		}
	}
}

// matchesChannel reports whether a subscription to the channel or pattern name receives messages on channel.
func matchesChannel(kind Kind, name string, channel []byte) bool {
	return kind == Pattern && slots.Glob([]byte(name), channel) || kind == Channel && name == string(channel)
}

// formatMessage returns the frame in which a subscription to the channel or pattern name receives a message.
func formatMessage(kind Kind, name string, channel, payload []byte) []byte {
	if kind == Pattern {
		return resp.AppendArgs(nil, [][]byte{[]byte("pmessage"), []byte(name), channel, payload})
	}
	return resp.AppendArgs(nil, [][]byte{[]byte("message"), channel, payload})
}
