package nodestate

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/test/harness"
)

const (
	readScript           = "return(redis.call('GET',KEYS[1])or'default')"
	readUndeclaredScript = "return(redis.call('GET',KEYS[1]..'2')or'default')"
	scriptRead           = "EVAL_RO " + readScript + " 1 {a}string"
	multiKeyRead         = "SUNION {a}set {a}set2"
	readLibrary          = "#!lua name=reads\nredis.register_function{function_name='read_undeclared', flags={'no-writes'}, " +
		"callback=function(keys) return redis.call('GET', keys[1] .. '2') or 'default' end}"
)

var (
	// The tags a and b are on different shards.
	dataSet = []string{
		"SET {a}string one", "SET {a}string2 two", "SET {b}string three", "SET {a}volatile four EXAT 99999999999",
		"SET {a}large " + strings.Repeat("x", 200<<10), "HSET {a}hash field value", "RPUSH {a}list x y", "SADD {a}set 1 2", "SADD {a}set2 2 3",
		"ZADD {a}zset 0 x 1 y", "GEOADD {a}geo 10 10 x 11 11 y", "XADD {a}stream 1-1 field value", "PFADD {a}hll x",
	}
	singleKeyReads = []string{
		"GET {a}string2", "GET {a}large", "GET {a}absent", "GETRANGE {a}string2 0 1", "SUBSTR {a}string2 0 1", "STRLEN {a}string2",
		"GETBIT {a}string2 1", "BITCOUNT {a}string2", "BITPOS {a}string2 1", "BITPOS {a}string2 0 1", "BITFIELD_RO {a}string2 GET u8 0",
		"EXISTS {a}hash", "TYPE {a}hash", "TTL {a}hash", "PTTL {a}hash", "EXPIRETIME {a}volatile", "PEXPIRETIME {a}hash",
		"DUMP {a}string2", "OBJECT ENCODING {a}set2", "PFCOUNT {a}hll", "LLEN {a}hash",
		"HGET {a}hash field", "HMGET {a}hash absent field", "HGETALL {a}hash", "HKEYS {a}hash", "HVALS {a}hash", "HLEN {a}hash",
		"HEXISTS {a}hash field", "HSTRLEN {a}hash field", "HRANDFIELD {a}hash 1 WITHVALUES", "HSCAN {a}hash 0",
		"LINDEX {a}list 0", "LLEN {a}list", "LPOS {a}list y", "LRANGE {a}list 0 -1", "SORT_RO {a}list ALPHA",
		"SCARD {a}set2", "SISMEMBER {a}set2 2", "SMISMEMBER {a}set2 1 2", "SMEMBERS {a}set2", "SSCAN {a}set2 0",
		"ZCARD {a}zset", "ZCOUNT {a}zset 0 1", "ZLEXCOUNT {a}zset - +", "ZSCORE {a}zset x", "ZMSCORE {a}zset x absent", "ZRANK {a}zset y",
		"ZREVRANK {a}zset x", "ZRANGE {a}zset 0 -1 WITHSCORES", "ZRANGEBYSCORE {a}zset 0 1", "ZREVRANGE {a}zset 0 -1",
		"GEODIST {a}geo x y", "GEOHASH {a}geo x", "GEOPOS {a}geo x", "GEOSEARCH {a}geo FROMLONLAT 10 10 BYRADIUS 1 km",
		"XLEN {a}stream", "XRANGE {a}stream - +", "XREVRANGE {a}stream + -", "XREAD STREAMS {a}stream 0", "XINFO GROUPS {a}stream",
		"MGET {a}string2 {b}string", "EXISTS {a}string2 {b}string", "EVAL_RO " + readScript + " 1 {a}string2",
	}
	// wholeSlotReads each read a key that has migrated and one that has not, so they wait until the migration ends.
	wholeSlotReads = []string{
		"MGET {a}string {a}string2", "MGET {a}string {b}string {a}string2", "MGET {a}string {a}large {a}absent",
		"EXISTS {a}string {a}string2", "SUNION {a}set {a}set2", "SDIFF {a}set {a}set2", "LCS {a}string {a}string2",
		"EVAL_RO " + readUndeclaredScript + " 1 {a}string", "FCALL_RO read_undeclared 1 {a}string",
	}
	unmigratedKeys = []string{"{a}string", "{a}set"}
)

