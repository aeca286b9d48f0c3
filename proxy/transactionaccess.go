package proxy

import (
	"bytes"

	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/acl"
	"github.com/slotwise/slotwise/proxy/task"
)

// One server runs nothing of a transaction in which it denies a command. So before a transaction runs in several steps, one node
// is sent all of its commands in a probe: a MULTI that is certain to be aborted. A node checks permissions before slots.

// abortingFrame has too few arguments, so a node aborts the transaction, and does not store the commands that follow.
var abortingFrame = resp.Command("ECHO")

// transactionAuthorization is the state of that check.
type transactionAuthorization struct {
	isKnown bool
	// failure, if set, is the reply to EXEC.
	failure []byte
}

// authorizeTransaction returns the reply to EXEC unless the client's user may run all commands of the open transaction. If isKnown
// is false, it has suspended the client.
func (c *client) authorizeTransaction(state *transactionAuthorization) (failure []byte, isKnown bool) {
	if state.isKnown {
		return state.failure, true
	}
	tx, s, permission := c.transaction, c.session, acl.UnrestrictedData
	if tx.notification == commands.Publish {
		permission = acl.UnrestrictedChannels
	}
	if !s.account.permissions.IsDenied(permission) {
		if denial, isKnown := c.checkPermission(permission, acl.MaxAge); !isKnown || denial == nil {
			state.isKnown = isKnown
			return nil, isKnown
		}
	}
	// Without the permission to MULTI, the probe's commands would run.
	switch denial, isKnown := c.checkPermission(acl.Multi, acl.MaxAge); {
	case !isKnown:
		return nil, false
	case denial != nil:
		return resp.Error(formatExecAbort(string(resp.Text(denial)))), true
	}
	return nil, c.suspendDuring(func(t *task.Task) {
		for index := 0; c.transaction == tx && index < len(tx.queued.entries) && state.failure == nil; {
			var frames [][]byte
			frames, index = tx.queued.collectProbeFrames(index)
			t.RestartTimeout(t.Now())
			state.failure = sendTransactionProbe(t, s, frames)
		}
		state.isKnown = true
	})
}

// collectProbeFrames returns copies of the frames of the entries from index on, until they exceed maxSharedFrame, and the
// index of the next entry.
func (q *queuedCommands) collectProbeFrames(index int) (frames [][]byte, nextIndex int) {
	for size := 0; index < len(q.entries) && size <= maxSharedFrame; index++ {
		// The extra key of a namespace is left out of a call if the user may not declare it.
		if entry := q.entries[index]; !entry.request.isFinished && !entry.request.script.HidesExtraKey {
			frame := q.getFrame(entry)
			frames, size = append(frames, bytes.Clone(frame)), size+len(frame)
		}
	}
	return frames, index
}

// sendTransactionProbe returns the reply to EXEC unless a node confirms that the user of s may run the commands in frames.
func sendTransactionProbe(t *task.Task, s *session, frames [][]byte) (failure []byte) {
	key := s.sessionKey
	if len(frames) > 0 && len(frames[len(frames)-1]) > maxSharedFrame {
		key.purpose = purposeSelectProbe // a node may close the connection for such a frame, which must harm only probes
	}
	s = s.account.getSession(key)
	s.countClient(1)
	defer s.releaseOrRemove()
	replies, wasAnswered := t.SendToAny(s, append(append([][]byte{resp.MultiFrame, abortingFrame}, frames...), resp.ExecFrame)...)
	switch {
	case !wasAnswered:
		return replies[0]
	case resp.IsError(replies[0]):
		s.account.permissions.Invalidate()
		return multiDeniedReply
	}
	for _, reply := range replies {
		if resp.HasCode(reply, "NOPERM") {
			return resp.Error(formatExecAbort(string(resp.Text(reply))))
		}
	}
	if reply := replies[len(replies)-1]; bytes.Contains(reply, []byte("NOPERM")) { // for EXEC itself
		return reply
	}
	return nil
}
