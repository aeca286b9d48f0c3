package crossslot

import (
	"fmt"
	"regexp"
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
	"github.com/slotwise/slotwise/test/harness"
)

// These match a line of a node's CLIENT LIST.
var (
	pausedPopPattern       = regexp.MustCompile(`flags=b.* cmd=\w*pop`)
	pausedGroupReadPattern = regexp.MustCompile(`(?m)^id=(\d+) .*flags=b.* cmd=xreadgroup`)
)

// popFixture is a proxy with two workers, and a client of it that never blocks.
type popFixture struct {
	t       *testing.T
	cluster *harness.Cluster
	proxy   *harness.Proxy
	admin   *harness.Conn
}

func newPopFixture(t *testing.T, cluster *harness.Cluster, flags ...string) *popFixture {
	proxy := cluster.StartProxy(append([]string{"--workers", "2"}, flags...)...)
	return &popFixture{t: t, cluster: cluster, proxy: proxy, admin: proxy.Dial()}
}

// runSubtest runs body with no keys in database 0 and no blocked clients.
func (f *popFixture) runSubtest(name string, body func(t *testing.T, f *popFixture)) {
	f.t.Run(name, func(t *testing.T) {
		sub := &popFixture{t: t, cluster: f.cluster, proxy: f.proxy}
		sub.admin = sub.dialClient()
		sub.waitForBlockedCount(0)
		mustRunCommands(sub.admin, "FLUSHDB")
		body(t, sub)
	})
}

func (f *popFixture) dialClient(setup ...string) *harness.Conn {
	conn := harness.Dial(f.t, f.proxy.Address)
	mustRunCommands(conn, setup...)
	return conn
}

func (f *popFixture) countBlocked() int {
	_, rest, _ := strings.Cut(f.admin.MustDo("INFO", "clients").Text, "\nblocked_clients:")
	count, err := strconv.Atoi(strings.Fields(rest)[0])
	require.NoError(f.t, err)
	return count
}

func (f *popFixture) waitForBlockedCount(expected int) {
	harness.WaitUntil(f.t, fmt.Sprint(expected, " blocked clients"), func() bool { return f.countBlocked() == expected })
}

// blockClient sends command on conn, and waits until it counts as blocked.
func (f *popFixture) blockClient(conn *harness.Conn, command string) *harness.Conn {
	blockedCount := f.countBlocked()
	conn.Send(strings.Fields(command)...)
	f.waitForBlockedCount(blockedCount + 1)
	return conn
}

// countCalls returns how often the primaries have run the command with name.
func (f *popFixture) countCalls(name string) (callCount int) {
	for _, node := range f.cluster.Shards() {
		info, err := node.Info(f.t.Context(), "commandstats")
		require.NoError(f.t, err)
		calls, _, _ := strings.Cut(strings.TrimPrefix(info["cmdstat_"+name], "calls="), ",")
		count, _ := strconv.Atoi(calls)
		callCount += count
	}
	return callCount
}

// holdPop runs writes on the primary of key, and waits until a pause of that node holds the pop that follows.
func (f *popFixture) holdPop(key string, writes ...string) (release func()) {
	node := f.cluster.PrimaryOf(key)
	direct := harness.Dial(f.t, node.Address())
	release = func() { direct.MustDo("CLIENT", "UNPAUSE") }
	f.t.Cleanup(release)
	mustRunCommands(direct, slices.Concat([]string{"MULTI"}, writes, []string{"CLIENT PAUSE 60000 WRITE", "EXEC"})...)
	harness.WaitUntil(f.t, "a paused pop", func() bool { return pausedPopPattern.MatchString(direct.MustDo("CLIENT", "LIST").Text) })
	return release
}

