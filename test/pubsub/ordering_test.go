package pubsub_test

import (
	"context"
	"fmt"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/slotwise/slotwise/test/harness"
)

// numberedPublisher publishes rising numbers on one channel.
type numberedPublisher struct {
	// finishedCount counts the numbers whose PUBLISH has been answered.
	finishedCount atomic.Int64
	// receiverCounts has the replies, by number. It can be read after stop.
	receiverCounts []int64
	stop           func()
}

func startPublisher(t *testing.T, address, channel string) *numberedPublisher {
	const pipelineDepth = 8
	ctx, cancel := context.WithCancel(t.Context())
	p, conn := &numberedPublisher{}, harness.Dial(t, address)
	var group errgroup.Group
	group.Go(func() error {
		for ctx.Err() == nil {
			var commands [][]string
			for i := range pipelineDepth {
				commands = append(commands, []string{"PUBLISH", channel, strconv.Itoa(len(p.receiverCounts) + i)})
			}
			if err := conn.TryWrite(harness.EncodePipeline(commands...)); err != nil {
				return err
			}
			for range pipelineDepth {
				reply, err := conn.TryRead()
				if err != nil || reply.IsError() {
					return fmt.Errorf("PUBLISH: reply %s, error %w", reply, err)
				}
				p.receiverCounts = append(p.receiverCounts, reply.Int)
				p.finishedCount.Add(1)
			}
		}
		return nil
	})
	p.stop = func() {
		cancel()
		require.NoError(t, group.Wait())
	}
	return p
}

// readUntilConfirmation sends a subscription command, and returns the messages before its confirmation.
func readUntilConfirmation(conn *harness.Conn, command, name string) (messages []harness.Reply) {
	conn.Send(command, name)
	for reply := conn.Read(); reply.Elements[0].Text != command; reply = conn.Read() {
		messages = append(messages, reply)
	}
	return messages
}

// startResubscribing subscribes to a channel of numbered messages and unsubscribes, repeatedly, until stop is called.
// The numbers in each subscription must be consecutive.
func startResubscribing(t *testing.T, address, channel string) (stop func()) {
	ctx, cancel := context.WithCancel(t.Context())
	conn := harness.Dial(t, address)
	var group errgroup.Group
	group.Go(func() error {
		for ticker := time.Tick(5 * time.Millisecond); ctx.Err() == nil; {
			if _, err := conn.TryDo("SUBSCRIBE", channel); err != nil {
				return err
			}
			<-ticker
			reply, err := conn.TryDo("UNSUBSCRIBE", channel)
			for previous := -1; err == nil && len(reply.Elements) == 3 && reply.Elements[0].Text == "message"; reply, err = conn.TryRead() {
				number, _ := strconv.Atoi(reply.Elements[2].Text)
				if previous >= 0 && number != previous+1 {
					return fmt.Errorf("message %d follows %d", number, previous)
				}
				previous = number
			}
			if err != nil {
				return err
			}
		}
		return nil
	})
	return func() {
		cancel()
		require.NoError(t, group.Wait())
	}
}

