//go:build apps

package apps

import (
	"flag"
	"fmt"
	"slices"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/test/harness"
)

var jobCount = flag.Int("jobs", 2000, "jobs in each round of BenchmarkBullMQScriptTime")

// BenchmarkBullMQScriptTime reports the server's time in EVAL and EVALSHA for each job added and processed. Targets are
// interleaved and the minimum over the rounds is reported, because the server measures wall time, which includes time
// that other processes use the core.
//
// The "tagged" target has BullMQ's own hash tag and no key mapping. It separates the cost of the server's cluster mode
// from the cost of script wrapping.
//
//	go test -tags apps ./test/apps -run '^$' -bench ScriptTime -benchtime 7x
func BenchmarkBullMQScriptTime(b *testing.B) {
	type target struct {
		name, address, prefix string
		node                  *localcluster.Node
		samples               []float64
	}
	standalone := harness.NewStandalone(b, localcluster.Options{})
	startProxied := func(name, prefix string, flags ...string) *target {
		cluster := harness.NewCluster(b, localcluster.Options{Primaries: 1})
		return &target{name: name, address: cluster.StartProxy(flags...).Address, prefix: prefix, node: cluster.Nodes()[0]}
	}
	direct := &target{name: "standalone", address: standalone.Address(), prefix: "bull", node: standalone}
	tagged := startProxied("tagged", "{bull}")
	targets := []*target{
		direct,
		tagged,
		startProxied("namespace", "bull", shopNamespace.flag),
		startProxied("rule", "bull", bullRule.flag),
	}

	for b.Loop() {
		for _, target := range targets {
			harness.Dial(b, target.address).MustDo("FLUSHALL")
			before := getScriptMicroseconds(b, target.node)
			startProgram(b, target.address, "bullmq_batch.js", strconv.Itoa(*jobCount), target.prefix).requireSuccess()
			microseconds := getScriptMicroseconds(b, target.node) - before
			target.samples = append(target.samples, float64(microseconds)/float64(*jobCount))
		}
	}

	b.ReportMetric(0, "ns/op")
	for _, target := range targets {
		minimum := slices.Min(target.samples)
		b.ReportMetric(minimum, target.name+"-µs/job")
		b.Logf("%-10s %+5.1f%% on standalone, %+5.1f%% on tagged; rounds %.0f", target.name,
			100*(minimum/slices.Min(direct.samples)-1), 100*(minimum/slices.Min(tagged.samples)-1), target.samples)
	}
}

// getScriptMicroseconds returns the total time that node has spent in EVAL and EVALSHA, from INFO commandstats.
func getScriptMicroseconds(b *testing.B, node *localcluster.Node) (total int) {
	statistics, err := node.Info(b.Context(), "commandstats")
	require.NoError(b, err)
	for _, command := range []string{"cmdstat_eval", "cmdstat_evalsha"} {
		if line, called := statistics[command]; called {
			var calls, microseconds int
			_, err := fmt.Sscanf(line, "calls=%d,usec=%d", &calls, &microseconds)
			require.NoError(b, err)
			total += microseconds
		}
	}
	return total
}
