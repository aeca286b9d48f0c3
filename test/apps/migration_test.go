//go:build apps

package apps

import (
	"encoding/json"
	"os"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/check"
	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/test/harness"
)

func TestBullMQCompletesEachJobOnceThroughCutover(t *testing.T) {
	t.Parallel()
	for name, mapping := range map[string]keyMapping{"in a namespace": shopNamespace, "under a rule": bullRule} {
		t.Run(name, func(t *testing.T) {
			source, cluster := harness.NewStandalone(t, localcluster.Options{}), harness.AcquireSharedCluster(t)
			proxy := cluster.StartProxy(mapping.flag, "--source", source.Address())
			observer := proxy.Dial()
			bullmq := startProgram(t, proxy.Address, "bullmq_steady.js")
			waitForGrowth := func(description, command, key string, increase int64) {
				targetCount := observer.MustDo(command, key).Int + increase
				harness.WaitUntil(t, description, func() bool {
					bullmq.requireRunning()
					return observer.MustDo(command, key).Int >= targetCount
				})
			}
			runCutover := func() {
				result := harness.Run(t, "migrate", "--cutover", "--max-pause=5s", mapping.flag, "--source", source.Address(), "--cluster", cluster.Seeds())
				require.Zero(t, result.ExitCode, result.Stdout+result.Stderr)
			}
			waitForGrowth("jobs to complete on the source", "ZCARD", "bull:orders:completed", 100)

			// With a global concurrency of 1, jobs are added faster than they are processed.
			observer.MustDo("HSET", "bull:orders:meta", "concurrency", "1")
			harness.WaitUntil(t, "100 waiting jobs", func() bool { return observer.MustDo("LLEN", "bull:orders:wait").Int >= 100 })
			runCutover()
			observer.MustDo("HDEL", "bull:orders:meta", "concurrency")
			waitForGrowth("jobs to complete on the cluster", "ZCARD", "bull:orders:completed", 300)
			source.Kill()

			t.Log(bullmq.requireSuccess())
		})
	}
}

func TestLibrariesRunWithSettingsProposedByCheck(t *testing.T) {
	t.Parallel()
	for name, command := range map[string][]string{
		"BullMQ":                  {"bullmq.js"},
		"BullMQ cross-queue flow": {"bullmq.js", "cross"},
		"Sidekiq":                 {"sidekiq_jobs.rb"},
		"RQ":                      {"rq_jobs.py"},
	} {
		t.Run(name, func(t *testing.T) {
			source := harness.NewStandalone(t, localcluster.Options{})
			checkProcess := harness.Start(t, nil, "check", "--json", "--duration=10m", "--source", source.Address())
			checkProcess.WaitForLog("Watching")
			startProgram(t, source.Address(), command[0], command[1:]...).requireSuccess()
			checkProcess.Signal(os.Interrupt)
			require.Equal(t, 1, checkProcess.Wait(), checkProcess.Logs())

			var report struct{ Proposal check.Proposal }
			require.NoError(t, json.Unmarshal([]byte(checkProcess.Stdout()), &report))
			flags := []string{"--cross-slot=" + report.Proposal.CrossSlot}
			for _, rule := range report.Proposal.KeyRules {
				flags = append(flags, "--key-rule="+rule)
			}
			if report.Proposal.Namespace != "" {
				flags = append(flags, "--namespace="+report.Proposal.Namespace)
			}
			require.Empty(t, report.Proposal.Namespace, checkProcess.Stdout())
			t.Log("proposed:", flags)

			startProgram(t, harness.AcquireSharedCluster(t).StartProxy(flags...).Address, command[0], command[1:]...).requireSuccess()
		})
	}
}
