package proxy

import (
	"bytes"
	"slices"
	"time"

	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/internal/scripts"
	"github.com/slotwise/slotwise/proxy/keymap"
	"github.com/slotwise/slotwise/proxy/scriptcall"
	"github.com/slotwise/slotwise/proxy/tracking/replycache"
	"github.com/slotwise/slotwise/slots"
)

const (
	// maxFastPathFrame bounds a command or reply in a fast path batch.
	maxFastPathFrame = 4 << 10
	// maxBatchScripts bounds the number of different scripts that one batch calls.
	maxBatchScripts = 32
)

// fastPathBatch is a compact form of the commands that arrived in one read, for when slot queues would
// have nothing to decide: each has one key, the topology is stable, no list push follows a write, and calls
// share slots only with each other. It has a nodeBatch for each node, because a request and a slot
// queue for each command would cost more than all the rest of forwarding it.
//
// A batch may call scripts by SHA. A simple script is sent unchanged, and any other in its wrapped
// form with a guard key. Calls that share a slot are sent as EVAL, which cannot miss (fastpathcalls.go).
//
// A batch covers only the first attempt. On an error, a large reply, a lost connection or another kind
// of command, all of the client's batches are converted to the requests that they stand for.
type fastPathBatch struct {
	client      *client
	session     *session
	next        *fastPathBatch
	nodeBatches []*nodeBatch
	// order has the node batch of each command, in the client's order.
	order []*nodeBatch
	// scripts are those that the commands call, each once.
	scripts []*scripts.Script
	// writtenCount commands have had their replies written, and inFlightCount await a node's.
	writtenCount, inFlightCount int
	// generation is the value of routing.Table.Generation when the connections were chosen.
	generation uint64
	arrivedAt  time.Duration
	// isMGET: the commands are the parts of one MGET.
	// isIsolated: isolateBatch has chosen connections that the client's next batch might not get.
	isSent, isMGET, isIsolated bool
	// hasPendingWrite: this batch or an earlier pending one has a write that a list push must follow.
	hasPendingWrite bool
}

// tryFastPath adds command to the client's open batch, and reports whether it could.
func (c *client) tryFastPath(command parsedCommand) bool {
	if index := command.spec.SingleKey(); index > 0 {
		isReplyRewritten := command.spec.Has(commands.Module) && keymap.HasKeysInReply(command.spec)
		return command.spec.Class == commands.Keyed && !command.spec.Has(commands.Channels) && !isReplyRewritten && c.addToBatch(command, index, nil)
	}
	script := c.getFastPathScript(command)
	return script != nil && c.addToBatch(command, scriptcall.FirstKeyIndex, script)
}

// mayUseFastPath reports whether the state of the client and the cluster allows the command in frame into a batch.
func (c *client) mayUseFastPath(frame []byte) bool {
	return c.replies.head == nil && len(frame) <= maxFastPathFrame && c.worker.routing.IsStable() &&
		c.attributes.AreRepliesEnabled() && !c.worker.proxy.ReplicaReads && c.dropped == nil && !c.isTracked()
}

// addToBatch is tryFastPath for a command whose only key is at keyIndex, and which calls script unless that is nil.
func (c *client) addToBatch(command parsedCommand, keyIndex int, script *scripts.Script) bool {
	b, spec := c.replies.lastBatch, command.spec
	if !c.mayUseFastPath(command.Frame) || b != nil && (!b.mayPrecede(script) || b.hasPendingWrite && spec.Notification != commands.NoNotification) {
		return false
	}
	isNew := b == nil || b.isSent
	if isNew {
		b = c.newBatch()
	}
	entry := batchEntry{command: spec, slot: slots.Of(command.Args[keyIndex])}
	if script != nil {
		entry.scriptIndex = b.addScript(script)
	}
	if !b.addCommand(entry, command.Frame) {
		if isNew {
			b.releaseToPool()
		}
		return false
	}
	if isNew {
		c.replies.appendBatch(b)
	}
	b.hasPendingWrite = b.hasPendingWrite || spec.Notification == commands.NoNotification && !spec.Has(commands.ReadOnly)
	c.replies.pendingCount++
	return true
}

