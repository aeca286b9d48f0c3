package cutover

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/slotwise/slotwise/internal/recordstore"
	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/scripts"
	"github.com/slotwise/slotwise/internal/scriptstore"
	"github.com/slotwise/slotwise/slots"
)

const (
	idleInterval        = 250 * time.Millisecond
	activeInterval      = 50 * time.Millisecond // while a migrate runs
	fencedInterval      = 5 * time.Millisecond  // for the first seconds of a fence
	maintenanceInterval = time.Second           // for the index and the scripts, after the commit
	pollTimeout         = 2 * time.Second
	// heartbeatTimeout leaves part of a poll for the record, which stays readable while a slot migration splits the roster's keys.
	heartbeatTimeout = pollTimeout * 3 / 4
	// OutcomeTimeout bounds the wait for an Outcome. It exceeds the time needed to abort a crashed cutover.
	OutcomeTimeout = 15 * time.Second
)

// Phase says which side a proxy may use. Its values are part of the roster's format.
type Phase uint8

// The phases.
const (
	Unknown   Phase = iota // nothing may be served yet
	OnSource               // the source serves, though it may be fenced
	OnCluster              // the migration is committed
)

// Clients is a proxy's handling of its clients' connections. Each method is called after status has been published, and is
// called again if it fails. ctx ends when a later status supersedes the call.
type Clients interface {
	// DrainCommands returns once every client is held under status.Fence, and no command is in flight.
	DrainCommands(ctx context.Context, status Status) error
	// WaitUntilSwitched returns once no client uses the side that does not serve in status.Epoch.
	WaitUntilSwitched(ctx context.Context, status Status) error
}

// Outcome is the cause of an error reply from the source.
type Outcome uint8

// The outcomes. After any of them, the command has not run.
const (
	Unrelated Outcome = iota // no fence caused the error
	Committed                // send the command to the cluster
	Aborted                  // send it to the source again
	Undecided                // OutcomeTimeout has passed, or Run has ended
)

// Options configure a Watcher. Only GetShards, KeyMapping, ScriptStore and Log may be nil.
type Options struct {
	// Source's user needs GET and PTTL on the reserved keys and, to abort a crashed cutover, ACL.
	Source  redisclient.Endpoint
	Cluster redisclient.Config
	// GetShards supplies the topology for the witness keys, which are first read when a node fails. That may be the only seed.
	GetShards   func() []*redisclient.Shard
	KeyMapping  *slots.Naming
	Scripts     *scripts.Registry
	ScriptStore *scriptstore.Store
	Log         *zap.Logger
}

// Watcher follows a migration on behalf of one proxy. Its methods are safe for concurrent use, except those that must
// precede Run.
//
// It polls the source, the record and the witnesses on separate goroutines, so that an unresponsive server does not delay
// the others.
type Watcher struct {
	source      redisclient.Endpoint
	store       *Store
	scripts     *scriptSync
	log         *zap.Logger
	id          string
	subscribers []func(Status)
	clients     Clients // may be nil
	parts       map[string]func() json.RawMessage
	keyReads    []KeyRead
	// pollRouter serves the reads that run concurrently with writes of the record.
	pollRouter *redisclient.Router
	// sourceClientName belongs to the goroutine of watchSource.
	sourceClientName string

	wakeSource, wakeRecord, wakeWitnesses chan struct{}
	mustRedial                            atomic.Bool
	lease                                 atomic.Pointer[lease]
	tasks                                 sync.WaitGroup

	publishMutex              sync.Mutex // keeps statuses in order
	cancelDrain, cancelSwitch context.CancelFunc

	mutex    sync.Mutex
	state    proxyState
	status   Status // as published; written only under both mutexes
	member   Member // the next entry in the roster, without its parts
	stopped  bool
	requests []outcomeRequest
	// markerSeenAt is when the source's marker or the record's attempt was first read.
	markerSeenAt time.Time
	// sourceErr and recordErr are the errors of the last poll of each side.
	sourceErr, recordErr error
}

