// Package keymap converts between the key names that clients use and the names that are stored,
// under key rules, in a namespace and in emulated databases. Commands are mapped before they are routed, so the rest of the
// proxy sees only stored names. It does no I/O.
package keymap

import (
	"fmt"
	"slices"
	"strconv"

	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/keyrules"
	"github.com/slotwise/slotwise/internal/recordstore"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/internal/scripts"
	"github.com/slotwise/slotwise/proxy/scriptcall"
	"github.com/slotwise/slotwise/slots"
)

// Mapper maps the keys of one event loop's clients. The slices that it returns are valid until it maps the next command.
type Mapper struct {
	// mapping is nil if keys keep their names.
	mapping *slots.Naming
	// databaseMapping is mapping for emulated databases. databases is nil if there can be none.
	databaseMapping *slots.Naming
	databases       DatabaseTable
	// mappingArgument describes mapping to a wrapper function.
	mappingArgument []byte
	// record is the cluster's record of key rules. It is nil until it has been read, and under a namespace.
	record *keyrules.State
	// checksRecord: record is unknown or differs from mapping, so each key must be checked against it.
	checksRecord, isActive bool

	// Reused buffers.
	mapped         resp.Request
	args           [][]byte
	keyIndexes     []int
	text, builtKey []byte
}

// New returns a mapper for mapping, which may be nil. If awaitsRecord is set, it maps no key before SetRecord.
func New(mapping *slots.Naming, awaitsRecord bool) *Mapper {
	m := &Mapper{mapping: mapping, checksRecord: awaitsRecord, isActive: awaitsRecord || mapping != nil}
	m.databaseMapping, m.mappingArgument = mapping.WithEmulatedDatabases(), scripts.KeyMappingArgument(mapping)
	return m
}

// SetRecord replaces the cluster's record of key rules.
func (m *Mapper) SetRecord(record *keyrules.State) {
	m.record, m.checksRecord = record, !record.MatchesRecord()
	m.isActive = m.checksRecord || record.Stored || m.mapping != nil
}

// GetRecord returns the argument of the latest SetRecord, or nil.
func (m *Mapper) GetRecord() *keyrules.State { return m.record }

// GetMapping returns the key rules or namespace, or nil if keys keep their names.
func (m *Mapper) GetMapping() *slots.Naming { return m.mapping }

// IsActive reports whether commands must go through MapCommand: a mapping is configured, or the cluster's
// record of key rules exists or has not been read yet.
func (m *Mapper) IsActive() bool { return m.isActive }

// RenamesKeys reports whether key rules or a namespace are configured.
func (m *Mapper) RenamesKeys() bool { return m.mapping != nil }

// ReleaseBuffers frees the memory that a large command has left.
func (m *Mapper) ReleaseBuffers() {
	m.keyIndexes, m.args, m.text, m.builtKey, m.mapped = nil, nil, nil, nil, resp.Request{}
}

// Result is the outcome of MapCommand. Exactly one of Request, ErrorText and AwaitsRecord is set.
type Result struct {
	// Command and Request are the command as the cluster must receive it.
	Command *commands.Command
	Request *resp.Request
	// ErrorText is the error with which the command must be rejected.
	ErrorText string
	// AwaitsRecord: the command must be mapped again after the next SetRecord.
	AwaitsRecord bool
	// IsMixedMove: the command is a MOVE between a native and an emulated database, which no node can run as it is. The
	// arguments of Request are both stored names, and the nodes' database of the destination.
	IsMixedMove bool
}

