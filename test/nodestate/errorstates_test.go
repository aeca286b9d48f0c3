package nodestate

import (
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/test/harness"
)

// stateProbes are commands of each kind, whose replies show a server's error state.
var stateProbes = []string{
	"GET a", "MGET a b", "SET a 1", "PING", "PING text", "DBSIZE", "KEYS a", "PUBLISH channel message", "BLPOP list 0.001",
	"EVAL_RO return(redis.call('GET',KEYS[1])) 1 a", "SCRIPT LOAD return(1)", "SCRIPT FLUSH", "FUNCTION LIST", "CLIENT SETNAME probe",
	"WATCH a", "MULTI", "GET a", "EXEC", "AUTH app secret", "GET b", "ACL SETUSER other", "ACL DELUSER other", "CONFIG GET maxmemory-policy",
}

// failSnapshots makes the node's snapshots fail, by putting a directory at the path of its snapshot file.
func failSnapshots(t *testing.T, node *localcluster.Node) {
	conn := harness.Dial(t, node.Address())
	path := filepath.Join(conn.MustDo("CONFIG", "GET", "dir").Strings()[1], "dump.rdb")
	require.NoError(t, os.RemoveAll(path))
	require.NoError(t, os.Mkdir(path, 0o700))
	conn.MustDo("CONFIG", "SET", "save", "3600 1000000")
	conn.MustDo("BGSAVE", "SCHEDULE")
	harness.WaitUntil(t, "a failed snapshot", func() bool { return readInfoField(t, node, "rdb_last_bgsave_status") == "err" })
}

func TestErrorStatesGiveTheRepliesOfOneServer(t *testing.T) {
	t.Parallel()
	cluster := harness.NewCluster(t, localcluster.Options{Primaries: 2, Replicas: 1, NodeTimeout: time.Minute})
	reference := harness.NewStandalone(t, localcluster.Options{})
	servers := append(cluster.Nodes(), reference)
	runningProxy := cluster.StartProxy("--wait-timeout=5s")
	for _, address := range []string{runningProxy.Address, reference.Address()} {
		runLines(harness.Dial(t, address), "MSET a 1 b 2", "ACL SETUSER app on >secret ~* &* +@all")
	}
	setOnAllServers := func(name, value string) func(*testing.T) {
		return func(t *testing.T) {
			for _, node := range servers {
				require.NoError(t, node.Client().ConfigSet(t.Context(), name, value).Err())
			}
		}
	}

	for _, state := range []struct {
		name   string
		enter  func(*testing.T)
		repair string
	}{
		{"too few replicas", setOnAllServers("min-replicas-to-write", "5"), "CONFIG SET min-replicas-to-write 0"},
		{"out of memory", setOnAllServers("maxmemory", "1"), "CONFIG SET maxmemory 0"},
		{"failed snapshots", func(t *testing.T) {
			for _, node := range servers {
				failSnapshots(t, node)
			}
		}, "CONFIG SET stop-writes-on-bgsave-error no"},
		{"stale replicas", func(t *testing.T) {
			setOnAllServers("replica-serve-stale-data", "no")(t)
			setOnAllServers("masterauth", "wrong")(t)
			require.NoError(t, cluster.RunOnPrimaries(t.Context(), "CLIENT", "KILL", "TYPE", "replica"))
		}, "CONFIG SET replica-serve-stale-data yes"},
	} {
		t.Run(state.name, func(t *testing.T) {
			state.enter(t)
			admin := harness.NewAdmin(t)
			newProxy := harness.StartProxy(t, harness.ProxyOptions{Cluster: cluster.Seeds(), Flags: []string{"--wait-timeout=5s", "--replica-reads", "--admin", admin.Address}})
			admin.WaitForStatus("/readyz", http.StatusOK)
			compareReplies := func(lines ...string) {
				expected := runLines(harness.Dial(t, reference.Address()), lines...)
				for _, proxy := range []*harness.Proxy{runningProxy, newProxy} {
					assert.Equal(t, expected, runLines(harness.Dial(t, proxy.Address), lines...))
				}
			}
			probes := stateProbes
			if state.name == "out of memory" { // Redis 7.0 rejects the queued GET, which the proxy reports at EXEC
				probes = slices.DeleteFunc(slices.Clone(probes), func(line string) bool { return line == "MULTI" || line == "EXEC" })
			}
			compareReplies(probes...)
			compareReplies(state.repair, "PING", "SET a 1")
		})
	}
}

func TestNodeAtMaxClients(t *testing.T) {
	t.Parallel()
	cluster := harness.NewCluster(t, localcluster.Options{Primaries: 1, NodeTimeout: time.Minute})
	node, admin := cluster.PrimaryOf("list"), harness.NewAdmin(t)
	direct := harness.Dial(t, node.Address())
	direct.MustDo("ACL", "SETUSER", "app", "on", ">secret", "~*", "+@all")
	proxy := cluster.StartProxy("--admin", admin.Address)
	conn, waitingConn := proxy.Dial(), proxy.Dial()
	runLines(conn, "RPUSH list element", "CONFIG SET maxclients 1000")
	admin.WaitForStatus("/readyz", http.StatusOK)

	direct.MustDo("CONFIG", "SET", "maxclients", "1")
	require.Equal(t, []string{"1"}, runLines(conn, "LLEN list"))
	require.Regexp(t, "CLUSTERDOWN not run: .*max number of clients", runLines(conn, "BLPOP list 0.2")[0], "nil would mean an empty list")

	waitingConn.MustDo("AUTH", "app", "secret")
	waitingConn.Send("LLEN", "list")
	harness.WaitUntil(t, "/readyz to name the cause", func() bool {
		status, body := admin.Get("/readyz")
		return status != http.StatusOK && regexp.MustCompile("maxclients|max number of clients").MatchString(body)
	})

	conn.MustDo("CONFIG", "SET", "maxclients", "1000")
	require.Equal(t, "1", waitingConn.Read().String())
	admin.WaitForStatus("/readyz", http.StatusOK)
}
