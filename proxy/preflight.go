package proxy

import (
	"bytes"
	"slices"
	"time"

	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/internal/scripts"
	"github.com/slotwise/slotwise/proxy/routing"
	"github.com/slotwise/slotwise/proxy/scriptcall"
	"github.com/slotwise/slotwise/proxy/task"
)

// maxPreflightRequests bounds how many requests share one preflight.
const maxPreflightRequests = 1024

// preflightTask runs a preflight: separate round trips to one node, for the steps that cannot be sent
// together with a slot queue's first request. The queue counts it as in flight.
type preflightTask struct {
	*task.Task
	worker  *worker
	request *request
	conn    *backendConn
	// isInterrupted: a command got no reply, so nothing may be concluded.
	isInterrupted bool
}

func (r *request) spawnPreflightTask(conn *backendConn, body func(*preflightTask)) {
	conn.worker.scheduler.Spawn(func(t *task.Task) { body(&preflightTask{Task: t, worker: conn.worker, request: r, conn: conn}) })
}

// queryNode returns the node's reply, or nil if the preflight task has been interrupted. It does
// not wait for a node that the cluster has marked as failed, since another is taking over.
func (t *preflightTask) queryNode(s task.Session, frame []byte) []byte {
	for n := t.conn.node; !t.isInterrupted; {
		version := t.Routing.Topology.Version
		if n.IsUsable() {
			if result := t.Send(task.Request{Session: s, Frame: frame, UntilTopologyChange: true}, task.Target{Node: n}); result.WasAnswered() {
				return result.Reply
			}
		}
		t.isInterrupted = t.Routing.Topology.Version == version
	}
	return nil
}

// needsPreflight reports whether a transaction, whose script loads have been chosen, needs one.
func (r *request) needsPreflight() bool {
	return r.mustAvoidExport() || r.isUnguarded && r.needsGuard() || slices.ContainsFunc(r.transaction.queued.requests, func(queued *request) bool {
		return !queued.isFinished && (queued.script.load == loadByControlPlane || queued.script.Kind == scriptcall.FCall)
	})
}

// hasPreflight reports whether a preflight on conn's node has covered r in this loop iteration.
func (q *slotQueue) hasPreflight(r *request, conn *backendConn) bool {
	return r.order.sequence <= q.preflightThrough && q.preflightAt == conn.worker.now && conn.node == q.conn.node
}

// startPreflight starts a preflight for r on conn's node, once r is first in the queue, which then schedules
// the queue. It returns false, since the queue must wait.
func (q *slotQueue) startPreflight(r *request, conn *backendConn) bool {
	if q.inFlight.count > 0 {
		return false
	}
	q.inFlight.count, q.inFlight.isSealed, q.conn = 1, true, conn
	if r.script.isFunctionMissing {
		r.spawnPreflightTask(conn, (*preflightTask).restoreFunction)
	} else {
		r.spawnPreflightTask(conn, (*preflightTask).prepareNode)
	}
	return false
}

// restoreFunction has a missing function copied to the node, and then retries its call or fails it.
func (t *preflightTask) restoreFunction() {
	r := t.request
	mayHaveRun := !t.lacksFunction(r, r.getCallTarget())
	isRestored := t.awaitFunction(r, r.sentAt)
	if isAdded, failure := t.addDatabaseFunction(r); failure != nil && !mayHaveRun {
		r.completeWithReply(t.conn, failure)
		return
	} else if isAdded && !mayHaveRun {
		isRestored = true
	}
	if !isRestored || mayHaveRun && r.mayForgeNotFound() {
		r.completeWithReply(t.conn, t.explainMissingFunction())
		return
	}
	r.script.isFunctionMissing = false
	r.queue.markAnswered()
}

