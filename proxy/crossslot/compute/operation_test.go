package compute

import (
	"bytes"
	"fmt"
	"maps"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/resp"
)

var newestDialect = Dialect{hasShortDoubles: true, hasAggregateCount: true, hasExtendedBitOp: true, hasStrictSortWeights: true, HasTaggedSortPatterns: true}

// fakeKey is a value of the type typeName. A collection has the integers from 0 to size-1, and each has itself plus
// one half as its score. A string has size times "x".
type fakeKey struct {
	typeName string
	size     int
}

type fakeKeyspace map[string]fakeKey

// answerQuery returns a server's RESP2 reply to query.
func (keys fakeKeyspace) answerQuery(query Query) []byte {
	args := resp.Elements(query.Frame)
	name, key := string(resp.Text(args[0])), keys[string(query.Key)]
	expectedType, size := "set", key.size
	switch name {
	case "TYPE":
		return fmt.Appendf(nil, "+%s\r\n", key.typeName)
	case "ZCARD", "ZRANGE", "ZMSCORE":
		expectedType = "zset"
	case "STRLEN", "GETRANGE", "GET":
		expectedType = "string"
	}
	if key.typeName != "" && key.typeName != expectedType {
		return wrongTypeReply
	}
	switch name {
	case "SCARD", "ZCARD", "STRLEN":
		return resp.Integer(int64(size))
	case "SMISMEMBER", "ZMSCORE":
		return key.lookUpMembers(args[2:], name == "ZMSCORE")
	case "SRANDMEMBER":
		size = min(size, int(resp.Int(args[2])))
	case "ZRANGE", "GETRANGE":
		if end := int(resp.Int(args[3])); end >= 0 {
			size = min(size, end+1)
		}
	}
	if expectedType == "string" {
		return resp.Bulk(strings.Repeat("x", size))
	}
	var elements [][]byte
	for i := range size {
		if elements = append(elements, resp.Bulk(strconv.Itoa(i))); name == "ZRANGE" {
			elements = append(elements, resp.Bulk(strconv.Itoa(i)+".5"))
		}
	}
	return resp.Array(elements...)
}

func (key fakeKey) lookUpMembers(members [][]byte, hasScores bool) []byte {
	var elements [][]byte
	for _, member := range members {
		present, absent := resp.Integer(1), resp.Integer(0)
		if hasScores {
			present, absent = resp.Bulk(string(resp.Text(member))+".5"), resp.RESP2.Null()
		}
		if int(resp.Int(member)) >= key.size {
			present = absent
		}
		elements = append(elements, present)
	}
	return resp.Array(elements...)
}

// readSources runs an attempt of op up to Finish. Each round reads the next of keyspaces, and the last one is reused.
// It returns the name and key of each round's queries.
func readSources(op *Operation, keyspaces ...fakeKeyspace) (rounds []string) {
	for queries := op.Begin(); len(queries) > 0; {
		var replies [][]byte
		var names []string
		for _, query := range queries {
			replies = append(replies, keyspaces[min(len(rounds), len(keyspaces)-1)].answerQuery(query))
			names = append(names, fmt.Sprintf("%s %s", resp.Text(resp.Elements(query.Frame)[0]), query.Key))
		}
		rounds, queries = append(rounds, strings.Join(names, ", ")), op.Continue(replies)
	}
	return rounds
}

func mustParse(t testing.TB, command string) *Operation {
	op, failure := Parse(bytes.Fields([]byte(command)), resp.RESP2, newestDialect)
	require.Empty(t, string(failure))
	return op
}

// formatReply returns the text of a reply, or the texts of its elements.
func formatReply(reply []byte) string {
	if reply[0] != '*' {
		return string(resp.Text(reply))
	}
	var texts []string
	for _, element := range resp.Elements(reply) {
		texts = append(texts, formatReply(element))
	}
	return strings.Join(texts, " ")
}

var sampleKeys = fakeKeyspace{
	"tiny": {"set", 2}, "medium": {"set", 300}, "huge": {"set", 5000},
	"ztiny": {"zset", 2}, "zhuge": {"zset", 5000},
	"short": {"string", 3}, "long": {"string", 100_000},
}

