package fanout

import (
	"time"

	"github.com/slotwise/slotwise/internal/namespaces"
	"github.com/slotwise/slotwise/proxy/namespace"
	"github.com/slotwise/slotwise/proxy/task"
	"github.com/slotwise/slotwise/slots"
)

// This file counts the keys of the databases that share the nodes' database 0. That takes a scan of all keys, so concurrent
// commands share one.

// allDatabases is a measurementScope.database.
const allDatabases = -1

// measurementScope says what a measurement counts, and as which user.
type measurementScope struct {
	session   task.Session
	database  int
	readsTTLs bool
}

// measurement is one scan of the nodes' database 0.
type measurement struct {
	// databases has those with keys, by index. It is nil until isDone, and after a failure.
	databases map[int]namespace.Statistics
	failure   []byte
	startedAt time.Duration
	isDone    bool
	waiters   map[*task.Task]struct{}
	// record has the namespaces to leave out, as of the latest request.
	record namespaces.Record
	// next starts when this one ends.
	next *measurement
}

// awaitEnd reports whether m has ended by deadline.
func (m *measurement) awaitEnd(t *task.Task, deadline time.Duration) bool {
	m.waiters[t] = struct{}{}
	defer delete(m.waiters, t)
	for !m.isDone && t.Now() < deadline {
		t.Pause(deadline)
	}
	return m.isDone
}

// requestMeasurement returns the first measurement of scope that starts after the call, and so sees the earlier writes of
// the client of t. It runs in the background, and leaves out the namespaces of record.
func (s *server) requestMeasurement(t *task.Task, scope measurementScope, record namespaces.Record) *measurement {
	requested, running := &measurement{waiters: map[*task.Task]struct{}{}, record: record}, s.runningMeasurements[scope]
	if running != nil {
		if running.next == nil {
			running.next = requested
		}
		running.next.record = record
		return running.next
	}
	s.runningMeasurements[scope], requested.startedAt = requested, t.Now()
	s.Worker.SpawnTask(func(t *task.Task) {
		s.Worker.UseDatabase(scope.session, 0, func(session task.Session) {
			t.Session = session
			for m := requested; m != nil; m = m.next {
				s.runningMeasurements[scope], m.startedAt = m, t.Now()
				t.RestartTimeout(t.Now())
				m.databases, m.failure = s.measureDatabases(t, scope, m.record)
				m.isDone = true
				for waiter := range m.waiters {
					waiter.Wake()
				}
			}
		})
		delete(s.runningMeasurements, scope)
	})
	return requested
}

// keyTotals describes some keys of one database. unreadCount counts those whose TTL no user may read.
type keyTotals struct {
	database                             int
	keyCount, volatileCount, unreadCount int64
	ttlSum                               float64
}

// findTotals returns the element of totals for database, which it adds if necessary.
func findTotals(totals *[]keyTotals, database int) *keyTotals {
	for i := range *totals {
		if (*totals)[i].database == database {
			return &(*totals)[i]
		}
	}
	*totals = append(*totals, keyTotals{database: database})
	return &(*totals)[len(*totals)-1]
}

func (s *server) measureDatabases(t *task.Task, scope measurementScope, record namespaces.Record) (databases map[int]namespace.Statistics, failure []byte) {
	walk := keyWalk[[]keyTotals]{server: s, pattern: []byte("*"), readsTTLs: scope.readsTTLs}
	walk.addKey = func(slotTotals *[]keyTotals, key []byte, ttl int64) {
		database, ok := s.findDatabase(record, key)
		if !ok || scope.database != allDatabases && database != scope.database {
			return
		}
		totals := findTotals(slotTotals, database)
		if totals.keyCount++; ttl >= 0 {
			totals.volatileCount, totals.ttlSum = totals.volatileCount+1, totals.ttlSum+float64(ttl)
		} else if ttl == deniedTTL {
			totals.unreadCount++
		}
	}
	if scope.database > 0 {
		walk.pattern = slots.AppendDatabasePattern(nil, walk.pattern, scope.database)
	}
	aggregates, failure := walk.collectAggregates(t)
	if failure != nil {
		return nil, failure
	}
	sums := map[int]keyTotals{}
	for _, slotTotals := range aggregates {
		for _, totals := range *slotTotals {
			sum := sums[totals.database]
			sums[totals.database] = keyTotals{
				keyCount: sum.keyCount + totals.keyCount, volatileCount: sum.volatileCount + totals.volatileCount,
				unreadCount: sum.unreadCount + totals.unreadCount, ttlSum: sum.ttlSum + totals.ttlSum,
			}
		}
	}
	databases = map[int]namespace.Statistics{}
	for database, sum := range sums {
		databases[database] = namespace.Statistics{
			Database: database, Keys: sum.keyCount, HasTTLs: sum.unreadCount == 0,
			Expires: sum.volatileCount, AverageTTL: int64(sum.ttlSum / float64(max(sum.volatileCount, 1))),
		}
	}
	return databases, nil
}
