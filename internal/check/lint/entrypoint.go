package lint

import (
	"slices"

	"github.com/slotwise/slotwise/internal/check/finding"
	"github.com/slotwise/slotwise/internal/check/prepared"
	"github.com/slotwise/slotwise/internal/scripts"
	"github.com/slotwise/slotwise/internal/scripts/lua"
)

// entryPoint is a script, or a function of a library.
type entryPoint struct {
	// function is "" for a script, and for code that cannot be attributed to one named function.
	function string
	calls    []lua.Call
	// isKeyless is true if the code ignores its declared keys. Its callers are assumed to declare none.
	isKeyless bool
}

// listEntryPoints returns the entry points of source, whose analysis is chunk. Together they have all its calls.
func listEntryPoints(source []byte, chunk *lua.Chunk) []entryPoint {
	if _, isLibrary := scripts.ParseLibraryName(source); !isLibrary {
		return []entryPoint{{calls: chunk.Calls, isKeyless: !chunk.UsesGlobal("KEYS") && !chunk.UsesGlobal("_G")}}
	}
	unnamedCalls, isComplete := chunk.CollectUnnamedFunctionCalls()
	entries := []entryPoint{{calls: unnamedCalls}}
	for i, usesKeys := range chunk.ListKeyUsers() {
		calls, ok := chunk.CollectFunctionCalls(i)
		entries, isComplete = append(entries, entryPoint{chunk.Functions[i], calls, !usesKeys}), isComplete && ok
	}
	if !isComplete {
		return []entryPoint{{calls: chunk.Calls}}
	}
	return entries
}

// checkEntryPoint adds the findings of entry, which is part of code, and whose keys program predicts.
func (l *linter) checkEntryPoint(entry entryPoint, code *prepared.Code, program *lua.KeyProgram) {
	l.route, l.unmappedRoute = newRoute(entry, program, l.table, l.keyMapping), newRoute(entry, program, l.table, nil)
	l.hasKeyspaceCommand = false
	for _, call := range entry.calls {
		l.checkCall(call)
	}
	// Rejections for a whole-keyspace command depend on the arguments, and already have a finding.
	if errorText := code.ValidateCall(entry.function, nil, nil); errorText != "" && !l.hasKeyspaceCommand {
		l.addFinding(1, finding.Breaks, finding.RefusedScript, "the proxy rejects it: "+errorText)
	}
}

// mayUseLaterKey reports whether an argument of call may contain an element of KEYS other than the first.
func mayUseLaterKey(call lua.Call) bool {
	parts := slices.Concat(slices.Concat(call.Arguments...)...)
	return call.Rest != nil && call.Rest.Kind == lua.Key ||
		slices.ContainsFunc(parts, func(part lua.Part) bool {
			return getSourceKind(part) == lua.Key && (part.Kind != lua.Key || part.Index > 1)
		})
}
