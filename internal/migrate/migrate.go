// Package migrate copies a standalone server into a cluster, keeps the copy in sync, and performs the cutover.
//
// The replication stream only identifies the keys that have changed. Every copy reads a key's current value and
// replaces the cluster's, so copying is idempotent and any failure is repaired by copying again. Keys are copied in
// rounds that never overlap and contain no key twice, so an older value cannot overwrite a newer one.
package migrate

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"sync/atomic"
	"time"

	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/databases"
	"github.com/slotwise/slotwise/internal/migrate/cutover"
	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/slots"
)

// Mode selects the last stage of a run.
type Mode uint8

// The modes.
const (
	Follow   Mode = iota // copy, verify, and follow until interrupted
	Once                 // copy and verify
	DryRun               // run only the preflight checks
	Cutover              // copy, verify and switch
	Abort                // end a copy or a cutover, and lift the fence
	Rollback             // copy back to the source, verify and switch
	Offline              // copy, verify and commit, with no proxy and no writer
)

// Options configure a run.
type Options struct {
	Mode Mode
	// CheckedMode is the mode whose checks DryRun runs: Rollback, Offline, or otherwise those of a copy and cutover.
	CheckedMode Mode
	Source      redisclient.Endpoint
	Cluster     redisclient.Config
	KeyMapping  *slots.Naming
	// ScriptDirectory is an optional directory of bodies for the scripts that no proxy has seen.
	ScriptDirectory string
	// ScriptWait bounds a cutover's wait for such bodies, and MaxPause the time for which each attempt fences the
	// source.
	ScriptWait, MaxPause time.Duration
	// AllowedCauses names the causes for which a cutover or rollback is not refused.
	AllowedCauses []string
	// CopyUsers creates the source's ACL users on the cluster's nodes.
	CopyUsers bool
	Out       io.Writer
}

// isRollback reports whether the run performs or checks a rollback, in which the cluster is the origin.
func (o *Options) isRollback() bool {
	return o.Mode == Rollback || o.Mode == DryRun && o.CheckedMode == Rollback
}

// isOffline reports whether the run performs or checks an offline migration, which only reads from the source.
func (o *Options) isOffline() bool {
	return o.Mode == Offline || o.Mode == DryRun && o.CheckedMode == Offline
}

// migration is the state of one run. Only its workers and its stream use other goroutines.
type migration struct {
	Options

	store        *cutover.Store
	record       cutover.Record // as claimed
	owner        string
	keyMapper    *keyMapper
	databases    *databases.Registry
	copiedKeys   copiedKeyIndex
	baseline     *baseline
	commandTable *commands.Table // read from the origin
	fence        cutover.Fence   // nil until the preflight checks
	gateState
	rollbackState

	connectionPair
	workers []*worker
	chain   copierChain
	// scanner runs the SCAN commands of scanSource, concurrently with the other pairs.
	scanner connectionPair
	// allPairs holds the connectionPair of each worker, then that of the migration itself, and scanner.
	allPairs []*connectionPair
	// sourceClientName is the client name of their source connections. Each connectToSource changes it.
	sourceClientName string

	changeSource changeSource
	changes      *changeSet
	progress     *progress // of the latest scan
	// syncedAt is the time up to which all changes have been copied. It is zero until the first full pass has ended.
	syncedAt time.Time

	// sourceRunID and targetRunIDs identify the server processes that hold the data.
	sourceRunID, targetRunIDs string
	clusterCheckedAt          time.Time // when checkCluster last ran
	// hasLostConnection: writes that the replicas have not acknowledged may have been sent on a closed connection.
	hasLostConnection atomic.Bool
}

// connectionPair is one goroutine's access to the source and the cluster.
type connectionPair struct {
	source *redisclient.Conn
	target *redisclient.Router
}

// Run performs the migration up to options.Mode. Cancelling ctx is an error, except while following changes.
func Run(ctx context.Context, options Options) error {
	return runAcrossFailovers(ctx, options, runOnPrimary)
}

// runOnPrimary is Run for a source that is one server.
func runOnPrimary(ctx context.Context, options Options) error {
	identity := cutover.NewIdentity(options.Source.GetName(), options.KeyMapping)
	m := &migration{
		Options: options, store: cutover.NewStore(options.Cluster, identity), owner: rand.Text(),
		keyMapper:  &keyMapper{keyMapping: options.KeyMapping, stopWatching: func() {}, nativeDatabases: map[int]bool{}},
		copiedKeys: newCopiedKeyIndex(identity), baseline: newBaseline(identity), target: &redisclient.Router{Config: options.Cluster},
	}
	m.databases = databases.NewRegistry(options.Cluster, m.target.RefreshShards)
	for range workerCount {
		w := &worker{
			keyMapper: m.keyMapper, copiedKeys: m.copiedKeys, baseline: m.baseline, chain: &m.chain, isRollback: m.isRollback(),
			target: &redisclient.Router{Config: options.Cluster},
		}
		w.reads.Idempotent, w.writes.Idempotent = true, true
		m.workers, m.allPairs = append(m.workers, w), append(m.allPairs, &w.connectionPair)
	}
	m.scanner.target = &redisclient.Router{Config: options.Cluster}
	m.allPairs = append(m.allPairs, &m.connectionPair, &m.scanner)
	defer m.closeConnections()
	err := m.runMode(ctx)
	if err != nil && ctx.Err() != nil && m.Mode != Cutover && m.Mode != Rollback {
		return errors.New("interrupted; run migrate again to continue")
	}
	return err
}

