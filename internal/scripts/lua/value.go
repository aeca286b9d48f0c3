package lua

import (
	"slices"
	"strings"
)

// PartKind is the origin of a Part.
type PartKind uint8

// The kinds of Part.
const (
	Unknown  PartKind = iota // text computed at run time
	Literal                  // Part.Text
	Key                      // KEYS[Part.Index]
	Argument                 // ARGV[Part.Index]
)

// Part is a substring of a Text.
type Part struct {
	Kind PartKind
	// Table is Key or Argument if an Unknown part is a whole element of KEYS or ARGV at an unknown index.
	Table PartKind
	Index int // from 1, as in Lua
	Text  string
}

// Text is a string given as the concatenation of its parts. It is never empty.
type Text []Part

// Literal returns the string, and reports whether all parts of t are literal.
func (t Text) Literal() (string, bool) {
	prefix, rest := t.LiteralPrefix()
	return prefix, len(rest) == 0
}

// LiteralPrefix returns the literal parts at the start, and the parts after them.
func (t Text) LiteralPrefix() (prefix string, rest Text) {
	for len(t) > 0 && t[0].Kind == Literal {
		prefix, t = prefix+t[0].Text, t[1:]
	}
	return prefix, t
}

// Value lists the possible strings of an expression, with numbers converted to text. It is empty if the expression
// never yields a string or number, which redis.call rejects.
type Value []Text

// Anything beyond these limits becomes Unknown, which bounds the cost of each operation.
const (
	maxAlternatives = 16
	maxParts        = 12
	maxLiteralBytes = 256
)

// typeSet is a bit set of Lua types. Nil and booleans are omitted: as keys, arguments or operands they raise an error.
type typeSet uint8

const (
	numberKind typeSet = 1 << iota
	stringKind
	keysKind  // the KEYS table, unchanged
	argvKind  // the ARGV table, unchanged
	tableKind // a table that was constructed without an "err" field
	otherKind // any type
)

// abstractValue is the set of possible values of an expression. Its slices are never modified.
type abstractValue struct {
	kinds typeSet
	texts Value
}

var (
	unknownText = Value{{{Kind: Unknown}}}
	anyNumber   = abstractValue{numberKind, unknownText}
	anyScalar   = abstractValue{numberKind | stringKind, unknownText}
	anyReply    = abstractValue{numberKind | stringKind | tableKind, unknownText}
	anyValue    = abstractValue{otherKind, unknownText}
)

func newLiteralValue(kinds typeSet, text string) abstractValue {
	// Clone, so that a result that outlives the analysis does not retain the whole literal.
	parts := Text{{Kind: Literal, Text: strings.Clone(text[:min(len(text), maxLiteralBytes)])}}
	if len(text) > maxLiteralBytes {
		parts = append(parts, Part{Kind: Unknown})
	}
	return abstractValue{kinds, Value{parts}}
}

func (v abstractValue) unionWith(other abstractValue) abstractValue {
	if len(v.texts) == 0 {
		return abstractValue{v.kinds | other.kinds, other.texts}
	}
	texts := slices.Clip(v.texts)
	for _, text := range other.texts {
		if !slices.ContainsFunc(texts, func(known Text) bool { return slices.Equal(known, text) }) {
			texts = append(texts, text)
		}
	}
	if len(texts) > maxAlternatives {
		texts = unknownText
	}
	return abstractValue{v.kinds | other.kinds, texts}
}

// concatenateWith returns the possible results of the Lua expression v .. right.
func (v abstractValue) concatenateWith(right abstractValue) abstractValue {
	if len(v.texts)*len(right.texts) > maxAlternatives {
		return abstractValue{stringKind, unknownText}
	}
	var texts Value
	for _, head := range v.texts {
		for _, tail := range right.texts {
			text := slices.Concat(head, tail)
			if len(text) > maxParts {
				text = append(text[:maxParts-1], Part{Kind: Unknown})
			}
			texts = append(texts, text)
		}
	}
	return abstractValue{stringKind, texts}
}

// IsDeclaredKey reports whether t is a whole element of KEYS.
func (t Text) IsDeclaredKey() bool { return len(t) == 1 && (t[0].Kind == Key || t[0].Table == Key) }
