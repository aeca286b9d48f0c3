package crossslot

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/internal/temporarykeys"
	"github.com/slotwise/slotwise/test/harness"
)

// formatPairs returns command followed by each of keys and value.
func formatPairs(command string, keys []string, value string) []string {
	args := []string{command}
	for _, key := range keys {
		args = append(args, key, value)
	}
	return args
}

// waitForNoTemporaryKeys waits until the primaries store no lease table and no other temporary key.
func waitForNoTemporaryKeys(t *testing.T, cluster *harness.Cluster) {
	t.Helper()
	harness.WaitUntil(t, "the temporary keys to be deleted", func() bool {
		return !slices.ContainsFunc(listStoredKeys(t, cluster), func(key string) bool { return temporarykeys.IsTemporary([]byte(key)) })
	})
}

// raceMSETs has each of conns write its own value to keys at once, in its own key order, and requires one value in all keys.
func raceMSETs(t *testing.T, conns []*harness.Conn, keys []string, raceCount int) {
	t.Helper()
	for race := range raceCount {
		for i, conn := range conns {
			conn.Send(formatPairs("MSET", slices.Concat(keys[i%len(keys):], keys[:i%len(keys)]), fmt.Sprint(race, ":", i))...)
		}
		for _, conn := range conns {
			require.Equal(t, "OK", conn.Read().String())
		}
		values := conns[0].MustDo(append([]string{"MGET"}, keys...)...).Strings()
		require.Len(t, slices.Compact(slices.Clone(values)), 1, "race %d: %v", race, values)
		require.True(t, strings.HasPrefix(values[0], fmt.Sprint(race, ":")), values[0])
	}
}

func TestMSETUnderLeases(t *testing.T) {
	t.Parallel()
	cluster, proxy := startProxy(t, "safe")
	otherProxy := cluster.StartProxy()

	t.Run("concurrent writers over two proxies leave one writer's values", func(t *testing.T) {
		raceMSETs(t, []*harness.Conn{proxy.Dial(), otherProxy.Dial()}, []string{"a", "b", "c", "d"}, 100)
	})

	t.Run("a user without EVAL or access to the tables uses the control user's leases", func(t *testing.T) {
		for user, rules := range map[string]string{"noscripts": "~app:* +mset +mget", "patterns": "~app:* +@all", "writeonly": "%W~app:* +@all"} {
			cluster.MustDoOnAllNodes(strings.Fields("ACL SETUSER " + user + " on >secret " + rules)...)
			cluster.MustDoOnAllNodes("ACL", "SETUSER", user, "(~app:* +mget)")
			conns := []*harness.Conn{proxy.Dial(), otherProxy.Dial()}
			for _, conn := range conns {
				conn.MustDo("AUTH", user, "secret")
			}
			raceMSETs(t, conns, []string{"app:a", "app:b", "app:c"}, 10)
			assert.Contains(t, runCommand(conns[0], "MSET app:a denied b denied"), "NOPERM")
			assert.NotEqual(t, "[denied]", runCommand(conns[0], "MGET app:a"))
		}
	})

	t.Run("a pipeline keeps its order for a user who may write its keys but not script them", func(t *testing.T) {
		cluster.MustDoOnAllNodes(strings.Fields("ACL SETUSER pipeliner on >secret %W~* +@all")...)
		conn := proxy.Dial()
		conn.MustDo("AUTH", "pipeliner", "secret")
		replies := conn.Pipeline([]string{"MSET", "a", "first", "b", "first"}, []string{"SETEX", "a", "1000", "second"})
		assert.Equal(t, []string{"OK", "OK"}, harness.FormatReplies(replies))
		assert.Equal(t, "[second first]", runCommand(proxy.Dial(), "MGET a b"))
	})

	t.Run("a user without EVALSHA, and SCRIPT FLUSH", func(t *testing.T) {
		cluster.MustDoOnAllNodes(strings.Fields("ACL SETUSER nosha on >secret ~* +@all -evalsha")...)
		conns := []*harness.Conn{proxy.Dial(), otherProxy.Dial()}
		conns[0].MustDo("AUTH", "nosha", "secret")
		for range 3 {
			cluster.MustDoOnAllNodes("SCRIPT", "FLUSH")
			raceMSETs(t, conns, harness.FormatNames("spread", 20), 5)
		}
	})

	t.Run("a user who may not run MSET gets the server's error", func(t *testing.T) {
		cluster.MustDoOnAllNodes(strings.Fields("ACL SETUSER nomset on >secret ~* +@all -mset")...)
		conn := proxy.Dial()
		conn.MustDo("AUTH", "nomset", "secret")
		assert.Equal(t, runCommand(conn, "MSET a 1"), runCommand(conn, "MSET a 1 b 1"))
	})

	t.Run("no writer starves", func(t *testing.T) {
		var group sync.WaitGroup
		keys := harness.FormatNames("hot", 6)
		for i := range 12 {
			conn := []*harness.Proxy{proxy, otherProxy}[i%2].Dial()
			group.Go(func() {
				for range 15 {
					reply, err := conn.TryDo(formatPairs("MSET", []string{keys[i%6], keys[(i+1)%6], keys[(i+3)%6]}, "1")...)
					assert.NoError(t, err)
					assert.Equal(t, "OK", reply.String())
				}
			})
		}
		group.Wait()
	})

	t.Run("a claim for whole tables excludes one for a few keys", func(t *testing.T) {
		keys := slices.Concat(harness.FormatNames("{a}", 2100), harness.FormatNames("{b}", 600))
		large, small, sharedKeys := proxy.Dial(), otherProxy.Dial(), []string{keys[0], keys[len(keys)-1]}
		for range 5 {
			large.Send(formatPairs("MSET", keys, "large")...)
			small.MustDo(formatPairs("MSET", sharedKeys, "small")...)
			require.Equal(t, "OK", large.Read().String())
			require.Contains(t, []string{"[large large]", "[small small]"}, small.MustDo("MGET", sharedKeys[0], sharedKeys[1]).String())
		}
		assert.EqualValues(t, len(keys), large.MustDo(append([]string{"EXISTS"}, keys...)...).Int)
	})

	t.Run("large values and repeated keys", func(t *testing.T) {
		conn, value := proxy.Dial(), strings.Repeat("\x00\r\n\xff", 1<<19)
		conn.MustDo("MSET", "a", "first", "b", value[:40<<10], "a", value, "", "empty")
		assert.True(t, slices.Equal([]string{value, value[:40<<10], "empty"}, conn.MustDo("MGET", "a", "b", "").Strings()))
	})

	waitForNoTemporaryKeys(t, cluster)
}

