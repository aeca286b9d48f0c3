package namespace

import (
	"bytes"
	"maps"
	"slices"
	"strconv"

	"github.com/slotwise/slotwise/internal/namespaces"
	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/routing"
	"github.com/slotwise/slotwise/slots"
)

// There are two ways to list the keys of a slot. CLUSTER GETKEYSINSLOT is atomic and visits only the slot, but cannot
// resume. SCAN can, but on Redis 7.0 and 7.2 visits the whole node.
const (
	// smallSlotSize is the number of keys up to which many slots are listed in one pipeline.
	smallSlotSize = 1000
	// cheapSlotSize is the number of keys up to which a slot is listed at once even if SCAN would visit only the slot.
	cheapSlotSize = 10_000
	// maxPipelinedSlots bounds the small slots in one pipeline.
	maxPipelinedSlots = 16
)

var dbSizeFrame = resp.Command("DBSIZE")

// keyVisitor receives stored keys from node n.
type keyVisitor func(n *routing.Node, keys [][]byte) error

func formatCountFrame(tag []byte) []byte {
	return resp.Command("CLUSTER", "COUNTKEYSINSLOT", strconv.Itoa(int(slots.Of(tag))))
}

// formatListFrame returns the command that lists the slot of tag, up to one key more than limit.
func formatListFrame(tag []byte, limit int) []byte {
	return resp.Command("CLUSTER", "GETKEYSINSLOT", strconv.Itoa(int(slots.Of(tag))), strconv.Itoa(limit+1))
}

// keepTagged removes, in place, the keys that do not begin with tag.
func keepTagged(keys [][]byte, tag []byte) [][]byte {
	return slices.DeleteFunc(keys, func(key []byte) bool { return !bytes.HasPrefix(key, tag) })
}

// slotListing has the keys of the slot of tag at one moment, whoever they belong to.
type slotListing struct {
	tag  []byte
	node *routing.Node
	keys [][]byte
	// isComplete is false if the slot has more keys than the limit, or if err is set.
	isComplete bool
	err        error
}

// listSlot lists the slot of tag, if it has at most limit keys.
func (o *operation) listSlot(tag []byte, limit int) slotListing {
	listing := slotListing{tag: tag, node: o.getOwner(tag)}
	var reply []byte
	if reply, listing.err = o.readReply(listing.node, formatListFrame(tag, limit), tag); listing.err == nil {
		listing.keys = resp.Texts(reply)
		listing.isComplete = len(listing.keys) <= limit
	}
	return listing
}

// listSmallSlots calls visit with the result of listSlot for each of tags and smallSlotSize, in any order. It lists the
// nodes concurrently, so visit must use the operation that it is given.
func (o *operation) listSmallSlots(tags [][]byte, visit func(*operation, slotListing) error) error {
	tagsByOwner := o.groupByOwner(tags)
	return o.visitNodes(slices.Collect(maps.Keys(tagsByOwner)), func(o *operation, n *routing.Node) error {
		var err error
		for chunk := range slices.Chunk(tagsByOwner[n], maxPipelinedSlots) {
			var frames, replies [][]byte
			var guardErrors []error
			for _, tag := range chunk {
				frames = append(frames, formatListFrame(tag, smallSlotSize))
			}
			if err == nil { // after one failure, the node is not asked again
				o.restartTimeout()
				replies, guardErrors, err = o.readReplies(n, chunk, frames...)
			}
			for i, tag := range chunk {
				listing := slotListing{tag: tag, node: n, err: err}
				if err == nil {
					listing.keys, listing.err = resp.Texts(replies[i]), guardErrors[i]
					listing.isComplete = listing.err == nil && len(listing.keys) <= smallSlotSize
				}
				if err := visit(o, listing); err != nil {
					return err
				}
			}
		}
		return nil
	})
}

func (o *operation) groupByOwner(tags [][]byte) map[*routing.Node][][]byte {
	groups := map[*routing.Node][][]byte{}
	for _, tag := range tags {
		groups[o.getOwner(tag)] = append(groups[o.getOwner(tag)], tag)
	}
	return groups
}

// countSlot returns the number of all keys in the slot of tag.
func (o *operation) countSlot(tag []byte) (int64, error) {
	reply, err := o.readReply(o.getOwner(tag), formatCountFrame(tag), tag)
	if err != nil {
		return 0, err
	}
	return resp.Int(reply), nil
}

