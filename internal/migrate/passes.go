package migrate

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
)

const (
	minKeysPerWorker = 8 // fewer keys do not justify another worker
	checkInterval    = 500 * time.Millisecond
)

// workerTask processes part of one worker's share of a round. The worker's source connection has selected database.
type workerTask func(w *worker, ctx context.Context, database int, names [][]byte) error

// runRound divides names, which must be distinct, among the workers, and waits for all of them. A failure does not
// cancel the other workers, which may have to remove keys from the copied-key index.
func (m *migration) runRound(ctx context.Context, database int, names [][]byte, task workerTask) error {
	if err := m.resolveDatabase(ctx, database); err != nil {
		return err
	}
	var group errgroup.Group
	chunkSize := max(len(names)/len(m.workers)+1, minKeysPerWorker)
	for i, chunk := range slices.Collect(slices.Chunk(names, chunkSize)) {
		group.Go(func() error {
			if err := m.workers[i].source.SelectDatabase(ctx, database); err != nil {
				return err
			}
			for part := range slices.Chunk(chunk, maxPipelineDepth) {
				if err := task(m.workers[i], ctx, database, part); err != nil {
					return err
				}
			}
			return nil
		})
	}
	return group.Wait()
}

// copyChanges copies the keys and libraries that the stream has recorded. After a failure they remain recorded.
func (m *migration) copyChanges(ctx context.Context) (err error) {
	keys, libraries := m.changes.takeChanges()
	if libraries && m.isRollback() {
		err = m.copyLibrariesToSource(ctx)
	} else if libraries {
		err = m.copyLibraries(ctx)
	}
	for database, set := range keys {
		names := make([][]byte, 0, len(set))
		for name := range set {
			names = append(names, []byte(name))
		}
		if err == nil && m.Source.Databases.Includes(database) {
			err = m.copyKeys(ctx, database, names)
		}
	}
	if err != nil {
		m.changes.restoreChanges(keys, libraries)
	}
	return err
}

// runPeriodicTasks checks the stream and the cluster and copies recorded changes. A full pass calls it after each
// round.
func (m *migration) runPeriodicTasks(ctx context.Context) error {
	if m.changeSource.hasEnded() {
		return errChangesLost
	}
	if time.Since(m.clusterCheckedAt) > checkInterval {
		if err := m.checkCluster(ctx); err != nil {
			return err
		}
	}
	return m.copyChanges(ctx)
}

// syncChanges copies every change made before the call, unless a full pass becomes necessary meanwhile. It replaces a
// lost stream.
func (m *migration) syncChanges(ctx context.Context) error {
	startedAt := time.Now()
	err := m.changeSource.waitForChanges(ctx)
	if reason := m.changes.takeFullPassReason(); err == nil && reason != "" {
		if err = m.runFullPass(ctx, reason); err == nil { // changes that were made during the pass may not have been received yet
			startedAt, err = time.Now(), m.changeSource.waitForChanges(ctx)
		}
	} else if err == nil {
		err = m.pruneEvictedKeys(ctx)
	}
	if err == nil {
		err = m.runPeriodicTasks(ctx)
	}
	if errors.Is(err, errChangesLost) {
		return m.attachChangeSource(ctx, errChangesLost.Error())
	}
	if err == nil && !m.changes.isCatchingUp(startedAt) {
		m.syncedAt = startedAt
		m.reportProgress(ctx, "following", 0, 0)
	}
	return err
}

// catchUp repeats syncChanges until no full pass is needed and the large keys have been copied, so that only the latest changes remain uncopied.
func (m *migration) catchUp(ctx context.Context) error {
	for startedAt := time.Now(); ; {
		if err := m.syncChanges(ctx); err != nil || !m.changes.isCatchingUp(startedAt) {
			return err
		}
	}
}

// firstPassReason is the reason for a run's first full pass.
const firstPassReason = "the copy begins"

// runFullPass copies every key, verifies every key, and deletes the copies of keys that the origin no longer has.
func (m *migration) runFullPass(ctx context.Context, reason string) error {
	if reason != firstPassReason {
		fmt.Fprintf(m.Out, "Copying everything again: %s.\n", reason)
	}
	m.syncedAt = time.Time{}
	if err := m.copyChanges(ctx); err != nil { // which includes the libraries
		return err
	}
	finishVerification := m.pruneDeletedKeys
	if m.isOffline() { // pruning first leaves only the deletions of this run for confirmSourceUnchanged to find
		if err := m.pruneDeletedKeys(ctx); err != nil {
			return err
		}
		finishVerification = m.runPeriodicTasks
	}
	for _, pass := range []struct {
		title, pastTense string
		visit            func(ctx context.Context, database int, names [][]byte) error
		finish           func(context.Context) error
	}{
		{"Copying", "Copied", m.copyKeys, m.runPeriodicTasks},
		{"Verifying", "Verified", m.verifyKeys, finishVerification},
	} {
		startedAt := time.Now()
		count, err := m.scanOrigin(ctx, pass.title, func(database int, names [][]byte) error {
			if err := pass.visit(ctx, database, names); err != nil {
				return err
			}
			m.reportProgress(ctx, strings.ToLower(pass.title), m.progress.count, m.progress.total)
			return m.runPeriodicTasks(ctx)
		})
		if err == nil {
			err = pass.finish(ctx)
		}
		if err != nil {
			return err
		}
		fmt.Fprintf(m.Out, "%s %d keys in %s.\n", pass.pastTense, count, time.Since(startedAt).Round(time.Millisecond))
	}
	if count := m.baseline.keptCount.Swap(0); count > 0 {
		fmt.Fprintf(m.Out, "%d keys have changed only in the cluster since the rollback; they are left alone.\n", count)
	}
	return nil
}

