package localcluster

import (
	"fmt"
	"net"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/slotwise/slotwise/internal/localcluster/relay"
)

// endpoint is a server's reserved port, with the client and relay that connect to it. It is immutable once opened.
type endpoint struct {
	port   *Port
	client *redis.Client
	// Without Options.RoundTripTime, relay is nil and announcedPort is the number of port.
	relay         *relay.Relay
	announcedPort int
}

// openEndpoint reserves a port for a server with the given options.
func openEndpoint(options Options) (*endpoint, error) {
	tlsConfig, err := options.loadClientTLS()
	if err != nil {
		return nil, err
	}
	port, err := ReservePort(options.Host)
	if err != nil {
		return nil, err
	}
	e := &endpoint{port: port, announcedPort: port.Number()}
	if options.RoundTripTime > 0 {
		// The relay keeps listening while its server is down, so its port needs no reservation.
		if e.relay, err = relay.Start(net.JoinHostPort(options.Host, "0"), port.Address(), options.RoundTripTime); err != nil {
			port.Release()
			return nil, fmt.Errorf("start a relay to %s: %w", port.Address(), err)
		}
		e.announcedPort = e.relay.Port()
	}
	e.client = redis.NewClient(&redis.Options{
		Addr: port.Address(), Password: options.Password, TLSConfig: tlsConfig,
		Protocol: 2, DisableIdentity: true, MaxRetries: -1, DialerRetries: 1, ReadTimeout: 20 * time.Second,
	})
	return e, nil
}

// Close releases the port, the client and the relay. It may be called again, and on a nil endpoint.
func (e *endpoint) Close() {
	if e == nil {
		return
	}
	_ = e.client.Close()
	e.port.Release()
	if e.relay != nil {
		e.relay.Close()
	}
}
