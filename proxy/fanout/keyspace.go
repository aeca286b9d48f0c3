package fanout

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/slotwise/slotwise/internal/namespaces"
	"github.com/slotwise/slotwise/internal/recordstore"
	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/cursor"
	"github.com/slotwise/slotwise/proxy/task"
)

// maxRandomKeyAttempts bounds the samples that RANDOMKEY takes to find a key that the client can see. Beside other
// databases, one often has few of the keys, so the scan begins after maxSharedAttempts.
const maxRandomKeyAttempts, maxSharedAttempts = 32, 4

var (
	keyCountFrame     = resp.Command("DBSIZE")
	keyspaceInfoFrame = resp.Command("INFO", "keyspace")
)

// listKeys serves KEYS.
func (s *server) listKeys(t *task.Task) []byte {
	t.KeepReplies()
	pattern := t.Args[1]
	keys, failure := s.listStoredKeys(t, resp.Command("KEYS", string(s.KeyMapper.MapPattern(pattern, t.Database))))
	if failure != nil {
		return failure
	}
	return resp.Array(s.KeyMapper.RestoreKeyList(keys, pattern, t.Database)...)
}

// listStoredKeys returns the union of the primaries' replies to the KEYS in frame. It asks them concurrently, and
// if keys move meanwhile, then one by one and again for the slots that move.
func (s *server) listStoredKeys(t *task.Task, frame []byte) (keys [][]byte, failure []byte) {
	sample, failure := s.sampleCluster(t, t.GetDeadline())
	if failure != nil {
		return nil, failure
	}
	results, _, isExact, failure := s.queryAfterSample(t, task.Request{Session: t.Session, Frame: frame, Deadline: t.GetDeadline()}, nil, sample)
	if isExact || failure != nil {
		return removeDuplicates(concatElements(results)), failure
	}
	keys, err := cursor.ListKeys(&scannedCluster{
		server: s, task: t,
		formatRequest: func(uint64, int64) []byte { return frame },
		parseReply:    func(reply []byte) (uint64, []byte, bool) { return 0, reply, true },
	})
	if err != nil {
		return nil, resp.Error(err.Error())
	}
	return removeDuplicates(keys), nil
}

// countKeys serves DBSIZE.
func (s *server) countKeys(t *task.Task) []byte {
	countOtherKeys := func(reservedCount int64) []byte {
		var ownReply []byte
		awaitOwnReply := t.Fork(func(t *task.Task) { ownReply = t.QueryAny(t.Frame) }) // checks the user's permission
		counts, failure := s.countLastingKeys(t, t.GetDeadline())
		switch awaitOwnReply(); {
		case failure != nil:
			return failure
		case counts != nil && !resp.IsError(ownReply):
			return resp.Integer(max(counts[s.KeyMapper.GetNodeDatabase(t.Database)].Keys-reservedCount, 0))
		}
		results, failure := s.queryKeyCounts(t, task.Request{Session: t.Session, Frame: t.Frame, Deadline: t.GetDeadline()}, nil)
		if failure != nil {
			return failure
		}
		return resp.Integer(max(resp.Int(sumIntegers(results))-reservedCount, 0))
	}
	if t.Database != 0 {
		return countOtherKeys(0)
	}
	return s.countAroundReservedKeys(t, countOtherKeys)
}

// countAroundReservedKeys returns the reply of count for the number of Slotwise's own keys. It calls count again if that
// number has changed meanwhile, as when a proxy creates the script store.
func (s *server) countAroundReservedKeys(t *task.Task, count func(reservedCount int64) []byte) []byte {
	reservedCount, failure := s.queryReservedKeyCount(t, t.GetDeadline())
	for failure == nil {
		reply, previousCount := count(reservedCount), reservedCount
		if resp.IsError(reply) {
			return reply
		}
		if reservedCount, failure = s.queryReservedKeyCount(t, t.GetDeadline()); failure == nil && reservedCount == previousCount {
			return reply
		}
	}
	return failure
}

