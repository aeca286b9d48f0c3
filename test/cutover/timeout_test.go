package cutover

import (
	"testing"

	"github.com/stretchr/testify/require"

	protocol "github.com/slotwise/slotwise/internal/migrate/cutover"
)

func TestSourceTimeoutDoesNotCloseAClientThatTheFenceDelays(t *testing.T) {
	t.Parallel()
	m := addForwarder(newPooledMigration(t, 1), "")
	// The source closes a connection after 4 to 5 s of silence, which exceeds a stall of a loaded machine. The fence lasts 7 s.
	m.maxPause = protocol.MaxPause
	m.dialSource().MustDo("CONFIG", "SET", "timeout", "4")
	proxy := m.startProxy()
	proxy.Dial().Send("BLPOP", "jobs", "0")
	m.waitForBlockedClients("1")

	m.killMigrateAfterFence()
	require.Equal(t, []string{"1", "2"}, runPipeline(proxy.Dial(), "INCR counter", "INCR counter"))
}
