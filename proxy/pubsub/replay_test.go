package pubsub

import (
	"bytes"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/slotwise/slotwise/internal/cluster"
	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/acl"
	"github.com/slotwise/slotwise/proxy/routing"
	"github.com/slotwise/slotwise/proxy/task"
)

// The target sends snapshot events, replays a suffix of the source's events, and then sends new ones.
func TestFindLastReplaysSeparatesReplaysFromNewEvents(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		const snapshotHash, firstUniqueHash = 0, 100
		conn := &subscriptionConn{}
		var originals, copies []historyEntry
		addCopy := func(hash uint64) {
			copies = append(copies, historyEntry{conn: conn, hash: hash, sequence: uint64(len(copies) + 1)})
		}
		originalCount := rapid.IntRange(0, 20).Draw(t, "originalCount")
		forkIndex := rapid.IntRange(0, originalCount).Draw(t, "forkIndex")
		for range rapid.IntRange(0, 3).Draw(t, "snapshotCount") {
			addCopy(snapshotHash)
		}
		isLastUnique := false
		for i := range originalCount {
			hash := uint64(firstUniqueHash + i)
			if isLastUnique = rapid.Bool().Draw(t, "isUnique"); !isLastUnique {
				hash = rapid.Uint64Range(1, 3).Draw(t, "hash")
			}
			originals = append(originals, historyEntry{hash: hash, receivedAt: time.Duration(i)})
			if i >= forkIndex {
				addCopy(hash)
			}
		}
		replayCount := uint64(len(copies))
		for _, hash := range rapid.SliceOf(rapid.SampledFrom([]uint64{1, 2, 3, firstUniqueHash})).Draw(t, "newEvents") {
			addCopy(hash)
		}

		confirmedAt := time.Duration(forkIndex) * time.Duration(rapid.IntRange(0, 2).Draw(t, "confirmedAtFactor"))
		lastReplay := findLastReplays(originals, copies, time.Duration(forkIndex), confirmedAt)[conn]
		require.LessOrEqual(t, lastReplay, replayCount, "a new event is discarded")
		if isLastUnique && forkIndex < originalCount {
			require.Equal(t, replayCount, lastReplay)
		}
	})
}

// importedSlotBackend is a Backend whose nodes reply at once. They report an import of slot 0 from second 10 to second 20, and
// second 20 as their time.
type importedSlotBackend struct {
	Backend
	task.Session
}

func (b importedSlotBackend) GetUserSession(acl.Identity) task.Session  { return b }
func (b importedSlotBackend) GetConn(*routing.Node) (task.Conn, []byte) { return b, nil }

func (importedSlotBackend) Send(frame []byte, receiver task.Receiver) {
	reply := resp.Bulk("server_time_usec:20000000\r\n")
	if bytes.Equal(frame, redisMigrationsFrame) {
		reply = resp.Array(resp.Array(
			resp.Bulk("operation"), resp.Bulk("import"), resp.Bulk("state"), resp.Bulk("completed"), resp.Bulk("slots"), resp.Bulk("0-0"),
			resp.Bulk("start_time"), resp.Integer(10_000), resp.Bulk("end_time"), resp.Integer(20_000),
		))
	}
	receiver.ReceiveReply(reply)
}

// The slotImport of the replay has expired, so the one that is resolved starts with the new event.
func TestResolveImportMatchesCopiesFromTheStartOfTheMigration(t *testing.T) {
	const now = 20 * time.Second
	table := routing.NewTable(routing.Options{Now: new(now), WaitTimeout: time.Minute})
	table.Topology = &cluster.Topology{Commands: commands.Builtin()}
	scheduler := task.NewScheduler(table, nil)
	broker := NewBroker(Options{Backend: importedSlotBackend{}, Scheduler: scheduler, Routing: table})
	broker.isRunning = true // scheduleRun must not start the broker's task
	source := &subscriptionConn{node: &routing.Node{}, lastPrimarySequence: 2}
	target := &subscriptionConn{node: &routing.Node{Member: &redisclient.Node{}}}
	for _, entry := range []historyEntry{ // all have the same hash
		{conn: target, sequence: 1, receivedAt: 5 * time.Second}, // before the migration
		{conn: source, sequence: 2, receivedAt: 11 * time.Second, isFromOwner: true},
		{conn: target, sequence: 3, receivedAt: 11 * time.Second}, // the replay
		{conn: target, sequence: 4, receivedAt: now},              // the new event
	} {
		broker.events.history.addEntry(entry)
	}

	current := &slotImport{importKey: importKey{target: target.node}, source: source.node, startedAt: now}
	scheduler.Spawn(func(t *task.Task) { broker.events.resolveImport(t, current) })
	for scheduler.HasReady() {
		scheduler.RunReady()
	}
	require.Equal(t, map[*subscriptionConn]uint64{target: 3}, current.lastReplays)
}