func TestMSETAtADistance(t *testing.T) {
	t.Parallel()
	const roundTripTime = 20 * time.Millisecond
	cluster := harness.NewCluster(t, localcluster.Options{RoundTripTime: roundTripTime, NodeTimeout: time.Minute})
	proxy, otherProxy := cluster.StartProxy(), cluster.StartProxy()
	conn := proxy.Dial()

	t.Run("a pipeline shares its leases and keeps its order", func(t *testing.T) {
		const count = 1000
		var commands [][]string
		for i := range count {
			value := strconv.Itoa(10 * i)
			commands = append(commands, []string{"MSET", "a", value, "b", value}, []string{"INCR", "a"}, []string{"GET", "b"})
		}
		start := time.Now()
		replies := harness.FormatReplies(conn.Pipeline(commands...))
		assert.Less(t, time.Since(start), count*roundTripTime/2)
		for i := range count {
			require.Equal(t, []string{"OK", strconv.Itoa(10*i + 1), strconv.Itoa(10 * i)}, replies[3*i:3*i+3])
		}
	})

	t.Run("follows a lease table and a key whose slots are migrating", func(t *testing.T) {
		tableKey := string(temporarykeys.GetLeaseTableKey(temporarykeys.GetLeaseTableIndex(harness.SlotOf("new"))))
		for _, key := range []string{tableKey, "new"} {
			migration, err := cluster.BeginSlotMigration(t.Context(), harness.SlotOf(key), cluster.OtherPrimary(key))
			require.NoError(t, err)
			defer func() { require.NoError(t, migration.Finish(t.Context())) }()
		}
		raceMSETs(t, []*harness.Conn{conn, otherProxy.Dial()}, []string{"new", "b"}, 2)
	})

	t.Run("a frozen shard that has only the lease table delays one MSET", func(t *testing.T) {
		key := harness.KeyInSlot(5400, "boundary")
		tableNode := cluster.PrimaryOf(string(temporarykeys.GetLeaseTableKey(temporarykeys.GetLeaseTableIndex(5400))))
		require.NoError(t, tableNode.Freeze())
		defer func() { require.NoError(t, tableNode.Thaw()) }()
		harness.WaitUntil(t, "an MSET that does not wait for the table", func() bool {
			start := time.Now()
			return runCommand(conn, "MSET a 1 "+key+" 1") == "OK" && time.Since(start) < time.Second
		})
	})

	t.Run("a frozen proxy delays only writers of its keys, and its late write is fenced", func(t *testing.T) {
		// The first shard owns this slot and the second its lease table, so the lease is granted while the first is frozen.
		lateKey := harness.KeyInSlot(5400, "late")
		lateNode, otherConn := cluster.PrimaryOf(lateKey), otherProxy.Dial()
		require.NotSame(t, lateNode, cluster.PrimaryOf(string(temporarykeys.GetLeaseTableKey(temporarykeys.GetLeaseTableIndex(5400)))))
		readKey := func(node *localcluster.Node, key string) string { return node.Client().Get(t.Context(), key).Val() }
		earlyNode := cluster.PrimaryOf("a")
		conn.MustDo("MSET", "a", "old", lateKey, "old")

		require.NoError(t, lateNode.Freeze())
		conn.Send("MSET", "a", "frozen", lateKey, "frozen")
		harness.WaitUntil(t, "the first part to be written", func() bool { return readKey(earlyNode, "a") == "frozen" })
		proxy.Signal(syscall.SIGSTOP)
		defer proxy.Signal(syscall.SIGCONT)
		mustRunCommands(otherConn, "MSET {a}other 1 c 1", "MSET a later c later")
		require.NoError(t, lateNode.Thaw())
		otherConn.MustDo("MSET", "a", "latest", lateKey, "latest")
		proxy.Signal(syscall.SIGCONT)

		assert.Regexp(t, `ERR the lease .* expired .*applied to its keys in other slots`, conn.Read().String())
		assert.Equal(t, "[latest latest]", conn.MustDo("MGET", "a", lateKey).String())
		waitForNoTemporaryKeys(t, cluster)
	})
}

