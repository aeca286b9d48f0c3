package migrate

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"

	"github.com/slotwise/slotwise/internal/migrate/values"
	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/resp"
)

const (
	workerCount = 4
	// A worker requests as many keys at once as it expects to fill pipelineBytes, and never holds more than that plus
	// one value. Large values are therefore dumped one by one, and the source serves its clients in between.
	pipelineBytes    = 2 << 20
	maxPipelineDepth = 2048
)

// worker copies and compares keys over its own connections.
type worker struct {
	connectionPair
	keyMapper  *keyMapper
	copiedKeys copiedKeyIndex
	baseline   *baseline
	chain      *copierChain
	isRollback bool

	pipelineDepth  int
	reads, writes  redisclient.Batch
	values         []dumpedKey
	payloadStorage []byte
	// rejectedKeys are the keys of the current copyKeys whose payloads the destination cannot restore.
	rejectedKeys []mappedKey
}

// dumpedKey is a key as it was read from the origin. payload is nil if the key did not exist.
type dumpedKey struct {
	*mappedKey
	payload []byte
	// expiresAt is in Unix milliseconds, or 0 for no expiry.
	expiresAt int64
}

// dumpKeys reads keys from the origin and passes them to use in groups, which use must not retain. If a key changes
// between the reads of its expiry and its value, the change source reports it, so it is copied again.
func (w *worker) dumpKeys(ctx context.Context, r route, keys []mappedKey, use func([]dumpedKey) error) error {
	for len(keys) > 0 {
		w.pipelineDepth = max(w.pipelineDepth, 1)
		chunk := keys[:min(w.pipelineDepth, len(keys))]
		keys = keys[len(chunk):]
		size, err := w.dumpPipeline(ctx, r, chunk, use)
		if err != nil {
			return err
		}
		w.pipelineDepth = min(4*w.pipelineDepth, maxPipelineDepth, pipelineBytes*len(chunk)/size)
	}
	return nil
}

// dumpPipeline is dumpKeys for one pipeline. It returns the total size of the DUMP replies.
func (w *worker) dumpPipeline(ctx context.Context, r route, keys []mappedKey, use func([]dumpedKey) error) (size int, err error) {
	expiries, err := w.readOriginExpiries(ctx, r, keys)
	if err != nil {
		return 0, err
	}
	w.reads.Reset()
	for _, key := range keys {
		w.reads.Add("DUMP", key.originName)
	}
	defer w.releaseGroup()
	pendingReplies := len(keys)
	err = r.origin.Run(ctx, &w.reads, func(i int, reply []byte) error {
		if err := redisclient.ParseError(reply); err != nil {
			return fmt.Errorf("reading key %.100q from %s: %w", keys[i].name, r.origin.label, err)
		}
		size += len(reply)
		pendingReplies--
		var payload []byte
		if expiries[i] != values.NoSuchKey && !resp.IsNull(reply) {
			payload = resp.Text(reply)
		}
		// A large payload always ends its group, and a group's last payload is not copied out of the read buffer.
		endsGroup := len(w.payloadStorage)+len(payload) >= pipelineBytes || pendingReplies == 0
		if payload != nil && !endsGroup {
			w.payloadStorage = append(w.payloadStorage, payload...)
			payload = w.payloadStorage[len(w.payloadStorage)-len(payload):]
		}
		w.values = append(w.values, dumpedKey{&keys[i], payload, max(expiries[i], 0)})
		if !endsGroup {
			return nil
		}
		defer w.releaseGroup()
		return use(w.values)
	})
	return size, err
}

// releaseGroup discards the current group of values and the writes that refer to their payloads.
func (w *worker) releaseGroup() {
	clear(w.values)
	w.values, w.payloadStorage = w.values[:0], w.payloadStorage[:0]
	w.writes.Reset()
}

// copyKeys makes the keys in names in the destination equal to those in the origin, including deletions.
func (w *worker) copyKeys(ctx context.Context, database int, names [][]byte) error {
	r := w.getRoute(database)
	keys, err := w.mapKeys(ctx, r, names)
	if err == nil && w.baseline.isPresent {
		keys, err = w.adoptKeys(ctx, r, keys)
	}
	if err != nil {
		return err
	}
	keys, err = w.chain.dispatchKeys(ctx, r, keys, func(copier keyCopier, keys []mappedKey) error { return w.copyWith(ctx, r, copier, keys) })
	if err != nil {
		return err
	}
	write := w.writeToCluster
	if w.isRollback {
		write = w.writeToSource
		if err := w.recordBaseline(ctx, r, keys); err != nil {
			return err
		}
	}
	w.rejectedKeys = nil
	err = w.dumpKeys(ctx, r, keys, func(values []dumpedKey) error { return write(ctx, r, w.rejectOversized(r, values)) })
	if err != nil || len(w.rejectedKeys) == 0 {
		return err
	}
	return w.copyWith(ctx, r, typeCopier{}, w.rejectedKeys)
}

