package cutover

import (
	"encoding/json"
	"net"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	protocol "github.com/slotwise/slotwise/internal/migrate/cutover"
	"github.com/slotwise/slotwise/internal/migrate/summary"
	"github.com/slotwise/slotwise/test/harness"
)

var refusalPattern = regexp.MustCompile(`refused because of ([a-z, -]+)`)

// runGatedMigrate runs migrate with no cause allowed, except in flags. It requires a refusal for exactly the comma-separated
// expectedCauses, or success if that is empty, and returns the output.
func (m *migration) runGatedMigrate(expectedCauses string, flags ...string) string {
	m.t.Helper()
	result := harness.Run(m.t, slices.Concat([]string{"migrate", "--max-pause=5s", "--cluster", m.cluster.Seeds()}, m.flags, flags)...)
	output := result.Stdout + result.Stderr
	if expectedCauses == "" {
		require.Zero(m.t, result.ExitCode, output)
		return output
	}
	require.Equal(m.t, 1, result.ExitCode, output)
	match := refusalPattern.FindStringSubmatch(result.Stderr)
	require.NotNil(m.t, match, output)
	require.ElementsMatch(m.t, strings.Split(expectedCauses, ","), strings.Split(match[1], ", "), output)
	return output
}

func TestGateRefusesClientsThatBypassTheProxies(t *testing.T) {
	t.Parallel()
	m := newPooledMigration(t, 1)
	result := harness.Run(t, "migrate", "--cluster", m.cluster.Seeds(), m.flags[0], "--allow=everything")
	require.Equal(t, 2, result.ExitCode)
	require.Contains(t, result.Stderr, "direct-clients")

	direct, subscriber := m.dialSource(), m.dialSource()
	direct.MustDo("INCR", "orders")
	subscriber.MustDo("SUBSCRIBE", "news")
	for _, command := range []string{"INFO", "LLEN jobs", "SLOWLOG GET"} { // monitoring agents
		harness.RunCommand(m.dialSource(), command)
	}
	host, port, _ := net.SplitHostPort(m.source.Address())
	sentinel := dialSentinel(t, startSentinel(t, host, port))
	harness.WaitUntil(t, "the Sentinel to connect", func() bool {
		return strings.Contains(m.source.Client().ClientList(t.Context()).Val(), "name=sentinel-")
	})

	require.Contains(t, m.runGatedMigrate("no-proxy,direct-clients,sentinel", "--dry-run"), "Override: --allow no-proxy")
	require.Contains(t, m.runGatedMigrate("", "--once"), "Warning: a cutover would be refused because of no-proxy")

	client := m.startProxy().Dial()
	client.MustDo("INCR", "orders")
	output := m.runGatedMigrate("direct-clients", "--cutover", "--allow=sentinel")
	require.Equal(t, 2, strings.Count(output, " s ago"), output)
	require.Contains(t, output, direct.Socket.LocalAddr().String())
	require.Contains(t, output, subscriber.Socket.LocalAddr().String())
	require.EqualValues(t, 3, direct.MustDo("INCR", "orders").Int, "the source is not fenced")

	sentinel.MustDo("SENTINEL", "REMOVE", masterName)
	for _, conn := range []*harness.Conn{direct, subscriber} {
		client.MustDo("CLIENT", "KILL", "ADDR", conn.Socket.LocalAddr().String())
	}
	// Both loops connect for each command, and only the first bypasses the proxy.
	for _, address := range []string{m.source.Address(), client.Socket.RemoteAddr().String()} {
		harness.WaitUntil(t, "a run whose MONITOR has shown the loop", func() bool {
			migrate := harness.Start(t, nil, "migrate", "--dry-run", "--cluster", m.cluster.Seeds(), m.flags[0])
			harness.WaitUntil(t, "migrate to exit", func() bool {
				conn := harness.Dial(t, address)
				defer conn.Socket.Close()
				conn.MustDo("INCR", "visits")
				return migrate.Exited()
			})
			if exitCode := migrate.Wait(); address != m.source.Address() {
				require.Zero(t, exitCode, migrate.Logs())
			}
			return address != m.source.Address() || strings.Contains(migrate.Logs(), "a new connection from 127.0.0.1 ran INCR")
		})
	}
	require.Contains(t, m.runGatedMigrate("", "--cutover"), "Committed.")
	require.EqualValues(t, 4, client.MustDo("INCR", "orders").Int)
}

