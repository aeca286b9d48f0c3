package migrate

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/slotwise/slotwise/internal/migrate/values"
)

// typeCopier is the keyCopier that rebuilds values with the commands of their types. It selects every key.
type typeCopier struct{}

func (typeCopier) selectKeys(_ context.Context, _ route, keys []mappedKey) ([]bool, error) {
	return slices.Repeat([]bool{true}, len(keys)), nil
}

func (typeCopier) copyKeys(ctx context.Context, r route, keys []mappedKey) error {
	if err := values.Copy(ctx, r.origin.Server, r.destination.Server, listValueKeys(keys)); err != nil {
		return fmt.Errorf("copying from %s to %s: %w", r.origin.label, r.destination.label, err)
	}
	return nil
}

func (typeCopier) compareKeys(ctx context.Context, r route, keys []mappedKey) (different [][]byte, err error) {
	originTimes, err := r.origin.ReadExpiryTimes(ctx, listOriginNames(keys))
	if err != nil {
		return nil, err
	}
	destinationTimes, err := r.destination.ReadExpiryTimes(ctx, listDestinationNames(keys))
	if err != nil {
		return nil, err
	}
	var candidates []mappedKey
	for i, key := range keys {
		switch isEqual, isDifferent := r.compareExpiries(originTimes[i], destinationTimes[i]); {
		case originTimes[i] == values.NoSuchKey:
		case isDifferent:
			different = append(different, key.name)
		case isEqual:
			candidates = append(candidates, key)
		}
	}
	found, err := compareValues(ctx, r, candidates)
	return append(different, found...), err
}

// compareExpiries compares a key's expiry times in the origin and the destination, where 0 or less means none. Neither result
// is set for a key that is about to expire.
func (r route) compareExpiries(originTime, destinationTime int64) (isEqual, isDifferent bool) {
	if originTime > 0 && originTime < time.Now().Add(values.MinComparedTTL).UnixMilli() {
		return false, false
	}
	isEqual = r.origin.AreExpiryTimesEqual(r.destination.Features, max(originTime, 0), max(destinationTime, 0))
	return isEqual, !isEqual
}

// compareValues returns the client names of those of keys whose contents differ between the two sides of r.
func compareValues(ctx context.Context, r route, keys []mappedKey) ([][]byte, error) {
	differs, err := values.Compare(ctx, r.origin.Server, r.destination.Server, listValueKeys(keys))
	if err != nil {
		return nil, fmt.Errorf("comparing %s with %s: %w", r.origin.label, r.destination.label, err)
	}
	return listNames(filterKeys(keys, differs, true), func(key mappedKey) []byte { return key.name }), nil
}

func listValueKeys(keys []mappedKey) []values.Key {
	valueKeys := make([]values.Key, len(keys))
	for i, key := range keys {
		valueKeys[i] = values.Key{OriginName: key.originName, DestinationName: key.destinationName}
	}
	return valueKeys
}
