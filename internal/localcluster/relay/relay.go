// Package relay forwards TCP connections with an added round-trip time, without
// limiting their throughput.
//
// Data, half-closes and closes are delayed. The TCP handshake is not, and if the
// upstream refuses a connection, the client's is accepted and then closed.
package relay

import (
	"context"
	"net"
	"sync"
	"sync/atomic"
	"time"
)

// Relay forwards every connection of one listener to one upstream address.
type Relay struct {
	listener        net.Listener
	upstreamAddress string
	oneWayDelay     time.Duration
	cancel          context.CancelFunc
	goroutines      sync.WaitGroup
	// silenceCount counts the calls of SilenceConnections.
	silenceCount atomic.Int64
}

// Start listens on listenAddress, and delays each direction of each connection
// by half of roundTripTime. The caller must Close the relay.
func Start(listenAddress, upstreamAddress string, roundTripTime time.Duration) (*Relay, error) {
	listener, err := net.Listen("tcp", listenAddress)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancel(context.Background())
	r := &Relay{listener: listener, upstreamAddress: upstreamAddress, oneWayDelay: roundTripTime / 2, cancel: cancel}
	r.goroutines.Go(func() { r.acceptConnections(ctx) })
	return r, nil
}

// Port returns the port that the relay listens on.
func (r *Relay) Port() int { return r.listener.Addr().(*net.TCPAddr).Port }

// Close closes the listener and every connection, discards queued data, and
// returns once the relay's goroutines have ended. It may be called again.
func (r *Relay) Close() {
	r.cancel()
	_ = r.listener.Close()
	r.goroutines.Wait()
}

// SilenceConnections makes the open connections discard their data in both directions without closing, as a firewall
// does that has lost its state. New connections work.
func (r *Relay) SilenceConnections() { r.silenceCount.Add(1) }

func (r *Relay) acceptConnections(ctx context.Context) {
	// After a failed Accept, clients are refused instead of hanging in the backlog.
	defer r.listener.Close()
	for {
		client, err := r.listener.Accept()
		if err != nil {
			return
		}
		r.goroutines.Go(func() { r.forwardConnection(ctx, client.(*net.TCPConn)) })
	}
}

// forwardConnection returns once both directions have ended or ctx is cancelled.
func (r *Relay) forwardConnection(ctx context.Context, client *net.TCPConn) {
	defer client.Close()
	socket, err := new(net.Dialer).DialContext(ctx, "tcp", r.upstreamAddress)
	if err != nil {
		return
	}
	upstream := socket.(*net.TCPConn)
	defer upstream.Close()
	// Closing the sockets interrupts blocked reads and writes.
	defer context.AfterFunc(ctx, func() { _, _ = client.Close(), upstream.Close() })()

	var writers sync.WaitGroup
	writers.Go(func() { r.forwardStream(ctx, client, upstream) })
	writers.Go(func() { r.forwardStream(ctx, upstream, client) })
	writers.Wait()
}
