package scripts

import (
	"bytes"
	"encoding/base64"
	"encoding/hex"
	"errors"
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/internal/scripts/lua"
)

// A recording variant of a script or library notes each write command that it runs on a standalone server. Its records are
// RESP frames: an integer, which is a number of runs, and then the command as an array. A command that has one key, at index
// 1, may be cut after that key. An argument whose text depends on the server's number format is null.

// AnyCommand stands for every command in Recording.WriteCommands.
const AnyCommand = "*"

// recorderCode defines the hooks on the table $HOOKS. $KINDS maps a command's name to 0 if it is a read, and to 1 if it may
// be cut, which it is if it has a fraction, or would take the records beyond $MAX_UNCUT_SIZE bytes. Once they exceed
// $MAX_SIZE bytes, take_records returns '-'.
var recorderCode = minifyLua(`
local kinds, counts, size = $KINDS, {}, 0
local function record(...)
  local name = ...
  local kind = type(name) == 'string' and kinds[string.lower(name)]
  if kind == 0 or size > $MAX_SIZE then return ... end
  local count = select('#', ...)
  local parts, uncut_size = {...}, size
  for index = 3, kind and count or 0 do
    local text = parts[index]
    uncut_size = uncut_size + (type(text) == 'string' and #text or 0) + 16
    if uncut_size > $MAX_UNCUT_SIZE or type(text) == 'number' and text % 1 ~= 0 then count = 2 break end
  end
  for index = 1, count do
    local text = parts[index]
    if type(text) == 'number' and text % 1 == 0 then text = string.format('%.17g', text) end
    parts[index] = type(text) == 'string' and '$' .. #text .. '\r\n' .. text .. '\r\n' or '$-1\r\n'
  end
  local entry = '*' .. count .. '\r\n' .. table.concat(parts, '', 1, count)
  if not counts[entry] then size = size + #entry + 64 end
  counts[entry] = (counts[entry] or 0) + 1
  return ...
end
$HOOKS.check = record
function $HOOKS.catch(value) return value end
$HOOKS.catch_call = $HOOKS.catch
function $HOOKS.check_protected(callee, ...) return callee, record(...) end
function $HOOKS.take_records()
  local parts, is_full = {}, size > $MAX_SIZE
  for entry, count in pairs(counts) do parts[#parts + 1] = ':' .. count .. '\r\n' .. entry end
  counts, size = {}, 0
  return is_full and '-' or table.concat(parts)
end
`)

// recordsFunctionCode registers $FUNCTION, which keeps a library's records for each of several migrations. Its arguments are
// a RecordsOperation, a migration's ID and a session's ID. A reader that stops reading is removed once its backlog is full.
var recordsFunctionCode = minifyLua(`
local readers = {}
redis.register_function{function_name = $FUNCTION, flags = {'no-writes'}, callback = function(_, args)
  local records, operation, id, session, reader_count = $HOOKS.take_records(), args[1], args[2], args[3], 0
  for other_id, reader in pairs(readers) do
    if records ~= '' then reader[#reader + 1] = records end
    reader.size, reader.poll_count = reader.size + #records, reader.poll_count + 1
    if reader.size > 2 * $MAX_SIZE or reader.poll_count > 20000 then readers[other_id] = nil end
  end
  local own = readers[id]
  local is_own = own and (own.session == session or session == '')
  if operation == 'close' then
    if is_own then readers[id] = nil end
    for _ in pairs(readers) do reader_count = reader_count + 1 end
    return reader_count
  end
  if operation == 'open' or is_own then readers[id] = {session = session, size = 0, poll_count = 0} end
  return is_own and table.concat(own) or false
end}
`)

// RecordsOperation is the first argument of a recording library's records function.
type RecordsOperation string

const (
	// OpenRecords makes the session the migration's reader, in place of any other.
	OpenRecords RecordsOperation = "open"
	// TakeRecords returns and clears the records of the session, or returns null if it is no reader.
	TakeRecords RecordsOperation = "take"
	// CloseRecords removes the session, or for an empty ID any of the migration, and returns the number of remaining readers.
	CloseRecords RecordsOperation = "close"
)

// recordingEscapeCode precedes escape.lua. Before Redis 7.0, a raised error must be a string.
var recordingEscapeCode = minifyLua(`
local function run(...) return redis.pcall(record(...)) end
local function catch(value) return value == redis.pcall and run or value end
local error = rawget(redis, 'REDIS_VERSION') and error or function(value) error(type(value) == 'table' and value.err or value, 0) end
`)

// recordingEpilogue returns the records beside the script's result, or adds them to its error in hexadecimal. The comment on
// protectedEnd explains the raised table. A server cuts an error at its first NUL, so the records must precede that.
var recordingEpilogue = "\nend,__redis__err__handler) " + minifyLua(`
local records = $HOOKS.take_records()
if ok then return {records, r} end
records = $MARKER .. string.gsub(records, '.', function(byte) return string.format('%02x', string.byte(byte)) end)
if type(r) ~= 'table' then error(records .. '!' .. tostring(r), 0) end
error(setmetatable({}, {__newindex = function() end, __index = {
  err = (type(r.err) == 'string' and string.match(r.err, '^%Z*') or 'ERR unknown error') .. records .. ';',
  source = r.source, line = r.line, ignore_error_stats_update = r.ignore_error_stats_update}}))
`)

