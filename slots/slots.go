// Package slots maps keys to the hash slots of a Redis or Valkey Cluster. It is pure: nothing in it does I/O.
package slots

import (
	"bytes"
	"strconv"
	"strings"
	"sync"
)

// Count is the number of hash slots in a cluster.
const Count = 16384

// Slot is a hash slot, from 0 to Count-1.
type Slot uint16

// Of returns the slot of key, as CLUSTER KEYSLOT does.
func Of(key []byte) Slot {
	crc, complete := computeCRC16(key, true)
	if !complete {
		if tag, ok := Tag(key); ok {
			key = tag
		}
		crc, _ = computeCRC16(key, false)
	}
	return Slot(crc % Count)
}

// Tag returns the hash tag of key: the text between its first "{" and the next "}". A key without such a part, or with
// an empty one, has no tag.
func Tag(key []byte) (tag []byte, ok bool) {
	open := bytes.IndexByte(key, '{')
	if open < 0 {
		return nil, false
	}
	rest := key[open+1:]
	end := bytes.IndexByte(rest, '}')
	if end <= 0 {
		return nil, false
	}
	return rest[:end], true
}

// TagFor returns a short alphanumeric hash tag, without braces, whose slot is s.
func TagFor(s Slot) string {
	return strings.TrimRight(getTagTable()[int(s)*maxTagLength:][:maxTagLength], "\x00")
}

// maxTagLength bounds the results of TagFor.
const maxTagLength = 4

// getTagTable returns each slot's tag, padded with zero bytes to maxTagLength, so that a lookup reads one cache line.
var getTagTable = sync.OnceValue(func() string {
	table := make([]byte, Count*maxTagLength)
	var tag []byte
	for n, missing := int64(0), Count; missing > 0; n++ {
		tag = strconv.AppendInt(tag[:0], n, 36)
		if entry := table[int(Of(tag))*maxTagLength:][:maxTagLength]; entry[0] == 0 {
			copy(entry, tag)
			missing--
		}
	}
	return string(table)
})
