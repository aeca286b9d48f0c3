package values

import (
	"slices"

	"github.com/slotwise/slotwise/internal/resp"
)

// streamRow is an element of a reply to XRANGE or XPENDING: an ID, and the frames that follow it.
type streamRow struct {
	id     StreamID
	frames [][]byte
}

// streamCursor pages through the entries of a stream, or the pending entries of one group, in the order of their IDs.
type streamCursor struct {
	rows []streamRow // read and not yet emitted
	// nextID is where the next page starts, unless isExhausted is set.
	nextID      StreamID
	isExhausted bool
}

// takeRow removes and returns the frames of the first row if it has the ID id, and otherwise returns nil.
func (c *streamCursor) takeRow(id StreamID) (frames [][]byte) {
	if len(c.rows) > 0 && c.rows[0].id == id {
		frames, c.rows = c.rows[0].frames, c.rows[1:]
	}
	return frames
}

type consumerGroup struct {
	name []byte
	// info is the group's element of the reply to XINFO GROUPS.
	info    []byte
	pending streamCursor
}

// streamReader reads a stream. XCLAIM creates a pending entry only for an entry that exists, and XADD only appends. The
// reader therefore merges the entries with the pending entries of all groups by ID, and adds a placeholder entry for the
// duration of the XCLAIMs where the stream's entry has been deleted.
type streamReader struct {
	*reader
	groups  []*consumerGroup
	entries streamCursor
	// info is the reply to XINFO STREAM.
	info []byte
	// endID bounds all cursors, so that they ignore entries that are added during the read.
	endID      StreamID
	entryCount int64 // emitted so far, without placeholders
}

var placeholderField, zero, maxLengthOption = []byte("placeholder"), []byte("0"), []byte("MAXLEN")

// readStream queues the queries for the stream of r.
func readStream(r *reader) {
	s := &streamReader{reader: r}
	s.queueInfoQuery(s.handleGroups, "GROUPS")
}

func (s *streamReader) queueInfoQuery(handleReply func([]byte), subcommand string, arguments ...[]byte) {
	s.queries = append(s.queries, query{write{"XINFO", []string{subcommand}, arguments}, handleReply})
}

func (s *streamReader) emitGroupCommand(subcommand string, arguments ...[]byte) {
	s.emit(write{"XGROUP", []string{subcommand}, arguments})
}

func (s *streamReader) handleGroups(reply []byte) {
	for _, info := range resp.Elements(reply) {
		group := &consumerGroup{name: resp.Text(resp.Field(info, "name")), info: info}
		s.groups = append(s.groups, group)
		s.emitGroupCommand("CREATE", group.name, resp.Text(resp.Field(info, "last-delivered-id")), []byte("MKSTREAM"))
		s.queueInfoQuery(func(reply []byte) { s.emitConsumers(group, reply) }, "CONSUMERS", group.name)
		if group.pending.isExhausted = resp.Int(resp.Field(info, "pending")) == 0; !group.pending.isExhausted {
			s.queueQuery(func(reply []byte) { // XSETID can move the stream's last ID below a pending one
				if summary := resp.Elements(reply); len(summary) > 2 {
					s.raiseEndID(ParseIDReply(summary[2]))
				}
			}, "XPENDING", group.name)
		}
	}
	s.queueInfoQuery(s.handleInfo, "STREAM")
}

func (s *streamReader) raiseEndID(id StreamID) {
	if id.CompareTo(s.endID) > 0 {
		s.endID = id
	}
}

func (s *streamReader) emitConsumers(group *consumerGroup, reply []byte) {
	for _, consumer := range resp.Elements(reply) {
		name := resp.Text(resp.Field(consumer, "name"))
		if s.destination.PredatesRedis7 { // CREATECONSUMER needs Redis 6.2, and reading a consumer's history also creates it
			s.emit(write{"XREADGROUP", []string{"GROUP", string(group.name), string(name), "STREAMS"}, [][]byte{zero}})
		} else {
			s.emitGroupCommand("CREATECONSUMER", group.name, name)
		}
	}
}

func (s *streamReader) handleInfo(reply []byte) {
	s.info = reply
	if resp.Int(resp.Field(reply, "iids-tracked")) > 0 {
		s.markUnsupported("has the idempotent IDs of XADD IDMP, which only RESTORE can create; use a destination that can restore it, or wait until they expire")
	}
	s.raiseEndID(ParseIDReply(resp.Field(reply, "last-generated-id")))
	s.entries.isExhausted = resp.Int(resp.Field(reply, "length")) == 0
	s.mergeCursors()
}

