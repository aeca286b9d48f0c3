package controluser

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/test/harness"
)

// testPubSub requires that a user with only its own channels gets events and counts. Without the documented
// rules, only what needs no subscription of the control user is required.
func testPubSub(t *testing.T, f *fixture) {
	f.cluster.MustDoOnAllNodes("CONFIG", "SET", "notify-keyspace-events", "KE$")
	defer f.cluster.MustDoOnAllNodes("CONFIG", "SET", "notify-keyspace-events", "")
	f.createUser("app", ">secret ~* +subscribe +psubscribe +publish +set +multi +exec &news* &__keyevent@0__:* &__keyspace@0__:cart:*")
	proxy := f.startProxy(f.cluster.RegisterKeyRules("{cart}:*")...)
	subscriber, writer := proxy.Dial(), proxy.Dial()
	subscriber.MustDo("AUTH", "app", "secret")
	writer.MustDo("AUTH", "app", "secret")
	subscriber.MustDo("SUBSCRIBE", "__keyevent@0__:set")
	writer.MustDo("SET", "cart:1", "v")
	require.Equal(t, "[message __keyevent@0__:set cart:1]", subscriber.Read().String())

	if f.dialPrimary("k").MustDo("ACL", "DRYRUN", controlUser, "PSUBSCRIBE", "*").Text != "OK" {
		return
	}
	subscriber.MustDo("PSUBSCRIBE", "__keyspace@0__:cart:*")
	require.Equal(t, "1", writer.MustDo("PUBLISH", "__keyspace@0__:cart:2", "del").Text)
	require.Equal(t, "[pmessage __keyspace@0__:cart:* __keyspace@0__:cart:2 del]", subscriber.Read().String())

	subscriber.MustDo("PSUBSCRIBE", "news*")
	writer.MustDo("MULTI")
	writer.MustDo("SET", f.cluster.KeyOnShard(1, "k"), "v")
	writer.MustDo("PUBLISH", "news", "m")
	require.Equal(t, "[OK 1]", writer.MustDo("EXEC").String())
}

// testReplayedEvents generates equal events before and after an atomic slot migration, so that the proxy queries its start.
func testReplayedEvents(t *testing.T, f *fixture) {
	const key = "migrated"
	f.cluster.MustDoOnAllNodes("CONFIG", "SET", "notify-keyspace-events", "E$")
	defer f.cluster.MustDoOnAllNodes("CONFIG", "SET", "notify-keyspace-events", "")
	proxy := f.startProxy("--workers", "1")
	subscriber, writer := proxy.Dial(), proxy.Dial()
	subscriber.MustDo("SUBSCRIBE", "__keyevent@0__:incrby")
	requireEvent := func() {
		writer.MustDo("INCR", key)
		require.Equal(t, "[message __keyevent@0__:incrby migrated]", subscriber.Read().String())
	}
	requireEvent()
	require.NoError(t, f.cluster.MigrateSlotAtomically(t.Context(), harness.SlotOf(key), f.cluster.OtherPrimary(key)))
	requireEvent()
}
