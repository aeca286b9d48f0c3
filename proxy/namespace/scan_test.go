package namespace

import (
	"bytes"
	"fmt"
	"math"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

func makeKeys(prefix string, count int) (keys [][]byte) {
	for i := range count {
		keys = append(keys, fmt.Appendf(nil, "{shop}%s:%d", prefix, i))
	}
	return keys
}

func TestHashScanReturnsEachLastingKeyOnce(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		lasting := makeKeys("lasting", rapid.IntRange(0, 300).Draw(t, "keyCount"))
		var returned [][]byte
		for cursor, pageCount := uint64(0), 1; ; pageCount++ {
			keys := slices.Concat(lasting, makeKeys("transient", rapid.IntRange(0, 100).Draw(t, "transientCount")))
			page := selectPage(keys, cursor, rapid.SampledFrom([]int64{1, 10, 100, math.MaxInt64}).Draw(t, "count"))
			returned = append(returned, page.Keys...)
			require.LessOrEqual(t, pageCount, maxHashPages)
			if cursor = page.Cursor; cursor == 0 {
				break
			}
			require.True(t, IsHashCursor(cursor) && cursor <= math.MaxInt32)
		}
		returned = slices.DeleteFunc(returned, func(key []byte) bool { return bytes.Contains(key, []byte("transient")) })
		require.Equal(t, slices.SortedFunc(slices.Values(lasting), bytes.Compare), slices.SortedFunc(slices.Values(returned), bytes.Compare))
	})
}

func TestBatchesKeepEveryKeyAndStayBounded(t *testing.T) {
	keys := slices.Concat(makeKeys("short", 4500), [][]byte{make([]byte, 300<<10), make([]byte, 200<<10), make([]byte, 100<<10)})
	batches := splitBySize(keys)
	var sizes []int
	for _, batch := range batches {
		sizes = append(sizes, len(batch))
	}
	require.Equal(t, []int{2000, 2000, 500, 1, 1, 1}, sizes)
	require.Equal(t, keys, slices.Concat(batches...))
}
