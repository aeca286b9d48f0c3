package scripts_test

import (
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/test/harness"
)

// incrementBodies has an increment script for each form in which the proxy sends scripts.
var incrementBodies = map[string]string{
	"simple":     incrementScript,
	"wrapped":    multiCallIncrementScript,
	"large":      multiCallIncrementScript + " --" + strings.Repeat("x", 20<<10),
	"unanalysed": multiCallIncrementScript + " --" + strings.Repeat("x", 300<<10),
}

func TestFlushedScriptIsReloadedInCommandOrder(t *testing.T) {
	cluster := harness.AcquireSharedCluster(t)
	proxy := cluster.StartProxy()
	admin, node := proxy.Dial(), dialNode(t, cluster.PrimaryOf("{a}"))
	for _, body := range incrementBodies {
		admin.MustDo("SCRIPT", "LOAD", body)
	}
	for _, user := range aclProfiles {
		conn := user.dialAsUser(cluster, proxy, "{a}", "{a}n")
		for form, body := range incrementBodies {
			label, call := user.name+"/"+form, listOf("EVALSHA", computeSHA1(body), "1", "{a}")
			node.MustDo("DEL", "{a}", "{a}n")
			node.MustDo("SCRIPT", "FLUSH")
			require.Equal(t, listOf("1", "OK", "100"), runPipeline(conn, call, listOf("SET", "{a}", "100"), listOf("GET", "{a}")), label)

			node.MustDo("SCRIPT", "FLUSH")
			require.Equal(t, listOf("101", "102", "103", "104"), runPipeline(conn, listOf("INCR", "{a}"), call, call, call), label)

			if user.isAllowed("multi") {
				node.MustDo("SCRIPT", "FLUSH")
				require.Equal(t, listOf("OK", "QUEUED", "QUEUED", "[1 105]"),
					runPipeline(conn, listOf("MULTI"), listOf("INCR", "{a}n"), call, listOf("EXEC")), label)
			}
		}
	}
}

// A simple script is sent unwrapped with one key, but wrapped with two.
func TestBothFormsOfOneScriptAreReloaded(t *testing.T) {
	cluster := harness.AcquireSharedCluster(t)
	proxy := cluster.StartProxy()
	sha := proxy.Dial().MustDo("SCRIPT", "LOAD", incrementScript).Text
	node := dialNode(t, cluster.PrimaryOf("{a}"))
	oneKeyCall, twoKeyCall := listOf("EVALSHA", sha, "1", "{a}"), listOf("EVALSHA", sha, "2", "{a}", "{a}n")
	for _, user := range aclProfiles {
		conn := user.dialAsUser(cluster, proxy, "{a}", "{a}n")
		node.MustDo("DEL", "{a}")
		node.MustDo("SCRIPT", "FLUSH")
		require.Equal(t, listOf("1", "2", "3"), runPipeline(conn, oneKeyCall, twoKeyCall, listOf("INCR", "{a}")), user.name)
		if user.isAllowed("multi") {
			node.MustDo("SCRIPT", "FLUSH")
			require.Equal(t, "[4 5]", runPipeline(conn, listOf("MULTI"), oneKeyCall, twoKeyCall, listOf("EXEC"))[3], user.name)
		}
	}
}

func TestEvalRegistersScriptBody(t *testing.T) {
	cluster := harness.AcquireSharedCluster(t)
	conn := cluster.StartProxy().Dial()
	for form, body := range incrementBodies {
		first, second := cluster.KeyOnShard(0, form), cluster.KeyOnShard(1, form)
		require.Equal(t, listOf("1", "1"), runPipeline(conn, listOf("EVAL", body, "1", first), listOf("EVALSHA", computeSHA1(body), "1", second)), form)
		cluster.MustDoOnAllNodes("SCRIPT", "FLUSH")
		require.Equal(t, listOf("2", "3"),
			runPipeline(conn, listOf("EVAL", body, "1", first), listOf("EVALSHA", strings.ToUpper(computeSHA1(body)), "1", first)), form)
	}
}

