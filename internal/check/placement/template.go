package placement

import (
	"cmp"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/slotwise/slotwise/slots"
)

const wildcard = "*"

// ruleTemplate is a key rule under construction: the leading words that become the hash tag of a family of keys.
type ruleTemplate struct {
	// Each of words is a literal or wildcard.
	words     []string
	separator string
	// tagLastWordOnly restricts the tag to the last word, an identifier that other key families contain too.
	tagLastWordOnly bool
	// matchesExact is true if some keys end after words, and matchesLonger if some have more words.
	matchesExact, matchesLonger bool
	// tentative is true if the last word may be one of many queue or tenant names. widenTemplates decides.
	tentative bool
}

// formatRules returns the key rules for t. The longer rule is first, because a trailing wildcard of the shorter one
// matches the rest of a key.
func (t ruleTemplate) formatRules() []string {
	tagStart := 0
	if t.tagLastWordOnly {
		tagStart = len(t.words) - 1
	}
	words := slices.Clone(t.words)
	words[tagStart] = "{" + words[tagStart]
	tagged := strings.Join(words, t.separator) + "}"
	var rules []string
	if t.matchesLonger {
		rules = append(rules, tagged+t.separator+wildcard)
	}
	if t.matchesExact {
		rules = append(rules, tagged)
	}
	return rules
}

// overlapsWith reports whether some key matches both t and other.
func (t ruleTemplate) overlapsWith(other ruleTemplate) bool {
	for i := range min(len(t.words), len(other.words)) {
		if a, b := t.words[i], other.words[i]; a != b && a != wildcard && b != wildcard {
			return false
		}
	}
	return t.separator == other.separator
}

// unionWith returns the narrowest template that gives one tag to any keys that t or other gives one tag.
func (t ruleTemplate) unionWith(other ruleTemplate) ruleTemplate {
	if len(other.words) < len(t.words) {
		t, other = other, t
	}
	t.words = slices.Clone(t.words)
	for i := range t.words {
		if other.words[i] != t.words[i] {
			t.words[i] = wildcard
		}
	}
	if len(other.words) > len(t.words) {
		t.matchesLonger = true
		return t
	}
	t.matchesExact, t.matchesLonger = t.matchesExact || other.matchesExact, t.matchesLonger || other.matchesLonger
	t.tagLastWordOnly, t.tentative = t.tagLastWordOnly || other.tagLastWordOnly, t.tentative || other.tentative
	return t
}

// isIdentifier reports whether word looks generated: "42", a UUID, a digest or an email address, but not "v2".
func isIdentifier(word string) bool {
	const minTokenLength = 8
	digit := strings.IndexFunc(word, unicode.IsDigit)
	return digit == 0 || digit > 0 && len(word) >= minTokenLength || strings.Contains(word, "@")
}

// newRuleTemplate returns the template of the first depth words of name, with wildcards for identifiers.
func newRuleTemplate(name []string, depth int, separator string) ruleTemplate {
	t := ruleTemplate{words: slices.Clone(name[:depth]), separator: separator}
	t.matchesExact, t.matchesLonger = len(name) == depth, len(name) > depth
	for i, word := range t.words {
		if isIdentifier(word) {
			t.words[i] = wildcard
		}
	}
	return t
}

// splitGroup holds the key names of a Group, split into words at separator.
type splitGroup struct {
	names     [][]string
	separator string
	// commonWordCount is the number of leading words that all names share.
	commonWordCount int
}

// splitKeyNames splits the names of g at ":", or at another separator if they then share no leading word.
func splitKeyNames(g Group) splitGroup {
	s := splitAtSeparator(g, ":")
	// The only shared separator may be inside a word, as in "job-1" and "job-2:log".
	if s.commonWordCount == 0 {
		return splitAtSeparator(g, cmp.Or(suggestSeparator(g), s.separator))
	}
	return s
}

func splitAtSeparator(g Group, separator string) splitGroup {
	s := splitGroup{separator: separator}
	for i, key := range g.Keys {
		words := strings.Split(key.Name, s.separator)
		if s.names = append(s.names, words); i == 0 {
			s.commonWordCount = len(words)
		}
		for s.commonWordCount > len(words) || !slices.Equal(words[:s.commonWordCount], s.names[0][:s.commonWordCount]) {
			s.commonWordCount = min(s.commonWordCount-1, len(words))
		}
	}
	return s
}

// suggestSeparator returns the byte before the trailing wildcard of the rule that slots.SuggestRule returns, or "".
func suggestSeparator(g Group) string {
	names := make([][]byte, len(g.Keys))
	for i, key := range g.Keys {
		names[i] = []byte(key.Name)
	}
	rule := strings.TrimSuffix(slots.SuggestRule(names), wildcard)
	return rule[max(0, len(rule)-1):]
}

// tagByUnnumberedName returns a template that tags names such as report1 and report2, which differ only in the digits that end their
// last word, by all that precedes those. It falls back to tagByIdentifier for other names.
func (s splitGroup) tagByUnnumberedName() []ruleTemplate {
	trimNumber := func(name []string) string { return strings.TrimRight(strings.Join(name, s.separator), "0123456789") }
	prefix := trimNumber(s.names[0])
	if last, _ := utf8.DecodeLastRuneInString(prefix); !unicode.IsLetter(last) || slices.ContainsFunc(strings.Split(prefix, s.separator), isIdentifier) ||
		slices.ContainsFunc(s.names, func(name []string) bool { return trimNumber(name) != prefix }) {
		return s.tagByIdentifier()
	}
	return []ruleTemplate{{words: []string{prefix}, matchesLonger: true}}
}

// tagByIdentifier returns templates that tag names such as stock:555 and sold:555 by their common identifier. It falls
// back to tagByPrefix if there is none, or if the common leading words include an identifier.
func (s splitGroup) tagByIdentifier() []ruleTemplate {
	first := s.names[0]
	index := slices.IndexFunc(first, isIdentifier)
	if index < s.commonWordCount {
		return s.tagByPrefix()
	}
	var templates []ruleTemplate
	for _, name := range s.names {
		depth := slices.Index(name, first[index]) + 1
		if depth < 2 {
			return s.tagByPrefix()
		}
		template := newRuleTemplate(name, depth, s.separator)
		template.tagLastWordOnly = true
		templates = append(templates, template)
	}
	return templates
}

// tagByPrefix returns templates that tag the names by their common leading words, up to the last identifier in those.
func (s splitGroup) tagByPrefix() []ruleTemplate {
	depth := s.commonWordCount
	// In product:555:stock:eu and product:555:stock:us the entity is product:555.
	for i, word := range slices.Backward(s.names[0][:s.commonWordCount]) {
		if isIdentifier(word) {
			depth = i + 1
			break
		}
	}
	return s.tagByLeadingWords(depth)
}

// tagByFirstWord returns templates that tag the names by their common first word, such as an application's prefix.
func (s splitGroup) tagByFirstWord() []ruleTemplate {
	return s.tagByLeadingWords(min(1, s.commonWordCount))
}

// tagByLeadingWords returns a template of the first depth words of each name, or nil if depth is 0.
func (s splitGroup) tagByLeadingWords(depth int) []ruleTemplate {
	if depth == 0 {
		return nil
	}
	var templates []ruleTemplate
	for _, name := range s.names {
		template := newRuleTemplate(name, depth, s.separator)
		// In shop:cart:1, "cart" names a type. In bull:mail:wait, "mail" may be anything.
		template.tentative = depth > 1 && (len(name) == depth || !isIdentifier(name[depth]))
		templates = append(templates, template)
	}
	return templates
}
