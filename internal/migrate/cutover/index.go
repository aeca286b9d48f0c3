package cutover

import (
	"context"
	"slices"

	"github.com/slotwise/slotwise/internal/recordstore"
	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/resp"
)

// AddToIndex adds keys and the store's own keys to the index of reserved keys. It must precede writing them.
//
// It omits requestedKey, by which detectEarlierRelease recognizes the proxies that add it unconditionally.
func (s *Store) AddToIndex(ctx context.Context, keys ...string) error {
	return updateIndex(ctx, s.router, "SADD", slices.Concat(keys, []string{recordstore.MigrationIndexKey, s.records.Key, s.getScriptHash().Key, s.getRosterKey()}))
}

// restoreIndex is AddToIndex for a cluster that may have lost the index.
func (s *Store) restoreIndex(ctx context.Context, keys ...string) error {
	reply, err := s.runCommand(ctx, "EXISTS", s.requestedKey())
	if err == nil && resp.Int(reply) == 1 {
		keys = append(keys, s.requestedKey())
	}
	return s.AddToIndex(ctx, keys...)
}

// RemoveFromIndex removes keys, which must have been deleted, from the index of reserved keys.
func (s *Store) RemoveFromIndex(ctx context.Context, keys ...string) error {
	return updateIndex(ctx, s.router, "SREM", keys)
}

// ListIndexKeys returns the members of the index of reserved keys, which all migrations into a cluster share.
func ListIndexKeys(ctx context.Context, router *redisclient.Router) ([]string, error) {
	reply, err := router.DoIdempotent(ctx, recordstore.MigrationIndexKey, "SMEMBERS", recordstore.MigrationIndexKey)
	return redisclient.ParseStrings(reply), err
}

func updateIndex(ctx context.Context, router *redisclient.Router, command string, keys []string) error {
	_, err := router.DoIdempotent(ctx, recordstore.MigrationIndexKey, append([]string{command, recordstore.MigrationIndexKey}, keys...)...)
	if redisclient.HasCode(err, "OOM") {
		const script = recordstore.IgnoreMaxMemory + `return redis.call('SADD', KEYS[1], unpack(ARGV))`
		_, err = router.DoIdempotent(ctx, recordstore.MigrationIndexKey, append([]string{"EVAL", script, "1", recordstore.MigrationIndexKey}, keys...)...)
	}
	return err
}
