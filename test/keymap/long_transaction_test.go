package keymap_test

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/test/harness"
)

// The commands of a long transaction are stored in another form than those of a short one.
func TestLongTransactionMatchesStandaloneServer(t *testing.T) {
	const (
		simpleScript  = "return redis.call('INCR', KEYS[1])"
		wrappedScript = "redis.call('APPEND', KEYS[#KEYS], ARGV[1]) return {KEYS, ARGV}"
		library       = "#!lua name=long\nredis.register_function('first', function(keys, args) return {keys, args} end)\n" +
			"redis.register_function('second', function(keys) return redis.call('STRLEN', keys[1]) end)"
	)
	oracle := harness.Dial(t, harness.NewStandalone(t, localcluster.Options{}).Address())
	compareTransactions := func(t *testing.T, cluster *harness.Cluster, proxy *harness.Proxy, prefix string) {
		random := rand.New(rand.NewPCG(1, 2))
		commands := [][]string{{"MULTI"}}
		for range 5000 {
			key, value := fmt.Sprint(prefix, random.IntN(200)), strings.Repeat("v", 1<<random.IntN(14))
			choices := [][]string{
				{"SET", key, value}, {"GET", key}, {"INCR", key + ":counter"}, {"DEL", key, key + ":counter"}, {"PING"}, {"UNWATCH"},
				{"RPUSH", key + ":list", value}, {"LMPOP", "2", key + ":absent", key + ":list", "LEFT"}, {"LPOP", key}, {"ECHO", value},
				{"XREADGROUP", "GROUP", "absent", "consumer", "STREAMS", key + ":stream", ">"}, {"EVAL", simpleScript, "-1"},
				{"EVALSHA", computeSHA1(simpleScript), "1", key + ":counter"}, {"EVALSHA", computeSHA1(wrappedScript), "1", key, value},
				{"EVALSHA", computeSHA1(wrappedScript), "2", key + ":absent", key, "a", value}, {"EVAL", wrappedScript, "1", key, value},
				{"FCALL", "first", "1", key, value}, {"FCALL", "second", "1", key},
			}
			commands = append(commands, choices[random.IntN(len(choices))])
		}
		commands = append(commands, []string{"EXEC"})
		conn := proxy.Dial()
		oracle.MustDo("FLUSHALL")
		for _, server := range []*harness.Conn{oracle, conn} {
			server.MustDo("SCRIPT", "LOAD", simpleScript)
			server.MustDo("SCRIPT", "LOAD", wrappedScript)
			server.MustDo("FUNCTION", "LOAD", "REPLACE", library)
		}
		cluster.MustDoOnAllNodes("SCRIPT", "FLUSH")
		expected, actual := oracle.Pipeline(commands...)[len(commands)-1], conn.Pipeline(commands...)[len(commands)-1]
		require.Len(t, actual.Elements, len(commands)-2, "%.200s", actual.Raw)
		for i, result := range actual.Elements {
			require.Equal(t, expected.Elements[i].Raw, result.Raw, "%.40q", commands[i+1])
		}
	}
	forEachMapping(t, func(t *testing.T, _ keyMapping, cluster *harness.Cluster, proxy *harness.Proxy) {
		compareTransactions(t, cluster, proxy, "product:1:")
	})
	t.Run("no mapping", func(t *testing.T) {
		cluster := harness.AcquireSharedCluster(t)
		compareTransactions(t, cluster, cluster.StartProxy(), "{tag}")
	})
}
