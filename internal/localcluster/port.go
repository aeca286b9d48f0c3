package localcluster

import (
	"fmt"
	"math/rand/v2"
	"net"
	"strconv"
)

// Ports and their cluster bus ports both lie below every system's ephemeral range, so no outgoing connection takes one
// while its server is down.
const (
	firstPort = 12000
	portCount = 10000
	busOffset = 10000
)

// Port is a TCP port that no other caller of ReservePort, in any process, is given until Release. The lock is a UDP
// socket of the same number, which the system frees if this process dies.
type Port struct {
	host   string
	number int
	lock   net.PacketConn
}

// ReservePort finds a port that is free on host, along with its bus port.
func ReservePort(host string) (*Port, error) {
	var err error
	for range 200 {
		port := &Port{host: host, number: firstPort + rand.IntN(portCount)}
		if port.lock, err = net.ListenPacket("udp", port.Address()); err != nil {
			continue
		}
		if err = checkPortsFree(host, port.number, port.number+busOffset); err == nil {
			return port, nil
		}
		port.Release()
	}
	return nil, fmt.Errorf("find a free port: %w", err)
}

func checkPortsFree(host string, numbers ...int) error {
	for _, number := range numbers {
		listener, err := net.Listen("tcp", net.JoinHostPort(host, strconv.Itoa(number)))
		if err != nil {
			return err
		}
		_ = listener.Close()
	}
	return nil
}

// Number returns the port number.
func (p *Port) Number() int { return p.number }

// Address returns host:port.
func (p *Port) Address() string { return net.JoinHostPort(p.host, strconv.Itoa(p.number)) }

// Release ends the reservation.
func (p *Port) Release() { _ = p.lock.Close() }