// recountKeyspace replaces the key counts in INFO's merged Keyspace section with exact counts of the stored keys.
// If it cannot get those in time, it empties the section.
func (s *server) recountKeyspace(t *task.Task, section *infoSection) {
	if len(section.Fields) == 0 || !t.Routing.CoversAllSlots() {
		section.Fields = nil
		return
	}
	request := task.Request{Session: s.Worker.GetControlSession(), Frame: keyspaceInfoFrame, Deadline: t.Now() + infoTimeout}
	if counts, failure := s.countLastingKeys(t, request.Deadline); counts != nil || failure != nil {
		section.setKeyCounts(counts)
		return
	}
	// The INFO of Redis 8 includes the keys that an atomic migration is copying. Its clusters have only database 0.
	usesDBSize := !slices.ContainsFunc(section.Fields, func(field redisclient.InfoField) bool { return field.Name != "db0" })
	if usesDBSize {
		request.Frame = keyCountFrame
	}
	results, failure := s.queryKeyCounts(t, request, nil)
	if usesDBSize && failure != nil && resp.HasCode(failure, "NOPERM") {
		request.Frame, usesDBSize = keyspaceInfoFrame, false
		results, _ = s.queryKeyCounts(t, request, nil)
	}
	counts := map[string]int64{}
	for _, result := range results {
		if usesDBSize {
			counts["db0"] += resp.Int(result.Reply)
			continue
		}
		for database, count := range parseKeyCounts(result.Reply) {
			counts[fmt.Sprint("db", database)] += count
		}
	}
	section.removeFields(func(name string) bool { return counts[name] == 0 })
	for index := range section.Fields {
		field := &section.Fields[index]
		_, otherItems, _ := strings.Cut(field.Value, ",")
		field.Value = fmt.Sprintf("keys=%d,%s", counts[field.Name], otherItems)
	}
}

// parseKeyCounts returns the number of keys in each database, given a reply to keyspaceInfoFrame.
func parseKeyCounts(reply []byte) map[int]int64 {
	return redisclient.ParseInfo(string(resp.Text(reply))).KeyCounts()
}

// queryReservedKeyCount returns the number of Slotwise's own keys in database 0, as far as the control user may read them.
func (s *server) queryReservedKeyCount(t *task.Task, deadline time.Duration) (count int64, failure []byte) {
	// Each key gets its own command, since a migrating slot rejects an EXISTS of several.
	queryKeys := func(commands ...[]string) (replies [][]byte) {
		frames, targets := make([][]byte, len(commands)), make([]task.Target, len(commands))
		for i, command := range commands {
			frames[i], targets[i] = resp.Command(command...), task.KeyTarget([]byte(command[1]))
		}
		for _, result := range t.SendFrames(task.Request{Session: s.Worker.GetControlSession(), Deadline: deadline}, frames, targets) {
			if replies = append(replies, result.Reply); resp.IsError(result.Reply) && !resp.HasCode(result.Reply, "NOPERM") {
				failure = result.Reply
			}
		}
		return replies
	}
	isRecordStored := func() bool { return s.KeyMapper.GetRecord() != nil && s.KeyMapper.GetRecord().Stored }
	// The node is asked, because the record may have been created or deleted since it was read.
	replies := queryKeys([]string{"EXISTS", recordstore.KeyRulesKey}, []string{"EXISTS", recordstore.NamespacesKey}, []string{"SMEMBERS", recordstore.MigrationIndexKey})
	exists, isUnknown := resp.Int(replies[0]) == 1, resp.IsError(replies[0])
	if exists && !isRecordStored() || isUnknown && s.KeyMapper.GetRecord() == nil {
		s.syncRuleRecord(t)
	}
	if exists || isUnknown && isRecordStored() {
		count++
	}
	var indexedChecks [][]string
	for _, key := range redisclient.ParseStrings(replies[2]) {
		indexedChecks = append(indexedChecks, []string{"EXISTS", key})
	}
	for _, reply := range append(queryKeys(indexedChecks...), replies[1]) {
		count += resp.Int(reply)
	}
	return count, failure
}

