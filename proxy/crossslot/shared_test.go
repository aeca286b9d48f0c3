package crossslot

import (
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/slots"
)

// parseJSONMGET returns a JSON.MGET of keys and path, and the indexes of its keys.
func parseJSONMGET(keys []string, path string) (parsed *resp.Request, keyIndexes []int) {
	parsed = new(resp.Request)
	parsed.Index(resp.Command(slices.Concat([]string{"JSON.MGET"}, keys, []string{path})...))
	for i := range keys {
		keyIndexes = append(keyIndexes, i+1)
	}
	return parsed, keyIndexes
}

func TestEveryPartEndsWithTheSharedArguments(t *testing.T) {
	argument := rapid.SampledFrom([]string{"", "a", "{a}2", "b", "$", "\r\n$1\r\n"})
	rapid.Check(t, func(t *rapid.T) {
		keys, path := rapid.SliceOfN(argument, 2, 8).Draw(t, "keys"), argument.Draw(t, "path")
		parsed, keyIndexes := parseJSONMGET(keys, path)
		frames := make([][]byte, len(keys))
		parts, _ := new(Splitter).Split(parsed, keyIndexes, nil, func(index int) *[]byte { return &frames[index] })
		for i, part := range parts {
			partKeys := slices.DeleteFunc(slices.Clone(keys), func(key string) bool { return slots.Of([]byte(key)) != part.Slot })
			expected, _ := parseJSONMGET(partKeys, path)
			require.Equal(t, string(expected.Frame), string(frames[i]))
		}
	})
}

func TestCheckSizeBoundsTheCopiesOfSharedArguments(t *testing.T) {
	path := strings.Repeat("x", 1<<20)
	require.Empty(t, CheckSize(parseJSONMGET(make([]string, 15), path)))
	require.Contains(t, CheckSize(parseJSONMGET(make([]string, 16), path)), "for each of 16 keys, which exceeds 16 MiB")
}
