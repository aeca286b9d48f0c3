package migrate

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/slotwise/slotwise/internal/migrate/values"
)

// readExpiries returns the expiry time of each of names in side: Unix milliseconds, values.NoExpiry, or values.NoSuchKey.
func (w *worker) readExpiries(ctx context.Context, side keyspace, names [][]byte) ([]int64, error) {
	expiries, err := side.ReadExpiryTimes(ctx, names)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", side.label, err)
	}
	return expiries, nil
}

// minKeysPerExpiryCount is the number of keys from which one INFO costs less than a PEXPIRETIME for each.
const minKeysPerExpiryCount = 128

// readOriginExpiries is readExpiries for keys that are about to be dumped, except that it may return values.NoExpiry for one
// that does not exist. It reads none if no key of the source's database has an expiry: setting one is a change, after
// which the key is copied again.
func (w *worker) readOriginExpiries(ctx context.Context, r route, keys []mappedKey) ([]int64, error) {
	if r.origin.isSource && len(keys) >= minKeysPerExpiryCount {
		if info, err := w.source.ReadInfo(ctx, "keyspace"); err == nil && strings.Contains(info.Get(fmt.Sprint("db", r.database)), ",expires=0,") {
			return slices.Repeat([]int64{values.NoExpiry}, len(keys)), nil
		}
	}
	return w.readExpiries(ctx, r.origin, listOriginNames(keys))
}
