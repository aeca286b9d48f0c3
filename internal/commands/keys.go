package commands

import (
	"bytes"
	"slices"

	"github.com/slotwise/slotwise/internal/resp"
)

// KeySpec locates one range of keys. Positions are indexes in the arguments, where the command's name is 0.
//
// The range is measured from a base. Without a Keyword the base is Start. With one it is the position after the first
// argument that matches Keyword, searching forwards from Start or, if Start is negative, backwards from argc+Start;
// when no argument does, the spec has no keys.
type KeySpec struct {
	Keyword string // in lower case
	Start   int
	Step    int // distance from one key to the next, at least 1

	// A Counted range has as many keys as the argument at base+CountAt says, beginning at base+First.
	Counted        bool
	CountAt, First int

	// Any other range begins at the base. It ends at base+Last or, if Last is negative, at argc+Last. A Limit above 1
	// confines it to the first 1/Limit of the arguments from the base on.
	Last, Limit int
}

// Finder says how a command's keys are found. Key specs cannot distinguish an option from an operand with the same
// spelling, so some commands have their options parsed. Like a server, the parser ignores case and any text after a NUL
// byte.
type Finder uint8

// The ways to find keys.
const (
	// BySpecs finds the keys that KeySpecs describes.
	BySpecs Finder = iota
	// SortOptions finds argument 1 and, if the command has the Write flag, the operand of the last STORE. Options begin
	// at 2; LIMIT has two operands, and BY, GET and STORE have one. The patterns of BY and GET are not keys.
	SortOptions
	// GeoOptions finds argument 1 and the operand of every STORE and STOREDIST: servers route by the first and write to
	// the last. Options begin at -Arity.
	GeoOptions
	// StreamOptions finds the first half of the arguments after STREAMS. Options begin at 1, and the two operands of
	// GROUP are skipped; all others are numbers.
	StreamOptions
)

var finders = map[string]Finder{
	"sort": SortOptions, "sort_ro": SortOptions,
	"georadius": GeoOptions, "georadiusbymember": GeoOptions,
	"xread": StreamOptions, "xreadgroup": StreamOptions,
}

// Finder returns how the command's keys are found.
func (c *Command) Finder() Finder { return c.finder }

// KeySpecs returns the command's key specs, which must not be changed. They decide its keys only if Finder is BySpecs.
func (c *Command) KeySpecs() []KeySpec { return c.specs }

// SingleKey returns the index of the key if Finder is BySpecs and every call of valid arity has exactly one key, at
// that index. Otherwise it returns 0.
func (c *Command) SingleKey() int { return c.singleKey }

// findSingleKey computes the value that SingleKey returns.
func findSingleKey(c *Command) int {
	if c.finder != BySpecs || len(c.specs) != 1 || c.Has(PartialKeys) {
		return 0
	}
	spec := c.specs[0]
	if spec.Keyword != "" || spec.Counted || spec.Last != 0 || spec.Start >= c.getMinArgCount() {
		return 0
	}
	return spec.Start
}

// Keys appends to dst the indexes in args of the command's keys, in ascending order. args[0] is the command's name.
//
// When the arguments are invalid (wrong arity, a bad key count, a key without its value or stream ID) it appends
// nothing and ok is false. Every server then rejects the call without running it. That cannot be known of a module's
// command, which, if its arity is valid, gets the keys that could be found: perhaps none.
func (c *Command) Keys(args [][]byte, dst []int) (keys []int, ok bool) {
	if !c.AcceptsCount(len(args)) {
		return dst, false
	}
	switch c.finder {
	case SortOptions:
		return c.appendSortKeys(args, dst), true
	case GeoOptions:
		return c.appendGeoKeys(args, dst), true
	case StreamOptions:
		return appendStreamKeys(args, dst)
	default:
		return c.appendSpecKeys(args, dst)
	}
}

