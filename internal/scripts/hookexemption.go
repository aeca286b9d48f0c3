package scripts

import (
	"slices"
	"strings"
	"sync"

	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/internal/scripts/lua"
	"github.com/slotwise/slotwise/slots"
)

// A pipelined call may carry its script, and hashing the run-time hooks then costs a node more than running a small script.
// So a script has a second wrapped variant without them, for calls that provably cannot trigger one.

// maxExemptionKeys bounds the key templates, and the calls, that are examined for each call of a script.
const maxExemptionKeys = 32

// hookExemption says which calls of a script need no run-time hooks.
type hookExemption struct {
	// isSlotCheckOnly: the unhooked variant lacks only the slot check.
	isSlotCheckOnly bool
	// isProvable: no hook can trigger if each of keys is in the call's slot, and each of namedCalls is harmless.
	isProvable bool
	keys       lua.Value
	// namedCalls take their command's name from KEYS or ARGV.
	namedCalls []namedCall
}

type namedCall struct {
	lua.Call
	isResultUsed bool
}

// planHookExemption returns the exemption for the script chunk, and the checks that its unhooked variant keeps.
// The exemption is nil if no call can have one.
func planHookExemption(chunk *lua.Chunk, runtime runtimeChecks, keyMapping *slots.Naming) (*hookExemption, runtimeChecks) {
	kept := runtime
	kept.multiKeyCalls = nil
	switch {
	case runtime.isIndirect || keyMapping.Namespace() != "":
		return nil, kept
	case keyMapping != nil && runtime.needsSlotCheck():
		return &hookExemption{isSlotCheckOnly: true}, kept
	case keyMapping != nil || !runtime.needsHooks(chunk) && !runtime.mayCount():
		return nil, kept
	}
	calls := slices.Concat(runtime.keyspaceCalls, runtime.multiKeyCalls, runtime.scanCalls, runtime.countingCalls)
	if runtime.needsCatchHook(chunk) {
		calls = append(calls, runtime.fallibleCalls...)
	}
	e := &hookExemption{isSlotCheckOnly: !kept.needsHooks(chunk) && !kept.mayCount()}
	if e.isProvable = !slices.ContainsFunc(calls, func(call lua.Call) bool { return !e.addCall(call) }); !e.isProvable {
		e.keys, e.namedCalls = nil, nil
	}
	if !e.isProvable && !e.isSlotCheckOnly {
		return nil, kept
	}
	return e, runtimeChecks{}
}

// addCall adds the conditions under which call triggers no hook, and reports whether KEYS and ARGV can fulfil them.
func (e *hookExemption) addCall(call lua.Call) bool {
	names := getLiteralCommands(call)
	if names == nil {
		e.namedCalls = append(e.namedCalls, namedCall{call.Detach(), call.IsResultUsed()})
		return !slices.ContainsFunc(call.CommandNames(), isComputed) && len(e.namedCalls) <= maxExemptionKeys
	}
	for _, name := range names {
		plan := planCall(call, name)
		if !plan.IsInline() || mayUseCount(call, false) {
			return false
		}
		for _, index := range plan.KeyIndexes {
			for _, key := range call.Arguments[index] {
				if key.IsDeclaredKey() || slices.ContainsFunc(e.keys, func(known lua.Text) bool { return slices.Equal(known, key) }) {
					continue
				}
				if e.keys = append(e.keys, key); key[0].Kind == lua.Unknown || len(e.keys) > maxExemptionKeys {
					return false
				}
			}
		}
	}
	return true
}

// appliesTo reports whether no hook can trigger in the invocation. needsSlotCheck is as for Script.SelectVariant.
func (e *hookExemption) appliesTo(in invocation, needsSlotCheck bool) bool {
	if e.isSlotCheckOnly && !needsSlotCheck {
		return true
	}
	if !e.isProvable || len(in.keys) == 0 {
		return false
	}
	slot := slots.Of(in.keys[0])
	if !in.areInSlot(e.keys, slot) {
		return false
	}
	for i := range e.namedCalls {
		call := &e.namedCalls[i]
		names, _ := in.getArgument(&call.Call, 0, lua.Value{{{}}})
		for _, name := range names {
			var buffer [32]byte
			text, known := in.appendText(buffer[:0], name, len(buffer))
			if known == nilValue {
				continue
			}
			keyIndex, isHarmless := getHarmlessKeyIndex(AppendLowerCase(text[:0], string(text)), call.isResultUsed)
			keys, _ := in.getArgument(&call.Call, keyIndex, lua.Value{{{}}})
			if known != fullyKnown || !isHarmless || keyIndex > 0 && !in.areInSlot(keys, slot) {
				return false
			}
		}
	}
	return true
}

// getHarmlessKeyIndex reports whether the command name, in lower case, triggers no hook if its key is in the call's slot.
// keyIndex is 0 if it has none.
func getHarmlessKeyIndex(name []byte, isResultUsed bool) (keyIndex int, isHarmless bool) {
	if resp.IsKeyword(name, publishCommand) {
		return 0, !isResultUsed
	}
	keyIndex = getSingleKeyIndexes()[string(name)]
	return keyIndex, keyIndex > 0
}

// getSingleKeyIndexes returns the index of the key of each built-in single-key command other than a scan, by name.
var getSingleKeyIndexes = sync.OnceValue(func() map[string]int {
	indexes := map[string]int{}
	for _, c := range commands.Builtin().All() {
		if c.SingleKey() > 0 && !isScanCommand(c.Name) && !strings.Contains(c.Name, "|") {
			indexes[c.Name] = c.SingleKey()
		}
	}
	return indexes
})

// areInSlot reports whether the known prefix of each of keys proves that it is in slot, which is that of the declared keys.
func (in invocation) areInSlot(keys lua.Value, slot slots.Slot) bool {
	var buffer [256]byte
	for _, key := range keys {
		if key.IsDeclaredKey() {
			continue
		}
		prefix, known := in.appendText(buffer[:0], key, len(buffer))
		if _, hasTag := slots.Tag(prefix); known == prefixKnown && !hasTag || known != nilValue && slots.Of(prefix) != slot {
			return false
		}
	}
	return true
}

func (e *hookExemption) estimateBytes() int {
	calls := []lua.Call{{Arguments: []lua.Value{e.keys}}}
	for _, call := range e.namedCalls {
		calls = append(calls, call.Call)
	}
	return estimateCallBytes(calls)
}
