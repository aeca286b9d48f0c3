package traffic

import (
	"cmp"
	"slices"

	"github.com/slotwise/slotwise/internal/check/finding"
	"github.com/slotwise/slotwise/internal/check/lint"
	"github.com/slotwise/slotwise/internal/check/placement"
	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/slots"
)

const (
	maxExamples = 3
	// maxSubjects limits the findings of one kind and level. The remainder is aggregated into one finding.
	maxSubjects = 20
)

var conflictMessages = map[finding.Kind]string{
	finding.CrossSlotScript:      "its declared keys span slots",
	finding.CrossSlotTransaction: "its keys span slots",
	finding.CrossSlotCommand:     "its keys span slots",
	finding.UndeclaredKey:        "it uses undeclared keys outside the slot of its KEYS",
	finding.WholeKeyspace:        "it runs a whole-keyspace command, which covers one shard only",
}

var harmlessMessages = map[finding.Kind]string{
	finding.UndeclaredKey: "it uses undeclared keys, which have the hash tag of its KEYS",
	finding.WholeKeyspace: "its KEYS or SCAN stays within the hash tag of its declared keys",
}

// servedMessages describe the groups that span slots, but that the mode serves.
var servedMessages = map[finding.Kind]string{
	finding.CrossSlotTransaction: "its keys span slots, so it is atomic only within each slot",
	finding.CrossSlotCommand:     "its keys span slots, so the proxy runs it in several steps, which are not isolated from other clients",
}

// CollectFindings returns the findings under keyMapping and mode, sorted by level, kind and descending count.
func (r *Record) CollectFindings(keyMapping *slots.Naming, mode commands.CrossSlotMode) []finding.Finding {
	found := map[findingKey]*finding.Finding{}
	add := func(key findingKey, count int) *finding.Finding {
		if found[key] == nil {
			found[key] = &finding.Finding{Level: key.level, Kind: key.kind, Subject: key.subject, Message: key.message}
		}
		found[key].Count += count
		return found[key]
	}
	for key, count := range r.findingCounts {
		if keyMapping.Namespace() != "" && r.fixedByNamespace[key] {
			key.level = finding.Fixed
		}
		key.level = lint.AdjustFlagLevel(key.kind, key.level, keyMapping)
		add(key, count)
	}
	for name, count := range r.gatheringCounts {
		add(classifyGathering(name, keyMapping), count)
	}
	for source, count := range r.unmappableCounts {
		if keyMapping != nil {
			add(findingKey{source, finding.Breaks, lint.UnmappableMessage}, count)
		}
	}
	for _, group := range r.groups {
		if key, keys := group.classifyUnder(keyMapping, mode); key.message != "" {
			addExample(add(key, group.count), keys)
		}
	}
	// A command that ran is reported in preference to the rejection that it causes.
	reported := map[findingKey]bool{}
	for key := range found {
		reported[findingKey{key.findingSource, key.level, ""}] = true
	}
	for _, call := range r.sampledCalls {
		if key := call.classifyUnder(keyMapping); key.message != "" && !reported[findingKey{key.findingSource, key.level, ""}] {
			add(key, call.count)
		}
	}
	var findings []finding.Finding
	for _, f := range found {
		findings = append(findings, *f)
	}
	slices.SortFunc(findings, func(a, b finding.Finding) int {
		return cmp.Or(cmp.Compare(a.Level, b.Level), cmp.Compare(a.Kind, b.Kind), cmp.Compare(b.Count, a.Count),
			cmp.Compare(a.Subject, b.Subject), cmp.Compare(a.Message, b.Message))
	})
	return truncateFindings(findings)
}

// FindRequiredMode returns the lowest mode that serves the groups that span slots under keyMapping, apart from those that none serves.
func (r *Record) FindRequiredMode(keyMapping *slots.Naming) commands.CrossSlotMode {
	mode := commands.CrossSlotReject
	for _, group := range r.groups {
		if group.requiredMode > mode && group.requiredMode != commands.CrossSlotNever && group.FindConflict(keyMapping) != nil {
			mode = group.requiredMode
		}
	}
	return mode
}