// replicaReadFixture has a proxy with --replica-reads, and a standalone server with the same data.
type replicaReadFixture struct {
	cluster   *harness.Cluster
	proxy     *harness.Proxy
	reference string
}

// dialBoth returns connections to the reference and to the proxy, in the given protocol version.
func (f *replicaReadFixture) dialBoth(t *testing.T, protocol string) (reference, conn *harness.Conn) {
	reference, conn = harness.Dial(t, f.reference), harness.Dial(t, f.proxy.Address)
	reference.MustDo("HELLO", protocol)
	conn.MustDo("HELLO", protocol)
	return reference, conn
}

// requireSameReplies compares the replies to reads with the reference's, both pipelined and one at a time.
func (f *replicaReadFixture) requireSameReplies(t *testing.T, reads []string) {
	for _, protocol := range []string{"2", "3"} {
		reference, conn := f.dialBoth(t, protocol)
		expected, pipelined := runLines(reference, reads...), runLines(conn, reads...)
		for i, read := range reads {
			assert.True(t, expected[i] == pipelined[i], "RESP%s, pipelined %s: %.80s", protocol, read, pipelined[i])
			actual := runLines(conn, read)[0]
			assert.True(t, expected[i] == actual, "RESP%s, %s: %.80s", protocol, read, actual)
		}
	}
}

// waitForReadsOn waits until the proxy sends read, a command that needs stable routes, to replica in both protocols.
func (f *replicaReadFixture) waitForReadsOn(t *testing.T, replica *localcluster.Node, read string) {
	field := "cmdstat_" + strings.ToLower(strings.Fields(read)[0])
	for _, protocol := range []string{"2", "3"} {
		_, conn := f.dialBoth(t, protocol)
		previous := readInfoField(t, replica, field)
		harness.WaitUntil(t, read+" on "+replica.String(), func() bool {
			conn.MustDo(strings.Fields(read)...)
			return readInfoField(t, replica, field) != previous
		})
	}
}

