package nodestate

import (
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/test/harness"
)

// connectionLoad is a number of clients that are blocked on one list, and as many subscribers on the same shard.
type connectionLoad struct {
	t                      *testing.T
	cluster                *harness.Cluster
	producer               *harness.Conn
	consumers, subscribers []*harness.Conn
	key                    string
}

func startConnectionLoad(t *testing.T, cluster *harness.Cluster, proxy *harness.Proxy, clientCount int) *connectionLoad {
	load := &connectionLoad{t: t, cluster: cluster, producer: proxy.Dial(), key: cluster.KeyOnShard(0, "jobs")}
	for range clientCount {
		consumer, subscriber := proxy.Dial(), proxy.Dial()
		consumer.Send("BLPOP", load.key, "0")
		subscriber.Send("SUBSCRIBE", "news")
		load.consumers, load.subscribers = append(load.consumers, consumer), append(load.subscribers, subscriber)
	}
	for _, subscriber := range load.subscribers {
		require.Equal(t, []string{"subscribe", "news", "1"}, subscriber.Read().Strings())
	}
	waitForBlockedClients(t, cluster.PrimaryOf(load.key), clientCount)
	return load
}

// requireAllServed pushes an element for each consumer: up to half of them while change runs, and the rest afterwards.
// It requires that each consumer pops exactly one, and that each subscriber then receives message.
func (l *connectionLoad) requireAllServed(message string, change func() error) {
	changeResult := make(chan error, 1)
	go func() { changeResult <- change() }()
	push, unpopped := []string{"RPUSH", l.key}, map[string]bool{}
	for i := range l.consumers {
		element := strconv.Itoa(i)
		if unpopped[element] = true; i < len(l.consumers)/2 && len(changeResult) == 0 {
			l.producer.MustDo("RPUSH", l.key, element)
		} else {
			push = append(push, element)
		}
	}
	require.NoError(l.t, <-changeResult)
	l.producer.MustDo(push...)
	for _, consumer := range l.consumers {
		reply := consumer.Read()
		require.Len(l.t, reply.Elements, 2, reply.String())
		require.True(l.t, unpopped[reply.Elements[1].Text], "element %s was popped twice", reply.Elements[1])
		delete(unpopped, reply.Elements[1].Text)
	}
	require.Equal(l.t, "0", l.producer.MustDo("LLEN", l.key).String())

	// Valkey 9.1 miscounts this many subscribers in PUBSUB NUMSUB.
	firstPrimary := harness.Dial(l.t, l.cluster.Shards()[0].Address())
	harness.WaitUntil(l.t, "all subscriptions", func() bool {
		return strings.Count(firstPrimary.MustDo("CLIENT", "LIST", "TYPE", "pubsub").Text, " sub=1 ") == len(l.subscribers)
	})
	l.producer.MustDo("PUBLISH", "news", message)
	for _, subscriber := range l.subscribers {
		require.Equal(l.t, []string{"message", "news", message}, subscriber.Read().Strings())
	}
}

// runTopologyChanges serves clientCount consumers and subscribers through a planned failover and then a slot migration.
func runTopologyChanges(t *testing.T, clientCount int, flags ...string) {
	cluster := harness.NewCluster(t, localcluster.Options{Primaries: 2, Replicas: 1, NodeTimeout: time.Minute})
	load := startConnectionLoad(t, cluster, cluster.StartProxy(flags...), clientCount)

	replica := cluster.ReplicaOf(load.key)
	load.requireAllServed("after the failover", func() error { return cluster.Promote(t.Context(), replica) })

	for _, consumer := range load.consumers {
		consumer.Send("BLPOP", load.key, "0")
	}
	waitForBlockedClients(t, cluster.PrimaryOf(load.key), clientCount)
	target := cluster.OtherPrimary(load.key)
	load.requireAllServed("after the slot migration", func() error { return cluster.MigrateSlot(t.Context(), harness.SlotOf(load.key), target) })
}

func TestTopologyChangesServeThousandsOfBlockedClientsAndSubscribers(t *testing.T) {
	const clientCount, descriptorCount = 4000, 19_000
	var limit syscall.Rlimit
	require.NoError(t, syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit))
	if limit.Max < descriptorCount {
		t.Skipf("the proxy needs %d file descriptors, and the hard limit is %d", descriptorCount, limit.Max)
	}
	t.Parallel()
	runTopologyChanges(t, clientCount)
}

func TestTopologyChangesServeClientsAtTheConnectionLimit(t *testing.T) {
	t.Parallel()
	runTopologyChanges(t, 300, "--max-private-connections", "600")
}
