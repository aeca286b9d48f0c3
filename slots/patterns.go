package slots

import (
	"bytes"
	"fmt"
	"slices"
)

// AppendSortPrefix is AppendPrefix for a BY or GET pattern of SORT. It fails unless all the keys that the pattern can
// name get the same "{tag}" from key rules. If their slots differ, a database prefix has "????" as its tag, for which a node
// rejects the pattern.
func (n *Naming) AppendSortPrefix(dst, pattern []byte, database int) ([]byte, error) {
	// Servers look for "#", the star and the arrow as in a C string.
	visible, _, _ := bytes.Cut(pattern, []byte{0})
	if n == nil || string(visible) == "#" {
		return dst, nil
	}
	if n.namespace != "" {
		return n.AppendPrefix(dst, pattern, database)
	}
	head, afterStar, hasStar := bytes.Cut(visible, []byte("*"))
	if !hasStar {
		return dst, nil
	}
	tail := pattern[len(head)+1:]
	if beforeArrow, field, _ := bytes.Cut(afterStar, []byte("->")); len(field) > 0 {
		tail = beforeArrow
	}
	if len(head) > 0 && head[0] == '{' {
		_, name, _ := cutTag(head)
		if rule := n.findCandidateRule(name, tail); rule != nil {
			return dst, newMixedPatternError(pattern, rule) // the pattern could expand to a stored name
		}
	}
	if !n.emulatesDatabases || database == 0 {
		return n.appendSharedPrefix(dst, pattern, head, tail)
	}
	rulePrefix, err := n.appendSharedPrefix(nil, pattern, head, tail)
	if err != nil {
		return dst, err
	}
	return append(appendPatternPrefix(dst, slices.Concat(rulePrefix, head), database), rulePrefix...), nil
}

// AppendGlobPrefix is AppendPrefix for a pattern of KEYS or SCAN. It fails unless the text before the first wildcard
// gives every match the same prefix. The prefix needs no escaping. A pattern that begins with a tag of its own can also
// find the stored names of other keys. For an emulated database, pass database 0 and then use AppendDatabasePattern.
func (n *Naming) AppendGlobPrefix(dst, pattern []byte, database int) ([]byte, error) {
	wildcard := bytes.IndexAny(pattern, `*?[\`)
	if n == nil || n.namespace != "" || wildcard < 0 {
		return n.AppendPrefix(dst, pattern, database)
	}
	return n.appendSharedPrefix(dst, pattern, pattern[:wildcard], nil)
}

// AppendHeadPrefix appends the "{tag}" that key rules give every key that starts with head, or nothing if they rename none. ok
// is false if that depends on the rest of the key.
func (n *Naming) AppendHeadPrefix(dst, head []byte) (_ []byte, ok bool) {
	if n == nil {
		return dst, true
	}
	dst, mixedRule := n.appendRulePrefix(dst, head, nil)
	return dst, mixedRule == nil
}

// appendSharedPrefix is appendRulePrefix with an error that names pattern.
func (n *Naming) appendSharedPrefix(dst, pattern, head, tail []byte) ([]byte, error) {
	dst, mixedRule := n.appendRulePrefix(dst, head, tail)
	if mixedRule != nil {
		return dst, newMixedPatternError(pattern, mixedRule)
	}
	return dst, nil
}

// appendRulePrefix appends the prefix of every name that is head, any text, and tail. If their prefixes differ, it appends
// nothing and returns the rule that is the cause.
func (n *Naming) appendRulePrefix(dst, head, tail []byte) (_ []byte, mixedRule *Rule) {
	rule := n.findCandidateRule(head, tail)
	if rule == nil {
		return dst, nil
	}
	// No rule holds a NUL, so one that matches this name matches all of them.
	sample := append(append(append(make([]byte, 0, 128), head...), 0), tail...)
	start, end, ok := rule.matchKey(sample)
	if !ok || end > len(head) && rule.Open.Literal != rule.Close.Literal || !isValidTag(sample[start:end]) {
		return dst, rule
	}
	return appendTag(dst, sample[start:end]), nil
}

func newMixedPatternError(pattern []byte, rule *Rule) error {
	return fmt.Errorf("pattern %.100q can name keys that key rule '%s' does not give one hash tag", pattern, rule.Text)
}

// findCandidateRule returns the first rule that could match a key that starts with head and ends with tail.
func (n *Naming) findCandidateRule(head, tail []byte) *Rule {
	for i := range n.rules {
		literals := n.rules[i].Literals
		first, last := literals[0], literals[len(literals)-1]
		hasStar := len(literals) > 1
		if (bytes.HasPrefix(first, head) || hasStar && bytes.HasPrefix(head, first)) &&
			(bytes.HasSuffix(last, tail) || hasStar && bytes.HasSuffix(tail, last)) {
			return &n.rules[i]
		}
	}
	return nil
}