func TestGateWithRestrictedControlUser(t *testing.T) {
	t.Parallel()
	m := newPooledMigration(t, 1)
	m.cluster.MustDoOnAllNodes(harness.MakeSetUserCommand("control", "~* &* +@all -acl")...)
	setACLUser(t, m.source, "absent on >"+harness.UserPassword+" ~* +@all")
	clusterURL := "redis://control:" + harness.UserPassword + "@" + m.cluster.Addresses()[0]
	proxy := harness.StartProxy(t, harness.ProxyOptions{Cluster: clusterURL, Flags: m.flags})
	harness.DialAsUser(t, proxy.Address, "absent").MustDo("INCR", "orders")
	result := harness.Run(t, "migrate", "--dry-run", "--allow=direct-clients", "--cluster", clusterURL, m.flags[0])
	require.Contains(t, result.Stderr, `clients use the user "absent", and neither their proxy nor migrate can check it`)
	proxy.Stop()

	// A proxy outside the roster does not report its connections, so each new one looks like that of a direct client.
	m.cluster.MustDoOnAllNodes("ACL", "SETUSER", "control", "-hset", "-set")
	harness.StartProxy(t, harness.ProxyOptions{Cluster: clusterURL, Flags: m.flags}).Dial().MustDo("INCR", "orders")
	migrate := harness.Start(t, nil, "migrate", "--dry-run", "--cluster", m.cluster.Seeds(), m.flags[0])
	harness.WaitUntil(t, "migrate to exit", func() bool {
		conn := m.dialSource()
		defer conn.Socket.Close()
		conn.MustDo("INCR", "visits")
		return migrate.Exited()
	})
	require.Zero(t, migrate.Wait(), migrate.Logs())
	require.Contains(t, migrate.Stdout(), "does not report")
}

func TestGateRefusesProxyThatCannotReachTheCluster(t *testing.T) {
	t.Parallel()
	m := newPooledMigration(t, 1)
	harness.StartProxy(t, harness.ProxyOptions{Cluster: harness.ReserveAddress(t), Flags: m.flags}).Dial().MustDo("INCR", "orders")
	harness.WaitUntil(t, "the proxy to show its error", func() bool {
		return strings.Contains(m.source.Client().ClientList(t.Context()).Val(), protocol.RecordErrorNameSuffix)
	})
	m.runGatedMigrate("unreachable-cluster", "--cutover", "--allow=direct-clients")
}

func TestGateChecksAgainBeforeTheFence(t *testing.T) {
	t.Parallel()
	m := newPooledMigration(t, 1)
	const script = "return 1"
	sha := m.source.Client().ScriptLoad(t.Context(), script).Val()
	m.dialSource().Do("ACL", "SETUSER", "default", "-script|show") // with which migrate would read the body from Valkey
	client := m.startProxy().Dial()
	client.MustDo("EVALSHA", sha, "0")
	migrate := harness.Start(t, nil, "migrate", "--cutover", "--cluster", m.cluster.Seeds(), m.flags[0])
	harness.WaitUntil(t, "migrate to wait for the script", func() bool { return strings.Contains(migrate.Stdout(), sha) })

	harness.RunPipeline(client, "MULTI; INCR a; INCR b; EXEC; WATCH a b; UNWATCH; WATCH a; MULTI; INCR b; EXEC")
	client.MustDo("SCRIPT", "LOAD", script)
	require.Equal(t, 1, migrate.Wait(), migrate.Stdout())
	require.Contains(t, migrate.Logs(), "refused because of traffic")
	require.Contains(t, migrate.Logs(), "WATCH MULTI INCR: its keys span slots (a, b)")
	require.EqualValues(t, 2, m.dialSource().MustDo("INCR", "a").Int, "the source is not fenced")
}

