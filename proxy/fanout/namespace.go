package fanout

import (
	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/cursor"
	"github.com/slotwise/slotwise/proxy/namespace"
	"github.com/slotwise/slotwise/proxy/task"
	"github.com/slotwise/slotwise/slots"
)

// flushNamespace serves FLUSHALL in a namespace.
func (s *server) flushNamespace(t *task.Task) []byte {
	if reply := s.Namespaces.FlushListedDatabases(t); reply != nil {
		return reply
	}
	return s.repeatDeletion(t, s.Namespaces.FlushScannedDatabases)
}

// flushDatabase serves FLUSHDB. In a namespace it needs only one shard.
func (s *server) flushDatabase(t *task.Task) []byte {
	if s.KeyMapper.IsNamespace() {
		return s.Namespaces.FlushDatabase(t)
	}
	return s.flushKeys(t)
}

// scanNamespace serves SCAN in a namespace, where one slot has all keys of the database.
func (s *server) scanNamespace(t *task.Task, clientCursor uint64) []byte {
	slot := slots.Of(s.KeyMapper.GetNamespaceTag(t.Database))
	if clientCursor == 0 || namespace.IsHashCursor(clientCursor) {
		if reply := s.scanByHash(t, slot, clientCursor); reply != nil {
			return reply
		}
	}
	// A node before Redis 7.4 also visits all its other keys.
	return s.scanSparseKeys(t, cursor.NewSlotSet(redisclient.Range{First: slot, Last: slot}), clientCursor)
}

// scanByHash returns the reply to SCAN from a listing of slot, or nil if the scan must use a node's cursor.
func (s *server) scanByHash(t *task.Task, slot slots.Slot, clientCursor uint64) []byte {
	count, pattern := parseScanOptions(t.Args)
	request := namespace.ScanRequest{Cursor: clientCursor, Count: count}
	for i := 2; i+1 < len(t.Args); i += 2 {
		if resp.IsKeyword(t.Args[i], "type") {
			request.Type = t.Args[i+1]
		} else if !resp.IsKeyword(t.Args[i], "count") && !resp.IsKeyword(t.Args[i], "match") {
			return nil
		}
	}
	// A node checks the user's permission and the options.
	probe := overrideOption(s.mapScanArgs(t, pattern), "COUNT", []byte("1"))
	probe[1] = []byte("0")
	if reply := t.Send(task.Request{Session: t.Session, Frame: resp.AppendArgs(nil, probe)}, task.Target{Slot: slot}).Reply; resp.IsError(reply) {
		return reply
	}
	page, failure := s.Namespaces.ScanByHash(t, request)
	if page == nil {
		return failure
	}
	for i, key := range page.Keys {
		page.Keys[i] = resp.AppendBulk(nil, key)
	}
	return formatPage(page.Cursor, s.KeyMapper.RestoreKeyList(page.Keys, pattern, t.Database))
}
