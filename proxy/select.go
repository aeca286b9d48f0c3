package proxy

import (
	"bytes"
	"cmp"
	"fmt"
	"math"
	"slices"
	"strconv"

	"github.com/slotwise/slotwise/internal/databases"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/acl"
	"github.com/slotwise/slotwise/proxy/keymap"
	"github.com/slotwise/slotwise/proxy/task"
	"github.com/slotwise/slotwise/slots"
)

// This file serves SELECT, and prepares the database that a MOVE or COPY names. docs/databases.md describes the result.

// defaultDatabaseCount is the number of databases of a server with the default configuration.
const defaultDatabaseCount = 16

var (
	outOfRangeReply    = resp.Error("ERR DB index is out of range")
	databaseCountFrame = resp.Command("CONFIG", "GET", "databases")
)

func (c *client) isInEmulatedDatabase() bool {
	database := c.attributes.GetDatabase()
	return database != 0 && c.worker.keyMapper.IsEmulated(database)
}

// dispatchSelect answers SELECT locally if the client's session stays the same.
func (c *client) dispatchSelect(command parsedCommand) (isConsumed bool) {
	index, ok := resp.ParseInt(command.Args[1])
	switch w, database := c.worker, int(index); {
	case !ok || index > math.MaxInt32 || index < math.MinInt32:
		return c.replyLocally(command.spec, resp.Error(resp.NotIntegerText))
	case database < 0:
		return c.replyLocally(command.spec, outOfRangeReply)
	case w.keyMapper.IsNamespace() || w.isDatabaseOpen(database) && w.keyMapper.GetNodeDatabase(database) == c.session.database:
		c.attributes.SetDatabase(database)
		c.hasSelectFailed = false
		return c.replyLocally(command.spec, resp.OKReply)
	default:
		current := c.session
		return c.serveInTask(command, func(c *client, t *task.Task) []byte { return c.selectDatabase(t, current, database) })
	}
}

// selectDatabase moves the client from session current to database. After NOPERM the client stays in its database. After any
// other error it has none, so that commands for the new one do not run in the old one: an application's previous server may have had
// more databases, and some client libraries ignore the error.
func (c *client) selectDatabase(t *task.Task, current *session, database int) []byte {
	if failure := c.worker.openDatabase(t, current.account, database); failure != nil {
		c.hasSelectFailed = c.hasSelectFailed || !resp.HasCode(failure, "NOPERM")
		return failure
	}
	s := current.account.getSession(sessionKey{protocol: current.protocol, database: c.worker.keyMapper.GetNodeDatabase(database), isNoTouch: current.isNoTouch})
	s.countClient(1)
	defer s.releaseOrRemove()
	if s != current {
		if replies, wasAnswered := t.SendToAny(s, resp.HelloFrame); !wasAnswered {
			c.hasSelectFailed = true
			return replies[0]
		}
		c.setSession(s)
	}
	c.attributes.SetDatabase(database)
	c.hasSelectFailed = false
	return resp.OKReply
}

// isDatabaseOpen reports whether database exists, and is known to be either native or emulated.
func (w *worker) isDatabaseOpen(database int) bool {
	return database <= slots.MaxDatabase && w.proxy.Databases.IsResolved(database)
}

// openDatabase checks that database exists and that the user of a may use it, and finds out whether it is emulated. It returns nil
// or an error reply. A database above slots.MaxDatabase can only be native.
func (w *worker) openDatabase(t *task.Task, a *account, database int) (failure []byte) {
	if w.isDatabaseOpen(database) {
		return nil
	}
	if database >= cmp.Or(w.proxy.DatabaseCount, defaultDatabaseCount) && !w.keyMapper.IsEmulated(database) {
		if failure = w.checkNodeRange(t, a, database); failure != nil {
			return failure
		}
	}
	if failure = w.awaitDatabase(t, a, database, databases.ForReading); failure != nil || !w.keyMapper.IsEmulated(database) {
		return failure
	}
	return awaitPermission(t, a.permissions, acl.UseDatabase(database))
}

// checkNodeRange returns nil if the nodes have database or are configured for that many, and otherwise an error reply.
func (w *worker) checkNodeRange(t *task.Task, a *account, database int) (failure []byte) {
	selectFrame := resp.Command("SELECT", strconv.Itoa(database))
	replies, wasAnswered := t.SendToAny(a.sessions[0].GetSelectProbeSession(), selectFrame, databaseCountFrame)
	switch {
	case !wasAnswered:
		return replies[0]
	case !resp.IsError(replies[0]):
		return nil
	case resp.IsError(replies[1]):
		if replies, wasAnswered = t.SendToAny(w.GetControlSession(), databaseCountFrame); !wasAnswered {
			return replies[0]
		}
	}
	if settings := replies[len(replies)-1]; !resp.IsError(settings) && database <= slots.MaxDatabase {
		if count, _ := resp.ParseInt(resp.Text(resp.Field(settings, "databases"))); int64(database) < count {
			return nil
		}
	}
	return outOfRangeReply
}

// prepareTargetDatabase checks the permissions of command, a MOVE or COPY, and opens the database that it names. It replaces an index
// that is out of range with -1, for which a node gives the error in the right order. Unless isReady, isConsumed is the result of dispatchCommand.
func (c *client) prepareTargetDatabase(command parsedCommand) (isReady, isConsumed bool) {
	w, s, requiredMode := c.worker, c.session, command.spec.GetRequiredMode()
	for index := range keymap.IterateDatabaseArguments(command.spec, command.Args) {
		database, isValid := keymap.ParseDatabase(command.Args[index])
		prepared := c.getPreparation()
		switch {
		case !isValid:
		case w.keyMapper.IsNamespace() && database != c.attributes.GetDatabase() && (c.transaction != nil || requiredMode > w.proxy.CrossSlot):
			return false, c.rejectCommand(command.spec, fmt.Sprintf("CROSSSLOT '%s' to another database of a namespace spans slots, "+
				"which needs --cross-slot %s and is not possible inside MULTI", command.spec.Name, requiredMode))
		case w.keyMapper.IsNamespace() && !w.namespaces.IsRegistered(database):
			return false, c.suspendDuring(func(t *task.Task) { w.namespaces.AwaitRegistration(t, database) })
		case w.keyMapper.IsNamespace(), w.isDatabaseOpen(database):
		case prepared == nil, prepared.failure == nil && database <= slots.MaxDatabase:
			return false, c.prepareCommand(func(t *task.Task) []byte { return w.openDatabase(t, s.account, database) })
		case bytes.Equal(prepared.failure, outOfRangeReply):
			var replaced resp.Request
			replaced.Set(slices.Replace(slices.Clone(command.Args), index, index+1, []byte("-1")))
			command.Index(replaced.Frame)
			isValid = false
		case prepared.failure != nil:
			return false, c.rejectCommand(command.spec, string(resp.Text(prepared.failure)))
		}
		if !isValid {
			break
		}
		if w.isHiddenFromNodes(database) {
			if isAllowed, isConsumed := c.requirePermission(command.spec, acl.UseDatabase(database)); !isAllowed {
				return false, isConsumed
			}
		}
	}
	if command.spec.Name == "move" { // it may be sent as another command
		return c.requirePermission(command.spec, acl.Move)
	}
	return true, false
}
