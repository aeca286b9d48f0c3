package msetnx

import (
	"slices"

	"github.com/slotwise/slotwise/proxy/crossslot"
	"github.com/slotwise/slotwise/proxy/task"
)

// runWithoutJournal serves an MSETEX without NX. It is split as MSET is, so nothing needs to be undone.
func (tx *transaction) runWithoutJournal() (reply []byte) {
	if reply = findOutcome(tx.checkKeys()); reply != nil {
		return reply
	}
	// A key that is deleted after the check is skipped, as if it had been deleted after the command.
	options := tx.expiryOptions
	if tx.isXX {
		options = append(slices.Clip(options), []byte("XX"))
	}
	tx.Commit()
	results := tx.sendWrites(task.Request{}, overwriteScript, options, func(int) int64 { return 0 })
	switch failure := task.FindError(results); {
	case failure == nil:
		return setReply
	case slices.ContainsFunc(results, func(result task.Result) bool { return slices.Equal(result.Reply, setReply) }):
		return crossslot.FormatPartialWrite(failure)
	default:
		return failure
	}
}
