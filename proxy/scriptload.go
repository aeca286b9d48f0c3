package proxy

import (
	"time"

	"github.com/slotwise/slotwise/internal/scripts"
	"github.com/slotwise/slotwise/proxy/acl"
	"github.com/slotwise/slotwise/proxy/routing"
	"github.com/slotwise/slotwise/proxy/scriptcall"
)

// scriptLoadStrategy is how a script gets to the node before its call.
type scriptLoadStrategy uint8

const (
	loadNone scriptLoadStrategy = iota
	// loadByCommand: SCRIPT LOAD precedes the call, in one MULTI if the user may send that.
	loadByCommand
	// loadByBody: the call is sent as EVAL.
	loadByBody
	// loadByControlPlane: the user may do neither, so a preflight loads the script as the control user.
	loadByControlPlane
	// loadUndecided: the user's permissions are being probed.
	loadUndecided
)

const (
	// maxSmallScript is the size of the largest body that costs a node little more to
	// hash than to call. Such a body travels with every call that has followers.
	maxSmallScript = 2 << 10
	// minSharedLoadScript is the body size above which consecutive calls may share one load. A
	// flush and another connection's reload within such a run make calls fail, so smaller bodies
	// are loaded with every call.
	minSharedLoadScript = 8 << 10
	// loadTimePerByte is roughly the time that a node takes to read and hash a body.
	loadTimePerByte = 4 * time.Nanosecond
	// maxOverlapSweeps is for how many sweeps a client is expected to go on sending commands to a distant slot that has some in flight,
	// as one does that shares a connection among concurrent tasks.
	maxOverlapSweeps = 2
	// minOverlapGain is how many times longer than its load a round trip must take for a call to carry its script for
	// followers that have not arrived yet.
	minOverlapGain = 10
	// maxRememberedReloads bounds backendConn.reloadedAt.
	maxRememberedReloads = 256
)

// scriptRun is a series of consecutive calls of one large script in a slot queue.
type scriptRun struct {
	remainingCount int
	// sharesLoad: only the first call loads the script, and nothing follows the last.
	// If the node's cache is flushed in between, all later calls miss alike.
	sharesLoad bool
}

// continuesSharedLoad reports whether the next call relies on the load of an earlier one.
func (run scriptRun) continuesSharedLoad() bool { return run.sharesLoad && run.remainingCount > 0 }

// expectsLateFollowers reports whether a call of script, which may be nil, should be sent to n in a form that commands from
// later reads can follow. They would otherwise wait for its reply.
func (c *client) expectsLateFollowers(script *scripts.Script, n *routing.Node) bool {
	return c.input.overlapSweepCount > 0 && script != nil &&
		minOverlapGain*time.Duration(len(script.Original.Body))*loadTimePerByte < n.GetRoundTripTime()
}

// chooseScriptLoad sets r.script.load, and reports whether the node may lack the code
// when the call arrives, in which case nothing may follow it.
func (q *slotQueue) chooseScriptLoad(r *request, conn *backendConn) (mayMiss bool) {
	call, run := &r.script, &q.inFlight.run
	call.load = loadNone
	continuesRun := run.remainingCount > 0
	if continuesRun {
		run.remainingCount--
	}
	switch {
	case call.Kind == scriptcall.FCall:
		return !conn.node.HasFunction(r.getCallTarget())
	case !call.BySHA || call.Script == nil:
		return false // a NOSCRIPT for an unknown SHA is final
	case continuesRun && run.sharesLoad:
		return true
	}

	isLarge := len(call.GetCode().Body) > maxSmallScript
	isRequired := call.mustLoad(conn, r.sentAt)
	// The last call of a pipeline is likely to get followers from the next read.
	expectsFollowers := r.queueNext != nil || q.inFlight.count > 0 && !isLarge || r.client.expectsLateFollowers(call.Script, conn.node)
	isPipelined := expectsFollowers && r.redirect == nil && r.connUse <= useReplica && q.isTrustedOwner(conn.node, r) &&
		conn.worker.memory.MayQueueScriptBody(conn.socket.Buffered())
	if !isRequired && !isPipelined {
		return true
	}
	strategy := r.chooseLoadStrategy()
	isPipelined = isPipelined && q.mayUseOrderGuard(r) && (strategy == loadByCommand || strategy == loadByBody)
	if isRequired || isPipelined {
		call.load = strategy
	}
	if isPipelined && len(call.GetCode().Body) > minSharedLoadScript && !continuesRun && !call.IsOpaque() {
		*run = r.planRun(conn.node)
	}
	return call.load != loadByCommand && call.load != loadByBody
}

