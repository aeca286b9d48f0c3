package slots

import (
	"bytes"
	"slices"
)

// separators divide the words of key names, the most usual first.
const separators = ":/.|_-"

// SuggestRule returns the narrowest rule that puts all the keys in one slot by the words that they begin with, or "" if
// there is none. Of several shared words the last is assumed to be an identifier, and becomes a star.
func SuggestRule(keys [][]byte) string {
	if len(keys) == 0 {
		return ""
	}
	shared := keys[0][:min(len(keys[0]), MaxRuleBytes)]
	for _, key := range keys[1:] {
		for !bytes.HasPrefix(key, shared) {
			shared = shared[:len(shared)-1]
		}
	}
	for _, separator := range []byte(separators) {
		for end := bytes.LastIndexByte(shared, separator); end > 0; {
			previous := bytes.LastIndexByte(shared[:end], separator)
			tag := string(shared[:end])
			if previous > 0 {
				tag = string(shared[:previous+1]) + "*"
			}
			if rule := "{" + tag + "}" + string(rune(separator)) + "*"; colocatesKeys(rule, keys) {
				return rule
			}
			end = previous
		}
	}
	return ""
}

// colocatesKeys reports whether the rule is valid and gives all the keys one tag.
func colocatesKeys(rule string, keys [][]byte) bool {
	naming, err := NewRules([]string{rule})
	if err != nil {
		return false
	}
	first, _ := naming.AppendPrefix(nil, keys[0], 0)
	return len(first) > 0 && !slices.ContainsFunc(keys, func(key []byte) bool {
		prefix, _ := naming.AppendPrefix(nil, key, 0)
		return !bytes.Equal(prefix, first)
	})
}
