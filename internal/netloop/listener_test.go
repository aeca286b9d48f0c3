package netloop

import (
	"net"
	"os"
	"testing"

	"github.com/stretchr/testify/require"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"
	"golang.org/x/sys/unix"
)

func TestClientsAreAssignedRoundRobin(t *testing.T) {
	forEachTransport(t, func(t *testing.T, s testConfig) {
		first, second, listener := s.startLoop(t, true), s.startLoop(t, true), s.openListener(t)
		listener.Serve([]*Runner{first.Runner, second.Runner}, zap.NewNop())
		for range 10 {
			requireEcho(t, s.connectClient(t, listener), "hello")
		}
		require.Len(t, first.accepted, 5)
		require.Len(t, second.accepted, 5)
	})
}

func TestListenerCloseKeepsClients(t *testing.T) {
	forEachTransport(t, func(t *testing.T, s testConfig) {
		loop, listener := s.startServer(t, true)
		client := s.connectClient(t, listener)
		requireEcho(t, client, "before")
		listener.Close()
		listener.Close()
		loop.requireNoSpinning()
		_, err := net.Dial(splitAddress(listener.Addr()))
		require.Error(t, err)
		requireEcho(t, client, "after")
	})
}

func TestClientsInheritSocketOptions(t *testing.T) {
	forEachDriver(t, func(t *testing.T, s testConfig) {
		_, server, _ := s.openConnPair(t)
		for level, option := range map[int]int{unix.IPPROTO_TCP: unix.TCP_NODELAY, unix.SOL_SOCKET: unix.SO_KEEPALIVE} {
			value, err := unix.GetsockoptInt(server.Conn.(*conn).getFD(), level, option)
			require.NoError(t, err)
			require.NotZero(t, value)
		}
	})
}

func TestOnlyStaleSocketFilesAreReplaced(t *testing.T) {
	path := newSocketPath(t)
	require.NoError(t, os.WriteFile(path, []byte("regular file"), 0o600))
	_, err := Listen(unixPrefix+path, nil, 0)
	require.ErrorIs(t, err, unix.EADDRINUSE)
	require.NoError(t, os.Remove(path))

	live, err := net.ListenUnix("unix", &net.UnixAddr{Name: path})
	require.NoError(t, err)
	_, err = Listen(unixPrefix+path, nil, 0)
	require.ErrorIs(t, err, unix.EADDRINUSE)

	live.SetUnlinkOnClose(false)
	require.NoError(t, live.Close())
	listener, err := Listen(unixPrefix+path, nil, 0)
	require.NoError(t, err)
	listener.Close()
	require.NoFileExists(t, path)
}

func TestBadListenAddresses(t *testing.T) {
	for address, cause := range map[string]string{"": "empty", "unix:": "no path", "127.0.0.1": "missing port"} {
		_, err := Listen(address, nil, 0)
		require.ErrorContains(t, err, cause)
	}
}

// exhaustDescriptors leaves the process one free descriptor until restore is called.
func exhaustDescriptors(t *testing.T) (restore func()) {
	var limit unix.Rlimit
	require.NoError(t, unix.Getrlimit(unix.RLIMIT_NOFILE, &limit))
	require.NoError(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: 200, Max: limit.Max}))
	var held []int
	for {
		fd, err := unix.Open(os.DevNull, unix.O_RDONLY, 0)
		if err != nil {
			break
		}
		held = append(held, fd)
	}
	closeDescriptor(held[0])
	held = held[1:]
	restore = func() {
		for _, fd := range held {
			closeDescriptor(fd)
		}
		held = nil
		require.NoError(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &limit))
	}
	t.Cleanup(restore)
	return restore
}

func TestOutOfDescriptors(t *testing.T) {
	forEachDriver(t, func(t *testing.T, s testConfig) {
		core, logs := observer.New(zap.WarnLevel)
		loop, listener := s.startLoop(t, true), s.openListener(t)
		listener.Serve([]*Runner{loop.Runner}, zap.New(core))
		established := s.connectClient(t, listener)
		requireEcho(t, established, "before")

		restore := exhaustDescriptors(t)
		for range 3 {
			refused := s.connectClient(t, listener)
			requireRemainingInput(t, refused, []byte("-ERR max number of clients reached\r\n"))
			loop.requireNoSpinning()
			loop.runOnLoop(func() {})
			require.NoError(t, refused.Close())
		}
		requireEcho(t, established, "during")
		require.NotZero(t, logs.FilterMessageSnippet("out of file descriptors").Len())

		// Even without spareFD, the acceptor pauses instead of spinning.
		loop.runOnLoop(func() {
			a := loop.registrations[listener.fd].owner.(*acceptor)
			spare := a.spareFD
			t.Cleanup(func() { closeDescriptor(spare) })
			a.spareFD = noSpareFD
		})
		waiting := s.connectClient(t, listener)
		loop.waitUntil(func() bool { return logs.FilterMessageSnippet("for now").Len() > 0 })
		loop.requireNoSpinning()
		restore()
		requireEcho(t, waiting, "after")
	})
}
