package recordstore_test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/internal/recordstore"
	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/test/harness"
)

func TestMain(m *testing.M) { harness.Main(m) }

// newStore returns a store on a new cluster, as a user who may run only the given commands and read the topology.
func newStore(t *testing.T, maxBytes int, permissions string) (recordstore.Store, *localcluster.Node) {
	t.Parallel()
	servers := harness.NewCluster(t, localcluster.Options{Primaries: 1})
	servers.MustDoOnAllNodes(strings.Fields("ACL SETUSER limited on >secret ~record +cluster|nodes " + permissions)...)
	router := &redisclient.Router{Config: redisclient.Config{
		Seeds:       servers.Addresses(),
		Credentials: func() redisclient.Credentials { return redisclient.Credentials{User: "limited", Password: "secret"} },
	}}
	t.Cleanup(router.CloseIdle)
	store := recordstore.Store{Router: router, Key: "record", MaxBytes: maxBytes}

	require.Empty(t, readValue(t, store).Text)
	_, err := store.CompareAndSet(t.Context(), "", "first", 0)
	require.NoError(t, err)
	_, err = store.CompareAndSet(t.Context(), "", "second", 0)
	require.ErrorIs(t, err, recordstore.ErrConflict)
	require.Equal(t, "first", readValue(t, store).Text)
	return store, servers.PrimaryOf(store.Key)
}

func readValue(t *testing.T, store recordstore.Store) recordstore.Value {
	value, err := store.Read(t.Context())
	require.NoError(t, err)
	return value
}

func TestBoundedRecordReplacesDamagedValue(t *testing.T) {
	store, node := newStore(t, 15, "+getrange +eval +type +set")
	for expected, command := range map[string][]any{
		strings.Repeat("x", 16): {"SET", store.Key, strings.Repeat("x", 99)},
		recordstore.WrongType:   {"SADD", store.Key, "member"},
	} {
		require.NoError(t, node.Client().Del(t.Context(), store.Key).Err())
		require.NoError(t, node.Client().Do(t.Context(), command...).Err())
		require.Equal(t, expected, readValue(t, store).Text)
		_, err := store.CompareAndSet(t.Context(), expected, "repaired", 0)
		require.NoError(t, err)
		require.Equal(t, "repaired", node.Client().Get(t.Context(), store.Key).Val())
	}
}

func TestTimedRecordEnforcesDeadline(t *testing.T) {
	store, _ := newStore(t, 0, "+eval +time +get +set")
	now := readValue(t, store).NodeTime
	value, err := store.CompareAndSet(t.Context(), "first", "late", now)
	require.ErrorIs(t, err, recordstore.ErrConflict)
	require.Equal(t, "first", value.Text)
	for range 2 { // the call is idempotent
		_, err = store.CompareAndSet(t.Context(), "first", "second", now+60_000)
		require.NoError(t, err)
	}
}

func TestIsReserved(t *testing.T) {
	for key, expected := range map[string]bool{
		"{slotwise.key-rules}": true, "slotwise:handover:index": true, "{slotwise.key-rules}x": false, "slotwise:": false,
	} {
		require.Equal(t, expected, recordstore.IsReserved([]byte(key)), key)
	}
}