// prepareNode loads missing code, and checks the guard and slot exports. It then lets the queue send, or
// else delays or fails its first request.
func (t *preflightTask) prepareNode() {
	r, q := t.request, t.request.queue
	covered := q.getPreflightRequests()
	t.loadMissingCode(covered)
	var guardReply []byte
	if r.isUnguarded && r.needsGuard() {
		guardReply = t.checkGuard()
	}
	isExporting := slices.ContainsFunc(covered, (*request).mustAvoidExport) && t.isExporting()
	if isExporting {
		covered = covered[:1]
	}
	switch {
	case t.isInterrupted:
		r.retryAfterError(r.reply, task.PollInterval)
		r.hasWaited = true
	case isExporting && r.mustAvoidExport():
		r.retryAfterError(exportingReply, task.PollInterval)
		r.hasWaited, r.isUnservable = true, true
	case guardReply == nil || !resp.IsError(guardReply):
		q.preflightThrough, q.preflightAt = covered[len(covered)-1].order.sequence, t.worker.now
		q.markAnswered()
	case !r.retryIfNotRun(resp.ParseRetryable(guardReply), t.conn, guardReply):
		q.completeRequest(r, guardReply) // for example BUSY, which says nothing about the slot
	}
}

// getPreflightRequests returns the first request and the followers that can share its
// preflight. A check of the guard cannot be shared.
func (q *slotQueue) getPreflightRequests() []*request {
	covered := []*request{q.head}
	for r := q.head.queueNext; r != nil && len(covered) < maxPreflightRequests; r = r.queueNext {
		if q.head.isUnguarded || !q.mayUseOrderGuard(r) || r.transaction != nil && !r.transaction.chooseScriptLoads() {
			break
		}
		covered = append(covered, r)
	}
	return covered
}

// loadMissingCode gets the requests' scripts and functions onto the node, where the control plane must do it.
func (t *preflightTask) loadMissingCode(requests []*request) {
	type code struct {
		target string
		form   scriptcall.Form
		// script distinguishes the variants of one target.
		script *scripts.Script
	}
	isLoaded := map[code]bool{}
	loadCode := func(r *request, inTransaction bool) {
		call := &r.script
		if !call.CanMiss() {
			return
		}
		needed := code{string(r.getCallTarget()), call.Form, call.Script}
		switch {
		case isLoaded[needed]:
		case call.Kind == scriptcall.FCall && inTransaction:
			isLoaded[needed] = true
			if t.lacksFunction(r, r.getCallTarget()) {
				t.awaitFunction(r, t.worker.now)
				t.addDatabaseFunction(r) // if that fails, EXEC reports the missing function
			}
		case call.Script != nil && (inTransaction || call.mustLoad(t.conn, r.sentAt)) && r.chooseLoadStrategy() == loadByControlPlane:
			if isDenied := t.loadAsControlUser(call); isDenied && !call.Script.IsMapped() {
				// Only what the node already has can run.
				call.SetScript(nil)
			} else {
				isLoaded[needed] = true
			}
		}
	}
	for _, r := range requests {
		if r.transaction == nil {
			loadCode(r, false)
			continue
		}
		for _, queued := range r.transaction.queued.requests {
			loadCode(queued, true)
		}
	}
}

// lacksFunction reports whether the node lacks the function name. It runs nothing: a node looks
// a function up before it rejects an invalid number of keys.
func (t *preflightTask) lacksFunction(call *request, name []byte) bool {
	reply := t.queryNode(call.session, resp.Command(call.command.Name, string(name), "-1"))
	return reply != nil && resp.ParseRetryable(reply).Cause == resp.NoFunction
}

// explainMissingFunction returns the reply to a call whose function stays missing.
func (t *preflightTask) explainMissingFunction() []byte {
	r := t.request
	if t.worker.keyMapper.RenamesKeys() && !t.lacksFunction(r, t.worker.keyMapper.GetClientFunctionName(r.getCallTarget())) && t.lacksFunction(r, r.getCallTarget()) {
		return resp.Error("ERR Function not found in a form that renames keys: its library was not loaded through a proxy " +
			"with key rules or a namespace. Load it again through this one, with FUNCTION LOAD REPLACE.")
	}
	return bytes.Clone(r.reply)
}