func TestOnlyNecessaryValuesAreRead(t *testing.T) {
	for _, test := range []struct{ command, laterRounds, reply string }{
		{"SUNION tiny missing tiny", "", "0 1"},
		{"SUNIONCARD 2 tiny huge", "SMEMBERS huge", "5000"},
		{"SUNIONCARD 2 tiny medium LIMIT 7", "SMEMBERS medium", "7"},
		{"SINTER huge tiny medium", "SMISMEMBER huge, SMISMEMBER medium", "0 1"},
		{"SINTERCARD 2 huge medium", "SMEMBERS medium; SMISMEMBER huge", "300"},
		{"SINTER huge missing", "", ""},
		{"SDIFF tiny huge", "SMISMEMBER huge", ""},
		{"SDIFF huge medium huge", "", ""},
		{"SDIFFCARD 2 huge medium", "SMEMBERS huge, SMEMBERS medium", "4700"},
		{"ZINTER 2 zhuge ztiny WITHSCORES", "ZMSCORE zhuge", "0 1 1 3"},
		{"ZINTER 2 huge ztiny WITHSCORES", "TYPE huge, SCARD huge, SRANDMEMBER huge; SMISMEMBER huge", "0 1.5 1 2.5"},
		{"ZUNION 2 zhuge ztiny BAD", "", "ERR syntax error"},
		{"SUNION huge short", "", formatReply(wrongTypeReply)},
		{"LCS long short", "GET long", "xxx"},
		{"LCS long long", "", formatReply(lcsTooLargeReply)},
		{"BITOP OR result short long", "GET long", "100000"},
	} {
		op := mustParse(t, test.command)
		readSources(op, fakeKeyspace{"tiny": {"zset", 1}, "huge": {"set", 1}}) // an attempt that must leave no state
		assert.Equal(t, test.laterRounds, strings.Join(readSources(op, sampleKeys)[1:], "; "), test.command)
		assert.Equal(t, test.reply, formatReply(op.Finish().Reply), test.command)
	}
}

func TestKeyThatChangesBetweenRoundsIsSeenAtOneInstant(t *testing.T) {
	for _, test := range []struct {
		name, command string
		versions      []fakeKey
		reply         string
	}{
		{"deleted", "SINTERCARD 2 changing huge", []fakeKey{{"set", 300}, {}}, "0"},
		{"outgrows the other source", "SINTERCARD 2 changing huge", []fakeKey{{"set", 300}, {"set", 30_000}}, "5000"},
		{"shrinks before its lookup", "SINTERCARD 2 changing medium", []fakeKey{{"set", 5000}, {"set", 1}}, "1"},
		{"becomes a set", "ZINTERCARD 2 changing ztiny", []fakeKey{{"zset", 5000}, {"set", 1}}, "1"},
		{"becomes a sorted set", "ZUNION 2 changing missing WITHSCORES", []fakeKey{{"set", 2}, {"zset", 1}}, "0 0.5"},
		{"becomes a string", "ZINTERCARD 2 changing ztiny", []fakeKey{{"zset", 5000}, {"string", 1}}, formatReply(wrongTypeReply)},
		{"outgrows the limit", "LCS changing short", []fakeKey{{"string", 70_000}, {"string", maxLCSCellCount / 4}}, formatReply(lcsTooLargeReply)},
	} {
		var keyspaces []fakeKeyspace
		for _, version := range test.versions {
			keys := maps.Clone(sampleKeys)
			keys["changing"] = version
			keyspaces = append(keyspaces, keys)
		}
		op := mustParse(t, test.command)
		readSources(op, keyspaces...)
		assert.Equal(t, test.reply, formatReply(op.Finish().Reply), test.name)
	}
}

func TestQueryEstimatesItsReply(t *testing.T) {
	op := mustParse(t, "SUNION huge missing")
	var replies [][]byte
	for _, query := range op.Begin() {
		replies = append(replies, sampleKeys.answerQuery(query))
	}
	queries := op.Continue(replies)
	require.Len(t, queries, 1)
	assert.Equal(t, 5000, queries[0].ElementCount)
	assert.InEpsilon(t, len(sampleKeys.answerQuery(queries[0])), queries[0].ByteCount, 0.2)
}

func TestRepeatedKeyCannotMultiplyTimeWithoutBound(t *testing.T) {
	op := mustParse(t, "ZUNION 100000"+strings.Repeat(" zhuge", 100_000))
	assert.Len(t, readSources(op, sampleKeys), 1)
	assert.Equal(t, Result{Reply: tooSlowReply}, op.Finish())
}