// listUnlessLarge lists the slot of tag, unless it is too large for one step, or has more than cheapSlotSize keys and
// prefersScan accepts its node and size.
func (o *operation) listUnlessLarge(tag []byte, prefersScan func(node nodeDescription, slotSize int64) bool) slotListing {
	count, err := o.countSlot(tag)
	if err != nil || count > namespaces.MaxListedKeys {
		return slotListing{tag: tag, err: err}
	}
	if count > cheapSlotSize {
		if node, err := o.describeNode(o.getOwner(tag)); err != nil || prefersScan(node, count) {
			return slotListing{tag: tag, err: err}
		}
	}
	return o.listSlot(tag, namespaces.MaxListedKeys)
}

// visitDatabase passes the keys that begin with tag to visit: at once if their slot can be listed, and otherwise as scanNode does.
func (o *operation) visitDatabase(tag []byte, visit keyVisitor) error {
	switch listing := o.listUnlessLarge(tag, func(node nodeDescription, _ int64) bool { return node.scansBySlot }); {
	case listing.isComplete:
		return visit(listing.node, keepTagged(listing.keys, tag))
	case listing.err != nil && !redisclient.IsDenied(listing.err):
		return listing.err
	}
	return o.scanNode(o.getOwner(tag), string(tag)+"*", visit, tag)
}

// scanNode passes the keys of n that match pattern to visit, in pages. A key that exists throughout is passed once. It
// fails if n stops being the same primary process, or stops holding the whole slot of one of tags.
func (o *operation) scanNode(n *routing.Node, pattern string, visit keyVisitor, tags ...[]byte) error {
	return o.scanNodeFrom(n, 0, pattern, visit, tags...)
}

// scanNodeFrom is scanNode from the node's cursor start on.
func (o *operation) scanNodeFrom(n *routing.Node, start uint64, pattern string, visit keyVisitor, tags ...[]byte) error {
	if !n.IsUsable() {
		o.t.Routing.Discovery.Refresh("")
		return errUnstable
	}
	runID := n.Member.RunID
	var previousPage map[string]bool
	for cursor := strconv.FormatUint(start, 10); ; {
		reply, err := o.readReply(n, resp.Command("SCAN", cursor, "MATCH", pattern, "COUNT", strconv.Itoa(redisclient.ScanCount)), tags...)
		if redisclient.IsDenied(err) && cursor == "0" && pattern != "*" { // a user of a namespace may have KEYS instead
			if reply, keysErr := o.readReply(n, resp.Command("KEYS", pattern), tags...); keysErr == nil {
				return visit(n, resp.Texts(reply))
			} else if !redisclient.IsDenied(keysErr) {
				return keysErr
			}
		}
		if err != nil {
			return err
		} else if !n.IsUsable() || runID != "" && n.Member.RunID != runID {
			return errUnstable
		}
		var keys [][]byte
		cursor, keys = redisclient.ParseScanPage(reply)
		// A node repeats keys only when its table shrinks, and then only those that it has just returned.
		page := make(map[string]bool, len(keys))
		keys = slices.DeleteFunc(keys, func(key []byte) bool {
			page[string(key)] = true
			return previousPage[string(key)]
		})
		if err := visit(n, keys); err != nil || cursor == "0" {
			return err
		}
		previousPage = page
	}
}

// listTags returns the tags of the databases in entry.
func listTags(entry namespaces.Entry) (tags [][]byte) {
	for _, database := range entry.ListDatabases() {
		tags = append(tags, namespaces.FormatTag(entry.Name, database))
	}
	return tags
}

// formatKeyFrames returns one command for each of keys.
func formatKeyFrames(command string, keys [][]byte) [][]byte {
	frames, name := make([][]byte, len(keys)), []byte(command)
	for i, key := range keys {
		frames[i] = resp.AppendArgs(nil, [][]byte{name, key})
	}
	return frames
}

// formatMultiKeyFrame returns one command for all of keys.
func formatMultiKeyFrame(command string, keys [][]byte) []byte {
	return resp.AppendArgs(nil, append([][]byte{[]byte(command)}, keys...))
}

// splitBySize splits keys into batches of at most maxBatchKeys, which stay well below the size that a shared connection takes.
func splitBySize(keys [][]byte) (batches [][][]byte) {
	const maxBatchKeys, maxBatchBytes = 2000, 256 << 10
	start, size := 0, 0
	for i, key := range keys {
		if size += len(key); i-start == maxBatchKeys || size > maxBatchBytes && i > start {
			batches, start, size = append(batches, keys[start:i]), i, len(key)
		}
	}
	if start < len(keys) {
		batches = append(batches, keys[start:])
	}
	return batches
}
