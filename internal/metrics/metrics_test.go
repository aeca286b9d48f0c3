package metrics

import (
	"reflect"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus/testutil"
	"github.com/stretchr/testify/require"
)

func TestAddCoversEveryField(t *testing.T) {
	var one, sum Counters
	fields := reflect.ValueOf(&one).Elem()
	for i := range fields.NumField() {
		if field := fields.Field(i); field.CanInt() {
			field.SetInt(int64(i))
		} else if field.CanUint() {
			field.SetUint(uint64(i))
		}
	}
	for _, series := range []*Series{one.Command(3), one.Node("a:1"), one.ScriptBytes([]byte("f"))} {
		series.Observe(time.Millisecond, true)
	}
	sum.Add(&one)
	require.Equal(t, one, sum)
	sum.Add(&one)
	require.EqualValues(t, 2, sum.Node("a:1").Errors)
	require.EqualValues(t, 1, one.Node("a:1").Errors)
}

func TestLabelsAreBounded(t *testing.T) {
	var c Counters
	require.Same(t, c.ScriptBytes([]byte(Other)), c.ScriptBytes([]byte("\xff")))
	for i := range MaxNodes + 1 {
		c.Node(strconv.Itoa(i))
		c.ScriptBytes([]byte(strconv.Itoa(i)))
	}
	require.Len(t, c.scripts, MaxScripts+1)
	require.Same(t, c.Node(Other), c.Node("new"))
	c.ForgetNode("0")
	require.NotSame(t, c.Node(Other), c.Node("new"))

	known, overflowing := []byte("1"), []byte(strings.Repeat("a", 40))
	c.Command(9)
	require.Zero(t, testing.AllocsPerRun(100, func() {
		c.Command(9).Observe(time.Second, false)
		c.ScriptBytes(known).Observe(time.Second, false)
		c.ScriptBytes(overflowing).Observe(time.Second, false)
	}))
}

func TestSnapshot(t *testing.T) {
	c := &Counters{MovedRedirects: 7}
	for _, latency := range []time.Duration{-1, 65535, 65536, time.Millisecond, time.Hour} {
		c.Command(1).Observe(latency, latency == time.Hour)
	}
	c.ScriptBytes([]byte("a\"\nb")).Observe(0, false)
	snapshot := &Snapshot{Counters: c, CommandName: func(int) string { return "get" }, Ready: true, DriftedLibraries: 2}
	problems, err := testutil.CollectAndLint(snapshot)
	require.NoError(t, err)
	require.Empty(t, problems)

	families, err := snapshot.Gatherer().Gather()
	require.NoError(t, err)
	values := map[string]float64{}
	for _, family := range families {
		for _, metric := range family.GetMetric() {
			values[family.GetName()] += metric.GetCounter().GetValue() + metric.GetGauge().GetValue()
			if family.GetName() == "slotwise_command_duration_seconds" {
				require.InDelta(t, 3600.001131, metric.GetHistogram().GetSampleSum(), 1e-6)
				buckets := metric.GetHistogram().GetBucket()
				require.InDelta(t, 65.536e-6, buckets[0].GetUpperBound(), 1e-12)
				for i, expected := range map[int]uint64{0: 2, 1: 3, 3: 3, 4: 4, finiteBuckets - 1: 4} {
					require.Equal(t, expected, buckets[i].GetCumulativeCount())
				}
			}
		}
	}
	require.Subset(t, values, map[string]float64{
		"slotwise_command_requests_total": 5, "slotwise_command_errors_total": 1, "slotwise_command_duration_seconds": 0,
		"slotwise_script_requests_total": 1, "slotwise_redirects_total": 7, "slotwise_ready": 1, "slotwise_function_drift": 2,
	})
	require.Contains(t, values, "go_goroutines")
}
