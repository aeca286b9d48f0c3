package task

import (
	"slices"
	"time"

	"github.com/slotwise/slotwise/proxy/routing"
)

const (
	// maxVoteLead is the lead that decides a vote in a cluster of any size, which bounds its usual cost.
	maxVoteLead = 3
	// voteTimeout is how long a vote waits for further primaries once one has answered.
	voteTimeout = 500 * time.Millisecond
)

// SendToMajority is SendToAny for a question on which a node may be out of date. isAccepted classifies the replies of
// one node. The result is an acceptance if more of the primaries that answer accept than reject, and otherwise a rejection.
func (t *Task) SendToMajority(session Session, isAccepted func(replies [][]byte) bool, frames ...[]byte) (replies [][]byte, wasAnswered bool) {
	v := vote{exchanges: map[*routing.Node]*exchange{}, isAccepted: isAccepted}
	var failure []byte
	for widenAt, closeAt := t.Now()+hedgeDelay, Never; ; t.Pause(t.Now() + PollInterval) {
		voters := t.listVoters()
		requiredLead := min(len(voters)/2+1, maxVoteLead)
		// A node that has been silent for a whole voteTimeout would delay every further vote by as much.
		isAwaited := func(n *routing.Node) bool { return v.isAwaited(n) && !n.IsSuspectFor(voteTimeout, t.Now()) }
		lead, result, isUnanimous := v.countVotes()
		if result != nil {
			closeAt = min(closeAt, t.Now()+voteTimeout, t.GetDeadline())
			if max(lead, -lead) >= requiredLead || t.Now() >= closeAt || !slices.ContainsFunc(voters, isAwaited) {
				return result, true
			}
		} else if t.IsExpired() {
			return [][]byte{t.Routing.FormatTimeout(t.Routing.GetOwner(routing.AnySlot), nil)}, false
		}
		if isUnanimous && failure == nil && t.Now() < widenAt {
			voters = voters[:requiredLead]
		}
		for _, n := range voters {
			if v.exchanges[n] != nil {
				continue
			}
			if conn, connFailure := t.getConn(session, n); conn != nil {
				v.exchanges[n] = t.startExchange(conn, frames...)
			} else if connFailure != nil {
				failure = connFailure
			}
		}
		if failure != nil && len(v.exchanges) == 0 && t.Now() >= widenAt {
			return [][]byte{failure}, false
		}
	}
}

// listVoters returns the primaries that own slots, with the responsive ones first. If there are none, it has one nil node.
func (t *Task) listVoters() []*routing.Node {
	var responsive, others []*routing.Node
	for i, n := range t.Routing.Primaries {
		switch {
		case len(t.Routing.Topology.Shards[i].Slots) == 0:
		case n.IsUsable() && !n.HasDialError() && !n.IsSuspect(t.Now()):
			responsive = append(responsive, n)
		default:
			others = append(others, n)
		}
	}
	if len(responsive)+len(others) == 0 {
		return []*routing.Node{nil}
	}
	return append(responsive, others...)
}

// vote is the state of one SendToMajority.
type vote struct {
	exchanges  map[*routing.Node]*exchange
	isAccepted func(replies [][]byte) bool
}

// countVotes forgets lost exchanges, and returns the acceptances minus the rejections, and replies of the leading side.
// result is nil until a node has answered.
func (v *vote) countVotes() (lead int, result [][]byte, isUnanimous bool) {
	var acceptance, rejection [][]byte
	for n, e := range v.exchanges {
		switch {
		case e.isLost:
			delete(v.exchanges, n)
		case !e.isDone:
		case v.isAccepted(e.replies):
			lead, acceptance = lead+1, e.replies
		default:
			lead, rejection = lead-1, e.replies
		}
	}
	if result = rejection; lead > 0 {
		result = acceptance
	}
	return lead, result, acceptance == nil || rejection == nil
}

// isAwaited reports whether n has not answered yet, and is not known to be down.
func (v *vote) isAwaited(n *routing.Node) bool {
	if e := v.exchanges[n]; e != nil {
		return !e.isDone
	}
	return n.IsUsable() && !n.HasDialError()
}
