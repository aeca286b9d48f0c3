// Package pubsub_test holds black-box tests of subscriptions, their counts and keyspace events.
package pubsub_test

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/test/harness"
)

func TestMain(m *testing.M) { harness.Main(m) }

// newStableCluster starts a cluster whose node timeout is too long for a loaded machine to cause a failover.
func newStableCluster(t *testing.T, replicaCount int, args ...string) *harness.Cluster {
	t.Helper()
	return harness.NewCluster(t, localcluster.Options{Replicas: replicaCount, NodeTimeout: time.Minute, MeetDelay: 2 * time.Second, Args: args})
}

// dialAndRun connects to address and runs commands, which are split at spaces and must succeed.
func dialAndRun(t *testing.T, address string, commands ...string) *harness.Conn {
	t.Helper()
	conn := harness.Dial(t, address)
	for _, command := range commands {
		conn.MustDo(strings.Fields(command)...)
	}
	return conn
}

// runCommand splits command at spaces, runs it, and returns the formatted reply.
func runCommand(conn *harness.Conn, command string) string {
	return conn.Do(strings.Fields(command)...).String()
}

func waitForReply(t *testing.T, conn *harness.Conn, command, expected string) {
	t.Helper()
	harness.WaitUntil(t, command+" to return "+expected, func() bool { return runCommand(conn, command) == expected })
}

// drainClusterBus waits until every node has received the messages that the others have published so far.
func drainClusterBus(t *testing.T, cluster *harness.Cluster) {
	t.Helper()
	var subscribers []*harness.Conn
	for _, node := range cluster.Nodes() {
		subscribers = append(subscribers, dialAndRun(t, node.Address(), "SUBSCRIBE barrier"))
	}
	cluster.MustDoOnAllNodes("PUBLISH", "barrier", "")
	for _, subscriber := range subscribers {
		for range cluster.Nodes() {
			subscriber.Read()
		}
		subscriber.Close()
	}
}

// readUntilPong sends PING to a subscriber, and returns the formatted messages before the reply.
func readUntilPong(t *testing.T, subscriber *harness.Conn) (messages []string) {
	t.Helper()
	subscriber.Send("PING")
	for {
		reply := subscriber.Read()
		require.False(t, reply.IsError(), reply.Text)
		if strings.Contains(strings.ToLower(reply.String()), "pong") {
			return messages
		}
		messages = append(messages, reply.String())
	}
}

// requireMessages requires that subscriber receives the formatted messages in expected, in any order, and no others.
func requireMessages(t *testing.T, subscriber *harness.Conn, expected []string, description string) {
	t.Helper()
	var received []string
	harness.WaitUntil(t, "the messages for "+description, func() bool {
		received = append(received, readUntilPong(t, subscriber)...)
		return len(received) >= len(expected)
	})
	require.ElementsMatch(t, expected, slices.Concat(received, readUntilPong(t, subscriber)), description)
}
