package slots_test

import (
	"regexp"
	"testing"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/slots"
)

// startSlotOracle returns a function that runs CLUSTER KEYSLOT on a real node, which needs no slots for that.
func startSlotOracle(t *testing.T) func(t require.TestingT, keys ...string) []slots.Slot {
	t.Helper()
	ctx := t.Context()
	node, err := localcluster.StartStandalone(ctx, localcluster.Options{Args: []string{"--cluster-enabled", "yes"}})
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, node.Close()) })
	return func(t require.TestingT, keys ...string) (found []slots.Slot) {
		pipeline := node.Client().Pipeline()
		var replies []*redis.IntCmd
		for _, key := range keys {
			replies = append(replies, pipeline.ClusterKeySlot(ctx, key))
		}
		_, err := pipeline.Exec(ctx)
		require.NoError(t, err)
		for _, reply := range replies {
			found = append(found, slots.Slot(reply.Val()))
		}
		return found
	}
}

func TestOfAndTagAgreeWithTheServer(t *testing.T) {
	querySlots := startSlotOracle(t)
	key := rapid.SliceOfN(rapid.OneOf(rapid.SampledFrom([]byte("{}")), rapid.Byte(), rapid.Byte()), 0, 80)
	rapid.Check(t, func(t *rapid.T) {
		for _, key := range rapid.SliceOfN(key, 10, 10).Draw(t, "keys") {
			require.Equal(t, querySlots(t, string(key))[0], slots.Of(key), "%q", key)
			if tag, ok := slots.Tag(key); ok {
				require.Equal(t, querySlots(t, "{"+string(tag)+"}other")[0], slots.Of(key), "%q", key)
			}
		}
	})
}

func TestTag(t *testing.T) {
	for key, expected := range map[string]string{
		"": "", "plain": "", "{": "", "}{": "", "{}": "", "{}{a}": "", "{open": "",
		"{a}": "a", "x{a}y{b}": "a", "}{a}": "a", "{{a}}": "{a", "{\x00\xff}": "\x00\xff",
	} {
		tag, ok := slots.Tag([]byte(key))
		assert.Equal(t, expected, string(tag), "%q", key)
		assert.Equal(t, expected != "", ok, "%q", key)
	}
}

func TestTagForReachesEverySlot(t *testing.T) {
	var keys []string
	for slot := range slots.Slot(slots.Count) {
		keys = append(keys, "{"+slots.TagFor(slot)+"}key")
	}
	shape := regexp.MustCompile(`^[0-9a-z]{1,4}$`)
	for expected, actual := range startSlotOracle(t)(t, keys...) {
		require.Equal(t, slots.Slot(expected), actual, keys[expected])
		require.Regexp(t, shape, slots.TagFor(actual))
	}
}
