package cursors_test

import (
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/test/harness"
)

func TestScanReturnsEveryKeyWhileSlotsMove(t *testing.T) {
	t.Parallel()
	cluster := newStableCluster(t, 0)
	const slot = 8000
	ctx, shards := t.Context(), cluster.Shards()
	slotKeys := harness.FormatNames(harness.KeyInSlot(slot, ""), 3000)
	keys := slices.Concat(harness.FormatNames("key:", 3000), slotKeys)
	// The client may neither use CLUSTER nor read a key.
	cluster.MustDoOnAllNodes("ACL", "SETUSER", "scanner", "on", ">secret", "+scan")
	proxy := cluster.StartProxy()
	conn, otherConn, restrictedConn := proxy.Dial(), cluster.StartProxy().Dial(), proxy.Dial()
	restrictedConn.MustDo("AUTH", "scanner", "secret")
	conn.CreateKeys(keys)
	oneProxy, twoProxies := newRoundRobinCaller(restrictedConn), newRoundRobinCaller(conn, otherConn)

	for _, route := range [][2]int{{1, 0}, {0, 2}, {2, 1}} {
		from, to := shards[route[0]], shards[route[1]]
		t.Run("an open migration from "+from.Address(), func(t *testing.T) {
			migration, err := cluster.BeginSlotMigration(ctx, slot, to)
			require.NoError(t, err)
			for _, call := range []caller{oneProxy, twoProxies} {
				scan := newKeyspaceScan("COUNT", "100")
				finishScan(t, scan, func(command []string) harness.Reply {
					_, err := migration.MigrateBatch(ctx, 20)
					require.NoError(t, err)
					return call(command)
				}, keys)
				require.Less(t, scan.ElementCount, 2*len(keys))
			}
			require.NoError(t, migration.Finish(ctx))
		})
	}

	for name, moveSlot := range listSlotMovers(cluster) {
		t.Run("repeated "+name+" migrations", func(t *testing.T) {
			for _, call := range []caller{oneProxy, twoProxies} {
				scan := newKeyspaceScan("COUNT", "300")
				finishScan(t, scan, func(command []string) harness.Reply {
					require.Less(t, scan.CallCount, 60, "the scan does not end")
					if scan.CallCount%4 == 3 {
						require.NoError(t, moveSlot(ctx, slot, cluster.OtherPrimary(slotKeys[0])))
					}
					return call(command)
				}, keys)
				require.Less(t, scan.ElementCount, 2*len(keys))
			}
		})
	}

	t.Run("only the slot that moved is repeated", func(t *testing.T) {
		scan := newKeyspaceScan("COUNT", "100", "MATCH", "key:*")
		advanceScan(t, scan, oneProxy, 2500)
		for _, key := range keys[:4] {
			require.NoError(t, cluster.MigrateSlot(ctx, harness.SlotOf(key), cluster.OtherPrimary(key)))
		}
		finishScan(t, scan, oneProxy, keys[:3000])
		require.Less(t, scan.ElementCount, 3050)
	})

	t.Run("a node restarts", func(t *testing.T) {
		scan, call := newKeyspaceScan("COUNT", "100", "MATCH", "key:*"), newRoundRobinCaller(conn)
		advanceScan(t, scan, call, 500)
		require.NoError(t, shards[0].Restart(ctx, localcluster.RestartOptions{KeepData: true}))
		finishScan(t, scan, call, keys[:3000])
	})
}

func TestSmallKeyspaceHasSmallCursorsOnEveryProxy(t *testing.T) {
	t.Parallel()
	cluster := harness.AcquireSharedCluster(t)
	conn := cluster.StartProxy().Dial()
	keys := slices.Concat(harness.FormatNames("key:", 20_000), harness.FormatNames("{tag}", 1000))
	conn.CreateKeys(keys)
	scan := newKeyspaceScan("COUNT", "50")
	finishScan(t, scan, newRoundRobinCaller(conn, cluster.StartProxy().Dial()), keys)
	requireSmallCursors(t, scan)
	require.Less(t, scan.ElementCount, len(keys)*5/4, "the scan has restarted")

	cluster.MustDoOnAllNodes("ACL", "SETUSER", "reader", "on", ">secret", "~*", "+get")
	conn.MustDo("AUTH", "reader", "secret")
	for _, command := range []string{"SCAN 0", "SCAN 7", "KEYS *", "DBSIZE", "RANDOMKEY", "FLUSHALL", "SSCAN set 0"} {
		require.Contains(t, conn.Do(strings.Fields(command)...).String(), "NOPERM", command)
	}
}
