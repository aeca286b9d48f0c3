package crossslot

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/test/harness"
)

// moveCase is a move with the expected states of its keys. Commands spell the keys as SOURCE and TARGET.
type moveCase struct {
	setup, move string
	// conflict makes the destination refuse the move.
	conflict                                string
	initialSource, finalSource, finalTarget string
}

var moveCases = []moveCase{
	{"RPUSH SOURCE 1 2 3", "RPOPLPUSH SOURCE TARGET", "SET TARGET other", "[1 2 3]", "[1 2]", "[3]"},
	{"SADD SOURCE 1 2", "SMOVE SOURCE TARGET 2", "SET TARGET other", "[1 2]", "[1]", "[2]"},
	{"RPUSH SOURCE 1 2 3", "RENAMENX SOURCE TARGET", "SET TARGET other", "[1 2 3]", "none", "[1 2 3]"},
}

// keyPair is a source and a target on different shards.
type keyPair struct{ source, target string }

func newKeyPair(name string) keyPair { return keyPair{"{a}source:" + name, "{b}target:" + name} }

func (p keyPair) expandCommand(command string) []string {
	return strings.Fields(strings.NewReplacer("SOURCE", p.source, "TARGET", p.target).Replace(command))
}

// readValues returns the formatted values of both keys.
func (p keyPair) readValues(conn *harness.Conn) (values [2]string) {
	for i, key := range []string{p.source, p.target} {
		switch values[i] = conn.Do("TYPE", key).String(); values[i] {
		case "list":
			values[i] = conn.Do("LRANGE", key, "0", "-1").String()
		case "set":
			values[i] = fmt.Sprint(slices.Sorted(slices.Values(conn.Do("SMEMBERS", key).Strings())))
		case "hash":
			values[i] = fmt.Sprint(slices.Sorted(slices.Values(conn.Do("HVALS", key).Strings())))
		case "zset":
			values[i] = conn.Do("ZRANGE", key, "0", "-1", "WITHSCORES").String()
		case "string":
			values[i] = conn.Do("GET", key).String()
		}
	}
	return values
}

// startHeldMove sends command through conn, and returns once relay has withheld its step on key.
func startHeldMove(t *testing.T, conn *harness.Conn, relay *stepRelay, step, key string, command []string) *stepHold {
	t.Helper()
	hold := relay.holdStep(t, step, key)
	conn.Send(command...)
	hold.waitUntilReached(t)
	return hold
}

// startRefusedMove is startHeldMove for a destination that gets c.conflict, through observer, after it has been checked.
// It writes that before Take, so that recovery cannot deliver the value first, and starts again if Take is then too late.
func startRefusedMove(t *testing.T, conn, observer *harness.Conn, relay *stepRelay, keys keyPair, c moveCase, step, key string) *stepHold {
	t.Helper()
	for {
		observer.MustDo("DEL", keys.target)
		take := startHeldMove(t, conn, relay, "take", keys.source, keys.expandCommand(c.move))
		observer.MustDo(keys.expandCommand(c.conflict)...)
		hold := relay.holdStep(t, step, key)
		take.applyAction(forwardStep)
		if step == "delete" { // which follows the reply, whether or not Take was in time
			hold.waitUntilReached(t)
			return hold
		}
		var isReached bool
		harness.WaitUntil(t, "the step "+step+" or a reply", func() bool {
			select {
			case <-hold.isReached:
				isReached = true
				return true
			default:
				conn.Timeout = time.Millisecond
				_, err := conn.TryRead()
				conn.Timeout = harness.Timeout
				return err == nil
			}
		})
		if isReached {
			return hold
		}
	}
}

// waitForMoveCleanup waits until no primary has a temporary key or a record of a move. It deletes the refused tickets of
// finished moves, which recovery keeps for a delayed proxy, so no move may be running.
func waitForMoveCleanup(t *testing.T, cluster *harness.Cluster) {
	t.Helper()
	harness.WaitUntil(t, "the temporary keys of moves to be deleted", func() bool {
		keys := listStoredKeys(t, cluster)
		for _, key := range keys {
			_, id, isTicket := strings.Cut(key, ":ticket:")
			if isTicket && !slices.ContainsFunc(keys, func(other string) bool { return strings.HasSuffix(other, ":intent:"+id) }) {
				if node := cluster.PrimaryOf(key).Client(); node.Get(t.Context(), key).Val() == "refused" {
					node.Del(t.Context(), key)
				}
			}
		}
		return !slices.ContainsFunc(keys, func(key string) bool {
			return strings.Contains(key, ":temporary-v1:") || strings.Contains(key, ":moves-v1:")
		})
	})
}

