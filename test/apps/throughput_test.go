//go:build apps

package apps

import (
	"cmp"
	"flag"
	"fmt"
	"maps"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/test/harness"
)

var roundDuration = flag.Duration("round", 600*time.Millisecond, "approximate duration of each round of BenchmarkThroughput on one target")

// BenchmarkThroughput reports the median rates of real clients, through Slotwise and on a standalone server, in interleaved
// rounds after one round of warm-up. The servers are behind relays that add the round-trip time.
//
//	go test -tags apps ./test/apps -run '^$' -bench Throughput -benchtime 3x
func BenchmarkThroughput(b *testing.B) {
	for _, roundTripTime := range []time.Duration{0, time.Millisecond, 20 * time.Millisecond} {
		for _, client := range []struct{ name, file, flag string }{
			{"BullMQ under a rule", "bullmq_throughput.js", bullRule.flag},
			{"Sidekiq in a namespace", "sidekiq_throughput.rb", shopNamespace.flag},
			{"Sidekiq in mode split", "sidekiq_throughput.rb", "--cross-slot=split"},
			{"ioredis in a namespace", "ioredis_throughput.js", shopNamespace.flag},
		} {
			b.Run(fmt.Sprint(client.name, "/", roundTripTime), func(b *testing.B) {
				cluster := harness.NewCluster(b, localcluster.Options{Primaries: 3, RoundTripTime: roundTripTime})
				standalone := harness.NewStandalone(b, localcluster.Options{RoundTripTime: roundTripTime})
				compareRates(b, map[string]*program{
					"slotwise": startProgram(b, cluster.StartProxy(client.flag).Address, client.file),
					"direct":   startProgram(b, standalone.AnnouncedAddress(), client.file),
				})
			})
		}
	}
}

// compareRates reports each rate of each program, as RATE-NAME/s.
func compareRates(b *testing.B, programs map[string]*program) {
	for _, p := range programs {
		p.runRound()
	}
	samples := map[string][]float64{}
	for b.Loop() {
		for _, name := range slices.Sorted(maps.Keys(programs)) {
			for rateName, rate := range programs[name].runRound() {
				unit := rateName + "-" + name + "/s"
				samples[unit] = append(samples[unit], rate)
			}
		}
	}
	b.ReportMetric(0, "ns/op")
	for unit, rates := range samples {
		slices.Sort(rates)
		b.ReportMetric(rates[len(rates)/2], unit)
	}
	for _, p := range programs {
		p.requireSuccess()
	}
}

// runRound writes the round's milliseconds to the program, and returns the rates that it reports.
func (p *program) runRound() (rates map[string]float64) {
	_, err := fmt.Fprintln(p.stdin, roundDuration.Milliseconds())
	if err = cmp.Or(err, p.reports.Decode(&rates)); err != nil {
		require.NoError(p.t, err, p.requireSuccess())
	}
	return rates
}