// mergeCursors emits rows in the order of their IDs until a cursor needs its next page, or the stream is complete.
func (s *streamReader) mergeCursors() {
	for {
		var lowest *StreamID
		for i := -1; i < len(s.groups); i++ {
			cursor, group := &s.entries, (*consumerGroup)(nil)
			if i >= 0 {
				cursor, group = &s.groups[i].pending, s.groups[i]
			}
			if len(cursor.rows) == 0 && !cursor.isExhausted {
				s.queuePage(cursor, group)
				return
			}
			if len(cursor.rows) > 0 && (lowest == nil || cursor.rows[0].id.CompareTo(*lowest) < 0) {
				lowest = &cursor.rows[0].id
			}
		}
		if lowest == nil {
			s.emitCounters()
			return
		}
		s.emitEntry(*lowest)
	}
}

// queuePage queues the next page of cursor, which belongs to group, or to the entries if group is nil.
func (s *streamReader) queuePage(cursor *streamCursor, group *consumerGroup) {
	length := s.pageLength
	if group != nil {
		length = max(firstPageLength, maxPageLength/len(s.groups))
	}
	handleReply := func(reply []byte) {
		for _, row := range resp.Elements(reply) {
			if frames := resp.Elements(row); len(frames) > 1 {
				cursor.rows = append(cursor.rows, streamRow{ParseIDReply(frames[0]), frames[1:]})
			}
		}
		if cursor.isExhausted = len(cursor.rows) < length || cursor.rows[length-1].id == s.endID; !cursor.isExhausted {
			cursor.nextID = cursor.rows[length-1].id.GetSuccessor()
		}
		if group == nil {
			s.adaptPageLength(reply)
		}
		s.mergeCursors()
	}
	if group == nil {
		s.queueQuery(handleReply, "XRANGE", cursor.nextID.formatID(), s.endID.formatID(), countOption, formatInt(length))
	} else {
		s.queueQuery(handleReply, "XPENDING", group.name, cursor.nextID.formatID(), s.endID.formatID(), formatInt(length))
	}
}

// emitEntry emits the entry with the ID id, and its pending entry in each group that has one.
func (s *streamReader) emitEntry(id StreamID) {
	idText := id.formatID()
	entry := s.entries.takeRow(id)
	if entry != nil {
		s.entryCount++
		s.emitWrite("XADD", slices.Insert(resp.Texts(entry[0]), 0, idText)...)
	} else {
		s.emitWrite("XADD", idText, placeholderField, nil)
	}
	for _, group := range s.groups {
		if pending := group.pending.takeRow(id); len(pending) >= 3 {
			consumer, idleTime, deliveryCount := resp.Text(pending[0]), resp.Text(pending[1]), resp.Text(pending[2])
			if len(consumer) == 0 && resp.Int(pending[1]) < 0 {
				s.markUnsupported("has the entry %s, which XNACK released in group %.100q; claim or acknowledge it", idText, group.name)
			}
			s.emitWrite("XCLAIM", group.name, consumer, zero, idText,
				[]byte("IDLE"), idleTime, []byte("RETRYCOUNT"), deliveryCount, []byte("FORCE"), []byte("JUSTID"))
		}
	}
	if entry == nil && s.entryCount == 0 { // unlike XDEL, XTRIM does not raise max-deleted-entry-id, which XSETID cannot reset
		s.emitWrite("XTRIM", maxLengthOption, zero)
	} else if entry == nil {
		s.emitWrite("XDEL", idText)
	}
}

// emitCounters emits the stream's last ID, and the counters of the stream and its groups if both servers have them.
func (s *streamReader) emitCounters() {
	if s.entryCount == 0 && len(s.groups) == 0 { // creates an empty stream
		s.emitWrite("XADD", maxLengthOption, zero, []byte("0-1"), placeholderField, nil)
	}
	lastID := resp.Text(resp.Field(s.info, "last-generated-id"))
	if s.origin.PredatesRedis7 || s.destination.PredatesRedis7 {
		s.emitWrite("XSETID", lastID)
		return
	}
	entriesAdded := max(resp.Int(resp.Field(s.info, "entries-added")), s.entryCount)
	s.emitWrite("XSETID", lastID, []byte("ENTRIESADDED"), formatInt(entriesAdded),
		[]byte("MAXDELETEDID"), resp.Text(resp.Field(s.info, "max-deleted-entry-id")))
	for _, group := range s.groups {
		// Newer servers limit entries-read to entries-added, so it is set last.
		if entriesRead := resp.Field(group.info, "entries-read"); !resp.IsNull(entriesRead) {
			s.emitGroupCommand("SETID", group.name, resp.Text(resp.Field(group.info, "last-delivered-id")),
				[]byte("ENTRIESREAD"), formatInt(min(resp.Int(entriesRead), entriesAdded)))
		}
	}
}
