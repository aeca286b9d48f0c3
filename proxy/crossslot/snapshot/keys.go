package snapshot

import (
	"cmp"
	"slices"

	"github.com/slotwise/slotwise/proxy/routing"
	"github.com/slotwise/slotwise/slots"
)

const (
	// maxKeysPerConn bounds the keys that one connection watches. Redis 7.0 scans them all for each WATCH.
	maxKeysPerConn = 2048
	// suspectGroupCount is the number of groups into which a node's keys are divided after a conflict among them.
	suspectGroupCount = 4
)

// trackedKey is a key that a command reads or writes.
type trackedKey struct {
	name []byte
	slot slots.Slot
	// askNode is the node to which ASK has redirected the key, or nil.
	askNode *routing.Node
	// conflictCount counts the conflicts of the groups that the key was in. An aborted EXEC does not name the key that
	// has changed, so this is how that one is found.
	conflictCount int
}

// getNode returns the node that serves the key, or nil.
func (k *trackedKey) getNode(table *routing.Table) *routing.Node {
	if k.askNode.IsUsable() {
		return k.askNode
	}
	return table.GetOwner(k.slot)
}

// keyTable has the distinct keys that a command has used in any attempt.
type keyTable struct {
	byName map[string]*trackedKey
	// sources excludes destination, which is nil for a read.
	sources     []*trackedKey
	destination *trackedKey
}

func newKeyTable(c *command) keyTable {
	table := keyTable{byName: make(map[string]*trackedKey, len(c.sources)+1)}
	if d := c.destination; d != nil {
		table.destination = &trackedKey{name: d.key, slot: slots.Of(d.key)}
		table.byName[string(d.key)] = table.destination
	}
	for _, name := range c.sources {
		table.addKey(name)
	}
	return table
}

// addKey returns the key with name, which it adds to sources if it is new.
func (t *keyTable) addKey(name []byte) *trackedKey {
	key := t.byName[string(name)]
	if key == nil {
		key = &trackedKey{name: name, slot: slots.Of(name)}
		t.byName[string(name)], t.sources = key, append(t.sources, key)
	}
	return key
}

// forgetRedirects discards each ASK, which holds only as long as its slot migration.
func (t *keyTable) forgetRedirects() {
	for _, key := range t.sources {
		key.askNode = nil
	}
}

// findSuspects returns those of keys that have had the most conflicts, if any has had one, and the others.
func findSuspects(keys []*trackedKey) (suspects, others []*trackedKey) {
	sorted := slices.SortedStableFunc(slices.Values(keys), func(a, b *trackedKey) int { return cmp.Compare(b.conflictCount, a.conflictCount) })
	count := 0
	for count < len(sorted) && sorted[count].conflictCount > 0 && sorted[count].conflictCount == sorted[0].conflictCount {
		count++
	}
	return sorted[:count], sorted[count:]
}

// divideByNode returns the keys of each node, in the order of the nodes' first keys.
func divideByNode(keys []*trackedKey, table *routing.Table) (parts [][]*trackedKey) {
	indexes := map[*routing.Node]int{}
	for _, key := range keys {
		n := key.getNode(table)
		index, isKnown := indexes[n]
		if !isKnown {
			index, indexes[n], parts = len(parts), len(parts), append(parts, nil)
		}
		parts[index] = append(parts[index], key)
	}
	return parts
}

// divideIntoGroups returns the keys of each connection. A node's keys share one until they have had a conflict. Its
// suspects are then divided, so that each further conflict leaves fewer.
func divideIntoGroups(keys []*trackedKey, table *routing.Table) (groups [][]*trackedKey) {
	for _, nodeKeys := range divideByNode(keys, table) {
		suspects, others := findSuspects(nodeKeys)
		groups = slices.AppendSeq(groups, slices.Chunk(others, maxKeysPerConn))
		groups = slices.AppendSeq(groups, slices.Chunk(suspects, min(1+(len(suspects)-1)/suspectGroupCount, maxKeysPerConn)))
	}
	return groups
}
