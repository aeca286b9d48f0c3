package functions

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/slotwise/slotwise/internal/markers"
	"github.com/slotwise/slotwise/internal/redisclient"
)

const (
	// requestTimeout bounds one operation on a node, dialling included.
	requestTimeout = 2 * time.Second
	// inventoryTimeout bounds all operations on a node for one snapshot, the analysis of new libraries included.
	inventoryTimeout = 30 * time.Second
	// firstReplyTimeout bounds the wait for a primary's first reply, and unresponsiveTimeout replaces it for a primary
	// that is already failed or unresponsive.
	firstReplyTimeout   = time.Second
	unresponsiveTimeout = 100 * time.Millisecond
	// maxListAttempts bounds the attempts to list libraries while they are changing.
	maxListAttempts = 3
)

// callCounts counts the FUNCTION calls that the process runID has received, from INFO. Failed calls count too: a DELETE
// that found nothing still shows its sender's intent. It is the zero value when INFO is denied.
type callCounts struct {
	runID          string
	loads, deletes int
	// flushes counts FUNCTION FLUSH, and FUNCTION RESTORE, which can flush.
	flushes int
}

// inventory is the libraries and call counts of one primary at one moment. It is immutable.
type inventory struct {
	callCounts
	uptime time.Duration
	// fingerprint changes whenever libraries may have changed. It is empty when INFO is denied.
	fingerprint string
	libraries   map[string]library
}

// hasLibrary reports whether i, which may be nil, includes the library called name.
func (i *inventory) hasLibrary(name string) bool {
	if i == nil {
		return false
	}
	_, ok := i.libraries[name]
	return ok
}

// hasClientLibrary reports whether i has a library other than the markers of namespaces and databases, which proxies load on their own.
func (i *inventory) hasClientLibrary() bool {
	for name := range i.libraries {
		if !markers.IsMarkerName(name) {
			return true
		}
	}
	return false
}

// primaryState is one primary in a snapshot. Exactly one of inventory and err is set.
type primaryState struct {
	*redisclient.Node
	ownsSlots bool
	*inventory
	err error
}

// snapshot is the state of every primary, in shard order.
type snapshot []primaryState

// readSnapshot queries all primaries concurrently. It transfers code only from those whose fingerprint differs from
// that in previous, which is indexed by node ID.
func (n Nodes) readSnapshot(ctx context.Context, shards []*redisclient.Shard, previous map[string]*inventory, versions *versionCache) snapshot {
	states := make(snapshot, len(shards))
	var group sync.WaitGroup
	for i, shard := range shards {
		p := &states[i]
		p.Node, p.ownsSlots = shard.Primary, len(shard.Slots) > 0
		timeout := firstReplyTimeout
		if p.Failed || n.Health.IsUnresponsive(p.ID) {
			timeout = unresponsiveTimeout
		}
		group.Go(func() {
			ctx, cancel := context.WithTimeout(ctx, inventoryTimeout)
			defer cancel()
			timer := time.AfterFunc(timeout, func() {
				n.Health.MarkUnresponsive(p.ID)
				cancel()
			})
			defer timer.Stop()
			reader := &libraryReader{nodes: n, node: p.Node}
			defer reader.closeConn()
			p.err = n.Pool.WithClient(ctx, p.Address, p.ServerName, func(client *redis.Client) (err error) {
				p.inventory, err = reader.readInventory(ctx, client, previous[p.ID], versions, func() { timer.Stop() })
				return err
			})
		})
	}
	group.Wait()
	return states
}

// readInventory alternates INFO and FUNCTION LIST until two fingerprints match, so that the libraries and call counts
// are consistent. previous may be nil. onReply is called after each INFO.
func (r *libraryReader) readInventory(ctx context.Context, client *redis.Client, previous *inventory, versions *versionCache,
	onReply func()) (*inventory, error) {
	for range maxListAttempts {
		infoContext, cancel := context.WithTimeout(ctx, requestTimeout)
		text, err := client.Info(infoContext, "server", "memory", "replication", "commandstats").Result()
		cancel()
		onReply()
		if err != nil && !redisclient.IsDenied(err) {
			return nil, err
		}
		info := redisclient.ParseInfo(text)
		if info.Get("role") == "slave" {
			return nil, errors.New("the node has become a replica")
		}
		current := parseInventory(info)
		if previous != nil && current.fingerprint != "" && current.fingerprint == previous.fingerprint {
			current.libraries = previous.libraries
			return current, nil
		}
		// This spares a starting proxy a second connection to each primary. The command only shows whether it is denied.
		if info.Get("number_of_libraries") == "0" && current.fingerprint != "" {
			listContext, cancel := context.WithTimeout(ctx, requestTimeout)
			err := client.Do(listContext, "FUNCTION", "LIST", "LIBRARYNAME", "-").Err()
			if cancel(); err != nil {
				return nil, err
			}
			current.libraries = map[string]library{}
			return current, nil
		}
		if current.libraries, err = r.listLibraries(ctx, info.Int("used_memory_functions"), versions); err != nil {
			return nil, err
		}
		if current.fingerprint == "" {
			return current, nil
		}
		previous = current
	}
	return nil, errors.New("the node's function libraries changed during every attempt to list them")
}

// parseInventory returns all of an inventory except its libraries, or an empty one if info has no run ID.
func parseInventory(info redisclient.Info) *inventory {
	runID := info.Get("run_id")
	if runID == "" {
		return &inventory{}
	}
	// A full sync changes libraries without a call, but not without a new replication ID.
	fingerprint := fmt.Sprintln(runID, info.Get("master_replid"), info.Get("number_of_libraries"))
	countCalls := func(subcommand string) int {
		field := "cmdstat_function|" + subcommand
		fingerprint += subcommand + info.Get(field)
		return int(info.Int(field))
	}
	counts := callCounts{runID, countCalls("load"), countCalls("delete"), countCalls("flush") + countCalls("restore")}
	uptime := time.Duration(info.Int("uptime_in_seconds")) * time.Second
	return &inventory{callCounts: counts, uptime: uptime, fingerprint: fingerprint}
}

// listLibraryNames returns the sorted names of the libraries that any reachable primary has.
func (s snapshot) listLibraryNames() []string {
	libraries := map[string]library{}
	for _, p := range s {
		if p.inventory != nil {
			maps.Copy(libraries, p.libraries)
		}
	}
	return slices.Sorted(maps.Keys(libraries))
}

// distribution says which reachable primaries have one library.
type distribution struct {
	holders, missing []primaryState
	// These count only primaries that own slots: all of them, the holders, and the unreachable ones.
	ownerCount, holdingOwnerCount, unreachableOwnerCount int
}

// getDistribution returns the distribution of the library called name.
func (s snapshot) getDistribution(name string) (d distribution) {
	for _, p := range s {
		weight := 0
		if p.ownsSlots {
			weight = 1
		}
		d.ownerCount += weight
		switch {
		case p.inventory == nil:
			d.unreachableOwnerCount += weight
		case p.hasLibrary(name):
			d.holders = append(d.holders, p)
			d.holdingOwnerCount += weight
		default:
			d.missing = append(d.missing, p)
		}
	}
	return d
}

// groupByVersion groups the holders' addresses by their code for the library called name.
func (d distribution) groupByVersion(name string) (groups [][]string) {
	indexes := map[string]int{}
	for _, p := range d.holders {
		digest := p.libraries[name].digest
		if _, ok := indexes[digest]; !ok {
			indexes[digest] = len(groups)
			groups = append(groups, nil)
		}
		groups[indexes[digest]] = append(groups[indexes[digest]], p.Address)
	}
	return groups
}
