package proxy

import (
	"slices"

	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/acl"
	"github.com/slotwise/slotwise/proxy/cursor"
	"github.com/slotwise/slotwise/proxy/scriptcall"
)

// needsGuard reports whether the request could run partially while its slot is migrating: it is a call with a slot
// that is not simple, a command with hidden keys, or a transaction with such a command or with a call that has a slot.
// docs/scripts.md explains the guard.
func (r *request) needsGuard() bool {
	if r.transaction != nil {
		return r.transaction.scriptKey != nil || slices.ContainsFunc(r.transaction.queued.requests, func(queued *request) bool {
			return queued.command.Has(commands.HiddenKeys)
		})
	}
	return r.script.HasSlot() && r.script.Form != scriptcall.Simple || r.hasHiddenKeys()
}

// hasHiddenKeys reports whether the request has several keys, of which a node checks only the first, or is an MSETEX,
// of whose keys Valkey 9.1 checks none.
func (r *request) hasHiddenKeys() bool {
	return r.command.Has(commands.HiddenKeys) && (r.coversSlot || r.command.Name == "msetex")
}

// getGuardCheck returns the guard for the next request. All requests in flight share one guard
// key, so that a user's key patterns allow or deny it for all of them alike.
func (q *slotQueue) getGuardCheck() []byte {
	if len(q.inFlight.guardCheck) == 0 {
		q.inFlight.guardCheck = scriptcall.AppendGuardCheck(q.inFlight.guardCheck, q.head.getGuardSource(), q.slot)
	}
	return q.inFlight.guardCheck
}

// getGuardSource returns the key from which the request's guard key is made.
func (r *request) getGuardSource() []byte {
	switch tx := r.transaction; {
	case tx == nil:
		return r.getKey()
	case tx.scriptKey != nil:
		return tx.scriptKey
	default:
		return tx.key
	}
}

// checkSlotState replaces the guard if neither the user nor the control user may check that. It returns a TRYAGAIN
// error unless the node owns the request's slot and is not migrating it, and nil if the task is interrupted.
func (t *preflightTask) checkSlotState() (reply []byte) {
	if reply = t.queryNode(t.worker.GetControlSession(), redisclient.ClusterNodesFrame); reply == nil {
		return nil
	}
	if reply = cursor.CheckSlotState(reply, t.request.queue.slot); resp.HasCode(reply, "TRYAGAIN") {
		t.Routing.Discovery.Refresh(t.conn.node.Address)
	}
	return reply
}

// dropGuard has the guard checked in a preflight instead of together with the request.
// An earlier preflight did not include that check.
func (r *request) dropGuard() {
	if !r.isUnguarded {
		r.isUnguarded, r.queue.preflightThrough = true, 0
	}
}

// retryIfRewriteDenied sends a call again if its NOPERM reply may be due to the proxy's rewriting
// of it, and reports whether it does so.
func (r *request) retryIfRewriteDenied(reply []byte) bool {
	call := &r.script
	if !call.IsCall() || call.IsOpaque() || !resp.HasCode(reply, "NOPERM") || scriptcall.IsRaisedByScript(reply) {
		return false
	}
	switch {
	case r.hideDeniedExtraKeys(reply):
	case call.Kind == scriptcall.Eval && call.BySHA && call.load != loadByBody:
		call.SendBySHA(false)
	case r.needsGuard() && !r.isUnguarded && !acl.IsCommandDenied(reply):
		r.isUnguarded, call.isGuardKeyDenied = true, true
	case call.load == loadByBody && (call.Kind == scriptcall.EvalSHA || r.hasOrderGuard) && r.attemptCount < immediateRetryCount:
		r.session.account.permissions.Invalidate()
		r.countAttempt()
	default:
		return false
	}
	r.retryAfterError(reply, 0)
	return true
}
