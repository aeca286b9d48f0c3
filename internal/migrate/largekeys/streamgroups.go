package largekeys

import (
	"context"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"

	"github.com/slotwise/slotwise/internal/migrate/values"
	"github.com/slotwise/slotwise/internal/resp"
)

// pendingOwner is the part of a pending entry that changes only by replicated commands.
type pendingOwner struct {
	group    string
	id       values.StreamID
	consumer string
}

// pendingEntry is a row of XPENDING.
type pendingEntry struct {
	pendingOwner
	idleMilliseconds, deliveryCount int64
}

func parsePendingEntry(group string, fields [][]byte) pendingEntry {
	return pendingEntry{pendingOwner{group, values.ParseIDReply(fields[0]), string(resp.Text(fields[1]))}, resp.Int(fields[2]), resp.Int(fields[3])}
}

// readHighestPendingID returns the highest ID that is pending in any group of origin, or 0-0.
func readHighestPendingID(ctx context.Context, origin Side) (highestID values.StreamID, err error) {
	replies, err := origin.readAll(ctx, command{"XINFO", "GROUPS", origin.Key})
	if err != nil {
		return highestID, err
	}
	var reads []command
	for _, group := range resp.Elements(replies[0]) {
		reads = append(reads, origin.buildCommand("XPENDING", resp.FieldText(group, "name")))
	}
	summaries, err := origin.readAll(ctx, reads...)
	for _, summary := range summaries {
		if fields := resp.Elements(summary); len(fields) > 2 && values.ParseIDReply(fields[2]).CompareTo(highestID) > 0 {
			highestID = values.ParseIDReply(fields[2])
		}
	}
	return highestID, err
}

// syncGroups applies removals, which are XGROUP DESTROY and DELCONSUMER, and then creates the groups that the destination
// lacks. It returns the origin's groups as XINFO GROUPS does. A pending entry that is created after a removal has been
// recorded after it too.
func (c *streamCopier) syncGroups(ctx context.Context, s *session, removals []recordedCommand) (groups [][]byte, err error) {
	var writes []command
	for _, removal := range removals {
		arguments := removal.arguments
		if group := arguments[3]; strings.EqualFold(arguments[1], "DESTROY") {
			delete(c.consumers, group)
		} else if len(arguments) == 5 {
			delete(c.consumers[group], arguments[4])
		} else {
			continue
		}
		writes = append(writes, slices.Concat(arguments[:2], command{s.Destination.Key}, arguments[3:]))
	}
	replies, err := s.Origin.readAll(ctx, command{"XINFO", "GROUPS", s.Origin.Key})
	if err != nil {
		return nil, err
	}
	groups = resp.Elements(replies[0])
	for _, group := range groups {
		if name := resp.FieldText(group, "name"); c.consumers[name] == nil {
			c.consumers[name] = map[string]bool{}
			writes = append(writes, command{"XGROUP", "CREATE", s.Destination.Key, name, "0"})
		}
	}
	_, err = s.Destination.writeAll(ctx, writes...)
	return groups, err
}

// copyPendingEntries copies the pending entries with the IDs in idsByGroup again, as far as they have been copied before.
// It also removes those of deletedIDs that are no longer pending, since XDELEX and XACKDEL can act on every group.
func (c *streamCopier) copyPendingEntries(ctx context.Context, s *session, idsByGroup map[string]map[values.StreamID]struct{}, deletedIDs []values.StreamID) error {
	var owners []pendingOwner
	for group := range c.consumers {
		for _, id := range slices.AppendSeq(slices.Clone(deletedIDs), maps.Keys(idsByGroup[group])) {
			if id.CompareTo(c.copiedID) <= 0 {
				owners = append(owners, pendingOwner{group: group, id: id})
			}
		}
	}
	for page := range slices.Chunk(owners, s.page.maxSize) {
		reads := make([]command, len(page))
		for i, owner := range page {
			reads[i] = s.Origin.buildCommand("XPENDING", owner.group, owner.id.String(), owner.id.String(), "1")
		}
		replies, err := s.Origin.readAll(ctx, reads...)
		if err != nil {
			return err
		}
		var acknowledgements []command
		var entries []pendingEntry
		for i, owner := range page {
			if rows := resp.Elements(replies[i]); len(rows) == 0 {
				acknowledgements = append(acknowledgements, s.Destination.buildCommand("XACK", owner.group, owner.id.String()))
			} else if _, isClaimed := idsByGroup[owner.group][owner.id]; isClaimed {
				entries = append(entries, parsePendingEntry(owner.group, resp.Elements(rows[0])))
			}
		}
		if err := c.writeClaims(ctx, s, acknowledgements, entries); err != nil {
			return err
		}
	}
	return nil
}

