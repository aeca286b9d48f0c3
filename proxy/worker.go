package proxy

import (
	"time"

	"github.com/slotwise/slotwise/internal/cluster"
	"github.com/slotwise/slotwise/internal/collections"
	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/keyrules"
	"github.com/slotwise/slotwise/internal/metrics"
	"github.com/slotwise/slotwise/internal/migrate/cutover"
	"github.com/slotwise/slotwise/internal/netloop"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/internal/scripts"
	"github.com/slotwise/slotwise/proxy/acl"
	"github.com/slotwise/slotwise/proxy/crossslot"
	"github.com/slotwise/slotwise/proxy/crossslot/keylease"
	"github.com/slotwise/slotwise/proxy/crossslot/pop"
	"github.com/slotwise/slotwise/proxy/keymap"
	"github.com/slotwise/slotwise/proxy/memory"
	"github.com/slotwise/slotwise/proxy/namespace"
	"github.com/slotwise/slotwise/proxy/passthrough"
	"github.com/slotwise/slotwise/proxy/pubsub"
	"github.com/slotwise/slotwise/proxy/routing"
	"github.com/slotwise/slotwise/proxy/task"
	"github.com/slotwise/slotwise/proxy/tracking/replycache"
	"github.com/slotwise/slotwise/slots"
)

const never = task.Never

// worker is one event loop's part of the proxy: its clients, and its own connections to every node.
// Only the loop's goroutine uses it.
//
// Events only add to the work lists below, and EndIteration processes those. That keeps the call stack
// flat, and writes each socket once per loop iteration.
type worker struct {
	proxy *Proxy
	loop  netloop.Loop
	// now is the time at the start of the current loop iteration.
	now time.Duration

	routing       *routing.Table
	scheduler     *task.Scheduler
	keyMapper     *keymap.Mapper
	namespaces    *namespace.Keyspace
	keyLeases     *keylease.Manager
	authenticator *acl.Authenticator
	pubSub        *pubsub.Broker
	pops          *pop.Service
	// source is nil unless a migration's source is configured.
	source   *passthrough.Gateway
	rollback rollbackWorkerState
	commands commandTable
	// crossSlotHandlers serve commands whose keys span slots, by commands.Command.Name.
	crossSlotHandlers map[string]*handler
	counters          metrics.Counters
	memory            *memory.Account

	// observers is nil unless MONITOR or slotwise top is in use.
	observers []commandObserver

	tracking trackingWorkerState
	// cache is nil if the cache is off.
	cache *replycache.Cache
	// pause is nil unless commands may have to be postponed.
	pause    *workerPause
	slowLog  slowLogWorkerState
	monitor  monitorWorkerState
	activity activityWorkerState

	clients      map[int64]*client
	accounts     map[acl.Identity]*account
	backendConns map[*routing.Node]map[*backendConn]struct{}
	// sharedPendingCount counts the replies that are pending on shared connections.
	sharedPendingCount int
	batchDelay         netloop.DelayEstimator
	// leaseHolders has, for each lease, the client that holds it or held it last.
	leaseHolders []*client
	// latestNodeBatches has each node's newest nodeBatch, by routing.Node.Index, until its fastPathBatch ends.
	latestNodeBatches []*nodeBatch
	// helloReply is the latest reply of any node to a handshake's HELLO.
	helloReply []byte
	// analyzedBytes is the size of the scripts analyzed in this loop iteration.
	analyzedBytes int
	// reconciledAt is when the latest finished function reconciliation was requested.
	reconciledAt time.Duration

	readySlotQueues, parkedSlotQueues collections.Queue[*slotQueue]
	// yieldedClients have used up their share of this iteration. lingeringClients delay a flush until flushAt.
	readyClients, readyLeases, yieldedClients, dirtyClients, lingeringClients collections.Queue[*client]
	dirtyBackendConns                                                         collections.Queue[*backendConn]
	// Parked slot queues are checked at unparkAt, or when mustWakeWaiters is set.
	unparkAt, flushAt, stallCheckAt, sweepAt time.Duration
	mustWakeWaiters, isDraining              bool
	// pausedSockets are reconsidered at pauseCheckAt. isStarved: one of them waited for memory at the latest check.
	pausedSockets                   collections.Queue[pausable]
	pauseCheckAt, starvationCheckAt time.Duration
	isStarved                       bool
	splitWaitQueue                  splitWaitQueue
	// awaitsExclusiveConn: a command has found no free exclusive connection.
	awaitsExclusiveConn bool
	// drained is closed when a draining worker has finished.
	drained chan struct{}

	requests           collections.Pool[request]
	slotQueues         collections.Pool[slotQueue]
	notificationOrders collections.Pool[notificationOrder]
	multiBlocks        collections.Pool[multiBlock]
	fastPathBatches    collections.Pool[fastPathBatch]
	nodeBatches        collections.Pool[nodeBatch]

	// Reused buffers. A function that fills one passes it on as an argument or result.
	parsed, reparsed         resp.Request
	seenSlots, repeatedSlots [slots.Count / 64]uint64
	keyIndexes               []int
	scratch                  []byte
	splitter                 crossslot.Splitter
	predictor                scripts.Predictor

	// lastScript and lastSeries cache the latest result of getScriptSeries.
	lastScript *scripts.Script
	lastSeries *metrics.Series
}

