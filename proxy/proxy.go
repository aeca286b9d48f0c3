// Package proxy makes a cluster answer like one server. It is the hot path: client input,
// dispatch, ordering, retries, backend connections and output. It has no sockets or clocks; a
// netloop driver passes it bytes and the time. Its subpackages implement features, and never import it.
//
// A typical EVALSHA passes through six files: input.go, dispatch.go, fastpath.go, backendconn.go,
// nodebatch.go and output.go, and worker.go flushes the sockets. A command that needs ordering or a retry goes through a slot queue
// instead of the fast path: slotqueue.go, send.go, sendplan.go and retry.go.
package proxy

import (
	"context"
	"crypto/tls"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/slotwise/slotwise/config"
	"github.com/slotwise/slotwise/internal/addressmap"
	"github.com/slotwise/slotwise/internal/cluster"
	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/databases"
	"github.com/slotwise/slotwise/internal/keyrules"
	"github.com/slotwise/slotwise/internal/metrics"
	"github.com/slotwise/slotwise/internal/migrate/cutover"
	"github.com/slotwise/slotwise/internal/netloop"
	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/scripts"
	"github.com/slotwise/slotwise/internal/scriptstore"
	"github.com/slotwise/slotwise/proxy/cursor"
	"github.com/slotwise/slotwise/proxy/fanout"
	"github.com/slotwise/slotwise/proxy/memory"
	"github.com/slotwise/slotwise/proxy/namespace"
	"github.com/slotwise/slotwise/proxy/passthrough"
	"github.com/slotwise/slotwise/proxy/routing"
	"github.com/slotwise/slotwise/proxy/sentinel"
	"github.com/slotwise/slotwise/proxy/slowlog"
	"github.com/slotwise/slotwise/slots"
)

// ControlPlane discovers the topology and reconciles function libraries, outside the event loops.
type ControlPlane interface {
	routing.Discovery
	fanout.Functions
	// Subscribe has each new topology passed to a function.
	Subscribe(func(*cluster.Topology))
	// Reconcile runs one round of function reconciliation, and then calls done.
	Reconcile(done func())
	// CopiedSince reports whether function was copied to the node at address within age.
	CopiedSince(address, function string, age time.Duration) bool
}

// RuleWatcher follows the key rules recorded in the cluster.
type RuleWatcher interface {
	// Subscribe has each new state of the record passed to a function.
	Subscribe(func(*keyrules.State))
	// Sync reads the record, restores it if it is lost, and then calls done.
	Sync(done func())
}

// Options configures a Proxy. Its functions are called on the event loops and must not block.
type Options struct {
	Limits       config.Limits
	Cache        config.Cache
	Sentinel     config.Sentinel
	Memory       *memory.Budget
	ControlPlane ControlPlane
	Scripts      *scripts.Registry
	// ScriptStore shares Scripts with other proxies. It may be nil.
	ScriptStore *scriptstore.Store
	// Credentials returns the control user's credentials.
	Credentials func() redisclient.Credentials
	// LendCredentials lets clients that name no user run as the control user.
	LendCredentials bool
	// ClientPassword, if not nil, returns the password that those clients must send first.
	ClientPassword func() string
	// TLS secures backend connections. Nil means plaintext.
	TLS          func(serverName string) *tls.Config
	AddressMap   *addressmap.Map
	ReplicaReads bool
	CrossSlot    commands.CrossSlotMode
	// KeyMapping renames keys; nil renames none. Scripts must have been given the same.
	KeyMapping *slots.Naming
	// Rules is nil under a namespace, which needs no record.
	Rules RuleWatcher
	// Namespaces is the record of namespaces. If it is nil, the cluster is taken to have none.
	Namespaces namespace.Registry
	// Databases says which databases are emulated. If it is nil, none is.
	Databases *databases.Registry
	// DatabaseCount is the number of databases that clients may select, unless the nodes are configured for more.
	DatabaseCount int
	// Source, if not nil, serves clients until the cutover.
	Source *passthrough.Source
	// GetMigrationInfo, if not nil, returns the lines of INFO that describe the migration from Source.
	GetMigrationInfo func() string
	// Port and Version are reported by INFO.
	Port    int
	Version string
	Log     *zap.Logger
}

