package snapshot

import (
	"slices"
	"strings"

	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/task"
)

// This file validates a read for which no user may send WATCH. If a node's write counters have not changed, none of its
// keys has. Comparing two reads of a key would miss a change that is undone.

var (
	countersFrame = resp.Command("INFO", "persistence", "stats")
	// counterNames begins with the count of writes, which a save resets and which excludes expiry and eviction.
	counterNames = []string{"rdb_changes_since_last_save", "rdb_saves", "rdb_bgsave_in_progress", "expired_keys", "expired_subkeys", "evicted_keys"}
)

func (a *attempt) recordBaselines(groups []*group) *interruption {
	return a.readCounters(groups, func(g *group) bool { return g.needsBaseline }, func(g *group, counters string) {
		g.baseline, g.needsBaseline = counters, false
	})
}

func (a *attempt) compareWithBaselines(groups []*group) *interruption {
	var changedKeys []*trackedKey
	stop := a.readCounters(groups, func(g *group) bool { return g.needsComparison }, func(g *group, counters string) {
		if g.needsComparison = false; counters != g.baseline {
			changedKeys = append(changedKeys, g.keys...)
		}
	})
	if stop == nil && changedKeys != nil {
		return recordConflict(changedKeys)
	}
	return stop
}

// readCounters calls use with each of groups that isSelected, and the counters of its node.
func (a *attempt) readCounters(groups []*group, isSelected func(*group) bool, use func(g *group, counters string)) *interruption {
	if !slices.ContainsFunc(groups, isSelected) {
		return nil
	}
	groups = slices.DeleteFunc(slices.Clone(groups), func(g *group) bool { return !isSelected(g) })
	targets := make([]task.Target, len(groups))
	for i, g := range groups {
		targets[i].Node = g.node
	}
	for i, result := range a.SendToEach(task.Request{Session: a.Session.GetControlSession(), Frame: countersFrame, UntilTopologyChange: true}, targets...) {
		if !result.WasAnswered() {
			return &interruption{cause: unavailable, node: groups[i].node}
		} else if resp.IsError(result.Reply) {
			return a.classifyError(groups[i], nil, result.Reply)
		}
		info, values := redisclient.ParseInfo(string(resp.Text(result.Reply))), make([]string, len(counterNames))
		for index, name := range counterNames {
			values[index] = info.Get(name)
		}
		if values[0] == "" {
			return newFailure(a.watchDenial)
		}
		use(groups[i], strings.Join(values, " "))
	}
	return nil
}
