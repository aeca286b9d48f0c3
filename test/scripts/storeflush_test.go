package scripts_test

import (
	"os"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/recordstore"
	"github.com/slotwise/slotwise/test/harness"
)

func TestScriptStoreFlush(t *testing.T) {
	runStoreTests(t, 0, map[string]func(*testing.T, storeFixture){
		"running": testFlushReachesProxies, "stopped": testFlushReachesStoppedProxy,
		"new proxy after a loss": testNewProxyAwaitsRestoration, "slow node": testFlushReachesSlowNode,
	})
}

func testFlushReachesProxies(t *testing.T, f storeFixture) {
	directory := t.TempDir()
	first, second := f.startProxy().Dial(), f.startProxy("--state-dir", directory).Dial()
	evaluatedBefore, evaluatedAgain, loadedAgain := makeLabeledScript("before"), makeLabeledScript("again"), makeLabeledScript("loaded")
	for _, body := range listOf(incrementScript, evaluatedAgain, loadedAgain) {
		first.MustDo("SCRIPT", "LOAD", body)
		second.MustDo(callBySHA(body)...)
	}
	second.MustDo("EVAL", evaluatedBefore, "1", "counter")

	first.MustDo("SCRIPT", "FLUSH")
	second.MustDo("EVAL", evaluatedAgain, "1", "counter")
	// Until the second proxy polls, these calls reload the script on its node.
	harness.WaitUntil(t, "the flush to reach the second proxy", func() bool { return isNoScript(second.Do(callBySHA(incrementScript)...)) })
	require.True(t, isNoScript(first.Do(callBySHA(incrementScript)...)))
	require.True(t, isNoScript(second.Do(callBySHA(evaluatedBefore)...)))
	require.NoFileExists(t, filepath.Join(directory, "scripts-v1", computeSHA1(incrementScript)+".loaded.lua"))
	second.MustDo(callBySHA(evaluatedAgain)...)
	harness.WaitUntil(t, "the surviving script to be stored", func() bool { return f.isStored(evaluatedAgain) })

	first.MustDo("SCRIPT", "FLUSH")
	second.MustDo("SCRIPT", "LOAD", loadedAgain)
	f.MustDoOnAllNodes("SCRIPT", "FLUSH")
	first.MustDo(callBySHA(loadedAgain)...)
	second.MustDo(callBySHA(loadedAgain)...)
	require.True(t, isNoScript(second.Do(callBySHA(evaluatedAgain)...)))
}

func testFlushReachesSlowNode(t *testing.T, f storeFixture) {
	follower, flusher, node := f.startProxy(), f.startProxy().Dial(), dialNode(t, f.OtherPrimary(storeKey))
	sha := follower.Dial().MustDo("SCRIPT", "LOAD", incrementScript).Text
	follower.Signal(syscall.SIGSTOP)
	flusher.MustDo("SCRIPT", "FLUSH")
	node.MustDo("SCRIPT", "LOAD", incrementScript) // as a call through follower does before its next poll
	node.MustDo("CLIENT", "PAUSE", "1000")
	follower.Signal(syscall.SIGCONT)
	harness.WaitUntil(t, "the node to be flushed again", func() bool { return node.MustDo("SCRIPT", "EXISTS", sha).String() == "[0]" })
}

func testFlushReachesStoppedProxy(t *testing.T, f storeFixture) {
	directory, kept := t.TempDir(), makeLabeledScript("kept")
	running, stopped := f.startProxy(), f.startProxy("--state-dir", directory)
	stopped.Dial().MustDo("SCRIPT", "LOAD", incrementScript)
	stopped.Kill()
	running.Dial().MustDo("SCRIPT", "FLUSH")
	running.Kill()
	stopped.Restart()
	require.True(t, isNoScript(stopped.Dial().Do(callBySHA(incrementScript)...)))
	require.NoFileExists(t, filepath.Join(directory, "scripts-v1", computeSHA1(incrementScript)+".loaded.lua"))

	// Neither the same flush nor a loss empties the directory, whatever its files' times.
	stopped.Dial().MustDo("SCRIPT", "LOAD", kept)
	require.NoError(t, os.Chtimes(filepath.Join(directory, "scripts-v1", computeSHA1(kept)+".loaded.lua"), time.Unix(1, 0), time.Unix(1, 0)))
	for range 2 {
		stopped.Kill()
		f.MustDoOnAllNodes("SCRIPT", "FLUSH")
		stopped.Restart()
		stopped.Dial().MustDo(callBySHA(kept)...)
		harness.WaitUntil(t, "the script to be stored", func() bool { return f.isStored(kept) })
		f.dialStoreNode().MustDo("DEL", storeKey)
	}
}

// testNewProxyAwaitsRestoration starts proxies that have never seen the store: while it is absent, as during a restricted
// user's FLUSHALL, and after another proxy has begun to restore it.
func testNewProxyAwaitsRestoration(t *testing.T, f storeFixture) {
	first := f.startProxy()
	first.Dial().MustDo("SCRIPT", "LOAD", incrementScript)
	first.Kill()
	f.dialStoreNode().MustDo("DEL", storeKey)
	startedAt := time.Now()
	conn := f.startProxy().Dial()
	conn.MustDo("SCRIPT", "LOAD", multiCallIncrementScript)
	require.True(t, isNoScript(f.startProxy().Dial().Do(callBySHA("return 'absent'")...)))
	require.Greater(t, time.Since(startedAt), recordstore.PropagationDelay/2)
}
