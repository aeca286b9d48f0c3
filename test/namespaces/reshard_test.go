package namespaces_test

import (
	"context"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/test/harness"
)

func TestCountsStayExactDuringResharding(t *testing.T) {
	t.Parallel()
	cluster := harness.NewCluster(t, localcluster.Options{Primaries: 2, NodeTimeout: time.Minute})
	shop, plain := startShopProxy(t, cluster).Dial(), cluster.StartProxy().Dial()
	otherTag := makeOtherSlotTag()
	storeKeys(t, cluster, "{shop}", 500)
	storeKeys(t, cluster, sameSlotTag, 50)
	storeKeys(t, cluster, otherTag, 400)

	nodes := []*localcluster.Node{cluster.OtherPrimary("{shop}"), cluster.PrimaryOf("{shop}")}
	resharding, finish := context.WithCancel(t.Context())
	var group sync.WaitGroup
	defer group.Wait()
	group.Go(func() {
		defer finish()
		for _, target := range nodes {
			for _, tag := range []string{otherTag, "{shop}"} {
				assert.NoError(t, cluster.MigrateSlot(resharding, harness.SlotOf(tag), target))
			}
		}
	})
	for isLast := false; !isLast; {
		isLast = resharding.Err() != nil
		require.Equal(t, "450", plain.Do("DBSIZE").String())
		require.Equal(t, "500", shop.Do("DBSIZE").String())
		require.Equal(t, makeNames("", 500), scanAllKeys(shop, "COUNT", "100").keys)
	}
}
