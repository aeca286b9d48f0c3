package proxy

import (
	"fmt"
	"slices"
	"strconv"

	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/recordstore"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/internal/sourcecopy"
	"github.com/slotwise/slotwise/proxy/scriptcall"
	"github.com/slotwise/slotwise/slots"
)

// A command such as ZINTERSTORE runs in the part of its destination, on copies of the sources that are in other slots. Each source
// is read at the command's position in its own part, which runs earlier. So every slot still has exactly one MULTI.
//
// The command is queued as DUMP, HSET and RESTORE for each copy, then the command itself, and UNLINK of the copies. A copy that
// cannot be restored remains a hash, on which the command fails without changing its destination.

const (
	// maxCopiedBytes bounds the payloads of one transaction, below the default proto-max-bulk-len.
	maxCopiedBytes = 256 << 20
	// A payload is held as a reply, as a frame and in a socket's buffer, so it may use this fraction of the size limit of a request.
	copiesPerRequestLimit = 4
)

// sourceCopy is the transfer of one key from the part of a DUMP to that of the two entries that follow it.
type sourceCopy struct {
	dumpEntry int
	// source, destination and resultIndex are set with the parts. resultIndex is that of DUMP in the reply to source.
	source, destination *transaction
	resultIndex         int
}

// queueWithCopies adds the command spec with args, whose keys span slots, to the open transaction, or returns an error text.
func (c *client) queueWithCopies(spec *commands.Command, args [][]byte) (errorText string) {
	w, tx := c.worker, c.transaction
	if !sourcecopy.SupportsCommand(spec.Name) {
		return w.formatMultiKeyRefusal(spec, args)
	}
	keyIndexes, _ := spec.Keys(args, nil)
	slices.Sort(keyIndexes)
	keySlots := make([]slots.Slot, len(keyIndexes))
	for i, index := range keyIndexes {
		keySlots[i] = slots.Of(args[index])
	}
	if tx.markSplit(); !tx.split.copyGraph.AddCommand(keySlots) {
		return w.formatMultiKeyRefusal(spec, args) + fmt.Sprintf(" Beside other commands, it needs a destination whose slot is "+
			"not a source for the slot of one of its own sources, and a transaction with at most %d such sources.", sourcecopy.MaxCount)
	}
	if errorText = c.checkTransactionSession(spec); errorText != "" {
		return errorText
	}
	firstEntry, destination := len(tx.queued.entries), args[keyIndexes[0]]
	args, copyNames := slices.Clone(args), [][]byte{}
	for i, index := range keyIndexes {
		if keySlots[i] == keySlots[0] {
			continue
		}
		// Clients can neither name a guard key nor receive its events.
		name := resp.Text(scriptcall.AppendGuardKey(nil, destination, keySlots[0]))
		name = slices.Concat(name[:len(name)-len(recordstore.GuardSuffix)], []byte(":"+strconv.Itoa(i)+recordstore.GuardSuffix))
		tx.split.copies = append(tx.split.copies, sourceCopy{dumpEntry: len(tx.queued.entries)})
		c.queueStep(1, []byte("DUMP"), args[index])
		c.queueStep(1, []byte("HSET"), name, nil, nil)
		c.queueStep(1, formatRestoreArgs(name, nil)...)
		args[index], copyNames = name, append(copyNames, name)
	}
	commandOffset := len(tx.queued.entries) - firstEntry
	c.queueStep(keyIndexes[0], args...)
	c.queueStep(1, slices.Insert(copyNames, 0, []byte("UNLINK"))...)
	tx.split.dividedCommands = append(tx.split.dividedCommands, dividedCommand{firstEntry: firstEntry, pieceCount: commandOffset + 2})
	return ""
}

func formatRestoreArgs(name, payload []byte) [][]byte {
	return [][]byte{[]byte("RESTORE"), name, []byte("0"), payload, []byte("REPLACE")}
}

// queueStep adds the command args, whose first key is at keyIndex, to the open transaction, in a request of its own.
func (c *client) queueStep(keyIndex int, args ...[]byte) {
	var parsed resp.Request
	parsed.Set(args)
	tx, r := c.transaction, c.newRequest(c.worker.commands.Lookup(args))
	r.frame, r.key, r.coversSlot = parsed.Frame, findArgumentSpan(&parsed, keyIndex), true
	if tx.recordKey(r.getKey(), &location{slot: slots.Of(r.getKey())}); tx.session == nil {
		tx.session = r.session
	}
	tx.recordNotification(r)
	tx.queued.appendUnshared(r)
	tx.queued.size += r.getQueuedSize()
}

// listCopySources returns, by the index of each part that receives copies, the indexes of the parts that read them.
func (s *splitTransaction) listCopySources() map[int][]int {
	sourcesByPart := map[int][]int{}
	for _, transfer := range s.copies {
		destination := int(s.partIndexes[transfer.dumpEntry+1])
		sourcesByPart[destination] = append(sourcesByPart[destination], int(s.partIndexes[transfer.dumpEntry]))
	}
	return sourcesByPart
}

// transferCopies puts the payloads in reply, which is the array of the part source of the EXEC r, into their RESTORE commands.
func (r *request) transferCopies(source *transaction, reply []byte) {
	s, entries := r.transaction.split, r.transaction.queued.entries
	limit := min(maxCopiedBytes, r.client.worker.memory.GetMaxRequestSize()/copiesPerRequestLimit)
	_, results := resp.Contents(reply)
	var result []byte
	readCount := 0
	for _, transfer := range s.copies {
		if transfer.source != source {
			continue
		}
		for ; readCount <= transfer.resultIndex; readCount++ {
			result, results = resp.Cut(results)
		}
		marker, restore := entries[transfer.dumpEntry+1].request, entries[transfer.dumpEntry+2].request
		switch s.copiedBytes += len(result); {
		case resp.IsNull(result):
			marker.setResult(resp.OKReply)
			restore.setResult(resp.OKReply)
		case resp.IsError(result):
			restore.setResult(result)
		case s.copiedBytes > limit:
			restore.setResult(resp.Errorf("ERR not run: the sources that the transaction copies between slots exceed %d bytes", limit))
		default:
			var parsed resp.Request
			parsed.Set(formatRestoreArgs(restore.getKey(), resp.Text(result)))
			restore.frame = parsed.Frame
			transfer.destination.queued.size += len(result)
			r.chargeBytes(len(result))
		}
	}
}

// setResult makes result that of the queued command r, which is then not sent.
func (r *request) setResult(result []byte) {
	r.reply, r.isFinished = append(r.reply[:0], result...), true
}