// appendSpecKeys is Keys for a command whose Finder is BySpecs.
func (c *Command) appendSpecKeys(args [][]byte, dst []int) ([]int, bool) {
	keys := dst
	for i := range c.specs {
		spec := &c.specs[i]
		first, last, valid := spec.findKeyRange(args)
		// Only scripts may have a key count of zero.
		valid = valid && (first <= last || !spec.Counted || c.Class == Script)
		if !valid && !c.Has(Module) {
			return dst, false
		}
		keys = appendRange(keys, first, min(last, len(args)-1), spec.Step)
	}
	if len(c.specs) > 1 {
		// Specs may overlap, and a key listed twice would be renamed twice.
		found := keys[len(dst):]
		slices.Sort(found)
		keys = keys[:len(dst)+len(slices.Compact(found))]
	}
	return keys, true
}

func appendRange(keys []int, first, last, step int) []int {
	for i := first; i <= last; i += step {
		keys = append(keys, i)
	}
	return keys
}

// findKeyRange returns the indexes in args of the spec's first and last keys; last < first when there are none. ok is
// false if args has an invalid key count or an incomplete group of arguments.
func (s *KeySpec) findKeyRange(args [][]byte) (first, last int, ok bool) {
	base := s.findBase(args)
	switch {
	case base == 0:
		return 0, -1, true
	case s.Counted:
		if base+s.CountAt >= len(args) {
			return 0, -1, false
		}
		first = base + s.First
		count, valid := resp.ParseInt(args[base+s.CountAt])
		if !valid || count < 0 || count > int64((len(args)-first)/s.Step) {
			return 0, -1, false
		}
		return first, first + int(count)*s.Step - 1, true
	case s.Last >= 0:
		// Keys beyond the end of args are optional: the arity guarantees the others.
		return base, base + s.Last, true
	case s.Limit > 1:
		remaining := len(args) - base
		return base, base + remaining/s.Limit + s.Last, remaining%s.Limit == 0
	default:
		return base, len(args) + s.Last, s.Last != -1 || (len(args)-base)%s.Step == 0
	}
}

// findBase returns the index that the key range is measured from, or 0 if args lacks the Keyword.
func (s *KeySpec) findBase(args [][]byte) int {
	if s.Keyword == "" {
		return s.Start
	}
	index, direction := s.Start, 1
	if index < 0 {
		index, direction = len(args)+index, -1
	}
	for ; index >= 1 && index < len(args); index += direction {
		if matchesOption(args[index], s.Keyword) {
			return index + 1
		}
	}
	return 0
}

// matchesOption reports whether a server would parse arg as the lower-case option. Servers compare options as C
// strings, which end at a NUL byte.
func matchesOption(arg []byte, option string) bool {
	if len(arg) > len(option) && arg[len(option)] == 0 {
		arg = arg[:len(option)]
	}
	// Equal lengths rule out the non-ASCII letters that fold to ASCII ones.
	return len(arg) == len(option) && bytes.EqualFold(arg, []byte(option))
}

// appendSortKeys implements SortOptions.
func (c *Command) appendSortKeys(args [][]byte, keys []int) []int {
	keys = append(keys, 1)
	destination := 0
	for i := 2; i+1 < len(args); i++ {
		switch {
		case matchesOption(args[i], "limit"):
			i += 2
		case matchesOption(args[i], "by"), matchesOption(args[i], "get"):
			i++
		case matchesOption(args[i], "store"):
			i++
			destination = i
		}
	}
	if destination != 0 && c.Has(Write) {
		keys = append(keys, destination)
	}
	return keys
}

// appendGeoKeys implements GeoOptions.
func (c *Command) appendGeoKeys(args [][]byte, keys []int) []int {
	keys = append(keys, 1)
	for i := c.getMinArgCount(); i+1 < len(args); i++ {
		if matchesOption(args[i], "store") || matchesOption(args[i], "storedist") {
			i++
			keys = append(keys, i)
		}
	}
	return keys
}

// appendStreamKeys implements StreamOptions. It reports false if STREAMS is missing or a key has no ID.
func appendStreamKeys(args [][]byte, keys []int) ([]int, bool) {
	for i := 1; i+1 < len(args); i++ {
		switch {
		case matchesOption(args[i], "group"):
			i += 2
		case matchesOption(args[i], "streams"):
			remaining := len(args) - i - 1
			if remaining%2 != 0 {
				return keys, false
			}
			return appendRange(keys, i+1, i+remaining/2, 1), true
		}
	}
	return keys, false
}
