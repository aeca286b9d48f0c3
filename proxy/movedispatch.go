package proxy

import (
	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/namespaces"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/crossslot"
	"github.com/slotwise/slotwise/proxy/crossslot/move"
	"github.com/slotwise/slotwise/proxy/task"
)

// This file has the two uses of package move by commands whose keys do not span slots.

// dispatchMixedMove serves a MOVE between a native and an emulated database. Its result is that of dispatchCommand.
func (c *client) dispatchMixedMove(command parsedCommand) (isConsumed bool) {
	if c.transaction != nil {
		return c.rejectCommand(command.spec, "ERR 'move' between a native and an emulated database is not allowed inside MULTI")
	}
	database := c.session.database // a closed client has no session
	return c.serveInTask(command, func(c *client, t *task.Task) []byte {
		return crossslot.Serve(t, c.worker, func(e *crossslot.Executor) []byte { return move.ServeMixedMove(e, database) })
	})
}

// awaitMovesBeforeFlush delays a flush until the moves that it would disturb have ended, if spec is one. A flush in a
// namespace does not delete their temporary keys, so recovery would bring a key back. A FLUSHDB of the nodes' database 0
// deletes the records of moves in native databases. Unless isReady, isConsumed is the result of dispatchCommand.
func (c *client) awaitMovesBeforeFlush(spec *commands.Command) (isReady, isConsumed bool) {
	w := c.worker
	var matches move.KeyFilter
	switch {
	case !spec.IsFlush():
		return true, false
	case w.keyMapper.IsNamespace():
		matches = func(storedKey []byte, _ int) bool {
			name, _, ok := namespaces.ParseKey(storedKey)
			return ok && string(name) == w.proxy.KeyMapping.Namespace()
		}
	case spec.Name == "flushdb" && c.attributes.GetDatabase() == 0 && c.session.MayHaveDatabaseRules():
		matches = func(_ []byte, database int) bool { return database != 0 }
	default:
		return true, false
	}
	switch prepared := c.getPreparation(); {
	case prepared == nil:
		return false, c.prepareCommand(func(t *task.Task) []byte {
			if move.AwaitMoves(t, w.GetControlSession(), matches) {
				return nil
			}
			return resp.Errorf("ERR not run: '%s' has timed out waiting for an unfinished cross-slot move", spec.Name)
		})
	case prepared.failure != nil:
		return false, c.rejectCommand(spec, string(resp.Text(prepared.failure)))
	}
	return true, false
}
