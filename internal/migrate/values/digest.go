package values

import (
	"context"
	"encoding/binary"
	"math"
	"slices"
	"strconv"
	"time"

	"github.com/cespare/xxhash/v2"
	"golang.org/x/sync/errgroup"
)

// MinComparedTTL is the TTL below which a key or hash field is not compared, because it may expire between the reads of the two sides.
const MinComparedTTL = 5 * time.Second

// digest is a hash of the writes of one key. It does not depend on the value's encoding, on page boundaries or on the
// process. It omits the delivery times and counts of pending entries, which change without being replicated.
type digest struct {
	sum        uint64
	listLength uint64
	// minFieldExpiry is the expiry time, in Unix milliseconds, below which a hash field is omitted.
	minFieldExpiry int64
	// lastFieldHash is what the latest hash field added to sum.
	lastFieldHash uint64
	// recentHashes and olderHashes are two generations of the items that addScanned has added.
	recentHashes, olderHashes map[uint64]struct{}
}

// addScanned adds the hash of a scanned item to the sum, and returns it. It returns 0 instead for a duplicate, which a scan
// returns close to the original while a table is being resized, even if the value does not change.
func (d *digest) addScanned(hash uint64) uint64 {
	const generationLength = 1 << 16
	_, isRecent := d.recentHashes[hash]
	if _, isOlder := d.olderHashes[hash]; isRecent || isOlder {
		return 0
	}
	if d.recentHashes == nil || len(d.recentHashes) == generationLength {
		d.recentHashes, d.olderHashes = map[uint64]struct{}{}, d.recentHashes
	}
	d.recentHashes[hash] = struct{}{}
	d.sum += hash
	return hash
}

// addWrite adds each item of w to the sum. Addition is commutative, so ordered items are hashed with their index or ID.
func (d *digest) addWrite(w write) {
	switch w.command {
	case "XTRIM", "XDEL": // the placeholder's XADD represents a deleted entry
	case "RPUSH":
		for _, element := range w.arguments {
			d.listLength++
			d.sum += hashItem(w.command, binary.BigEndian.AppendUint64(nil, d.listLength), element)
		}
	case "SADD":
		for _, member := range w.arguments {
			d.addScanned(hashItem(w.command, member))
		}
	case "HSET":
		for pair := range slices.Chunk(w.arguments, 2) {
			d.lastFieldHash = d.addScanned(hashItem(w.command, pair...))
		}
	case "HPEXPIREAT":
		if expiresAt, _ := strconv.ParseInt(string(w.arguments[0]), 10, 64); expiresAt < d.minFieldExpiry {
			d.sum -= d.lastFieldHash
		} else {
			d.addScanned(hashItem(w.command, w.arguments...))
		}
	case "ZADD":
		for pair := range slices.Chunk(w.arguments, 2) {
			score, _ := strconv.ParseFloat(string(pair[0]), 64) // server versions format the same score differently
			if score == 0 {
				score = 0 // and some drop the sign of zero
			}
			d.addScanned(hashItem(w.command, binary.BigEndian.AppendUint64(nil, math.Float64bits(score)), pair[len(pair)-1]))
		}
	case "XCLAIM":
		d.sum += hashItem(w.command, w.arguments[:4]...)
	default:
		parts := slices.Clone(w.arguments)
		for _, word := range w.beforeKey {
			parts = append(parts, []byte(word))
		}
		d.sum += hashItem(w.command, parts...)
	}
}

// hashItem returns the hash of command and parts, including their boundaries.
func hashItem(command string, parts ...[]byte) uint64 {
	var hash xxhash.Digest
	var length [8]byte
	hash.Reset()
	_, _ = hash.WriteString(command)
	for _, part := range parts {
		binary.BigEndian.PutUint64(length[:], uint64(len(part)))
		_, _ = hash.Write(length[:])
		_, _ = hash.Write(part)
	}
	return hash.Sum64()
}

// ComputeDigests returns a hash of the value of each of names, without the key's expiry time. Equal values of a core type
// have equal hashes on every server version, so it omits the counters of streams. Of a module's type it hashes the payload.
func ComputeDigests(ctx context.Context, server Server, names [][]byte) ([]uint64, error) {
	return digestOptions{omitsCounters: true, dumpsModuleTypes: true}.computeDigests(ctx, server, names)
}

// digestOptions selects what a digest covers.
type digestOptions struct {
	omitsCounters, dumpsModuleTypes bool
	minFieldExpiry                  int64
}

func (o digestOptions) computeDigests(ctx context.Context, server Server, names [][]byte) ([]uint64, error) {
	destination := Features{PredatesRedis7: o.omitsCounters, HasFieldExpiry: true}
	sums := make([]uint64, len(names))
	return sums, forEachChunk(len(names), func(start, end int) (int, error) {
		digests, readers := make([]digest, end-start), make([]*reader, end-start)
		for i := range readers {
			digests[i].minFieldExpiry = o.minFieldExpiry
			readers[i] = newReader(names[start+i], server.Features, destination, digests[i].addWrite)
			readers[i].dumpsModuleTypes = o.dumpsModuleTypes
		}
		size, err := runReaders(ctx, server, readers, nil)
		for i, r := range readers {
			if sums[start+i] = digests[i].sum; r.unsupported != nil {
				sums[start+i] += hashItem(r.unsupported.Reason)
			}
		}
		return size, err
	})
}

// Compare reports for each of keys whether its values in origin and destination differ. It does not compare the keys'
// expiry times, or more than the name of a module's type. The two runners must be usable concurrently.
func Compare(ctx context.Context, origin, destination Server, keys []Key) (differs []bool, err error) {
	originNames, destinationNames := make([][]byte, len(keys)), make([][]byte, len(keys))
	for i, key := range keys {
		originNames[i], destinationNames[i] = key.OriginName, key.DestinationName
	}
	options := digestOptions{
		omitsCounters:  origin.PredatesRedis7 || destination.PredatesRedis7,
		minFieldExpiry: time.Now().Add(MinComparedTTL).UnixMilli(),
	}
	var originSums, destinationSums []uint64
	var group errgroup.Group
	group.Go(func() (err error) {
		originSums, err = options.computeDigests(ctx, origin, originNames)
		return err
	})
	group.Go(func() (err error) {
		destinationSums, err = options.computeDigests(ctx, destination, destinationNames)
		return err
	})
	if err := group.Wait(); err != nil {
		return nil, err
	}
	differs = make([]bool, len(keys))
	for i := range keys {
		differs[i] = originSums[i] != destinationSums[i]
	}
	return differs, nil
}