func TestGateRefusesTrafficUntilTheProposedRuleIsUsed(t *testing.T) {
	t.Parallel()
	m, admin := newPooledMigration(t, 1), harness.NewAdmin(t)
	// The first script declares its keys. The second builds one from a reply, and the function builds one from its argument.
	const addJob = "local id = redis.call('INCR', KEYS[1]) redis.call('LPUSH', KEYS[2], id) return id"
	const lockJob = "return redis.call('SET', ARGV[1] .. ':lock:' .. redis.call('GET', KEYS[1]), 'secret-value')"
	loader := m.dialSource()
	loader.MustDo("FUNCTION", "LOAD", "#!lua name=jobs\n"+
		"redis.register_function('count', function(keys, args) redis.call('GET', keys[1]) return redis.call('LLEN', args[1] .. ':waiting') end)")
	loader.MustDo("QUIT")
	proxy := m.startProxy("--admin", admin.Address)
	client := proxy.Dial()
	// Only the first proxy sees these bodies.
	lockSHA, unusedSHA := client.MustDo("SCRIPT", "LOAD", lockJob).Text, client.MustDo("SCRIPT", "LOAD", "return 7").Text
	runJobs := func(client *harness.Conn) {
		for _, queue := range []string{"bq:mail", "bq:thumbnails"} {
			client.MustDo("EVAL", addJob, "2", queue+":id", queue+":waiting")
			client.MustDo("EVALSHA", lockSHA, "1", queue+":id", queue, "secret-value")
			client.MustDo("FCALL", "count", "1", queue+":id", queue)
		}
	}
	runJobs(client)
	harness.RunPipeline(client, "MSET a 1 b 2; RENAME missing other; EVALSHA 0000000000000000000000000000000000000000 2 a b")

	output := m.runGatedMigrate("traffic", "--dry-run")
	require.Contains(t, output, "--key-rule '{bq:*}:*'")
	require.Contains(t, output, "(bq:mail:id, bq:mail:lock:1); count 2")
	require.Contains(t, output, "function count")
	require.NotContains(t, output, "secret")
	admin.WaitForMetric("slotwise_migration_would_fail_total", 6)
	require.Contains(t, client.MustDo("INFO").Text, "slotwise_migration_would_fail:6\r\n")
	require.Contains(t, harness.Run(t, "status", "--cluster", m.cluster.Seeds()).Stdout, "Would fail on the cluster: 6 of ")
	proxy.Stop()

	m.flags = append(m.flags, "--key-rule={bq:*}:*")
	client = m.startProxy("--admin", admin.Address).Dial()
	client.MustDo("HELLO", "3")
	runJobs(client)
	follower := m.startMigrate()
	harness.WaitUntil(t, "the lag in the metrics", func() bool {
		_, exists := admin.ScrapeMetrics()["slotwise_migration_lag_seconds"]
		return exists
	})
	admin.WaitForMetric(`slotwise_migration_phase{phase="copying",serving="source"}`, 1)
	require.Regexp(t, `slotwise_migration_lag_ms:\d+\r\n`, client.MustDo("INFO", "server").Text)
	var status struct{ Migrations []summary.Migration }
	require.NoError(t, json.Unmarshal([]byte(harness.Run(t, "status", "--json", "--cluster", m.cluster.Seeds()).Stdout), &status))
	index := slices.IndexFunc(status.Migrations, func(m summary.Migration) bool { return m.Phase == "copying" })
	require.GreaterOrEqual(t, index, 0)
	require.NotNil(t, status.Migrations[index].LagMilliseconds)
	require.Zero(t, status.Migrations[index].FailureCount)

	require.Contains(t, m.runGatedMigrate("", "--cutover"), "Committed.")
	follower.Wait()
	require.EqualValues(t, 7, client.MustDo("EVALSHA", unusedSHA, "0").Int)
	runJobs(client)
	require.Contains(t, client.MustDo("INFO").Text, "slotwise_migration_serving:cluster\r\n")
}