func newWorker(p *Proxy, loop netloop.Loop) *worker {
	w := &worker{
		proxy: p, loop: loop, keyMapper: keymap.New(p.KeyMapping, p.Rules != nil),
		clients: map[int64]*client{}, accounts: map[acl.Identity]*account{}, backendConns: map[*routing.Node]map[*backendConn]struct{}{},
		latestNodeBatches: []*nodeBatch{nil}, unparkAt: never, flushAt: never,
	}
	w.memory, w.splitWaitQueue.worker = p.Memory.NewAccount(w), w
	w.routing = routing.NewTable(routing.Options{Discovery: p.ControlPlane, Counters: &w.counters, Now: &w.now, WaitTimeout: p.Limits.WaitTimeout})
	w.scheduler = task.NewScheduler(w.routing, loop.Post)
	w.authenticator = acl.NewAuthenticator(w.scheduler, w.getAuthCheckSession, p.ClientPassword, &w.counters)
	w.keyMapper.SetDatabases(p.Databases)
	w.keyLeases = keylease.NewManager(w.scheduler, w.routing, w.wakeWaiters)
	w.pubSub = w.newBroker()
	w.namespaces = namespace.New(w, p.Namespaces, p.KeyMapping)
	w.commands = newCommandTable(&p.commandTables, w.newFanoutHandlers())
	w.setUpCache()
	w.commands.addHandlers(w.setUpTracking(), w.setUpClientFlags(), w.setUpSlowLog(), w.setUpMonitor())
	w.crossSlotHandlers = w.newCrossSlotHandlers()
	if p.Source != nil {
		w.source = passthrough.NewGateway(passthrough.Options{
			Source: p.Source, Loop: loop, Scheduler: w.scheduler, Scripts: p.Scripts, Counters: &w.counters, Memory: w.memory,
			GetCommandTable: func() *commands.Table { return w.commands.Table }, LendCredentials: p.LendCredentials,
			Worker: w, Log: p.Log, WaitTimeout: p.Limits.WaitTimeout,
		})
	}
	return w
}

// BeginIteration implements netloop.Core.
func (w *worker) BeginIteration(now time.Duration) {
	w.now, w.analyzedBytes = now, 0
	w.yieldedClients.Drain((*client).endYield)
}

