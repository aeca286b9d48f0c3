package pubsub_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/test/harness"
)

const gapsMetric = "slotwise_subscription_gaps_total"

func TestSilentConnectionIsRenewedButSlowNodeIsAwaited(t *testing.T) {
	t.Parallel()
	cluster := harness.NewCluster(t, localcluster.Options{
		RoundTripTime: 100 * time.Microsecond, NodeTimeout: time.Minute, Args: []string{"--notify-keyspace-events", "E$"},
	})
	admin, shards := harness.NewAdmin(t), cluster.Shards()
	proxy := cluster.StartProxy("--workers", "1", "--admin", admin.Address)
	key := cluster.KeyOnShard(1, "k")
	first, second := dialAndRun(t, proxy.Address, "SUBSCRIBE news"), dialAndRun(t, proxy.Address, "SUBSCRIBE news")
	sharded, watcher := dialAndRun(t, proxy.Address, "SSUBSCRIBE "+key), dialAndRun(t, proxy.Address, "SUBSCRIBE __keyevent@0__:set")
	firstNode, secondNode := dialAndRun(t, shards[0].Address()), dialAndRun(t, shards[1].Address())

	// A PONG promises that later messages arrive.
	requireDelivery := func() {
		for _, subscriber := range []*harness.Conn{first, second, sharded, watcher} {
			require.Empty(t, readUntilPong(t, subscriber))
		}
		firstNode.MustDo("PUBLISH", "news", "m")
		secondNode.MustDo("SPUBLISH", key, "m")
		secondNode.MustDo("SET", key, "v")
		require.Equal(t, []string{"[message news m]"}, readUntilPong(t, first))
		require.Equal(t, []string{"[message news m]"}, readUntilPong(t, second))
		require.Equal(t, []string{"[smessage " + key + " m]"}, readUntilPong(t, sharded))
		require.Equal(t, "[message __keyevent@0__:set "+key+"]", watcher.Read().String())
	}

	firstNode.MustDo("DEBUG", "SLEEP", "2.2")
	requireDelivery()
	require.Zero(t, admin.ScrapeMetrics()[gapsMetric])

	silencedAt := time.Now()
	shards[0].SilenceConnections()
	shards[1].SilenceConnections()
	requireDelivery()
	require.Less(t, time.Since(silencedAt), 10*time.Second)
	require.EqualValues(t, 2, admin.ScrapeMetrics()[gapsMetric])
	proxy.WaitForLog("subscribers may have missed messages")
}

func TestSubscribersShareConnections(t *testing.T) {
	t.Parallel()
	const subscriberCount = 200
	cluster := newStableCluster(t, 0, "--notify-keyspace-events", "E$")
	proxy := cluster.StartProxy("--workers", "2", "--max-private-connections", fmt.Sprint(subscriberCount+10), "--max-subscriber-output", "1MiB")
	client := proxy.Dial()

	t.Run("keyspace events", func(t *testing.T) {
		var subscribers []*harness.Conn
		for range subscriberCount {
			subscribers = append(subscribers, dialAndRun(t, proxy.Address, "SUBSCRIBE __keyevent@0__:set"))
		}
		for range 2 { // the second time without the subscribers that came first
			require.EqualValues(t, len(subscribers), client.MustDo("PUBLISH", "__keyevent@0__:set", "published").Int)
			for _, subscriber := range subscribers {
				require.Equal(t, "[message __keyevent@0__:set published]", subscriber.Read().String())
			}
			for shard := range 3 {
				key := cluster.KeyOnShard(shard, "k")
				client.MustDo("SET", key, "v")
				for _, subscriber := range subscribers {
					require.Equal(t, "[message __keyevent@0__:set "+key+"]", subscriber.Read().String())
				}
			}
			for _, subscriber := range subscribers[:subscriberCount/2] {
				subscriber.MustDo("UNSUBSCRIBE")
			}
			subscribers = subscribers[subscriberCount/2:]
		}
	})

	// For some of these counts, PUBSUB NUMSUB is wrong on Valkey 9.1.
	t.Run("counts in a transaction", func(t *testing.T) {
		key := cluster.KeyOnShard(1, "k")
		for count := 1; count <= 64; count++ {
			dialAndRun(t, proxy.Address, "SUBSCRIBE counted")
			replies := client.Pipeline([]string{"MULTI"}, []string{"SET", key, "v"}, []string{"PUBLISH", "counted", "m"}, []string{"EXEC"})
			require.Equal(t, fmt.Sprintf("[OK %d]", count), replies[3].String())
		}
	})

	t.Run("a subscriber that does not read", func(t *testing.T) {
		var readers []*harness.Conn
		for range 2 { // on each worker
			dialAndRun(t, proxy.Address, "SUBSCRIBE large")
		}
		for range 2 {
			readers = append(readers, dialAndRun(t, proxy.Address, "SUBSCRIBE large"))
		}
		payload := strings.Repeat("x", 256<<10)
		harness.WaitUntil(t, "the subscribers that do not read to be closed", func() bool {
			count := client.MustDo("PUBLISH", "large", payload).Int
			for _, reader := range readers {
				require.Len(t, reader.Read().Elements[2].Text, len(payload))
			}
			return count == int64(len(readers))
		})
	})

	t.Run("a user who may not unsubscribe", func(t *testing.T) {
		cluster.MustDoOnAllNodes(strings.Fields("ACL SETUSER listener on >secret +subscribe +ping &kept &left &revoked")...)
		subscribe := func(channel string) (conns []*harness.Conn) {
			for range 2 {
				conns = append(conns, dialAndRun(t, proxy.Address, "AUTH listener secret", "SUBSCRIBE "+channel))
			}
			return conns
		}
		kept, left, revoked := subscribe("kept"), subscribe("left"), subscribe("revoked")
		requireKept := func() {
			for _, conn := range kept {
				require.Empty(t, readUntilPong(t, conn))
			}
			require.Equal(t, "2", runCommand(client, "PUBLISH kept m"))
			for _, conn := range kept {
				require.Equal(t, []string{"[message kept m]"}, readUntilPong(t, conn))
			}
		}
		for _, conn := range left {
			conn.Close()
		}
		waitForReply(t, client, "PUBSUB NUMSUB left", "[left 0]")
		requireKept()

		cluster.MustDoOnAllNodes(strings.Fields("ACL SETUSER listener resetchannels &kept")...)
		for _, conn := range revoked {
			conn.RequireClosed()
		}
		requireKept()
	})
}
