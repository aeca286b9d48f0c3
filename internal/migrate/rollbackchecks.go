package migrate

import (
	"context"
	"errors"
	"fmt"

	"golang.org/x/sync/errgroup"

	"github.com/slotwise/slotwise/internal/migrate/cutover"
	"github.com/slotwise/slotwise/internal/migrate/gate"
	"github.com/slotwise/slotwise/internal/migrate/logins"
	"github.com/slotwise/slotwise/internal/redisclient"
)

const (
	// baselineEntryBytes estimates the cluster's memory for one key in the baseline.
	baselineEntryBytes = 160
	// minSourceFreeBytes is the memory that the source must have left, so that it accepts the writes that lift its fence.
	minSourceFreeBytes = 1 << 20
)

var causeUnfencedSource = gate.RegisterCause("unfenced-source",
	"Clients that bypass the proxies may have written to the source since the cutover. The rollback would overwrite or delete those writes.",
	"Stop those clients, save what the source must not lose, and delete its keys.")

var causeLostLibraries = gate.RegisterCause("lost-libraries",
	"The cluster has function libraries, and the source predates Redis 7.0, so FCALL would fail.",
	"Delete the libraries, if the application does not call them.")

var errSourceFull = errors.New("the source is at its maxmemory; raise that limit or delete the source's keys, and run migrate --rollback again")

// runRollbackPreflight resolves an earlier attempt, sets m.record and m.fence, and checks the proxies and both sides.
func (m *migration) runRollbackPreflight(ctx context.Context) error {
	record, err := m.store.Read(ctx)
	if err != nil {
		return err
	}
	group, ctx := errgroup.WithContext(ctx)
	resolveRecord := func() (err error) {
		if m.Mode == DryRun {
			return cutover.CheckRollback(ctx, m.store, m.Source)
		}
		m.record, err = cutover.PrepareRollback(ctx, m.store, m.Source)
		return err
	}
	if record.State == cutover.StateCommitted { // it only probes for the earlier release, which takes seconds
		group.Go(resolveRecord)
	} else if err := resolveRecord(); err != nil {
		return err
	}
	m.fence = cutover.NewRollbackFence(m.store, m.Source)
	group.Go(func() error {
		return runSteps(ctx,
			m.checkRollbackSource, m.checkSourceIntact, m.checkSourceWait, m.checkClocks, m.readClusterCommands, m.buildKeyFilter,
			m.checkSourceCapacity, m.prepareValueCopy, m.installLargeKeyCopier, m.checkLogins, m.checkSourceChecksum,
		)
	})
	return group.Wait()
}

// checkRollbackSource connects to the source, and checks that it is a standalone primary without writes of its own.
func (m *migration) checkRollbackSource(ctx context.Context) error {
	isFenced, err := cutover.IsSourceFenced(ctx, m.store, m.Source)
	if err != nil {
		return fmt.Errorf("cannot use the source: %w", err)
	}
	if err := m.reconnectSource(ctx); err != nil {
		return err
	}
	info, err := m.readSourceInfo(ctx)
	if err != nil {
		return fmt.Errorf("cannot use the source: %w", err)
	}
	if info.Get("cluster_enabled") == "1" || info.Get("role") != "master" {
		return errors.New("the source is no longer a standalone primary")
	}
	m.sourceRunID, m.sourceEvictions, m.sourceLacksFunctions = info.Get("run_id"), info.Get("evicted_keys"), info.Int("redis_version") < 7
	if isFenced {
		return nil
	}
	return m.refuseSourceKeys(ctx, "has lost its fence")
}

// refuseSourceKeys refuses the rollback unless the source is empty. reason continues "the source ".
func (m *migration) refuseSourceKeys(ctx context.Context, reason string) error {
	keyCount, err := m.scanSource(ctx, "Counting keys", func(int, [][]byte) error { return nil })
	if err != nil || keyCount == 0 {
		return err
	}
	return m.getGate().Enforce(causeUnfencedSource.NewFinding("the source holds %d keys, and %s", keyCount, reason))
}