// MapCommand maps the keys in parsed, for a client that has selected database. In a namespace it
// first replaces a whole-keyspace command in parsed with a script call, which it looks up in table.
func (m *Mapper) MapCommand(table *commands.Table, command *commands.Command, parsed *resp.Request, database int) Result {
	if command.Class == commands.Cluster && m.IsNamespace() {
		name := command.Name
		if command = convertToNamespaceScript(table, command, parsed); command == nil {
			return Result{ErrorText: fmt.Sprintf("ERR '%s' needs EVAL to work in a namespace, and the cluster has no such command", name)}
		}
	}
	if MayNameDatabase(command) {
		if result, isMapped := m.mapTransfer(command, parsed, database); isMapped {
			return result
		}
	}
	renamesKeys := m.RenamesKeysOf(database)
	keys, isValid := command.Keys(parsed.Args, m.keyIndexes[:0])
	if !isValid && (command.Name == "mset" || command.Name == "msetnx") {
		// A node compares the slots of these keys before it notices that the last value is missing.
		for index := 1; index < len(parsed.Args); index += 2 {
			keys, isValid = append(keys, index), true
		}
	}
	m.keyIndexes = keys
	result := Result{Command: command, Request: parsed}
	switch {
	case !isValid && renamesKeys:
		result.Request = m.replaceInvalidKeyCount(command, parsed)
	case !isValid, command.Has(commands.Channels), len(keys) == 0 && command.Class != commands.Script && !command.Has(commands.PartialKeys):
	default:
		if errorText, mustWait := m.checkKeys(parsed.Args, keys); errorText != "" || mustWait {
			return Result{Command: command, ErrorText: errorText, AwaitsRecord: mustWait}
		}
		if renamesKeys {
			result.Request, result.ErrorText = m.renameKeys(command, parsed, keys, database)
		}
	}
	return result
}

// replaceInvalidKeyCount replaces a key count such as "01", by which a node would route the
// unmapped keys before it rejects the command, with one that is only rejected.
func (m *Mapper) replaceInvalidKeyCount(command *commands.Command, parsed *resp.Request) *resp.Request {
	for _, spec := range command.KeySpecs() {
		index := spec.Start + spec.CountAt
		if !spec.Counted || spec.Keyword != "" || index >= len(parsed.Args) {
			continue
		}
		if _, isValid := resp.ParseInt(parsed.Args[index]); !isValid {
			m.args = append(m.args[:0], parsed.Args...)
			m.args[index] = []byte("?")
			m.mapped.Set(m.args)
			return &m.mapped
		}
	}
	return parsed
}

// checkKeys compares the arguments at the indexes in keys with the record of key rules.
func (m *Mapper) checkKeys(args [][]byte, keys []int) (errorText string, mustWait bool) {
	if !m.checksRecord {
		return "", false
	}
	for _, index := range keys {
		if m.record == nil {
			return "", true
		}
		if errorText, mustWait := m.record.CheckKey(args[index]); errorText != "" || mustWait {
			return errorText, mustWait
		}
	}
	return "", false
}

// renameKeys returns the command with the stored names of the arguments at the indexes in keys, or an error text.
func (m *Mapper) renameKeys(command *commands.Command, parsed *resp.Request, keys []int, database int) (*resp.Request, string) {
	if command.Has(commands.PartialKeys) {
		return nil, fmt.Sprintf("ERR '%s' cannot be used with key rules, a namespace or an emulated database: the server does not say "+
			"where all its keys are", command.Name)
	}
	kind := scriptcall.GetKind(command)
	if len(keys) == 1 && (command.SingleKey() > 0 || kind == scriptcall.Eval || kind == scriptcall.EvalSHA) {
		frame, _, err := m.spliceKey(parsed.Frame, parsed.End(keys[0]-1), parsed.Args[keys[0]], database)
		switch {
		case err != nil:
			return nil, "ERR " + err.Error()
		case len(frame) == len(parsed.Frame):
			return parsed, ""
		}
		m.mapped.Index(frame)
		return &m.mapped, ""
	}
	m.args, m.text = append(m.args[:0], parsed.Args...), m.text[:0]
	for _, index := range keys {
		if err := m.prefixArgument(index, database, m.GetMappingOf(database).AppendPrefix); err != nil {
			return nil, "ERR " + err.Error()
		}
	}
	switch {
	case kind != scriptcall.NotCall:
		m.addCallArguments(kind, len(keys), database)
	case command.Finder() == commands.SortOptions:
		if err := m.prefixSortPatterns(database); err != nil {
			return nil, "ERR " + err.Error()
		}
	case len(m.text) == 0:
		return parsed, ""
	}
	m.mapped.Set(m.args)
	return &m.mapped, ""
}

