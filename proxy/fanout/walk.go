package fanout

import (
	"errors"
	"slices"
	"strconv"

	"github.com/slotwise/slotwise/internal/namespaces"
	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/cursor"
	"github.com/slotwise/slotwise/proxy/task"
	"github.com/slotwise/slotwise/slots"
)

const (
	// walkPageSize is the COUNT of a SCAN that occupies a node for about 5 ms.
	walkPageSize = 5000
	// maxListedSlots is the number of remaining slots up to which each is listed by itself. A slot that keeps moving may
	// never stay on one node for as long as a scan of that node takes.
	maxListedSlots = 8
	// maxRepeatedKeys exceeds the number of keys in one bucket of a node's hash table.
	maxRepeatedKeys = 256
	// noTTL is the reply to PTTL for a persistent key. deniedTTL is no reply to it.
	noTTL, deniedTTL = -1, -3
)

// keyWalk aggregates the keys of the nodes' database 0, in steps that each occupy a node briefly. It counts a key that
// exists throughout exactly once, through slot migrations and failovers: it keeps an aggregate for each slot and node,
// and discards those of a slot whose keys may have moved.
type keyWalk[Aggregate any] struct {
	*server
	pattern []byte
	// addKey adds a stored key to aggregate. Unless retainsKeys is set, the key need not match pattern.
	addKey func(aggregate *Aggregate, key []byte, ttl int64)
	// readsTTLs: addKey gets the result of PTTL or deniedTTL, instead of noTTL.
	readsTTLs bool
	// retainsKeys: addKey keeps references to the keys, so their replies count against the client's memory.
	retainsKeys bool

	// remaining has the slots whose aggregates are not in results yet, and scope those of them that the current passes read.
	remaining, scope cursor.SlotSet
	// isListing: scope is one slot, which is listed instead of scanned. hasListingFailed: such a listing was denied or too large.
	isListing, hasListingFailed bool
	results                     []*Aggregate
}

// nodePass is one iteration over the keys of a primary.
type nodePass[Aggregate any] struct {
	aggregates map[slots.Slot]*Aggregate
	// stable has the slots of which the node had every key at every page.
	stable cursor.SlotSet
	// err is cursor.ErrNotPrimary if the node has failed over or restarted. The text of any other is an error reply.
	err error
}

// collectAggregates returns the aggregates that together cover every matching key. It scans as the user of t or, if
// that is denied, as the control user, so the caller must have checked the permission for the client's own command.
func (w *keyWalk[Aggregate]) collectAggregates(t *task.Task) (results []*Aggregate, failure []byte) {
	if failure := t.AwaitSlotCoverage(); failure != nil {
		return nil, failure
	}
	cluster := &scannedCluster{server: w.server, task: t}
	var nodeIDs []string
	for _, primary := range cluster.ListPrimaries() {
		nodeIDs = append(nodeIDs, primary.ID)
	}
	w.remaining, w.scope = cursor.AllSlots, cursor.AllSlots
	_, failure = w.runPasses(t, nodeIDs)
	for stalledSince := t.Now(); failure == nil && !w.remaining.IsEmpty(); {
		previous := w.remaining
		if failure = w.repeatPasses(t); !previous.Subtract(w.remaining).IsEmpty() {
			stalledSince = t.Now()
		} else if failure == nil {
			if t.RestartTimeout(stalledSince); cluster.AwaitChange() != nil {
				failure = keysMovingReply
			}
		}
	}
	return w.results, failure
}

// repeatPasses scans the nodes that have keys of the remaining slots. It also accepts a slot whose keys are spread over
// two nodes by a migration, if none has moved meanwhile.
func (w *keyWalk[Aggregate]) repeatPasses(t *task.Task) (failure []byte) {
	before, failure := w.sampleCluster(t, t.GetDeadline())
	if failure != nil {
		return failure
	}
	w.chooseScope()
	var nodeIDs []string
	for _, node := range before.Nodes {
		if len(node.Importing) > 0 || !node.Owned.Intersect(w.scope).IsEmpty() {
			nodeIDs = append(nodeIDs, node.ID)
		}
	}
	passes, failure := w.runPasses(t, nodeIDs)
	if failure != nil || len(passes) < len(nodeIDs) || w.remaining.IsEmpty() {
		return failure
	}
	after, failure := w.sampleCluster(t, t.GetDeadline())
	if failure == nil {
		w.acceptSlots(w.scope.Subtract(before.FindMovedSlots(after.ClusterState)), passes...)
	}
	return failure
}

// chooseScope sets scope and isListing. A listing includes keys that have expired, as DBSIZE does, so it serves only counts.
func (w *keyWalk[Aggregate]) chooseScope() {
	w.scope, w.isListing = w.remaining, w.remaining.CountSlots() <= maxListedSlots && !w.retainsKeys && !w.hasListingFailed
	if slot := w.remaining[0]; w.isListing {
		w.scope = cursor.NewSlotSet(redisclient.Range{First: slot, Last: slot})
	}
}

// runPasses scans the primaries nodeIDs concurrently, and accepts their stable slots. It returns the complete passes.
func (w *keyWalk[Aggregate]) runPasses(t *task.Task, nodeIDs []string) (complete []nodePass[Aggregate], failure []byte) {
	passes := make([]nodePass[Aggregate], len(nodeIDs))
	task.ForkEach(t, nodeIDs, func(child *task.Task, index int, nodeID string) {
		if passes[index] = w.scanNode(child, child.Session, nodeID); isDeniedError(passes[index].err) {
			passes[index] = w.scanNode(child, w.Worker.GetControlSession(), nodeID)
		}
	})
	t.RestartTimeout(t.Now())
	for _, pass := range passes {
		switch {
		case pass.err == nil:
			w.acceptSlots(pass.stable, pass)
			complete = append(complete, pass)
		case errors.Is(pass.err, cursor.ErrNotPrimary):
		case w.isListing:
			w.hasListingFailed = true
		default:
			failure = resp.Error(pass.err.Error())
		}
	}
	return complete, failure
}

