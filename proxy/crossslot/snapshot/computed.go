package snapshot

import (
	"slices"

	"github.com/slotwise/slotwise/proxy/crossslot"
	"github.com/slotwise/slotwise/proxy/crossslot/compute"
)

// computedOperation is the operation of a command that package compute implements.
type computedOperation struct {
	*compute.Operation
	commandName string
	destination *destination
}

func (s *Server) serveComputed(e *crossslot.Executor) []byte {
	if s.Worker.GetHelloReply() == nil {
		if denial := e.Authorize(); denial != nil { // which connects to a node
			return denial
		}
	}
	args := slices.Clone(e.Args) // a restoreOperation replaces keys in it
	parsed, failure := compute.Parse(args, e.Protocol, compute.ParseDialect(s.Worker.GetHelloReply()))
	if failure != nil {
		return s.serveCommand(e, nil, failure)
	}
	op := &computedOperation{Operation: parsed, commandName: e.Command.Name}
	c := &command{operation: op, sources: parsed.Sources, usesOneReplyPerKey: true}
	if !parsed.HasDestination {
		return s.serveCommand(e, c, nil)
	}
	op.destination = newDestination(parsed.Destination)
	c.destination = op.destination
	if parsed.NeedsNode {
		c = newRestoreCommand(parsed, args, op.destination)
	} else if slices.ContainsFunc(parsed.Sources, op.destination.hasKey) {
		c.busyDestinationFallback = newRestoreCommand(parsed, args, op.destination)
	}
	return s.serveCommand(e, c, nil)
}

func (op *computedOperation) buildResult() result {
	computed := op.Finish()
	if computed.Value == nil {
		return result{reply: computed.Reply}
	}
	return result{reply: computed.Reply, write: op.buildWrite(computed.Value)}
}

func (op *computedOperation) buildWrite(value *compute.Value) *transaction {
	d := op.destination
	switch value.Kind {
	case compute.Empty:
		return newDeletion(d)
	case compute.String:
		return newDirectWrite("SET", d.key, value.Text)
	case compute.HyperLogLog:
		tx := newStagedWrite(d, len(value.Text))
		tx.addCommand("SET", d.temporaryKey, value.Text)
		return tx.finishStagedWrite(d, op.commandName, d.key, d.temporaryKey)
	case compute.SortedSet:
		return newCollectionWrite(d, "ZADD", value.Batches, op.commandName, d.key, []byte("1"), d.temporaryKey)
	case compute.Set:
	}
	return newCollectionWrite(d, "SADD", value.Batches, op.commandName, d.key, d.temporaryKey)
}
