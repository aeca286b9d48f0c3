package metrics

import (
	"math/bits"
	"time"
	"unicode/utf8"
)

const (
	// firstBucketBits makes the first bucket end at 2^16 ns, about 66 µs.
	firstBucketBits = 16
	// finiteBuckets double from there to about 34 s. One more bucket counts longer latencies.
	finiteBuckets = 20

	// Other is the label of everything that did not get a label of its own.
	Other = "other"
	// MaxNodes bounds the node labels of one worker, not counting Other.
	MaxNodes = 512
	// MaxScripts bounds the script and function labels in the same way.
	MaxScripts = 128

	maxLabelBytes = 128
)

// Series counts the requests, errors and latency of one command, node or script.
type Series struct {
	Errors     uint64
	latencySum float64 // in nanoseconds; a busy proxy would overflow a Duration within weeks
	buckets    [finiteBuckets + 1]uint64
}

// Observe records one finished request. It is small enough to be inlined.
func (s *Series) Observe(latency time.Duration, failed bool) {
	s.ObserveMany(latency, 1)
	if failed {
		s.Errors++
	}
}

// ObserveMany records count requests that succeeded together.
func (s *Series) ObserveMany(latency time.Duration, count int) {
	nanoseconds := max(int64(latency), 0)
	s.buckets[min(bits.Len64(uint64(nanoseconds)>>firstBucketBits), finiteBuckets)] += uint64(count)
	s.latencySum += float64(nanoseconds * int64(count))
}

// Requests returns how many requests were observed, failed ones included.
func (s *Series) Requests() uint64 {
	var total uint64
	for _, count := range s.buckets {
		total += count
	}
	return total
}

func (s *Series) mergeSeries(other *Series) {
	s.Errors += other.Errors
	s.latencySum += other.latencySum
	for i, count := range other.buckets {
		s.buckets[i] += count
	}
}

// seriesByLabel holds series by label. Its pointers are stable, so callers may keep them.
type seriesByLabel map[string]*Series

// getBoundedSeries returns the series of label, creating it if necessary. It returns the series of Other instead if l
// already has limit labels, or if label is too long or not valid UTF-8.
func (l *seriesByLabel) getBoundedSeries(label string, limit int) *Series {
	if series := (*l)[label]; series != nil {
		return series
	}
	if l.isFull(limit) || len(label) > maxLabelBytes || !utf8.ValidString(label) {
		label = Other
	}
	return l.getOrCreateSeries(label)
}

// isFull reports whether l has limit labels, not counting Other.
func (l *seriesByLabel) isFull(limit int) bool {
	if (*l)[Other] != nil {
		limit++
	}
	return len(*l) >= limit
}

func (l *seriesByLabel) getOrCreateSeries(label string) *Series {
	series := (*l)[label]
	if series == nil {
		if *l == nil {
			*l = seriesByLabel{}
		}
		series = new(Series)
		(*l)[label] = series
	}
	return series
}

// mergeSeries adds every series of other to l, with no limit on labels. A limit would let a label move in and out of
// Other between scrapes, which Prometheus reads as a counter reset.
func (l *seriesByLabel) mergeSeries(other seriesByLabel) {
	for label, series := range other {
		l.getOrCreateSeries(label).mergeSeries(series)
	}
}
