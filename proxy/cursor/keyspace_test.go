package cursor

import (
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/slotwise/slotwise/internal/cluster"
	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/slots"
)

const (
	modelNodeCount = 3
	// modelBucketCount is the size of a node's hash table.
	modelBucketCount = 1 << 14
)

// modelSlots are the slots that have keys and move. The first node owns all others.
var modelSlots = []slots.Slot{0, 1, 5000, 9000, slots.Count - 1}

// modelCluster is a Cluster that can change between any two steps of a scan.
type modelCluster struct {
	random *rand.Rand
	// changeCount is the number of changes that are left. Each step makes one with the probability changeRate.
	changeCount int
	changeRate  float64

	runNumbers, epochs [modelNodeCount]int
	// owners has the node of each of modelSlots, and targets that of each which is migrating.
	owners, targets map[slots.Slot]int
	keys            []string
	keyNodes        map[string]int
	// shards is the topology, which is refreshed only now and then.
	shards     []*redisclient.Shard
	registries []*Registry
	now        time.Time
	waitCount  int
}

func newModelCluster(seed uint64, registryCount int) *modelCluster {
	m := &modelCluster{
		random: rand.New(rand.NewPCG(seed, 0)), epochs: [modelNodeCount]int{1, 2, 3}, now: time.Unix(0, 0),
		owners: map[slots.Slot]int{}, targets: map[slots.Slot]int{}, keyNodes: map[string]int{},
	}
	for _, slot := range modelSlots {
		m.owners[slot] = m.random.IntN(modelNodeCount)
		for index := range 8 {
			key := fmt.Sprint("{", slots.TagFor(slot), "}", index)
			m.keys, m.keyNodes[key] = append(m.keys, key), m.owners[slot]
		}
	}
	for range registryCount {
		m.registries = append(m.registries, NewRegistry(func() time.Time { return m.now }))
	}
	m.refreshTopology()
	return m
}

func (m *modelCluster) getProcess(node int) Process {
	return identifyProcess(strconv.Itoa(node), strconv.Itoa(m.runNumbers[node]))
}

func (m *modelCluster) getState(node int) *NodeState {
	state := &NodeState{
		ID: strconv.Itoa(node), IsPrimary: true, Epoch: uint64(slices.Max(m.epochs[:])),
		Owned:     collectSlots(m.owners, func(_ slots.Slot, owner int) bool { return owner == node }),
		Migrating: map[slots.Slot]string{}, Importing: map[slots.Slot]string{},
	}
	if node == 0 {
		state.Owned = AllSlots.Subtract(collectSlots(m.owners, func(_ slots.Slot, owner int) bool { return owner != 0 }))
	}
	for slot, target := range m.targets {
		if m.owners[slot] == node {
			state.Migrating[slot] = strconv.Itoa(target)
		} else if target == node {
			state.Importing[slot] = strconv.Itoa(m.owners[slot])
		}
	}
	return state
}

func (m *modelCluster) refreshTopology() {
	m.shards = nil
	for node := range modelNodeCount {
		shard := &redisclient.Shard{Primary: &redisclient.Node{ID: strconv.Itoa(node), RunID: strconv.Itoa(m.runNumbers[node])}}
		for bounds := range slices.Chunk(m.getState(node).Owned, 2) {
			shard.Slots = append(shard.Slots, redisclient.Range{First: bounds[0], Last: bounds[1] - 1})
		}
		m.shards = append(m.shards, shard)
	}
	for _, r := range m.registries {
		r.RecordTopology(&cluster.Topology{Shards: m.shards, Layout: uint64(hashContext(fmt.Append(nil, m.owners)))})
	}
}

// migrateSlot takes one step in moving slot: it starts a migration, moves some keys, or moves all and the ownership.
func (m *modelCluster) migrateSlot(slot slots.Slot) {
	target, isOpen := m.targets[slot]
	if !isOpen {
		target = (m.owners[slot] + 1 + m.random.IntN(modelNodeCount-1)) % modelNodeCount
	}
	m.targets[slot] = target
	isFinished := m.random.IntN(3) == 0
	for _, key := range m.keys {
		if slots.Of([]byte(key)) == slot && (isFinished || m.random.IntN(3) == 0) {
			m.keyNodes[key] = target
		}
	}
	if isFinished {
		m.owners[slot] = target
		delete(m.targets, slot)
		if highest := slices.Max(m.epochs[:]); m.epochs[target] != highest {
			m.epochs[target] = highest + 1
		}
	}
}

func (m *modelCluster) changeRandomly() {
	for m.now = m.now.Add(100 * time.Millisecond); m.changeCount > 0 && m.random.Float64() < m.changeRate; m.changeCount-- {
		switch choice := m.random.IntN(40); {
		case choice == 0:
			m.runNumbers[m.random.IntN(modelNodeCount)]++
		case choice < 6:
			m.refreshTopology()
		default:
			m.migrateSlot(modelSlots[m.random.IntN(1+m.random.IntN(len(modelSlots)))])
		}
	}
}

func (m *modelCluster) ListPrimaries() (primaries []Primary) {
	for _, shard := range m.shards {
		primaries = append(primaries, Primary{shard.Primary.ID, NewSlotSet(shard.Slots...)})
	}
	return primaries
}

