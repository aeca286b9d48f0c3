package lint

import (
	"slices"
	"strconv"
	"strings"

	"github.com/slotwise/slotwise/internal/scripts/lua"
	"github.com/slotwise/slotwise/slots"
)

const (
	placeholderOpen, placeholderClose = "<", ">"
	unknownPlaceholder                = placeholderOpen + "unknown" + placeholderClose
	// keyPlaceholderStart begins the placeholder of any element of KEYS.
	keyPlaceholderStart = placeholderOpen + "KEYS"
)

var placeholderNames = [...]string{lua.Unknown: "unknown", lua.Key: "KEYS", lua.Argument: "ARGV"}

// formatWithPlaceholders formats text as in product:<ARGV1>:sold. Placeholders have no wildcard, brace or separator.
func formatWithPlaceholders(text lua.Text) string {
	var formatted strings.Builder
	for _, part := range text {
		if part.Kind == lua.Literal {
			formatted.WriteString(part.Text)
			continue
		}
		index := ""
		if part.Kind != lua.Unknown {
			index = strconv.Itoa(part.Index)
		}
		formatted.WriteString(placeholderOpen + placeholderNames[getSourceKind(part)] + index + placeholderClose)
	}
	return formatted.String()
}

// getSourceKind returns part.Kind, or Key or Argument for an element of KEYS or ARGV at an unknown index.
func getSourceKind(part lua.Part) lua.PartKind {
	if part.Kind == lua.Unknown {
		return part.Table
	}
	return part.Kind
}

// hasSource reports whether a part of text has the source kind.
func hasSource(text lua.Text, kind lua.PartKind) bool {
	return slices.ContainsFunc(text, func(part lua.Part) bool { return getSourceKind(part) == kind })
}

// isChosenByCaller reports whether the placeholders of name can give it a hash tag under keyMapping. A value after a
// literal prefix is assumed to be an identifier without braces, unless it is a declared key.
func isChosenByCaller(name string, keyMapping *slots.Naming) bool {
	prefix, _, hasPlaceholder := strings.Cut(name, placeholderOpen)
	if !hasPlaceholder {
		return false
	}
	_, err := keyMapping.AppendGlobPrefix(nil, []byte(prefix+"*"), 0) // fails if a rule may match, depending on the values
	return prefix == "" || err != nil || strings.Contains(prefix, "{") || strings.Contains(name, keyPlaceholderStart)
}
