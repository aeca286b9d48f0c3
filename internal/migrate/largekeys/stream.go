package largekeys

import (
	"bytes"
	"context"
	"maps"
	"slices"

	"github.com/slotwise/slotwise/internal/migrate/values"
	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/resp"
)

// streamCopier copies a stream. Entries are immutable and their IDs increase, so the destination has every entry of the
// origin up to copiedID, and the same pending entries up to that ID except for the recorded ones.
//
// XCLAIM creates a pending entry only for an entry that exists. So the destination deletes an entry only after it has
// applied the claims that preceded the origin's deletion, and gets a placeholder for a pending entry that was deleted
// before being copied.
type streamCopier struct {
	copiedID, verifiedID values.StreamID
	// firstEntry is the origin's first entry at the previous step.
	firstEntry []byte
	// deliveredIDs has, by group, the ID up to which copyDeliveries has read.
	deliveredIDs map[string]values.StreamID
	// placeholderIDs are deleted by the next step.
	placeholderIDs []values.StreamID
	// consumers has the destination's consumers by group. It is nil until the destination's key exists.
	consumers map[string]map[string]bool
}

// streamPage is the origin's entries and pending entries after some ID, up to and including lastID.
type streamPage struct {
	lastID values.StreamID
	// entries has the RESP frame of each entry's fields and values.
	entries map[values.StreamID][]byte
	pending []pendingEntry
}

// createStream creates the destination's key, which may have to remain without entries.
func (c *streamCopier) createStream(ctx context.Context, s *session) error {
	c.consumers, c.deliveredIDs = map[string]map[string]bool{}, map[string]values.StreamID{}
	reset := s.Destination.buildCommand("XSETID", "0-0")
	if !s.Destination.PredatesRedis7 {
		reset = append(reset, "ENTRIESADDED", "0")
	}
	_, err := s.Destination.writeAll(ctx, s.Destination.buildCommand("XADD", "MAXLEN", "0", "0-1", "", ""), reset)
	return err
}

func (c *streamCopier) runStep(ctx context.Context, s *session) (progress, error) {
	// Only XSETID, which invalidates the copy, can move the last ID below a pending one. So the first step checks that.
	var highestPendingID values.StreamID
	if c.consumers == nil {
		err := c.createStream(ctx, s)
		if err == nil {
			highestPendingID, err = readHighestPendingID(ctx, s.Origin)
		}
		if err != nil {
			return 0, err
		}
	}
	replies, err := s.Origin.readAll(ctx, command{"XINFO", "STREAM", s.Origin.Key})
	if err != nil {
		return 0, err
	}
	info := replies[0]
	lastID := values.ParseIDReply(resp.Field(info, "last-generated-id"))
	if resp.Int(resp.Field(info, "iids-tracked")) > 0 || highestPendingID.CompareTo(lastID) > 0 {
		return 0, errUnsupported
	}
	firstEntry := resp.Field(info, "first-entry")
	if len(c.placeholderIDs) > 0 || !bytes.Equal(firstEntry, c.firstEntry) || resp.IsNull(firstEntry) {
		if err := s.WaitForChanges(ctx); err != nil { // which records each claim of an entry that is about to be removed
			return 0, err
		}
	}
	c.firstEntry = firstEntry
	changed := s.takeChanges()
	groups, err := c.syncGroups(ctx, s, changed.commands)
	if err != nil {
		return 0, err
	}
	if !s.hasPositions {
		if err := c.copyDeliveries(ctx, s, groups); err != nil {
			return 0, err
		}
	}
	var namedIDs []values.StreamID // by commands that delete entries
	for text := range changed.members {
		if id, isValid := values.ParseStreamID(text); isValid && id.CompareTo(c.copiedID) <= 0 {
			namedIDs = append(namedIDs, id)
		}
	}
	deletedIDs, err := c.findDeletedEntries(ctx, s, namedIDs)
	if err != nil {
		return 0, err
	}
	if err := c.copyPendingEntries(ctx, s, changed.pendingIDs, namedIDs); err != nil {
		return 0, err
	}
	if err := c.removeEntries(ctx, s, firstEntry, deletedIDs); err != nil {
		return 0, err
	}
	if c.copiedID.CompareTo(lastID) < 0 {
		if err := c.copyPage(ctx, s, lastID); err != nil || c.copiedID != lastID {
			return progressBehind, err
		}
	}
	if err := c.copyMetadata(ctx, s, info, groups); err != nil || len(c.placeholderIDs) > 0 {
		return progressLagging, err
	}
	return progressSynced, nil
}

// findDeletedEntries returns the placeholders, and those of ids that the origin lacks.
func (c *streamCopier) findDeletedEntries(ctx context.Context, s *session, ids []values.StreamID) ([]values.StreamID, error) {
	deletedIDs := c.placeholderIDs
	c.placeholderIDs = nil
	for page := range slices.Chunk(ids, s.page.size) {
		reads := make([]command, len(page))
		for i, id := range page {
			reads[i] = s.Origin.buildCommand("XRANGE", id.String(), id.String())
		}
		replies, err := s.Origin.readAll(ctx, reads...)
		if err != nil {
			return nil, err
		}
		for i, reply := range replies {
			if len(resp.Elements(reply)) == 0 {
				deletedIDs = append(deletedIDs, page[i])
			}
		}
	}
	return deletedIDs, nil
}