// EndIteration implements netloop.Core.
func (w *worker) EndIteration() (wakeAt, maxBatchDelay time.Duration) {
	if w.pausedSockets.Len() > 0 && w.now >= w.pauseCheckAt {
		w.updatePauses()
	}
	if w.now >= w.stallCheckAt {
		w.checkStalls()
	}
	if w.now >= w.sweepAt {
		w.sweepResources()
	}
	for hasWork := true; hasWork; {
		if w.mustWakeWaiters || w.now >= min(w.unparkAt, w.scheduler.GetNextTimer()) {
			w.fireTimers()
		}
		w.scheduler.RunReady()
		w.readyClients.Drain((*client).runScheduled)
		w.sendReadyQueues()
		w.dirtyBackendConns.Drain((*backendConn).flushSocket)
		if w.source != nil {
			w.source.Flush()
		}
		w.flushClients()
		hasWork = w.mustWakeWaiters || w.scheduler.HasReady() || w.readyClients.Len()+w.readySlotQueues.Len() > 0
	}
	if w.drained != nil && len(w.clients) == 0 && w.sharedPendingCount == 0 {
		close(w.drained)
		w.drained = nil
	}
	wakeAt = min(w.unparkAt, w.scheduler.GetNextTimer(), w.flushAt, w.sweepAt)
	if w.sharedPendingCount > 0 {
		wakeAt = min(wakeAt, w.stallCheckAt)
	}
	if w.pausedSockets.Len() > 0 {
		wakeAt = min(wakeAt, max(w.pauseCheckAt, w.now))
	}
	if w.yieldedClients.Len() > 0 {
		wakeAt = w.now
	}
	return wakeAt, w.batchDelay.GetMaxDelay(w.sharedPendingCount)
}

// sendReadyQueues sends the requests of the scheduled slot queues.
func (w *worker) sendReadyQueues() {
	w.readySlotQueues.Drain((*slotQueue).sendRequests)
	w.readyLeases.Drain((*client).sendInSequence)
}

// wakeWaiters reschedules all parked slot queues and sleeping tasks, after a change of a connection,
// a permission or the topology.
func (w *worker) wakeWaiters() { w.mustWakeWaiters = true }

// fireTimers reschedules the parked slot queues and sleeping tasks that are due, or all after wakeWaiters.
func (w *worker) fireTimers() {
	wakeAll := w.mustWakeWaiters
	w.mustWakeWaiters, w.unparkAt = false, never
	w.parkedSlotQueues.Drain(func(q *slotQueue) { q.unparkIfDue(wakeAll) })
	w.scheduler.FireTimers(wakeAll)
}

// applyTopology replaces the worker's routes and commands with those of topology.
func (w *worker) applyTopology(topology *cluster.Topology) {
	w.commands.setServerTable(topology.Commands)
	changed := w.routing.Update(topology)
	w.latestNodeBatches = append(w.latestNodeBatches, make([]*nodeBatch, w.routing.GetIndexLimit()-len(w.latestNodeBatches))...)
	if !changed {
		return
	}
	w.closeDeadConns()
	w.resyncSubscriptions()
	w.wakeWaiters()
}

func (w *worker) applyRuleRecord(record *keyrules.State) {
	w.keyMapper.SetRecord(record)
	w.wakeWaiters()
}

func (w *worker) applyMigrationStatus(status cutover.Status) {
	w.source.SetStatus(status)
	w.wakeWaiters()
}

// startDrain has each client closed once it is idle, and done closed when none is left.
func (w *worker) startDrain(done chan struct{}) {
	w.isDraining, w.drained = true, done
	for _, c := range w.clients {
		c.scheduleRun()
	}
}

// sweepInterval is the period of sweepResources.
const sweepInterval = 500 * time.Millisecond

// sweepResources closes what has timed out, and releases memory that has not been used lately.
func (w *worker) sweepResources() {
	w.sweepAt = w.now + sweepInterval
	w.closeDeadConns()
	w.removeIdleAccounts()
	if w.cache != nil {
		w.cache.Sweep()
	}
	if w.source != nil {
		w.source.Sweep()
		w.pruneRollbackState()
	}
	w.updateSlowLog()
	for _, c := range w.clients {
		c.sweepResources()
	}
	w.requests.Trim()
	w.slotQueues.Trim()
	w.notificationOrders.Trim()
	w.multiBlocks.Trim()
	w.fastPathBatches.Trim()
	w.nodeBatches.Trim()
	w.releaseBuffers()
	w.checkMemory(false)
}
