// Package soak checks that the proxy leaks no resources when clients disconnect.
package soak

import (
	"flag"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/test/harness"
)

var (
	duration       = flag.Duration("soak", 4*time.Second, "duration of the connection churn")
	connectionRate = flag.Int("soak-rate", 200, "new connections per second")
)

const (
	user, password = "visitor", "visitor-password"
	clientCount    = 8
	roundCount     = 20
	mebibyte       = 1 << 20
)

func TestMain(m *testing.M) { harness.Main(m) }

// gauge measures the use of one resource. A rise of up to tolerance is not a leak.
type gauge struct {
	name      string
	read      func(metrics map[string]float64) float64
	tolerance float64
}

func TestConnectionChurnLeaksNoResources(t *testing.T) {
	cluster := harness.NewCluster(t, localcluster.Options{NodeTimeout: time.Minute})
	cluster.MustDoOnAllNodes("ACL", "SETUSER", user, "on", ">"+password, "~*", "&*", "+@all")
	admin := harness.NewAdmin(t)
	proxy := cluster.StartProxy("--admin", admin.Address, "--workers", "2")

	// The number of pooled backend connections follows the peak number of concurrent clients, so it has its own
	// tolerance, and their file descriptors are not counted with the others.
	countBackendConnections := func(m map[string]float64) float64 {
		return m[`slotwise_backend_connections{kind="shared"}`] + m[`slotwise_backend_connections{kind="private"}`]
	}
	warmUpFraction := max(0, 1-duration.Minutes()) // a short run ends before the heap size is stable
	gauges := []gauge{
		{"resident MiB", func(map[string]float64) float64 { return float64(proxy.RSS()) / mebibyte }, 3 + 60*warmUpFraction},
		{"heap goal MiB", func(m map[string]float64) float64 { return m["go_memstats_next_gc_bytes"] / mebibyte }, 1 + 4*warmUpFraction},
		{"backend conns", countBackendConnections, 2 * 3 * clientCount},
		{"other descriptors", func(m map[string]float64) float64 { return m["process_open_fds"] - countBackendConnections(m) }, 4},
		{"goroutines", func(m map[string]float64) float64 { return m["go_goroutines"] }, 6},
	}

	samples := make([][]float64, len(gauges))
	for round := range roundCount {
		runChurnRound(t, proxy.Address, uint64(round))
		for _, name := range []string{"slotwise_clients", "slotwise_clients_blocked", "slotwise_subscribers"} {
			admin.WaitForMetric(name, 0)
		}
		metrics := admin.ScrapeMetrics()
		for i, g := range gauges {
			samples[i] = append(samples[i], g.read(metrics))
		}
	}

	t.Logf("%.0f connections in %s", admin.ScrapeMetrics()["slotwise_clients_accepted_total"], *duration)
	for i, g := range gauges {
		t.Logf("%-17s %.1f", g.name, samples[i])
		// The first quarter of the rounds is warm-up. A leak raises the minimum, whereas a load spike raises only the
		// maximum.
		early, late := samples[i][roundCount/4:roundCount/2], samples[i][roundCount*3/4:]
		assert.LessOrEqual(t, slices.Min(late), slices.Max(early)+g.tolerance, "%s grew", g.name)
	}
	proxy.Stop()
}

// runChurnRound runs one round of random scenarios at -soak-rate connections per second.
func runChurnRound(t *testing.T, address string, seed uint64) {
	names := slices.Sorted(maps.Keys(scenarios))
	count := int(duration.Seconds()*float64(*connectionRate)) / roundCount / clientCount
	var group errgroup.Group
	for clientIndex := range clientCount {
		group.Go(func() error {
			random := rand.New(rand.NewPCG(seed, uint64(clientIndex)))
			ticker := time.NewTicker(clientCount * time.Second / time.Duration(*connectionRate))
			defer ticker.Stop()
			for range count {
				<-ticker.C
				if err := runScenario(address, names[random.IntN(len(names))], clientIndex, random.IntN(2) == 0); err != nil {
					return err
				}
			}
			return nil
		})
	}
	require.NoError(t, group.Wait())
}
