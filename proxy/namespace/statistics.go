package namespace

import (
	"errors"
	"maps"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/slotwise/slotwise/internal/namespaces"
	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/routing"
	"github.com/slotwise/slotwise/proxy/task"
)

const (
	// maxSampleSize bounds the keys of one database whose TTLs are read.
	maxSampleSize = cheapSlotSize
	// validityPerKey is how long a large slot's measurement is reused for each of its keys, about 100 times its cost.
	validityPerKey = 100 * time.Microsecond
	// maxDriftDivisor is the inverse of the change in a slot's size that invalidates its measurement.
	maxDriftDivisor = 10
	maxMeasurements = 1024
	runPollInterval = 10 * time.Millisecond
)

// Statistics describe one database, as in INFO keyspace.
type Statistics struct {
	Database int
	Keys     int64
	// HasTTLs is false if no user may read the TTLs, and so Expires and AverageTTL are unknown.
	HasTTLs bool
	Expires int64
	// AverageTTL is in milliseconds.
	AverageTTL int64
}

// SetTTLs estimates Expires and AverageTTL from ttls, the results of PTTL for a non-empty sample of the keys.
func (s *Statistics) SetTTLs(ttls []int64) {
	var volatileCount int64
	var totalTTL float64
	for _, ttl := range ttls {
		if ttl >= 0 {
			volatileCount, totalTTL = volatileCount+1, totalTTL+float64(ttl)
		}
	}
	s.HasTTLs, s.Expires = true, volatileCount*s.Keys/int64(len(ttls))
	s.AverageTTL = int64(totalTTL / float64(max(volatileCount, 1)))
}

// measurement has the statistics of a database whose slot had slotSize keys. Clients send INFO whenever they connect,
// so a large database is not measured each time.
type measurement struct {
	Statistics
	slotSize   int64
	validUntil time.Duration
}

// measurementScope identifies the calls of measureLargeSlot that can share a result.
type measurementScope struct {
	tag string
	// maxExactSize is the size of the largest slot whose stored measurement is not reused.
	maxExactSize int64
}

// measurementRun is one call of measureLargeSlot, and its results once isDone is set.
type measurementRun struct {
	Statistics
	err    error
	isDone bool
}

// GetStatistics describes the databases of entry that have keys, in ascending order. For a proxy without a namespace,
// it covers the keys that are hidden. It does not wait for a slot migration, nor longer than timeout for a node;
// isComplete is false if it has left out a database.
func (k *Keyspace) GetStatistics(t *task.Task, entry namespaces.Entry, timeout time.Duration) (databases []Statistics, isComplete bool) {
	o := k.newOperation(t)
	k.worker.UseDatabase(t.Session, 0, func(session task.Session) {
		o.timeout, o.readers[0] = timeout, session
		databases, isComplete = o.measureDatabases(entry)
	})
	return databases, isComplete
}

func (o *operation) measureDatabases(entry namespaces.Entry) (databases []Statistics, isComplete bool) {
	isComplete = true
	_ = o.listSmallSlots(listTags(entry), func(o *operation, listing slotListing) error {
		s, err := o.measureListing(entry, listing)
		if _, s.Database, _ = namespaces.ParseKey(listing.tag); err != nil {
			isComplete = false
		} else if s.Keys > 0 {
			databases = append(databases, s)
		}
		return nil
	})
	slices.SortFunc(databases, func(a, b Statistics) int { return a.Database - b.Database })
	return databases, isComplete
}

// measureListing returns the statistics of the database of listing, which may be incomplete.
func (o *operation) measureListing(entry namespaces.Entry, listing slotListing) (Statistics, error) {
	tag := listing.tag
	switch {
	case listing.isComplete:
		return o.measureKeys(entry, tag, func(visit keyVisitor) error { return visit(listing.node, keepTagged(listing.keys, tag)) })
	case redisclient.IsDenied(listing.err):
		return o.measureByScan(entry, listing)
	case listing.err != nil:
		return Statistics{}, listing.err
	}
	// Concurrent calls share the first run that starts after them, which therefore sees their clients' writes.
	defer o.restartTimeout()
	scope := measurementScope{string(tag), smallSlotSize}
	if slices.ContainsFunc(o.t.Args[1:], func(section []byte) bool { return resp.IsKeyword(section, "keyspace") }) {
		scope.maxExactSize = cheapSlotSize
	}
	earlier := o.measurementRuns[scope]
	for earlier != nil && !earlier.isDone {
		o.t.Sleep(runPollInterval) // each step of that run has a timeout
	}
	run := o.measurementRuns[scope]
	if run == nil || run == earlier {
		run = &measurementRun{err: errUnstable}
		if len(o.measurementRuns) >= maxMeasurements {
			maps.DeleteFunc(o.measurementRuns, func(_ measurementScope, other *measurementRun) bool { return other.isDone })
		}
		o.measurementRuns[scope] = run
		defer func() { run.isDone = true }()
		o.restartTimeout()
		run.Statistics, run.err = o.measureLargeSlot(entry, tag, scope.maxExactSize)
		return run.Statistics, run.err
	}
	for !run.isDone {
		o.t.Sleep(runPollInterval)
	}
	return run.Statistics, run.err
}

