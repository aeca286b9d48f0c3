package proxy

import (
	"cmp"
	"math"

	"go.uber.org/zap"

	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/acl"
	"github.com/slotwise/slotwise/proxy/task"
)

// This file has the access checks that no node can make, and connects the core to package acl: session implements acl.Session.

// checkAccess rejects a command that names a reserved key, and a database or disabled command that the client's user
// may not use. If isAllowed is false, isConsumed is the result of dispatchCommand.
func (c *client) checkAccess(spec *commands.Command, args [][]byte) (isAllowed, isConsumed bool) {
	if errorText := c.worker.keyMapper.CheckReservedKeys(spec, args); errorText != "" {
		return false, c.rejectCommand(spec, errorText)
	}
	if spec.Has(commands.Disabled) {
		if isAllowed, isConsumed = c.requirePermission(spec, acl.ForDisabledCommand(spec.Name)); !isAllowed {
			return false, isConsumed
		}
	}
	permission := acl.None
	switch database := c.attributes.GetDatabase(); {
	case spec.Name == "select":
		return c.checkSelectAccess(spec, args[1])
	case spec.Name == "flushall" && (c.worker.keyMapper.IsNamespace() || c.worker.proxy.Databases.HasEmulated()):
		permission = acl.UseAllDatabases
	case !c.worker.isHiddenFromNodes(database):
		return true, false
	case spec.UsesDatabase() && !spec.Has(commands.Channels), spec.Name == "exec" && c.transaction != nil && c.transaction.key != nil:
		permission = acl.UseDatabase(database)
	}
	return c.requirePermission(spec, permission)
}

// isHiddenFromNodes reports whether database is above 0 but stored in the nodes' database 0, so that no node can check
// the permission to use it.
func (w *worker) isHiddenFromNodes(database int) bool {
	return database != 0 && w.keyMapper.GetNodeDatabase(database) == 0
}

// requirePermission is checkAccess for one permission.
func (c *client) requirePermission(spec *commands.Command, permission acl.Permission) (isAllowed, isConsumed bool) {
	denial, isKnown := c.checkPermission(permission, acl.MaxAge)
	return isKnown && denial == nil, denial != nil && c.rejectCommand(spec, string(resp.Text(denial)))
}

// checkSelectAccess is checkAccess for SELECT with argument.
func (c *client) checkSelectAccess(spec *commands.Command, argument []byte) (isAllowed, isConsumed bool) {
	permission := acl.Select
	database, isValid := resp.ParseInt(argument)
	if isValid = isValid && database >= 0 && database <= math.MaxInt32; isValid {
		permission = acl.SelectDatabase(int(database))
	}
	denial, isKnown := c.checkPermission(permission, acl.MaxAge)
	if isKnown && denial == nil && isValid && c.worker.isHiddenFromNodes(int(database)) {
		denial, isKnown = c.checkPermission(acl.UseDatabase(int(database)), acl.MaxAge)
	}
	if denial == nil {
		return isKnown, false
	}
	// After NOPERM the client stays in its database, as on one server. Any other error is one that the client does not expect.
	if !resp.HasCode(denial, "NOPERM") && c.transaction == nil && int(database) != c.attributes.GetDatabase() {
		c.hasSelectFailed = true
	}
	return false, c.rejectCommand(spec, string(resp.Text(denial)))
}

// GetUserName implements acl.Session.
func (s *session) GetUserName() string {
	return cmp.Or(s.account.getCredentials().User, acl.DefaultUser)
}

// FormatDenial implements acl.Session. The text has named the user since Redis 7.2, which also added CLIENT NO-TOUCH.
func (s *session) FormatDenial(name string) []byte {
	subject := "this user"
	if s.account.worker.hasServerCommand("client|no-touch") {
		subject = "User " + s.GetUserName()
	}
	return resp.Errorf("NOPERM %s has no permissions to run the '%s' command", subject, name)
}

// GetControlSession implements task.Session.
func (s *session) GetControlSession() task.Session { return s.account.worker.GetControlSession() }

// GetSelectProbeSession implements acl.Session.
func (s *session) GetSelectProbeSession() task.Session {
	return s.account.getSession(sessionKey{protocol: resp.RESP2, purpose: purposeSelectProbe})
}

// ReportUnreadableRules implements acl.Session. It logs one warning in the life of the process.
func (s *session) ReportUnreadableRules() {
	if p := s.account.worker.proxy; !p.hasReportedUnreadableRules.Swap(true) {
		p.Log.Warn("cannot enforce db= rules on databases beyond the nodes' cluster-databases; grant the control user +acl|getuser",
			zap.String("user", s.GetUserName()))
	}
}

// MayHaveDatabaseRules implements acl.Session. Valkey can be configured to report itself as Redis, but CLUSTERSCAN,
// which is as old as db=, still identifies it.
func (s *session) MayHaveDatabaseRules() bool {
	w := s.account.worker
	return w.helloReply == nil || resp.FieldText(w.helloReply, "server") != "redis" || w.commands.LookupName("clusterscan") != nil
}

// awaitPermission returns nil if permissions grant permission, and otherwise an error reply. It waits for a probe if necessary.
func awaitPermission(t *task.Task, permissions *acl.Cache, permission acl.Permission) (denial []byte) {
	for {
		if denial, isKnown := permissions.Authorize(permission, acl.MaxAge); isKnown {
			return denial
		}
		t.Await(func(done func()) { permissions.AfterProbe(permission, done) })
	}
}