// outcomeRequest is a caller's pending request for the Outcome of a command.
type outcomeRequest struct {
	commandSentAt, requestedAt time.Time
	// isLoss is true for RequestLossOutcome, and hasSeenFence once the record has been fencing since that call.
	isLoss, hasSeenFence bool
	done                 func(Outcome)
}

// NewWatcher returns a watcher in the phase Unknown.
func NewWatcher(options Options) *Watcher {
	store := NewStore(options.Cluster, NewIdentity(options.Source.GetName(), options.KeyMapping))
	hostname, _ := os.Hostname()
	id := rand.Text()
	w := &Watcher{
		source: options.Source, store: store, log: cmp.Or(options.Log, zap.NewNop()), id: id,
		parts:      map[string]func() json.RawMessage{},
		pollRouter: &redisclient.Router{Config: options.Cluster, GetShards: options.GetShards, RetryTimeout: activeInterval},
		wakeSource: make(chan struct{}, 1), wakeRecord: make(chan struct{}, 1), wakeWitnesses: make(chan struct{}, 1),
		cancelDrain: func() {}, cancelSwitch: func() {},
		state:  proxyState{identity: store.Identity},
		member: Member{Version: rosterFormat, Identity: store.Identity, ID: id, Name: fmt.Sprintf("%s:%d", hostname, os.Getpid())},
		scripts: &scriptSync{
			store: store, registry: options.Scripts, scriptStore: options.ScriptStore, loadsOnCluster: options.KeyMapping == nil,
			pendingBodies: map[string][]byte{}, synced: map[string]bool{}, unknown: map[string]bool{},
		},
	}
	w.lease.Store(&lease{})
	return w
}

// SubscribeStatus registers onStatus to be called with each new status, and again when an expired lease has been renewed.
// It must precede Run. OnCluster is published after the shared scripts are in the registry, and before any Committed outcome.
func (w *Watcher) SubscribeStatus(onStatus func(Status)) {
	w.subscribers = append(w.subscribers, onStatus)
}

// Subscribe is SubscribeStatus for changes of the phase.
func (w *Watcher) Subscribe(onPhase func(Phase)) {
	lastPhase := Unknown
	w.SubscribeStatus(func(status Status) {
		if status.Phase != lastPhase {
			lastPhase = status.Phase
			onPhase(status.Phase)
		}
	})
}

// SetClients must precede Run. Without it, the watcher acknowledges no lease fence.
func (w *Watcher) SetClients(clients Clients) { w.clients = clients }

// AddPart makes each heartbeat store the result of getPart, unless that is nil, in Member.Parts. It must precede Run.
func (w *Watcher) AddPart(name string, getPart func() json.RawMessage) { w.parts[name] = getPart }

// SendHeartbeat makes the next heartbeat start now.
func (w *Watcher) SendHeartbeat() { redisclient.SendSignal(w.wakeRecord) }

// ReconnectSource makes the next poll of the source start now, on a new connection.
func (w *Watcher) ReconnectSource() {
	w.mustRedial.Store(true)
	redisclient.SendSignal(w.wakeSource)
}

// GetID returns the proxy's Member.ID.
func (w *Watcher) GetID() string { return w.id }

// GetIdentity returns the identity of the migration.
func (w *Watcher) GetIdentity() Identity { return w.store.Identity }

// GetStatus returns the last published status.
func (w *Watcher) GetStatus() (status Status) {
	withLock(&w.mutex, func() { status = w.status })
	return status
}

// GetRecord returns the last record that was read.
func (w *Watcher) GetRecord() (record Record) {
	withLock(&w.mutex, func() { record = w.state.record })
	return record
}

// HasLease reports whether the proxy may now send commands to the side of status, and deliver the replies that it has
// already read from there. After false, the subscribers are called once that changes.
func (w *Watcher) HasLease(status Status) bool {
	for {
		current := w.lease.Load()
		if current.epoch == status.Epoch && current.lapseCount == status.LapseCount && time.Until(current.expiresAt) > 0 {
			return true
		}
		if w.lease.Load() == current { // a renewal before the expiry calls no subscriber
			return false
		}
	}
}

