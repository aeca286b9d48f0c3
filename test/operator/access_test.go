package operator

import (
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/test/harness"
)

const allPermissions = "~* &* +@all"

func TestClientsAuthenticateWithOwnCredentials(t *testing.T) {
	t.Parallel()
	cluster := newStableCluster(t, localcluster.Options{Password: controlPassword})
	cluster.MustDoOnAllNodes(makeSetUserCommand("alice", allPermissions)...)
	proxy, admin := startProxyWithAdmin(t, "redis://:"+controlPassword+"@"+cluster.Addresses()[0], "--log-level", "debug")
	admin.WaitForStatus("/readyz", http.StatusOK)

	conn := proxy.Dial()
	for _, command := range []string{"GET k", "PING", "INFO", "DBSIZE", "MULTI", "HELLO 3", "CLIENT LIST", "SUBSCRIBE c", "SCRIPT LOAD return", "MSET a 1 b 2"} {
		requireError(t, conn.Do(strings.Fields(command)...), "NOAUTH")
	}
	requireError(t, conn.Do("AUTH", secretPrefix+"wrong"), "WRONGPASS")
	requireError(t, conn.Do("HELLO", "3", "AUTH", "alice", secretPrefix+"wrong"), "WRONGPASS")
	requireError(t, conn.Do("GET", "k"), "NOAUTH")

	replies := conn.Pipeline([]string{"AUTH", "alice", alicePassword}, []string{"ACL", "WHOAMI"}, []string{"AUTH", controlPassword}, []string{"ACL", "WHOAMI"})
	require.Equal(t, []string{"OK", "alice", "OK", "default"}, harness.FormatReplies(replies))
	requireError(t, proxy.Dial().Do("GET", "k"), "NOAUTH")
	require.Equal(t, harness.Map, conn.MustDo("HELLO", "3", "AUTH", "alice", alicePassword).Kind)
	requireError(t, conn.Do("AUTH", "default", "wrong"), "WRONGPASS")
	require.Equal(t, "alice", conn.MustDo("ACL", "WHOAMI").Text)
	admin.WaitForMetric("slotwise_auth_failures_total", 3)

	_, metrics := admin.Get("/metrics")
	exposedText := metrics + conn.MustDo("INFO", "everything").Text + conn.MustDo("CLIENT", "LIST").Text
	conn.MustDo("RESET")
	requireError(t, conn.Do("GET", "k"), "NOAUTH")
	proxy.Stop()
	require.NotContains(t, exposedText+proxy.Logs(), secretPrefix)
}

// Newer servers do not reply to a failed AUTH that is pipelined after another command.
func TestConcurrentLoginsGetIndependentResults(t *testing.T) {
	t.Parallel()
	cluster := newStableCluster(t, localcluster.Options{})
	cluster.MustDoOnAllNodes(makeSetUserCommand("alice", allPermissions)...)
	proxy := cluster.StartProxy("--workers", "1")
	conns := make([]*harness.Conn, 60)
	for i := range conns {
		conns[i] = proxy.Dial()
		conns[i].MustDo("PING")
	}
	passwords := []string{alicePassword, "wrong", "wrong"}
	for range 5 {
		for i, conn := range conns {
			conn.Send("AUTH", "alice", passwords[i%3])
		}
		for i, conn := range conns {
			if reply := conn.Read(); i%3 == 0 {
				require.Equal(t, "OK", reply.Text)
			} else {
				requireError(t, reply, "WRONGPASS")
			}
		}
	}
}

func TestRequirepassOnNodesRejectsNewAnonymousClients(t *testing.T) {
	t.Parallel()
	cluster := newStableCluster(t, localcluster.Options{Primaries: 1})
	proxy := cluster.StartProxy("--workers", "1")
	existingConn := proxy.Dial()
	existingConn.MustDo("HELLO", "3", "SETNAME", "auth")
	existingConn.MustDo("SET", "k", "v")
	require.Equal(t, "v", proxy.Dial().MustDo("GET", "k").Text)

	cluster.MustDoOnAllNodes("CONFIG", "SET", "requirepass", controlPassword)
	newConn := proxy.Dial()
	requireError(t, newConn.Do("GET", "k"), "NOAUTH")
	requireError(t, newConn.Do("PING"), "NOAUTH")
	newConn.MustDo("AUTH", controlPassword)
	require.Equal(t, "v", newConn.MustDo("GET", "k").Text)
}

