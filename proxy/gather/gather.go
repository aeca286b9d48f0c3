// Package gather serves the commands of modules that use an index of all keys, such as TS.MRANGE and FT.SEARCH. It sends
// each to one node, whose module involves the other shards. It refuses a command if the module would not do that.
package gather

import (
	"bytes"

	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/keymap"
	"github.com/slotwise/slotwise/proxy/routing"
	"github.com/slotwise/slotwise/proxy/task"
	"github.com/slotwise/slotwise/slots"
)

// Worker is the event loop that the commands run on.
type Worker interface {
	// GetControlSession returns the session of the control user.
	GetControlSession() task.Session
	// GetDedicatedSession returns t.Session with dedicated connections: a node reads nothing more
	// from a connection while a module waits for the other shards.
	GetDedicatedSession(t *task.Task) task.Session
}

// server has one worker's state.
type server struct {
	worker    Worker
	keyMapper *keymap.Mapper
	// setups is indexed by commands.Family.
	setups [commands.Search + 1]setupCache
}

// AddHandlers adds the handler of each gathering command to handlers, by commands.Command.Name.
func AddHandlers(handlers map[string]task.Handler, worker Worker, keyMapper *keymap.Mapper) {
	s := &server{worker: worker, keyMapper: keyMapper}
	for _, name := range commands.ListGatheringNames() {
		handlers[name] = s.serveCommand
	}
}

// serveCommand returns the reply to the gathering command of t.
func (s *server) serveCommand(t *task.Task) []byte {
	if s.keyMapper.RenamesKeys() {
		return formatRefusal(t, "the module indexes stored names, so under key rules or a namespace it would show those "+
			"and reach other applications' keys; use a proxy without these settings")
	}
	if s.keyMapper.IsEmulated(t.Database) {
		return formatRefusal(t, reasonEmulatedDatabase)
	}
	gathering, _ := t.Command.GetGathering()
	for {
		if failure := t.AwaitSlotCoverage(); failure != nil {
			return failure
		}
		if reply, isFinal := s.attemptCommand(t, gathering); isFinal {
			return reply
		}
		if t.IsExpired() {
			return resp.Errorf("ERR '%s' may have missed a shard, because the cluster's primaries kept changing; send it again", t.Command.Name)
		}
	}
}

// attemptCommand sends the command of t once. isFinal is false if it is a query that may have missed a shard.
func (s *server) attemptCommand(t *task.Task, gathering commands.Gathering) (reply []byte, isFinal bool) {
	switch {
	case len(t.Routing.Primaries) == 1:
		primaries := describePrimaries(t)
		reply = s.sendCommand(t, gathering).Reply
		return reply, !gathering.IsQuery || describePrimaries(t) == primaries
	case t.Command.Has(commands.SingleShard):
		return s.serveOnOneShard(t, gathering), true
	}
	current, failure := s.getSetup(t, gathering.Family)
	if failure != nil {
		return failure, true
	}
	if reason := current.checkCommand(t, gathering); reason != "" {
		return formatRefusal(t, reason), true
	}
	if reply = s.sendCommand(t, gathering).Reply; isInterruptedQuery(gathering, reply) {
		reply = s.sendCommand(t, gathering).Reply
	}
	if !gathering.IsQuery || !current.mayOmitShards || resp.IsError(reply) {
		return reply, true
	}
	isCurrent, failure := s.verifySetup(t, current)
	if failure != nil {
		return failure, true
	}
	return reply, isCurrent
}

// isInterruptedQuery reports whether reply is the error of a time series query that lost a shard's part. That
// happens to the queries in progress when another worker or proxy has the module read the topology.
func isInterruptedQuery(gathering commands.Gathering, reply []byte) bool {
	return gathering.Family == commands.TimeSeries && resp.IsError(reply) && bytes.Contains(reply, []byte("shard command failed"))
}

// sendCommand sends the command of t to the node that getTarget chooses.
func (s *server) sendCommand(t *task.Task, gathering commands.Gathering) task.Result {
	if s.keyMapper.SharesNodeDatabase(t.Database) {
		if failure := s.checkOtherDatabases(t, gathering); failure != nil {
			return task.Result{Reply: failure}
		}
	}
	request := task.Request{Session: s.worker.GetDedicatedSession(t), Frame: t.Frame, AtMostOnce: !gathering.IsQuery}
	return t.Send(request, getTarget(t, gathering))
}

// getTarget returns the slot of the command's first key, or else that of its index's name. All proxies therefore
// send FT.CURSOR to the node that created the cursor.
func getTarget(t *task.Task, gathering commands.Gathering) task.Target {
	if keyIndexes, _ := t.Command.Keys(t.Args, nil); len(keyIndexes) > 0 {
		return task.KeyTarget(t.Args[keyIndexes[0]])
	}
	if name := getIndexName(t, gathering); name != nil {
		return task.Target{Slot: slots.Of(name)}
	}
	return task.Target{Slot: routing.AnySlot}
}

// getIndexName returns the name of the search index in the command of t, or nil.
func getIndexName(t *task.Task, gathering commands.Gathering) []byte {
	if gathering.NameIndex == 0 || gathering.NameIndex >= len(t.Args) {
		return nil
	}
	return t.Args[gathering.NameIndex]
}

func formatRefusal(t *task.Task, reason string) []byte {
	refused := commands.Command{Name: t.Command.Name, Reason: reason}
	return resp.Error(refused.FormatRefusal())
}
