//go:build linux

// Package fleet measures the load that many proxies put on each node of a cluster. At its default size, it is a regression
// test of the command rates. `make fleet` runs it at full size.
package fleet

import (
	"context"
	"flag"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/prometheus/procfs"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/test/harness"
)

var (
	proxyCount   = flag.Int("proxies", 4, "number of proxy processes")
	shardCount   = flag.Int("shards", 3, "number of shards, at least 3")
	replicaCount = flag.Int("replicas", 0, "replicas of each shard; with 0, only the two shards that fail over have one")
	window       = flag.Duration("window", time.Second, "minimum duration of each phase; 10s or more covers the periodic checks")
	nodeTimeout  = flag.Duration("node-timeout", 3*time.Second, "cluster-node-timeout of the servers")
	hasSource    = flag.Bool("source", false, "give the proxies a --source, and measure only the start and the idle phase")
	startRate    = flag.Float64("start-rate", 0, "proxies started per second; 0 starts all at once")
	niceness     = flag.Int("niceness", 0, "nice value of the proxies; at 0, hundreds of them starve the nodes of a small machine")
	proxyFlags   = flag.String("proxy-flags", "--workers=1", "additional flags of the proxies")
)

// phaseTimeout bounds each wait for the proxies or the cluster.
const phaseTimeout = time.Minute

func TestMain(m *testing.M) { harness.Main(m) }

// fleet is the proxies and their cluster.
type fleet struct {
	t       *testing.T
	cluster *harness.Cluster
	// primaries and replicas have the nodes' addresses, by their roles at the start.
	primaries, replicas []string
	baseline            usageByNode
	// shardKeys has one key of each shard.
	shardKeys []string
	processes []*harness.Process
	addresses []string
}

func TestFleetLoad(t *testing.T) {
	require.True(t, *proxyCount >= 1 && *shardCount >= 3 && *replicaCount >= 0, "-proxies must be at least 1, -shards at least 3 and -replicas at least 0")
	harness.BinaryPath(t)
	f := newFleet(t)
	flags := strings.Fields(*proxyFlags)
	if *hasSource {
		flags = append(flags, "--source", harness.NewSource(t, localcluster.Options{}).Address())
	}
	f.measurePhase("Start", func() { f.startProxies(flags) })
	f.measureIdlePhase("Idle, without clients")
	if *hasSource {
		return
	}
	for _, address := range f.addresses {
		harness.Dial(t, address).MustDo(append([]string{"MGET"}, f.shardKeys...)...)
	}
	f.measureIdlePhase("Idle, with a client that has used every shard")

	var promotions sync.WaitGroup // Promote also waits for gossip, which must not delay the measurement
	defer promotions.Wait()
	f.measureFailover("Planned failover", *shardCount-1, func(_, replica *localcluster.Node) {
		promotions.Go(func() { assert.NoError(t, f.cluster.Promote(t.Context(), replica)) })
	})
	promotions.Wait()
	crashUsage := f.measureFailover("Crash of a primary", *shardCount-2, func(primary, _ *localcluster.Node) { primary.Kill() })

	// Each health check sends one CONFIG GET. Without the limit during an outage, a proxy sends over 10 a second.
	checkRate, _ := crashUsage.summarizeQuantity(commandPrefix+"config|get", f.primaries)
	assert.Less(t, checkRate/float64(*proxyCount), 3.0, "health checks per second, proxy and healthy primary during the crash")
}

// newFleet starts the cluster, and measures its usage without proxies.
func newFleet(t *testing.T) *fleet {
	f := &fleet{t: t, cluster: harness.NewCluster(t, localcluster.Options{Primaries: *shardCount, Replicas: *replicaCount, NodeTimeout: *nodeTimeout})}
	if *replicaCount == 0 {
		f.addReplicas(f.cluster.Nodes()[*shardCount-2:])
	}
	for index, node := range f.cluster.Nodes() {
		if index < *shardCount {
			f.primaries, f.shardKeys = append(f.primaries, node.Address()), append(f.shardKeys, f.cluster.KeyOnPrimary(node, "key"))
		} else {
			f.replicas = append(f.replicas, node.Address())
		}
	}
	fmt.Printf("%d proxies with %s; %d primaries and %d replicas; %s\n", *proxyCount, *proxyFlags, len(f.primaries), len(f.replicas), f.cluster.Version())
	f.baseline = f.measurePhase("Baseline without proxies, which the other phases exclude", func() {})
	return f
}

// addReplicas gives each of primaries one replica.
func (f *fleet) addReplicas(primaries []*localcluster.Node) {
	for _, primary := range primaries {
		node, err := f.cluster.AddShard(f.t.Context(), 0)
		require.NoError(f.t, err)
		require.NoError(f.t, node.Client().ClusterReplicate(f.t.Context(), primary.ID()).Err())
	}
	require.NoError(f.t, f.cluster.WaitForConvergence(f.t.Context()))
}

// measurePhase samples the nodes while action runs, and for at least -window. It prints and returns their usage.
func (f *fleet) measurePhase(title string, action func()) usageByNode {
	fmt.Printf("\n## %s\n\n", title)
	startedAt, initialIdleTime := time.Now(), f.readMachineIdleTime()
	result := measureUsage(f.t.Context(), slices.Concat(f.primaries, f.replicas), func() {
		action()
		time.Sleep(*window - time.Since(startedAt))
	})
	result.subtractBaseline(f.baseline)
	seconds := time.Since(startedAt).Seconds()
	idleShare := (f.readMachineIdleTime() - initialIdleTime) / seconds // near 0, the rates are too low and the times too long
	fmt.Printf("Over %.1f s, with the machine %.0f%% idle:\n\n%s", seconds, 100*idleShare, result.formatTable(f.primaries, f.replicas))
	return result
}

