package databases

import (
	"context"
	"fmt"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/slotwise/slotwise/internal/recordstore"
	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/slots"
)

// inspectTimeout bounds the counting of all databases.
const inspectTimeout = 10 * time.Second

// Report describes an emulated database in slotwise status.
type Report struct {
	Database int `json:"database"`
	// Keys is nil if the keys could not be counted.
	Keys *int64 `json:"keys"`
	// NativeKeys counts the keys in the nodes' own database of this index, which clients cannot see.
	NativeKeys int64 `json:"native_keys"`
}

// Inspect returns a report for each emulated database of the cluster that consists of shards. It changes nothing.
func Inspect(ctx context.Context, config redisclient.Config, shards []*redisclient.Shard) ([]Report, error) {
	router := &redisclient.Router{Config: config, GetShards: func() []*redisclient.Shard { return shards }, RetryTimeout: recordstore.RetryInterval}
	defer router.CloseIdle()
	ctx, cancel := context.WithTimeout(ctx, inspectTimeout)
	defer cancel()
	markerContext, cancelMarkers := context.WithTimeout(ctx, recordstore.Timeout)
	defer cancelMarkers()
	emulated, err := ReadMarked(markerContext, router)
	if err != nil {
		return nil, fmt.Errorf("cannot list the markers of emulated databases: %w", err)
	} else if len(emulated) == 0 {
		return []Report{}, nil
	}
	keyCounts, nativeCounts := map[int]int64{}, map[int]int64{}
	for _, shard := range shards {
		info, err := router.DoOnNode(ctx, shard.Primary, 0, "INFO", "keyspace")
		if err != nil {
			return nil, fmt.Errorf("cannot read the databases of %s: %w", shard.Primary.Address, err)
		}
		for database, count := range redisclient.ParseInfo(string(resp.Text(info))).KeyCounts() {
			nativeCounts[database] += count
		}
	}
	var scanErr error
	for i := 0; scanErr == nil && i < len(shards); i++ {
		scanErr = router.ScanNode(ctx, shards[i].Primary, slots.AllDatabasesPattern, func(key []byte) {
			_, database := slots.CutDatabasePrefix(key)
			keyCounts[database]++
		})
	}
	reports := make([]Report, len(emulated))
	for i, database := range emulated {
		if reports[i] = (Report{Database: database, NativeKeys: nativeCounts[database]}); scanErr == nil {
			reports[i].Keys = new(keyCounts[database])
		}
	}
	return reports, nil
}

// FormatTable returns a blank line and a row for each of reports, or "" if there are none.
func FormatTable(reports []Report) string {
	if len(reports) == 0 {
		return ""
	}
	var text strings.Builder
	rows := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	fmt.Fprintln(rows, "\nEMULATED DATABASE\tKEYS")
	var note string
	for _, report := range reports {
		if report.Keys == nil {
			note = "The keys were not counted: the control user lacks +scan, or the scan took too long.\n"
			fmt.Fprintf(rows, "%d\t?\n", report.Database)
		} else {
			fmt.Fprintf(rows, "%d\t%d\n", report.Database, *report.Keys)
		}
	}
	rows.Flush()
	return text.String() + note
}
