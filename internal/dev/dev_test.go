package dev_test

import (
	"context"
	"io"
	"net"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/dev"
	"github.com/slotwise/slotwise/test/harness"
)

func TestMain(m *testing.M) { harness.Main(m) }

func TestPrintedCommandsWorkAndInterruptCleansUp(t *testing.T) {
	t.Parallel()
	directory := t.TempDir()
	process := harness.Start(t, []string{"TMPDIR=" + directory}, "dev", "--listen", harness.ReserveAddress(t))
	harness.WaitUntil(t, "the tutorial", func() bool { return strings.Contains(process.Stdout(), "Ctrl-C") })

	commands := regexp.MustCompile(`(?m)^  .*`).FindAllString(process.Stdout(), -1)
	ctx, cancel := context.WithTimeout(t.Context(), harness.Timeout)
	defer cancel()
	output, err := exec.CommandContext(ctx, "sh", "-ec", strings.Join(commands, "\n")).CombinedOutput()
	require.NoError(t, err, "%s", output)
	require.Regexp(t, `^[0-9a-f]{40}\n1\nOK\nOK\n2\n$`, string(output))

	process.Signal(os.Interrupt)
	require.Zero(t, process.Wait())
	requireEmpty(t, directory)
	seeds := regexp.MustCompile(`The nodes are (.*)`).FindStringSubmatch(process.Stdout())[1]
	for address := range strings.SplitSeq(seeds, ",") {
		listener, err := net.Listen("tcp", address)
		require.NoError(t, err, "a server still holds %s", address)
		require.NoError(t, listener.Close())
	}
}

func TestBusyExplicitAddressIsAnError(t *testing.T) {
	t.Parallel()
	busy, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer busy.Close()
	directory := t.TempDir()
	process := harness.Start(t, []string{"TMPDIR=" + directory}, "dev", "--listen", busy.Addr().String())
	require.NotZero(t, process.Wait())
	require.Contains(t, process.Logs(), busy.Addr().String())
	requireEmpty(t, directory)
}

func TestBusyDefaultAddressFallsBackToAFreePort(t *testing.T) {
	t.Parallel()
	// If this fails, the address is busy already.
	if busy, err := net.Listen("tcp", "127.0.0.1:6379"); err == nil {
		defer busy.Close()
	}
	var out strings.Builder
	require.NoError(t, dev.Run(t.Context(), dev.Options{
		Out: &out,
		Serve: func(_ context.Context, seeds []string, listen string, ready func(string)) error {
			require.Len(t, seeds, 6)
			require.Equal(t, "127.0.0.1:0", listen)
			ready("127.0.0.1:40000")
			return nil
		},
	}))
	require.Contains(t, out.String(), "127.0.0.1:6379 is in use")
	require.Contains(t, out.String(), "-p 40000 EVALSHA")
}

func TestInterruptDuringStartCleansUp(t *testing.T) {
	directory := t.TempDir()
	t.Setenv("TMPDIR", directory)
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	require.NoError(t, dev.Run(ctx, dev.Options{Out: io.Discard}))
	requireEmpty(t, directory)
}

func requireEmpty(t *testing.T, directory string) {
	t.Helper()
	entries, err := os.ReadDir(directory)
	require.NoError(t, err)
	require.Empty(t, entries)
}
