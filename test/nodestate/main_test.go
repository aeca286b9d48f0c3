// Package nodestate tests the proxy and the tools against nodes whose settings or state differ from the defaults.
package nodestate

import (
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/test/harness"
)

func TestMain(m *testing.M) { harness.Main(m) }

// readInfoField returns one field of the node's INFO.
func readInfoField(t *testing.T, node *localcluster.Node, field string) string {
	t.Helper()
	info, err := node.Info(t.Context(), "everything")
	require.NoError(t, err)
	return info[field]
}

// runLines sends lines, whose arguments are separated by spaces, as one pipeline, and returns the formatted replies.
func runLines(conn *harness.Conn, lines ...string) []string {
	commands := make([][]string, len(lines))
	for i, line := range lines {
		commands[i] = strings.Fields(line)
	}
	return harness.FormatReplies(conn.Pipeline(commands...))
}

// waitForBlockedClients waits until exactly expectedCount clients are blocked on node.
func waitForBlockedClients(t *testing.T, node *localcluster.Node, expectedCount int) {
	t.Helper()
	harness.WaitUntil(t, strconv.Itoa(expectedCount)+" blocked clients on "+node.String(), func() bool {
		return readInfoField(t, node, "blocked_clients") == strconv.Itoa(expectedCount)
	})
}
