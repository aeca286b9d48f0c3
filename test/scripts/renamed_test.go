package scripts_test

import (
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/test/harness"
)

func TestScriptsRunWhenCommandsAreDisabled(t *testing.T) {
	t.Parallel()
	standalone := harness.NewStandalone(t, localcluster.Options{})
	for name, newNames := range map[string]map[string]string{
		"SCRIPT":  {"SCRIPT": ""},
		"EVALSHA": {"EVALSHA": "secret"},
		"all":     {"SCRIPT": "secret", "EVALSHA": "", "EVALSHA_RO": ""},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			options := localcluster.Options{Primaries: 2, NodeTimeout: time.Minute}
			for command, newName := range newNames {
				options.Args = append(options.Args, "--rename-command", command, newName)
			}
			cluster := harness.NewCluster(t, options)
			startProxy := func(flags ...string) *harness.Proxy {
				proxy := cluster.StartProxy(flags...)
				conn := proxy.Dial()
				harness.WaitUntil(t, "the proxy to read the command table", func() bool {
					return !conn.Do("SCRIPT", "EXISTS", "absent").IsError() && isNoScript(conn.Do("EVALSHA", "absent", "0"))
				})
				return proxy
			}
			plain, namespaced := startProxy("--max-memory", "64MiB"), startProxy("--namespace", "shop")
			for label, proxy := range map[string]*harness.Proxy{"plain": plain, "namespaced": namespaced} {
				commands := listScriptCommands(name + label)
				require.Equal(t, runPipeline(dialNode(t, standalone), commands...), runPipeline(proxy.Dial(), commands...), label)
			}
			checkCallsOfEachSize(t, cluster, plain.Dial(), namespaced.Dial())
			if name == "all" {
				checkPipelineBeyondMemory(t, plain.Dial())
			}
			checkDisabledCommandPermissions(t, cluster, plain, newNames)
		})
	}
}

// listScriptCommands returns uses of SCRIPT LOAD, SCRIPT EXISTS and EVALSHA whose key and scripts are unique to label.
func listScriptCommands(label string) [][]string {
	write, queued, discarded, absent := makeLabeledScript(label), makeLabeledScript(label+" queued"), makeLabeledScript(label+" discarded"), makeLabeledScript("absent")
	empty := "--" + label
	read, flagged := "#!lua flags=no-writes\nreturn redis.call('GET', KEYS[1]) --"+label, "#!lua\nreturn redis.call('INCR', KEYS[1]) --"+label
	call := func(command, body string) []string { return listOf(command, computeSHA1(body), "1", label) }
	checkExistence := listOf("SCRIPT", "EXISTS", computeSHA1(write), strings.ToUpper(computeSHA1(queued)), computeSHA1(discarded), "invalid")
	commands := [][]string{call("EVALSHA", write), call("EVALSHA_RO", read), checkExistence, {"SCRIPT", "LOAD"}, {"SCRIPT", "EXISTS"}, {"EVALSHA", "x"}}
	for _, body := range listOf(write, read, flagged, empty, "", "return redis.call('SET', '"+label+"', 'ran')", "\nreturn (", ";", "end", "#!lua", "#!lua flags=x\n", "#!other\n",
		"#!lua flags=no-cluster\nreturn 1", "#!lua flags=no-cluster\nreturn (") {
		commands = append(commands, listOf("SCRIPT", "LOAD", body))
	}
	return append(commands, [][]string{
		call("EVALSHA", write), {"INCR", label}, call("EVALSHA", flagged), call("EVALSHA_RO", read), call("EVALSHA_RO", flagged), call("EVALSHA", absent),
		{"EVALSHA", computeSHA1(write), "2", label}, {"EVALSHA", computeSHA1(empty), "0"},
		{"MULTI"}, {"SCRIPT", "LOAD", discarded}, {"DISCARD"},
		{"MULTI"}, checkExistence, {"SCRIPT", "LOAD", queued}, checkExistence, {"SCRIPT", "LOAD", "return ("}, call("EVALSHA", queued), call("EVALSHA", absent),
		{"INCR", label}, call("EVALSHA", write), call("EVALSHA_RO", read), {"EXEC"},
		{"MULTI"}, checkExistence, {"EXEC"}, call("EVALSHA", queued),
	}...)
}

