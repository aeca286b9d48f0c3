package readiness

import (
	"context"
	"slices"
	"strings"

	"github.com/slotwise/slotwise/internal/check/finding"
	"github.com/slotwise/slotwise/internal/migrate/aclusers"
	"github.com/slotwise/slotwise/internal/migrate/cutover"
	"github.com/slotwise/slotwise/internal/migrate/gate"
	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/resp"
)

// This file checks the state of the source that DUMP does not carry.

// maxRuleCount ends the search for compaction rules.
const maxRuleCount = 100

func isUnknownCommand(err error) bool { return redisclient.HasCode(err, "ERR unknown command") }

// checkSearchIndexes reports the source's search indexes that some primary lacks.
func (s *inspection) checkSearchIndexes(ctx context.Context) (findings []gate.Finding, _ error) {
	for _, database := range s.databases {
		if err := s.source.SelectDatabase(ctx, database); err != nil {
			return nil, err
		}
		reply, err := s.source.Do(ctx, "FT._LIST")
		switch {
		case isUnknownCommand(err):
			return nil, nil
		case redisclient.IsRejected(err):
			return s.countSearchIndexes(ctx, err)
		case err != nil:
			return nil, err
		}
		names := redisclient.ParseStrings(reply)
		for i := 0; i < len(s.shards) && len(names) > 0; i++ {
			reply, _ := s.router.DoOnNode(ctx, s.shards[i].Primary, 0, "FT._LIST") // an error counts as no index
			for _, name := range names {
				if s.KeyMapping != nil {
					findings = append(findings, gate.Finding{Cause: gate.SearchIndexes, Detail: "index " + finding.QuoteIfNeeded(name),
						Remedy: "A proxy refuses searches under key rules or a namespace. Migrate without a key mapping, or drop the index."})
				} else if !slices.Contains(redisclient.ParseStrings(reply), name) {
					findings = append(findings, gate.SearchIndexes.NewFinding("the cluster lacks index %s", finding.QuoteIfNeeded(name)))
				}
			}
		}
	}
	return findings, nil
}

// countSearchIndexes is checkSearchIndexes for a source that has rejected FT._LIST with listErr.
func (s *inspection) countSearchIndexes(ctx context.Context, listErr error) ([]gate.Finding, error) {
	info, err := s.source.ReadInfo(ctx, "everything")
	switch count := info.Get("search_number_of_indexes"); {
	case count == "0":
		return nil, nil
	case err != nil && !redisclient.IsRejected(err):
		return nil, err
	case count == "":
		return []gate.Finding{gate.Unchecked.NewFinding("search indexes cannot be listed: %v", listErr)}, nil
	default:
		return []gate.Finding{gate.SearchIndexes.NewFinding("the source has %s, which cannot be compared with the cluster's: %v", count, listErr)}, nil
	}
}

// compactionScan is the result of the latest search for compaction rules.
type compactionScan struct {
	isDone bool
	// callCounts are the source's statistics of the commands that change rules, at the start of that search.
	callCounts [2]int64
	findings   []gate.Finding
}

// checkCompactionRules reports the time series that have compaction rules. It scans all keys, and so repeats that only after a rule
// has been created or deleted.
func (s *inspection) checkCompactionRules(ctx context.Context) ([]gate.Finding, error) {
	if _, err := s.source.Do(ctx, "TS.INFO", cutover.ProbeKey); isUnknownCommand(err) {
		return nil, nil
	}
	info, err := s.source.ReadInfo(ctx, "commandstats")
	if err != nil && !redisclient.IsRejected(err) {
		return nil, err
	}
	scan := compactionScan{isDone: true}
	for name := range info.All() {
		if i := slices.Index([]string{"cmdstat_ts.createrule", "cmdstat_ts.deleterule"}, strings.ToLower(name)); i >= 0 {
			scan.callCounts[i] = info.Int(name)
		}
	}
	if !s.compaction.isDone || scan.callCounts != s.compaction.callCounts {
		for _, database := range s.databases {
			if scan.findings, err = s.scanTimeSeries(ctx, database, scan.findings); err != nil {
				return nil, err
			}
		}
		s.compaction = scan
	}
	return s.compaction.findings, nil
}

