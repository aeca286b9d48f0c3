package namespace

import (
	"bytes"
	"errors"
	"slices"

	"github.com/slotwise/slotwise/internal/namespaces"
	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/internal/temporarykeys"
	"github.com/slotwise/slotwise/proxy/cursor"
	"github.com/slotwise/slotwise/proxy/keycount"
	"github.com/slotwise/slotwise/proxy/routing"
	"github.com/slotwise/slotwise/proxy/task"
	"github.com/slotwise/slotwise/slots"
)

// CountKeys serves DBSIZE in a namespace.
func (k *Keyspace) CountKeys(t *task.Task) []byte {
	o, tag := k.newOperation(t), namespaces.FormatTag(k.mapping.Namespace(), t.Database)
	var count int
	err := o.retryAttempts(func() error {
		n := o.getOwner(tag)
		replies, err := o.sendFrames(t.Session, n, false, t.Frame) // checks the user's permission
		if err == nil {
			err = o.checkReply(n, replies[0])
		}
		if err == nil {
			count, err = o.countDatabase(tag)
		}
		return err
	})
	if err != nil {
		return o.formatError(err)
	}
	return resp.Integer(int64(count))
}

// countDatabase returns the number of keys that begin with tag.
func (o *operation) countDatabase(tag []byte) (count int, err error) {
	if listing := o.listSlot(tag, smallSlotSize); listing.isComplete {
		keys := keepTagged(listing.keys, tag)
		// A node with many volatile keys takes long to delete the expired ones by itself, and EXISTS does so at once.
		if len(splitBySize(keys)) != 1 || !o.hasMissingKey(listing.node, keys) {
			return len(keys), nil
		}
	}
	err = o.visitDatabase(tag, func(_ *routing.Node, keys [][]byte) error {
		count += len(keys)
		return nil
	})
	return count, err
}

// hasMissingKey reports whether n says that one of keys, which share a slot, does not exist.
func (o *operation) hasMissingKey(n *routing.Node, keys [][]byte) bool {
	reply, err := o.readReply(n, formatMultiKeyFrame("EXISTS", keys))
	return err == nil && resp.Int(reply) < int64(len(keys))
}

// CountPlainKeys returns the reply to DBSIZE in database 0 for a proxy without a namespace, whose user may send that.
// reservedCount is the number of reserved keys. The count does not depend on concurrent writes in the namespaces of
// record, but does on slot migrations.
// states has what each primary has just reported.
func (k *Keyspace) CountPlainKeys(t *task.Task, record namespaces.Record, states map[*routing.Node]*cursor.NodeState, reservedCount int64) []byte {
	o := k.newOperation(t)
	tags, isComplete := listAllTags(record)
	tags = keepDistinctSlots(tags)
	var total int64
	scope := keycount.Quick
	countNodes := func() error {
		primaries, err := o.listPrimaries()
		tagsByOwner := o.groupByOwner(tags)
		total = -reservedCount
		for _, n := range primaries {
			count, isCounted := int64(0), false
			if err == nil && isComplete && states[n] != nil {
				count, isCounted, err = o.countBySubtraction(n, scope.FormatFrame(states[n]), record, tagsByOwner[n])
			}
			if err == nil && !isCounted || redisclient.IsDenied(err) {
				count, err = o.countByScan(n, record)
			}
			total += count
		}
		return err
	}
	err := o.retryAttempts(countNodes)
	if errors.Is(err, errNeedsFullScope) {
		scope = keycount.Full
		err = o.retryAttempts(countNodes)
	}
	if redisclient.IsDenied(err) {
		return resp.Errorf("NOPERM 'dbsize' needs SCAN to leave out the keys of namespaces, for this user or the control user (%v)", err)
	} else if err != nil {
		return o.formatError(err)
	}
	return resp.Integer(max(total, 0))
}

