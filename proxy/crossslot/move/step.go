package move

import (
	"strconv"
	"time"

	"github.com/slotwise/slotwise/internal/recordstore"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/internal/temporarykeys"
	"github.com/slotwise/slotwise/slots"
)

const (
	// stepWindow is the time that Reserve, Prepare and Take are given to reach their nodes. Recovery cannot start earlier.
	stepWindow = 1500 * time.Millisecond
	// deliveryMargin is added to the destination's deadline, so that the Deliver after a slow Take still precedes recovery.
	deliveryMargin = 400 * time.Millisecond
	// maxSmallValue is the size of the largest value that may delay the other users of a shared connection.
	maxSmallValue = 64 << 10
	// maxBulkLength is the servers' default proto-max-bulk-len.
	maxBulkLength = 512 << 20
	// transferRate, in bytes per millisecond, is a low estimate for serializing, sending and restoring a value.
	transferRate = 20 << 10
)

// step is an EVAL in the slot of key.
type step struct {
	key []byte
	// args follow the command's name.
	args [][]byte
}

func (s step) encode() []byte {
	return resp.AppendArgs(nil, append([][]byte{[]byte("EVAL")}, s.args...))
}

func newStep(script string, e *endpoint, temporaryKey []byte, extraArgs ...[]byte) step {
	indexKey := temporarykeys.FormatIndexKey(slots.Of(e.Key))
	return step{key: e.Key, args: append([][]byte{
		[]byte(script), []byte("4"), e.Key, temporaryKey, indexKey, []byte(string(indexKey) + recordstore.GuardSuffix),
		formatInt(int64(e.Database)), formatInt(e.Deadline), []byte(e.Side),
	}, extraArgs...)}
}

func formatInt(n int64) []byte { return strconv.AppendInt(nil, n, 10) }

func (r *record) newSourceStep(script string, extraArgs ...[]byte) step {
	return newStep(script, &r.Source, r.formatIntentKey(), extraArgs...)
}

func (r *record) newDestinationStep(script string, extraArgs ...[]byte) step {
	return newStep(script, &r.Destination, r.formatTicketKey(), extraArgs...)
}

func (r *record) getScripts() *kindScripts { return scriptsByKind[r.Kind] }

// getCondition returns ifAbsent if the move keeps its destination, and otherwise fallback.
func (r *record) getCondition(fallback condition) []byte {
	if r.KeepsDestination {
		return []byte(ifAbsent)
	}
	return []byte(fallback)
}

func (r *record) newPrepareStep(indexKey string) step {
	return r.newDestinationStep(r.getScripts().prepare, r.getCondition(unconditional), []byte(indexKey))
}

// newValueStep returns Take or Read, by script, for a value of at most maxSize bytes. member is that of a setMember's Take.
func (r *record) newValueStep(script string, maxSize int, member ...[]byte) step {
	var sizing []byte
	if maxSize <= maxSmallValue {
		sizing = []byte("estimate")
	}
	return r.newSourceStep(script, append([][]byte{formatInt(int64(maxSize)), sizing}, member...)...)
}

// newDeliverStep returns Deliver for the value in the result of Take or Read. overwrite is the condition of a RENAME.
func (r *record) newDeliverStep(taken stepResult, overwrite condition) step {
	return r.newDestinationStep(r.getScripts().deliver, r.getCondition(overwrite), taken.getText(), formatInt(resp.Int(taken.details[1])))
}

// newExtendStep returns a step that postpones recovery while a value of size bytes is transferred.
func (r *record) newExtendStep(size int64) step {
	return r.newDestinationStep(claimScript, formatInt(stepWindow.Milliseconds()+size/transferRate), []byte("force"))
}

// stepResult is the parsed reply to a step. Either status or failure, an error reply, is set.
type stepResult struct {
	status  status
	failure []byte
	// nodeTime is in Unix milliseconds.
	nodeTime int64
	details  [][]byte
}

func parseStepResult(reply []byte) stepResult {
	if resp.IsError(reply) {
		return stepResult{failure: reply}
	}
	elements := resp.Elements(reply)
	if len(elements) < 2 {
		return stepResult{failure: resp.Errorf("ERR unexpected reply to a step of a cross-slot move: %.40q", reply)}
	}
	return stepResult{status: status(resp.Text(elements[0])), nodeTime: resp.Int(elements[1]), details: elements[2:]}
}

// getText returns the value of Take or Read, or the command of statusDenied.
func (r stepResult) getText() []byte { return resp.Text(r.details[0]) }

// getSize returns the size of statusLarge.
func (r stepResult) getSize() int64 { return resp.Int(r.details[0]) }
