package scripts

import (
	"bytes"
	"fmt"
	"slices"
	"strings"

	"github.com/slotwise/slotwise/internal/scripts/lua"
)

// clusterErrorPatterns are Lua patterns for a part of each text with which a node rejects a script's command because of
// the cluster's topology or state.
var clusterErrorPatterns = []string{"cript attempted to access [ak]", "a non local key", "while the cluster is down", "during rehashing", "SORT denied"}

// The names that servers give to the code in error messages.
const scriptChunkName, libraryChunkName = "@user_script", "@user_function"

// unhookedText is the cause of the error for code that needs run-time hooks and cannot get them.
const unhookedText = "it needs run-time checks of its keys or scan cursors, and those cannot be added"

// runtimeChecks lists the calls of a script or library that need run-time hooks, apart from those of a key mapping.
type runtimeChecks struct {
	// isIndirect is true if any command may run outside the listed calls.
	isIndirect bool
	// keyspaceCalls may run a whole-keyspace command that the proxy cannot classify before the call.
	keyspaceCalls []lua.Call
	// multiKeyCalls may have keys in several slots.
	multiKeyCalls []lua.Call
	// scanCalls may take and return a cursor.
	scanCalls []lua.Call
	// countingCalls may use a count of subscribers.
	countingCalls []lua.Call
	// needsPublishHook is true if, under a key mapping, any call does.
	needsPublishHook bool
	// fallibleCalls may get a cluster error or a refusal of the proxy.
	fallibleCalls []lua.Call
}

// allRuntimeChecks applies to code that has no analysis.
var allRuntimeChecks = runtimeChecks{isIndirect: true}

// planRuntimeChecks returns the checks for chunk. Unless trustsKeys is set, an element of KEYS may be that of an earlier call.
func planRuntimeChecks(chunk *lua.Chunk, trustsKeys bool) runtimeChecks {
	checks := planCallChecks(chunk.Calls, trustsKeys)
	checks.isIndirect = chunk.HasIndirectCalls
	return checks
}

// planCallChecks is planRuntimeChecks for calls only.
func planCallChecks(calls []lua.Call, trustsKeys bool) (checks runtimeChecks) {
	for _, call := range calls {
		isKeyspaceChecked, isScan := mayRunKeyspaceCommand(call) && needsRuntimeCheck(call), mayBeScan(call)
		isLocal := trustsKeys && usesOnlyDeclaredKeys(call)
		if isKeyspaceChecked {
			checks.keyspaceCalls = append(checks.keyspaceCalls, call)
		}
		if !isLocal && mayHaveSeveralKeys(call) {
			checks.multiKeyCalls = append(checks.multiKeyCalls, call)
		}
		if isScan {
			checks.scanCalls = append(checks.scanCalls, call)
		}
		if mayUseCount(call, false) {
			checks.countingCalls = append(checks.countingCalls, call)
		}
		checks.needsPublishHook = checks.needsPublishHook || needsPublishHook(call)
		if isKeyspaceChecked || isScan || !isLocal {
			checks.fallibleCalls = append(checks.fallibleCalls, call)
		}
	}
	return checks
}

func (r runtimeChecks) needsKeyspaceCheck() bool { return r.isIndirect || len(r.keyspaceCalls) > 0 }
func (r runtimeChecks) needsSlotCheck() bool     { return r.isIndirect || len(r.multiKeyCalls) > 0 }
func (r runtimeChecks) mayScan() bool            { return r.isIndirect || len(r.scanCalls) > 0 }
func (r runtimeChecks) mayCount() bool           { return r.isIndirect || len(r.countingCalls) > 0 }

// listInterceptedCalls returns the calls of a script that go through the Escape hook without a key mapping.
func (r runtimeChecks) listInterceptedCalls() []lua.Call {
	return slices.Concat(r.scanCalls, slices.DeleteFunc(slices.Clone(r.countingCalls), mayBeScan))
}

// needsHooks reports whether chunk, for which r was planned, needs any hook without a key mapping.
func (r runtimeChecks) needsHooks(chunk *lua.Chunk) bool {
	return r.needsKeyspaceCheck() || r.needsSlotCheck() || r.mayScan() || r.needsCatchHook(chunk)
}

