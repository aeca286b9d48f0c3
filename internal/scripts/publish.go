package scripts

import (
	"bytes"
	"slices"
	"strings"

	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/internal/scripts/lua"
)

// This file finds the calls that publish or count subscribers.

const (
	// RelayChannelPrefix is prepended to a shard channel to name the channel on which wrapped code publishes if the shard
	// channel is in another slot. It includes the format's version.
	RelayChannelPrefix = "__slotwise:1:shard:"

	publishCommand, shardPublishCommand, pubSubCommand = "PUBLISH", "SPUBLISH", "PUBSUB"
)

// countingCommands have replies that depend on subscribers.
var countingCommands = []string{publishCommand, shardPublishCommand, pubSubCommand}

// commandSet is a bit set of countingCommands.
type commandSet uint8

func (s *commandSet) add(command string) { *s |= 1 << slices.Index(countingCommands, command) }

func (s commandSet) contains(command string) bool {
	return s>>slices.Index(countingCommands, command)&1 != 0
}

// visitQuotedCommands calls visit for each occurrence in text of one of countingCommands as a string of Lua, JSON or MessagePack.
func visitQuotedCommands(text []byte, visit func(command string)) {
	const messagePackString = 0xa0
	for i, previous := range text {
		if previous != '"' && previous != '\'' && previous != '[' && previous&0xf0 != messagePackString {
			continue
		}
		for _, command := range countingCommands {
			end := i + 1 + len(command)
			if end <= len(text) && text[i+1]&^' ' == command[0] && resp.IsKeyword(text[i+1:end], command) &&
				(int(previous) == messagePackString+len(command) || end < len(text) && strings.IndexByte(`"']`, text[end]) >= 0) {
				visit(command)
			}
		}
	}
}

// listLooseNames returns the elements of countingCommands that source has as string literals other than the command name
// of one of calls.
func listLooseNames(source []byte, calls []lua.Call) (names commandSet) {
	counts := map[string]int{}
	visitQuotedCommands(source, func(command string) { counts[command]++ })
	for _, call := range calls {
		for _, name := range getLiteralCommands(call) {
			counts[strings.ToUpper(name)]--
		}
	}
	for _, command := range countingCommands {
		if counts[command] > 0 {
			names.add(command)
		}
	}
	return names
}

// mayUseCount reports whether the code may use a result of call that its node does not know. Without a key mapping,
// SPUBLISH is never relayed, so the node has its subscribers.
func mayUseCount(call lua.Call, isMapped bool) bool {
	return call.IsResultUsed() &&
		(mayRunCommand(call, publishCommand) || mayRunCommand(call, pubSubCommand) || isMapped && mayRunCommand(call, shardPublishCommand))
}

// needsPublishHook reports whether, under a key mapping, call must go through mapped_publish.lua or subscriber_counts.lua.
func needsPublishHook(call lua.Call) bool {
	return mayUseCount(call, true) || mayRunCommand(call, shardPublishCommand)
}

// mayNameEventChannel reports whether text has the start of the name of a channel of keyspace events.
func mayNameEventChannel(text []byte) bool {
	return bytes.Contains(text, []byte("__key")) || bytes.Contains(text, []byte("__subkey"))
}

// listEventPublishCalls returns the calls of chunk that need mapped_publish.lua only if they publish to an event channel.
// They get it only if the source or the arguments show such a channel, so that typical ones cost nothing.
func listEventPublishCalls(chunk *lua.Chunk) []lua.Call {
	mayBeEventChannel := func(channel lua.Text) bool {
		prefix, _ := channel.LiteralPrefix()
		return prefix == "" || prefix[0] == '_'
	}
	return slices.DeleteFunc(slices.Clone(chunk.Calls), func(call lua.Call) bool {
		return !mayRunCommand(call, publishCommand) || needsPublishHook(call) ||
			len(call.Arguments) > 1 && !slices.ContainsFunc(call.Arguments[1], mayBeEventChannel)
	})
}
