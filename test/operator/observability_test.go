package operator

import (
	"encoding/json"
	"fmt"
	"net/http"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/internal/metrics"
	"github.com/slotwise/slotwise/test/harness"
)

func containsAll(text string, parts ...string) bool {
	return !slices.ContainsFunc(parts, func(part string) bool { return !strings.Contains(text, part) })
}

func TestProbesMetricsAndStatusReflectClusterState(t *testing.T) {
	t.Parallel()
	cluster := newStableCluster(t, localcluster.Options{})
	proxy, admin := startProxyWithAdmin(t, cluster.Seeds())
	admin.WaitForStatus("/readyz", http.StatusOK)
	admin.WaitForStatus("/debug/pprof/", http.StatusNotFound)
	healthy := harness.Run(t, "status", "--cluster", cluster.Seeds())
	require.Zero(t, healthy.ExitCode)
	require.True(t, containsAll(healthy.Stdout, append(cluster.Addresses(), "Healthy")...), healthy.Stdout)

	move, err := cluster.BeginSlotMigration(t.Context(), harness.SlotOf("k"), cluster.OtherPrimary("k"))
	require.NoError(t, err)
	proxy.Dial().MustDo("SET", "k", "v")
	require.Positive(t, admin.ScrapeMetrics()[`slotwise_redirects_total{kind="ask"}`])
	require.NoError(t, move.Finish(t.Context()))

	for i, node := range cluster.Shards() {
		code := fmt.Sprintf("#!lua name=drifting\nredis.register_function('f', function() return %d end)", i)
		require.NoError(t, node.Client().FunctionLoadReplace(t.Context(), code).Err())
	}
	drifted := harness.Run(t, "status", "--json", "--cluster", cluster.Seeds())
	require.Equal(t, 1, drifted.ExitCode)
	var report struct{ Problems []string }
	require.NoError(t, json.Unmarshal([]byte(drifted.Stdout), &report))
	require.Contains(t, strings.Join(report.Problems, "\n"), "drifting")
	admin.WaitForMetric("slotwise_function_drift", 1)

	for _, node := range cluster.Nodes() {
		node.Kill()
	}
	require.Contains(t, admin.WaitForStatus("/readyz", http.StatusServiceUnavailable), "not ready: ")
	admin.WaitForMetric("slotwise_ready", 0)
	admin.WaitForStatus("/healthz", http.StatusOK)
}

func TestMetricsCountRequestsErrorsAndClients(t *testing.T) {
	t.Parallel()
	cluster := harness.AcquireSharedCluster(t)
	proxy, admin := startProxyWithAdmin(t, cluster.Seeds(), "--workers", "2")
	conn, other, subscriber := proxy.Dial(), proxy.Dial(), proxy.Dial()
	conn.MustDo("SET", "k", "v")
	other.MustDo("SET", "k", "v")
	requireError(t, conn.Do("INCR", "k"), "not an integer")
	requireError(t, conn.Do("RENAME", "a", "b"), "CROSSSLOT")
	subscriber.MustDo("SUBSCRIBE", "news")
	other.Send("BLPOP", "jobs", "0")
	waitForBlockedClient(t, cluster, "jobs")

	samples, node := admin.ScrapeMetrics(), cluster.PrimaryOf("k").Address()
	for sample, expected := range map[string]float64{
		`command_requests_total{command="set"}`: 2, `command_errors_total{command="set"}`: 0, `command_errors_total{command="incr"}`: 1,
		`command_duration_seconds_count{command="set"}`: 2, `node_requests_total{node="` + node + `"}`: 3, `node_errors_total{node="` + node + `"}`: 1,
		"cross_slot_refusals_total": 1, "clients": 3, "clients_accepted_total": 3, "clients_blocked": 1, "subscribers": 1,
		`backend_connections{kind="private"}`: 2,
	} {
		assert.Contains(t, samples, "slotwise_"+sample)
		assert.Equal(t, expected, samples["slotwise_"+sample], sample)
	}
	assert.Positive(t, samples[`slotwise_command_duration_seconds_sum{command="set"}`])

	sha := conn.MustDo("SCRIPT", "LOAD", "return redis.call('GET', KEYS[1])").Text
	harness.WaitUntil(t, "a reload to be counted", func() bool { // the control plane may load the script first
		cluster.MustDoOnAllNodes("SCRIPT", "FLUSH")
		conn.MustDo("EVALSHA", sha, "1", "k")
		return admin.ScrapeMetrics()["slotwise_script_reloads_total"] > 0
	})

	for i := range 2 * metrics.MaxScripts {
		conn.Pipeline([]string{"EVAL", fmt.Sprint("return ", i), "0"}, []string{fmt.Sprint("unknown", i)}, []string{"FCALL", fmt.Sprint("unknown", i), "x"})
	}
	_, page := admin.Get("/metrics")
	require.Contains(t, page, `slotwise_script_requests_total{script="`+sha[:8])
	require.LessOrEqual(t, strings.Count(page, "slotwise_script_requests_total{"), metrics.MaxScripts+1)
	require.NotContains(t, page, `="unknown`)
}

