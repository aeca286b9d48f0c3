package namespaces_test

import (
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/test/harness"
)

func TestFlushAllRunsOnceWhileAnotherSlotMigrates(t *testing.T) {
	cluster := harness.AcquireSharedCluster(t)
	conn, otherKey := startShopProxy(t, cluster).Dial(), makeOtherSlotTag()
	source, slot := dialOwner(t, cluster, otherKey), strconv.Itoa(int(harness.SlotOf(otherKey)))
	target := cluster.OtherPrimary(otherKey)
	source.MustDo("CLUSTER", "SETSLOT", slot, "MIGRATING", target.ID())
	defer source.MustDo("CLUSTER", "SETSLOT", slot, "STABLE")
	// The key is absent, but each call looks like progress of the migration.
	defer repeatUntilStopped(t, dialOwner(t, cluster, otherKey), []string{"MIGRATE", "127.0.0.1", strconv.Itoa(target.Port()), otherKey, "0", "1000"})()

	const flushCount = 10
	callCountBefore := countCalls(t, cluster, "cluster|getkeysinslot")
	for range flushCount {
		require.Equal(t, "OK", conn.Do("FLUSHALL").String())
	}
	const databaseCount = 16
	require.Equal(t, flushCount*databaseCount, countCalls(t, cluster, "cluster|getkeysinslot")-callCountBefore, "listings of a database")
}
