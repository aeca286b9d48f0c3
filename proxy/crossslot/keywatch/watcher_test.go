package keywatch

import (
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/slotwise/slotwise/internal/cluster"
	"github.com/slotwise/slotwise/internal/metrics"
	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/acl"
	"github.com/slotwise/slotwise/proxy/routing"
	"github.com/slotwise/slotwise/proxy/task"
	"github.com/slotwise/slotwise/slots"
)

// The channels of a simulation. Each delivers its messages in order.
const (
	toWatcher = iota
	toNode
	fromNode
	toWaiters
	channelCount
)

// simulation is a watcher, one node with lists, and waiters that pop from those.
type simulation struct {
	watcher   *Watcher
	scheduler *task.Scheduler
	now       time.Duration
	channels  [channelCount][]func()

	handler          task.PushHandler
	isTrackingDenied bool
	lengths          map[string]int
	isTracked        map[string]bool

	waiting              []*Waiter
	probeCount, popCount int
}

func newSimulation(isTrackingDenied bool) *simulation {
	s := &simulation{now: time.Hour, isTrackingDenied: isTrackingDenied, lengths: map[string]int{}, isTracked: map[string]bool{}}
	table := routing.NewTable(routing.Options{Counters: new(metrics.Counters), Now: &s.now})
	table.Update(&cluster.Topology{Shards: []*redisclient.Shard{{
		Primary: &redisclient.Node{Address: "node"}, Slots: []redisclient.Range{{Last: slots.Count - 1}},
	}}})
	s.now += routing.UnstablePeriod
	post := func(message func()) { s.enqueueMessage(toWatcher, message) }
	s.scheduler = task.NewScheduler(table, post)
	s.watcher = New(s, s.scheduler, table, post)
	return s
}

func (s *simulation) GetWatchConn(acl.Identity, int, *routing.Node) (Conn, []byte) { return s, nil }

func (s *simulation) SetPushHandler(handler task.PushHandler) { s.handler = handler }

func (s *simulation) Send(frame []byte, receiver task.Receiver) {
	s.enqueueMessage(toNode, func() {
		reply, args := resp.OKReply, resp.Elements(frame)
		if key := string(resp.Text(args[2])); string(resp.Text(args[0])) == "MEMORY" {
			s.probeCount++
			if s.isTracked[key] = !s.isTrackingDenied; s.lengths[key] == 0 {
				reply = resp.RESP3.Null()
			}
		} else if s.isTrackingDenied {
			reply = resp.Error("NOPERM denied")
		}
		s.enqueueMessage(fromNode, func() { receiver.ReceiveReply(reply) })
	})
}

func (s *simulation) enqueueMessage(channel int, message func()) {
	s.channels[channel] = append(s.channels[channel], message)
}

func (s *simulation) deliverMessage(channel int) (wasPending bool) {
	if wasPending = len(s.channels[channel]) > 0; wasPending {
		message := s.channels[channel][0]
		s.channels[channel] = s.channels[channel][1:]
		message()
		s.scheduler.RunReady()
	}
	return wasPending
}

func (s *simulation) deliverAllMessages() {
	for s.deliverMessage(toWatcher) || s.deliverMessage(toNode) || s.deliverMessage(fromNode) || s.deliverMessage(toWaiters) {
		continue
	}
}

func (s *simulation) advanceClock(duration time.Duration) {
	for until := s.now + duration; s.now < until; s.deliverAllMessages() {
		s.now += tickInterval
		s.scheduler.FireTimers(false)
		s.scheduler.RunReady()
	}
}

func (s *simulation) changeLength(key string, change int) {
	if s.lengths[key] += change; s.isTracked[key] {
		delete(s.isTracked, key)
		s.enqueueMessage(fromNode, func() { s.handler.HandlePush(resp.Array(resp.Bulk("invalidate"), resp.Command(key))) })
	}
}

