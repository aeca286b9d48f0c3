package scripts_test

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/test/harness"
)

const (
	brokenNodesMetric = "slotwise_broken_script_nodes"
	brokenNodeText    = "fails every redis.call"
)

// controlUserFlags select a control user that may not run scripts.
var controlUserFlags = listOf("--cluster-user", "control", "--cluster-password", "secret")

// runCrossSlotScript sends a script with a cross-slot command directly to node, and reports whether that broke it.
func runCrossSlotScript(t *testing.T, node *localcluster.Node) (isBroken bool) {
	conn := dialNode(t, node)
	require.Contains(t, conn.Do("EVAL", "return redis.call('MGET', 'a', 'b')", "0").Text, "ERR")
	return conn.Do("EVAL", "return redis.call('PING')", "0").Text != "PONG"
}

func runStatus(t *testing.T, cluster *harness.Cluster, flags ...string) harness.Result {
	return harness.Run(t, append(listOf("status", "--cluster", cluster.Shards()[0].Address()), flags...)...)
}

func TestBrokenNodeIsReported(t *testing.T) {
	t.Parallel()
	cluster := newStableCluster(t, 3, 0)
	admin := harness.NewAdmin(t)
	proxy, node := cluster.StartProxy("--admin", admin.Address), cluster.PrimaryOf("a")
	require.Zero(t, runStatus(t, cluster).ExitCode)
	if !runCrossSlotScript(t, node) {
		require.Zero(t, runStatus(t, cluster).ExitCode)
		require.Zero(t, countCalls(t, node, "eval_ro"), "a server without the bug is not probed")
		admin.WaitForMetric(brokenNodesMetric, 0)
		return
	}

	table := runStatus(t, cluster)
	assert.Equal(t, 1, table.ExitCode)
	assert.Regexp(t, node.Address()+" +broken_scripts", table.Stdout)
	assert.Regexp(t, "primary "+node.Address()+" "+brokenNodeText+".*Restart the node", table.Stdout)
	var report struct {
		Healthy  bool
		Problems []string
	}
	require.NoError(t, json.Unmarshal([]byte(runStatus(t, cluster, "--json").Stdout), &report))
	assert.False(t, report.Healthy)
	assert.Len(t, report.Problems, 1)

	conn := proxy.Dial()
	assert.Contains(t, conn.Do("EVAL", incrementScript, "1", "a").Text, node.Address()+" "+brokenNodeText)
	admin.WaitForMetric(brokenNodesMetric, 1)
	expectedError := "(Node " + node.Address() + " " + brokenNodeText
	harness.WaitUntil(t, "the worker to have the node's state", func() bool {
		return strings.Contains(conn.Do("EVAL", incrementScript, "1", "a").Text, expectedError)
	})
	for _, method := range installCode(cluster, conn, "count", multiCallIncrementScript) {
		call := method.makeCall(listOf("a"))
		assert.Contains(t, conn.Do(call...).Text, expectedError, method.name)
		assert.Contains(t, conn.Pipeline(listOf("MULTI"), call, listOf("EXEC"))[2].String(), expectedError, method.name)
	}

	require.NoError(t, node.Restart(t.Context(), localcluster.RestartOptions{}))
	admin.WaitForMetric(brokenNodesMetric, 0)
	assert.Equal(t, 1, strings.Count(proxy.Logs(), brokenNodeText))
}

func TestBrokenNodeIsReportedIfControlUserMayNotRunScripts(t *testing.T) {
	t.Parallel()
	cluster := newStableCluster(t, 3, 0)
	cluster.MustDoOnAllNodes(strings.Fields("ACL SETUSER control on >secret +cluster|nodes +cluster|shards +info +command " +
		"+script|exists +script|load +function|list +function|load +function|delete +getrange +exists +smembers +asking ~*")...)
	admin := harness.NewAdmin(t)
	proxy, node := cluster.StartProxy(append(listOf("--admin", admin.Address), controlUserFlags...)...), cluster.PrimaryOf("a")
	conn := aclProfile{"application", "~* -@all +@read +@write +@scripting"}.dialAsUser(cluster, proxy)

	// A script that imitates the error does not make its node count as broken.
	conn.Do("EVAL", "return redis.error_reply('ERR Attempted to access a non local key in a cluster node')", "1", "b")
	isBroken := runCrossSlotScript(t, node)
	before := runStatus(t, cluster, controlUserFlags...)
	require.Zero(t, before.ExitCode, before.Stdout)
	require.Equal(t, isBroken, strings.Contains(before.Stdout, "+eval_ro"), before.Stdout)
	if !isBroken {
		return
	}

	assert.Contains(t, conn.Do("EVAL", incrementScript, "1", "a").Text, brokenNodeText)
	admin.WaitForMetric(brokenNodesMetric, 1)
	after := runStatus(t, cluster, controlUserFlags...)
	assert.Equal(t, 1, after.ExitCode)
	assert.Regexp(t, node.Address()+" +broken_scripts", after.Stdout)
	assert.Equal(t, 1, strings.Count(after.Stdout, brokenNodeText))
}
