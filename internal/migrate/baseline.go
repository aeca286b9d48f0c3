package migrate

import (
	"context"
	"fmt"
	"hash/crc32"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/slotwise/slotwise/internal/migrate/cutover"
	"github.com/slotwise/slotwise/internal/migrate/values"
	"github.com/slotwise/slotwise/internal/recordstore"
	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/resp"
)

const (
	baselineSuffix = ":baseline-v1"
	// noFingerprint is the fingerprint of a key that does not exist.
	noFingerprint = ""
	// unknownFingerprint stands for that of a large key until the rollback has been committed.
	unknownFingerprint = "?"
)

// baseline is a group of hashes in the cluster with a fingerprint of each key and library as a rollback copied it. They stay
// in the cluster, where other applications may use some. The baseline tells the next migration which side has changed each.
type baseline struct {
	// partitions are indexed like those of a copiedKeyIndex. Their fields are stored names.
	partitions   [][]byte
	librariesKey string

	// isPresent is set before the workers of a migration run, if the cluster has a baseline.
	isPresent bool
	// isExclusive: no other application has keys in the baseline. allowsOverwrite: the source wins every conflict.
	isExclusive, allowsOverwrite bool
	// keptCount counts the keys that only the cluster has changed, in the current verification.
	keptCount atomic.Int64

	// isAbandoned is set once a rollback finds that the cluster has no memory for the baseline.
	isAbandoned atomic.Bool
	// largeKeys has a clientKey for each key that has unknownFingerprint.
	largeKeys sync.Map
}

func newBaseline(identity cutover.Identity) *baseline {
	b := &baseline{librariesKey: identity.Key() + ":libraries" + baselineSuffix}
	for partition := range indexPartitionCount {
		b.partitions = append(b.partitions, fmt.Appendf(nil, "%s{%s:%d}%s", recordstore.MigrationPrefix, identity.ID(), partition, baselineSuffix))
	}
	return b
}

// listHashKeys returns the keys of the baseline's own hashes.
func (b *baseline) listHashKeys() []string {
	keys := []string{b.librariesKey}
	for _, partition := range b.partitions {
		keys = append(keys, string(partition))
	}
	return keys
}

func (b *baseline) getPartition(storedName []byte) []byte {
	return b.partitions[crc32.ChecksumIEEE(storedName)%indexPartitionCount]
}

// readFingerprints returns the stored fingerprint of each of storedNames, or noFingerprint.
func (b *baseline) readFingerprints(ctx context.Context, target redisclient.Runner, storedNames [][]byte) ([]string, error) {
	batch := redisclient.Batch{Idempotent: true}
	for _, name := range storedNames {
		batch.Add("HGET", b.getPartition(name), name)
	}
	fingerprints := make([]string, len(storedNames))
	return fingerprints, target.Run(ctx, &batch, func(i int, reply []byte) error {
		if !resp.IsNull(reply) {
			fingerprints[i] = string(resp.Text(reply))
		}
		return redisclient.ParseError(reply)
	})
}

// writeFingerprints stores fingerprints[i] for keys[i], or deletes the entry if it is noFingerprint.
func (b *baseline) writeFingerprints(ctx context.Context, target redisclient.Runner, keys []mappedKey, fingerprints []string) error {
	batch := redisclient.Batch{Idempotent: true}
	for i, key := range keys {
		if fingerprints[i] == noFingerprint {
			batch.Add("HDEL", b.getPartition(key.storedName), key.storedName)
		} else {
			batch.Add("HSET", b.getPartition(key.storedName), key.storedName, []byte(fingerprints[i]))
		}
	}
	return target.Run(ctx, &batch, b.handleWriteReply)
}

// handleWriteReply abandons the baseline instead of failing a rollback from a cluster that is out of memory.
func (b *baseline) handleWriteReply(_ int, reply []byte) error {
	if resp.HasCode(reply, "OOM") {
		b.isAbandoned.Store(true)
		return nil
	}
	return redisclient.ParseError(reply)
}

// computeFingerprints returns the digest and expiry time of each of names in side, as "HEX:MILLISECONDS", or noFingerprint.
func (w *worker) computeFingerprints(ctx context.Context, side keyspace, names [][]byte) (fingerprints []string, err error) {
	digests, err := values.ComputeDigests(ctx, side.Server, names)
	if err != nil {
		return nil, err
	}
	expiries, err := w.readExpiries(ctx, side, names) // second, so that a key that expires meanwhile counts as absent
	if err != nil {
		return nil, err
	}
	fingerprints = make([]string, len(names))
	for i, expiry := range expiries {
		if expiry != values.NoSuchKey {
			fingerprints[i] = fmt.Sprintf("%x:%d", digests[i], max(expiry, 0))
		}
	}
	return fingerprints, nil
}

// recordBaseline stores the fingerprints that keys have in the cluster. It must precede their copy to the source, so that a
// fingerprint is never newer than the copy.
func (w *worker) recordBaseline(ctx context.Context, r route, keys []mappedKey) error {
	if w.baseline.isAbandoned.Load() {
		return nil
	}
	fingerprints, err := w.computeFingerprints(ctx, r.origin, listOriginNames(keys))
	if err != nil {
		return err
	}
	return w.baseline.writeFingerprints(ctx, w.target, keys, fingerprints)
}

// deferBaseline is recordBaseline for keys that are too large to read at each change. completeBaseline reads them.
func (w *worker) deferBaseline(ctx context.Context, r route, keys []mappedKey) error {
	if w.baseline.isAbandoned.Load() {
		return nil
	}
	for _, key := range keys {
		w.baseline.largeKeys.Store(clientKey{r.database, string(key.name)}, nil)
	}
	return w.baseline.writeFingerprints(ctx, w.target, keys, slices.Repeat([]string{unknownFingerprint}, len(keys)))
}

// completeBaseline stores the fingerprints that deferBaseline has left unknown. It uses only the cluster.
func (m *migration) completeBaseline(ctx context.Context) error {
	w := m.workers[0]
	for entry := range m.baseline.largeKeys.Range {
		key := entry.(clientKey)
		r := w.getRoute(key.database)
		keys, err := w.mapKeys(ctx, r, [][]byte{[]byte(key.name)})
		if err == nil {
			err = w.recordBaseline(ctx, r, keys)
		}
		if err != nil {
			return err
		}
	}
	return nil
}
