package databases

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/test/harness"
)

// collectEvents subscribes on a connection from dial for each of subscriptions, writes keys in several databases over another, and
// returns the messages that each has received. The keys share a slot, so their events have one order.
func collectEvents(dial func() *harness.Conn, writer *harness.Conn, subscriptions []string) map[string][]string {
	subscribers := map[string]*harness.Conn{}
	for _, subscription := range subscriptions {
		subscribers[subscription] = dial()
		mustRunCommands(subscribers[subscription], subscription)
		mustRunCommands(subscribers[subscription], "PSUBSCRIBE __keyspace@0__:job:{1}:en[d]")
	}
	mustRunCommands(writer,
		"SELECT 1", "SET job:{1}:a 1", "LPUSH job:{1}:b 1", "DEL job:{1}:a", "SELECT 0", "SET job:{1}:a 1", "DEL job:{1}:a",
		"SELECT 12", "SET job:{1}:a 1", "SELECT 0", "SADD job:{1}:end 1",
	)
	messages := map[string][]string{}
	for subscription, conn := range subscribers {
		for message := conn.Read(); message.Elements[1].Text != "__keyspace@0__:job:{1}:en[d]"; message = conn.Read() {
			if message.Elements[len(message.Elements)-1].Text != "sadd" && message.Elements[len(message.Elements)-1].Text != "job:{1}:end" {
				messages[subscription] = append(messages[subscription], message.String())
			}
		}
	}
	return messages
}

func TestKeyspaceEventsMatchAStandaloneServer(t *testing.T) {
	subscriptions := []string{
		"SUBSCRIBE __keyspace@0__:job:{1}:a", "SUBSCRIBE __keyspace@1__:job:{1}:a", "SUBSCRIBE __keyevent@0__:set", "SUBSCRIBE __keyevent@1__:del",
		"PSUBSCRIBE __keyspace@0__:*", "PSUBSCRIBE __keyspace@1__:*", "PSUBSCRIBE __keyspace@*__:job:{1}:a", "PSUBSCRIBE __keyspace@1?__:job*",
		"PSUBSCRIBE __keyevent@*__:set", "PSUBSCRIBE __keyevent@12__:*", "PSUBSCRIBE __key*@1__:*", "PSUBSCRIBE __key*__:*", "PSUBSCRIBE *:a",
	}
	standalone := harness.NewStandalone(t, localcluster.Options{Args: []string{"--notify-keyspace-events", "KEA"}})
	dialStandalone := func() *harness.Conn { return harness.Dial(t, standalone.Address()) }
	expected := collectEvents(dialStandalone, dialStandalone(), subscriptions)
	require.Len(t, expected, len(subscriptions))
	for _, name := range []string{"plain", "key rules"} {
		t.Run(name, func(t *testing.T) {
			cluster := harness.AcquireSharedCluster(t)
			cluster.MustDoOnAllNodes("CONFIG", "SET", "notify-keyspace-events", "KEA")
			defer cluster.MustDoOnAllNodes("CONFIG", "SET", "notify-keyspace-events", "")
			var flags []string
			if name != "plain" {
				flags = cluster.RegisterKeyRules("{job}:*")
			}
			// The subscribers' proxy does not know of any emulated database when they subscribe.
			actual := collectEvents(cluster.StartProxy(flags...).Dial, cluster.StartProxy(flags...).Dial(), subscriptions)
			require.Equal(t, expected, actual)
		})
	}
}
