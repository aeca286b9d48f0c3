package harness_test

import (
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/test/harness"
)

func TestRoundTripTimeAppliesToEveryShard(t *testing.T) {
	t.Parallel()
	const roundTripTime = 20 * time.Millisecond
	cluster := harness.NewCluster(t, localcluster.Options{RoundTripTime: roundTripTime})
	conn := cluster.StartProxy().Dial()
	for _, primary := range cluster.Shards() {
		key := cluster.KeyOnPrimary(primary, "key")
		conn.MustDo("SET", key, "value")
		startTime := time.Now()
		require.Equal(t, "value", conn.MustDo("GET", key).Text)
		require.GreaterOrEqual(t, time.Since(startTime), roundTripTime)
	}
}

func TestRelayAddressesAreAnnouncedAfterTopologyChanges(t *testing.T) {
	t.Parallel()
	for name, tlsFiles := range map[string]*localcluster.TLSFiles{"TCP": nil, "TLS": harness.NewTLSFiles(t)} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			ctx := t.Context()
			cluster := harness.NewCluster(t, localcluster.Options{Replicas: 1, TLS: tlsFiles, RoundTripTime: time.Millisecond})
			require.NoError(t, cluster.PrimaryOf("a").Client().Set(ctx, "a", "1", 0).Err())
			require.NoError(t, cluster.MigrateSlot(ctx, harness.SlotOf("a"), cluster.OtherPrimary("a")))
			oldPrimary := cluster.PrimaryOf("a")
			newPrimary, err := cluster.Failover(ctx, oldPrimary)
			require.NoError(t, err)
			require.NoError(t, oldPrimary.Restart(ctx, localcluster.RestartOptions{NewPort: true}))
			require.NoError(t, cluster.WaitForConvergence(ctx))

			require.NotEqual(t, newPrimary.Address(), newPrimary.AnnouncedAddress())
			require.Contains(t, strings.Split(cluster.Seeds(), ","), newPrimary.AnnouncedAddress())
			require.ErrorContains(t, oldPrimary.Client().Get(ctx, "a").Err(), newPrimary.AnnouncedAddress())
			require.Equal(t, "1", newPrimary.Client().Get(ctx, "a").Val())
		})
	}
}
