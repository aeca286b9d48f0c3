package proxy

import (
	"bytes"
	"maps"
	"slices"

	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/recordstore"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/internal/scripts"
	"github.com/slotwise/slotwise/internal/scriptstore"
	"github.com/slotwise/slotwise/proxy/fanout"
	"github.com/slotwise/slotwise/proxy/scriptcall"
	"github.com/slotwise/slotwise/proxy/task"
)

// This file connects the core to package scriptstore.

// maxLookaheadBytes is how much of a client's input is searched for further unknown SHAs, which then share one lookup.
const maxLookaheadBytes = 32 << 10

// scriptLookup is the result of a lookup in the script store. It holds for the commands that the client had sent before
// the lookup began, which are those before endIndex in inputState.commandIndex.
type scriptLookup struct {
	endIndex uint64
	// script, if set, is that of the first SHA. The registry may have no room for it.
	script  *scripts.Script
	missing map[string]bool
	// marked has those of missing that must not run from a node's cache.
	marked map[string]bool
	// errorText is set if the store could not be read.
	errorText string
}

// fetchScript sets the script of call, an EVALSHA whose sha the registry lacks, if the script store has that. It returns
// an error text if the store cannot be read, or lacks a script that has a marker. ok is false if it has stalled
// the client for the lookup.
func (c *client) fetchScript(call *scriptCall, sha []byte) (errorText string, ok bool) {
	w, store := c.worker, c.worker.proxy.ScriptStore
	if !store.IsEnabled() {
		call.SetScript(w.proxy.Scripts.FindBySHA(sha)) // the denial may have revealed the state directory's scripts just now
		return "", true
	}
	normalized, isValid := scriptstore.NormalizeSHA(sha)
	switch lookup := c.input.scriptLookup; {
	case !isValid:
		return "", true
	case lookup == nil:
	case lookup.script != nil && string(lookup.script.Original.SHA) == normalized:
		call.SetScript(lookup.script)
		return "", true
	case lookup.marked[normalized]:
		*call = scriptCall{} // so that a transaction reports the error in EXEC, as a server does
		return w.getNoScriptText(), true
	case lookup.missing[normalized] || lookup.errorText != "":
		return lookup.errorText, true
	}
	return "", c.suspendDuring(func(t *task.Task) {
		shas, commandCount := c.listUnknownSHAs(normalized)
		lookup := &scriptLookup{endIndex: c.input.commandIndex + commandCount}
		timeout := max(c.input.readAt+w.proxy.Limits.WaitTimeout-w.now, min(recordstore.Timeout, w.proxy.Limits.WaitTimeout))
		var err error
		if t.RunBlocking(func() { lookup.script, lookup.missing, err = store.Fetch(timeout, shas) }); err != nil {
			lookup.errorText = scriptstore.FormatFetchError(err)
		} else if store.IsEnabled() && c.getKeyMapping() == nil {
			lookup.marked = fanout.FindMarkedSHAs(t, w.GetControlSession(), slices.Collect(maps.Keys(lookup.missing)))
		}
		c.input.scriptLookup = lookup
	})
}

// listUnknownSHAs returns firstSHA and the other unknown SHAs that the first commandCount commands in the client's
// input call. It stops at a command that waits for other clients or changes scripts.
func (c *client) listUnknownSHAs(firstSHA string) (shas []string, commandCount uint64) {
	var parsed resp.Request
	w, data := c.worker, c.input.buffer.Join(nil)
	for data = data[:min(len(data), maxLookaheadBytes)]; bytes.HasPrefix(data, []byte("*")); commandCount++ {
		size, err := new(resp.RequestParser).Parse(data, resp.Limits{MaxBulk: maxLookaheadBytes, MaxSize: maxLookaheadBytes}, &parsed)
		if err != nil || size == 0 || len(parsed.Args) == 0 {
			break
		}
		spec := w.commands.Lookup(parsed.Args)
		if data = data[size:]; spec == nil || spec.Class == commands.Blocking || spec.Class == commands.Cluster {
			break
		}
		if scriptcall.GetKind(spec) == scriptcall.EvalSHA && len(parsed.Args) > 1 && w.proxy.Scripts.FindBySHA(parsed.Args[1]) == nil {
			if sha, isValid := scriptstore.NormalizeSHA(parsed.Args[1]); isValid && sha != firstSHA {
				shas = append(shas, sha)
			}
		}
	}
	slices.Sort(shas)
	return append([]string{firstSHA}, slices.Compact(shas)...), max(commandCount, 1)
}

// finishAfterStoring is finishRequest for an EVAL or a transaction. If that has brought scripts that the store lacks,
// it delays reply until they are stored, so that the client can call them through any proxy.
func (r *request) finishAfterStoring(reply []byte) {
	c, store := r.client, r.client.worker.proxy.ScriptStore
	var items []scripts.StoreItem
	addScript := func(call *scriptCall) {
		switch {
		case call.Script == nil:
		case call.Kind == scriptcall.NotCall: // SCRIPT LOAD
			if _, isRegistered := c.worker.proxy.Scripts.GetStoredTier(call.Script); isRegistered {
				items = append(items, scripts.StoreItem{Variant: call.Script.Original, Tier: scripts.TierLoaded})
			}
		case call.Kind == scriptcall.Eval && store.AdmitEvaluated(call.Script, &c.input.newBodyCount):
			items = append(items, scripts.StoreItem{Variant: call.Script.Original, Tier: scripts.TierEvaluated})
		}
	}
	switch {
	case !store.IsEnabled():
	case r.transaction == nil:
		addScript(&r.script)
	case len(reply) == 0 || !resp.IsError(reply) && !resp.IsNull(reply):
		for _, queued := range r.transaction.queued.requests {
			addScript(&queued.script)
		}
	}
	if items == nil {
		r.deliverReply(reply)
		return
	}
	r.chargeBytes(len(reply))
	copied, delayedItems := bytes.Clone(reply), items
	c.worker.scheduler.Spawn(func(t *task.Task) {
		t.RunBlocking(func() { store.Save(delayedItems...) })
		r.deliverReply(copied)
	})
}
