package netloop

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// Beyond the client limit, maxExcessHandshakes may run for excessHandshakeTimeout each, so that their clients can
	// read why they are rejected.
	maxExcessHandshakes    = 64
	excessHandshakeTimeout = time.Second
)

// ClientLimiter counts connections against the limit on clients. It is safe for concurrent use.
type ClientLimiter interface {
	// ReserveClient reports whether the limit allows another connection, and if so counts it until ReleaseClient.
	ReserveClient() bool
	ReleaseClient()
}

// handshakeAdmission bounds the number and duration of a listener's TLS handshakes.
type handshakeAdmission struct {
	// timeout and limiter are zero unless Listener.LimitHandshakes has set them.
	timeout     time.Duration
	limiter     ClientLimiter
	excessCount atomic.Int32
}

// admitHandshake returns the timeout of a new handshake, and the function to call when it ends. release is nil if the
// connection must be closed instead.
func (h *handshakeAdmission) admitHandshake() (timeout time.Duration, release func()) {
	timeout = min(cmp.Or(h.timeout, handshakeTimeout), handshakeTimeout)
	switch {
	case h.limiter == nil:
		return timeout, func() {}
	case h.limiter.ReserveClient():
		return timeout, h.limiter.ReleaseClient
	case h.excessCount.Add(1) > maxExcessHandshakes:
		h.excessCount.Add(-1)
		return 0, nil
	}
	return min(timeout, excessHandshakeTimeout), func() { h.excessCount.Add(-1) }
}

// awaitInput blocks until stream, a connection of package net, has input or EOF, or until ctx ends. It consumes nothing.
func awaitInput(ctx context.Context, stream net.Conn) error {
	raw, err := stream.(syscall.Conn).SyscallConn()
	if err != nil {
		return err
	}
	defer context.AfterFunc(ctx, func() { _ = stream.SetReadDeadline(time.Now()) })()
	return raw.Read(func(fd uintptr) bool {
		_, _, err := unix.Recvfrom(int(fd), make([]byte, 1), unix.MSG_PEEK)
		return !errors.Is(err, unix.EAGAIN)
	})
}

// tlsBuffers is the scratch space that one loop's TLS connections share.
type tlsBuffers struct {
	// ciphertext is half the loop's input buffer. The plaintext of one read, with any that crypto/tls had buffered,
	// therefore fits in one Received.
	ciphertext [readBufferSize / 2]byte
	// record is the most plaintext that one TLS record carries.
	record [16 << 10]byte
}

// tlsSession runs crypto/tls on a loop, without blocking. A goroutine does the handshake first; after attachToConn,
// only the loop touches the session.
type tlsSession struct {
	tls       *tls.Conn
	transport tlsTransport
	plaintext byteQueue
	// hasBufferedInput is set while crypto/tls may hold data or an EOF that the handler has not received, and for which
	// the socket will produce no further event.
	hasBufferedInput bool
}

// tlsTransport is the transport beneath crypto/tls: the real stream for the handshake, and the owner's buffers from
// then on.
type tlsTransport struct {
	net.Conn
	owner *conn
	input []byte
	atEOF bool
}

func (w *tlsTransport) Read(p []byte) (int, error) {
	switch {
	case w.owner == nil:
		return w.Conn.Read(p)
	case len(w.input) > 0:
		size := copy(p, w.input)
		w.input = w.input[size:]
		return size, nil
	case w.atEOF:
		return 0, io.EOF
	default:
		// After a temporary error, crypto/tls keeps a partial record for later.
		return 0, unix.EAGAIN
	}
}

func (w *tlsTransport) Write(p []byte) (int, error) {
	if w.owner == nil {
		return w.Conn.Write(p)
	}
	w.owner.output.appendCopy(p)
	return len(p), nil
}

// cloneWithFullRecords returns a copy of config with dynamic record sizing disabled, or nil if config is nil.
func cloneWithFullRecords(config *tls.Config) *tls.Config {
	if config = config.Clone(); config != nil {
		config.DynamicRecordSizingDisabled = true
	}
	return config
}

// runHandshake blocks until the handshake on stream ends. newTLSConn is tls.Client or tls.Server.
func (s *tlsSession) runHandshake(
	ctx context.Context, stream net.Conn, newTLSConn func(net.Conn, *tls.Config) *tls.Conn, config *tls.Config,
) error {
	s.transport.Conn = stream
	s.tls = newTLSConn(&s.transport, config)
	if err := s.tls.HandshakeContext(ctx); err != nil {
		return fmt.Errorf("TLS handshake with %s: %w", stream.RemoteAddr(), err)
	}
	return nil
}

// attachToConn switches the transport from the blocking stream to the buffers of owner.
func (s *tlsSession) attachToConn(owner *conn) {
	if owner.loop.tlsBuffers == nil {
		owner.loop.tlsBuffers = new(tlsBuffers)
	}
	owner.session, s.transport.owner = s, owner
	s.hasBufferedInput = true // the handshake may have read past its own end
	s.scheduleBufferedInput()
}

// scheduleBufferedInput posts a task that delivers the input buffered in crypto/tls, if there may be any.
func (s *tlsSession) scheduleBufferedInput() {
	if !s.hasBufferedInput {
		return
	}
	c := s.transport.owner
	c.loop.Post(func() {
		if s.hasBufferedInput && !c.closed && c.acceptsInput() {
			s.decryptInput(nil, false)
		}
	})
}

// decryptInput decrypts every complete record, buffered or in ciphertext, and delivers the plaintext to the handler. An
// EOF without a close_notify alert counts as a plain EOF, since many clients send none.
func (s *tlsSession) decryptInput(ciphertext []byte, atEOF bool) {
	c := s.transport.owner
	s.transport.input, s.transport.atEOF, s.hasBufferedInput = ciphertext, s.transport.atEOF || atEOF, false
	queuedSize, plaintext := c.output.size, c.loop.readBuffer[:]
	var size int
	var err error
	for err == nil {
		if size == len(plaintext) {
			err = io.ErrShortBuffer
			break
		}
		var readSize int
		readSize, err = s.tls.Read(plaintext[size:])
		size += readSize
	}
	s.transport.input = nil
	if c.output.size > queuedSize {
		c.Flush() // an alert, or the response to a key update
	}
	if size > 0 {
		c.deliverInput(plaintext[:size])
	}
	switch {
	case c.closed || wouldBlock(err):
	case !errors.Is(err, io.EOF) && !errors.Is(err, io.ErrUnexpectedEOF):
		c.closeWithError(err)
	case c.paused:
		s.hasBufferedInput = true
	default:
		c.handleEOF()
	}
}

// encryptOutput encrypts plaintext into full records until the output queue holds maxCiphertextBytes. Once the owner is
// closed, a close_notify alert follows the last record.
func (s *tlsSession) encryptOutput() error {
	c := s.transport.owner
	for s.plaintext.size > 0 && c.output.size < maxCiphertextBytes {
		if _, err := s.tls.Write(s.plaintext.popBytes(c.loop.tlsBuffers.record[:])); err != nil {
			return err
		}
	}
	if c.closed && s.plaintext.size == 0 {
		return s.tls.CloseWrite() // sends the alert only once
	}
	return nil
}
