package crossslot

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/test/harness"
)

// TestSnapshotThroughNodeChanges has the cases that change the nodes' settings or topology, on one cluster.
func TestSnapshotThroughNodeChanges(t *testing.T) {
	t.Parallel()
	options := localcluster.Options{Replicas: 1, Args: []string{"--notify-keyspace-events", "KA"}}
	server := harness.NewStandalone(t, options)
	if server.Version().AtLeast(localcluster.Valkey, 9, 0) {
		options.Args = append(options.Args, "--cluster-databases", "4")
	}
	cluster := harness.NewCluster(t, options)
	direct := cluster.StartProxy()
	proxy, relay := startRelayedProxy(t, cluster, "--wait-timeout", "30s")
	conn, writer := proxy.Dial(), direct.Dial()
	runCase := func(name string, run func(t *testing.T)) {
		mustRunCommands(writer, "DEL a b c d")
		t.Run(name, run)
	}
	runCase("keyspace events", func(t *testing.T) {
		assert.Equal(t, listStoreEvents(t, server.Address()), listStoreEvents(t, direct.Address))
	})
	runCase("a large result is renamed only if that emits no event", func(t *testing.T) {
		const elementCount = 101_500
		writer.MustDo(append([]string{"RPUSH", "a"}, slices.Repeat([]string{"1"}, elementCount)...)...)
		for renameCount, eventClasses := range []string{"KA", "Kl"} {
			cluster.MustDoOnAllNodes("CONFIG", "SET", "notify-keyspace-events", eventClasses)
			mustRunCommands(writer, "SET b old EX 1000", "SORT a BY nosort STORE b")
			assert.Equal(t, fmt.Sprint(elementCount, -1), runCommand(writer, "LLEN b")+" "+runCommand(writer, "TTL b"))
			assert.Equal(t, renameCount, readNodeCounter(t, cluster.PrimaryOf("b"), "cmdstat_rename"))
		}
	})
	runCase("COPY between databases", func(t *testing.T) {
		client := direct.Dial()
		mustRunCommands(client, "SET a value PXAT 99999999999999", "COPY a b DB 2", "SELECT 2", "COPY b c DB 1", "SELECT 1", "COPY c b DB 0", "SELECT 0")
		assert.Equal(t, "[value 99999999999999 0]", fmt.Sprint([]string{runCommand(client, "GET b"), runCommand(client, "PEXPIRETIME b"), runCommand(client, "EXISTS c")}))
		assert.Equal(t, "0", runCommand(client, "COPY a b DB 2"))
	})
	runCase("over maxmemory", func(t *testing.T) {
		mustRunCommands(writer, "SADD a 1 2", "SADD b 2 3", "SET c old")
		reply := runInterrupted(t, conn, relay, "SUNIONSTORE c a b", "UNLINK", "", func() {
			cluster.MustDoOnAllNodes("CONFIG", "SET", "maxmemory", "1")
		})
		defer cluster.MustDoOnAllNodes("CONFIG", "SET", "maxmemory", "0")
		assert.Regexp(t, "^OOM ", reply.Text)
		assert.Regexp(t, `^\(error\) OOM `, runCommand(conn, "COPY a c REPLACE"))
		assert.Equal(t, "old", runCommand(conn, "GET c"))
		assert.Equal(t, "[2]", runCommand(conn, "SINTER a b"))
	})
	runCase("beyond an output limit", func(t *testing.T) {
		writer.MustDo(append([]string{"SADD", "a"}, harness.FormatNames(strings.Repeat("x", 10000), 200)...)...)
		cluster.MustDoOnAllNodes("CONFIG", "SET", "client-output-buffer-limit", "normal 1mb 0 0")
		defer cluster.MustDoOnAllNodes("CONFIG", "SET", "client-output-buffer-limit", "normal 0 0 0")
		assert.Regexp(t, "ERR not run: node .* keeps closing the connection", runCommand(writer, "SUNION a b"))
	})
	runCase("during a slot migration", func(t *testing.T) {
		mustRunCommands(writer, "SADD a 1", "SADD {a}moved 2", "SADD b 3")
		migration, err := cluster.BeginSlotMigration(t.Context(), harness.SlotOf("a"), cluster.PrimaryOf("c"))
		require.NoError(t, err)
		require.NoError(t, migration.MigrateKeys(t.Context(), "{a}moved"))
		assert.Equal(t, "[1 2 3]", runCommand(conn, "SUNION a {a}moved {a}missing b"))
		assert.Equal(t, "1", runCommand(conn, "COPY {a}moved c"))
		watchCount := readNodeCounter(t, cluster.PrimaryOf("b"), "cmdstat_watch")
		conn.Send("SUNIONSTORE", "a", "a", "b", "c")
		harness.WaitUntil(t, "a retry", func() bool { return readNodeCounter(t, cluster.PrimaryOf("b"), "cmdstat_watch") > watchCount+1 })
		require.NoError(t, migration.Finish(t.Context()))
		assert.Equal(t, "3", conn.Read().String())
	})
	// A missing key is not touched when its slot moves, so only the redirect shows that it may have been created.
	moveMember := func() { mustRunCommands(writer, "SADD a moving", "SREM b moving") }
	runCase("a slot moves during a read", func(t *testing.T) {
		mustRunCommands(writer, "SADD b moving")
		assert.Equal(t, []string{"moving"}, runAfterReadOfA(t, cluster, conn, relay, func() {
			migrate := cluster.MigrateSlot
			if cluster.SupportsAtomicMigration() {
				migrate = cluster.MigrateSlotAtomically
			}
			require.NoError(t, migrate(t.Context(), harness.SlotOf("a"), cluster.PrimaryOf("d")))
			moveMember()
		}))
	})
	runCase("a failover during a write", func(t *testing.T) {
		mustRunCommands(writer, "ZADD a 1 member", "ZADD b 10 member")
		reply := runInterrupted(t, conn, relay, "ZUNIONSTORE a 2 a b", "UNLINK", "", func() {
			_, err := cluster.Failover(t.Context(), cluster.PrimaryOf("a"))
			require.NoError(t, err)
		})
		assert.Equal(t, "1", reply.String())
		assert.Equal(t, "11", runCommand(writer, "ZSCORE a member"))
	})
}

// listStoreEvents runs each command with a destination on the server at address, and returns the keyspace events.
func listStoreEvents(t *testing.T, address string) (events []string) {
	t.Helper()
	conn, subscriber := harness.Dial(t, address), harness.Dial(t, address)
	mustRunCommands(conn, "SADD a 1 2", "GEOADD {a}geo 13 38 member", "SET {a}text x", "PFADD {a}count x")
	subscriber.MustDo("PSUBSCRIBE", "__keyspace@0__:b*")
	mustRunCommands(conn, "SUNIONSTORE b a", "SINTERSTORE b a a", "SDIFFSTORE b a c", "ZUNIONSTORE b 1 a", "ZINTERSTORE b 1 a", "ZDIFFSTORE b 1 a",
		"ZRANGESTORE b {a}geo 0 -1", "GEOSEARCHSTORE b {a}geo FROMMEMBER member BYRADIUS 1 km", "GEORADIUS {a}geo 13 38 1 km STORE b", "SORT a STORE b",
		"COPY a b REPLACE", "BITOP NOT b {a}text", "SINTERSTORE b a c", "SINTERSTORE b a c", "PFMERGE b {a}count", "PERSIST b", "EXPIRE b 1000")
	for len(events) == 0 || !strings.HasSuffix(events[len(events)-1], " expire") {
		events = append(events, strings.Join(subscriber.Read().Strings()[2:], " "))
	}
	return events
}
