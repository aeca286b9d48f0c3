package slowlog

import (
	"bytes"
	"cmp"
	"slices"
	"sync/atomic"
	"time"

	"github.com/slotwise/slotwise/internal/namespaces"
	"github.com/slotwise/slotwise/internal/recordstore"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/task"
)

// reconfigurationDelay is how long the control plane may take to read the thresholds after a client has set them.
const reconfigurationDelay = 2 * time.Second

// Log is what a proxy knows about the entries in the nodes' logs. The workers share it. Its zero value is ready for use.
type Log struct {
	// isLocked gives one task the use of views and nextIDs.
	isLocked     atomic.Bool
	views        [len(kindNames)]map[entryKey]*view
	nextIDs      [len(kindNames)]int64
	configuredAt atomic.Int64
}

// MarkReconfigured records that a client has changed a threshold at the time now.
func (l *Log) MarkReconfigured(now time.Duration) { l.configuredAt.Store(int64(now)) }

// IsReconfigured reports whether the control plane may not know the thresholds that a client has set.
func (l *Log) IsReconfigured(now time.Duration) bool {
	return l.getConfiguredAt() > 0 && now < l.getConfiguredAt()+reconfigurationDelay
}

func (l *Log) getConfiguredAt() time.Duration { return time.Duration(l.configuredAt.Load()) }

// view is how clients see a node's entry. It does not change once the entry has been read, except by a reset.
type view struct {
	// id is shared by the steps of one client command, which have the same commandID.
	id        int64
	commandID uint64
	// client is nil if it is unknown. frame is the abbreviated command, which has argumentCount arguments.
	client        *Client
	frame         []byte
	argumentCount int
	// repliedAt orders the entries of one second.
	repliedAt time.Duration
	isHidden  bool
}

// viewedEntry is an entry with its view.
type viewedEntry struct {
	*entry
	view *view
}

// readLog returns the visible entries of the log k, newest first. frame is the command that reads it from a node. If
// hidesAll is set, they are hidden from later reads.
func (s *Server) readLog(t *task.Task, k kind, frame []byte, hidesAll bool) (entries []viewedEntry, failure []byte) {
	for !s.Log.isLocked.CompareAndSwap(false, true) {
		if t.Sleep(time.Millisecond); t.IsExpired() {
			return nil, resp.Error("ERR not run: another client's read of the nodes' logs did not finish in time")
		}
	}
	defer s.Log.isLocked.Store(false)
	reads, failure := s.readNodes(t, frame)
	if failure != nil {
		return nil, failure
	}
	s.updateViews(t, k, reads)
	for _, read := range reads {
		for _, e := range read.entries {
			if v := s.Log.views[k][e.entryKey]; !v.isHidden {
				entries, v.isHidden = append(entries, viewedEntry{e, v}), hidesAll
			}
		}
	}
	slices.SortStableFunc(entries, func(a, b viewedEntry) int { return cmp.Compare(b.view.id, a.view.id) })
	return entries, nil
}

// updateViews gives each new entry in reads a view, and discards the views of the entries that the nodes have evicted.
func (s *Server) updateViews(t *task.Task, k kind, reads []*nodeRead) {
	views, idsByCommand := map[entryKey]*view{}, map[uint64]int64{}
	var changedReads []*nodeRead
	for _, read := range reads {
		knownCount := len(views)
		for _, e := range read.entries {
			if v := s.Log.views[k][e.entryKey]; v != nil {
				if views[e.entryKey] = v; !v.isHidden {
					idsByCommand[v.commandID] = v.id
				}
			}
		}
		if len(views)-knownCount < len(read.entries) {
			changedReads = append(changedReads, read)
		}
	}
	if s.Log.views[k] = views; len(changedReads) == 0 {
		return
	}
	newEntries := s.createViews(t, k, changedReads)
	slices.SortStableFunc(newEntries, func(a, b viewedEntry) int {
		return cmp.Or(cmp.Compare(a.timestamp, b.timestamp), cmp.Compare(a.view.repliedAt, b.view.repliedAt))
	})
	for _, e := range newEntries {
		id, isKnown := idsByCommand[e.view.commandID]
		if e.view.id, views[e.entryKey] = id, e.view; (!isKnown || e.view.commandID == 0) && !e.view.isHidden {
			e.view.id, idsByCommand[e.view.commandID] = s.Log.nextIDs[k], s.Log.nextIDs[k]
			s.Log.nextIDs[k]++
		}
	}
}

