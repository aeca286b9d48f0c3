package databases

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/redisclient"
)

func TestRegistryKeepsMarkersAndReportsConflicts(t *testing.T) {
	var conflicts []int
	registry := NewRegistry(redisclient.Config{}, nil)
	registry.SetConflictHandler(func(database int) { conflicts = append(conflicts, database) })
	registry.advanceState(2, stateNative, provisionalDecision{})
	require.True(t, registry.IsWritable(0) && registry.IsWritable(2) && !registry.IsResolved(7) && !registry.HasEmulated())

	registry.advanceState(3, stateProvisional, provisionalDecision{})
	require.True(t, registry.IsResolved(3) && registry.IsEmulated(3) && !registry.IsWritable(3) && registry.ListMarked() == nil)
	registry.advanceState(3, stateRevoked, provisionalDecision{})
	require.ErrorIs(t, registry.Resolve(t.Context(), 3, ForReading, nil), ErrRevoked)
	require.True(t, registry.IsEmulated(3))

	registry.RecordMarkers(7, 2, 2)
	registry.advanceState(7, stateProvisional, provisionalDecision{})
	require.Equal(t, []int{2, 7}, registry.ListMarked())
	require.Equal(t, []int{3, 2}, conflicts)
	require.NoError(t, registry.Resolve(t.Context(), 7, ForWriting, nil))
	require.True(t, registry.IsWritable(7))
}
