package migrate

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/slotwise/slotwise/internal/migrate/cutover"
	"github.com/slotwise/slotwise/internal/migrate/gate"
	"github.com/slotwise/slotwise/internal/migrate/reports"
	"github.com/slotwise/slotwise/internal/recordstore"
	"github.com/slotwise/slotwise/internal/redisclient"
)

const (
	cutoverAttempts = 3
	// The fence is delayed, by at most maxCatchUpSteps calls of catchUp, until one takes at most shortStepDuration. After
	// catchUpDuration, any call that fits well into MaxPause suffices.
	maxCatchUpSteps   = 20
	shortStepDuration = 50 * time.Millisecond
	catchUpDuration   = time.Second
)

// chooseFence sets m.fence, and reports its kind.
func (m *migration) chooseFence(ctx context.Context) error {
	kind, err := cutover.ChooseFenceKind(ctx, m.Source)
	if err != nil {
		return fmt.Errorf("cannot use the source: %w", err)
	}
	if m.fence = cutover.NewFence(kind, m.store, m.Source); kind == cutover.FenceLease {
		fmt.Fprintln(m.Out, "Fence: lease, which the proxies enforce. The ACL fence needs a whole server of version 6.0.6 or later that permits ACL, CLIENT and INFO.")
	} else {
		fmt.Fprintln(m.Out, "Fence: ACL, which the source enforces.")
	}
	if m.Mode == Follow || m.Mode == Once {
		return nil
	}
	if kind == cutover.FenceLease {
		if err := checkCommandsAllowed(ctx, m.source, "the source", requiredLeaseCommands); err != nil {
			return fmt.Errorf("a lease fence is not possible, although --offline is: %w", err)
		}
	}
	return cutover.CheckSourceProxies(ctx, m.Source, m.store.Identity, kind == cutover.FenceACL)
}

// armFence arms m.fence for the claimed record.
func (m *migration) armFence(ctx context.Context) error {
	isNew, err := m.fence.Arm(ctx, m.record)
	if errors.Is(err, cutover.ErrChanged) {
		return cmp.Or(m.checkOwner(ctx), err)
	}
	if isNew && m.changes != nil && m.changes.getFullPassReason() == "" {
		m.changes.requestFullPass("a proxy outside the roster may have written")
	}
	return err
}

// runCutover attempts the cutover up to cutoverAttempts times.
func (m *migration) runCutover(ctx context.Context) error {
	maxAttempts := cutoverAttempts
	for attempt := 1; ; attempt++ {
		proxies, pause, err := m.attemptCutover(ctx)
		if err == nil {
			fmt.Fprintf(m.Out, "Committed. Writes paused for %s. The cluster holds the data now, and the source stays fenced.\n",
				pause.Round(time.Millisecond))
			m.cleanUpAfterCommit(context.WithoutCancel(ctx))
			m.waitForProxies(ctx, proxies)
			m.storeSourceChecksum(ctx)
			return nil
		}
		if errors.Is(err, reports.ErrAuditAmbiguous) { // that attempt has only taken a reading
			maxAttempts = cutoverAttempts + 1
		}
		if attempt == maxAttempts || !m.mayRetryAttempt(ctx, m.record, err) {
			return err
		}
		m.hasLostConnection.Store(true) // a timeout closes the connections that are in use
		fmt.Fprintf(m.Out, "Trying again: %v.\n", err)
		if m.record, err = m.store.Claim(ctx, m.record, m.owner); err != nil {
			return err
		}
		if err := m.connectToSource(ctx, m.Source); err != nil {
			return err
		}
	}
}

// mayRetryAttempt reports whether the attempt that has left record and failed with err was aborted, and this run is still the owner. A
// refusal is not retried, since a writer that one attempt has detected could pause during the next.
func (m *migration) mayRetryAttempt(ctx context.Context, record cutover.Record, err error) bool {
	_, isRefusal := errors.AsType[*gate.RefusalError](err)
	return errors.Is(err, cutover.ErrAborted) && !isRefusal && record.Owner == m.owner && ctx.Err() == nil
}

