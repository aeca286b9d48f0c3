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

// runtimeMappedCommands must go through mapped_call.lua even if their key indexes are static: they cover a keyspace or
// name a database, or their replies or errors contain key names or cursors.
var runtimeMappedCommands = strings.Fields(`keys scan dbsize randomkey flushdb flushall select swapdb move copy
	blpop brpop bzpopmin bzpopmax xpending xclaim xautoclaim sscan hscan zscan`)

// slotWideCommands have no keys and no Write flag, but expose stored names.
var slotWideCommands = []string{"cluster|getkeysinslot", "cluster|countkeysinslot", "clusterscan"}

// A key layout tells map_keys.lua which arguments of a command are keys. It is one of these letters, or "r" followed by
// "first,last,step,countIndex;" for each range of keys.
const (
	keylessLayout    = "-"
	containerLayout  = "+"
	unmappableLayout = "!"
	sortLayout       = "s"
	streamLayout     = "x"
	geoLayout        = "g" // followed by the index of the first option
	hiddenLayout     = "h" // followed by ranges, like "r", of keys whose slots the node does not check
)

// IsMappable reports whether Lua code can run c under a key mapping.
func IsMappable(c *commands.Command) bool {
	if c.Has(commands.NoScript) || !isListed(c.Name) && len(c.KeySpecs()) > 0 && c.Class != commands.Refused {
		return true // the node finds the keys for which a layout is insufficient
	}
	return encodeKeyLayout(c) != unmappableLayout
}

func encodeKeyLayout(c *commands.Command) string {
	_, isGathering := c.GetGathering()
	switch {
	case c.Has(commands.NoScript):
		return keylessLayout // servers reject the command in scripts
	case c.Has(commands.PartialKeys), slices.Contains(slotWideCommands, c.Name), isGathering,
		c.Has(commands.Module) && c.Class == commands.Refused && (len(c.KeySpecs()) > 0 || c.Has(commands.ReadOnly)):
		return unmappableLayout
	case c.Finder() == commands.SortOptions:
		return sortLayout
	case c.Finder() == commands.StreamOptions:
		return streamLayout
	case c.Finder() == commands.GeoOptions:
		return fmt.Sprint(geoLayout, -c.Arity)
	case len(c.KeySpecs()) == 0 && c.Has(commands.Write) && !slices.Contains(runtimeMappedCommands, c.Name):
		return unmappableLayout
	case len(c.KeySpecs()) == 0 || c.Has(commands.Channels):
		return keylessLayout
	}
	if c.Has(commands.HiddenKeys) {
		return encodeKeyRanges(hiddenLayout, c.KeySpecs())
	}
	return encodeKeyRanges("r", c.KeySpecs())
}

// encodeKeyRanges returns layout followed by the ranges of specs, or unmappableLayout if one is no plain range.
func encodeKeyRanges(layout string, specs []commands.KeySpec) string {
	for _, spec := range specs {
		if spec.Keyword != "" || spec.Limit > 1 {
			return unmappableLayout
		}
		first, last, countIndex := getKeyRange(spec)
		layout += fmt.Sprintf("%d,%d,%d,%d;", first, last, spec.Step, countIndex)
	}
	return layout
}

// getKeyRange returns the indexes of the first and last keys of spec, which has no keyword, or else those of the first key and
// the key count. A negative last counts from the end.
func getKeyRange(spec commands.KeySpec) (first, last, countIndex int) {
	switch {
	case spec.Counted:
		return spec.Start + spec.First, 0, spec.Start + spec.CountAt
	case spec.Last < 0:
		return spec.Start, spec.Last, 0
	}
	return spec.Start, spec.Start + spec.Last, 0
}

// getKeyLayouts returns the key layout of each built-in command, by name. The subcommands of a container are included
// only if at least one of them has keys.
var getKeyLayouts = sync.OnceValue(func() map[string]string {
	byName := map[string]string{}
	all := commands.Builtin().All()
	for _, c := range all {
		byName[c.Name] = encodeKeyLayout(c)
		if container, _, isSubcommand := strings.Cut(c.Name, "|"); isSubcommand && byName[c.Name] != keylessLayout {
			byName[container] = containerLayout
		}
	}
	maps.DeleteFunc(byName, func(name, _ string) bool {
		container, _, isSubcommand := strings.Cut(name, "|")
		return isSubcommand && byName[container] != containerLayout
	})
	return byName
})

