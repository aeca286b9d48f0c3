package scripts

import (
	"slices"
	"strconv"
	"strings"

	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/scripts/lua"
)

// usesOnlyDeclaredKeys reports whether each key of call is provably an element of KEYS.
func usesOnlyDeclaredKeys(call lua.Call) bool {
	names := getLiteralCommands(call)
	return names != nil && !slices.ContainsFunc(names, func(name string) bool {
		command := findBuiltinCommand(call, name)
		return command == nil || !hasOnlyDeclaredKeys(call, command)
	})
}

// findBuiltinCommand returns the command or subcommand that call runs if its name is name, or nil if that is unknown.
func findBuiltinCommand(call lua.Call, name string) *commands.Command {
	subcommand, _ := getLiteralArgument(call, 1)
	return commands.Builtin().Lookup([][]byte{[]byte(name), []byte(subcommand)})
}

// hasOnlyDeclaredKeys is usesOnlyDeclaredKeys for a call that runs command.
func hasOnlyDeclaredKeys(call lua.Call, command *commands.Command) bool {
	count := len(call.Arguments)
	areDeclared := func(first, last, step int) bool {
		for index := first; index <= min(last, count-1); index += step {
			if slices.ContainsFunc(call.Arguments[index], func(text lua.Text) bool { return !text.IsDeclaredKey() }) {
				return false
			}
		}
		return last < count || call.Rest == nil || call.Rest.Kind == lua.Key
	}
	if command.Finder() != commands.BySpecs {
		return call.Rest == nil && hasOnlyDeclaredOptionKeys(call, command, areDeclared)
	}
	for _, spec := range command.KeySpecs() {
		first, last := spec.Start, spec.Start+spec.Last
		switch {
		case spec.Keyword != "":
			return false
		case spec.Counted:
			text, isLiteral := getLiteralArgument(call, spec.Start+spec.CountAt)
			keyCount, err := strconv.ParseUint(text, 10, 16)
			if first, last = spec.Start+spec.First, count; isLiteral && err == nil {
				last = first + (int(keyCount)-1)*spec.Step
			}
		case spec.Last < 0 && call.Rest == nil:
			last = count + spec.Last
		case spec.Last < 0:
			last = count
		}
		if !areDeclared(first, last, spec.Step) {
			return false
		}
	}
	return true
}

// hasOnlyDeclaredOptionKeys is hasOnlyDeclaredKeys for a command whose options select keys, and a call without Rest. A
// computed argument may be any option.
func hasOnlyDeclaredOptionKeys(call lua.Call, command *commands.Command, areDeclared func(first, last, step int) bool) bool {
	count := len(call.Arguments)
	if command.Finder() == commands.StreamOptions {
		operandCounts := map[string]int{"group": 2, "count": 1, "block": 1}
		for index := 1; index < count; index++ {
			option, isLiteral := getLiteralArgument(call, index)
			if option = strings.ToLower(option); !isLiteral || option == "streams" {
				return isLiteral && areDeclared(index+1, (index+count-1)/2, 1)
			}
			index += operandCounts[option]
		}
		return false
	}
	// BY and GET take patterns, which a node rejects if they may match keys of another slot.
	keyOptions, firstOption := []string{"STORE", "BY", "GET"}, 2
	if command.Finder() == commands.GeoOptions {
		keyOptions, firstOption = []string{"STORE", "STOREDIST"}, 5
	}
	for index := firstOption; index < count-1; index++ {
		takesKey := slices.ContainsFunc(call.Arguments[index], func(text lua.Text) bool {
			return slices.ContainsFunc(keyOptions, func(option string) bool { return mayNameCommand(text, option) })
		})
		if takesKey && !areDeclared(index+1, index+1, 1) {
			return false
		}
	}
	return areDeclared(1, 1, 1)
}
