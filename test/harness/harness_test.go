package harness_test

import (
	"bufio"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/test/harness"
)

func TestMain(m *testing.M) { harness.Main(m) }

func TestConnReadsEveryReplyKind(t *testing.T) {
	t.Parallel()
	conn := harness.Dial(t, harness.NewStandalone(t, localcluster.Options{}).Address())
	require.Equal(t, []string{"OK", "[a\r\nb (nil)]", "(error) ERR value is not an integer or out of range"},
		harness.FormatReplies(conn.Pipeline([]string{"SET", "k", "a\r\nb"}, []string{"MGET", "k", "x"}, []string{"INCR", "k"})))

	require.Equal(t, harness.Map, conn.MustDo("HELLO", "3").Kind)
	for name, kind := range map[string]harness.Kind{
		"integer": harness.Integer, "double": harness.Double, "bignum": harness.BigNumber, "null": harness.Null,
		"set": harness.Set, "map": harness.Map, "verbatim": harness.Verbatim, "true": harness.Boolean, "attrib": harness.Bulk,
	} {
		require.Equal(t, kind, conn.MustDo("DEBUG", "PROTOCOL", name).Kind, name)
	}
	require.Equal(t, "*2\r\n$4\r\na\r\nb\r\n_\r\n", conn.Do("MGET", "k", "x").Raw)
	conn.RequireNoReply(time.Millisecond)
	conn.MustDo("QUIT")
	conn.RequireClosed()
}

func FuzzReadReplyPreservesRawBytes(f *testing.F) {
	for _, seed := range []string{"+OK\r\n", "$-2\r\n", "$1\r\nabc", "*2\r\n:1\r\n$-1\r\n", "|1\r\n+a\r\n+b\r\n%0\r\n", "\r\n"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, input string) {
		reply, _ := harness.ReadReply(bufio.NewReader(strings.NewReader(input)))
		require.True(t, strings.HasPrefix(input, reply.Raw))
	})
}

func TestSharedClusterIsResetForEachTest(t *testing.T) {
	t.Parallel()
	for range 2 {
		t.Run("acquire", func(t *testing.T) {
			cluster := harness.AcquireSharedCluster(t)
			for shard, primary := range cluster.Shards() {
				conn := harness.Dial(t, primary.Address())
				require.EqualValues(t, 1, conn.MustDo("INCR", cluster.KeyOnShard(shard, "n")).Int)
				require.Equal(t, "[default]", conn.MustDo("ACL", "USERS").String())
				conn.MustDo("ACL", "SETUSER", "guest")
			}
		})
	}
}

func TestTLSClusterMigratesSlotAndReplicates(t *testing.T) {
	t.Parallel()
	cluster := harness.NewCluster(t, localcluster.Options{Replicas: 1, TLS: harness.NewTLSFiles(t)})
	require.NoError(t, cluster.PrimaryOf("a").Client().Set(t.Context(), "a", "1", 0).Err())
	require.NoError(t, cluster.MigrateSlot(t.Context(), harness.SlotOf("a"), cluster.OtherPrimary("a")))
	require.NoError(t, cluster.AwaitReplication(t.Context()))
	require.EqualValues(t, 1, cluster.ReplicaOf("a").Client().DBSize(t.Context()).Val())
}
