package standalone_test

import (
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/test/harness"
)

// blockingCases use keys in the slot of "a". T is a placeholder for the timeout.
var blockingCases = []struct{ block, wake, expected string }{
	{"BLPOP {a}1 {a}2 T", "RPUSH {a}2 x", "{a}2 x"},
	{"BRPOP {a}3 T", "RPUSH {a}3 x", "{a}3 x"},
	{"BRPOPLPUSH {a}4 {a}out T", "RPUSH {a}4 x", "x"},
	{"BLMOVE {a}5 {a}out LEFT LEFT T", "RPUSH {a}5 x", "x"},
	{"BLMPOP T 1 {a}6 LEFT", "RPUSH {a}6 x", "{a}6 x"},
	{"BZPOPMIN {a}7 T", "ZADD {a}7 1 x", "{a}7 x 1"},
	{"BZPOPMAX {a}8 T", "ZADD {a}8 1 x", "{a}8 x 1"},
	{"BZMPOP T 1 {a}9 MIN", "ZADD {a}9 1 x", "{a}9 x 1"},
	{"XREAD BLOCK T STREAMS {a}stream $", "XADD {a}stream 2-0 f x", "{a}stream 2-0 f x"},
	{"XREADGROUP GROUP block block BLOCK T STREAMS {a}group >", "XADD {a}group 2-0 f x", "{a}group 2-0 f x"},
}

var timeoutPlaceholder = regexp.MustCompile(`\bT\b`)

// startBlockingCases sends each blocking command on its own connection. Stream commands get the timeout in
// milliseconds, and the others in seconds.
func startBlockingCases(proxy *harness.Proxy, protocol, seconds, milliseconds string) (conns []*harness.Conn) {
	runPipeline(proxy.Dial(), "FLUSHALL", "XADD {a}stream 1-0 f old", "XGROUP CREATE {a}group block $ MKSTREAM")
	for _, c := range blockingCases {
		timeout := seconds
		if strings.HasPrefix(c.block, "X") {
			timeout = milliseconds
		}
		conn := dialWithProtocol(proxy, protocol)
		conn.Write(encodeCommands(timeoutPlaceholder.ReplaceAllString(c.block, timeout)))
		conns = append(conns, conn)
	}
	return conns
}

// wakeBlockingCases sends each case's wake command on waker, and requires the expected reply on its connection.
func wakeBlockingCases(t *testing.T, waker *harness.Conn, conns []*harness.Conn) {
	t.Helper()
	for i, c := range blockingCases {
		waker.MustDo(strings.Fields(c.wake)...)
		require.Equal(t, c.expected, strings.NewReplacer("[", "", "]", "").Replace(conns[i].Read().String()), c.block)
	}
}

func TestEveryBlockingCommandWakesAndTimesOut(t *testing.T) {
	cluster := harness.AcquireSharedCluster(t)
	proxy := cluster.StartProxy()
	forEachProtocol(t, func(t *testing.T, protocol string) {
		conns, other := startBlockingCases(proxy, protocol, "0", "0"), proxy.Dial()
		waitForBlockedClients(t, cluster.PrimaryOf("a"), len(conns))
		require.Equal(t, strconv.Itoa(len(conns)), getInfo(other, "clients")["blocked_clients"])
		wakeBlockingCases(t, other, conns)
		for _, conn := range startBlockingCases(proxy, protocol, "0.01", "10") {
			require.True(t, conn.Read().Nil)
		}
	})
}

func TestBlockedCommandPreservesPipelineOrder(t *testing.T) {
	cluster := harness.AcquireSharedCluster(t)
	proxy := cluster.StartProxy()
	conn, other := proxy.Dial(), proxy.Dial()
	conn.Write(encodeCommands("SET b before", "BLPOP a 0", "SET b after", "LLEN a"))
	require.Equal(t, "OK", conn.Read().String())
	waitForBlockedClients(t, cluster.PrimaryOf("a"), 1)
	require.Equal(t, "before", runCommand(other, "GET b"))
	require.Equal(t, "2", runCommand(other, "RPUSH a x y"))
	require.Equal(t, []string{"[a x]", "OK", "1"}, harness.FormatReplies(conn.ReadN(3)))
	require.Equal(t, []string{"OK", "QUEUED", "[(nil)]"}, runPipeline(conn, "MULTI", "BLPOP empty 0", "EXEC"))
}