// CountHiddenKeys returns the number of keys that a proxy without a namespace cannot see because they belong to a
// namespace of record. It makes one attempt, which the migration of other slots does not disturb.
func (k *Keyspace) CountHiddenKeys(t *task.Task, record namespaces.Record) (count int64, isKnown bool) {
	o := k.newOperation(t)
	countPage := func(_ *routing.Node, keys [][]byte) error {
		count += int64(len(keys)) - k.countVisible(record, keys)
		return nil
	}
	tags, isComplete := listAllTags(record)
	isKnown = isComplete && o.listSmallSlots(tags, func(o *operation, listing slotListing) error {
		if listing.isComplete {
			return countPage(listing.node, keepTagged(listing.keys, listing.tag))
		} else if listing.err != nil {
			return listing.err
		}
		return o.visitDatabase(listing.tag, countPage)
	}) == nil
	return count, isKnown
}

// listAllTags returns the tags of the databases in record, and whether no other database can have keys.
func listAllTags(record namespaces.Record) (tags [][]byte, isComplete bool) {
	isComplete = true
	for _, entry := range record.Entries {
		tags, isComplete = append(tags, listTags(entry)...), isComplete && entry.Coverage == namespaces.Complete
	}
	return tags, isComplete
}

// errNeedsFullScope is the error for keycount.NeedsFullScope.
var errNeedsFullScope = errors.New("a cross-slot command is unfinished")

// countBySubtraction counts the keys of n that are not hidden, given that all hidden ones are in the slots of tags.
// countFrame is the call of package keycount. isCounted is false if one of those is too large to be listed.
func (o *operation) countBySubtraction(n *routing.Node, countFrame []byte, record namespaces.Record, tags [][]byte) (count int64, isCounted bool, err error) {
	// The node runs the commands of one pipeline without interruption, so it counts the other slots at one moment.
	frames := [][]byte{countFrame}
	for _, tag := range tags {
		frames = append(frames, formatCountFrame(tag))
	}
	replies, _, err := o.readReplies(n, nil, frames...)
	if redisclient.IsServerError(err) {
		if frames[0] = dbSizeFrame; keycount.NeedsFullScope(resp.Error(err.Error())) {
			return 0, false, errNeedsFullScope
		}
		replies, _, err = o.readReplies(n, nil, frames...)
	}
	if err != nil {
		return 0, false, err
	}
	if count, isCounted = resp.Int(replies[0]), true; !bytes.Equal(frames[0], dbSizeFrame) {
		totals := map[int]keycount.Counts{}
		keycount.AddCounts(totals, replies[0])
		count = totals[0].Keys
	}
	for _, reply := range replies[1:] {
		if count -= resp.Int(reply); resp.Int(reply) > namespaces.MaxListedKeys {
			return 0, false, nil
		}
	}
	err = o.listSmallSlots(tags, func(o *operation, listing slotListing) error {
		if listing.err == nil && !listing.isComplete {
			listing = o.listSlot(listing.tag, namespaces.MaxListedKeys)
		}
		count, isCounted = count+o.countVisible(record, listing.keys), isCounted && listing.isComplete
		return listing.err
	})
	return count, isCounted, err
}

// countByScan counts the keys of n that are not hidden.
func (o *operation) countByScan(n *routing.Node, record namespaces.Record) (count int64, err error) {
	err = o.scanNode(n, "*", func(_ *routing.Node, keys [][]byte) error {
		count += o.countVisible(record, slices.DeleteFunc(keys, temporarykeys.IsTemporary))
		return nil
	})
	return count, err
}

func (k *Keyspace) countVisible(record namespaces.Record, keys [][]byte) (count int64) {
	for _, key := range keys {
		if !k.IsHidden(record, key) {
			count++
		}
	}
	return count
}

// keepDistinctSlots removes, in place, each of tags whose slot is that of an earlier one.
func keepDistinctSlots(tags [][]byte) [][]byte {
	isSeen := map[slots.Slot]bool{}
	return slices.DeleteFunc(tags, func(tag []byte) bool {
		slot := slots.Of(tag)
		wasSeen := isSeen[slot]
		isSeen[slot] = true
		return wasSeen
	})
}
