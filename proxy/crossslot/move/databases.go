package move

import (
	"strconv"

	"github.com/slotwise/slotwise/internal/recordstore"
	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/internal/temporarykeys"
	"github.com/slotwise/slotwise/proxy/crossslot"
	"github.com/slotwise/slotwise/proxy/task"
)

// renameAndMoveScript gives KEYS[1] of database ARGV[1] the name KEYS[2] in database ARGV[2], unless that exists. It has
// the reply of MOVE. KEYS[3] exists only while the script runs, and KEYS[4] is a guard key.
const renameAndMoveScript = `#!lua flags=allow-oom
local call, source, destination, temporary = redis.call, KEYS[1], KEYS[2], KEYS[3]
for _, command in ipairs{{'RENAME', source, temporary}, {'MOVE', temporary, ARGV[2]}, {'RENAME', temporary, destination}} do
  if not redis.acl_check_cmd(unpack(command)) then return redis.error_reply('NOPERM it may not run ' .. command[1]) end
end
call('SELECT', ARGV[2])
if call('EXISTS', destination) == 1 then return 0 end
call('SELECT', ARGV[1])
if call('EXISTS', source) == 0 then return 0 end
call('RENAME', source, temporary) call('MOVE', temporary, ARGV[2])
call('SELECT', ARGV[2]) call('RENAME', temporary, destination)
return 1`

// ServeMixedMove serves a MOVE between a native and an emulated database as one atomic step. The arguments in e are the
// source's and the destination's stored name, which share a slot, and the nodes' database of the destination. database is
// that of the source.
func ServeMixedMove(e *crossslot.Executor, database int) []byte {
	if denial := authorizeMove(e, database); denial != nil {
		return denial
	}
	source, destination, index := string(e.Args[1]), string(e.Args[2]), strconv.Itoa(database)
	temporary := string(temporarykeys.FormatSlotKey(e.Args[1], "move"))
	request := task.Request{AtMostOnce: true, Frame: resp.Command("EVAL", renameAndMoveScript, "4",
		source, destination, temporary, temporary+recordstore.GuardSuffix, index, string(e.Args[3]))}
	var result task.Result
	for _, request.Session = range []task.Session{e.Session, e.ControlSession} {
		if result = e.Send(request, task.KeyTarget(e.Args[1])); !redisclient.IsDeniedReply(result.Reply) {
			e.RecordWrite(result.Conn)
			return result.Reply
		}
	}
	return resp.Errorf("NOPERM 'move' between a native and an emulated database needs these ACL rules for this user or the proxy's "+
		"control user: +eval +select +exists +rename +move ~* (%s)", resp.Text(result.Reply))
}

// authorizeMove returns an error reply unless the user of e may run MOVE on the stored names in its first two arguments.
// database is the nodes' database that the session has selected.
func authorizeMove(e *crossslot.Executor, database int) (denial []byte) {
	// A node checks the permissions of these commands, and then rejects them because they name the selected database.
	index := strconv.Itoa(database)
	replies, wasAnswered := e.SendToAny(e.Session, resp.Command("MOVE", string(e.Args[1]), index), resp.Command("MOVE", string(e.Args[2]), index))
	for _, reply := range replies {
		if !wasAnswered || crossslot.IsDenied(reply) {
			return reply
		}
	}
	return nil
}
