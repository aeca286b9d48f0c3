package scripts

import (
	"bytes"
	"fmt"
	"slices"
	"strconv"

	"github.com/slotwise/slotwise/internal/scripts/lua"
)

// LauncherStopCount is how often the debugger stops in DebugScript.Wrapped before it reaches the original's first statement:
// once at the launcher, twice in the chunk that checked_loadstring in escape.lua compiles, and once in debugLoader's argument.
const LauncherStopCount = 4

// minPageSize is the size in bytes of the smallest memory page of a server.
const minPageSize = 4 << 10

// debugLoader is the script that gets the hooks. It stores a replacement for the debugger's eval command, which has those
// hooks too, and then runs the arguments of its loadstring.
const debugLoader = `setmetatable(ARGV,{eval=function(code) local run,problem=loadstring('return '..code,'@ldb_eval') ` +
	`if not run then run,problem=loadstring(code,'@ldb_eval') end if not run then error(problem,0) end return run() end}) ` +
	`return loadstring(%s,%s)()`

// removePadding undoes the padding of AppendArguments.
const removePadding = "for _=1,table.remove(ARGV) do table.remove(ARGV) end "

// DebugScript is a script as it is sent to the servers' debugger, which shows the body of EVAL and steps through every
// chunk that is named like it. So the wrapped form is the unchanged original behind a launcher on its first line of code.
// The launcher runs the hooks in a chunk of another name, and those run the original.
type DebugScript struct {
	Script
	// loader is the script whose wrapped form has the hooks.
	loader   *Script
	launcher []byte
}

// NewDebugScript returns the form of s for the debugger. Its time is linear in the size of s.
func NewDebugScript(s *Script) *DebugScript {
	body := s.Original.Body
	start, end := lua.FindCodeStart(body), lua.FindCodeEnd(body)
	// The function ends at the last token, because its implicit return stops on the line of its "end".
	code := "return(function() "
	if bytes.Contains(body, []byte("...")) { // a variadic function has a local named arg, which the debugger would print
		code = "return(function(...) "
	}
	if start > 0 && end > start {
		code += "\n" // in place of the "#!" line
	}
	code += string(body[start:max(start, end)]) + " end)(...)"
	loader := Prepare(fmt.Appendf(nil, debugLoader, quoteLua(code), quoteLua(scriptChunkName)), s.keyMapping)
	launcher := fmt.Sprintf(`do return loadstring(%s,"=slotwise")() end;`, quoteLua(removePadding+string(loader.Wrapped.Body)))
	wrapped := newVariant(insertPrologue(launcher, body))
	return &DebugScript{
		Script: Script{Original: s.Original, Wrapped: &wrapped, NeedsNamespaceKey: loader.NeedsNamespaceKey, NeedsDatabase: loader.NeedsDatabase},
		loader: loader, launcher: []byte(launcher),
	}
}

// HasHooks reports whether the wrapped form of s does more than drop the guard key and mark errors.
func (s *Script) HasHooks() bool {
	return s.keyMapping != nil || s.Wrapped != nil && bytes.Contains(s.Wrapped.Body, []byte(formatHookName(s.Original.SHA)))
}

// AppendArguments completes args, an EVAL of Wrapped, with the original's call context, which may be nil, and with padding.
//
// A forked server zeroes the pages of a command whose arguments average a page or more, which the hooks alone would reach.
// It crashes on more than about 450 arguments, so there is no more padding than necessary.
func (d *DebugScript) AppendArguments(args [][]byte, context []byte) [][]byte {
	if context != nil {
		args = append(args, bytes.Replace(context, []byte(formatHookName(d.Original.SHA)), []byte(formatHookName(d.loader.Original.SHA)), 1))
	}
	size := 0
	for _, arg := range args {
		size += len(arg)
	}
	paddingCount := max(0, size/minPageSize+1-len(args))
	return append(append(args, make([][]byte, paddingCount)...), []byte(strconv.Itoa(paddingCount)))
}

// MapEvalCommand returns args, an eval command of the debugger, changed so that its code runs with the script's hooks. The
// debugger joins the arguments with spaces.
func (d *DebugScript) MapEvalCommand(args [][]byte) [][]byte {
	return slices.Concat(args[:1], [][]byte{[]byte("getmetatable(ARGV).eval[========[")}, args[1:], [][]byte{[]byte("]========]")})
}

// RestoreOutput removes the launcher from the debugger's output, and is RestoreError for the script's result.
func (d *DebugScript) RestoreOutput(reply []byte) []byte {
	if reply[0] == '-' {
		return d.RestoreError(d.loader.RestoreError(reply))
	}
	return bytes.ReplaceAll(reply, d.launcher, nil)
}
