package cutover

import (
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestLargeSourceRepliesApplyBackpressure(t *testing.T) {
	const readCount, keyCount = 32, 100
	m := newMigration(t)
	m.dialSource().MustDo("SET", "k", strings.Repeat("v", 20_000))
	conn := m.startProxy("--max-output=8MiB").Dial()
	sendPipeline(conn, slices.Repeat([]string{"MGET" + strings.Repeat(" k", keyCount)}, readCount)...)
	for _, reply := range conn.ReadN(readCount) {
		require.Len(t, reply.Strings(), keyCount)
	}
}
