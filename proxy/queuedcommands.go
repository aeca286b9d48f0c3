package proxy

import (
	"math"
	"slices"

	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/scripts"
	"github.com/slotwise/slotwise/proxy/scriptcall"
	"github.com/slotwise/slotwise/slots"
)

const (
	// minSharingCount is the number of queued commands from which a transaction's small commands share requests.
	minSharingCount = 32
	// frameChunkSize is the capacity of each buffer in queuedCommands.frameChunks.
	frameChunkSize = 64 << 10
	// entryOverhead is the memory of a queuedEntry and of its step in a multiBlock.
	entryOverhead = 32
	// maxRememberedLoads bounds queuedCommands.loadedCodes.
	maxRememberedLoads = 128
)

// queuedCommands stores the commands of a transaction. A request is many times larger than a typical command,
// so in a long transaction the commands that differ only in their arguments share one.
type queuedCommands struct {
	// requests has each request in the order of first use, and only once unless it is borrowed. Those whose results the proxy
	// supplies are finished.
	requests []*request
	// entries has each command.
	entries []queuedEntry
	// frameChunks has the frames of the entries that share a request, in order.
	frameChunks [][]byte
	shared      map[requestShape]*request
	// loadedCodes has the scripts that the latest calls load, with no EVAL after them that could evict one.
	loadedCodes []loadedCode
	// size is the memory of the commands, in bytes, including the script bodies that are sent with them.
	size    int
	hasCall bool
}

// loadedCode is a script that a call loads on the node of its slot.
type loadedCode struct {
	code *scripts.Variant
	slot slots.Slot
}

// queuedEntry is one command of a transaction.
type queuedEntry struct {
	request *request
	// frameSize is 0 if the command's frame is that of request. keyIndex is that of its first key, or 0.
	frameSize, keyIndex uint16
	// chunkIndex and chunkOffset are the position of the frame in frameChunks.
	chunkIndex, chunkOffset uint16
}

// requestShape is all that the commands that share a request have in common.
type requestShape struct {
	command *commands.Command
	session *session
	// call has no offsets in it, and target is the SHA or function name of a call without a script.
	call           scriptCall
	target, result string
	// slot is set for calls and collection scans, whose requests have state that depends on their node.
	slot       slots.Slot
	coversSlot bool
}

// appendCommand takes over r, whose location is where. r must not be used afterwards.
func (q *queuedCommands) appendCommand(r *request, where *location) {
	r.chargeBytes(-r.chargedBytes)
	q.planScriptLoad(r, where.slot)
	q.size += r.getQueuedSize()
	if r.script.IsCall() && !q.hasCall {
		q.hasCall, q.shared = true, nil // so that requests shows which commands follow a call
	}
	if len(q.entries) >= minSharingCount && len(r.frame) <= maxFastPathFrame && len(q.frameChunks) <= math.MaxUint16 {
		if shared := q.findSharedRequest(r, where.slot); shared != r {
			chunkIndex, chunkOffset := q.storeFrame(r.frame)
			q.entries = append(q.entries, queuedEntry{shared, uint16(len(r.frame)), uint16(where.keyIndex), chunkIndex, chunkOffset})
			r.releaseToPool()
			return
		}
	}
	q.appendUnshared(r)
}

// appendUnshared takes over r as the request of exactly one entry. The caller adds r.getQueuedSize to size.
func (q *queuedCommands) appendUnshared(r *request) {
	q.requests, q.entries, q.size = append(q.requests, r), append(q.entries, queuedEntry{request: r}), q.size+requestOverhead
}

// borrowEntry appends an entry of another queuedCommands with the same frameChunks, whose expanded request is r. That one keeps
// owning the requests, so releaseRequests must not be called.
func (q *queuedCommands) borrowEntry(entry queuedEntry, r *request) {
	if q.entries, q.size = append(q.entries, entry), q.size+r.getQueuedSize(); len(q.requests) == 0 || q.requests[len(q.requests)-1] != entry.request {
		q.requests = append(q.requests, entry.request)
	}
}

