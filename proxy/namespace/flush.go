package namespace

import (
	"maps"
	"slices"
	"strconv"

	"github.com/slotwise/slotwise/internal/namespaces"
	"github.com/slotwise/slotwise/internal/recordstore"
	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/internal/temporarykeys"
	"github.com/slotwise/slotwise/proxy/routing"
	"github.com/slotwise/slotwise/proxy/task"
	"github.com/slotwise/slotwise/slots"
)

const (
	// flushStepSize is the number of keys that flushStepScript visits.
	flushStepSize = 2000
	// maxFlushPasses bounds the scans of a database whose slot flushStepScript cannot finish.
	maxFlushPasses = 3
)

// flushStepScript unlinks the keys that begin with ARGV[1] among the first ARGV[3] keys of the slot ARGV[2], and the
// intents of their moves, which an undone move would restore. It returns their number, and that of the slot's keys that it
// has not visited, which is 1 if it cannot count them. KEYS[1] is the guard.
const flushStepScript = `local tag, limit, keys, remaining = ARGV[1], tonumber(ARGV[3])
local function may_run(...)
  local exists, allowed = pcall(redis.acl_check_cmd, ...)
  return exists and allowed
end
if may_run('cluster', 'countkeysinslot', ARGV[2]) and may_run('cluster', 'getkeysinslot', ARGV[2], '1') then
  keys = redis.call('cluster', 'getkeysinslot', ARGV[2], limit)
  remaining = redis.call('cluster', 'countkeysinslot', ARGV[2]) - #keys
elseif may_run('scan', '0') then
  local page = redis.call('scan', 0, 'match', tag .. '*', 'count', limit)
  keys, remaining = page[2], page[1] == '0' and 0 or 1
else
  return {0, 1}
end
local own, intent_prefix = {}, '` + temporarykeys.Prefix + `' .. tag .. ':intent:'
for _, key in ipairs(keys) do
  if string.sub(key, 1, #tag) == tag or string.sub(key, 1, #intent_prefix) == intent_prefix and may_run('unlink', key) then own[#own + 1] = key end
end
for first = 1, #own, 1000 do redis.call('unlink', unpack(own, first, math.min(first + 999, #own))) end
return {#own, remaining}`

// FlushDatabase serves FLUSHDB ASYNC in a namespace.
func (k *Keyspace) FlushDatabase(t *task.Task) []byte {
	if failure := CheckFlush(t); failure != nil {
		return failure
	}
	o := k.newOperation(t)
	return o.flushDatabases([][]byte{namespaces.FormatTag(k.mapping.Namespace(), t.Database)})
}

// FlushListedDatabases serves FLUSHALL in a namespace. It does nothing and returns nil if the record may lack one of its
// databases, or no user may list their slots. FlushScannedDatabases must then follow.
func (k *Keyspace) FlushListedDatabases(t *task.Task) []byte {
	if failure := CheckFlush(t); failure != nil {
		return failure
	}
	record, failure := k.ReadRecord(t)
	entry, _ := record.FindEntry(k.mapping.Namespace())
	o := k.newOperation(t)
	if o.restartTimeout(); failure != nil || entry.Coverage != namespaces.Complete {
		return nil
	}
	var tags [][]byte
	if err := o.retryAttempts(func() (err error) {
		tags, err = o.keepNonEmpty(listTags(entry))
		return err
	}); redisclient.IsDenied(err) {
		return nil
	} else if err != nil {
		return o.formatError(err)
	}
	return o.flushDatabases(tags)
}

// FlushScannedDatabases scans the cluster for the databases of the namespace, and deletes their keys. It can miss a
// database whose slot migrates meanwhile.
func (k *Keyspace) FlushScannedDatabases(t *task.Task) []byte {
	o := k.newOperation(t)
	o.restartTimeout()
	var tags [][]byte
	if err := o.retryAttempts(func() (err error) {
		tags, err = o.searchDatabases(k.mapping.Namespace())
		return err
	}); err != nil {
		return o.formatError(err)
	}
	return o.flushDatabases(tags)
}

