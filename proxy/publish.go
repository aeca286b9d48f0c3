package proxy

import (
	"bytes"

	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/acl"
	"github.com/slotwise/slotwise/proxy/pubsub"
	"github.com/slotwise/slotwise/proxy/routing"
	"github.com/slotwise/slotwise/proxy/task"
)

// This file keeps publishes from overtaking or missing their subscribers, and gives them the counts of one server.

// delayPublish parks the queue until pubsub.PublishDelay after its slot has changed owner, and reports whether it has.
func (q *slotQueue) delayPublish() (isDelayed bool) {
	w := q.client.worker
	_, changedAt, isRecent := w.routing.GetOwnerChange(q.slot)
	if isDelayed = isRecent && w.now < changedAt+pubsub.PublishDelay; isDelayed {
		q.parkUntil(changedAt + pubsub.PublishDelay)
	}
	return isDelayed
}

// checkShardPublishGuard decides whether the publish r is an SPUBLISH that can carry the guard on conn. A demoted
// primary has dropped its subscribers, and yet it accepts an SPUBLISH without a guard.
func (q *slotQueue) checkShardPublishGuard(r *request, conn *backendConn) acl.Decision {
	if q.slot >= routing.PubSubSlot || len(conn.node.Replicas) == 0 || r.attemptCount > 0 {
		return acl.Denied
	}
	permissions := r.session.account.permissions
	switch allKeys, multi := permissions.Check(acl.AllKeys), permissions.Check(acl.Multi); {
	case allKeys == acl.Allowed && q.mayUseOrderGuard(r):
		return acl.Allowed
	case allKeys == acl.Unknown, allKeys == acl.Allowed && multi == acl.Unknown:
		return acl.Unknown
	}
	return acl.Denied
}

// dispatchPublish forwards a PUBLISH, unless it is for a channel of keyspace events.
func (c *client) dispatchPublish(command parsedCommand) (isConsumed bool) {
	if len(command.Frame) > maxSharedFrame || !pubsub.IsEventChannel(command.Args[1]) {
		return c.forwardCommand(command)
	}
	return c.serveInTask(command, func(c *client, t *task.Task) []byte { return c.worker.pubSub.ServeEventPublish(t) })
}

func (c *client) serveNumPat(t *task.Task) []byte { return c.worker.pubSub.ServeNumPat(t) }

func (c *client) serveChannels(t *task.Task) []byte { return c.worker.pubSub.ServeChannels(t) }

// subscriberQueries has the results of a transaction's commands that count or list subscribers. The transaction still
// runs those commands, so that it publishes atomically, but its node may not be the one that has the subscribers.
type subscriberQueries struct {
	// results has an element for each such command, which is nil if the node's own result is to be used.
	results [][]byte
	// isDue: there is such a command, and fetchResults has not been called. isContextDue is the same for calls that need a context.
	isDue, isContextDue bool
	// errorText, if set, rejects the transaction, because a call cannot get its context.
	errorText string
	// eventChannels has the client's channel of each queued PUBLISH to an event channel.
	eventChannels [][]byte
}

func isSubscriberQuery(command *commands.Command) bool {
	switch command.Name {
	case "publish", "pubsub|numsub", "pubsub|numpat", "pubsub|channels":
		return true
	}
	return false
}

// recordRequest must be called for each command before it is queued. It converts a PUBLISH to an event channel to the stored
// form, in which subscribers receive events.
func (s *subscriberQueries) recordRequest(r *request) {
	s.isDue, s.isContextDue = s.isDue || isSubscriberQuery(r.command), s.isContextDue || r.script.contextRequest != nil
	if r.command.Name != "publish" {
		return
	}
	if args := resp.Elements(r.frame); pubsub.IsEventChannel(resp.Text(args[1])) {
		s.eventChannels = append(s.eventChannels, bytes.Clone(resp.Text(args[1])))
		if frame := r.client.worker.pubSub.FormatStoredPublish(resp.Text(args[1]), resp.Text(args[2])); frame != nil {
			r.frame = frame
		}
	}
}

// fetchResults reports whether the open transaction of c is ready to be sent. If not, it suspends c while it gets the results.
// That precedes the transaction, since a subscriber may leave as soon as it has received the message.
func (s *subscriberQueries) fetchResults(c *client) (isReady bool) {
	w, tx, session := c.worker, c.transaction, c.session
	if s.isContextDue {
		s.isContextDue = false
		return c.suspendDuring(func(t *task.Task) { s.errorText = c.attachContexts(t, session, tx) })
	}
	if !s.isDue {
		return true
	}
	s.isDue = false
	var queries []pubsub.Query
	isNodeAccurate := tx.split != nil || w.routing.GetOwner(tx.slot) == w.routing.GetOwner(routing.PubSubSlot)
	for stored, r := range tx.queued.iterateCommands {
		if stored.isFinished || !isSubscriberQuery(r.command) {
			continue
		}
		query := pubsub.Query{Name: r.command.Name}
		if query.Name == "publish" {
			if query.Channel = bytes.Clone(resp.Text(resp.Elements(r.frame)[1])); pubsub.IsEventChannel(query.Channel) {
				query.Channel, s.eventChannels, isNodeAccurate = s.eventChannels[0], s.eventChannels[1:], false
			}
		} else {
			query.Frame, isNodeAccurate = bytes.Clone(r.frame), false
		}
		queries = append(queries, query)
	}
	return isNodeAccurate || c.suspendDuring(func(t *task.Task) { s.results = w.pubSub.RunQueries(t, session, session.account.Identity, queries) })
}

// replaceResult returns the result for the transaction's next command, given the one from its node.
func (s *subscriberQueries) replaceResult(command *commands.Command, result []byte) []byte {
	if len(s.results) == 0 || !isSubscriberQuery(command) {
		return result
	}
	replacement := s.results[0]
	if s.results = s.results[1:]; replacement == nil || resp.IsError(result) {
		return result
	}
	return replacement
}
