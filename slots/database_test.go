package slots_test

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/slotwise/slotwise/slots"
)

func TestDatabaseFormatIsStable(t *testing.T) {
	require.Equal(t, "{.15u2}v1db0001:queues", string(slots.AppendDatabaseKey(nil, []byte("queues"), 1)))
	require.Equal(t, "{.1t2v}v1db9999:{bull}bull:mail", string(slots.AppendDatabaseKey(nil, []byte("{bull}bull:mail"), slots.MaxDatabase)))
	require.Equal(t, "{.????}v1db0012:user:*", string(slots.AppendDatabasePattern(nil, []byte("user:*"), 12)))
}

func TestEverySlotHasADatabaseTag(t *testing.T) {
	for s := range slots.Slot(slots.Count) {
		prefix := slots.AppendDatabasePrefix(nil, s, 1)
		require.Len(t, prefix, slots.DatabasePrefixLength)
		require.Equal(t, s, slots.Of(prefix))
	}
}

func TestDatabaseKeysRoundTrip(t *testing.T) {
	names := rapid.SliceOfN(rapid.SampledFrom([]byte("{}ab:0")), 1, 8)
	databases := rapid.OneOf(rapid.IntRange(1, 2), rapid.IntRange(1, slots.MaxDatabase))
	rapid.Check(t, func(t *rapid.T) {
		base, database, other := names.Draw(t, "base"), databases.Draw(t, "database"), databases.Draw(t, "other")
		stored := slots.AppendDatabaseKey(nil, base, database)
		require.Equal(t, slots.Of(base), slots.Of(stored))
		decoded, decodedDatabase := slots.CutDatabasePrefix(stored)
		require.Equal(t, base, decoded)
		require.Equal(t, database, decodedDatabase)
		require.False(t, slots.HasDatabasePrefix(base))
		require.True(t, slots.Glob([]byte(slots.AllDatabasesPattern), stored))

		pattern := rapid.SliceOfN(rapid.SampledFrom([]byte("{}ab*?")), 0, 3).Draw(t, "pattern")
		pattern = slices.Concat(base[:rapid.IntRange(0, len(base)).Draw(t, "literalLength")], pattern)
		require.Equal(t, other == database && slots.Glob(pattern, decoded), slots.Glob(slots.AppendDatabasePattern(nil, pattern, other), stored))
	})
}

func TestSimilarNamesHaveNoDatabasePrefix(t *testing.T) {
	for _, name := range []string{
		"", "{.0000}v1db0001", "{.0000}v1db0000:k", "{.0000}v1db00x1:k", "{.0000}v2db0001:k", "{00000}v1db0001:k", "{.000}v1db00001:k",
	} {
		require.False(t, slots.HasDatabasePrefix([]byte(name)), name)
	}
	require.True(t, slots.HasDatabasePrefix([]byte("{.0000}v1db0001:")))
}

func TestEmulatedDatabasesKeepTheSlotsOfKeyRules(t *testing.T) {
	rules, err := slots.NewRules([]string{"{job:*}:*", "*db*:{*}:*"})
	require.NoError(t, err)
	naming := rules.WithEmulatedDatabases()
	rapid.Check(t, func(t *rapid.T) {
		name, database := []byte(rapid.StringMatching(`(job:)?[12{}]{0,2}:?a?`).Draw(t, "name")), rapid.IntRange(1, 20).Draw(t, "database")
		basePrefix, baseErr := rules.AppendPrefix(nil, name, 0)
		prefix, err := naming.AppendPrefix(nil, name, database)
		if require.Equal(t, baseErr, err); err != nil {
			return
		}
		stored := slices.Concat(prefix, name)
		require.Equal(t, slots.AppendDatabaseKey(nil, slices.Concat(basePrefix, name), database), stored)
		decoded, decodedDatabase, ok := naming.ClientName(stored)
		require.True(t, ok)
		require.Equal(t, string(name), string(decoded))
		require.Equal(t, database, decodedDatabase)
		require.True(t, slots.MayBeginDatabasePrefix(stored[:rapid.IntRange(0, len(stored)).Draw(t, "headLength")]))
	})
	_, err = rules.AppendPrefix(nil, []byte("v1db0001:.15u2:a"), 0)
	require.ErrorContains(t, err, "reserved for emulated databases")
}