const (
	maxRecordBytes = "33554432"
	// maxUncutBytes applies to scripts without tracking. Their arguments say which parts of a large key to copy again.
	maxUncutBytes = "16384"
	// recordingTrailer starts the last line of a recording library, which continues with the original in Base64.
	recordingTrailer = "\n-- slotwise recording 1 "
	// RecordsFunctionPrefix starts the name of the function that returns and clears a recording library's records.
	RecordsFunctionPrefix = "slotwise_records_"
)

var (
	errNotRecordable = errors.New("it is at a limit of the Lua compiler or of the analysis")
	// errorLocationPattern matches what a server before Redis 7.0 puts in front of a raised string.
	errorLocationPattern = regexp.MustCompile(`@user_script:\d+: $`)
)

// Recording says how the writes of a script or library can be observed.
type Recording struct {
	// Variant is the recording variant, or nil if none is needed.
	Variant *Variant
	// WriteCommands has the top-level names of the write commands that the code may run, if Variant is nil.
	WriteCommands []string

	originalSHA []byte
}

// NewScriptRecording returns the Recording of the script original. If isTracked is set, it has a variant only if the script may
// change an undeclared key without an invalidation of CLIENT TRACKING.
func NewScriptRecording(original Variant, isTracked bool) (*Recording, error) {
	return newRecording(original, MaxAnalyzedBytes, isTracked, func(chunk *lua.Chunk, hooks, prologue string, body []byte) []byte {
		end := strings.NewReplacer("$HOOKS", hooks, "$MARKER", quoteLua(formatRecordsMarker(original.SHA))).Replace(recordingEpilogue)
		return append(insertPrologue(prologue+"end "+fillVarargs(protectedStart, chunk), body), end...)
	})
}

// NewLibraryRecording is NewScriptRecording for the library code. The variant also registers a records function.
func NewLibraryRecording(code string, isTracked bool) (*Recording, error) {
	return newRecording(newVariant([]byte(code)), MaxLibraryBytes, isTracked, func(_ *lua.Chunk, hooks, prologue string, body []byte) []byte {
		prologue += strings.NewReplacer("$FUNCTION", quoteLua(FormatRecordsFunction(code)), "$HOOKS", hooks, "$MAX_SIZE", maxRecordBytes).Replace(recordsFunctionCode) + " end;"
		return base64.StdEncoding.AppendEncode(append(insertPrologue(prologue, body), recordingTrailer...), []byte(code))
	})
}

// FormatRecordsFunction returns the name of the records function in the recording variant of the library code.
func FormatRecordsFunction(code string) string { return RecordsFunctionPrefix + SHA([]byte(code))[:16] }

// RestoreRecordedLibrary returns the original of stored if that is a recording variant, and otherwise stored.
func RestoreRecordedLibrary(stored string) string {
	if offset := strings.LastIndex(stored, recordingTrailer); offset >= 0 {
		code, err := base64.StdEncoding.DecodeString(stored[offset+len(recordingTrailer):])
		if err == nil && strings.Contains(stored, formatHookName(computeSHA(code))) {
			return string(code)
		}
	}
	return stored
}

// newRecording analyses original, unless it exceeds maxSize bytes. assemble builds the variant from the name of the hook table,
// a prologue whose do block is still open, and the body with its hooks.
func newRecording(original Variant, maxSize int, isTracked bool, assemble func(chunk *lua.Chunk, hooks, prologue string, body []byte) []byte) (*Recording, error) {
	r, chunk, err := &Recording{originalSHA: original.SHA}, (*lua.Chunk)(nil), errNotRecordable
	if len(original.Body) <= maxSize && isLua(original.Body) {
		chunk, err = lua.Analyze(original.Body)
	}
	if err != nil {
		if isTracked && !lua.MayRunCommand(original.Body, isSilentCommand) {
			return &Recording{WriteCommands: []string{AnyCommand}}, nil
		}
		return nil, err
	}
	writes := slices.DeleteFunc(slices.Clone(chunk.Calls), func(call lua.Call) bool {
		names := getLiteralCommands(call)
		return names != nil && !slices.ContainsFunc(names, func(name string) bool { return !isReadCommand(name) })
	})
	changesDatabase := slices.ContainsFunc(writes, namesDatabase)
	if !chunk.HasIndirectCalls && !slices.ContainsFunc(writes, func(call lua.Call) bool {
		names := getLiteralCommands(call)
		isDeclared := !changesDatabase && usesOnlyDeclaredKeys(call) && !slices.Contains(names, "swapdb")
		return !isTracked || names == nil || slices.ContainsFunc(names, isSilentCommand) && !isDeclared
	}) {
		for _, call := range writes {
			r.WriteCommands = append(r.WriteCommands, getLiteralCommands(call)...)
		}
		slices.Sort(r.WriteCommands)
		r.WriteCommands = slices.Compact(r.WriteCommands)
		return r, nil
	}
	table := formatHookName(original.SHA)
	body, err := chunk.InsertCheckHooks(lua.Checks{Checked: writes}, newCheckHooks(table))
	if err != nil {
		return nil, err
	}
	body = assemble(chunk, table, buildRecorder(chunk, table, original.Body, isTracked), body)
	if !chunk.IsRewriteValid(body) {
		return nil, errNotRecordable
	}
	r.Variant = new(newVariant(body))
	return r, nil
}

