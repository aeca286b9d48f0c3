package crossslot

import (
	"flag"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/test/harness"
)

var popLoadRounds = flag.Int("pop-load-rounds", 0, "rounds of faults in TestPopsUnderLoad, which 0 skips")

// queueLoad pushes numbered elements to lists, sorted sets and streams, and counts how often each is delivered.
type queueLoad struct {
	t                            *testing.T
	producers, consumers         sync.WaitGroup
	isProducing                  atomic.Bool
	producedCount, consumedCount atomic.Int64

	mutex          sync.Mutex
	deliveryCounts map[string]int
}

var (
	queueWrites = []string{"LPUSH {%s}list %s", "ZADD {%s}zset 1 %s", "XADD {%s}stream * f %s"}
	queueReads  = []string{
		"BRPOP {a}list {b}list {c}list 0", "BLMPOP 0.01 3 {c}list {b}list {a}list LEFT COUNT 2", "BZPOPMIN {a}zset {b}zset {c}zset 0",
		"XREADGROUP GROUP g consumer COUNT 2 BLOCK 0 STREAMS {a}stream {b}stream {c}stream > > >",
	}
)

func (l *queueLoad) produceElements(conn *harness.Conn) {
	for index := 0; l.isProducing.Load(); index++ {
		command := fmt.Sprintf(queueWrites[index%3], []string{"a", "b", "c"}[index/3%3], "element:"+strconv.Itoa(index))
		reply, err := conn.TryDo(strings.Fields(command)...)
		if !assert.NoError(l.t, err) || !assert.False(l.t, reply.IsError(), reply.String()) {
			return
		}
		l.producedCount.Add(1)
	}
}

// consumeElements repeats command until the proxy closes conn.
func (l *queueLoad) consumeElements(conn *harness.Conn, command string) {
	for {
		reply, err := conn.TryDo(strings.Fields(command)...)
		if err != nil || !assert.False(l.t, reply.IsError(), "%s: %s", command, reply) {
			return
		}
		l.recordElements(reply)
	}
}

func (l *queueLoad) recordElements(reply harness.Reply) {
	for _, element := range reply.Elements {
		l.recordElements(element)
	}
	if strings.HasPrefix(reply.Text, "element:") {
		l.mutex.Lock()
		defer l.mutex.Unlock()
		l.deliveryCounts[reply.Text]++
		l.consumedCount.Add(1)
	}
}

func (l *queueLoad) startConsumers(proxy *harness.Proxy) {
	for _, command := range slices.Repeat(queueReads, 4) {
		conn := proxy.Dial()
		l.consumers.Go(func() { l.consumeElements(conn, command) })
	}
}

func (l *queueLoad) waitForProgress() {
	expected := l.consumedCount.Load() + 300
	harness.WaitUntil(l.t, "deliveries", func() bool { return l.consumedCount.Load() >= expected })
}

func TestPopsUnderLoad(t *testing.T) {
	if *popLoadRounds == 0 {
		t.Skip("needs -pop-load-rounds")
	}
	cluster := harness.NewCluster(t, localcluster.Options{Replicas: 1, NodeTimeout: time.Minute})
	source := harness.NewStandalone(t, localcluster.Options{})
	sourceFlag := "--source=" + source.Address()
	stable := cluster.StartProxy(sourceFlag, "--workers=3", "--replica-reads")
	load := &queueLoad{t: t, deliveryCounts: map[string]int{}}
	producer := stable.Dial()
	mustRunCommands(producer, "XGROUP CREATE {a}stream g $ MKSTREAM", "XGROUP CREATE {b}stream g $ MKSTREAM", "XGROUP CREATE {c}stream g $ MKSTREAM")
	load.startConsumers(stable)
	load.isProducing.Store(true)
	load.producers.Go(func() { load.produceElements(producer) })
	stopProducer := func() {
		load.isProducing.Store(false)
		load.producers.Wait()
	}
	defer stopProducer()

	load.waitForProgress()
	migrate := harness.Start(t, nil, "migrate", "--cluster", cluster.Seeds(), sourceFlag, "--cutover", "--max-pause=5s")
	require.Zero(t, migrate.Wait(), migrate.Stdout()+migrate.Logs())
	for round := range *popLoadRounds {
		restarted, tag := cluster.StartProxy("--workers=2", "--cross-slot=split"), []string{"a", "b", "c"}[round%3]
		load.startConsumers(restarted)
		load.waitForProgress()
		if round%2 == 1 && cluster.SupportsAtomicMigration() {
			require.NoError(t, cluster.MigrateSlotAtomically(t.Context(), harness.SlotOf(tag), cluster.OtherPrimary(tag)))
		} else {
			require.NoError(t, cluster.MigrateSlot(t.Context(), harness.SlotOf(tag), cluster.OtherPrimary(tag)))
		}
		load.waitForProgress()
		_, err := cluster.Failover(t.Context(), cluster.PrimaryOf(tag))
		require.NoError(t, err)
		load.waitForProgress()
		restarted.Stop()
	}

	stopProducer()
	harness.WaitUntil(t, "the last delivery", func() bool { return load.consumedCount.Load() >= load.producedCount.Load() })
	stable.Stop()
	load.consumers.Wait()
	require.Len(t, load.deliveryCounts, int(load.producedCount.Load()))
	require.Equal(t, 1, slices.Max(slices.Collect(maps.Values(load.deliveryCounts))))
	t.Log(load.producedCount.Load(), "elements")
}
