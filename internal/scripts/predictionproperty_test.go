package scripts

import (
	"fmt"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/slots"
)

// scriptGrammar maps a symbol to its alternatives, of which the first has no symbols. The scripts write every key that they
// use, and fail only where they say so. An alternative with ECHO depends on a reply, and one with "--[[?]]" is not evaluated exactly.
var scriptGrammar = map[string][]string{
	"$BLOCK": {"", "$STATEMENT", "$STATEMENT $STATEMENT", "$STATEMENT $STATEMENT $BLOCK"},
	"$STATEMENT": {
		"redis.call('SET', x, 1)", "redis.call('SET', $TEXT, 1)", "redis.pcall('MSET', $TEXT, 1, $TEXT, 2)", "write($TEXT)",
		"redis.call(({'APPEND', 'SET'})[#ARGV % 2 + 1], $TEXT, $TEXT)", "if #t > 0 and #t % 2 == 0 then redis.call('MSET', unpack(t)) end",
		"x = $TEXT", "y = $TEXT", "x, y = y, x", "local x = $TEXT", "n = $NUMBER",
		"t[#t + 1] = $TEXT", "table.insert(t, 1, $TEXT)", "table.remove(t)", "t = {$TEXT, unpack(ARGV)}", "t, u = u, t", "t.field = $TEXT",
		"ARGV[1] = $TEXT", "table.remove(ARGV, 1)", "table.sort(t) --[[?]]",
		"if $CONDITION then $BLOCK end", "if $CONDITION then $BLOCK else $BLOCK end", "if $CONDITION then $BLOCK return y end",
		"if $CONDITION then error('expected') end", "assert($CONDITION, 'expected')", "local _ = $CONDITION and write($TEXT)",
		"for i = 1, $NUMBER % 3 do $BLOCK n = i $LOOP_END end", "for _, y in ipairs({unpack(ARGV)}) do $BLOCK $LOOP_END end",
		"do local i = 0 while i < 2 and $CONDITION do i = i + 1 $BLOCK $LOOP_END end end",
		"do local i = 0 repeat i = i + 1 $BLOCK $LOOP_END until i > 1 or $CONDITION end",
		"do local function f(x, ...) $BLOCK return x end y = f($TEXT) f($TEXT) end", "pcall(function() $BLOCK end) --[[?]]",
		"for _ = 1, redis.call('ECHO', 2) + 0 do $BLOCK $LOOP_END end", "do local function f(...) return 1, ... end n, x = f($TEXT) end",
		"do local m = {f = write} m.f($TEXT) end --[[?]]",
	},
	"$LOOP_END": {"", "if $CONDITION then break end", "if $CONDITION then $BLOCK break end", "if $CONDITION then return x end"},
	"$TEXT": {
		"x", "y", "'a'", "'b'", "'{a}'", "(ARGV[1] or 'c')", "(ARGV[$NUMBER] or x)", "(KEYS[1] or y)", "(t[$NUMBER] or 'd')", "(t.field or 'e')",
		"($TEXT .. $TEXT)", "('{' .. $TEXT .. '}')", "tostring($TEXT)", "('{a}' .. $NUMBER)", "($CONDITION and $TEXT or $TEXT)", "string.format('%s:%d', $TEXT, $NUMBER)",
		"string.upper($TEXT)", "string.sub($TEXT, $NUMBER - 2)", "table.concat(t, ':')", "select(2, $TEXT, y)", "redis.call('ECHO', $TEXT)",
	},
	"$NUMBER": {"n", "1", "2", "#ARGV", "#t", "#$TEXT", "($NUMBER + 1)", "math.floor($NUMBER / 2)", "tonumber((redis.call('ECHO', $NUMBER)))"},
	"$CONDITION": {
		"true", "false", "($TEXT == $TEXT)", "($NUMBER > $NUMBER)", "(ARGV[2] ~= nil)", "(not $CONDITION)", "($CONDITION or $CONDITION)",
		"(redis.call('ECHO', 1) == '1')", "(redis.call('ECHO', 1) == '2')",
	},
}

const generatedPrelude = "local x, y, n, t, u = 'a', '{a}y', 1, {}, {'b'} local function write(key) redis.call('SET', key, 1) end "

var grammarSymbol = regexp.MustCompile(`\$[A-Z_]+`)

