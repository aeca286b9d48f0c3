package keymap

import (
	"bytes"
	"cmp"
	"iter"
	"math"
	"strconv"
	"sync"

	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/slots"
)

// noSuchKeyReply is the reply to a RENAMENX whose source does not exist.
const noSuchKeyReply = "-ERR no such key\r\n"

// DatabaseTable says which databases are emulated.
type DatabaseTable interface {
	IsEmulated(database int) bool
	HasEmulated() bool
}

// SetDatabases sets the table that IsEmulated uses. A namespace has no emulated databases.
func (m *Mapper) SetDatabases(databases DatabaseTable) {
	if !m.IsNamespace() {
		m.databases = databases
	}
}

// IsEmulated reports whether the keys of database are stored under a database prefix.
func (m *Mapper) IsEmulated(database int) bool {
	return database != 0 && m.databases != nil && m.databases.IsEmulated(database)
}

// SharesNodeDatabase reports whether the nodes' database that stores database also stores an emulated one.
func (m *Mapper) SharesNodeDatabase(database int) bool {
	return m.databases != nil && m.databases.HasEmulated() && !m.isNative(database)
}

// isNative reports whether database is above 0, and is the nodes' database of that index.
func (m *Mapper) isNative(database int) bool {
	return database != 0 && !m.IsNamespace() && !m.IsEmulated(database)
}

// GetNodeDatabase returns the nodes' database in which the keys of database are stored.
func (m *Mapper) GetNodeDatabase(database int) int {
	if m.isNative(database) {
		return database
	}
	return 0
}

// RenamesKeysOf reports whether a key of database can have a stored name that differs from its client name.
func (m *Mapper) RenamesKeysOf(database int) bool { return m.GetMappingOf(database) != nil }

// GetMappingOf returns the mapping for the keys of database, or nil if they keep their names.
func (m *Mapper) GetMappingOf(database int) *slots.Naming {
	if m.IsEmulated(database) {
		return m.databaseMapping
	}
	return m.mapping
}

// AppendKey appends the stored name of the key of database that has the client name.
func (m *Mapper) AppendKey(dst, name []byte, database int) ([]byte, error) {
	dst, err := m.GetMappingOf(database).AppendPrefix(dst, name, database)
	return append(dst, name...), err
}

// AddDatabasePrefix returns the stored name for base in the emulated database. It is valid until the next call.
func (m *Mapper) AddDatabasePrefix(base []byte, database int) []byte {
	m.builtKey = slots.AppendDatabaseKey(m.builtKey[:0], base, database)
	return m.builtKey
}

// ExplainKeyDenial appends the key pattern that a user needs if reply is NOPERM for a key, and storedKey is in an emulated
// database. It returns any other reply unchanged.
func ExplainKeyDenial(reply, storedKey []byte) []byte {
	_, database := slots.CutDatabasePrefix(storedKey)
	if database == 0 || !resp.HasCode(reply, "NOPERM") || !bytes.Contains(reply, []byte(" key")) || bytes.HasSuffix(reply, []byte("' command\r\n")) {
		return reply
	}
	return resp.Errorf("%s (ACL key patterns apply to stored names: in database %d, ~app:* must be written ~%s)",
		resp.Text(reply), database, slots.AppendDatabasePattern(nil, []byte("app:*"), database))
}

// MayNameDatabase reports whether command is MOVE or COPY, whose destination can be in another database.
func MayNameDatabase(command *commands.Command) bool {
	return command.Name == "move" || command.Name == "copy"
}

// IterateDatabaseArguments returns an iterator of the indexes of the arguments that name a database in args, which are those of a
// MOVE or COPY. It ends at the first invalid option.
func IterateDatabaseArguments(command *commands.Command, args [][]byte) iter.Seq[int] {
	return func(yield func(int) bool) {
		if command.Name == "move" {
			yield(2)
		}
		for index := 3; index < len(args); index++ {
			if resp.IsKeyword(args[index], "replace") {
				continue
			}
			if index++; index == len(args) || !resp.IsKeyword(args[index-1], "db") || !yield(index) {
				return
			}
		}
	}
}

// ParseDatabase returns the database that argument names. ok is false if no server can have such a database.
func ParseDatabase(argument []byte) (database int, ok bool) {
	index, ok := resp.ParseInt(argument)
	return int(index), ok && index >= 0 && index <= math.MaxInt32
}

// mapTransfer is MapCommand for a MOVE or COPY from database. The destination gets its stored name in the database that the
// command names, which must be resolved unless ParseDatabase rejects it. isMapped is false if it names none.
func (m *Mapper) mapTransfer(command *commands.Command, parsed *resp.Request, database int) (result Result, isMapped bool) {
	args, target, isValid := parsed.Args, database, true
	destinationIndex, isMove := 2, command.Name == "move"
	m.args, m.text = append(m.args[:0], args...), m.text[:0]
	for index := range IterateDatabaseArguments(command, args) {
		isMapped = true
		if target, isValid = ParseDatabase(args[index]); !isValid {
			target = database
			break
		}
		m.args[index] = strconv.AppendInt(nil, int64(m.GetNodeDatabase(target)), 10)
	}
	if !isMapped {
		return result, false
	}
	if isMove {
		destinationIndex = 1
	}
	if errorText, mustWait := m.checkKeys(args, []int{1, destinationIndex}); errorText != "" || mustWait {
		return Result{Command: command, ErrorText: errorText, AwaitsRecord: mustWait}, true
	}
	source, sourceErr := m.AppendKey(nil, args[1], database)
	destination, err := m.AppendKey(nil, args[destinationIndex], target)
	if err = cmp.Or(sourceErr, err); err != nil {
		return Result{Command: command, ErrorText: "ERR " + err.Error()}, true
	}
	m.args[1] = source
	switch {
	case !isMove:
		m.args[2] = destination
	case !isValid, target == database:
		// A cluster may reject any MOVE. COPY has the same errors for these arguments, and no effect.
		m.args = [][]byte{[]byte("COPY"), source, source, []byte("DB"), m.args[2]}
	case m.GetNodeDatabase(target) == m.GetNodeDatabase(database):
		m.args = [][]byte{[]byte("RENAMENX"), source, destination}
		command = getMoveCommand()
	case !bytes.Equal(source, destination):
		m.args, result.IsMixedMove = [][]byte{args[0], source, destination, m.args[2]}, true
	}
	m.mapped.Set(m.args)
	result.Command, result.Request = command, &m.mapped
	return result, true
}

// getMoveCommand returns a command with the name of MOVE and the keys of RENAMENX.
var getMoveCommand = sync.OnceValue(func() *commands.Command {
	command, move := *commands.Builtin().LookupName("renamenx"), commands.Builtin().LookupName("move")
	command.ID, command.Name = move.ID, move.Name
	return &command
})
