package scripts_test

import (
	"errors"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/recordstore"
	"github.com/slotwise/slotwise/test/harness"
)

func TestScriptStoreFaults(t *testing.T) {
	runStoreTests(t, 1, map[string]func(*testing.T, storeFixture){
		"loss": testStoreLoss, "corruption": testStoreCorruption, "maxmemory": testStoreOverMaxMemory, "outage": testStoreOutage,
		"migration": testStoreImportsMigration, "rejected writes": testStoreRejectsWrites,
		"shard crash": testStoreShardCrash, // sorts last, since it leaves nodes down
	})
}

func testStoreLoss(t *testing.T, f storeFixture) {
	flushed, loaded, evaluated := makeLabeledScript("flushed"), makeLabeledScript("loaded"), makeLabeledScript("evaluated")
	first, second := f.startProxy().Dial(), f.startProxy().Dial()
	second.MustDo("SCRIPT", "LOAD", flushed)
	first.MustDo("SCRIPT", "FLUSH")
	first.MustDo("SCRIPT", "LOAD", loaded)
	first.MustDo("EVAL", evaluated, "1", "counter")
	require.NoError(t, f.RunOnPrimaries(t.Context(), "FLUSHALL"))
	f.MustDoOnAllNodes("SCRIPT", "FLUSH")

	harness.WaitUntil(t, "the store to be restored with its flush", func() bool { return f.isStored(loaded) && f.isStored(evaluated) && !f.isStored(flushed) })
	require.Equal(t, listOf("1", "2"), runPipeline(second, callBySHA(loaded), callBySHA(evaluated)))
	require.Equal(t, "[0]", second.Do("SCRIPT", "EXISTS", computeSHA1(flushed)).String())
	require.EqualValues(t, 1, second.MustDo("DBSIZE").Int)
}

func testStoreCorruption(t *testing.T, f storeFixture) {
	f.startProxy().Dial().MustDo("SCRIPT", "LOAD", incrementScript)
	f.MustDoOnAllNodes("SCRIPT", "FLUSH")
	f.dialStoreNode().MustDo("HSET", storeKey, computeSHA1(incrementScript), "return 'corrupt'")
	conn := f.startProxy().Dial()
	harness.WaitUntil(t, "the first proxy to repair the body", func() bool {
		reply := conn.Do(callBySHA(incrementScript)...)
		require.True(t, isNoScript(reply) || reply.Int == 1, reply)
		return reply.Int == 1
	})
	f.dialStoreNode().MustDo("SET", storeKey, "another type")
	conn.MustDo("SCRIPT", "LOAD", multiCallIncrementScript)
	require.True(t, f.isStored(multiCallIncrementScript))
}

func testStoreOverMaxMemory(t *testing.T, f storeFixture) {
	conn, node, key := f.startProxy().Dial(), f.dialStoreNode(), f.KeyOnPrimary(f.OtherPrimary(storeKey), "counter")
	node.MustDo("CONFIG", "SET", "maxmemory", "1")
	defer node.MustDo("CONFIG", "SET", "maxmemory", "0")
	conn.MustDo("SCRIPT", "FLUSH")
	conn.MustDo("SCRIPT", "LOAD", incrementScript)
	conn.MustDo("FLUSHALL")
	conn.MustDo("EVAL", multiCallIncrementScript, "1", key)
	require.Equal(t, []bool{true, false}, []bool{f.isStored(incrementScript), f.isStored(multiCallIncrementScript)})

	// SCRIPT LOAD keeps working, but the store grows by at most 1 MiB.
	fitting, excess := "return 1"+strings.Repeat(" ", 600<<10), "return 2"+strings.Repeat(" ", 600<<10)
	conn.MustDo("SCRIPT", "LOAD", fitting)
	// After the failed write of the EVAL's body, SCRIPT LOAD waits only briefly for the store.
	harness.WaitUntil(t, "the fitting script to be stored", func() bool { return f.isStored(fitting) })
	conn.MustDo("SCRIPT", "LOAD", excess)
	require.False(t, f.isStored(excess))
	node.MustDo("CONFIG", "SET", "maxmemory", "0")
	harness.WaitUntil(t, "the other scripts to be stored", func() bool { return f.isStored(multiCallIncrementScript) && f.isStored(excess) })
}

func testStoreRejectsWrites(t *testing.T, f storeFixture) {
	conn, node := f.startProxy().Dial(), f.dialStoreNode()
	sha := conn.MustDo("SCRIPT", "LOAD", incrementScript).Text
	node.MustDo("CONFIG", "SET", "min-replicas-to-write", "5")
	defer node.MustDo("CONFIG", "SET", "min-replicas-to-write", "0")
	conn.MustDo("SCRIPT", "FLUSH")
	conn.MustDo("SCRIPT", "LOAD", multiCallIncrementScript)
	require.Equal(t, "[0]", conn.Do("SCRIPT", "EXISTS", sha).String())
	node.MustDo("CONFIG", "SET", "min-replicas-to-write", "0")
	harness.WaitUntil(t, "the flush and the load to reach the store", func() bool {
		return !f.isStored(incrementScript) && f.isStored(multiCallIncrementScript)
	})
}

