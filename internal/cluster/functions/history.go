package functions

import (
	"cmp"
	"maps"
	"slices"
	"time"
)

const (
	// maxDeletions bounds the size of libraryHistory.deleted.
	maxDeletions = 4096
	// uptimeTolerance covers the rounding of uptimes and the time between readings.
	uptimeTolerance = 2 * time.Second
)

// libraryHistory accumulates snapshots and decides which libraries may be copied. It does no I/O. Its rules depend on
// the nodes' own call counts, so that a proxy that starts later rejects the same copies; earlier snapshots only add
// evidence.
type libraryHistory struct {
	// latest has each primary's last inventory by node ID, even if the primary is now unreachable.
	latest map[string]*inventory
	// complete is true if the last snapshot reached every primary.
	complete bool
	// baselines has, by library name and node ID, the call counts at the last moment when the node had certainly not
	// removed the library: either the node had the library, or no node had it yet.
	baselines map[string]map[string]callCounts
	// deleted has, by library name, the IDs of the nodes from which the library was removed deliberately.
	deleted map[string][]string
}

func newLibraryHistory() *libraryHistory {
	return &libraryHistory{baselines: map[string]map[string]callCounts{}, deleted: map[string][]string{}}
}

// libraryCopy is a planned or completed copy of a library to the primary target.
type libraryCopy struct {
	name    string
	library library
	target  primaryState
	// urgent is true if no change in progress can explain why target lacks the library.
	urgent bool
}

// addSnapshot records the deletions and loads that s shows, and makes s the latest snapshot.
func (h *libraryHistory) addSnapshot(s snapshot) {
	known := map[string]library{}
	for _, previous := range h.latest {
		maps.Copy(known, previous.libraries)
	}
	for name := range known {
		h.recordDeletion(name, s.getDistribution(name))
	}
	for _, name := range s.listLibraryNames() {
		_, existed := known[name]
		h.recordHolders(name, s.getDistribution(name), existed)
	}

	latest := make(map[string]*inventory, len(s))
	h.complete = true
	for _, p := range s {
		h.complete = h.complete && p.inventory != nil
		if newest := cmp.Or(p.inventory, h.latest[p.ID]); newest != nil {
			latest[p.ID] = newest
		}
	}
	h.latest = latest
	for name, baselines := range h.baselines {
		maps.DeleteFunc(baselines, func(id string, _ callCounts) bool { return latest[id] == nil })
		if len(s.getDistribution(name).holders) == 0 {
			delete(h.baselines, name)
		}
	}
}

// recordDeletion marks the library called name as deleted if a node has lost it without restarting, either by FUNCTION
// DELETE or in a way that leaves it on no majority of the slot owners.
func (h *libraryHistory) recordDeletion(name string, d distribution) {
	lacksMajority := 2*(d.holdingOwnerCount+d.unreachableOwnerCount) <= d.ownerCount
	for _, p := range d.missing {
		previous := h.latest[p.ID]
		lost := previous.hasLibrary(name) && previous.runID == p.runID
		if lost && (p.deletes != previous.deletes || lacksMajority) && !slices.Contains(h.deleted[name], p.ID) {
			h.deleted[name] = append(h.deleted[name], p.ID)
		}
	}
	maps.DeleteFunc(h.deleted, func(other string, _ []string) bool { return len(h.deleted) > maxDeletions && other != name })
}

// recordHolders updates the baselines of the library called name, and clears its deletion if it has been loaded again.
// existed is true if any primary had the library before this snapshot.
func (h *libraryHistory) recordHolders(name string, d distribution, existed bool) {
	isNew := !existed && h.complete && slices.ContainsFunc(d.holders, func(p primaryState) bool {
		previous := h.latest[p.ID]
		return previous != nil && previous.runID == p.runID && p.loads > previous.loads
	})
	reloaded := slices.ContainsFunc(d.holders, func(p primaryState) bool {
		return p.loads > 0 && slices.Contains(h.deleted[name], p.ID)
	})
	if isNew || reloaded || d.holdingOwnerCount == d.ownerCount {
		delete(h.deleted, name)
	}
	if h.baselines[name] == nil {
		h.baselines[name] = map[string]callCounts{}
	}
	if isNew {
		for id, previous := range h.latest {
			h.baselines[name][id] = previous.callCounts
		}
	}
	for _, p := range d.holders {
		h.baselines[name][p.ID] = p.callCounts
	}
}

