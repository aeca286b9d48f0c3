package standalone_test

import (
	"slices"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/test/harness"
)

// The keys a, b and c are on three different shards.

func TestCrossSlotCommandsAreSplitOrRejected(t *testing.T) {
	conn := harness.AcquireSharedCluster(t).StartProxy().Dial()
	require.Equal(t,
		[]string{"OK", "[3 (nil) 4 2 4 5]", "4", "2", "2", "2", "0", "(error) ERR wrong number of arguments for 'mset' command", "0"},
		runPipeline(conn, "MSET a 1 b 2 c 3 a 4 {a}x 5", "MGET c none a b a {a}x", "EXISTS a b a none c", "TOUCH a b none",
			"DEL a b a", "UNLINK c {a}x a", "DBSIZE", "MSET a 1 b", "DBSIZE"))

	for _, command := range []string{"MSETNX a 1 b 2", "RENAME a b", "SMOVE a b m", "BLMOVE a b LEFT LEFT 0"} {
		require.Regexp(t, `^\(error\) CROSSSLOT .*"a" is in slot 15495 and "b" is in slot 3300`, runCommand(conn, command), command)
	}
	replies := runPipeline(conn, "MULTI", "MSET a 1 b 2", "EXEC", "DBSIZE")
	require.Contains(t, replies[1], "CROSSSLOT")
	require.Contains(t, replies[2], "EXECABORT")
	require.Equal(t, "0", replies[3])
}

// scanner is the state of one SCAN iteration.
type scanner struct {
	t      *testing.T
	cursor string
	keys   []string
}

// scanPage runs one SCAN call, and reports whether the iteration continues. It requires that the cursor fits in 53
// bits, so that a JavaScript number can hold it.
func (s *scanner) scanPage(conn *harness.Conn, options ...string) (more bool) {
	page := conn.MustDo(append([]string{"SCAN", s.cursor}, options...)...).Elements
	s.cursor, s.keys = page[0].Text, append(s.keys, page[1].Strings()...)
	_, err := strconv.ParseUint(s.cursor, 10, 53)
	require.NoError(s.t, err)
	return s.cursor != "0"
}

// scanToEnd completes the iteration, using conns round-robin, and returns all the keys of the iteration, sorted.
func (s *scanner) scanToEnd(conns []*harness.Conn, options ...string) []string {
	for i := 0; s.scanPage(conns[i%len(conns)], options...); i++ {
		require.Less(s.t, i, 100_000, "SCAN does not terminate")
	}
	slices.Sort(s.keys)
	return s.keys
}

func TestKeyspaceCommandsCoverAllShards(t *testing.T) {
	cluster := harness.AcquireSharedCluster(t)
	conn := cluster.StartProxy().Dial()
	conns := []*harness.Conn{conn, dialWithProtocol(cluster.StartProxy(), "3")}
	require.Equal(t, []string{"[0 []]", "[]", "(nil)"}, runPipeline(conn, "SCAN 0", "KEYS *", "RANDOMKEY"))
	require.Equal(t, []string{"(error) ERR invalid cursor", "(error) ERR syntax error"}, runPipeline(conn, "SCAN x", "SCAN 0 COUNT 0"))

	keys := populateKeys(conn, 500)
	require.Equal(t, "500", runCommand(conn, "DBSIZE"))
	require.Equal(t, keys, sortElements(conn.MustDo("KEYS", "*")))
	require.Equal(t, keys, (&scanner{t: t, cursor: "0"}).scanToEnd(conns), "two proxies share a cursor")
	conn.MustDo("RPUSH", "list", "x")
	require.Equal(t, []string{"list"}, (&scanner{t: t, cursor: "0"}).scanToEnd(conns, "TYPE", "list"))
	require.Len(t, (&scanner{t: t, cursor: "0"}).scanToEnd(conns, "MATCH", "key:1?", "COUNT", "100"), 10)

	for _, key := range []string{"a", "b", "c"} {
		require.Equal(t, []string{"OK", "OK", key, "OK", "0"}, runPipeline(conn, "FLUSHALL", "SET "+key+" 1", "RANDOMKEY", "FLUSHDB ASYNC", "DBSIZE"))
	}
}

