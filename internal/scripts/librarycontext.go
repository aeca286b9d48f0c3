package scripts

import (
	"bytes"

	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/scripts/lua"
	"github.com/slotwise/slotwise/slots"
)

// ContextFunctionPrefix is prepended to a function's name to name the wrapper function that takes a call context. A
// library that lacks it rejects the call, so no function ever sees a context among its arguments.
const ContextFunctionPrefix = WrapperFunctionPrefix + "slotwise_context_1_"

// The first lines of a function's context. They say whether the other arguments are those of a wrapper function.
const directHeader, mappedHeader = "direct", "mapped"

// IsMappedContext reports whether context belongs to a function call under a key mapping.
func IsMappedContext(context []byte) bool { return bytes.HasPrefix(context, []byte(mappedHeader)) }

// defineContextWrapper returns Lua code that declares with_context for library.lua. That is nil unless a function of chunk may
// need a call context.
func defineContextWrapper(chunk *lua.Chunk) string {
	if newContextPlan(chunk, chunk.Calls, true, 0).isEmpty() {
		return "local with_context "
	}
	return "local context_prefix=" + quoteLua(ContextFunctionPrefix) + " " + joinPrologues("library_context")
}

// hasContextFunctions reports whether the library stored has wrapper functions that take a context.
func hasContextFunctions(stored string) bool { return registersPrefix(stored, ContextFunctionPrefix) }

// planContexts sets l.context. chunk is the analysis of source, which is stored as stored.
func (l *Library) planContexts(chunk *lua.Chunk, source []byte, stored string) {
	if !hasContextFunctions(stored) {
		return
	}
	looseNames := listLooseNames(source, chunk.Calls)
	l.context = mapFunctions(chunk, func(calls []lua.Call) contextPlan { return newContextPlan(chunk, calls, true, looseNames) })
}

// RequestContext is Script.RequestContext for a function. With a context, the call goes to the function's name after
// ContextFunctionPrefix, and has the arguments that it would have without.
func (l *Library) RequestContext(table *commands.Table, keyMapping *slots.Naming, function string, keys, argv [][]byte) *ContextRequest {
	request := l.context.getValue(function).buildRequest(table, invocation{keys: keys, argv: argv, keyMapping: keyMapping})
	if request != nil {
		if request.header = directHeader; keyMapping != nil {
			request.header = mappedHeader
		}
	}
	return request
}

// TrimWrapperPrefix returns the name of the function that the wrapper function name stands for, or else name.
func TrimWrapperPrefix(name []byte) []byte {
	for _, prefix := range [...]string{ContextFunctionPrefix, DatabaseFunctionPrefix, WrapperFunctionPrefix} {
		if len(name) >= len(prefix) && string(name[:len(prefix)]) == prefix {
			return name[len(prefix):]
		}
	}
	return name
}
