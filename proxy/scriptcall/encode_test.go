package scriptcall

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/recordstore"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/internal/scripts"
	"github.com/slotwise/slotwise/slots"
)

func TestGuardKeyIsInTheSlotOfItsKey(t *testing.T) {
	longKey := strings.Repeat("k", maxGuardPrefix)
	for key, isPrefix := range map[string]bool{
		"": true, "a": true, "a}": true, "{a}": true, "x{a}y{b}": true, "{{a}}": true, "}{a}": true, longKey: true,
		"{": false, "{a": false, "{}": false, "{}{a}": false, "}{": false, longKey + "k": false, longKey + "{a}": false,
	} {
		slot := slots.Of([]byte(key))
		guardKey := resp.Text(AppendGuardKey(nil, []byte(key), slot))
		require.Equal(t, slot, slots.Of(guardKey), "key %q", key)
		require.True(t, strings.HasSuffix(string(guardKey), recordstore.GuardSuffix), "key %q", key)
		require.True(t, !isPrefix || strings.HasPrefix(string(guardKey), key), "guard key %q must start with %q", guardKey, key)
	}
}

func TestEncodeAndAppendGuardedOneKeyAgree(t *testing.T) {
	registry, err := scripts.NewRegistry(scripts.Options{})
	require.NoError(t, err)
	defer registry.Close()
	bodies := []string{"return redis.call('GET', KEYS[1])", "redis.call('DEL', KEYS[1]) return redis.call('INCR', KEYS[1])"}
	rapid.Check(t, func(t *rapid.T) {
		script := registry.Prepare([]byte(rapid.SampledFrom(bodies).Draw(t, "body")))
		key, byBody := rapid.StringMatching(`[ab{}\r\n]{0,12}`).Draw(t, "key"), rapid.Bool().Draw(t, "by body")
		argv, slot := rapid.SliceOfN(rapid.String(), 0, 8).Draw(t, "ARGV"), slots.Of([]byte(key))
		var parsed resp.Request
		parsed.Index(resp.Command(append([]string{"evalsha", string(script.Original.SHA), "1", key}, argv...)...))
		expected := []string{"EVALSHA", string(script.Wrapped.SHA), "2", key, string(resp.Text(AppendGuardKey(nil, []byte(key), slot)))}
		if byBody {
			expected[0], expected[1] = "EVAL", string(script.Wrapped.Body)
		}
		expectedFrame := string(resp.Command(append(expected, argv...)...))

		call := New(commands.Builtin().Lookup(parsed.Args), &parsed, 1, 1)
		call.SetScript(script)
		head, tail := call.Encode(nil, parsed.Frame, []byte(key), slot, Encoding{ByBody: byBody, ForceWrapped: true, Guarded: true})
		require.Equal(t, expectedFrame, string(head)+string(tail))
		require.Equal(t, expectedFrame, string(AppendGuardedOneKey(nil, parsed.Frame, script, slot, byBody)))
	})
}
