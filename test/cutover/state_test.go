package cutover

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/test/harness"
)

func TestSessionStateSurvivesCutover(t *testing.T) {
	forEachMapping(t, func(t *testing.T, m *migration) {
		user := []string{"ACL", "SETUSER", "clerk", "on", ">secret", "~*", "&*", "+@all", "-lpush"}
		m.dialSource().MustDo(user...)
		m.cluster.MustDoOnAllNodes(user...)
		proxy := m.startProxy()
		other := m.startProxy().Dial()
		dialAndRun := func(lines ...string) *harness.Conn {
			conn := proxy.Dial()
			for _, reply := range runPipeline(conn, lines...) {
				require.NotContains(t, reply, "(error)")
			}
			return conn
		}
		authenticated := dialAndRun("AUTH clerk secret", "CLIENT SETNAME till")
		resp3Client := dialAndRun("HELLO 3 AUTH clerk secret SETNAME desk", "HSET hash a 1", "SUBSCRIBE news")
		subscriber := dialAndRun("SUBSCRIBE news", "PSUBSCRIBE n*", "SSUBSCRIBE shard", "SUBSCRIBE old", "UNSUBSCRIBE old")
		inTransaction := dialAndRun("MULTI", "INCR {t}a", "INCR {t}a")
		failedTransaction := dialAndRun("MULTI", "INCR {t}doomed")
		require.True(t, failedTransaction.Do("INCR").IsError())
		watcher := dialAndRun("WATCH {t}watched")
		wasReset := dialAndRun("HELLO 3 AUTH clerk secret SETNAME gone", "MULTI", "RESET")
		repliesOff, blockedPop, blockedRead := proxy.Dial(), proxy.Dial(), dialAndRun("XGROUP CREATE stream group $ MKSTREAM")
		sendPipeline(repliesOff, "CLIENT REPLY OFF", "INCR silent")
		sendPipeline(blockedPop, "BLPOP jobs 0", "INCR popped")
		sendPipeline(blockedRead, "XREADGROUP GROUP group reader BLOCK 0 STREAMS stream >")
		partialFrame := dialAndRun("PING")
		partialFrame.Write("*2\r\n$4\r\nINCR\r\n$4\r\nha")
		otherDatabase, emptyDatabase := dialAndRun("MULTI", "SELECT 3", "EXEC", "SET place three"), dialAndRun("SELECT 4", "MULTI", "SET place four")
		m.waitForBlockedClients("2")

		m.runCutover()

		require.Equal(t, []string{"1", "clerk", "till"}, runPipeline(authenticated, "INCR till", "ACL WHOAMI", "CLIENT GETNAME"))
		require.Contains(t, authenticated.Do("LPUSH", "list", "x").Text, "NOPERM")
		require.Equal(t, harness.Map, resp3Client.MustDo("HGETALL", "hash").Kind)
		require.Equal(t, []string{"clerk", "desk"}, runPipeline(resp3Client, "ACL WHOAMI", "CLIENT GETNAME"))
		require.Equal(t, "$-1\r\n", wasReset.MustDo("GET", "absent").Raw)
		require.Equal(t, []string{"default", "(nil)"}, runPipeline(wasReset, "ACL WHOAMI", "CLIENT GETNAME"))

		harness.WaitUntil(t, "the subscriptions to be restored", func() bool {
			return slices.Equal([]string{"[news 2 old 0]", "1", "[shard 1]"},
				runPipeline(other, "PUBSUB NUMSUB news old", "PUBSUB NUMPAT", "PUBSUB SHARDNUMSUB shard"))
		})
		require.Equal(t, []string{"3", "1"}, runPipeline(other, "PUBLISH news hello", "SPUBLISH shard hello"))
		require.ElementsMatch(t, []string{"[message news hello]", "[pmessage n* news hello]", "[smessage shard hello]"},
			harness.FormatReplies(subscriber.ReadN(3)))
		require.Equal(t, harness.Push, resp3Client.Read().Kind)

		require.Equal(t, []string{"QUEUED", "[1 2 3]"}, runPipeline(inTransaction, "INCR {t}a", "EXEC"))
		require.Contains(t, failedTransaction.Do("EXEC").Text, "EXECABORT")
		require.Equal(t, []string{"OK", "QUEUED", "(nil)", "OK", "QUEUED", "[1]"},
			runPipeline(watcher, "MULTI", "INCR {t}watched", "EXEC", "MULTI", "INCR {t}watched", "EXEC"))

		sendPipeline(repliesOff, "INCR silent", "CLIENT REPLY ON", "GET silent")
		require.Equal(t, []string{"OK", "2"}, harness.FormatReplies(repliesOff.ReadN(2)))
		partialFrame.Write("lf\r\n")
		require.Equal(t, "1", partialFrame.Read().String())

		require.True(t, other.MustDo("GET", "popped").Nil) // not pipelined: the RPUSH is on another shard and could run first
		require.Equal(t, []string{"1", "1-1"}, runPipeline(other, "RPUSH jobs job", "XADD stream 1-1 a b"))
		require.Equal(t, []string{"[jobs job]", "1"}, harness.FormatReplies(blockedPop.ReadN(2)))
		require.Equal(t, "[[stream [[1-1 [a b]]]]]", blockedRead.Read().String())
		require.Equal(t, []string{"0", "(nil)", "(nil)"}, runPipeline(other, "LLEN jobs", "GET {t}doomed", "GET place"))
		require.Equal(t, []string{"[OK]", "four"}, runPipeline(emptyDatabase, "EXEC", "GET place"))
		require.Equal(t, []string{"three", "1"}, runPipeline(otherDatabase, "GET place", "DBSIZE"))
	})
}
