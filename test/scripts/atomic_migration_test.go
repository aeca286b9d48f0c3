package scripts_test

import (
	"context"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/test/harness"
)

// Valkey 9.1 does not replicate to the slot's new owner a plain write that follows a script inside MULTI.
func TestWritesAfterScriptSurviveSlotMigration(t *testing.T) {
	t.Parallel()
	cluster := harness.NewCluster(t, localcluster.Options{})
	conn := cluster.StartProxy().Dial()
	call := []string{"EVALSHA", conn.MustDo("SCRIPT", "LOAD", "return redis.call('INCR', KEYS[1])").Text, "1", "{a}calls"}
	write := []string{"INCR", "{a}writes"}
	migrateSlot := cluster.MigrateSlot
	if cluster.SupportsAtomicMigration() {
		migrateSlot = cluster.MigrateSlotAtomically
	}

	roundCount := 0
	for range 3 {
		migrationResult := make(chan error, 1)
		target := cluster.OtherPrimary("a")
		go func() {
			migrationResult <- migrateSlot(context.WithoutCancel(t.Context()), harness.SlotOf("a"), target)
		}()
		for ; len(migrationResult) == 0; roundCount++ {
			replies := conn.Pipeline(call, write, call, write)
			require.Equal(t, strconv.Itoa(2*roundCount+2), replies[3].String())
		}
		require.NoError(t, <-migrationResult)
	}
	require.Equal(t, strconv.Itoa(2*roundCount), conn.MustDo("GET", "{a}writes").Text)
}
