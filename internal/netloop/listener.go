package netloop

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
	"golang.org/x/sync/semaphore"
	"golang.org/x/sys/unix"
)

var clientKeepAlive = net.KeepAliveConfig{Enable: true, Idle: time.Minute, Interval: 20 * time.Second, Count: 3}

// Listener is a bound address. Its methods may be called from any goroutine.
type Listener struct {
	address      string
	localAddress string      // the LocalAddr of every client; empty on a wildcard address
	tlsConfig    *tls.Config // nil for plaintext
	socketFile   fs.FileInfo // the socket file, if there is one
	fd           int
	handshakes   handshakeAdmission
	// handshakeCount counts the accepted TLS clients that have not been passed to a runner yet.
	handshakeCount atomic.Int32

	mutex  sync.Mutex // guards the fields below, and keeps fd open during Close
	closed bool
	// isShared: another process owns the socket, so closing must neither shut it down nor remove its file.
	isShared bool
	// acceptor is set by Serve. From then on, its loop owns fd.
	acceptor *acceptor
}

// Listen binds "host:port" or "unix:PATH". A socket file that nothing listens on is replaced. A nil config means
// plaintext. socketMode has the permissions of a socket file. If it is 0, the umask determines them.
func Listen(address string, config *tls.Config, socketMode fs.FileMode) (*Listener, error) {
	network, location := splitAddress(address)
	switch {
	case address == "":
		return nil, errors.New("the listen address is empty: use host:port or unix:PATH")
	case location == "":
		return nil, errors.New("the listen address has no path: use unix:PATH")
	case network == "unix" && isStaleSocket(location):
		if err := os.Remove(location); err != nil {
			return nil, fmt.Errorf("replace stale socket: %w", err)
		}
	}
	var listenConfig net.ListenConfig
	listenConfig.SetMultipathTCP(false) // it makes every accept slower
	if network == "unix" && socketMode != 0 {
		// On Linux this restricts the file from its creation. Other systems reject it, and rely on the chmod below.
		listenConfig.Control = func(_, _ string, raw syscall.RawConn) error {
			return raw.Control(func(fd uintptr) { _ = unix.Fchmod(int(fd), uint32(socketMode)) })
		}
	}
	bound, err := listenConfig.Listen(context.Background(), network, location)
	if err != nil {
		return nil, err
	}
	defer func() { _ = bound.Close() }()

	l := newListener(address, bound.Addr(), config)
	switch bound := bound.(type) {
	case *net.UnixListener:
		if err := l.SetSocketMode(socketMode); err != nil {
			return nil, err
		}
		bound.SetUnlinkOnClose(false)
		err = l.adoptSocket(bound.File())
	case *net.TCPListener:
		err = l.adoptSocket(bound.File())
	}
	if err != nil {
		return nil, err
	}
	return l, nil
}

// newListener returns a listener without a descriptor, for a socket that is bound to bound as address requested.
func newListener(address string, bound net.Addr, config *tls.Config) *Listener {
	l := &Listener{address: address, tlsConfig: cloneWithFullRecords(config)}
	if tcp, ok := bound.(*net.TCPAddr); ok {
		if l.address = tcp.String(); !tcp.IP.IsUnspecified() {
			l.localAddress = l.address
		}
		return l
	}
	_, path := splitAddress(address)
	l.localAddress = formatUnixEndpoint(path)
	l.socketFile, _ = os.Lstat(path) // an abstract socket has none
	return l
}

// SetSocketMode sets the permissions of the socket file. It does nothing if mode is 0 or the listener is a TCP socket.
func (l *Listener) SetSocketMode(mode fs.FileMode) error {
	if network, path := splitAddress(l.address); network == "unix" && mode != 0 {
		if err := os.Chmod(path, mode); err != nil {
			return fmt.Errorf("set the mode of the socket file: %w", err)
		}
	}
	return nil
}

