package snapshot

import (
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/crossslot/compute"
)

const (
	// commandOverhead bounds the size of a command's frame, less its keys and values.
	commandOverhead = 64
	// A batchList begins a new batch at either limit.
	batchElementCount, maxBatchSize = 1000, 256 << 10
	maxCopiedBatchCount             = 100
)

// transaction holds the frames from MULTI to EXEC that write a destination. A node checks permissions and memory while it
// queues them, so it runs all or none.
type transaction struct {
	frames []byte
	// commandCount excludes MULTI and EXEC. storeIndex is the index of the command of finishStagedWrite.
	commandCount, storeIndex int
	// restoredKeys are temporary keys other than the destination's own.
	restoredKeys [][]byte
}

// newDirectWrite returns the transaction of one command.
func newDirectWrite(name string, args ...[]byte) *transaction {
	size := 2 * commandOverhead
	for _, arg := range args {
		size += len(arg)
	}
	tx := &transaction{frames: append(make([]byte, 0, size), resp.MultiFrame...)}
	tx.addCommand(name, args...)
	tx.frames = append(tx.frames, resp.ExecFrame...)
	return tx
}

func newDeletion(d *destination) *transaction { return newDirectWrite("DEL", d.key) }

// newStagedWrite begins a transaction whose next commands, of about size bytes, build the temporary key of d.
func newStagedWrite(d *destination, size int) *transaction {
	frames := make([]byte, 0, size+8*(len(d.temporaryKey)+commandOverhead))
	return &transaction{frames: append(frames, resp.MultiFrame...)}
}

// finishStagedWrite adds the command that stores the temporary key of d, deletes all temporary keys, and returns tx.
func (tx *transaction) finishStagedWrite(d *destination, storeName string, storeArgs ...[]byte) *transaction {
	tx.storeIndex = tx.commandCount
	tx.addCommand(storeName, storeArgs...)
	tx.addCommand("UNLINK", append(tx.restoredKeys, d.temporaryKey)...)
	tx.frames = append(tx.frames, resp.ExecFrame...)
	return tx
}

func (tx *transaction) addCommand(name string, args ...[]byte) {
	tx.frames = appendCommand(tx.frames, name, args...)
	tx.commandCount++
}

// addBatches adds the command name with key for each of batches.
func (tx *transaction) addBatches(name string, key []byte, batches []compute.Batch) {
	for _, batch := range batches {
		tx.frames = resp.AppendHeader(tx.frames, '*', 2+batch.ArgumentCount)
		tx.frames = append(resp.AppendBulk(resp.AppendBulk(tx.frames, []byte(name)), key), batch.Arguments...)
	}
	tx.commandCount += len(batches)
}

// newCollectionWrite returns the transaction that adds batches to the temporary key of d with the command addName, and
// stores that with storeName and storeArgs, which must copy it unchanged.
//
// Copying a large collection blocks its node for several times as long as building it. If d allows that, only the first
// batch is therefore copied, for the keyspace event, and the whole is then renamed.
func newCollectionWrite(d *destination, addName string, batches []compute.Batch, storeName string, storeArgs ...[]byte) *transaction {
	tx := newStagedWrite(d, measureBatches(d, batches))
	if len(batches) <= maxCopiedBatchCount || !d.allowsRename {
		tx.addBatches(addName, d.temporaryKey, batches)
		return tx.finishStagedWrite(d, storeName, storeArgs...)
	}
	tx.addBatches(addName, d.temporaryKey, batches[:1])
	tx.addCommand(storeName, storeArgs...)
	tx.addBatches(addName, d.temporaryKey, batches[1:])
	tx.addCommand("RENAME", d.temporaryKey, d.key)
	tx.frames = append(tx.frames, resp.ExecFrame...)
	return tx
}

// measureBatches bounds the size of the commands that add batches to the temporary key of d.
func measureBatches(d *destination, batches []compute.Batch) (size int) {
	for _, batch := range batches {
		size += len(batch.Arguments) + len(d.temporaryKey) + commandOverhead
	}
	return size
}

// batchList collects the elements of a collection. Its zero value is empty.
type batchList []compute.Batch

// addElement appends the arguments that add one element.
func (l *batchList) addElement(args ...[]byte) {
	if count := len(*l); count == 0 || (*l)[count-1].ArgumentCount >= batchElementCount*len(args) || len((*l)[count-1].Arguments) >= maxBatchSize {
		*l = append(*l, compute.Batch{})
	}
	batch := &(*l)[len(*l)-1]
	for _, arg := range args {
		batch.Arguments = resp.AppendBulk(batch.Arguments, arg)
	}
	batch.ArgumentCount += len(args)
}