// checkWakeups blocks with each kind of command in a connection that has run setup.
func (f *popFixture) checkWakeups(setup ...string) {
	conn, writer := f.dialClient(setup...), f.admin
	for _, step := range []struct{ before, command, write, expected string }{
		{"", "BRPOP a b c 0", "RPUSH c 1 2", "[c 2]"},
		{"", "BLMPOP 0 2 a b LEFT COUNT 5", "RPUSH b 1 2", "[b [1 2]]"},
		{"", "BZPOPMIN a b b 0", "ZADD b 1 x 2 y", "[b x 1]"},
		{"", "BZMPOP 100 2 a b MAX", "ZADD a 1 x 2 y", "[a [[y 2]]]"},
		{"XADD a 1-1 f old", "XREAD BLOCK 0 STREAMS a b $ $", "XADD a 2-1 f new", "[[a [[2-1 [f new]]]]]"},
		{"", "XREAD BLOCK 0 STREAMS a b $ $", "XADD b 1-1 f new", "[[b [[1-1 [f new]]]]]"},
		{"XGROUP CREATE a g $ MKSTREAM;XGROUP CREATE b g $ MKSTREAM", "XREADGROUP GROUP g one BLOCK 0 STREAMS a b > >", "XADD b 1-1 f new", "[[b [[1-1 [f new]]]]]"},
	} {
		mustRunCommands(writer, strings.FieldsFunc("DEL a b c;"+step.before, func(r rune) bool { return r == ';' })...)
		f.blockClient(conn, step.command)
		mustRunCommands(writer, step.write)
		require.Equal(f.t, step.expected, conn.Read().String(), step.command)
	}
}