// copyKeys copies the keys in names from the origin's database to the destination, in one round.
func (m *migration) copyKeys(ctx context.Context, database int, names [][]byte) error {
	return m.runRound(ctx, database, names, (*worker).copyKeys)
}

// findDifferentKeys returns those of names that exist in the origin's database and differ in the destination, in one round.
func (m *migration) findDifferentKeys(ctx context.Context, database int, names [][]byte) (different [][]byte, err error) {
	var mutex sync.Mutex
	err = m.runRound(ctx, database, names, func(w *worker, ctx context.Context, database int, names [][]byte) error {
		found, err := w.findDifferentKeys(ctx, database, names)
		mutex.Lock()
		defer mutex.Unlock()
		different = append(different, found...)
		return err
	})
	return different, err
}

// verifyKeys compares the keys in names between the origin's database and the destination. A key that differs without
// having changed in the origin is copied again, and is an error if it still differs after maxRepairs copies.
func (m *migration) verifyKeys(ctx context.Context, database int, names [][]byte) error {
	const maxRepairs = 2
	for attempt := 0; ; attempt++ {
		different, err := m.findDifferentKeys(ctx, database, names)
		if err != nil || len(different) == 0 {
			return err
		}
		if err := m.changeSource.waitForChanges(ctx); err != nil {
			return err
		}
		names = slices.DeleteFunc(different, func(name []byte) bool { return m.changes.isPending(database, name) })
		if len(names) > 0 && m.isOffline() {
			return fmt.Errorf("key %.100q differs in the cluster: %w", names[0], errSourceChanged)
		} else if len(names) > 0 && attempt == maxRepairs {
			return fmt.Errorf("key %.100q differs each time it is copied; is something else writing to it?",
				slices.MinFunc(names, bytes.Compare))
		}
		if err := m.copyKeys(ctx, database, names); err != nil {
			return err
		}
	}
}

// groupClientNames converts stored keys to client names by database, omitting those that the key mapping cannot
// produce and those of databases that are not migrated.
func (m *migration) groupClientNames(keys [][]byte) map[int][][]byte {
	names := map[int][][]byte{}
	for _, key := range keys {
		if name, database, ok := m.keyMapper.unmapKey(key); ok && m.Source.Databases.Includes(database) {
			names[database] = append(names[database], name)
		}
	}
	return names
}

// pruneDeletedKeys deletes each copy whose key the origin no longer has.
func (m *migration) pruneDeletedKeys(ctx context.Context) error {
	return m.scanCopies(ctx, (*worker).pruneKeys)
}

// scanCopies runs task on the destination's keys that this run may delete: in a rollback all, and otherwise those in the
// copied-key index or the baseline.
func (m *migration) scanCopies(ctx context.Context, task workerTask) error {
	// The rounds of a small index are short, and copying the busy keys after each would take most of the time.
	tasksRanAt := time.Now()
	visit := func(database int, names [][]byte) error {
		if err := m.runRound(ctx, database, names, task); err != nil || time.Since(tasksRanAt) < checkInterval {
			return err
		}
		defer func() { tasksRanAt = time.Now() }()
		return m.runPeriodicTasks(ctx)
	}
	if m.isRollback() {
		_, err := m.scanSource(ctx, "Deleting", visit)
		return err
	}
	partitions := map[string][][]byte{"SSCAN": m.copiedKeys.partitions}
	if m.baseline.isPresent {
		partitions["HSCAN"] = m.baseline.partitions
	}
	for command, keys := range partitions {
		for _, key := range keys {
			if err := scanNames(ctx, m.target, []string{command, string(key)}, func(storedNames [][]byte) error {
				for database, names := range m.groupClientNames(storedNames) {
					if err := visit(database, names); err != nil {
						return err
					}
				}
				return nil
			}); err != nil {
				return err
			}
		}
	}
	return m.runPeriodicTasks(ctx)
}
