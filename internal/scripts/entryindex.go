package scripts

import (
	"bytes"
	"encoding/binary"
	"hash/maphash"
	"math/bits"
	"sync/atomic"
)

// entryIndex finds registry entries by SHA and by body. Lookups may run concurrently with one writer.
type entryIndex struct {
	seed   maphash.Seed
	bySHA  hashTable
	byBody hashTable
	// bySample is a direct-mapped cache that avoids hashing the whole of a long body. Bodies that collide in it fall
	// back to byBody, so a lookup costs at most one extra comparison and one hash.
	bySample []atomic.Pointer[entry]
}

// newEntryIndex returns an index for up to entryCount entries. Every garbage collection scans all buckets, and few
// registries approach that count, so a full one has several entries in each.
func newEntryIndex(entryCount int64) entryIndex {
	const maxBuckets, maxLoadFactor = 1 << 20, 8
	buckets := 1 << bits.Len64(uint64(min(entryCount/maxLoadFactor, maxBuckets-1)))
	return entryIndex{
		seed:     maphash.MakeSeed(),
		bySHA:    make(hashTable, buckets),
		byBody:   make(hashTable, buckets),
		bySample: make([]atomic.Pointer[entry], buckets),
	}
}

// hashSHA hashes the first 8 bytes of sha, ignoring letter case: bit 0x20 is set in digits and lower-case letters.
func (x *entryIndex) hashSHA(sha []byte) uint64 {
	const lower = 0x2020202020202020
	return maphash.Comparable(x.seed, binary.LittleEndian.Uint64(sha)|lower)
}

// getSampleBucket returns the element of bySample for body, or nil if body is short enough to hash in full.
func (x *entryIndex) getSampleBucket(body []byte) *atomic.Pointer[entry] {
	const width = 64
	if len(body) < 8*width {
		return nil
	}
	hash := uint64(len(body))
	for _, offset := range [...]int{0, len(body) / 2, len(body) - width} {
		hash = hash*31 + maphash.Bytes(x.seed, body[offset:offset+width])
	}
	return &x.bySample[hash&uint64(len(x.bySample)-1)]
}

func (x *entryIndex) findBySHA(sha []byte) *entry {
	if len(sha) != shaLength {
		return nil
	}
	hash := x.hashSHA(sha)
	for node := x.bySHA.getBucket(hash).Load(); node != nil; node = node.next.Load() {
		if node.hash == hash && (bytes.Equal(node.sha, sha) || bytes.EqualFold(node.sha, sha)) {
			return node.entry
		}
	}
	return nil
}

func (x *entryIndex) findByBody(body []byte) *entry {
	if bucket := x.getSampleBucket(body); bucket != nil {
		if e := bucket.Load(); e != nil && bytes.Equal(e.script.Original.Body, body) {
			return e
		}
	}
	hash := maphash.Bytes(x.seed, body)
	for node := x.byBody.getBucket(hash).Load(); node != nil; node = node.next.Load() {
		if node.hash == hash && bytes.Equal(node.entry.script.Original.Body, body) {
			return node.entry
		}
	}
	return nil
}

func (x *entryIndex) addEntry(e *entry) {
	original := e.script.Original
	x.addSHA(original.SHA, e)
	x.byBody.addNode(&bucketNode{hash: maphash.Bytes(x.seed, original.Body), entry: e})
	if bucket := x.getSampleBucket(original.Body); bucket != nil {
		bucket.CompareAndSwap(nil, e)
	}
}

// addSHA indexes e under sha. Only an entry that is never removed may have a SHA other than its own.
func (x *entryIndex) addSHA(sha []byte, e *entry) {
	x.bySHA.addNode(&bucketNode{hash: x.hashSHA(sha), sha: sha, entry: e})
}

func (x *entryIndex) removeEntry(e *entry) {
	original := e.script.Original
	x.bySHA.removeNode(x.hashSHA(original.SHA), e)
	x.byBody.removeNode(maphash.Bytes(x.seed, original.Body), e)
	if bucket := x.getSampleBucket(original.Body); bucket != nil {
		bucket.CompareAndSwap(e, nil)
	}
}

// hashTable is a chained hash table with lock-free readers and one writer at a time. It never grows: the registry's
// limit in bytes also bounds the number of entries.
type hashTable []atomic.Pointer[bucketNode]

// bucketNode is an element of a bucket. A removed node keeps next, so a concurrent reader still reaches later nodes.
type bucketNode struct {
	hash  uint64
	sha   []byte // set only in entryIndex.bySHA
	entry *entry
	next  atomic.Pointer[bucketNode]
}

func (table hashTable) getBucket(hash uint64) *atomic.Pointer[bucketNode] {
	return &table[hash&uint64(len(table)-1)]
}

func (table hashTable) addNode(node *bucketNode) {
	bucket := table.getBucket(node.hash)
	node.next.Store(bucket.Load())
	bucket.Store(node)
}

func (table hashTable) removeNode(hash uint64, e *entry) {
	pointer := table.getBucket(hash)
	for node := pointer.Load(); node != nil; node = pointer.Load() {
		if node.entry == e && node.hash == hash {
			pointer.Store(node.next.Load())
			return
		}
		pointer = &node.next
	}
}