func TestSubscribersOnSharedConnections(t *testing.T) {
	t.Parallel()
	const roundCount = 100
	cluster := newStableCluster(t, 0, "--notify-keyspace-events", "KEg$")
	proxy, otherProxy := cluster.StartProxy("--workers", "1"), cluster.StartProxy()

	for _, subscriberCount := range []int{1, 2} {
		t.Run(fmt.Sprint("every counted message arrives at subscribers: ", subscriberCount), func(t *testing.T) {
			channel := fmt.Sprint("counted", subscriberCount)
			if subscriberCount > 1 {
				dialAndRun(t, proxy.Address, "SUBSCRIBE "+channel)
			}
			publisher, subscriber, isReceived := startPublisher(t, otherProxy.Address, channel), proxy.Dial(), map[int]bool{}
			for range roundCount {
				require.Empty(t, readUntilConfirmation(subscriber, "subscribe", channel))
				for _, message := range readUntilConfirmation(subscriber, "unsubscribe", channel) {
					isReceived[parseNumber(t, message)] = true
				}
			}
			publisher.stop()
			for number, count := range publisher.receiverCounts {
				require.True(t, isReceived[number] || count < int64(subscriberCount), "message %d was counted but not delivered", number)
			}
		})
	}

	t.Run("a subscriber that replaces another gets no gap and no earlier message", func(t *testing.T) {
		publisher := startPublisher(t, otherProxy.Address, "replaced")
		defer publisher.stop()
		previous := dialAndRun(t, proxy.Address, "SUBSCRIBE replaced")
		for range roundCount {
			subscriber := dialAndRun(t, proxy.Address, "PING")
			finishedCount := int(publisher.finishedCount.Load())
			previous.Close()
			subscriber.MustDo("SUBSCRIBE", "replaced")
			first := parseNumber(t, subscriber.Read())
			require.GreaterOrEqual(t, first, finishedCount)
			for i, message := range subscriber.ReadN(20) {
				require.Equal(t, first+1+i, parseNumber(t, message))
			}
			previous = subscriber
		}
	})

	t.Run("a confirmation separates the messages of overlapping subscriptions", func(t *testing.T) {
		subscriber := dialAndRun(t, proxy.Address, "PSUBSCRIBE overlap*")
		publisher := startPublisher(t, otherProxy.Address, "overlapping")
		defer publisher.stop()
		for range roundCount {
			for _, message := range readUntilConfirmation(subscriber, "subscribe", "overlapping") {
				require.Equal(t, "pmessage", message.Elements[0].Text)
			}
			require.Equal(t, "message", subscriber.Read().Elements[0].Text)
			require.Equal(t, "pmessage", subscriber.Read().Elements[0].Text)
			for i, message := range readUntilConfirmation(subscriber, "unsubscribe", "overlapping") {
				require.Equal(t, []string{"message", "pmessage"}[i%2], message.Elements[0].Text)
			}
		}
	})

	t.Run("a delayed event precedes later replies", func(t *testing.T) {
		const channel = "__keyevent@0__:del"
		client := otherProxy.Dial()
		for i := range 6 {
			key := cluster.KeyOnShard(i%3, "k")
			subscriber := dialAndRun(t, proxy.Address, fmt.Sprint("HELLO ", 2+i%2), "SUBSCRIBE "+channel)
			client.Pipeline([]string{"SET", key, "v"}, []string{"DEL", key})
			require.Len(t, readUntilPong(t, subscriber), 1)
			client.Pipeline([]string{"SET", key, "v"}, []string{"DEL", key})
			require.Len(t, readUntilConfirmation(subscriber, "unsubscribe", channel), 1)
		}
	})

	t.Run("denied subscriptions do not close an established subscriber", func(t *testing.T) {
		admin := dialAndRun(t, proxy.Address, "ACL SETUSER listener on >secret &* +@all")
		established := dialAndRun(t, proxy.Address, "AUTH listener secret", "SUBSCRIBE revoked")
		admin.MustDo("ACL", "SETUSER", "listener", "-subscribe")
		conns := make([]*harness.Conn, 8)
		for i := range conns {
			conns[i] = dialAndRun(t, proxy.Address, "AUTH listener secret")
		}
		for range 3 {
			for _, conn := range conns {
				conn.Send("SUBSCRIBE", "revoked")
			}
			for _, conn := range conns {
				require.Contains(t, conn.Read().Text, "NOPERM")
			}
		}
		admin.MustDo("PUBLISH", "revoked", "1")
		require.Len(t, readUntilPong(t, established), 1)
	})

	t.Run("a namespace's events need a name with its prefix", func(t *testing.T) {
		inNamespace := cluster.StartProxy("--namespace", "shop").Dial()
		inNamespace.MustDo("SET", "cart", "v")
		plain := cluster.StartProxy()
		everything := dialAndRun(t, plain.Address, "PSUBSCRIBE __key*__:*")
		harness.WaitUntil(t, "the proxy to read the record of namespaces", func() bool {
			inNamespace.MustDo("SET", "cart", "v")
			return len(readUntilPong(t, everything)) == 0
		})
		expectedCounts := map[string]int{
			"SUBSCRIBE __keyevent@0__:set": 1, "PSUBSCRIBE __keyspace@0__:{sho*": 1, "PSUBSCRIBE *": 2,
			"SUBSCRIBE __keyspace@0__:{shop}cart": 1, "PSUBSCRIBE __keyspace@*__:{shop}*": 1,
		}
		subscribers := map[string]*harness.Conn{}
		for subscription := range expectedCounts {
			subscribers[subscription] = dialAndRun(t, plain.Address, subscription)
		}
		inNamespace.MustDo("SET", "cart", "v")
		plain.Dial().MustDo("SET", "{shoe}size", "v")
		for subscription, expected := range expectedCounts {
			require.Len(t, readUntilPong(t, subscribers[subscription]), expected, subscription)
		}
	})
}
