package scriptstore

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/internal/recordstore"
	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/scripts"
	"github.com/slotwise/slotwise/slots"
	"github.com/slotwise/slotwise/test/harness"
)

// newTestHash returns the store's hash on a new standalone server.
func newTestHash(t *testing.T) Hash {
	primary := &redisclient.Node{Address: harness.NewStandalone(t, localcluster.Options{}).Address()}
	shards := []*redisclient.Shard{{Primary: primary, Slots: []redisclient.Range{{Last: slots.Count - 1}}}}
	router := recordstore.NewRouter(redisclient.Config{}, func() []*redisclient.Shard { return shards })
	t.Cleanup(router.CloseIdle)
	return Hash{Router: router, Key: recordstore.ScriptStoreKey}
}

func newItem(body string, tier scripts.Tier) scripts.StoreItem {
	return scripts.StoreItem{SHA: []byte(scripts.SHA([]byte(body))), Body: []byte(body), Tier: tier, RegisteredAt: time.Now()}
}

// readContents returns the metadata of every stored script, and checks it against the bodies, totals and limits.
func readContents(t *rapid.T, h Hash) map[string]metadata {
	shas, err := h.ListSHAs(t.Context())
	require.NoError(t, err)
	current, found, err := h.readMetadata(t.Context(), shas)
	require.NoError(t, err)
	var total Usage
	contents, usage := map[string]metadata{}, map[scripts.Tier]Usage{}
	for index, stored := range found {
		contents[shas[index]] = metadata{tier: stored.tier, size: stored.size}
		usage[stored.tier] = Usage{usage[stored.tier].Count + 1, usage[stored.tier].Bytes + int64(stored.size)}
		total = Usage{total.Count + 1, total.Bytes + int64(stored.size)}
	}
	for tier, used := range usage {
		require.LessOrEqual(t, used.Count, tierLimits[tier].Count)
		require.LessOrEqual(t, used.Bytes, tierLimits[tier].Bytes)
	}
	require.Equal(t, total, current.usage)
	return contents
}

func TestTiersAreBoundedAndIndependent(t *testing.T) {
	original := tierLimits
	t.Cleanup(func() { tierLimits = original })
	for tier := scripts.TierEvaluated; tier <= scripts.TierLoaded; tier++ {
		tierLimits[tier] = Usage{Count: 3, Bytes: 100}
	}
	h := newTestHash(t)
	rapid.Check(t, func(t *rapid.T) {
		current, err := h.applyUpdate(t.Context(), update{operation: "flush"}, 0)
		require.NoError(t, err)
		before := readContents(t, h)
		require.Empty(t, before)
		for _, number := range rapid.SliceOfN(rapid.IntRange(0, 9), 1, 12).Draw(t, "scripts") {
			item := newItem(fmt.Sprint(number, strings.Repeat(" ", 5*number)), scripts.Tier(rapid.IntRange(1, 3).Draw(t, "tier")))
			_, err := h.applyUpdate(t.Context(), newPutUpdate([]scripts.StoreItem{item}, obeyMaxMemory), current.flushStamp)
			require.NoError(t, err)
			after, tier := readContents(t, h), max(item.Tier, before[string(item.SHA)].tier)
			require.Equal(t, metadata{tier: tier, size: len(item.Body)}, after[string(item.SHA)])
			for sha, stored := range before {
				if stored.tier != tier && sha != string(item.SHA) {
					require.Equal(t, stored, after[sha])
				}
			}
			before = after
		}
	})
}

func TestUpdatesRespectFlushStamps(t *testing.T) {
	h, ctx := newTestHash(t), t.Context()
	putItem := func(item scripts.StoreItem, flushStamp int64) (storedSHAs []string) {
		_, err := h.applyUpdate(ctx, newPutUpdate([]scripts.StoreItem{item}, obeyMaxMemory), flushStamp)
		require.NoError(t, err)
		storedSHAs, err = h.ListSHAs(ctx)
		require.NoError(t, err)
		return storedSHAs
	}
	stale := newItem("return 1", scripts.TierLoaded)
	stale.RegisteredAt = stale.RegisteredAt.Add(-time.Hour)
	flushed, err := h.applyUpdate(ctx, update{operation: "flush"}, 0)
	require.NoError(t, err)
	require.Empty(t, putItem(stale, 0), "a caller that has missed the flush stores nothing")

	_, err = h.runCommand(ctx, "DEL")
	require.NoError(t, err)
	fresh, restored := newItem("return 2", scripts.TierLoaded), newItem("return 3", scripts.TierLoaded)
	putItem(stale, 0)
	require.Len(t, putItem(fresh, 0), 2)
	require.ElementsMatch(t, []string{string(fresh.SHA), string(restored.SHA)}, putItem(restored, flushed.flushStamp),
		"a restored flush removes only what preceded it")
}

func FuzzParseMetadata(f *testing.F) {
	for _, text := range []string{"", "3 10 1798761600000000", "4 1 1", "0 1 1", "1 -1 1", "256 1 1", "1"} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if parsed := parseMetadata(text); parsed != (metadata{}) {
			require.True(t, parsed.tier >= scripts.TierEvaluated && parsed.tier <= scripts.TierLoaded && parsed.size >= 0, parsed)
		}
	})
}
