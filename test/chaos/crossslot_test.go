package chaos

import (
	"cmp"
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/slotwise/slotwise/internal/databases"
	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/slots"
	"github.com/slotwise/slotwise/test/harness"
)

// crossSlotDelay is the mean pause between two steps of a client.
const crossSlotDelay = 10 * time.Millisecond

func TestCrossSlotCommandsSurvivePlannedChangesAndKilledProxies(t *testing.T) {
	*seedFlag = cmp.Or(*seedFlag, rand.Uint64())
	s := &suite{t: t, random: rand.New(rand.NewPCG(*seedFlag, 1))}
	s.cluster = harness.NewCluster(t, localcluster.Options{Replicas: 1, NodeTimeout: 5 * time.Second, MeetDelay: 5 * time.Second, RoundTripTime: *roundTripTime})
	t.Logf("seed %d, %s", *seedFlag, s.cluster.Version())
	s.proxies = []*harness.Proxy{s.startProxy(), s.startProxy()}
	s.mapping.flags = []string{"--cross-slot", "split"}
	s.sidecar = s.startProxy()

	faults := []fault{keyByKeyMigration, plannedFailover}
	if s.cluster.SupportsAtomicMigration() {
		faults = append(faults, atomicMigration)
	}
	deadline := time.Now().Add(*duration / 2)
	for round := 0; round < len(faults) || time.Now().Before(deadline); round++ {
		s.runCrossSlotRound(faults[round%len(faults)], (round+round/len(faults))%2)
	}
	// Only the clients' keys may remain, so FLUSHALL cannot be what removes a temporary key.
	harness.WaitUntil(t, "the temporary keys to disappear", func() bool {
		return !slices.ContainsFunc(s.cluster.Shards(), func(node *localcluster.Node) bool {
			return slices.ContainsFunc(node.Client().Keys(t.Context(), "*").Val(), isTemporaryKey)
		})
	})
}

// crossSlotRound runs clients in one database, on keys that no other round uses.
type crossSlotRound struct {
	*suite
	ctx      context.Context
	group    *errgroup.Group
	database int
	// tags are hash tags of different slots. The fault hits the first.
	tags []string
	// victim is a proxy in mode split that is killed while its clients have commands in flight.
	victim     *harness.Proxy
	stepCounts []*atomic.Int64
}

// runCrossSlotRound injects fault and kills a proxy under every cross-slot load, and then checks the results.
func (s *suite) runCrossSlotRound(fault fault, database int) {
	running, stop := context.WithCancel(s.t.Context())
	defer stop()
	r := &crossSlotRound{suite: s, database: database, victim: s.startProxy()}
	r.group, r.ctx = errgroup.WithContext(running)
	for _, slot := range s.random.Perm(16384)[:3] {
		r.tags = append(r.tags, harness.KeyInSlot(slots.Slot(slot), fmt.Sprintf("%x:", s.random.Uint32())))
	}
	startTime := time.Now()
	checks := []func(*harness.Conn){r.startQueues(), r.startMSETRaces(), r.startAccumulation(), r.startSnapshotReads(), r.startTransactions(), r.startMoves()}
	r.waitForSteps()
	fault.inject(s, harness.SlotOf(r.tags[0]))
	r.victim.Kill()
	r.waitForSteps()
	stop()
	require.NoError(s.t, r.group.Wait(), "%s in database %d", fault.name, database)
	conn := r.dial(s.proxies[0])
	for _, check := range checks {
		check(conn)
	}
	s.t.Logf("%s in database %d: %v", fault.name, database, time.Since(startTime).Round(time.Millisecond))
}

// getKeys returns a key with name in each slot of the round.
func (r *crossSlotRound) getKeys(name string) (keys []string) {
	for _, tag := range r.tags {
		keys = append(keys, tag+clientKeyMarker+name)
	}
	return keys
}

func (r *crossSlotRound) dial(proxy *harness.Proxy) *harness.Conn {
	conn := proxy.Dial()
	conn.Timeout = 2 * harness.Timeout // longer than the proxy's --wait-timeout
	conn.MustDo("SELECT", strconv.Itoa(r.database))
	return conn
}

// startClient repeats step on a new connection to proxy until the round ends or step fails.
func (r *crossSlotRound) startClient(proxy *harness.Proxy, step func(conn *harness.Conn, random *rand.Rand) error) {
	conn, random, stepCount := r.dial(proxy), rand.New(rand.NewPCG(r.random.Uint64(), 0)), new(atomic.Int64)
	r.stepCounts = append(r.stepCounts, stepCount)
	r.group.Go(func() error {
		defer conn.Close()
		for ; r.ctx.Err() == nil; stepCount.Add(1) {
			if err := step(conn, random); err != nil {
				return err
			}
			sleepContext(r.ctx, time.Duration(random.Int64N(int64(2*crossSlotDelay))))
		}
		return nil
	})
}

// waitForSteps waits until every client has completed several more steps.
func (r *crossSlotRound) waitForSteps() {
	var targetCounts []int64
	for _, count := range r.stepCounts {
		targetCounts = append(targetCounts, count.Load()+5)
	}
	for i, count := range r.stepCounts {
		harness.WaitUntil(r.t, fmt.Sprintf("client %d to make progress", i), func() bool { return r.ctx.Err() != nil || count.Load() >= targetCounts[i] })
	}
}

// errorReply is the text of an error reply.
type errorReply string

func (e errorReply) Error() string { return string(e) }

// runChecked sends command, and returns an error for an error reply too.
func runChecked(conn *harness.Conn, command ...string) (harness.Reply, error) {
	reply, err := conn.TryDo(command...)
	if err == nil && reply.IsError() {
		err = errorReply(reply.Text)
	}
	if err != nil {
		return reply, fmt.Errorf("%q: %w", command, err)
	}
	return reply, nil
}

// clientKeyMarker is in the name of every key of the cross-slot loads.
const clientKeyMarker = "load:"

// isTemporaryKey reports whether a stored key is neither a client's nor the permanent record of the emulated databases.
func isTemporaryKey(key string) bool {
	return !strings.Contains(key, clientKeyMarker) && key != databases.BackupKey
}
