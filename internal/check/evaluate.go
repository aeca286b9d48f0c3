package check

import (
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/slotwise/slotwise/internal/check/finding"
	"github.com/slotwise/slotwise/internal/check/lint"
	"github.com/slotwise/slotwise/internal/check/placement"
	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/slots"
)

// buildReport evaluates sources and o under the configured settings, and again under better ones if there are any.
func (o *observation) buildReport(sources []lint.Source, options *Options) *Report {
	sampledKeys := o.listSampledKeys()
	checkAll := func(s settings) *Report {
		report := checkSources(sources, o.table, s.keyMapping)
		report.Findings = append(report.Findings, o.collectFindings(sampledKeys, s)...)
		report.Findings = slices.DeleteFunc(report.Findings, func(f finding.Finding) bool { return f.Kind == finding.ServerVersion && o.isNewServer })
		return report
	}
	configured := settings{options.KeyMapping, options.CrossSlot}
	report := checkAll(configured)
	report.MultiKeySources = nil // the traffic shows their keys
	report.Traffic = &Traffic{
		Seconds: o.duration.Round(time.Millisecond).Seconds(), Commands: o.record.Commands,
		Groups: len(o.record.ListGroups(commands.CrossSlotReject)), Databases: o.listDatabases(),
	}
	proposed := o.proposeSettings(sampledKeys, configured)
	if proposed != configured {
		p := proposed.newProposal()
		p.Tradeoffs, p.ProvenGroups = o.listTradeoffs(sampledKeys, proposed), report.Traffic.Groups
		p.Remaining = slices.DeleteFunc(checkAll(proposed).Findings, func(f finding.Finding) bool { return f.Level != finding.Breaks })
		for _, group := range o.record.ListGroups(proposed.mode) {
			if group.FindConflict(proposed.keyMapping) != nil {
				p.ProvenGroups--
			}
		}
		report.Proposal = p
	}
	report.Shards = o.estimateShardLoad(proposed.keyMapping, options.Shards)
	return report
}

// listDatabases returns the databases that have keys or were used, in ascending order.
func (o *observation) listDatabases() []Database {
	numbers := slices.AppendSeq(slices.Collect(maps.Keys(o.samples)), maps.Keys(o.record.Databases))
	slices.Sort(numbers)
	databases := []Database{}
	for _, number := range slices.Compact(numbers) {
		databases = append(databases, Database{Number: number, Keys: o.samples[number].Total, Uses: o.record.Databases[number]})
	}
	return databases
}

// listSampledKeys returns the keys sampled from traffic, followed by those sampled with SCAN.
func (o *observation) listSampledKeys() []placement.Key {
	keys := slices.Clone(o.record.Uses.Keys)
	for _, database := range o.listDatabases() {
		keys = append(keys, o.samples[database.Number].Keys...)
	}
	return keys
}

// collectFindings returns the findings about traffic, databases, sampledKeys and coverage under s.
func (o *observation) collectFindings(sampledKeys []placement.Key, s settings) []finding.Finding {
	findings := o.record.CollectFindings(s.keyMapping, s.mode)
	for _, database := range o.listDatabases() {
		if database.Number != 0 {
			level, detail := classifyDatabase(database.Number, s.keyMapping)
			findings = append(findings, finding.Finding{
				Level: level, Kind: finding.Database, Subject: fmt.Sprintf("database %d", database.Number), Count: database.Uses,
				Message: fmt.Sprintf("it holds %s, and %s", formatCount(database.Keys, "key"), detail),
			})
		}
	}
	return slices.Concat(findings, findRejectedKeys(sampledKeys, s.keyMapping), o.coverageGaps)
}

// classifyDatabase returns the level for the use of the database number, which is above 0, and the end of its message.
func classifyDatabase(number int, keyMapping *slots.Naming) (level finding.Level, detail string) {
	const defaultDatabaseCount = 16
	switch {
	case keyMapping.Namespace() != "":
		return finding.Harmless, "the namespace keeps it in a slot of its own"
	case number > slots.MaxDatabase:
		return finding.Breaks, fmt.Sprintf("the proxy emulates only the databases up to %d", slots.MaxDatabase)
	case number >= defaultDatabaseCount:
		detail = fmt.Sprintf("; run serve with --databases %d", number+1)
	}
	return finding.Harmless, "stays sharded; unless the nodes have it, its keys are stored under a prefix that ACL key patterns must allow" + detail
}

// findRejectedKeys returns one finding that counts the keys that keyMapping rejects, or nil if there are none.
func findRejectedKeys(keys []placement.Key, keyMapping *slots.Naming) []finding.Finding {
	var findings []finding.Finding
	for _, key := range keys {
		if _, err := key.ComputeTag(keyMapping); err != nil {
			if findings == nil {
				findings = []finding.Finding{{Level: finding.Breaks, Kind: finding.RefusedKey, Subject: "key rules", Message: err.Error()}}
			}
			findings[0].Count++
		}
	}
	return findings
}

// estimateShardLoad returns the share of keys and traffic that each of shardCount shards gets under keyMapping.
func (o *observation) estimateShardLoad(keyMapping *slots.Naming, shardCount int) []Shard {
	keyShares := placement.ComputeShardShares(slices.Collect(maps.Values(o.samples)), keyMapping, shardCount)
	trafficShares := placement.ComputeShardShares([]placement.Sample{o.record.Uses}, keyMapping, shardCount)
	shards := make([]Shard, shardCount)
	for i := range shards {
		shards[i] = Shard{Keys: keyShares[i], Traffic: trafficShares[i]}
	}
	return shards
}
