package scripts_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/test/harness"
)

// BullMQ blocks for as little as a millisecond. No node accepts two absent keys while their slot migrates.
func TestShortBlockingCommandOutlastsSlotMigration(t *testing.T) {
	t.Parallel()
	cluster := harness.NewCluster(t, localcluster.Options{})
	conn := cluster.StartProxy().Dial()
	migration, err := cluster.BeginSlotMigration(t.Context(), harness.SlotOf("{q}"), cluster.OtherPrimary("{q}"))
	require.NoError(t, err)
	conn.Send("BZPOPMIN", "{q}a", "{q}b", "0.002")
	conn.RequireNoReply(noReplyPeriod)
	require.NoError(t, migration.Finish(t.Context()))
	reply := conn.Read()
	require.False(t, reply.IsError(), reply.Text)
	require.Empty(t, reply.Elements)
}