// rejectOversized moves to w.rejectedKeys those of values whose payloads would make the destination close the connection,
// and returns the others.
func (w *worker) rejectOversized(r route, values []dumpedKey) []dumpedKey {
	return slices.DeleteFunc(values, func(v dumpedKey) bool {
		isOversized := r.destination.BulkLimit > 0 && int64(len(v.payload)) > r.destination.BulkLimit
		if isOversized {
			w.rejectedKeys = append(w.rejectedKeys, *v.mappedKey)
		}
		return isOversized
	})
}

// findDifferentKeys returns those of names that exist in the origin and differ in the destination.
func (w *worker) findDifferentKeys(ctx context.Context, database int, names [][]byte) (different [][]byte, err error) {
	r := w.getRoute(database)
	r.isComparing = true
	keys, err := w.mapKeys(ctx, r, names)
	if err == nil && w.baseline.isPresent {
		keys, err = w.omitKeptKeys(ctx, r, keys)
	}
	if err != nil {
		return nil, err
	}
	keys, err = w.chain.dispatchKeys(ctx, r, keys, func(copier keyCopier, keys []mappedKey) error {
		found, err := copier.compareKeys(ctx, r, keys)
		different = append(different, found...)
		return err
	})
	if err != nil {
		return nil, err
	}
	found, err := w.compareKeys(ctx, r, keys)
	return append(different, found...), err
}

// writeToSource replaces or deletes each of values on the source.
func (w *worker) writeToSource(ctx context.Context, r route, values []dumpedKey) error {
	deleteCommand := "UNLINK"
	if r.destination.PredatesRedis7 {
		deleteCommand = "DEL" // Redis 5 crashes on UNLINK of a stream whose last consumer group was destroyed
	}
	for _, v := range values {
		if v.payload != nil {
			w.addRestore(v, true)
		} else {
			w.writes.Add(deleteCommand, v.destinationName)
		}
	}
	_, err := w.sendWrites(ctx, r, values)
	return err
}

// writeToCluster restores or deletes each of values in the cluster, and updates the copied-key index. It fails instead of
// overwriting a key that the index does not list.
func (w *worker) writeToCluster(ctx context.Context, r route, values []dumpedKey) error {
	keys := make([][]byte, len(values))
	for i, v := range values {
		keys[i] = v.storedName
	}
	copied, err := w.copiedKeys.containsKeys(ctx, w.target, keys)
	if err != nil {
		return err
	}
	var removedKeys [][]byte
	addedKeys, sent := make([][]byte, 0, len(values)), make([]dumpedKey, 0, len(values))
	for i, v := range values {
		switch {
		case v.payload != nil:
			w.addRestore(v, copied[i])
			if !copied[i] {
				addedKeys = append(addedKeys, v.storedName)
			}
		case copied[i]:
			w.writes.Add("UNLINK", v.destinationName)
			removedKeys = append(removedKeys, v.storedName)
		default:
			continue
		}
		sent = append(sent, v)
	}
	if err := w.copiedKeys.runSetCommand(ctx, w.target, "SADD", addedKeys, nil); err != nil {
		return err
	}
	resendCount := w.target.ResendCount()
	collisions, err := w.sendWrites(ctx, r, sent)
	// A resent RESTORE collides with its own key. Without a resend, a colliding key is foreign.
	if err == nil && len(collisions) > 0 && w.target.ResendCount() != resendCount {
		w.writes.Reset()
		for _, v := range collisions {
			w.addRestore(v, true)
		}
		collisions, err = w.sendWrites(ctx, r, collisions)
	}
	if err != nil {
		removedKeys = nil
	}
	for _, v := range collisions {
		removedKeys = append(removedKeys, v.storedName)
	}
	if len(collisions) > 0 {
		ctx, err = context.WithoutCancel(ctx), errors.Join(err, newOverwriteError(collisions[0].storedName))
	}
	return errors.Join(err, w.copiedKeys.runSetCommand(ctx, w.target, "SREM", removedKeys, nil))
}