// Ready returns why nothing may be served yet, or nil.
func (w *Watcher) Ready() error {
	w.mutex.Lock()
	defer w.mutex.Unlock()
	if w.status.Phase != Unknown {
		return nil
	}
	return fmt.Errorf("it is not known whether the source or the cluster holds the data: %w",
		cmp.Or(w.sourceErr, w.recordErr, errors.New("no reply yet")))
}

// RequestOutcome determines whether a fence made the source reject or unblock a command that was sent age ago. It calls done
// once, from another goroutine, as soon as the source is unfenced or the migration is committed. Calls that wait
// together complete in order.
func (w *Watcher) RequestOutcome(age time.Duration, done func(Outcome)) {
	now := time.Now()
	w.addRequest(outcomeRequest{commandSentAt: now.Add(-age), requestedAt: now, done: done}, w.wakeSource)
}

// RequestLossOutcome is RequestOutcome for a connection that the source has closed. It reads only the record, and gives
// Unrelated unless that is committed or fencing.
func (w *Watcher) RequestLossOutcome(done func(Outcome)) {
	w.addRequest(outcomeRequest{requestedAt: time.Now(), isLoss: true, done: done}, w.wakeRecord)
}

func (w *Watcher) addRequest(request outcomeRequest, wake chan struct{}) {
	w.mutex.Lock()
	defer w.mutex.Unlock()
	switch {
	case w.status.Phase == OnCluster:
		go request.done(Committed)
	case w.stopped:
		go request.done(Undecided)
	case request.isLoss && w.recordErr != nil && !w.state.record.State.isClaimed():
		go request.done(Unrelated)
	default:
		w.requests = append(w.requests, request)
		redisclient.SendSignal(wake)
	}
}

// WaitUntilQuiet announces that only blocked commands are in flight under status.Fence, and returns once that is true
// of every live member.
func (w *Watcher) WaitUntilQuiet(ctx context.Context, status Status) error {
	w.updateMember(ctx, func(m *Member) { m.QuietFence = status.Fence })
	store := &Store{router: w.pollRouter, records: recordstore.Store{Key: w.store.records.Key}}
	_, err := store.waitForMembers(ctx, acknowledgementInterval, func(m Member) bool {
		return m.QuietFence == status.Fence || m.AcknowledgedFence == status.Fence
	})
	return err
}

// ShareScript shares script, which the source has accepted, with the other proxies.
func (w *Watcher) ShareScript(script *scripts.Script) {
	if w.scripts.queueScript(script) {
		w.SendHeartbeat()
	}
}

// ReportUnknownSHA reports that the source ran a script whose body this proxy lacks, so that a cutover waits for the body.
// It does not retain sha.
func (w *Watcher) ReportUnknownSHA(sha []byte) {
	if w.scripts.queueUnknownSHA(sha) {
		w.SendHeartbeat()
	}
}

// Run follows the migration until ctx ends, which must be after the proxy has closed its clients. It then gives up the
// lease, and tells the roster.
func (w *Watcher) Run(ctx context.Context) {
	defer w.store.Close()
	defer w.pollRouter.CloseIdle()
	w.tasks.Go(func() { w.watchSource(ctx) })
	w.tasks.Go(func() { w.watchWitnesses(ctx) })
	w.tasks.Go(func() { w.maintainGroupFence(ctx) })
	poller := recordPoller{Watcher: w}
	poller.watchRecord(ctx)
	w.tasks.Wait()
	w.lease.Store(&lease{})
	withLock(&w.mutex, func() { w.stopped, w.member.HasStopped = true, true })
	w.completeRequests(func(*outcomeRequest) (Outcome, bool) { return Undecided, true })
	if poller.hasJoined {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), heartbeatGrace)
		defer cancel()
		_ = poller.writeMember(ctx) // otherwise the entry times out
	}
}