// TestMSETSurvivesAnExpiredLease simulates a node that stalls for longer than its lease table lasts.
func TestMSETSurvivesAnExpiredLease(t *testing.T) {
	t.Parallel()
	cluster := harness.NewCluster(t, localcluster.Options{NodeTimeout: harness.Timeout})
	_, relay := startRelayedProxy(t, cluster)
	proxy := harness.StartProxy(t, harness.ProxyOptions{Cluster: relay.seed})
	conn, hold, node := proxy.Dial(), relay.holdCommand(t, "LEASEEXPIRED", "{b}stalled"), harness.Dial(t, cluster.PrimaryOf("b").Address())
	conn.Send("MSET", "{a}stalled", "1", "{b}stalled", "1")
	hold.waitUntilReached(t)
	deadline, err := strconv.ParseInt(hold.command.Strings()[4], 10, 64)
	require.NoError(t, err)
	node.MustDo("DEL", string(temporarykeys.GetLeaseTableKey(temporarykeys.GetLeaseTableIndex(harness.SlotOf("b")))))
	harness.WaitUntil(t, "the write's deadline to pass", func() bool { return time.Now().UnixMicro() > deadline })
	hold.applyAction(forwardStep)
	assert.Equal(t, "OK", conn.Read().String())
	assert.Equal(t, "[1 1]", runCommand(conn, "MGET {a}stalled {b}stalled"))
}

// The latency is so high that the machine's load cannot add as much as a round trip to every attempt.
func TestMSETTakesTwoRoundTrips(t *testing.T) {
	t.Parallel()
	const roundTripTime = 100 * time.Millisecond
	conn := harness.NewCluster(t, localcluster.Options{Primaries: 1, RoundTripTime: roundTripTime, NodeTimeout: time.Minute}).StartProxy().Dial()
	harness.WaitUntil(t, "an MSET that takes less than three round trips", func() bool {
		start := time.Now()
		mustRunCommands(conn, "MSET a 1 b 1 c 1")
		return time.Since(start) < 3*roundTripTime
	})
}

func TestMSETSplitsIfNoUserMayTakeLeases(t *testing.T) {
	t.Parallel()
	cluster := harness.AcquireSharedCluster(t)
	cluster.MustDoOnAllNodes(strings.Fields("ACL SETUSER noeval on >secret ~* +@all -eval")...)
	conn := harness.StartProxy(t, harness.ProxyOptions{Cluster: "redis://noeval:secret@" + cluster.Addresses()[0]}).Dial()
	mustRunCommands(conn, "AUTH noeval secret", "MSET a 1 b 2", "MSET c 3 b 4")
	assert.Equal(t, "[1 4 3]", runCommand(conn, "MGET a b c"))
}
