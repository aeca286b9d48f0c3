package scripts

import (
	"bytes"
	"errors"
	"fmt"
	"strings"

	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/scripts/lua"
	"github.com/slotwise/slotwise/slots"
)

// keysHook is the Escape hook as a field of the metatable of KEYS. Unlike a local, it adds no upvalue to any function.
const keysHook = "KEYS[KEYS]"

// isExemptWithoutMapping reports whether a use of redis.field needs no hook without a key mapping. command is the literal
// name of the command that it runs, or "".
func isExemptWithoutMapping(field, command string) bool {
	if field != "call" && field != "pcall" {
		return field != "register_function"
	}
	name := strings.ToLower(command)
	// With a second argument, a command that has subcommands is unknown.
	known := commands.Builtin().Lookup([][]byte{[]byte(name), nil})
	if known == nil || isScanCommand(name) || IsKeyspaceCommand(name) || mayTakeSeveralKeys(name) || name == "publish" || name == "pubsub" {
		return false
	}
	return field == "call" || len(known.KeySpecs()) == 0
}

func isNeverExempt(_, _ string) bool { return false }

// wrapUnanalyzed wraps a script by its tokens. It has no analysis, possibly because of analysisErr, or the usual hooks
// exceed Lua's limits. Without a key mapping, wrapped is nil if the script needs no
// hook or cannot compile. With one, a body with a syntax error never runs: the server either reports the error as for the
// original, or returns before reaching the body. errorText, if not empty, is the error for every call of the script.
func wrapUnanalyzed(original Variant, keyMapping *slots.Naming, analysisErr error) (wrapped []byte, errorText string) {
	if !isLua(original.Body) {
		if keyMapping == nil {
			return nil, ""
		}
		line := original.Body[:lua.FindCodeStart(original.Body)]
		if bytes.HasSuffix(bytes.TrimRight(line, "\r"), []byte("\n")) {
			errorText = notLuaError
		}
		return line, errorText
	}
	hooks, isExempt := newMappingHooks(original.SHA), isExemptWithoutMapping
	if keyMapping != nil {
		isExempt = isNeverExempt
	}
	sites, err := lua.FindHookSites(original.Body, isExempt)
	syntax, isSyntaxError := errors.AsType[*lua.SyntaxError](errors.Join(analysisErr, err))
	switch {
	case keyMapping == nil && (isSyntaxError || !sites.NeedsHooks):
		return nil, ""
	case isSyntaxError:
		stop := fmt.Sprintf("do return redis.error_reply(%s) end;", quoteLua(syntaxErrorPrefix+syntax.Error()))
		return insertPrologue(stop, original.Body), ""
	}
	prologue := dropLastKey + "local " + hooks.Escape + " do local home,last_refusal,context=KEYS[1] " + takeScriptContext(hooks.Keys) +
		defineLazyHook(hooks.Escape, allRuntimeChecks.buildUnmappedEscapeHook(scriptChunkName)) + "end;"
	if keyMapping != nil {
		prologue = buildScriptPrologue(hooks, keyMapping, nil, getFullLayoutList(), true, allRuntimeChecks, "")
	}
	if sites.CanStoreHookInKeys {
		prologue += "setmetatable(KEYS,{__index={[KEYS]=" + hooks.Escape + "}});"
		hooks.Escape = keysHook
	}
	worstCase := &lua.Chunk{MayReturnError: true, MayRaiseWithMetatable: true, UsesVarargs: sites.UsesVarargs}
	wrapped = assembleScript(original, worstCase, prologue, sites.InsertHooks(hooks), 0)
	// If the original does not compile either, the server reports that error.
	if err := lua.CheckSyntax(wrapped); err != nil && lua.CheckSyntax(original.Body) == nil {
		errorText = "ERR not run: the script is at a limit of Lua's compiler: " + unhookedText + ": " + err.Error()
	} else if err != nil && keyMapping == nil {
		wrapped = nil
	}
	return wrapped, errorText
}
