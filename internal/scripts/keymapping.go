package scripts

import (
	"fmt"
	"math"
	"math/bits"
	"slices"
	"strings"

	"github.com/slotwise/slotwise/internal/scripts/lua"
	"github.com/slotwise/slotwise/slots"
)

// mappingLocals is the number of locals that the key mapping prologue adds to a script: the Keys hook and the Escape
// hook. A call with static key indexes looks its keys up in the Keys table. Any other call goes through the Escape hook
// to mapped_call.lua, whose closures are created on first use.
const mappingLocals = 2

// sharedState declares the Lua variables that the prologue files share:
//
//	prefix     the "{tag}" of a namespace's database
//	rules      the KeyMappingArgument of key rules; patterns holds the first field of each rule
//	home       under rules, the first stored key
//	find_rule  under rules, the function of rule_matcher.lua
//	last_refusal  the text of the last error of raise_error.lua
//	context    the call context, if there is one
const sharedState = "local prefix,rules,patterns,home,find_rule,last_refusal,context "

// databaseState extends sharedState for code that can run in an emulated database, where the variables for rules are set too:
//
//	database             the database's index, as in its prefix
//	get_database_prefix  returns the database prefix for a base name, or raises an error that names its second argument
const databaseState = "local database,get_database_prefix "

// Errors for every call of a script whose keys cannot be mapped.
const (
	notLuaError       = "ERR a script that is not Lua cannot run under key rules or a namespace, since its keys cannot be renamed"
	syntaxErrorPrefix = "ERR Slotwise cannot read this script, so it cannot rename its keys: "
)

func newMappingHooks(sha []byte) lua.Hooks {
	name := formatHookName(sha)
	return lua.Hooks{Keys: name, Escape: name + "_escape"}
}

// hasUpvalueCapacity reports whether every function in chunk can capture the hooks within Lua's upvalue limit.
func hasUpvalueCapacity(chunk *lua.Chunk) bool {
	return chunk.UpvalueCount+mappingLocals <= lua.MaxUpvalues
}

// planMappedCalls is planCalls, except that it intercepts every PUBLISH if mapsEvents is set, and then updates runtime.
func planMappedCalls(chunk *lua.Chunk, runtime *runtimeChecks, mapsEvents bool) []lua.CallPlan {
	plans := planCalls(chunk)
	if calls := listEventPublishCalls(chunk); mapsEvents && len(calls) > 0 {
		lua.InterceptCalls(plans, calls)
		runtime.needsPublishHook = true
	}
	return plans
}

// wrapWithKeyMapping returns the wrapped body of an analysed script, or nil if it might exceed Lua's limits.
func wrapWithKeyMapping(original Variant, chunk *lua.Chunk, plans []lua.CallPlan, runtime runtimeChecks, keyMapping *slots.Naming) []byte {
	// A script cannot obtain the Keys table, so that is never the name of a key.
	hooks := newMappingHooks(original.SHA)
	table := hooks.Keys + "[" + hooks.Keys + "]"
	setCheckHooks(&hooks, table)
	checks := newMappingChecks(plans, runtime)
	if keyMapping.Namespace() != "" {
		// All keys have one hash tag, so an inline call fails only while its keys are looked up, before the command starts.
		checks.Fallible, checks.MayRefuseKey, runtime.multiKeyCalls = checks.Intercepted, len(runtime.fallibleCalls) > 0, nil
	}
	checks.Checked = runtime.multiKeyCalls
	forwarding := chunk.FindForwardedKeys(plans, maxForwardedKeys)
	body, err := chunk.InsertMappingHooks(plans, forwarding, checks, hooks)
	if err != nil || !hasUpvalueCapacity(chunk) {
		return nil
	}
	slotCheck := ""
	if checked := checks.ListArgumentHookCalls(); len(checked) > 0 {
		slotCheck = buildSlotCheck(checked, false)
	}
	definitions := defineCheckHooks(hooks, body, slotCheck, slotCheckExpression)
	if definitions != "" {
		definitions = "names[names]={} " + definitions
	}
	layouts, needsEscapeHook := buildLayoutList(chunk, plans)
	prologue := buildScriptPrologue(hooks, keyMapping, forwarding.Keys, layouts, needsEscapeHook, runtime, definitions)
	return assembleScript(original, chunk, prologue, body, mappingLocals)
}

// newMappingChecks returns the checks that intercept each call whose plan is not inline. The Escape hook may refuse any of them.
func newMappingChecks(plans []lua.CallPlan, runtime runtimeChecks) (checks lua.Checks) {
	for _, plan := range plans {
		if !plan.IsInline() {
			checks.Intercepted = append(checks.Intercepted, plan.Call)
		}
	}
	checks.Fallible = slices.Concat(runtime.fallibleCalls, checks.Intercepted)
	return checks
}

