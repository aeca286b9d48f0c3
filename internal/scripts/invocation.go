package scripts

import (
	"github.com/slotwise/slotwise/internal/scripts/lua"
	"github.com/slotwise/slotwise/slots"
)

// invocation holds the KEYS and ARGV of one script call, and the key mapping in effect (nil for none).
type invocation struct {
	keys, argv [][]byte
	keyMapping *slots.Naming
}

// completeness says how much of a lua.Text is known before the script runs.
type completeness int

const (
	fullyKnown  completeness = iota
	prefixKnown              // the remainder is computed at run time or exceeds the limit
	nilValue                 // the text refers to a missing key or argument, so no command receives it
)

// sliceInputTable returns the elements of KEYS or ARGV, according to part.Kind, from part.Index on.
func (in invocation) sliceInputTable(part lua.Part) [][]byte {
	table := in.argv
	if part.Kind == lua.Key {
		table = in.keys
	}
	return table[min(part.Index-1, len(table)):]
}

// appendText appends the known prefix of text to buffer, substituting KEYS and ARGV, until buffer has limit bytes.
func (in invocation) appendText(buffer []byte, text lua.Text, limit int) ([]byte, completeness) {
	for _, part := range text {
		remaining, length := limit-len(buffer), 0
		switch part.Kind {
		case lua.Unknown:
			return buffer, prefixKnown
		case lua.Literal:
			length = len(part.Text)
			buffer = append(buffer, part.Text[:min(length, remaining)]...)
		case lua.Key, lua.Argument:
			table := in.sliceInputTable(part)
			if len(table) == 0 {
				return nil, nilValue
			}
			length = len(table[0])
			buffer = append(buffer, table[0][:min(length, remaining)]...)
		}
		if length > remaining {
			return buffer, prefixKnown
		}
	}
	return buffer, fullyKnown
}

// getArgument returns the argument of call at index, or false past the last argument. An argument that comes from
// call.Rest is stored in scratch, which must have one part.
func (in invocation) getArgument(call *lua.Call, index int, scratch lua.Value) (lua.Value, bool) {
	if index < len(call.Arguments) {
		return call.Arguments[index], true
	}
	if call.Rest == nil {
		return nil, false
	}
	part := *call.Rest
	part.Index += index - len(call.Arguments)
	scratch[0][0] = part
	return scratch, part.Kind == lua.Unknown || len(in.sliceInputTable(part)) > 0
}
