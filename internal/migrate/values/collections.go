package values

import (
	"slices"

	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/resp"
)

var countOption, fieldsOption = []byte("COUNT"), []byte("FIELDS")

// queueStringPage queues the pages of a string from offset on. Bitmaps and HyperLogLogs are strings.
func (r *reader) queueStringPage(offset int) {
	r.queueQuery(func(reply []byte) {
		page := resp.Text(reply)
		r.needsExistenceCheck = len(page) == 0
		r.checkLength("is a string", offset+len(page))
		if offset == 0 {
			r.emitWrite("SET", page)
		} else if len(page) > 0 {
			r.emitWrite("SETRANGE", formatInt(offset), page)
		}
		if len(page) == pageBytes {
			r.queueStringPage(offset + pageBytes)
		}
	}, "GETRANGE", formatInt(offset), formatInt(offset+pageBytes-1))
}

// queueListPage queues the pages of a list from the index start on.
func (r *reader) queueListPage(start int) {
	r.queueQuery(func(reply []byte) {
		elements := resp.Texts(reply)
		if r.needsExistenceCheck = len(elements) == 0; len(elements) > 0 {
			r.emitWrite("RPUSH", elements...)
		}
		if len(elements) == r.pageLength {
			r.adaptPageLength(reply)
			r.queueListPage(start + len(elements))
		}
	}, "LRANGE", formatInt(start), formatInt(start+r.pageLength-1))
}

// queueScanPage queues the pages of SSCAN, ZSCAN or HSCAN from cursor on. handlePage receives those that are not empty.
func (r *reader) queueScanPage(command, cursor string, handlePage func(elements [][]byte)) {
	r.queueQuery(func(reply []byte) {
		cursor, elements := redisclient.ParseScanPage(reply)
		if len(elements) > 0 {
			handlePage(elements)
		}
		if cursor != "0" {
			r.needsExistenceCheck = true
			r.adaptPageLength(reply)
			r.queueScanPage(command, cursor, handlePage)
		}
	}, command, []byte(cursor), countOption, formatInt(r.pageLength))
}

// emitScoredMembers handles a page of ZSCAN. Every server prints a score with enough digits to be parsed exactly.
func (r *reader) emitScoredMembers(elements [][]byte) {
	for i := 0; i+1 < len(elements); i += 2 {
		elements[i], elements[i+1] = elements[i+1], elements[i]
	}
	r.emitWrite("ZADD", elements...)
}

// handleHashPage handles a page of HSCAN, which alternates fields and values.
func (r *reader) handleHashPage(elements [][]byte) {
	if !r.origin.HasFieldExpiry {
		r.emitWrite("HSET", elements...)
		return
	}
	arguments := [][]byte{fieldsOption, formatInt(len(elements) / 2)}
	for pair := range slices.Chunk(elements, 2) {
		arguments = append(arguments, pair[0])
	}
	r.queueQuery(func(reply []byte) { r.emitExpiringFields(elements, resp.Elements(reply)) }, "HPEXPIRETIME", arguments...)
}

// emitExpiringFields emits a page of HSCAN with the expiry time of each field. It omits the fields that have expired since
// the page was read. A field with an expiry time gets an HSET of its own, directly before its HPEXPIREAT.
func (r *reader) emitExpiringFields(elements, expiryTimes [][]byte) {
	var persistent [][]byte
	for i := range min(len(elements)/2, len(expiryTimes)) {
		field, value := elements[2*i], elements[2*i+1]
		switch expiresAt := resp.Int(expiryTimes[i]); expiresAt {
		case NoSuchKey:
		case NoExpiry:
			persistent = append(persistent, field, value)
		default:
			if !r.destination.HasFieldExpiry {
				r.markUnsupported("has an expiry time on its field %.100q, which needs Redis 7.4 or Valkey 9; upgrade the destination, or run HPERSIST", field)
			}
			r.emitWrite("HSET", field, value)
			r.emitWrite("HPEXPIREAT", formatInt(expiresAt), fieldsOption, formatInt(1), field)
		}
	}
	if len(persistent) > 0 {
		r.emitWrite("HSET", persistent...)
	}
}
