package standalone_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/test/harness"
)

func TestPubSubMatchesStandaloneServer(t *testing.T) {
	cluster := harness.AcquireSharedCluster(t)
	proxy, server := cluster.StartProxy(), harness.NewStandalone(t, localcluster.Options{})
	recordTranscript := func(t *testing.T, address, protocol string) (frames []string) {
		subscriber, publisher := harness.Dial(t, address), harness.Dial(t, address)
		subscriber.MustDo("HELLO", protocol)
		for _, step := range []struct {
			conn       *harness.Conn
			command    string
			frameCount int
		}{
			{subscriber, "UNSUBSCRIBE", 1}, {subscriber, "SUBSCRIBE a b a", 3}, {subscriber, "PSUBSCRIBE c*", 1},
			{subscriber, "SSUBSCRIBE a b", 2}, {subscriber, "PING", 1}, {subscriber, "PING x", 1}, {subscriber, "GET a", 1},
			{publisher, "PUBLISH a 1", 1}, {publisher, "PUBLISH cat 2", 1}, {publisher, "SPUBLISH a 3", 1},
			{publisher, "SPUBLISH b 4", 1}, {publisher, "PUBLISH none 5", 0}, {publisher, "PUBSUB NUMSUB a none b", 0},
			{publisher, "PUBSUB NUMPAT", 0}, {publisher, "PUBSUB CHANNELS a*", 0},
			{publisher, "PUBSUB SHARDNUMSUB a none b", 0}, {publisher, "PUBSUB SHARDCHANNELS b*", 0},
			{subscriber, "UNSUBSCRIBE a none", 2}, {publisher, "PUBLISH a 6", 0}, {subscriber, "SUNSUBSCRIBE b a", 2},
			{subscriber, "PUNSUBSCRIBE", 1}, {subscriber, "UNSUBSCRIBE", 1}, {subscriber, "GET a", 1},
			{subscriber, "SUBSCRIBE last", 1}, {subscriber, "RESET", 1}, {subscriber, "PING", 1},
		} {
			if step.conn.Write(encodeCommands(step.command)); step.conn == publisher {
				frames = append(frames, step.command+": "+publisher.Read().Raw)
			}
			for _, reply := range subscriber.ReadN(step.frameCount) {
				frames = append(frames, step.command+": "+reply.Raw)
			}
		}
		return frames
	}
	forEachProtocol(t, func(t *testing.T, protocol string) {
		require.Equal(t, recordTranscript(t, server.Address(), protocol), recordTranscript(t, proxy.Address, protocol))
	})
}

func TestSubscriptionsOnTwoProxiesSurviveTopologyChanges(t *testing.T) {
	t.Parallel()
	cluster := newStableCluster(t, 1, "--notify-keyspace-events", "E$")
	var subscribers, publishers, watchers []*harness.Conn
	for _, protocol := range []string{"2", "3"} {
		proxy := cluster.StartProxy()
		subscriber, watcher := dialWithProtocol(proxy, protocol), dialWithProtocol(proxy, protocol)
		runPipeline(subscriber, "SUBSCRIBE news", "PSUBSCRIBE n*", "SSUBSCRIBE b")
		watcher.MustDo("SUBSCRIBE", "__keyevent@0__:set")
		subscribers, watchers, publishers = append(subscribers, subscriber), append(watchers, watcher), append(publishers, proxy.Dial())
	}

	requireDelivery := func(event string) {
		t.Helper()
		for _, node := range cluster.Nodes() {
			if !node.Running() {
				continue
			}
			expectedCount := func(isSubscribed bool) string { return map[bool]string{true: "2", false: "0"}[isSubscribed] }
			direct := harness.Dial(t, node.Address())
			waitForReply(t, direct, "PUBSUB NUMSUB news __keyevent@0__:set", fmt.Sprintf("[news %s __keyevent@0__:set %s]",
				expectedCount(node == cluster.Shards()[0]), expectedCount(getNodeInfo(t, node, "replication")["role"] == "master")))
			waitForReply(t, direct, "PUBSUB SHARDNUMSUB b", "[b "+expectedCount(node == cluster.PrimaryOf("b"))+"]")
		}
		for _, publisher := range publishers {
			waitForReply(t, publisher, "PUBSUB NUMSUB news", "[news 2]")
			require.Equal(t, []string{"[b 2]", "4"}, runPipeline(publisher, "PUBSUB SHARDNUMSUB b", "PUBLISH news "+event), event)
			for _, subscriber := range subscribers {
				require.Equal(t, []string{"[message news " + event + "]", "[pmessage n* news " + event + "]"}, harness.FormatReplies(subscriber.ReadN(2)))
			}
			require.Equal(t, "2", runCommand(publisher, "SPUBLISH b "+event))
			for _, subscriber := range subscribers {
				require.Equal(t, "[smessage b "+event+"]", subscriber.Read().String())
			}
		}
		for _, key := range []string{"a", "b", "c"} {
			publishers[0].MustDo("SET", key, event)
			for _, watcher := range watchers {
				require.Equal(t, "[message __keyevent@0__:set "+key+"]", watcher.Read().String(), event)
			}
		}
		watchers[0].RequireNoReply(noReplyPeriod)
	}

	requireDelivery("start")
	runFailover(t, cluster, cluster.Shards()[0])
	requireDelivery("failover")
	migrateSlotOfKey(t, cluster, "b")
	requireDelivery("move")
	migrateSlotOfKey(t, cluster, harness.KeyInSlot(0, ""))
	requireDelivery("first-slot")
	for _, node := range cluster.Shards() {
		require.NoError(t, node.Client().ClientKillByFilter(t.Context(), "TYPE", "pubsub").Err())
	}
	requireDelivery("disconnection")
}

func TestKeyspaceEventsAreNotRepeatedDuringFailover(t *testing.T) {
	t.Parallel()
	cluster := newStableCluster(t, 1, "--notify-keyspace-events", "E$")
	proxy := cluster.StartProxy()
	watcher, writer := proxy.Dial(), proxy.Dial()
	watcher.MustDo("PSUBSCRIBE", "*")
	primary, done := cluster.PrimaryOf("b"), make(chan error, 1)
	go func() {
		_, err := cluster.Failover(t.Context(), primary)
		done <- err
	}()
	oldPrimary := harness.Dial(t, primary.Address())
	for n := 0; len(done) == 0 || runCommand(oldPrimary, "PUBSUB NUMPAT") != "0"; n++ {
		var batch []string
		for i := range 20 {
			batch = append(batch, fmt.Sprintf("SET {b}%d:%d v", n, i))
		}
		runPipeline(writer, batch...)
	}
	require.NoError(t, <-done)
	writer.MustDo("SET", "{b}last", "v")

	seen := map[string]bool{}
	for !seen["{b}last"] {
		key := watcher.Read().Elements[3].Text
		require.False(t, seen[key], "the event for %s was delivered twice", key)
		require.True(t, strings.HasPrefix(key, "{b}"), key)
		seen[key] = true
	}
}