// getModuleLayouts returns the key layouts of the modules' commands that a node's own report would get wrong, by name.
// The search modules' other commands are left out, because unlisted_command.lua rejects them by their prefix.
var getModuleLayouts = sync.OnceValue(func() map[string]string {
	byName := map[string]string{}
	for _, name := range commands.ListGatheringNames() {
		if !strings.HasPrefix(name, "ft.") {
			byName[name] = unmappableLayout
		}
	}
	for name, specs := range commands.IterateCorrectedSpecs {
		byName[name] = encodeKeyRanges(hiddenLayout, specs)
	}
	return byName
})

// isListed reports whether wrapped code has the key layout of the command name, which is in lower case, without a call context.
func isListed(name string) bool {
	container, _, _ := strings.Cut(name, "|")
	return getKeyLayouts()[container] != "" || getModuleLayouts()[container] != ""
}

// formatLayoutList is formatLayouts for the listed commands that include accepts.
func formatLayoutList(include func(command string) bool) string {
	layouts := maps.Clone(getKeyLayouts())
	maps.Copy(layouts, getModuleLayouts())
	maps.DeleteFunc(layouts, func(name, _ string) bool {
		command, _, _ := strings.Cut(name, "|")
		return !include(command)
	})
	return formatLayouts(layouts)
}

// formatLayouts encodes layouts, which are by command name, in groups such as "Get Set =r1,1,1,0; ". A capital marks the
// start of each name, so map_keys.lua needs only a plain substring search. The list is a string because a Lua table would
// be rebuilt on every run.
func formatLayouts(layouts map[string]string) string {
	groups := map[string][]string{}
	for name, layout := range layouts {
		groups[layout] = append(groups[layout], strings.ToUpper(name[:1])+name[1:])
	}
	var list strings.Builder
	for _, layout := range slices.Sorted(maps.Keys(groups)) {
		slices.Sort(groups[layout])
		fmt.Fprintf(&list, "%s =%s ", strings.Join(groups[layout], " "), layout)
	}
	return list.String()
}

var getFullLayoutList = sync.OnceValue(func() string { return formatLayoutList(func(string) bool { return true }) })

// buildLayoutList returns the layout list for the commands that chunk can send through mapped_call.lua. needed is false
// if there are none.
func buildLayoutList(chunk *lua.Chunk, plans []lua.CallPlan) (list string, needed bool) {
	if chunk.HasIndirectKeyAccess() {
		return getFullLayoutList(), true
	}
	used := map[string]bool{}
	for _, plan := range plans {
		if plan.IsInline() {
			continue
		}
		names := getLiteralCommands(plan.Call)
		if names == nil {
			return getFullLayoutList(), true
		}
		for _, name := range names {
			used[name] = true
		}
	}
	if len(used) == 0 {
		return "", false
	}
	return formatLayoutList(func(command string) bool { return used[command] }), true
}

// planCalls returns a plan for each of chunk.Calls. A plan is static only if all commands that the call can run have
// their keys at the same indexes.
func planCalls(chunk *lua.Chunk) []lua.CallPlan {
	plans := make([]lua.CallPlan, len(chunk.Calls))
	for i, call := range chunk.Calls {
		plans[i].Call = call
		for n, name := range getLiteralCommands(call) {
			plan := planCall(call, name)
			if !plan.Static || n > 0 && (plan.RestAreKeys != plans[i].RestAreKeys ||
				!slices.Equal(plan.KeyIndexes, plans[i].KeyIndexes)) {
				plans[i] = lua.CallPlan{Call: call}
				break
			}
			plans[i] = plan
		}
	}
	return plans
}

// planCall finds the key indexes of call, which runs the command name, if its argument count determines them.
func planCall(call lua.Call, name string) lua.CallPlan {
	plan, layout := lua.CallPlan{Call: call}, getKeyLayouts()[name]
	if slices.Contains(runtimeMappedCommands, name) || !strings.HasPrefix(layout, "r") {
		plan.Static = layout == keylessLayout && !slices.Contains(runtimeMappedCommands, name) && !needsPublishHook(call)
		return plan
	}
	fixedCount, isVariadic := call.CountArguments()
	for _, spec := range commands.Builtin().LookupName(name).KeySpecs() {
		last := spec.Start + spec.Last
		switch {
		case spec.Counted:
			return plan
		case isVariadic && spec.Last == -1 && spec.Step == 1 && spec.Start <= fixedCount:
			last, plan.RestAreKeys = fixedCount-1, true
		case isVariadic && (spec.Last < 0 || last >= fixedCount):
			return plan
		case spec.Last < 0:
			last = fixedCount + spec.Last
		}
		for index := spec.Start; index <= min(last, fixedCount-1); index += spec.Step {
			plan.KeyIndexes = append(plan.KeyIndexes, index)
		}
	}
	slices.Sort(plan.KeyIndexes)
	plan.KeyIndexes, plan.Static = slices.Compact(plan.KeyIndexes), true
	return plan
}
