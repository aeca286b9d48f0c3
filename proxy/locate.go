package proxy

import (
	"bytes"
	"strings"

	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/proxy/crossslot"
	"github.com/slotwise/slotwise/proxy/routing"
	"github.com/slotwise/slotwise/slots"
)

// location says where a command runs.
type location struct {
	slot slots.Slot
	// keyIndex is the index of the first key among the arguments, or 0. crossSlotIndex is that of a key in another slot, or 0.
	keyIndex, crossSlotIndex int
	// keyIndexes has the indexes of all keys, unless the command always has one. It borrows a buffer of the worker.
	keyIndexes []int
	script     scriptCall
	// builtKey selects the slot of a call without keys, if its code builds one. It borrows a buffer of the worker.
	builtKey []byte
	// isSlotTentative: only some runs of the call use builtKey.
	isSlotTentative bool
	// errorText, if set, is the error to reply with instead of running the command.
	errorText string
}

// locateCommand finds the keys, slot and script of command. ok is false if it has stalled the client.
func (c *client) locateCommand(command parsedCommand) (where location, ok bool) {
	if index := command.spec.SingleKey(); index > 0 {
		return location{slot: slots.Of(command.Args[index]), keyIndex: index}, true
	}
	if where, ok = c.locateByArguments(command); ok && where.script.IsCall() && where.crossSlotIndex == 0 && where.errorText == "" {
		ok = c.locateBuiltKeys(command, &where)
	}
	return where, ok
}

// getKey returns the key that selects the slot of the command with args, or nil.
func (where *location) getKey(args [][]byte) []byte {
	if where.keyIndex > 0 {
		return args[where.keyIndex]
	}
	return where.builtKey
}

// conflictsWith reports whether the command with args at where is certain to use another slot than tx.
func (where *location) conflictsWith(tx *transaction, args [][]byte) bool {
	return where.getKey(args) != nil && tx.key != nil && where.slot != tx.slot && !where.isSlotTentative && !tx.isSlotTentative
}

// locateByArguments is locateCommand without the keys that a call's code builds.
func (c *client) locateByArguments(command parsedCommand) (where location, ok bool) {
	w, spec, args := c.worker, command.spec, command.Args
	where.slot = routing.AnySlot
	switch spec.Class {
	case commands.AnyNode:
		if spec.Name == "publish" || strings.HasPrefix(spec.Name, "pubsub|") {
			where.slot = routing.PubSubSlot
		}
		return where, true
	case commands.Script:
		if where.script, where.errorText, ok = c.resolveCall(command); !ok {
			return where, false
		}
		where.slot = routing.PubSubSlot // a call without keys may publish, so it runs on the subscribers' node
	}
	// If the arguments are invalid there are no keys, and any node reports the error.
	if w.keyIndexes, _ = spec.Keys(args, w.keyIndexes[:0]); len(w.keyIndexes) == 0 {
		return where, true
	}
	where.keyIndexes, where.keyIndex, where.slot = w.keyIndexes, w.keyIndexes[0], slots.Of(args[w.keyIndexes[0]])
	if len(where.keyIndexes) == 1 {
		return where, true
	}
	taggedPrefix := getTaggedPrefix(args[where.keyIndex])
	for _, index := range where.keyIndexes[1:] {
		if (taggedPrefix == nil || !bytes.HasPrefix(args[index], taggedPrefix)) && slots.Of(args[index]) != where.slot {
			where.crossSlotIndex = index
			break
		}
	}
	if where.crossSlotIndex > 0 && spec.Class == commands.Split && c.transaction == nil {
		if where.errorText = crossslot.CheckSize(command.Request, where.keyIndexes); where.errorText != "" {
			where.crossSlotIndex = 0
		}
	}
	return where, true
}

// getTaggedPrefix returns key up to the end of its hash tag, or nil if it has none. All keys with that prefix share a slot.
func getTaggedPrefix(key []byte) []byte {
	if tag, hasTag := slots.Tag(key); hasTag {
		return key[:bytes.IndexByte(key, '{')+len(tag)+len("{}")]
	}
	return nil
}
