package compute

import (
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

// measureLongestSubsequence is the textbook quadratic algorithm.
func measureLongestSubsequence(first, second []byte) int {
	previous := make([]int, len(second)+1)
	for _, b := range first {
		row := make([]int, len(second)+1)
		for j := range second {
			if row[j+1] = max(row[j], previous[j+1]); b == second[j] {
				row[j+1] = previous[j] + 1
			}
		}
		previous = row
	}
	return previous[len(second)]
}

func TestMatchesFormALongestCommonSubsequence(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		drawText := func(label string) []byte {
			length := rapid.IntRange(0, 200).Draw(t, label+"Length")
			return rapid.SliceOfN(rapid.ByteRange('a', 'f'), length, length).Draw(t, label)
		}
		first, second := drawText("first"), drawText("second")
		firstEnd, secondEnd, length := len(first), len(second), 0
		for _, m := range findMatches(first, second) {
			require.Equal(t, first[m.firstStart:][:m.length], second[m.secondStart:][:m.length])
			require.True(t, m.firstStart+m.length <= firstEnd && m.secondStart+m.length <= secondEnd, "matches overlap")
			firstEnd, secondEnd, length = m.firstStart, m.secondStart, length+m.length
		}
		require.Equal(t, measureLongestSubsequence(first, second), length)
	})
}
