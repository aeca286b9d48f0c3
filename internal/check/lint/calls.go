package lint

import (
	"bytes"
	"slices"
	"strings"

	"github.com/slotwise/slotwise/internal/check/finding"
	"github.com/slotwise/slotwise/internal/check/placement"
	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/scripts"
	"github.com/slotwise/slotwise/internal/scripts/lua"
)

const useSourceHint = "--source shows what really runs"

// UnmappableMessage describes a command in a script for which scripts.IsMappable is false.
const UnmappableMessage = "the proxy rejects it under key rules or a namespace, because it cannot tell which keys it uses"

// OtherDatabaseMessage follows the name of a command in a script that uses another database.
const OtherDatabaseMessage = " reaches another database, which a script on a cluster cannot"

// checkCall checks call once for each command that it can run.
func (l *linter) checkCall(call lua.Call) {
	for _, text := range call.CommandNames() {
		if name, ok := text.Literal(); ok {
			l.checkCommand(call, name)
		} else {
			l.addFinding(call.Line, finding.Unknown, finding.Unanalysed, "the command is chosen at run time; "+useSourceHint)
		}
	}
}

// checkCommand adds the findings for call when it runs the command name.
func (l *linter) checkCommand(call lua.Call, name string) {
	args := make([][]byte, len(call.Arguments))
	for i, argument := range call.Arguments {
		if args[i] = []byte(unknownPlaceholder); len(argument) == 1 {
			args[i] = []byte(formatWithPlaceholders(argument[0]))
		}
	}
	args[0] = []byte(name)
	name = finding.QuoteIfNeeded(strings.ToUpper(name))
	command := l.table.Lookup(args)
	if command == nil {
		l.addFinding(call.Line, finding.Unknown, finding.Unanalysed, name+" is not a known command, so its keys cannot be found")
		return
	}
	switch database, namesDatabase := placement.GetTargetDatabase(command, args); {
	case scripts.IsKeyspaceCommand(command.Name):
		l.checkKeyspaceCommand(call, name, command, args)
	case namesDatabase && command.Name != "move" && strings.HasPrefix(database, placeholderOpen):
		l.addFinding(call.Line, finding.Unknown, finding.Database, name+" works only if its database, which is chosen at run time, is the current one")
	case namesDatabase && database != "0", command.Name == "move", command.Name == "swapdb":
		l.addFinding(call.Line, finding.Breaks, finding.Database, name+OtherDatabaseMessage)
	case l.keyMapping != nil && !scripts.IsMappable(command):
		l.addFinding(call.Line, finding.Breaks, finding.RefusedCommand, name+": "+UnmappableMessage)
	case command.Class == commands.Standalone:
		l.addFinding(call.Line, finding.Unknown, finding.RefusedCommand, name+" in a script gets the reply of a cluster node, not of a standalone server")
	case l.keyMapping != nil && command.Has(commands.Channels): // the channel may be in any slot
	case len(command.KeySpecs()) > 0:
		l.checkKeys(call, name, command, args)
	}
}

// checkKeyspaceCommand adds the finding for a whole-keyspace command. The level is Unknown if its pattern may have a
// hash tag.
func (l *linter) checkKeyspaceCommand(call lua.Call, name string, command *commands.Command, args [][]byte) {
	l.hasKeyspaceCommand = true
	problem, remedy := name+" covers one shard only", "send it as a command of its own"
	pattern, hasPattern := placement.GetKeyspacePattern(command, args)
	if !hasPattern {
		l.addFinding(call.Line, finding.Breaks, finding.WholeKeyspace, problem+"; "+remedy)
		return
	}
	level := finding.Breaks
	if !l.route.isKeyless && l.mayHaveTag(placement.Key{Name: pattern, Kind: placement.Glob}) {
		level, remedy = finding.Unknown, "that is right only if its pattern begins with the hash tag of the declared keys"
	}
	l.addSlotFinding(call.Line, level, finding.WholeKeyspace, problem, remedy)
}

