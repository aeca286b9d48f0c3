package fanout

import (
	"cmp"
	"maps"
	"slices"

	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/routing"
	"github.com/slotwise/slotwise/proxy/task"
)

// adminProbes has, by command name, a form that a node rejects after it has checked the permission. The commands for
// all nodes that take no arguments have none.
var adminProbes = map[string][]byte{
	"acl|setuser": resp.Command("ACL", "SETUSER", "invalid name"),
	"acl|deluser": resp.Command("ACL", "DELUSER", "default"),
	"config|set":  resp.Command("CONFIG", "SET", "", ""),
}

// applyToAllNodes runs the client's command on every member of the cluster, or on none. ACLs and settings are not
// replicated, and any member that missed a change can become a primary later.
func applyToAllNodes(t *task.Task) []byte {
	if failure := t.AwaitSlotCoverage(); failure != nil {
		return failure
	}
	if failure := awaitAllMembers(t); failure != nil {
		return restrictToAdmin(t, failure)
	}
	return newAllNodesChange(t).applyIfReachable(t)
}

// restrictToAdmin returns failure, which can name a node, only if the user of t may administer the nodes.
func restrictToAdmin(t *task.Task, failure []byte) []byte {
	if !resp.HasCode(failure, "ERR") {
		return failure
	}
	probe, isExact := adminProbes[t.Command.Name]
	if !isExact {
		probe = adminProbes["config|set"]
	}
	t.RestartTimeout(t.Now())
	switch replies, _ := t.SendToAny(t.Session, probe); {
	case !resp.HasCode(replies[0], "NOPERM"):
		return failure
	case isExact:
		return replies[0]
	}
	return resp.Errorf("ERR not run: '%s' must reach every node, and one is down or still joining; `slotwise status` names it", t.Command.Name)
}

// awaitAllMembers returns an error reply unless every member of the cluster can be sent a command within nodeTimeout.
func awaitAllMembers(t *task.Task) (failure []byte) {
	if failure := newAllNodesChange(t).checkReachable(t); failure != nil {
		return failure
	}
	members, failure := readMembers(t)
	if failure != nil {
		return failure
	}
	for deadline := t.Now() + nodeTimeout; ; t.Sleep(task.PollInterval) {
		missing := findUnusableMember(t.Routing, members)
		if missing == nil {
			return nil
		}
		if t.Now() >= deadline {
			return formatUnreachableMember(t, missing)
		}
		t.Routing.Discovery.Refresh("")
	}
}

func newAllNodesChange(t *task.Task) change {
	return change{targets: task.NodeTargets(t.Routing.GetMembers()), reachTimeout: nodeTimeout}
}

// readMembers returns, by ID, every member that any node knows now. The routing table is not enough: it omits failed
// nodes without slots, and can be a second old. A node that is still joining is a failure.
func readMembers(t *task.Task) (members map[string]*redisclient.Member, failure []byte) {
	members = map[string]*redisclient.Member{}
	var cause string
	for _, session := range []task.Session{t.Session, t.Session.GetControlSession()} {
		request := task.Request{Session: session, Frame: redisclient.ClusterNodesFrame, Deadline: t.Now() + nodeTimeout}
		for _, result := range t.SendToEach(request, task.NodeTargets(t.Routing.GetMembers())...) {
			text := string(resp.Text(result.Reply))
			switch view, err := redisclient.ParseView(text); {
			case resp.IsError(result.Reply): // a node that is loading rejects the command, and the others list that node
				cause = text
			case err != nil:
				cause = err.Error()
			case view.HandshakeCount > 0:
				return nil, resp.Errorf("ERR not run: '%s' must reach every node, and %s is still joining the cluster; "+
					"send the command again when its handshake has ended", t.Command.Name, view.HandshakeAddress)
			default:
				maps.Copy(members, view.Members)
			}
		}
		if len(members) > 0 {
			return members, nil
		}
	}
	return nil, resp.Errorf("ERR not run: '%s' must reach every node, and CLUSTER NODES failed: %s", t.Command.Name, cause)
}

// findUnusableMember returns one of members that table cannot send to, or nil.
func findUnusableMember(table *routing.Table, members map[string]*redisclient.Member) *redisclient.Node {
	isUsable := map[string]bool{}
	for _, n := range table.GetMembers() {
		isUsable[n.Member.ID] = n.IsUsable()
	}
	for _, id := range slices.Sorted(maps.Keys(members)) {
		if !isUsable[id] {
			return &members[id].Node
		}
	}
	return nil
}

func formatUnreachableMember(t *task.Task, member *redisclient.Node) []byte {
	return resp.Errorf("ERR not run: '%s' must reach every node, and %s cannot be reached; bring that node back, "+
		"or remove it by sending CLUSTER FORGET %s to every other node", t.Command.Name, cmp.Or(member.Address, member.ID), member.ID)
}