// planCopies returns the copies that are safe to make. s must be the snapshot that was added last.
func (h *libraryHistory) planCopies(s snapshot) (copies []libraryCopy) {
	for _, name := range s.listLibraryNames() {
		d := s.getDistribution(name)
		if len(d.missing) == 0 || d.holdingOwnerCount == 0 || len(d.listVersions(name)) > 1 || h.deleted[name] != nil {
			continue
		}
		hasMajority := 2*d.holdingOwnerCount > d.ownerCount
		deleted, flushed := h.detectRemovals(name, d.missing)
		if deleted || !hasMajority && (flushed || !d.isMinorityCurrent()) {
			continue
		}
		onAllOwners := d.holdingOwnerCount+d.unreachableOwnerCount == d.ownerCount
		for _, p := range d.missing {
			baseline := h.baselines[name][p.ID]
			restarted := baseline.runID != "" && baseline.runID != p.runID
			urgent := (onAllOwners || restarted) && !flushed && !p.hasClientLibrary()
			copies = append(copies, libraryCopy{name, d.holders[0].libraries[name], p, urgent})
		}
	}
	return copies
}

// detectRemovals reports whether any primary in missing may have deleted the library called name specifically, and
// whether any has been flushed, since its baseline.
func (h *libraryHistory) detectRemovals(name string, missing []primaryState) (anyDeleted, anyFlushed bool) {
	for _, p := range missing {
		baseline := h.baselines[name][p.ID]
		if baseline.runID != p.runID {
			baseline = callCounts{}
		}
		flushed := p.flushes != baseline.flushes
		// A node that was flushed and has libraries again was given that set deliberately.
		anyDeleted = anyDeleted || p.runID == "" || p.deletes != baseline.deletes || flushed && p.hasClientLibrary()
		anyFlushed = anyFlushed || flushed
	}
	return anyDeleted, anyFlushed
}

// isMinorityCurrent reports whether holders that are not a majority are provably not stale. A stale holder has missed a
// deletion that the other primaries' call counts no longer show.
func (d distribution) isMinorityCurrent() bool {
	var maxUptime time.Duration
	missingFromOwner := false
	for _, p := range d.missing {
		if p.ownsSlots {
			missingFromOwner, maxUptime = true, max(maxUptime, p.uptime)
		}
	}
	// An unreachable primary may be the one that shows the deletion, and a holder that has loaded nothing since it
	// started has the library from its disk.
	return !missingFromOwner || d.unreachableOwnerCount == 0 && slices.ContainsFunc(d.holders, func(p primaryState) bool {
		return p.ownsSlots && (p.loads > 0 || p.uptime > maxUptime+uptimeTolerance)
	})
}

// mustRevertCopy reports whether c raced with a removal and is still on its target in s, the snapshot added last.
func (h *libraryHistory) mustRevertCopy(c libraryCopy, s snapshot) bool {
	return slices.ContainsFunc(s, func(p primaryState) bool {
		return p.ID == c.target.ID && p.hasLibrary(c.name) && p.libraries[c.name].digest == c.library.digest &&
			(h.deleted[c.name] != nil || p.deletes != c.target.deletes)
	})
}

// detectCopies returns the libraries that appeared on a primary between the inventories in before and s, while another
// primary had them throughout. That distinguishes a copy, by any proxy, from a library that is new to the cluster.
func detectCopies(before map[string]*inventory, s snapshot) (copies []libraryCopy) {
	for _, name := range s.listLibraryNames() {
		var appeared []libraryCopy
		heldThroughout := false
		for _, p := range s.getDistribution(name).holders {
			switch previous := before[p.ID]; {
			case previous == nil:
			case previous.hasLibrary(name) && previous.runID == p.runID && previous.flushes == p.flushes:
				heldThroughout = true
			case p.loads > 0 || p.flushes > 0:
				appeared = append(appeared, libraryCopy{name: name, library: p.libraries[name], target: p})
			}
		}
		if heldThroughout {
			copies = append(copies, appeared...)
		}
	}
	return copies
}
