package cursor

import (
	"math"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/slotwise/slotwise/slots"
)

func TestCursorsRoundTrip(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		f := rapid.SampledFrom(allFormats).Draw(t, "format")
		expected := fields{
			format:       f,
			restartCount: rapid.IntRange(0, min(maxRestartCount, 1<<f.restartBits-1)).Draw(t, "restart count"),
			fingerprint:  f.computeFingerprint(contextID(rapid.Uint64().Draw(t, "context"))),
			payload:      rapid.Uint64Max(1<<f.payloadBits-1).Draw(t, "payload"),
		}
		encoded := encodeFields(expected)
		require.Less(t, encoded, uint64(1<<53))
		if f == smallFormat || f == handleFormat {
			require.Less(t, encoded, uint64(1<<31-1<<20))
		}
		actual, ok := decodeFields(encoded)
		require.True(t, ok)
		require.Equal(t, expected, actual)

		other := rapid.Uint64().Draw(t, "any number")
		if decoded, ok := decodeFields(other); ok {
			require.Equal(t, other, encodeFields(decoded))
			require.GreaterOrEqual(t, other, uint64(1<<29), "a server's own cursor")
		}
	})
	_, ok := decodeFields(math.MaxUint64)
	require.False(t, ok)
}

func TestSlotSetsAgreeWithTheirMembers(t *testing.T) {
	candidates := []slots.Slot{0, 1, 2, 3, 4, 5, 100, slots.Count - 2, slots.Count - 1}
	buildSet := func(isMember func(slots.Slot) bool) SlotSet {
		members := map[slots.Slot]bool{}
		for _, slot := range candidates {
			members[slot] = isMember(slot)
		}
		return collectSlots(members, func(_ slots.Slot, isMember bool) bool { return isMember })
	}
	rapid.Check(t, func(t *rapid.T) {
		first, second := rapid.SliceOf(rapid.SampledFrom(candidates)).Draw(t, "first"), rapid.SliceOf(rapid.SampledFrom(candidates)).Draw(t, "second")
		a := buildSet(func(slot slots.Slot) bool { return slices.Contains(first, slot) })
		b := buildSet(func(slot slots.Slot) bool { return slices.Contains(second, slot) })
		for _, slot := range candidates {
			require.Equal(t, slices.Contains(first, slot), a.Contains(slot))
		}
		require.Equal(t, buildSet(func(slot slots.Slot) bool { return a.Contains(slot) || b.Contains(slot) }), a.Union(b))
		require.Equal(t, buildSet(func(slot slots.Slot) bool { return a.Contains(slot) && b.Contains(slot) }), a.Intersect(b))
		require.Equal(t, buildSet(func(slot slots.Slot) bool { return a.Contains(slot) && !b.Contains(slot) }), a.Subtract(b))
		require.Equal(t, AllSlots, AllSlots.Subtract(a).Union(a))
	})
}

const clusterNodesText = "b 127.0.0.1:7001@17001 master - 0 1 9 connected 100-16383\n" +
	"a 127.0.0.1:7000@17000 myself,master - 0 0 3 connected 0-49 50 52-99 [7->-b] [200-<-b]\n"

func TestParseNodeState(t *testing.T) {
	state, err := ParseNodeState(clusterNodesText)
	require.NoError(t, err)
	require.Equal(t, &NodeState{
		ID: "a", IsPrimary: true, Epoch: 9, Owned: SlotSet{0, 51, 52, 100},
		Migrating: map[slots.Slot]string{7: "b"}, Importing: map[slots.Slot]string{200: "b"},
	}, state)
	require.Equal(t, SlotSet{0, 7, 8, 51, 52, 100}, state.GetStableSlots())

	_, err = ParseNodeState("a :0@0 myself,master - 0 0 3 connected [16384->-b]")
	require.ErrorContains(t, err, "invalid slot migration")
}

func FuzzParseNodeState(f *testing.F) {
	f.Add(clusterNodesText)
	f.Add("a :0@0 myself,slave b 0 0 3 connected [7->-b]")
	f.Fuzz(func(t *testing.T, text string) {
		if state, err := ParseNodeState(text); err == nil {
			require.Empty(t, state.GetStableSlots().Subtract(AllSlots))
			require.True(t, slices.IsSorted(state.Owned))
		}
	})
}
