package pubsub

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/slotwise/slotwise/slots"
)

func TestEventsOfEmulatedDatabasesHaveASource(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		for range 50 {
			event := drawEvent(t)
			event.database = rapid.SampledFrom([]int{1, 10, slots.MaxDatabase}).Draw(t, "database")
			stored := event
			stored.database, stored.key = 0, slots.AppendDatabaseKey(nil, event.key, event.database)
			channel, _ := formatEvent(event)
			storedChannel, _ := formatEvent(stored)
			restored, isVisible := stored.toClientForm(nil)
			require.True(t, isVisible && restored.database == event.database && slices.Equal(restored.key, event.key))

			for kind, name := range []string{Channel: string(channel), Pattern: drawMatchingPattern(t, string(channel))} {
				subscribed := topic{kind: Kind(kind), name: name, matchesStoredEvents: true, emulatedSource: chooseEmulatedSource(Kind(kind), name)}
				if subscribed.usesAuxiliarySource(&stored) {
					require.True(t, matchesChannel(Pattern, subscribed.emulatedSource.pattern, storedChannel), "the source of %q misses %q", name, storedChannel)
				} else {
					require.True(t, matchesChannel(Kind(kind), name, storedChannel), "%q misses %q", name, storedChannel)
				}
			}
		}
	})
}

func TestCommonSubscriptionsNeedNoSecondSource(t *testing.T) {
	for _, name := range []string{"*", "__key*__:*", "__key*@0__:*", "__keyspace@0__:job:*", "__keyevent@*__:expired", "__keyspace@*__:*"} {
		require.Zero(t, chooseEmulatedSource(Pattern, name), name)
	}
}