func (s *simulation) addWaiter(keys ...string) {
	waiter := &Waiter{Kind: Kind{Name: "list"}, Timeout: task.Never}
	for _, key := range keys {
		waiter.Keys = append(waiter.Keys, []byte(key))
	}
	waiter.OnReady = func(keyIndexes []int) {
		s.enqueueMessage(toWaiters, func() {
			if !slices.Contains(s.waiting, waiter) {
				return
			}
			for _, index := range keyIndexes {
				if s.popCount++; s.lengths[keys[index]] > 0 {
					s.changeLength(keys[index], -1)
					s.removeWaiter(waiter)
					return
				}
			}
			s.watcher.Resume(waiter, false)
		})
	}
	s.waiting = append(s.waiting, waiter)
	s.watcher.Add(waiter)
}

func (s *simulation) removeWaiter(waiter *Waiter) {
	s.waiting = slices.DeleteFunc(s.waiting, func(other *Waiter) bool { return other == waiter })
	s.watcher.Remove(waiter)
}

// requireCleanup removes all waiters, and requires that the watcher then keeps nothing.
func (s *simulation) requireCleanup(t require.TestingT) {
	for len(s.waiting) > 0 {
		s.removeWaiter(s.waiting[0])
	}
	s.advanceClock(3 * sweepInterval)
	require.Empty(t, s.watcher.keys)
	require.Zero(t, s.watcher.queueCount)
	require.False(t, s.watcher.isTimerRunning)
}

func TestNoWaiterMissesData(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		s, keys := newSimulation(rapid.Bool().Draw(t, "isTrackingDenied")), rapid.SampledFrom([]string{"a", "b", "c"})
		for range 200 {
			switch action := rapid.IntRange(0, 15).Draw(t, "action"); {
			case action < 12:
				s.deliverMessage(action % channelCount)
			case action == 12:
				s.changeLength(keys.Draw(t, "key"), rapid.IntRange(1, 3).Draw(t, "count"))
			case action == 13 && len(s.waiting) > 0:
				s.removeWaiter(rapid.SampledFrom(s.waiting).Draw(t, "waiter"))
			default:
				s.addWaiter(rapid.SliceOfN(keys, 1, 3).Draw(t, "keys")...)
			}
		}
		if s.deliverAllMessages(); s.isTrackingDenied {
			s.advanceClock(tickInterval)
		}
		for _, waiter := range s.waiting {
			for _, key := range waiter.Keys {
				require.Zero(t, s.lengths[string(key)], "a waiter has missed %s", key)
			}
		}
		s.requireCleanup(t)
	})
}

func TestWaitersAreServedInOrderAtLinearCost(t *testing.T) {
	const waiterCount = 1000
	s := newSimulation(false)
	for range waiterCount {
		s.addWaiter("a", "b")
	}
	s.advanceClock(10 * sweepInterval)
	require.LessOrEqual(t, s.probeCount, 2*11, "one probe per key and sweep")
	require.Zero(t, s.popCount)

	for servedCount := 1; servedCount <= 100; servedCount++ {
		second := s.waiting[1]
		s.changeLength("b", 1)
		s.deliverAllMessages()
		require.Same(t, second, s.waiting[0])
		require.Equal(t, servedCount, s.popCount)
	}

	s.popCount, s.probeCount = 0, 0
	s.changeLength("a", 300)
	s.deliverAllMessages()
	require.Len(t, s.waiting, waiterCount-400)
	require.LessOrEqual(t, s.popCount, 2*300)
	require.LessOrEqual(t, s.probeCount, 10+sequentialCount, "one probe per round")
	s.requireCleanup(t)
}

func TestOldestWaitersAreServedOneAtATimeAcrossKeys(t *testing.T) {
	s := newSimulation(false)
	for range 10 {
		s.addWaiter("a", "b")
	}
	s.deliverAllMessages()
	s.changeLength("b", 2)
	s.changeLength("a", sequentialCount-2)
	for s.deliverMessage(toWatcher) || s.deliverMessage(toNode) || s.deliverMessage(fromNode) || s.deliverMessage(toWaiters) {
		for _, waiter := range s.waiting[1:] {
			require.False(t, waiter.isNotified, "a waiter competes with the oldest")
		}
	}
	require.Len(t, s.waiting, 10-sequentialCount)
}