// removeEntries removes the destination's entries before firstEntry, which is null if the origin has none, and then
// deletedIDs. In this order, only a deletion that is no trim raises the destination's max-deleted-entry-id.
func (c *streamCopier) removeEntries(ctx context.Context, s *session, firstEntry []byte, deletedIDs []values.StreamID) error {
	trim := s.Destination.buildCommand("XTRIM", "MAXLEN", "0")
	if fields := resp.Elements(firstEntry); len(fields) > 0 {
		if trim = s.Destination.buildCommand("XTRIM", "MINID", string(resp.Text(fields[0]))); s.Destination.PredatesRedis7 { // MINID needs Redis 6.2
			trimmedIDs, err := listEntriesBefore(ctx, s, values.ParseIDReply(fields[0]))
			if err != nil {
				return err
			}
			trim, deletedIDs = nil, append(deletedIDs, trimmedIDs...)
		}
	}
	var writes []command
	if trim != nil {
		writes = append(writes, trim)
	}
	for page := range slices.Chunk(deletedIDs, s.page.maxSize) {
		write := s.Destination.buildCommand("XDEL")
		for _, id := range page {
			write = append(write, id.String())
		}
		writes = append(writes, write)
	}
	_, err := s.Destination.writeAll(ctx, writes...)
	return err
}

// listEntriesBefore returns the IDs of the destination's entries below endID.
func listEntriesBefore(ctx context.Context, s *session, endID values.StreamID) (ids []values.StreamID, err error) {
	for start := (values.StreamID{}); ; start = ids[len(ids)-1].GetSuccessor() {
		reply, err := s.Destination.readOne(ctx, "XRANGE", start.String(), endID.String(), "COUNT", s.page.formatSize())
		previousCount := len(ids)
		for _, entry := range resp.Elements(reply) {
			if id := values.ParseIDReply(resp.Elements(entry)[0]); id != endID {
				ids = append(ids, id)
			}
		}
		if err != nil || len(ids)-previousCount < s.page.size {
			return ids, err
		}
	}
}

// readPage reads from side the page that follows previousID and ends at endID or earlier. It reads the entries first: one
// that is missing then cannot become pending afterwards.
func (c *streamCopier) readPage(ctx context.Context, s *session, side *Side, previousID, endID values.StreamID) (streamPage, error) {
	page := streamPage{lastID: endID, entries: map[values.StreamID][]byte{}}
	start, groups := previousID.GetSuccessor().String(), slices.Collect(maps.Keys(c.consumers))
	reads := []command{side.buildCommand("XRANGE", start, endID.String(), "COUNT", s.page.formatSize())}
	for _, group := range groups {
		reads = append(reads, side.buildCommand("XPENDING", group, start, endID.String(), s.page.formatSize()))
	}
	replies, err := side.readAll(ctx, reads...)
	if err != nil {
		return page, err
	}
	for i, reply := range replies {
		rows := resp.Elements(reply)
		for j, row := range rows {
			fields := resp.Elements(row)
			id := values.ParseIDReply(fields[0])
			if j+1 == s.page.size && id.CompareTo(page.lastID) < 0 {
				page.lastID = id
			}
			if i == 0 {
				page.entries[id] = fields[1]
			} else {
				page.pending = append(page.pending, parsePendingEntry(groups[i-1], fields))
			}
		}
	}
	s.page.observeRead(len(page.entries), len(replies[0]))
	if len(page.entries) == 0 { // only pending entries of deleted entries
		s.page.observeRead(len(page.pending), len(page.pending))
	}
	maps.DeleteFunc(page.entries, func(id values.StreamID, _ []byte) bool { return id.CompareTo(page.lastID) > 0 })
	page.pending = slices.DeleteFunc(page.pending, func(entry pendingEntry) bool { return entry.id.CompareTo(page.lastID) > 0 })
	return page, nil
}

// copyPage copies the page that follows copiedID and ends at endID or earlier.
func (c *streamCopier) copyPage(ctx context.Context, s *session, endID values.StreamID) error {
	page, err := c.readPage(ctx, s, &s.Origin, c.copiedID, endID)
	if err != nil {
		return err
	}
	for _, entry := range page.pending {
		if page.entries[entry.id] == nil {
			page.entries[entry.id] = resp.Command("", "")
			c.placeholderIDs = append(c.placeholderIDs, entry.id)
		}
	}
	writes := make([]command, 0, len(page.entries))
	for _, id := range slices.SortedFunc(maps.Keys(page.entries), values.StreamID.CompareTo) {
		writes = append(writes, append(s.Destination.buildCommand("XADD", id.String()), redisclient.ParseStrings(page.entries[id])...))
	}
	c.copiedID = page.lastID
	return c.writeClaims(ctx, s, writes, page.pending)
}

// verifyPage compares entries, and the owners of pending entries. An entry that only the destination has makes the lengths
// differ. Delivery times and counts are omitted, because they change without being replicated.
func (c *streamCopier) verifyPage(ctx context.Context, s *session) (isLast bool, err error) {
	if c.verifiedID == c.copiedID {
		c.verifiedID = values.StreamID{}
		return true, nil
	}
	expected, err := c.readPage(ctx, s, &s.Origin, c.verifiedID, c.copiedID)
	if err != nil {
		return false, err
	}
	actual, err := c.readPage(ctx, s, &s.Destination, c.verifiedID, expected.lastID)
	if err != nil {
		return false, err
	}
	for id, fields := range expected.entries {
		if id.CompareTo(actual.lastID) <= 0 && !bytes.Equal(fields, actual.entries[id]) {
			return false, errMismatch
		}
	}
	if c.verifiedID = actual.lastID; c.verifiedID == c.copiedID {
		c.verifiedID, isLast = values.StreamID{}, true
	}
	expected.pending = slices.DeleteFunc(expected.pending, func(entry pendingEntry) bool { return entry.id.CompareTo(actual.lastID) > 0 })
	return isLast, c.comparePendingEntries(ctx, s, expected.pending, actual.pending)
}
