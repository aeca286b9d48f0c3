package cutover

import (
	"os"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/test/harness"
)

var shellBlockPattern = regexp.MustCompile("(?s)```sh\r?\n(.*?)```")

// runDocumentedCommands runs the commands in the shell blocks of text. It calls useProxy with a connection to each proxy that
// they start, and poll repeatedly while any other command runs.
func (m *migration) runDocumentedCommands(text string, useProxy func(*harness.Conn), poll func()) {
	t := m.t
	values := map[string]string{"SOURCE": m.source.Address(), "CLUSTER": m.cluster.Addresses()[0], "LISTEN": harness.ReserveAddress(t)}
	for _, block := range shellBlockPattern.FindAllStringSubmatch(text, -1) {
		for line := range strings.Lines(block[1]) {
			words := strings.Fields(os.Expand(strings.ReplaceAll(line, `"`, ""), func(name string) string { return values[name] }))
			require.Equal(t, "slotwise", words[0])
			if last := len(words) - 1; words[last] == "&" {
				harness.Start(t, nil, words[1:last]...).WaitForLog("listening")
				useProxy(harness.Dial(t, values["LISTEN"]))
				continue
			}
			command := harness.Start(t, nil, words[1:]...)
			ticks := time.Tick(40 * time.Millisecond)
			harness.WaitUntil(t, line, func() bool {
				<-ticks
				poll()
				return command.Exited()
			})
			require.Zero(t, command.Wait(), line+command.Stdout()+command.Logs())
		}
	}
}

// readGuide returns the parts of the guide before and after the heading of the offline migration.
func readGuide(t *testing.T) (online, offline string) {
	page, err := os.ReadFile("../../docs/migration.md")
	require.NoError(t, err)
	online, offline, isFound := strings.Cut(string(page), "## Offline migration")
	require.True(t, isFound)
	return online, offline
}

func TestDocumentedCommandsCompleteMigration(t *testing.T) {
	t.Parallel()
	text, _ := readGuide(t)
	m := newPooledMigration(t, 3)
	// The client writes throughout: first to the source, and to the proxy after that has started.
	client, orderCount := m.dialSource(), int64(0)
	incrementOrders := func() {
		orderCount++
		require.Equal(t, orderCount, client.MustDo("INCR", "orders").Int)
	}
	m.runDocumentedCommands(text, func(proxy *harness.Conn) {
		client.Close()
		client = proxy
	}, incrementOrders)
	m.source.Kill()
	incrementOrders()
}

func TestDocumentedCommandsCompleteOfflineMigration(t *testing.T) {
	_, text := readGuide(t)
	m := newMigration(t)
	queryServer(t, m.source.Address(), "SET orders 1")
	var client *harness.Conn
	m.runDocumentedCommands(text, func(proxy *harness.Conn) { client = proxy }, func() {})
	m.source.Kill()
	require.Equal(t, int64(2), client.MustDo("INCR", "orders").Int)
}
