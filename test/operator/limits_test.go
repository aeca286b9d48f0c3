package operator

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/test/harness"
)

// requireErrorThenClose requires that the next reply is an error that contains text, and that conn is then closed.
func requireErrorThenClose(t *testing.T, conn *harness.Conn, text string) {
	t.Helper()
	requireError(t, conn.Read(), text)
	conn.RequireClosed()
}

func TestMaxClientsRejectsExtraConnections(t *testing.T) {
	t.Parallel()
	proxy, admin := startProxyWithAdmin(t, harness.AcquireSharedCluster(t).Seeds(), "--max-clients", "2")
	first, second := proxy.Dial(), proxy.Dial()
	first.MustDo("PING")
	second.MustDo("PING")
	requireErrorThenClose(t, proxy.Dial(), "max number of clients reached")
	admin.WaitForMetric("slotwise_clients_rejected_total", 1)
	first.Close()
	admin.WaitForMetric("slotwise_clients", 1)
	proxy.Dial().MustDo("PING")
}

func TestInputLimitsCloseConnection(t *testing.T) {
	t.Parallel()
	proxy := harness.AcquireSharedCluster(t).StartProxy("--max-bulk", "64KiB", "--max-input", "256KiB")
	value := strings.Repeat("x", 64<<10)
	proxy.Dial().MustDo("SET", "k", value)
	for expectedError, input := range map[string]string{
		"invalid bulk length":    "*3\r\n$3\r\nSET\r\n$1\r\nk\r\n$65537\r\n",
		"too big inline request": value + value,
		"--max-input":            "*100\r\n" + strings.Repeat("$65536\r\n"+value+"\r\n", 5),
	} {
		conn := proxy.Dial()
		conn.Write(input)
		requireErrorThenClose(t, conn, expectedError)
	}

	conn := proxy.Dial()
	conn.MustDo("MULTI")
	for range 4 {
		conn.MustDo("SET", "k", value)
	}
	requireErrorThenClose(t, conn, "--max-input")
}

func TestUnauthenticatedClientsHaveSizeAndTimeLimits(t *testing.T) {
	t.Parallel()
	cluster := harness.AcquireSharedCluster(t)
	authFlags := []string{"--lend-credentials", "--client-password", alicePassword}
	proxy := cluster.StartProxy(authFlags...)
	for expectedError, input := range map[string]string{
		"unauthenticated multibulk length": "*11\r\n",
		"unauthenticated bulk length":      "*2\r\n$4\r\nAUTH\r\n$16385\r\n",
	} {
		conn := proxy.Dial()
		conn.Write(input)
		requireErrorThenClose(t, conn, expectedError)
	}
	replies := proxy.Dial().Pipeline([]string{"AUTH", alicePassword}, []string{"SET", "k", strings.Repeat("x", 1<<20)})
	require.Equal(t, []string{"OK", "OK"}, harness.FormatReplies(replies))

	shortTimeoutProxy := cluster.StartProxy(append(authFlags, "--auth-timeout", "200ms")...)
	silent, guessing := shortTimeoutProxy.Dial(), shortTimeoutProxy.Dial()
	go func() {
		for guesses := strings.Repeat(harness.EncodeCommand("AUTH", "nobody", "guess"), 100); guessing.TryWrite(guesses) == nil; {
			continue
		}
	}()
	harness.WaitUntil(t, "a client that keeps guessing to be closed", func() bool {
		for range 1000 {
			if _, err := guessing.TryRead(); err != nil {
				return true
			}
		}
		return false
	})
	requireErrorThenClose(t, silent, "--auth-timeout")
	resetting := shortTimeoutProxy.Dial()
	harness.WaitUntil(t, "a client that keeps resetting to be closed", func() bool {
		_, err := resetting.TryDo("RESET")
		return err != nil
	})
}

func TestOutputLimitsEvictSlowClients(t *testing.T) {
	t.Parallel()
	proxy, admin := startProxyWithAdmin(t, harness.AcquireSharedCluster(t).Seeds(), "--max-output", "4MiB", "--max-subscriber-output", "1MiB")
	value := strings.Repeat("x", 1<<20)
	defaultUser, slowReader, subscriber := proxy.Dial(), proxy.Dial(), proxy.Dial()
	defaultUser.MustDo("SET", "k", value)
	slowReader.Write(strings.Repeat(harness.EncodeCommand("GET", "k"), 30))
	proxy.WaitForLog("--max-output")

	subscriber.MustDo("SUBSCRIBE", "news")
	harness.WaitUntil(t, "the subscriber to be closed", func() bool {
		defaultUser.MustDo("PUBLISH", "news", value[:1<<19])
		return strings.Contains(proxy.Logs(), "--max-subscriber-output")
	})
	admin.WaitForMetric("slotwise_clients_evicted_total", 2)
	admin.WaitForMetric("slotwise_clients", 1)
	require.Len(t, defaultUser.MustDo("GET", "k").Text, len(value))
}

func TestDedicatedConnectionLimitIsEnforced(t *testing.T) {
	t.Parallel()
	cluster := harness.AcquireSharedCluster(t)
	proxy := cluster.StartProxy("--max-private-connections", "2", "--workers", "2")
	blocked, other, watching := proxy.Dial(), proxy.Dial(), proxy.Dial()
	blocked.Send("BLPOP", "jobs", "0")
	waitForBlockedClient(t, cluster, "jobs")
	watching.MustDo("WATCH", "k")
	for _, command := range []string{"BLPOP jobs 0", "SUBSCRIBE news", "WATCH k"} {
		requireError(t, other.Do(strings.Fields(command)...), "--max-private-connections")
	}
	other.MustDo("RPUSH", "jobs", "one")
	require.Equal(t, "[jobs one]", blocked.Read().String())
	for range 3 { // the two clients are on different workers
		other.MustDo("BLPOP", "jobs", "0.01")
		blocked.MustDo("BLPOP", "jobs", "0.01")
	}
}

func TestWaitTimeoutAppliesToUnreachableCluster(t *testing.T) {
	t.Parallel()
	seed := harness.ReserveAddress(t)
	proxy := harness.StartProxy(t, harness.ProxyOptions{Cluster: seed, Flags: []string{"--wait-timeout", "200ms"}})
	proxy.WaitForLog(`"level":"warn"`)
	requireError(t, proxy.Dial().Do("GET", "k"), seed)
}
