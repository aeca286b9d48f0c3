package snapshot

import (
	"bytes"
	"cmp"
	"slices"

	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/crossslot/compute"
	"github.com/slotwise/slotwise/proxy/task"
)

// maxRoundCount bounds the rounds of reads in an attempt. Only a key that changes between them needs more.
const maxRoundCount = 8

var eventClassesFrame = resp.Command("CONFIG", "GET", "notify-keyspace-events")

// attempt is one try at reading a snapshot and storing the result.
type attempt struct {
	*execution
	groupsByKey map[*trackedKey]*group
	// groups excludes pivot, which may be nil. It includes destination, which is nil for a read.
	groups             []*group
	pivot, destination *group
	// readKeys are the keys whose replies the operation may use.
	readKeys map[*trackedKey]bool
}

// runAttempt returns the client's reply, or else why it has none yet.
func (x *execution) runAttempt() (reply []byte, stop *interruption) {
	x.usage.beginAttempt()
	x.unassignConns()
	a := &attempt{execution: x, groupsByKey: map[*trackedKey]*group{}, readKeys: map[*trackedKey]bool{}}
	a.planGroups()
	if stop := a.readSources(); stop != nil {
		return nil, stop
	}
	if stop := a.validateGroups(slices.DeleteFunc(slices.Clone(a.groups), func(g *group) bool { return g == a.destination })); stop != nil {
		return nil, stop
	}
	if denial := x.authorizeDiscoveredKeys(); denial != nil {
		return nil, newFailure(denial)
	}
	var cost compute.Cost
	x.runStep(false, func() { cost = x.command.operation.GetCost() })
	if failure := x.usage.admitComputation(cost.Memory); failure != nil {
		return nil, newFailure(failure)
	}
	if d := x.command.destination; d != nil && x.usage.elementCount > maxCopiedBatchCount*batchElementCount {
		d.allowsRename = a.isRenameSilent()
	}
	var computed result
	x.runStep(cost.IsSlow, func() { computed = x.command.operation.buildResult() })
	switch {
	case computed.write != nil:
		return a.writeDestination(computed)
	case a.readKeys[x.keys.destination]:
		return computed.reply, a.validateGroups([]*group{a.destination})
	}
	return computed.reply, nil
}

// isRenameSilent reports whether the destination's node has disabled every class of keyspace events that RENAME emits.
func (a *attempt) isRenameSilent() bool {
	request := task.Request{Session: a.Session.GetControlSession(), Frame: eventClassesFrame, UntilTopologyChange: true}
	fields := resp.Elements(a.Send(request, task.Target{Node: a.destination.node}).Reply)
	return len(fields) == 2 && !bytes.ContainsAny(resp.Text(fields[1]), "Agnoc")
}

func (a *attempt) planGroups() {
	if key := a.keys.destination; key != nil {
		a.destination = a.newGroup([]*trackedKey{key}, destinationRole)
		a.groups = append(a.groups, a.destination)
	}
	if keys := a.choosePivot(); keys != nil {
		a.pivot = a.newGroup(keys, sourceRole)
	}
	a.addSourceGroups()
}

// choosePivot returns the keys of the pivot, which are on one node, or nil.
func (a *attempt) choosePivot() []*trackedKey {
	if len(a.keys.sources) == 1 && !a.command.discoversKeys {
		return a.keys.sources
	}
	suspects, _ := findSuspects(a.keys.sources)
	if len(suspects) == 0 {
		return nil
	}
	// A conflict of the pivot does not narrow down its keys, so a pivot of several is used only in every other attempt.
	keys := divideByNode(suspects, a.Routing)[0]
	if len(keys) > maxKeysPerConn || len(keys) > 1 && a.conflictCount%2 == 0 {
		return nil
	}
	return keys
}

// addSourceGroups puts each source that has no group in one.
func (a *attempt) addSourceGroups() {
	keys := slices.DeleteFunc(slices.Clone(a.keys.sources), func(key *trackedKey) bool { return a.groupsByKey[key] != nil })
	for _, groupKeys := range divideIntoGroups(keys, a.Routing) {
		a.groups = append(a.groups, a.newGroup(groupKeys, sourceRole))
	}
}

func (a *attempt) newGroup(keys []*trackedKey, r role) *group {
	g := &group{keys: keys, role: r, node: keys[0].getNode(a.Routing), usesCounters: a.watchDenial != nil}
	for _, key := range keys {
		a.groupsByKey[key] = g
	}
	return g
}

// readSources runs the operation's rounds of reads.
func (a *attempt) readSources() *interruption {
	op := a.command.operation
	for round, queries := 0, op.Begin(); len(queries) > 0; round++ {
		if failure := a.usage.admitQueries(queries); failure != nil {
			return newFailure(failure)
		}
		replies := make([][]byte, len(queries))
		if stop := a.readRound(round, queries, replies); stop != nil {
			return stop
		}
		if denial := a.checkAuthorization(); denial != nil {
			return newFailure(denial)
		}
		a.runStep(false, func() { queries = op.Continue(replies) })
	}
	return nil
}

