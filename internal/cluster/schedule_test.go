package cluster

import (
	"io"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/slotwise/slotwise/internal/redisclient"
)

func TestScheduleLimitsChecksDuringAnOutageAndDropsNoRequest(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		s, now := refreshSchedule{interval: time.Second}, time.Unix(1e9, 0)
		var fullCheckAt, primariesCheckedAt time.Time
		isRequestPending := false
		for range 200 {
			now = now.Add(time.Duration(rapid.IntRange(1, 1000).Draw(t, "milliseconds")) * time.Millisecond)
			if rapid.Bool().Draw(t, "isRequested") {
				s.addRequest("")
				isRequestPending = true
			}
			hasUnhealthyOwner := rapid.Bool().Draw(t, "hasUnhealthyOwner")
			scope := s.takeScope(now, hasUnhealthyOwner)
			if scope.full {
				require.GreaterOrEqual(t, now.Sub(fullCheckAt), 4*time.Second)
				fullCheckAt = now
			}
			require.Less(t, now.Sub(fullCheckAt), 5*time.Second)
			isAllowed := !hasUnhealthyOwner || now.Sub(primariesCheckedAt) >= 3*time.Second
			require.Equal(t, scope.full || isRequestPending && isAllowed, scope.primaries)
			if scope.primaries {
				primariesCheckedAt, isRequestPending = now, false
			}
		}
	})
}

func TestHintsSelectAllPrimariesOnlyBeyondTheirLimit(t *testing.T) {
	s, now := refreshSchedule{interval: time.Second}, time.Now()
	s.takeScope(now, false)
	for _, hint := range []string{"a:1", "b:1", "a:1"} {
		s.addRequest(hint)
	}
	require.Equal(t, refreshScope{hints: []string{"b:1", "a:1"}}, s.takeScope(now, false))
	for port := range maxHintCount + 1 {
		s.addRequest("a:" + strconv.Itoa(port))
	}
	scope := s.takeScope(now, false)
	require.True(t, scope.primaries)
	require.Len(t, scope.hints, maxHintCount)
}

func TestBackoffGrowsUntilTheTopologyChanges(t *testing.T) {
	s, startedAt := refreshSchedule{interval: time.Second}, time.Now()
	require.LessOrEqual(t, s.getBackoff(startedAt, false), minRefreshInterval)
	require.InDelta(t, 0.9*float64(maxRefreshBackoff), s.getBackoff(startedAt.Add(time.Minute), true), 0.11*float64(maxRefreshBackoff))
	require.LessOrEqual(t, s.getBackoff(startedAt.Add(2*time.Minute), false), minRefreshInterval)
}

func TestOnlyOwnersOfSlotsCountAsUnhealthy(t *testing.T) {
	require.False(t, New(Options{}).hasUnhealthyOwner(), "without a topology")
	healthy := nodeHealth{recoveryCount: 1}
	for name, c := range map[string]struct {
		health   nodeHealth
		isFailed bool
	}{
		"healthy":       {health: healthy},
		"never checked": {},
		"failed":        {health: healthy, isFailed: true},
		"unreachable":   {health: nodeHealth{recoveryCount: 1, err: io.EOF}},
		"unresponsive":  {health: nodeHealth{recoveryCount: 1, unresponsive: true}},
	} {
		plane, node, other := New(Options{}), &redisclient.Node{ID: "node", Failed: c.isFailed}, &redisclient.Node{ID: "other"}
		plane.health.nodes = map[string]nodeHealth{node.ID: c.health, other.ID: healthy}
		owned := []redisclient.Range{{Last: 1}}
		plane.publishShards([]*redisclient.Shard{{Primary: node, Slots: owned}})
		require.Equal(t, name != "healthy", plane.hasUnhealthyOwner(), name)
		plane.publishShards([]*redisclient.Shard{{Primary: other, Slots: owned}, {Primary: node}})
		require.False(t, plane.hasUnhealthyOwner(), "%s, without slots", name)
		plane.publishShards([]*redisclient.Shard{{Primary: other, Replicas: []*redisclient.Node{node}, Slots: owned}})
		require.False(t, plane.hasUnhealthyOwner(), "%s, as a replica", name)
	}
}
