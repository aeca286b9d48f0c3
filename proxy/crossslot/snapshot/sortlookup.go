package snapshot

import (
	"bytes"

	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/crossslot/compute"
)

// lookup is the read of a string, or of one field of a hash, that a pattern of SORT names.
type lookup struct {
	// field is nil for a string. value is nil if there is none, or the key has another type.
	field, value []byte
}

type lookupName struct{ key, field string }

// lookupTable has the lookups of one attempt. Its zero value is empty.
type lookupTable struct {
	byKey  map[string][]*lookup
	byName map[lookupName]*lookup
	// pending parallels the queries of the latest round.
	pending []*lookup
}

func (t *lookupTable) findLookup(key, field []byte) *lookup {
	return t.byName[lookupName{string(key), string(field)}]
}

// planQueries returns the queries for what patterns name for elements and the table lacks, or nil. It stops beyond
// maxKeyCount keys, which the caller refuses. source is never looked up, since it is neither a string nor a hash.
func (t *lookupTable) planQueries(source []byte, elements [][]byte, patterns ...*sortPattern) (queries []compute.Query) {
	if t.pending = nil; t.byKey == nil {
		t.byKey, t.byName = map[string][]*lookup{}, map[lookupName]*lookup{}
	}
	var keys [][]byte
	isListed := map[string]bool{}
	for _, pattern := range patterns {
		for i := 0; i < len(elements) && len(keys) <= maxKeyCount; i++ {
			key := pattern.formatKey(elements[i])
			if key == nil || bytes.Equal(key, source) || t.findLookup(key, pattern.field) != nil {
				continue
			}
			l := &lookup{field: pattern.field}
			t.byName[lookupName{string(key), string(l.field)}] = l
			if t.byKey[string(key)] = append(t.byKey[string(key)], l); !isListed[string(key)] {
				isListed[string(key)], keys = true, append(keys, key)
			}
		}
	}
	// A key's earlier lookups are repeated, so that all its values come from one round.
	for _, key := range keys {
		for _, l := range t.byKey[string(key)] {
			query := newQuery("GET", key)
			if l.field != nil {
				query = newQuery("HGET", key, l.field)
			}
			query.ElementCount = 1
			queries, t.pending = append(queries, query), append(t.pending, l)
		}
	}
	return queries
}

func (t *lookupTable) recordReplies(replies [][]byte) {
	for i, reply := range replies {
		if t.pending[i].value = nil; !resp.IsError(reply) && !resp.IsNull(reply) {
			t.pending[i].value = resp.Text(reply)
		}
	}
}

// getValue returns what pattern names for element, or nil.
func (t *lookupTable) getValue(pattern *sortPattern, element []byte) []byte {
	if pattern.isElement {
		return element
	}
	if key := pattern.formatKey(element); key != nil {
		if l := t.findLookup(key, pattern.field); l != nil {
			return l.value
		}
	}
	return nil
}
