//go:build linux

// Bench measures Slotwise, a direct connection and optionally another proxy, in interleaved rounds on one local
// cluster, and prints Markdown tables.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"regexp"
	"slices"
	"syscall"
	"time"

	"github.com/alecthomas/kong"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/test/harness"
)

type settings struct {
	Set            string          `help:"The workloads: ${enum}. The wide set has a direct connection only where the peer cannot run the workload. The latency set times one client's pipeline with a delay between the proxy and the nodes. The features set times one client's commands at three sizes and with those delays." enum:"default,wide,latency,features" default:"default"`
	Run            *regexp.Regexp  `help:"Run the workloads whose names match." default:"."`
	Rounds         int             `help:"Rounds for each workload; results are their medians." default:"5"`
	Duration       time.Duration   `help:"Length of one round on one target. In the latency set, a round is one pipeline instead." default:"1.2s"`
	RoundTripTimes []time.Duration `help:"The delays of the latency and features sets." default:"1ms,20ms"`
	Slotwise       string          `help:"The binary to measure." default:"bin/slotwise" env:"SLOTWISE_BIN"`
	SlotwiseFlags  []string        `help:"Additional flags for its serve command, as in --slotwise-flags=--driver=portable."`
	Peer           string          `help:"Shell command that runs another proxy in the foreground. {listen}, {port} and {seeds} stand for its address (or the path of a Unix socket), its port and the comma-separated nodes." env:"PEER"`
	PeerName       string          `help:"The name of that proxy in the tables." default:"peer" env:"PEER_NAME"`
	Direct         bool            `help:"Also measure a direct connection to one node or, in the latency set, to a standalone server." default:"true" negatable:""`
	Chart          string          `help:"Write an SVG chart of requests per proxy CPU-second over the peer's." placeholder:"FILE"`
	ProfileDir     string          `help:"Write a CPU profile of Slotwise for each workload. Profiling costs CPU, so take measurements from another run." placeholder:"DIR"`
}

func (s settings) selectWorkloads() []workload {
	set := map[string][]workload{"default": defaultSet, "wide": wideSet, "latency": latencySet}[s.Set]
	return slices.DeleteFunc(slices.Clone(set), func(w workload) bool { return !s.Run.MatchString(w.name) })
}

// Validate is called by kong.
func (s settings) Validate() error {
	if s.Rounds < 1 || s.Duration < 10*time.Millisecond {
		return errors.New("--rounds must be at least 1 and --duration at least 10ms")
	}
	if s.Chart != "" && s.Peer == "" {
		return errors.New("--chart needs --peer to compare with")
	}
	if s.Chart != "" && (s.Set == "latency" || s.Set == "features") {
		return fmt.Errorf("--chart shows CPU time, which --set %s does not measure", s.Set)
	}
	if len(s.RoundTripTimes) == 0 || slices.Min(s.RoundTripTimes) <= 0 {
		return fmt.Errorf("--round-trip-times must be one or more positive durations, not %v", s.RoundTripTimes)
	}
	if len(s.selectWorkloads()) == 0 && (s.Set != "features" || len(s.selectFeatureWorkloads()) == 0) {
		return fmt.Errorf("no workload matches %q", s.Run)
	}
	return nil
}

func main() {
	var s settings
	command := kong.Parse(&s)
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	command.FatalIfErrorf(runBenchmark(ctx, s))
}

func runBenchmark(ctx context.Context, s settings) error {
	if s.ProfileDir != "" {
		if err := os.MkdirAll(s.ProfileDir, 0o755); err != nil {
			return err
		}
	}
	cores, err := prepareMachine()
	if err != nil {
		return err
	}
	b := benchmark{settings: s, cores: cores, warmUpDuration: proxyWarmUp}
	switch s.Set {
	case "latency":
		return b.runLatencySet(ctx, os.Stdout, s.selectWorkloads())
	case "features":
		return b.runFeatureSet(ctx, os.Stdout)
	}
	if b.redisBenchmark, err = localcluster.FindTool("benchmark"); err != nil {
		return err
	}
	if b.cluster, err = b.startCluster(ctx, defaultShardCount); err != nil {
		return err
	}
	defer b.cluster.Close()
	if b.socketDirectory, err = os.MkdirTemp("", "bench"); err != nil {
		return err
	}
	defer os.RemoveAll(b.socketDirectory)
	if b.tlsFiles, err = harness.WriteTLSFiles(b.socketDirectory); err != nil {
		return err
	}

	rows, failures := b.measureWorkloads(ctx, s.selectWorkloads())
	if ctx.Err() != nil {
		return ctx.Err()
	}
	fmt.Printf("%s. Median of %d rounds of %s. Unless a row names more shards or workers: three primaries, each proxy alone on one core.\n",
		b.cluster.Version(), s.Rounds, s.Duration)
	printResults(os.Stdout, rows)
	if s.Peer != "" {
		printRatios(os.Stdout, rows, s.PeerName)
	}
	if s.Chart != "" {
		return errors.Join(failures, writeChart(s.Chart, rows, s.PeerName))
	}
	return failures
}
