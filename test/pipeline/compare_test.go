package pipeline_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/test/harness"
)

// compareWithOracle requires that observe returns the same transcript for the
// target as for its oracle. Both start with an empty keyspace.
func (s *target) compareWithOracle(t *testing.T, observe func(*target) []string) {
	t.Helper()
	s.oracle.resetKeyspace(t)
	s.resetKeyspace(t)
	requireSameTranscript(t, observe(s.oracle), observe(s))
}

// requireSameTranscript reports the first line that differs, with the lines before it.
func requireSameTranscript(t *testing.T, expected, actual []string) {
	t.Helper()
	for i := range min(len(expected), len(actual)) {
		require.Equal(t, expected[i], actual[i], "line %d, after:\n%s", i, strings.Join(expected[max(0, i-12):i], "\n"))
	}
	require.Equal(t, expected, actual)
}

// formatTranscript returns one line for each command and its reply.
func formatTranscript(commands [][]string, replies []harness.Reply) []string {
	lines := make([]string, len(commands))
	for i, command := range commands {
		lines[i] = fmt.Sprintf("%.60q -> %q", command, replies[i].Raw)
	}
	return lines
}

func requireNoErrors(t *testing.T, replies []harness.Reply) {
	t.Helper()
	for i, reply := range replies {
		require.False(t, reply.IsError(), "reply %d: %s", i, reply)
	}
}
