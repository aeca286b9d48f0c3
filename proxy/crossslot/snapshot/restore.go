package snapshot

import (
	"slices"

	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/crossslot/compute"
)

// restoreOperation restores each source as a temporary key beside the destination, and runs the client's command there.
// A destination that is also a source is then read and written atomically, so its other writers cause no conflict.
type restoreOperation struct {
	destination *destination
	// sources are distinct, and exclude the destination.
	sources [][]byte
	// args is the client's command, and inputArgs the subslice with the keys that it reads. buildResult renames those.
	args, inputArgs [][]byte

	// isMeasured: the first round has been answered. payloads are the replies of the second.
	isMeasured bool
	payloads   [][]byte
}

// newRestoreCommand returns the equivalent of parsed. It takes over args, from which that was parsed.
func newRestoreCommand(parsed *compute.Operation, args [][]byte, d *destination) *command {
	sources := slices.DeleteFunc(slices.Clone(parsed.Sources), d.hasKey)
	op := &restoreOperation{destination: d, sources: sources, args: args, inputArgs: parsed.InputArgs}
	return &command{operation: op, sources: parsed.Sources, destination: d, isFirstRoundAdvisory: true, usesOneReplyPerKey: true, acceptsErrors: true}
}

func (op *restoreOperation) Begin() (queries []compute.Query) {
	op.isMeasured, op.payloads = false, nil
	for _, key := range op.sources {
		queries = append(queries, newSizeQueries(key)...)
	}
	return queries
}

func (op *restoreOperation) Continue(replies [][]byte) (queries []compute.Query) {
	if op.isMeasured {
		op.payloads = replies
		return nil
	}
	op.isMeasured = true
	for i, key := range op.sources {
		queries = append(queries, newDumpQuery(key, replies[2*i:]))
	}
	return queries
}

func (op *restoreOperation) GetCost() compute.Cost {
	return compute.Cost{Memory: sumSizes(op.payloads)}
}

func (op *restoreOperation) buildResult() result {
	if index := slices.IndexFunc(op.payloads, resp.IsError); index >= 0 {
		return result{reply: op.payloads[index]}
	}
	d := op.destination
	tx := newStagedWrite(d, sumSizes(op.payloads))
	storedNames := map[string][]byte{string(d.key): d.key}
	for i, key := range op.sources {
		name := d.formatTemporaryKey(i)
		if storedNames[string(key)] = name; !resp.IsNull(op.payloads[i]) {
			tx.addCommand("RESTORE", name, []byte("0"), resp.Text(op.payloads[i]))
			tx.restoredKeys = append(tx.restoredKeys, name)
		}
	}
	defer copy(op.inputArgs, slices.Clone(op.inputArgs)) // for the next attempt
	for i, key := range op.inputArgs {
		op.inputArgs[i] = storedNames[string(key)]
	}
	return result{write: tx.finishStagedWrite(d, string(op.args[0]), op.args[1:]...)}
}