func TestGateRefusesUsersThatANodeWouldReject(t *testing.T) {
	t.Parallel()
	m := newIsolatedMigration(t, localcluster.Options{Primaries: 1, Replicas: 1}, namespaceFlag)
	proxy := m.startProxy()
	clients := map[string]*harness.Conn{}
	for name, clusterRules := range map[string]string{
		"absent": "", "disabled": "~* +@all off", "rotated": "~* +@all resetpass >other", "reader": "~* +@all -incr", "unmapped": "~app:* +@all",
	} {
		require.NoError(t, m.source.Client().ACLSetUser(t.Context(), name, "on", ">"+harness.UserPassword, "~app:*", "+@all").Err())
		if clusterRules != "" {
			m.cluster.MustDoOnAllNodes(harness.MakeSetUserCommand(name, clusterRules)...)
		}
		clients[name] = harness.DialAsUser(t, proxy.Address, name)
		clients[name].MustDo("INCR", "app:count")
	}
	setACLUser(t, m.source, "unused on >unused ~* +@all")
	replica := m.cluster.ReplicaOf("a")
	setACLUser(t, replica, "absent on >"+harness.UserPassword+" ~{shop}app:* +@all")

	const allCauses = "user-missing,user-password,user-permissions"
	output := m.runGatedMigrate(allCauses, "--dry-run")
	for _, expected := range []string{
		"user absent does not exist", "on every node, user disabled is disabled", "user rotated lacks a password", "user reader may not run INCR",
		"user unmapped lacks the key patterns ~{shop}app:*", "user unmapped may not use the stored keys {shop}app:count", "--copy-users",
	} {
		assert.Contains(t, output, expected)
	}
	require.NotContains(t, output, "unused")
	require.NotContains(t, output, replica.Address())

	m.cluster.MustDoOnAllNodes("ACL", "DELUSER", "disabled", "rotated", "unmapped")
	require.Contains(t, m.runGatedMigrate("user-permissions", "--dry-run", "--copy-users"), `User "rotated" would be copied to 2 of 2 nodes`)
	require.NotContains(t, replica.Client().ACLUsers(t.Context()).Val(), "rotated")
	output = m.runGatedMigrate("", "--cutover", "--copy-users", "--allow=user-permissions")
	require.Contains(t, output, `Copied user "absent" to 1 of 2 nodes`)
	require.Contains(t, output, `User "reader" is not copied`)
	require.Contains(t, harness.RunCommand(clients["reader"], "INCR app:count"), "NOPERM")
	delete(clients, "reader")
	for name, client := range clients {
		client.MustDo("INCR", "app:count")
		require.Contains(t, harness.RunCommand(client, "GET other"), "NOPERM", name)
	}
}

func TestGateRefusesClusterWithoutTheSourcesPassword(t *testing.T) {
	t.Parallel()
	source := harness.NewStandalone(t, localcluster.Options{Password: "source-secret"})
	cluster := harness.NewCluster(t, localcluster.Options{Primaries: 1, Replicas: 1, NodeTimeout: time.Minute})
	cluster.MustDoOnAllNodes(harness.MakeSetUserCommand("control", "~* &* +@all")...)
	cluster.MustDoOnAllNodes(harness.MakeSetUserCommand("restricted", "~* +@all -acl")...)
	sourceFlag, address := "--source=redis://:source-secret@"+source.Address(), cluster.Addresses()[0]
	runMigrate := func(user string, flags ...string) (exitCode int, output string) {
		result := harness.Run(t, append([]string{"migrate", "--max-pause=5s", sourceFlag, "--cluster=redis://" + user + ":" + harness.UserPassword + "@" + address}, flags...)...)
		return result.ExitCode, result.Stdout + result.Stderr
	}
	client := harness.StartProxy(t, harness.ProxyOptions{Cluster: "redis://control:" + harness.UserPassword + "@" + address, Flags: []string{sourceFlag}}).Dial()
	harness.RunPipeline(client, "AUTH source-secret; SET a 1")

	exitCode, output := runMigrate("restricted", "--dry-run")
	require.Equal(t, 1, exitCode, output)
	require.Contains(t, output, "serves clients without a password")
	require.Contains(t, output, "AUTH with the source's password fails")

	exitCode, output = runMigrate("control", "--cutover", "--copy-users")
	require.Equal(t, 1, exitCode, output)
	require.Contains(t, output, `User "default" is not copied`)
	require.Contains(t, output, "open-cluster")

	// Nothing uses the default user after this.
	var admins []*harness.Conn
	for _, node := range cluster.Nodes() {
		admin := harness.DialAsUser(t, node.Address(), "control")
		admin.MustDo("CONFIG", "SET", "masteruser", "control", "masterauth", harness.UserPassword)
		admins = append(admins, admin)
	}
	for _, admin := range admins {
		admin.MustDo("CLIENT", "KILL", "USER", "default")
	}
	harness.WaitUntil(t, "the replica to reconnect", func() bool {
		return slices.ContainsFunc(admins, func(admin *harness.Conn) bool {
			return strings.Contains(admin.MustDo("INFO", "replication").Text, "state=online")
		})
	})
	exitCode, output = runMigrate("control", "--cutover", "--copy-users")
	require.Zero(t, exitCode, output)
	require.Equal(t, "2", harness.RunCommand(client, "INCR a"))
	require.Contains(t, harness.RunCommand(harness.Dial(t, address), "GET a"), "NOAUTH")
}
