package pop

import (
	"bytes"
	"time"

	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/acl"
	"github.com/slotwise/slotwise/proxy/crossslot"
	"github.com/slotwise/slotwise/proxy/crossslot/keywatch"
	"github.com/slotwise/slotwise/proxy/task"
	"github.com/slotwise/slotwise/slots"
)

// probeKind is the attribute of a key that a keyProbe reads.
type probeKind int

const (
	existenceProbe probeKind = iota
	expiryProbe
)

func (kind probeKind) formatCommand(key []byte) []byte {
	if kind == expiryProbe {
		return resp.Command("PEXPIRETIME", string(key))
	}
	return keywatch.FormatProbe(string(key))
}

// probePermission identifies the permission of session to send probes of kind.
type probePermission struct {
	session task.Session
	kind    probeKind
}

// keyProbe reads an attribute of one key, concurrently with the other steps of its command.
type keyProbe struct {
	// session is nil if probes of the kind have recently been denied to both the client's user and the control user.
	probePermission
	service *Service
	task    *task.Task
	key     []byte

	isInFlight bool
	// reply is nil until a node has answered.
	reply []byte
}

// startProbe sends a probe of kind for key, if its node has a connection ready.
func (s *Service) startProbe(e *crossslot.Executor, kind probeKind, key []byte) *keyProbe {
	p := &keyProbe{probePermission: probePermission{s.chooseProbeSession(e, kind), kind}, service: s, task: e.Task, key: key}
	if n := e.Routing.GetOwner(slots.Of(key)); p.session != nil && n.IsUsable() {
		if conn, _ := p.session.GetConn(n); conn != nil {
			p.isInFlight = true
			conn.Send(kind.formatCommand(key), p)
		}
	}
	return p
}

func (s *Service) chooseProbeSession(e *crossslot.Executor, kind probeKind) task.Session {
	for _, session := range []task.Session{e.Session, e.ControlSession} {
		if deniedAt, isKnown := s.probeDeniedAt[probePermission{session, kind}]; !isKnown || e.Now()-deniedAt > acl.MaxDenialAge {
			return session
		}
	}
	return nil
}

// awaitReply returns the node's reply, or nil if there is none by deadline.
func (p *keyProbe) awaitReply(deadline time.Duration) []byte {
	for p.isInFlight && p.task.Now() < deadline {
		p.task.Pause(deadline)
	}
	return p.reply
}

// awaitExistence returns the result of an existenceProbe. One of the client's user that was unsent, lost or redirected is
// repeated until deadline. The key counts as existing if the probe fails, so that a pop follows and reports the error.
func (p *keyProbe) awaitExistence(deadline time.Duration) (mayExist, hasTimedOut bool) {
	reply := p.awaitReply(deadline)
	if p.session == p.task.Session && (reply == nil || resp.IsError(reply) && !keywatch.IsRefusal(reply)) {
		request := task.Request{Session: p.session, Frame: p.kind.formatCommand(p.key), Deadline: deadline}
		result := p.task.Send(request, task.KeyTarget(p.key))
		reply, hasTimedOut = result.Reply, !result.WasAnswered() && p.task.Now() >= deadline
	}
	return reply == nil || !resp.IsNull(reply), hasTimedOut
}

// ReceiveReply implements task.Receiver.
func (p *keyProbe) ReceiveReply(reply []byte) bool {
	if p.isInFlight, p.reply = false, bytes.Clone(reply); keywatch.IsRefusal(reply) {
		storeBounded(p.service.probeDeniedAt, p.probePermission, p.task.Now())
	}
	p.task.Wake()
	return true
}

// HandleConnLoss implements task.Receiver.
func (p *keyProbe) HandleConnLoss(error) {
	p.isInFlight = false
	p.task.Wake()
}
