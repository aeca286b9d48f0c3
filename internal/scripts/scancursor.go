package scripts

import (
	"slices"

	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/internal/scripts/lua"
)

// A node's cursor is valid only in its process, and the proxy does not know which arguments and results of Lua code are
// cursors. So each call that may be a scan goes through the Escape hook, in which scan_cursor.lua converts them.

var scanCommands = []string{"SCAN", "SSCAN", "HSCAN", "ZSCAN"}

func isScanCommand(name string) bool {
	return slices.ContainsFunc(scanCommands, func(command string) bool { return resp.IsKeyword([]byte(name), command) })
}

// mayBeScan reports whether any possible command name of call may be one of scanCommands.
func mayBeScan(call lua.Call) bool {
	return slices.ContainsFunc(scanCommands, func(command string) bool { return mayRunCommand(call, command) })
}
