package chaos

import (
	"context"
	"fmt"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/slotwise/slotwise/test/harness"
)

// publishInterval keeps the load within what two cores can serve.
const publishInterval = 5 * time.Millisecond

// messageStream is a client that sends numbered messages through one proxy, and a subscriber on each proxy.
type messageStream struct {
	subscription []string
	// makeCommands returns the commands that send the message with the given number, which ends its payload.
	makeCommands func(number string) [][]string
	// isEvents: the messages are keyspace events, which can be lost even in a planned change.
	isEvents bool

	// isAcknowledged has an element for each number, which is false if its commands got an error.
	isAcknowledged []bool
	sentCount      atomic.Int64
	subscribers    []*harness.Conn
}

// newMessageStreams returns a stream for each kind of subscription. The shard channel and the events are in the slot of keys.hot[0].
func (s *suite) newMessageStreams(keys keyspace) []*messageStream {
	shardChannel := harness.KeyInSlot(s.getStoredSlot(keys.hot[0]), "messages")
	publishWith := func(command, channel string) func(string) [][]string {
		return func(number string) [][]string { return [][]string{{command, channel, number}} }
	}
	return []*messageStream{
		{subscription: []string{"SUBSCRIBE", "channel"}, makeCommands: publishWith("PUBLISH", "channel")},
		{subscription: []string{"PSUBSCRIBE", "pattern:*"}, makeCommands: publishWith("PUBLISH", "pattern:channel")},
		{subscription: []string{"SSUBSCRIBE", shardChannel}, makeCommands: publishWith("SPUBLISH", shardChannel)},
		// A demoted primary replays the writes that precede the subscription on its successor, unless it needs a full synchronization.
		{subscription: []string{"SUBSCRIBE", "__keyevent@0__:append"}, isEvents: true, makeCommands: func(number string) [][]string {
			key := keys.hot[0] + ":event:" + number // no other client sees it
			return [][]string{{"MULTI"}, {"APPEND", key, "v"}, {"DEL", key}, {"EXEC"}}
		}},
	}
}

// startSubscribers sends numbered messages in group until ctx is canceled. The result must be called after that. It fails
// the test if a subscriber has received a message twice or out of order, or has missed one without a crash.
func (s *suite) startSubscribers(ctx context.Context, group *errgroup.Group, keys keyspace) (checkSubscribers func()) {
	s.cluster.MustDoOnAllNodes("CONFIG", "SET", "notify-keyspace-events", "E$")
	streams := s.newMessageStreams(keys)
	for i, stream := range streams {
		for _, proxy := range s.proxies {
			subscriber := proxy.Dial()
			subscriber.MustDo(stream.subscription...)
			stream.subscribers = append(stream.subscribers, subscriber)
		}
		publisher := s.proxies[i%len(s.proxies)].Dial()
		publisher.Timeout = 2 * harness.Timeout // longer than the proxy's --wait-timeout
		group.Go(func() error {
			defer publisher.Close()
			return stream.publishUntilCanceled(ctx, publisher)
		})
	}
	for _, stream := range streams {
		harness.WaitUntil(s.t, "a first message", func() bool { return ctx.Err() != nil || stream.sentCount.Load() > 0 })
	}
	return func() {
		s.cluster.MustDoOnAllNodes("CONFIG", "SET", "notify-keyspace-events", "E$") // a restart has reset it
		for _, stream := range streams {
			s.checkStream(stream)
		}
	}
}

func (m *messageStream) publishUntilCanceled(ctx context.Context, publisher *harness.Conn) error {
	for ; ctx.Err() == nil; sleepContext(ctx, publishInterval) {
		if err := m.publishNext(publisher); err != nil {
			return fmt.Errorf("publisher for %s: %w", m.subscription, err)
		}
	}
	return nil
}

func (m *messageStream) publishNext(publisher *harness.Conn) error {
	commands := m.makeCommands(strconv.Itoa(len(m.isAcknowledged)))
	replies, err := make([]harness.Reply, len(commands)), publisher.TryWrite(harness.EncodePipeline(commands...))
	for i := 0; i < len(replies) && err == nil; i++ {
		replies[i], err = publisher.TryRead()
	}
	m.isAcknowledged = append(m.isAcknowledged, extractError(replies) == "")
	m.sentCount.Add(1)
	return err
}

// checkStream sends a last message, which every subscriber must receive, and checks those before it.
func (s *suite) checkStream(stream *messageStream) {
	publisher, backlogs := s.proxies[0].Dial(), make([][]harness.Reply, len(stream.subscribers))
	defer publisher.Close()
	for i, subscriber := range stream.subscribers { // PONG means that the subscription is in place
		for reply := subscriber.MustDo("PING"); reply.Elements[0].Text != "pong"; reply = subscriber.Read() {
			backlogs[i] = append(backlogs[i], reply)
			require.False(s.t, reply.IsError(), reply.Text)
		}
	}
	require.NoError(s.t, stream.publishNext(publisher))
	lastNumber := len(stream.isAcknowledged) - 1
	require.True(s.t, stream.isAcknowledged[lastNumber])

	for i, subscriber := range stream.subscribers {
		description := fmt.Sprintf("%s on proxy %d", stream.subscription, i)
		isReceived, previous := make([]bool, lastNumber+1), -1
		for messages := backlogs[i]; !isReceived[lastNumber]; messages = messages[1:] {
			if len(messages) == 0 {
				messages = []harness.Reply{subscriber.Read()}
			}
			payload := messages[0].Elements[len(messages[0].Elements)-1].Text
			number, err := strconv.Atoi(payload[strings.LastIndexByte(payload, ':')+1:])
			require.NoError(s.t, err, description)
			require.False(s.t, isReceived[number], "%s received %d twice", description, number)
			if isReceived[number] = true; stream.isAcknowledged[number] { // a command with an unknown outcome can run late
				require.Greater(s.t, number, previous, description)
				previous = number
			}
		}
		subscriber.Close()

		var lost []int
		for number, isAcknowledged := range stream.isAcknowledged {
			require.True(s.t, isAcknowledged || s.injectsCrashes, "message %d for %s got an error", number, description)
			if isAcknowledged && !isReceived[number] {
				lost = append(lost, number)
			}
		}
		if len(lost) > 0 {
			s.t.Logf("%s lost %d of %d messages", description, len(lost), lastNumber+1)
			isReportedGap := stream.subscription[0] == "SSUBSCRIBE" && s.proxies[i].HasFollowedShardChannelLate()
			require.True(s.t, s.injectsCrashes || stream.isEvents || isReportedGap, "%s lost %v", description, lost)
		}
	}
}
