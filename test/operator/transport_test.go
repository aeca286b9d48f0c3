package operator

import (
	"crypto/tls"
	"crypto/x509"
	"net/http"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/test/harness"
)

// pingOverTLS connects to address and sends PING. It trusts server.CA, and presents the certificate of client unless
// that is nil.
func pingOverTLS(t *testing.T, address string, server, client *localcluster.TLSFiles) (*harness.Conn, error) {
	t.Helper()
	config := &tls.Config{RootCAs: x509.NewCertPool()}
	require.True(t, config.RootCAs.AppendCertsFromPEM([]byte(readFile(t, server.CA))))
	if client != nil {
		pair, err := tls.LoadX509KeyPair(client.Certificate, client.Key)
		require.NoError(t, err)
		config.Certificates = []tls.Certificate{pair}
	}
	socket, err := (&tls.Dialer{Config: config}).DialContext(t.Context(), "tcp", address)
	if err != nil {
		return nil, err
	}
	conn := harness.NewConn(t, socket)
	_, err = conn.TryDo("PING")
	return conn, err
}

func copyTLSFiles(t *testing.T, from, to *localcluster.TLSFiles) {
	t.Helper()
	writeFileAtomically(t, to.Certificate, readFile(t, from.Certificate))
	writeFileAtomically(t, to.Key, readFile(t, from.Key))
}

func TestMutualTLSForClients(t *testing.T) {
	t.Parallel()
	server, client, served := harness.NewTLSFiles(t), harness.NewTLSFiles(t), harness.NewTLSFiles(t)
	copyTLSFiles(t, server, served)
	caFile := writeTempFile(t, "ca.pem", readFile(t, client.CA))
	proxy := harness.AcquireSharedCluster(t).StartProxy("--tls-cert", served.Certificate, "--tls-key", served.Key, "--tls-client-ca", caFile)
	existingConn, err := pingOverTLS(t, proxy.Address, server, client)
	require.NoError(t, err)
	existingConn.MustDo("SET", "k", "v")
	for _, untrusted := range []*localcluster.TLSFiles{nil, harness.NewTLSFiles(t)} {
		_, err = pingOverTLS(t, proxy.Address, server, untrusted)
		require.Error(t, err)
	}
	_, err = proxy.Dial().TryDo("GET", "k")
	require.Error(t, err, "plaintext")

	newServer, newClient := harness.NewTLSFiles(t), harness.NewTLSFiles(t)
	copyTLSFiles(t, newServer, served)
	writeFileAtomically(t, caFile, readFile(t, newClient.CA))
	harness.WaitUntil(t, "the new certificate and authority", func() bool {
		_, err := pingOverTLS(t, proxy.Address, newServer, newClient)
		return err == nil
	})
	_, err = pingOverTLS(t, proxy.Address, newServer, client)
	require.Error(t, err, "a certificate from the old authority")
	require.Equal(t, "v", existingConn.MustDo("GET", "k").Text)
}

// A server that was built without TLS fails this test with an error about tls-port.
func TestMutualTLSToTheCluster(t *testing.T) {
	t.Parallel()
	files, presented := harness.NewTLSFiles(t), harness.NewTLSFiles(t)
	cluster := newStableCluster(t, localcluster.Options{TLS: files, Args: []string{"--tls-auth-clients", "yes"}})
	seed := "rediss://" + cluster.Addresses()[0]
	tlsFlags := []string{"--cluster-ca", files.CA, "--cluster-cert", files.Certificate, "--cluster-key", files.Key}

	for expectedError, flags := range map[string][]string{
		"unknown authority": tlsFlags[2:],
		"not other.test":    append([]string{"--cluster-server-name", "other.test"}, tlsFlags...),
	} {
		result := harness.Run(t, append([]string{"status", "--cluster", seed}, flags...)...)
		require.NotZero(t, result.ExitCode)
		require.Contains(t, result.Stderr, expectedError)
	}

	proxy, admin := startProxyWithAdmin(t, seed, "--cluster-ca", files.CA, "--cluster-cert", presented.Certificate, "--cluster-key", presented.Key)
	proxy.WaitForLog(`"level":"warn"`)
	admin.WaitForStatus("/readyz", http.StatusServiceUnavailable)
	copyTLSFiles(t, files, presented)
	admin.WaitForStatus("/readyz", http.StatusOK)
	conn := proxy.Dial()
	conn.MustDo("MSET", "a", "1", "b", "2", "c", "3")
	require.Equal(t, "[1 2 3]", conn.MustDo("MGET", "a", "b", "c").String())

	// Newer servers can log a connection in as the user that its certificate names.
	cluster.MustDoOnAllNodes(makeSetUserCommand("localhost", allPermissions)...)
	if cluster.Version().Major >= 8 {
		cluster.MustDoOnAllNodes("CONFIG", "SET", "tls-auth-clients-user", "CN")
	}
	anonymous := harness.StartProxy(t, harness.ProxyOptions{Cluster: seed, Flags: tlsFlags}).Dial()
	require.Equal(t, "default", anonymous.MustDo("ACL", "WHOAMI").Text)
}

func TestNodeCertificateIsVerifiedAgainstAnnouncedHostname(t *testing.T) {
	t.Parallel()
	files := harness.NewTLSFiles(t)
	cluster := newStableCluster(t, localcluster.Options{Primaries: 1, TLS: files, Args: []string{"--cluster-announce-hostname", "localhost"}})
	flags := []string{"--cluster-tls", "--cluster-ca", files.CA}
	cluster.StartProxy(flags...).Dial().MustDo("SET", "k", "v")

	// The proxy still dials the node's IP address, and uses the hostname only to verify the certificate.
	cluster.MustDoOnAllNodes("CONFIG", "SET", "cluster-announce-hostname", "other.test")
	conn := cluster.StartProxy(append(flags, "--wait-timeout", "300ms")...).Dial()
	harness.WaitUntil(t, "certificate verification to fail", func() bool {
		reply, err := conn.TryDo("AUTH", "default", "any")
		require.NoError(t, err)
		require.True(t, reply.IsError())
		return containsAll(reply.Text, "certificate", "other.test")
	})
}

func TestUnixSocketsAndIPv6(t *testing.T) {
	t.Parallel()
	directory, err := os.MkdirTemp("", "socket") // t.TempDir is too long for a socket path
	require.NoError(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(directory) })
	path := filepath.Join(directory, "s")
	cluster := newStableCluster(t, localcluster.Options{Host: "::1"})
	proxy := cluster.StartProxy("--listen", "unix:"+path, "--listen", "[::1]:0")
	harness.Dial(t, "unix:"+path).MustDo("MSET", "a", "1", "b", "2", "c", "3")
	conn := harness.Dial(t, proxy.Listeners()[2])
	require.Equal(t, "[1 2 3]", conn.MustDo("MGET", "a", "b", "c").String())
	require.Contains(t, conn.MustDo("CLIENT", "INFO").Text, "addr=[::1]:")

	move, err := cluster.BeginSlotMigration(t.Context(), harness.SlotOf("a"), cluster.OtherPrimary("a"))
	require.NoError(t, err)
	require.NoError(t, move.MigrateKeys(t.Context(), "a"))
	require.Equal(t, "1", conn.MustDo("GET", "a").Text, "after a redirect to an IPv6 address")

	proxy.Restart() // must replace the socket file that the killed process left
	harness.Dial(t, "unix:"+path).MustDo("PING")
	proxy.Stop()
	require.NoFileExists(t, path)
}
