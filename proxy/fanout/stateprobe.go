package fanout

import (
	"fmt"
	"maps"
	"slices"

	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/acl"
	"github.com/slotwise/slotwise/proxy/cursor"
	"github.com/slotwise/slotwise/proxy/routing"
	"github.com/slotwise/slotwise/proxy/scriptcall"
	"github.com/slotwise/slotwise/proxy/task"
	"github.com/slotwise/slotwise/slots"
)

// This file finds a primary's state where CLUSTER NODES is denied. No other command lists key-by-key migrations, but a
// node answers ASK for an absent key of a migrating slot. So each slot is probed with its guard key, and again only after
// the node's statistics show a CLUSTER SETSLOT.

// maxProbeBatch bounds the slots that one pipeline probes.
const maxProbeBatch = 1024

var (
	stateInfoFrame   = resp.Command("INFO", "replication", "commandstats")
	clusterInfoFrame = resp.Command("CLUSTER", "INFO")
)

// migrationProbe is the result of probing all slots of a primary.
type migrationProbe struct {
	// The result holds while conn is open and the node's fingerprint is unchanged. An empty one never matches.
	conn        task.Conn
	fingerprint string
	// targets has the address that the node gave for each migrating slot.
	targets map[slots.Slot]string
}

// nodeReport is the state of a primary, and the connection on which it was read.
type nodeReport struct {
	conn  task.Conn
	state *cursor.NodeState
}

// readNodeStates returns a report of each of primaries. request must have a deadline. The other results are those of queryPrimaries.
func (s *server) readNodeStates(t *task.Task, request task.Request, primaries []*routing.Node) (reports []nodeReport, failure []byte) {
	if t.Now() < s.nodeListDeniedUntil {
		if reports, failure = s.probeNodeStates(t, request.Session, primaries); failure == nil || t.IsExpired() {
			return reports, failure
		}
		s.nodeListDeniedUntil = 0 // the user's permissions may have changed
	}
	request.Frame = redisclient.ClusterNodesFrame
	results, failure := queryPrimaries(t, request, primaries)
	if failure != nil && redisclient.IsDeniedReply(failure) {
		if reports, failure = s.probeNodeStates(t, request.Session, primaries); failure == nil {
			s.nodeListDeniedUntil = t.Now() + acl.MaxDenialAge
		}
		return reports, failure
	}
	for _, result := range results {
		state, err := cursor.ParseNodeState(string(resp.Text(result.Reply)))
		if err != nil {
			return nil, resp.Errorf("ERR not run: the slots of node %s cannot be read: %v", result.Node.Address, err)
		}
		reports = append(reports, nodeReport{result.Conn, state})
	}
	return reports, failure
}

// probeNodeStates is readNodeStates without CLUSTER NODES. It probes the primaries concurrently.
func (s *server) probeNodeStates(t *task.Task, session task.Session, primaries []*routing.Node) (reports []nodeReport, failure []byte) {
	reports, failures := make([]nodeReport, len(primaries)), make([][]byte, len(primaries))
	task.ForkEach(t, primaries, func(child *task.Task, index int, n *routing.Node) {
		reports[index], failures[index] = s.probeNodeState(child, session, n)
	})
	if index := slices.IndexFunc(reports, func(report nodeReport) bool { return report.state == nil }); index >= 0 {
		return nil, failures[index]
	}
	return reports, nil
}

// probeNodeState observes n without CLUSTER NODES. It returns neither a state nor an error reply if n leaves the primaries.
func (s *server) probeNodeState(t *task.Task, session task.Session, n *routing.Node) (nodeReport, []byte) {
	for ; n.IsPrimary; t.Sleep(task.PollInterval) {
		report, failure := s.attemptProbe(t, session, n)
		switch {
		case report.state != nil:
			return report, nil
		case failure != nil && redisclient.IsDeniedReply(failure):
			return report, resp.Errorf("ERR not run: the control user needs +cluster|nodes, or else +cluster|slots +exists +asking ~*:slotwise:guard, "+
				"to check whether slots are migrating: %s", resp.DescribeError(failure))
		case failure != nil && resp.ParseRetryable(failure).Cause != resp.Unavailable:
			return report, failure
		case t.IsExpired():
			return report, t.Routing.FormatTimeout(n, failure)
		}
	}
	return nodeReport{}, nil
}

