package snapshot

import (
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/slotwise/slotwise/proxy/routing"
)

func TestConflictsNarrowDownTheBusyKey(t *testing.T) {
	table := routing.NewTable(routing.Options{Now: new(time.Duration)})
	rapid.Check(t, func(t *rapid.T) {
		keys := make([]*trackedKey, rapid.IntRange(1, 1000).Draw(t, "keyCount"))
		for i := range keys {
			keys[i] = &trackedKey{}
		}
		busyKey := keys[rapid.IntRange(0, len(keys)-1).Draw(t, "busyIndex")]
		for range minConflictCount / 2 {
			groups := divideIntoGroups(keys, table)
			require.LessOrEqual(t, len(groups), suspectGroupCount+1)
			require.Len(t, slices.Concat(groups...), len(keys))
			recordConflict(groups[slices.IndexFunc(groups, func(group []*trackedKey) bool { return slices.Contains(group, busyKey) })])
		}
		suspects, _ := findSuspects(keys)
		require.Len(t, suspects, 1)
		require.Same(t, busyKey, suspects[0])
	})
}
