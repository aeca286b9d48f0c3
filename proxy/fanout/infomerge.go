package fanout

import (
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/slotwise/slotwise/internal/redisclient"
)

// infoSection is a section of INFO that is being merged.
type infoSection redisclient.InfoSection

func parseInfo(text string) (sections []*infoSection) {
	for _, section := range redisclient.ParseInfo(text) {
		sections = append(sections, (*infoSection)(section))
	}
	return sections
}

func (s *infoSection) findField(name string) *redisclient.InfoField {
	if index := slices.IndexFunc(s.Fields, func(f redisclient.InfoField) bool { return f.Name == name }); index >= 0 {
		return &s.Fields[index]
	}
	return nil
}

func (s *infoSection) removeFields(matches func(name string) bool) {
	s.Fields = slices.DeleteFunc(s.Fields, func(f redisclient.InfoField) bool { return matches(f.Name) })
}

// isAdditive reports whether the cluster's value of field is the sum of the primaries' values.
func (s *infoSection) isAdditive(field string) bool {
	contains := func(part string) bool { return strings.Contains(field, part) }
	switch s.Name {
	case "Keyspace", "Commandstats", "Errorstats", "CPU":
		return true
	case "Memory":
		return field == "maxmemory" || field == "maxmemory_human" ||
			!slices.ContainsFunc([]string{"maxmemory", "_perc", "_ratio", "mem_allocator", "total_system", "_time", "number_of"}, contains)
	case "Stats":
		return !slices.ContainsFunc([]string{"_perc", "latest_", "current_", "io_threads", "instantaneous_eventloop"}, contains)
	case "Persistence":
		return field == "rdb_changes_since_last_save" || strings.HasSuffix(field, "_in_progress") || strings.HasSuffix(field, "_scheduled")
	}
	return false
}

// mergeFields combines the section with the same section of another primary.
func (s *infoSection) mergeFields(other *infoSection) {
	for _, added := range other.Fields {
		merged := s.findField(added.Name)
		switch {
		case strings.HasSuffix(added.Name, "_status") && added.Value != "ok" && merged != nil:
			merged.Value = added.Value
		case added.Name == "connected_slaves" && merged != nil:
			// WAIT can count on as many replicas as the shard with the fewest has.
			merged.Value = formatNumber(min(parseNumber(merged.Value), parseNumber(added.Value)), "")
		case !s.isAdditive(added.Name):
		case merged == nil:
			s.Fields = append(s.Fields, added)
		case strings.Contains(merged.Value, "="):
			merged.Value = addLists(merged.Value, added.Value)
		case !math.IsNaN(parseNumber(merged.Value)):
			merged.Value = formatNumber(parseNumber(merged.Value)+parseNumber(added.Value), merged.Value)
		}
	}
}

// addLists adds, item by item, two values of the form "calls=3,usec=20,usec_per_call=6.67".
func addLists(a, b string) string {
	merged, added := parseList(a), parseList(b)
	computeMean := func(name, weight string) float64 {
		return (merged[name]*merged[weight] + added[name]*added[weight]) / max(merged[weight]+added[weight], 1)
	}
	items := strings.Split(a, ",")
	for i, item := range items {
		name, value, _ := strings.Cut(item, "=")
		total := merged[name] + added[name]
		switch name {
		case "usec_per_call":
			total = computeMean(name, "calls")
		case "avg_ttl":
			total = computeMean(name, "expires")
		}
		if !math.IsNaN(total) {
			items[i] = name + "=" + formatNumber(total, value)
		}
	}
	return strings.Join(items, ",")
}

// parseList parses a value of the form "keys=3,expires=1".
func parseList(list string) map[string]float64 {
	values := map[string]float64{}
	for item := range strings.SplitSeq(list, ",") {
		name, value, _ := strings.Cut(item, "=")
		values[name] = parseNumber(value)
	}
	return values
}

// parseNumber returns NaN for text that is no number.
func parseNumber(text string) float64 {
	n, err := strconv.ParseFloat(text, 64)
	if err != nil {
		return math.NaN()
	}
	return n
}

// formatNumber formats n with as many decimals as example has.
func formatNumber(n float64, example string) string {
	_, decimals, _ := strings.Cut(example, ".")
	return strconv.FormatFloat(n, 'f', len(decimals), 64)
}

// formatByteCount formats n bytes as in INFO's _human fields.
func formatByteCount(n float64) string {
	if n < 1024 {
		return fmt.Sprintf("%.0fB", n)
	}
	power := min(int(math.Log2(n)/10), 5)
	return fmt.Sprintf("%.2f%c", n/math.Pow(1024, float64(power)), "BKMGTP"[power])
}