// copyDeliveries copies the pending entries that XREADGROUP has created since the last call, which only a replication
// stream would name. They lie between the previous and the current last-delivered-id of each of groups.
func (c *streamCopier) copyDeliveries(ctx context.Context, s *session, groups [][]byte) error {
	for _, group := range groups {
		name, deliveredID := resp.FieldText(group, "name"), values.ParseIDReply(resp.Field(group, "last-delivered-id"))
		endID := slices.MinFunc([]values.StreamID{deliveredID, c.copiedID}, values.StreamID.CompareTo)
		for previousID := c.deliveredIDs[name]; previousID.CompareTo(endID) < 0; {
			reply, err := s.Origin.readOne(ctx, "XPENDING", name, previousID.GetSuccessor().String(), endID.String(), formatInteger(int64(s.page.maxSize)))
			if err != nil {
				return err
			}
			var entries []pendingEntry
			for _, row := range resp.Elements(reply) {
				entries = append(entries, parsePendingEntry(name, resp.Elements(row)))
			}
			if err := c.writeClaims(ctx, s, nil, entries); err != nil {
				return err
			}
			if previousID = endID; len(entries) == s.page.maxSize {
				previousID = entries[len(entries)-1].id
			}
		}
		c.deliveredIDs[name] = deliveredID
	}
	return nil
}

// writeClaims runs writes on the destination, and then creates or replaces entries there.
func (c *streamCopier) writeClaims(ctx context.Context, s *session, writes []command, entries []pendingEntry) error {
	firstClaimIndex := len(writes)
	for _, entry := range entries {
		if entry.consumer == "" && entry.idleMilliseconds < 0 {
			return errUnsupported
		}
		c.consumers[entry.group][entry.consumer] = true
		writes = append(writes, s.Destination.buildCommand("XCLAIM", entry.group, entry.consumer, "0", entry.id.String(),
			"IDLE", formatInteger(entry.idleMilliseconds), "RETRYCOUNT", formatInteger(entry.deliveryCount), "FORCE", "JUSTID"))
	}
	replies, err := s.Destination.writeAll(ctx, writes...)
	if err == nil && slices.ContainsFunc(replies[firstClaimIndex:], func(reply []byte) bool { return len(resp.Elements(reply)) != 1 }) {
		err = fmt.Errorf("%w: XCLAIM changed the pending entry of a deleted entry", errDiverged)
	}
	return err
}

// copyMetadata copies the last ID and the counters in info, the reply to XINFO STREAM, and the positions and consumers of
// groups. The destination must have no entry after that last ID.
func (c *streamCopier) copyMetadata(ctx context.Context, s *session, info []byte, groups [][]byte) error {
	reads := make([]command, len(groups))
	for i, group := range groups {
		reads[i] = command{"XINFO", "CONSUMERS", s.Origin.Key, resp.FieldText(group, "name")}
	}
	consumerLists, err := s.Origin.readAll(ctx, reads...)
	if err != nil {
		return err
	}
	writes := []command{s.Destination.buildCommand("XSETID", resp.FieldText(info, "last-generated-id"))}
	hasCounters := !s.Destination.PredatesRedis7 && !resp.IsNull(resp.Field(info, "entries-added"))
	if hasCounters {
		writes[0] = append(writes[0], "ENTRIESADDED", resp.FieldText(info, "entries-added"), "MAXDELETEDID", resp.FieldText(info, "max-deleted-entry-id"))
	}
	for i, group := range groups {
		name := resp.FieldText(group, "name")
		write := command{"XGROUP", "SETID", s.Destination.Key, name, resp.FieldText(group, "last-delivered-id")}
		if entriesRead := resp.Field(group, "entries-read"); hasCounters && !resp.IsNull(entriesRead) {
			write = append(write, "ENTRIESREAD", string(resp.Text(entriesRead)))
		}
		writes = append(writes, write)
		for _, consumer := range resp.Elements(consumerLists[i]) {
			if consumerName := resp.FieldText(consumer, "name"); !c.consumers[name][consumerName] {
				c.consumers[name][consumerName] = true
				create := command{"XGROUP", "CREATECONSUMER", s.Destination.Key, name, consumerName}
				if s.Destination.PredatesRedis7 { // CREATECONSUMER needs Redis 6.2, and a read of no history creates the consumer too
					create = command{"XREADGROUP", "GROUP", name, consumerName, "STREAMS", s.Destination.Key, values.StreamID{Milliseconds: math.MaxUint64}.String()}
				}
				writes = append(writes, create)
			}
		}
	}
	_, err = s.Destination.writeAll(ctx, writes...)
	return err
}

// comparePendingEntries returns errMismatch if expected and actual differ in an entry that no unapplied change explains.
func (c *streamCopier) comparePendingEntries(ctx context.Context, s *session, expected, actual []pendingEntry) error {
	different := map[pendingOwner]bool{}
	for _, entry := range slices.Concat(expected, actual) {
		if different[entry.pendingOwner] {
			delete(different, entry.pendingOwner)
		} else {
			different[entry.pendingOwner] = true
		}
	}
	if len(different) == 0 {
		return nil
	}
	if err := s.WaitForChanges(ctx); err != nil {
		return err
	}
	s.tracker.mutex.Lock()
	defer s.tracker.mutex.Unlock()
	changed := &s.key.changes
	for owner := range different {
		_, isClaimed := changed.pendingIDs[owner.group][owner.id]
		isDelivered := !s.hasPositions && owner.id.CompareTo(c.deliveredIDs[owner.group]) > 0
		if !isClaimed && !isDelivered && len(changed.members) == 0 && len(changed.commands) == 0 {
			return errMismatch
		}
	}
	return nil
}