// withLock calls action while it holds mutex.
func withLock(mutex *sync.Mutex, action func()) {
	mutex.Lock()
	defer mutex.Unlock()
	action()
}

// updateState calls update with the proxy's state, and publishes the resulting lease and status.
func (w *Watcher) updateState(ctx context.Context, update func(state *proxyState, now time.Time)) {
	w.publishMutex.Lock()
	defer w.publishMutex.Unlock()
	var state proxyState
	withLock(&w.mutex, func() {
		update(&w.state, time.Now())
		state = w.state
	})
	previous, status := w.status, state.status
	oldLease := w.lease.Swap(new(state.lease))
	now := time.Now() // after the swap, so that it is later than any expiry that HasLease has reported
	isRenewed := state.hasLease(now) && (oldLease.epoch != state.lease.epoch || !now.Before(oldLease.expiresAt))
	if status == previous && !isRenewed {
		return
	}
	hasSwitched := status.Phase != previous.Phase || status.Epoch != previous.Epoch
	if hasSwitched {
		w.cancelSwitch()
		w.log.Info([]string{OnSource: "serving from the source", OnCluster: "the migration is committed; serving from the cluster"}[status.Phase])
	}
	if status.Fence != previous.Fence {
		w.cancelDrain()
	}
	for _, onStatus := range w.subscribers {
		onStatus(status)
	}
	withLock(&w.mutex, func() {
		w.status, w.member.Phase, w.member.Epoch = status, status.Phase, status.Epoch
		w.member.HasSwitched = w.member.HasSwitched && !hasSwitched
	})
	if hasSwitched {
		w.finishSwitch(ctx, status)
	}
	if status.Fence != previous.Fence && status.Fence != "" && w.clients != nil {
		w.cancelDrain = w.startAcknowledgement(ctx, status, w.clients.DrainCommands, func(m *Member) { m.AcknowledgedFence = status.Fence })
	}
}

// finishSwitch starts the work that follows the publication of a new epoch in status.
func (w *Watcher) finishSwitch(ctx context.Context, status Status) {
	waitUntilSwitched := func(context.Context, Status) error { return nil }
	if w.clients != nil {
		waitUntilSwitched = w.clients.WaitUntilSwitched
	}
	w.cancelSwitch = w.startAcknowledgement(ctx, status, waitUntilSwitched, func(m *Member) { m.HasSwitched = true })
	if status.Phase == OnCluster {
		w.completeRequests(func(*outcomeRequest) (Outcome, bool) { return Committed, true })
		w.tasks.Go(func() { w.persistAbandonedCommit(ctx, status.Epoch) })
	}
}

// startAcknowledgement calls wait on a new goroutine until it succeeds, and then applies acknowledge to the proxy's entry.
func (w *Watcher) startAcknowledgement(ctx context.Context, status Status, wait func(context.Context, Status) error, acknowledge func(*Member)) context.CancelFunc {
	ctx, cancel := context.WithCancel(ctx)
	w.tasks.Go(func() {
		for wait(ctx, status) != nil {
			if redisclient.Sleep(ctx, fencedInterval) != nil {
				return
			}
		}
		w.updateMember(ctx, acknowledge)
	})
	return cancel
}

// updateMember changes the proxy's entry and sends it, unless ctx has ended.
func (w *Watcher) updateMember(ctx context.Context, update func(*Member)) {
	withLock(&w.mutex, func() {
		if ctx.Err() == nil {
			update(&w.member)
		}
	})
	w.SendHeartbeat()
}

// completeRequests completes and removes each pending request for which classify returns true.
func (w *Watcher) completeRequests(classify func(*outcomeRequest) (Outcome, bool)) {
	var callbacks []func()
	withLock(&w.mutex, func() {
		var pending []outcomeRequest
		for _, request := range w.requests {
			if outcome, isKnown := classify(&request); isKnown {
				callbacks = append(callbacks, func() { request.done(outcome) })
			} else {
				pending = append(pending, request)
			}
		}
		w.requests = pending
	})
	for _, callback := range callbacks {
		callback()
	}
}
