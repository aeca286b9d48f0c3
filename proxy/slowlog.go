package proxy

import (
	"slices"
	"strings"
	"time"

	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/acl"
	"github.com/slotwise/slotwise/proxy/fanout"
	"github.com/slotwise/slotwise/proxy/slowlog"
	"github.com/slotwise/slotwise/proxy/task"
)

// This file connects the core to package slowlog: worker implements its Worker. slowlogrecord.go records the commands.

// barrierTimeout is how long a read of the logs waits for the replies to the commands that may be in them.
const barrierTimeout = 500 * time.Millisecond

type slowLogWorkerState struct {
	slowlog.Recorder
	server *slowlog.Server
	// originFrame is a reused buffer.
	originFrame []byte
}

// setUpSlowLog initializes w.slowLog, and returns the handlers of its commands.
func (w *worker) setUpSlowLog() map[string]*handler {
	server := &slowlog.Server{
		Worker: w, Log: &w.proxy.slowLog, KeyMapper: w.keyMapper, Namespaces: w.namespaces, ReplicaReads: w.proxy.ReplicaReads,
		ResetPrimaries: fanout.ApplyToShards,
	}
	w.slowLog = slowLogWorkerState{Recorder: slowlog.NewRecorder(w.proxy.Memory.GetLimit()), server: server}
	setConfig := w.commands.handlersByName["config|set"].run
	handlers := map[string]*handler{"config|set": {run: func(c *client, t *task.Task) []byte {
		reply := setConfig(c, t)
		if !resp.IsError(reply) && slices.ContainsFunc(t.Args, isLogThresholdSetting) {
			server.Log.MarkReconfigured(w.now)
			w.forEachWorker(t, (*worker).updateSlowLog)
			w.proxy.ControlPlane.Refresh("")
		}
		return reply
	}}}
	for subcommand, serve := range map[string]task.Handler{"get": server.ServeGet, "len": server.ServeLen, "reset": server.ServeReset} {
		h := &handler{run: func(_ *client, t *task.Task) []byte { return serve(t) }}
		handlers["slowlog|"+subcommand], handlers["commandlog|"+subcommand] = h, h
	}
	return handlers
}

func isLogThresholdSetting(name []byte) bool {
	lowerName := strings.ToLower(string(name))
	return lowerName == "commandlog-execution-slower-than" || slices.Contains(redisclient.LogThresholdSettings[:], lowerName)
}

// updateSlowLog gives the recorder the lowest thresholds of the nodes, and has their logs read before its records are evicted.
func (w *worker) updateSlowLog() {
	lowest, isKnown := slowlog.DefaultThresholds, false
	for n := range w.backendConns {
		if n.Member == nil || n.Member.LogThresholds == nil {
			continue
		}
		for index, threshold := range n.Member.LogThresholds {
			if !isKnown || uint64(threshold) < uint64(lowest[index]) { // a negative threshold is the highest
				lowest[index] = threshold
			}
		}
		isKnown = true
	}
	if w.proxy.slowLog.IsReconfigured(w.now) {
		lowest = redisclient.LogThresholds{}
	}
	if w.slowLog.Update(lowest, w.now); isKnown && w.slowLog.ClaimRead() {
		thresholds := lowest
		w.scheduler.Spawn(func(t *task.Task) { w.slowLog.server.ReadInBackground(t, thresholds) })
	}
}

// GetCommands implements slowlog.Worker.
func (w *worker) GetCommands() *commands.Table { return w.commands.Table }

// LogsScriptCaller implements slowlog.Worker. Only Valkey does, which can be configured to report itself as Redis.
func (w *worker) LogsScriptCaller() bool {
	return w.commands.LookupName("commandlog") != nil || w.helloReply != nil && resp.FieldText(w.helloReply, "server") == "valkey"
}

// CheckAdminCommand implements slowlog.Worker.
func (w *worker) CheckAdminCommand(t *task.Task) (failure []byte) {
	permissions, permission := t.Session.(*session).account.permissions, acl.ForCommand(t.Command)
	return awaitPermission(t, permissions, permission)
}

// iterateReadyConns is an iter.Seq of the worker's backend connections that have finished their handshakes.
func (w *worker) iterateReadyConns(yield func(*backendConn) bool) {
	for _, conns := range w.backendConns {
		for conn := range conns {
			if conn.isReady && !yield(conn) {
				return
			}
		}
	}
}

// ListBackendConns implements slowlog.Worker.
func (w *worker) ListBackendConns(t *task.Task) map[slowlog.ConnKey]int64 {
	ids := map[slowlog.ConnKey]int64{}
	w.forEachWorker(t, func(w *worker) {
		for conn := range w.iterateReadyConns {
			ids[conn.getKey()] = conn.serverID
		}
	})
	return ids
}

// barrierReceiver receives the reply to a command that follows all that were in flight on a connection.
type barrierReceiver struct {
	singleReplyReceiver
	pending map[*backendConn]bool
}

func (b barrierReceiver) receiveReply(conn *backendConn, _ []byte) { delete(b.pending, conn) }

func (barrierReceiver) handleConnLoss(*backendConn) {}

// TakeSnapshots implements slowlog.Worker.
func (w *worker) TakeSnapshots(t *task.Task, conns map[slowlog.ConnKey]bool) (snapshots []slowlog.Snapshot) {
	barriers := map[*worker]barrierReceiver{}
	w.forEachWorker(t, func(w *worker) {
		barriers[w] = barrierReceiver{pending: map[*backendConn]bool{}}
		for conn := range w.iterateReadyConns {
			if conn.kind == sharedConn && !conn.isIdle() && conns[conn.getKey()] {
				barriers[w].pending[conn] = true
				conn.sendFrame(resp.HelloFrame, barriers[w])
			}
		}
	})
	for deadline := w.now + barrierTimeout; ; t.Sleep(time.Millisecond) {
		isExpired := w.now >= deadline
		w.forEachWorker(t, func(w *worker) {
			if barrier, isWaiting := barriers[w]; isWaiting && (len(barrier.pending) == 0 || isExpired) {
				snapshot := w.slowLog.TakeSnapshot(conns)
				for conn := range barrier.pending {
					snapshot.MarkIncomplete(conn.lastActiveAt)
				}
				snapshots = append(snapshots, snapshot)
				delete(barriers, w)
			}
		})
		if len(barriers) == 0 {
			return snapshots
		}
	}
}