func TestBlockingPopsOverSeveralSlots(t *testing.T) {
	t.Parallel()
	f := newPopFixture(t, harness.AcquireSharedCluster(t))

	f.runSubtest("a write wakes each command", func(_ *testing.T, f *popFixture) { f.checkWakeups() })

	f.runSubtest("another database", func(t *testing.T, f *popFixture) {
		other := f.blockClient(f.dialClient(), "BLPOP a b c 0")
		mustRunCommands(f.admin, "SELECT 2")
		f.checkWakeups("SELECT 2")
		mustRunCommands(f.admin, "SELECT 0", "RPUSH b zero")
		require.Equal(t, "[b zero]", other.Read().String())
	})

	f.runSubtest("a timeout is never early", func(t *testing.T, f *popFixture) {
		startedAt := time.Now()
		require.Equal(t, "*-1\r\n", f.admin.Do("BLPOP", "a", "b", "0.22").Raw)
		require.GreaterOrEqual(t, time.Since(startedAt), 215*time.Millisecond)
	})

	f.runSubtest("another type does not end the wait", func(t *testing.T, f *popFixture) {
		list, sortedSet := f.blockClient(f.dialClient(), "BLPOP a b 0"), f.blockClient(f.dialClient(), "BZPOPMIN a b 0")
		reader := f.blockClient(f.dialClient(), "XREAD BLOCK 0 STREAMS a c 0 0")
		mustRunCommands(f.admin, "ZADD a 1 x 2 y")
		require.Equal(t, "[a x 1]", sortedSet.Read().String())
		mustRunCommands(f.admin, "XADD c 1-1 f v", "DEL a", "RPUSH a element")
		require.Equal(t, "[a element]", list.Read().String())
		require.Equal(t, "[[c [[1-1 [f v]]]]]", reader.Read().String())
	})

	f.runSubtest("a busy queue costs one pop", func(t *testing.T, f *popFixture) {
		const popCount = 50
		before := f.countCalls("rpop")
		for range popCount {
			mustRunCommands(f.admin, "RPUSH a 1", "RPUSH c 2")
			require.Equal(t, "[a 1]", runCommand(f.admin, "BRPOP a b c 0"))
			require.Equal(t, "[c 2]", runCommand(f.admin, "BRPOP c b a 0"))
		}
		require.Equal(t, 2*popCount, f.countCalls("rpop")-before)
	})

	f.runSubtest("many waiters cause no thundering herd", func(t *testing.T, f *popFixture) {
		const waiterCount = 40
		for range waiterCount {
			f.dialClient().Send("BRPOP", "a", "b", "c", "0")
		}
		f.waitForBlockedCount(waiterCount)
		require.Equal(t, waiterCount, strings.Count(f.admin.MustDo("CLIENT", "LIST").Text, "flags=b"))
		before := f.countCalls("rpop")
		for remainingCount := waiterCount - 1; remainingCount >= waiterCount/2; remainingCount-- {
			mustRunCommands(f.admin, "RPUSH b 1")
			f.waitForBlockedCount(remainingCount)
		}
		require.Less(t, f.countCalls("rpop")-before, 6*waiterCount, "a herd would make 15 attempts per waiter")
		mustRunCommands(f.admin, "RPUSH c"+strings.Repeat(" 1", waiterCount))
		f.waitForBlockedCount(0)
		require.Equal(t, strconv.Itoa(waiterCount/2), runCommand(f.admin, "LLEN c"))
	})

	f.runSubtest("waiting causes no keymiss event", func(t *testing.T, f *popFixture) {
		f.cluster.MustDoOnAllNodes("CONFIG", "SET", "notify-keyspace-events", "Elm")
		defer f.cluster.MustDoOnAllNodes("CONFIG", "SET", "notify-keyspace-events", "")
		events := harness.Dial(t, f.cluster.PrimaryOf("b").Address())
		events.MustDo("PSUBSCRIBE", "__keyevent@0__:*")
		require.Equal(t, "(nil)", runCommand(f.admin, "BLPOP a b 0.02"))
		waiter := f.blockClient(f.dialClient(), "BLPOP a b 0")
		mustRunCommands(f.admin, "RPUSH b 1")
		waiter.Read()
		for _, expected := range []string{"rpush", "lpop"} {
			event := events.Read().Strings()
			for event[3] != "b" { // the control plane reads its records
				event = events.Read().Strings()
			}
			require.Equal(t, "__keyevent@0__:"+expected, event[2])
		}
	})

	f.runSubtest("unblock and kill", func(t *testing.T, f *popFixture) {
		conn := f.dialClient()
		id := runCommand(conn, "CLIENT ID")
		for reason, expected := range map[string]string{"TIMEOUT": "(nil)", "ERROR": "(error) UNBLOCKED client unblocked via CLIENT UNBLOCK"} {
			f.blockClient(conn, "BLPOP a b 0")
			require.Equal(t, "1", runCommand(f.admin, "CLIENT UNBLOCK "+id+" "+reason))
			require.Equal(t, expected, conn.Read().String())
		}
		f.blockClient(conn, "BLPOP a b 0")
		mustRunCommands(f.admin, "CLIENT KILL ID "+id, "RPUSH a 1")
		conn.RequireClosed()
		f.waitForBlockedCount(0)
		require.Equal(t, "1", runCommand(f.admin, "LLEN a"))
	})

	f.runSubtest("a half-closed client is served only if it need not block", func(t *testing.T, f *popFixture) {
		mustRunCommands(f.admin, "RPUSH b 1")
		conn := f.dialClient()
		conn.SendPipeline([]string{"BLPOP", "a", "b", "0"}, []string{"BLPOP", "a", "b", "0"})
		conn.CloseWrite()
		require.Equal(t, "[b 1]", conn.Read().String())
		conn.RequireClosed()
	})

	f.runSubtest("a pop in flight outlasts an unblock", func(t *testing.T, f *popFixture) {
		conn, unblocker := f.dialClient(), f.dialClient()
		id := runCommand(conn, "CLIENT ID")
		f.blockClient(conn, "BLPOP a b 0")
		release := f.holdPop("a", "RPUSH a 1")
		unblocker.Send("CLIENT", "UNBLOCK", id)
		unblocker.RequireNoReply(20 * time.Millisecond)
		release()
		require.Equal(t, "[a 1]", conn.Read().String())
		require.Equal(t, "0", unblocker.Read().String())
	})

	for _, step := range []struct{ command, write, read, expected string }{
		{"BRPOP a b 0", "RPUSH a 1 2", "LRANGE a 0 -1", "[1 2]"},
		{"BLMPOP 0 2 a b LEFT COUNT 2", "RPUSH a 1 2 3", "LRANGE a 0 -1", "[1 2 3]"},
		{"BZPOPMAX a b 0", "ZADD a inf x", "ZRANGE a 0 -1 WITHSCORES", "[x inf]"},
		{"BZMPOP 0 2 a b MIN COUNT 2", "ZADD a 1 x 2.5 y", "ZRANGE a 0 -1 WITHSCORES", "[x 1 y 2.5]"},
	} {
		f.runSubtest("a killed client's pop is undone: "+step.command, func(t *testing.T, f *popFixture) {
			conn := f.dialClient("HELLO 3")
			id := runCommand(conn, "CLIENT ID")
			f.blockClient(conn, step.command)
			release := f.holdPop("a", step.write)
			mustRunCommands(f.admin, "CLIENT KILL ID "+id)
			release()
			f.waitForBlockedCount(0)
			require.Equal(t, step.expected, runCommand(f.admin, step.read))
		})
	}

	f.runSubtest("an undone pop keeps the expiry time, also over maxmemory", func(t *testing.T, f *popFixture) {
		conn, direct := f.dialClient(), harness.Dial(t, f.cluster.PrimaryOf("a").Address())
		defer direct.MustDo("CONFIG", "SET", "maxmemory", "0")
		id := runCommand(conn, "CLIENT ID")
		f.blockClient(conn, "BLPOP a b 0")
		release := f.holdPop("a", "RPUSH a 1", "PEXPIREAT a 9000000000000", "CONFIG SET maxmemory 1")
		mustRunCommands(f.admin, "CLIENT KILL ID "+id)
		release()
		f.waitForBlockedCount(0)
		require.Equal(t, "[1]", runCommand(f.admin, "LRANGE a 0 -1"))
		require.Equal(t, "9000000000000", runCommand(f.admin, "PEXPIRETIME a"))
	})

	f.runSubtest("earlier keys are checked after a later one has had data", func(t *testing.T, f *popFixture) {
		conn, node := f.dialClient("RPUSH b low", "EXISTS a"), f.cluster.PrimaryOf("b")
		direct := harness.Dial(t, f.cluster.PrimaryOf("a").Address())
		mustRunCommands(direct, "CONFIG RESETSTAT")
		require.NoError(t, node.Freeze())
		thaw := sync.OnceValue(node.Thaw)
		defer func() { require.NoError(t, thaw()) }()
		conn.Send("LMPOP", "2", "a", "b", "LEFT")
		harness.WaitUntil(t, "a probe of the first key", func() bool {
			return strings.Contains(direct.MustDo("INFO", "commandstats").Text, "cmdstat_memory|usage")
		})
		mustRunCommands(direct, "RPUSH a high")
		require.NoError(t, thaw())
		require.Equal(t, "[a [high]]", conn.Read().String())
	})

	f.runSubtest("a group read reports an unknown outcome", func(t *testing.T, f *popFixture) {
		conn := f.dialClient("XGROUP CREATE a g $ MKSTREAM", "XGROUP CREATE b g $ MKSTREAM", "XADD a 1-1 f v", "XADD b 1-1 f v")
		direct := harness.Dial(t, f.cluster.PrimaryOf("b").Address())
		defer direct.MustDo("CLIENT", "UNPAUSE")
		mustRunCommands(direct, "CLIENT PAUSE 60000 WRITE")
		conn.Send(strings.Fields("XREADGROUP GROUP g one STREAMS a b > >")...)
		var match []string
		harness.WaitUntil(t, "a paused read", func() bool {
			match = pausedGroupReadPattern.FindStringSubmatch(direct.MustDo("CLIENT", "LIST").Text)
			return match != nil
		})
		mustRunCommands(direct, "CLIENT KILL ID "+match[1])
		require.Contains(t, conn.Read().String(), "(error) ERR outcome unknown")
	})

	f.runSubtest("deleting a stream ends a group's wait as in one slot", func(t *testing.T, f *popFixture) {
		for _, write := range []string{"DEL b", "SET b string", "XGROUP DESTROY b g"} {
			mustRunCommands(f.admin, "DEL a b", "XGROUP CREATE a g $ MKSTREAM", "XGROUP CREATE b g $ MKSTREAM")
			direct := harness.Dial(t, f.cluster.PrimaryOf("b").Address())
			direct.Send("XREADGROUP", "GROUP", "g", "two", "BLOCK", "0", "STREAMS", "b", ">")
			harness.WaitUntil(t, "a blocked reader", func() bool {
				return strings.Contains(f.cluster.PrimaryOf("b").Client().ClientList(t.Context()).Val(), "flags=b")
			})
			conn := f.blockClient(f.dialClient(), "XREADGROUP GROUP g one BLOCK 0 STREAMS a b > >")
			mustRunCommands(f.admin, write)
			require.Equal(t, direct.Read().String(), conn.Read().String())
		}
	})

	f.runSubtest("the last entry of an empty stream is its next", func(t *testing.T, f *popFixture) {
		if f.admin.Do("XREAD", "STREAMS", "a", "+").IsError() {
			t.Skip("the server lacks the ID +")
		}
		conn := f.blockClient(f.dialClient(), "XREAD BLOCK 0 COUNT 1 STREAMS a b + +")
		mustRunCommands(f.admin, "MULTI", "XADD b 1-1 f v", "XADD b 2-1 f v", "EXEC")
		require.Equal(t, "[[b [[1-1 [f v]]]]]", conn.Read().String())
	})

	f.runSubtest("a node over maxmemory", func(t *testing.T, f *popFixture) {
		conn, direct := f.blockClient(f.dialClient(), "BLPOP a b 0"), harness.Dial(t, f.cluster.PrimaryOf("b").Address())
		defer direct.MustDo("CONFIG", "SET", "maxmemory", "0")
		mustRunCommands(direct, "MULTI", "RPUSH b 1 2", "CONFIG SET maxmemory 1", "EXEC")
		require.Equal(t, "[b 1]", conn.Read().String())
		require.Equal(t, "[b 2]", runCommand(conn, "BLPOP a b 0"))
	})

	f.runSubtest("WAIT covers a pop", func(t *testing.T, f *popFixture) {
		conn, replica := f.dialClient(), f.cluster.ReplicaOf("b")
		mustRunCommands(f.admin, "RPUSH b 1")
		require.NoError(t, replica.Freeze())
		defer func() { require.NoError(t, replica.Thaw()) }()
		mustRunCommands(conn, "BLPOP a b 0")
		require.Equal(t, "0", runCommand(conn, "WAIT 1 10"))
	})

	for name, formatID := range map[string]func(index int) string{
		"generated": func(int) string { return "*" },
		"explicit":  func(index int) string { return fmt.Sprint("7-", index+1) },
	} {
		f.runSubtest("a stream read is a snapshot and skips nothing: "+name+" IDs", func(t *testing.T, f *popFixture) {
			const pairCount = 150
			writer := f.dialClient()
			var writers sync.WaitGroup
			defer writers.Wait()
			writers.Go(func() {
				for index := range 2 * pairCount {
					_, err := writer.TryDo("XADD", []string{"a", "b"}[index%2], formatID(index), "f", "v")
					assert.NoError(t, err)
				}
			})
			lastIDs, counts := map[string]string{"a": "0", "b": "0"}, map[string]int{}
			for counts["b"] < pairCount {
				for _, stream := range f.admin.MustDo("XREAD", "BLOCK", "0", "STREAMS", "a", "b", lastIDs["a"], lastIDs["b"]).Elements {
					name, entries := stream.Elements[0].Text, stream.Elements[1].Elements
					lastIDs[name], counts[name] = entries[len(entries)-1].Elements[0].Text, counts[name]+len(entries)
				}
				require.Contains(t, []int{0, 1}, counts["a"]-counts["b"])
			}
		})
	}

	f.runSubtest("shutdown", func(t *testing.T, f *popFixture) {
		idle, served := f.blockClient(f.dialClient(), "BLPOP b c 0"), f.blockClient(f.dialClient(), "BLPOP a b 0")
		release := f.holdPop("a", "RPUSH a 1")
		f.proxy.Signal(syscall.SIGTERM)
		idle.RequireClosed()
		release()
		require.Equal(t, "[a 1]", served.Read().String())
		require.Zero(t, f.proxy.Wait())
	})
}

