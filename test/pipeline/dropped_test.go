package pipeline_test

import (
	"regexp"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/test/harness"
)

const droppedCommandsMetric = "slotwise_dropped_commands_total"

var droppedWarning = regexp.MustCompile(`"level":"warn".*dropped commands`)

// outages make the slot of key unable to serve a script, and return the function that ends the outage.
var outages = map[string]func(t *testing.T, cluster *harness.Cluster, key string) (restore func()){
	"slot migration": func(t *testing.T, cluster *harness.Cluster, key string) func() {
		migration, err := cluster.BeginSlotMigration(t.Context(), harness.SlotOf(key), cluster.OtherPrimary(key))
		require.NoError(t, err)
		return func() { require.NoError(t, migration.Finish(t.Context())) }
	},
	"CLUSTERDOWN": func(t *testing.T, cluster *harness.Cluster, key string) func() {
		owner, slot := harness.Dial(t, cluster.PrimaryOf(key).Address()), strconv.Itoa(int(harness.SlotOf(key)))
		owner.MustDo("CLUSTER", "DELSLOTS", slot)
		return func() {
			owner.MustDo("CLUSTER", "ADDSLOTS", slot)
			require.NoError(t, cluster.WaitForConvergence(t.Context()))
		}
	},
	"dead primary": func(t *testing.T, cluster *harness.Cluster, key string) func() {
		owner := cluster.PrimaryOf(key)
		owner.Kill()
		return func() {
			require.NoError(t, owner.Restart(t.Context(), localcluster.RestartOptions{}))
			require.NoError(t, cluster.WaitForConvergence(t.Context()))
		}
	},
}

func TestClosedClientsCommandsAreDroppedDuringOutage(t *testing.T) {
	t.Parallel()
	for name, startOutage := range outages {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			cluster, admin := harness.NewCluster(t, serverOptions), harness.NewAdmin(t)
			proxy := cluster.StartProxy("--admin", admin.Address)
			halfClosed, closed, observer, subscriber := proxy.Dial(), proxy.Dial(), proxy.Dial(), proxy.Dial()
			subscriber.MustDo("SUBSCRIBE", "channel")

			unavailable, follower := noMapping.makeKey(1, "script"), noMapping.makeKey(1, "follower")
			before, after, queue := noMapping.makeKey(0, "before"), noMapping.makeKey(0, "after"), noMapping.makeKey(2, "queue")
			commands := [][]string{
				{"INCR", before},
				rewriteScript.makeCall("EVAL", 1, unavailable, "x"),
				{"SET", follower, "x"},
				{"RPUSH", queue, "x"},
				{"PUBLISH", "channel", "dropped"},
				{"INCR", after},
			}
			const droppedCount = 4
			observer.MustDo(rewriteScript.makeCall("EVAL", 1, noMapping.makeKey(1, "cached"), "x")...)
			restore := startOutage(t, cluster, unavailable)
			// After a round trip, each client's worker has seen the connection to a dead node close.
			halfClosed.MustDo("GET", before)
			closed.MustDo("GET", before)

			halfClosed.SendPipeline(commands...)
			halfClosed.CloseWrite()
			replies := halfClosed.ReadN(len(commands))
			halfClosed.RequireClosed()
			require.Equal(t, "1", replies[0].String())
			for i := 1; i <= droppedCount; i++ {
				require.Regexp(t, `^\(error\) ERR not run`, replies[i].String(), commands[i][0])
			}
			require.Equal(t, "1", replies[droppedCount+1].String())
			admin.WaitForMetric(droppedCommandsMetric, droppedCount)
			harness.WaitUntil(t, "a warning about dropped commands", func() bool { return droppedWarning.MatchString(proxy.Logs()) })

			closed.SendPipeline(commands...)
			closed.Close()
			admin.WaitForMetric(droppedCommandsMetric, 2*droppedCount)
			harness.WaitUntil(t, "the writes on healthy slots", func() bool { return observer.Do("MGET", before, after).String() == "[2 2]" })

			restore()
			require.Equal(t, "[(nil) (nil)]", observer.Do(readScript.makeCall("EVAL", 2, unavailable, follower)...).String())
			require.Equal(t, "0", observer.Do("LLEN", queue).String())
			observer.MustDo("PUBLISH", "channel", "end")
			require.Equal(t, "[message channel end]", subscriber.Read().String())
		})
	}
}

// A redirect and a script cache miss delay a command, but the cluster can serve it.
func TestClosedClientsCommandsSurviveRedirectAndReload(t *testing.T) {
	t.Parallel()
	cluster, admin := harness.NewCluster(t, serverOptions), harness.NewAdmin(t)
	proxy := cluster.StartProxy("--admin", admin.Address)
	conn, key, queue := proxy.Dial(), noMapping.makeKey(1, "value"), noMapping.makeKey(2, "queue")
	rewriteScript.loadForForms(conn, "EVALSHA")
	require.NoError(t, cluster.MigrateSlot(t.Context(), harness.SlotOf(key), cluster.OtherPrimary(key)))
	cluster.MustDoOnAllNodes("SCRIPT", "FLUSH")

	call := rewriteScript.makeCall("EVALSHA", 1, key, "x")
	conn.SendPipeline(call, []string{"APPEND", key, "x"}, call, []string{"RPUSH", queue, "x"})
	conn.CloseWrite()
	require.Equal(t, []string{"1", "2", "3", "1"}, harness.FormatReplies(conn.ReadN(4)))
	conn.RequireClosed()
	require.Zero(t, admin.ScrapeMetrics()[droppedCommandsMetric])
	require.NotRegexp(t, droppedWarning, proxy.Logs())
}
