package pubsub

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/slotwise/slotwise/slots"
)

func FuzzParseEvent(f *testing.F) {
	for _, seed := range [][2]string{
		{"__keyspace@0__:k", "set"}, {"__keyevent@12__:del", "k"}, {"__subkeyspace@0__:k", "hset|1:f"},
		{"__subkeyevent@0__:hset", "3:a|b|1:f"}, {"__subkeyspaceitem@0__:k\nf\ng", "hset"}, {"__subkeyspaceevent@0__:hset|a|b", "1:f"},
		{"__subkeyevent@0__:hset", "9:k|"}, {"__subkeyevent@0__:hset", "-1:|"}, {"__keyspace@01__:k", "set"}, {"__keyspace@-0__:k", "set"},
	} {
		f.Add([]byte(seed[0]), []byte(seed[1]))
	}
	f.Fuzz(func(t *testing.T, channel, payload []byte) {
		if event, isEvent := parseEvent(channel, payload); isEvent {
			formattedChannel, formattedPayload := formatEvent(event)
			require.Equal(t, string(channel), string(formattedChannel))
			require.Equal(t, string(payload), string(formattedPayload))
			require.True(t, IsEventChannel(channel))
		}
	})
}

func drawEvent(t *rapid.T) keyspaceEvent {
	event := keyspaceEvent{
		eventType: eventType(rapid.IntRange(0, len(eventPrefixes)-1).Draw(t, "type")),
		database:  rapid.SampledFrom([]int{0, 0, 1, 10}).Draw(t, "database"),
		key:       []byte(rapid.SampledFrom([]string{"", "a", "item:1:h", "a|b", "0", "x@0__:a"}).Draw(t, "key")),
		keyless:   []byte("hset"),
	}
	switch event.eventType {
	case subkeyevent:
		event.afterKey = []byte("|1:f")
	case subkeyspaceitem:
		event.afterKey = []byte("\nf")
	case subkeyspaceevent:
		event.beforeKey = []byte("hset|")
	}
	return event
}

// drawMatchingPattern replaces random ranges of channel with wildcards.
func drawMatchingPattern(t *rapid.T, channel string) string {
	var pattern strings.Builder
	for len(channel) > 0 {
		length := rapid.IntRange(1, len(channel)).Draw(t, "length")
		switch rapid.IntRange(0, 5).Draw(t, "element") {
		case 0, 1:
			pattern.WriteString("*")
		case 2:
			pattern.WriteString("?" + channel[1:length])
		default:
			pattern.WriteString(channel[:length])
		}
		channel = channel[length:]
	}
	return pattern.String() + rapid.SampledFrom([]string{"", "*"}).Draw(t, "suffix")
}

func TestSubscriptionsAreClassifiedWithoutLosingEvents(t *testing.T) {
	namespace, err := slots.NewNamespace("shop")
	require.NoError(t, err)
	rules, err := slots.NewRules([]string{"{item:*}:*"})
	require.NoError(t, err)
	rapid.Check(t, func(t *rapid.T) {
		for range 50 {
			mapping, event := rapid.SampledFrom([]*slots.Naming{nil, namespace, rules}).Draw(t, "mapping"), drawEvent(t)
			channel, payload := formatEvent(event)
			stored, ok := event.toStoredForm(mapping)
			require.True(t, ok)
			storedChannel, storedPayload := formatEvent(stored)

			parsed, isEvent := parseEvent(storedChannel, storedPayload)
			restored, isVisible := parsed.toClientForm(mapping)
			restoredChannel, restoredPayload := formatEvent(restored)
			require.True(t, isEvent && isVisible)
			require.Equal(t, []string{string(channel), string(payload)}, []string{string(restoredChannel), string(restoredPayload)})

			for kind, name := range []string{Channel: string(channel), Pattern: drawMatchingPattern(t, string(channel))} {
				require.True(t, mayMatchEvents(Kind(kind), name), name)
				if isUnaffectedByMapping(mapping, Kind(kind), name) {
					require.True(t, matchesChannel(Kind(kind), name, storedChannel), "%q does not match %q", name, storedChannel)
				}
			}
		}
	})
}
