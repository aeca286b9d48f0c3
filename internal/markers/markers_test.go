package markers

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/slots"
)

func TestNamesRoundTrip(t *testing.T) {
	require.Equal(t, []string{"slotwise_database_1_12", "slotwise_namespace_1_6162"}, []string{Database.FormatName(12), Namespace.FormatName("ab")})
	rapid.Check(t, func(t *rapid.T) {
		name, database := rapid.StringMatching(`[A-Za-z0-9_-]{1,128}`).Draw(t, "name"), rapid.IntRange(1, slots.MaxDatabase).Draw(t, "database")
		var libraries [][]byte
		for _, libraryName := range []string{"jobs", Namespace.FormatName(name), Database.FormatName(database)} {
			libraries = append(libraries, resp.Array(resp.Bulk("library_name"), resp.Bulk(libraryName)))
		}
		require.Equal(t, []string{name}, Namespace.ParseList(resp.Array(libraries...)))
		require.Equal(t, []int{database}, Database.ParseList(resp.Array(libraries...)))
	})
}

func TestOtherNamesAreNoMarkers(t *testing.T) {
	for _, libraryName := range []string{
		"", "1", "6162", Namespace.prefix, Namespace.prefix + "616", Namespace.prefix + "6A", Namespace.FormatName("a}"), Namespace.FormatName(strings.Repeat("a", 129)),
		Database.prefix, Database.prefix + "0", Database.prefix + "01", Database.prefix + "-1", Database.prefix + "+1", Database.prefix + "10000", "slotwise_database_2_1",
	} {
		require.False(t, IsMarkerName(libraryName), libraryName)
	}
}