func TestACLChangesApplyToConnectedClients(t *testing.T) {
	t.Parallel()
	for _, location := range []string{"on the nodes", "through the proxy"} {
		t.Run(location, func(t *testing.T) {
			t.Parallel()
			cluster := harness.AcquireSharedCluster(t)
			proxy, admin := startProxyWithAdmin(t, cluster.Seeds(), "--workers", "2")
			runACLCommand := cluster.MustDoOnAllNodes
			if location == "through the proxy" {
				runACLCommand = func(command ...string) { proxy.Dial().MustDo(command...) }
			}
			runACLCommand(makeSetUserCommand("alice", allPermissions)...)
			plain, pingOnly, blocked, subscribed := dialAsUser(t, proxy, "alice"), dialAsUser(t, proxy, "alice"), dialAsUser(t, proxy, "alice"), dialAsUser(t, proxy, "alice")
			plain.MustDo("SET", "k", "v")
			pingOnly.MustDo("PING")
			pingOnly.MustDo("ROLE")
			subscribed.MustDo("SUBSCRIBE", "news")
			blocked.Send("BLPOP", "jobs", "0")
			waitForBlockedClient(t, cluster, "jobs")

			runACLCommand("ACL", "SETUSER", "alice", "-set", "-role")
			requireError(t, plain.Do("SET", "k", "w"), "NOPERM")
			harness.WaitUntil(t, "ROLE to be denied", func() bool { return pingOnly.Do("ROLE").IsError() })

			runACLCommand("ACL", "SETUSER", "alice", "resetpass", ">changed")
			requireError(t, proxy.Dial().Do("AUTH", "alice", alicePassword), "WRONGPASS")
			reauthenticated := proxy.Dial()
			reauthenticated.MustDo("AUTH", "alice", "changed")
			require.Equal(t, "v", reauthenticated.MustDo("GET", "k").Text)

			runACLCommand("ACL", "DELUSER", "alice")
			requireError(t, proxy.Dial().Do("AUTH", "alice", "changed"), "WRONGPASS")
			for _, conn := range []*harness.Conn{plain, reauthenticated} {
				harness.WaitUntil(t, "the client to be closed", func() bool {
					reply, err := conn.TryDo("GET", "k")
					require.True(t, err != nil || reply.IsError(), "a deleted user read %s", reply)
					return err != nil
				})
			}
			harness.WaitUntil(t, "a client that only pings to be closed", func() bool {
				_, err := pingOnly.TryDo("PING")
				return err != nil
			})
			requireOnlyErrorsUntilClosed(t, subscribed)
			if reply, err := blocked.TryRead(); err == nil {
				require.True(t, reply.IsError(), reply)
			}
			admin.WaitForMetric("slotwise_clients_blocked", 0)
		})
	}
}

// waitForBlockedClient waits until the node that owns key has one blocked client.
func waitForBlockedClient(t *testing.T, cluster *harness.Cluster, key string) {
	t.Helper()
	node := cluster.PrimaryOf(key)
	harness.WaitUntil(t, "a client to block", func() bool {
		info, err := node.Info(t.Context(), "clients")
		return err == nil && info["blocked_clients"] == "1"
	})
}

func TestLocallyHandledCommandsEnforceACL(t *testing.T) {
	t.Parallel()
	cluster := harness.AcquireSharedCluster(t)
	cluster.MustDoOnAllNodes(makeSetUserCommand("alice", "~* +get")...)
	cluster.MustDoOnAllNodes(makeSetUserCommand("bob", "~* +get +multi +exec +discard")...)
	proxy := cluster.StartProxy()
	defaultUser := proxy.Dial()
	defaultUser.MustDo("SET", "k", "v")
	sha := defaultUser.MustDo("SCRIPT", "LOAD", "return 1").Text
	alice, bob := dialAsUser(t, proxy, "alice"), dialAsUser(t, proxy, "bob")

	for command := range strings.SplitSeq("PING,ECHO x,SELECT 0,ROLE,TIME,INFO,INFO clients,INFO server,INFO slotwise,COMMAND COUNT,"+
		"CLIENT ID,CLIENT GETNAME,CLIENT SETNAME x,CLIENT INFO,CLIENT LIST,CLIENT KILL ID 1,CLIENT UNBLOCK 1,CLIENT REPLY OFF,"+
		"MULTI,WATCH k,WAIT 0 0,DBSIZE,KEYS *,SCAN 0,RANDOMKEY,FLUSHALL,FLUSHDB,MGET a b,MSET a 1 b 2,DEL k b,BLPOP q 0,"+
		"SUBSCRIBE c,PSUBSCRIBE *,SSUBSCRIBE c,PUBLISH c m,PUBSUB CHANNELS,PUBSUB SHARDCHANNELS,"+
		"EVALSHA "+sha+" 0,SCRIPT LOAD return,SCRIPT EXISTS "+sha+",SCRIPT FLUSH,SCRIPT KILL,"+
		"FUNCTION LIST,FUNCTION DUMP,FUNCTION STATS,FUNCTION FLUSH,FUNCTION DELETE x,FUNCTION LOAD x,FUNCTION KILL,"+
		"CONFIG GET databases,CONFIG GET maxmemory,CONFIG SET maxmemory 1,CONFIG RESETSTAT,ACL LIST,ACL LOG,ACL SETUSER alice +@all,ACL DELUSER bob,"+
		"SLOWLOG GET,SLOWLOG LEN,LASTSAVE,BGSAVE", ",") {
		assert.Contains(t, alice.Do(strings.Fields(command)...).String(), "(error) NOPERM", command)
	}
	for _, command := range []string{"PING", "CLIENT LIST", "CLIENT ID", "INFO", "DBSIZE", "FLUSHALL", "SCRIPT FLUSH", "ROLE"} {
		replies := bob.Pipeline([]string{"MULTI"}, strings.Fields(command), []string{"EXEC"})
		assert.Contains(t, replies[2].String(), "(error) ", "%s inside MULTI", command)
	}
	require.Equal(t, "v", alice.MustDo("GET", "k").Text)
	require.Equal(t, "[1]", defaultUser.MustDo("SCRIPT", "EXISTS", sha).String())
}

