package pop

import (
	"bytes"

	"github.com/slotwise/slotwise/internal/resp"
)

// popSyntax describes the arguments of a command that pops from the first of its keys that has data.
type popSyntax struct {
	isSortedSet, isBlocking bool
	// step pops one element from one key. It is empty for a command that has a key count, an end and a COUNT option.
	step string
}

var popSyntaxes = map[string]popSyntax{
	"blpop":    {isBlocking: true, step: "LPOP"},
	"brpop":    {isBlocking: true, step: "RPOP"},
	"lmpop":    {},
	"blmpop":   {isBlocking: true},
	"bzpopmin": {isSortedSet: true, isBlocking: true, step: "ZPOPMIN"},
	"bzpopmax": {isSortedSet: true, isBlocking: true, step: "ZPOPMAX"},
	"zmpop":    {isSortedSet: true},
	"bzmpop":   {isSortedSet: true, isBlocking: true},
}

// popCall is a parsed call of one of popSyntaxes.
type popCall struct {
	popSyntax
	keys [][]byte
	// timeout is the argument, in seconds, if isBlocking.
	timeout []byte
	// options follow the keys if step is empty.
	options [][]byte
}

// parsePop parses args, whose count and key count the command table has accepted.
func parsePop(name string, args [][]byte) (call popCall, errorReply []byte) {
	call.popSyntax, args = popSyntaxes[name], args[1:]
	if call.step != "" {
		call.keys, call.timeout = args[:len(args)-1], args[len(args)-1]
		return call, nil
	}
	if call.isBlocking {
		call.timeout, args = args[0], args[1:]
	}
	keyCount, isInteger := resp.ParseInt(args[0])
	if !isInteger || keyCount < 1 {
		return call, resp.Error("ERR numkeys should be greater than 0")
	}
	if args = args[1:]; keyCount >= int64(len(args)) {
		return call, resp.Error(resp.SyntaxErrorText)
	}
	call.keys, call.options = args[:keyCount], args[keyCount:]
	return call, call.validateOptions()
}

func (c popCall) validateOptions() (errorReply []byte) {
	firstEnd, lastEnd := "left", "right"
	if c.isSortedSet {
		firstEnd, lastEnd = "min", "max"
	}
	if !resp.IsKeyword(c.options[0], firstEnd) && !resp.IsKeyword(c.options[0], lastEnd) {
		return resp.Error(resp.SyntaxErrorText)
	}
	rest := c.options[1:]
	if len(rest) >= 2 && resp.IsKeyword(rest[0], "count") {
		if count, isInteger := resp.ParseInt(rest[1]); !isInteger || count < 1 {
			return resp.Error("ERR count should be greater than 0")
		}
		rest = rest[2:]
	}
	if len(rest) > 0 {
		return resp.Error(resp.SyntaxErrorText)
	}
	return nil
}

// formatStep returns the command that pops from key without blocking.
func (c popCall) formatStep(key []byte) []byte {
	if c.step != "" {
		return resp.Command(c.step, string(key))
	}
	name := "LMPOP"
	if c.isSortedSet {
		name = "ZMPOP"
	}
	return resp.AppendArgs(nil, append([][]byte{[]byte(name), []byte("1"), key}, c.options...))
}

// isEmptyResult reports whether result, the reply to a step, has no element.
func isEmptyResult(result []byte) bool {
	return resp.IsNull(result) || bytes.Equal(result, []byte("*0\r\n"))
}

// getPayload returns the count and frames of the values that follow the key in the client's reply, given the result of a step.
func (c popCall) getPayload(result []byte) (count int, frames []byte) {
	switch count, frames = resp.Contents(result); {
	case c.step == "":
		_, frames = resp.Cut(frames)
		return 1, frames
	case c.isSortedSet:
		return count, frames
	}
	return 1, result
}

// formatReply returns the client's reply if a step has popped result from the key with clientName.
func (c popCall) formatReply(clientName, result []byte) []byte {
	count, frames := c.getPayload(result)
	return append(resp.AppendBulk(resp.AppendHeader(nil, '*', 1+count), clientName), frames...)
}

// getRestoreCommand returns the command that undoes a pop, and its arguments between the key and the elements.
func (c popCall) getRestoreCommand() (name string, options []string) {
	switch {
	case c.isSortedSet:
		return "ZADD", []string{"NX"}
	case c.step == "LPOP" || c.step == "" && resp.IsKeyword(c.options[0], "left"):
		return "LPUSH", nil
	}
	return "RPUSH", nil
}
