package netloop

import (
	"errors"
	"net"
	"net/netip"
	"os"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

const unixPrefix = "unix:"

// socket is a connected, non-blocking descriptor that is not yet registered with a loop.
type socket struct {
	fd      int
	session *tlsSession // nil for plaintext
	endpoints
}

// endpoints holds the addresses of a socket that are known without a system call.
type endpoints struct {
	local string         // empty until LocalAddr is called, unless it is fixed
	peer  netip.AddrPort // invalid for a Unix socket
}

// splitAddress converts "host:port" or "unix:PATH" to the arguments of net.Dial.
func splitAddress(address string) (network, location string) {
	if path, ok := strings.CutPrefix(address, unixPrefix); ok {
		return "unix", path
	}
	return "tcp", address
}

// formatUnixEndpoint names either end of a Unix socket as Redis does.
func formatUnixEndpoint(path string) string { return path + ":0" }

func toAddrPort(address unix.Sockaddr) netip.AddrPort {
	switch address := address.(type) {
	case *unix.SockaddrInet4:
		return netip.AddrPortFrom(netip.AddrFrom4(address.Addr), uint16(address.Port))
	case *unix.SockaddrInet6:
		return netip.AddrPortFrom(netip.AddrFrom16(address.Addr).Unmap(), uint16(address.Port))
	default:
		return netip.AddrPort{}
	}
}

// duplicateDescriptor returns a descriptor of stream's socket that is not registered with the Go runtime's poller.
// stream must be a connection type of package net.
func duplicateDescriptor(stream net.Conn) (int, error) {
	raw, err := stream.(syscall.Conn).SyscallConn()
	if err != nil {
		return 0, err
	}
	var fd int
	var duplicateErr error
	err = raw.Control(func(original uintptr) {
		fd, duplicateErr = unix.FcntlInt(original, unix.F_DUPFD_CLOEXEC, 0)
	})
	return fd, errors.Join(err, os.NewSyscallError("dup", duplicateErr))
}

// closeDescriptor drops the error: the descriptor is gone either way.
func closeDescriptor(fd int) { _ = unix.Close(fd) }

// wouldBlock reports whether a call should be retried when the socket is ready.
func wouldBlock(err error) bool {
	return errors.Is(err, unix.EAGAIN) || errors.Is(err, unix.EINTR)
}
