package scripts_test

import (
	"fmt"
	"net"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/test/harness"
)

// forgingScript increments KEYS[1], and then returns or raises the error text ARGV[1].
const forgingScript = `redis.call('INCR', KEYS[1])
if ARGV[2] == 'raised' then error({err = ARGV[1]}) end
return redis.error_reply(ARGV[1])`

func TestForgedRetryableErrorIsNotRetried(t *testing.T) {
	t.Parallel()
	cluster := newStableCluster(t, 2, 0)
	proxy := cluster.StartProxy()
	methods := installCode(cluster, proxy.Dial(), "forge", forgingScript)

	decoyListener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer func() { require.NoError(t, decoyListener.Close()) }()
	var dialled atomic.Bool
	go func() {
		if socket, err := decoyListener.Accept(); err == nil {
			dialled.Store(true)
			_ = socket.Close()
		}
	}()

	const key, siblingKey = "{a}", "{a}n"
	slot := harness.SlotOf(key)
	errorTexts := []string{
		"TRYAGAIN Multiple keys request during rehashing of slot",
		"LOADING Redis is loading the dataset in memory",
		"CLUSTERDOWN The cluster is down",
		"NOSCRIPT No matching script. Please use EVAL.",
		"NOSCRIPT No matching script.",
		"NOPERM No permissions to access a key",
		"EXECABORT Transaction discarded because of: CLUSTERDOWN The cluster is down",
		fmt.Sprintf("MOVED %d %s", slot, decoyListener.Addr()),
		fmt.Sprintf("MOVED %d %s", slot, cluster.OtherPrimary(key).Address()),
		fmt.Sprintf("ASK %d %s", slot, cluster.OtherPrimary(key).Address()),
	}
	reference := dialNode(t, harness.NewStandalone(t, localcluster.Options{}))
	reference.MustDo("FUNCTION", "LOAD", makeLibrary("forge", forgingScript))
	reference.MustDo("SCRIPT", "LOAD", forgingScript)
	reference.MustDo("SCRIPT", "LOAD", forgingScript+" -- loaded on the nodes")
	node := dialNode(t, cluster.PrimaryOf(key))

	requireSingleExecution := func(conn *harness.Conn, call []string, s callContext, label string) {
		conn.Write(encodeCommands(s.surroundCall(call, siblingKey)...))
		require.Equal(t, reference.Do(call...).String(), s.readCallReply(t, conn, label), label)
		require.Equal(t, "1", runPipeline(node, listOf("GET", key), listOf("DEL", key, siblingKey))[0], "execution count of %s: %q", label, call[4:])
	}
	for _, user := range aclProfiles {
		conn := user.dialAsUser(cluster, proxy, key, siblingKey)
		user.forEachCase(methods, func(method callMethod, s callContext, label string) {
			for _, text := range errorTexts {
				requireSingleExecution(conn, method.makeCall(listOf(key), text, "returned"), s, label)
				requireSingleExecution(conn, method.makeCall(listOf(key), text, "raised"), s, label)
			}
		})
	}
	// Each of these calls triggers a function reconciliation, so only one profile is tested.
	conn := proxy.Dial()
	aclProfiles[0].forEachCase(methods, func(method callMethod, s callContext, label string) {
		requireSingleExecution(conn, method.makeCall(listOf(key), "ERR Function not found", "returned"), s, label)
	})
	require.False(t, dialled.Load(), "the proxy dialled an address from a script's error reply")
}

func TestBackendDisconnectReportsUnknownOutcomeWithoutRetry(t *testing.T) {
	t.Parallel()
	// A node closes a connection whose reply exceeds this limit, after the command has run.
	cluster := newStableCluster(t, 2, 0)
	cluster.MustDoOnAllNodes("CONFIG", "SET", "client-output-buffer-limit", "normal 2mb 0 0")
	proxy := cluster.StartProxy()
	conn := proxy.Dial()
	for _, method := range installCode(cluster, conn, "cut", "redis.call('INCR', KEYS[1]) return string.rep('x', 4e6)") {
		key := "{a}" + method.name
		require.Regexp(t, "^ERR outcome unknown", conn.Do(method.makeCall(listOf(key))...).Text, method.name)
		require.Equal(t, "1", conn.Do("GET", key).String(), method.name)
		require.Regexp(t, "ERR outcome unknown", runPipeline(conn, listOf("MULTI"), method.makeCall(listOf(key)), listOf("EXEC"))[2], method.name)
		require.Equal(t, "2", conn.Do("GET", key).String(), method.name)
	}
}