func TestKeyPatternsCoverSplitWritesAndReloadedScripts(t *testing.T) {
	t.Parallel()
	cluster := harness.AcquireSharedCluster(t)
	cluster.MustDoOnAllNodes(makeSetUserCommand("alice", "~mine:* +@read +@write +@scripting")...)
	proxy := cluster.StartProxy()
	defaultUser, alice := proxy.Dial(), dialAsUser(t, proxy, "alice")
	alice.MustDo("MSET", "mine:a", "1", "mine:b", "1")
	for _, command := range []string{"MSET mine:a 2 theirs 2", "DEL mine:a theirs", "UNLINK theirs mine:b", "MGET mine:a theirs"} {
		requireError(t, alice.Do(strings.Fields(command)...), "NOPERM")
	}
	require.Equal(t, "[1 1 (nil)]", defaultUser.MustDo("MGET", "mine:a", "mine:b", "theirs").String())

	sha := defaultUser.MustDo("SCRIPT", "LOAD", "return redis.call('SET', ARGV[1], 'x')").Text
	cluster.MustDoOnAllNodes("SCRIPT", "FLUSH")
	require.True(t, alice.Do("EVALSHA", sha, "1", "mine:{t}", "theirs:{t}").IsError())
	require.True(t, defaultUser.MustDo("GET", "theirs:{t}").Nil)
	cluster.MustDoOnAllNodes("SCRIPT", "FLUSH")
	alice.MustDo("EVALSHA", sha, "1", "mine:{t}", "mine:{t}")
}

func TestControlUserNeedsOnlyDocumentedPermissions(t *testing.T) {
	t.Parallel()
	_, rest, _ := strings.Cut(readFile(t, repositoryRoot+"/docs/security.md"), "ACL SETUSER slotwise on >PASSWORD ")
	rules, _, found := strings.Cut(rest, "\n")
	require.True(t, found)
	cluster := newStableCluster(t, localcluster.Options{Password: secretPrefix + "root"})
	cluster.MustDoOnAllNodes(makeSetUserCommand("control", rules)...)
	cluster.MustDoOnAllNodes(makeSetUserCommand("alice", allPermissions)...)
	seed := "redis://control:" + controlPassword + "@" + cluster.Addresses()[0]
	library := writeTempFile(t, "library.lua", "#!lua name=greeter\nredis.register_function('greet', function() return 'hi' end)\n")
	proxy, admin := startProxyWithAdmin(t, seed, "--scripts", strings.TrimSuffix(library, "library.lua"))
	admin.WaitForStatus("/readyz", http.StatusOK)
	for shard := range cluster.Shards() {
		require.Equal(t, "hi", dialAsUser(t, proxy, "alice").MustDo("FCALL", "greet", "1", cluster.KeyOnShard(shard, "k")).Text)
	}
	require.Zero(t, harness.Run(t, "status", "--cluster", seed).ExitCode)
	for _, node := range cluster.Nodes() {
		require.Empty(t, node.Client().ACLLog(t.Context(), 10).Val())
	}
}

