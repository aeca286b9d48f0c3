package harness

import (
	"bufio"
	"io"
	"net"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// Conn is a raw RESP2 and RESP3 connection with no handshake or retries. An error reply is returned as a Reply; an I/O
// error fails the test, except in the Try methods. One goroutine may write while another reads.
type Conn struct {
	// Socket is the underlying connection.
	Socket net.Conn
	// Timeout bounds each read and write.
	Timeout time.Duration
	t       testing.TB
	reader  *bufio.Reader
}

// Dial connects to host:port or unix:PATH.
func Dial(t testing.TB, address string) *Conn {
	t.Helper()
	network := "tcp"
	if path, ok := strings.CutPrefix(address, "unix:"); ok {
		network, address = "unix", path
	}
	socket, err := net.DialTimeout(network, address, Timeout)
	require.NoError(t, err)
	return NewConn(t, socket)
}

// NewConn wraps an open socket, such as a TLS connection, and closes it when the test ends.
func NewConn(t testing.TB, socket net.Conn) *Conn {
	c := &Conn{Socket: socket, Timeout: Timeout, t: t, reader: bufio.NewReader(socket)}
	t.Cleanup(c.Close)
	return c
}

// Close closes the connection. It is idempotent.
func (c *Conn) Close() { _ = c.Socket.Close() }

// CloseWrite half-closes the connection: the peer reads EOF and can still reply.
func (c *Conn) CloseWrite() {
	c.t.Helper()
	socket, ok := c.Socket.(interface{ CloseWrite() error })
	require.True(c.t, ok, "a %T cannot be half-closed", c.Socket)
	require.NoError(c.t, socket.CloseWrite())
}

// TryWrite sends raw bytes.
func (c *Conn) TryWrite(raw string) error {
	if err := c.Socket.SetWriteDeadline(time.Now().Add(c.Timeout)); err != nil {
		return err
	}
	_, err := io.WriteString(c.Socket, raw)
	return err
}

// TryRead reads one reply.
func (c *Conn) TryRead() (Reply, error) {
	if err := c.Socket.SetReadDeadline(time.Now().Add(c.Timeout)); err != nil {
		return Reply{}, err
	}
	return ReadReply(c.reader)
}

// TryDo sends a command and reads one reply.
func (c *Conn) TryDo(command ...string) (Reply, error) {
	if err := c.TryWrite(EncodeCommand(command...)); err != nil {
		return Reply{}, err
	}
	return c.TryRead()
}

// Write sends raw bytes.
func (c *Conn) Write(raw string) {
	c.t.Helper()
	require.NoError(c.t, c.TryWrite(raw))
}

// Send sends a command without reading its reply.
func (c *Conn) Send(command ...string) {
	c.t.Helper()
	c.Write(EncodeCommand(command...))
}

// Read reads one reply.
func (c *Conn) Read() Reply {
	c.t.Helper()
	reply, err := c.TryRead()
	require.NoError(c.t, err, "after reading %.200q", reply.Raw)
	return reply
}

// ReadN reads count replies.
func (c *Conn) ReadN(count int) []Reply {
	c.t.Helper()
	replies := make([]Reply, count)
	for i := range replies {
		var err error
		replies[i], err = c.TryRead()
		require.NoError(c.t, err, "reply %d of %d", i+1, count)
	}
	return replies
}

// Do sends a command and reads one reply.
func (c *Conn) Do(command ...string) Reply {
	c.t.Helper()
	c.Send(command...)
	return c.Read()
}

// MustDo sends a command and returns its reply. An error reply fails the test.
func (c *Conn) MustDo(command ...string) Reply {
	c.t.Helper()
	reply := c.Do(command...)
	require.False(c.t, reply.IsError(), "%.100q: %s", command, reply.Text)
	return reply
}

// SendPipeline sends all the commands in one write, without reading their replies.
func (c *Conn) SendPipeline(commands ...[]string) {
	c.t.Helper()
	c.Write(EncodePipeline(commands...))
}

// Pipeline sends all the commands in one write, then reads a reply to each.
func (c *Conn) Pipeline(commands ...[]string) []Reply {
	c.t.Helper()
	c.SendPipeline(commands...)
	return c.ReadN(len(commands))
}

// RequireNoReply requires that the connection stays open and receives no data for duration.
func (c *Conn) RequireNoReply(duration time.Duration) {
	c.t.Helper()
	received, err := c.peekInput(duration)
	require.ErrorIs(c.t, err, os.ErrDeadlineExceeded, "expected no reply, received %.200q", received)
}

// RequireClosed requires that the peer closes the connection without sending more.
func (c *Conn) RequireClosed() {
	c.t.Helper()
	received, err := c.peekInput(c.Timeout)
	require.Error(c.t, err, "expected the connection to close, received %.200q", received)
	require.NotErrorIs(c.t, err, os.ErrDeadlineExceeded, "the connection stayed open")
}

// peekInput waits up to timeout for input, and returns the buffered bytes without consuming them.
func (c *Conn) peekInput(timeout time.Duration) ([]byte, error) {
	if err := c.Socket.SetReadDeadline(time.Now().Add(timeout)); err != nil {
		return nil, err
	}
	if _, err := c.reader.Peek(1); err != nil {
		return nil, err
	}
	return c.reader.Peek(c.reader.Buffered())
}