// readMachineIdleTime returns the mean idle time of the machine's cores, in seconds.
func (f *fleet) readMachineIdleTime() float64 {
	filesystem, err := procfs.NewDefaultFS()
	require.NoError(f.t, err)
	stat, err := filesystem.Stat()
	require.NoError(f.t, err)
	return stat.CPUTotal.Idle / float64(len(stat.CPU))
}

// waitUntil is harness.WaitUntil with phaseTimeout, and a period that resolves the times of a failover.
func (f *fleet) waitUntil(description string, condition func() bool) {
	for deadline := time.Now().Add(phaseTimeout); !condition(); time.Sleep(10 * time.Millisecond) {
		require.True(f.t, time.Now().Before(deadline), "no result within %s while waiting for %s", phaseTimeout, description)
	}
}

// startProxies starts all proxies with the first three primaries as seeds, and waits until each has served a command.
func (f *fleet) startProxies(flags []string) {
	for range *proxyCount {
		f.addresses = append(f.addresses, harness.ReserveAddress(f.t))
	}
	startedAt := time.Now()
	for index, address := range f.addresses {
		if *startRate > 0 {
			time.Sleep(time.Until(startedAt.Add(time.Duration(float64(index) / *startRate * float64(time.Second)))))
		}
		args := append([]string{"serve", "--listen", address, "--cluster", strings.Join(f.primaries[:3], ",")}, flags...)
		f.processes = append(f.processes, harness.Start(f.t, nil, args...))
		if *niceness != 0 {
			f.setNiceness(f.processes[index].PID())
		}
	}
	ctx, cancel := context.WithTimeout(f.t.Context(), phaseTimeout)
	defer cancel()
	for index, address := range f.addresses {
		f.waitUntil("a reply from the proxy at "+address, func() bool {
			require.NoError(f.t, ctx.Err(), "only %d proxies serve; the machine may be too small for this fleet", index)
			conn, err := redisclient.Endpoint{Address: address}.Dial(ctx)
			if err == nil {
				defer conn.Close()
				_, err = conn.Do(ctx, "STRLEN", f.shardKeys[index%len(f.shardKeys)])
			}
			return err == nil
		})
	}
	fmt.Printf("All proxies serve after %.1f s.\n", time.Since(startedAt).Seconds())
}

// setNiceness applies -niceness to each thread of the process pid. Later threads inherit it.
func (f *fleet) setNiceness(pid int) {
	threads, err := procfs.AllThreads(pid)
	require.NoError(f.t, err)
	for _, thread := range threads {
		require.NoError(f.t, unix.Setpriority(unix.PRIO_PROCESS, thread.PID, *niceness))
	}
}

// measureIdlePhase also prints the mean CPU time and memory of a proxy.
func (f *fleet) measureIdlePhase(title string) {
	startedAt, initialCPUTime := time.Now(), f.sumProxyCPUTime()
	f.measurePhase(title, func() {})
	cpuShare := float64(f.sumProxyCPUTime()-initialCPUTime) / float64(time.Since(startedAt)) / float64(*proxyCount)
	fmt.Printf("\nOne proxy: %.2f%% of a core, %.1f MiB resident, of which %.1f MiB are anonymous.\n",
		100*cpuShare, f.readMeanMebibytes("VmRSS"), f.readMeanMebibytes("RssAnon"))
}

func (f *fleet) sumProxyCPUTime() (total time.Duration) {
	for _, process := range f.processes {
		const schedulerClock = 2 // the clock ID is that of clock_getcpuclockid(3)
		var cpuTime unix.Timespec
		require.NoError(f.t, unix.ClockGettime(int32(^process.PID()<<3|schedulerClock), &cpuTime))
		total += time.Duration(cpuTime.Nano())
	}
	return total
}

// readMeanMebibytes returns the mean of a field of the proxies' /proc/PID/status.
func (f *fleet) readMeanMebibytes(field string) (mean float64) {
	for _, process := range f.processes {
		kibibytes, err := harness.ReadStatusKibibytes(process.PID(), field)
		require.NoError(f.t, err)
		mean += float64(kibibytes) / 1024 / float64(*proxyCount)
	}
	return mean
}

// measureFailover measures from the call of trigger, which fails the shard at shardIndex over, until every proxy has written
// to the new primary.
func (f *fleet) measureFailover(title string, shardIndex int, trigger func(primary, replica *localcluster.Node)) usageByNode {
	ctx, key := f.t.Context(), f.shardKeys[shardIndex]
	primary := f.cluster.PrimaryOf(key)
	replicas, err := f.cluster.Replicas(ctx, primary)
	require.NoError(f.t, err)
	require.NotEmpty(f.t, replicas)
	load := startTraffic(ctx, f.addresses, key, f.shardKeys)
	defer load.stopClients()
	time.Sleep(readInterval) // every client has started
	return f.measurePhase(title, func() {
		triggeredAt := time.Now()
		trigger(primary, replicas[0])
		f.waitUntil("the promotion of a replica", func() bool {
			return slices.ContainsFunc(replicas, func(replica *localcluster.Node) bool {
				role, err := replica.Client().Do(ctx, "ROLE").Slice()
				return err == nil && role[0] == "master"
			})
		})
		promotedAt := time.Now()
		load.promotedAt.Store(&promotedAt)
		f.waitUntil("a write through every proxy", func() bool { return load.recoveredCount.Load() == int64(*proxyCount) })
		fmt.Printf("The replica is promoted after %.2f s, and all proxies serve %.2f s later. %s\n",
			promotedAt.Sub(triggeredAt).Seconds(), time.Since(promotedAt).Seconds(), load.formatErrors())
	})
}
