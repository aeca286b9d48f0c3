package cursor

import (
	"errors"
	"math"
	"slices"

	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/slots"
)

const (
	// maxNodeCount bounds the COUNT that a node is sent, unless the client's is higher.
	maxNodeCount = 1 << 13
	// After the first round most keys are filtered out, so a call examines repairPageSize keys, or returns repairKeyCount.
	repairPageSize = 1 << 16
	repairKeyCount = 1 << 10
	// maxSmallCursorSearch is how many keys a call examines to reach a position that has a small cursor. On Redis 8 and
	// Valkey 14 bits of a node's cursor are the slot, so it is small only between slots, and in the smallest ones.
	maxSmallCursorSearch = 1 << 12
	maxSourcePasses      = 32
)

var (
	// ErrNotPrimary is returned by a Cluster for a node that has left the primaries.
	ErrNotPrimary = errors.New("the node is no longer a primary")

	errRestartLimit    = errors.New(restartLimitText)
	errSourcePassLimit = errors.New("CLUSTERDOWN not run: a slot never stays on one node long enough to be scanned; send the same cursor again")
)

// Cluster gives a scan access to the nodes. The text of any error but ErrNotPrimary is an error reply for the client.
type Cluster interface {
	// ListPrimaries returns the primaries in the order of their shards. The topology may be out of date.
	ListPrimaries() []Primary
	// ObserveNode returns the present process and state of a node.
	ObserveNode(nodeID string) (Process, *NodeState, error)
	// ReadPage has a node examine about count keys from nodeCursor on.
	ReadPage(nodeID string, nodeCursor uint64, count int64) (Page, error)
	// AwaitChange gives the cluster and the topology some time to change. It fails once the call has timed out.
	AwaitChange() error
}

// Primary is a node and the slots that the topology assigns to it.
type Primary struct {
	ID    string
	Slots SlotSet
}

// Page is a node's reply to one SCAN.
type Page struct {
	// Keys are bulk strings.
	Keys       [][]byte
	NextCursor uint64
	// Process has returned the page. Before and After are states of its node around that, with the same epoch.
	Process       Process
	Before, After *NodeState
}

// scan is one call of SCAN.
type scan struct {
	cluster Cluster
	// plan replaces position.plan until getPosition.
	plan plan
	position
	keys [][]byte
}

// ScanKeyspace serves one call of SCAN with the given cursor and COUNT. It returns the next cursor and keys of the slots
// in scope, which is AllSlots or one slot.
func (r *Registry) ScanKeyspace(cluster Cluster, scope SlotSet, encoded uint64, count int64) (next uint64, keys [][]byte, err error) {
	s, err := r.resumeScan(cluster, scope, encoded)
	if err != nil {
		return 0, nil, err
	}
	count = min(max(count, 1), math.MaxInt32)
	for examinedCount, searchedCount := int64(0), int64(0); ; {
		if err := s.startPass(); err != nil || s.plan.remaining.IsEmpty() {
			return 0, s.keys, err
		}
		keyLimit := s.getPageSize(count)
		pageSize := keyLimit
		if s.plan.isRepairing {
			keyLimit = max(keyLimit, repairKeyCount, minPageSizes[min(s.plan.sourcePassCount, 2)])
			pageSize = max(keyLimit, repairPageSize)
		}
		nodeCount := max(count, min(keyLimit, maxNodeCount))
		if examinedCount >= pageSize || int64(len(s.keys)) >= keyLimit {
			p := s.getPosition(scope)
			if encoded, ok := r.encodePortable(p); !ok || encoded <= math.MaxInt32 || p.isLarge || searchedCount >= maxSmallCursorSearch {
				return r.issueCursor(p), s.keys, nil
			}
			nodeCount = max(searchedCount/4, 4)
			searchedCount += nodeCount
		}
		keyCount := len(s.keys)
		if err := s.readPage(nodeCount); err != nil {
			return 0, nil, err
		}
		if s.plan.current.slots.IsEmpty() { // the call goes on, so that a small keyspace takes one call, as on one server
			nodeCount = int64(len(s.keys) - keyCount)
		}
		examinedCount += nodeCount
	}
}

