package keylease

import (
	"encoding/binary"
	"slices"
	"time"

	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/task"
)

// maxClaimedKeys bounds the keys that a claim lists. A claim for more covers its whole table.
const maxClaimedKeys = 512

// wholeTableMarker takes the position of the key hashes in a claim for a whole table.
const wholeTableMarker = "********"

// claimState is a result of claim.lua.
type claimState int64

const (
	// claimHeld: no other lease can hold one of the keys.
	claimHeld claimState = iota + 1
	// claimWaiting: a newer lease holds one of the keys, and no other newer lease can get it first.
	claimWaiting
	// claimRefused: an older lease holds or awaits one of the keys. Waiting for it while holding others could deadlock.
	claimRefused
	// claimLost: the claim that was to be renewed is no longer in the table.
	claimLost
)

// claim is the part of a lease that is stored in one table.
type claim struct {
	tableIndex int
	// keyHashes is sorted. It is nil if coversTable is set.
	keyHashes   []uint64
	coversTable bool
	// isRequired: the table's shard owns one of the keys, so the write could not succeed without it anyway.
	isRequired bool
	// isLost: a renewal has found that the claim is no longer in its table.
	isLost bool
	// writeCount is the number of sent writes of its keys that may have run. While it is 0, a lost claim can be made anew,
	// since a lease that has held those keys meanwhile simply precedes this one.
	writeCount int
	// result is that of the latest attempt.
	result task.Result
}

// hashKey returns the 64-bit FNV-1a hash of key. It is part of the stored format.
func hashKey(key []byte) uint64 {
	hash := uint64(14695981039346656037)
	for _, b := range key {
		hash = (hash ^ uint64(b)) * 1099511628211
	}
	return hash
}

func (c *claim) addKey(key []byte) {
	if c.coversTable {
		return
	}
	hash := hashKey(key)
	switch index, isListed := slices.BinarySearch(c.keyHashes, hash); {
	case isListed:
	case len(c.keyHashes) == maxClaimedKeys:
		c.keyHashes, c.coversTable = nil, true
	default:
		c.keyHashes = slices.Insert(c.keyHashes, index, hash)
	}
}

// appendArguments appends the two arguments of claim.lua for the lease with id.
func (c *claim) appendArguments(frame, id []byte, duration time.Duration, isRenewal bool) []byte {
	if isRenewal {
		duration = -duration
	}
	return resp.AppendBulkInt(c.appendField(frame, id), int(duration.Milliseconds()))
}

// appendField appends the claim's field for the lease with id, as an argument.
func (c *claim) appendField(frame, id []byte) []byte {
	frame = append(resp.AppendHeader(frame, '$', len(id)+8*max(len(c.keyHashes), 1)), id...)
	if c.coversTable {
		frame = append(frame, wholeTableMarker...)
	}
	for _, hash := range c.keyHashes {
		frame = binary.BigEndian.AppendUint64(frame, hash)
	}
	return append(frame, "\r\n"...)
}
