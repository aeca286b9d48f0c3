package routing

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/slots"
)

func TestOnlyAnUnfinishedExportOfTheSlotCounts(t *testing.T) {
	encodeJob := func(operation, state, ranges string) []byte {
		return resp.Command("operation", operation, "slot_ranges", ranges, "state", state)
	}
	jobList := resp.Array(encodeJob("EXPORT", "success", "0-9"), encodeJob("IMPORT", "replicating", "10-19"), encodeJob("EXPORT", "snapshotting", "20-20 30-39"))
	for slot, expected := range map[slots.Slot]bool{5: false, 15: false, 20: true, 21: false, 39: true} {
		require.Equal(t, expected, IsSlotExported(jobList, slot), "slot %d", slot)
	}
	require.False(t, IsSlotExported(resp.Error("ERR unknown subcommand"), 20))
}
