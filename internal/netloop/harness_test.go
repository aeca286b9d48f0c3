package netloop

import (
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"io"
	"net"
	"os"
	"path/filepath"
	"runtime"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
	"go.uber.org/zap"
)

// testTimeout is reached only by a failing test.
const testTimeout = 20 * time.Second

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// testConfig is one combination of driver and transport.
type testConfig struct {
	driver         Driver
	unix           bool
	server, client *tls.Config
}

func forEachDriver(t *testing.T, test func(*testing.T, testConfig)) {
	drivers := []Driver{Portable}
	if runtime.GOOS == "linux" {
		drivers = append(drivers, Epoll)
	}
	for _, driver := range drivers {
		t.Run(string(driver), func(t *testing.T) { test(t, testConfig{driver: driver}) })
	}
}

func forEachTransport(t *testing.T, test func(*testing.T, testConfig)) {
	forEachDriver(t, func(t *testing.T, s testConfig) {
		t.Run("tcp", func(t *testing.T) { test(t, s) })
		t.Run("unix", func(t *testing.T) { test(t, testConfig{driver: s.driver, unix: true}) })
		t.Run("tls", func(t *testing.T) { test(t, s.withTLS(t)) })
	})
}

func (s testConfig) withTLS(t *testing.T) testConfig {
	public, private, err := ed25519.GenerateKey(nil)
	require.NoError(t, err)
	template := &x509.Certificate{IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)}, NotAfter: time.Now().Add(time.Hour)}
	encoded, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	require.NoError(t, err)
	certificate, err := x509.ParseCertificate(encoded)
	require.NoError(t, err)
	s.server = &tls.Config{Certificates: []tls.Certificate{{Certificate: [][]byte{encoded}, PrivateKey: private}}}
	s.client = &tls.Config{RootCAs: x509.NewCertPool()}
	s.client.RootCAs.AddCert(certificate)
	return s
}

// newSocketPath avoids t.TempDir, whose names can be too long for a socket.
func newSocketPath(t *testing.T) string {
	directory, err := os.MkdirTemp("", "netloop")
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, os.RemoveAll(directory)) })
	return filepath.Join(directory, "socket")
}

func (s testConfig) openListener(t *testing.T) *Listener {
	address := "127.0.0.1:0"
	if s.unix {
		address = unixPrefix + newSocketPath(t)
	}
	listener, err := Listen(address, s.server, 0)
	require.NoError(t, err)
	t.Cleanup(listener.Close)
	return listener
}

// stream is the test's end of a connection.
type stream interface {
	net.Conn
	CloseWrite() error
}

func (s testConfig) connectClient(t *testing.T, listener *Listener) stream {
	network, address := splitAddress(listener.Addr())
	var client net.Conn
	var err error
	if s.client != nil {
		client, err = tls.Dial(network, address, s.client)
	} else {
		client, err = net.Dial(network, address)
	}
	require.NoError(t, err)
	t.Cleanup(func() { _ = client.Close() })
	require.NoError(t, client.SetDeadline(time.Now().Add(testTimeout)))
	return client.(stream)
}

// openConnPair returns both ends of one accepted connection.
func (s testConfig) openConnPair(t *testing.T) (*testLoop, *recordingHandler, stream) {
	loop, listener := s.startServer(t, false)
	client := s.connectClient(t, listener)
	return loop, receiveWithTimeout(t, loop.accepted), client
}

func (s testConfig) startServer(t *testing.T, echo bool) (*testLoop, *Listener) {
	loop, listener := s.startLoop(t, echo), s.openListener(t)
	listener.Serve([]*Runner{loop.Runner}, zap.NewNop())
	return loop, listener
}

// testLoop is a running loop and its core.
type testLoop struct {
	*Runner
	t              *testing.T
	echo           bool
	accepted       chan *recordingHandler
	stop           func()
	iterationCount atomic.Int64
	wakeAt         time.Duration
	woken          chan time.Duration
	now            time.Duration
}

func (s testConfig) startLoop(t *testing.T, echo bool) *testLoop {
	runner, err := New(s.driver)
	require.NoError(t, err)
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan error, 1)
	loop := &testLoop{
		Runner: runner, t: t, echo: echo,
		accepted: make(chan *recordingHandler, 1024), woken: make(chan time.Duration, 1),
	}
	loop.stop = func() {
		cancel()
		require.NoError(t, receiveWithTimeout(t, done))
	}
	t.Cleanup(loop.stop)
	go func() {
		done <- runner.Run(ctx, loop)
		close(done)
	}()
	return loop
}

func (l *testLoop) BeginIteration(now time.Duration) {
	l.now = now
	l.iterationCount.Add(1)
}

func (l *testLoop) Accept(conn Conn) Handler {
	r := newRecordingHandler()
	r.Conn, r.echo = conn, l.echo
	l.accepted <- r
	return r
}

func (l *testLoop) EndIteration() (time.Duration, time.Duration) {
	if l.wakeAt != 0 && l.now >= l.wakeAt {
		l.wakeAt = 0
		l.woken <- l.now
	}
	return l.wakeAt, 0
}

// runOnLoop runs f on the loop and waits for it.
func (l *testLoop) runOnLoop(f func()) {
	l.t.Helper()
	done := make(chan struct{})
	l.Post(func() {
		f()
		close(done)
	})
	receiveWithTimeout(l.t, done)
}

// waitUntil waits for a condition that is evaluated on the loop.
func (l *testLoop) waitUntil(condition func() bool) {
	l.t.Helper()
	require.Eventually(l.t, func() (met bool) {
		l.runOnLoop(func() { met = condition() })
		return met
	}, testTimeout, time.Millisecond)
}

// requireNoSpinning fails if the loop spins. No condition can show that, so it counts iterations for 30 ms.
func (l *testLoop) requireNoSpinning() {
	l.t.Helper()
	before := l.iterationCount.Load()
	time.Sleep(30 * time.Millisecond)
	require.Less(l.t, l.iterationCount.Load()-before, int64(30))
}

// recordingHandler is a Handler. Its input belongs to the loop.
type recordingHandler struct {
	Conn
	echo           bool
	input          []byte
	drained, ended chan struct{}
	closed         chan error
}

func newRecordingHandler() *recordingHandler {
	return &recordingHandler{drained: make(chan struct{}, 1), ended: make(chan struct{}), closed: make(chan error, 1)}
}

func (r *recordingHandler) Received(data []byte) {
	if r.echo {
		r.Write(data)
		r.Flush()
	} else {
		r.input = append(r.input, data...)
	}
}

func (r *recordingHandler) Drained() {
	if !r.echo {
		r.drained <- struct{}{}
	}
}

func (r *recordingHandler) InputEnded() {
	close(r.ended)
	if r.echo {
		r.Close()
	}
}

func (r *recordingHandler) Closed(err error) {
	r.closed <- err
	close(r.closed)
}

func receiveWithTimeout[T comparable](t *testing.T, channel <-chan T) (value T) {
	t.Helper()
	select {
	case value = <-channel:
	case <-time.After(testTimeout):
		t.Fatal("timed out")
	}
	return value
}

func generateRandomBytes(size int) []byte {
	data := make([]byte, size)
	_, _ = rand.Read(data)
	return data
}

func writeString(t *testing.T, client io.Writer, text string) {
	t.Helper()
	_, err := io.WriteString(client, text)
	require.NoError(t, err)
}

func requireEcho(t *testing.T, client stream, text string) {
	t.Helper()
	writeString(t, client, text)
	reply := make([]byte, len(text))
	_, err := io.ReadFull(client, reply)
	require.NoError(t, err)
	require.Equal(t, text, string(reply))
}
