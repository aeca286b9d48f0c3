package scripts

import (
	"bytes"
	"math"
	"slices"

	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/internal/scripts/lua"
	"github.com/slotwise/slotwise/slots"
)

// keyspaceCommand is a command that covers a whole node, and so only one shard if a script runs it on a cluster.
// keyspace_check.lua applies the rules of this file at run time.
type keyspaceCommand struct {
	name      string
	errorText string
}

const (
	keysCommand     = "KEYS"
	scanCommand     = "SCAN"
	flushAllCommand = "FLUSHALL"
	// flushAllError applies in a namespace, where a script may run every other whole-keyspace command.
	flushAllError = "ERR FLUSHALL inside a script cannot reach the other databases of a namespace. " +
		"Use FLUSHDB, or send FLUSHALL as a command of its own"
	maxKeyspaceCommandLength = len("FT._DROPINDEXIFX")
)

var keyspaceCommands = []keyspaceCommand{
	newKeyspaceCommand(keysCommand, ", or begin its pattern with the {hash tag} of the declared keys"),
	newKeyspaceCommand(scanCommand, ", or begin its MATCH pattern with the {hash tag} of the declared keys"),
	newKeyspaceCommand("DBSIZE", ""),
	newKeyspaceCommand("RANDOMKEY", ""),
	newKeyspaceCommand(flushAllCommand, ""),
	newKeyspaceCommand("FLUSHDB", ""),
}

// checkedCommands are the commands that the calls of scripts and functions are checked for.
var checkedCommands = slices.Concat(keyspaceCommands, moduleCommands)

func newKeyspaceCommand(name, alternativeFix string) keyspaceCommand {
	return keyspaceCommand{name, "ERR " + name + " inside a script would cover only one shard of the cluster. Send " +
		name + " as a command of its own" + alternativeFix}
}

// IsKeyspaceCommand reports whether name is a whole-keyspace command, such as KEYS, FLUSHDB or TS.MRANGE.
func IsKeyspaceCommand(name string) bool {
	command := invocation{}.findKeyspaceCommand(lua.Text{{Kind: lua.Literal, Text: name}})
	return command != nil && command.name != jsonMGETCommand
}

// slotScope says whether a command stays within the slot of the script's declared keys.
type slotScope int

const (
	singleSlot slotScope = iota
	multiSlot
	unknownScope
)

// findKeyspaceCommand returns the element of checkedCommands that text is known to name, or nil.
func (in invocation) findKeyspaceCommand(text lua.Text) *keyspaceCommand {
	var buffer [maxKeyspaceCommandLength]byte
	if name, known := in.appendText(buffer[:0], text, len(buffer)); known == fullyKnown {
		for i := range checkedCommands {
			if resp.IsKeyword(name, checkedCommands[i].name) {
				return &checkedCommands[i]
			}
		}
	}
	return nil
}

// classifyCall returns the slot scope of call, which runs command.
func (in invocation) classifyCall(command *keyspaceCommand, call *lua.Call) slotScope {
	switch command.name {
	case keysCommand:
		return in.classifyPatternArgument(call, 1)
	case scanCommand:
		return in.classifyScan(call)
	case jsonMGETCommand:
		return in.classifyJSONMGET(call)
	}
	return multiSlot
}

// classifyScan returns the slot scope of a SCAN call by its last MATCH option, which is the one that servers use.
func (in invocation) classifyScan(call *lua.Call) slotScope {
	const match, firstOption = "MATCH", 2
	scratch, scope := lua.Value{{{}}}, multiSlot
	for index := firstOption; ; index += 2 {
		option, present := in.getArgument(call, index, scratch)
		if !present {
			return scope
		}
		if len(option) != 1 {
			return unknownScope
		}
		// Servers ignore the bytes after a NUL in an option's name.
		var buffer [len(match) + 1]byte
		name, known := in.appendText(buffer[:0], option[0], len(buffer))
		name, _, hasNUL := bytes.Cut(name, []byte{0})
		if known == prefixKnown && !hasNUL && len(name) <= len(match) {
			return unknownScope
		}
		if resp.IsKeyword(name, match) {
			scope = in.classifyPatternArgument(call, index+1)
		}
	}
}

// classifyPatternArgument returns the slot scope that all possible values of the glob pattern at index have in common,
// or unknownScope if they differ.
func (in invocation) classifyPatternArgument(call *lua.Call, index int) slotScope {
	patterns, present := in.getArgument(call, index, lua.Value{{{}}})
	if !present || len(patterns) == 0 {
		return multiSlot
	}
	scope := in.classifyPattern(patterns[0])
	for _, pattern := range patterns[1:] {
		if in.classifyPattern(pattern) != scope {
			return unknownScope
		}
	}
	return scope
}

// classifyPattern returns the slot scope of the glob pattern text after key mapping.
func (in invocation) classifyPattern(text lua.Text) slotScope {
	var buffer [512]byte
	pattern, known := in.appendText(buffer[:0], text, math.MaxInt)
	if in.keyMapping == nil || len(in.keys) == 0 {
		return classifyStoredPattern(pattern, known, in.keys)
	}
	if known == prefixKnown && !bytes.ContainsAny(pattern, slots.GlobWildcards) {
		return unknownScope
	}
	// The copy keeps the caller's buffer on the stack.
	stored, err := in.keyMapping.AppendGlobPrefix(nil, bytes.Clone(pattern), 0)
	if err != nil {
		return multiSlot
	}
	firstKeyPrefix, _ := in.keyMapping.AppendPrefix(nil, in.keys[0], 0) // a call with an unmappable key is rejected elsewhere
	return classifyStoredPattern(append(stored, pattern...), fullyKnown, [][]byte{append(firstKeyPrefix, in.keys[0]...)})
}

// classifyStoredPattern returns singleSlot if pattern has a literal hash tag in the slot of keys[0]. Both pattern and
// keys are stored names.
func classifyStoredPattern(pattern []byte, known completeness, keys [][]byte) slotScope {
	if wildcardIndex := bytes.IndexAny(pattern, slots.GlobWildcards); wildcardIndex >= 0 {
		pattern, known = pattern[:wildcardIndex], fullyKnown
	}
	_, tagged := slots.Tag(pattern)
	switch {
	case len(keys) == 0:
		return multiSlot
	case tagged && slots.Of(pattern) == slots.Of(keys[0]):
		return singleSlot
	case !tagged && known == prefixKnown:
		return unknownScope
	}
	return multiSlot
}
