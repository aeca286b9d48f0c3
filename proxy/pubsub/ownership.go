package pubsub

import (
	"cmp"
	"slices"
	"time"

	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/routing"
	"github.com/slotwise/slotwise/proxy/task"
	"github.com/slotwise/slotwise/slots"
)

// This file decides whether a keyspace event comes from a node that serves its key. The topology can be out of date, so
// the slot's owner is queried. It is the last node to learn of a change before clients are redirected.

// nodeView is a node's own reply to CLUSTER NODES.
type nodeView struct {
	// The query was sent at queriedAt, after the message numbered sequence. view is nil if it has failed.
	sequence  uint64
	queriedAt time.Duration
	view      *redisclient.View
	isPending bool
}

// isMigratingTo reports whether the node is transferring slot, key by key, to the node with the given ID.
func (v *nodeView) isMigratingTo(slot slots.Slot, id string) bool {
	return v.view != nil && v.view.Self.Migrating[slot] == id
}

// isOwnedBy reports whether the node with the given ID owns slot in this view.
func (v *nodeView) isOwnedBy(slot slots.Slot, id string) bool {
	return v.view != nil && v.view.Members[id] != nil &&
		slices.ContainsFunc(v.view.Members[id].Slots, func(owned redisclient.Range) bool { return owned.Contains(slot) })
}

// verifyEvent classifies an event on c by whether its node served the key, or starts the query that decides that.
func (f *eventFilter) verifyEvent(c *subscriptionConn, e *queuedEvent) decision {
	b, slot := f.broker, slots.Of(e.key)
	if e.owner == e.node || !e.owner.IsUsable() || e.node.Member == nil {
		return f.classifyReplay(c, e)
	}
	if f.views[e.owner] == nil {
		f.views[e.owner] = &nodeView{}
	}
	switch view, id := f.views[e.owner], e.node.Member.ID; {
	case view.isMigratingTo(slot, id):
		return deliver
	case view.isOwnedBy(slot, id) && view.queriedAt >= e.slotImport.startedAt: // an earlier view can predate the previous migration
		b.Routing.Discovery.Refresh(e.node.Address)
		return f.classifyReplay(c, e)
	case view.sequence < e.sequence:
		f.startQuery(e.owner, view)
		return undecided
	case view.view == nil:
		return f.classifyReplay(c, e)
	}
	e.slotImport.confirmedAt = cmp.Or(e.slotImport.confirmedAt, b.Scheduler.Now())
	return discard
}

// startQuery has view replaced with the present one of node n, unless a query is in progress or has just been sent.
func (f *eventFilter) startQuery(n *routing.Node, view *nodeView) {
	b := f.broker
	if view.isPending || b.Scheduler.Now()-view.queriedAt < minQueryInterval {
		return
	}
	view.isPending = true
	b.Scheduler.Spawn(func(t *task.Task) {
		result := nodeView{sequence: b.sequence, queriedAt: t.Now()}
		request := task.Request{Session: b.Backend.GetUserSession(controlUser), Frame: redisclient.ClusterNodesFrame, Deadline: t.Now() + maxEventDelay}
		reply := t.Send(request, task.Target{Node: n}).Reply
		result.view, _ = redisclient.ParseView(string(resp.Text(reply))) // an error reply gives nil
		*view = result
		b.scheduleRun()
	})
}