// keepNonEmpty returns those of tags that may have keys.
func (o *operation) keepNonEmpty(tags [][]byte) (kept [][]byte, err error) {
	err = o.listSmallSlots(tags, func(_ *operation, listing slotListing) error {
		if !listing.isComplete || len(keepTagged(listing.keys, listing.tag)) > 0 {
			kept = append(kept, listing.tag)
		}
		return listing.err
	})
	return kept, err
}

// searchDatabases scans the cluster, and returns the tags of the databases of the namespace name that have keys.
func (o *operation) searchDatabases(name string) (tags [][]byte, err error) {
	// Database 0 is not searched for, since the pattern for the others would have to match all its keys.
	databases := map[int]bool{0: true}
	addDatabases := func(_ *routing.Node, keys [][]byte) error {
		for _, key := range keys {
			if _, database, ok := namespaces.ParseKey(key); ok {
				databases[database] = true
			}
		}
		return nil
	}
	err = o.visitPrimaries(func(o *operation, n *routing.Node) error { return o.scanNode(n, "{"+name+":*", addDatabases) })
	for _, database := range slices.Sorted(maps.Keys(databases)) {
		tags = append(tags, namespaces.FormatTag(name, database))
	}
	return tags, err
}

// flushDatabases deletes the keys that begin with one of tags, and returns the client's reply.
func (o *operation) flushDatabases(tags [][]byte) []byte {
	for _, tag := range tags {
		if err := o.retryAttempts(func() error { return o.flushDatabase(tag) }); err != nil {
			return o.formatError(err)
		}
	}
	return resp.OKReply
}

// flushDatabase deletes the keys that begin with tag, in short steps. If it can, it ends with one that empties the
// database atomically, so that the result is that of one FLUSHDB at that moment.
func (o *operation) flushDatabase(tag []byte) error {
	for range maxFlushPasses {
		if isEmpty, err := o.runFlushSteps(tag); isEmpty || err != nil && !redisclient.IsDenied(err) {
			return err
		}
		deletedCount := 0
		err := o.visitDatabase(tag, func(n *routing.Node, keys [][]byte) error {
			deletedCount += len(keys)
			return o.unlinkInSlot(n, keys)
		})
		if err != nil || deletedCount == 0 {
			return err
		}
	}
	return nil
}

// runFlushSteps repeats flushStepScript while that is productive. It is not if other keys fill the start of the slot,
// or if clients add keys about as fast as it deletes them.
func (o *operation) runFlushSteps(tag []byte) (isEmpty bool, err error) {
	const minDeletedCount = flushStepSize / 4
	frame := resp.Command("EVAL", flushStepScript, "1", string(tag)+recordstore.GuardSuffix,
		string(tag), strconv.Itoa(int(slots.Of(tag))), strconv.Itoa(flushStepSize))
	for step, maxSteps := int64(0), int64(1); step < maxSteps; step++ {
		reply, err := o.sendWrite(o.getOwner(tag), frame)
		if err != nil {
			return false, err
		}
		counts := resp.Elements(reply)
		deletedCount, remainingCount := resp.Int(counts[0]), resp.Int(counts[1])
		if deletedCount > 0 {
			o.t.Commit()
		}
		if remainingCount == 0 || deletedCount < minDeletedCount {
			return remainingCount == 0, nil
		}
		if step == 0 {
			maxSteps += 1 + remainingCount/minDeletedCount
		}
	}
	return false, nil
}

// unlinkInSlot deletes keys, which share a slot of n.
func (o *operation) unlinkInSlot(n *routing.Node, keys [][]byte) error {
	for _, batch := range splitBySize(keys) {
		if _, err := o.sendWrite(n, formatMultiKeyFrame("UNLINK", batch)); err != nil {
			return err
		}
		o.t.Commit()
	}
	return nil
}

// sendWrite sends one write to n as the client's user.
func (o *operation) sendWrite(n *routing.Node, frame []byte) ([]byte, error) {
	replies, err := o.sendFrames(o.t.Session, n, true, frame)
	if err != nil {
		return nil, err
	}
	return replies[0], o.checkReply(n, replies[0])
}
