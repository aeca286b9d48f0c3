package proxy

import "github.com/slotwise/slotwise/proxy/task"

// This file connects the core to package namespace: worker implements its Worker.

// dispatchInNamespace delays command until the client's database is registered, and serves it in a task if it is a
// whole-keyspace command that can take many steps. Unless isHandled, the command goes on to key mapping. isConsumed
// is the result of dispatchCommand.
func (c *client) dispatchInNamespace(command parsedCommand) (isHandled, isConsumed bool) {
	w, database := c.worker, c.attributes.GetDatabase()
	if !w.namespaces.IsRegistered(database) && c.session != nil && (database == 0 || command.spec.UsesDatabase()) {
		return true, c.suspendDuring(func(t *task.Task) { w.namespaces.AwaitRegistration(t, database) })
	}
	if c.transaction == nil && w.keyMapper.IsServedInSteps(command.spec, command.Args) {
		return true, c.runHandler(w.commands.getHandler(command.spec), command)
	}
	return false, false
}

// UseDatabase implements namespace.Worker.
func (w *worker) UseDatabase(original task.Session, database int, use func(task.Session)) {
	current := original.(*session)
	key := current.sessionKey
	key.database = database
	other := current.account.getSession(key)
	other.countClient(1)
	defer other.releaseOrRemove()
	use(other)
}

// RecordWrite implements namespace.Worker.
func (w *worker) RecordWrite(t *task.Task, conn task.Conn) {
	c := t.Client.(*client)
	c.writes.Record(c, conn.(*backendConn), w.now)
}
