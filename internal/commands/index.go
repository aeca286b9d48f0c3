package commands

import (
	"bytes"
	"encoding/binary"
	"math/bits"
)

// nameIndex finds commands by name, ignoring ASCII case. It is an open-addressed hash table, at most a quarter full,
// whose keys are names packed into words.
type nameIndex struct {
	buckets []bucket // a power of two long
	shift   uint     // reduces a hash to an index in buckets
}

type bucket struct {
	key     packedName
	command *Command // nil in an empty bucket
}

// packedName holds both ends of a name in lower case. They overlap in a short name, and identify any name of up to
// packedBytes bytes.
type packedName struct {
	head, tail uint64
	length     int
}

const packedBytes = 16

func newNameIndex(byName map[string]*Command) *nameIndex {
	width := uint(bits.Len(uint(4 * len(byName))))
	x := &nameIndex{buckets: make([]bucket, 1<<width), shift: 64 - width}
	for name, command := range byName {
		key := packName([]byte(name))
		position := x.hashToBucket(key)
		for x.buckets[position].command != nil {
			position = x.getNextBucket(position)
		}
		x.buckets[position] = bucket{key, command}
	}
	return x
}

// findCommand returns the command called name, or nil.
func (x *nameIndex) findCommand(name []byte) *Command {
	key := packName(name)
	for position := x.hashToBucket(key); ; position = x.getNextBucket(position) {
		b := &x.buckets[position]
		if b.command == nil || b.key == key && (len(name) <= packedBytes || hasSuffixFold(b.command.Name, name)) {
			return b.command
		}
	}
}

// hasSuffixFold compares name with the end of fullName, which may begin with a container's.
func hasSuffixFold(fullName string, name []byte) bool {
	return bytes.EqualFold([]byte(fullName[len(fullName)-len(name):]), name)
}

// hashToBucket returns the index of the first bucket to probe for key.
func (x *nameIndex) hashToBucket(key packedName) int {
	const goldenRatio = 0x9e3779b97f4a7c15
	return int((key.head + bits.RotateLeft64(key.tail, 29)) * goldenRatio >> x.shift)
}

func (x *nameIndex) getNextBucket(position int) int { return (position + 1) & (len(x.buckets) - 1) }

func packName(name []byte) packedName {
	var head, tail uint64
	n := len(name)
	switch {
	case n >= 8:
		head = binary.LittleEndian.Uint64(name)
		tail = toLowerWord(binary.LittleEndian.Uint64(name[n-8:]))
	case n >= 4:
		head = uint64(binary.LittleEndian.Uint32(name)) | uint64(binary.LittleEndian.Uint32(name[n-4:]))<<32
	case n > 0:
		head = uint64(name[0]) | uint64(name[n/2])<<8 | uint64(name[n-1])<<16
	}
	return packedName{toLowerWord(head), tail, n}
}

// toLowerWord converts the ASCII upper-case letters among the eight bytes of word. Each sum carries into a byte's top
// bit when that byte has reached the bound.
func toLowerWord(word uint64) uint64 {
	const everyByte = 0x0101010101010101
	low := word & (0x7f * everyByte)
	fromA := low + (0x80-'A')*everyByte
	pastZ := low + (0x80-'Z'-1)*everyByte
	uppercase := fromA &^ pastZ &^ word & (0x80 * everyByte)
	return word | uppercase>>2
}
