package snapshot

import (
	"bytes"

	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/crossslot"
	"github.com/slotwise/slotwise/proxy/routing"
)

// group holds keys of one node that an attempt watches on one connection, and the pipeline that it sends there next.
// Each command names one key, since a node accepts neither a command nor a transaction with several slots.
type group struct {
	keys []*trackedKey
	role role
	node *routing.Node
	conn *connection
	// isWatched: addWatch has been called.
	isWatched bool
	// usesCounters: the node's write counters replace WATCH. needsBaseline: they are read before the pending steps, as
	// baseline. needsComparison: they are compared with that after the pending steps.
	usesCounters, needsBaseline, needsComparison bool
	baseline                                     string

	frames []byte
	steps  []step
}

// stepKind distinguishes the commands that change whether a connection watches keys.
type stepKind uint8

const (
	plainStep stepKind = iota
	watchStep
	// resetStep and validationStep are an EXEC, whose result matters only for the second.
	resetStep
	validationStep
)

// step describes one command of a pipeline.
type step struct {
	kind stepKind
	// key is the key that the command names, and that ASK may redirect. It may be nil.
	key *trackedKey
	// reply, if set, receives the reply to a query.
	reply *[]byte
}

func (g *group) addStep(s step, frame []byte) {
	if s.key != nil && s.key.askNode == g.node {
		g.addStep(step{}, resp.AskingFrame)
	}
	g.frames, g.steps = append(g.frames, frame...), append(g.steps, s)
}

func (g *group) addEmptyTransaction(kind stepKind) {
	g.addStep(step{}, resp.MultiFrame)
	g.addStep(step{kind: kind}, resp.ExecFrame)
}

// addWatch ends any earlier watch on the connection, and watches the group's keys. d is the command's destination.
func (g *group) addWatch(d *destination) {
	if g.isWatched = true; g.usesCounters {
		g.needsBaseline = true
		return
	}
	// For the destination, this also proves that the user may send MULTI, before any write relies on it.
	if g.conn.isWatching || g.role == destinationRole {
		g.addEmptyTransaction(resetStep)
	}
	if g.role == destinationRole {
		// Naming the temporary key fails whenever the write would, because of a slot migration or a key pattern.
		g.addStep(step{kind: watchStep}, formatCommand("WATCH", d.key, d.temporaryKey))
		return
	}
	for _, key := range g.keys {
		g.addStep(step{kind: watchStep, key: key}, formatCommand("WATCH", key.name))
	}
}

// addValidation checks that no key has changed or expired. EXISTS is redirected if a key's slot has moved, which EXEC
// alone would not notice.
func (g *group) addValidation() {
	for _, key := range g.keys {
		g.addStep(step{key: key}, formatCommand("EXISTS", key.name))
	}
	if g.needsComparison = g.usesCounters; !g.usesCounters {
		g.addEmptyTransaction(validationStep)
	}
}

// runPipelines sends the pending steps of groups concurrently, and waits for all replies.
func (a *attempt) runPipelines(groups []*group) (stop *interruption) {
	if stop := a.recordBaselines(groups); stop != nil {
		return stop
	}
	exchanges := make([]*exchange, len(groups))
	for i, g := range groups {
		if len(g.steps) > 0 {
			exchanges[i] = a.startExchange(g.conn, g.frames, len(g.steps))
		}
	}
	var changedKeys []*trackedKey
	for i, g := range groups {
		if exchanges[i] == nil {
			continue
		}
		exchanges[i].awaitReplies()
		hasChanged, groupStop := a.consumeReplies(g, exchanges[i])
		if hasChanged {
			changedKeys = append(changedKeys, g.keys...)
		}
		if stop == nil {
			stop = groupStop
		}
	}
	switch {
	case stop != nil:
		return stop
	case changedKeys != nil:
		return recordConflict(changedKeys)
	}
	return a.compareWithBaselines(groups)
}

// consumeReplies takes the replies to the steps of g. hasChanged says that a validation has failed.
func (a *attempt) consumeReplies(g *group, e *exchange) (hasChanged bool, stop *interruption) {
	steps := g.steps
	g.frames, g.steps = nil, nil
	for i, reply := range e.replies {
		switch s := steps[i]; {
		case resp.IsError(reply) && (s.reply == nil || !a.isDataError(reply)):
			// Each redirect is followed, so that one retry serves all keys.
			if stop == nil || stop.cause == redirected {
				stop = a.classifyError(g, s.key, reply)
			}
		case s.reply != nil:
			*s.reply = reply
		case s.kind != plainStep:
			g.conn.isWatching = s.kind == watchStep
			hasChanged = hasChanged || s.kind == validationStep && resp.IsNull(reply)
		}
	}
	if stop == nil && e.isLost {
		stop = a.describeConnLoss(g.node, e.lossCause)
	}
	return hasChanged, stop
}

// isDataError reports whether the error reply to a query is for the operation to interpret.
func (a *attempt) isDataError(reply []byte) bool {
	return resp.HasCode(reply, "WRONGTYPE") || a.command.acceptsErrors && resp.HasCode(reply, "ERR") && !isDiscardedReply(reply)
}

// isDiscardedReply reports whether reply stands for one that did not fit into memory.
func isDiscardedReply(reply []byte) bool { return bytes.HasPrefix(reply, discardedReplyPrefix) }

// classifyError returns the interruption for an error reply in g, to a command that names key, which may be nil.
func (a *attempt) classifyError(g *group, key *trackedKey, reply []byte) *interruption {
	if cause, isAbort := bytes.CutPrefix(resp.Text(reply), []byte(resp.ExecAbortPrefix)); isAbort {
		reply = resp.Error(string(cause))
	}
	stop := &interruption{cause: failed, reply: reply, node: g.node, role: g.role}
	switch err := resp.ParseRetryable(reply); {
	case crossslot.IsDenied(reply):
		stop.cause = denied
	case isDiscardedReply(reply):
		stop.reply = a.usage.formatMemoryError()
	case resp.HasCode(reply, "READONLY"):
		stop.cause = unavailable
		a.Routing.Discovery.Refresh(g.node.Address)
	case err.IsClusterError():
		stop.cause = unavailable
		// The destination waits for its slot migration to end, since it cannot be written together with the temporary key.
		target := a.Routing.HandleError(err, g.node)
		if target != nil && (err.Cause == resp.Moved || g.role == sourceRole) {
			stop.cause = redirected
		}
		if key != nil && g.role == sourceRole {
			if key.askNode = nil; err.Cause == resp.Ask {
				key.askNode = target
			}
		}
	}
	return stop
}

// describeConnLoss returns the interruption for a connection to n that has closed because of cause, which may be nil.
func (a *attempt) describeConnLoss(n *routing.Node, cause error) *interruption {
	text := "ERR not run: node " + n.Address + " keeps closing the connection that reads for '" + a.Command.Name + "'"
	if n.IsUsable() && n.Member.HasOutputLimit {
		text += ", perhaps because a key exceeds its maxmemory-clients or client-output-buffer-limit"
	} else if cause != nil {
		text += ": " + cause.Error()
	}
	return &interruption{cause: disconnected, reply: resp.Error(text), node: n}
}
