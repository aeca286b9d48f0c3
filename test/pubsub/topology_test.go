package pubsub_test

import (
	"context"
	"fmt"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/slotwise/slotwise/proxy/pubsub"
	"github.com/slotwise/slotwise/test/harness"
)

// numberedStream is a command that a client repeats with rising numbers, and a subscription that receives them.
type numberedStream struct{ commandFormat, subscription string }

// checkStreams runs change while streams are published through the first proxy. The subscribers on both proxies must receive
// every number once and in order, and the publishers must get no error. It returns once the previous nodes have no subscribers.
func checkStreams(t *testing.T, cluster *harness.Cluster, proxies []*harness.Proxy, streams []numberedStream, change func()) {
	const pipelineDepth = 4
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	var publishers errgroup.Group
	subscribers, sentCounts := make([][]*harness.Conn, len(streams)), make([]int, len(streams))
	for i, stream := range streams {
		for _, proxy := range proxies {
			subscribers[i] = append(subscribers[i], dialAndRun(t, proxy.Address, stream.subscription))
		}
		conn := dialAndRun(t, proxies[0].Address)
		publishers.Go(func() error {
			for ticker := time.Tick(2 * time.Millisecond); ctx.Err() == nil; <-ticker {
				var commands [][]string
				for range pipelineDepth {
					commands = append(commands, strings.Fields(fmt.Sprintf(stream.commandFormat, sentCounts[i])))
					sentCounts[i]++
				}
				err := conn.TryWrite(harness.EncodePipeline(commands...))
				for range pipelineDepth {
					if reply, readErr := conn.TryRead(); err != nil || readErr != nil || reply.IsError() {
						return fmt.Errorf("%s: reply %s, errors %w and %w", stream.commandFormat, reply, err, readErr)
					}
				}
			}
			return nil
		})
	}
	for i := range streams { // the first message shows that the publisher runs
		for _, subscriber := range subscribers[i] {
			require.Equal(t, 0, parseNumber(t, subscriber.Read()))
		}
	}
	change()
	for _, node := range cluster.Nodes() {
		expected := map[bool]string{true: "[news 2]", false: "[news 0]"}[node == cluster.Shards()[0]]
		waitForReply(t, dialAndRun(t, node.Address()), "PUBSUB NUMSUB news", expected)
	}
	stop()
	require.NoError(t, publishers.Wait())

	for i, stream := range streams {
		for proxyIndex, subscriber := range subscribers[i] {
			var discontinuities []string
			for previous := 0; previous != sentCounts[i]-1; {
				number := parseNumber(t, subscriber.Read())
				isReportedGap := number > previous && strings.HasPrefix(stream.subscription, "SSUBSCRIBE") && proxies[proxyIndex].HasFollowedShardChannelLate()
				if number != previous+1 && !isReportedGap {
					discontinuities = append(discontinuities, fmt.Sprint(number, " after ", previous))
				}
				previous = number
			}
			assert.Empty(t, discontinuities, "%s on proxy %d, %d sent", stream.subscription, proxyIndex, sentCounts[i])
			require.Empty(t, readUntilPong(t, subscriber))
		}
	}
}

// parseNumber returns the number that ends the payload of message.
func parseNumber(t *testing.T, message harness.Reply) int {
	payload := message.Elements[len(message.Elements)-1].Text
	number, err := strconv.Atoi(payload[strings.LastIndexByte(payload, ':')+1:])
	require.NoError(t, err, message)
	return number
}

