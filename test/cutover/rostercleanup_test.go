package cutover

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	protocol "github.com/slotwise/slotwise/internal/migrate/cutover"
	"github.com/slotwise/slotwise/internal/recordstore"
	"github.com/slotwise/slotwise/test/harness"
)

func TestProxyWithoutSourceDeletesExpiredRosterEntries(t *testing.T) {
	t.Parallel()
	const expiredCount, indexKey = 600, recordstore.MigrationIndexKey
	cluster := acquireCluster(t)
	rosterKey := protocol.NewIdentity("source:6379", nil).Key() + ":roster"
	rosterNode, indexNode := harness.Dial(t, cluster.PrimaryOf(rosterKey).Address()), harness.Dial(t, cluster.PrimaryOf(indexKey).Address())
	entryKeys := harness.FormatNames(rosterKey+":", expiredCount+3)
	recentKey, unknownFormatKey := entryKeys[0], entryKeys[1] // entryKeys[2] is only in the index
	formatEntry := func(age time.Duration) string {
		return fmt.Sprintf(`{"seen_at":%d,"version":1}`, time.Now().Add(-age).UnixMilli())
	}
	writes := [][]string{{"SET", rosterKey, "603"}, {"SET", recentKey, formatEntry(0)}, {"SET", unknownFormatKey, "version 2"}}
	for _, key := range entryKeys[3:] {
		writes = append(writes, []string{"SET", key, formatEntry(2 * time.Minute)})
	}
	rosterNode.Pipeline(writes...)
	indexNode.MustDo(slices.Concat([]string{"SADD", indexKey, indexKey, rosterKey}, entryKeys)...)
	cluster.MustDoOnAllNodes("ACL", "SETUSER", "control", "on", ">secret", "~*", "&*", "+@all", "-srem", "-get")

	proxy := harness.StartProxy(t, harness.ProxyOptions{Cluster: "redis://control:secret@" + cluster.Addresses()[0]})
	harness.WaitUntil(t, "the index to shrink", func() bool { return indexNode.MustDo("SCARD", indexKey).Int < expiredCount })
	require.ElementsMatch(t, []string{indexKey, rosterKey, recentKey, unknownFormatKey}, indexNode.MustDo("SMEMBERS", indexKey).Strings())
	require.ElementsMatch(t, []string{recentKey, unknownFormatKey}, rosterNode.MustDo("KEYS", rosterKey+":*").Strings())
	require.Equal(t, "0", harness.RunCommand(proxy.Dial(), "DBSIZE"))
}