func TestDisconnectedBlockedClientPopsNoElement(t *testing.T) {
	cluster := harness.AcquireSharedCluster(t)
	proxy := cluster.StartProxy()
	conn := proxy.Dial()
	conn.Write(encodeCommands("BLPOP a 0", "BLPOP a 0", "DEL a"))
	waitForBlockedClients(t, cluster.PrimaryOf("a"), 1)
	conn.Close()
	waitForBlockedClients(t, cluster.PrimaryOf("a"), 0)
	other := proxy.Dial()
	other.MustDo("RPUSH", "a", "job")
	harness.WaitUntil(t, "the client to disconnect", func() bool { return getInfo(other, "clients")["connected_clients"] == "1" })
	require.Equal(t, "[job]", runCommand(other, "LRANGE a 0 -1"))
}

func TestDeletingStreamUnblocksGroupReader(t *testing.T) {
	cluster := harness.AcquireSharedCluster(t)
	node := cluster.PrimaryOf("a")
	var replies []string
	for _, address := range []string{node.Address(), cluster.StartProxy().Address} {
		conn, other := harness.Dial(t, address), harness.Dial(t, address)
		other.MustDo("XGROUP", "CREATE", "a", "group", "$", "MKSTREAM")
		conn.Write(encodeCommands("XREADGROUP GROUP group me BLOCK 0 STREAMS a >"))
		waitForBlockedClients(t, node, 1)
		other.MustDo("DEL", "a")
		replies = append(replies, conn.Read().String())
	}
	require.Contains(t, replies[0], "(error) ")
	require.Equal(t, replies[0], replies[1])
}

func TestBlockedCommandsSurviveFailoverAndSlotMigration(t *testing.T) {
	t.Parallel()
	cluster := newStableCluster(t, 1)
	proxy := cluster.StartProxy()
	waker := proxy.Dial()

	conns := startBlockingCases(proxy, "2", "0", "0")
	waitForBlockedClients(t, cluster.PrimaryOf("a"), len(conns))
	waitForBlockedClients(t, runFailover(t, cluster, cluster.PrimaryOf("a")), len(conns))
	wakeBlockingCases(t, waker, conns)

	conns = startBlockingCases(proxy, "3", "600", "600000")
	waitForBlockedClients(t, cluster.PrimaryOf("a"), len(conns))
	migrateSlotOfKey(t, cluster, "a")
	wakeBlockingCases(t, waker, conns)

	// The new owner's slow log shows the remaining timeout that the proxy sent it.
	conn, destination := proxy.Dial(), cluster.OtherPrimary("a")
	require.NoError(t, destination.Client().ConfigSet(t.Context(), "slowlog-log-slower-than", "0").Err())
	conn.Send("BLPOP", "a", "600")
	waitForBlockedClients(t, cluster.PrimaryOf("a"), 1)
	conn.RequireNoReply(noReplyPeriod)
	waitForBlockedClients(t, migrateSlotOfKey(t, cluster, "a"), 1)
	waker.MustDo("RPUSH", "a", "x")
	require.Equal(t, "[a x]", conn.Read().String())
	var remainingSeconds float64
	for _, entry := range destination.Client().SlowLogGet(t.Context(), 128).Val() {
		if entry.Args[0] == "BLPOP" && remainingSeconds == 0 {
			remainingSeconds, _ = strconv.ParseFloat(entry.Args[2], 64)
		}
	}
	require.Greater(t, remainingSeconds, 500.0)
	require.Less(t, remainingSeconds, (600*time.Second - noReplyPeriod/2).Seconds())

	// A crashed node may have popped an element, so the proxy does not retry the command.
	conn.Send("BLPOP", "a", "0")
	waitForBlockedClients(t, destination, 1)
	destination.Kill()
	require.Contains(t, conn.Read().String(), "outcome unknown")
}
