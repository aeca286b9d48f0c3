//go:build linux

package main

import (
	"encoding/xml"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/test/harness"
)

func TestMain(m *testing.M) { harness.Main(m) }

func TestEveryWorkloadRunsAndFailsOnErrorReply(t *testing.T) {
	redisBenchmark, err := localcluster.FindTool("benchmark")
	require.NoError(t, err)
	b := benchmark{redisBenchmark: redisBenchmark}
	server := target{address: harness.NewStandalone(t, localcluster.Options{}).Address()}
	require.NoError(t, server.runCommands(t.Context(), scriptLoadCommands...))
	for _, w := range slices.Concat(defaultSet, wideSet) {
		w.clientCount = min(2, w.clientCount)
		require.NoError(t, server.runCommands(t.Context(), []string{"FLUSHALL"}))
		require.NoError(t, b.prepareWorkload(t.Context(), server, w), w.name)
		sampleCount := 0
		stats, err := b.generateLoad(t.Context(), server, w.selectRound(0), 2*w.batchSize(), func() { sampleCount++ })
		require.NoError(t, err, w.name)
		require.Equal(t, 2, sampleCount, w.name)
		require.Positive(t, stats.p50, w.name) // throughput is 0 for a run of under a millisecond
		require.GreaterOrEqual(t, stats.p99, stats.p50, w.name)
	}
	missing := makeEvalSHA("never loaded", hotKey)
	for _, w := range []workload{
		{clientCount: 1, pipelineDepth: 1, command: missing},
		{clientCount: 1, pipelineDepth: 1, command: missing, rate: 1000},
		{clientCount: 1, sequence: &commandSequence{steps: []step{{{"MULTI"}, missing, {"EXEC"}}}}},
	} {
		require.ErrorContains(t, b.prepareWorkload(t.Context(), server, w), "NOSCRIPT")
	}
	aborted := &commandSequence{steps: []step{{{"WATCH", hotKey}, {"SET", hotKey, "1"}, {"MULTI"}, {"EXEC"}}}}
	require.ErrorContains(t, b.prepareWorkload(t.Context(), server, workload{clientCount: 1, sequence: aborted}), "aborted")
}

func TestLatencySetPrintsEveryRow(t *testing.T) {
	cores, err := listAllowedCores()
	require.NoError(t, err)
	b := benchmark{cores: cores, settings: settings{
		Rounds: 2, RoundTripTimes: []time.Duration{time.Millisecond}, Direct: true,
		Slotwise: harness.BinaryPath(t), Peer: "exit 1", PeerName: "other",
	}}
	workloads := slices.Clone(latencySet)
	for i := range workloads {
		workloads[i].repeatCount = 4
	}
	var out strings.Builder
	require.NoError(t, b.runLatencySet(t.Context(), &out, workloads))
	require.Regexp(t, `Round-trip time 1ms \(a PING through the relay took [1-9]\d*\.\d+ ms\)`, out.String())
	for _, w := range workloads {
		require.Regexp(t, `\| `+regexp.QuoteMeta(w.name)+` \| [\d.]+ \| [\d.]+ \| [\d.]+x \| - \| - \|\n`, out.String())
	}
}

func TestScriptLoadErrorFailsOnlySlotwise(t *testing.T) {
	validCommands := scriptLoadCommands
	t.Cleanup(func() { scriptLoadCommands = validCommands })
	scriptLoadCommands = [][]string{{"SCRIPT", "LOAD", "invalid Lua"}}
	cores, err := listAllowedCores()
	require.NoError(t, err)
	binary := harness.BinaryPath(t)
	b := benchmark{cores: cores, cluster: harness.AcquireSharedCluster(t).Cluster, settings: settings{
		Slotwise: binary, Peer: binary + " serve --listen {listen} --cluster {seeds}",
	}}

	_, err = b.startSlotwise(t.Context(), workload{})
	require.ErrorContains(t, err, "start Slotwise: SCRIPT LOAD: ERR")
	peer, err := b.startPeer(t.Context(), workload{})
	require.NoError(t, err)
	require.NoError(t, peer.stop())
}

func TestZombieProcessHasNoMemory(t *testing.T) {
	command := exec.Command("true")
	require.NoError(t, command.Start())
	defer func() { require.NoError(t, command.Wait()) }()
	require.NoError(t, unix.Waitid(unix.P_PID, command.Process.Pid, nil, unix.WEXITED|unix.WNOWAIT, nil))
	mebibytes, err := readAnonymousMebibytes([]int{command.Process.Pid})
	require.NoError(t, err)
	require.Zero(t, mebibytes)
}