// syncRuleRecord waits until the record of key rules has been read, and restored if it is lost.
func (s *server) syncRuleRecord(t *task.Task) {
	if s.SyncRules != nil && t.AwaitSlotCoverage() == nil {
		t.Await(s.SyncRules)
	}
}

// getRandomKey serves RANDOMKEY. If sampling finds only keys that the client cannot see, it scans for another.
func (s *server) getRandomKey(t *task.Task) []byte {
	getName := func(storedKey []byte) ([]byte, bool) { return s.KeyMapper.GetVisibleName(storedKey, t.Database) }
	readRecord := sync.OnceValue(func() namespaces.Record {
		record, _ := s.Namespaces.ReadRecord(t) // after a failure it has the namespaces that the proxy knows
		return record
	})
	attemptCount := maxRandomKeyAttempts
	if s.sharesNodeDatabase(t) {
		attemptCount = maxSharedAttempts
	}
	for range attemptCount {
		reply := s.pickStoredKey(t)
		if resp.IsError(reply) || resp.IsNull(reply) {
			return reply
		}
		if name, isVisible := getName(resp.Text(reply)); isVisible {
			if reply = resp.AppendBulk(nil, name); t.Database != 0 || !hasNamespaceTag(reply) || !s.Namespaces.IsHiddenName(readRecord(), name) {
				return reply
			}
		}
	}
	if s.KeyMapper.GetNodeDatabase(t.Database) != 0 { // it has only the client's keys, and short-lived reserved ones
		return t.Protocol.Null()
	}
	reply := s.Namespaces.FindPlainKey(t, readRecord(), getName)
	if resp.HasCode(reply, "NOPERM") && len(readRecord().Entries) == 0 && !s.sharesNodeDatabase(t) { // RANDOMKEY in an empty database must not need SCAN
		return t.Protocol.Null()
	}
	return reply
}

// pickStoredKey returns a primary's reply to RANDOMKEY, with a probability that is proportional to its number of keys.
func (s *server) pickStoredKey(t *task.Task) []byte {
	isNull := func(result task.Result) bool { return resp.IsNull(result.Reply) }
	results, failure := t.SendToShards(t.Frame)
	if failure == nil && !slices.ContainsFunc(results, func(result task.Result) bool { return !isNull(result) }) {
		// The only keys may have been moving.
		results, failure = s.queryKeyCounts(t, task.Request{Session: t.Session, Frame: t.Frame, Deadline: t.GetDeadline()}, nil)
	}
	if failure != nil {
		return failure
	}
	results = slices.DeleteFunc(results, isNull)
	targets := make([]task.Target, len(results))
	for index, result := range results {
		targets[index].Node = result.Node
	}
	request := task.Request{Session: s.Worker.GetControlSession(), Frame: keyspaceInfoFrame, Deadline: t.Now() + infoTimeout}
	picked, totalCount := t.Protocol.Null(), int64(0)
	for index, info := range t.SendToEach(request, targets...) {
		count := max(parseKeyCounts(info.Reply)[s.KeyMapper.GetNodeDatabase(t.Database)], 1)
		if totalCount += count; rand.Int64N(totalCount) < count {
			picked = results[index].Reply
		}
	}
	return picked
}

// flushKeys serves FLUSHALL and FLUSHDB. It restores the record of key rules before it replies.
func (s *server) flushKeys(t *task.Task) []byte {
	if s.KeyMapper.IsNamespace() {
		return s.flushNamespace(t)
	}
	s.syncRuleRecord(t)
	mayHaveRecord := s.KeyMapper.IsActive()
	reply := s.repeatDeletion(t, s.flushShards)
	if mayHaveRecord && t.IsCommitted() {
		s.syncRuleRecord(t)
	}
	return reply
}
