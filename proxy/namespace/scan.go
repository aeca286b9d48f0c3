package namespace

import (
	"bytes"
	"hash/crc32"
	"slices"

	"github.com/slotwise/slotwise/internal/namespaces"
	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/routing"
	"github.com/slotwise/slotwise/proxy/task"
)

// A hash scan lists the whole slot for each page, and returns the keys whose hashes are in the next range. Its cursor
// is the start of that range, so it needs no state, and is valid on every proxy, node and server.
const (
	hashBits  = 20
	hashCount = 1 << hashBits
	// firstHashCursor is the cursor of hash 0. The last one still fits 31 bits.
	firstHashCursor = 1<<31 - hashCount
	// maxHashPages bounds the pages of a scan, which keeps its total cost linear.
	maxHashPages = 32
	// maxHashPageSize bounds the effect of COUNT.
	maxHashPageSize = 5000
	// minNodeShare is the inverse of the share of a node's keys from which a slot is cheaper to scan with SCAN.
	minNodeShare = 4
)

// IsHashCursor reports whether a client's cursor belongs to a hash scan.
func IsHashCursor(cursor uint64) bool {
	return cursor >= firstHashCursor && cursor < firstHashCursor+hashCount
}

func computeHash(key []byte) uint64 { return uint64(crc32.ChecksumIEEE(key) >> (32 - hashBits)) }

// Page is a part of a scan.
type Page struct {
	// Cursor is 0 after the last page.
	Cursor uint64
	// Keys are stored names.
	Keys [][]byte
}

// selectPage returns the page of about count of keys that starts at cursor, which is 0 or a hash cursor.
func selectPage(keys [][]byte, cursor uint64, count int64) Page {
	var start uint64
	if IsHashCursor(cursor) {
		start = cursor - firstHashCursor
	}
	end := start + max(hashCount/maxHashPages, uint64(min(max(count, 1), maxHashPageSize))*hashCount/uint64(max(len(keys), 1)))
	page := Page{Keys: slices.DeleteFunc(keys, func(key []byte) bool {
		hash := computeHash(key)
		return hash < start || hash >= end
	})}
	if end < hashCount {
		page.Cursor = firstHashCursor + end
	}
	return page
}

// ScanRequest is a valid SCAN that its user may send, without the pattern.
type ScanRequest struct {
	// Cursor is 0 or a hash cursor.
	Cursor uint64
	Count  int64
	// Type is nil unless the SCAN has that option.
	Type []byte
}

// ScanByHash returns a page of a hash scan of t's database. It returns neither a page nor an error reply if the
// scan must use a node's cursor: the slot is too large, SCAN is cheaper, or the user may not list the slot.
func (k *Keyspace) ScanByHash(t *task.Task, request ScanRequest) (page *Page, failure []byte) {
	o, tag := k.newOperation(t), namespaces.FormatTag(k.mapping.Namespace(), t.Database)
	err := o.retryAttempts(func() error {
		listing := o.listUnlessLarge(tag, func(node nodeDescription, slotSize int64) bool {
			return request.Cursor == 0 && (node.scansBySlot || node.keyCount >= 0 && node.keyCount <= minNodeShare*slotSize)
		})
		if page = nil; !listing.isComplete {
			return listing.err
		}
		selected := selectPage(keepTagged(listing.keys, tag), request.Cursor, request.Count)
		var err error
		if selected.Keys, err = o.keepType(listing.node, selected.Keys, request.Type); err == nil {
			page = &selected
		}
		return err
	})
	if err != nil && !redisclient.IsDenied(err) {
		return nil, o.formatError(err)
	}
	return page, nil
}

// keepType returns those of keys that have not expired and, unless typeName is nil, have that type.
func (o *operation) keepType(n *routing.Node, keys [][]byte, typeName []byte) (kept [][]byte, err error) {
	for _, batch := range splitBySize(keys) {
		replies, _, err := o.readReplies(n, nil, formatKeyFrames("TYPE", batch)...)
		if err != nil {
			return nil, err
		}
		for i, reply := range replies {
			if actual := resp.Text(reply); string(actual) != "none" && (typeName == nil || bytes.EqualFold(actual, typeName)) {
				kept = append(kept, batch[i])
			}
		}
	}
	return kept, nil
}
