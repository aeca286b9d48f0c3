package traffic

import (
	"slices"
	"strconv"
	"strings"

	"github.com/slotwise/slotwise/internal/check/finding"
	"github.com/slotwise/slotwise/internal/check/monitor"
	"github.com/slotwise/slotwise/internal/check/placement"
	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/scripts/lua"
)

// Observer builds a Record from the lines of one MONITOR connection. It relies on their order, which is the same on
// every supported server: a script's commands directly follow its call, and MULTI appears when it is sent, but its
// commands only directly before EXEC.
type Observer struct {
	// Mode is the lowest one for which the record will be evaluated. Only commands.CrossSlotReject stores the keys of commands
	// such as MGET as groups.
	Mode commands.CrossSlotMode

	table   *commands.Table
	record  *Record
	clients map[string]*clientState
	sources *sourceIndex
	// Scripts and transactions run atomically, so at most one of each is in progress.
	script      *scriptCall
	transaction *transaction
	// heldBytes is the memory of clients, script and transaction.
	heldBytes   int
	interpreter lua.Interpreter
}

// NewObserver returns an Observer that uses table to find the keys of commands.
func NewObserver(table *commands.Table) *Observer {
	return &Observer{table: table, record: newRecord(), clients: map[string]*clientState{}, sources: newSourceIndex(table)}
}

// EstimateBytes returns the approximate memory that o and its record hold.
func (o *Observer) EstimateBytes() int {
	return o.record.sizeBytes + o.heldBytes + o.sources.monitoredBytes
}

// ObserveLine records line, and retains no reference to it.
func (o *Observer) ObserveLine(line *monitor.Line) {
	command := o.table.Lookup(line.Args)
	if line.Client != monitor.ScriptClient {
		o.record.Commands++
		o.endScript()
		if o.transaction != nil && o.transaction.client != line.Client {
			o.discardTransaction() // the MULTI came from an earlier connection with the same address
		}
	}
	if command == nil {
		o.record.addFinding(finding.Coverage, "unknown commands", finding.Unknown, "their keys cannot be found")
		return
	}
	if line.Incomplete {
		o.record.addFinding(finding.Coverage, formatCommandName(command), finding.Unknown, "a call was too large to read all its keys")
	}
	keys := extractKeys(command, line)
	// A node sees the patterns of a SORT only if the proxy forwards it, instead of looking them up itself.
	c := o.clients[line.Client]
	isForwarded := line.Client == monitor.ScriptClient || c != nil && c.inMulti || o.Mode == commands.CrossSlotReject
	if _, needsNewServer := placement.GetSortPatterns(command, line.Args); needsNewServer && isForwarded {
		o.record.addFinding(finding.ServerVersion, formatCommandName(command), finding.Unknown, placement.SortVersionMessage)
	}
	switch {
	case line.Client == monitor.ScriptClient:
		o.observeScriptCommand(command, line, keys)
	case command.Class == commands.Transaction, command.Name == "reset":
		o.observeTransactionCommand(command, line, keys)
	default:
		o.observeClientCommand(command, line, keys)
	}
}

// Finish ends the current script call and all transactions, and returns the record.
func (o *Observer) Finish() *Record {
	o.endScript()
	for address := range o.clients {
		o.removeClient(address)
	}
	return o.record
}

// observeClientCommand records a command that a client sent, other than a transaction control command.
func (o *Observer) observeClientCommand(command *commands.Command, line *monitor.Line, keys []placement.Key) {
	o.addToTransaction(command, line, keys)
	switch command.Class {
	case commands.Refused:
		o.record.AddRefusedCalls(command, 1)
	case commands.Split:
		for _, key := range keys {
			o.record.addUse(key)
		}
		if o.Mode == commands.CrossSlotReject {
			o.addCommandGroup(command, keys)
		}
	case commands.Script:
		o.startScript(command, line, keys)
	case commands.Keyed, commands.Blocking:
		if o.addCommandGroup(command, keys); len(keys) > 0 {
			o.record.addUse(keys[0])
		}
	default:
		if _, isGathering := command.GetGathering(); isGathering {
			o.record.gatheringCounts[formatCommandName(command)]++
		}
		if command.Name == "script|load" && len(line.Args) > 2 {
			o.observeBody(line.Args[2])
		}
	}
}

// addCommandGroup records the keys of a client's command other than a script or function call.
func (o *Observer) addCommandGroup(command *commands.Command, keys []placement.Key) {
	if len(keys) < 2 {
		return
	}
	mode := command.GetRequiredMode()
	hasPattern := slices.ContainsFunc(keys, func(key placement.Key) bool { return key.Kind == placement.SortPattern })
	switch {
	case o.transaction == nil:
		if hasPattern {
			mode = commands.CrossSlotSafe
		}
		o.record.addGroup(finding.CrossSlotCommand, formatCommandName(command), placement.Group{Keys: keys}, mode)
	case command.Class != commands.Split:
		if hasPattern {
			mode = commands.CrossSlotNever
		}
		end := len(o.transaction.keys)
		o.transaction.indivisible = append(o.transaction.indivisible, queuedCommand{command, mode, end - len(keys), end})
	}
}

// extractKeys returns the keys, SORT patterns and shard channels in line, and any target key in another database.
func extractKeys(command *commands.Command, line *monitor.Line) []placement.Key {
	kind, database := placement.Plain, int32(line.Database)
	if command.Has(commands.Channels) {
		kind = placement.Channel
		if line.Client == monitor.ScriptClient {
			kind = placement.ScriptChannel
		}
	}
	indexes, _ := command.Keys(line.Args, nil)
	keys := make([]placement.Key, 0, len(indexes))
	for _, index := range indexes {
		keys = append(keys, placement.Key{Name: string(line.Args[index]), Database: database, Kind: kind})
	}
	patterns, _ := placement.GetSortPatterns(command, line.Args)
	for _, pattern := range patterns {
		keys = append(keys, placement.Key{Name: pattern, Database: database, Kind: placement.SortPattern})
	}
	if text, named := placement.GetTargetDatabase(command, line.Args); named && len(keys) > 0 {
		if number, err := strconv.ParseInt(text, 10, 32); err == nil {
			keys = append(keys, placement.Key{Name: keys[len(keys)-1].Name, Database: int32(number)})
		}
	}
	return keys
}

func formatCommandName(command *commands.Command) string {
	return strings.ToUpper(strings.ReplaceAll(command.Name, "|", " "))
}

// retainKeys appends keys to list, and counts their size in o.heldBytes until releaseKeys.
func (o *Observer) retainKeys(list *[]placement.Key, keys ...placement.Key) {
	*list = append(*list, keys...)
	for _, key := range keys {
		o.heldBytes += keyBytes + len(key.Name)
	}
}

// releaseKeys empties list, and returns the keys that it held.
func (o *Observer) releaseKeys(list *[]placement.Key) (keys []placement.Key) {
	keys, *list = *list, nil
	for _, key := range keys {
		o.heldBytes -= keyBytes + len(key.Name)
	}
	return keys
}