// attemptProbe is one attempt of probeNodeState. Without a state or an error reply, it may be repeated.
func (s *server) attemptProbe(t *task.Task, session task.Session, n *routing.Node) (_ nodeReport, failure []byte) {
	nodeID := n.Member.ID
	result := t.SendPipeline(session, n, false, clusterInfoFrame, stateInfoFrame, redisclient.ClusterSlotsFrame)
	if result.Replies == nil {
		return nodeReport{}, result.Failure
	}
	info, slotMap := redisclient.ParseInfo(string(resp.Text(result.Replies[1]))), result.Replies[2]
	if redisclient.IsDeniedReply(slotMap) {
		slotMap = t.QueryNode(session, n, redisclient.ClusterShardsFrame)
	}
	if resp.IsError(slotMap) {
		return nodeReport{}, slotMap
	}
	state := &cursor.NodeState{
		ID: nodeID, IsPrimary: info.Get("role") != "slave", Owned: cursor.NewSlotSet(redisclient.ParseOwnedSlots(slotMap, nodeID)...),
		Epoch:     uint64(redisclient.ParseInfo(string(resp.Text(result.Replies[0]))).Int("cluster_current_epoch")),
		Migrating: map[slots.Slot]string{}, Importing: map[slots.Slot]string{},
	}
	probe := migrationProbe{conn: result.Conn}
	if hasCommandStatistics(info) {
		probe.fingerprint = fmt.Sprint(state.Owned, info.Get("cmdstat_cluster|setslot"), info.Get("cmdstat_config|resetstat"))
	}
	if known := s.migrationProbes[n]; probe.fingerprint != "" && known.fingerprint == probe.fingerprint && known.conn == probe.conn {
		probe = known
	} else if probe.targets, failure = probeMigratingSlots(t, session, n, state.Owned); probe.targets == nil {
		return nodeReport{}, failure
	}
	s.migrationProbes[n] = probe
	maps.DeleteFunc(s.migrationProbes, func(other *routing.Node, _ migrationProbe) bool { return !other.IsPrimary })
	for slot, address := range probe.targets {
		if target := t.Routing.GetNode(address); target.IsUsable() {
			state.Migrating[slot] = target.Member.ID
		} else {
			state.Migrating[slot] = address
			t.Routing.Discovery.ReportUnknownTarget(slot)
		}
	}
	for slot, sourceID := range s.listAnnouncedImports(t, n) {
		imported := t.SendPipeline(session, n, false, resp.AskingFrame, formatSlotProbe(slot))
		if imported.Replies == nil || resp.IsError(imported.Replies[0]) {
			if failure = imported.Failure; imported.Replies != nil {
				failure = imported.Replies[0]
			}
			return nodeReport{}, failure
		}
		if !resp.IsError(imported.Replies[1]) && !state.Owned.Contains(slot) {
			state.Importing[slot] = sourceID
		}
	}
	return nodeReport{conn: result.Conn, state: state}, nil
}

// listAnnouncedImports returns the source's node ID for each slot that was migrating to target at the source's latest probe.
func (s *server) listAnnouncedImports(t *task.Task, target *routing.Node) map[slots.Slot]string {
	sourceIDs := map[slots.Slot]string{}
	for source, probe := range s.migrationProbes {
		for slot, address := range probe.targets {
			if source.IsUsable() && t.Routing.GetNode(address) == target {
				sourceIDs[slot] = source.Member.ID
			}
		}
	}
	return sourceIDs
}

// probeMigratingSlots returns the target's address for each of owned that n is migrating or has just given up. If it returns
// a nil map and no error reply, it may be repeated.
func probeMigratingSlots(t *task.Task, session task.Session, n *routing.Node, owned cursor.SlotSet) (targets map[slots.Slot]string, failure []byte) {
	var ownedSlots []slots.Slot
	for slot := range slots.Slot(slots.Count) {
		if owned.Contains(slot) {
			ownedSlots = append(ownedSlots, slot)
		}
	}
	targets = map[slots.Slot]string{}
	for batch := range slices.Chunk(ownedSlots, maxProbeBatch) {
		frames := make([][]byte, len(batch))
		for index, slot := range batch {
			frames[index] = formatSlotProbe(slot)
		}
		result := t.SendPipeline(session, n, false, frames...)
		if result.Replies == nil {
			return nil, result.Failure
		}
		for index, reply := range result.Replies {
			if !resp.IsError(reply) {
				continue
			}
			redirect := resp.ParseRetryable(reply)
			if redirect.Cause != resp.Ask && redirect.Cause != resp.Moved {
				return nil, reply
			}
			targets[batch[index]] = redisclient.CompleteAddress(redirect.Host, redirect.Port, n.Address)
		}
	}
	return targets, nil
}

// formatSlotProbe returns an EXISTS of a key in slot that never exists.
func formatSlotProbe(slot slots.Slot) []byte {
	return scriptcall.AppendGuardCheck(nil, []byte("{"+slots.TagFor(slot)+"}"), slot)
}
