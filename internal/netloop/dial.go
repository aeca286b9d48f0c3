package netloop

import (
	"context"
	"crypto/tls"
	"net"
	"time"
)

// dialTimeout covers name lookup, connecting and the TLS handshake.
const dialTimeout = 5 * time.Second

// TCP_USER_TIMEOUT is left unset: Linux also applies it to a zero window, so it would cut off a server that is only
// busy with a long script.
var dialer = net.Dialer{
	KeepAliveConfig: net.KeepAliveConfig{Enable: true, Idle: 5 * time.Second, Interval: 2 * time.Second, Count: 3},
}

// Dial implements [Loop]. A config without a ServerName gets the address's host.
func (r *Runner) Dial(address string, config *tls.Config, h Handler) Conn {
	ctx, cancel := context.WithTimeout(r.lifetime, dialTimeout)
	var session *tlsSession
	if config != nil {
		session = new(tlsSession)
	}
	c := &conn{loop: r, handler: h, session: session, cancelDial: cancel}
	r.background.Go(func() {
		defer cancel()
		s, err := dialSocket(ctx, address, config, session)
		if err != nil {
			r.Post(func() { c.closeWithError(err) })
			return
		}
		r.postSocket(s.fd, func() { c.finishDial(s) })
	})
	return c
}

// dialSocket blocks until address is connected and, if session is not nil, the TLS handshake is complete.
func dialSocket(ctx context.Context, address string, config *tls.Config, session *tlsSession) (socket, error) {
	network, address := splitAddress(address)
	stream, err := dialer.DialContext(ctx, network, address)
	if err != nil {
		return socket{}, err
	}
	defer func() { _ = stream.Close() }()

	s := socket{session: session}
	if peer, ok := stream.RemoteAddr().(*net.TCPAddr); ok {
		s.peer = peer.AddrPort()
	} else {
		s.local = formatUnixEndpoint(address)
	}
	if session != nil {
		config = cloneWithFullRecords(config)
		if config.ServerName == "" {
			config.ServerName, _, _ = net.SplitHostPort(address)
		}
		if err := session.runHandshake(ctx, stream, tls.Client, config); err != nil {
			return socket{}, err
		}
	}
	s.fd, err = duplicateDescriptor(stream)
	return s, err
}

// finishDial attaches the dialled socket s on the loop's goroutine, and writes the output flushed in the meantime.
func (c *conn) finishDial(s socket) {
	if c.state == released {
		closeDescriptor(s.fd)
		return
	}
	if err := c.attachSocket(s); err != nil {
		c.closeWithError(err)
		return
	}
	c.cancelDial = nil
	c.markInterestChanged()
	if c.backlogged {
		c.writeBacklog()
	}
}
