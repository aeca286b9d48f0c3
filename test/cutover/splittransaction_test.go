package cutover

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestCutoverInsideTransactionOverSeveralSlots(t *testing.T) {
	m := newMigration(t)
	split, safe := m.startProxy("--cross-slot", "split").Dial(), m.startProxy().Dial()
	runPipeline(split, "SADD a 1", "MULTI", "SUNIONSTORE b a", "INCR c", "SELECT 1", "INCR c")
	runPipeline(safe, "MULTI", "INCR d", "INCR e")
	m.runCutover()
	require.Equal(t, []string{"QUEUED", "[1 1 OK 1 2]", "2"}, runPipeline(split, "INCR c", "EXEC", "GET c"))
	replies := runPipeline(safe, "EXEC", "EXISTS d e")
	require.Contains(t, replies[0], "EXECABORT")
	require.Equal(t, "0", replies[1])
}