func TestReplicaReadsNeverMissKeysThatThePrimaryHas(t *testing.T) {
	t.Parallel()
	cluster := harness.NewCluster(t, localcluster.Options{Primaries: 2, Replicas: 1, NodeTimeout: time.Minute})
	f := &replicaReadFixture{cluster, cluster.StartProxy("--replica-reads"), harness.NewStandalone(t, localcluster.Options{}).Address()}
	reference, writer := f.dialBoth(t, "2")
	for _, conn := range []*harness.Conn{reference, writer} {
		runLines(conn, dataSet...)
		conn.MustDo("FUNCTION", "LOAD", readLibrary)
	}
	require.NoError(t, cluster.AwaitReplication(t.Context()))
	allReads := slices.Concat(singleKeyReads, wholeSlotReads)
	source, target := cluster.PrimaryOf("a"), cluster.PrimaryOf("b")
	sourceReplica, targetReplica := cluster.ReplicaOf("a"), cluster.ReplicaOf("b")

	t.Run("a replica that has the keys serves them", func(t *testing.T) {
		f.waitForReadsOn(t, sourceReplica, scriptRead)
		f.requireSameReplies(t, allReads)
		reads := []string{"GET {a}string", "GET {a}large", "MGET {a}string {a}string2", "SUNION {a}set {a}set2", "FCALL_RO read_undeclared 1 {a}string"}
		_, conn := f.dialBoth(t, "2")
		harness.WaitUntil(t, "reads that do not run on the primary", func() bool {
			require.NoError(t, source.Client().ConfigResetStat(t.Context()).Err())
			runLines(conn, reads...)
			return !slices.ContainsFunc([]string{"get", "mget", "sunion", "fcall_ro"}, func(name string) bool {
				return readInfoField(t, source, "cmdstat_"+name) != ""
			})
		})
	})

	t.Run("a slot migrates, atomically if the servers can, during reads", func(t *testing.T) {
		key := cluster.KeyOnPrimary(source, "moving")
		runLines(harness.Dial(t, f.proxy.Address), "SET "+key+" 1", "SET "+key+"2 2")
		require.NoError(t, cluster.AwaitReplication(t.Context()))
		migrate, result := cluster.MigrateSlot, make(chan error, 1)
		if cluster.SupportsAtomicMigration() {
			migrate = cluster.MigrateSlotAtomically
		}
		go func() { result <- migrate(t.Context(), harness.SlotOf(key), target) }()
		for conn := harness.Dial(t, f.proxy.Address); len(result) == 0; {
			replies := runLines(conn, "GET "+key, "MGET "+key+" "+key+"2", "FCALL_RO read_undeclared 1 "+key)
			require.Equal(t, []string{"1", "[1 2]", "2"}, replies)
		}
		require.NoError(t, <-result)
	})

	t.Run("keys have left a migrating slot", func(t *testing.T) {
		f.waitForReadsOn(t, sourceReplica, scriptRead)
		migration, err := cluster.BeginSlotMigration(t.Context(), harness.SlotOf("a"), target)
		require.NoError(t, err)
		for _, line := range dataSet {
			if key := strings.Fields(line)[1]; strings.HasPrefix(key, "{a}") && !slices.Contains(unmigratedKeys, key) {
				require.NoError(t, migration.MigrateKeys(t.Context(), key))
			}
		}
		require.NoError(t, cluster.AwaitReplication(t.Context()))

		// The function is first, because the redirects of the other reads keep scripts off the replica for a second.
		var waitingConns []*harness.Conn
		for _, read := range slices.Backward(wholeSlotReads) {
			conn := harness.Dial(t, f.proxy.Address)
			conn.Send(strings.Fields(read)...)
			conn.RequireNoReply(30 * time.Millisecond)
			waitingConns = slices.Insert(waitingConns, 0, conn)
		}
		f.requireSameReplies(t, singleKeyReads)

		// The target's replica stops replicating, so the remaining keys never reach it.
		require.NoError(t, targetReplica.Client().Do(t.Context(), "CONFIG", "SET", "masteruser", "nobody", "masterauth", "wrong").Err())
		require.NoError(t, target.Client().ClientKillByFilter(t.Context(), "TYPE", "replica").Err())
		_, err = migration.MigrateBatch(t.Context(), len(dataSet))
		require.NoError(t, err)
		for _, node := range []*localcluster.Node{target, source} {
			require.NoError(t, node.Client().Do(t.Context(), "CLUSTER", "SETSLOT", int(migration.Slot), "NODE", target.ID()).Err())
		}
		for i, expected := range runLines(reference, wholeSlotReads...) {
			actual := waitingConns[i].Read().String()
			assert.True(t, expected == actual, "%s: %.80s", wholeSlotReads[i], actual)
		}
	})

	t.Run("keys have not reached the new owner's replica", func(t *testing.T) {
		f.waitForReadsOn(t, targetReplica, multiKeyRead)
		f.requireSameReplies(t, allReads)
		// Only the declared key has reached the replica.
		f.requireSameReplies(t, []string{"EVAL_RO return(redis.call('GET','{a}string')or'default') 1 {a}string2"})
	})

	t.Run("a replica that restarted empty awaits its first synchronization", func(t *testing.T) {
		require.NoError(t, target.Client().ConfigSet(t.Context(), "repl-diskless-sync-delay", "1000").Err())
		require.NoError(t, targetReplica.Restart(t.Context(), localcluster.RestartOptions{}))
		f.waitForReadsOn(t, targetReplica, multiKeyRead)
		f.requireSameReplies(t, allReads)
		require.Equal(t, "down", readInfoField(t, targetReplica, "master_link_status"))
	})

	t.Run("a replica has been assigned to another primary", func(t *testing.T) {
		targetReplica.Kill()
		require.NoError(t, sourceReplica.Client().ClusterReplicate(t.Context(), target.ID()).Err())
		previous := readInfoField(t, sourceReplica, "cmdstat_strlen")
		harness.WaitUntil(t, "a read on the reassigned replica", func() bool {
			conn := harness.Dial(t, f.proxy.Address)
			defer conn.Close()
			require.Equal(t, []string{"5"}, runLines(conn, "STRLEN {b}string"))
			return readInfoField(t, sourceReplica, "cmdstat_strlen") != previous
		})
		f.requireSameReplies(t, allReads)
		require.Equal(t, "down", readInfoField(t, sourceReplica, "master_link_status"))
	})
}
