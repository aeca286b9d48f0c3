package migrate

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/slotwise/slotwise/internal/migrate/largekeys"
)

// largeKeyCopier is the keyCopier for keys whose DUMP would block a server. Each call works on a key for a limited time,
// and schedules it again if it is unfinished. catchUp and copyLastChanges wait for such keys.
type largeKeyCopier struct {
	migration *migration
	measurer  largekeys.Measurer
	// measureMutex belongs to findLargeKeys.
	measureMutex sync.Mutex
	// mutex serializes the workers' use of the change source and the output.
	mutex sync.Mutex
}

// installLargeKeyCopier makes the large-key copier the first of the chain.
func (m *migration) installLargeKeyCopier(context.Context) error {
	m.chain.copiers = slices.Insert(m.chain.copiers, 0, keyCopier(&largeKeyCopier{migration: m, measurer: largekeys.Measurer{IsStandalone: !m.isRollback()}}))
	return nil
}

func getKeyID(r route, key mappedKey) largekeys.KeyID {
	return largekeys.KeyID{Database: r.database, Name: string(key.name)}
}

// selectKeys measures each key before each copy, since any change can make it large. A comparison measures only the keys
// that have changed since their copy. A key with an active copy stays selected while it exists.
func (c *largeKeyCopier) selectKeys(ctx context.Context, r route, keys []mappedKey) ([]bool, error) {
	changes := c.migration.changes
	isTracked, isActive, isMeasured := make([]bool, len(keys)), make([]bool, len(keys)), make([]bool, len(keys))
	for i, key := range keys {
		isTracked[i] = changes.largeKeys.IsTracked(r.database, key.name)
		isActive[i] = isTracked[i] && changes.largeKeys.HasActiveCopy(getKeyID(r, key))
		isMeasured[i] = !isActive[i] && (isTracked[i] || !r.isComparing || changes.isPending(r.database, key.name))
	}
	if !slices.Contains(isMeasured, true) && !slices.Contains(isActive, true) {
		return nil, nil
	}
	isLarge, err := c.findLargeKeys(ctx, r, listOriginNames(filterKeys(keys, isMeasured, true)))
	if err != nil {
		return nil, fmt.Errorf("measuring keys on %s: %w", r.origin.label, err)
	}
	isPresent, err := checkKeysExist(ctx, r.origin, listOriginNames(filterKeys(keys, isActive, true)))
	if err != nil {
		return nil, err
	}
	isSelected := make([]bool, len(keys))
	for i, key := range keys {
		if isMeasured[i] {
			isSelected[i], isLarge = isLarge[0] && changes.largeKeys.IsSupported(getKeyID(r, key)), isLarge[1:]
		} else if isActive[i] {
			isSelected[i], isPresent = isPresent[0], isPresent[1:]
		}
		if isSelected[i] || isTracked[i] {
			changes.largeKeys.SetTracked(getKeyID(r, key), isSelected[i])
			if r.isComparing {
				changes.scheduleKey(r.database, key.name)
			}
		}
	}
	if !slices.Contains(isSelected, true) {
		return nil, nil
	}
	return isSelected, nil
}

// findLargeKeys serializes the workers' long pipelines. The source would interleave them, so all workers would read at the
// same time and then write at the same time, and one side would always be idle.
func (c *largeKeyCopier) findLargeKeys(ctx context.Context, r route, names [][]byte) ([]bool, error) {
	if r.origin.isSource && len(names) >= maxPipelineDepth/2 {
		c.measureMutex.Lock()
		defer c.measureMutex.Unlock()
	}
	return c.measurer.FindLargeKeys(ctx, r.origin, names)
}

func (c *largeKeyCopier) copyKeys(ctx context.Context, r route, keys []mappedKey) error {
	changes := c.migration.changes
	for _, key := range keys {
		hasMoreWork, err := changes.largeKeys.Sync(ctx, getKeyID(r, key), largekeys.Route{
			Origin:      largekeys.Side{Runner: r.origin, Key: string(key.originName)},
			Destination: largekeys.Side{Runner: r.destination, Key: string(key.destinationName), PredatesRedis7: r.destination.PredatesRedis7},
			ReadExpiry: func(ctx context.Context) (int64, error) {
				expiries, err := r.origin.ReadExpiryTimes(ctx, [][]byte{key.originName})
				if err != nil {
					return 0, err
				}
				return expiries[0], nil
			},
			WaitForChanges: c.waitForChanges,
			WarnOfRepeatedCopies: func(reason string) {
				c.mutex.Lock()
				defer c.mutex.Unlock()
				fmt.Fprintf(c.migration.Out, "Warning: the large key %.100q is copied again and again, because %s. That can make a switch fail.\n", key.name, reason)
			},
		})
		if hasMoreWork {
			changes.scheduleKey(r.database, key.name)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (c *largeKeyCopier) waitForChanges(ctx context.Context) error {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	return c.migration.changeSource.waitForChanges(ctx)
}

// compareKeys leaves the comparison to later calls of copyKeys, which repeat a copy that differs.
func (c *largeKeyCopier) compareKeys(_ context.Context, r route, keys []mappedKey) (different [][]byte, err error) {
	for _, key := range keys {
		c.migration.changes.largeKeys.RequestVerification(getKeyID(r, key))
	}
	return nil, nil
}

// scheduleLargeKeys schedules the unfinished large keys, since a round omits a key that has just been deleted.
func (c *changeSet) scheduleLargeKeys() {
	for _, id := range c.largeKeys.ListUnfinished() {
		c.scheduleKey(id.Database, []byte(id.Name))
	}
}

// isCatchingUp reports whether a catchUp that began at startedAt must continue.
func (c *changeSet) isCatchingUp(startedAt time.Time) bool {
	c.scheduleLargeKeys()
	return c.getFullPassReason() != "" || c.largeKeys.IsCatchingUp(startedAt)
}

// copyLastChanges is copyChanges while writes are paused. It also completes the copy of every large key, unless a full pass
// becomes necessary. Its error names a large key that is incomplete.
func (m *migration) copyLastChanges(ctx context.Context) error {
	const remedy = "stop the writers of that key, or raise --max-pause"
	tracker := &m.changes.largeKeys
	tracker.SetDraining(true)
	defer tracker.SetDraining(false)
	for {
		m.changes.scheduleLargeKeys()
		err := m.copyChanges(ctx)
		incomplete := tracker.CheckSynced()
		switch {
		case err != nil && incomplete != nil:
			return fmt.Errorf("%w; %w; %s", err, incomplete, remedy)
		case err != nil || incomplete == nil || m.changes.getFullPassReason() != "":
			return err
		case ctx.Err() != nil:
			return fmt.Errorf("%w; %w; %s", context.Cause(ctx), incomplete, remedy)
		}
	}
}