func TestPopsOfRestrictedUsers(t *testing.T) {
	t.Parallel()
	cluster := harness.AcquireSharedCluster(t)
	createUser := func(name, rules string) {
		cluster.MustDoOnAllNodes(strings.Fields("ACL SETUSER " + name + " reset on nopass " + rules)...)
	}
	const ownCommands = "+brpop +blmpop +bzpopmin +bzmpop +xread +xreadgroup"
	createUser("control", "~* +@all -client|tracking -memory -rpop")
	createUser("tracking", "~* +@all")
	createUser("probing", "~* +@read +@write")
	createUser("polling", "~* +rpop "+ownCommands)
	createUser("limited", "~a ~b +brpop +blpop +xread +xreadgroup")
	f := newPopFixture(t, cluster, "--cluster", "redis://control:any@"+cluster.Addresses()[0])
	for _, user := range []string{"tracking", "probing", "polling"} {
		f.runSubtest(user, func(_ *testing.T, f *popFixture) { f.checkWakeups("AUTH " + user + " any") })
	}
	f.runSubtest("the control user pops only while the user may", func(t *testing.T, f *popFixture) {
		createUser("revoked", "~* +blpop")
		conn := f.blockClient(f.dialClient("AUTH revoked any"), "BLPOP a b 0")
		createUser("revoked", "~* +get")
		mustRunCommands(f.admin, "RPUSH b 1")
		require.Contains(t, conn.Read().String(), "(error) NOPERM")
		require.Equal(t, "1", runCommand(f.admin, "LLEN b"))
	})
	f.runSubtest("denials", func(t *testing.T, f *popFixture) {
		conn := f.dialClient("AUTH limited any")
		mustRunCommands(f.admin, "RPUSH a 1 2 3", "XADD b 1-1 f v", "XGROUP CREATE b g 0")
		for _, command := range []string{"BLPOP a c 0", "LMPOP 2 a b LEFT", "XREAD STREAMS b c 0 0", "XREADGROUP GROUP g one STREAMS b c > >"} {
			require.Contains(t, runCommand(conn, command), "(error) NOPERM", command)
		}
		require.Regexp(t, "NOPERM .*control user.*'rpop'", runCommand(conn, "BRPOP a b 0"))
		require.Equal(t, "[a 1]", runCommand(conn, "BLPOP a b 0"))
		mustRunCommands(f.admin, "ACL SETUSER limited resetkeys ~a")
		require.Contains(t, runCommand(conn, "BLPOP a b 0"), "(error) NOPERM")
		require.Equal(t, "[2 3]", runCommand(f.admin, "LRANGE a 0 -1"))
		require.Equal(t, "0", f.admin.MustDo("XPENDING", "b", "g").Strings()[0])
	})
}