// planRun decides how to send the calls of the same large script that directly follow r.
// Sharing a load makes the request after them wait for a round trip, so it must save more than that.
func (r *request) planRun(n *routing.Node) (run scriptRun) {
	next := r.queueNext
	for ; next != nil && next.script.BySHA && next.script.Script == r.script.Script && next.script.Form == r.script.Form; next = next.queueNext {
		// A lease holder's requests on other slots would be written in between.
		isInterleaved := r.client.lease != nil && next.order.sequence != next.queuePrevious.order.sequence+1
		if isInterleaved || next.connUse != r.connUse || next.redirect != nil || next.noMulti || next.isUnguarded {
			break
		}
		run.remainingCount++
	}
	savedTime := time.Duration(run.remainingCount*len(r.script.GetCode().Body)) * loadTimePerByte
	isLast := next == nil && !r.client.expectsLateFollowers(r.script.Script, n)
	run.sharesLoad = n.IsScriptCacheReliable(r.client.worker.now) && (isLast || savedTime > n.GetRoundTripTime())
	return run
}

// chooseScriptLoads sets the load strategy of each queued call. It returns false if one is undecided.
func (tx *transaction) chooseScriptLoads() bool {
	for _, r := range tx.queued.requests {
		call := &r.script
		call.load = loadNone
		if !r.isFinished && call.BySHA && call.Script != nil && !call.isLoadedEarlier {
			if call.load = r.chooseLoadStrategy(); call.load == loadUndecided {
				return false
			}
		}
	}
	return true
}

// recordNoScript records a NOSCRIPT reply on conn, for the call and its node. It reports whether a reload can fix
// that, which requires a call by SHA of a known script that is not opaque.
func (r *request) recordNoScript(conn *backendConn) bool {
	s := &r.script
	if s.Script == nil || !s.BySHA || s.IsOpaque() {
		return false
	}
	// A follower misses only if the load that its run shares was flushed.
	if _, loadedBefore := conn.reloadedAt[s.Script]; loadedBefore || r.hasOrderGuard {
		conn.node.RecordScriptLoss(conn.worker.now)
	}
	s.missCount = min(s.missCount+1, 2)
	return true
}

// mustLoad reports whether a call that was last sent at sentAt needs its script loaded on conn even without followers.
// When many calls miss together, only the first to be sent again does. An opaque script
// could forge NOSCRIPT, so it never gets the chance to miss.
func (s *scriptCall) mustLoad(conn *backendConn, sentAt time.Duration) bool {
	return s.BySHA && s.Script != nil && (s.IsOpaque() || s.missCount > 1 || s.missCount == 1 && conn.reloadedAt[s.Script] < sentAt)
}

// chooseLoadStrategy returns the best strategy that the user's permissions allow.
func (r *request) chooseLoadStrategy() scriptLoadStrategy {
	if r.script.Kind == scriptcall.Eval {
		return loadByBody
	}
	account := r.session.account
	decision := account.permissions.Check(acl.ScriptLoad)
	if decision == acl.Allowed {
		return loadByCommand
	}
	if decision == acl.Denied {
		decision = account.permissions.CheckEvalAndEvalSHA(r.script.IsReadOnly)
	}
	return [...]scriptLoadStrategy{acl.Unknown: loadUndecided, acl.Allowed: loadByBody, acl.Denied: loadByControlPlane}[decision]
}

// loadScript writes SCRIPT LOAD for a call. The caller names the receiver of its reply.
func (conn *backendConn) loadScript(call *scriptCall) {
	conn.worker.scratch = call.AppendLoadHeader(conn.worker.scratch[:0])
	conn.socket.Write(conn.worker.scratch)
	writeOrGive(conn.socket, call.GetCode().Body)
	conn.socket.Write(append(conn.worker.scratch[:0], "\r\n"...))
	conn.recordReload(call)
}

// recordReload records that the call's script is being sent to the node, if the call has missed.
func (conn *backendConn) recordReload(call *scriptCall) {
	if call.missCount == 0 {
		return
	}
	if conn.reloadedAt == nil || len(conn.reloadedAt) >= maxRememberedReloads {
		conn.reloadedAt = map[*scripts.Script]time.Duration{}
	}
	conn.reloadedAt[call.Script] = conn.worker.now
	conn.worker.counters.Reloads++
}
