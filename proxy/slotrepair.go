package proxy

import (
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/acl"
	"github.com/slotwise/slotwise/proxy/scriptcall"
)

// Valkey 9.1 forgets a transaction's slot when a script without a "#!" line runs a command. An atomic slot migration
// then omits the transaction's later plain writes. A command in a script that has such a line sets the slot again.
// Unlike the preflight's check for a migration, this step cannot miss one that has just begun.

// slotRepairPrefix is the frame of that step without its last argument, a key in the slot. The key is not declared, so
// that the user's key patterns cannot abort the transaction.
var slotRepairPrefix = func() []byte {
	frame := resp.AppendHeader(nil, '*', 4)
	for _, argument := range []string{"EVAL", "#!lua flags=no-writes\nredis.pcall('EXISTS',ARGV[1])", "0"} {
		frame = resp.AppendBulk(frame, []byte(argument))
	}
	return frame
}()

// checkSlotRepair says whether each call of the request, a transaction, must be followed by that step.
func (r *request) checkSlotRepair() acl.Decision {
	if !r.mustAvoidExport() || r.transaction.key == nil {
		return acl.Denied
	}
	return r.session.account.permissions.Check(acl.Eval)
}

// writeSlotRepair writes that step.
func (b *multiBlock) writeSlotRepair() {
	r, w := b.request, b.conn.worker
	w.scratch = scriptcall.AppendGuardKey(append(w.scratch[:0], slotRepairPrefix...), r.getGuardSource(), r.queue.slot)
	b.conn.socket.Write(w.scratch)
	b.steps = append(b.steps, nil)
}
