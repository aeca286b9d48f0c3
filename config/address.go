package config

import (
	"cmp"
	"errors"
	"io/fs"
	"net"
	"net/netip"
	"net/url"
	"regexp"
	"strconv"
	"strings"
)

const defaultPort = "6379"

var hostNamePattern = regexp.MustCompile(`^[\w.-]*$`)

// Address is "host:port". An empty host means every interface, and port 0 a free port.
type Address string

// UnmarshalText implements encoding.TextUnmarshaler.
func (a *Address) UnmarshalText(text []byte) error {
	*a = Address(strings.TrimSpace(string(text)))
	_, _, err := splitAddress(string(*a))
	return err
}

func splitAddress(address string) (host string, port uint64, err error) {
	host, digits, err := net.SplitHostPort(address)
	if err != nil {
		return "", 0, errors.New("expected host:port, such as 127.0.0.1:6379 or [::1]:6379")
	}
	if _, err := netip.ParseAddr(host); err != nil && !hostNamePattern.MatchString(host) {
		return "", 0, errors.New("the host is neither a name nor an IP address")
	}
	if port, err = strconv.ParseUint(digits, 10, 16); err != nil {
		return "", 0, errors.New("the port must be a number up to 65535")
	}
	return host, port, nil
}

// Listener is an Address or "unix:PATH".
type Listener string

// UnmarshalText implements encoding.TextUnmarshaler.
func (l *Listener) UnmarshalText(text []byte) error {
	*l = Listener(strings.TrimSpace(string(text)))
	switch {
	case *l == "unix:":
		return errors.New("expected a path after unix:, such as unix:/run/slotwise.sock")
	case l.IsUnix():
		return nil
	}
	_, _, err := splitAddress(string(*l))
	return err
}

// IsUnix reports whether l is a Unix socket.
func (l Listener) IsUnix() bool { return strings.HasPrefix(string(l), "unix:") }

// isLocal reports whether only this machine can connect to l.
func (l Listener) isLocal() bool {
	host, _, _ := net.SplitHostPort(string(l))
	return l.IsUnix() || strings.EqualFold(host, "localhost") || net.ParseIP(host).IsLoopback()
}

// FileMode is the permission bits of a Unix socket, written in octal. Zero means unset.
type FileMode fs.FileMode

// UnmarshalText implements encoding.TextUnmarshaler.
func (m *FileMode) UnmarshalText(text []byte) error {
	const writeBits = 0o222
	bits, err := strconv.ParseUint(strings.TrimPrefix(strings.TrimSpace(string(text)), "0o"), 8, 9)
	switch {
	case err != nil:
		return errors.New("expected an octal mode up to 777, such as 600 or 660")
	case bits&writeBits == 0:
		return errors.New("grants nobody the write permission that connecting needs; use a mode such as 600 or 660")
	}
	*m = FileMode(bits)
	return nil
}

// Seed is a node from which the cluster's topology is discovered.
type Seed struct {
	// Address is "host:port".
	Address  string
	scheme   string
	user     string
	password Secret
}

// String returns the address, without credentials.
func (s Seed) String() string { return s.Address }

// GoString implements fmt.GoStringer, which would otherwise show the password.
func (s Seed) GoString() string { return s.Address }

var errSeedForm = errors.New("expected host:port or redis[s]://user:password@host:port, " +
	"with punctuation in the password percent-encoded")

// UnmarshalText implements encoding.TextUnmarshaler. It drops the errors of net and net/url, because they quote their
// input.
func (s *Seed) UnmarshalText(text []byte) error {
	seed := Seed{Address: strings.TrimSpace(string(text))}
	if strings.Contains(seed.Address, "://") {
		parsed, err := url.Parse(seed.Address)
		if err != nil || parsed.Scheme != "redis" && parsed.Scheme != "rediss" {
			return errSeedForm
		}
		if parsed.RawQuery != "" || parsed.Fragment != "" || parsed.Path != "" && parsed.Path != "/" && parsed.Path != "/0" {
			return errors.New("a seed URL takes no database and no options, and punctuation in its password must be percent-encoded")
		}
		port := cmp.Or(parsed.Port(), defaultPort)
		password, _ := parsed.User.Password()
		seed = Seed{net.JoinHostPort(parsed.Hostname(), port), parsed.Scheme, parsed.User.Username(), Secret(password)}
	}
	if host, port, err := splitAddress(seed.Address); err != nil || host == "" || port == 0 {
		return errSeedForm
	}
	*s = seed
	return nil
}

// Addresses returns the "host:port" of each seed.
func (c *Cluster) Addresses() []string {
	addresses := make([]string, len(c.Seeds))
	for i, seed := range c.Seeds {
		addresses[i] = seed.Address
	}
	return addresses
}
