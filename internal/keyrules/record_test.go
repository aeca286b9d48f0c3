package keyrules

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

const formatVersion1 = `{"format":1,"generation":9,"rules":[{"rule":"{b}:*","state":"active","added":1,"changed":9},` +
	`{"rule":"{a}:*","state":"pending","added":2,"changed":2}]}`

func TestRecordFormat(t *testing.T) {
	r, err := decodeRecord(formatVersion1)
	require.NoError(t, err)
	require.Equal(t, []entry{{"{b}:*", active, 1, 9}, {"{a}:*", pending, 2, 2}}, r.Rules)
	require.Equal(t, formatVersion1, r.encodeJSON()) //nolint:testifylint // the exact bytes are the format

	_, err = decodeRecord(`{"rules":"of a new type","format":2}`)
	require.ErrorIs(t, err, errNewerFormat)
	for _, text := range []string{
		"x", "null", "{}", formatVersion1[:50],
		`{"format":1,"generation":1,"rules":[{"rule":"no braces","state":"active"}]}`,
		`{"format":1,"generation":1,"rules":[{"rule":"{a}","state":"odd"}]}`,
		`{"format":1,"generation":1,"rules":[{"rule":"{a}","state":"active","changed":2}]}`,
	} {
		_, err := decodeRecord(text)
		require.ErrorIs(t, err, errCorrupt, text)
	}
}

func TestRetiredRulesAreBounded(t *testing.T) {
	r := buildRecord("{kept}*")
	for i := range 2 * maxRetired {
		r = r.withPhase(fmt.Sprintf("{%d}*", i), removed)
	}
	require.Len(t, r.Rules, 1+maxRetired)
	require.Equal(t, active, r.findEntry("{kept}*").Phase)
	require.Empty(t, r.findEntry("{0}*").Phase)
}

func TestMergingAnOlderRecordChangesNothing(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		history := []record{{}}
		for _, rule := range append(ruleListGenerator.Draw(t, "first"), ruleListGenerator.Draw(t, "then")...) {
			next := rapid.SampledFrom([]phase{pending, active, adding, removing, removed, withdrawn}).Draw(t, "phase")
			history = append(history, history[len(history)-1].withPhase(rule, next))
		}
		latest, old := history[len(history)-1], rapid.SampledFrom(history).Draw(t, "old")
		require.Equal(t, latest, latest.mergeRecord(old))
		require.Equal(t, latest, old.mergeRecord(latest))
	})
}

func FuzzDecodeRecord(f *testing.F) {
	f.Add(formatVersion1)
	f.Fuzz(func(t *testing.T, text string) {
		if r, err := decodeRecord(text); err == nil {
			decoded, err := decodeRecord(r.encodeJSON())
			require.NoError(t, err)
			require.Equal(t, r, decoded)
			require.Equal(t, len(r.listLiveEntries()) == 0, newState(nil, r, true, nil).MatchesRecord())
		}
	})
}
