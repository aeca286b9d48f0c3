package relay

import (
	"bytes"
	"crypto/rand"
	"io"
	"net"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
	"golang.org/x/sync/errgroup"
)

// testTimeout is reached only by a failing test.
const testTimeout = 30 * time.Second

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func startRelay(t *testing.T, roundTripTime time.Duration) (r *Relay, upstream net.Listener) {
	upstream, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(func() { _ = upstream.Close() })
	r, err = Start("127.0.0.1:0", upstream.Addr().String(), roundTripTime)
	require.NoError(t, err)
	t.Cleanup(r.Close)
	return r, upstream
}

// openConnection returns both ends of a connection through r.
func openConnection(t *testing.T, r *Relay, upstream net.Listener) (client, server *net.TCPConn) {
	prepareSocket := func(socket net.Conn, err error) *net.TCPConn {
		require.NoError(t, err)
		t.Cleanup(func() { _ = socket.Close() })
		require.NoError(t, socket.SetDeadline(time.Now().Add(testTimeout)))
		return socket.(*net.TCPConn)
	}
	return prepareSocket(net.Dial("tcp", r.listener.Addr().String())), prepareSocket(upstream.Accept())
}

func transferByte(t *testing.T, source, destination net.Conn) {
	_, err := source.Write([]byte{1})
	require.NoError(t, err)
	_, err = io.ReadFull(destination, make([]byte, 1))
	require.NoError(t, err)
}

// writeUntilError returns the first write error, which is a timeout unless the peer has closed.
func writeUntilError(socket net.Conn) error {
	for data := make([]byte, readBufferSize); ; {
		if _, err := socket.Write(data); err != nil {
			return err
		}
	}
}

func TestDataArrivesInOrderBeforeAHalfClose(t *testing.T) {
	// A delay of 100 ms for each read would exceed testTimeout.
	r, upstream := startRelay(t, 200*time.Millisecond)
	client, server := openConnection(t, r, upstream)
	expected := make([]byte, 400*readBufferSize)
	rand.Read(expected)
	// The server writes after it has read EOF, so that direction outlives the half-close.
	for _, ends := range [][2]*net.TCPConn{{client, server}, {server, client}} {
		var writer errgroup.Group
		writer.Go(func() error {
			if _, err := ends[0].Write(expected); err != nil {
				return err
			}
			return ends[0].CloseWrite()
		})
		received, err := io.ReadAll(ends[1])
		require.NoError(t, err)
		require.NoError(t, writer.Wait())
		require.True(t, bytes.Equal(expected, received), "the %d bytes received differ from the %d sent", len(received), len(expected))
	}
}

func TestEachDirectionTakesAtLeastHalfTheRoundTripTime(t *testing.T) {
	for _, roundTripTime := range []time.Duration{time.Millisecond, 20 * time.Millisecond} {
		r, upstream := startRelay(t, roundTripTime)
		source, destination := openConnection(t, r, upstream)
		for range 6 {
			startTime := time.Now()
			transferByte(t, source, destination)
			require.GreaterOrEqual(t, time.Since(startTime), roundTripTime/2)
			source, destination = destination, source
		}
	}
}

func TestCloseAndResetPropagateAndEndTheGoroutines(t *testing.T) {
	r, upstream := startRelay(t, time.Millisecond)
	for _, lingerSeconds := range []int{-1, 0} { // 0 makes Close send a reset
		existing := goleak.IgnoreCurrent()
		client, server := openConnection(t, r, upstream)
		transferByte(t, client, server)
		require.NoError(t, server.SetLinger(lingerSeconds))
		require.NoError(t, server.Close())
		_, err := client.Read(make([]byte, 1))
		require.ErrorIs(t, err, io.EOF)
		require.NotErrorIs(t, writeUntilError(client), os.ErrDeadlineExceeded)
		for deadline := time.Now().Add(testTimeout); goleak.Find(existing) != nil; {
			require.True(t, time.Now().Before(deadline), "the connection's goroutines did not end")
		}
	}
}

func TestRelayCloseInterruptsAFullQueue(t *testing.T) {
	r, upstream := startRelay(t, time.Hour)
	client, server := openConnection(t, r, upstream)
	_, err := client.Write(make([]byte, maxQueuedBytes+1))
	require.NoError(t, err)
	r.Close()
	received, err := io.ReadAll(server)
	require.NoError(t, err)
	require.Empty(t, received)
	require.NotErrorIs(t, writeUntilError(client), os.ErrDeadlineExceeded)
}

func TestRefusedUpstreamClosesTheClient(t *testing.T) {
	r, upstream := startRelay(t, time.Millisecond)
	require.NoError(t, upstream.Close())
	client, err := net.Dial("tcp", r.listener.Addr().String())
	require.NoError(t, err)
	defer client.Close()
	require.NoError(t, client.SetDeadline(time.Now().Add(testTimeout)))
	_, err = client.Read(make([]byte, 1))
	require.ErrorIs(t, err, io.EOF)
}