// largeCommands run on the result of newLargeKeyspace.
var largeCommands = []string{
	"SUNION s1 s2", "SINTER s1 s2", "SDIFF s1 s2", "SUNIONSTORE result s1 s2",
	"ZUNION 2 z1 z2 WEIGHTS 0.1 -0.7 WITHSCORES", "ZINTERSTORE result 2 z1 z2", "BITOP XOR result t1 t2",
}

func newLargeKeyspace(size int) fakeKeyspace {
	return fakeKeyspace{
		"s1": {"set", size}, "s2": {"set", size / 2}, "z1": {"zset", size}, "z2": {"zset", size / 2},
		"t1": {"string", 100 * size}, "t2": {"string", 50 * size},
	}
}

func TestLargeResultStaysWithinItsCostWithFewAllocations(t *testing.T) {
	const size = 20_000
	getPowersOfTen()
	for _, command := range largeCommands {
		op := mustParse(t, command)
		readSources(op, newLargeKeyspace(size))
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		op.Finish()
		runtime.ReadMemStats(&after)
		assert.Less(t, int(after.Mallocs-before.Mallocs), size/100, command)
		assert.Less(t, int(after.TotalAlloc-before.TotalAlloc), op.GetCost().Memory*11/10, command)
		assert.True(t, op.GetCost().IsSlow, command)
	}
}

func TestBatchesAreBoundedAndComplete(t *testing.T) {
	for nameLength, expectedCounts := range map[int][]int{1: {1000, 1000, 1}, batchByteCount / 2: {2, 1}} {
		name, memberCount := make([]byte, nameLength), 0
		for _, count := range expectedCounts {
			memberCount += count
		}
		var counts []int
		for _, batch := range newCollectionValue(slices.Repeat([]member{{name: name}}, memberCount), false).Batches {
			counts = append(counts, batch.ArgumentCount)
			assert.True(t, bytes.Equal(bytes.Repeat(resp.AppendBulk(nil, name), batch.ArgumentCount), batch.Arguments))
		}
		assert.Equal(t, expectedCounts, counts)
	}
}

func TestDialectFollowsProductAndVersion(t *testing.T) {
	for server, expected := range map[string]Dialect{
		"redis 7.0.15":  {},
		"redis unknown": {},
		"redis 7.2.4":   {hasShortDoubles: true},
		"redis 7.4.0":   {hasShortDoubles: true, HasTaggedSortPatterns: true},
		"redis 8.2.0":   {hasShortDoubles: true, hasExtendedBitOp: true, hasStrictSortWeights: true, HasTaggedSortPatterns: true},
		"redis 8.10.1":  newestDialect,
		"valkey 9.0.2":  {hasShortDoubles: true, HasTaggedSortPatterns: true},
		"valkey 9.1.0":  {hasShortDoubles: true, rejectsHexFloats: true, hasStrictSortWeights: true, HasTaggedSortPatterns: true},
	} {
		product, version, _ := strings.Cut(server, " ")
		assert.Equal(t, expected, ParseDialect(resp.Command("server", product, "version", version)), server)
	}
}

// FuzzCommand requires that any arguments give one well-formed reply, and that only a success stores a value.
func FuzzCommand(f *testing.F) {
	for _, name := range Commands() {
		for _, arguments := range []string{"", " tiny", " 2 ztiny tiny", " 1 medium limit 1 approx", " not short short", " short long idx minmatchlen 2"} {
			f.Add(name + arguments)
		}
	}
	f.Add("zinter 2 ztiny tiny weights 0x1p3 -inf aggregate min withscores")
	f.Fuzz(func(t *testing.T, command string) {
		op, failure := Parse(bytes.Split([]byte(command), []byte(" ")), resp.RESP3, newestDialect)
		result := Result{Reply: failure}
		if failure == nil {
			require.LessOrEqual(t, len(readSources(op, sampleKeys)), 4)
			result = op.Finish()
			require.Equal(t, op.HasDestination && !resp.IsError(result.Reply), result.Value != nil)
		}
		size, err := new(resp.ReplyScanner).Scan(result.Reply)
		require.NoError(t, err)
		require.Equal(t, len(result.Reply), size)
	})
}

func BenchmarkFinish(b *testing.B) {
	for _, command := range largeCommands {
		for _, size := range []int{10, 10_000, 1_000_000} {
			b.Run(fmt.Sprint(strings.Fields(command)[0], "/", size), func(b *testing.B) {
				op := mustParse(b, command)
				readSources(op, newLargeKeyspace(size))
				b.ReportAllocs()
				for b.Loop() {
					op.Finish()
				}
			})
		}
	}
}
