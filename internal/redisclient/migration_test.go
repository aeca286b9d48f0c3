package redisclient

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/slots"
)

func TestParseViewReadsSlotMigrations(t *testing.T) {
	const primaryLine = "a :1@2 myself,master - 0 0 1 connected 0-9 "
	view, err := ParseView(primaryLine + "[3->-b] [4->-c] [16383-<-b]")
	require.NoError(t, err)
	require.Equal(t, []Range{{0, 9}}, view.Self.Slots)
	require.Equal(t, map[slots.Slot]string{3: "b", 4: "c"}, view.Self.Migrating)
	require.Equal(t, map[slots.Slot]string{16383: "b"}, view.Self.Importing)

	view, err = ParseView("r :1@2 myself,slave a 0 0 1 connected [3->-b]")
	require.NoError(t, err)
	require.Empty(t, view.Self.Migrating)

	for _, field := range []string{"[", "[3]", "[x->-b]", "[16384-<-b]"} {
		_, err := ParseView(primaryLine + field)
		require.ErrorContains(t, err, "invalid slot migration", field)
	}
}