// attemptCutover runs one cutover attempt. It returns the proxies that polled the source, and how long writes were paused.
func (m *migration) attemptCutover(ctx context.Context) (proxies []cutover.SourceProxy, pause time.Duration, err error) {
	if err := runSteps(ctx, m.waitForScripts, m.checkGate, m.armFence); err != nil {
		return nil, 0, err
	}
	if proxies, err = cutover.ListSourceProxies(ctx, m.source, m.Source, m.store.Identity); err != nil {
		return nil, 0, err
	}
	proxyCount, err := m.store.CountProxies(ctx, proxies)
	if err != nil {
		return nil, 0, err
	}
	fmt.Fprintf(m.Out, "Fencing the source. Proxies that will switch: %d.\n", proxyCount)
	attempt := cutover.Attempt{Store: m.store, Source: m.Source, Fence: m.fence, MaxPause: m.MaxPause, Prepare: m.prepareFence, Drain: m.drainChanges}
	m.record, pause, err = attempt.Run(ctx, m.record)
	return proxies, pause, m.explainRecordChange(ctx, err)
}

// waitForProxies waits until every proxy has applied the commit, and otherwise prints a warning, since the commit stands.
// sourceProxies polled the source before the fence.
func (m *migration) waitForProxies(ctx context.Context, sourceProxies []cutover.SourceProxy) {
	switch lateNames, err := cutover.WaitForProxies(ctx, m.store, m.Source, m.record, sourceProxies...); {
	case err != nil:
		fmt.Fprintf(m.Out, "Warning: it is not known whether every proxy has switched: %v.\n", err)
	case len(lateNames) > 0:
		fmt.Fprintf(m.Out, "Warning: these proxies have not switched: %s. Any that still runs will once it can read the record.\n", strings.Join(lateNames, ", "))
	default:
		fmt.Fprintln(m.Out, "Every proxy has switched.")
	}
}

// prepareFence reconnects through exemptSource, whose user the fence will not affect, and minimizes the changes left
// for drainChanges.
func (m *migration) prepareFence(ctx context.Context, exemptSource redisclient.Endpoint) error {
	if err := m.connectToSource(ctx, exemptSource); err != nil {
		return err
	}
	if err := runSteps(ctx, m.checkClocks, m.repairReportGaps); err != nil {
		return err
	}
	// The error is dropped, because drainChanges reports a replica that still lags.
	return m.minimizeBacklog(ctx, func() bool { return m.waitForReplicas(ctx) == nil })
}

// minimizeBacklog repeats catchUp until a call is short and isReplicated returns true, or maxCatchUpSteps is reached.
func (m *migration) minimizeBacklog(ctx context.Context, isReplicated func() bool) error {
	firstStartedAt, maxStepDuration := time.Now(), shortStepDuration
	for range maxCatchUpSteps {
		startedAt := time.Now()
		if startedAt.Sub(firstStartedAt) > catchUpDuration {
			maxStepDuration = max(shortStepDuration, m.MaxPause/4)
		}
		if err := m.catchUp(ctx); err != nil {
			return err
		}
		if isReplicated() && time.Since(startedAt) <= maxStepDuration {
			break
		}
	}
	return nil
}

// drainChanges copies the last changes while the source is fenced. Keys can then change only by expiring, as their
// copies also do.
func (m *migration) drainChanges(ctx context.Context) error {
	if err := runSteps(ctx, m.waitForFinalChanges, m.copyLastChanges, m.waitForReplicas, m.checkCluster, m.checkReportedWrites, m.checkNoFullPassDue); err != nil {
		return err
	}
	missing, err := m.findMissingScripts(ctx)
	if len(missing) > 0 {
		return fmt.Errorf("no proxy has the body of script %s", missing[0])
	}
	return err
}

// checkNoFullPassDue fails if a full pass is needed, which does not fit in a pause.
func (m *migration) checkNoFullPassDue(context.Context) error {
	if reason := m.changes.getFullPassReason(); reason != "" {
		return fmt.Errorf("everything must be copied again, because %s", reason)
	}
	return nil
}

// cleanUpAfterCommit persists the fence and deletes the copied-key index. Failures are warnings, since the commit is
// final.
func (m *migration) cleanUpAfterCommit(ctx context.Context) {
	m.stopChangeSource()
	if err := m.fence.Finish(ctx, m.record); err != nil {
		fmt.Fprintf(m.Out, "Warning: %v. Shut the source down once every proxy has switched.\n", err)
	}
	if err := m.deleteBookkeeping(ctx); err != nil {
		fmt.Fprintf(m.Out, "Warning: the keys %s{%s:*}:* are no longer needed, but could not be deleted: %v.\n",
			recordstore.MigrationPrefix, m.store.Identity.ID(), err)
	}
}
