package namespace

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/routing"
	"github.com/slotwise/slotwise/proxy/scriptcall"
	"github.com/slotwise/slotwise/proxy/task"
	"github.com/slotwise/slotwise/slots"
)

// errUnstable ends an attempt that met a slot migration, a failover or a lost connection.
var errUnstable = errors.New("CLUSTERDOWN not run: a slot of a namespace is migrating, or its shard is down")

// operation is the work of one client command. It may take any time while it progresses, but each of its steps, and
// all its retries together, must end within timeout.
type operation struct {
	*Keyspace
	t       *task.Task
	timeout time.Duration
	// readers are the sessions that may list keys, in order of preference. No name reaches the client unless a node
	// has accepted its own command.
	readers []task.Session
	// nodes caches describeNode.
	nodes map[*routing.Node]nodeDescription
}

func (k *Keyspace) newOperation(t *task.Task) *operation {
	return &operation{
		Keyspace: k, t: t, timeout: t.Routing.WaitTimeout,
		readers: []task.Session{t.Session, k.worker.GetControlSession()}, nodes: map[*routing.Node]nodeDescription{},
	}
}

// restartTimeout gives the next step the whole timeout.
func (o *operation) restartTimeout() {
	o.t.RestartTimeout(o.t.Now() + o.timeout - o.t.Routing.WaitTimeout)
}

// retryAttempts repeats attempt while it returns errUnstable, until timeout after the first time that it does.
func (o *operation) retryAttempts(attempt func() error) error {
	err := attempt()
	for deadline := o.t.Now() + o.timeout; errors.Is(err, errUnstable) && o.t.Now() < deadline; err = attempt() {
		o.t.Sleep(task.PollInterval)
		o.restartTimeout()
	}
	return err
}

// formatError returns the error reply for err.
func (o *operation) formatError(err error) []byte {
	switch {
	case !o.t.IsCommitted():
		return resp.Error(err.Error())
	case errors.Is(err, errUnstable):
		err = errors.New("a slot is migrating, or a shard is down")
	}
	return resp.Errorf("ERR '%s' is only partly done; send it again. The cause: %v", o.t.Command.Name, err)
}

// sendFrames pipelines frames to n in session, and returns their replies, which may be errors.
func (o *operation) sendFrames(session task.Session, n *routing.Node, isWrite bool, frames ...[]byte) ([][]byte, error) {
	result := o.t.SendPipeline(session, n, isWrite, frames...)
	switch {
	case result.Failure != nil:
		return nil, redisclient.ParseError(result.Failure)
	case result.Replies == nil:
		return nil, errUnstable
	case isWrite && session == o.t.Session:
		o.worker.RecordWrite(o.t, result.Conn)
	}
	o.restartTimeout()
	return result.Replies, nil
}

// checkReply returns the error in a reply from n: errUnstable if it is a redirect or transient.
func (o *operation) checkReply(n *routing.Node, reply []byte) error {
	if retryable := resp.ParseRetryable(reply); retryable.IsClusterError() {
		o.t.Routing.HandleError(retryable, n)
		return errUnstable
	} else if resp.HasCode(reply, "READONLY") {
		o.t.Routing.Discovery.Refresh(n.Address)
		return errUnstable
	}
	return redisclient.ParseError(reply)
}

