package fanout

import (
	"fmt"
	"strings"

	"github.com/slotwise/slotwise/internal/namespaces"
	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/proxy/namespace"
	"github.com/slotwise/slotwise/proxy/task"
)

// correctKeyspace makes the merged Keyspace section describe the keys that the client can see. It leaves out a
// database that it cannot count.
func (s *server) correctKeyspace(t *task.Task, section *infoSection) {
	if !s.KeyMapper.IsNamespace() {
		s.recountKeyspace(t, section)
	}
	field := section.findField("db0")
	if field == nil { // namespaces are stored in database 0
		section.removeFields(func(string) bool { return s.KeyMapper.IsNamespace() })
		return
	}
	t.RestartTimeout(t.Now() + infoTimeout - t.Routing.WaitTimeout)
	record, _ := s.Namespaces.ReadRecord(t) // after a failure it has the namespaces that the proxy knows
	if name := s.KeyMapper.GetMapping().Namespace(); name != "" {
		entry, _ := record.FindEntry(name)
		entry.Name, section.Fields = name, nil
		databases, _ := s.Namespaces.GetStatistics(t, entry, infoTimeout)
		for _, database := range databases {
			section.Fields = append(section.Fields, redisclient.InfoField{Name: fmt.Sprint("db", database.Database), Value: formatStatistics(database)})
		}
		return
	}
	if t.RestartTimeout(t.Now()); len(s.Namespaces.GetDatabases().ListMarked()) > 0 {
		s.splitDatabases(t, section, record)
		return
	}
	reservedCount, failure := s.queryReservedKeyCount(t, t.Now()+infoTimeout)
	field.Value = addLists(field.Value, fmt.Sprintf("keys=%d", -reservedCount))
	isKnown := failure == nil
	for _, entry := range record.Entries {
		if isKnown {
			field.Value, isKnown = s.subtractNamespace(t, field.Value, entry)
		}
	}
	if !isKnown || parseList(field.Value)["keys"] <= 0 {
		section.removeFields(func(name string) bool { return name == "db0" })
	}
}

func formatStatistics(database namespace.Statistics) string {
	if !database.HasTTLs {
		return fmt.Sprintf("keys=%d", database.Keys)
	}
	return fmt.Sprintf("keys=%d,expires=%d,avg_ttl=%d", database.Keys, database.Expires, database.AverageTTL)
}

// subtractNamespace returns value, which has the form "keys=3,expires=1,avg_ttl=5", without the keys of entry. The
// nodes estimate avg_ttl from samples, so nothing can be subtracted from it.
func (s *server) subtractNamespace(t *task.Task, value string, entry namespaces.Entry) (remainder string, isKnown bool) {
	databases, isKnown := s.Namespaces.GetStatistics(t, entry, infoTimeout)
	counts := parseList(value)
	keyCount, volatileCount := int64(counts["keys"]), int64(counts["expires"])
	for _, database := range databases {
		keyCount, volatileCount = keyCount-database.Keys, volatileCount-database.Expires
	}
	return replaceKeyCounts(value, keyCount, max(min(volatileCount, keyCount), 0)), isKnown
}

// replaceKeyCounts returns value, which has the form "keys=3,expires=1,avg_ttl=5", with other counts.
func replaceKeyCounts(value string, keyCount, volatileCount int64) string {
	items := strings.Split(value, ",")
	for i, item := range items {
		switch name, _, _ := strings.Cut(item, "="); {
		case name == "keys":
			items[i] = fmt.Sprint("keys=", keyCount)
		case name == "expires":
			items[i] = fmt.Sprint("expires=", volatileCount)
		case name == "avg_ttl" && volatileCount == 0:
			items[i] = "avg_ttl=0"
		}
	}
	return strings.Join(items, ",")
}
