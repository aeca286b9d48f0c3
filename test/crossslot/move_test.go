package crossslot

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/proxy/crossslot/move"
	"github.com/slotwise/slotwise/test/harness"
)

// moveTemplates are the commands of TestMovesMatchAStandaloneServer. Each upper-case word after the name that is in
// moveArguments becomes one of its values.
var moveTemplates = []string{
	"RPUSH KEY VALUE VALUE", "RPUSH KEY VALUE", "SADD KEY VALUE VALUE", "SET KEY VALUE", "HSET KEY VALUE VALUE", "DEL KEY", "DEL KEY",
	"PEXPIREAT KEY 4000000000123", "RENAME KEY KEY", "RENAMENX KEY KEY", "SMOVE KEY KEY VALUE", "SMOVE KEY KEY VALUE",
	"LMOVE KEY KEY SIDE SIDE", "LMOVE KEY KEY SIDE SIDE", "RPOPLPUSH KEY KEY", "BLMOVE KEY KEY SIDE SIDE TIMEOUT",
	"BRPOPLPUSH KEY KEY TIMEOUT", "RENAME KEY", "MOVE KEY DATABASE", "SELECT DATABASE",
}

var moveArguments = map[string][]string{
	"KEY": {"a", "b", "c", "d"}, "VALUE": {"1", "2", "", "x\r\n\x00\xff"}, "SIDE": {"LEFT", "left", "RIGHT", "Right", "RIGHT", "up"},
	"TIMEOUT": {"0.002", "0.002", "0.002", "-1", "x"}, "DATABASE": {"0", "1"},
}

func generateMoveCommand(random *rand.Rand) []string {
	command := strings.Fields(moveTemplates[random.IntN(len(moveTemplates))])
	for i, word := range command {
		if values := moveArguments[word]; values != nil {
			command[i] = values[random.IntN(len(values))]
		}
	}
	return command
}

// describeMovedKey returns the type, expiry and value of key.
func describeMovedKey(conn *harness.Conn, key string) string {
	replies := conn.Pipeline([]string{"TYPE", key}, []string{"PEXPIRETIME", key}, []string{"GET", key},
		[]string{"LRANGE", key, "0", "-1"}, []string{"HLEN", key}, []string{"SMEMBERS", key})
	return fmt.Sprint(replies[:5], slices.Sorted(slices.Values(replies[5].Strings())))
}

func TestMovesMatchAStandaloneServer(t *testing.T) {
	t.Parallel()
	server := harness.NewStandalone(t, localcluster.Options{})
	for seed, flags := range [][]string{nil, {"--namespace", "shop"}} {
		t.Run(fmt.Sprint(flags), func(t *testing.T) {
			cluster, proxy := startProxy(t, "split", flags...)
			conn, oracle, random := proxy.Dial(), harness.Dial(t, server.Address()), rand.New(rand.NewPCG(uint64(seed), 0))
			oracle.MustDo("FLUSHALL")
			for _, protocol := range []string{"2", "3"} {
				conn.MustDo("HELLO", protocol)
				oracle.MustDo("HELLO", protocol)
				for range 150 {
					command := generateMoveCommand(random)
					// A server checks blocked clients' timeouts ten times a second, unless it has input.
					if command[0][0] == 'B' && oracle.Do("EXISTS", command[1]).String() == "0" && random.IntN(10) > 0 {
						continue
					}
					require.Equal(t, oracle.Do(command...).Raw, conn.Do(command...).Raw, "%q", command)
					for _, key := range moveArguments["KEY"] {
						if slices.Contains(command, key) {
							require.Equal(t, describeMovedKey(oracle, key), describeMovedKey(conn, key), "%s after %q", key, command)
						}
					}
				}
			}
			waitForMoveCleanup(t, cluster)
		})
	}
}

