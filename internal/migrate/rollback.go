package migrate

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/slotwise/slotwise/internal/migrate/cutover"
	"github.com/slotwise/slotwise/internal/redisclient"
)

const (
	// maxObservation is how long a rollback watches the fenced cluster for other writers, if a quarter of MaxPause allows it.
	maxObservation = 250 * time.Millisecond
	// observationAfterCommit is how long it goes on watching after the commit.
	observationAfterCommit = time.Second
)

// rollbackState is the part of a migration that only a rollback uses.
type rollbackState struct {
	keyFilter    *clusterKeyFilter
	fencedWrites fencedWrites
	// sourceEvictions is the source's evicted_keys when the run began.
	sourceEvictions      string
	sourceLacksFunctions bool
	// copiedLibraries are those that this run has last made the source hold.
	copiedLibraries map[string]library
}

// runRollback makes the source equal to the cluster and switches the proxies to it, or in a dry run checks that it could.
func (m *migration) runRollback(ctx context.Context) (err error) {
	defer func() {
		if redisclient.HasCode(err, "OOM") { // the writes to the cluster are exempt from maxmemory, or optional
			err = fmt.Errorf("%w: %w", errSourceFull, err)
		}
	}()
	if err := m.runRollbackPreflight(ctx); err != nil {
		return err
	}
	if err := m.attachChangeSource(ctx, firstPassReason); err != nil {
		return err
	}
	if m.Mode == DryRun {
		fmt.Fprintln(m.Out, "All checks passed. No data was written.")
		return nil
	}
	if err := m.store.AddToIndex(ctx, m.baseline.listHashKeys()...); err != nil {
		return err
	}
	if m.record, err = m.store.ClaimRollback(ctx, m.record, m.owner); err != nil {
		return err
	}
	err = runSteps(ctx, m.armFence, m.reconnectSource, m.killStaleSourceConnections, m.deleteSourceChecksum, m.deleteBookkeepingKeys, m.catchUp, m.switchToSource)
	if err = m.explainRecordChange(ctx, err); err != nil {
		m.cleanUpFailedRollback(ctx)
	}
	return err
}

// cleanUpFailedRollback frees the baseline of a rollback that has failed before its commit, and renews the source's checksum, unless
// another run has taken over. The next rollback deletes what remains of the baseline.
func (m *migration) cleanUpFailedRollback(ctx context.Context) {
	clusterContext, cancel := context.WithTimeout(context.WithoutCancel(ctx), nodeTimeout)
	defer cancel()
	if record, err := m.store.Read(clusterContext); err != nil || record.Owner != m.owner || record.State == cutover.StateRollbackFencing {
		return
	}
	_ = m.deleteBookkeeping(clusterContext)
	if m.record.Fence == cutover.FenceLease && m.reconnectSource(ctx) == nil { // a timeout has closed the connections that were in use
		m.storeSourceChecksum(ctx)
	}
}

// switchToSource attempts the rollback up to cutoverAttempts times.
func (m *migration) switchToSource(ctx context.Context) error {
	attempt := cutover.Attempt{Store: m.store, Source: m.Source, Fence: m.fence, MaxPause: m.MaxPause, Prepare: m.prepareRollback, Drain: m.drainRollback}
	for attemptNumber := 1; ; attemptNumber++ {
		fmt.Fprintln(m.Out, "Fencing the cluster.")
		record, pause, err := attempt.Run(ctx, m.record)
		if err == nil {
			m.record = record
			fmt.Fprintf(m.Out, "Rolled back. Writes paused for %s. The source holds the data now.\n", pause.Round(time.Millisecond))
			return m.finishRollback(ctx)
		}
		if attemptNumber == cutoverAttempts || !m.mayRetryAttempt(ctx, record, err) {
			return err
		}
		fmt.Fprintf(m.Out, "Trying again: %v.\n", err)
		if m.record, err = m.store.ClaimRollback(ctx, record, m.owner); err != nil {
			return err
		}
		if err := m.armFence(ctx); err != nil {
			return err
		}
	}
}

