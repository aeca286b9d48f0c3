// Package operator holds black-box tests of the features that an operator relies on: access control, TLS, limits,
// memory, probes, logs, shutdown and the deployment files.
package operator

import (
	"flag"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/test/harness"
)

const (
	// repositoryRoot is relative to this package's directory.
	repositoryRoot = "../.."
	// Every password starts with secretPrefix, so that a leak of any is easy to find.
	secretPrefix    = "s3cret-"
	controlPassword = secretPrefix + "control"
	alicePassword   = secretPrefix + "alice"
)

func TestMain(m *testing.M) {
	// These tests are mostly idle, so they run with high parallelism. The command line can override this.
	if err := flag.Set("test.parallel", "6"); err != nil {
		panic(err)
	}
	harness.Main(m)
}

// newStableCluster starts a cluster whose node timeout is too long for a loaded machine to cause a failover.
func newStableCluster(t *testing.T, options localcluster.Options) *harness.Cluster {
	t.Helper()
	options.NodeTimeout = time.Minute
	return harness.NewCluster(t, options)
}

// makeSetUserCommand returns an ACL SETUSER that resets the user to rules and the password secretPrefix+name.
func makeSetUserCommand(name, rules string) []string {
	return append([]string{"ACL", "SETUSER", name, "reset", "on", ">" + secretPrefix + name}, strings.Fields(rules)...)
}

// dialAsUser connects to proxy and authenticates as a user that makeSetUserCommand created.
func dialAsUser(t *testing.T, proxy *harness.Proxy, name string) *harness.Conn {
	t.Helper()
	conn := proxy.Dial()
	conn.MustDo("AUTH", name, secretPrefix+name)
	return conn
}

// startProxyWithAdmin starts a proxy with --admin, and returns it with a client of the admin endpoints.
func startProxyWithAdmin(t *testing.T, seeds string, flags ...string) (*harness.Proxy, *harness.Admin) {
	t.Helper()
	admin := harness.NewAdmin(t)
	return harness.StartProxy(t, harness.ProxyOptions{Cluster: seeds, Flags: slices.Concat(flags, []string{"--admin", admin.Address})}), admin
}

// requireError requires that reply is an error that contains text.
func requireError(t *testing.T, reply harness.Reply, text string) {
	t.Helper()
	require.True(t, reply.IsError(), "expected an error with %q, got %.200s", text, reply)
	require.Contains(t, reply.Text, text)
}

// requireOnlyErrorsUntilClosed requires that the peer closes conn, and sends only error replies before that.
func requireOnlyErrorsUntilClosed(t *testing.T, conn *harness.Conn) {
	t.Helper()
	for {
		reply, err := conn.TryRead()
		if err != nil {
			require.NotErrorIs(t, err, os.ErrDeadlineExceeded, "the connection stayed open")
			return
		}
		require.True(t, reply.IsError(), "got %.200s", reply)
	}
}

// writeFileAtomically replaces the file at path with content by a rename, and returns path.
func writeFileAtomically(t *testing.T, path, content string) string {
	t.Helper()
	require.NoError(t, os.WriteFile(path+".new", []byte(content), 0o600))
	require.NoError(t, os.Rename(path+".new", path))
	return path
}

func writeTempFile(t *testing.T, name, content string) string {
	t.Helper()
	return writeFileAtomically(t, filepath.Join(t.TempDir(), name), content)
}

func readFile(t *testing.T, path string) string {
	t.Helper()
	content, err := os.ReadFile(path)
	require.NoError(t, err)
	return string(content)
}
