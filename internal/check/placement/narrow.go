package placement

import (
	"maps"
	"slices"
	"strings"
	"unicode"

	"github.com/slotwise/slotwise/internal/check/finding"
	"github.com/slotwise/slotwise/slots"
)

// partitionGroups divides groups so that no two partitions have keys that begin with the same word. It returns nil if there
// are more partitions than a key mapping can have rules.
func partitionGroups(groups []Group) (partitions [][]Group) {
	parents := map[string]string{}
	findRoot := func(key Key) string {
		word := key.Name
		if end := strings.IndexFunc(word, func(r rune) bool { return !unicode.IsLetter(r) }); end >= 0 {
			word = word[:end]
		}
		for parent, exists := parents[word]; exists; parent, exists = parents[word] {
			if grandparent, exists := parents[parent]; exists {
				parents[word] = grandparent
			}
			word = parent
		}
		return word
	}
	for _, group := range groups {
		root := findRoot(group.Keys[0])
		for _, key := range group.Keys[1:] {
			if other := findRoot(key); other != root {
				parents[other] = root
			}
		}
	}
	groupsByRoot := map[string][]Group{}
	for _, group := range groups {
		root := findRoot(group.Keys[0])
		groupsByRoot[root] = append(groupsByRoot[root], group)
	}
	if len(groupsByRoot) > slots.MaxRules {
		return nil
	}
	for _, root := range slices.Sorted(maps.Keys(groupsByRoot)) {
		partitions = append(partitions, groupsByRoot[root])
	}
	return partitions
}

// narrowRules replaces a rule of keyMapping, which satisfies e, such as {shop}:* with rules such as {shop}:account:* and
// {shop}:total, if most keys that it matches then stay sharded. Otherwise the wide rule is better, since it also covers
// the groups that were not observed.
func narrowRules(e Evidence, keyMapping *slots.Naming) *slots.Naming {
	for pending := keyMapping.Rules(); len(pending) > 0; pending = pending[1:] {
		replacements := listNarrowerRules(e.Groups, pending[0])
		if replacements == nil || 2*countMatchingKeys(e, replacements...) >= countMatchingKeys(e, pending[0]) {
			continue
		}
		rules := keyMapping.Rules()
		index := slices.Index(rules, pending[0])
		if narrowed, err := slots.NewRules(slices.Replace(rules, index, index+1, replacements...)); err == nil && e.IsSatisfiedBy(narrowed) {
			keyMapping, pending = narrowed, append(pending, replacements...)
		}
	}
	return keyMapping
}

// listNarrowerRules returns a rule for each word with which keys of groups continue at the final wildcard of rule. It returns
// nil unless rule ends in a separator and a wildcard, and no such word is an identifier.
func listNarrowerRules(groups []Group, rule string) []string {
	prefix, isOpen := strings.CutSuffix(rule, wildcard)
	if !isOpen || strings.HasSuffix(prefix, "}") {
		return nil
	}
	keyMapping, _ := slots.NewRules([]string{rule}) // a subset of valid rules is valid
	separator, rules := prefix[len(prefix)-1:], map[string]bool{}
	depth := strings.Count(prefix, separator)
	for _, group := range groups {
		for _, key := range group.Keys {
			if !isRenamedBy(key, keyMapping) {
				continue
			}
			switch words := strings.Split(key.Name, separator); {
			case len(words) <= depth || isIdentifier(words[depth]) || finding.QuoteIfNeeded(words[depth]) != words[depth]:
				return nil
			case len(words) == depth+1:
				rules[prefix+words[depth]] = true
			default:
				rules[prefix+words[depth]+separator+wildcard] = true
			}
		}
	}
	return slices.Sorted(maps.Keys(rules))
}

// countMatchingKeys returns the number of distinct sampled keys of e that match one of rules. All match invalid rules.
func countMatchingKeys(e Evidence, rules ...string) int {
	keyMapping, err := slots.NewRules(rules)
	matching := map[Key]bool{}
	for _, key := range e.Keys {
		if err != nil || isRenamedBy(key, keyMapping) {
			matching[key] = true
		}
	}
	return len(matching)
}

func isRenamedBy(key Key, keyMapping *slots.Naming) bool {
	prefix, _ := keyMapping.AppendPrefix(nil, []byte(key.Name), 0)
	return len(prefix) > 0
}
