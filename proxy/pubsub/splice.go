package pubsub

import (
	"hash/maphash"
	"slices"
	"time"
)

const (
	// maxSkew is the largest time between the two copies of a message at which a splicer pairs them.
	maxSkew = 100 * time.Millisecond
	// spliceWindow is how long a splicer remembers a message.
	spliceWindow = time.Second
	// maxSplicerMessages bounds the messages of a duplicateSet and of each stream in a splicer, and maxSplicerBytes the frames that it keeps.
	maxSplicerMessages = 1 << 18
	maxSplicerBytes    = 8 << 20
	// duplicateTimeout is how long the second copy of a message is expected.
	duplicateTimeout = 2 * time.Second
)

var hashSeed = maphash.MakeSeed()

// receivedMessage is a message in one of a splicer's streams.
type receivedMessage[T comparable] struct {
	hash       uint64
	receivedAt time.Duration
	// topic and frame are set only in the new stream. frame is nil once it has been discarded.
	topic T
	frame []byte
}

// splicer compares the messages from an old node, which are delivered, with those from a new one, which are not.
// Messages have no IDs, so it aligns the streams on an anchor: a message whose content occurs exactly once in each.
// The streams may interleave the messages that were published on different nodes differently.
type splicer[T comparable] struct {
	// The streams have all messages since completeSince.
	oldStream, newStream []receivedMessage[T]
	completeSince        time.Duration
	// frameBytes is the size of the frames in newStream, which are those from firstFrameIndex.
	frameBytes, firstFrameIndex int
}

// splice says how the new stream continues the old one.
type splice[T comparable] struct {
	// onlyOld and onlyNew are the messages that one node has sent and the other is expected to send.
	onlyOld, onlyNew []receivedMessage[T]
}

func newSplicer[T comparable](now time.Duration) splicer[T] { return splicer[T]{completeSince: now} }

// addMessage appends the borrowed frame to the old stream if isOld is set, and otherwise to the new one.
func (s *splicer[T]) addMessage(isOld bool, topic T, frame []byte, now time.Duration) {
	if max(len(s.oldStream), len(s.newStream)) == maxSplicerMessages {
		*s = newSplicer[T](now)
	}
	message := receivedMessage[T]{hash: hashFrame(frame), receivedAt: now}
	if isOld {
		s.oldStream = append(s.oldStream, message)
		return
	}
	message.topic, message.frame = topic, slices.Clone(frame)
	s.newStream, s.frameBytes = append(s.newStream, message), s.frameBytes+len(frame)
	for s.frameBytes > maxSplicerBytes {
		s.discardOldestFrame()
	}
}

// hashFrame omits the type byte, which delivery overwrites.
func hashFrame(frame []byte) uint64 { return maphash.Bytes(hashSeed, frame[1:]) }

func (s *splicer[T]) discardOldestFrame() {
	oldest := &s.newStream[s.firstFrameIndex]
	s.frameBytes -= len(oldest.frame)
	oldest.frame = nil
	s.firstFrameIndex++
}

// removeExpired forgets the messages that are older than spliceWindow.
func (s *splicer[T]) removeExpired(now time.Duration) {
	s.completeSince = max(s.completeSince, now-spliceWindow)
	for len(s.oldStream) > 0 && s.oldStream[0].receivedAt < s.completeSince {
		s.oldStream = s.oldStream[1:]
	}
	for len(s.newStream) > 0 && s.newStream[0].receivedAt < s.completeSince {
		if s.firstFrameIndex == 0 {
			s.discardOldestFrame()
		}
		s.newStream, s.firstFrameIndex = s.newStream[1:], s.firstFrameIndex-1
	}
}

// findSplice returns the splice at the present ends of the streams. isExact is false if the streams do not prove it.
func (s *splicer[T]) findSplice(now time.Duration) (result splice[T], isExact bool) {
	oldIndex, newIndex, found := s.findAnchor(now)
	if !found {
		return result, false
	}
	oldTail, newTail := s.oldStream[oldIndex+1:], s.newStream[newIndex+1:]
	if !haveEqualOrder(oldTail, newTail) && (hasRepeats(oldTail) || hasRepeats(newTail)) {
		return result, false // a repeated message may have crossed the anchor
	}
	onlyOld, isOldSuffix := subtractStream(oldTail, newTail)
	onlyNew, isNewSuffix := subtractStream(newTail, oldTail)
	// A message whose other copy is overdue may have had it before the anchor, or may never get one.
	isOverdue := func(message receivedMessage[T]) bool { return now-message.receivedAt > maxSkew }
	if !isOldSuffix || !isNewSuffix || slices.ContainsFunc(onlyOld, isOverdue) || slices.ContainsFunc(onlyNew, isOverdue) ||
		len(onlyNew) > 0 && onlyNew[0].frame == nil {
		return result, false
	}
	return splice[T]{onlyOld, onlyNew}, true
}

