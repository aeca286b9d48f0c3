package check

import (
	"fmt"
	"slices"
	"strings"

	"github.com/slotwise/slotwise/internal/check/finding"
	"github.com/slotwise/slotwise/internal/check/placement"
	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/slots"
)

// proposedNamespace has an arbitrary name: all namespaces behave alike. The name is valid, so there is no error.
var proposedNamespace, _ = slots.NewNamespace("app")

// settings are those of a proxy that decide whether traffic works. The zero value is the default.
type settings struct {
	keyMapping *slots.Naming
	mode       commands.CrossSlotMode
}

// newProposal returns a Proposal that has only s.
func (s settings) newProposal() *Proposal {
	return &Proposal{CrossSlot: s.mode.String(), KeyRules: s.keyMapping.Rules(), Namespace: s.keyMapping.Namespace()}
}

// proposeSettings returns configured if the traffic works with it, and otherwise the settings that keep the most data sharded.
// So a key mapping covers only what no mode serves, and the mode is the lowest one that serves the rest.
func (o *observation) proposeSettings(sampledKeys []placement.Key, configured settings) settings {
	evidence := o.buildEvidence(sampledKeys)
	if evidence.IsSatisfiedBy(configured.keyMapping) && o.record.FindRequiredMode(configured.keyMapping) <= configured.mode {
		return configured
	}
	keyMapping := proposeKeyMapping(evidence, configured.keyMapping)
	return settings{keyMapping, max(o.record.FindRequiredMode(keyMapping), commands.CrossSlotSafe)}
}

// buildEvidence returns what a key mapping must satisfy in every mode. It omits problems that not even a namespace fixes, such as
// a script that uses two databases.
func (o *observation) buildEvidence(sampledKeys []placement.Key) placement.Evidence {
	return placement.Evidence{
		Keys: sampledKeys,
		Groups: slices.DeleteFunc(o.record.ListGroups(commands.CrossSlotSplit), func(g placement.Group) bool {
			return g.FindConflict(proposedNamespace) != nil && g.FindConflict(nil) != nil
		}),
		Constraints:    slices.DeleteFunc(o.record.ListConstraints(), func(isMet placement.Constraint) bool { return !isMet(proposedNamespace) }),
		NeedsNamespace: slices.ContainsFunc(o.listDatabases(), func(d Database) bool { return d.Number > slots.MaxDatabase }),
	}
}

// proposeKeyMapping returns no key mapping, key rules or a namespace: the first that satisfies evidence. It prefers configured
// to another mapping of the same kind.
func proposeKeyMapping(evidence placement.Evidence, configured *slots.Naming) *slots.Naming {
	switch {
	case evidence.IsSatisfiedBy(nil):
		return nil
	case configured.Namespace() == "" && evidence.IsSatisfiedBy(configured):
		return configured
	}
	if rules := placement.ProposeRules(evidence); rules != nil {
		return rules
	}
	if configured.Namespace() != "" {
		return configured
	}
	return proposedNamespace
}

// listTradeoffs returns what each of the proposed settings gives up, for the observed traffic and sampledKeys.
func (o *observation) listTradeoffs(sampledKeys []placement.Key, proposed settings) (tradeoffs []Tradeoff) {
	if proposed.mode == commands.CrossSlotSplit {
		counts := o.record.CountSplitGroups(proposed.keyMapping)
		var sentences []string
		if count := counts[finding.CrossSlotTransaction]; count > 0 {
			sentences = append(sentences, fmt.Sprintf("A MULTI over several slots (seen %s) is atomic only within each slot: "+
				"other clients can see a part of it, and a failure can leave a part of it done.", formatCount(count, "time")))
		}
		if count := counts[finding.CrossSlotCommand]; count > 0 {
			sentences = append(sentences, fmt.Sprintf("A command such as RENAME, LMOVE or MSETNX over several slots (seen %s) is not "+
				"isolated from other clients, and a node's crash can lose or repeat a move.", formatCount(count, "time")))
		}
		tradeoffs = append(tradeoffs, Tradeoff{"cross-slot", strings.Join(sentences, " ")})
	}
	switch {
	case proposed.keyMapping.Namespace() != "":
		tradeoffs = append(tradeoffs, Tradeoff{"namespace", "All keys of a database are in one slot, so one shard holds and serves them. " +
			"Every key is stored under another name."})
	case proposed.keyMapping != nil:
		renamedCount, tagCount := countRenamedKeys(sampledKeys, proposed.keyMapping)
		tradeoffs = append(tradeoffs, Tradeoff{"key-rule", fmt.Sprintf("Keys that get the same hash tag are on one shard, and are stored "+
			"under other names. In the sample, that puts %s under %s; the other keys stay sharded as they are.",
			formatCount(renamedCount, "key"), formatCount(tagCount, "tag"))})
	}
	return tradeoffs
}

// countRenamedKeys returns how many distinct keys get another name under keyMapping, and how many hash tags those get.
func countRenamedKeys(keys []placement.Key, keyMapping *slots.Naming) (keyCount, tagCount int) {
	renamedKeys, tags := map[placement.Key]bool{}, map[string]bool{}
	for _, key := range keys {
		if prefix, _ := keyMapping.AppendPrefix(nil, []byte(key.Name), 0); len(prefix) > 0 && key.Kind == placement.Plain {
			renamedKeys[key], tags[string(prefix)] = true, true
		}
	}
	return len(renamedKeys), len(tags)
}
