package access

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/test/harness"
)

// databaseFixture is a namespace and a standalone server with the same users, whose key k holds its database's number.
type databaseFixture struct {
	t       *testing.T
	cluster *harness.Cluster
	proxy   *harness.Proxy
	oracle  *localcluster.Node
}

func newDatabaseFixture(t *testing.T, cluster *harness.Cluster, oracle *localcluster.Node, flags ...string) *databaseFixture {
	f := &databaseFixture{t, cluster, cluster.StartProxy(append(flags, "--namespace", "shop")...), oracle}
	for _, address := range []string{f.proxy.Address, oracle.Address()} {
		harness.RunPipeline(harness.Dial(t, address), "SET k 0; SELECT 1; SET k 1; SELECT 2; SET k 2")
	}
	return f
}

// setUser defines the user name, through the proxy and on the oracle.
func (f *databaseFixture) setUser(name, rules string) {
	f.proxy.Dial().MustDo(harness.MakeSetUserCommand(name, rules)...)
	harness.Dial(f.t, f.oracle.Address()).MustDo(harness.MakeSetUserCommand(name, rules)...)
}

// requireSameReplies requires that a user with rules gets the oracle's replies to each of pipelines.
func (f *databaseFixture) requireSameReplies(rules string, pipelines ...string) {
	f.t.Helper()
	f.setUser("alice", rules)
	for _, pipeline := range pipelines {
		pipeline = strings.ReplaceAll(pipeline, "LOGIN", "AUTH alice "+harness.UserPassword)
		require.Equal(f.t, harness.RunPipeline(harness.Dial(f.t, f.oracle.Address()), pipeline), harness.RunPipeline(f.proxy.Dial(), pipeline), "%s: %s", rules, pipeline)
	}
}

var selectPipelines = []string{
	"LOGIN; GET k; SELECT 0; GET k; SELECT 1; GET k; SELECT 2; GET k; GET k; SELECT x; SELECT -1",
	"LOGIN; MULTI; SELECT 0; GET k; EXEC",
	"SELECT 1; LOGIN; MULTI; SELECT 1; EXEC",
	"SELECT 1; LOGIN; GET k; GET k; MGET k j; WATCH k; BLPOP k 0.01; PING; ECHO x; SELECT 0; GET k",
	"SELECT 1; LOGIN; MULTI; GET k; EXEC",
	"SELECT 1; LOGIN; EVAL return(redis.call('GET',KEYS[1])) 1 k; KEYS *; DBSIZE; RANDOMKEY",
	"SELECT 1; RESET; LOGIN; GET k",
	"LOGIN; EVAL return(redis.pcall('SELECT',0).ok) 0",
}

func TestFirstArgumentRuleOfSelect(t *testing.T) {
	t.Parallel()
	oracle := harness.NewStandalone(t, localcluster.Options{})
	f := newDatabaseFixture(t, harness.AcquireSharedCluster(t), oracle)
	for _, rules := range []string{"-select", "-select +select|0", "-select +select|1"} {
		f.requireSameReplies("~* +@all "+rules, selectPipelines...)
	}
	f.requireSameReplies("~* +@all -select +select|0")
	withoutNamespace := harness.DialAsUser(t, f.cluster.StartProxy().Address, "alice")
	require.Regexp(t, `^\[OK \(error\) NOPERM .* \(nil\)\]$`, fmt.Sprint(harness.RunPipeline(withoutNamespace, "SELECT 0; SELECT 1; GET k")))
}

func TestDatabaseRulesApplyInANamespace(t *testing.T) {
	t.Parallel()
	oracle := harness.NewStandalone(t, localcluster.Options{})
	if !oracle.Version().AtLeast(localcluster.Valkey, 9, 1) {
		t.Skip("requires Valkey 9.1")
	}
	// The nodes can check database 1 themselves, but not database 2.
	cluster := harness.NewCluster(t, localcluster.Options{Primaries: 1, NodeTimeout: time.Minute, Args: []string{"--cluster-databases", "2"}})
	// The database of a user's first login must not affect the permissions of its other clients.
	f := &databaseFixture{t, cluster, cluster.StartProxy("--workers", "1"), oracle}
	f.requireSameReplies("~* +@all db=0", "SELECT 1; LOGIN", "LOGIN; CLIENT SETNAME x; MULTI; GET k; EXEC")

	f = newDatabaseFixture(t, cluster, oracle)
	for _, databases := range []string{"db=0", "db=0,1", "db=0,2", "alldbs"} {
		f.requireSameReplies("~* +@all "+databases, selectPipelines...)
	}
	f.requireSameReplies("~* +@all db=0,1", "LOGIN; FLUSHALL; GET k", "SELECT 2; LOGIN; FLUSHDB; SCAN 0")
	f.requireSameReplies("~* +@all db=1", "LOGIN; GET k; SELECT 0; GET k; SELECT 1")

	f.setUser("alice", "(db=0 ~* +@all)")
	require.Contains(t, harness.RunCommand(harness.DialAsUser(t, f.proxy.Address, "alice"), "SELECT 2"), "NOPERM")
	f.setUser("alice", "~* +@all db=0 (db=2 ~* +@read +select)")
	require.Contains(t, harness.RunCommand(harness.DialAsUser(t, f.proxy.Address, "alice"), "SELECT 2"), "each of the user's selectors")

	f.setUser("alice", "~* +@all")
	conn, queued := harness.DialAsUser(t, f.proxy.Address, "alice"), harness.DialAsUser(t, f.proxy.Address, "alice")
	require.Equal(t, []string{"OK", "2"}, harness.RunPipeline(conn, "SELECT 2; GET k"))
	harness.RunPipeline(queued, "SELECT 2; MULTI; GET k")
	f.setUser("alice", "~* +@all db=0")
	require.Contains(t, harness.RunCommand(conn, "GET k"), "NOPERM")
	require.Regexp(t, "EXECABORT.*NOPERM", harness.RunCommand(queued, "EXEC"))
	for _, change := range [][2]string{{"alldbs", "2"}, {"db=0", "NOPERM"}} {
		cluster.MustDoOnAllNodes("ACL", "SETUSER", "alice", change[0])
		harness.WaitUntil(t, "a change on the nodes to apply", func() bool { return strings.Contains(harness.RunCommand(conn, "GET k"), change[1]) })
	}

	cluster.MustDoOnAllNodes(harness.MakeSetUserCommand("control", "~* +@all -acl")...)
	f = newDatabaseFixture(t, cluster, oracle, "--cluster-user", "control", "--cluster-password", harness.UserPassword)
	f.requireSameReplies("~* +@all db=0", selectPipelines...)
	f.requireSameReplies("~* +@all -acl", selectPipelines...)
	f.requireSameReplies("~* +@all -acl db=0", append(selectPipelines[1:], "LOGIN; FLUSHALL; GET k")...)
	for _, rules := range []string{"db=0", "db=0 -flushall"} {
		f.setUser("alice", "~* +@all -acl "+rules)
		require.Regexp(t, `NOPERM.*\+acl\|getuser 0\]$`, fmt.Sprint(harness.RunPipeline(harness.DialAsUser(t, f.proxy.Address, "alice"), "SELECT 2; GET k")), rules)
	}
	f.requireSameReplies("~* +@read +select", "LOGIN; SELECT 2; GET k")
	f.proxy.WaitForLog("cannot enforce db= rules")
	require.Equal(t, 1, strings.Count(f.proxy.Logs(), "cannot enforce db= rules"))
}