var absTTLOption, replaceOption, noExpiry = []byte("ABSTTL"), []byte("REPLACE"), []byte("0")

// addRestore adds a RESTORE of v to w.writes, which overwrites an existing key only if replace is set.
func (w *worker) addRestore(v dumpedKey, replace bool) {
	expiresAt := noExpiry
	if v.expiresAt > 0 {
		expiresAt = strconv.AppendInt(nil, v.expiresAt, 10)
	}
	if replace {
		w.writes.Add("RESTORE", v.destinationName, expiresAt, v.payload, absTTLOption, replaceOption)
	} else {
		w.writes.Add("RESTORE", v.destinationName, expiresAt, v.payload, absTTLOption)
	}
}

// sendWrites runs w.writes, which holds one command for each of values, and returns the values whose keys already
// existed. It reads every reply even after an error, since each such key must be removed from the copied-key index.
func (w *worker) sendWrites(ctx context.Context, r route, values []dumpedKey) (collisions []dumpedKey, replyErr error) {
	err := r.destination.Run(ctx, &w.writes, func(i int, reply []byte) error {
		if resp.HasCode(reply, "BUSYKEY") {
			collisions = append(collisions, values[i])
		} else if err := redisclient.ParseError(reply); isPayloadRejected(err) {
			w.rejectedKeys = append(w.rejectedKeys, *values[i].mappedKey)
		} else if err != nil && replyErr == nil {
			replyErr = fmt.Errorf("writing key %s to %s: %w", describeKey(values[i].storedName), r.destination.label, err)
		}
		return nil
	})
	return collisions, errors.Join(replyErr, err)
}

// isPayloadRejected reports whether err is the reply to a RESTORE whose payload has an unknown version or encoding.
func isPayloadRejected(err error) bool {
	return redisclient.HasCode(err, "ERR DUMP payload version", "ERR Bad data format")
}

// checkKeysExist reports for each of keys whether it exists on runner.
func checkKeysExist(ctx context.Context, runner redisclient.Runner, keys [][]byte) ([]bool, error) {
	found := make([]bool, len(keys))
	return found, values.ReadEachKey(ctx, runner, keys, func(batch *redisclient.Batch, key []byte) { batch.Add("EXISTS", key) }, func(i int, reply []byte) error {
		found[i] = resp.Int(reply) == 1
		return redisclient.ParseError(reply)
	})
}

// filterKeys returns each keys[i] for which flags[i] equals expected.
func filterKeys[Key []byte | mappedKey](keys []Key, flags []bool, expected bool) (matching []Key) {
	for i, key := range keys {
		if flags[i] == expected {
			if matching == nil {
				matching = make([]Key, 0, len(keys)-i)
			}
			matching = append(matching, key)
		}
	}
	return matching
}

// findMissingKeys returns those of names that the origin lacks.
func (w *worker) findMissingKeys(ctx context.Context, r route, names [][]byte) ([]mappedKey, error) {
	keys, err := w.mapKeys(ctx, r, names)
	if err != nil {
		return nil, err
	}
	if r.origin.isSource {
		if keys, err = omitExistingGroups(ctx, r.origin, keys); err != nil {
			return nil, err
		}
	}
	found, err := checkKeysExist(ctx, r.origin, listOriginNames(keys))
	return filterKeys(keys, found, false), err
}

// omitExistingGroups divides keys into groups, and omits each group whose keys all exist on origin, a standalone server.
func omitExistingGroups(ctx context.Context, origin keyspace, keys []mappedKey) (remaining []mappedKey, err error) {
	const groupSize = 128
	groups := slices.Collect(slices.Chunk(keys, groupSize))
	batch := redisclient.Batch{Idempotent: true}
	for _, group := range groups {
		names := listOriginNames(group)
		batch.Add("EXISTS", names[0], names[1:]...)
	}
	err = origin.Run(ctx, &batch, func(i int, reply []byte) error {
		if resp.Int(reply) != int64(len(groups[i])) {
			remaining = append(remaining, groups[i]...)
		}
		return redisclient.ParseError(reply)
	})
	return remaining, err
}

// pruneKeys deletes from the destination those of names that the origin no longer has.
func (w *worker) pruneKeys(ctx context.Context, database int, names [][]byte) error {
	missing, err := w.findMissingKeys(ctx, w.getRoute(database), names)
	if err != nil {
		return err
	}
	return w.copyKeys(ctx, database, listNames(missing, func(key mappedKey) []byte { return key.name }))
}
