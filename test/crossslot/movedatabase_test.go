package crossslot

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/test/harness"
)

func TestMovesInNativeDatabases(t *testing.T) {
	t.Parallel()
	if !harness.NewStandalone(t, localcluster.Options{}).Version().AtLeast(localcluster.Valkey, 9, 0) {
		t.Skip("only Valkey 9 has native databases in a cluster")
	}
	cluster := harness.NewCluster(t, localcluster.Options{NodeTimeout: harness.Timeout, Args: []string{"--cluster-databases", "2"}})
	conn := cluster.StartProxy().Dial()

	// Database 1 is native, and 2 is emulated.
	mustRunCommands(conn, "SELECT 1", "SET c value PXAT 4000000000123")
	for _, step := range [][2]string{
		{"MOVE c 2", "1"}, {"MOVE c 2", "0"}, {"SET c other", "OK"}, {"SELECT 2", "OK"}, {"MOVE c 1", "0"}, {"SELECT 1", "OK"}, {"DEL c", "1"},
		{"SELECT 2", "OK"}, {"MOVE c 1", "1"}, {"EXISTS c", "0"}, {"SELECT 1", "OK"}, {"GET c", "value"}, {"PEXPIRETIME c", "4000000000123"},
	} {
		assert.Equal(t, step[1], runCommand(conn, step[0]), step[0])
	}
	cluster.MustDoOnAllNodes("ACL", "SETUSER", "mover", "on", ">secret", "+select", "+move", "~*c")
	restricted := harness.Dial(t, conn.Socket.RemoteAddr().String())
	mustRunCommands(restricted, "AUTH mover secret", "SELECT 1")
	assert.Contains(t, runCommand(restricted, "MOVE d 2"), "NOPERM")
	assert.Equal(t, "1", runCommand(restricted, "MOVE c 2"))

	// A flush of database 0 deletes the record of a move in database 1, so it waits for that move.
	proxy, relay := startRelayedProxy(t, cluster)
	mover := proxy.Dial()
	mustRunCommands(mover, "SELECT 1", "RPUSH a 1 2", "RPOPLPUSH a b")
	startHeldMove(t, mover, relay, "deliver", "b", []string{"RPOPLPUSH", "a", "b"})
	proxy.Kill()
	cluster.StartProxy() // which polls every index key at once
	mustRunCommands(conn, "SELECT 0", "FLUSHDB", "SELECT 1")
	assert.Equal(t, "[1 2]", runCommand(conn, "LRANGE b 0 -1"))
	assert.Equal(t, "1", runCommand(conn, "DBSIZE"))
}