// ListKeys returns every key in the cluster, some more than once. It is meant for a Cluster whose pages have all keys of a node.
func ListKeys(cluster Cluster) (keys [][]byte, err error) {
	s := &scan{cluster: cluster, plan: plan{remaining: AllSlots, shardIndex: -1}}
	for {
		if err := s.startPass(); err != nil || s.plan.remaining.IsEmpty() {
			return s.keys, err
		}
		if err := s.readPage(maxNodeCount); err != nil {
			return nil, err
		}
	}
}

// resumeScan returns the scan of scope at a client's cursor, or at its start if that is unknown.
func (r *Registry) resumeScan(cluster Cluster, scope SlotSet, encoded uint64) (*scan, error) {
	isWholeKeyspace := slices.Equal(scope, AllSlots)
	s := &scan{cluster: cluster, plan: plan{remaining: scope, shardIndex: -1}, position: r.resolveCursor(encoded, isWholeKeyspace)}
	if s.position.plan != nil {
		s.plan = *s.position.plan
		return s, nil
	}
	if s.context != 0 && !isWholeKeyspace {
		resumed := s.position
		if err := s.startPass(); err != nil {
			return nil, err
		}
		if !s.plan.isRepairing && contextID(s.plan.current.process) == resumed.context {
			s.nodeCursor = resumed.nodeCursor
			return s, nil
		}
	}
	if encoded == 0 {
		return s, nil
	}
	return s, s.countRestart()
}

// countRestart records that the scan, or its pass, must start again.
func (s *scan) countRestart() error {
	if s.position = restartScan(s.position); s.restartCount > maxRestartCount {
		return errRestartLimit
	}
	return nil
}

// getPosition returns the state of a scan of scope. The first pass over a single slot depends only on its process.
func (s *scan) getPosition(scope SlotSet) position {
	p := s.position
	if !slices.Equal(scope, AllSlots) && !s.plan.isRepairing {
		p.context, p.plan = contextID(s.plan.current.process), nil
	} else {
		p.context, p.plan = s.plan.computeID(), new(s.plan)
	}
	return p
}

// startPass starts the next pass, unless one is in progress or no slot remains.
func (s *scan) startPass() error {
	p := &s.plan
	// A slot usually migrates within moments, so source passes come only after a whole round without any other pass.
	for roundCount := 0; p.current.slots.IsEmpty() && !p.remaining.IsEmpty(); {
		primaries := s.cluster.ListPrimaries()
		if p.shardIndex++; p.shardIndex >= len(primaries) {
			p.shardIndex, p.isRepairing = -1, true
			if roundCount++; roundCount > 1 {
				if err := s.cluster.AwaitChange(); err != nil {
					return err
				}
			}
			continue
		}
		if !p.mayHaveKeys(primaries[p.shardIndex]) {
			continue
		}
		process, state, err := s.cluster.ObserveNode(primaries[p.shardIndex].ID)
		if errors.Is(err, ErrNotPrimary) {
			continue
		} else if err != nil {
			return err
		}
		var isStarted bool
		if s.nodeCursor, isStarted = p.startRegularPass(process, state); !isStarted && roundCount > 1 &&
			p.startSourcePass(process, state) && p.sourcePassCount > maxSourcePasses {
			return errSourcePassLimit
		}
	}
	return nil
}

// readPage advances the current pass by about count keys, or ends it.
func (s *scan) readPage(count int64) error {
	current := &s.plan.current
	page, err := s.cluster.ReadPage(current.nodeID, s.nodeCursor, count)
	switch {
	case errors.Is(err, ErrNotPrimary):
		*current = pass{}
		return nil
	case err != nil:
		return err
	case page.Process != current.process:
		*current = pass{}
		return s.countRestart()
	}
	s.plan.restrictPass(page.Before, s.nodeCursor)
	if s.plan.restrictPass(page.After, s.nodeCursor); current.slots.IsEmpty() {
		return nil
	}
	if current.source == nil {
		s.plan.sourcePassCount = 0
	}
	for _, key := range page.Keys {
		if current.slots.Contains(slots.Of(resp.Text(key))) {
			s.keys = append(s.keys, key)
		}
	}
	if s.nodeCursor = page.NextCursor; s.nodeCursor == 0 {
		s.plan.finishPass()
	}
	return nil
}
