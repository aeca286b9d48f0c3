package databases

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/test/harness"
)

func TestKeysAreStoredInTheSlotsOfTheirNames(t *testing.T) {
	cluster := harness.AcquireSharedCluster(t)
	conn := cluster.StartProxy(cluster.RegisterKeyRules("{job}:*")...).Dial()
	mustRunCommands(conn, "SET a 0", "SELECT 1", "MSET a 1 b 1 c 1 job:1 1", "SELECT 15", "SET a 15")
	for stored, name := range map[string]string{
		"a": "a", formatStoredName(1, "a"): "a", formatStoredName(1, "b"): "b", formatStoredName(1, "c"): "c",
		formatStoredName(1, "{job}job:1"): "job", formatStoredName(15, "a"): "a",
	} {
		require.EqualValues(t, 1, cluster.PrimaryOf(name).Client().Exists(t.Context(), stored).Val(), stored)
	}

	reserved := formatStoredName(1, "a")
	for _, database := range []string{"0", "1"} {
		replies := runPipeline(conn, "SELECT "+database, "GET b", "GET "+reserved, "MGET b "+reserved, "RENAME a "+reserved, "EVAL return 1 "+reserved)
		for _, reply := range replies[2:] {
			require.Contains(t, reply, "is reserved for Slotwise's own use")
		}
	}
	require.Regexp(t, `CROSSSLOT.*["']a["'].*["']b["']`, runCommand(conn, "EVAL return 2 a b"))
	require.NotContains(t, runCommand(conn, "EVAL return 2 a b"), "v1db")
}

func TestSelectionIsConnectionState(t *testing.T) {
	_, proxy := startProxy(t, "--databases", "20", "--replica-reads")
	conn, other := dialDatabase(proxy, 19), dialDatabase(proxy, 2)
	mustRunCommands(conn, "SET a 19")
	require.Regexp(t, `^\(error\) ERR DB index is out of range(; \(error\) ERR no database is selected.*--databases[^,]*){2}; OK; \(error\) ERR DB index is out of range; 1$`,
		strings.Join(runPipeline(conn, "SELECT 20", "SET a 20", "FLUSHDB", "SELECT 19", "SELECT -1", "EXISTS a"), "; "))
	require.Contains(t, runCommand(conn, "CLIENT INFO"), " db=19 ")
	require.Contains(t, runCommand(conn, "CLIENT LIST"), " db=2 ")
	require.Contains(t, runCommand(conn, "SWAPDB 0 1"), "cannot be swapped")
	conn.MustDo("HELLO", "3")
	harness.WaitUntil(t, "the replica has the key", func() bool { return runCommand(conn, "GET a") == "19" })
	require.Equal(t, []string{"RESET", "(nil)", "OK"}, runPipeline(conn, "RESET", "GET a", "SELECT 1"))

	conn.Send("BLPOP", "list", "0")
	mustRunCommands(other, "RPUSH list two", "SELECT 1", "RPUSH list one")
	require.Equal(t, "[list one]", conn.Read().String())

	for database, expected := range map[int]string{0: "[OK]", 2: "[OK]", 1: "(nil)"} {
		conn.MustDo("WATCH", "a")
		dialDatabase(proxy, database).MustDo("SET", "a", "changed")
		require.Equal(t, expected, runPipeline(conn, "MULTI", "SET a 1", "EXEC")[2], database)
	}
}

func TestSortPatternsNameKeysOfTheSameDatabase(t *testing.T) {
	_, proxy := startProxy(t)
	mustRunCommands(proxy.Dial(), "MSET w:a 1 w:b 2 {l}a zero")
	conn := dialDatabase(proxy, 1)
	mustRunCommands(conn, "RPUSH l a b", "MSET w:a 2 w:b 1 {l}a one", "HSET h:b f field")
	require.Equal(t, []string{"[b field a (nil)]", "[one (nil)]"}, runPipeline(conn, "SORT l BY w:* GET # GET h:*->f", "SORT_RO l BY nosort GET {l}*"))
}

func TestPermissionsApplyInEmulatedDatabases(t *testing.T) {
	cluster, proxy := startProxy(t)
	admin := dialDatabase(proxy, 1)
	dialAsUser := func(rules string) *harness.Conn {
		mustRunCommands(admin, "ACL SETUSER alice reset on >secret +@all "+rules)
		conn := proxy.Dial()
		conn.MustDo("AUTH", "alice", "secret")
		return conn
	}
	const builtKeyCall = "EVAL return(redis.call('INCR','app:'..ARGV[1])) 0 n"

	replies := runPipeline(dialAsUser("~app:*"), "SET app:1 0", "SELECT 1", "GET app:1", "EVAL return(1) 1 app:1", "MGET app:1 app:2")
	for _, reply := range replies[2:] {
		require.Regexp(t, `^\(error\) NOPERM .*~\{\.\?\?\?\?\}v1db0001:app:\*`, reply)
	}
	replies = runPipeline(dialAsUser("~{.????}v1db0001:app:*"), "SELECT 1", "INCR app:1", builtKeyCall, "EVAL return(KEYS) 1 app:1",
		"GET other", "MOVE app:1 2", "SELECT 0", "GET app:1")
	require.Regexp(t, `^OK; 1; 1; \[app:1\](; \(error\) NOPERM [^;]*){2}; OK; \(error\) NOPERM`, strings.Join(replies, "; "))

	replies = runPipeline(dialAsUser("~* -select +select|0 -move"), "SELECT 1", "GET app:1", "MOVE app:1 2")
	require.Regexp(t, `^\(error\) NOPERM .*; 0; \(error\) NOPERM .*'move'`, strings.Join(replies, "; "))

	require.Contains(t, runCommand(dialAsUser("~* -renamenx"), "MOVE app:1 2"), "needs +renamenx")

	if !cluster.Version().AtLeast(localcluster.Valkey, 9, 1) {
		return
	}
	const denied = "(error) NOPERM No permissions to access database"
	require.Equal(t, []string{denied, denied, denied, denied, denied, "OK", "1"}, runPipeline(dialAsUser("~* db=0,1"),
		"SELECT 2", "SELECT 3", "MOVE app:1 2", "COPY app:1 app:1 DB 4", "FLUSHALL", "SELECT 1", "GET app:1"))
	admin.MustDo("SELECT", "2")
	require.Equal(t, fmt.Sprint([]string{"OK", denied}), fmt.Sprint(runPipeline(admin, "AUTH alice secret", "GET app:1")))
}