// requireOnlyMovedKeys checks that the whole-keyspace commands of conn show no other keys than those of key pairs. The
// number of those is read before and after, since recovery can change it.
func requireOnlyMovedKeys(t *testing.T, conn *harness.Conn) {
	t.Helper()
	harness.WaitUntil(t, "DBSIZE, INFO keyspace and SCAN to agree with KEYS", func() bool {
		keys := conn.MustDo("KEYS", "*").Strings()
		var scannedKeys []string
		for cursor := ""; cursor != "0"; {
			page := conn.MustDo("SCAN", cmp.Or(cursor, "0"), "COUNT", "1000").Elements
			cursor, scannedKeys = page[0].Text, append(scannedKeys, page[1].Strings()...)
		}
		for _, key := range slices.Concat(keys, scannedKeys, []string{runCommand(conn, "RANDOMKEY")}) {
			require.Regexp(t, `^\{a\}source:|^\{b\}target:`, key)
		}
		count, info := runCommand(conn, "DBSIZE"), runCommand(conn, "INFO keyspace")
		if !slices.Equal(slices.Sorted(slices.Values(keys)), slices.Sorted(slices.Values(conn.MustDo("KEYS", "*").Strings()))) {
			return false
		}
		require.Equal(t, strconv.Itoa(len(keys)), count)
		require.Contains(t, info, "db0:keys="+count+",expires=0,")
		return true
	})
}

// TestAbandonedMovesAreFinished interrupts all its moves first, so that it waits for their deadlines only once.
func TestAbandonedMovesAreFinished(t *testing.T) {
	t.Parallel()
	cluster := harness.NewCluster(t, localcluster.Options{NodeTimeout: harness.Timeout, Args: []string{"--notify-keyspace-events", "KA"}})
	observerProxy := cluster.StartProxy()
	observer, subscriber := observerProxy.Dial(), observerProxy.Dial()
	subscriber.MustDo("PSUBSCRIBE", "__keyspace@0__:*")
	expectedValues, holds := map[keyPair][][2]string{}, []*stepHold{}
	for i, c := range moveCases {
		unmoved, moved, refused := [2]string{c.initialSource, "none"}, [2]string{c.finalSource, c.finalTarget}, [2]string{c.initialSource, "other"}
		for _, interruption := range []struct {
			step                  string
			isOnSource, isRefused bool
			expected              [2]string
		}{
			{"reserve", true, false, unmoved}, {"prepare", false, false, unmoved}, {"take", true, false, unmoved},
			{"deliver", false, false, moved}, {"delete", true, false, moved},
			{"deliver", false, true, refused}, {"refuse", false, true, refused}, {"restore", true, true, refused}, {"delete", false, true, refused},
		} {
			if i > 0 && interruption.step != "deliver" { // the kinds differ only in how recovery delivers and restores
				continue
			}
			keys := newKeyPair(fmt.Sprintf("%.5s:%s:%t", c.move, interruption.step, interruption.isRefused))
			proxy, relay := startRelayedProxy(t, cluster)
			observer.MustDo(keys.expandCommand(c.setup)...)
			step, key := interruption.step, keys.target
			if interruption.isOnSource {
				key = keys.source
			}
			var hold *stepHold
			if !interruption.isRefused {
				hold = startHeldMove(t, proxy.Dial(), relay, step, key, keys.expandCommand(c.move))
			} else {
				hold = startRefusedMove(t, proxy.Dial(), observer, relay, keys, c, step, key)
			}
			proxy.Kill()
			expectedValues[keys], holds = [][2]string{interruption.expected}, append(holds, hold)
		}
	}

	// A RENAME replaces only the destination that it has seen. On a stalled machine, recovery can precede the later write.
	for name, c := range map[string]struct {
		laterWrite string
		expected   [][2]string
	}{
		"unchanged": {"RPUSH SOURCE new", [][2]string{{"[new]", "[1]"}}},
		"changed":   {"RPUSH TARGET new", [][2]string{{"[1]", "[2 new]"}, {"none", "[1 new]"}}},
	} {
		keys := newKeyPair(name)
		proxy, relay := startRelayedProxy(t, cluster)
		mustRunCommands(observer, "RPUSH "+keys.source+" 1", "RPUSH "+keys.target+" 2")
		holds = append(holds, startHeldMove(t, proxy.Dial(), relay, "deliver", keys.target, keys.expandCommand("RENAME SOURCE TARGET")))
		proxy.Kill()
		observer.MustDo(keys.expandCommand(c.laterWrite)...)
		expectedValues[keys] = c.expected
	}
	requireOnlyMovedKeys(t, observer)

	// A proxy polls every index key when it starts. This one recovers although it serves no move itself.
	cluster.StartProxy("--cross-slot", "reject")
	waitForMoveCleanup(t, cluster)
	for _, isAfterReplay := range []bool{false, true} {
		for keys, expected := range expectedValues {
			assert.Contains(t, expected, keys.readValues(observer), "%s, after replay: %t", keys.source, isAfterReplay)
		}
		// A withheld step that reaches its node after the recovery has no effect.
		for _, hold := range holds {
			harness.Dial(t, cluster.PrimaryOf(hold.key).Address()).MustDo(hold.command.Strings()...)
		}
	}
	for _, key := range listStoredKeys(t, cluster) {
		assert.NotContains(t, key, "temporary")
	}
	requireOnlyMovedKeys(t, observer)

	mustRunCommands(observer, "SET {a}source:last 1", "SET {b}target:last 1")
	for pendingCount := 2; pendingCount > 0; {
		channel := subscriber.Read().Strings()[2]
		require.Regexp(t, `^__keyspace@0__:(\{a\}source|\{b\}target):`, channel)
		if strings.HasSuffix(channel, ":last") {
			pendingCount--
		}
	}
}
