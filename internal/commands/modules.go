package commands

import (
	"maps"
	"slices"
	"strings"
)

// This file has what the JSON, time series, probabilistic and search modules of Redis and Valkey do not report about
// their commands, or report wrongly in some release. The commands that it does not list are reported correctly.

// correction replaces the reported key specs of a module's command, unless specs is nil, and adds flags.
type correction struct {
	specs []KeySpec
	flags Flag
}

var (
	firstKey, secondKey = KeySpec{Start: 1, Step: 1}, KeySpec{Start: 2, Step: 1}
	// mergeKeys are a destination, a count, and that many sources.
	mergeKeys = []KeySpec{firstKey, {Start: 2, Counted: true, First: 1, Step: 1}}
)

var corrections = map[string]correction{
	"json.mget":     {specs: []KeySpec{{Start: 1, Last: -2, Step: 1}}},
	"ts.createrule": {specs: []KeySpec{firstKey, secondKey}},
	"ts.deleterule": {specs: []KeySpec{firstKey, secondKey}},
	"ts.read":       {flags: MayBlock},
	"cms.merge":     {specs: mergeKeys},
	"tdigest.merge": {specs: mergeKeys},
	"cf.compact":    {flags: Write},
	"msetex":        {flags: HiddenKeys}, // Valkey 9.1 reports its keys, but runs it on any node
	// The coordinator of RediSearch 2 reports these as read-only commands without keys.
	"ft.sugadd": {specs: []KeySpec{firstKey}, flags: Write},
	"ft.sugdel": {specs: []KeySpec{firstKey}, flags: Write},
	"ft.sugget": {specs: []KeySpec{firstKey}},
	"ft.suglen": {specs: []KeySpec{firstKey}},
}

// IterateCorrectedSpecs is an iter.Seq2 of the names and key specs of the commands whose reported specs are replaced.
func IterateCorrectedSpecs(yield func(name string, specs []KeySpec) bool) {
	for name, fix := range corrections {
		if fix.specs != nil && !yield(name, fix.specs) {
			return
		}
	}
}

// moduleClassRules extends classRules.
var moduleClassRules = []classRule{{class: Split, names: "json.mget"}, {class: AnyNode, names: "json.debug|help"}}

// Gathering describes a module's command that uses an index of all keys rather than named keys. It is correct on a
// cluster only if the module on the node that receives it involves the other shards.
type Gathering struct {
	Family Family
	// NameIndex is the index of the argument that names a search index, or 0.
	NameIndex int
	// IsQuery: the command may be sent twice.
	IsQuery bool
}

// Family is a set of modules that have the same commands.
type Family uint8

// The families that have gathering commands.
const (
	TimeSeries Family = iota
	Search
)

// markerCommands has a command of each Family that reports a key only in builds that never involve other shards.
var markerCommands = [...]string{TimeSeries: "ts.queryindex", Search: "ft.search"}

// gatheringCommands is indexed by Command.Name.
var gatheringCommands = func() map[string]Gathering {
	byName := map[string]Gathering{}
	for gathering, names := range map[Gathering]string{
		{TimeSeries, 0, true}: "ts.mget ts.mrange ts.mrevrange ts.queryindex ts.querylabels",
		{Search, 0, true}:     "ft._list ft.dictdump",
		{Search, 0, false}:    "ft.dictadd ft.dictdel",
		{Search, 1, true}: `ft.search ft.aggregate ft.hybrid ft.profile ft.info ft.explain ft.explaincli ft.spellcheck
			ft.tagvals ft.syndump ft.aliaslist ft.get ft.mget`,
		{Search, 1, false}: `ft.create ft._createifnx ft.alter ft._alterifnx ft.drop ft._dropifx ft.dropindex ft._dropindexifx
			ft.synupdate ft.aliasdel ft._aliasdelifx ft.add ft.safeadd ft.del`,
		{Search, 2, false}: "ft.aliasadd ft._aliasaddifnx ft.aliasupdate ft.cursor ft.cursor|read ft.cursor|del ft.cursor|gc",
	} {
		for name := range strings.FieldsSeq(names) {
			byName[name] = gathering
		}
	}
	return byName
}()

// ListGatheringNames returns the sorted names of the commands that can have a Gathering.
func ListGatheringNames() []string { return slices.Sorted(maps.Keys(gatheringCommands)) }

// GetGathering returns the description of a gathering command, whose class is Cluster. ok is false for any other.
func (c *Command) GetGathering() (gathering Gathering, ok bool) {
	gathering, ok = gatheringCommands[c.Name]
	return gathering, ok
}

// applyCorrection applies the entry of corrections for c, if there is one, and marks gathering commands that change state.
func applyCorrection(c *Command) {
	fix := corrections[c.Name]
	if gathering, ok := c.GetGathering(); ok && !gathering.IsQuery {
		fix.flags = Write // RediSearch 2 reports several of these as read-only
	}
	if c.Flags |= fix.flags; fix.flags&Write != 0 {
		c.Flags &^= ReadOnly
	}
	if fix.specs != nil && !slices.Equal(c.specs, fix.specs) {
		c.specs, c.Flags = fix.specs, c.Flags&^PartialKeys|HiddenKeys
	}
}

// isSingleShardBuild reports whether c is a gathering command of a module that, by the key specs in t, cannot gather.
func (t *Table) isSingleShardBuild(c *Command) bool {
	gathering, ok := c.GetGathering()
	marker := t.byName[markerCommands[gathering.Family]]
	return ok && marker != nil && len(marker.specs) > 0
}

// isNodeSearchCommand reports whether c is a search module's command for one node, such as FT.CONFIG or _FT.SEARCH.
// Any key that it reports is the name of an index.
func isNodeSearchCommand(c *Command) bool {
	_, hasCorrection := corrections[c.Name]
	return strings.HasPrefix(strings.TrimPrefix(c.Name, "_"), "ft.") && !hasCorrection
}
