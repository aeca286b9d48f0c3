package scripts_test

import (
	"strconv"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/test/harness"
)

// requireSameAsStandalone runs each scenario on a new connection to the proxy and to a standalone server, and requires
// identical replies: one command at a time in RESP2, and as one pipeline in RESP3.
func requireSameAsStandalone(t *testing.T, scenarios map[string][][]string) {
	proxy := harness.AcquireSharedCluster(t).StartProxy()
	standalone := harness.NewStandalone(t, localcluster.Options{})
	runScenario := func(conn *harness.Conn, protocol string, pipelined bool, scenario [][]string) (raw []string) {
		defer conn.Close()
		conn.MustDo("HELLO", protocol)
		conn.Pipeline(parseCommands("FLUSHALL", "SCRIPT FLUSH", "FUNCTION FLUSH")...)
		if pipelined {
			conn.Write(encodeCommands(scenario...))
		}
		for _, command := range scenario {
			if !pipelined {
				conn.Send(command...)
			}
			raw = append(raw, conn.Read().Raw)
		}
		return raw
	}
	for name, scenario := range scenarios {
		for protocol, pipelined := range map[string]bool{"2": false, "3": true} {
			assert.Equal(t, runScenario(dialNode(t, standalone), protocol, pipelined, scenario), runScenario(proxy.Dial(), protocol, pipelined, scenario), "%s, RESP%s", name, protocol)
		}
	}
}

func TestTransactionRepliesMatchStandaloneServer(t *testing.T) {
	sha := computeSHA1(multiCallIncrementScript)
	requireSameAsStandalone(t, map[string][][]string{
		"plain":                 parseCommands("MULTI", "SET a 1", "INCR a", "MGET a {a}n", "PING", "ECHO x", "EXEC"),
		"empty":                 parseCommands("MULTI", "EXEC"),
		"without MULTI":         parseCommands("EXEC", "DISCARD", "UNWATCH"),
		"discarded":             parseCommands("MULTI", "SET a 1", "DISCARD", "GET a"),
		"reset":                 parseCommands("MULTI", "SET a 1", "RESET", "EXEC"),
		"unknown command":       parseCommands("MULTI", "SET a 1", "NOSUCH a", "SET a 2", "EXEC", "GET a"),
		"wrong arity":           parseCommands("MULTI", "SET a 1", "GET", "EXEC", "GET a"),
		"wrong EXEC":            parseCommands("MULTI", "SET a 1", "EXEC now", "GET a", "EXEC"),
		"error when run":        parseCommands("MULTI", "SET a x", "INCR a", "SET a y BAD", "APPEND a z", "EXEC"),
		"does not block":        parseCommands("MULTI", "BLPOP a 0", "EXEC"),
		"bad key count":         parseCommands("MULTI", "INCR a", "EVAL x -1", "EVAL x 2 a", "INCR a", "EXEC"),
		"unknown code":          parseCommands("MULTI", "INCR a", "EVALSHA "+sha+" 1 a", "FCALL nosuch 1 a", "INCR a", "EXEC"),
		"watched key unchanged": parseCommands("WATCH a {a}n", "GET a", "MULTI", "INCR a", "EXEC"),
		"watched key modified":  parseCommands("WATCH a", "SET a 5", "MULTI", "INCR a", "EXEC", "MULTI", "INCR a", "EXEC"),
		"second watch":          parseCommands("WATCH a", "WATCH {a}n", "SET {a}n 5", "MULTI", "INCR a", "EXEC"),
		"watch and flush":       parseCommands("SET a 1", "WATCH a", "FLUSHALL", "MULTI", "PING", "EXEC"),
		"unwatched":             parseCommands("WATCH a", "SET a 5", "UNWATCH", "MULTI", "INCR a", "EXEC"),
		"UNWATCH is queued":     parseCommands("WATCH a", "SET a 5", "MULTI", "UNWATCH", "INCR a", "EXEC"),
		"DISCARD unwatches":     parseCommands("WATCH a", "SET a 5", "MULTI", "DISCARD", "MULTI", "INCR a", "EXEC"),
		"an abort unwatches":    parseCommands("WATCH a", "SET a 5", "MULTI", "GET", "EXEC", "MULTI", "INCR a", "EXEC"),
		"loads a script": {
			{"MULTI"}, {"SCRIPT", "LOAD", multiCallIncrementScript}, {"EVALSHA", sha, "1", "a"}, {"EXEC"}, {"EVALSHA", sha, "1", "b"},
		},
		"EVAL caches a script": {{"MULTI"}, {"EVAL", multiCallIncrementScript, "1", "a"}, {"EVALSHA", sha, "1", "a"}, {"EXEC"}},
		"script fails":         {{"MULTI"}, {"SET", "a", "x"}, {"EVAL", multiCallIncrementScript, "1", "a"}, {"EVAL", "return (", "0"}, {"EXEC"}},
	})
}