// checkSourceWait refuses a rollback whose user cannot wait for the source's replicas. A client's WAIT on its new connection
// would count a replica that lacks the client's earlier writes.
func (m *migration) checkSourceWait(ctx context.Context) error {
	info, err := m.readSourceInfo(ctx, "replication")
	if len(cutover.ListReplicaOffsets(info)) == 0 {
		return err
	}
	if _, err := m.source.Do(ctx, "WAIT", "0", "1"); redisclient.HasCode(err, "NOPERM") { // a renamed command is withheld from clients too
		return m.getGate().Enforce(gate.Unchecked.NewFinding("whether the source's replicas have the copy cannot be confirmed without +wait for its user"))
	}
	return nil
}

// checkLogins refuses the rollback if the source rejects the credentials of a proxy's client.
func (m *migration) checkLogins(ctx context.Context) error {
	reply, _ := m.source.Do(ctx, "ACL", "USERS") // the source may withhold it
	findings, err := logins.FindCauses(ctx, m.store, m.target, redisclient.ParseStrings(reply))
	if err != nil {
		return err
	}
	return m.getGate().Enforce(findings...)
}

// checkSourceIntact fails if the source may have lost a key that this run has written, or is out of memory.
func (m *migration) checkSourceIntact(ctx context.Context) error {
	switch info, err := m.readSourceInfo(ctx); {
	case err != nil:
		return fmt.Errorf("cannot use the source: %w", err)
	case !m.isSamePrimary(info):
		return errors.New("the source has restarted or become a replica; run migrate --rollback again")
	case info.Get("evicted_keys") != m.sourceEvictions:
		return errors.New("the source has evicted keys during the rollback; raise its maxmemory, and run migrate --rollback again")
	case isShortOfMemory(info, minSourceFreeBytes):
		return errSourceFull
	}
	return nil
}

// readClusterCommands reads the commands that the cluster's replication streams can contain, which include those of modules.
func (m *migration) readClusterCommands(ctx context.Context) error {
	shards, err := m.listPrimaries(ctx)
	for _, shard := range shards {
		if m.commandTable, err = readCommandTable(ctx, m.Cluster.Endpoint(shard.Primary.Address, shard.Primary.ServerName)); err == nil {
			return nil
		}
	}
	return fmt.Errorf("cannot read the cluster's commands: %w", redisclient.Redact(err))
}

// checkSourceCapacity checks that the source can hold the application's databases and libraries, and that the cluster can hold
// the baseline.
func (m *migration) checkSourceCapacity(ctx context.Context) error {
	keyCount, err := m.scanCluster(ctx, "Checking databases", func(database int, _ [][]byte) error {
		if err := m.source.SelectDatabase(ctx, database); err != nil {
			return fmt.Errorf("database %d holds keys in the cluster, and the source cannot select it; raise its databases setting: %w", database, err)
		}
		return m.resolveDatabase(ctx, database)
	})
	if err != nil {
		return err
	}
	fmt.Fprintf(m.Out, "The application has %d keys in the cluster.\n", keyCount)
	plan, err := m.planSourceLibraries(ctx)
	if err != nil {
		return err
	}
	for name := range plan.desired {
		if m.sourceLacksFunctions {
			if err := m.getGate().Enforce(causeLostLibraries.NewFinding("library %s", name)); err != nil {
				return err
			}
		}
	}
	// On a primary that it fills, the baseline would evict the application's keys or block its writes.
	shards, err := m.listPrimaries(ctx)
	if err != nil {
		return err
	}
	const imbalanceFactor = 2
	requiredBytes := keyCount * baselineEntryBytes * imbalanceFactor / int64(max(len(shards), imbalanceFactor))
	return m.target.ForEachPrimary(ctx, func(conn *redisclient.Conn) error {
		info, err := conn.ReadInfo(ctx, "memory")
		if isShortOfMemory(info, requiredBytes) {
			m.baseline.isAbandoned.Store(true)
		}
		return err
	})
}

// isShortOfMemory reports whether the server of info has less than requiredBytes left below its maxmemory.
func isShortOfMemory(info redisclient.Info, requiredBytes int64) bool {
	return info.Int("maxmemory") > 0 && info.Int("maxmemory")-info.Int("used_memory")+info.Int("mem_not_counted_for_evict") < requiredBytes
}

// checkRollback is checkCluster for a rollback.
func (m *migration) checkRollback(ctx context.Context) error {
	return runSteps(ctx, m.checkOwner, m.checkSourceIntact, m.checkRulesUnchanged, m.checkPrimaries)
}
