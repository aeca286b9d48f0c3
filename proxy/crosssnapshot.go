package proxy

import (
	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/proxy/crossslot/snapshot"
)

// This file connects the core to package snapshot: worker implements its Worker.

func (w *worker) newSnapshotHandlers() map[string]*handler {
	server := snapshot.NewServer(snapshot.Options{Worker: w, Memory: w.proxy.Memory})
	return adaptCrossSlotHandlers(server.GetHandlers())
}

// GetHelloReply implements snapshot.Worker.
func (w *worker) GetHelloReply() []byte { return w.helloReply }

// dispatchSort forwards SORT or SORT_RO, unless it has a pattern that only the proxy can look up. Its result is that of dispatchCommand.
func (c *client) dispatchSort(command parsedCommand) (isConsumed bool) {
	if w := c.worker; w.proxy.CrossSlot >= commands.CrossSlotSafe && snapshot.HasForeignSortPattern(command.Args, w.helloReply) {
		return c.runHandler(w.crossSlotHandlers[command.spec.Name], command)
	}
	return c.forwardCommand(command)
}