// buildRecorder returns the prologue that defines the hooks of chunk, whose code is source, on the local variable table.
func buildRecorder(chunk *lua.Chunk, table string, source []byte, isTracked bool) string {
	kinds := map[string]bool{}
	for _, call := range chunk.Calls {
		for _, name := range getLiteralCommands(call) {
			if isReadCommand(name) {
				kinds["["+quoteLua(name)+"]=0"] = true
			} else if command := commands.Builtin().Lookup([][]byte{[]byte(name)}); command != nil && command.SingleKey() == 1 {
				kinds["["+quoteLua(name)+"]=1"] = true
			}
		}
	}
	libraryName, _ := ParseLibraryName(source)
	maxUncutSize := maxUncutBytes
	if isTracked || libraryName != "" { // the database of a function's command is unknown
		maxUncutSize = "0"
	}
	prologue := "local " + table + "={} do " + strings.NewReplacer("$HOOKS", table, "$MAX_SIZE", maxRecordBytes, "$MAX_UNCUT_SIZE", maxUncutSize,
		"$KINDS", "{"+strings.Join(slices.Sorted(maps.Keys(kinds)), ",")+"}").Replace(recorderCode)
	if !chunk.HasIndirectCalls {
		return prologue
	}
	chunkName, loader := scriptChunkName, "nil"
	if libraryName != "" { // while a library is loaded, redis is a table that runs no commands
		chunkName, loader = libraryChunkName, "redis"
	}
	return prologue + "local loader,hook=" + loader + " function " + table + ".escape(value,line) if redis==loader then return value end " +
		"hook=hook or (function() local source,twins=" + quoteLua(chunkName) + ",{} " + recordingEscapeCode + joinPrologues("escape", "escape_hook") +
		"end)() return hook(value,line) end "
}

// isReadCommand reports whether the lower-case command name is known to change neither data nor the selected database.
func isReadCommand(name string) bool {
	command := commands.Builtin().Lookup([][]byte{[]byte(name)})
	return command != nil && !command.Has(commands.Write) && name != "select" && name != "xgroup"
}

// isSilentCommand reports whether the command name may change a key without an invalidation.
func isSilentCommand(name string) bool {
	name = strings.ToLower(name)
	command := commands.Builtin().Lookup([][]byte{[]byte(name)})
	return command == nil || !isReadCommand(name) && (command.Has(commands.Module) || name == "bitfield" || name == "swapdb" ||
		strings.HasPrefix(name, "x") && name != "xadd" && name != "xtrim" && name != "xdel")
}

func formatRecordsMarker(sha []byte) string { return " SLOTWISE-RECORDS-" + string(sha) + ":" }

// SplitReply separates reply, from a script's Variant, into the original's reply and the records. It borrows from reply. If
// the script has not started or has been killed, hasRecords is false.
func (r *Recording) SplitReply(reply []byte, protocol resp.Protocol) (original, records []byte, hasRecords bool) {
	if count, elements := resp.Contents(reply); reply[0] == '*' && count > 0 {
		if records, original = resp.Cut(elements); count == 1 {
			original = protocol.Null()
		}
		return original, resp.Text(records), true
	}
	reply = bytes.ReplaceAll(reply, r.Variant.SHA, r.originalSHA)
	head, rest, _ := bytes.Cut(reply, []byte(formatRecordsMarker(r.originalSHA)))
	end := bytes.IndexAny(rest, ";!")
	if end < 0 {
		return reply, nil, false
	}
	if rest[end] == '!' {
		head = errorLocationPattern.ReplaceAll(head, nil)
	}
	records, err := hex.AppendDecode(nil, rest[:end])
	return slices.Concat(head, rest[end+1:]), records, err == nil
}

// VisitRecords calls visit with each command in records and its number of runs. An argument whose text is unknown is nil. It
// returns false if records is malformed, or incomplete because of its size.
func VisitRecords(records []byte, visit func(args [][]byte, runCount int64)) bool {
	for runCount := int64(0); len(records) > 0; {
		size, err := new(resp.ReplyScanner).Scan(records)
		if err != nil || size == 0 || records[0] == '-' {
			return false
		}
		frame := records[:size]
		if records = records[size:]; frame[0] == ':' {
			runCount = resp.Int(frame)
			continue
		}
		args := resp.Elements(frame)
		for index, element := range args {
			if args[index] = nil; !resp.IsNull(element) {
				args[index] = append([]byte{}, resp.Text(element)...)
			}
		}
		if len(args) > 0 {
			visit(args, runCount)
		}
	}
	return true
}
