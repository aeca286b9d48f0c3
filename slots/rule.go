package slots

import (
	"bytes"
	"errors"
	"fmt"
	"strings"
	"unicode"
)

// MaxRuleBytes is the length of the longest rule.
const MaxRuleBytes = 256

// Rule is a parsed key rule. It must not be changed.
type Rule struct {
	Text string
	// Literals are the runs of text around the stars, without the braces. There is one more than there are stars, and
	// only the outer two may be empty.
	Literals [][]byte
	// Open and Close are the positions of the braces.
	Open, Close Mark
}

// Mark is a position in a Rule: Offset bytes into Literals[Literal].
type Mark struct{ Literal, Offset int }

func parseRule(text string) (Rule, error) {
	if err := checkRule(text); err != nil {
		return Rule{}, fmt.Errorf("key rule %.*q: %w", MaxRuleBytes, text, err)
	}
	r := Rule{Text: text, Literals: [][]byte{nil}}
	for _, b := range []byte(text) {
		last := len(r.Literals) - 1
		switch b {
		case '*':
			r.Literals = append(r.Literals, nil)
		case '{':
			r.Open = Mark{last, len(r.Literals[last])}
		case '}':
			r.Close = Mark{last, len(r.Literals[last])}
		default:
			r.Literals[last] = append(r.Literals[last], b)
		}
	}
	return r, nil
}

var braceRemover = strings.NewReplacer("{", "", "}", "")

func checkRule(text string) error {
	switch {
	case len(text) > MaxRuleBytes:
		return fmt.Errorf("it is longer than %d bytes", MaxRuleBytes)
	case strings.Count(text, "{") != 1 || strings.Count(text, "}") != 1 || strings.Index(text, "}") < strings.Index(text, "{"):
		return errors.New("it needs exactly one pair of braces, around the part that becomes the hash tag, as in {product:*}:*")
	case strings.Contains(text, "{}"):
		return errors.New("its braces are empty")
	case strings.Contains(braceRemover.Replace(text), "**"):
		return errors.New("two stars need some text between them, or the first would always match nothing")
	case strings.ContainsAny(text, `?[]\`):
		return errors.New(`* is the only wildcard, and ?, [, ] and \ are not allowed`)
	case strings.ContainsFunc(text, unicode.IsControl):
		return errors.New("it holds a control character")
	}
	return nil
}

// matchKey returns the bounds in key of the text that the braces capture. Matching each inner literal at its first
// occurrence gives every star its shortest match and leaves the longest remainder, so no backtracking is needed.
func (r *Rule) matchKey(key []byte) (start, end int, ok bool) {
	last := len(r.Literals) - 1
	offset, limit := len(r.Literals[0]), len(key)-len(r.Literals[last])
	if !bytes.HasPrefix(key, r.Literals[0]) {
		return 0, 0, false
	}
	start, end = r.Open.Offset, r.Close.Offset
	if last == 0 {
		return start, end, limit == 0
	}
	if limit < offset || !bytes.HasSuffix(key, r.Literals[last]) {
		return 0, 0, false
	}
	for i := 1; i <= last; i++ {
		literalIndex := limit
		if i < last {
			skipped := bytes.Index(key[offset:limit], r.Literals[i])
			if skipped < 0 {
				return 0, 0, false
			}
			literalIndex = offset + skipped
		}
		if i == r.Open.Literal {
			start += literalIndex
		}
		if i == r.Close.Literal {
			end += literalIndex
		}
		offset = literalIndex + len(r.Literals[i])
	}
	return start, end, true
}

func isValidTag(capture []byte) bool {
	for _, b := range capture {
		if b == '{' || b == '}' {
			return false
		}
	}
	return len(capture) > 0
}