// Valkey 9 aborts the transaction in these cases. The proxy follows Redis.
func TestMisplacedMultiAndWatchLeaveTheTransactionOpen(t *testing.T) {
	conn := harness.AcquireSharedCluster(t).StartProxy().Dial()
	require.Equal(t, listOf("OK", "(error) ERR MULTI calls can not be nested", "(error) ERR WATCH inside MULTI is not allowed", "QUEUED", "[1]"),
		runPipeline(conn, parseCommands("MULTI", "MULTI", "WATCH a", "INCR a", "EXEC")...))
}

func TestRejectedTransactionExecutesNoCommand(t *testing.T) {
	cluster := harness.AcquireSharedCluster(t)
	proxy := cluster.StartProxy()
	admin := proxy.Dial()
	for errorPattern, scenario := range map[string][][]string{
		`CROSSSLOT .*"a" is in slot 15495 and "b" is in slot 3300`: parseCommands("MULTI", "INCR a", "INCR b", "EXEC"),
		`CROSSSLOT .*"b" .* "c"`:                                   parseCommands("MULTI", "INCR a", "MSET b 1 c 1", "EXEC"),
		`CROSSSLOT .*"b" .* "a"`:                                   parseCommands("WATCH b", "MULTI", "INCR a", "EXEC"),
		`CROSSSLOT .*"a" .* "c"`:                                   parseCommands("WATCH a c", "MULTI", "INCR a", "EXEC"),
		"cannot run inside MULTI":                                  parseCommands("MULTI", "INCR a", "DBSIZE", "EXEC"),
		"would cover only one":                                     {{"MULTI"}, {"INCR", "a"}, {"EVAL", "return redis.call('DBSIZE')", "0"}, {"EXEC"}},
		"NOPERM .*'decr' command":                                  parseCommands("MULTI", "INCR a", "DECR a", "EXEC"),
		"NOPERM .*(key|'{a}other')":                                parseCommands("MULTI", "INCR a", "INCR {a}other", "EXEC"),
	} {
		actual := runPipeline(aclProfile{"limited", "~a ~b ~c -decr"}.dialAsUser(cluster, proxy), scenario...)
		require.Regexp(t, errorPattern, actual)
		require.Regexp(t, `^\(error\) EXECABORT`, actual[len(actual)-1])
		require.Equal(t, "0", admin.Do("DBSIZE").String(), errorPattern)
	}
	require.Regexp(t, "^NOPERM", aclProfile{"no-multi", "~* -multi"}.dialAsUser(cluster, proxy).Do("MULTI").Text)
}

func TestWatchLosesNoUpdate(t *testing.T) {
	proxy := harness.AcquireSharedCluster(t).StartProxy("--workers", "3")
	const clientCount, incrementCount = 8, 15
	var group sync.WaitGroup
	for range clientCount {
		conn := proxy.Dial()
		group.Go(func() {
			mustDo := func(command ...string) harness.Reply {
				reply, err := conn.TryDo(command...)
				assert.NoError(t, err)
				assert.False(t, reply.IsError(), reply.Text)
				return reply
			}
			for done := 0; done < incrementCount && !t.Failed(); {
				mustDo("WATCH", "a")
				value := mustDo("STRLEN", "a").Int
				mustDo("MULTI")
				mustDo("SETRANGE", "a", strconv.FormatInt(value, 10), "x")
				if !mustDo("EXEC").Nil {
					done++
				}
			}
		})
	}
	group.Wait()
	require.EqualValues(t, clientCount*incrementCount, proxy.Dial().Do("STRLEN", "a").Int)
}

func TestBackendDisconnectAbortsWatchedTransaction(t *testing.T) {
	cluster := harness.AcquireSharedCluster(t)
	conn := cluster.StartProxy().Dial()
	conn.MustDo("WATCH", "a")
	dialNode(t, cluster.PrimaryOf("a")).MustDo("CLIENT", "KILL", "TYPE", "normal")
	require.Regexp(t, `^\(nil\)$|ERR outcome unknown`, runPipeline(conn, parseCommands("MULTI", "INCR a", "EXEC")...)[2])
	require.Equal(t, "(nil)", conn.Do("GET", "a").String())
}