// CountSplitGroups returns, by their kind, how often groups spanned slots under keyMapping that only commands.CrossSlotSplit serves.
func (r *Record) CountSplitGroups(keyMapping *slots.Naming) map[finding.Kind]int {
	counts := map[finding.Kind]int{}
	for _, group := range r.groups {
		if group.requiredMode == commands.CrossSlotSplit && group.FindConflict(keyMapping) != nil {
			counts[group.source.kind] += group.count
		}
	}
	return counts
}

// classifyGathering returns the finding for the gathering command called name under keyMapping.
func classifyGathering(name string, keyMapping *slots.Naming) findingKey {
	source := findingSource{finding.WholeKeyspace, name}
	if keyMapping != nil {
		return findingKey{source, finding.Breaks, "the proxy refuses it under key rules or a namespace, because the module indexes stored names"}
	}
	return findingKey{source, finding.Unknown, "the proxy serves it only if the cluster's build of the module gathers from all shards"}
}

// classifyUnder returns the finding for g under keyMapping and mode, and example keys. An empty message means no finding.
func (g observedGroup) classifyUnder(keyMapping *slots.Naming, mode commands.CrossSlotMode) (findingKey, []placement.Key) {
	switch level, message, keys := g.describeConflict(keyMapping); {
	case keys == nil:
	case g.requiredMode == commands.CrossSlotNever:
		return findingKey{g.source, level, message}, keys
	case g.requiredMode > mode:
		return findingKey{g.source, level, message + ", which needs --cross-slot " + g.requiredMode.String()}, keys
	case g.requiredMode == commands.CrossSlotSafe:
		return findingKey{g.source, finding.Harmless, servedMessages[g.source.kind]}, keys
	default:
		return findingKey{g.source, finding.Fixed, servedMessages[g.source.kind]}, keys
	}
	if _, message, keys := g.describeConflict(nil); keys != nil && g.requiredMode > min(mode, commands.CrossSlotSafe) {
		return findingKey{g.source, finding.Fixed, message}, keys
	}
	message := harmlessMessages[g.source.kind]
	if g.Keyless {
		message = "it declares no keys, and the proxy routes it by those that it builds"
	}
	return findingKey{g.source, finding.Harmless, message}, g.Keys[:min(2, len(g.Keys))]
}

// describeConflict returns the level and message for the keys of g that conflict under keyMapping, which are nil if none do.
func (g observedGroup) describeConflict(keyMapping *slots.Naming) (finding.Level, string, []placement.Key) {
	keys := g.FindConflict(keyMapping)
	switch {
	case keys == nil || !g.Keyless:
		return finding.Breaks, conflictMessages[g.source.kind], keys
	case (placement.Group{Keys: g.Keys}).FindConflict(keyMapping) != nil:
		return finding.Breaks, "it declares no keys, and those that it uses span slots", keys
	case g.IsRoutedTo == nil && g.source.kind == finding.UndeclaredKey:
		return finding.Unknown, "it declares no keys, and its source, by which the proxy routes it, was not seen; pass its file too", keys
	}
	return finding.Breaks, "it declares no keys, and the proxy cannot derive their slot from its arguments; pass them in KEYS", keys
}

// addExample adds keys to f.Examples, unless they are a duplicate or f has maxExamples.
func addExample(f *finding.Finding, keys []placement.Key) {
	if len(f.Examples) == maxExamples {
		return
	}
	var names []string
	for _, key := range keys {
		names = append(names, key.String())
	}
	if !slices.ContainsFunc(f.Examples, func(other []string) bool { return slices.Equal(other, names) }) {
		f.Examples = append(f.Examples, names)
	}
}

// truncateFindings keeps the first maxSubjects findings of each kind and level in sorted, and aggregates the others.
func truncateFindings(sorted []finding.Finding) []finding.Finding {
	var kept []finding.Finding
	runLength := 0
	for i, f := range sorted {
		if runLength++; i > 0 && (f.Kind != sorted[i-1].Kind || f.Level != sorted[i-1].Level) {
			runLength = 1
		}
		switch {
		case runLength <= maxSubjects:
			kept = append(kept, f)
		case runLength == maxSubjects+1:
			kept = append(kept, finding.Finding{Level: f.Level, Kind: f.Kind,
				Subject: "others", Message: "less frequent, and not listed", Count: f.Count})
		default:
			kept[len(kept)-1].Count += f.Count
		}
	}
	return kept
}
