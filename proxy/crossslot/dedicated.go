package crossslot

import (
	"github.com/slotwise/slotwise/proxy/routing"
	"github.com/slotwise/slotwise/proxy/task"
)

// MaxSharedStep is the size above which a step needs SendDedicated. A node can be configured to close a connection for a
// larger command.
const MaxSharedStep = 512 << 10

// SendDedicated is Task.Send over a dedicated connection, where a large command or reply delays no other client.
func SendDedicated(t *task.Task, request task.Request, target task.Target) task.Result {
	session := NewDedicatedSession(t, request.Session)
	request.Session = session
	result := t.Send(request, target)
	session.End(!result.WasAnswered())
	return result
}

// DedicatedSession is a session whose GetConn claims a dedicated connection, for one command at a time.
type DedicatedSession struct {
	task.Session
	task *task.Task
	conn task.DedicatedConn
}

// NewDedicatedSession returns a session in which t claims connections of session. The caller must call End.
func NewDedicatedSession(t *task.Task, session task.Session) *DedicatedSession {
	return &DedicatedSession{Session: session, task: t}
}

// End releases the claimed connection, or closes it if mayHavePendingReply is set.
func (s *DedicatedSession) End(mayHavePendingReply bool) {
	if mayHavePendingReply && s.conn != nil {
		s.conn.Close()
	} else {
		s.releaseConn()
	}
}

// GetConn implements task.Session.
func (s *DedicatedSession) GetConn(n *routing.Node) (task.Conn, []byte) {
	s.releaseConn()
	conn, failure := s.task.ClaimConn(s.Session, n)
	if conn == nil {
		return nil, failure
	}
	s.conn = conn
	return conn, nil
}

func (s *DedicatedSession) releaseConn() {
	if s.conn != nil {
		s.conn.Release()
		s.conn = nil
	}
}