// getQueuedSize returns the memory of a queued command, including the script body that is sent with it.
func (r *request) getQueuedSize() int {
	if call := &r.script; call.IsCall() && call.Script != nil && !call.isLoadedEarlier {
		return len(r.frame) + entryOverhead + len(call.GetCode().Body)
	}
	return len(r.frame) + entryOverhead
}

// planScriptLoad sets isLoadedEarlier if r is a call, which runs in slot.
func (q *queuedCommands) planScriptLoad(r *request, slot slots.Slot) {
	call := &r.script
	if !call.IsCall() || call.Script == nil {
		return
	}
	loaded := loadedCode{call.GetCode(), slot}
	switch call.isLoadedEarlier = call.BySHA && slices.Contains(q.loadedCodes, loaded); {
	case call.isLoadedEarlier:
	case !call.BySHA || len(q.loadedCodes) == maxRememberedLoads:
		q.loadedCodes = q.loadedCodes[:0]
	default:
		q.loadedCodes = append(q.loadedCodes, loaded)
	}
}

// findSharedRequest returns the first request that it was given with the shape of r, which runs in slot.
func (q *queuedCommands) findSharedRequest(r *request, slot slots.Slot) *request {
	shape := requestShape{command: r.command, session: r.session, call: r.script, result: string(r.reply), coversSlot: r.coversSlot}
	if r.script.IsCall() || r.isCollectionScan() {
		shape.slot = slot
	}
	if shape.call.Call = r.script.WithoutOffsets(); r.script.IsCall() && r.script.Script == nil {
		shape.target = string(r.getCallTarget())
	}
	if q.shared == nil {
		q.shared = map[requestShape]*request{}
	}
	if q.shared[shape] == nil {
		q.shared[shape] = r
	}
	return q.shared[shape]
}

func (q *queuedCommands) storeFrame(frame []byte) (chunkIndex, chunkOffset uint16) {
	if len(q.frameChunks) == 0 || len(q.frameChunks[len(q.frameChunks)-1])+len(frame) > frameChunkSize {
		q.frameChunks = append(q.frameChunks, make([]byte, 0, frameChunkSize))
	}
	last := &q.frameChunks[len(q.frameChunks)-1]
	*last = append(*last, frame...)
	return uint16(len(q.frameChunks) - 1), uint16(len(*last) - len(frame))
}

func (q *queuedCommands) getFrame(entry queuedEntry) []byte {
	if entry.frameSize == 0 {
		return entry.request.frame
	}
	return q.frameChunks[entry.chunkIndex][entry.chunkOffset:][:entry.frameSize]
}

// iterateCommands is an iter.Seq2 of each command's entry in requests, and of a request that has the command's own
// frame. The latter is valid until the next step.
func (q *queuedCommands) iterateCommands(yield func(stored, expanded *request) bool) {
	var buffer *request
	for _, entry := range q.entries {
		expanded := entry.request
		if entry.frameSize > 0 {
			if buffer == nil {
				buffer = new(request)
			}
			expanded = entry.expandInto(buffer, q.getFrame(entry))
		}
		if !yield(entry.request, expanded) {
			return
		}
	}
}

// expandInto makes r a copy of the entry's shared request with the given frame, and returns r.
func (e queuedEntry) expandInto(r *request, frame []byte) *request {
	*r = *e.request
	parsed := &r.client.worker.reparsed
	parsed.Index(frame)
	r.frame, r.key = frame, findArgumentSpan(parsed, int(e.keyIndex))
	if r.script.Kind != scriptcall.NotCall {
		r.script.SetOffsets(parsed)
	}
	return r
}

func (q *queuedCommands) releaseRequests() {
	for _, r := range q.requests {
		r.releaseToPool()
	}
	*q = queuedCommands{}
}
