package proxy

import (
	"slices"

	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/internal/scripts"
	"github.com/slotwise/slotwise/proxy/scriptcall"
	"github.com/slotwise/slotwise/proxy/task"
)

// Calls are checked and routed by the libraries as they were last read, but another proxy may have changed those since. So the
// libraries are read again before a call is rejected for its slots, and after it has failed in the slot that was chosen for it.

// requireCurrentLibraries reports whether the libraries have been read since the command that is being dispatched began to
// arrive. If not, it stalls the client until they have. All commands that have arrived by then share that reconciliation.
func (c *client) requireCurrentLibraries() bool {
	w, in := c.worker, &c.input
	if in.receivedBytes-uint64(in.unparsedBytes) < in.reconciledBytes {
		return true
	}
	return c.suspendDuring(func(t *task.Task) {
		receivedBytes := in.receivedBytes
		w.ReconcileFunctions(t)
		in.reconciledBytes, in.hasMisroutedCall = receivedBytes, false
	})
}

// findFunction returns the entry of Topology.Restricted for the function name. ok is false if it has stalled the client, because
// the libraries may have changed.
func (c *client) findFunction(name []byte) (library *scripts.Library, usesOnlyKeys, ok bool) {
	topology := c.worker.routing.Topology
	if topology == nil {
		return nil, false, true
	}
	name = scripts.AppendLowerCase(make([]byte, 0, 128), string(name))
	usesOnlyKeys, isListed := topology.Functions[string(name)]
	library = topology.Restricted[string(name)]
	mayBeStale := !isListed && topology.Functions != nil || c.input.hasMisroutedCall || library != nil && library.DriftError != ""
	return library, usesOnlyKeys, !mayBeStale || c.requireCurrentLibraries()
}

// confirmSlotConflict prepares checkTransactionSlot for a command with args at where. If a function's built key is the cause of a
// conflict, it has the libraries read again, and returns false while that stalls the client.
func (c *client) confirmSlotConflict(args [][]byte, where *location) (ok bool) {
	tx := c.transaction
	if tx.isAborted || !where.conflictsWith(tx, args) {
		return true
	}
	onlyFunctionsHaveKeys := c.watch == nil && !slices.ContainsFunc(tx.queued.requests, func(r *request) bool {
		return r.key.end > 0 || r.script.HasBuiltKey && r.script.Kind != scriptcall.FCall
	})
	if !onlyFunctionsHaveKeys && (where.builtKey == nil || where.script.Kind != scriptcall.FCall) {
		return true
	}
	if ok = c.requireCurrentLibraries(); ok && onlyFunctionsHaveKeys {
		tx.isSlotTentative = !slices.ContainsFunc(tx.queued.requests, func(r *request) bool {
			name, library := r.findCalledLibrary()
			return r.script.HasBuiltKey && library != nil && library.GetKeyProgram(name) == r.script.KeyProgram
		})
	}
	return ok
}

// findCalledLibrary returns the name that the client gave in r, if r is a function call, and its entry in Topology.Restricted.
func (r *request) findCalledLibrary() (name string, library *scripts.Library) {
	if r.script.Kind != scriptcall.FCall {
		return "", nil
	}
	w := r.client.worker
	clientName := w.keyMapper.GetClientFunctionName(r.getCallTarget())
	return string(clientName), w.findRestrictedLibrary(clientName)
}

// checkFunctionRouting has the libraries read again if the error in reply suggests that r was routed by another version of its
// function. If that must have been replaced, the client's next call waits for them. r is not repeated, since it may have written.
func (r *request) checkFunctionRouting(reply []byte) {
	if r.script.Kind != scriptcall.FCall || r.script.KeyCount > 0 || !resp.IsError(reply) || !scriptcall.IsUndeclaredKeyError(reply) {
		return
	}
	if c := r.client; r.script.staysInSlot || r.script.UsesOnlyKeys {
		c.input.hasMisroutedCall, c.input.reconciledBytes = true, 0
	}
	r.client.worker.proxy.ControlPlane.Reconcile(nil)
}