// readReplies sends reads to n as the first reader that may send them all, followed by a guard for each of tags.
// guardErrors has errUnstable for each tag whose slot n does not hold completely.
func (o *operation) readReplies(n *routing.Node, tags [][]byte, frames ...[]byte) (replies [][]byte, guardErrors []error, err error) {
	guards := make([][]byte, len(tags))
	for i, tag := range tags {
		guards[i] = scriptcall.AppendGuardCheck(nil, tag, slots.Of(tag))
	}
	for _, session := range o.readers {
		candidates, err := o.sendFrames(session, n, false, slices.Concat(frames, guards)...)
		if err != nil {
			return nil, nil, err
		}
		if !slices.ContainsFunc(candidates[:len(frames)], redisclient.IsDeniedReply) {
			replies = candidates
			break
		}
		if replies == nil { // the client is told of its own user's denial
			replies = candidates
		}
	}
	replies, guardReplies := replies[:len(frames)], replies[len(frames):]
	for _, reply := range replies {
		if err := o.checkReply(n, reply); err != nil {
			return nil, nil, err
		}
	}
	if slices.ContainsFunc(guardReplies, redisclient.IsDeniedReply) {
		if guardReplies, err = o.sendFrames(o.worker.GetControlSession(), n, false, guards...); err != nil {
			return nil, nil, err
		}
	}
	for _, reply := range guardReplies {
		guardErr := o.checkReply(n, reply)
		if redisclient.IsDenied(guardErr) { // as for a script, no user may check the guard
			guardErr = nil
		}
		guardErrors = append(guardErrors, guardErr)
	}
	return replies, guardErrors, nil
}

// readReply is readReplies for one frame, and fails if any guard does.
func (o *operation) readReply(n *routing.Node, frame []byte, tags ...[]byte) ([]byte, error) {
	replies, guardErrors, err := o.readReplies(n, tags, frame)
	if err = cmp.Or(err, cmp.Or(guardErrors...)); err != nil {
		return nil, err
	}
	return replies[0], nil
}

func (o *operation) getOwner(tag []byte) *routing.Node { return o.t.Routing.GetOwner(slots.Of(tag)) }

// listPrimaries returns the primaries, once they cover all slots.
func (o *operation) listPrimaries() ([]*routing.Node, error) {
	if failure := o.t.AwaitSlotCoverage(); failure != nil {
		return nil, redisclient.ParseError(failure)
	}
	return slices.Clone(o.t.Routing.Primaries), nil
}

// visitNodes calls visit concurrently for each of nodes, with a copy of o that has a task of its own. It returns the
// error of the first call that fails.
func (o *operation) visitNodes(nodes []*routing.Node, visit func(*operation, *routing.Node) error) (err error) {
	task.ForkEach(o.t, nodes, func(t *task.Task, _ int, n *routing.Node) {
		child := *o
		child.t = t
		visitErr := visit(&child, n)
		if err = cmp.Or(err, visitErr); t.IsCommitted() {
			o.t.Commit()
		}
	})
	if err == nil {
		o.restartTimeout()
	}
	return err
}

// visitPrimaries is visitNodes for the result of listPrimaries.
func (o *operation) visitPrimaries(visit func(*operation, *routing.Node) error) error {
	primaries, err := o.listPrimaries()
	if err != nil {
		return err
	}
	return o.visitNodes(primaries, visit)
}

// nodeDescription has what determines the cost of a SCAN for one hash tag on a node.
type nodeDescription struct {
	// scansBySlot: the scan visits only the tag's slot, as from Redis 7.4 and Valkey 8 on.
	scansBySlot bool
	// keyCount is the size of the node's database 0, or -1 if the control user may not ask for it.
	keyCount int64
}

func (o *operation) describeNode(n *routing.Node) (nodeDescription, error) {
	description, isKnown := o.nodes[n]
	if isKnown {
		return description, nil
	}
	replies, err := o.sendFrames(o.worker.GetControlSession(), n, false, resp.HelloFrame, infoKeyspaceFrame)
	if err != nil {
		return description, err
	}
	var major, minor int
	if !resp.IsError(replies[0]) {
		_, _ = fmt.Sscanf(resp.FieldText(replies[0], "version"), "%d.%d", &major, &minor) // an unknown version costs only time
	}
	description = nodeDescription{scansBySlot: major > 7 || major == 7 && minor >= 4, keyCount: -1}
	if !resp.IsError(replies[1]) {
		description.keyCount = redisclient.ParseInfo(string(resp.Text(replies[1]))).KeyCounts()[0]
	}
	o.nodes[n] = description
	return description, nil
}