// mayHaveTag reports whether all matches of pattern, whose name may have placeholders, can be in one slot.
func (l *linter) mayHaveTag(pattern placement.Key) bool {
	_, err := pattern.ComputeTag(l.keyMapping)
	head, _, _ := strings.Cut(pattern.Name, "*")
	return err == nil || pattern.Name == "" || isChosenByCaller(head, l.keyMapping)
}

// checkSortOptions checks the BY and GET options of call, if command is SORT. One that is chosen at run time may be a pattern.
func (l *linter) checkSortOptions(call lua.Call, name string, command *commands.Command, args [][]byte) {
	if command.Finder() != commands.SortOptions {
		return
	}
	args = slices.Clone(args)
	for i := 2; i < len(args); i++ {
		if strings.EqualFold(string(args[i-1]), "by") && bytes.Contains(args[i], []byte(placeholderOpen)) && !bytes.Contains(args[i], []byte("*")) {
			args[i] = slices.Concat(args[i], []byte("*"))
		}
	}
	patterns, needsNewServer := placement.GetSortPatterns(command, args)
	if needsNewServer || call.Rest != nil {
		l.addFinding(call.Line, finding.Unknown, finding.ServerVersion, placement.SortVersionMessage)
	}
	for _, pattern := range patterns {
		level := finding.Breaks
		if l.mayHaveTag(placement.Key{Name: pattern, Kind: placement.SortPattern}) {
			level = finding.Unknown
		}
		l.addSlotFinding(call.Line, level, finding.ComputedKey,
			name+" reads keys by the pattern "+finding.QuoteIfNeeded(pattern), "they must have the hash tag of the sorted key")
	}
}

// checkKeys checks every key of call. A variable-length argument list, as from unpack, is tried at several lengths: the
// first valid length is assumed, and other lengths add a finding only to a line that has none.
func (l *linter) checkKeys(call lua.Call, name string, command *commands.Command, args [][]byte) {
	found := false
	for _, length := range listRestLengths(call.Rest) {
		indexes, isValid := command.Keys(slices.Concat(args, make([][]byte, length)), nil)
		if !isValid {
			continue
		}
		for _, index := range indexes {
			switch {
			case index < len(args):
				for _, text := range removeEmptyDefaults(call.Arguments[index]) {
					l.checkKey(call.Line, name, text)
				}
			case !found:
				l.checkKey(call.Line, name, lua.Text{{Kind: lua.Unknown, Table: call.Rest.Kind}})
			case call.Rest.Kind != lua.Key && (len(l.findings) == 0 || l.findings[len(l.findings)-1].Line != call.Line):
				l.checkKey(call.Line, name, lua.Text{{Kind: lua.Unknown}})
			}
		}
		found = true
	}
	if !found {
		l.addSlotFinding(call.Line, finding.Unknown, finding.Unanalysed,
			"the keys of "+name+" cannot be told from its other arguments", useSourceHint)
	}
	l.checkSortOptions(call, name, command, args)
}

// removeEmptyDefaults returns the possible values of key except those that begin with an empty literal, unless all do.
// Scripts write `parent or ""` for a missing name, and test for that before using it, which the analysis does not follow.
func removeEmptyDefaults(key lua.Value) lua.Value {
	named := slices.DeleteFunc(slices.Clone(key), func(text lua.Text) bool { return text[0] == lua.Part{Kind: lua.Literal} })
	if len(named) == 0 {
		return key
	}
	return named
}

// listRestLengths returns the lengths to try for rest, the most likely first. The first result of a trailing function
// call is already among the call's arguments.
func listRestLengths(rest *lua.Part) []int {
	switch {
	case rest == nil:
		return []int{0}
	case rest.Kind == lua.Unknown:
		return []int{0, 1, 2, 3, 4, 5, 6}
	}
	return []int{1, 2, 3, 4, 5, 6, 0}
}
