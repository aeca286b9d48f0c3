package task

import "github.com/slotwise/slotwise/internal/resp"

// Merging replies takes about mergeFactor times their size, plus elementOverhead for each element.
const mergeFactor, elementOverhead = 3, 160

// minCountedReply is the size from which a reply counts against the memory of the task's client.
const minCountedReply = 16 << 10

// heldReplies counts the large replies that a task has received since it last had no exchange in flight.
type heldReplies struct {
	exchangeCount, size, mergeCost int
	// isCumulative: the count is never reset.
	isCumulative bool
}

// KeepReplies declares that the task holds all replies until it ends, instead of only those to its latest commands.
func (t *Task) KeepReplies() { t.held.isCumulative = true }

func (t *Task) beginExchange() {
	if t.held.exchangeCount++; t.held.exchangeCount == 1 && !t.held.isCumulative && t.held.size > 0 {
		t.Client.ChargeTaskReplies(-t.held.size, 0)
		t.held.size, t.held.mergeCost = 0, 0
	}
}

// admitReply returns reply, or an error reply if the task's client may not hold it too and mustDeliver is not set.
func (t *Task) admitReply(reply []byte, mustDeliver bool) []byte {
	if len(reply) < minCountedReply || t.Client == nil || t.isDone {
		return reply
	}
	cost := mergeFactor * len(reply)
	if reply[0] == '*' || reply[0] == '~' {
		count, _ := resp.Contents(reply)
		cost += count * elementOverhead
	}
	if mustDeliver {
		t.Client.ChargeTaskReplies(len(reply), 0)
	} else if !t.Client.ChargeTaskReplies(len(reply), t.held.mergeCost+cost) {
		return resp.Error("ERR the nodes' replies to this command do not fit into the proxy's --max-memory; request less at a time, for example with SCAN")
	}
	t.held.size, t.held.mergeCost = t.held.size+len(reply), t.held.mergeCost+cost
	return reply
}