func (m *modelCluster) ObserveNode(nodeID string) (Process, *NodeState, error) {
	m.changeRandomly()
	node, err := strconv.Atoi(nodeID)
	return m.getProcess(node), m.getState(node), err
}

// ReadPage examines 100 buckets for each key of count.
func (m *modelCluster) ReadPage(nodeID string, nodeCursor uint64, count int64) (page Page, err error) {
	node, err := strconv.Atoi(nodeID)
	for page.After == nil || page.Before.Epoch != page.After.Epoch || page.Process != m.getProcess(node) {
		m.changeRandomly()
		page = Page{Process: m.getProcess(node), Before: m.getState(node), NextCursor: min(nodeCursor+100*uint64(count), modelBucketCount)}
		m.changeRandomly()
		for _, key := range m.keys {
			bucket := uint64(hashContext(fmt.Append(nil, m.getProcess(node), key))) % modelBucketCount
			if m.keyNodes[key] == node && nodeCursor <= bucket && bucket < page.NextCursor {
				page.Keys = append(page.Keys, resp.Bulk(key))
			}
		}
		m.changeRandomly()
		page.After = m.getState(node)
	}
	page.NextCursor %= modelBucketCount
	return page, err
}

func (m *modelCluster) AwaitChange() error {
	if m.waitCount++; m.waitCount > 1000 {
		return errors.New("the scan makes no progress")
	}
	m.changeRandomly()
	m.refreshTopology()
	return nil
}

// scanToEnd returns how often a scan of scope, through the registries in turn, has returned each key.
func (m *modelCluster) scanToEnd(t require.TestingT, scope SlotSet) map[string]int {
	counts := map[string]int{}
	for encoded, callCount := uint64(0), 0; encoded != 0 || callCount == 0; callCount++ {
		next, keys, err := m.registries[callCount%len(m.registries)].ScanKeyspace(m, scope, encoded, 20)
		require.NoError(t, err)
		require.Less(t, callCount, 1000, "the scan does not end")
		for _, key := range keys {
			counts[string(resp.Text(key))]++
		}
		encoded = next
	}
	return counts
}

// The changes end at some point, but can leave migrations open.
func TestScanReturnsEveryKeyUnderRandomChanges(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		m := newModelCluster(rapid.Uint64().Draw(t, "seed"), rapid.IntRange(1, 2).Draw(t, "proxies"))
		m.changeCount, m.changeRate = rapid.IntRange(0, 40).Draw(t, "changes"), rapid.SampledFrom([]float64{0.05, 0.3, 0.6}).Draw(t, "rate")
		isUndisturbed, scope, expected := m.changeCount == 0, AllSlots, m.keys
		if rapid.Bool().Draw(t, "one slot") {
			scope, expected = SlotSet{0, 1}, m.keys[:8]
		}
		counts := m.scanToEnd(t, scope)
		require.ElementsMatch(t, expected, slices.Collect(maps.Keys(counts)))
		if isUndisturbed {
			require.Equal(t, 1, slices.Max(slices.Collect(maps.Values(counts))))
		}
	})
}

func TestPassResumesWhenItsSlotReturns(t *testing.T) {
	m := newModelCluster(1, 1)
	process := m.getProcess(0)
	withSlot := &NodeState{Owned: SlotSet{0, 10}}
	p := plan{remaining: SlotSet{0, 10}}
	p.startRegularPass(process, withSlot)
	p.restrictPass(&NodeState{Owned: SlotSet{1, 10}}, 42)
	p.finishPass()
	require.Equal(t, SlotSet{0, 1}, p.remaining)

	p.isRepairing = true
	earlierCopy := p
	for _, candidate := range []*plan{&p, &earlierCopy} {
		nodeCursor, ok := candidate.startRegularPass(process, withSlot)
		require.True(t, ok)
		require.EqualValues(t, 42, nodeCursor)
	}
	nodeCursor, _ := p.startRegularPass(m.getProcess(1), withSlot)
	require.Zero(t, nodeCursor, "the cursor belongs to another process")
}

func (m *modelCluster) sampleState() (state ClusterState) {
	for node := range modelNodeCount {
		m.changeRandomly()
		state.Nodes = append(state.Nodes, m.getState(node))
	}
	return state
}

func TestSlotsThatAreNotReportedAsMovedAreCountedExactly(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		m := newModelCluster(rapid.Uint64().Draw(t, "seed"), 0)
		m.changeCount, m.changeRate = rapid.IntRange(0, 6).Draw(t, "changes"), 0.3
		isUndisturbed := m.changeCount == 0
		before, counts := m.sampleState(), map[slots.Slot]int{}
		for node := range modelNodeCount {
			m.changeRandomly()
			for key, keyNode := range m.keyNodes {
				if keyNode == node {
					counts[slots.Of([]byte(key))]++
				}
			}
		}
		moved := before.FindMovedSlots(m.sampleState())
		require.True(t, !isUndisturbed || moved.IsEmpty())
		for _, slot := range modelSlots {
			require.True(t, moved.Contains(slot) || counts[slot] == 8, "slot %d", slot)
		}
	})
}
