package cutover

import (
	"net"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/test/harness"
)

// The source has never had a replica, so each write before migrate's first request has the offset 0, which migrate acknowledges.
func TestWaitDoesNotCountMigrateAsReplica(t *testing.T) {
	t.Parallel()
	m := newPooledMigration(t, 1)
	queryServer(t, m.source.Address(), "CONFIG SET repl-diskless-sync-delay 0", "ACL SETUSER released on >secret ~slotwise:handover:* +get +pttl +client|setname +acl",
		"ACL SETUSER application on >secret ~* +@all -@dangerous")
	proxy := m.startProxy()
	restrictedProxy := m.cluster.StartProxy("--source=redis://released:secret@" + m.source.Address())
	dialWriter := func() *harness.Conn { return dialAndRunOn(t, proxy, "SET a 1") }
	untimed, unblocked, timed, queued, persisted := dialWriter(), dialWriter(), dialWriter(), dialWriter(), dialWriter()
	restricted := dialAndRunOn(t, proxy, "AUTH application secret", "SET a 1")
	ofRestrictedProxy := dialAndRunOn(t, restrictedProxy, "SET a 1")
	unblockedID := unblocked.MustDo("CLIENT", "ID").Text
	sendPipeline(untimed, "WAIT 1 0", "GET a")
	unblocked.Send("WAIT", "1", "0")
	m.waitForBlockedClients("2")

	m.startMigrate()
	direct := m.dialSource()
	harness.WaitUntil(t, "migrate to follow the source", func() bool { return strings.Contains(direct.MustDo("INFO", "replication").Text, "state=online") })
	for _, conn := range []*harness.Conn{timed, restricted, ofRestrictedProxy} {
		require.Equal(t, []string{"0", "0"}, runPipeline(conn, "WAIT 1 30", "WAIT 0 0"))
	}
	require.Equal(t, "[1 0]", runPipeline(queued, "MULTI", "GET a", "WAIT 1 0", "EXEC")[3])
	if m.source.Version().AtLeast(localcluster.Redis, 7, 2) || m.source.Version().AtLeast(localcluster.Valkey, 7, 2) {
		require.Equal(t, "[0 0]", harness.RunCommand(persisted, "WAITAOF 0 1 30"))
	}
	harness.WaitUntil(t, "CLIENT UNBLOCK to succeed", func() bool { return direct.MustDo("CLIENT", "UNBLOCK", unblockedID, "ERROR").Int == 1 })
	require.Contains(t, unblocked.Read().Text, "UNBLOCKED")
	untimed.RequireNoReply(300 * time.Millisecond)

	host, port, _ := net.SplitHostPort(m.source.Address())
	replica := harness.NewSource(t, localcluster.Options{})
	queryServer(t, replica.Address(), "REPLICAOF "+host+" "+port)
	require.Equal(t, []string{"1", "1"}, harness.FormatReplies(untimed.ReadN(2)))
	require.Equal(t, "1", harness.RunCommand(timed, "WAIT 1 0"))
	require.Less(t, persisted.MustDo("WAIT", "2", "30").Int, int64(2))
}

func TestWaitAcrossCutover(t *testing.T) {
	t.Parallel()
	m := newIsolatedMigration(t, localcluster.Options{Primaries: 1, Args: []string{"--appendonly", "yes", "--appendfsync", "always"}})
	proxy := m.startProxy()
	waiting, writer, reader := dialAndRunOn(t, proxy, "SET a 1"), dialAndRunOn(t, proxy, "SET b 1", "RESET"), dialAndRunOn(t, proxy, "GET b")
	waiting.Send("WAIT", "1", "0")
	m.runCutover()

	writer.MustDo("SET", "c", "1")
	if reply := reader.Do("WAITAOF", "1", "0", "0"); !strings.Contains(reply.Text, "unknown command") { // Redis 7.0 lacks it
		require.Equal(t, "[1 0]", reply.String())
		require.Contains(t, writer.Do("WAITAOF", "1", "0", "0").Text, "ERR cannot vouch")
		require.Equal(t, []string{"OK", "[1 0]"}, runPipeline(writer, "SET b 1", "WAITAOF 1 0 0"))
	}
	waitForInfoField(t, reader, "blocked_clients:1")
}
