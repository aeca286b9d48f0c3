package keymap_test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/test/harness"
)

const countersLibrary = `#!lua name=counters
local function count(keys)
  return redis.call('INCR', keys[1] .. ':count')
end
redis.register_function{function_name = 'count', callback = count, description = 'adds one'}`

func TestFunctionRepliesMatchStandaloneServer(t *testing.T) {
	server := harness.NewStandalone(t, localcluster.Options{})
	forEachMapping(t, func(t *testing.T, mapping keyMapping, cluster *harness.Cluster, proxy *harness.Proxy) {
		reference, conn := harness.Dial(t, server.Address()), proxy.Dial()
		for _, c := range []*harness.Conn{reference, conn} {
			c.MustDo("FUNCTION", "LOAD", "REPLACE", countersLibrary)
		}
		for _, protocol := range []string{"2", "3"} {
			reference.MustDo("HELLO", protocol)
			conn.MustDo("HELLO", protocol)
			for _, command := range []string{
				"FUNCTION LIST", "FUNCTION LIST WITHCODE LIBRARYNAME c*", "FUNCTION STATS",
				"FLUSHALL", "FCALL count 1 @a", "SET @a:count text", "FCALL COUNT 1 @a", "FCALL absent 1 @a",
			} {
				require.Equal(t, reference.Do(expandCommand(command)...).Raw, conn.Do(expandCommand(command)...).Raw, command)
			}
		}
		requireSameKeys(t, reference, cluster, mapping.tag)
	})
}

// Each argument count reaches the proxy's buffers at a different size.
func TestFunctionKeysAreMappedForAnyArgumentCount(t *testing.T) {
	forEachMapping(t, func(t *testing.T, mapping keyMapping, cluster *harness.Cluster, proxy *harness.Proxy) {
		conn := proxy.Dial()
		conn.MustDo("FUNCTION", "LOAD", countersLibrary)
		for extraCount := range 70 {
			require.EqualValues(t, extraCount+1, conn.MustDo(expandCommand("FCALL count 1 @a"+strings.Repeat(" x", extraCount))...).Int)
		}
		require.Equal(t, []string{mapping.tag + "product:1:a:count"}, listStoredKeys(t, cluster))
	})
}

func TestFunctionStatsShowsOriginalCall(t *testing.T) {
	forEachMapping(t, func(t *testing.T, _ keyMapping, cluster *harness.Cluster, proxy *harness.Proxy) {
		caller, conn := proxy.Dial(), proxy.Dial()
		conn.MustDo("FUNCTION", "LOAD", "#!lua name=slow\nredis.register_function('spin', function() while true do end end)")
		cluster.MustDoOnAllNodes("CONFIG", "SET", "busy-reply-threshold", "10")
		caller.Send(expandCommand("FCALL spin 2 @a @b argument")...)
		var stats string
		harness.WaitUntil(t, "the function to run", func() bool {
			stats = runCommand(conn, "FUNCTION STATS")
			return strings.Contains(stats, "spin")
		})
		conn.MustDo("FUNCTION", "KILL")
		require.Regexp(t, "killed by user .* script: (spin, )?on @user_function:2", caller.Read().Text)
		cluster.MustDoOnAllNodes("CONFIG", "SET", "busy-reply-threshold", "5000")
		require.Contains(t, stats, "[name spin command [FCALL spin 2 product:1:a product:1:b argument]")
		require.Contains(t, stats, "functions_count 1]")
	})
}

func TestOneLibraryWorksWithEveryKeyMapping(t *testing.T) {
	cluster := harness.AcquireSharedCluster(t)
	shop, blog, withoutMapping := cluster.StartProxy("--namespace", "shop").Dial(), cluster.StartProxy("--namespace", "blog").Dial(), cluster.StartProxy().Dial()
	withoutMapping.MustDo("FUNCTION", "LOAD", countersLibrary)
	require.Contains(t, runCommand(shop, "FCALL count 1 {a}"), "FUNCTION LOAD REPLACE")

	shop.MustDo("FUNCTION", "LOAD", "REPLACE", countersLibrary)
	for _, conn := range []*harness.Conn{shop, blog, withoutMapping} {
		require.Equal(t, "1", runCommand(conn, "FCALL count 1 {a}"))
		require.Contains(t, runCommand(conn, "FUNCTION LIST WITHCODE"), "library_code "+countersLibrary+"]")
	}
	require.Equal(t, "OK; 1", runPipeline(blog, "SELECT 2; FCALL count 1 {a}"))
	require.Equal(t, []string{"{a}:count", "{blog:2}{a}:count", "{blog}{a}:count", "{shop}{a}:count"}, listStoredKeys(t, cluster))
}
