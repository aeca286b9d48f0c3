package compute

import (
	"bytes"
	"hash/maphash"
	"iter"
	"math/bits"
)

// member is an element of a set or sorted set. name borrows from a reply.
type member struct {
	name  []byte
	score float64
}

// memberTable is a hash table with linear probing and a fixed capacity, which keeps members in insertion order.
// Unlike a map, it needs no copy of each name as a string.
type memberTable struct {
	members []member
	// buckets holds indexes into members, plus one. Its length is a power of two, and over half of it stays zero.
	buckets []uint32
	seed    maphash.Seed
}

func newMemberTable(capacity int) *memberTable {
	return &memberTable{
		members: make([]member, 0, capacity),
		buckets: make([]uint32, 2<<bits.Len(uint(capacity))),
		seed:    maphash.MakeSeed(),
	}
}

// findBucket returns the bucket that refers to name, or else the empty one where it belongs.
func (t *memberTable) findBucket(name []byte) *uint32 {
	for hash := maphash.Bytes(t.seed, name); ; hash++ {
		bucket := &t.buckets[hash&uint64(len(t.buckets)-1)]
		if *bucket == 0 || bytes.Equal(t.members[*bucket-1].name, name) {
			return bucket
		}
	}
}

// insert returns the member with name, which it adds if necessary.
func (t *memberTable) insert(name []byte) (m *member, isNew bool) {
	bucket := t.findBucket(name)
	if isNew = *bucket == 0; isNew {
		t.members = append(t.members, member{name: name})
		*bucket = uint32(len(t.members))
	}
	return &t.members[*bucket-1], isNew
}

// iterateMatches yields the index of each member that s contains, and its unparsed score in s. The table must hold
// the members of candidates, in order.
func (t *memberTable) iterateMatches(s, candidates *source) iter.Seq2[int, []byte] {
	if s.state == lookedUp {
		return s.iterateLookups
	}
	return func(yield func(int, []byte) bool) {
		index := -1
		for name, scoreText := range s.iterateMembers {
			if index++; s != candidates {
				index = int(*t.findBucket(name)) - 1
			}
			if index >= 0 && !yield(index, scoreText) {
				return
			}
		}
	}
}
