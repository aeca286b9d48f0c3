package keyrules

import (
	"context"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/slotwise/slotwise/internal/cluster"
	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/internal/redisclient"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// testCluster is a cluster on which scenarios run sequentially.
type testCluster struct {
	*localcluster.Cluster
	config redisclient.Config
}

// runScenarios starts a cluster and runs each of scenarios on it, starting with no keys.
func runScenarios(t *testing.T, scenarios map[string]func(*testing.T, testCluster)) {
	t.Parallel()
	servers, err := localcluster.Start(t.Context(), localcluster.Options{Primaries: 2})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, servers.Close()) })
	for name, scenario := range scenarios {
		t.Run(name, func(t *testing.T) {
			require.NoError(t, servers.RunOnPrimaries(t.Context(), "FLUSHALL"))
			scenario(t, testCluster{servers, redisclient.Config{Seeds: servers.Addresses()}})
		})
	}
}

// getOwnerClient returns a client of the owner of key.
func (s testCluster) getOwnerClient(t *testing.T, key string) *redis.Client {
	node, err := s.OwnerOfKey(t.Context(), key)
	require.NoError(t, err)
	return node.Client()
}

func (s testCluster) setKey(t *testing.T, key, value string) {
	require.NoError(t, s.getOwnerClient(t, key).Set(t.Context(), key, value, 0).Err())
}

func (s testCluster) getKey(t *testing.T, key string) string {
	return s.getOwnerClient(t, key).Get(t.Context(), key).Val()
}

func (s testCluster) deleteKey(t *testing.T, key string) {
	require.NoError(t, s.getOwnerClient(t, key).Del(t.Context(), key).Err())
}

func (s testCluster) readPhase(t *testing.T, rule string) phase {
	r, _ := decodeRecord(s.getKey(t, recordKey))
	return r.findEntry(rule).Phase
}

func (s testCluster) applyChange(t *testing.T, change Change) (string, error) {
	var out strings.Builder
	err := change.Apply(t.Context(), s.config, &out)
	return out.String(), err
}

func (s testCluster) openStore(t *testing.T, ownRules ...string) *store {
	ruleStore, err := openStore(t.Context(), s.config)
	require.NoError(t, err)
	t.Cleanup(ruleStore.keyspace.CloseIdle)
	ruleStore.ownRules = ownRules
	return ruleStore
}

// testWatcher is a running Watcher with its latest State.
type testWatcher struct {
	*Watcher
	latest atomic.Pointer[State]
}

// startWatcher runs a Watcher until the test ends, and waits for its first State.
func (s testCluster) startWatcher(t *testing.T, rules ...string) *testWatcher {
	controlPlane := cluster.New(cluster.Options{Config: s.config})
	poller := controlPlane.NewRecordPoller(s.config)
	w := &testWatcher{Watcher: NewWatcher(Options{Poller: poller, KeyMapping: buildKeyMapping(t, rules...)})}
	w.Subscribe(w.latest.Store)
	ctx, cancel := context.WithCancel(t.Context())
	var running sync.WaitGroup
	running.Go(func() { controlPlane.Run(ctx) })
	running.Go(func() { poller.Run(ctx) })
	t.Cleanup(func() {
		cancel()
		running.Wait()
	})
	waitUntil(t, "a first State", func() bool { return w.latest.Load() != nil })
	w.syncRecord()
	return w
}

func (w *testWatcher) syncRecord() {
	done := make(chan struct{})
	w.Sync(func() { close(done) })
	<-done
}

func (w *testWatcher) getErrorReply(key string) string {
	errorReply, _ := w.latest.Load().CheckKey([]byte(key))
	return errorReply
}

func (w *testWatcher) waitUntilReady(t *testing.T) *testWatcher {
	t.Helper()
	waitUntil(t, "ready", func() bool { return w.Ready() == nil })
	return w
}

func (w *testWatcher) waitForErrorReply(t *testing.T, key, text string) {
	t.Helper()
	waitUntil(t, text, func() bool { return strings.Contains(w.getErrorReply(key), text) })
}

func waitUntil(t *testing.T, description string, condition func() bool) {
	t.Helper()
	require.Eventually(t, condition, 30*time.Second, 5*time.Millisecond, description)
}
