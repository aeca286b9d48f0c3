package crossslot

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/internal/temporarykeys"
	"github.com/slotwise/slotwise/test/harness"
)

func TestMultiKeySetsUnderFaults(t *testing.T) {
	t.Parallel()
	cluster := harness.NewCluster(t, localcluster.Options{Replicas: 1, NodeTimeout: harness.Timeout})
	proxy := cluster.StartProxy()
	conns, splitConn := []*harness.Conn{proxy.Dial(), cluster.StartProxy().Dial()}, cluster.StartProxy("--cross-slot", "split").Dial()
	// raceDuring races MSETs, and runs MSETNX commands, until change has returned.
	raceDuring := func(t *testing.T, change func() error) {
		result := make(chan error, 1)
		go func() { result <- change() }()
		for isLastRound := false; !isLastRound; {
			isLastRound = len(result) > 0
			raceMSETs(t, conns, []string{"a", "b", "c"}, 3)
			require.Equal(t, "1", runCommand(splitConn, "MSETNX {a}nx 1 {b}nx 1"))
			require.Equal(t, "2", runCommand(splitConn, "DEL {a}nx {b}nx"))
		}
		require.NoError(t, <-result)
	}

	t.Run("a closing client's MSET runs", func(t *testing.T) {
		conn := proxy.Dial()
		conn.Send("MSET", "a", "closed", "b", "closed")
		conn.Close()
		harness.WaitUntil(t, "the MSET to run", func() bool { return runCommand(conns[0], "MGET a b") == "[closed closed]" })
	})

	t.Run("WAIT covers MSET and MSETNX", func(t *testing.T) {
		for command, conn := range map[string]*harness.Conn{"MSET": conns[0], "MSETNX": splitConn} {
			conn.MustDo(command, "{a}"+command, "1", "{b}"+command, "1")
			require.Equal(t, "1", runCommand(conn, "WAIT 1 0"))
			replica := harness.Dial(t, cluster.ReplicaOf("b").Address())
			replica.MustDo("READONLY")
			assert.Equal(t, "1", runCommand(replica, "GET {b}"+command))
		}
	})

	t.Run("maxmemory on one shard", func(t *testing.T) {
		node := harness.Dial(t, cluster.PrimaryOf("b").Address())
		mustRunCommands(node, "CONFIG SET maxmemory 1")
		defer mustRunCommands(node, "CONFIG SET maxmemory 0")
		assert.Regexp(t, `^\(error\) OOM .*applied to its keys in other slots`, runCommand(conns[0], "MSET a 1 b 1"))
		assert.Regexp(t, `^\(error\) OOM `, runCommand(splitConn, "MSETNX {a}full 1 {b}full 1"))
		assert.Equal(t, "0", runCommand(splitConn, "EXISTS {a}full {b}full"))
	})

	t.Run("slot migrations of a key and of its lease table", func(t *testing.T) {
		migrateSlot, target := cluster.MigrateSlot, cluster.OtherPrimary("b")
		if cluster.SupportsAtomicMigration() {
			migrateSlot = cluster.MigrateSlotAtomically
		}
		raceDuring(t, func() error {
			return migrateSlot(t.Context(), temporarykeys.GetLeaseTableSlot(temporarykeys.GetLeaseTableIndex(harness.SlotOf("b"))), target)
		})
		raceDuring(t, func() error { return migrateSlot(t.Context(), harness.SlotOf("b"), target) })
	})

	t.Run("a manual failover", func(t *testing.T) {
		primary := cluster.PrimaryOf("a")
		raceDuring(t, func() error {
			_, err := cluster.Failover(t.Context(), primary)
			return err
		})
	})

	waitForNoTemporaryKeys(t, cluster)
}
