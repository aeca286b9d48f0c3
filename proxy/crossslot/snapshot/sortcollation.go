package snapshot

import (
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/crossslot"
	"github.com/slotwise/slotwise/proxy/crossslot/compute"
	"github.com/slotwise/slotwise/proxy/task"
)

// SORT with ALPHA and without STORE compares weights with strcoll. So does Lua, which lets a node order them.

var (
	localeProbeFrame = resp.Command("EVAL_RO", "return 'a' < 'B' and 1 or 0", "0")
	// rankScript returns the rank of each argument.
	rankScript = []byte("local sorted, ranks, result = {}, {}, {} " +
		"for _, text in ipairs(ARGV) do if not ranks[text] then ranks[text] = 0 sorted[#sorted + 1] = text end end " +
		"table.sort(sorted) " +
		"for rank, text in ipairs(sorted) do ranks[text] = rank end " +
		"for i, text in ipairs(ARGV) do result[i] = ranks[text] end " +
		"return result")
)

// hasLocaleCollation reports whether a node orders text otherwise than by its bytes. It is false if no user may run EVAL_RO.
func hasLocaleCollation(e *crossslot.Executor) bool {
	for _, session := range []task.Session{e.Session.GetControlSession(), e.Session} {
		if replies, _ := e.SendToAny(session, localeProbeFrame); !resp.IsError(replies[0]) {
			return resp.Int(replies[0]) == 1
		}
	}
	return false
}

// newCollationQuery returns the query for the rank of each element's weight, which the source's node answers.
func (op *sortOperation) newCollationQuery() compute.Query {
	args := [][]byte{rankScript, []byte("0")}
	for _, element := range op.elements {
		args = append(args, cutAtNUL(op.lookups.getValue(op.weightPattern, element)))
	}
	return compute.Query{Key: op.source, Frame: formatCommand("EVAL_RO", args...)}
}