func TestScanMissesNoKeyAcrossFailoverOrSlotMigration(t *testing.T) {
	t.Parallel()
	cluster := newStableCluster(t, 1)
	proxy := cluster.StartProxy()
	conns := []*harness.Conn{proxy.Dial(), cluster.StartProxy().Dial()}
	keys := populateKeys(conns[0], 1500)
	scanHalfOfKeys := func() *scanner {
		s := &scanner{t: t, cursor: "0"}
		for len(s.keys) < len(keys)/2 {
			require.True(t, s.scanPage(conns[0]))
		}
		return s
	}

	s := scanHalfOfKeys()
	runFailover(t, cluster, cluster.PrimaryOf(s.keys[len(s.keys)-1]))
	require.Equal(t, keys, slices.Compact(s.scanToEnd(conns, "COUNT", "50")))

	// Otherwise the next scan could restart, with pages so large that it passes the last shard.
	proxy.WaitForLog(`"msg":"cluster topology","version":2`)
	s = scanHalfOfKeys()
	unseenIndex := slices.IndexFunc(keys, func(key string) bool { return harness.SlotOf(key) > 15000 })
	require.NotContains(t, s.keys, keys[unseenIndex])
	migrateSlotOfKey(t, cluster, keys[unseenIndex])
	require.Equal(t, keys, slices.Compact(s.scanToEnd(conns, "COUNT", "50")))
}

func TestFanOutCommandsFailWhileNodeIsDown(t *testing.T) {
	t.Parallel()
	cluster := newStableCluster(t, 1)
	conn := cluster.StartProxy("--wait-timeout", "2s").Dial()
	populateKeys(conn, 30)
	primary, replica := cluster.PrimaryOf("a"), cluster.ReplicaOf("a")
	getEvictionPolicy := func(node *localcluster.Node) string {
		return node.Client().ConfigGet(t.Context(), "maxmemory-policy").Val()["maxmemory-policy"]
	}

	conn.MustDo("CONFIG", "SET", "maxmemory-policy", "volatile-ttl")
	conn.MustDo("ACL", "SETUSER", "old")
	replica.Kill()
	changes := []string{"CONFIG SET maxmemory-policy allkeys-lru", "ACL SETUSER new", "ACL DELUSER old"}
	for _, reply := range runConcurrently(t, conn, changes) {
		require.Contains(t, reply, "must reach every node, and "+replica.Address())
	}
	for _, node := range cluster.Nodes() {
		if node != replica {
			require.Equal(t, "volatile-ttl", getEvictionPolicy(node))
			require.Equal(t, []string{"default", "old"}, node.Client().ACLUsers(t.Context()).Val())
		}
	}

	primary.Kill()
	for _, reply := range runConcurrently(t, conn, []string{"DBSIZE", "KEYS *", "SCAN 0 COUNT 1000", "RANDOMKEY", "FLUSHALL"}) {
		require.Contains(t, reply, "(error) CLUSTERDOWN")
	}
	require.Contains(t, runCommand(conn, "MGET a b"), "(error) ")
	require.Positive(t, cluster.PrimaryOf("b").Client().DBSize(t.Context()).Val(), "the rejected FLUSHALL emptied a shard")
	infoFields := getInfo(conn)
	require.Equal(t, "1", infoFields["slotwise_shards_unreachable"])
	require.NotContains(t, infoFields, "db0")
}

// runConcurrently runs each command on its own connection to the proxy of proxyConn, and returns the replies.
func runConcurrently(t *testing.T, proxyConn *harness.Conn, commands []string) (replies []string) {
	conns := make([]*harness.Conn, len(commands))
	for i, command := range commands {
		conns[i] = harness.Dial(t, proxyConn.Socket.RemoteAddr().String())
		conns[i].Write(encodeCommands(command))
	}
	for _, conn := range conns {
		replies = append(replies, conn.Read().String())
	}
	return replies
}