// MapRepeat maps an unparsed one-key command that equals, up to keyOffset, one that MapCommand has
// accepted. key is a slice of frame. It returns nil if the command must go through MapCommand.
func (m *Mapper) MapRepeat(frame []byte, keyOffset int, key []byte, database int) (storedFrame, storedKey []byte) {
	storedFrame, storedKey, err := m.spliceKey(frame, keyOffset, key, database)
	if err != nil || m.checksRecord {
		return nil, nil
	}
	return storedFrame, storedKey
}

// spliceKey maps the only key in frame, whose header starts at keyOffset, without encoding the other arguments again.
func (m *Mapper) spliceKey(frame []byte, keyOffset int, key []byte, database int) (storedFrame, storedKey []byte, err error) {
	if m.text, err = m.GetMappingOf(database).AppendPrefix(m.text[:0], key, database); err != nil || len(m.text) == 0 {
		return frame, key, err
	}
	storedFrame, storedKey = m.mapped.Splice(frame, keyOffset, key, m.text)
	return storedFrame, storedKey, nil
}

// prefixArgument prepends the prefix that appendPrefix computes to m.args[index].
func (m *Mapper) prefixArgument(index, database int, appendPrefix func(dst, name []byte, database int) ([]byte, error)) (err error) {
	start := len(m.text)
	if m.text, err = appendPrefix(m.text, m.args[index], database); len(m.text) > start {
		m.text = append(m.text, m.args[index]...)
		m.args[index] = m.text[start:]
	}
	return err
}

// prefixSortPatterns maps the BY and GET patterns of the SORT command in m.args.
func (m *Mapper) prefixSortPatterns(database int) error {
	for i := 2; i+1 < len(m.args); i++ {
		switch option := m.args[i]; {
		case resp.IsKeyword(option, "limit"):
			i += 2
		case resp.IsKeyword(option, "store"):
			i++
		case resp.IsKeyword(option, "by"), resp.IsKeyword(option, "get"):
			i++
			if err := m.prefixArgument(i, database, m.GetMappingOf(database).AppendSortPrefix); err != nil {
				return err
			}
		}
	}
	return nil
}

// addCallArguments adds to the call in m.args what wrapped code needs to map keys by itself. A function
// is replaced by its wrapper function, which takes an extra key and the mapping. A script gets its
// extra key when it is sent, unless it has no key to derive that from.
func (m *Mapper) addCallArguments(kind scriptcall.Kind, keyCount, database int) {
	var extraKey []byte
	switch {
	case keyCount == 0 && m.IsNamespace():
		extraKey = append(m.GetNamespaceTag(database), recordstore.GuardSuffix...)
	case keyCount > 0 && kind == scriptcall.FCall:
		extraKey = m.args[scriptcall.FirstKeyIndex]
	}
	if extraKey != nil {
		start := len(m.text)
		m.text = strconv.AppendInt(m.text, int64(keyCount+1), 10)
		m.args = slices.Insert(m.args, scriptcall.FirstKeyIndex+keyCount, extraKey)
		m.args[2] = m.text[start:]
	}
	if kind != scriptcall.FCall {
		return
	}
	prefix, start := scripts.WrapperFunctionPrefix, len(m.text)
	if m.IsEmulated(database) {
		prefix, m.text = scripts.DatabaseFunctionPrefix, scripts.AppendDatabaseArgument(m.text, database)
	}
	m.text = append(m.text, m.mappingArgument...)
	m.args, start = append(m.args, m.text[start:]), len(m.text)
	m.text = append(append(m.text, prefix...), m.args[1]...)
	m.args[1] = m.text[start:]
}
