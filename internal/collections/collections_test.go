package collections

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

func TestTrimReleasesHalfOfTheUnusedValues(t *testing.T) {
	var pool Pool[int]
	for range 20 {
		pool.Put(new(7))
	}
	// The first Trim only starts a period. Each period uses 4 values, which therefore stay.
	for _, expectedLength := range []int{20, 12, 8, 6, 5, 5} {
		for _, value := range []*int{pool.Get(), pool.Get(), pool.Get(), pool.Get()} {
			require.Equal(t, 7, *value, "Get must return a recycled value unchanged")
			pool.Put(value)
		}
		pool.Trim()
		require.Equal(t, expectedLength, pool.Len())
		for _, value := range pool.free[pool.Len():cap(pool.free)] {
			require.Nil(t, value, "a released value is still reachable")
		}
	}
}

func TestDrainLeavesItemsThatVisitPushesForTheNextDrain(t *testing.T) {
	var queue Queue[int]
	queue.Push(1)
	for _, expected := range [][]int{{1}, {2, 3}, {4, 5, 6, 7}, {8, 9, 10, 11, 12, 13, 14, 15}} {
		require.Equal(t, len(expected), queue.Len())
		var visited []int
		queue.Drain(func(item int) {
			visited = append(visited, item)
			queue.Push(2 * item)
			queue.Push(2*item + 1)
		})
		require.Equal(t, expected, visited)
		require.Equal(t, make([]int, len(expected)), queue.spare, "a visited item is still reachable")
	}
}

func TestMinHeapAgreesWithASortedSlice(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var heap MinHeap[uint64]
		var sortedKeys []uint64
		for range rapid.IntRange(1, 5).Draw(t, "rounds") {
			for _, key := range rapid.SliceOf(rapid.Uint64()).Draw(t, "keys") {
				heap.Push(key, ^key)
				sortedKeys = append(sortedKeys, key)
			}
			slices.Sort(sortedKeys)
			for range rapid.IntRange(0, len(sortedKeys)).Draw(t, "pop count") {
				key, value := heap.Pop()
				require.Equal(t, sortedKeys[0], key)
				require.Equal(t, ^key, value)
				sortedKeys = sortedKeys[1:]
			}
			require.Equal(t, len(sortedKeys), heap.Len())
		}
	})
}