// addRepeatsToBatch follows the dispatch of previous. If that joined a batch, so do the commands at the
// start of data that equal it up to their key, with only the checks that depend on their arguments. It returns the rest of data.
func (c *client) addRepeatsToBatch(previous *resp.Request, data []byte) (rest []byte) {
	w, b := c.worker, c.replies.lastBatch
	if len(data) == 0 || b == nil || b.isSent || b.generation != w.routing.Generation {
		return data
	}
	entries := b.order[len(b.order)-1].entries
	entry := entries[len(entries)-1]
	spec, keyIndex, script := entry.command, entry.getKeyIndex(), b.getScript(entry)
	prefix, sizeLimit := previous.Frame[:previous.End(keyIndex-1)], int(min(w.proxy.Limits.MaxBulk, maxFastPathFrame))
	dependsOnArguments := script != nil && (script.KeyProgram.HasCertainKeys() || script.HasVariants())
	needsKeyMapping, usesCache := c.needsKeyMapping(), w.cache != nil && c.mayUseCache(spec, len(previous.Args))
	checksDigest := mayHaveDigest(spec, len(previous.Args)) && w.supportsDigests()
	var cacheReader replycache.Reader
	if usesCache {
		cacheReader = c.newCacheReader(spec)
	}
	for ; c.replies.getUsedUnits() < c.replies.window && bytes.HasPrefix(data, prefix); c.replies.pendingCount++ {
		key, size := resp.ParseShortArguments(data[:min(len(data), sizeLimit)], len(prefix), len(previous.Args)-keyIndex)
		if size == 0 || keymap.IsReservedName(key) || checksDigest && w.isInvalidDigestFrame(data[:size]) {
			break
		}
		frame, isCacheMiss := data[:size], usesCache && w.cache.MatchesKey(key)
		if needsKeyMapping {
			frame, key = w.keyMapper.MapRepeat(frame, len(prefix), key, c.attributes.GetDatabase())
		}
		entry.slot = slots.Of(key)
		if len(frame) == 0 || len(frame) > sizeLimit || dependsOnArguments && !w.mayRepeatCall(script, data[:size], entry.slot) || !b.addCommand(entry, frame) {
			break
		}
		if data = data[size:]; isCacheMiss {
			cacheReader.RecordMiss(frame)
		}
	}
	return data
}

// mayPrecede reports whether the client's next command, which calls script unless that is nil, may join this
// batch or start one behind it. Calls must be in a client's only batch, so that sendOpenBatch sees all
// commands that share their slots.
func (b *fastPathBatch) mayPrecede(script *scripts.Script) bool {
	switch {
	case b.generation != b.client.worker.routing.Generation || b.isIsolated:
		return false
	case script == nil:
		return !b.isSent || len(b.scripts) == 0
	}
	return b == b.client.replies.firstBatch && !b.isSent && len(b.scripts) < maxBatchScripts
}

func (c *client) newBatch() *fastPathBatch {
	b := c.worker.fastPathBatches.Get()
	b.client, b.session, b.generation, b.arrivedAt = c, c.session, c.worker.routing.Generation, c.worker.now
	return b
}

// addCommand copies frame to the node batch for the owner of e.slot. It returns false if that node has no ready connection.
func (b *fastPathBatch) addCommand(e batchEntry, frame []byte) bool {
	nb := b.getNodeBatch(e.slot)
	if nb != nil {
		nb.frames = append(nb.frames, frame...)
		b.addEntry(nb, e, len(frame))
	}
	return nb != nil
}

