package fanout

import (
	"slices"
	"strconv"

	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/cursor"
	"github.com/slotwise/slotwise/proxy/task"
)

// maxScanSteps bounds the calls of scanSlots in scanSparseKeys.
const maxScanSteps = 64

// scanKeys serves SCAN.
func (s *server) scanKeys(t *task.Task) []byte {
	clientCursor, err := strconv.ParseUint(string(t.Args[1]), 10, 64)
	if err != nil {
		return resp.Error("ERR invalid cursor")
	}
	if s.KeyMapper.IsNamespace() {
		return s.scanNamespace(t, clientCursor)
	}
	if s.sharesNodeDatabase(t) {
		return s.scanSparseKeys(t, cursor.AllSlots, clientCursor)
	}
	return s.scanSlots(t, cursor.AllSlots, clientCursor)
}

// scanSparseKeys is scanSlots for a client that may see only few of the keys that the nodes visit. The scan goes on, in
// growing steps, until it has found enough.
func (s *server) scanSparseKeys(t *task.Task, scope cursor.SlotSet, clientCursor uint64) []byte {
	clientArgs := t.Args
	count, _ := parseScanOptions(clientArgs)
	var keys [][]byte
	for stepCount, stepSize := 1, min(count, walkPageSize); ; stepCount++ {
		if stepSize != count {
			t.Args = overrideOption(clientArgs, "COUNT", strconv.AppendInt(nil, stepSize, 10))
		}
		reply := s.scanSlots(t, scope, clientCursor)
		if resp.IsError(reply) {
			return reply
		}
		page := resp.Elements(reply)
		clientCursor, _ = strconv.ParseUint(string(resp.Text(page[0])), 10, 64)
		if keys = resp.AppendElements(keys, page[1]); clientCursor == 0 || 2*int64(len(keys)) >= count || stepCount == maxScanSteps {
			return formatPage(clientCursor, keys)
		}
		stepSize = max(stepSize, 2*min(stepSize, redisclient.ScanCount/2))
		t.RestartTimeout(t.Now())
	}
}

// scanSlots serves a SCAN of the keys in scope, which is cursor.AllSlots or one slot.
func (s *server) scanSlots(t *task.Task, scope cursor.SlotSet, clientCursor uint64) []byte {
	if failure := t.AwaitSlotCoverage(); failure != nil {
		return failure
	}
	clientCount, pattern := parseScanOptions(t.Args)
	args := s.mapScanArgs(t, pattern)
	formatRequest := func(nodeCursor uint64, count int64) []byte {
		args[1] = strconv.AppendUint(nil, nodeCursor, 10)
		return resp.AppendArgs(nil, overrideOption(args, "COUNT", strconv.AppendInt(nil, count, 10)))
	}
	next, keys, err := s.Cursors.ScanKeyspace(&scannedCluster{s, t, formatRequest, cursor.ParsePage}, scope, clientCursor, clientCount)
	if err != nil {
		return resp.Error(err.Error())
	}
	return formatPage(next, s.KeyMapper.RestoreKeyList(keys, pattern, t.Database))
}

// parseScanOptions returns the COUNT and MATCH options of a SCAN, or their defaults. A node reports invalid ones.
func parseScanOptions(args [][]byte) (count int64, pattern []byte) {
	count, pattern = cursor.DefaultCount, []byte("*")
	for i := 2; i+1 < len(args); i += 2 {
		if resp.IsKeyword(args[i], "count") {
			count, _ = resp.ParseInt(args[i+1])
		} else if resp.IsKeyword(args[i], "match") {
			pattern = args[i+1]
		}
	}
	return count, pattern
}

// mapScanArgs returns a copy of the arguments of the client's SCAN, in which pattern is mapped to stored names.
func (s *server) mapScanArgs(t *task.Task, pattern []byte) [][]byte {
	if s.KeyMapper.RenamesKeysOf(t.Database) {
		return overrideOption(t.Args, "MATCH", s.KeyMapper.MapPattern(pattern, t.Database))
	}
	return slices.Clone(t.Args)
}

// overrideOption returns a copy of the arguments of a SCAN with a last option, which takes precedence. A node still rejects invalid ones.
func overrideOption(args [][]byte, name string, value []byte) [][]byte {
	return slices.Insert(slices.Clone(args), len(args)-len(args)%2, []byte(name), value)
}

// formatPage returns the reply to a SCAN. keys are frames.
func formatPage(clientCursor uint64, keys [][]byte) []byte {
	return cursor.FormatPage(clientCursor, resp.Array(keys...))
}
