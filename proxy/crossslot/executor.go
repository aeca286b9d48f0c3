package crossslot

import (
	"strings"

	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/task"
)

// Worker is what an Executor needs from the proxy's core.
type Worker interface {
	// AcquireControlSession returns the control user's session with the protocol and database of original.
	AcquireControlSession(original task.Session) (session task.Session, release func())
	// RecordWrite makes the next WAIT of t's client cover what has been sent on conn.
	RecordWrite(t *task.Task, conn task.Conn)
	// GetClientName returns the name by which clients know a stored key.
	GetClientName(stored []byte) []byte
}

// Handler serves the command in an Executor's task, whose stored keys span slots, and returns the reply.
type Handler func(*Executor) []byte

// Executor sends the steps of one cross-slot command. A step is a command that the proxy sends in order to serve it.
type Executor struct {
	*task.Task
	worker Worker
	// ControlSession is the control user's counterpart of the task's Session.
	ControlSession task.Session

	// awaitProbe is nil until the permission probe has started. denial is its result.
	awaitProbe func()
	denial     []byte
}

// Serve returns the reply of handler to the command in t.
func Serve(t *task.Task, worker Worker, handler Handler) []byte {
	session, release := worker.AcquireControlSession(t.Session)
	defer release()
	e := &Executor{Task: t, worker: worker, ControlSession: session}
	reply := handler(e)
	if e.awaitProbe != nil {
		e.awaitProbe()
	}
	return reply
}

// StartAuthorization sends the probe whose result Authorize returns, so that other steps can share its round trip.
//
// The probe is the client's whole command. A node checks permissions before slots, so it answers with NOPERM or
// CROSSSLOT and runs nothing. The server must therefore see keys of several slots in it.
func (e *Executor) StartAuthorization() {
	if e.awaitProbe != nil {
		return
	}
	e.awaitProbe = e.Fork(func(t *task.Task) {
		// A node reports CLUSTERDOWN for an unassigned slot only after it has checked the permissions.
		if replies, wasAnswered := t.SendToAny(t.Session, t.Frame); !wasAnswered || !resp.HasAnyCode(replies[0], "CROSSSLOT", "CLUSTERDOWN") {
			e.denial = replies[0]
		}
	})
}

// Authorize returns the reply for the client unless its user may run the command. A handler calls it before it changes
// data as the control user or returns anything that a step has read.
func (e *Executor) Authorize() (denial []byte) {
	e.StartAuthorization()
	e.awaitProbe()
	return e.denial
}

// ExpireAuthorization makes the next Authorize probe again. A command that has blocked may have lost its permission.
func (e *Executor) ExpireAuthorization() {
	if e.awaitProbe != nil {
		e.awaitProbe()
	}
	e.awaitProbe, e.denial = nil, nil
}

// SendStep sends request, one command that names keys in one slot, as the client's user. If that user lacks a
// permission, but may run the client's command, it sends request again as the control user.
func (e *Executor) SendStep(request task.Request, target task.Target) task.Result {
	request.Session = e.Session
	result := e.Send(request, target)
	if !IsDenied(result.Reply) {
		return result
	}
	if denial := e.Authorize(); denial != nil {
		return task.Result{Reply: denial}
	}
	request.Session = e.ControlSession
	if result = e.Send(request, target); IsDenied(result.Reply) {
		result.Reply = e.FormatStepDenial(result.Reply)
	}
	return result
}

// IsDenied reports whether reply is a node's refusal for lack of a permission.
func IsDenied(reply []byte) bool { return resp.HasCode(reply, "NOPERM") }

// FormatStepDenial returns the client's reply if the control user got denial for a step.
func (e *Executor) FormatStepDenial(denial []byte) []byte {
	return resp.Errorf("NOPERM '%s' over several slots needs a permission that the proxy's control user lacks: %s",
		e.Command.Name, strings.TrimPrefix(string(resp.Text(denial)), "NOPERM "))
}

// RecordWrite makes the client's next WAIT cover a step that was sent on conn, which may be nil.
func (e *Executor) RecordWrite(conn task.Conn) {
	if conn != nil {
		e.worker.RecordWrite(e.Task, conn)
	}
}

// GetClientName returns the name by which clients know a stored key.
func (e *Executor) GetClientName(stored []byte) []byte { return e.worker.GetClientName(stored) }