// getNodeBatch returns the unsent batch's nodeBatch for slot's owner, or nil if that node has no ready connection.
func (b *fastPathBatch) getNodeBatch(slot slots.Slot) *nodeBatch {
	w := b.client.worker
	if nb := w.latestNodeBatches[w.routing.GetOwnerIndex(slot)]; nb != nil && nb.batch == b {
		return nb
	}
	return b.openNodeBatch(w.routing.GetOwner(slot))
}

// addEntry records the last frameSize bytes of nb.frames as the batch's next command.
func (b *fastPathBatch) addEntry(nb *nodeBatch, e batchEntry, frameSize int) {
	e.frameSize = uint16(frameSize)
	nb.entries = append(nb.entries, e)
	b.order = append(b.order, nb)
}

// sendOpenBatch queues the client's unsent batch, if there is one, on its connections, or converts it if it cannot be sent in order.
func (c *client) sendOpenBatch() {
	b := c.replies.lastBatch
	if b == nil || b.isSent {
		return
	}
	hasSharedSlot := len(b.scripts) > 0 && b.markSharedSlots()
	if c.isCancelled() || b.generation != c.worker.routing.Generation || hasSharedSlot && !b.maySendBodies() || !b.isolateBatch() {
		c.convertToRequests()
		return
	}
	b.isSent, b.inFlightCount = true, len(b.order)
	needsEncoding := hasSharedSlot || slices.ContainsFunc(b.scripts, func(script *scripts.Script) bool { return !script.Simple })
	for _, nb := range b.nodeBatches {
		frames := nb.frames
		if needsEncoding {
			frames = nb.encodeCalls()
		}
		nb.conn.socket.Write(frames)
		nb.conn.expectReplies(nb, len(nb.entries))
	}
}

// markSharedSlots marks the entries whose slot another one has too as sharesSlot, and reports whether there are any.
func (b *fastPathBatch) markSharedSlots() (found bool) {
	seen, repeated := &b.client.worker.seenSlots, &b.client.worker.repeatedSlots
	for _, nb := range b.nodeBatches {
		for _, e := range nb.entries {
			word, bit := e.slot/64, uint64(1)<<(e.slot%64)
			repeated[word] |= seen[word] & bit
			seen[word] |= bit
		}
		for i := range nb.entries {
			if e := &nb.entries[i]; repeated[e.slot/64]&(1<<(e.slot%64)) != 0 {
				e.sharing, found = sharesSlot, true
			}
		}
		for _, e := range nb.entries {
			seen[e.slot/64], repeated[e.slot/64] = 0, 0
		}
	}
	return found
}

// writeReplies writes the replies of the client's first batch up to the first that is missing, and reports whether all have been written.
func (b *fastPathBatch) writeReplies() (isComplete bool) {
	if b.isMGET {
		return b.writeMGETReply()
	}
	c, out, previousCount := b.client, b.client.worker.scratch[:0], b.writtenCount
	for _, nb := range b.order[previousCount:] {
		if nb.takenCount == nb.repliedCount {
			break
		}
		out = append(out, nb.takeReply()...)
		if b.writtenCount++; len(out) >= flushSize {
			c.socket.Write(out)
			out = out[:0]
		}
	}
	if c.worker.scratch = out; b.writtenCount > previousCount {
		c.writeReplies(out, b.writtenCount-previousCount)
	}
	return b.writtenCount == len(b.order)
}

// releaseToPool ends the batch. A node batch that awaits replies for converted requests outlives it.
func (b *fastPathBatch) releaseToPool() {
	w := b.client.worker
	for _, nb := range b.nodeBatches {
		if nb.batch = nil; w.latestNodeBatches[nb.conn.node.Index] == nb {
			w.latestNodeBatches[nb.conn.node.Index] = nil
		}
		if len(nb.requests) == 0 {
			nb.releaseToPool()
		} else {
			nb.replies = nil // the requests have copies, and only those count against the client
		}
	}
	clear(b.scripts)
	*b = fastPathBatch{nodeBatches: b.nodeBatches[:0], order: b.order[:0], scripts: b.scripts[:0]}
	w.fastPathBatches.Put(b)
}
