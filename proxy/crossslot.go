package proxy

import (
	"maps"

	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/proxy/acl"
	"github.com/slotwise/slotwise/proxy/crossslot"
	"github.com/slotwise/slotwise/proxy/task"
)

// This file dispatches commands whose stored keys span slots, and implements crossslot.Worker.

// newCrossSlotHandlers returns the handlers of such commands, by commands.Command.Name.
func (w *worker) newCrossSlotHandlers() map[string]*handler {
	handlers := map[string]*handler{}
	maps.Copy(handlers, w.newSnapshotHandlers())
	maps.Copy(handlers, w.newPopHandlers())
	maps.Copy(handlers, w.newLeaseHandlers())
	maps.Copy(handlers, w.newMoveHandlers())
	return handlers
}

// adaptCrossSlotHandlers returns handlers that run each of byName in a task.
func adaptCrossSlotHandlers(byName map[string]crossslot.Handler) map[string]*handler {
	handlers := map[string]*handler{}
	for name, serve := range byName {
		handlers[name] = &handler{run: func(c *client, t *task.Task) []byte { return crossslot.Serve(t, c.worker, serve) }}
	}
	return handlers
}

// dispatchCrossSlot serves or refuses a command whose keys at where span slots. Its result is that of dispatchCommand.
func (c *client) dispatchCrossSlot(command parsedCommand, where *location) (isConsumed bool) {
	w, requiredMode := c.worker, command.spec.GetRequiredMode()
	if requiredMode <= w.proxy.CrossSlot {
		if command.spec.Class == commands.Split {
			return c.splitCommand(command, where.keyIndexes)
		} else if h := w.crossSlotHandlers[command.spec.Name]; h != nil {
			return c.runHandler(h, command)
		}
	}
	return c.rejectCommand(command.spec, w.formatKeysError(listKeys(command.spec, command.Args), requiredMode))
}

// formatCrossSlotError is formatKeysError for two keys that must share a slot in every mode.
func (w *worker) formatCrossSlotError(first, second []byte) string {
	return w.formatKeysError([][]byte{first, second}, commands.CrossSlotNever)
}

// GetClientName implements crossslot.Worker.
func (w *worker) GetClientName(stored []byte) []byte { return w.keyMapper.GetClientName(stored) }

// AcquireControlSession implements crossslot.Worker.
func (w *worker) AcquireControlSession(original task.Session) (control task.Session, release func()) {
	key := original.(*session).sessionKey
	key.purpose, key.leaseIndex = purposeDefault, 0
	s := w.getAccount(acl.Identity{Kind: acl.ControlUser}).getSession(key)
	s.countClient(1)
	return s, s.releaseOrRemove
}