// scanTimeSeries appends a finding for each compaction rule in database.
func (s *inspection) scanTimeSeries(ctx context.Context, database int, findings []gate.Finding) ([]gate.Finding, error) {
	if err := s.source.SelectDatabase(ctx, database); err != nil {
		return nil, err
	}
	options := []string{"COUNT", "1024", "TYPE", "TSDB-TYPE"}
	for cursor := "0"; len(findings) < maxRuleCount; {
		reply, err := s.source.Do(ctx, append([]string{"SCAN", cursor}, options...)...)
		if redisclient.HasCode(err, "ERR") && len(options) > 2 { // Redis 5 has no TYPE option
			options = options[:2]
			continue
		} else if err != nil {
			return nil, err
		}
		var names [][]byte
		cursor, names = redisclient.ParseScanPage(reply)
		batch := redisclient.Batch{Database: database}
		for _, name := range names {
			batch.Add("TS.INFO", name)
		}
		if err := s.source.Run(ctx, &batch, func(index int, reply []byte) error {
			if resp.HasCode(reply, "NOPERM") {
				findings = append(findings, gate.Unchecked.NewFinding("compaction rules cannot be listed, since the source denies TS.INFO"))
			}
			for _, rule := range resp.Elements(resp.Field(reply, "rules")) { // a key that is gone or of another type has none
				if fields := resp.Elements(rule); len(fields) > 0 {
					findings = append(findings, gate.CompactionRules.NewFinding("%s to %s in database %d",
						finding.QuoteIfNeeded(string(names[index])), finding.QuoteIfNeeded(string(resp.Text(fields[0]))), database))
				}
			}
			return nil
		}); err != nil {
			return nil, err
		}
		if cursor == "0" {
			break
		}
	}
	return findings, nil
}

// checkModuleState reports the functions and triggers of RedisGears.
func (s *inspection) checkModuleState(ctx context.Context) (findings []gate.Finding, _ error) {
	for _, command := range []string{"TFUNCTION LIST", "RG.DUMPREGISTRATIONS"} {
		reply, err := s.source.Do(ctx, strings.Fields(command)...)
		switch count, _ := resp.Contents(reply); {
		case isUnknownCommand(err):
		case redisclient.IsRejected(err):
			findings = append(findings, gate.Unchecked.NewFinding("the state of RedisGears cannot be listed: %v", err))
		case err != nil:
			return nil, err
		case count > 0:
			findings = append(findings, gate.ModuleState.NewFinding("%s has %d entries", command, count))
		}
	}
	return findings, nil
}

// checkSettings reports the nodes that would omit keyspace events or evict keys, unlike the source. It skips a server that
// withholds the setting.
func (s *inspection) checkSettings(ctx context.Context) (findings []gate.Finding, _ error) {
	const eventsSetting, allEventClasses = "notify-keyspace-events", "g$lshzxetd"
	reply, _ := s.source.Do(ctx, "CONFIG", "GET", eventsSetting)
	events := resp.FieldText(reply, eventsSetting)
	sourceMemory, _ := s.source.ReadInfo(ctx, "memory")
	for _, node := range aclusers.ListLiveNodes(s.shards) {
		if strings.ContainsAny(events, "KE") {
			reply, err := s.router.DoOnNode(ctx, node, 0, "CONFIG", "GET", eventsSetting)
			nodeEvents := resp.FieldText(reply, eventsSetting)
			if expanded := strings.ReplaceAll(nodeEvents, "A", "A"+allEventClasses); err == nil && strings.Trim(events, expanded) != "" {
				findings = append(findings, gate.ServerSettings.NewFinding("%s is %q on %s, and %q on the source", eventsSetting, nodeEvents, node.Address, events))
			}
		}
		reply, _ := s.router.DoOnNode(ctx, node, 0, "INFO", "memory")
		if memory := redisclient.ParseInfo(string(resp.Text(reply))); sourceMemory.Get("maxmemory_policy") == "noeviction" && mayEvict(memory) {
			findings = append(findings, gate.ServerSettings.NewFinding("maxmemory-policy is %s on %s, and noeviction on the source", memory.Get("maxmemory_policy"), node.Address))
		}
	}
	return findings, nil
}

func mayEvict(memory redisclient.Info) bool {
	return memory.Int("maxmemory") > 0 && memory.Get("maxmemory_policy") != "noeviction"
}
