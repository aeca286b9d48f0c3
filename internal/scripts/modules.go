package scripts

import (
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/scripts/lua"
	"github.com/slotwise/slotwise/slots"
)

// A node checks only the first key of JSON.MGET in most releases of RedisJSON, and returns nil for a key of another shard.
const (
	jsonMGETCommand = "JSON.MGET"
	jsonMGETError   = "CROSSSLOT JSON.MGET inside a script has keys in several slots, and would cover only one shard. " +
		"Give them one hash tag, or send JSON.MGET as a command of its own"
)

// moduleCommands are the commands of modules that can silently cover only one shard if a script runs them.
var moduleCommands = func() []keyspaceCommand {
	all := []keyspaceCommand{{jsonMGETCommand, jsonMGETError}}
	for _, name := range commands.ListGatheringNames() {
		if !strings.Contains(name, "|") {
			all = append(all, newKeyspaceCommand(strings.ToUpper(name), ""))
		}
	}
	return all
}()

// classifyJSONMGET returns multiSlot if call, a JSON.MGET, is known to have keys in several slots.
func (in invocation) classifyJSONMGET(call *lua.Call) slotScope {
	if in.keyMapping != nil {
		return singleSlot // the wrapped code rejects the command
	}
	var (
		buffer    [512]byte
		firstSlot slots.Slot
		hasFirst  bool
	)
	scratch := lua.Value{{{}}}
	for index := 1; ; index++ {
		// The last argument is the path.
		if _, hasNext := in.getArgument(call, index+1, scratch); !hasNext || index+1 >= len(call.Arguments) && call.Rest.Kind == lua.Unknown {
			return singleSlot
		}
		argument, _ := in.getArgument(call, index, scratch)
		if len(argument) != 1 {
			continue
		}
		switch key, known := in.appendText(buffer[:0], argument[0], math.MaxInt); {
		case known != fullyKnown:
		case !hasFirst:
			firstSlot, hasFirst = slots.Of(key), true
		case slots.Of(key) != firstSlot:
			return multiSlot
		}
	}
}

// mayRunModuleCommand reports whether any possible command name of call may be one of moduleCommands.
func mayRunModuleCommand(call lua.Call) bool {
	return slices.ContainsFunc(call.CommandNames(), func(name lua.Text) bool { return mayNameAny(name, moduleCommands) })
}

// moduleCheck is Lua code that extends the refusals and allowed of keyspace_check.lua to moduleCommands. Scripts that
// run no such command pay for one failed search per checked call.
var moduleCheck = func() string {
	var names []string
	for _, command := range moduleCommands {
		names = append(names, command.name)
	}
	return fmt.Sprintf("setmetatable(refusals,{__index=function(_,name) "+
		"if name and string.find(name,'.',1,true) and string.find(%[1]s,' '..name..' ',1,true) then "+
		"return name==%[2]s and %[3]s or (string.gsub(%[4]s,'@',name)) end end}) "+
		"local keyspace_allowed=allowed allowed=function(name,arguments) "+
		"if name~=%[2]s then return keyspace_allowed(name,arguments) end "+
		"local first=#arguments>3 and slot(tostring(arguments[2])) "+
		"for i=3,#arguments-1 do if slot(tostring(arguments[i]))~=first then return false end end return true end ",
		quoteLua(" "+strings.Join(names, " ")+" "), quoteLua(jsonMGETCommand), quoteLua(jsonMGETError),
		quoteLua(newKeyspaceCommand("@", "").errorText))
}()