// buildScriptPrologue returns Lua code that converts KEYS to client names and defines hooks. forwarded marks the
// elements of KEYS that keep their stored names. definitions is code that follows the initialization.
func buildScriptPrologue(hooks lua.Hooks, keyMapping *slots.Naming, forwarded []bool, layouts string, needsEscapeHook bool,
	runtime runtimeChecks, definitions string,
) string {
	// The Escape hook declares as much of the shared state as it can itself, which saves upvalues in every run.
	modes, state, start, ownState := []string{"namespace"}, sharedState, joinPrologues("namespace"), "local rules "
	if keyMapping.Namespace() == "" {
		withRules := newRulesReplacer(keyMapping)
		modes, start = []string{"rules"}, joinPrologues("rules_script")
		if keyMapping.EmulatesDatabases() {
			defineMatcher := ""
			if keyMapping.ParsedRules() != nil {
				defineMatcher = "if not find_rule then $MATCHER end"
			}
			modes, state = append(modes, "database"), state+databaseState
			start = buildDatabaseStart("table.remove(ARGV,1)", defineMatcher, "$RULES")
		}
		start, ownState = withRules.Replace(start), withRules.Replace("local rules,prefix,find_rule=$RULES $MATCHER")
	}
	var code strings.Builder
	fmt.Fprintf(&code, "local %s,%s do local keys,known,forwarded,names=KEYS,%s,%.17g %sdo %s end %[1]s=names ",
		hooks.Keys, hooks.Escape, formatPresizedTable(forwarded), encodeFraction(forwarded), state, start)
	if needsEscapeHook {
		code.WriteString(takeScriptContext(hooks.Keys))
		fmt.Fprintf(&code, "local hook function %s(value,line) if not hook then local names=%s %s hook=%s end return hook(value,line) end ",
			hooks.Escape, hooks.Keys, ownState, buildEscapeHook(scriptChunkName, layouts, runtime, modes...))
	}
	return code.String() + definitions + "end;"
}

// maxForwardedKeys is the number of fraction bits in a Lua number.
const maxForwardedKeys = 52

// encodeFraction packs digits into the binary fraction of a number, most significant first.
func encodeFraction(digits []bool) (fraction float64) {
	for i, set := range digits {
		if set {
			fraction += math.Ldexp(1, -i-1)
		}
	}
	return fraction
}

// formatPresizedTable returns an empty Lua table with capacity for the keys that are not forwarded and a few more,
// because growing it costs more than all lookups. Lua rounds a constructor's field count up to a power of two.
func formatPresizedTable(forwarded []bool) string {
	capacity := uint(3)
	for _, isForwarded := range forwarded {
		if !isForwarded {
			capacity++
		}
	}
	return "{" + strings.Repeat("_=nil,", 1<<bits.Len(capacity)/2+1) + "}"
}

// buildEscapeHook returns a Lua expression that creates the Escape hook. source is the server's chunk name for the
// code, and each of modes is "namespace", "rules" or, together with "rules", "database".
func buildEscapeHook(source, layouts string, runtime runtimeChecks, modes ...string) string {
	var code strings.Builder
	isForDatabases := slices.Contains(modes, "database")
	fmt.Fprintf(&code, "(function() local source,shapes,twins,in_namespace,under_rules=%s,%s,{} %s",
		quoteLua(source), quoteLua(layouts), joinPrologues("raise_error", "map_keys"))
	if runtime.needsSlotCheck() && slices.Contains(modes, "rules") {
		code.WriteString(buildSlotCheck(runtime.multiKeyCalls, runtime.isIndirect) + joinPrologues("checked_send"))
	}
	for _, mode := range modes {
		switch mode {
		case "rules":
			fmt.Fprintf(&code, "do local refusals=%s %s", keyspaceErrorTable, joinPrologues("slot_pattern", "rules_keyspace"))
			if isForDatabases {
				code.WriteString(joinPrologues("database_keyspace"))
			}
			code.WriteString(" end ")
		case "namespace":
			fmt.Fprintf(&code, "do local flushall_refusal=%s %s end ", quoteLua(flushAllError),
				strings.Replace(joinPrologues("namespace_keyspace"), "$NAMESPACE_LISTING", joinPrologues("slot_pattern", "glob", "namespace_listing"), 1))
		}
	}
	code.WriteString(fillDatabasePlaceholders(joinPrologues("mapped_call"), isForDatabases))
	if source == libraryChunkName {
		// A proxy without a key mapping calls the function itself, and not its wrapper function.
		checks, expression := runtime.buildArgumentChecks()
		fmt.Fprintf(&code, "do local run_mapped=run %s function run(...) if current_mode() then return run_mapped(...) end return redis.pcall(%s) end end ",
			checks, expression)
	}
	if runtime.isIndirect || runtime.needsPublishHook {
		code.WriteString(joinPrologues("mapped_publish"))
		if isForDatabases {
			code.WriteString(joinPrologues("database_publish"))
		}
		code.WriteString(joinPrologues("subscriber_counts"))
	}
	if runtime.mayScan() {
		code.WriteString(joinPrologues("scan_cursor"))
	}
	return code.String() + joinPrologues("catch_call", "catch", "escape", "environments", "escape_hook") + "end)()"
}
