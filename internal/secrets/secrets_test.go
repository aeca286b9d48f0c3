package secrets

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"net"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/slotwise/slotwise/config"
)

func writeFile(t *testing.T, path, content string) {
	t.Helper()
	require.NoError(t, os.WriteFile(path, []byte(content), 0o600))
}

func pollTwice(w *Watcher) {
	w.pollFiles()
	w.pollFiles()
}

func TestPasswordFileEncodingsAndLineEndings(t *testing.T) {
	t.Chdir(t.TempDir())
	for content, expected := range map[string]string{
		"pw": "pw", "pw\n \t\n": "pw", "pw\n\n": "pw", "\ufeffpw\r\n": "pw", "\xff\xfep\x00w\x00\r\x00\n\x00": "pw", "p\xff w \r\n": "p\xff w ",
	} {
		writeFile(t, "password", content)
		password, err := NewWatcher(zap.NewNop()).Password("", "password")
		require.NoError(t, err)
		require.Equal(t, expected, password())
	}
	for content, expected := range map[string]string{"\r\n": "empty", "\t \r\n": "empty", "a\nb": "more than one line", strings.Repeat("a", 5<<20): "larger"} {
		writeFile(t, "password", content)
		_, err := NewWatcher(zap.NewNop()).Password("", "password")
		require.ErrorContains(t, err, expected)
	}
}

func TestPasswordRotation(t *testing.T) {
	t.Chdir(t.TempDir())
	writeFile(t, "v1", "first")
	require.NoError(t, os.Symlink("v1", "password"))
	core, logs := observer.New(zap.WarnLevel)
	w := NewWatcher(zap.New(core))
	password, err := w.Password("", "password")
	require.NoError(t, err)

	writeFile(t, "v1", "")
	pollTwice(w)
	pollTwice(w)
	require.NoError(t, os.Remove("v1"))
	pollTwice(w)
	require.Equal(t, 2, logs.Len(), "one warning for each fault")
	writeFile(t, "v1", "sec")
	w.pollFiles()
	require.Equal(t, "first", password())
	writeFile(t, "v1", "second")
	pollTwice(w)
	require.Equal(t, "second", password())

	writeFile(t, "v2", "third")
	require.NoError(t, os.Symlink("v2", "next"))
	require.NoError(t, os.Rename("next", "password"))
	go w.Run(t.Context())
	require.Eventually(t, func() bool { return password() == "third" }, 30*time.Second, 10*time.Millisecond)
}

// generateCertificate returns a self-signed certificate for "node" and its key, with a BOM and CRLF line endings.
func generateCertificate(t *testing.T) (cert, key string) {
	t.Helper()
	public, private, err := ed25519.GenerateKey(rand.Reader)
	require.NoError(t, err)
	template := &x509.Certificate{DNSNames: []string{"node"}, NotAfter: time.Now().Add(time.Hour)}
	certBytes, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	require.NoError(t, err)
	keyBytes, err := x509.MarshalPKCS8PrivateKey(private)
	require.NoError(t, err)
	encode := func(kind string, bytes []byte) string {
		return "\ufeff" + strings.ReplaceAll(string(pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: bytes})), "\n", "\r\n")
	}
	return encode("CERTIFICATE", certBytes), encode("PRIVATE KEY", keyBytes)
}

func runHandshake(t *testing.T, server, client *tls.Config) error {
	t.Helper()
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer func() { _ = listener.Close() }()
	accepted := make(chan error, 1)
	go func() {
		conn, err := listener.Accept()
		if err == nil {
			err = tls.Server(conn, server).HandshakeContext(t.Context())
			_ = conn.Close()
		}
		accepted <- err
	}()
	conn, err := (&tls.Dialer{Config: client}).DialContext(t.Context(), "tcp", listener.Addr().String())
	if err == nil {
		defer func() { _ = conn.Close() }()
	}
	return errors.Join(err, <-accepted)
}

func TestMutualTLSAndRotation(t *testing.T) {
	t.Chdir(t.TempDir())
	cert, key := generateCertificate(t)
	writeFile(t, "cert", cert)
	writeFile(t, "key", key)
	writeFile(t, "ca", cert)
	w := NewWatcher(zap.NewNop())
	server, err := w.ListenerTLS(&config.Clients{Cert: "cert", Key: "key", CA: "ca"})
	require.NoError(t, err)
	newClientConfig := func(settings config.Cluster) func(string) *tls.Config {
		settings.TLS = true
		client, err := w.ClusterTLS(&settings)
		require.NoError(t, err)
		return client
	}
	client := newClientConfig(config.Cluster{Cert: "cert", Key: "key", CA: "ca"})
	require.NoError(t, runHandshake(t, server, client("node")))
	require.ErrorContains(t, runHandshake(t, server, client("other")), "not other")
	require.NoError(t, runHandshake(t, server, newClientConfig(config.Cluster{Cert: "cert", Key: "key", CA: "ca", ServerName: "node"})("other")))
	require.ErrorContains(t, runHandshake(t, server, newClientConfig(config.Cluster{CA: "ca"})("node")), "didn't provide a certificate")
	require.Error(t, runHandshake(t, server, newClientConfig(config.Cluster{Cert: "cert", Key: "key"})("node")), "the system does not trust it")

	old := client("node")
	newCert, newKey := generateCertificate(t)
	writeFile(t, "cert", newCert)
	writeFile(t, "ca", newCert+cert[len("\ufeff"):100])
	pollTwice(w)
	require.NoError(t, runHandshake(t, server, old), "a partial rotation changes nothing")
	writeFile(t, "key", newKey)
	writeFile(t, "ca", newCert)
	pollTwice(w)
	require.NoError(t, runHandshake(t, server, client("node")))
	require.Error(t, runHandshake(t, server, old))
}
