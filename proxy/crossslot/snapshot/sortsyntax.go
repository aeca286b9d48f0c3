package snapshot

import (
	"bytes"
	"slices"

	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/crossslot/compute"
	"github.com/slotwise/slotwise/proxy/keymap"
	"github.com/slotwise/slotwise/slots"
)

// sortOptions are the options of SORT or SORT_RO.
type sortOptions struct {
	isDescending, isAlphabetic bool
	// isUnsorted: a BY option has no star, so the elements keep their order.
	isUnsorted bool
	// offset and limit are the operands of LIMIT. limit is negative if there is none.
	offset, limit int64
	weightPattern *sortPattern
	getPatterns   []*sortPattern
	// patterns are the operands of GET, and those of BY that have a star. patternOption is the name of the first one's option.
	patterns      []*sortPattern
	patternOption string
	// destinationKey is nil without STORE.
	destinationKey []byte
}

// sortPattern is the operand of BY or GET.
type sortPattern struct {
	// A key consists of prefix, the element and suffix. field is nil unless the key is a hash.
	prefix, suffix, field []byte
	// isElement: the pattern is "#". A pattern that is neither that nor has a star names nothing.
	isElement, hasStar bool
	// database is the emulated database of the sorted key, or 0. Otherwise prefix begins with a pattern for its prefixes.
	database int
}

// parseSortOptions returns the options in args, a whole command, or else an error reply.
func parseSortOptions(args [][]byte) (options sortOptions, failure []byte) {
	options.limit = -1
	_, database := slots.CutDatabasePrefix(args[1])
	for rest := args[2:]; len(rest) > 0; {
		operandCount := 0
		switch option := rest[0]; {
		case compute.IsOption(option, "asc"), compute.IsOption(option, "desc"):
			options.isDescending = compute.IsOption(option, "desc")
		case compute.IsOption(option, "alpha"):
			options.isAlphabetic = true
		case compute.IsOption(option, "limit") && len(rest) > 2:
			var isOffsetValid, isLimitValid bool
			options.offset, isOffsetValid = resp.ParseInt(rest[1])
			options.limit, isLimitValid = resp.ParseInt(rest[2])
			if operandCount = 2; !isOffsetValid || !isLimitValid {
				return options, resp.Error(resp.NotIntegerText)
			}
		case compute.IsOption(option, "store") && len(rest) > 1 && resp.IsKeyword(args[0], "sort"):
			options.destinationKey, operandCount = rest[1], 1
		case compute.IsOption(option, "by") && len(rest) > 1:
			if options.weightPattern, operandCount = parseSortPattern(rest[1], database), 1; options.weightPattern.hasStar {
				options.addPattern("BY", options.weightPattern)
			} else {
				options.isUnsorted = true
			}
		case compute.IsOption(option, "get") && len(rest) > 1:
			pattern := parseSortPattern(rest[1], database)
			options.getPatterns, operandCount = append(options.getPatterns, pattern), 1
			options.addPattern("GET", pattern)
		default:
			return options, resp.Error(resp.SyntaxErrorText)
		}
		rest = rest[1+operandCount:]
	}
	return options, nil
}

func (o *sortOptions) addPattern(optionName string, pattern *sortPattern) {
	if o.patterns = append(o.patterns, pattern); o.patternOption == "" {
		o.patternOption = optionName
	}
}

// parseSortPattern looks for "#", the star and the arrow as servers do: up to a NUL byte.
func parseSortPattern(text []byte, database int) *sortPattern {
	visible := cutAtNUL(text)
	prefix, afterStar, hasStar := bytes.Cut(visible, []byte("*"))
	pattern := &sortPattern{prefix: prefix, isElement: string(visible) == "#", hasStar: hasStar, database: database}
	if !hasStar {
		return pattern
	}
	pattern.suffix = text[len(prefix)+1:]
	if beforeArrow, field, _ := bytes.Cut(afterStar, []byte("->")); len(field) > 0 {
		pattern.suffix, pattern.field = beforeArrow, pattern.suffix[len(beforeArrow)+len("->"):]
	}
	return pattern
}

// formatKey returns the key that the pattern names for element. It returns nil if there is none that a client could name.
func (p *sortPattern) formatKey(element []byte) []byte {
	if !p.hasStar {
		return nil
	}
	key := append(make([]byte, 0, len(p.prefix)+len(element)+len(p.suffix)), p.prefix...)
	key = append(append(key, element...), p.suffix...)
	switch base, database := slots.CutDatabasePrefix(key); {
	case keymap.IsReservedName(base) || database != p.database:
		return nil
	case database != 0: // the prefix depends on the slot of the whole name
		return slots.AppendDatabaseKey(nil, base, database)
	}
	return key
}

// isInSlot reports whether a node can tell that all keys of the pattern are in slot.
func (p *sortPattern) isInSlot(slot slots.Slot) bool {
	literal := p.prefix
	if index := bytes.IndexAny(literal, slots.GlobWildcards); index >= 0 {
		literal = literal[:index]
	}
	_, hasTag := slots.Tag(literal)
	return p.isElement || hasTag && slots.Of(literal) == slot
}

// HasForeignSortPattern reports whether the SORT or SORT_RO in args has a BY or GET pattern that a cluster node rejects.
// helloReply is a node's reply to HELLO, or nil.
func HasForeignSortPattern(args [][]byte, helloReply []byte) bool {
	options, _ := parseSortOptions(args)
	if options.patterns == nil {
		return false
	}
	return helloReply == nil || !compute.ParseDialect(helloReply).HasTaggedSortPatterns ||
		slices.ContainsFunc(options.patterns, func(p *sortPattern) bool { return !p.isInSlot(slots.Of(args[1])) })
}
