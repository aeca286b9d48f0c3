package slots

import "bytes"

// Glob reports whether text matches pattern as it would for KEYS. It takes at most len(pattern) steps for each byte of
// text.
func Glob(pattern, text []byte) bool {
	if len(text) == 0 {
		// Servers match nothing against an empty text, but skip matching for "*".
		return len(pattern) == 0 || string(pattern) == "*"
	}
	// Backtracking only ever needs to extend the match of the latest star.
	var afterStar, backtrackText []byte
	for len(text) > 0 {
		if len(pattern) > 0 && pattern[0] == '*' {
			if pattern = pattern[1:]; len(pattern) == 0 {
				return true
			}
			afterStar, backtrackText = pattern, text
		} else if rest, ok := matchByte(pattern, text[0]); ok {
			pattern, text = rest, text[1:]
		} else if afterStar != nil {
			backtrackText = backtrackText[1:]
			pattern, text = afterStar, backtrackText
		} else {
			return false
		}
	}
	return len(bytes.TrimLeft(pattern, "*")) == 0
}

// matchByte matches b against the first element of pattern.
func matchByte(pattern []byte, b byte) (rest []byte, ok bool) {
	switch {
	case len(pattern) == 0:
		return nil, false
	case pattern[0] == '?':
		return pattern[1:], true
	case pattern[0] == '[':
		return matchClass(pattern[1:], b)
	case pattern[0] == '\\' && len(pattern) > 1:
		pattern = pattern[1:]
	}
	return pattern[1:], pattern[0] == b
}

// matchClass matches b against class, the pattern after a "[". A class that is never closed ends with the pattern.
// Ranges compare signed bytes, as servers on x86 do.
func matchClass(class []byte, b byte) (rest []byte, ok bool) {
	class, negated := bytes.CutPrefix(class, []byte("^"))
	for len(class) > 0 && class[0] != ']' {
		low, high, length := class[0], class[0], 1
		if class[0] == '\\' && len(class) > 1 {
			low, high, length = class[1], class[1], 2
		} else if len(class) > 2 && class[1] == '-' {
			high, length = class[2], 3
		}
		ok = ok || min(int8(low), int8(high)) <= int8(b) && int8(b) <= max(int8(low), int8(high))
		class = class[length:]
	}
	return class[min(1, len(class)):], ok != negated
}
