package cluster

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/slotwise/slotwise/internal/redisclient"
)

// buildView builds a view from lines of "id flags primary epoch slots...".
func buildView(t require.TestingT, lines ...string) *redisclient.View {
	var text strings.Builder
	for _, line := range lines {
		fields := strings.Fields(line)
		fmt.Fprintf(&text, "%s %s:7000@17000 %s %s 0 0 %s connected %s\r\n", fields[0], fields[0], fields[1], fields[2], fields[3], strings.Join(fields[4:], " "))
	}
	view, err := redisclient.ParseView(text.String())
	require.NoError(t, err)
	return view
}

func TestLayoutDependsOnlyOnSlots(t *testing.T) {
	getLayout := func(lines ...string) uint64 { return hashLayout(buildView(t, lines...).Shards()) }
	base := getLayout("a myself,master - 1 0-9", "b master - 2 10-16383")
	assert.Equal(t, base, getLayout("z master - 7 0-9", "b myself,master - 2 10-16383", "new master - 0"))
	assert.NotEqual(t, base, getLayout("a myself,master - 1 0-10", "b master - 2 11-16383"))
}

func TestStaleViewsAreDetected(t *testing.T) {
	known := buildView(t, "a slave b 5", "b myself,master - 5 0-99", "c master - 2 100-16383")
	for name, c := range map[string]struct {
		lines []string
		stale bool
	}{
		"unchanged":                  {[]string{"b master - 5 0-99", "c myself,master - 2 100-16383"}, false},
		"before the failover":        {[]string{"a myself,master - 1 0-99", "b slave a 1", "c master - 2 100-16383"}, true},
		"the old owner's epoch rose": {[]string{"a master - 5 0-99", "b master - 5", "c myself,master - 2 100-16383"}, true},
		"after another failover":     {[]string{"a myself,master - 6 0-99", "c master - 2 100-16383"}, false},
		"a new node's first view":    {[]string{"n myself,master - 0", "b master - 5 0-99"}, true},
		"the owner released a slot":  {[]string{"b myself,master - 5 0-98", "c master - 2 99-16383"}, false},
	} {
		view := buildView(t, c.lines...)
		assert.Equal(t, c.stale, findConflictingOwner(view, known) != nil, name)
		assert.False(t, c.stale && isBetterView(view, known), name)
	}
}

func TestConflictDetectionMatchesPerSlotComparison(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		// Owner 0 means unassigned, and each other owner's epoch is its number.
		drawView := func() ([]int, *redisclient.View) {
			owners := rapid.SliceOfN(rapid.IntRange(0, 3), 6, 6).Draw(t, "owners")
			lines := []string{"me myself,master - 0", "n1 master - 1", "n2 master - 2", "n3 master - 3"}
			for first := 0; first < len(owners); {
				last := first
				for last+1 < len(owners) && owners[last+1] == owners[first] {
					last++
				}
				if owners[first] > 0 {
					lines[owners[first]] += fmt.Sprintf(" %d-%d", first, last)
				}
				first = last + 1
			}
			return owners, buildView(t, lines...)
		}
		before, known := drawView()
		after, view := drawView()
		expected := false
		for slot := range before {
			expected = expected || after[slot] < before[slot]
		}
		require.Equal(t, expected, findConflictingOwner(view, known) != nil)
	})
}