// checkCallsOfEachSize sends each script through the first of conns, and calls it on every shard through all of them.
func checkCallsOfEachSize(t *testing.T, cluster *harness.Cluster, conns ...*harness.Conn) {
	for _, size := range []int{0, 600, 2 << 10, 20 << 10, 300 << 10} {
		script := multiCallIncrementScript + " --" + strings.Repeat("x", size)
		conns[0].MustDo("SCRIPT", "LOAD", script)
		for _, conn := range conns {
			for shard := range cluster.Shards() {
				key := cluster.KeyOnShard(shard, strconv.Itoa(size))
				bySHA, byBody := listOf("EVALSHA", computeSHA1(script), "1", key), listOf("EVAL", script, "1", key)
				require.Equal(t, "1", conn.MustDo(bySHA...).String())
				require.Equal(t, listOf("2", "3", "4", "5"), runPipeline(conn, bySHA, bySHA, byBody, listOf("INCR", key)))
				require.Equal(t, "[6 7]", runPipeline(conn, listOf("MULTI"), bySHA, byBody, listOf("EXEC"))[3])
			}
		}
	}
}

// checkPipelineBeyondMemory sends a small pipeline whose bodies exceed the memory of conn's proxy.
func checkPipelineBeyondMemory(t *testing.T, conn *harness.Conn) {
	sha := conn.MustDo("SCRIPT", "LOAD", incrementScript+strings.Repeat(" ", 600<<10)).Text
	conn.Pipeline(slices.Repeat([][]string{{"GET", "absent"}}, 128)...) // widens the window of pending commands
	var calls [][]string
	for _, key := range harness.FormatNames("pipelined:", 128) {
		calls = append(calls, listOf("EVALSHA", sha, "1", key))
	}
	require.Equal(t, slices.Repeat(listOf("1"), len(calls)), runPipeline(conn, calls...))
}

// checkDisabledCommandPermissions requires that a user needs the permissions for both a disabled command and its replacement.
func checkDisabledCommandPermissions(t *testing.T, cluster *harness.Cluster, proxy *harness.Proxy, newNames map[string]string) {
	const body = "return 'permitted'"
	sha := proxy.Dial().MustDo("SCRIPT", "LOAD", body).Text
	call, load, exists := listOf("EVALSHA", sha, "0"), listOf("SCRIPT", "LOAD", body), listOf("SCRIPT", "EXISTS", sha)
	dialWithRules := func(rules string) *harness.Conn {
		return aclProfile{computeSHA1(rules), "~* " + rules}.dialAsUser(cluster, proxy)
	}
	for rules, commands := range map[string][][]string{
		"-@scripting": {call, load, exists}, "-@scripting +eval": {call, load, exists}, "-evalsha -script": {call, load, exists},
		"-script|load": {load}, "-script|exists": {exists},
	} {
		conn := dialWithRules(rules)
		for _, command := range commands {
			require.Contains(t, conn.Do(command...).Text, "NOPERM", "%s: %s", rules, command)
			require.Contains(t, runPipeline(conn, listOf("MULTI"), command, listOf("EXEC"))[2], "EXECABORT", "%s: %s", rules, command)
		}
	}
	require.Equal(t, listOf(sha, "[1]", "permitted"),
		runPipeline(dialWithRules("-@scripting +eval_ro +evalsha_ro +script|load +script|exists"), load, exists, listOf("EVALSHA_RO", sha, "0")))

	// Without EVAL, nothing can get this script to a node.
	expectedCode := "NOSCRIPT"
	if _, isDisabled := newNames["EVALSHA"]; isDisabled {
		expectedCode = "NOPERM"
	}
	sha = proxy.Dial().MustDo("SCRIPT", "LOAD", "return 'unreachable'").Text
	require.Contains(t, dialWithRules("-eval").Do("EVALSHA", sha, "0").Text, expectedCode)
}
