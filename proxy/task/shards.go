package task

import (
	"slices"
	"time"

	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/routing"
)

// hedgeDelay is how long SendToAny waits for one primary before it also tries the others.
const hedgeDelay = 100 * time.Millisecond

// GetShardTargets returns a target for each primary. A primary without slots is included,
// since it may hold keys of a slot that is migrating to it.
func (t *Task) GetShardTargets() []Target {
	targets := NodeTargets(t.Routing.Primaries)
	for i := range targets {
		if owned := t.Routing.Topology.Shards[i].Slots; len(owned) > 0 {
			// Resharding takes slots from the ends of a range, so the one in the middle is the last to move.
			widest := slices.MaxFunc(owned, func(a, b redisclient.Range) int { return a.Len() - b.Len() })
			targets[i] = Target{Slot: (widest.First + widest.Last) / 2}
		}
	}
	return targets
}

// AwaitSlotCoverage waits until every slot has an owner. It returns an error reply at the deadline.
func (t *Task) AwaitSlotCoverage() (failure []byte) {
	for !t.Routing.CoversAllSlots() {
		if t.IsExpired() {
			return t.Routing.FormatTimeout(nil, nil)
		}
		t.Routing.Discovery.Refresh("")
		t.Sleep(PollInterval)
	}
	return nil
}

// SendToShards sends an idempotent command to every primary, as the task's user. failure is the
// first error reply, if there is any.
func (t *Task) SendToShards(frame []byte) (results []Result, failure []byte) {
	if failure := t.AwaitSlotCoverage(); failure != nil {
		return nil, failure
	}
	for {
		layout := t.Routing.Topology.Layout
		results = t.SendToEach(Request{Session: t.Session, Frame: frame}, t.GetShardTargets()...)
		if failure = FindError(results); failure != nil || t.Routing.Topology.Layout == layout && haveDistinctNodes(results) {
			return results, failure
		}
		// Slots migrated meanwhile, so a shard may have been missed or counted twice.
		t.Sleep(PollInterval)
	}
}

func haveDistinctNodes(results []Result) bool {
	seen := map[*routing.Node]bool{}
	for _, result := range results {
		seen[result.Node] = true
	}
	return len(seen) == len(results)
}

// FindError returns the first error reply in results, or nil.
func FindError(results []Result) []byte {
	for _, result := range results {
		if resp.IsError(result.Reply) {
			return result.Reply
		}
	}
	return nil
}

// SendToAny pipelines idempotent commands in session, and returns the replies of whichever primary
// answers first. If none does, replies holds one error reply of the proxy's.
func (t *Task) SendToAny(session Session, frames ...[]byte) (replies [][]byte, wasAnswered bool) {
	exchanges := map[*routing.Node]*exchange{}
	for startedAt := t.Now(); !t.IsExpired(); t.Pause(t.Now() + PollInterval) {
		for n, e := range exchanges {
			if e.isLost {
				delete(exchanges, n)
			} else if e.isDone {
				return e.replies, true
			}
		}
		candidates := []*routing.Node{t.Routing.GetOwner(routing.AnySlot)}
		if t.Now()-startedAt >= hedgeDelay && len(t.Routing.Primaries) > 0 {
			candidates = t.Routing.Primaries
		}
		for _, n := range candidates {
			if exchanges[n] != nil {
				continue
			}
			conn, failure := t.getConn(session, n)
			if failure != nil {
				return [][]byte{failure}, false
			}
			if conn != nil {
				exchanges[n] = t.startExchange(conn, frames...)
			}
		}
	}
	return [][]byte{t.Routing.FormatTimeout(t.Routing.GetOwner(routing.AnySlot), nil)}, false
}

// QueryAny returns the reply of SendToAny for one command, sent as the task's user.
func (t *Task) QueryAny(frame []byte) []byte {
	replies, _ := t.SendToAny(t.Session, frame)
	return replies[0]
}

// QueryNode returns the reply of Send for an idempotent command to node n.
func (t *Task) QueryNode(session Session, n *routing.Node, frame []byte) []byte {
	return t.Send(Request{Session: session, Frame: frame}, Target{Node: n}).Reply
}
