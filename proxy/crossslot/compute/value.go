package compute

import (
	"math"
	"strconv"

	"github.com/slotwise/slotwise/internal/resp"
)

// A Batch ends at either limit, so that one command does not stall a node.
const (
	batchMemberCount = 1000
	batchByteCount   = 256 << 10
)

// Kind is the type of a Value.
type Kind uint8

// The kinds of value.
const (
	Empty       Kind = iota // the destination is deleted
	Set                     // Batches are for SADD
	SortedSet               // Batches are for ZADD
	String                  // Text is the value
	HyperLogLog             // Text is a value to merge into the destination with PFMERGE
)

// Value is the new content of a destination.
type Value struct {
	Kind Kind
	Text []byte
	// Batches must be applied in order.
	Batches []Batch
}

// Batch holds the arguments that follow the key in one command, as bulk strings.
type Batch struct {
	ArgumentCount int
	Arguments     []byte
}

func newCollectionValue(members []member, isSorted bool) *Value {
	if len(members) == 0 {
		return &Value{Kind: Empty}
	}
	if !isSorted {
		return &Value{Kind: Set, Batches: appendBatches(nil, members, false)}
	}
	// A small sorted set stores -0 as 0, and so would the first members of a large one. Those are written as 1, and
	// corrected once the key has its final encoding.
	var negativeZeros []member
	for i, m := range members {
		if m.score == 0 && math.Signbit(m.score) {
			negativeZeros, members[i].score = append(negativeZeros, m), 1
		}
	}
	return &Value{Kind: SortedSet, Batches: appendBatches(appendBatches(nil, members, true), negativeZeros, true)}
}

func appendBatches(batches []Batch, members []member, hasScores bool) []Batch {
	var scratch []byte
	var digits [maxDoubleSize]byte
	argumentCount := 0
	for i, m := range members {
		if hasScores {
			scratch = resp.AppendBulk(scratch, strconv.AppendFloat(digits[:0], m.score, 'g', -1, 64))
			argumentCount++
		}
		scratch = resp.AppendBulk(scratch, m.name)
		argumentCount++
		if (i+1)%batchMemberCount == 0 || len(scratch) >= batchByteCount || i == len(members)-1 {
			batches = append(batches, Batch{ArgumentCount: argumentCount, Arguments: append([]byte(nil), scratch...)})
			scratch, argumentCount = scratch[:0], 0
		}
	}
	return batches
}
