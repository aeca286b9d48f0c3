package commands

import (
	"slices"
	"strings"
)

// CrossSlotMode is a value of --cross-slot. Each mode serves all that a lower one serves. The zero value is the default.
type CrossSlotMode int8

// The modes. No proxy runs in CrossSlotNever, which is what a command needs if every mode refuses it.
const (
	CrossSlotReject CrossSlotMode = iota - 1
	CrossSlotSafe
	CrossSlotSplit
	CrossSlotNever
)

var crossSlotModeNames = []string{"reject", "safe", "split", "never"}

// ParseCrossSlotMode returns the mode with name, which must be valid, or the default for "".
func ParseCrossSlotMode(name string) CrossSlotMode {
	if name == "" {
		return CrossSlotSafe
	}
	return CrossSlotReject + CrossSlotMode(slices.Index(crossSlotModeNames, name))
}

func (m CrossSlotMode) String() string { return crossSlotModeNames[m-CrossSlotReject] }

// crossSlotCommands lists the commands that a mode adds, other than those of class Split.
var crossSlotCommands = map[CrossSlotMode]string{
	CrossSlotSafe: `sunion sinter sdiff sunioncard sintercard sdiffcard zunion zinter zdiff zintercard pfcount lcs
		sunionstore sinterstore sdiffstore zunionstore zinterstore zdiffstore pfmerge bitop
		copy sort zrangestore geosearchstore georadius georadiusbymember
		lmpop zmpop blpop brpop blmpop bzpopmin bzpopmax bzmpop xread xreadgroup`,
	CrossSlotSplit: "rename renamenx smove lmove rpoplpush blmove brpoplpush move msetnx msetex",
}

var requiredModesByName = func() map[string]CrossSlotMode {
	byName := map[string]CrossSlotMode{}
	for mode, names := range crossSlotCommands {
		for name := range strings.FieldsSeq(names) {
			byName[name] = mode
		}
	}
	return byName
}()

// GetRequiredMode returns the lowest mode that serves c outside a transaction when its keys are in several slots.
func (c *Command) GetRequiredMode() CrossSlotMode {
	if c.Class == Split {
		return CrossSlotSafe
	}
	if mode, isListed := requiredModesByName[c.Name]; isListed {
		return mode
	}
	return CrossSlotNever
}
