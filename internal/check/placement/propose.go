package placement

import (
	"cmp"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/slotwise/slotwise/slots"
)

// ProposeRules returns the narrowest key rules that it finds to satisfy e, or nil. Words that resemble identifiers or
// queue names become wildcards, so that the rules also cover keys that were not observed.
func ProposeRules(e Evidence) *slots.Naming {
	if e.NeedsNamespace {
		return nil
	}
	// Unrelated keys get their own strategy, so that one library cannot force wide rules on another.
	var rules []string
	for _, groups := range partitionGroups(e.Groups) {
		rules = append(rules, findRules(Evidence{Groups: groups, Keys: e.Keys}).Rules()...)
	}
	keyMapping, err := slots.NewRules(rules)
	if err != nil || keyMapping == nil || !e.IsSatisfiedBy(keyMapping) {
		if keyMapping = findRules(e); keyMapping == nil {
			return nil
		}
	}
	return removeRedundantRules(e, narrowRules(e, keyMapping))
}

// findRules returns the rules of the first strategy that satisfies e, or nil.
func findRules(e Evidence) *slots.Naming {
	type tagStrategy = func(splitGroup) []ruleTemplate
	for _, strategy := range []tagStrategy{splitGroup.tagByUnnumberedName, splitGroup.tagByIdentifier, splitGroup.tagByPrefix, splitGroup.tagByFirstWord} {
		if keyMapping := searchRules(e, strategy); keyMapping != nil && e.IsSatisfiedBy(keyMapping) {
			return keyMapping
		}
	}
	return nil
}

// removeRedundantRules deletes rules from keyMapping, which satisfies e, until e requires each remaining one. That
// includes every rule that an earlier one shadows. Rules with the shortest text, which match the most keys, are tried first.
func removeRedundantRules(e Evidence, keyMapping *slots.Naming) *slots.Naming {
	for isMinimal := false; !isMinimal; {
		isMinimal = true
		candidates := keyMapping.Rules()
		slices.SortStableFunc(candidates, func(a, b string) int { return cmp.Compare(len(a), len(b)) })
		for _, candidate := range candidates {
			rules := keyMapping.Rules()
			index := slices.Index(rules, candidate)
			// A subset of valid rules is valid.
			if reduced, _ := slots.NewRules(slices.Delete(rules, index, index+1)); e.IsSatisfiedBy(reduced) {
				keyMapping, isMinimal = reduced, false
			}
		}
	}
	return keyMapping
}

// searchRules builds rules from the templates that strategy returns for each conflicting group of e, or returns nil. A
// new rule can separate keys that shared a slot, so it iterates until the rules stop changing.
func searchRules(e Evidence, strategy func(splitGroup) []ruleTemplate) *slots.Naming {
	const maxRounds = 8
	var templates []ruleTemplate
	var keyMapping *slots.Naming
	for range maxRounds {
		for _, group := range e.Groups {
			if group.FindConflict(keyMapping) == nil {
				continue
			}
			required := strategy(splitKeyNames(group))
			if required == nil || group.Keyless && group.IsRoutedTo == nil {
				return nil
			}
			for _, template := range required {
				templates = mergeTemplate(templates, template)
			}
			if len(templates) > slots.MaxRules {
				if templates = widenTemplates(templates, nil); len(templates) > slots.MaxRules {
					return nil
				}
			}
		}
		templates = widenTemplates(templates, e.Keys)
		var rules []string
		for _, template := range templates {
			rules = append(rules, template.formatRules()...)
		}
		if slices.Equal(rules, keyMapping.Rules()) {
			break
		}
		var err error
		// Settings are text, so a rule with invalid UTF-8 could not be configured.
		if keyMapping, err = slots.NewRules(rules); err != nil || strings.ContainsRune(strings.Join(rules, ""), utf8.RuneError) {
			return nil
		}
	}
	return keyMapping
}

// mergeTemplate inserts template into the sorted templates, after merging it with each one that it overlaps.
func mergeTemplate(templates []ruleTemplate, template ruleTemplate) []ruleTemplate {
	for {
		index := slices.IndexFunc(templates, template.overlapsWith)
		if index < 0 {
			break
		}
		template = template.unionWith(templates[index])
		templates = slices.Delete(templates, index, index+1)
	}
	index, _ := slices.BinarySearchFunc(templates, template, func(a, b ruleTemplate) int { return slices.Compare(a.words, b.words) })
	return slices.Insert(templates, index, template)
}

// widenTemplates replaces each tentative last word with a wildcard, unless that would match unrelated names in keys.
func widenTemplates(templates []ruleTemplate, keys []Key) []ruleTemplate {
	var widened []ruleTemplate
	for _, template := range templates {
		if template.tentative && !hasUnrelatedSiblings(template, keys) {
			template.words = slices.Concat(template.words[:len(template.words)-1], []string{wildcard})
		}
		template.tentative = false
		widened = mergeTemplate(widened, template)
	}
	return widened
}

// hasUnrelatedSiblings reports whether keys has siblings of t, names that differ in t's last word, and none of them
// continues with a word that t's own keys continue with. bull:sms:meta is related to bull:mail:meta, but app:session:9
// is unrelated to app:stats:hits.
func hasUnrelatedSiblings(t ruleTemplate, keys []Key) bool {
	last := len(t.words) - 1
	parent := ruleTemplate{words: t.words[:last], separator: t.separator}
	nextWords := map[string]map[string]bool{}
	for _, key := range keys {
		words := strings.Split(key.Name, t.separator)
		if len(words) <= last+1 || !parent.overlapsWith(ruleTemplate{words: words, separator: t.separator}) {
			continue
		}
		if nextWords[words[last]] == nil {
			nextWords[words[last]] = map[string]bool{}
		}
		if next := words[last+1]; !isIdentifier(next) {
			nextWords[words[last]][next] = true
		}
	}
	ownWords := nextWords[t.words[last]]
	delete(nextWords, t.words[last])
	for _, siblingWords := range nextWords {
		for word := range siblingWords {
			if ownWords[word] {
				return false
			}
		}
	}
	return len(nextWords) > 0
}
