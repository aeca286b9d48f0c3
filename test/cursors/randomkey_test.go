package cursors_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/recordstore"
	"github.com/slotwise/slotwise/test/harness"
)

func TestRandomKeyFindsKeyAmongReservedKeys(t *testing.T) {
	t.Parallel()
	cluster := harness.AcquireSharedCluster(t)
	conn := cluster.StartProxy().Dial()
	harness.Dial(t, cluster.PrimaryOf("a").Address()).CreateKeys(harness.FormatNames(recordstore.MigrationPrefix+"{a}", 1000))
	require.True(t, conn.MustDo("RANDOMKEY").Nil)
	conn.MustDo("SET", "a", "1")
	for range 3 {
		require.Equal(t, "a", conn.MustDo("RANDOMKEY").Text)
	}
}
