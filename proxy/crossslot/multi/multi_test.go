package multi

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/slotwise/slotwise/internal/resp"
)

func TestPlanRounds(t *testing.T) {
	write := func(part int, key string) Command { return Command{part, Writes, []byte(key)} }
	push := func(part int, key string) Command { return Command{part, Writes | Pushes, []byte(key)} }
	barrier := Command{Part: 1, Effect: Writes | Publishes | MayUseAnyKey}
	for name, test := range map[string]struct {
		commands []Command
		expected [][]int
	}{
		"writes":              {[]Command{write(0, "a"), write(1, "b"), {Part: 2}}, [][]int{{0, 1, 2}}},
		"push after write":    {[]Command{write(0, "a"), push(1, "b")}, [][]int{{0}, {1}}},
		"push before write":   {[]Command{push(0, "a"), write(1, "b")}, [][]int{{1}, {0}}},
		"rewritten lists":     {[]Command{write(0, "a"), push(0, "a"), write(1, "b"), push(1, "b"), write(1, "b")}, [][]int{{0, 1}}},
		"write beside a push": {[]Command{push(0, "a"), write(1, "job"), push(1, "b"), push(0, "a")}, [][]int{{1}, {0}}},
		"cycle":               {[]Command{write(0, "x"), write(1, "y"), push(0, "a"), push(1, "b")}, [][]int{{0, 1}}},
		"publishes":           {[]Command{{0, Publishes, nil}, {1, PublishesToShard, nil}, push(2, "a"), write(3, "b")}, [][]int{{3}, {2}, {1}, {0}}},
		"call without keys":   {[]Command{write(0, "a"), barrier, {Part: 2}}, [][]int{{0}, {1}, {2}}},
	} {
		partCount := len(slices.Concat(test.expected...))
		assert.Equal(t, test.expected, PlanRounds(partCount, slices.Values(test.commands)), name)
	}
}

func TestRoundsKeepEveryOrderThatHasNoReverse(t *testing.T) {
	const partCount = 5
	effects := rapid.SampledFrom([]Effect{0, Writes, Writes, Pushes, Pushes, PublishesToShard})
	rapid.Check(t, func(t *rapid.T) {
		commands := rapid.SliceOfN(rapid.Custom(func(t *rapid.T) Command {
			return Command{Part: rapid.IntRange(0, partCount-1).Draw(t, "part"), Effect: effects.Draw(t, "effect")}
		}), 0, 12).Draw(t, "commands")
		var followsWrite [partCount][partCount]bool
		var hasPublish bool
		for i, earlier := range commands {
			hasPublish = hasPublish || earlier.Effect == PublishesToShard
			for _, later := range commands[i:] {
				if earlier.Effect == Writes && later.Effect > Writes {
					followsWrite[later.Part][earlier.Part] = true
				}
			}
		}
		rounds := PlanRounds(partCount, slices.Values(commands))
		require.ElementsMatch(t, []int{0, 1, 2, 3, 4}, slices.Concat(rounds...))
		findRound := func(part int) int {
			return slices.IndexFunc(rounds, func(round []int) bool { return slices.Contains(round, part) })
		}
		hasPush := func(part int) bool {
			return slices.ContainsFunc(commands, func(c Command) bool { return c.Part == part && c.Effect == Pushes })
		}
		for later := range partCount {
			for earlier := range partCount {
				// A push that a publish must follow can also give the reverse order.
				if followsWrite[later][earlier] && !followsWrite[earlier][later] && (!hasPublish || !hasPush(later)) {
					require.Less(t, findRound(earlier), findRound(later))
				}
			}
		}
	})
}

func TestOrderAfterSources(t *testing.T) {
	assert.Equal(t, [][]int{{1, 2}, {0}, {3}}, OrderAfterSources([][]int{{0, 1, 2}, {3}}, map[int][]int{0: {1, 2}}))
	assert.Equal(t, [][]int{{1}, {4}, {2}, {0}, {3}}, OrderAfterSources([][]int{{0, 1}, {2, 3}, {4}}, map[int][]int{0: {2}, 2: {4}}))
}

func TestResultsReportEachOutcome(t *testing.T) {
	const counts = " (the transaction was split by slot; parts run: 1, not run: 2, unknown: 1)\r\n"
	results := NewResults([][]byte{
		[]byte("*4\r\n:1\r\n:2\r\n:3\r\n:4\r\n"), resp.Error(resp.ExecAbortPrefix + "OOM"), resp.Error("ERR outcome unknown: lost"), nil,
	})
	require.False(t, results.HasRunNothing())
	assert.Equal(t, ":1\r\n", string(results.ReadResult(0)))
	assert.Equal(t, "-ERR not run: OOM"+counts, string(results.ReadResult(1)))
	assert.Equal(t, "-ERR outcome unknown: lost"+counts, string(results.ReadResult(2)))
	assert.Equal(t, "-ERR not run: "+skippedCause+counts, string(results.ReadResult(3)))

	_, failure := results.ReadPieces("del", true, []int32{1, 0})
	assert.Equal(t, "-ERR 'del' is only partly done, in 1 of its 2 slots: OOM"+counts, string(failure))
	_, failure = results.ReadPieces("del", true, []int32{0, 1, 2})
	assert.Equal(t, "-ERR outcome unknown: lost"+counts, string(failure))
	assert.Equal(t, ":4\r\n", string(results.ReadResult(0)))

	assert.True(t, NewResults([][]byte{resp.Error("CLUSTERDOWN not run"), nil}).HasRunNothing())
}
