package keyrules

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"github.com/slotwise/slotwise/internal/recordstore"
	"github.com/slotwise/slotwise/internal/redisclient"
)

const (
	// maxPasses bounds the scans of one change. A second scan finds keys only if a client still writes the old names.
	maxPasses            = 10
	maxConcurrentRenames = 8
)

var errConcurrentChange = errors.New("another process changed the rule concurrently; see slotwise rules list")

// operation is a Change in progress.
type operation struct {
	Change

	store *store
	// entry is the rule's entry as this operation last wrote it. A process that changes the entry supersedes the
	// operation.
	entry        entry
	renamedCount atomic.Int64
}

// applyChange validates the change against r, puts the rule in interimPhase, renames its keys if requested, and puts it
// in finalPhase. A failure before the first rename restores the previous phase.
func (o *operation) applyChange(ctx context.Context, r record, interimPhase, finalPhase phase) error {
	if err := o.checkNoOtherChange(r); err != nil {
		return err
	}
	// Validate first, so that proxies do not reject keys for a change that cannot succeed.
	if err := o.validateChange(ctx, r); err != nil {
		return err
	}
	previous := o.entry.Phase
	r, err := o.setPhase(ctx, interimPhase)
	if err != nil {
		return err
	}
	if err = redisclient.Sleep(ctx, recordstore.PropagationDelay); err == nil && o.MoveKeys {
		if err := o.renameAllKeys(ctx, r); err != nil {
			return fmt.Errorf("%w; proxies refuse the rule's keys until slotwise rules add or remove with --move-keys succeeds", err)
		}
	} else if err == nil {
		err = o.validateChange(ctx, r)
	}
	if err != nil { // no key has been renamed
		if previous == "" || previous == pending {
			previous = withdrawn
		}
		_, undoErr := o.setPhase(context.WithoutCancel(ctx), previous)
		return errors.Join(err, undoErr)
	}
	if _, err := o.setPhase(ctx, finalPhase); err != nil {
		return err
	}
	// Until the proxies have seen the change, only this process could restore it.
	if err := redisclient.Sleep(ctx, recordstore.PropagationDelay); err != nil {
		return err
	}
	_, err = o.store.refreshRecord(ctx)
	return err
}

// checkNoOtherChange fails if r shows an operator's change to another rule in progress.
func (o *operation) checkNoOtherChange(r record) error {
	for _, e := range r.Rules {
		if e.Phase.isChanging() && e.Rule != o.Rule {
			return errors.New(describeChangeInProgress(e.Rule, e.Phase))
		}
	}
	return nil
}

// setPhase records next as the phase of the rule. It fails if another process has changed the rule, or has started to
// change another rule before this operation started.
func (o *operation) setPhase(ctx context.Context, next phase) (record, error) {
	r, err := o.store.updateRecord(ctx, func(r record) (record, error) {
		if err := o.checkNoOtherChange(r); err != nil && !o.entry.Phase.isChanging() {
			return r, err
		}
		// A proxy may have renewed a pending rule, but a proxy renames no keys.
		if e := r.findEntry(o.Rule); e != o.entry && (e.Phase != pending || o.entry.Phase.isChanging()) {
			return r, errConcurrentChange
		}
		return r.withPhase(o.Rule, next), nil
	})
	if err == nil {
		o.entry = r.findEntry(o.Rule)
	}
	return r, err
}

// validateChange returns an error if the change would hide a key or cannot rename one. It modifies nothing.
func (o *operation) validateChange(ctx context.Context, r record) error {
	if !o.MoveKeys {
		return o.store.keyspace.checkNoKeysHidden(ctx, r, o.Rule, !o.Remove)
	}
	_, err := o.forEachAffectedKey(ctx, r, func(ctx context.Context, key affectedKey) error {
		_, err := o.store.keyspace.isCopied(ctx, key)
		return err
	})
	return err
}

// renameAllKeys renames the affected keys until a scan finds none, in at most maxPasses scans.
func (o *operation) renameAllKeys(ctx context.Context, r record) error {
	for range maxPasses {
		if found, err := o.forEachAffectedKey(ctx, r, o.renameKey); err != nil || !found {
			return err
		}
	}
	return errors.New("a client is still writing the keys under their old names; stop clients that bypass the proxies")
}

// forEachAffectedKey calls visit concurrently for each key that the change to r would hide, and reports whether there
// was any.
func (o *operation) forEachAffectedKey(ctx context.Context, r record,
	visit func(context.Context, affectedKey) error) (found bool, err error) {
	change, err := newMappingChange(r, o.Rule, !o.Remove)
	if err != nil {
		return false, err
	}
	err = o.store.keyspace.scanAffectedKeys(ctx, change, func(page []affectedKey) error {
		found = true
		group, ctx := errgroup.WithContext(ctx)
		group.SetLimit(maxConcurrentRenames)
		for _, key := range page {
			group.Go(func() error {
				if err := visit(ctx, key); err != nil {
					return fmt.Errorf("cannot rename %s: %w", key, err)
				}
				return nil
			})
		}
		return group.Wait()
	})
	return found, err
}

// renameKey copies key and then deletes the original, so that an interruption loses nothing.
func (o *operation) renameKey(ctx context.Context, key affectedKey) error {
	payload, err := o.store.keyspace.copyKey(ctx, key)
	if err != nil || payload == nil {
		return err
	}
	// A concurrent opposite operation would treat the copy as the original, and each would delete one of the two.
	if r, err := o.store.refreshRecord(ctx); err != nil {
		return err
	} else if r.findEntry(o.Rule) != o.entry {
		return errConcurrentChange
	}
	deleted, err := o.store.keyspace.deleteIfUnchanged(ctx, key, payload)
	if deleted {
		o.renamedCount.Add(1)
	}
	return err
}
