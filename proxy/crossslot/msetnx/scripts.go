package msetnx

import (
	"strconv"

	"github.com/slotwise/slotwise/internal/recordstore"
	"github.com/slotwise/slotwise/internal/temporarykeys"
	"github.com/slotwise/slotwise/proxy/crossslot/keylease"
	"github.com/slotwise/slotwise/slots"
)

// The scripts of a slot have these arguments:
//
//	KEYS: the staging key; the slot's index of temporary keys; a guard key
//	ARGV: the deadline, or 0; the database; the script's own arguments
//
// The guard key never exists, so no script runs during a classic migration of its slot.
const slotPrologue = `local call, staging, index = redis.call, KEYS[1], KEYS[2]
if ARGV[2] ~= '0' then call('SELECT', ARGV[2]) end
`

// checkScript takes the name of the command that sets keys, the condition NX or XX or "", and the keys.
// It returns 0 if one violates that, and otherwise the node's time in microseconds. It first checks the permissions that later steps need.
const checkScript = `#!lua flags=no-writes
-- slotwise msetnx: check
for name in ('TIME EXISTS GET SET DEL SADD SREM ' .. (ARGV[2] ~= '0' and 'SELECT ' or '') .. ARGV[3]):gmatch('%S+') do
  local key = ARGV[5]
  local args = ({TIME = {}, SELECT = {ARGV[2]}, SET = {key, ''}, SADD = {key, ''}, SREM = {key, ''}, MSET = {key, ''}, MSETEX = {'1', key, ''}})[name]
  if not redis.acl_check_cmd(name, unpack(args or {key})) then return {err = 'NOPERM +' .. name:lower() .. ' ~*'} end
end
` + slotPrologue + `for i = 5, #ARGV, 1000 do
  local last = math.min(i + 999, #ARGV)
  local count = call('EXISTS', unpack(ARGV, i, last))
  if ARGV[4] == 'NX' and count > 0 or ARGV[4] == 'XX' and count <= last - i then return 0 end
end
local time = call('TIME')
return time[1] * 1e6 + time[2]`

// stageScript takes the number of expiry options or -1 for MSETNX, those options, and the keys and values. It returns 0 if
// a key exists. Otherwise it stores ARGV in the staging key, as a MessagePack array, and returns 1.
const stageScript = "#!lua\n-- slotwise msetnx: stage\n" + keylease.FenceSource + slotPrologue + `for i = 4 + math.max(ARGV[3], 0), #ARGV, 2 do
  if call('EXISTS', ARGV[i]) == 1 then return 0 end
end
call('SADD', index, staging)
call('SET', staging, cmsgpack.pack(ARGV))
return 1`

// overwriteScript takes the arguments of stageScript, and sets the keys at once. A plain MSETEX would not do,
// since Valkey 9.1 runs it on any node.
const overwriteScript = "#!lua\n-- slotwise msetnx: overwrite\n" + slotPrologue + `local first = 4 + ARGV[3]
for i = first, #ARGV, 2 do call('MSETEX', 1, ARGV[i], ARGV[i + 1], unpack(ARGV, 4, first - 1)) end
return 1`

const deleteStagingKey = "call('DEL', staging)\ncall('SREM', index, staging)\nreturn 1"

// applyScript sets the staged keys that do not exist, deletes the staging key and returns 1, or 2 if that is missing.
// With the argument "strict", it sets no key if one exists. It then empties the staging key, and returns 0 from then on.
const applyScript = "#!lua flags=allow-oom\n-- slotwise msetnx: apply\n" + slotPrologue + `local staged = call('GET', staging)
if not staged then call('SREM', index, staging) return 2 end
local args, absent = staged == '' and {0, 0, 0} or cmsgpack.unpack(staged), {}
local count, has_conflict = tonumber(args[3]), staged == ''
for i = 4 + math.max(count, 0), #args, 2 do
  if call('EXISTS', args[i]) == 1 then has_conflict = true else absent[#absent + 1] = args[i] absent[#absent + 1] = args[i + 1] end
end
if has_conflict and ARGV[3] == 'strict' then call('SET', staging, '') return 0 end
for i = 1, #absent, 1000 do
  local batch = {unpack(absent, i, math.min(i + 999, #absent))}
  local key_count = #batch / 2
  for j = 4, 3 + count do batch[#batch + 1] = args[j] end
  if count < 0 then call('MSET', unpack(batch)) else call('MSETEX', key_count, unpack(batch)) end
end
` + deleteStagingKey

// discardScript deletes the staging key.
const discardScript = "#!lua flags=allow-oom\n-- slotwise msetnx: discard\n" + slotPrologue + deleteStagingKey

// matchScript is not a script of one slot. It takes "delete" or "count", and then keys, each with the SHA-1 of a value.
// It returns the number of keys that have that value.
const matchScript = `#!lua flags=allow-oom,allow-cross-slot-keys
-- slotwise msetnx: match
local count = 0
for i = 2, #ARGV, 2 do
  local value = redis.call('EXISTS', ARGV[i]) == 1 and redis.pcall('GET', ARGV[i])
  if type(value) == 'string' and redis.sha1hex(value) == ARGV[i + 1] then
    count = count + 1
    if ARGV[1] == 'delete' then redis.call('DEL', ARGV[i]) end
  end
end
return count`

// The value of a record is the state, and then the time in milliseconds from which any proxy may finish the transaction.
const (
	statePending, stateCommitted, stateAborted = "p", "c", "a"

	recordPrologue = `#!lua flags=allow-oom
local call, journal, id = redis.call, KEYS[1], ARGV[1]
local time, value = call('TIME'), call('HGET', journal, id)
local now = time[1] * 1000 + math.floor(time[2] / 1000)
`
	// registerScript takes the milliseconds until recovery.
	registerScript = recordPrologue + `-- slotwise msetnx: register
call('HSET', journal, id, '` + statePending + `' .. now + ARGV[2])
return 1`
	// decideScript takes a state, which replaces statePending, and the milliseconds until recovery. It returns the record's
	// state, or null if there is no record.
	decideScript = recordPrologue + `-- slotwise msetnx: decide
if not value or value:sub(1, 1) ~= '` + statePending + `' then return value and value:sub(1, 1) end
call('HSET', journal, id, ARGV[2] .. now + ARGV[3])
return ARGV[2]`
	// dueScript returns the state of a record that is due for recovery, and otherwise null.
	dueScript = recordPrologue + `-- slotwise msetnx: due
return value and now >= tonumber(value:sub(2)) and value:sub(1, 1)`
)

// formatRecordCall returns the arguments of EVAL for a script of the record with id in journalKey, followed by args.
func formatRecordCall(script, journalKey, id string, args ...string) []string {
	return append([]string{"EVAL", script, "1", journalKey, id}, args...)
}

// formatSlotCall returns the arguments of EVAL for a script of the slot of stagingKey, without the script's own.
func formatSlotCall(script string, stagingKey []byte, deadline int64, database string) []string {
	return []string{
		"EVAL", script, "3", string(stagingKey), string(temporarykeys.FormatIndexKey(slots.Of(stagingKey))), string(formatGuardKey(stagingKey)),
		strconv.FormatInt(deadline, 10), database,
	}
}

// formatGuardKey returns a key in the slot of key that never exists.
func formatGuardKey(key []byte) []byte {
	return []byte("{" + slots.TagFor(slots.Of(key)) + "}" + recordstore.GuardSuffix)
}
