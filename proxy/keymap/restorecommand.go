package keymap

import (
	"bytes"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/internal/scripts"
	"github.com/slotwise/slotwise/proxy/scriptcall"
)

// This file undoes key mapping in a command that a log has abbreviated: omittedCount arguments follow those in args, and a
// long argument has lost its end.

// maxPaddedCount bounds the omitted arguments for which a command's key positions are computed.
const maxPaddedCount = 4096

// contextPattern matches the start of a script's or function's call context.
var contextPattern = regexp.MustCompile(`^(slotwise_[0-9a-f]{16}|direct|mapped)\n`)

// findLoggedKeys returns the indexes of the keys in args. If too many arguments are omitted, any can be a key.
func findLoggedKeys(command *commands.Command, args [][]byte, omittedCount int) (indexes []int) {
	if command == nil || command.Has(commands.Channels) {
		return nil
	}
	if omittedCount > maxPaddedCount {
		for index := range args[1:] {
			indexes = append(indexes, index+1)
		}
		return indexes
	}
	indexes, _ = command.Keys(slices.Concat(args, make([][]byte, omittedCount)), nil)
	return slices.DeleteFunc(indexes, func(index int) bool { return index >= len(args) })
}

// HasNamespaceKey reports whether a logged command has a key of the mapper's namespace.
func (m *Mapper) HasNamespaceKey(table *commands.Table, args [][]byte, omittedCount int) bool {
	return slices.ContainsFunc(findLoggedKeys(table.Lookup(args), args, omittedCount), func(index int) bool {
		_, _, ok := m.mapping.ClientName(args[index])
		return ok
	})
}

// RestoreCommand returns the arguments that a client has sent for a logged command. It cannot restore a wrapped script.
func (m *Mapper) RestoreCommand(table *commands.Table, args [][]byte, omittedCount int) [][]byte {
	command, stored := table.Lookup(args), args
	args = slices.Clone(args)
	keyIndexes := findLoggedKeys(command, args, omittedCount)
	for _, index := range keyIndexes {
		args[index] = m.GetClientName(args[index])
	}
	switch {
	case command == nil || len(args) < 3:
	case command.Class == commands.Script:
		return m.restoreLoggedCall(scriptcall.GetKind(command), args, stored, omittedCount)
	case command.Finder() == commands.SortOptions:
		for index := 3; index < len(args); index++ {
			if resp.IsKeyword(args[index-1], "by") || resp.IsKeyword(args[index-1], "get") {
				args[index] = m.GetClientName(args[index])
			}
		}
	case command.Name == "renamenx" && bytes.Equal(args[1], args[2]) && !bytes.Equal(stored[1], stored[2]):
		args[0], args[2] = []byte("MOVE"), m.formatDatabase(stored[2])
	case command.Name == "copy":
		for index := range IterateDatabaseArguments(command, args) {
			if string(args[index]) == "0" {
				args[index] = m.formatDatabase(stored[2])
			}
		}
	}
	return args
}

func (m *Mapper) formatDatabase(storedKey []byte) []byte {
	_, database, _ := m.databaseMapping.ClientName(storedKey)
	return strconv.AppendInt(nil, int64(database), 10)
}

// restoreLoggedCall removes from args the extra key and the last arguments that wrapped code takes. stored is args before
// its keys were restored.
func (m *Mapper) restoreLoggedCall(kind scriptcall.Kind, args, stored [][]byte, omittedCount int) [][]byte {
	const first = scriptcall.FirstKeyIndex
	count, ok := resp.ParseInt(args[2])
	if !ok || count < 0 || count > int64(len(args)+omittedCount-first) {
		return args
	}
	keysEnd := first + int(count)
	isWrapper := kind == scriptcall.FCall && bytes.HasPrefix(args[1], []byte(scripts.WrapperFunctionPrefix))
	isMapped := isWrapper
	if last := len(args) - 1; omittedCount == 0 && last >= keysEnd && contextPattern.Match(args[last]) && isWrapper != (args[last][0] == 's') {
		isMapped, args = scripts.IsMappedContext(args[last]), args[:last]
	}
	if isMapped && omittedCount == 0 && len(args) > keysEnd {
		args = args[:len(args)-1]
	}
	if isWrapper {
		args[1] = scripts.TrimWrapperPrefix(args[1])
	}
	if count > 0 && keysEnd <= len(args) && (isMapped || isGuardKey(stored[keysEnd-1])) {
		args[2] = strconv.AppendInt(nil, count-1, 10)
		args = slices.Delete(args, keysEnd-1, keysEnd)
	}
	if name := FindReplacedCommand(args[1]); name != "" && m.IsNamespace() {
		return slices.Replace(args, 0, first, []byte(strings.ToUpper(name)))
	}
	return args
}
