package pipeline_test

import (
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/test/harness"
)

// startScriptFlushes sends SCRIPT FLUSH directly to node, repeatedly, until the test ends.
func startScriptFlushes(t *testing.T, node *localcluster.Node) {
	var (
		flusher sync.WaitGroup
		stopped atomic.Bool
	)
	conn := harness.Dial(t, node.Address())
	flusher.Go(func() {
		for !stopped.Load() {
			reply, err := conn.TryDo("SCRIPT", "FLUSH")
			if !assert.NoError(t, err) || !assert.Equal(t, "OK", reply.String()) {
				return
			}
		}
	})
	t.Cleanup(func() {
		stopped.Store(true)
		flusher.Wait()
	})
}

func checkOrderDuringScriptFlushes(t *testing.T, server *target) {
	forms := []string{"EVAL", "EVALSHA"}
	if server.cluster == nil {
		// Only the proxy reloads a flushed script.
		forms = forms[:1]
	}
	for _, code := range []script{appendScript, appendScript.withPadding(), rewriteScript, rewriteScript.withPadding()} {
		for _, form := range forms {
			t.Run(form+" "+code.name, func(t *testing.T) {
				conn, key := server.dialClient(t), server.makeKey(1, "value")
				code.loadForForms(conn, form)
				startScriptFlushes(t, server.getNode(1))
				for round := range 8 {
					// Odd rounds alternate scripts with plain writes. Even rounds are runs of one script.
					checkAppendOrder(t, conn, key, func(index int, suffix string) []string {
						if round%2 == 1 && index%2 == 1 {
							return []string{"APPEND", key, suffix}
						}
						return code.makeCall(form, 1, key, suffix)
					})
				}
			})
		}
	}
}

// checkAppendOrder pipelines commands that each append a distinct suffix to key and reply with its length.
func checkAppendOrder(t *testing.T, conn *harness.Conn, key string, makeAppend func(index int, suffix string) []string) {
	t.Helper()
	var value strings.Builder
	commands, expected := [][]string{{"SET", key, ""}}, []string{"OK"}
	for index := range 30 {
		suffix := strconv.Itoa(index) + ","
		value.WriteString(suffix)
		commands, expected = append(commands, makeAppend(index, suffix)), append(expected, strconv.Itoa(value.Len()))
	}
	commands, expected = append(commands, []string{"GET", key}), append(expected, value.String())
	require.Equal(t, expected, harness.FormatReplies(conn.Pipeline(commands...)))
}
