package cutover

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	protocol "github.com/slotwise/slotwise/internal/migrate/cutover"
	"github.com/slotwise/slotwise/internal/recordstore"
	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/test/harness"
)

// recordFixture is a migration whose record a test has written directly.
type recordFixture struct {
	*migration
	store    *protocol.Store
	endpoint redisclient.Endpoint
	record   protocol.Record
}

// newRecordFixture makes t parallel, and stores a record with fields, which are members of a JSON object, and a TTL of an hour.
func newRecordFixture(t *testing.T, fields string) *recordFixture {
	t.Parallel()
	source, cluster := harness.NewStandalone(t, localcluster.Options{}), acquireCluster(t)
	f := &recordFixture{
		migration: &migration{t: t, source: source, cluster: cluster, flags: []string{"--source=" + source.Address()}},
		store:     protocol.NewStore(redisclient.Config{Seeds: cluster.Addresses()}, protocol.NewIdentity(source.Address(), nil)),
		endpoint:  redisclient.Endpoint{Address: source.Address()},
	}
	t.Cleanup(f.store.Close)
	key := f.store.Identity.Key()
	f.dialOwner(key).MustDo("SET", key, fmt.Sprintf(`{%s,"source":%q,"naming":"none"}`, fields, source.Address()), "EX", "3600")
	var err error
	f.record, err = f.store.Read(t.Context())
	require.NoError(t, err)
	return f
}

func (f *recordFixture) dialOwner(key string) *harness.Conn {
	return harness.Dial(f.t, f.cluster.PrimaryOf(key).Address())
}

func TestProxyWaitsForReplicasAfterRollbackCommit(t *testing.T) {
	f := newRecordFixture(t, `"version":2,"state":"rolled-back","epoch":2`)
	key := f.store.Identity.Key()
	owner := f.dialOwner(key)
	f.startProxy()
	harness.WaitUntil(t, "the proxy to rewrite the record, which removes its TTL", func() bool { return owner.MustDo("TTL", key).Int == -1 })
}

func TestDryRunOfRollbackDetectsEarlierRelease(t *testing.T) {
	f := newRecordFixture(t, `"version":1,"state":"committed"`)
	owner := f.cluster.PrimaryOf(recordstore.MigrationIndexKey).Client()
	ctx, cancel := context.WithCancel(t.Context())
	addIndexEntry := func() { owner.SAdd(ctx, recordstore.MigrationIndexKey, f.store.Identity.Key()+":wanted") }
	addIndexEntry()
	var earlierProxy sync.WaitGroup
	earlierProxy.Go(func() {
		for redisclient.Sleep(ctx, 10*time.Millisecond) == nil {
			addIndexEntry()
		}
	})
	defer earlierProxy.Wait()
	defer cancel()

	require.ErrorContains(t, protocol.CheckRollback(ctx, f.store, f.endpoint), "a proxy of an earlier release")
}

func TestRollbackAbortsForProxyThatJoinedAnotherRoster(t *testing.T) {
	f, ctx := newRecordFixture(t, `"version":1,"state":"committed"`), t.Context()
	claimed, err := f.store.ClaimRollback(ctx, f.record, "owner")
	require.NoError(t, err)
	require.Equal(t, []uint64{1, 1}, []uint64{uint64(claimed.Version), claimed.Epoch}, "the earlier release must be able to replace the claim")
	fence := protocol.NewRollbackFence(f.store, f.endpoint)
	defer fence.Close(ctx)
	_, err = fence.Arm(ctx, claimed)
	require.NoError(t, err)

	rosterKey := protocol.NewIdentity("alias:1", nil).Key() + ":roster"
	require.NoError(t, f.store.AddToIndex(ctx, rosterKey))
	f.dialOwner(rosterKey).MustDo("MSET", rosterKey, "1", rosterKey+":0", fmt.Sprintf(
		`{"seen_at":%d,"version":1,"source":"alias:1","naming":"none","phase":2,"epoch":1}`, time.Now().Add(time.Hour).UnixMilli()))
	_, _, err = protocol.Attempt{
		Store: f.store, Source: f.endpoint, Fence: fence, MaxPause: protocol.MaxPause,
		Prepare: func(context.Context, redisclient.Endpoint) error { return nil }, Drain: func(context.Context) error { return nil },
	}.Run(ctx, claimed)
	require.ErrorIs(t, err, protocol.ErrAborted)
	require.ErrorContains(t, err, "would not follow this rollback")
}

func TestRosterReusesOnlyOldEntriesAndNamesSilentProxy(t *testing.T) {
	f := newRecordFixture(t, `"version":1,"state":"committed"`)
	rosterKey := f.store.Identity.Key() + ":roster"
	formatEntry := func(name string, age time.Duration) string {
		return fmt.Sprintf(`{"seen_at":%d,"version":1,"id":%q,"name":%[2]q,"phase":1,"epoch":0}`, time.Now().Add(-age).UnixMilli(), name)
	}
	f.dialOwner(rosterKey).MustDo("MSET", rosterKey, "2",
		rosterKey+":0", formatEntry("silent", protocol.MemberTimeout), rosterKey+":1", formatEntry("gone", time.Hour))
	f.startRestrictedProxy()
	f.startRestrictedProxy()
	var members []protocol.Member
	harness.WaitUntil(t, "both proxies to join", func() bool {
		members, _ = f.store.ReadRoster(t.Context())
		return len(members) == 3
	})
	require.False(t, slices.ContainsFunc(members, func(m protocol.Member) bool { return m.Name == "gone" }))
	lateNames, err := protocol.WaitForProxies(t.Context(), f.store, f.endpoint, f.record)
	require.NoError(t, err)
	require.Equal(t, []string{"silent"}, lateNames)
}
