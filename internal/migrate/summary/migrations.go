package summary

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/slotwise/slotwise/internal/migrate/cutover"
	"github.com/slotwise/slotwise/internal/migrate/gate"
	"github.com/slotwise/slotwise/internal/printable"
	"github.com/slotwise/slotwise/internal/recordstore"
	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/resp"
)

const listTimeout = 5 * time.Second

// recordKeyPattern matches the start of each key of one migration, and captures its ID.
var recordKeyPattern = regexp.MustCompile(`^` + recordstore.MigrationPrefix + `\{([0-9a-f]{16})\}`)

// Migration is one migration into the cluster. Its JSON form is a public format.
type Migration struct {
	ID string `json:"id"`
	// Source and KeyMapping are empty until migrate has run.
	Source     string `json:"source"`
	KeyMapping string `json:"key_mapping"`
	Phase      string `json:"phase"`
	// Stage, DoneKeys and TotalKeys are those of Progress. LagMilliseconds is nil if the lag is unknown.
	Stage           string `json:"stage"`
	DoneKeys        int64  `json:"done_keys"`
	TotalKeys       int64  `json:"total_keys"`
	LagMilliseconds *int64 `json:"lag_ms"`
	// The remaining fields describe the live proxies.
	ProxyCount     int                   `json:"proxies"`
	EvaluatedCount uint64                `json:"evaluated"`
	FailureCount   uint64                `json:"would_fail"`
	SkippedCount   uint64                `json:"skipped"`
	Failures       []gate.TrafficFailure `json:"examples"`
}

// FormatPhase returns the public name of state.
func FormatPhase(state cutover.State) string { return cmp.Or(string(state), "pending") }

// ListMigrations returns the migrations that have a record or a live proxy, by ascending ID.
func ListMigrations(ctx context.Context, config redisclient.Config, shards []*redisclient.Shard) ([]Migration, error) {
	ctx, cancel := context.WithTimeout(ctx, listTimeout)
	defer cancel()
	router := recordstore.NewRouter(config, func() []*redisclient.Shard { return shards })
	defer router.CloseIdle()
	indexKeys, err := cutover.ListIndexKeys(ctx, router)
	if err != nil {
		return nil, err
	}
	migrations, previousID := []Migration{}, ""
	for _, key := range slices.Sorted(slices.Values(indexKeys)) {
		match := recordKeyPattern.FindStringSubmatch(key)
		if match == nil || match[1] == previousID {
			continue
		}
		previousID = match[1]
		migration, err := readMigration(ctx, router, match[0])
		if err != nil {
			return nil, err
		}
		if migration.ID = match[1]; migration.Source != "" || migration.ProxyCount > 0 {
			migrations = append(migrations, migration)
		}
	}
	return migrations, nil
}

func readMigration(ctx context.Context, router *redisclient.Router, recordKey string) (Migration, error) {
	reply, recordErr := router.DoIdempotent(ctx, recordKey, "GETRANGE", recordKey, "0", "-1")
	var record cutover.Record
	_ = json.Unmarshal(resp.Text(reply), &record) // a missing record has no state
	reply, progressErr := router.DoIdempotent(ctx, recordKey, FormatProgressCommand(recordKey)...)
	progress := ParseProgress(reply)
	members, rosterErr := cutover.ReadRoster(ctx, router, recordKey)
	m := Migration{
		Source: record.Source, KeyMapping: record.KeyMapping, Phase: FormatPhase(record.State),
		Stage: progress.Stage, DoneKeys: progress.DoneKeys, TotalKeys: progress.TotalKeys, Failures: []gate.TrafficFailure{},
	}
	if progress.LagMilliseconds != UnknownLag {
		m.LagMilliseconds = &progress.LagMilliseconds
	}
	for _, member := range members {
		if member.IsLive() {
			var report gate.ProxyReport
			_, _ = member.DecodePart(gate.ProxyReportPart, &report) // a proxy without a valid report has no counts
			m.addReport(&report)
		}
	}
	return m, cmp.Or(recordErr, progressErr, rosterErr)
}

func (m *Migration) addReport(report *gate.ProxyReport) {
	m.ProxyCount++
	m.EvaluatedCount += report.EvaluatedCount
	m.FailureCount += report.FailureCount
	m.SkippedCount += report.SkippedCount
	for _, failure := range report.Failures {
		if index := slices.IndexFunc(m.Failures, func(f gate.TrafficFailure) bool { return f.Subject == failure.Subject }); index >= 0 {
			m.Failures[index].Count += failure.Count
		} else {
			m.Failures = append(m.Failures, failure)
		}
	}
}

// FormatMigrations returns a paragraph for each of migrations.
func FormatMigrations(migrations []Migration) string {
	var text strings.Builder
	for _, m := range migrations {
		fmt.Fprintf(&text, "\nMigration %s", m.ID)
		if m.Source != "" {
			text.WriteString(printable.Escape(fmt.Sprintf(" from %s (key mapping: %s)", m.Source, m.KeyMapping)))
		}
		fmt.Fprintf(&text, "\n  Phase: %s. Proxies: %d.\n", printable.Escape(m.Phase), m.ProxyCount)
		switch {
		case m.LagMilliseconds != nil:
			fmt.Fprintf(&text, "  Lag: %s.\n", time.Duration(*m.LagMilliseconds)*time.Millisecond)
		case m.Stage != "":
			fmt.Fprintf(&text, "  Lag: unknown; %s, at %d of %d keys.\n", printable.Escape(m.Stage), m.DoneKeys, m.TotalKeys)
		case m.Phase != string(cutover.StateCommitted):
			text.WriteString("  Lag: unknown; migrate is not running.\n")
		}
		if m.ProxyCount > 0 {
			fmt.Fprintf(&text, "  Would fail on the cluster: %d of %d evaluated commands (%d skipped).\n", m.FailureCount, m.EvaluatedCount, m.SkippedCount)
		}
		for _, failure := range m.Failures {
			fmt.Fprintf(&text, "  - %s\n", printable.Escape(failure.String()))
		}
	}
	return text.String()
}
