package fanout

import (
	"strconv"
	"strings"
	"time"

	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/keycount"
	"github.com/slotwise/slotwise/proxy/task"
)

// countLastingKeys returns the number of keys in each of the nodes' databases, without the temporary keys of cross-slot
// commands. Both results are nil if no user can run the script for that.
func (s *server) countLastingKeys(t *task.Task, deadline time.Duration) (counts map[int]keycount.Counts, failure []byte) {
	queryCounts := func(session task.Session) ([]task.Result, []byte) {
		request := task.Request{Session: session, Deadline: deadline}
		results, failure := s.queryKeyCounts(t, request, keycount.Quick.FormatFrame)
		if keycount.NeedsFullScope(failure) {
			return s.queryKeyCounts(t, request, keycount.Full.FormatFrame)
		}
		return results, failure
	}
	results, failure := queryCounts(s.Worker.GetControlSession())
	// Clients take key leases as their own users even if the control user may not run scripts.
	if failure != nil && resp.HasCode(failure, "NOPERM") && s.KeyMapper.GetNodeDatabase(t.Database) == 0 {
		results, failure = queryCounts(t.Session)
	}
	if failure != nil && resp.HasAnyCode(failure, "CLUSTERDOWN", "BUSY") {
		return nil, failure
	} else if failure != nil {
		return nil, nil
	}
	counts = map[int]keycount.Counts{}
	for _, result := range results {
		keycount.AddCounts(counts, result.Reply)
	}
	return counts, nil
}

// parseDatabaseIndex returns the index in the name of a field of the section Keyspace, such as "db3".
func parseDatabaseIndex(name string) int {
	database, _ := strconv.Atoi(strings.TrimPrefix(name, "db"))
	return database
}

// setKeyCounts replaces the counts in a merged Keyspace section, and removes the databases that have no keys.
func (s *infoSection) setKeyCounts(counts map[int]keycount.Counts) {
	getCounts := func(name string) keycount.Counts { return counts[parseDatabaseIndex(name)] }
	s.removeFields(func(name string) bool { return getCounts(name).Keys == 0 })
	for index := range s.Fields {
		field := &s.Fields[index]
		field.Value = replaceKeyCounts(field.Value, getCounts(field.Name).Keys, getCounts(field.Name).Expires)
	}
}
