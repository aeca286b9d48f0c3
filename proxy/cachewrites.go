package proxy

import (
	"bytes"
	"slices"

	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/internal/scripts"
	"github.com/slotwise/slotwise/proxy/tracking/replycache"
	"github.com/slotwise/slotwise/slots"
)

// This file tells the reply cache about writes. Every reply of a node passes through recordWrites before its receiver
// gets it, and counts as a write of any key unless it is known here to be less. So a new command or receiver can lower
// the hit ratio, but cannot leave an entry stale.

// recordWrites records what the commands of the next count replies, which r expects, may have written.
func (conn *backendConn) recordWrites(r receiver, count int) {
	log, mayWrite := conn.worker.cache.GetWriteLog(), true
	switch r := r.(type) {
	case *nodeBatch:
		mayWrite = r.recordWrites(log, count)
	case *request:
		mayWrite = r.recordWrite(log, r.queue.slot, r.frame, r.getKey())
	case *blockedCommand:
		mayWrite = r.request.recordWrite(log, r.request.queue.slot, r.request.frame, r.request.getKey())
	case *multiBlock:
		mayWrite = (r.receivedCount > len(r.steps) || conn.isClosed) && r.recordWrites(log)
	case *handshake, keepaliveReceiver, discardReceiver, barrierReceiver, unwatchReceiver, *keyCheckReceiver:
		mayWrite = false
	case taskReceiver:
		if mayWrite = !replycache.IsOwnReceiver(r.Receiver) && conn.session.purpose != purposeInvalidations; mayWrite {
			log.RecordAnyKey(replycache.Reported)
		}
	default:
		log.RecordAnyKey(replycache.Reported)
	}
	if mayWrite && (conn.isClosed || !conn.worker.routing.IsStable()) {
		log.InvalidateAll()
	}
}

// mayChangeKeys reports whether spec may change a key.
func mayChangeKeys(spec *commands.Command) bool {
	return !spec.Has(commands.ReadOnly|commands.Channels) && (spec.Has(commands.Write) || spec.MayWrite())
}

// getWriteKind classifies frame, a call of spec. namesBitfield is that of the script or function that it runs, if any. A BITFIELD
// whose writes all fail with OVERFLOW FAIL still creates or pads its key, and a node reports no change.
func getWriteKind(spec *commands.Command, frame []byte, namesBitfield bool) replycache.WriteKind {
	if namesBitfield || spec.Name == "bitfield" && hasKeywordArgument(frame, "$4\r\n", "fail") ||
		spec.Class == commands.Script && hasKeywordArgument(frame, "$8\r\n", "bitfield") {
		return replycache.Unreported
	}
	return replycache.Reported
}

// hasKeywordArgument reports whether frame may have the argument keyword, whose bulk header is header.
func hasKeywordArgument(frame []byte, header, keyword string) bool {
	for isFound := true; isFound; {
		if _, frame, isFound = bytes.Cut(frame, []byte(header)); len(frame) > len(keyword) && resp.IsKeyword(frame[:len(keyword)], keyword) {
			return true
		}
	}
	return false
}

// recordKeyedWrite records frame, a write by spec in slot that is no call. key is its first key, or empty if that is unknown.
func recordKeyedWrite(log *replycache.WriteLog, spec *commands.Command, slot slots.Slot, frame, key []byte) {
	kind := getWriteKind(spec, frame, false)
	switch {
	case spec.Class >= commands.AnyNode || spec.Has(commands.Module|commands.HiddenKeys|commands.PartialKeys) || slot >= slots.Count:
		log.RecordAnyKey(kind)
	case spec.SingleKey() > 0 && len(key) > 0 && spec.Name != "move": // a MOVE can be sent with two stored names
		log.RecordKey(key, kind)
	default:
		log.RecordSlot(slot, kind)
	}
}

// recordCall records a call in slot. script is nil for a function or an unknown script.
func recordCall(log *replycache.WriteLog, script *scripts.Script, slot slots.Slot, kind replycache.WriteKind) {
	if script != nil && script.UsesOnlyKeys && slot < slots.Count {
		log.RecordSlot(slot, kind)
	} else {
		log.RecordAnyKey(kind)
	}
}

// recordWrites records the writes among the next count commands, and reports whether there are any.
func (nb *nodeBatch) recordWrites(log *replycache.WriteLog, count int) (mayWrite bool) {
	entries := nb.entries[:nb.repliedCount+count]
	if !slices.ContainsFunc(entries[nb.repliedCount:], func(e batchEntry) bool { return !e.command.Has(commands.ReadOnly) }) {
		return false
	}
	for frames, i := nb.frames, 0; i < len(entries); frames, i = frames[entries[i].frameSize:], i+1 {
		switch e, frame := &entries[i], frames[:entries[i].frameSize]; {
		case i < nb.repliedCount || !mayChangeKeys(e.command):
			continue
		case !e.isCall():
			recordKeyedWrite(log, e.command, e.slot, frame, findLeadingKey(e.command, frame))
		case nb.batch != nil:
			script := nb.batch.getScript(*e)
			recordCall(log, script, e.slot, getWriteKind(e.command, frame, script.NamesBitfield))
		default:
			nb.requests[i-len(nb.entries)+len(nb.requests)].recordWrite(log, e.slot, frame, nil)
		}
		mayWrite = true
	}
	return mayWrite
}

// findLeadingKey returns the only key of frame, a call of spec, if it is short and directly follows the name, or else nil.
func findLeadingKey(spec *commands.Command, frame []byte) (key []byte) {
	if spec.SingleKey() == 1 {
		nameHeader := bytes.IndexByte(frame, '$')
		if _, nameEnd := resp.ParseShortArguments(frame, nameHeader, 1); nameEnd > 0 {
			key, _ = resp.ParseShortArguments(frame, nameEnd, 1)
		}
	}
	return key
}

// recordWrites records the writes of the block's commands, and reports whether there are any.
func (b *multiBlock) recordWrites(log *replycache.WriteLog) (mayWrite bool) {
	r := b.request
	if r.transaction == nil {
		return r.recordWrite(log, r.queue.slot, r.frame, nil)
	}
	queued := &r.transaction.queued
	for _, entry := range queued.entries { // entries with different keys can share a request
		if !entry.request.isFinished && entry.request.recordWrite(log, r.queue.slot, queued.getFrame(entry), nil) {
			mayWrite = true
		}
	}
	return mayWrite
}

// recordWrite records the request, which has been sent for slot, and reports whether it may be a write. frame and key are as for
// recordKeyedWrite.
func (r *request) recordWrite(log *replycache.WriteLog, slot slots.Slot, frame, key []byte) (mayWrite bool) {
	switch script := r.script.Script; {
	case r.command == nil:
		log.RecordAnyKey(replycache.Reported)
	case !mayChangeKeys(r.command):
		return false
	case r.command.Class != commands.Script:
		recordKeyedWrite(log, r.command, slot, frame, key)
	case script != nil:
		recordCall(log, script, slot, getWriteKind(r.command, frame, script.NamesBitfield))
	default:
		recordCall(log, nil, slot, getWriteKind(r.command, frame, r.script.libraryNamesBitfield))
	}
	return true
}
