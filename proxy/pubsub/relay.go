package pubsub

import (
	"bytes"
	"time"

	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/internal/scripts"
	"github.com/slotwise/slotwise/proxy/task"
)

// A node rejects a script's SPUBLISH to a channel outside the script's slot. Under a key mapping, the wrapped code then
// publishes on the shard channel's relay channel, an ordinary channel that the cluster bus carries to the first shard.

// relayTimeout bounds how long an SSUBSCRIBE waits for the first shard.
const relayTimeout = time.Second

// awaitRelay is awaitConfirmation for a subscription with roleRelay. A shard channel must not depend on the first shard,
// so it fails only on a denial. At deadline it returns nil, and the subscription is made when that node responds.
func (s *subscription) awaitRelay(t *task.Task, deadline time.Duration) (denial []byte) {
	if !t.Routing.IsUnreachable(s.topic.route.getOwner()) {
		defer t.RestartTimeout(t.ArrivedAt)
		t.RestartTimeout(min(deadline, t.GetDeadline()) - t.Routing.WaitTimeout)
		if failure := s.awaitConfirmation(t); isDenial(failure) {
			return failure
		}
	}
	delete(s.topic.pending, s)
	return nil
}

// isRelayChannel reports whether channel carries the messages of a shard channel.
func isRelayChannel(channel []byte) bool {
	return bytes.HasPrefix(channel, []byte(scripts.RelayChannelPrefix))
}

// needsRelay reports whether scripts may relay messages: this proxy has a key mapping, or another may have one.
func (b *Broker) needsRelay() bool {
	record := b.KeyMapper.GetRecord()
	return b.KeyMapper.RenamesKeys() || record != nil && record.Stored || b.Backend.HasNamespaces()
}

// deliverRelayed passes push, a message on the relay channel t, to the subscribers of its shard channel.
func (t *topic) deliverRelayed(push []byte, sequence uint64) {
	parents := set[*subscription]{}
	for s := range t.subscriptions {
		if s.role == roleRelay {
			parents[s.parent] = struct{}{}
		}
	}
	args := [][]byte{[]byte("smessage"), []byte(t.name[len(scripts.RelayChannelPrefix):]), resp.Text(resp.Elements(push)[2])}
	t.route.pool.broker.deliverToClients(parents, resp.AppendArgs(nil, args), sequence)
}
