package proxy

import (
	"github.com/slotwise/slotwise/proxy/gather"
	"github.com/slotwise/slotwise/proxy/routing"
	"github.com/slotwise/slotwise/proxy/task"
)

// This file connects the core to package gather.

// addGatheringHandlers adds the handlers of package gather to handlers, and returns that map.
func (w *worker) addGatheringHandlers(handlers map[string]task.Handler) map[string]task.Handler {
	gather.AddHandlers(handlers, w, w.keyMapper)
	return handlers
}

// GetDedicatedSession implements gather.Worker.
func (w *worker) GetDedicatedSession(t *task.Task) task.Session {
	return dedicatedSession{Session: t.Session, client: t.Client.(*client)}
}

// dedicatedSession is a client's session, but gives each command a dedicated connection until its reply arrives.
type dedicatedSession struct {
	task.Session
	client *client
}

// GetConn implements task.Session.
func (s dedicatedSession) GetConn(n *routing.Node) (_ task.Conn, failure []byte) {
	conn, failure := s.client.getDedicatedConn(s.Session.(*session), n)
	if conn == nil {
		return nil, failure
	}
	return &dedicatedExchange{client: s.client, conn: conn}, nil
}

// dedicatedExchange is one use of a dedicated connection. It passes the replies to Receiver.
type dedicatedExchange struct {
	task.Receiver
	client *client
	conn   *backendConn
}

// Send implements task.Conn.
func (e *dedicatedExchange) Send(frames []byte, receiver task.Receiver) {
	e.Receiver = receiver
	e.client.claimConn(e.conn)
	e.conn.Send(frames, e)
}

// ReceiveReply implements task.Receiver.
func (e *dedicatedExchange) ReceiveReply(reply []byte) (isLast bool) {
	if isLast = e.Receiver.ReceiveReply(reply); isLast {
		e.conn.returnToPool()
	}
	return isLast
}