// measureLargeSlot returns the statistics of the database of tag, from a stored measurement if that is still valid
// and the slot has more than maxExactSize keys.
func (o *operation) measureLargeSlot(entry namespaces.Entry, tag []byte, maxExactSize int64) (Statistics, error) {
	slotSize, err := o.countSlot(tag)
	if err != nil {
		return Statistics{}, err
	}
	if previous := o.measurements[string(tag)]; slotSize > maxExactSize && previous.isValid(o.t.Now(), slotSize) {
		return previous.extrapolate(slotSize), nil
	}
	delete(o.measurements, string(tag))
	s, err := o.measureKeys(entry, tag, func(visit keyVisitor) error { return o.visitDatabase(tag, visit) })
	if err == nil {
		if len(o.measurements) >= maxMeasurements {
			clear(o.measurements)
		}
		o.measurements[string(tag)] = &measurement{s, slotSize, o.t.Now() + time.Duration(slotSize)*validityPerKey}
	}
	return s, err
}

// measureByScan measures a database for users who may not list its slot, unless that would scan many other keys.
func (o *operation) measureByScan(entry namespaces.Entry, listing slotListing) (Statistics, error) {
	node, err := o.describeNode(listing.node)
	if err == nil && !node.scansBySlot && (node.keyCount < 0 || node.keyCount > cheapSlotSize) {
		err = listing.err
	}
	if err != nil {
		return Statistics{}, err
	}
	return o.measureKeys(entry, listing.tag, func(visit keyVisitor) error {
		visitedCount := 0
		return o.scanNode(listing.node, string(listing.tag)+"*", func(n *routing.Node, keys [][]byte) error {
			if visitedCount += len(keys); visitedCount > namespaces.MaxListedKeys {
				return errors.New("the database is too large to be scanned for each INFO")
			}
			return visit(n, keys)
		}, listing.tag)
	})
}

// isValid reports whether m, which may be nil, can be extrapolated to a slot that now has slotSize keys.
func (m *measurement) isValid(now time.Duration, slotSize int64) bool {
	return m != nil && now < m.validUntil && max(slotSize-m.slotSize, m.slotSize-slotSize) <= m.Keys/maxDriftDivisor
}

// extrapolate attributes the change in the slot's size to the database.
func (m *measurement) extrapolate(slotSize int64) Statistics {
	s := m.Statistics
	s.Keys += slotSize - m.slotSize
	s.Expires = s.Expires * s.Keys / max(m.Keys, 1)
	return s
}

// measureKeys returns the statistics of the keys that visitAll yields, all of which begin with tag.
func (o *operation) measureKeys(entry namespaces.Entry, tag []byte, visitAll func(keyVisitor) error) (s Statistics, err error) {
	record, isOwn := namespaces.Record{Entries: []namespaces.Entry{entry}}, o.mapping.Namespace() != ""
	var sample [][]byte
	if err := visitAll(func(_ *routing.Node, keys [][]byte) error {
		for _, key := range keys {
			if !isOwn && !o.IsHidden(record, key) {
				continue
			}
			// This is reservoir sampling. The copies do not retain whole pages.
			if s.Keys++; len(sample) < maxSampleSize {
				sample = append(sample, slices.Clone(key))
			} else if index := rand.Int64N(s.Keys); index < maxSampleSize {
				sample[index] = slices.Clone(key)
			}
		}
		return nil
	}); err != nil || s.Keys == 0 {
		return s, err
	}
	var ttls []int64
	for _, batch := range splitBySize(sample) {
		replies, _, err := o.readReplies(o.getOwner(tag), nil, formatKeyFrames("PTTL", batch)...)
		if redisclient.IsDenied(err) {
			return s, nil
		} else if err != nil {
			return s, err
		}
		for _, reply := range replies {
			ttls = append(ttls, resp.Int(reply))
		}
	}
	s.SetTTLs(ttls)
	return s, nil
}
