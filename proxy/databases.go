package proxy

import (
	"context"
	"errors"

	"go.uber.org/zap"

	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/databases"
	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/keymap"
	"github.com/slotwise/slotwise/proxy/task"
)

// This file connects the core to package databases.

// awaitDatabase repeats Databases.Resolve for database, which the user of a may select, until that succeeds. It returns nil or
// an error reply.
func (w *worker) awaitDatabase(t *task.Task, a *account, database int, access databases.Access) (failure []byte) {
	for credentials := a.getCredentials(); ; t.Sleep(task.PollInterval) {
		var err error
		timeout := t.Routing.WaitTimeout
		t.RunBlocking(func() {
			ctx, cancel := context.WithTimeout(context.Background(), timeout+databases.MaxResolveDuration)
			defer cancel()
			err = w.proxy.Databases.Resolve(ctx, database, access, func() redisclient.Credentials { return credentials })
		})
		switch {
		case err == nil:
			t.RestartTimeout(t.Now())
			return nil
		case redisclient.HasCode(err, "OOM"):
			return resp.Error("OOM command not allowed when used memory > 'maxmemory'.")
		case redisclient.IsRejected(err), errors.Is(err, databases.ErrTooManyDatabases), errors.Is(err, databases.ErrRevoked), t.IsExpired():
			return resp.Errorf("ERR not run: database %d cannot be used: %v", database, err)
		}
	}
}

// prepareWrite waits until each emulated database in which command may create a key has its marker. Unless isReady,
// isConsumed is the result of dispatchCommand.
func (c *client) prepareWrite(command parsedCommand) (isReady, isConsumed bool) {
	w, spec, database := c.worker, command.spec, c.attributes.GetDatabase()
	lacksMarker := func(database int) bool {
		return w.keyMapper.IsEmulated(database) && !w.proxy.Databases.IsWritable(database)
	}
	if keymap.MayNameDatabase(spec) {
		for index := range keymap.IterateDatabaseArguments(spec, command.Args) {
			if target, isValid := keymap.ParseDatabase(command.Args[index]); isValid && lacksMarker(target) {
				database = target
			}
		}
	}
	if !lacksMarker(database) || !spec.MayWrite() || !spec.UsesDatabase() || spec.Class == commands.Cluster {
		return true, false
	} else if prepared := c.getPreparation(); prepared != nil && prepared.failure != nil {
		return false, c.rejectCommand(spec, string(resp.Text(prepared.failure)))
	}
	a, target := c.session.account, database // a copy, so that database stays on the stack
	return false, c.prepareCommand(func(t *task.Task) []byte { return w.awaitDatabase(t, a, target, databases.ForWriting) })
}

// SpawnTask implements fanout.Worker.
func (w *worker) SpawnTask(body func(*task.Task)) { w.scheduler.Spawn(body) }

// CloseDatabaseClients closes the clients that have selected database before it changed between native and emulated.
func (p *Proxy) CloseDatabaseClients(database int) {
	p.Log.Warn("closing the clients of a database, since proxies have disagreed on whether it is emulated; give all nodes the same cluster-databases",
		zap.Int("database", database))
	p.postToWorkers(func(w *worker) {
		for _, c := range w.clients {
			if c.session != nil && !w.keyMapper.IsNamespace() && c.attributes.GetDatabase() == database {
				c.Close()
			}
		}
	})
}
