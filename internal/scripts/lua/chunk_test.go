package lua

import (
	"fmt"
	"runtime"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func mustAnalyze(t *testing.T, source string) *Chunk {
	chunk, err := Analyze([]byte(source))
	require.NoError(t, err, source)
	return chunk
}

func formatPart(part Part) string {
	return [...]string{
		Unknown: "?", Literal: part.Text, Key: fmt.Sprintf("<K%d>", part.Index), Argument: fmt.Sprintf("<A%d>", part.Index),
	}[part.Kind]
}

// formatCall formats the line and arguments of call, with "|" between alternatives.
func formatCall(call Call) string {
	formatted := fmt.Sprint(call.Line, ":")
	for _, argument := range call.Arguments {
		separator := " "
		for _, text := range argument {
			formatted, separator = formatted+separator, "|"
			for _, part := range text {
				formatted += formatPart(part)
			}
		}
	}
	if call.Rest != nil {
		formatted += " " + formatPart(*call.Rest) + "..."
	}
	return formatted
}

func TestCallArgumentsAreResolved(t *testing.T) {
	for source, expected := range map[string]string{
		"#!lua\nlocal k = KEYS[1] .. ':' .. ARGV[2]\nredis.call('GET', k)":          "3: GET <K1>:<A2>",
		`local a, b = unpack(ARGV, 2) redis.call(b, a, 10, 1.5, unpack(KEYS))`:      "1: <A3> <A2> 10 ? <K1>...",
		`local function f(c) redis.call(c) end f('A') pcall(f, 'B')`:                "1: A|B",
		`local function f(c) redis.call(c) end f('A') table.sort({}, f)`:            "1: ?|A",
		`local function f() return 'A', 'B' end local _, c = f() redis.call(c)`:     "1: B",
		`local function f(c) redis.call(c) f(c .. 'x') end f('A')`:                  "1: ?x|A",
		`local c = 'A' do local c = 'B' end redis.call(c)`:                          "1: A",
		`local c = 'A' local c = c .. 'B' redis.call(c)`:                            "1: AB",
		`local c = 'A' repeat local c = 'B' until redis.call(c)`:                    "1: B",
		`local function f(t) t[1] = 'x' end f(ARGV) redis.call(ARGV[1], KEYS[1])`:   "1: ? <K1>",
		`for _, k in ipairs(KEYS) do redis.call(KEYS[1], k) end`:                    "1: <K1> ?",
		`local _, t = ipairs(KEYS) t[1] = 'x' redis.call(KEYS[1])`:                  "1: ?",
		`local call; call = redis.pcall; call(ARGV[1] == '' and 'A' or 'B', f())`:   "1: A|B ? ?...",
		`local f = function() f() end local g = function() redis.call('A') end g()`: "1: A",
	} {
		calls := mustAnalyze(t, source).Calls
		require.Len(t, calls, 1, source)
		assert.Equal(t, expected, formatCall(calls[0]), source)
	}
}

// Allocated bytes are measured instead of time, which depends on the machine's load.
func TestWorkIsLinear(t *testing.T) {
	for name, build := range map[string]func(n int) string{
		"doubling": func(n int) string {
			return "local s = ARGV[1] " + strings.Repeat("do local s = s .. s local s = s .. s redis.call(s or 1) end ", n)
		},
		"many sources": func(n int) string { return "local c " + strings.Repeat("c = c .. 'x' redis.call(c) ", n) },
		"many callers": func(n int) string {
			return "local function f(a) " + strings.Repeat("do return a end ", n) + "end " + strings.Repeat("redis.call(f(1)) ", n)
		},
		"many arguments in many functions": func(n int) string {
			return "local function f() " + strings.Repeat("redis.call('DEL'"+strings.Repeat(", 'k'", 200)+") ", n/200) + "end " +
				strings.Repeat("redis.register_function('f', function() f() end) ", n)
		},
		"many functions": func(n int) string {
			return "local function f(a) " + strings.Repeat("redis.call(a) ", n) + "end " +
				strings.Repeat("redis.register_function('f', function() f(1) end) ", n)
		},
	} {
		allocated := func(n int) uint64 {
			var before, after runtime.MemStats
			runtime.ReadMemStats(&before)
			chunk := mustAnalyze(t, build(n))
			for i := range chunk.Functions {
				chunk.CollectFunctionCalls(i)
			}
			runtime.ReadMemStats(&after)
			return after.TotalAlloc - before.TotalAlloc
		}
		assert.Less(t, allocated(1600), 16*allocated(200), name)
	}
}

// Evaluating a table does not allocate, so only the budget shows that the work is bounded.
func TestTableEvaluationConsumesBudget(t *testing.T) {
	const n = 2000
	chunk := mustAnalyze(t, "local t = {"+strings.Repeat("1,", n)+"} "+
		strings.Repeat("redis.register_function('f', function() redis.call(t[1]) end) ", n))
	var complete bool
	for i := range chunk.Functions {
		_, complete = chunk.CollectFunctionCalls(i)
	}
	assert.False(t, complete)
}

const largeSourceBytes = 256 << 10

func TestExcessiveNestingIsRejected(t *testing.T) {
	for _, piece := range []string{"(", "{1,", "do ", "a..", "f(a,b)..", "a^", "- ", "not ", "(" + strings.Repeat("#", 5000)} {
		source := strings.Repeat(piece, largeSourceBytes/len(piece)+1)
		if piece != "do " {
			source = "do return " + source
		}
		_, err := Analyze([]byte(source))
		assert.Regexp(t, "more than (200 levels|249 registers)", err, "%.20s", piece)
	}
}

func TestLongFlatCodeIsWithinNestingLimits(t *testing.T) {
	for _, around := range [][3]string{
		{"", "x = a..b ", ""}, {"", "f(a..b) ", ""}, {"return {", "-1,", "}"}, {"return {", "-1;", "}"},
		{"", "while not a do end ", ""}, {"", "repeat until -a ", ""}, {"", "for key in first..second do --[[ 4 locals ]] end ", ""},
		{"", "if #a then return -a end ", ""}, {"if a then ", "elseif not a then ", "end"},
	} {
		source := around[0] + strings.Repeat(around[1], largeSourceBytes/len(around[1])+1) + around[2]
		assert.NoError(t, CheckSyntax([]byte(source)), around[1])
	}
}
