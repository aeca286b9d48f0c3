package migrate

import (
	"context"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/slotwise/slotwise/internal/migrate/gate"
	"github.com/slotwise/slotwise/internal/migrate/values"
)

var causeDivergedKeys = gate.RegisterCause("diverged-keys",
	"Since the rollback, a key has changed on both sides, or has been deleted only in the cluster. The source's value would undo the cluster's change.",
	"Delete the key on the side whose value is outdated.")

// mergeAction is what a migration does with a key that is in the baseline and not in the copied-key index.
type mergeAction uint8

const (
	// mergeAsNew treats the key like one that is not in the baseline.
	mergeAsNew mergeAction = iota
	// mergeUnchanged leaves the key alone, because neither side has changed it.
	mergeUnchanged
	// mergeKeep leaves the key alone, because only the cluster has changed it.
	mergeKeep
	// mergeAdopt adds the key to the copied-key index, so that it is replaced or deleted.
	mergeAdopt
	// mergeForget removes the key from the baseline and treats it as new, because the cluster lacks it.
	mergeForget
	mergeConflict
)

// chooseAction returns the action for a key with the given fingerprints in the baseline, on the source and in the cluster.
func (b *baseline) chooseAction(stored, source, cluster string) mergeAction {
	switch {
	case cluster == noFingerprint && source == stored && !b.isExclusive && !b.allowsOverwrite && !isExpiring(stored):
		return mergeConflict // another application has deleted its key, or the cluster has lost one of this application
	case cluster == noFingerprint:
		return mergeForget
	case cluster == stored && b.isExclusive:
		return mergeAdopt // also if source is equal, because a fingerprint omits the delivery times and counts of a stream
	case source == stored && cluster == stored:
		return mergeUnchanged
	case source == stored:
		return mergeKeep
	case cluster == stored, cluster == source, stored == unknownFingerprint && b.isExclusive:
		return mergeAdopt
	case source == noFingerprint:
		return mergeAsNew
	case b.allowsOverwrite:
		return mergeAdopt
	}
	return mergeConflict
}

// isExpiring reports whether the key that has fingerprint may have expired between the reads of the two sides.
func isExpiring(fingerprint string) bool {
	_, digits, _ := strings.Cut(fingerprint, ":")
	expiresAt, _ := strconv.ParseInt(digits, 10, 64)
	return expiresAt > 0 && time.Until(time.UnixMilli(expiresAt)) < values.MinComparedTTL
}

// mergePlan has the keys of one call of planMerge by action.
type mergePlan [mergeConflict][]mappedKey

// detectBaseline finds out whether a rollback has left a baseline.
func (m *migration) detectBaseline(ctx context.Context) error {
	found, err := checkKeysExist(ctx, m.target, m.baseline.partitions)
	m.baseline.isPresent = slices.Contains(found, true)
	m.baseline.isExclusive, m.baseline.allowsOverwrite = m.KeyMapping.Namespace() != "", m.getGate().IsAllowed(causeDivergedKeys)
	return err
}

// planMerge chooses the action for each of keys, and fails if there is a conflict. It writes nothing.
func (w *worker) planMerge(ctx context.Context, r route, keys []mappedKey) (plan mergePlan, err error) {
	isCopied, err := w.copiedKeys.containsKeys(ctx, w.target, listStoredNames(keys))
	if err != nil {
		return plan, err
	}
	plan[mergeAsNew], keys = filterKeys(keys, isCopied, true), filterKeys(keys, isCopied, false)
	allStored, err := w.baseline.readFingerprints(ctx, w.target, listStoredNames(keys))
	if err != nil {
		return plan, err
	}
	var listed []mappedKey
	var stored []string
	for i, key := range keys {
		if allStored[i] == noFingerprint {
			plan[mergeAsNew] = append(plan[mergeAsNew], key)
		} else {
			listed, stored = append(listed, key), append(stored, allStored[i])
		}
	}
	onSource, err := w.computeFingerprints(ctx, r.origin, listOriginNames(listed))
	if err != nil {
		return plan, err
	}
	inCluster, err := w.computeFingerprints(ctx, r.destination, listDestinationNames(listed))
	if err != nil {
		return plan, err
	}
	var conflicts []mappedKey
	for i, key := range listed {
		if action := w.baseline.chooseAction(stored[i], r.alignFingerprint(onSource[i], stored[i]), inCluster[i]); action == mergeConflict {
			conflicts = append(conflicts, key)
		} else {
			plan[action] = append(plan[action], key)
		}
	}
	// Another run that is still following changes may have adopted a key since the first query.
	if isCopied, err = w.copiedKeys.containsKeys(ctx, w.target, listStoredNames(conflicts)); err != nil {
		return plan, err
	}
	plan[mergeAsNew] = append(plan[mergeAsNew], filterKeys(conflicts, isCopied, true)...)
	var findings []gate.Finding
	for _, key := range filterKeys(conflicts, isCopied, false) {
		findings = append(findings, causeDivergedKeys.NewFinding("%s", clientKey{r.database, string(key.name)}))
	}
	if len(findings) > 0 {
		return plan, &gate.RefusalError{Findings: findings}
	}
	return plan, nil
}

// adoptKeys returns those of keys that must be copied, after adding to the copied-key index those that only the source has
// changed since the rollback. It removes the keys that this migration takes over from the baseline, so that its own deletions
// are not attributed to the cluster.
func (w *worker) adoptKeys(ctx context.Context, r route, keys []mappedKey) ([]mappedKey, error) {
	plan, err := w.planMerge(ctx, r, keys)
	if err == nil {
		err = w.copiedKeys.runSetCommand(ctx, w.target, "SADD", listStoredNames(plan[mergeAdopt]), nil)
	}
	removedKeys := slices.Concat(plan[mergeAdopt], plan[mergeForget])
	if err == nil {
		err = w.baseline.writeFingerprints(ctx, w.target, removedKeys, slices.Repeat([]string{noFingerprint}, len(removedKeys)))
	}
	return slices.Concat(plan[mergeAsNew], removedKeys), err
}

// omitKeptKeys returns keys without those that the source has not changed since the rollback, which need no comparison.
func (w *worker) omitKeptKeys(ctx context.Context, r route, keys []mappedKey) ([]mappedKey, error) {
	plan, err := w.planMerge(ctx, r, keys)
	w.baseline.keptCount.Add(int64(len(plan[mergeKeep])))
	return slices.Concat(plan[mergeAsNew], plan[mergeAdopt], plan[mergeForget]), err
}

// omitBaselineKeys returns those of storedNames that are not in the baseline, and fails if one of the others has a conflict.
func (m *migration) omitBaselineKeys(ctx context.Context, storedNames [][]byte) ([][]byte, error) {
	stored, err := m.baseline.readFingerprints(ctx, m.target, storedNames)
	if err != nil {
		return nil, err
	}
	isListed := make([]bool, len(stored))
	for i, fingerprint := range stored {
		isListed[i] = fingerprint != noFingerprint
	}
	for database, names := range m.groupClientNames(filterKeys(storedNames, isListed, true)) {
		if err := m.runRound(ctx, database, names, func(w *worker, ctx context.Context, database int, names [][]byte) error {
			r := w.getRoute(database)
			keys, err := w.mapKeys(ctx, r, names)
			if err == nil {
				_, err = w.planMerge(ctx, r, keys)
			}
			return err
		}); err != nil {
			return nil, err
		}
	}
	return filterKeys(storedNames, isListed, false), nil
}
