package migrate

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/redisclient"
)

var errSourceChanged = errors.New("the source changed during the copy; stop every client that writes to it, and run migrate --offline again")

// writeCounters are the figures in a server's INFO that change with its data. One that INFO lacks is empty.
type writeCounters struct {
	runID string
	// unsavedChanges counts the changes since the snapshot that lastSave identifies.
	unsavedChanges, lastSave string
	// writeCalls lists the statistics of all write commands, including the calls that changed nothing.
	writeCalls string
}

// parseWriteCounters reads the counters from info, the reply to INFO ALL. table identifies the write commands.
func parseWriteCounters(info redisclient.Info, table *commands.Table) writeCounters {
	c := writeCounters{
		runID: info.Get("run_id"), unsavedChanges: info.Get("rdb_changes_since_last_save"),
		lastSave: info.Get("rdb_last_save_time") + " " + info.Get("rdb_saves"),
	}
	var calls []string
	for field := range info.All() {
		name, isCommand := strings.CutPrefix(field, "cmdstat_")
		if !isCommand {
			continue
		}
		c.writeCalls = "calls: "
		if command := table.Lookup(bytes.Split([]byte(name), []byte("|"))); command != nil && command.Has(commands.Write) {
			calls = append(calls, fmt.Sprint(name, "=", info.Int(field)))
		}
	}
	slices.Sort(calls)
	c.writeCalls += strings.Join(calls, " ")
	return c
}

// compareTo reports whether the server's data has changed between earlier and c. isKnown is false if the counters cannot tell.
func (c writeCounters) compareTo(earlier writeCounters) (hasChanged, isKnown bool) {
	switch {
	case c.runID != earlier.runID:
		return true, true
	case c.unsavedChanges != "" && c.lastSave == earlier.lastSave && c.unsavedChanges != earlier.unsavedChanges:
		return true, true
	case c.writeCalls != "" && c.writeCalls == earlier.writeCalls:
		return false, true
	case c.unsavedChanges != "" && c.lastSave == earlier.lastSave:
		return false, c.writeCalls == "" // FLUSHALL can reset unsavedChanges
	}
	return c.writeCalls != "", c.writeCalls != ""
}

// idleSource is the changeSource of an offline migration. It records nothing, and fails once the source has changed.
type idleSource struct {
	readCounters func(context.Context) (writeCounters, error)
	initial      writeCounters
	// isShared: other databases of the server may change.
	isShared bool
	// isProven is true if the last waitForChanges has shown that the server has not changed.
	isProven bool
}

// openIdleSource returns an idleSource that compares the source with its present state.
func (m *migration) openIdleSource(ctx context.Context) (s *idleSource, err error) {
	s = &idleSource{readCounters: func(ctx context.Context) (writeCounters, error) {
		info, err := m.readSourceInfo(ctx, "all")
		return parseWriteCounters(info, m.commandTable), err
	}}
	_, s.isShared = m.Source.Databases.GetIndex()
	s.initial, err = s.readCounters(ctx)
	return s, err
}

func (s *idleSource) waitForChanges(ctx context.Context) error {
	counters, err := s.readCounters(ctx)
	if err != nil {
		return err
	}
	hasChanged, isKnown := counters.compareTo(s.initial)
	if s.isProven = isKnown && !hasChanged; hasChanged && (!s.isShared || counters.runID != s.initial.runID) {
		return errSourceChanged
	}
	return nil
}

func (*idleSource) hasEnded() bool { return false }

func (*idleSource) stopRecording() {}

// checkNoProxies fails if a proxy serves from the source, because it would not switch to the cluster.
func (m *migration) checkNoProxies(ctx context.Context) error {
	members, err := m.store.ReadLiveMembers(ctx)
	if len(members) > 0 {
		return fmt.Errorf("the proxy %s serves from the source; stop it, or use --cutover instead of --offline", members[0])
	}
	return err
}

// finishOffline confirms that the copy is complete and the source unchanged, and deletes the migration's own keys.
func (m *migration) finishOffline(ctx context.Context) error {
	for isComplete := false; !isComplete; isComplete = m.changes.getFullPassReason() == "" {
		// confirmSourceUnchanged only schedules the verification of large keys, which the second catchUp performs.
		if err := runSteps(ctx,
			m.catchUp, m.confirmSourceUnchanged, m.catchUp, m.copyLastChanges, m.changeSource.waitForChanges, m.waitForReplicas,
			m.checkCluster, m.checkNoProxies,
		); err != nil {
			return err
		}
	}
	ctx = context.WithoutCancel(ctx)
	if err := errors.Join(m.deleteBookkeeping(ctx), m.store.DeleteMigration(ctx, m.record)); err != nil {
		return fmt.Errorf("the copy is complete, but its bookkeeping keys could not be deleted: %w", err)
	}
	fmt.Fprintln(m.Out, "The cluster holds the data now. Start the proxies without --source. The source is unchanged and not fenced.")
	return nil
}

// confirmSourceUnchanged fails if the source has changed since the run began. Unless the source's counters exclude that, it
// compares the keys of both sides once more, and has the libraries copied again.
func (m *migration) confirmSourceUnchanged(ctx context.Context) error {
	source := m.changeSource.(*idleSource)
	if err := source.waitForChanges(ctx); err != nil || source.isProven {
		return err
	}
	defer m.changes.markLibrariesChanged() // after the comparison of the keys
	if _, err := m.scanSource(ctx, "Verifying again", func(database int, names [][]byte) error { return m.verifyKeys(ctx, database, names) }); err != nil {
		return err
	}
	return m.scanCopies(ctx, func(w *worker, ctx context.Context, database int, names [][]byte) error {
		deleted, err := w.findDeletedKeys(ctx, database, names)
		if len(deleted) > 0 {
			return fmt.Errorf("key %.100q was deleted: %w", deleted[0], errSourceChanged)
		}
		return err
	})
}