func testStoreOutage(t *testing.T, f storeFixture) {
	f.loadAndExit(incrementScript)
	require.NoError(t, f.AwaitReplication(t.Context()))
	node, replica, key := f.PrimaryOf(storeKey), f.ReplicaOf(storeKey), f.KeyOnPrimary(f.OtherPrimary(storeKey), "counter")
	conn, shortTimeoutConn, otherPrimaries := f.startProxy().Dial(), f.dialWithWaitTimeout("500ms", key), f.listOtherPrimaries()
	conn.MustDo("SET", key, "0")
	defer func() { require.NoError(t, errors.Join(node.Thaw(), replica.Thaw())) }() // for later subtests, if this one fails
	require.NoError(t, node.Freeze())
	require.Equal(t, "[1]", conn.Do("SCRIPT", "EXISTS", computeSHA1(incrementScript)).String(), "the replica has the script")
	require.NoError(t, replica.Freeze())
	call := listOf("EVALSHA", computeSHA1(incrementScript), "1", key)
	replies := runPipeline(shortTimeoutConn, listOf("MULTI"), listOf("INCR", key), call, listOf("EXEC"))
	require.Contains(t, replies[2], "CLUSTERDOWN not run")
	require.Contains(t, replies[3], "EXECABORT")
	f.loadOnPrimaries(conn, otherPrimaries, multiCallIncrementScript)
	require.NoError(t, errors.Join(node.Thaw(), replica.Thaw()))

	harness.WaitUntil(t, "the loaded script to be stored", func() bool { return f.isStored(multiCallIncrementScript) })
	harness.WaitUntil(t, "the lookup to succeed", func() bool {
		return shortTimeoutConn.Do("SCRIPT", "EXISTS", computeSHA1(incrementScript)).String() == "[1]"
	})
	require.Equal(t, "1", conn.Do(call...).Text)
}

func testStoreShardCrash(t *testing.T, f storeFixture) {
	const partialView = "return #redis.call('KEYS', '*')"
	stored, cached, duringOutage := makeLabeledScript("stored"), makeLabeledScript("cached"), makeLabeledScript("during the outage")
	primary, replica, key := f.PrimaryOf(storeKey), f.ReplicaOf(storeKey), f.KeyOnPrimary(f.OtherPrimary(storeKey), "counter")
	makeCall := func(body string) []string { return listOf("EVALSHA", computeSHA1(body), "1", key) }
	loader, caller := f.startProxy().Dial(), f.startProxy().Dial()
	shortTimeoutCaller, otherPrimaries := f.dialWithWaitTimeout("500ms", key), f.listOtherPrimaries()

	// A proxy that follows a flush asks every node for the flushed scripts, also one that has just crashed.
	caller.MustDo("SCRIPT", "LOAD", stored)
	f.ReplicaOf(key).Kill()
	loader.MustDo("SCRIPT", "FLUSH")
	harness.WaitUntil(t, "the flush to reach the caller", func() bool { return caller.MustDo("SCRIPT", "EXISTS", computeSHA1(stored)).String() == "[0]" })

	loader.MustDo("EVAL", stored, "1", key)
	require.NoError(t, f.AwaitReplication(t.Context()))
	primary.Kill()
	require.Equal(t, "[2 3]", runPipeline(caller, listOf("MULTI"), listOf("INCR", key), makeCall(stored), listOf("EXEC"))[3])
	require.True(t, isNoScript(caller.Do(makeCall(duringOutage)...)), "a client must be able to fall back to EVAL")
	f.loadOnPrimaries(loader, otherPrimaries, duringOutage)
	require.Equal(t, "4", caller.Do(makeCall(duringOutage)...).String())

	replica.Kill()
	f.loadOnPrimaries(loader, otherPrimaries, cached)
	f.loadOnPrimaries(loader, otherPrimaries, partialView, computeMarkerSHA(partialView))
	require.Equal(t, listOf("[1]", "5"), runPipeline(caller, listOf("SCRIPT", "EXISTS", computeSHA1(cached)), makeCall(cached)))
	for _, body := range listOf(partialView, "return 'possibly in the store'") { // not pipelined, so that each has its own lookup
		require.Contains(t, shortTimeoutCaller.Do(makeCall(body)...).Text, "CLUSTERDOWN not run")
	}
}

// testStoreImportsMigration starts from the keys that a migration of the first release has left.
func testStoreImportsMigration(t *testing.T, f storeFixture) {
	const hashKey = "slotwise:handover:{0123456789abcdef}:scripts"
	dialNode(t, f.PrimaryOf(hashKey)).MustDo("HSET", hashKey, computeSHA1(incrementScript), incrementScript, "bytes", "35")
	f.dialStoreNode().MustDo("SADD", recordstore.MigrationIndexKey, recordstore.MigrationIndexKey, hashKey)
	conn := f.startProxy().Dial()
	require.Equal(t, "1", conn.Do(callBySHA(incrementScript)...).Text)
	conn.MustDo("SCRIPT", "FLUSH")
	require.True(t, isNoScript(f.startProxy().Dial().Do(callBySHA(incrementScript)...)))
}
