package status

import (
	"encoding/json"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/cluster"
	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/internal/redisclient"
)

func TestRun(t *testing.T) {
	ctx := t.Context()
	servers, err := localcluster.Start(ctx, localcluster.Options{NodeTimeout: time.Minute})
	require.NoError(t, err)
	defer servers.Close()
	nodes, config := servers.Nodes(), redisclient.Config{Seeds: servers.Addresses()}
	require.NoError(t, servers.RunOnPrimaries(ctx, "FUNCTION", "LOAD", "#!lua name=stock\nredis.register_function('get', function() end)"))

	var out strings.Builder
	require.NoError(t, Run(ctx, config, &out, false))
	assert.Regexp(t, `1 +primary +`+nodes[0].Address()+` +ok +1 +0-\d+ \(\d+\)\n`, out.String())
	assert.Contains(t, out.String(), "Healthy")

	require.NoError(t, nodes[0].Client().FunctionFlush(ctx).Err())
	out.Reset()
	require.ErrorIs(t, Run(ctx, config, &out, false), ErrUnhealthy)
	assert.Contains(t, out.String(), "missing from "+nodes[0].Address())
	libraries, err := nodes[0].Client().FunctionList(ctx, redis.FunctionListQuery{}).Result()
	require.NoError(t, err)
	assert.Empty(t, libraries, "status must not copy libraries")

	nodes[2].Kill()
	out.Reset()
	require.ErrorIs(t, Run(ctx, config, &out, true), ErrUnhealthy)
	var r report
	require.NoError(t, json.Unmarshal([]byte(out.String()), &r))
	assert.False(t, r.Healthy)
	assert.Equal(t, 16384, r.CoveredSlots)
	assert.Equal(t, []string{}, r.Shards[0].Libraries)
	assert.Equal(t, []string{"stock"}, r.Shards[1].Libraries)
	assert.Nil(t, r.Shards[2].Libraries)
	assert.Equal(t, unreachable, r.Shards[2].Primary.Health)
	assert.Len(t, r.Drift, 1)
	assert.Len(t, r.Problems, 2)

	require.NoError(t, servers.Close())
	out.Reset()
	err = Run(ctx, config, &out, true)
	require.ErrorContains(t, err, "connection refused")
	assert.NotErrorIs(t, err, ErrUnhealthy)
	assert.Empty(t, out.String())
}

func TestTableOfAnUnhealthyCluster(t *testing.T) {
	fragments := []redisclient.Range{{First: 0, Last: 1}, {First: 3, Last: 3}, {First: 5, Last: 5}, {First: 7, Last: 7}, {First: 9, Last: 9}}
	table := newReport(&cluster.Inspection{Shards: []*redisclient.Shard{
		{Primary: &redisclient.Node{Address: "a:1", Busy: true}, Replicas: []*redisclient.Node{{Address: "b:1", Failed: true}}, Slots: fragments},
		{Primary: &redisclient.Node{Address: "c:1"}},
	}}).formatTable()
	for _, expected := range []string{`a:1 +busy +\? +0-1,3,5,7,\.\.\. \(6\)`, `replica +b:1 +failed`, `c:1 +ok +\? +none`, "16378 of 16384 slots have no owner", "SCRIPT KILL"} {
		assert.Regexp(t, expected, table)
	}
}