func TestLogsAreJSONEscapedAndRateLimited(t *testing.T) {
	t.Parallel()
	proxy := harness.AcquireSharedCluster(t).StartProxy("--log-level", "debug")
	const attemptCount = 200
	conns := make([]*harness.Conn, attemptCount)
	for i := range conns {
		conns[i] = proxy.Dial()
		conns[i].MustDo("PING")
	}
	for _, conn := range conns {
		conn.Write("*1\r\n\x1b[2J\r\n")
	}
	for _, conn := range conns {
		requireErrorThenClose(t, conn, "Protocol error")
	}
	proxy.Stop()
	for line := range strings.Lines(proxy.Logs()) {
		require.True(t, json.Valid([]byte(line)), line)
	}
	require.NotContains(t, proxy.Logs(), "\x1b")
	require.Contains(t, proxy.Logs(), `\u001b`)
	require.Less(t, strings.Count(proxy.Logs(), `"protocol error"`), attemptCount)

	console := harness.Start(t, nil, "serve", "--cluster", harness.ReserveAddress(t), "--listen", "127.0.0.1:0", "--log-format", "console")
	console.WaitForLog("  INFO  listening  ")
}

func TestVersionCommandPrintsBuildInfo(t *testing.T) {
	t.Parallel()
	result := harness.Run(t, "version")
	require.Zero(t, result.ExitCode)
	require.Regexp(t, `^slotwise \S+ \(go\S+, \w+/\w+\)\n$`, result.Stdout)
}

func TestSettingsPrecedenceIsFlagsEnvironmentFile(t *testing.T) {
	t.Parallel()
	toWindowsText := func(text string) string { return "\ufeff" + strings.ReplaceAll(text, "\n", "\r\n") }
	const body = "local a = 1\nreturn a\n"
	script := writeTempFile(t, "one.lua", toWindowsText(body))
	cluster := harness.AcquireSharedCluster(t)
	file := writeTempFile(t, "slotwise.yaml", toWindowsText("cluster: "+cluster.Seeds()+"\nscripts: "+filepath.Dir(script)+"\nworkers: 3\nmax-clients: 9\n"))
	proxy := harness.StartProxy(t, harness.ProxyOptions{
		Flags: []string{"--config", file, "--workers", "1"}, Env: []string{"SLOTWISE_WORKERS=2", "SLOTWISE_MAX_CLIENTS=1"},
	})
	require.Contains(t, proxy.Logs(), `"workers":1`)
	require.EqualValues(t, 1, proxy.Dial().MustDo("EVALSHA", redis.NewScript(body).Hash(), "0").Int)
	requireErrorThenClose(t, proxy.Dial(), "max number of clients")

	for line, name := range map[string]string{"max-client: 1": "max-client", "max-bulk: lots": "max-bulk"} {
		result := harness.Run(t, "serve", "--listen", proxy.Address, "--config", writeTempFile(t, "bad.yaml", toWindowsText("cluster: "+cluster.Seeds()+"\n"+line+"\n")))
		require.Equal(t, 2, result.ExitCode)
		require.Contains(t, result.Stderr, "bad.yaml:2: "+name)
	}
}