// haveEqualOrder reports whether one of two streams is a prefix of the other.
func haveEqualOrder[T comparable](a, b []receivedMessage[T]) bool {
	length := min(len(a), len(b))
	return slices.EqualFunc(a[:length], b[:length], func(x, y receivedMessage[T]) bool { return x.hash == y.hash })
}

func hasRepeats[T comparable](stream []receivedMessage[T]) bool {
	return len(countHashes(stream)) < len(stream)
}

// findAnchor returns the indexes of the newest anchor that is far enough from both ends of the streams for any
// equal message within maxSkew to be in them.
func (s *splicer[T]) findAnchor(now time.Duration) (oldIndex, newIndex int, found bool) {
	oldIndexes, newIndexes := indexUniqueHashes(s.oldStream), indexUniqueHashes(s.newStream)
	for oldIndex, message := range slices.Backward(s.oldStream) {
		newIndex, isInNew := newIndexes[message.hash]
		if !isInNew || newIndex < 0 || oldIndexes[message.hash] < 0 {
			continue
		}
		first, last := min(message.receivedAt, s.newStream[newIndex].receivedAt), max(message.receivedAt, s.newStream[newIndex].receivedAt)
		if last-first <= maxSkew && first-s.completeSince >= maxSkew && now-last >= 2*maxSkew {
			return oldIndex, newIndex, true
		}
	}
	return 0, 0, false
}

// estimateSplice is findSplice for a switch that cannot wait. Where it is not exact, it loses messages rather than repeat them.
func (s *splicer[T]) estimateSplice(now time.Duration) splice[T] {
	if result, isExact := s.findSplice(now); isExact {
		return result
	}
	oldIndexes, start := indexUniqueHashes(s.oldStream), s.firstFrameIndex
	for index, message := range s.newStream {
		if _, isInOld := oldIndexes[message.hash]; isInOld || message.receivedAt-s.completeSince < maxSkew {
			start = max(start, index+1)
		}
	}
	onlyOld, _ := subtractStream(s.oldStream, s.newStream)
	onlyOld = slices.DeleteFunc(onlyOld, func(message receivedMessage[T]) bool { return now-message.receivedAt > maxSkew })
	return splice[T]{onlyOld, s.newStream[start:]}
}

// indexUniqueHashes maps each hash in stream to its index, or to -1 if it occurs several times.
func indexUniqueHashes[T comparable](stream []receivedMessage[T]) map[uint64]int {
	indexes := make(map[uint64]int, len(stream))
	for index, message := range stream {
		if _, isRepeated := indexes[message.hash]; isRepeated {
			index = -1
		}
		indexes[message.hash] = index
	}
	return indexes
}

// subtractStream returns stream without the first occurrence of each message in other, and whether that is a suffix of stream.
func subtractStream[T comparable](stream, other []receivedMessage[T]) (rest []receivedMessage[T], isSuffix bool) {
	counts := countHashes(other)
	isSuffix = true
	for _, message := range stream {
		if counts[message.hash] == 0 {
			rest = append(rest, message)
		} else {
			counts[message.hash]--
			isSuffix = isSuffix && len(rest) == 0
		}
	}
	return rest, isSuffix
}

func countHashes[T comparable](stream []receivedMessage[T]) map[uint64]int {
	counts := make(map[uint64]int, len(stream))
	for _, message := range stream {
		counts[message.hash]++
	}
	return counts
}

// duplicateSet is a multiset of messages that must not be delivered again. Its zero value is empty.
type duplicateSet struct {
	counts    map[uint64]int
	expiresAt time.Duration
}

// addMessage adds the message with the given hashFrame, unless the set is full. The set is kept until at least expiresAt.
func (d *duplicateSet) addMessage(hash uint64, expiresAt time.Duration) {
	if d.counts == nil {
		d.counts = map[uint64]int{}
	}
	if d.expiresAt = max(d.expiresAt, expiresAt); len(d.counts) < maxSplicerMessages {
		d.counts[hash]++
	}
}

// removeMessage removes one occurrence of frame, and reports whether there was one.
func (d *duplicateSet) removeMessage(frame []byte) (wasPresent bool) {
	if len(d.counts) == 0 {
		return false
	}
	hash := hashFrame(frame)
	wasPresent = d.counts[hash] > 0
	if d.counts[hash]--; d.counts[hash] <= 0 {
		delete(d.counts, hash)
	}
	return wasPresent
}

func (d *duplicateSet) clearIfExpired(now time.Duration) {
	if now >= d.expiresAt {
		d.counts = nil
	}
}