// reconnectSource replaces the connections to the source with ones that are exempt from its fence.
func (m *migration) reconnectSource(ctx context.Context) error {
	source, err := m.fence.OpenSource(ctx)
	if err != nil {
		return fmt.Errorf("cannot use the source: %w", err)
	}
	return m.connectToSource(ctx, source)
}

// killStaleSourceConnections fails unless this run owns the record. It kills the source connections of other runs, which may be
// suspended, and the earlier ones of this run, on which a timed-out write may still arrive. It must follow each reconnection.
func (m *migration) killStaleSourceConnections(ctx context.Context) error {
	if err := m.checkOwner(ctx); err != nil {
		return err
	}
	err := m.killStaleConnections(ctx, m.source, func(name string) bool { return name != m.sourceClientName })
	if redisclient.IsDenied(err) {
		m.getGate().PrintNote("the source withholds CLIENT LIST or CLIENT KILL, so make sure that no earlier migrate --rollback is still running.")
		return nil
	}
	return err
}

// prepareRollback reconnects through exemptSource, and minimizes the work that is left for drainRollback.
func (m *migration) prepareRollback(ctx context.Context, exemptSource redisclient.Endpoint) error {
	if err := m.connectToSource(ctx, exemptSource); err != nil {
		return err
	}
	if err := runSteps(ctx, m.killStaleSourceConnections, m.checkClocks, m.waitForMoves, m.loadScriptsOnSource, m.checkLogins); err != nil {
		return err
	}
	// The error is dropped, because drainRollback reports a replica that still lags.
	return m.minimizeBacklog(ctx, func() bool { return m.waitForSourceReplicas(ctx) == nil })
}

// drainRollback copies the last changes while the proxies hold their clients, and fails if anything else writes meanwhile.
func (m *migration) drainRollback(ctx context.Context) (err error) {
	defer func() {
		if err != nil {
			_, _ = m.fencedWrites.takeWrites(false)
		}
	}()
	var observedUntil time.Time
	startObserving := func(context.Context) error {
		_, _ = m.fencedWrites.takeWrites(true)
		observedUntil = time.Now().Add(min(maxObservation, m.MaxPause/4))
		return nil
	}
	finishObserving := func(ctx context.Context) error { return redisclient.Sleep(ctx, time.Until(observedUntil)) }
	return runSteps(ctx,
		m.waitForMoves, m.changeSource.waitForChanges, startObserving, m.copyLastChanges, m.loadScriptsOnSource, m.waitForSourceReplicas,
		finishObserving, m.checkRollback, m.changeSource.waitForChanges, m.checkFencedWrites, m.copyLastChanges, m.waitForSourceReplicas,
		m.checkNoFullPassDue,
	)
}

// finishRollback completes the baseline after the commit, and fails if something still writes to the cluster.
func (m *migration) finishRollback(ctx context.Context) error {
	observedUntil := time.Now().Add(observationAfterCommit)
	m.waitForProxies(ctx, nil)
	if err := m.fence.Finish(ctx, m.record); err != nil {
		fmt.Fprintf(m.Out, "Warning: %v.\n", err)
	}
	err := m.completeBaseline(ctx)
	if err == nil && m.baseline.isAbandoned.Load() {
		err = errors.Join(errors.New("the cluster has no memory for it"), m.deleteBookkeepingKeys(ctx))
	}
	if err != nil {
		fmt.Fprintf(m.Out, "Warning: the list of the keys that were copied back is incomplete, so a new migration may need them deleted from the cluster: %v.\n", err)
	}
	_ = redisclient.Sleep(ctx, time.Until(observedUntil))
	_ = m.changeSource.waitForChanges(ctx) // the cluster is no longer needed, and may be down
	if findings, _ := m.fencedWrites.takeWrites(false); len(findings) > 0 && !m.getGate().IsAllowed(causeClusterWriters) {
		return fmt.Errorf("the rollback has been committed, but something still writes to the cluster, and the source lacks those writes: %s", findings[0].Detail)
	}
	return nil
}