func (r runtimeChecks) needsCatchHook(chunk *lua.Chunk) bool {
	return chunk.NeedsCatchHook(lua.Checks{Fallible: r.fallibleCalls})
}

// buildArgumentChecks returns Lua code that defines the checks of a command without a key mapping, and an expression
// that applies them to "...". The code needs the variables home and last_refusal.
func (r runtimeChecks) buildArgumentChecks() (code, expression string) {
	expression = "..."
	if r.needsKeyspaceCheck() {
		code, expression = "local refusals="+keyspaceErrorTable+" "+joinPrologues("raise_error", "slot_pattern", "keyspace_check"), "check_keyspace(...)"
		if r.isIndirect || slices.ContainsFunc(r.keyspaceCalls, mayRunModuleCommand) {
			code += moduleCheck
		}
	}
	if r.needsSlotCheck() {
		code, expression = code+buildSlotCheck(r.multiKeyCalls, r.isIndirect), "check_slots("+expression+")"
	}
	return code, expression
}

// setCheckHooks makes hooks refer to fields of the Lua table named table.
func setCheckHooks(hooks *lua.Hooks, table string) {
	hooks.Arguments, hooks.ProtectedArguments = table+".check", table+".check_protected"
	hooks.Catch, hooks.CatchCall = table+".catch", table+".catch_call"
}

// newCheckHooks returns the hooks of code without a key mapping, which are all fields of the Lua table named table.
func newCheckHooks(table string) lua.Hooks {
	hooks := lua.Hooks{Escape: table + ".escape"}
	setCheckHooks(&hooks, table)
	return hooks
}

// defineCheckHooks returns Lua code that defines those of the hooks of setCheckHooks that the script body uses. code and
// expression are as for buildArgumentChecks.
func defineCheckHooks(hooks lua.Hooks, body []byte, code, expression string) string {
	isUsed := func(hook string) bool { return bytes.Contains(body, []byte(hook+"(")) }
	if isUsed(hooks.Arguments) && expression == slotCheckExpression {
		code += hooks.Arguments + "=check_slots "
	} else if isUsed(hooks.Arguments) {
		code += fmt.Sprintf("%s=function(...) return %s end ", hooks.Arguments, expression)
	}
	if isUsed(hooks.ProtectedArguments) {
		code += fmt.Sprintf("%s=function(call,...) return call,%s end ", hooks.ProtectedArguments, expression)
	}
	if isUsed(hooks.CatchCall) || isUsed(hooks.Catch) {
		code += fmt.Sprintf("local source=%s %s%s=catch_call ", quoteLua(scriptChunkName), joinPrologues("catch_call"), hooks.CatchCall)
	}
	if isUsed(hooks.Catch) {
		code += joinPrologues("catch") + hooks.Catch + "=catch "
	}
	return code
}

// buildUnmappedEscapeHook returns a Lua expression that creates the Escape hook for code without a key mapping. source
// is the server's chunk name for the code.
func (r runtimeChecks) buildUnmappedEscapeHook(source string) string {
	code, expression := r.buildArgumentChecks()
	code += "local function run(...) return redis.pcall(" + expression + ") end "
	if r.mayCount() && source == scriptChunkName { // a function gets its context through a wrapper function
		code += joinPrologues("subscriber_counts")
	}
	if r.mayScan() {
		code += joinPrologues("scan_cursor")
	}
	return fmt.Sprintf("(function() local source,twins=%s,{} %s%send)()", quoteLua(source), code, joinPrologues("catch_call", "catch", "escape", "escape_hook"))
}

// defineLazyHook returns Lua code that defines the function name, which evaluates the Escape hook creator on first use.
func defineLazyHook(name, creator string) string {
	return fmt.Sprintf("local hook function %s(value,line) hook=hook or %s return hook(value,line) end ", name, creator)
}

// keyspaceErrorTable is a Lua table from the name of each of keyspaceCommands to its error text.
var keyspaceErrorTable = func() string {
	var fields []string
	for _, command := range keyspaceCommands {
		fields = append(fields, command.name+"="+quoteLua(command.errorText))
	}
	return "{" + strings.Join(fields, ",") + "}"
}()
