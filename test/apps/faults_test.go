//go:build apps

package apps

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/test/harness"
)

func TestBullMQCompletesEachJobOnceThroughFailoverAndSlotMigration(t *testing.T) {
	t.Parallel()
	for name, mapping := range map[string]keyMapping{"in a namespace": shopNamespace, "under a rule": bullRule} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			ctx := t.Context()
			cluster := harness.NewCluster(t, localcluster.Options{Primaries: 3, Replicas: 1})
			proxy := cluster.StartProxy(mapping.flag)
			observer := proxy.Dial()
			bullmq := startProgram(t, proxy.Address, "bullmq_steady.js")
			countCompleted := func() int64 {
				bullmq.requireRunning()
				return observer.MustDo("ZCARD", "bull:orders:completed").Int
			}
			waitForProgress := func(phase string) {
				targetCount := countCompleted() + 100
				harness.WaitUntil(t, "jobs to complete "+phase, func() bool { return countCompleted() >= targetCount })
			}
			waitForProgress("at the start")

			_, err := cluster.Failover(ctx, cluster.PrimaryOf(mapping.storedPrefix))
			require.NoError(t, err)
			waitForProgress("after the failover")

			migration, err := cluster.BeginSlotMigration(ctx, harness.SlotOf(mapping.storedPrefix), cluster.OtherPrimary(mapping.storedPrefix))
			require.NoError(t, err)
			// Small batches keep the queue's keys split between two nodes for many script calls.
			const batchSize = 5
			for range 20 {
				movedCount, err := migration.MigrateBatch(ctx, batchSize)
				require.NoError(t, err)
				require.Equal(t, batchSize, movedCount)
			}
			harness.WaitUntil(t, "a TRYAGAIN or ASK error on the migrating slot", func() bool {
				errorStats, err := migration.From.Info(ctx, "errorstats")
				require.NoError(t, err)
				return errorStats["errorstat_TRYAGAIN"] != "" || errorStats["errorstat_ASK"] != ""
			})
			require.NoError(t, migration.Finish(ctx))
			waitForProgress("after the slot migration")

			t.Log(bullmq.requireSuccess())
			requireOnlyMappedKeys(t, cluster, proxy, mapping)
		})
	}
}
