package scripts

import (
	"bytes"
	"fmt"
	"slices"
	"strings"

	"github.com/slotwise/slotwise/slots"
)

// namespaceArgument is the KeyMappingArgument of every namespace: the hash tag is taken from the keys.
const namespaceArgument = "namespace"

// KeyMappingArgument returns the last argument of a call to a wrapper function. Compute it once. The argument is data,
// never code, so a caller gains nothing by forging it. Stored libraries parse it, so it is part of their format.
//
// Each rule is a line of six tab-separated fields: the Lua pattern that captures the tag, the rule's text, its first
// and last literals, "*" if it has a wildcard, and, if the tag has one, a pattern that captures the tag's end offset.
func KeyMappingArgument(keyMapping *slots.Naming) []byte {
	if keyMapping.Namespace() != "" {
		return []byte(namespaceArgument)
	}
	var lines []byte
	rules := keyMapping.ParsedRules()
	for i, rule := range rules {
		star, tagEndPattern := "", ""
		if len(rule.Literals) > 1 {
			star = "*"
		}
		if rule.Open.Literal != rule.Close.Literal {
			tagEndPattern = translateRule(rule, "", "()")
		}
		lines = append(lines, strings.Join([]string{
			buildTagPattern(rules, i), rule.Text, string(rule.Literals[0]),
			string(rule.Literals[len(rule.Literals)-1]), star, tagEndPattern,
		}, "\t")+"\n"...)
	}
	return lines
}

// newRulesReplacer substitutes the key rules into rules_script.lua: $RULES is the KeyMappingArgument, $MATCHER defines
// find_rule, and $MATCH_PREFIX parses the first stored key if its rule has a stable prefix.
func newRulesReplacer(keyMapping *slots.Naming) *strings.Replacer {
	var patterns, matchPrefix strings.Builder
	rules := keyMapping.ParsedRules()
	for i, rule := range rules {
		patterns.WriteString(quoteLua(buildTagPattern(rules, i)) + ",")
		if hasStablePrefix(rules, i) {
			stored := "^(({([^{}]+)})(" + strings.TrimPrefix(translateRule(rule, "(", ")"), "^") + "))"
			fmt.Fprintf(&matchPrefix, "if home and not stem then stored_stem,stem_prefix,given,stem,tag=string.match(home,%s) end ", quoteLua(stored))
		}
	}
	return strings.NewReplacer("$RULES", quoteLua(string(KeyMappingArgument(keyMapping))), "$MATCH_PREFIX", matchPrefix.String(),
		"$MATCHER", "local patterns={"+patterns.String()+"} "+joinPrologues("rule_matcher"))
}

// buildTagPattern returns a Lua pattern that captures the tag of rules[i], and the end of its stable prefix if any.
func buildTagPattern(rules []slots.Rule, i int) string {
	pattern := translateRule(rules[i], "(", ")")
	if hasStablePrefix(rules, i) {
		return pattern + "()"
	}
	return pattern
}

// hasStablePrefix reports whether all keys that begin with a match of the pattern of rules[i] get the same tag,
// regardless of the other rules. The Lua code calls that prefix "stem".
func hasStablePrefix(rules []slots.Rule, i int) bool {
	rule := rules[i]
	first := rule.Literals[0]
	mayBeginWithBrace := len(first) == 0 && rule.Open != slots.Mark{}
	mayBeShadowed := slices.ContainsFunc(rules[:i], func(earlier slots.Rule) bool {
		return bytes.HasPrefix(first, earlier.Literals[0]) || bytes.HasPrefix(earlier.Literals[0], first)
	})
	return hasTrailingWildcard(rule) && !mayBeginWithBrace && !mayBeShadowed
}

// hasTrailingWildcard reports whether rule ends with a "*" outside its braces.
func hasTrailingWildcard(rule slots.Rule) bool { return strings.HasSuffix(rule.Text, "*") }

// translateRule converts rule to a Lua pattern, with tagStart and tagEnd substituted for its braces.
func translateRule(rule slots.Rule, tagStart, tagEnd string) string {
	var pattern strings.Builder
	pattern.WriteString("^")
	last := len(rule.Literals) - 1
	for i, literal := range rule.Literals {
		switch {
		case i == 0:
		case i == last && hasTrailingWildcard(rule):
			return pattern.String()
		case i == last:
			pattern.WriteString(".*")
		case len(literal) == 1:
			// Faster than ".-", and it never backtracks.
			pattern.WriteString("[^" + escapePatternByte(literal[0]) + "]*")
		default:
			pattern.WriteString(".-")
		}
		for offset := range len(literal) + 1 {
			position := slots.Mark{Literal: i, Offset: offset}
			if position == rule.Open {
				pattern.WriteString(tagStart)
			}
			if position == rule.Close {
				pattern.WriteString(tagEnd)
			}
			if offset < len(literal) {
				pattern.WriteString(escapePatternByte(literal[offset]))
			}
		}
	}
	return pattern.String() + "$"
}

func escapePatternByte(b byte) string {
	if strings.IndexByte("^$()%.+-", b) >= 0 {
		return string([]byte{'%', b})
	}
	return string([]byte{b})
}