// isStaleSocket reports whether path is a socket file on which nothing listens.
func isStaleSocket(path string) bool {
	if info, err := os.Lstat(path); err != nil || info.Mode().Type() != fs.ModeSocket {
		return false
	}
	probe, err := net.DialTimeout("unix", path, time.Second)
	if err == nil {
		_ = probe.Close()
	}
	return errors.Is(err, unix.ECONNREFUSED)
}

// adoptSocket takes over a listening socket and sets the options that clients inherit. Package net can set those only
// on a connection, so it is opened as one.
func (l *Listener) adoptSocket(file *os.File, err error) error {
	if err != nil {
		return err
	}
	stream, err := convertToNetConn(file)
	if err != nil {
		return err
	}
	defer func() { _ = stream.Close() }()
	if tcp, ok := stream.(*net.TCPConn); ok {
		if err := errors.Join(tcp.SetNoDelay(true), tcp.SetKeepAliveConfig(clientKeepAlive)); err != nil {
			return err
		}
	}
	l.fd, err = duplicateDescriptor(stream)
	return err
}

// convertToNetConn wraps the socket in file. It closes file, even if it fails.
func convertToNetConn(file *os.File) (net.Conn, error) {
	defer func() { _ = file.Close() }()
	return net.FileConn(file)
}

// Addr returns the bound address in the form that Listen takes, with the real port.
func (l *Listener) Addr() string { return l.address }

// LimitHandshakes ends each TLS handshake after at most timeout, and counts it in limiter meanwhile. It must be called
// before Serve.
func (l *Listener) LimitHandshakes(timeout time.Duration, limiter ClientLimiter) {
	l.handshakes.timeout, l.handshakes.limiter = timeout, limiter
}

// Serve makes runners[0] accept clients and assign them to all runners, round-robin. It does not block, and may be
// called once, before or after Run.
func (l *Listener) Serve(runners []*Runner, log *zap.Logger) {
	// Peers control how often these messages occur, so each is limited to one line per second.
	log = log.With(zap.String("listen", l.address)).WithOptions(zap.WrapCore(func(core zapcore.Core) zapcore.Core {
		return zapcore.NewSamplerWithOptions(core, time.Second, 1, 0)
	}))
	a := &acceptor{
		listener: l, loop: runners[0], runners: runners, log: log,
		handshakeLimit: semaphore.NewWeighted(maxHandshakes), spareFD: noSpareFD,
	}

	l.mutex.Lock()
	closed := l.closed
	l.acceptor = a
	l.mutex.Unlock()
	if !closed {
		a.loop.postTask(task{run: a.startAccepting, discard: func() {
			l.lockAndMarkClosed()
			closeDescriptor(l.fd)
		}})
	}
}

// Close stops accepting and, unless the listener is shared, removes the socket file. Connected clients stay. It is
// idempotent, and implied when the accepting runner stops.
func (l *Listener) Close() {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	switch {
	case l.closed:
		return
	case l.acceptor == nil:
		closeDescriptor(l.fd)
	default:
		if !l.isShared {
			// Where the system allows it, refuse clients without waiting for the loop.
			_ = unix.Shutdown(l.fd, unix.SHUT_RDWR)
		}
		l.acceptor.loop.Post(l.acceptor.releaseSocket)
	}
	l.markClosed()
}

// lockAndMarkClosed is called by the loop before it closes fd.
func (l *Listener) lockAndMarkClosed() {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	if !l.closed {
		l.markClosed()
	}
}

func (l *Listener) isClosed() bool {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	return l.closed
}

// markClosed sets closed and removes the socket file, unless another process owns or has replaced that file. The
// caller holds mutex.
func (l *Listener) markClosed() {
	l.closed = true
	if l.socketFile == nil || l.isShared {
		return
	}
	_, path := splitAddress(l.address)
	if current, err := os.Lstat(path); err == nil && os.SameFile(current, l.socketFile) {
		_ = os.Remove(path) // the next Listen replaces a file that remains
	}
}
