package fanout

import (
	"maps"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/slotwise/slotwise/internal/cluster/acldrift"
	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/routing"
	"github.com/slotwise/slotwise/proxy/task"
)

const (
	// driftTimeout is how long a change waits for an earlier one to reach all nodes. A difference that lasts longer is drift.
	driftTimeout = 250 * time.Millisecond
	// A change is repeated up to maxRepeats times. Before repeat n the nodes must be unchanged for minStableTime, so
	// that another change in flight does not count as a conflict, and for a random time below n times repeatBackoff, so
	// that conflicting changes do not meet again.
	maxRepeats    = 6
	minStableTime = 10 * time.Millisecond
	repeatBackoff = 20 * time.Millisecond
	// comparisonTimeout bounds one reading of the nodes' state.
	comparisonTimeout = 500 * time.Millisecond
)

// sharedState is the part of each node's users or settings that a command changes.
type sharedState[Value comparable] struct {
	// query is the command that reads it, and parseReply turns a reply to that into values by name.
	query      []byte
	parseReply func(reply []byte) map[string]Value
}

// newUserState describes the users that t's ACL SETUSER, DELUSER or LOAD can change.
func newUserState(t *task.Task) sharedState[acldrift.Fingerprint] {
	names := t.Args[2:]
	if t.Command.Name == "acl|setuser" {
		names = names[:1]
	}
	isChanged := func(name string) bool {
		return len(names) == 0 || slices.ContainsFunc(names, func(argument []byte) bool { return string(argument) == name })
	}
	return sharedState[acldrift.Fingerprint]{resp.Command("ACL", "LIST"), func(reply []byte) map[string]acldrift.Fingerprint {
		return acldrift.ParseUsers(redisclient.ParseStrings(reply), isChanged)
	}}
}

// newSettingState describes the settings that t's CONFIG SET changes.
func newSettingState(t *task.Task) sharedState[string] {
	query := []string{"CONFIG", "GET"}
	for pair := range slices.Chunk(t.Args[2:], 2) {
		query = append(query, string(pair[0]))
	}
	return sharedState[string]{resp.Command(query...), func(reply []byte) map[string]string {
		values := map[string]string{}
		for pair := range slices.Chunk(redisclient.ParseStrings(reply), 2) {
			values[pair[0]] = pair[len(pair)-1]
		}
		return values
	}}
}

// applyUntilEqual is applyToAllNodes for a command that changes s. Concurrent changes can reach the nodes in different
// orders, and so leave a revoked permission or an old setting on some. The change that ends last sees that, and repeats
// itself, which has the effect of coming last on every node.
func (s sharedState[Value]) applyUntilEqual(t *task.Task) []byte {
	wereEqual := s.awaitEquality(t, driftTimeout)
	reply := applyToAllNodes(t)
	if !wereEqual || resp.IsError(reply) {
		return reply
	}
	for repeat := 1; ; repeat++ {
		t.RestartTimeout(t.Now())
		if s.awaitEquality(t, minStableTime+rand.N(time.Duration(repeat)*repeatBackoff)) {
			return reply
		} else if repeat > maxRepeats {
			return resp.Errorf("ERR '%s' has run on every node, but left the nodes different: other changes keep interfering, "+
				"or their ACL files or settings differ", t.Command.Name)
		} else if failure := applyToAllNodes(t); resp.IsError(failure) {
			// Some rules, such as the removal of a password, are rejected by a node that has already applied them.
			if resp.HasCode(failure, "ERR Error in ACL SETUSER") && s.awaitEquality(t, driftTimeout) {
				return reply
			}
			return resp.Errorf("ERR '%s' is only partly done: a concurrent change has undone it on some nodes; send it again. The cause: %s",
				t.Command.Name, resp.Text(failure))
		}
	}
}

// awaitEquality reports whether the nodes are equal now or within driftTimeout. It returns false earlier if no node has
// changed for stableTime.
func (s sharedState[Value]) awaitEquality(t *task.Task, stableTime time.Duration) bool {
	var previous []map[string]Value
	start := t.Now()
	for changedAt, delay := start, 2*time.Millisecond; ; delay *= 2 {
		current, isEqual := s.compareNodes(t)
		if !slices.EqualFunc(current, previous, maps.Equal) {
			previous, changedAt = current, t.Now()
		}
		remaining := min(changedAt+stableTime, start+driftTimeout) - t.Now()
		if isEqual || remaining <= 0 {
			return isEqual
		}
		t.Sleep(min(delay, remaining))
	}
}

// compareNodes returns the values of each node whose state can be read, and whether they are equal. It compares only nodes
// of one version, since versions describe the same state differently.
func (s sharedState[Value]) compareNodes(t *task.Task) (nodeValues []map[string]Value, isEqual bool) {
	targets := task.NodeTargets(slices.DeleteFunc(t.Routing.GetMembers(), func(n *routing.Node) bool { return !n.IsUsable() }))
	request := task.Request{Session: t.Session.GetControlSession(), Frame: s.query, Deadline: t.Now() + comparisonTimeout}
	states := t.SendToEach(request, targets...)
	if slices.ContainsFunc(states, func(r task.Result) bool { return resp.HasAnyCode(r.Reply, "NOPERM", "NOAUTH") }) {
		request.Session = t.Session
		states = t.SendToEach(request, targets...)
	}
	request.Frame, request.Deadline = resp.HelloFrame, t.Now()+comparisonTimeout
	valuesByVersion := map[string]map[string]Value{}
	isEqual = true
	for i, hello := range t.SendToEach(request, targets...) {
		if resp.IsError(states[i].Reply) || resp.IsError(hello.Reply) {
			continue
		}
		version, values := resp.FieldText(hello.Reply, "version"), s.parseReply(states[i].Reply)
		if others, isKnown := valuesByVersion[version]; isKnown && !maps.Equal(values, others) {
			isEqual = false
		}
		valuesByVersion[version], nodeValues = values, append(nodeValues, values)
	}
	return nodeValues, isEqual
}
