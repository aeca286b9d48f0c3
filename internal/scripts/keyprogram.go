package scripts

import (
	"slices"
	"strings"

	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/scripts/lua"
)

// CompileKeyProgram returns the program with which a Predictor finds the keys of the script chunk. It is nil if the
// script provably uses no key outside KEYS, and has no command that names a database.
func CompileKeyProgram(chunk *lua.Chunk) *lua.KeyProgram {
	if !chunk.HasIndirectCalls && !slices.ContainsFunc(chunk.Calls, needsPrediction) {
		return nil
	}
	program, _ := chunk.CompileKeyPrograms(findBuiltinKeyIndexes)
	return markDatabaseUse(program, chunk.Calls)
}

// compileFunctionPrograms is CompileKeyProgram for each function of the library chunk, by lower-case name. It omits those
// that use only KEYS, and has nil for those whose code is unknown.
func compileFunctionPrograms(chunk *lua.Chunk) map[string]*lua.KeyProgram {
	programs := map[string]*lua.KeyProgram{}
	var compiled []*lua.KeyProgram
	registrationCounts := map[string]int{}
	for i, name := range chunk.Functions {
		name = string(AppendLowerCase(nil, name))
		// Only one of two registrations can have run.
		if registrationCounts[name]++; registrationCounts[name] > 1 {
			programs[name] = nil
			continue
		}
		calls, ok := chunk.CollectFunctionCalls(i)
		if !ok {
			calls = chunk.Calls
		} else if !chunk.HasIndirectCalls && !slices.ContainsFunc(calls, needsPrediction) {
			continue
		}
		if compiled == nil {
			_, compiled = chunk.CompileKeyPrograms(findBuiltinKeyIndexes)
		}
		programs[name] = markDatabaseUse(compiled[i], calls)
	}
	return programs
}

// ListKeysOnlyFunctions returns the lower-case names of the functions that provably use no key outside KEYS.
func (l *Library) ListKeysOnlyFunctions() (names []string) {
	for _, name := range l.Functions {
		name = string(AppendLowerCase(nil, name))
		if _, mayBuildKeys := l.keyPrograms[name]; !mayBuildKeys {
			names = append(names, name)
		}
	}
	return names
}

// needsPrediction reports whether call may use a key that is not an element of KEYS, or another database.
func needsPrediction(call lua.Call) bool { return !usesOnlyDeclaredKeys(call) || namesDatabase(call) }

// namesDatabase reports whether call has the literal name SELECT or MOVE, or is a COPY that may have the DB option.
func namesDatabase(call lua.Call) bool {
	const copyWithReplaceLength = 4
	return slices.ContainsFunc(call.CommandNames(), func(text lua.Text) bool {
		name, _ := text.Literal()
		return strings.EqualFold(name, "select") || strings.EqualFold(name, "move") ||
			strings.EqualFold(name, "copy") && (len(call.Arguments) > copyWithReplaceLength || call.Rest != nil)
	})
}

// markDatabaseUse sets NamesDatabase of program, which may be nil and can reach calls, and returns program.
func markDatabaseUse(program *lua.KeyProgram, calls []lua.Call) *lua.KeyProgram {
	if program != nil {
		program.NamesDatabase = slices.ContainsFunc(calls, namesDatabase)
	}
	return program
}

// findBuiltinKeyIndexes is the lua.KeyIndexFinder for the built-in command table.
func findBuiltinKeyIndexes(arguments [][]byte, isOpen bool) (indexes []int, ok bool) {
	switch command := commands.Builtin().Lookup(arguments); {
	case command == nil, len(arguments) == 1 && isOpen && len(command.KeySpecs()) == 0: // a module's command, or any subcommand
		return nil, false
	case len(command.KeySpecs()) == 0:
		return nil, true
	case command.SingleKey() > 0:
		return []int{command.SingleKey()}, true
	case isOpen || !hasKnownLayout(command, len(arguments), false, func(index int) bool { return arguments[index] != nil }):
		return nil, false
	default:
		return command.Keys(arguments, nil)
	}
}

// hasKnownLayout reports whether the indexes of the keys of command are determined by those of its argumentCount arguments
// that isKnown accepts. If isOpen is set, any number of unknown arguments follow.
func hasKnownLayout(command *commands.Command, argumentCount int, isOpen bool, isKnown func(index int) bool) bool {
	hasOptions := command.Finder() != commands.BySpecs
	for _, spec := range command.KeySpecs() {
		switch countIndex := spec.Start + spec.CountAt; {
		case spec.Keyword != "":
			hasOptions = true
		case spec.Counted && (countIndex >= argumentCount || !isKnown(countIndex)), isOpen && (spec.Last < -1 || spec.Limit > 1):
			return false
		}
	}
	for index := 1; hasOptions && index < argumentCount; index++ {
		if !isKnown(index) {
			return false
		}
	}
	return !hasOptions || !isOpen
}
