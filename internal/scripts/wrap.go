package scripts

import (
	"slices"
	"strings"

	"github.com/slotwise/slotwise/internal/scripts/lua"
)

// dropLastKey is the entire prologue of most scripts. Without keys it clears KEYS[0], which is harmless.
const dropLastKey = "KEYS[#KEYS]=nil;"

// A frame runs a script as a function, to inspect the value that it returns or raises. The script has its own locals,
// and the frame's locals are not in its scope. $VARARGS is "..." if the script uses varargs, $IS_RETRYABLE is
// hasRetryableCode, and $MARKER is the error marker.
const (
	callStart = "local r=(function($VARARGS) "
	callEnd   = "\nend)()" + markReturned

	// The server's error handler records the line while the script is still on the stack. Raising a table that ignores
	// writes prevents the handler's second run from replacing that line. If the handler itself failed, a read-only
	// table makes it fail again.
	protectedStart = "local ok,r=xpcall(function($VARARGS) "
	protectedEnd   = "\nend,__redis__err__handler) " +
		"if not ok then if type(r)~='table' then error(_G) end local e=r.err if $IS_RETRYABLE then e=$MARKER..e end " +
		"error(setmetatable({},{__newindex=function() end,__index={err=e,source=r.source,line=r.line," +
		"ignore_error_stats_update=r.ignore_error_stats_update}})) end" + markReturned

	// Servers recognize an error table by its raw "err" field.
	markReturned = " if type(r)=='table' then local e=rawget(r,'err') if $IS_RETRYABLE then " +
		"return {err=$MARKER..e,ignore_error_stats_update=r.ignore_error_stats_update} end end return r"
)

// hasRetryableCode is a Lua condition: the error text e starts with one of retryableCodes. It skips leading dashes and
// white space, because servers differ in how they trim the text.
var hasRetryableCode = "type(e)=='string' and string.find(' " + strings.Join(retryableCodes, " ") +
	" ',' '..string.match(e,'^[%-%s]*(%u*)')..' ',1,true)"

// wrapScript returns the wrapped body when there is no key mapping, or nil if it would exceed Lua's limits. The
// prologue is on the first line of code, so line numbers do not change.
func wrapScript(original Variant, chunk *lua.Chunk, runtime runtimeChecks) []byte {
	if !runtime.needsHooks(chunk) && !runtime.mayCount() {
		return assembleScript(original, chunk, dropLastKey, original.Body, 0)
	}
	checks := lua.Checks{
		Checked:     slices.Concat(runtime.keyspaceCalls, runtime.multiKeyCalls),
		Intercepted: runtime.listInterceptedCalls(), Fallible: runtime.fallibleCalls,
	}
	table := formatHookName(original.SHA)
	hooks := newCheckHooks(table)
	body, err := chunk.InsertCheckHooks(checks, hooks)
	if err != nil || chunk.UpvalueCount == lua.MaxUpvalues {
		return nil
	}
	code, expression := planCallChecks(checks.ListArgumentHookCalls(), true).buildArgumentChecks()
	prologue := dropLastKey + "local " + table + "={} do local home,last_refusal=KEYS[1] " + defineCheckHooks(hooks, body, code, expression)
	if runtime.mayCount() {
		prologue += "local context " + takeScriptContext(table)
	}
	if runtime.mayScan() || runtime.mayCount() {
		prologue += defineLazyHook(hooks.Escape, runtime.buildUnmappedEscapeHook(scriptChunkName))
	}
	return assembleScript(original, chunk, prologue+"end;", body, 1)
}

// assembleScript prepends prologue, which declares prologueLocals locals, to body, and adds a frame if chunk needs one.
// It returns nil if the result would exceed Lua's limits.
func assembleScript(original Variant, chunk *lua.Chunk, prologue string, body []byte, prologueLocals int) []byte {
	epilogue := ""
	if chunk.MayReturnError || chunk.LocalCount+prologueLocals > lua.MaxLocals {
		// A function that takes "..." has a local named arg; the top level does not.
		if chunk.UsesVarargs && (chunk.UsesGlobalArg || chunk.LocalCount == lua.MaxLocals) {
			return nil
		}
		start, end := buildFrame(original, chunk)
		prologue, epilogue = prologue+start, end
	}
	wrapped := append(insertPrologue(prologue, body), epilogue...)
	if !chunk.IsRewriteValid(wrapped) {
		return nil
	}
	return wrapped
}

// insertPrologue returns a copy of body with prologue inserted after the "#!" line, if any.
func insertPrologue(prologue string, body []byte) []byte {
	codeStart := lua.FindCodeStart(body)
	return slices.Concat(body[:codeStart], []byte(prologue), body[codeStart:])
}

// formatHookName returns a Lua identifier that cannot occur in the source whose SHA is sha.
func formatHookName(sha []byte) string { return "slotwise_" + string(sha[:16]) }

// buildFrame returns the Lua code that goes before and after the script to run it as a function.
func buildFrame(original Variant, chunk *lua.Chunk) (start, end string) {
	start, end = callStart, callEnd
	// Under xpcall the script's caller is a C function, as it is for the original.
	if chunk.MayRaiseWithMetatable || chunk.MayRaiseAtLevel {
		start, end = protectedStart, protectedEnd
	}
	end = strings.ReplaceAll(end, "$IS_RETRYABLE", hasRetryableCode)
	return fillVarargs(start, chunk), strings.ReplaceAll(end, "$MARKER", "'"+formatMarker(original)+"'")
}

// fillVarargs replaces $VARARGS in start, the start of a frame for chunk.
func fillVarargs(start string, chunk *lua.Chunk) string {
	if chunk.UsesVarargs {
		return strings.ReplaceAll(start, "$VARARGS", "...")
	}
	return strings.ReplaceAll(start, "$VARARGS", "")
}
