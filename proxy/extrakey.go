package proxy

import (
	"time"

	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/acl"
	"github.com/slotwise/slotwise/proxy/scriptcall"
	"github.com/slotwise/slotwise/proxy/task"
)

// A node checks the user's key patterns for every key of a call, and EVAL and FCALL need both read and write access. So a
// key that the proxy adds to a call without keys could get NOPERM where one server would run the call.

// extraKeyPermission says whether a session's user may declare the extra key of its namespace in calls by one command.
type extraKeyPermission struct {
	isDenied  bool
	expiresAt time.Duration
}

// checkExtraKey sets call.HidesExtraKey for a call whose only key is the namespace's extra key. It returns false if it has
// stalled the client to probe the permission.
func (c *client) checkExtraKey(command parsedCommand, call *scriptCall) (ok bool) {
	w, s, name := c.worker, c.session, command.spec.Name
	if s.account.permissions.Check(acl.AllKeys) == acl.Allowed {
		return true
	}
	if permission := s.extraKeyPermissions[name]; w.now < permission.expiresAt {
		call.HidesExtraKey = permission.isDenied
		return true
	}
	// The empty text is an empty script, and neither a SHA nor a function.
	probe := resp.Command(name, "", "1", string(command.Args[scriptcall.FirstKeyIndex]))
	return c.suspendDuring(func(t *task.Task) {
		replies, _ := t.SendToAny(s, probe)
		permission := extraKeyPermission{expiresAt: t.Now() + acl.MaxAge} // hideDeniedExtraKeys corrects it if there was no answer
		if resp.HasCode(replies[0], "NOPERM") {
			permission = extraKeyPermission{!acl.IsCommandDenied(replies[0]), t.Now() + acl.MaxDenialAge}
		}
		if s.extraKeyPermissions == nil {
			s.extraKeyPermissions = map[string]extraKeyPermission{}
		}
		s.extraKeyPermissions[name] = permission
	})
}

// hideDeniedExtraKeys sets HidesExtraKey for the call r, or the calls of the transaction r, if the node's rejection in reply may be
// due to their extra key because the user's ACL has changed. It reports whether that has changed any call.
func (r *request) hideDeniedExtraKeys(reply []byte) (hasChanged bool) {
	if !resp.HasCode(reply, "NOPERM") || acl.IsCommandDenied(reply) {
		return false
	}
	requests := []*request{r}
	if r.transaction != nil {
		requests = r.transaction.queued.requests
	}
	for _, request := range requests {
		if call := &request.script; call.HasOnlyExtraKey() && !call.HidesExtraKey {
			call.HidesExtraKey, hasChanged = true, true
		}
	}
	if hasChanged {
		r.session.account.permissions.Invalidate()
		clear(r.session.extraKeyPermissions)
	}
	return hasChanged
}

// needsSeparateGuard reports whether the call r must have its guard checked by a command of its own, because the user might
// not be allowed to declare the guard key. A user who may not send MULTI tries the guard key first.
func (r *request) needsSeparateGuard() bool {
	permissions := r.session.account.permissions
	return r.script.HidesExtraKey ||
		r.script.HasBuiltKey && permissions.Check(acl.AllKeys) != acl.Allowed && permissions.Check(acl.Multi) != acl.Denied
}
