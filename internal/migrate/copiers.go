package migrate

import (
	"context"
	"errors"

	"github.com/slotwise/slotwise/internal/migrate/values"
)

// keyCopier copies and compares keys by other means than DUMP and RESTORE. Workers call it concurrently, with distinct keys.
type keyCopier interface {
	// selectKeys reports for each of keys whether this copier handles it. A nil result selects none.
	selectKeys(ctx context.Context, r route, keys []mappedKey) ([]bool, error)
	// copyKeys gives each of keys in the destination the origin's value and expiry, or deletes it if the origin lacks it.
	// It may overwrite any of keys.
	copyKeys(ctx context.Context, r route, keys []mappedKey) error
	// compareKeys returns the client names of those of keys that exist in the origin and differ in the destination.
	compareKeys(ctx context.Context, r route, keys []mappedKey) (different [][]byte, err error)
}

// copierChain decides how each key is copied. It must not change while the workers run.
type copierChain struct {
	// copiers are offered each key in order. A key that none selects is dumped.
	copiers []keyCopier

	sourceFeatures, clusterFeatures values.Features
}

// dispatchKeys passes each copier and the keys that it selects to use, and returns the remaining keys.
func (c *copierChain) dispatchKeys(ctx context.Context, r route, keys []mappedKey, use func(keyCopier, []mappedKey) error) ([]mappedKey, error) {
	for _, copier := range c.copiers {
		isSelected, err := copier.selectKeys(ctx, r, keys)
		if err != nil {
			return nil, err
		} else if isSelected == nil {
			continue
		}
		if selected := filterKeys(keys, isSelected, true); len(selected) > 0 {
			if err := use(copier, selected); err != nil {
				return nil, err
			}
			keys = filterKeys(keys, isSelected, false)
		}
	}
	return keys, nil
}

// copyWith copies keys with copier and updates the copied-key index. It fails instead of overwriting a key of the cluster
// that the index does not list.
func (w *worker) copyWith(ctx context.Context, r route, copier keyCopier, keys []mappedKey) error {
	if w.isRollback {
		record := w.recordBaseline
		if _, isLarge := copier.(*largeKeyCopier); isLarge {
			record = w.deferBaseline
		}
		if err := record(ctx, r, keys); err != nil {
			return err
		}
		return copier.copyKeys(ctx, r, keys)
	}
	isListed, err := w.copiedKeys.containsKeys(ctx, w.target, listStoredNames(keys))
	if err != nil {
		return err
	}
	keys, unlisted := filterKeys(keys, isListed, true), filterKeys(keys, isListed, false)
	isInOrigin, err := checkKeysExist(ctx, r.origin, listOriginNames(unlisted))
	if err != nil {
		return err
	}
	unlisted = filterKeys(unlisted, isInOrigin, true)
	isForeign, err := checkKeysExist(ctx, r.destination, listDestinationNames(unlisted))
	if err != nil {
		return err
	}
	if foreign := filterKeys(unlisted, isForeign, true); len(foreign) > 0 {
		return newOverwriteError(foreign[0].storedName)
	}
	if err := w.copiedKeys.runSetCommand(ctx, w.target, "SADD", listStoredNames(unlisted), nil); err != nil {
		return err
	}
	keys = append(keys, unlisted...)
	copyErr := copier.copyKeys(ctx, r, keys)
	isPresent, err := checkKeysExist(ctx, r.destination, listDestinationNames(keys))
	if err == nil && copyErr == nil {
		err = w.copiedKeys.runSetCommand(ctx, w.target, "SREM", listStoredNames(filterKeys(keys, isPresent, false)), nil)
	}
	return errors.Join(copyErr, err)
}