func TestPipelinesReadValuesAndCheckReplies(t *testing.T) {
	server := harness.NewStandalone(t, localcluster.Options{})
	direct := target{address: server.Address()}
	openClient := func(w workload) *pipelineClient {
		client, err := openPipelineClient(t.Context(), direct, w, 0)
		require.NoError(t, err, w.name)
		return client
	}
	require.NoError(t, direct.runCommands(t.Context(), scriptLoadCommands...))
	for _, w := range latencySet {
		require.NoError(t, direct.runCommands(t.Context(), []string{"FLUSHALL"}, []string{"CONFIG", "RESETSTAT"}))
		_, err := openClient(w).measurePipeline(t.Context())
		require.NoError(t, err, w.name)
		statistics, err := server.Info(t.Context(), "stats")
		require.NoError(t, err)
		require.Equal(t, "0", statistics["keyspace_misses"], w.name)
	}
	for expectedError, command := range map[string][]string{
		"NOSCRIPT":                   makeEvalSHA("never loaded", hotKey),
		"more replies than commands": {"UNSUBSCRIBE", "first", "second"},
	} {
		_, err := openClient(workload{repeatCount: 2, pipelineCommands: [][]string{command}}).measurePipeline(t.Context())
		require.ErrorContains(t, err, expectedError)
	}
}

func TestLatencyTableComparesMedians(t *testing.T) {
	makeResult := func(milliseconds ...float64) *targetResult {
		r := &targetResult{}
		for _, p50 := range milliseconds {
			r.samples = append(r.samples, sample{loadStats: loadStats{p50: p50}})
		}
		return r
	}
	rows := []workloadRow{{workload: "row", direct: makeResult(2), slotwise: makeResult(3, 90, 1), peer: makeResult(8)}}
	var out strings.Builder
	printLatencyTable(&out, rows, settings{Direct: true, Peer: "command", PeerName: "other"})
	require.Contains(t, out.String(), "| row | 2.00 | 3.00 | 1.50x | 8.00 | 4.00x |\n")
	out.Reset()
	printLatencyTable(&out, rows, settings{})
	require.Equal(t, "\n| Pipeline | Slotwise ms |\n|---|--:|\n| row | 3.00 |\n", out.String())
}

func TestProcessCPUTimeAndMemoryAreRead(t *testing.T) {
	self := []int{os.Getpid()}
	before, err := readCPUTime(self)
	require.NoError(t, err)
	mebibytes, err := readAnonymousMebibytes(self)
	require.NoError(t, err)
	require.Greater(t, mebibytes, 1.0)
	after, err := readCPUTime(self)
	require.NoError(t, err)
	require.Greater(t, after, before)
}

func TestRatiosAndChartHaveTheMedianOfTheRounds(t *testing.T) {
	makeResult := func(costs ...float64) *targetResult {
		r := &targetResult{}
		for _, cost := range costs {
			r.samples = append(r.samples, sample{loadStats: loadStats{throughput: 60 / cost, p50: 1, p99: cost}, proxyCPU: cost, serverCPU: 2})
		}
		return r
	}
	var out strings.Builder
	rows := []workloadRow{
		{workload: "both", slotwise: makeResult(1, 30, 2), peer: makeResult(8, 20, 4)},
		{workload: "alone", slotwise: makeResult(1), peer: makeResult()},
		{workload: "unasked", slotwise: makeResult(1)},
	}
	printRatios(&out, rows, "other")
	require.Contains(t, out.String(), "| both | 2.00x | 1.50x | 2.00x | 1.00x | 0.50x |\n| alone | - | - | - | - | - |\n")

	path := filepath.Join(t.TempDir(), "chart.svg")
	require.NoError(t, writeChart(path, rows, "<other>"))
	svg, err := os.ReadFile(path)
	require.NoError(t, err)
	var chart struct {
		Texts []string `xml:"text"`
	}
	require.NoError(t, xml.Unmarshal(svg, &chart))
	require.Equal(t, []string{"Slotwise's requests per proxy CPU-second over <other>'s", "<other> = 1x", "both", "2.00x"}, chart.Texts)
	require.ErrorContains(t, writeChart(path, rows[1:], "other"), "no workload")
}

func TestEveryFeatureWorkloadRuns(t *testing.T) {
	cores, err := listAllowedCores()
	require.NoError(t, err)
	b := benchmark{cores: cores, settings: settings{Rounds: 1, Run: regexp.MustCompile("."), Slotwise: harness.BinaryPath(t)}}
	cells, err := b.measureFeatureColumn(t.Context(), 10)
	require.NoError(t, err)
	require.Len(t, cells, len(featureSet))
	for _, cell := range cells {
		require.Regexp(t, `^[\d.]+ / [\d.]+$`, cell)
	}
}