func TestNumberedMessagesSurvivePlannedChanges(t *testing.T) {
	t.Parallel()
	cluster := newStableCluster(t, 1, "--notify-keyspace-events", "E$")
	proxies := []*harness.Proxy{cluster.StartProxy(), cluster.StartProxy()}
	name := harness.KeyInSlot(0, "")
	streams := []numberedStream{
		{"PUBLISH news %d", "SUBSCRIBE news"}, {"PUBLISH topic %d", "PSUBSCRIBE to*"},
		{"SPUBLISH " + name + " %d", "SSUBSCRIBE " + name}, {"SET " + name + ":%d v", "SUBSCRIBE __keyevent@0__:set"},
	}
	t.Run("failover", func(t *testing.T) {
		defer startResubscribing(t, proxies[1].Address, "topic")()
		checkStreams(t, cluster, proxies, streams, func() {
			_, err := cluster.Failover(t.Context(), cluster.PrimaryOf(name))
			require.NoError(t, err)
		})
	})
	// During a classic migration, new keys are written on both nodes, so their events have no common order.
	t.Run("slot migration", func(t *testing.T) {
		checkStreams(t, cluster, proxies, streams[:3], func() { require.NoError(t, cluster.MigrateSlot(t.Context(), 0, cluster.OtherPrimary(name))) })
	})
	if cluster.SupportsAtomicMigration() {
		t.Run("atomic slot migration", func(t *testing.T) {
			dialAndRun(t, proxies[0].Address, "FLUSHALL")
			checkStreams(t, cluster, proxies, streams, func() {
				require.NoError(t, cluster.MigrateSlotAtomically(t.Context(), 0, cluster.OtherPrimary(name)))
			})
		})
	}
}

func TestLateShardSubscriptionIsReportedAsGap(t *testing.T) {
	t.Parallel()
	cluster := newStableCluster(t, 0)
	publisher, delayed := cluster.StartProxy().Dial(), cluster.StartProxy()
	subscriber := dialAndRun(t, delayed.Address, "SSUBSCRIBE orders")
	require.Equal(t, "1", runCommand(publisher, "SPUBLISH orders first"))
	require.Len(t, readUntilPong(t, subscriber), 1)

	delayed.Signal(syscall.SIGSTOP)
	stoppedAt := time.Now()
	require.NoError(t, cluster.MigrateSlot(t.Context(), harness.SlotOf("orders"), cluster.OtherPrimary("orders")))
	require.Equal(t, "0", runCommand(publisher, "SPUBLISH orders lost"))
	require.GreaterOrEqual(t, time.Since(stoppedAt), pubsub.PublishDelay)
	delayed.Signal(syscall.SIGCONT)
	harness.WaitUntil(t, "the gap to be reported", delayed.HasFollowedShardChannelLate)
	waitForReply(t, publisher, "SPUBLISH orders last", "1")
}

func TestSlotMigrationGeneratesNoEvents(t *testing.T) {
	t.Parallel()
	cluster := newStableCluster(t, 0, "--notify-keyspace-events", "KEgn")
	proxy := cluster.StartProxy("--workers", "2")
	client := proxy.Dial()
	for i := range 300 {
		client.MustDo("SET", fmt.Sprint("{m}", i), "v")
	}
	dump := client.MustDo("DUMP", "{m}0").Text
	expectedBySubscription := map[string][]string{
		"SUBSCRIBE __keyevent@0__:del":     {"{m}1", "{m}2", "{m}3"},
		"SUBSCRIBE __keyevent@0__:restore": {"{m}restored"},
		"SUBSCRIBE __keyevent@0__:new":     {"{m}restored"},
		"PSUBSCRIBE __keyspace@0__:*":      {"del", "del", "del", "new", "restore"},
	}
	subscribers := map[string]*harness.Conn{}
	for subscription := range expectedBySubscription {
		subscribers[subscription] = dialAndRun(t, proxy.Address, subscription)
	}

	migration, err := cluster.BeginSlotMigration(t.Context(), harness.SlotOf("{m}"), cluster.OtherPrimary("{m}"))
	require.NoError(t, err)
	require.NoError(t, migration.MigrateKeys(t.Context(), "{m}1", "{m}3"))
	client.MustDo("DEL", "{m}1") // on the importing node
	client.MustDo("DEL", "{m}2") // on the owner
	client.MustDo("RESTORE", "{m}restored", "0", dump)
	for range 50 {
		_, err = migration.MigrateBatch(t.Context(), 1)
		require.NoError(t, err)
	}
	require.NoError(t, migration.Finish(t.Context()))
	client.MustDo("DEL", "{m}3")

	for subscription, expected := range expectedBySubscription {
		var payloads []string
		for _, message := range subscribers[subscription].ReadN(len(expected)) {
			payloads = append(payloads, message.Elements[len(message.Elements)-1].Text)
		}
		require.ElementsMatch(t, expected, payloads, subscription)
		require.Empty(t, readUntilPong(t, subscribers[subscription]), subscription)
	}
}
