package examples_test

import (
	"os/exec"
	"slices"
	"strconv"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/slotwise/slotwise/examples"
	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/test/harness"
)

func TestMain(m *testing.M) { harness.Main(m) }

func TestLibraryMatchesScripts(t *testing.T) {
	expected, err := exec.Command("sh", "make-library.sh").Output()
	require.NoError(t, err)
	require.Equal(t, string(expected), examples.Library, "run: go generate ./examples")
}

func TestThroughProxy(t *testing.T) {
	runCases(t, harness.AcquireSharedCluster(t).StartProxy().Address)
}

func TestOnStandalone(t *testing.T) {
	runCases(t, harness.NewStandalone(t, localcluster.Options{}).Address())
}

func runCases(t *testing.T, address string) {
	harness.Dial(t, address).MustDo("FUNCTION", "LOAD", examples.Library)
	for _, callCommand := range []string{"EVALSHA", "FCALL"} {
		for name, run := range cases {
			t.Run(callCommand+"/"+name, func(t *testing.T) {
				run(t, session{Conn: harness.Dial(t, address), t: t, address: address, callCommand: callCommand, key: "{" + t.Name() + "}"})
			})
		}
	}
}

// session calls the examples with one callCommand, EVALSHA or FCALL, on its own key.
type session struct {
	*harness.Conn
	t                         *testing.T
	address, callCommand, key string
}

func (s session) buildCommand(name string, keys []string, args ...string) []string {
	if s.callCommand == "EVALSHA" {
		name = s.MustDo("SCRIPT", "LOAD", examples.Script(name)).Text
	}
	return slices.Concat([]string{s.callCommand, name, strconv.Itoa(len(keys))}, keys, args)
}

func (s session) expectReply(expected, name string, args ...string) {
	s.t.Helper()
	require.Equal(s.t, expected, s.Do(s.buildCommand(name, []string{s.key}, args...)...).String())
}

// sendConcurrently sends command 200 times over 10 connections, and counts the replies other than rejectedReply.
func (s session) sendConcurrently(command []string, rejectedReply string) int {
	var accepted atomic.Int32
	var group errgroup.Group
	for range 10 {
		conn := harness.Dial(s.t, s.address)
		group.Go(func() error {
			for range 20 {
				reply, err := conn.TryDo(command...)
				if err != nil {
					return err
				}
				if reply.String() != rejectedReply {
					accepted.Add(1)
				}
			}
			return nil
		})
	}
	require.NoError(s.t, group.Wait())
	return int(accepted.Load())
}

var cases = map[string]func(*testing.T, session){
	"stock is never oversold": func(t *testing.T, s session) {
		s.expectReply("-1", "take_stock", "1")
		s.MustDo("SET", s.key, "101")
		s.expectReply("(error) ERR the quantity must be a positive integer", "take_stock", "-5")
		require.Equal(t, 50, s.sendConcurrently(s.buildCommand("take_stock", []string{s.key}, "2"), "-1"))
		s.expectReply("0", "take_stock", "1")
	},
	"stock and sold move together": func(t *testing.T, s session) {
		sold := s.key + "sold"
		sell := s.buildCommand("sell", []string{s.key, sold}, "3")
		s.MustDo("MSET", s.key, "100", sold, "not a count")
		require.True(t, s.Do(sell...).IsError())
		s.MustDo("DEL", sold)
		require.Equal(t, "[97 3]", s.Do(sell...).String())
		require.Equal(t, 32, s.sendConcurrently(sell, "(nil)"))
		require.Equal(t, "[1 99]", s.Do("MGET", s.key, sold).String())
	},
	"the rate limit slides": func(t *testing.T, s session) {
		require.Equal(t, 25, s.sendConcurrently(s.buildCommand("rate_limit", []string{s.key}, "25", "600000"), "0"))
		// Age one call out of the window.
		s.MustDo("ZINCRBY", s.key, "-600000", s.MustDo("ZRANGE", s.key, "0", "0").Strings()[0])
		s.expectReply("1", "rate_limit", "25", "600000")
		s.expectReply("0", "rate_limit", "25", "600000")
		require.Positive(t, s.Do("PTTL", s.key).Int)
	},
	"only its owner releases a lock": func(t *testing.T, s session) {
		s.expectReply("1", "lock_acquire", "first", "60000")
		s.expectReply("0", "lock_acquire", "second", "60000")
		s.expectReply("0", "lock_release", "second")
		s.expectReply("1", "lock_acquire", "first", "600000")
		require.Greater(t, s.Do("PTTL", s.key).Int, int64(60000))
		s.expectReply("1", "lock_release", "first")
		s.expectReply("1", "lock_acquire", "second", "60000")
	},
	"one compare-and-set wins": func(t *testing.T, s session) {
		s.expectReply("0", "compare_and_set", "", "new")
		s.MustDo("SET", s.key, "old", "EX", "600")
		require.Equal(t, 1, s.sendConcurrently(s.buildCommand("compare_and_set", []string{s.key}, "old", "new"), "0"))
		require.Equal(t, "new", s.Do("GET", s.key).Text)
		require.Positive(t, s.Do("TTL", s.key).Int)
	},
	"a counter stops at its cap": func(t *testing.T, s session) {
		require.Equal(t, 70, s.sendConcurrently(s.buildCommand("capped_increment", []string{s.key}, "70"), "(nil)"))
		s.expectReply("71", "capped_increment", "71")
	},
	"only a change renews the expiry": func(t *testing.T, s session) {
		s.expectReply("1", "set_if_changed", "a", "100")
		s.expectReply("0", "set_if_changed", "a", "900")
		require.InDelta(t, 100, s.Do("TTL", s.key).Int, 60)
		s.expectReply("1", "set_if_changed", "b", "900")
		require.InDelta(t, 900, s.Do("TTL", s.key).Int, 60)
	},
}