func TestMovedValuesAreComplete(t *testing.T) {
	t.Parallel()
	cluster, proxy := startProxy(t, "split", "--max-memory", "128MiB")
	conn := proxy.Dial()

	mustRunCommands(conn, "XADD a 1-1 f v", "XADD a 2-1 f v", "XGROUP CREATE a group 0", "XREADGROUP GROUP group worker COUNT 1 STREAMS a >")
	stream := runCommand(conn, "XINFO STREAM a FULL")
	mustRunCommands(conn, "RENAME a b")
	assert.Equal(t, stream, runCommand(conn, "XINFO STREAM b FULL"))

	mustRunCommands(conn, "HSET a f 1 g 2")
	if !conn.Do("HPEXPIREAT", "a", "4000000000123", "FIELDS", "1", "f").IsError() {
		mustRunCommands(conn, "RENAME a b")
		assert.Equal(t, "[4000000000123 -1]", runCommand(conn, "HPEXPIRETIME b FIELDS 2 f g"))
	}

	mustRunCommands(conn, "SET a 1 PXAT 9223372036854775807", "RENAME a b")
	assert.Regexp(t, `^922337203685477\d{4}$`, runCommand(conn, "PEXPIRETIME b"))

	random := rand.NewChaCha8([32]byte{})
	large := make([]byte, 2<<20)
	_, _ = random.Read(large)
	mustRunCommands(conn, "DEL a b")
	conn.MustDo("RPUSH", "a", "small", string(large))
	assert.True(t, conn.Do("RPOPLPUSH", "a", "b").Text == string(large))
	mustRunCommands(conn, "RENAME b c")
	assert.True(t, conn.Do("LPOP", "c").Text == string(large))

	mustRunCommands(conn, "DEL a")
	for range 8 { // DUMP cannot compress a repetition at this distance
		conn.MustDo("APPEND", "a", string(large))
	}
	assert.Regexp(t, `ERR not run: the value of "a" has 167\d+ bytes.*--max-memory`, runCommand(conn, "RENAME a b"))
	assert.Equal(t, "16777216", runCommand(conn, "STRLEN a"))
	waitForMoveCleanup(t, cluster)
}

func TestMovesNotifyOtherClients(t *testing.T) {
	t.Parallel()
	cluster, proxy := startProxy(t, "split")
	cluster.MustDoOnAllNodes("CONFIG", "SET", "notify-keyspace-events", "KA")
	t.Cleanup(func() {
		for _, node := range cluster.Nodes() {
			harness.Dial(t, node.Address()).MustDo("CONFIG", "SET", "notify-keyspace-events", "")
		}
	})
	conn, subscriber, mover, popper := proxy.Dial(), proxy.Dial(), proxy.Dial(), proxy.Dial()
	subscriber.MustDo("PSUBSCRIBE", "__keyspace@0__:*")
	for command, expectedEvents := range map[[2]string][]string{
		{"SET a 1", "RENAME a b"}:      {"a set", "a rename_from", "b rename_to", "b del"},
		{"SADD a 1", "SMOVE a b 1"}:    {"a sadd", "a srem", "a del", "b sadd", "b del"},
		{"RPUSH a 1", "RPOPLPUSH a b"}: {"a rpush", "a rpop", "a del", "b lpush", "b del"},
	} {
		mustRunCommands(conn, command[0], command[1], "DEL b")
		var events []string
		for _, message := range subscriber.ReadN(len(expectedEvents)) {
			events = append(events, strings.TrimPrefix(strings.Join(message.Strings()[2:], " "), "__keyspace@0__:"))
		}
		assert.ElementsMatch(t, expectedEvents, events, command[1])
	}

	waitForBlockedClients := func(count string) {
		harness.WaitUntil(t, count+" blocked clients", func() bool {
			return strings.Contains(conn.Do("INFO", "clients").Text, "blocked_clients:"+count)
		})
	}
	closing := proxy.Dial()
	closing.Send("BRPOPLPUSH", "b", "d", "0")
	waitForBlockedClients("1")
	closing.Close()
	waitForBlockedClients("0")
	mover.Send("BLMOVE", "b", "c", "LEFT", "RIGHT", "0")
	popper.Send("BLPOP", "c", "0")
	waitForBlockedClients("2")
	mustRunCommands(conn, "SET b text", "DEL b", "RPUSH a job", "RENAME a b")
	assert.Equal(t, "job", mover.Read().String())
	assert.Equal(t, "[c job]", popper.Read().String())
}

