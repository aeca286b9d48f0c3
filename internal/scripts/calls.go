package scripts

import (
	"slices"
	"strings"
	"unsafe"

	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/internal/scripts/lua"
)

// This file has the queries on the command name and arguments of a lua.Call.

// mayNameCommand reports whether the literal prefix and suffix of name match command, which is in upper case.
func mayNameCommand(name lua.Text, command string) bool {
	start, rest := name.LiteralPrefix()
	if len(rest) == 0 {
		return resp.IsKeyword([]byte(start), command)
	}
	return strings.HasPrefix(command, strings.ToUpper(start)) && strings.HasSuffix(command, strings.ToUpper(rest[len(rest)-1].Text))
}

// isComputed reports whether a part of text is computed at run time.
func isComputed(text lua.Text) bool {
	return slices.ContainsFunc(text, func(part lua.Part) bool { return part.Kind == lua.Unknown })
}

// estimateCallBytes returns an upper bound of the memory that the detached calls hold: they share some of it.
func estimateCallBytes(calls []lua.Call) int {
	const sliceSize, partSize = int(unsafe.Sizeof(lua.Text{})), int(unsafe.Sizeof(lua.Part{}))
	size := cap(calls) * (int(unsafe.Sizeof(lua.Call{})) + partSize)
	for _, call := range calls {
		for _, argument := range call.Arguments {
			size += sliceSize
			for _, text := range argument {
				size += sliceSize + len(text)*partSize
				for _, part := range text {
					size += len(part.Text)
				}
			}
		}
	}
	return size
}

// mayRunCommand reports whether any possible command name of call may be command, which is in upper case.
func mayRunCommand(call lua.Call, command string) bool {
	return slices.ContainsFunc(call.CommandNames(), func(name lua.Text) bool { return mayNameCommand(name, command) })
}

// getLiteralCommands returns the lower-case names of the commands that call can run, or nil if one is no literal.
func getLiteralCommands(call lua.Call) (names []string) {
	for _, text := range call.CommandNames() {
		name, isLiteral := text.Literal()
		if !isLiteral {
			return nil
		}
		names = append(names, strings.ToLower(name))
	}
	return names
}

func getLiteralArgument(call lua.Call, index int) (text string, isLiteral bool) {
	if index >= len(call.Arguments) || len(call.Arguments[index]) != 1 {
		return "", false
	}
	return call.Arguments[index][0].Literal()
}