func TestBlockingPopsFollowTheCluster(t *testing.T) {
	t.Parallel()
	cluster := harness.NewCluster(t, localcluster.Options{Replicas: 1, NodeTimeout: time.Minute})
	// Neither the user "reader" nor the control user may follow ASK to a stream.
	cluster.MustDoOnAllNodes(strings.Fields("ACL SETUSER reader on nopass ~* +@read")...)
	cluster.MustDoOnAllNodes(strings.Fields("ACL SETUSER control on nopass ~* &* +@all -xread")...)
	f := newPopFixture(t, cluster, "--cluster", "redis://control:any@"+cluster.Addresses()[0])
	lists, reader := f.dialClient(), f.dialClient()
	listKey, streamKey, entryCount := "{b}list", "{b}stream", 0
	checkAround := func(change func()) {
		f.blockClient(lists, "BLPOP a "+listKey+" 0")
		f.blockClient(reader, "XREAD BLOCK 0 STREAMS a "+streamKey+" $ $")
		change()
		entryCount++
		mustRunCommands(f.admin, fmt.Sprint("RPUSH ", listKey, " ", entryCount), fmt.Sprint("XADD ", streamKey, " ", entryCount, "-1 f v"))
		require.Equal(t, fmt.Sprintf("[%s %d]", listKey, entryCount), lists.Read().String())
		require.Equal(t, fmt.Sprintf("[[%s [[%d-1 [f v]]]]]", streamKey, entryCount), reader.Read().String())
	}

	restricted := f.blockClient(f.dialClient("AUTH reader any"), "XREAD BLOCK 0 STREAMS a "+streamKey+" 0 0")
	var migration *localcluster.SlotMigration
	checkAround(func() {
		var err error
		conn := f.blockClient(f.dialClient(), "BLPOP {b}high low 0")
		migration, err = cluster.BeginSlotMigration(t.Context(), harness.SlotOf("b"), cluster.OtherPrimary("b"))
		require.NoError(t, err)
		// The first key is created on the target, which sends no invalidation.
		mustRunCommands(f.admin, "RPUSH {b}high 1", "RPUSH low 2")
		require.Equal(t, "[{b}high 1]", conn.Read().String())
	})
	checkAround(func() {
		require.NoError(t, migration.Finish(t.Context()))
		require.Equal(t, "[[{b}stream [[1-1 [f v]]]]]", restricted.Read().String())
	})
	if cluster.SupportsAtomicMigration() {
		checkAround(func() {
			require.NoError(t, cluster.MigrateSlotAtomically(t.Context(), harness.SlotOf("b"), cluster.OtherPrimary("b")))
		})
	}
	checkAround(func() {
		_, err := cluster.Failover(t.Context(), cluster.PrimaryOf("b"))
		require.NoError(t, err)
	})

	// A node that does not answer delays a blocked client's other keys only briefly.
	frozenKey := cluster.KeyOnPrimary(cluster.OtherPrimary("b"), "frozen")
	f.blockClient(lists, "BLPOP "+frozenKey+" {b}first 0")
	f.blockClient(reader, "XREAD BLOCK 0 STREAMS "+frozenKey+" {b}second 0 0")
	frozen := cluster.PrimaryOf(frozenKey)
	require.NoError(t, frozen.Freeze())
	mustRunCommands(f.admin, "RPUSH {b}first 1", "XADD {b}second 1-1 f v")
	require.Equal(t, "[{b}first 1]", lists.Read().String())
	require.Equal(t, "[[{b}second [[1-1 [f v]]]]]", reader.Read().String())
	require.NoError(t, frozen.Thaw())

	// A shard that is down delays neither a key before its own, nor a client that is already blocked.
	downKey := cluster.KeyOnPrimary(cluster.OtherPrimary("b"), "list")
	other := f.blockClient(f.dialClient(), "BLPOP "+downKey+" {b}other 0")
	f.blockClient(reader, "XREAD BLOCK 0 STREAMS "+downKey+" {b}new 0 0")
	cluster.MustDoOnAllNodes("CONFIG", "SET", "cluster-require-full-coverage", "no")
	cluster.PrimaryOf(downKey).Kill()
	mustRunCommands(f.admin, "RPUSH {b}other 1 2", "XADD {b}new 1-1 f v")
	require.Equal(t, "[[{b}new [[1-1 [f v]]]]]", reader.Read().String())
	require.Equal(t, "[{b}other 1]", other.Read().String())
	require.Equal(t, "[{b}other 2]", runCommand(other, "BLPOP {b}other "+downKey+" 0"))
}