func TestClientsUseControlCredentialsOnlyWithLendCredentials(t *testing.T) {
	t.Parallel()
	cluster := harness.AcquireSharedCluster(t)
	cluster.MustDoOnAllNodes(makeSetUserCommand("control", allPermissions)...)
	cluster.MustDoOnAllNodes(makeSetUserCommand("alice", allPermissions)...)
	seed := "redis://control:" + controlPassword + "@" + cluster.Addresses()[0]
	startProxy := func(flags ...string) *harness.Proxy {
		return harness.StartProxy(t, harness.ProxyOptions{Cluster: seed, Flags: flags})
	}
	require.Equal(t, "default", startProxy().Dial().MustDo("ACL", "WHOAMI").Text)

	sharedCredentials := startProxy("--lend-credentials")
	require.Equal(t, "control", sharedCredentials.Dial().MustDo("ACL", "WHOAMI").Text)
	require.Equal(t, "alice", dialAsUser(t, sharedCredentials, "alice").MustDo("ACL", "WHOAMI").Text)

	// The admin address is in use, so this proxy could not serve even if the validation were missing.
	rejected := harness.Run(t, "serve", "--cluster", seed, "--lend-credentials", "--listen", ":0", "--admin", sharedCredentials.Address)
	require.Equal(t, 2, rejected.ExitCode)
	require.Contains(t, rejected.Stderr, "client-password-file")
	require.NotContains(t, rejected.Stderr, secretPrefix)
}

func TestPasswordFilesAreReloaded(t *testing.T) {
	t.Parallel()
	cluster := harness.AcquireSharedCluster(t)
	cluster.MustDoOnAllNodes(makeSetUserCommand("control", allPermissions)...)
	controlFile := writeTempFile(t, "control", "\ufeff"+controlPassword+"\r\n")
	clientFile := writeTempFile(t, "client", secretPrefix+"first\n")
	proxy, admin := startProxyWithAdmin(t, cluster.Seeds(), "--log-level", "debug", "--cluster-user", "control",
		"--cluster-password-file", controlFile, "--lend-credentials", "--client-password-file", clientFile)
	conn := proxy.Dial()
	requireError(t, conn.Do("GET", "k"), "NOAUTH")
	requireError(t, conn.Do("AUTH", controlPassword), "WRONGPASS")
	conn.MustDo("AUTH", secretPrefix+"first")
	require.Equal(t, "control", conn.MustDo("ACL", "WHOAMI").Text)

	writeFileAtomically(t, clientFile, secretPrefix+"second\n")
	harness.WaitUntil(t, "the new client password", func() bool { return !conn.Do("AUTH", secretPrefix+"second").IsError() })
	requireError(t, proxy.Dial().Do("AUTH", secretPrefix+"first"), "WRONGPASS")

	cluster.MustDoOnAllNodes("ACL", "SETUSER", "control", "resetpass", ">"+secretPrefix+"rotated")
	cluster.MustDoOnAllNodes("CLIENT", "KILL", "USER", "control")
	reason := admin.WaitForStatus("/readyz", http.StatusServiceUnavailable)
	writeFileAtomically(t, controlFile, secretPrefix+"rotated\n")
	admin.WaitForStatus("/readyz", http.StatusOK)
	conn.MustDo("SET", "k", "v")
	require.NotContains(t, reason+proxy.Logs(), secretPrefix)
}

func TestPasswordInNodeErrorIsRedacted(t *testing.T) {
	t.Parallel()
	cluster := newStableCluster(t, localcluster.Options{Primaries: 1, Password: controlPassword, Args: []string{"--rename-command", "HELLO", "GREET"}})
	proxy := cluster.StartProxy("--cluster-password", controlPassword, "--lend-credentials", "--wait-timeout", "300ms")
	conn := proxy.Dial()
	harness.WaitUntil(t, "the error to quote the node", func() bool {
		reply := conn.Do("GET", "k")
		require.NotContains(t, reply.Text, secretPrefix)
		return strings.Contains(reply.Text, "node "+cluster.Seeds()+": ")
	})
	require.NotContains(t, proxy.Logs(), secretPrefix)
}

func TestHTTPRequestClosesConnectionWithoutRunningCommands(t *testing.T) {
	t.Parallel()
	proxy := harness.AcquireSharedCluster(t).StartProxy()
	defaultUser := proxy.Dial()
	defaultUser.MustDo("SET", "/{HTTP/1.1}", "v")
	for _, header := range []string{
		"POST / HTTP/1.1\r\nHost: localhost\r\n", "GET / HTTP/1.1\r\nhost:localhost\r\n", "DELETE / HTTP/1.0\r\n",
		"COPY /{HTTP/1.1} HTTP/1.1\r\nHost: localhost\r\n", "OPTIONS * HTTP/1.1\r\n", "PRI * HTTP/2.0\r\n",
	} {
		conn := proxy.Dial()
		conn.Write(header + "\r\nSET planted 1\r\n")
		conn.RequireClosed()
	}
	require.EqualValues(t, 1, defaultUser.MustDo("DBSIZE").Int)
	defaultUser.MustDo("SET", "/protocol", "HTTP/1.1")
	proxy.WaitForLog("HTTP request")
}