func isDeniedError(err error) bool {
	return err != nil && redisclient.IsDenied(redisclient.ServerError(err.Error()))
}

// acceptSlots adds to the results what passes have found in those of accepted that remain.
func (w *keyWalk[Aggregate]) acceptSlots(accepted cursor.SlotSet, passes ...nodePass[Aggregate]) {
	accepted = accepted.Intersect(w.remaining)
	for _, pass := range passes {
		for slot, aggregate := range pass.aggregates {
			if accepted.Contains(slot) {
				w.results = append(w.results, aggregate)
			}
		}
	}
	w.remaining = w.remaining.Subtract(accepted)
}

// scanNode aggregates the keys of the slots in scope on the primary nodeID, which it reads in session.
func (w *keyWalk[Aggregate]) scanNode(t *task.Task, session task.Session, nodeID string) nodePass[Aggregate] {
	if t.Session = session; w.retainsKeys {
		t.KeepReplies()
	}
	cluster := &scannedCluster{server: w.server, task: t, parseReply: cursor.ParsePage, formatRequest: func(nodeCursor uint64, count int64) []byte {
		return resp.Command("SCAN", strconv.FormatUint(nodeCursor, 10), "MATCH", string(w.pattern), "COUNT", strconv.FormatInt(count, 10))
	}}
	if w.isListing {
		frame := resp.Command("CLUSTER", "GETKEYSINSLOT", strconv.Itoa(int(w.scope[0])), strconv.Itoa(namespaces.MaxListedKeys))
		cluster.formatRequest = func(uint64, int64) []byte { return frame }
		cluster.parseReply = func(reply []byte) (nextCursor uint64, keys []byte, isComplete bool) {
			keyCount, _ := resp.Contents(reply)
			return 0, reply, keyCount < namespaces.MaxListedKeys
		}
	}
	pass := nodePass[Aggregate]{aggregates: map[slots.Slot]*Aggregate{}, stable: w.scope}
	for previous := (cursor.Page{}); ; t.RestartTimeout(t.Now()) {
		page, err := cluster.ReadPage(nodeID, previous.NextCursor, walkPageSize)
		if err == nil && previous.NextCursor != 0 && page.Process != previous.Process {
			err = cursor.ErrNotPrimary
		}
		if err != nil {
			return nodePass[Aggregate]{err: err}
		}
		pass.stable = pass.stable.Intersect(page.Before.GetStableSlots()).Intersect(page.After.GetStableSlots())
		keys := w.selectNewKeys(previous.Keys, page.Keys)
		ttls := slices.Repeat([]int64{noTTL}, len(keys))
		if w.readsTTLs {
			if err := w.readTTLs(cluster, nodeID, keys, ttls); err != nil {
				return nodePass[Aggregate]{err: err}
			}
		}
		for index, key := range keys {
			slot := slots.Of(key)
			aggregate := pass.aggregates[slot]
			if aggregate == nil {
				aggregate = new(Aggregate)
				pass.aggregates[slot] = aggregate
			}
			w.addKey(aggregate, key, ttls[index])
		}
		if previous = page; page.NextCursor == 0 {
			return pass
		}
	}
}

// selectNewKeys returns the keys in scope among frames, without those that the page before it, previous, has had. A node
// repeats keys only when its table has shrunk, and then only in the first bucket that it visits.
func (w *keyWalk[Aggregate]) selectNewKeys(previous, frames [][]byte) (keys [][]byte) {
	isRepeated := map[string]bool{}
	for _, frame := range frames[:min(len(frames), maxRepeatedKeys)] {
		isRepeated[string(frame)] = false
	}
	for _, frame := range previous {
		if _, isCandidate := isRepeated[string(frame)]; isCandidate {
			isRepeated[string(frame)] = true
		}
	}
	for index, frame := range frames {
		if key := resp.Text(frame); (index >= maxRepeatedKeys || !isRepeated[string(frame)]) && w.scope.Contains(slots.Of(key)) {
			keys = append(keys, key)
		}
	}
	return keys
}

// readTTLs stores in ttls the result of PTTL for each of keys on the primary nodeID. A key that has left it keeps its value.
func (w *keyWalk[Aggregate]) readTTLs(cluster *scannedCluster, nodeID string, keys [][]byte, ttls []int64) error {
	t, frames := cluster.task, make([][]byte, len(keys))
	for index, key := range keys {
		frames[index] = resp.Command("PTTL", string(key))
	}
	for _, session := range []task.Session{t.Session, w.Worker.GetControlSession()} {
		n := cluster.findPrimary(nodeID)
		if len(keys) == 0 {
			return nil
		} else if n == nil {
			return cursor.ErrNotPrimary
		}
		replies := t.SendPipeline(session, n, false, frames...).Replies
		if replies == nil {
			return cursor.ErrNotPrimary
		}
		for index, reply := range replies {
			if !resp.IsError(reply) {
				ttls[index] = resp.Int(reply)
			} else if session == t.Session && redisclient.IsDeniedReply(reply) {
				ttls[index] = deniedTTL
			}
		}
		if !slices.Contains(ttls, deniedTTL) {
			break
		}
	}
	return nil
}