func TestWaitCoversAMove(t *testing.T) {
	t.Parallel()
	cluster, proxy := startProxy(t, "split")
	mustRunCommands(proxy.Dial(), "RPUSH a 1 2")
	conn, replica := proxy.Dial(), cluster.ReplicaOf("b")
	require.NoError(t, replica.Freeze())
	defer func() { require.NoError(t, replica.Thaw()) }()
	mustRunCommands(conn, "RPOPLPUSH a b")
	assert.Equal(t, "0", runCommand(conn, "WAIT 1 20"))
}

func TestMovesCheckBothUsers(t *testing.T) {
	t.Parallel()
	cluster := harness.AcquireSharedCluster(t)
	setUser := func(rules string) { cluster.MustDoOnAllNodes(strings.Fields("ACL SETUSER " + rules)...) }
	setUser("control on >secret +cluster|nodes +cluster|shards +info +command +getrange +function|list " + move.RequiredRules)
	setUser("worker on >secret +rpoplpush +smove +rename ~a ~b")
	proxy := harness.StartProxy(t, harness.ProxyOptions{
		Cluster: "redis://control:secret@" + cluster.Shards()[0].Address(), Flags: []string{"--cross-slot", "split"},
	})
	admin, worker := proxy.Dial(), proxy.Dial()
	mustRunCommands(worker, "AUTH worker secret")
	for _, c := range []struct{ setup, command, laterSteps string }{
		{"RPUSH a 1", "RPOPLPUSH a b", "eval hset hkeys hget hdel get unlink lmove lindex lpush srem pexpireat"},
		{"SADD a 1", "SMOVE a b 1", "smove srandmember sadd"},
		{"SET a 1", "RENAME a b", "dump restore renamenx memory|usage zadd"},
	} {
		mustRunCommands(admin, "DEL a b", c.setup)
		assert.Regexp(t, "NOPERM .*key", runCommand(worker, strings.Replace(c.command, " b", " c", 1)))
		for name := range strings.FieldsSeq(c.laterSteps) {
			setUser("control -" + name)
			assert.Contains(t, runCommand(worker, c.command), "control user: "+move.RequiredRules, name)
			assert.Equal(t, "1 0", runCommand(admin, "EXISTS a")+" "+runCommand(admin, "EXISTS b"), name)
			setUser("control +" + name)
		}
		mustRunCommands(worker, c.command)
		assert.Equal(t, "0 1", runCommand(admin, "EXISTS a")+" "+runCommand(admin, "EXISTS b"))
	}
	assert.Regexp(t, "NOPERM .*'lmove'", runCommand(worker, "LMOVE a b up down"))

	setUser("mover on >secret +move ~*a")
	setUser("renamer on >secret +renamenx ~*")
	conn := cluster.StartProxy("--cross-slot", "split", "--namespace", "shop").Dial()
	mustRunCommands(conn, "MSET a 1 b 2", "AUTH renamer secret")
	assert.Regexp(t, "NOPERM .*'move'", runCommand(conn, "MOVE a 1"))
	mustRunCommands(conn, "AUTH mover secret")
	assert.Regexp(t, "NOPERM .*key", runCommand(conn, "MOVE b 1"))
	assert.Equal(t, "1", runCommand(conn, "MOVE a 1"))
}

func TestPipelinedMovesKeepTheirOrder(t *testing.T) {
	t.Parallel()
	_, proxy := startProxy(t, "split")
	conn := proxy.Dial()
	var commands [][]string
	var expected []string
	for i := range 30 {
		expected = append(expected, strconv.Itoa(i))
		commands = append(commands, []string{"LPUSH", "a", expected[i]}, []string{"RPOPLPUSH", "a", "b"}, []string{"LMOVE", "b", "c", "LEFT", "RIGHT"})
	}
	conn.Pipeline(commands...)
	assert.Equal(t, expected, conn.Do("LRANGE", "c", "0", "-1").Strings())
}
