package namespaces

import (
	"bytes"
	"context"
	"errors"
	"slices"
	"strconv"
	"time"

	"github.com/slotwise/slotwise/internal/recordstore"
	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/slots"
)

const (
	// MaxListedKeys is the size of the largest slot that is read with one CLUSTER GETKEYSINSLOT, which then occupies a
	// Redis 7.0 node for about 10 ms.
	MaxListedKeys = 100_000
	// inspectTimeout bounds the counting of all namespaces.
	inspectTimeout = 10 * time.Second
)

// Report describes a namespace in slotwise status.
type Report struct {
	Name string `json:"name"`
	// Shard is that of database 0.
	Shard int `json:"shard"`
	// Keys is the total of Databases, or nil if a database could not be counted.
	Keys *int64 `json:"keys"`
	// Databases has database 0, and each other that has keys.
	Databases []DatabaseReport `json:"databases"`
}

// DatabaseReport describes one database of a namespace.
type DatabaseReport struct {
	Database int        `json:"database"`
	Slot     slots.Slot `json:"slot"`
	// Shard counts from 1, and is 0 if the slot has no owner.
	Shard int `json:"shard"`
	// Keys is nil if the database could not be counted.
	Keys *int64 `json:"keys"`
}

// Inspect returns a report for each namespace of the cluster that consists of shards. It changes nothing.
func Inspect(ctx context.Context, config redisclient.Config, shards []*redisclient.Shard) ([]Report, error) {
	router := &redisclient.Router{Config: config, GetShards: func() []*redisclient.Shard { return shards }, RetryTimeout: recordstore.RetryInterval}
	defer router.CloseIdle()
	record, err := Read(ctx, router)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, inspectTimeout)
	defer cancel()
	reports, counter := []Report{}, keyCounter{router: router, failedNodes: map[*redisclient.Node]bool{}}
	for _, entry := range record.Entries {
		reports = append(reports, counter.inspectEntry(ctx, entry, shards))
	}
	return reports, nil
}

// keyCounter counts the keys of databases.
type keyCounter struct {
	router *redisclient.Router
	// failedNodes are not asked again, since each attempt could take a timeout or add to the ACL log.
	failedNodes map[*redisclient.Node]bool
}

func (c keyCounter) inspectEntry(ctx context.Context, entry Entry, shards []*redisclient.Shard) Report {
	report := Report{Name: entry.Name, Keys: new(int64)}
	for _, database := range entry.ListDatabases() {
		tag := FormatTag(entry.Name, database)
		d := DatabaseReport{Database: database, Slot: slots.Of(tag)}
		d.Shard = 1 + slices.IndexFunc(shards, func(shard *redisclient.Shard) bool {
			return slices.ContainsFunc(shard.Slots, func(r redisclient.Range) bool { return r.Contains(d.Slot) })
		})
		if d.Shard > 0 && !c.failedNodes[shards[d.Shard-1].Primary] {
			node := shards[d.Shard-1].Primary
			if count, err := c.countKeys(ctx, node, tag); err == nil {
				d.Keys = &count
			} else if !errors.Is(err, errMigrating) {
				c.failedNodes[node] = true
			}
		}
		if d.Keys == nil {
			report.Keys = nil
		} else if report.Keys != nil {
			*report.Keys += *d.Keys
		}
		if database == 0 || d.Keys != nil && *d.Keys > 0 {
			report.Databases = append(report.Databases, d)
		}
	}
	report.Shard = report.Databases[0].Shard
	return report
}

var errMigrating = errors.New("the slot is migrating")

// countKeys returns the number of keys on node that begin with tag.
func (c keyCounter) countKeys(ctx context.Context, node *redisclient.Node, tag []byte) (count int64, err error) {
	shortContext, cancel := context.WithTimeout(ctx, recordstore.Timeout)
	defer cancel()
	// An absent key is redirected while its slot migrates. Every control user may name this one.
	if _, err = c.router.DoOnNode(shortContext, node, 0, "EXISTS", string(tag)+recordstore.GuardSuffix); redisclient.HasCode(err, "ASK", "MOVED") {
		return 0, errMigrating
	} else if err != nil {
		return 0, err
	}
	countKey := func(key []byte) {
		if bytes.HasPrefix(key, tag) {
			count++
		}
	}
	slot := strconv.Itoa(int(slots.Of(tag)))
	reply, err := c.router.DoOnNode(ctx, node, 0, "CLUSTER", "COUNTKEYSINSLOT", slot)
	if err == nil && resp.Int(reply) <= MaxListedKeys {
		if reply, err = c.router.DoOnNode(ctx, node, 0, "CLUSTER", "GETKEYSINSLOT", slot, strconv.Itoa(2*MaxListedKeys)); err == nil {
			for _, key := range resp.Texts(reply) {
				countKey(key)
			}
			return count, nil
		}
	}
	if err == nil || redisclient.IsDenied(err) {
		err = c.router.ScanNode(ctx, node, string(tag)+"*", countKey)
	}
	return count, err
}
