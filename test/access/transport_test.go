package access

import (
	"crypto/tls"
	"crypto/x509"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/test/harness"
)

func TestTLSHandshakeHasTheLimitsOfAClient(t *testing.T) {
	t.Parallel()
	files := harness.NewTLSFiles(t)
	authority, err := os.ReadFile(files.CA)
	require.NoError(t, err)
	config := &tls.Config{RootCAs: x509.NewCertPool()}
	require.True(t, config.RootCAs.AppendCertsFromPEM(authority))
	// QUIT needs no cluster.
	quitOverTLS := func(t *testing.T, address string) string {
		socket, err := (&tls.Dialer{Config: config}).DialContext(t.Context(), "tcp", address)
		if err != nil {
			return err.Error()
		}
		reply, _ := harness.NewConn(t, socket).TryDo("QUIT")
		return reply.Text
	}
	for _, driver := range []string{"auto", "portable"} {
		t.Run(driver, func(t *testing.T) {
			startProxy := func(flags ...string) *harness.Proxy {
				flags = append(flags, "--driver", driver, "--tls-cert", files.Certificate, "--tls-key", files.Key)
				return harness.StartProxy(t, harness.ProxyOptions{Cluster: harness.ReserveAddress(t), Flags: flags})
			}
			proxy := startProxy("--auth-timeout", "200ms")
			idle, slow := proxy.Dial(), proxy.Dial()
			slow.Write("\x16\x03\x01") // the start of a record header
			for _, conn := range []*harness.Conn{idle, slow} {
				conn.Timeout = 5 * time.Second // half of the longest handshake
				conn.RequireClosed()
			}

			proxy = startProxy("--max-clients", "2")
			idle, slow = proxy.Dial(), proxy.Dial()
			slow.Write("\x16")
			harness.WaitUntil(t, "a client to be rejected", func() bool { return quitOverTLS(t, proxy.Address) == "ERR max number of clients reached" })
			idle.Close()
			harness.WaitUntil(t, "a client to be accepted", func() bool { return quitOverTLS(t, proxy.Address) == "OK" })
		})
	}
}

func TestUnixSocketHasTheConfiguredMode(t *testing.T) {
	t.Parallel()
	directory, err := os.MkdirTemp("", "socket") // t.TempDir is too long for a socket path
	require.NoError(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(directory) })
	for text, expected := range map[string]fs.FileMode{"600": 0o600, "0666": 0o666} {
		path := filepath.Join(directory, text)
		harness.StartProxy(t, harness.ProxyOptions{Cluster: harness.ReserveAddress(t), Flags: []string{"--listen", "unix:" + path, "--unix-socket-mode", text}})
		info, err := os.Stat(path)
		require.NoError(t, err)
		require.Equal(t, expected, info.Mode().Perm())
		harness.Dial(t, "unix:"+path).MustDo("QUIT")
	}
}

func TestCommandsEscapeControlCharacters(t *testing.T) {
	t.Parallel()
	const text = "a\x1b[2J\u009b\r\nforged"
	cluster, directory := harness.AcquireSharedCluster(t), t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(directory, text+".lua"), []byte("return redis.call('KEYS', '*')"), 0o600))
	const rule = "{a\x1b\u009b}:*"
	for _, arguments := range [][]string{
		{"check", directory},
		{"check", "--json", directory},
		{"check", text},
		{"slot", text + ":1", text + ":2"},
		{"serve", "--config", text},
		{"serve", "--" + text},
		{"serve", "--cluster", cluster.Seeds(), "--listen", harness.ReserveAddress(t), "--scripts", text},
		{"status", "--cluster", cluster.Seeds(), "--cluster-password-file", text},
		{"migrate", "--cluster", cluster.Seeds(), "--source", harness.ReserveAddress(t), "--source-password-file", text},
		{"rules", "add", "--cluster", cluster.Seeds(), rule},
	} {
		result := harness.Run(t, arguments...)
		output := result.Stdout + result.Stderr
		require.Regexp(t, `a\\(u001b|x1b)`, output, arguments)
		require.False(t, strings.ContainsAny(output, "\x1b\u009b\r"), "%q", output)
		require.NotContains(t, output, "\nforged")
	}
}

func TestInvalidSettingExitsWithStatus2(t *testing.T) {
	t.Parallel()
	path := filepath.Join(t.TempDir(), "c.yaml")
	require.NoError(t, os.WriteFile(path, []byte("workers: 1\nnamespace:\u00a0shop\n"), 0o600))
	for expected, flags := range map[string][]string{
		"--namespace: is given more than once":           {"--namespace", "a", "--namespace", "b"},
		"c.yaml:2: the line has U+00A0 (no-break space)": {"--config", path},
		"--client-password: is empty":                    {"--lend-credentials", "--client-password", ""},
	} {
		result := harness.Run(t, append([]string{"serve", "--cluster", harness.ReserveAddress(t), "--listen", harness.ReserveAddress(t)}, flags...)...)
		require.Equal(t, 2, result.ExitCode)
		require.Contains(t, result.Stderr, expected)
	}
}