func (m *migration) closeConnections() {
	m.keyMapper.stopWatching()
	m.stopChangeSource()
	m.stopProgress()
	if m.fence != nil {
		m.fence.Close(context.Background())
	}
	m.store.Close()
	for _, pair := range m.allPairs {
		pair.source.Close()
		pair.target.CloseIdle()
	}
}

// runMode runs the stages that Mode requires: resolving an earlier cutover, preflight checks, copy, and cutover.
func (m *migration) runMode(ctx context.Context) (err error) {
	if _, err := m.target.RefreshShards(ctx); err != nil {
		return fmt.Errorf("cannot use the cluster: %w", err)
	}
	if m.isRollback() {
		return m.runRollback(ctx)
	}
	if m.Mode == DryRun {
		err = cutover.CheckIdle(ctx, m.store, m.Source)
	} else {
		m.record, err = cutover.WaitUntilResolved(ctx, m.store, m.Source, m.Mode == Abort)
	}
	switch {
	case err != nil:
		return err
	case m.Mode == Abort && m.record.State == "":
		fmt.Fprintln(m.Out, "There is nothing to abort: the cluster has no record of this migration, and the source is not fenced.")
		return nil
	case m.Mode == Abort && m.record.GetPhase() == cutover.OnCluster:
		fmt.Fprintln(m.Out, "Aborted the rollback. The cluster holds the data, and the source stays fenced.")
		return m.deleteBookkeeping(ctx)
	case m.Mode == Abort:
		fmt.Fprintln(m.Out, "Aborted. The source is not fenced; what was copied stays in the cluster for the next run.")
		return m.restoreSourceLibraries(ctx)
	}
	if err := m.runPreflight(ctx); err != nil {
		return err
	}
	if m.isOffline() {
		err = m.checkNoProxies(ctx)
	} else {
		err = m.chooseFence(ctx)
	}
	if err != nil {
		return err
	}
	if err := m.checkGate(ctx); err != nil {
		return err
	}
	if m.Mode == DryRun {
		fmt.Fprintln(m.Out, "All checks passed. Nothing was written.")
		return nil
	}
	if err := runSteps(ctx, m.registerRules, m.registerNamespace, m.claimRecord); err != nil {
		return err
	}
	if m.Mode == Cutover {
		if err := m.armFence(ctx); err != nil {
			return err
		}
	}
	if err := m.catchUp(ctx); err != nil {
		return err
	}
	switch m.Mode {
	case Cutover:
		return m.runCutover(ctx)
	case Offline:
		return m.finishOffline(ctx)
	case Once:
		if err := m.repairReportGaps(ctx); err != nil {
			return err
		}
		fmt.Fprintln(m.Out, "The cluster is in sync with the source.")
		return nil
	}
	return m.followChanges(ctx)
}

// runSteps runs steps in order until one fails.
func runSteps(ctx context.Context, steps ...func(context.Context) error) error {
	for _, step := range steps {
		if err := step(ctx); err != nil {
			return err
		}
	}
	return nil
}

// connectToSource replaces the source connections of m and its workers with new ones to source.
func (m *migration) connectToSource(ctx context.Context, source redisclient.Endpoint) error {
	m.sourceClientName = fmt.Sprint(m.getClientNamePrefix(), m.owner, "-", time.Now().UnixNano())
	for _, pair := range m.allPairs {
		conn, err := source.Dial(ctx)
		if err != nil {
			return fmt.Errorf("cannot use the source: %w", err)
		}
		_, _ = conn.Do(ctx, "CLIENT", "SETNAME", m.sourceClientName) // a source may withhold it
		pair.source.Close()
		pair.source = conn
	}
	return nil
}

// followChanges copies changes until ctx ends or another run takes over, neither of which is an error.
func (m *migration) followChanges(ctx context.Context) error {
	fmt.Fprintln(m.Out, "The cluster is in sync with the source. Following changes until interrupted; run migrate --cutover to switch.")
	const coalesceDelay = 10 * time.Millisecond // merges repeated changes to one key
	for {
		err := cmp.Or(m.syncChanges(ctx), redisclient.Sleep(ctx, coalesceDelay))
		if err == nil {
			continue
		}
		if ctx.Err() != nil {
			fmt.Fprintln(m.Out, "Stopped following. Run migrate again to continue.")
			return nil
		}
		// The fence of another run may have caused err.
		if ownerErr := m.checkOwner(ctx); errors.Is(ownerErr, errReplaced) {
			fmt.Fprintf(m.Out, "Stopped following: %v.\n", ownerErr)
			return nil
		}
		return err
	}
}
