package functions

import (
	"maps"
	"slices"

	"github.com/slotwise/slotwise/internal/scripts"
)

// findConflicts returns, by function name, a library that rejects every call, for each library in drift whose source
// differs between primaries that own slots. Such a call would otherwise run whichever version its key's shard has.
// It omits a library that has changed since the snapshot earlier, because another proxy may still be replacing it.
func (s snapshot) findConflicts(drift []Drift, earlier snapshot) map[string]*scripts.Library {
	conflicts := map[string]*scripts.Library{}
	for _, d := range drift {
		var functions, sources []string
		for _, p := range s.getDistribution(d.Library).holders {
			if version := p.libraries[d.Library]; p.ownsSlots {
				functions, sources = append(functions, version.functions...), append(sources, version.sourceDigest)
			}
		}
		if len(d.Versions) < 2 || len(slices.Compact(sources)) < 2 || !maps.Equal(s.getDigests(d.Library), earlier.getDigests(d.Library)) {
			continue
		}
		rejecting := &scripts.Library{Name: d.Library, DriftError: "ERR not run: the function's " + d.String()}
		for _, function := range functions {
			conflicts[function] = rejecting
		}
	}
	return conflicts
}

// getDigests returns the digest of the library called name, by the node ID of each primary that has it.
func (s snapshot) getDigests(name string) map[string]string {
	digests := map[string]string{}
	for _, p := range s.getDistribution(name).holders {
		digests[p.ID] = p.libraries[name].digest
	}
	return digests
}
