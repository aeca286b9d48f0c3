package scripts

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"

	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/scripts/lua"
)

// slotCheckExpression applies the code of buildSlotCheck to the arguments of a command.
const slotCheckExpression = "check_slots(...)"

// optionFinders names the part of slot_check_options.lua that finds the keys among the options of a command.
var optionFinders = map[commands.Finder]string{commands.SortOptions: "sort", commands.GeoOptions: "geo", commands.StreamOptions: "streams"}

// formatKeyCheck returns the statements of slot_check.lua that check the keys of c.
func formatKeyCheck(c *commands.Command) (code string) {
	if c.Name == "migrate" {
		return "check_options'migrate'" // its fixed key is empty if it has the KEYS option
	}
	for _, spec := range c.KeySpecs() {
		switch first, last, countIndex := getKeyRange(spec); {
		case spec.Keyword != "":
		case spec.Counted:
			code += fmt.Sprintf("check_counted(%d,%d)", countIndex+1, spec.Step)
		case last < 0:
			code += fmt.Sprintf("check_keys(%d,#call-%d,%d)", first+1, -last-1, spec.Step)
		default:
			code += fmt.Sprintf("check_keys(%d,%d,%d)", first+1, last+1, spec.Step)
		}
	}
	if finder := optionFinders[c.Finder()]; finder != "" {
		code += "check_options'" + finder + "'"
	}
	return code
}

// getKeyChecks returns the result of formatKeyCheck for each built-in command that a script can run with several keys, by name.
var getKeyChecks = sync.OnceValue(func() map[string]string {
	checks := map[string]string{}
	for _, c := range commands.Builtin().All() {
		if len(c.KeySpecs()) > 0 && c.SingleKey() == 0 && !c.Has(commands.NoScript) {
			checks[c.Name] = formatKeyCheck(c)
		}
	}
	return checks
})

// buildSlotCheck returns Lua code that defines check_slots for the commands that calls may run, or for all commands if
// includesAll is set. A pipelined call may have to carry the whole script, so parts that cannot run are left out.
func buildSlotCheck(calls []lua.Call, includesAll bool) string {
	var names []string
	for _, call := range calls {
		literals := getLiteralCommands(call)
		names, includesAll = append(names, literals...), includesAll || literals == nil
	}
	conditionsByCheck := map[string][]string{}
	for _, name := range slices.Sorted(maps.Keys(getKeyChecks())) {
		if check := getKeyChecks()[name]; includesAll || slices.Contains(names, name) {
			conditionsByCheck[check] = append(conditionsByCheck[check], "name=='"+name+"'")
		}
	}
	code := ""
	for _, check := range slices.Sorted(maps.Keys(conditionsByCheck)) {
		code += "if " + strings.Join(conditionsByCheck[check], "or ") + "then " + check + "end "
	}
	if strings.Contains(code, "check_counted") {
		code = joinPrologues("slot_check_count") + code
	}
	if strings.Contains(code, "check_options") {
		code = joinPrologues("slot_check_options") + code
	}
	if includesAll || slices.ContainsFunc(names, isModuleCommand) {
		code += joinPrologues("slot_check_module")
	}
	return strings.Replace(joinPrologues("slot_check"), "$CHECK_COMMAND ", code, 1)
}

func isModuleCommand(name string) bool { return strings.Contains(name, ".") }

// mayTakeSeveralKeys reports whether the command name, in lower case, can have more than one key.
func mayTakeSeveralKeys(name string) bool {
	return getKeyChecks()[name] != "" || isModuleCommand(name)
}

// mayHaveSeveralKeys reports whether call may run a command with more than one key.
func mayHaveSeveralKeys(call lua.Call) bool {
	names := getLiteralCommands(call)
	return (call.Rest != nil || len(call.Arguments) > 2) && (names == nil || slices.ContainsFunc(names, mayTakeSeveralKeys))
}