// readRound sets the reply to each of queries. It first watches the keys that are not watched yet.
func (a *attempt) readRound(round int, queries []compute.Query, replies [][]byte) *interruption {
	keys, knownCount := make([]*trackedKey, len(queries)), len(a.keys.sources)
	for i, query := range queries {
		if keys[i] = a.keys.addKey(query.Key); len(a.keys.sources) > maxKeyCount {
			return newFailure(formatKeyLimitError(a.Command.Name))
		}
	}
	if round == maxRoundCount {
		return recordConflict(keys)
	}
	hasNewKeys := len(a.keys.sources) > knownCount
	if hasNewKeys {
		a.addSourceGroups()
	}
	var pivotKeys []*trackedKey
	for _, key := range keys {
		if a.groupsByKey[key] == a.pivot {
			pivotKeys = append(pivotKeys, key)
		}
	}
	if (hasNewKeys || len(pivotKeys) > 0) && a.keepsEarlierPivotRead(pivotKeys) {
		return recordConflict(a.pivot.keys)
	}

	groups := a.groups
	if len(pivotKeys) > 0 {
		groups = append(slices.Clip(groups), a.pivot)
	}
	if stop := a.claimConns(groups, round == 0); stop != nil {
		return stop
	}
	for _, g := range a.groups {
		if !g.isWatched {
			g.addWatch(a.command.destination)
		}
	}
	// One command is atomic. Several are watched for only as long as the node takes to run their pipeline.
	isAdvisory := round == 0 && a.command.isFirstRoundAdvisory
	watchesPivot := len(pivotKeys) > 1 && !isAdvisory && (len(a.pivot.keys) > 1 || !a.command.usesOneReplyPerKey)
	if watchesPivot {
		a.pivot.addWatch(nil)
	}
	for i, key := range keys {
		a.groupsByKey[key].addStep(step{key: key, reply: &replies[i]}, queries[i].Frame)
		a.readKeys[key] = a.readKeys[key] || !isAdvisory
	}
	if watchesPivot {
		a.pivot.addValidation()
	}
	if len(pivotKeys) > 0 && !isAdvisory && (round == 0 || hasNewKeys) { // the other keys must be watched first
		if stop := a.runPipelines(a.groups); stop != nil {
			return stop
		}
	}
	return a.runPipelines(groups)
}

// keepsEarlierPivotRead reports whether the pivot has a key that has been read, and is not among requeriedKeys. Its
// value would then be older than the instant of the snapshot.
func (a *attempt) keepsEarlierPivotRead(requeriedKeys []*trackedKey) bool {
	return a.pivot != nil && slices.ContainsFunc(a.pivot.keys, func(key *trackedKey) bool {
		return a.readKeys[key] && !slices.Contains(requeriedKeys, key)
	})
}

func (a *attempt) validateGroups(groups []*group) *interruption {
	for _, g := range groups {
		g.addValidation()
	}
	return a.runPipelines(groups)
}

// recordConflict counts a conflict for each of keys, one of which has changed.
func recordConflict(keys []*trackedKey) *interruption {
	for _, key := range keys {
		key.conflictCount++
	}
	return &interruption{cause: conflicted, key: slices.MaxFunc(keys, func(a, b *trackedKey) int { return cmp.Compare(a.conflictCount, b.conflictCount) })}
}

// writeDestination sends the write of computed, which aborts if the destination has changed since the attempt began.
// A busy destination is overwritten regardless, unless the result depends on its value.
func (a *attempt) writeDestination(computed result) (reply []byte, stop *interruption) {
	g, tx := a.destination, computed.write
	if key := a.keys.destination; key.conflictCount >= busyConflictCount && !a.readKeys[key] {
		g.addEmptyTransaction(resetStep)
		if stop := a.runPipelines([]*group{g}); stop != nil {
			return nil, stop
		}
	}
	a.lease.AddWriteSize(len(tx.frames))
	if failure := a.lease.Confirm(a.Task); failure != nil {
		return nil, &interruption{cause: leaseLost, reply: failure, node: g.node}
	}
	if failure := a.Client.CheckAbandoned(a.Command, g.node, nil); failure != nil {
		return nil, newFailure(failure)
	}
	if g.conn.IsClosed() {
		return nil, a.describeConnLoss(g.node, nil)
	}
	exchange := a.startExchange(g.conn, tx.frames, tx.commandCount+2)
	exchange.awaitReplies()
	// An error before the reply to EXEC aborts the transaction, even one with which the node closes the connection.
	if index := slices.IndexFunc(exchange.replies, resp.IsError); index >= 0 {
		if stop = a.classifyError(g, nil, exchange.replies[index]); index == 0 {
			// MULTI was permitted when the attempt began. Without it, the commands have run one by one.
			stop = newFailure(resp.Error("ERR outcome unknown: the node refused MULTI: " + resp.DescribeError(exchange.replies[0])))
		}
		return nil, stop
	}
	if exchange.isLost {
		return nil, newFailure(a.Routing.ReportUnknownOutcome(g.node, exchange.lossCause))
	}
	g.conn.isWatching = false
	execReply := exchange.replies[len(exchange.replies)-1]
	if resp.IsNull(execReply) {
		return nil, recordConflict(g.keys)
	}
	a.RecordWrite(g.conn.DedicatedConn)
	replies := resp.Elements(execReply)
	switch index := slices.IndexFunc(replies, resp.IsError); {
	case len(replies) != tx.commandCount:
		return resp.UnexpectedReply, nil
	case index >= 0:
		return replies[index], nil
	case computed.reply == nil:
		return replies[tx.storeIndex], nil
	}
	return computed.reply, nil
}
