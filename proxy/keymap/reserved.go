package keymap

import (
	"bytes"
	"slices"

	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/recordstore"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/slots"
)

// minReservedLength is the length of the shortest reserved name.
const minReservedLength = min(len(recordstore.GuardSuffix), len(recordstore.KeyRulesKey), len(recordstore.MigrationPrefix), slots.DatabasePrefixLength)

// IsReservedName reports whether a client's name for a key is that of one of Slotwise's own records, of a key of an
// emulated database, or of a guard key, which only works while it does not exist.
func IsReservedName(name []byte) bool {
	return len(name) >= minReservedLength && (recordstore.IsReserved(name) || isGuardKey(name) || slots.HasDatabasePrefix(name))
}

func isGuardKey(name []byte) bool { return bytes.HasSuffix(name, []byte(recordstore.GuardSuffix)) }

// CheckReservedKeys returns the error text for a command whose arguments args name a reserved key, or "". It does not
// allocate unless an argument spells such a name.
func CheckReservedKeys(command *commands.Command, args [][]byte) (errorText string) {
	if index := command.SingleKey(); index > 0 && !IsReservedName(args[index]) {
		return ""
	}
	return checkKeyNames(command, args, IsReservedName)
}

// CheckReservedKeys is the function CheckReservedKeys for a command that m is going to map. A namespace's prefix keeps
// its keys apart from the records.
func (m *Mapper) CheckReservedKeys(command *commands.Command, args [][]byte) (errorText string) {
	if m.IsNamespace() {
		return checkKeyNames(command, args, isGuardKey)
	}
	return CheckReservedKeys(command, args)
}

// checkKeyNames returns the error text for the first key in args for which isReserved is true, or "".
func checkKeyNames(command *commands.Command, args [][]byte, isReserved func(name []byte) bool) (errorText string) {
	index := slices.IndexFunc(args, isReserved)
	if index < 0 || command.Has(commands.Channels) {
		return ""
	}
	// The patterns of SORT and the unreported keys of other commands can be at any index.
	if !command.Has(commands.PartialKeys) && command.Finder() != commands.SortOptions {
		keyIndexes, _ := command.Keys(args, nil)
		found := slices.IndexFunc(keyIndexes, func(keyIndex int) bool { return isReserved(args[keyIndex]) })
		if found < 0 {
			return ""
		}
		index = keyIndexes[found]
	}
	return "ERR the key " + resp.Quote(args[index]) + " is reserved for Slotwise's own use"
}
