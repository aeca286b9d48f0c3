package proxy

import (
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/acl"
	"github.com/slotwise/slotwise/proxy/crossslot"
	"github.com/slotwise/slotwise/proxy/crossslot/keylease"
	"github.com/slotwise/slotwise/proxy/crossslot/msetnx"
	"github.com/slotwise/slotwise/proxy/routing"
	"github.com/slotwise/slotwise/proxy/task"
)

// This file connects the core to package keylease. The parts of an MSET stay in their slot queues, and so keep their
// order. They wait there until the lease is held, and are sent as scripts that check its deadline.

// newLeaseHandlers returns the cross-slot handlers of package msetnx. Unlike handler.run, they take a command of any size.
func (w *worker) newLeaseHandlers() map[string]*handler {
	serve := func(e *crossslot.Executor) []byte {
		return msetnx.Serve(e, e.Session.(*session).database, w.AcquireKeyLease)
	}
	run := func(_ *client, t *task.Task) []byte { return crossslot.Serve(t, w, serve) }
	h := &handler{dispatch: func(c *client, command parsedCommand) bool { return c.serveInTask(command, run) }}
	return map[string]*handler{"msetnx": h, "msetex": h}
}

// AcquireKeyLease is keylease.Manager.Acquire for the user of t.
func (w *worker) AcquireKeyLease(t *task.Task, storedKeys [][]byte) (l *keylease.Lease, failure []byte) {
	return w.keyLeases.Acquire(t, t.Session.(*session).listKeyLeaseSessions(), storedKeys)
}

// keyLeaseSession is a session whose commands have small replies, so that they need no exclusive connections.
type keyLeaseSession struct{ *session }

// GetConn implements task.Session.
func (s keyLeaseSession) GetConn(n *routing.Node) (task.Conn, []byte) {
	conn, failure := s.getSharedConn(n)
	if conn == nil {
		return nil, failure
	}
	return conn, nil
}

// listKeyLeaseSessions returns keylease.Options.Sessions. The user's own is preferred, since its connections are open.
func (s *session) listKeyLeaseSessions() []task.Session {
	a := s.account
	own := keyLeaseSession{a.getSession(sessionKey{protocol: s.protocol})}
	control := keyLeaseSession{a.worker.getDefaultSession(acl.Identity{Kind: acl.ControlUser})}
	if a.permissions.Check(acl.Eval) == acl.Denied || a.permissions.Check(acl.AllKeys) == acl.Denied {
		return []task.Session{control, own}
	}
	return []task.Session{own, control}
}

// joinKeyLease has the split MSET r, whose keys are at keyIndexes of parsed, written under a lease.
func (r *request) joinKeyLease(parsed *resp.Request, keyIndexes []int) {
	c, s := r.client, &r.split
	c.keyLease = c.worker.keyLeases.JoinBatch(c.keyLease, func() keylease.Options {
		return keylease.Options{
			Origin:   task.Origin{Client: c, Command: r.command, ArrivedAt: r.arrivedAt},
			Sessions: c.session.listKeyLeaseSessions(),
			OnChange: func() { c.slotQueues.forEach((*slotQueue).scheduleSend) },
			IsPaused: func() bool { return c.replies.pausedConns != nil },
		}
	})
	s.keyLease = c.keyLease
	for _, index := range keyIndexes {
		s.leaseTables |= s.keyLease.AddKey(parsed.Args[index])
	}
	s.keyLease.AddWriteSize(len(parsed.Frame))
	r.chargeBytes(len(parsed.Frame)) // for the results of getFencedFrame
}

// leaveKeyLease undoes joinKeyLease, once all parts of r have finished.
func (r *request) leaveKeyLease() {
	if c := r.client; r.split.keyLease.RemoveCommand() && c.keyLease == r.split.keyLease {
		c.keyLease = nil
	}
}

func (r *request) isUnderKeyLease() bool { return r.parent != nil && r.parent.split.keyLease != nil }

// sendUnderKeyLease is sendCommand for a request that isUnderKeyLease.
func (q *slotQueue) sendUnderKeyLease(r *request, conn *backendConn) bool {
	s := &r.parent.split
	isReady, failure := s.keyLease.CheckWrite(s.leaseTables)
	if failure != nil && q.inFlight.count == 0 {
		q.client.recordDroppedWrite(r.command, r.order.sequence)
		q.failRequest(r, failure)
		return true
	} else if !isReady {
		return false
	}
	if _, isKnown := s.keyLease.GetDeadline(conn.node); !isKnown || r.session.account.permissions.Check(acl.Eval) == acl.Unknown {
		return q.waitForPermissions(r)
	}
	if !q.sendCommand(r, conn) {
		return false
	}
	s.keyLease.CountWrite(q.slot, 1)
	// A user may be denied the script but not the MSET, which could not be sent again once a follower had overtaken it.
	q.inFlight.isSealed = q.inFlight.isSealed || r.split.isFenced && !conn.worker.keyLeases.IsAllowed(r.session)
	return true
}

// getFencedFrame is getFrameFor for a request that isUnderKeyLease. A user who may not run the script sends the MSET itself.
func (r *request) getFencedFrame(conn *backendConn) []byte {
	w := conn.worker
	deadline, _ := r.parent.split.keyLease.GetDeadline(conn.node)
	r.split.isFenced = deadline != 0 && r.session.account.permissions.Check(acl.Eval) == acl.Allowed && !w.keyLeases.IsDenied(r.session)
	if !r.split.isFenced {
		return r.frame
	}
	w.reparsed.Index(r.frame)
	if len(r.frame) > maxPooledBuffer/2 { // the socket may keep a large frame
		return keylease.AppendFencedMSET(make([]byte, 0, len(r.frame)+keylease.MaxFenceSize), w.reparsed.Args, deadline)
	}
	w.scratch = keylease.AppendFencedMSET(w.scratch[:0], w.reparsed.Args, deadline)
	return w.scratch
}

// retryIfFenceFailed sends a request that isUnderKeyLease again if reply is an error that a plain MSET might not
// have got, and reports whether it does so. The script has written nothing then.
func (r *request) retryIfFenceFailed(conn *backendConn, reply []byte) bool {
	switch {
	case !r.split.isFenced:
		return false
	case !resp.IsError(reply):
		conn.worker.keyLeases.RecordPermission(r.session, false)
		return false
	case keylease.IsWriteRefusal(reply):
		return false
	case keylease.IsLateWrite(reply):
		r.parent.split.keyLease.RecordLateWrite(conn.node)
	default:
		conn.worker.keyLeases.RecordPermission(r.session, true)
	}
	r.retryAfterError(reply, r.countAttempt())
	return true
}
