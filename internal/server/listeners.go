package server

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/http"
	"sync/atomic"

	"go.uber.org/zap"
	"golang.org/x/sync/errgroup"

	"github.com/slotwise/slotwise/internal/admin"
	"github.com/slotwise/slotwise/internal/netloop"
)

// bindAddresses opens or inherits the client listeners and the admin listener. Unix sockets never use TLS.
func (s *Server) bindAddresses(ctx context.Context) error {
	tcpTLSConfig, err := s.secrets.ListenerTLS(&s.settings.Clients)
	if err != nil {
		return err
	}
	for _, address := range s.settings.Clients.Listen {
		tlsConfig := tcpTLSConfig
		if address.IsUnix() {
			tlsConfig = nil
		}
		listener, err := s.openClientListener(string(address), tlsConfig)
		if err != nil {
			return fmt.Errorf("%w; choose another address with --listen", err)
		}
		s.listeners = append(s.listeners, listener)
	}
	if s.settings.Admin != "" {
		if s.admin, err = s.openAdminListener(ctx, string(s.settings.Admin)); err != nil {
			return fmt.Errorf("%w; choose another address with --admin", err)
		}
	}
	return nil
}

func (s *Server) openClientListener(address string, tlsConfig *tls.Config) (*netloop.Listener, error) {
	switch file, err := s.getPredecessor().InheritSocket(address, false); {
	case err != nil:
		return nil, err
	case file != nil:
		return netloop.InheritListener(address, file, tlsConfig)
	}
	return netloop.Listen(address, tlsConfig, fs.FileMode(s.settings.Clients.UnixSocketMode))
}

func (s *Server) openAdminListener(ctx context.Context, address string) (net.Listener, error) {
	switch file, err := s.getPredecessor().InheritSocket(address, true); {
	case err != nil:
		return nil, err
	case file != nil:
		defer func() { _ = file.Close() }()
		return net.FileListener(file)
	}
	return new(net.ListenConfig).Listen(ctx, "tcp", address)
}

// adminServer serves the probes and metrics.
type adminServer struct {
	*http.Server
	// activeCount counts the open connections, and the goroutine that accepts them.
	activeCount atomic.Int32
}

// startAccepting serves the admin listener in group until running ends, and the client listeners on runners.
func (s *Server) startAccepting(running context.Context, group *errgroup.Group, runners []*netloop.Runner) {
	if s.admin != nil {
		server := &s.adminServer
		server.Server = admin.New(s, s.log)
		server.ConnState = func(_ net.Conn, state http.ConnState) {
			switch state {
			case http.StateNew:
				server.activeCount.Add(1)
			case http.StateClosed:
				server.activeCount.Add(-1)
			default:
			}
		}
		server.activeCount.Add(1)
		context.AfterFunc(running, func() { _ = server.Close() })
		group.Go(func() error {
			defer server.activeCount.Add(-1)
			if err := server.Serve(s.admin); !errors.Is(err, http.ErrServerClosed) && !errors.Is(err, net.ErrClosed) {
				return fmt.Errorf("admin: %w", err)
			}
			return nil
		})
		s.log.Info("admin listening", zap.Stringer("address", s.admin.Addr()))
	}
	for _, listener := range s.listeners {
		listener.LimitHandshakes(s.settings.Limits.AuthTimeout, s.proxy)
		listener.Serve(runners, s.log)
		s.log.Info("listening", zap.String("address", listener.Addr()))
	}
}

func (s *Server) closeClientListeners() {
	for _, listener := range s.listeners {
		listener.Close()
	}
}