// loadAsControlUser loads the call's script, and reports whether that was denied.
func (t *preflightTask) loadAsControlUser(call *scriptCall) (isDenied bool) {
	// Calls that missed together share one load. Those that get ahead of it miss again.
	t.conn.recordReload(call)
	reply := t.queryNode(t.worker.GetControlSession(), call.AppendLoad(nil))
	return reply != nil && redisclient.IsDenied(redisclient.ParseError(reply))
}

// awaitFunction waits for the libraries to be reconciled, and reports whether the call's
// function reached the node after the given time. If it was there before,
// "Function not found" was the function's own reply.
func (t *preflightTask) awaitFunction(call *request, since time.Duration) bool {
	if t.worker.reconciledAt <= since {
		t.worker.ReconcileFunctions(t.Task)
	}
	return t.worker.proxy.ControlPlane.CopiedSince(t.conn.node.Address, string(call.getCallTarget()), t.worker.now-since)
}

// checkGuard returns the node's reply to the guard alone, sent as the user or else as the control user.
func (t *preflightTask) checkGuard() []byte {
	r := t.request
	frame := resp.Command("DBSIZE") // without a slot, only the node's own state is in question
	if slot := r.queue.slot; slot < routing.PubSubSlot {
		frame = scriptcall.AppendGuardCheck(nil, r.getGuardSource(), slot)
	}
	if !r.session.account.permissions.IsGuardCheckDenied() {
		if reply := t.queryNode(r.session, frame); reply == nil || !resp.HasCode(reply, "NOPERM") {
			return reply
		}
	}
	reply := t.queryNode(t.worker.GetControlSession(), frame)
	if reply != nil && resp.HasCode(reply, "NOPERM") && r.queue.slot < routing.PubSubSlot {
		return t.checkSlotState()
	}
	return reply
}

// verifyRejection handles a cluster error in reply to an opaque call that was sent outside MULTI.
// The call may have run and forged the error, so it is retried only if the node rejects the guard
// for the same cause.
func (q *slotQueue) verifyRejection(r *request, conn *backendConn, reply []byte) {
	reply = bytes.Clone(reply)
	r.spawnPreflightTask(conn, func(t *preflightTask) {
		guardReply := t.checkGuard()
		if t.isInterrupted {
			t.worker.counters.UnknownOutcomes++
			q.completeRequest(r, resp.Errorf("ERR outcome unknown: node %s was lost before it could confirm that it had refused the call", conn.node.Address))
			return
		}
		claimed, actual := resp.ParseRetryable(reply), resp.ParseRetryable(guardReply)
		sameCause := claimed.Cause == actual.Cause || claimed.Cause != resp.Unavailable && actual.IsClusterError() && actual.Cause != resp.Unavailable
		if !sameCause || !r.retryIfNotRun(claimed, conn, reply) {
			r.completeWithReply(conn, reply)
		}
	})
}

// While Valkey 9.1 migrates a slot atomically, it acknowledges a plain write that follows a script inside
// MULTI, but does not export that write to the new owner. So such a transaction waits for the migration to end.
var (
	exportingReply = resp.Error("the slot is being migrated")
)

// mustAvoidExport reports whether the request is such a transaction, on such a server.
func (r *request) mustAvoidExport() bool {
	if r.transaction == nil {
		return false
	}
	queued := r.transaction.queued.requests
	callIndex := slices.IndexFunc(queued, (*request).awaitsCall)
	isPlainWrite := func(r *request) bool { return !r.script.IsCall() && r.command.Has(commands.Write) }
	return callIndex >= 0 && slices.ContainsFunc(queued[callIndex:], isPlainWrite) && r.client.worker.isValkey9()
}

// isValkey9 reports whether the servers are Valkey 9 or later.
func (w *worker) isValkey9() bool { return w.commands.LookupName("cluster|getslotmigrations") != nil }

// isExporting reports whether the node is migrating the request's slot away.
func (t *preflightTask) isExporting() bool {
	reply := t.queryNode(t.worker.GetControlSession(), routing.ValkeyMigrationsFrame)
	return reply != nil && routing.IsSlotExported(reply, t.request.queue.slot)
}