// createViews returns the entries in reads that have no view, each node's oldest first, with views that have no id.
func (s *Server) createViews(t *task.Task, k kind, reads []*nodeRead) (entries []viewedEntry) {
	origins, conns := s.findCauses(t, k, reads)
	record, _ := s.Namespaces.ReadRecord(t) // after a failure it has the namespaces that the proxy knows
	for _, read := range reads {
		start := len(entries)
		var caller *entry
		for _, e := range read.entries {
			if e.conn.LocalAddress != scriptAddress {
				caller = e
			} else if caller != nil && caller.getKeyCount() >= 0 {
				e.cause, e.isNested = caller.cause, caller.cause != nil
			}
			if s.Log.views[k][e.entryKey] != nil {
				continue
			}
			_, isOwn := conns[e.conn]
			v := s.createClientView(e, origins)
			if v == nil {
				v = s.createNodeView(e, k, isOwn || e.cause != nil, record)
				v.isHidden = v.isHidden || !read.node.IsPrimary // the primary has an entry for each replicated write
			}
			entries = append(entries, viewedEntry{e, v})
		}
		slices.Reverse(entries[start:])
		for index := start + 1; index < len(entries); index++ {
			entries[index].view.repliedAt = max(entries[index].view.repliedAt, entries[index-1].view.repliedAt)
		}
	}
	return entries
}

// createClientView returns the view of e if a known client has caused it, or else nil.
func (s *Server) createClientView(e *entry, origins map[uint64][]byte) *view {
	cause := e.cause
	if cause == nil || cause.Client == nil {
		return nil
	}
	v, shown := &view{client: cause.Client, commandID: cause.CommandID, repliedAt: cause.RepliedAt}, cause.command
	switch {
	case e.isNested:
		// The commands inside the proxy's own scripts are part of the time of those.
		v.isHidden = cause.Role != Forwarded || s.restoreCommand(shown).getKeyCount() < 0 || e.hasReservedKey()
		if shown = e.command; e.conn.LocalAddress == scriptAddress {
			v.client = nil
		}
	case cause.Role == SensitiveStep || slices.ContainsFunc(e.args, func(arg []byte) bool { return string(arg) == redactedText }):
		shown = e.command
	case cause.Role != Forwarded && origins[cause.CommandID] == nil:
		return nil
	case cause.Role != Forwarded:
		shown = parseCommand(origins[cause.CommandID])
	}
	shown = s.restoreCommand(shown)
	v.frame, v.argumentCount = shown.formatFrame(e.inferLimits()), shown.getCount()
	return v
}

// createNodeView returns the view of an entry of the log k whose client is unknown. isOwn: it is from a connection of this proxy.
func (s *Server) createNodeView(e *entry, k kind, isOwn bool, record namespaces.Record) *view {
	shown := s.restoreCommand(e.command)
	v := &view{frame: shown.formatFrame(e.inferLimits()), argumentCount: shown.getCount()}
	switch isInternal := isOwn && (e.isUnrecorded || e.cause != nil && e.cause.Client == nil); {
	case shown.hasReservedKey(), isInternal && e.value < DefaultThresholds[k]:
		v.isHidden = true
	case !isOwn && s.KeyMapper.IsNamespace():
		v.isHidden = !s.KeyMapper.HasNamespaceKey(s.Worker.GetCommands(), e.args, e.omittedCount)
	default: // also if isOwn, since a closed connection of another proxy can have had the same port
		v.isHidden = slices.ContainsFunc(e.args, func(arg []byte) bool { return s.Namespaces.IsHidden(record, arg) })
	}
	return v
}

// restoreCommand undoes key mapping.
func (s *Server) restoreCommand(c command) command {
	return command{s.KeyMapper.RestoreCommand(s.Worker.GetCommands(), c.args, c.omittedCount), c.omittedCount}
}

// hasReservedKey reports whether an argument is a guard key, or a key of the proxy's own.
func (c command) hasReservedKey() bool {
	return slices.ContainsFunc(c.args, func(arg []byte) bool {
		return recordstore.IsReserved(arg) || bytes.HasSuffix(arg, []byte(recordstore.GuardSuffix))
	})
}

// formatEntries returns the frames of entries, except for the steps of the command ownCommandID, which has not finished. The
// steps of any other command become one entry, with the sum of their values.
func formatEntries(entries []viewedEntry, ownCommandID uint64) (frames [][]byte) {
	for len(entries) > 0 {
		first, total := entries[0], int64(0)
		fields := slices.Clone(first.fields)
		timestamp := first.timestamp
		for ; len(entries) > 0 && entries[0].view.id == first.view.id; entries = entries[1:] {
			total, timestamp = total+entries[0].value, min(timestamp, entries[0].timestamp)
		}
		fields[idField], fields[timestampField] = resp.Integer(first.view.id), resp.Integer(timestamp)
		fields[valueField], fields[commandField] = resp.Integer(total), first.view.frame
		if client := first.view.client; client != nil {
			fields[addressField], fields[nameField] = resp.Bulk(client.Address), resp.Bulk(client.Name)
		}
		if len(fields) > argumentCountField && resp.Int(fields[argumentCountField]) == int64(first.getCount()) {
			fields[argumentCountField] = resp.Integer(int64(first.view.argumentCount))
		}
		if first.view.commandID != ownCommandID {
			frames = append(frames, resp.Array(fields...))
		}
	}
	return frames
}
