package cutover

import (
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/internal/redisclient"
)

func TestRoster(t *testing.T) {
	t.Parallel()
	ctx := t.Context()
	cluster, err := localcluster.Start(ctx, localcluster.Options{Primaries: 1})
	require.NoError(t, err)
	defer cluster.Close()
	newPoller := func(t *testing.T) *recordPoller {
		w := NewWatcher(Options{Source: redisclient.Endpoint{Address: t.Name()}, Cluster: redisclient.Config{Seeds: cluster.Addresses()}})
		t.Cleanup(w.store.Close)
		return &recordPoller{Watcher: w}
	}
	listIndexKeys := func(t *testing.T, p *recordPoller) []string {
		keys, err := ListIndexKeys(ctx, p.store.router)
		require.NoError(t, err)
		return keys
	}

	t.Run("entry taken before the cleaner's removal stays in the index", func(t *testing.T) {
		p := newPoller(t)
		missingKey := formatEntryKey(p.store.getRosterKey(), 1)
		require.NoError(t, p.store.AddToIndex(ctx, missingKey))
		require.NoError(t, p.writeMember(ctx))
		require.NoError(t, (&RosterCleaner{Router: p.store.router}).removeFromIndex(ctx, []string{p.getEntryKey(), missingKey}))
		require.Contains(t, listIndexKeys(t, p), p.getEntryKey())
		require.NotContains(t, listIndexKeys(t, p), missingKey)
	})

	t.Run("entry taken after the cleaner's removal returns to the index", func(t *testing.T) {
		p := newPoller(t)
		p.isIndexed = p.store.AddToIndex(ctx, p.getEntryKey()) == nil // as in writeMember, before it writes the entry
		require.NoError(t, (&RosterCleaner{Router: p.store.router}).removeFromIndex(ctx, []string{p.getEntryKey()}))
		require.NotContains(t, listIndexKeys(t, p), p.getEntryKey())
		require.NoError(t, p.writeMember(ctx))
		for !p.isIndexed { // a stall can exceed the timeout of one attempt
			require.NoError(t, p.writeMember(ctx))
		}
		require.Contains(t, listIndexKeys(t, p), p.getEntryKey())
	})

	t.Run("collision skips available entries", func(t *testing.T) {
		store := newPoller(t).store
		for _, index := range []int{0, 2} {
			_, _, err := store.writeEntry(ctx, index, 0, "other", []byte(`{"id":"other"}`))
			require.NoError(t, err)
		}
		for skipCount, expectedIndex := range []int{1, 3, 4} {
			index, _, err := store.writeEntry(ctx, 0, skipCount, "joining", []byte(`{"id":"joining"}`))
			require.NoError(t, err)
			require.Equal(t, expectedIndex, index)
		}
	})

	t.Run("proxies that join together get distinct entries", func(t *testing.T) {
		const proxyCount = 64
		require.NoError(t, cluster.RunOnPrimaries(ctx, "CONFIG", "RESETSTAT"))
		var joins errgroup.Group
		for range proxyCount {
			p := newPoller(t)
			joins.Go(func() error { return p.writeMember(ctx) })
		}
		require.NoError(t, joins.Wait())
		store := newPoller(t).store
		members, err := store.ReadRoster(ctx)
		require.NoError(t, err)
		require.Len(t, members, proxyCount)
	})
}