// expandSymbols replaces the symbols in text, with at most depth levels of nesting.
func expandSymbols(t *rapid.T, text string, depth int, allowsReplies bool) string {
	return grammarSymbol.ReplaceAllStringFunc(text, func(symbol string) string {
		alternatives := scriptGrammar[symbol]
		// A remainder is uniform, whereas rapid prefers the first alternatives.
		alternative := alternatives[rapid.Uint32().Draw(t, symbol)%uint32(len(alternatives))]
		if depth == 0 || !allowsReplies && (strings.Contains(alternative, "ECHO") || strings.Contains(alternative, "[[?]]")) {
			alternative = alternatives[0]
		}
		expanded := expandSymbols(t, alternative, max(depth-1, 0), allowsReplies)
		if symbol == "$STATEMENT" {
			expanded += ";"
		}
		return expanded
	})
}

func TestMayConflictMissesNoConflict(t *testing.T) {
	t.Parallel()
	keyMappings := []*slots.Naming{nil, newRulesMapping(t, "{a}*", "{b*}:*")}
	drawWords := rapid.SliceOfN(rapid.SampledFrom([]string{"{a}1", "a", "{a}2", "b", "b:", "{", "}"}), 0, 3)
	rapid.Check(t, func(t *rapid.T) {
		body := strings.Replace(generatedPrelude, "'b'", "'{a}u'", 1) + expandSymbols(t, "$STATEMENT $STATEMENT $STATEMENT", 4, true)
		program, argv := compileBody(t, body), splitWords(strings.Join(drawWords.Draw(t, "argv"), " "))
		for _, keyMapping := range keyMappings {
			predictor := Predictor{Commands: commands.Builtin(), KeyMapping: keyMapping}
			for _, key := range splitWords("a {a}k b") {
				if p := predictor.PredictCall(program, [][]byte{key}, argv); p.IsConflict {
					require.True(t, predictor.MayConflict(program, [][]byte{key}, argv, p.Slot), "%s\nkey %s", body, key)
				}
			}
		}
	})
}

func TestPredictedKeysMatchTheServer(t *testing.T) {
	t.Parallel()
	server, predictor := startStandalone(t), Predictor{Commands: commands.Builtin()}
	bulkString := regexp.MustCompile(`\$\d+\r\n(.*)\r\n`)
	drawWords := rapid.SliceOfN(rapid.SampledFrom([]string{"a", "b", "{a}1", "{a}2"}), 0, 3)
	rapid.Check(t, func(t *rapid.T) {
		allowsReplies := rapid.IntRange(0, 3).Draw(t, "allowsReplies") > 0
		body := []byte(generatedPrelude + expandSymbols(t, "$STATEMENT $STATEMENT $STATEMENT $STATEMENT write(x)", 5, allowsReplies))
		keys, argv := drawWords.Draw(t, "keys"), drawWords.Draw(t, "argv")
		keys = keys[:min(len(keys), 1)]
		server.sendCommand("FLUSHALL")
		reply := server.evalBody(body, keys, argv...)
		require.True(t, reply[0] != '-' || strings.Contains(reply, "expected"), "%s\n%s", body, reply)
		usedSlots := map[slots.Slot]bool{}
		for _, match := range bulkString.FindAllStringSubmatch(server.sendCommand("KEYS", "*"), -1) {
			usedSlots[slots.Of([]byte(match[1]))] = true
		}
		for _, key := range keys {
			usedSlots[slots.Of([]byte(key))] = true
		}

		program := compileBody(t, string(body))
		for _, predictor.IsExhaustive = range []bool{true, false} {
			p := predictor.PredictCall(program, splitWords(strings.Join(keys, " ")), splitWords(strings.Join(argv, " ")))
			context := fmt.Sprintf("%s\npredicted %q, used slots %v", body, formatPrediction(p), usedSlots)
			require.True(t, !p.IsCertain || usedSlots[p.Slot], context)
			require.True(t, !p.IsConflict || usedSlots[slots.Of(p.OtherKey)], context)
			if p.IsSingleSlot() {
				require.True(t, len(usedSlots) == 0 || len(usedSlots) == 1 && p.Key != nil && usedSlots[p.Slot], context)
			}
			if !allowsReplies {
				require.Equal(t, len(usedSlots) > 0, p.IsCertain, context)
				require.Equal(t, len(usedSlots) > 1, p.IsConflict, context)
			}
		}
	})
}