// Proxy is the state that the workers share.
type Proxy struct {
	Options
	workers []*worker
	cursors *cursor.Registry

	tracking trackingProxyState
	cache    cacheProxyState
	sentinel *sentinel.Service
	pause    sharedPause
	slowLog  slowlog.Log
	monitor  monitorProxyState
	activity activityProxyState

	commandTables commandTableCache

	lastClientID, clientCount atomic.Int64
	// dedicatedConnCount includes subscription connections. idleConnCount counts those that no client has claimed.
	dedicatedConnCount, idleConnCount atomic.Int64
	// scriptStallAddress is the address of a node whose connection has stalled during a script call.
	scriptStallAddress atomic.Pointer[string]
	// hasReportedUnreadableRules is set by session.ReportUnreadableRules.
	hasReportedUnreadableRules atomic.Bool
}

// New returns a proxy with no workers. Call it before the control plane runs.
func New(options Options) *Proxy {
	p := &Proxy{Options: options, sentinel: sentinel.NewService(options.Sentinel)}
	p.cursors = cursor.NewRegistry(time.Now)
	p.ControlPlane.Subscribe(func(topology *cluster.Topology) {
		p.cursors.RecordTopology(topology)
		p.postToWorkers(func(w *worker) { w.applyTopology(topology) })
	})
	if p.Rules != nil {
		p.Rules.Subscribe(func(record *keyrules.State) { p.postToWorkers(func(w *worker) { w.applyRuleRecord(record) }) })
	}
	if p.Source != nil {
		p.lastClientID.Store(passthrough.FirstProxyID - 1)
		p.Source.Watcher.SetClients(p.Source)
		p.Source.Watcher.SubscribeStatus(func(status cutover.Status) { p.postToWorkers(func(w *worker) { w.applyMigrationStatus(status) }) })
	}
	return p
}

// postToWorkers runs update on each worker's event loop.
func (p *Proxy) postToWorkers(update func(*worker)) {
	for _, w := range p.workers {
		w.loop.Post(func() { update(w) })
	}
}

// NewWorker returns the core for one event loop. Create all workers before any loop or the control plane runs.
func (p *Proxy) NewWorker(loop netloop.Loop) netloop.Core {
	w := newWorker(p, loop)
	p.workers = append(p.workers, w)
	return w
}

// ReserveClient implements netloop.ClientLimiter.
func (p *Proxy) ReserveClient() bool {
	isAllowed := p.clientCount.Add(1) <= int64(p.Limits.MaxClients)
	if !isAllowed {
		p.ReleaseClient()
	}
	return isAllowed
}

// ReleaseClient implements netloop.ClientLimiter.
func (p *Proxy) ReleaseClient() { p.clientCount.Add(-1) }

// Metrics returns the sum of the workers' counters.
func (p *Proxy) Metrics(ctx context.Context) (*metrics.Counters, error) {
	total := new(metrics.Counters)
	for _, w := range p.workers {
		done := make(chan struct{})
		w.loop.Post(func() {
			total.Add(&w.counters)
			close(done)
		})
		if err := awaitClose(ctx, done); err != nil {
			return nil, err
		}
	}
	return total, nil
}

// Drain closes each client once it has no work in flight, and returns when none is left or ctx ends.
func (p *Proxy) Drain(ctx context.Context) error {
	drained := make([]chan struct{}, len(p.workers))
	for i, w := range p.workers {
		drained[i] = make(chan struct{})
		w.loop.Post(func() { w.startDrain(drained[i]) })
	}
	for _, done := range drained {
		if err := awaitClose(ctx, done); err != nil {
			return err
		}
	}
	return nil
}

func awaitClose(ctx context.Context, done <-chan struct{}) error {
	select {
	case <-done:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
