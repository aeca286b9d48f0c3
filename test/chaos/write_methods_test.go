package chaos

import (
	"crypto/sha1"
	"fmt"
	"strings"

	"github.com/slotwise/slotwise/test/harness"
)

const (
	simpleScript = `return redis.call('RPUSH', KEYS[1], ARGV[1])`
	twoKeyScript = `redis.call('RPUSH', KEYS[1], ARGV[1]) return redis.call('RPUSH', KEYS[2], ARGV[1])`
	// dynamicKeyScript builds the second key at run time, as job queue libraries do.
	dynamicKeyScript = `redis.call('RPUSH', KEYS[1], ARGV[1]) return redis.call('RPUSH', KEYS[1] .. ':twin', ARGV[1])`
	// rewriteScript loses the whole list if it fails after its DEL, as an unguarded call does on the source of a slot
	// migration.
	rewriteScript = `local saved = redis.call('DUMP', KEYS[1])
redis.call('DEL', KEYS[1])
if saved then redis.call('RESTORE', KEYS[1], 0, saved) end
return redis.call('RPUSH', KEYS[1], ARGV[1])`
	// evaluatedScript is never sent with SCRIPT LOAD, so servers may evict it.
	evaluatedScript = simpleScript + " -- never loaded"

	stagingInfix = ":stage:"

	libraryCode = "#!lua name=chaos\n" +
		"redis.register_function('append_twice', function(KEYS, ARGV) " + twoKeyScript + " end)\n" +
		"redis.register_function('rewrite', function(KEYS, ARGV) " + rewriteScript + " end)"
)

// longScript is long enough for the proxy to send its SHA in place of its body.
var longScript = twoKeyScript + " --" + strings.Repeat(" padding", 100)

// largeScript is too large to be pipelined as EVAL, so each call has a SCRIPT LOAD.
var largeScript = rewriteScript + " --" + strings.Repeat(" padding", 300)

// writeMethod is a kind of command that appends an entry to a list.
type writeMethod struct {
	name string
	// writesSecondKey is true if the entry is also appended to Write.SecondKey.
	writesSecondKey bool
	// needsMulti is true if the user needs permission for MULTI.
	needsMulti bool
	// usesStagingKey is true if the write creates and removes a key with stagingInfix in its name.
	usesStagingKey bool
	makeCommands   func(w Write) [][]string
}

var writeMethods = []writeMethod{
	{name: "plain command", makeCommands: func(w Write) [][]string { return [][]string{{"RPUSH", w.Key, w.Entry()}} }},
	{name: "simple script", makeCommands: makeLuaCall("EVALSHA", computeSHA1(simpleScript))},
	{name: "rewriting script", makeCommands: makeLuaCall("EVALSHA", computeSHA1(rewriteScript))},
	{name: "large script", makeCommands: makeLuaCall("EVALSHA", computeSHA1(largeScript))},
	{name: "evictable script", makeCommands: makeLuaCall("EVALSHA", computeSHA1(evaluatedScript))},
	{name: "two-key script", writesSecondKey: true, makeCommands: makeLuaCall("EVALSHA", computeSHA1(twoKeyScript))},
	{name: "script with a built key", writesSecondKey: true, makeCommands: func(w Write) [][]string {
		return [][]string{{"EVALSHA", computeSHA1(dynamicKeyScript), "1", w.Key, w.Entry()}}
	}},
	{name: "long EVAL", writesSecondKey: true, makeCommands: makeLuaCall("EVAL", longScript)},
	{name: "function", writesSecondKey: true, makeCommands: makeLuaCall("FCALL", "append_twice")},
	// A function cannot be given a guard key, so only MULTI makes its guard atomic.
	{name: "rewriting function", needsMulti: true, makeCommands: makeLuaCall("FCALL", "rewrite")},
	{name: "transaction", writesSecondKey: true, needsMulti: true, makeCommands: func(w Write) [][]string {
		return [][]string{{"MULTI"}, {"RPUSH", w.Key, w.Entry()}, {"EVALSHA", computeSHA1(simpleScript), "1", w.SecondKey, w.Entry()}, {"EXEC"}}
	}},
	{name: "multi-key command", usesStagingKey: true, makeCommands: func(w Write) [][]string {
		stagingKey := w.Key + stagingInfix + w.Entry()
		return [][]string{{"RPUSH", stagingKey, w.Entry()}, {"LMOVE", stagingKey, w.Key, "LEFT", "RIGHT"}}
	}},
}

// makeLuaCall returns a makeCommands function that calls code (a script body, SHA or function name) with command.
func makeLuaCall(command, code string) func(Write) [][]string {
	return func(w Write) [][]string {
		if w.SecondKey != "" {
			return [][]string{{command, code, "2", w.Key, w.SecondKey, w.Entry()}}
		}
		return [][]string{{command, code, "1", w.Key, w.Entry()}}
	}
}

func computeSHA1(body string) string { return fmt.Sprintf("%x", sha1.Sum([]byte(body))) }

// extractError returns Write.Error for the replies to one write's commands. The last command appends the entry. If its
// reply is null, LMOVE had no source, and the first reply holds the error.
func extractError(replies []harness.Reply) string {
	last := replies[len(replies)-1]
	if last.Nil {
		last = replies[0]
	}
	for _, reply := range append(last.Elements, last) {
		if reply.IsError() {
			return reply.Text
		}
	}
	return ""
}
