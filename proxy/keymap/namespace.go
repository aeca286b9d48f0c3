package keymap

import (
	"bytes"
	"fmt"

	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/resp"
)

// IsNamespace reports whether the mapping is a namespace. Each of its databases is then one slot.
func (m *Mapper) IsNamespace() bool { return m.mapping.Namespace() != "" }

// GetNamespaceTag returns the "{tag}" that begins the stored keys of a database of the namespace.
func (m *Mapper) GetNamespaceTag(database int) []byte {
	tag, _ := m.mapping.AppendPrefix(nil, nil, database)
	return tag
}

// Wrapped scripts see only one database of a namespace. So these commands are sent as scripts, which
// also keeps them atomic, in order, usable inside MULTI and complete while the slot migrates.
var namespaceScripts = map[string]struct{ command, body string }{
	"dbsize":    {"EVAL_RO", formatCommandScript("dbsize", "")},
	"keys":      {"EVAL_RO", formatCommandScript("keys", ", ARGV[1]")},
	"randomkey": {"EVAL_RO", formatCommandScript("randomkey", "")},
	"flushdb":   {"EVAL", formatCommandScript("flushdb", ", unpack(ARGV, 1, math.min(#ARGV, 2))")},
}

// formatCommandScript returns a script that runs the command name with the Lua expressions in
// arguments, and whose errors read as that command's rather than as a script's.
func formatCommandScript(name, arguments string) string {
	return fmt.Sprintf(`if not redis.acl_check_cmd('%[1]s'%[2]s) then
  return redis.error_reply("NOPERM this user has no permissions to run the '%[1]s' command")
end
return redis.pcall('%[1]s'%[2]s)`, name, arguments)
}

// convertToNamespaceScript replaces parsed with its entry in namespaceScripts, if it has one. It
// returns the command that parsed then holds, or nil if table lacks that.
func convertToNamespaceScript(table *commands.Table, command *commands.Command, parsed *resp.Request) *commands.Command {
	script, ok := namespaceScripts[command.Name]
	if !ok {
		return command
	}
	args := [][]byte{[]byte(script.command), []byte(script.body), []byte("0")}
	for _, arg := range parsed.Args[1:] {
		args = append(args, bytes.Clone(arg))
	}
	parsed.Set(args)
	return table.Lookup(args)
}

// IsServedInSteps reports whether, in a namespace and outside MULTI, command with args is served by a task instead of
// its entry in namespaceScripts. A script would block the node for as long as it takes to visit every key.
func (m *Mapper) IsServedInSteps(command *commands.Command, args [][]byte) bool {
	return command.Class == commands.Cluster &&
		(command.Name == "dbsize" || command.Name == "flushdb" && len(args) == 2 && resp.IsKeyword(args[1], "async"))
}

// FindReplacedCommand returns the name of the command that a namespace sends as the script body, or "".
func FindReplacedCommand(body []byte) string {
	for name, script := range namespaceScripts {
		if script.body == string(body) {
			return name
		}
	}
	return ""
}
