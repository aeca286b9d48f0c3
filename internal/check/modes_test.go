package check_test

import (
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/slotwise/slotwise/internal/check/traffic"
	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/test/harness"
)

func TestLevelsAgreeWithTheProxyInEachMode(t *testing.T) {
	t.Parallel()
	scripts := []string{
		"MGET a b", "MSET a 1 b 1", "MSETNX a 1 b 1", "SUNION a b", "SUNIONSTORE a b c", "RPOPLPUSH a b", "COPY a b", "COPY a a DB 1", "MOVE a 1",
		"BLPOP a b 0.001", "XREAD STREAMS a b 0 0", "SORT a STORE b", "SORT a BY w_*", "SORT a GET w_*", "EVAL return 2 a b", "WATCH a b; UNWATCH",
		"WATCH a; WATCH b; UNWATCH", "WATCH a; GET b; MULTI; GET a; EXEC", "WATCH a; MULTI; GET b; EXEC", "WATCH a; UNWATCH; MULTI; GET b; GET c; EXEC",
		"WATCH a; MULTI; PUBLISH b 1; EXEC", "WATCH a; MULTI; SUNIONSTORE a b; EXEC",
	}
	for _, queued := range []string{
		"GET a; GET b", "MGET a b", "GET a; SELECT 1; GET a", "SUNION a b", "SUNION a b; PING", "RPOPLPUSH a b", "RPOPLPUSH a b; INCR c",
		"ZINTERSTORE c 2 a b; ZRANGE c 0 -1; DEL c", "SUNIONSTORE a b; SUNIONSTORE b a", "SUNIONSTORE {a}1 {a}2; GET b", "GET a; SPUBLISH b 1",
		"EVAL return 2 a b", "EVAL return 1 a; EVAL return 1 b", "GET a; DBSIZE", "GET a; TIME", "GET a; UNWATCH", "GET a; MOVE a 1",
	} {
		scripts = append(scripts, "MULTI;"+queued+"; EXEC")
	}
	server := startMonitoredServer(t)
	cluster := harness.NewCluster(t, localcluster.Options{Primaries: 1, NodeTimeout: time.Minute})
	for _, mode := range []commands.CrossSlotMode{commands.CrossSlotReject, commands.CrossSlotSafe, commands.CrossSlotSplit} {
		conn := cluster.StartProxy("--cross-slot", mode.String()).Dial()
		for _, script := range scripts {
			var pipeline [][]string
			for command := range strings.SplitSeq(script+"; SELECT 0; DEL a; DEL b; DEL c", ";") {
				pipeline = append(pipeline, strings.Fields(command))
			}
			observer := traffic.NewObserver(commands.Builtin())
			observer.Mode = mode
			assert.Empty(t, findFirstError(server.observeCommands(observer, pipeline...)), script)
			findings, errorText := observer.Finish().CollectFindings(nil, mode), findFirstError(conn.Pipeline(pipeline...))
			assert.False(t, contradictsOutcome(getWorstLevel(findings), errorText), "%s in %s: the proxy's error is %q; findings: %v", script, mode, errorText, findings)
		}
	}
}
