package netloop

import (
	"io"
	"net"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestEpollEventsDoNotAllocate(t *testing.T) {
	s := testConfig{driver: Epoll}
	_, listener := s.startServer(t, true)
	client := s.connectClient(t, listener)
	// One size is sent from a single chunk, the other from two. The race detector makes pools drop a quarter of what
	// they get, hence the allowance.
	for size, allowed := range map[int]float64{10: 0, largeChunkSize + 1: 1} {
		message := make([]byte, size)
		var err error
		allocations := testing.AllocsPerRun(500, func() {
			if _, err = client.Write(message); err == nil {
				_, err = io.ReadFull(client, message)
			}
		})
		require.NoError(t, err)
		require.LessOrEqual(t, allocations, allowed)
	}
}

func TestIdleConnectionIsSmall(t *testing.T) {
	require.LessOrEqual(t, unsafe.Sizeof(conn{})+unsafe.Sizeof(registration{}), uintptr(200))
}

func TestEpollReportsResetWhilePaused(t *testing.T) {
	loop, server, client := testConfig{driver: Epoll}.openConnPair(t)
	loop.runOnLoop(func() { server.PauseInput(true) })
	require.NoError(t, client.(*net.TCPConn).SetLinger(0))
	require.NoError(t, client.Close())
	require.ErrorIs(t, receiveWithTimeout(t, server.closed), unix.ECONNRESET)
}
