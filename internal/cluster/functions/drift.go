package functions

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	"go.uber.org/zap"

	"github.com/slotwise/slotwise/internal/redisclient"
)

// Drift is a library that is missing from some primaries or differs between them.
type Drift struct {
	Library string `json:"library"`
	// Missing are the addresses of the primaries that lack the library.
	Missing []string `json:"missing"`
	// Versions are the addresses of the other primaries, grouped by their code for the library.
	Versions [][]string `json:"versions"`
}

// String describes the drift and its fix on one line.
func (d Drift) String() string {
	groups := make([]string, len(d.Versions))
	for i, addresses := range d.Versions {
		groups[i] = strings.Join(addresses, ", ")
	}
	state := "is on " + strings.Join(groups, "")
	if len(groups) > 1 {
		state = fmt.Sprintf("has %d versions (%s)", len(groups), strings.Join(groups, " | "))
	}
	if len(d.Missing) > 0 {
		state += " but is missing from " + strings.Join(d.Missing, ", ")
	}
	return fmt.Sprintf("library %q %s; through Slotwise, send FUNCTION LOAD REPLACE with the right code to keep it, "+
		"or FUNCTION DELETE to drop it", d.Library, state)
}

// findDrift returns the libraries on which the reachable primaries disagree.
func (s snapshot) findDrift() (found []Drift) {
	for _, name := range s.listLibraryNames() {
		d := s.getDistribution(name)
		drift := Drift{Library: name, Missing: []string{}, Versions: d.listVersions(name)}
		for _, p := range d.missing {
			drift.Missing = append(drift.Missing, p.Address)
		}
		if len(drift.Missing) > 0 || len(drift.Versions) > 1 {
			found = append(found, drift)
		}
	}
	return found
}

// listVersions is groupByVersion, except that wrapper functions for emulated databases make no difference: a call adds them to each
// primary that lacks them.
func (d distribution) listVersions(name string) [][]string {
	groups, isAnyForDatabases := d.groupByVersion(name), false
	for _, p := range d.holders {
		version, first := p.libraries[name], d.holders[0].libraries[name]
		if version.sourceDigest != first.sourceDigest || version.isMapped != first.isMapped {
			return groups
		}
		isAnyForDatabases = isAnyForDatabases || version.isForDatabases
	}
	if isAnyForDatabases {
		return [][]string{slices.Concat(groups...)}
	}
	return groups
}

// Report describes the libraries of a cluster at one moment.
type Report struct {
	// For each primary's node ID, either Libraries has the sorted library names or ListErrors has an error.
	Libraries  map[string][]string
	ListErrors map[string]error
	// Drift includes the differences that a Reconciler would fix.
	Drift []Drift
}

// ReadReport lists the libraries on the primaries of shards, and changes nothing.
func (n Nodes) ReadReport(ctx context.Context, shards []*redisclient.Shard) Report {
	states := n.readSnapshot(ctx, shards, nil, newVersionCache(nil, zap.NewNop()))
	report := Report{Libraries: map[string][]string{}, ListErrors: map[string]error{}, Drift: states.findDrift()}
	for _, p := range states {
		if p.err != nil {
			report.ListErrors[p.ID] = p.err
		} else {
			report.Libraries[p.ID] = slices.Sorted(maps.Keys(p.libraries))
		}
	}
	return report
}