func TestRegistryEvictsEvalBodiesFirst(t *testing.T) {
	cluster := harness.AcquireSharedCluster(t)
	conn := cluster.StartProxy("--script-memory", "1MiB").Dial()
	loaded := conn.MustDo("SCRIPT", "LOAD", incrementScript).Text
	makeBody := func(i int) string { return "return " + strconv.Itoa(i) + " --" + strings.Repeat("x", 30<<10) }
	const count = 40
	for i := range count {
		conn.MustDo("EVAL", makeBody(i), "0")
	}
	cluster.Reset() // removes the script store too
	require.Equal(t, "[1 0 1]", conn.MustDo("SCRIPT", "EXISTS", loaded, computeSHA1(makeBody(0)), computeSHA1(makeBody(count-1))).String())
	require.Equal(t, "1", conn.Do("EVALSHA", loaded, "1", "a").String())
}

func TestScriptsDirectoryIsPreloaded(t *testing.T) {
	cluster := harness.AcquireSharedCluster(t)
	directory := t.TempDir()
	fileContent := "\ufeff-- counts\r\n" + incrementScript + "\r\n"
	require.NoError(t, os.WriteFile(filepath.Join(directory, "count.lua"), []byte(fileContent), 0o600))
	require.NoError(t, os.WriteFile(filepath.Join(directory, "library.lua"), []byte(makeLibrary("count", incrementScript)), 0o600))
	conn := cluster.StartProxy("--scripts", directory).Dial()
	for shard := range cluster.Shards() {
		key := cluster.KeyOnShard(shard, "n")
		require.Equal(t, listOf("1", "2", "3"), runPipeline(conn, listOf("FCALL", "count", "1", key),
			listOf("EVALSHA", computeSHA1(fileContent), "1", key), listOf("EVALSHA", computeSHA1("-- counts\n"+incrementScript+"\n"), "1", key)))
	}

	require.NoError(t, os.WriteFile(filepath.Join(directory, "wrong.lua"), []byte("\nreturn ("), 0o600))
	result := harness.Run(t, "serve", "--cluster", cluster.Seeds(), "--listen", harness.ReserveAddress(t), "--scripts", directory)
	require.NotZero(t, result.ExitCode)
	require.Contains(t, result.Stderr, "wrong.lua:2")
}

func TestStateDirectoryRestoresScriptsAfterKill(t *testing.T) {
	cluster := harness.AcquireSharedCluster(t)
	directory := t.TempDir()
	proxy := cluster.StartProxy("--state-dir", directory)
	restartProxy := func() *harness.Conn {
		proxy.Kill()
		cluster.Reset() // removes the script store too
		proxy.Restart()
		return proxy.Dial()
	}
	conn := proxy.Dial()
	corruptedSHA := conn.MustDo("SCRIPT", "LOAD", "return 1").Text
	conn.MustDo("EVAL", multiCallIncrementScript, "1", "a")
	harness.WaitUntil(t, "the EVAL body to be saved", func() bool {
		_, err := os.Stat(filepath.Join(directory, "scripts-v1", computeSHA1(multiCallIncrementScript)+".evaluated.lua"))
		return err == nil
	})
	require.NoError(t, os.WriteFile(filepath.Join(directory, "scripts-v1", corruptedSHA+".loaded.lua"), []byte("return 2"), 0o600))
	loaded := conn.MustDo("SCRIPT", "LOAD", incrementScript).Text

	conn = restartProxy()
	require.Equal(t, listOf("1", "2"), runPipeline(conn, listOf("EVALSHA", loaded, "1", "a"), listOf("EVALSHA", computeSHA1(multiCallIncrementScript), "1", "a")))
	require.Regexp(t, "^NOSCRIPT", conn.Do("EVALSHA", corruptedSHA, "0").Text)

	conn.MustDo("SCRIPT", "FLUSH")
	require.Regexp(t, "^NOSCRIPT", restartProxy().Do("EVALSHA", loaded, "1", "a").Text)
}
