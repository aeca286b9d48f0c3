package redisclient_test

import (
	"slices"
	"strconv"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/test/harness"
)

func TestKeepalivesStartOnceTheServerHasClosedAnIdleConnection(t *testing.T) {
	t.Parallel()
	server := harness.NewStandalone(t, localcluster.Options{})
	pool, router := redisclient.NewPool(redisclient.Config{}), &redisclient.Router{DefersKeepalives: true}
	defer pool.CloseIdle()
	defer router.CloseIdle()
	// readClientIDs uses each connection once, and returns their IDs.
	readClientIDs := func() (ids []string) {
		require.NoError(t, pool.WithClient(t.Context(), server.Address(), "", func(client *redis.Client) error {
			id, err := client.ClientID(t.Context()).Result()
			ids = append(ids, strconv.FormatInt(id, 10))
			return err
		}))
		reply, err := router.DoOnNode(t.Context(), &redisclient.Node{Address: server.Address()}, 0, "CLIENT", "ID")
		require.NoError(t, err)
		return append(ids, strconv.FormatInt(resp.Int(reply), 10))
	}
	// waitForClient waits until isExpected accepts the age and idle time of the connection with id, in seconds.
	waitForClient := func(id string, isExpected func(age, idleTime int) bool) {
		harness.WaitUntil(t, "the state of connection "+id, func() bool {
			info := redis.NewClientInfoCmd(t.Context(), "CLIENT", "LIST", "ID", id)
			require.NoError(t, server.Client().Process(t.Context(), info))
			return isExpected(int(info.Val().Age.Seconds()), int(info.Val().Idle.Seconds()))
		})
	}
	for _, id := range readClientIDs() {
		waitForClient(id, func(_, idleTime int) bool { return idleTime >= 2 })
		require.NoError(t, server.Client().ClientKillByFilter(t.Context(), "ID", id).Err())
	}
	for _, id := range readClientIDs() {
		waitForClient(id, func(age, idleTime int) bool { return age >= 2 && idleTime == 0 })
	}
}

func TestJitterOnlyShortensAnInterval(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		interval := time.Duration(rapid.Int64Range(0, int64(time.Hour)).Draw(t, "interval"))
		result := redisclient.ApplyJitter(interval)
		require.LessOrEqual(t, result, interval)
		require.GreaterOrEqual(t, result, interval-interval/5)
	})
}

func TestPollsConvergeOnCommonTicks(t *testing.T) {
	now := time.Now()
	synctest.Test(t, func(t *testing.T) {
		time.Sleep(time.Until(now)) // the fake clock starts before the first tick
		const interval = 500 * time.Millisecond
		deadline := time.Now().Add(20 * interval)
		wakeTimes := make([]time.Time, 5)
		var polls sync.WaitGroup
		for index := range wakeTimes {
			polls.Go(func() {
				for time.Sleep(time.Duration(index) * interval / 5); wakeTimes[index].Before(deadline); wakeTimes[index] = time.Now() {
					time.Sleep(time.Millisecond) // the poll
					time.Sleep(redisclient.ApplyJitter(interval))
				}
			})
		}
		polls.Wait()
		require.Len(t, slices.CompactFunc(wakeTimes, time.Time.Equal), 1)
	})
}
