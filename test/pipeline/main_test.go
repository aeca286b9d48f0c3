// Package pipeline_test holds black-box tests that pipelined commands have the same replies, and the same effects on
// other clients, as on a standalone server.
package pipeline_test

import (
	"flag"
	"log"
	"testing"

	"github.com/slotwise/slotwise/test/harness"
)

func TestMain(m *testing.M) {
	// Every test has its own servers, and spends most of its time waiting for them.
	if err := flag.Set("test.parallel", "12"); err != nil {
		log.Fatal(err)
	}
	harness.Main(m)
}

// scenarios start on an empty keyspace, and restore the server settings that they change.
var scenarios = []struct {
	name  string
	check func(*testing.T, *target)
}{
	{"clock advances", checkClockAdvances},
	{"each script wakes a client", checkEachScriptWakesClient},
	{"push is served before delete", checkPushIsServedBeforeDelete},
	{"notification waits for data", checkNotificationWaitsForData},
	{"consumer finds every job", checkConsumerFindsEveryJob},
	{"close during slow script", checkCloseDuringSlowScript},
	{"half-close during slow flush", checkHalfCloseDuringSlowFlush},
	{"half-close with ready pop", checkHalfCloseWithReadyPop},
	{"half-close with blocked pop", checkHalfCloseWithBlockedPop},
	{"over maxmemory", checkRepliesOverMaxmemory},
	{"restricted users", checkRepliesToRestrictedUsers},
	{"keyspace events", checkKeyspaceEvents},
	{"script flushes", checkOrderDuringScriptFlushes},
	{"random pipelines", checkRandomPipelines},
}

// A standalone server runs the scenarios too, which validates their expected
// values. To select one scenario: -run 'TestPipelines/plain/steady/clock'.
func TestPipelinesMatchStandaloneServer(t *testing.T) {
	t.Parallel()
	t.Run("standalone", func(t *testing.T) {
		t.Parallel()
		server := startStandalone(t, noMapping)
		server.oracle = startStandalone(t, noMapping)
		t.Run("steady", func(t *testing.T) { runScenarios(t, func(*testing.T) *target { return server }) })
	})
	forEachMapping(t, func(t *testing.T, deployment *deployment) {
		steady := deployment.startProxy(t)
		t.Run("fresh", func(t *testing.T) { runScenarios(t, deployment.startProxy) })
		t.Run("steady", func(t *testing.T) {
			steady.waitUntilSteady(t)
			runScenarios(t, func(*testing.T) *target { return steady })
		})
	})
}

func runScenarios(t *testing.T, getTarget func(*testing.T) *target) {
	for _, scenario := range scenarios {
		t.Run(scenario.name, func(t *testing.T) {
			server := getTarget(t)
			server.resetKeyspace(t)
			scenario.check(t, server)
		})
	}
}
