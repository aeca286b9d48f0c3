package fanout

import (
	"fmt"
	"slices"
	"time"

	"github.com/slotwise/slotwise/internal/namespaces"
	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/task"
)

// This file gives INFO a line for each database that shares the nodes' database 0. Clients send INFO whenever they connect, so
// the scans are rate-limited unless the command names the section.

const (
	// maxUnlimitedKeys is the size of the largest keyspace that every INFO measures.
	maxUnlimitedKeys = 1000
	// A worker's token bucket allows one key per scanIntervalPerKey, which is about 100 times its cost, in bursts of scanBurstKeys.
	scanIntervalPerKey = 100 * time.Microsecond
	scanBurstKeys      = 1_000_000
)

// infoMeasurements is what a worker keeps for INFO.
type infoMeasurements struct {
	// latest is the latest requested measurement, and succeeded the latest successful one before it. Either may be nil.
	latest, succeeded *measurement
	// refilledAt is when the token bucket is full again.
	refilledAt time.Duration
}

// discardResults is called after a flush.
func (i *infoMeasurements) discardResults() { i.latest, i.succeeded = nil, nil }

// splitDatabases replaces the line db0 of section, which describes the nodes' database 0, with one for each database in it.
// It adds none if they cannot be measured in time.
func (s *server) splitDatabases(t *task.Task, section *infoSection, record namespaces.Record) {
	totals := parseList(section.findField("db0").Value)
	m, isCurrent := s.measureForInfo(t, record, int64(totals["keys"]), totals["expires"] > 0)
	section.removeFields(func(name string) bool {
		return name == "db0" || s.Namespaces.GetDatabases().IsEmulated(parseDatabaseIndex(name))
	})
	if m == nil {
		return
	}
	for database, statistics := range m.databases {
		if name := fmt.Sprint("db", database); section.findField(name) == nil {
			section.Fields = append(section.Fields, redisclient.InfoField{Name: name, Value: formatStatistics(statistics)})
		}
	}
	slices.SortFunc(section.Fields, func(a, b redisclient.InfoField) int { return parseDatabaseIndex(a.Name) - parseDatabaseIndex(b.Name) })
	if !isCurrent {
		section.Fields = append(section.Fields, redisclient.InfoField{Name: "slotwise_keyspace_age_ms", Value: fmt.Sprint((t.Now() - m.startedAt).Milliseconds())})
	}
}

// measureForInfo returns a finished measurement of all databases, which have storedCount keys, or nil. isCurrent is false if it
// began before the call.
func (s *server) measureForInfo(t *task.Task, record namespaces.Record, storedCount int64, hasTTLs bool) (m *measurement, isCurrent bool) {
	state := &s.infoMeasurements
	if state.latest != nil && state.latest.databases != nil {
		state.succeeded = state.latest
	}
	isRequested := slices.ContainsFunc(t.Args[1:], func(name []byte) bool { return resp.IsKeyword(name, "keyspace") })
	isRunning := state.latest != nil && !state.latest.isDone
	hasTokens := state.refilledAt-t.Now() < scanBurstKeys*scanIntervalPerKey
	deadline := t.Now() + infoTimeout
	if isRequested || storedCount <= maxUnlimitedKeys || state.latest == nil || hasTokens && !isRunning {
		if m = s.requestMeasurement(t, measurementScope{t.Session, allDatabases, hasTTLs}, record); m != state.latest && !isRequested && storedCount > maxUnlimitedKeys {
			state.refilledAt = max(state.refilledAt, t.Now()) + time.Duration(storedCount)*scanIntervalPerKey
		}
		if state.latest = m; isRequested {
			deadline = task.Never
		}
		if m.awaitEnd(t, deadline) && m.failure == nil {
			return m, true
		} else if isRequested {
			return nil, false
		}
	} else if m = state.latest; state.succeeded == nil && m.awaitEnd(t, min(deadline, m.startedAt+infoTimeout)) && m.failure == nil {
		return m, false
	}
	return state.succeeded, false
}
