package proxy

import (
	"bytes"
	"slices"

	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/scripts"
	"github.com/slotwise/slotwise/proxy/acl"
	"github.com/slotwise/slotwise/proxy/scriptcall"
	"github.com/slotwise/slotwise/slots"
)

// slotSharing is the relation of a batch's entry to the other entries on its slot, which decides the form of a call.
type slotSharing uint8

const (
	// sharesNothing: there are no others. A call is sent by SHA.
	sharesNothing slotSharing = iota
	// sharesSlot: a call is sent as EVAL of its wrapped form, with the guard.
	sharesSlot
	// sharesKey: the entry and those before it on its slot are calls of simple scripts on one key. A node rejects those
	// alike, as it does plain commands, so the call is sent as EVAL of the original, which is cheaper to hash.
	sharesKey
)

// getFastPathScript returns the script that command calls, if it is an EVALSHA with one key that needs no checks.
func (c *client) getFastPathScript(command parsedCommand) *scripts.Script {
	// A namespace adds a key to calls that have none, so the original key count decides.
	if command.spec.Name != "evalsha" || command.spec.Has(commands.Disabled) || len(command.Args) <= scriptcall.FirstKeyIndex || string(command.original.Args[2]) != "1" {
		return nil
	}
	if c.input.overlapSweepCount > 0 {
		return nil // its slot queue decides whether the call carries its script
	}
	script := c.worker.proxy.Scripts.FindBySHA(command.Args[1])
	if script != nil && c.isInEmulatedDatabase() {
		script = script.GetDatabaseVariant()
	}
	switch {
	case script == nil:
	case script.Simple && bytes.Equal(command.Args[1], script.Original.SHA),
		!script.Simple && script.Wrapped != nil && !script.NeedsValidation() && !c.session.account.permissions.IsDenied(acl.GuardKey) &&
			!c.hasKeyConflict(script, command):
		inputs := command.original.Args[scriptcall.FirstKeyIndex:]
		return script.SelectVariant(inputs[:1], inputs[1:], c.worker.routing.NeedsSlotCheck)
	}
	return nil
}

// mayRepeatCall reports whether getFastPathScript would return script for frame, a client's call of it whose key is in slot.
func (w *worker) mayRepeatCall(script *scripts.Script, frame []byte, slot slots.Slot) bool {
	w.reparsed.Index(frame)
	inputs := w.reparsed.Args[scriptcall.FirstKeyIndex:]
	return !w.mayConflict(script.KeyProgram, w.reparsed.Args, 1, slot) && script.SelectVariant(inputs[:1], inputs[1:], w.routing.NeedsSlotCheck) == script
}

// addScript returns the index of script in b.scripts, to which it adds script if necessary.
func (b *fastPathBatch) addScript(script *scripts.Script) uint8 {
	index := slices.Index(b.scripts, script)
	if index < 0 {
		index, b.scripts = len(b.scripts), append(b.scripts, script)
	}
	return uint8(index)
}

// getScript returns the script that e calls, or nil if e is no call.
func (b *fastPathBatch) getScript(e batchEntry) *scripts.Script {
	if !e.isCall() {
		return nil
	}
	return b.scripts[e.scriptIndex]
}

// maySendBodies reports whether all commands that share a slot are calls, and all calls can carry their script's body.
func (b *fastPathBatch) maySendBodies() bool {
	for _, nb := range b.nodeBatches {
		if slices.ContainsFunc(nb.entries, func(e batchEntry) bool { return e.sharing != sharesNothing && !e.isCall() }) {
			return false
		}
	}
	return !slices.ContainsFunc(b.scripts, func(script *scripts.Script) bool { return !b.session.account.maySendGuardedBody(script, false, true) })
}

// encodeCalls returns the commands in the worker's scratch buffer, with each call in the form that it needs. Of the
// entries marked sharesSlot, it marks the leading ones that qualify as sharesKey.
func (nb *nodeBatch) encodeCalls() []byte {
	w := nb.conn.worker
	out, frames := w.scratch[:0], nb.frames
	var sharedKey []byte
	hasOrderGuard := false
	for i := range nb.entries {
		e := &nb.entries[i]
		frame, script := frames[:e.frameSize], nb.batch.getScript(*e)
		if frames = frames[e.frameSize:]; e.sharing == sharesSlot && !hasOrderGuard {
			key := scriptcall.FindOnlyKey(frame)
			if hasOrderGuard = !script.Simple || sharedKey != nil && !bytes.Equal(key, sharedKey); !hasOrderGuard {
				e.sharing, sharedKey = sharesKey, key
			}
		}
		switch {
		case e.sharing == sharesKey:
			out = scriptcall.AppendOneKeyEval(out, frame, script)
		case e.sharing == sharesSlot || script != nil && !script.Simple:
			out = scriptcall.AppendGuardedOneKey(out, frame, script, e.slot, e.sharing == sharesSlot)
		default:
			out = append(out, frame...)
		}
	}
	w.scratch = out
	return out
}
