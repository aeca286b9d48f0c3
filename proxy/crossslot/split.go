// Package crossslot has what all commands over several slots share: the Executor on which its subpackages serve them,
// and the error that refuses them. It also divides a command of class Split, such as MGET, by slot, and joins the replies.
package crossslot

import (
	"fmt"
	"slices"

	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/slots"
)

// Part is the command for the keys in one slot.
type Part struct {
	Slot     slots.Slot
	KeyCount int
	// KeyStart and KeyEnd are the position of the first key in the part's frame.
	KeyStart, KeyEnd int
}

// Splitter has the buffers for one command at a time. Its zero value is ready.
type Splitter struct {
	// partPositions has one more than the index of each slot's part, during Split. It is otherwise zero.
	partPositions [slots.Count]uint16
	parts         []Part
	values        []partValues
}

// partValues are the elements of a part's array reply that Join has not used yet.
type partValues struct {
	frames []byte
	count  int
}

// ReleaseBuffers frees the memory that a command with many keys has left.
func (s *Splitter) ReleaseBuffers() { s.parts, s.values = nil, nil }

// Split divides parsed, whose keys are at keyIndexes, by slot. It calls getFrame with the index of a
// part, first for each in ascending order, and appends the part's command to the result. The parts are
// valid until the next call. It appends the index of each key's part to order, which Join needs.
// Every part ends with the shared arguments: those after the last key's own, such as the path of JSON.MGET.
func (s *Splitter) Split(parsed *resp.Request, keyIndexes []int, order []uint16, getFrame func(index int) *[]byte) ([]Part, []uint16) {
	s.parts = s.parts[:0]
	for _, index := range keyIndexes {
		slot := slots.Of(parsed.Args[index])
		if s.partPositions[slot] == 0 {
			s.parts = append(s.parts, Part{Slot: slot})
			s.partPositions[slot] = uint16(len(s.parts))
		}
		s.parts[s.partPositions[slot]-1].KeyCount++
		order = append(order, s.partPositions[slot]-1)
	}
	argumentsPerKey := keyIndexes[1] - keyIndexes[0]
	sharedCount, sharedBytes := getSharedArguments(parsed, keyIndexes)
	for i, part := range s.parts {
		s.partPositions[part.Slot] = 0
		frame := getFrame(i)
		*frame = resp.AppendBulk(resp.AppendHeader(*frame, '*', 1+part.KeyCount*argumentsPerKey+sharedCount), parsed.Args[0])
	}
	for i, index := range keyIndexes {
		part, frame, start := &s.parts[order[i]], getFrame(int(order[i])), parsed.End(index-1)
		if part.KeyEnd == 0 {
			part.KeyStart = len(*frame) + parsed.Offset(index) - start
			part.KeyEnd = part.KeyStart + len(parsed.Args[index])
		}
		*frame = append(*frame, parsed.Frame[start:parsed.End(index+argumentsPerKey-1)]...)
	}
	if sharedCount > 0 {
		for i := range s.parts {
			frame := getFrame(i)
			*frame = append(*frame, sharedBytes...)
		}
	}
	return s.parts, order
}

// getSharedArguments returns the count and the encoding of the arguments that every part of parsed ends with.
func getSharedArguments(parsed *resp.Request, keyIndexes []int) (count int, encoded []byte) {
	first := keyIndexes[len(keyIndexes)-1] + keyIndexes[1] - keyIndexes[0]
	return len(parsed.Args) - first, parsed.Frame[parsed.End(first-1):parsed.End(len(parsed.Args)-1)]
}

// maxSharedBytes bounds the total size of the copies of one command's shared arguments.
const maxSharedBytes = 16 << 20

// CheckSize returns an error text if the parts of parsed could hold over maxSharedBytes of shared arguments, or "".
func CheckSize(parsed *resp.Request, keyIndexes []int) (errorText string) {
	_, shared := getSharedArguments(parsed, keyIndexes)
	if len(shared)*min(len(keyIndexes), slots.Count) <= maxSharedBytes {
		return ""
	}
	return fmt.Sprintf("ERR not run: splitting the command by slot would copy its last %d bytes for each of %d keys, "+
		"which exceeds %d MiB; send fewer keys in one command", len(shared), len(keyIndexes), maxSharedBytes>>20)
}

// Join appends the reply to a split command to out. getReply returns the reply to each of its
// partCount parts, and order is the result of Split. isWrite says that the command changes data.
func (s *Splitter) Join(out []byte, isWrite bool, order []uint16, partCount int, getReply func(index int) []byte) []byte {
	var (
		lastError        []byte
		errorCount, size int
		sum              int64
	)
	s.values = s.values[:0]
	for i := range partCount {
		switch reply := getReply(i); reply[0] {
		case '-':
			lastError, errorCount = reply, errorCount+1
		case ':':
			sum += resp.Int(reply)
		case '*':
			count, frames := resp.Contents(reply)
			s.values, size = append(s.values, partValues{frames, count}), size+len(reply)
		}
	}
	defer clear(s.values)
	switch first := getReply(0); {
	case errorCount > 0 && errorCount < partCount && isWrite:
		return append(out, FormatPartialWrite(lastError)...)
	case errorCount > 0:
		return append(out, lastError...)
	case first[0] == ':':
		return resp.AppendHeader(out, ':', int(sum))
	case len(s.values) < partCount:
		return append(out, first...)
	}
	out = resp.AppendHeader(slices.Grow(out, size), '*', len(order))
	for _, index := range order {
		values := &s.values[index]
		value := values.frames
		if values.count--; values.count > 0 {
			value, values.frames = resp.Cut(value)
		}
		out = append(out, value...)
	}
	return out
}

// FormatPartialWrite returns the reply to a write that got failure in one slot, but has run in others.
func FormatPartialWrite(failure []byte) []byte {
	return resp.Errorf("%s (the command was applied to its keys in other slots)", resp.Text(failure))
}
