package scripts

import (
	"fmt"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

func formatLibrary(body string) string {
	return "#!lua name=l\nredis.register_function('f', function(KEYS, ARGV, ...) " + body + "\nend)"
}

func TestOnlyCodeThatMayScanGetsHooks(t *testing.T) {
	padding := "\n--" + strings.Repeat("x", MaxAnalyzedBytes)
	for body, mayScan := range map[string]bool{
		`redis.log(1, 'sscan') return redis.call('get', 'scan') .. redis.pcall("ping")`: false,
		`local t = {redis = 1 + 1} return redis.call('hScan', KEYS[1], 0)`:              true,
		`return server.pcall('ss' .. 'can', KEYS[1], 0)`:                                true,
		`return redis.call(unpack(ARGV))`:                                               true,
		`return redis.call('\115can', 0, 'match', '{a}*')`:                              true,
		`local t = {redis.call} return t[1](ARGV[1])`:                                   true,
		`return loadstring(ARGV[1])()`:                                                  true,
	} {
		code := formatLibrary(body)
		stored, _, err := PrepareLibrary(code, false)
		require.NoError(t, err, body)
		assert.Equal(t, mayScan, stored != code, body)
		// A command that ARGV names may be PUBLISH, whose count only a wrapper function can take.
		assert.Equal(t, strings.Contains(body, "(ARGV"), hasContextFunctions(stored), body)
		assert.False(t, HasWrapperFunctions(stored), body)
		assert.Equal(t, mayScan, prepareScript(body+padding).Wrapped != nil, body)
	}
}

func TestCodeThatMayScanAndCannotBeHookedIsRejected(t *testing.T) {
	// With a local named KEYS, the hook needs an upvalue.
	body := "local KEYS " + buildScriptWithUpvalues(60, "redis.call('sscan', 'set', 0)")
	assert.Contains(t, prepareScript(body).ValidateCall(nil, nil), unhookedText)
	for _, code := range []string{formatLibrary(body), formatLibrary(body + " --" + strings.Repeat("x", MaxLibraryBytes))} {
		_, _, err := PrepareLibrary(code, false)
		assert.ErrorContains(t, err, unhookedText)
	}
}

func TestHooksPreserveReplies(t *testing.T) {
	server := startStandalone(t)
	const scan = "if ARGV[9] then redis.call('sscan', 'set', 0) end "

	t.Run("functions", func(t *testing.T) {
		call := func() string {
			defer server.sendCommand("FLUSHALL")
			return server.sendCommand("FCALL", "f", "2", "a:1:x", "a:1:y", "SET", "a:1:z")
		}
		for _, body := range keyMappingScripts {
			code := formatLibrary(scan+body) + " local api = {redis} api[1].register_function('g', function() end)"
			require.Equal(t, "$1\r\nl\r\n", server.sendCommand("FUNCTION", "LOAD", "REPLACE", code), body)
			expected := call()
			stored, library, err := PrepareLibrary(code, false)
			require.NoError(t, err)
			if library.ValidateCall(nil, "f", splitArguments("a:1:x a:1:y"), splitArguments("SET a:1:z")) != "" {
				continue // the proxy does not send this call
			}
			source, isWrapped := UnwrapLibrary(stored)
			require.True(t, isWrapped && source == code, body)
			require.Equal(t, "$1\r\nl\r\n", server.sendCommand("FUNCTION", "LOAD", "REPLACE", stored), body)
			assert.Equal(t, expected, call(), body)
		}
	})

	t.Run("scripts that are too large to analyse", func(t *testing.T) {
		for _, body := range []string{
			`return {KEYS, ARGV}`, "\nreturn redis.call('nope')", `return {err = 'MOVED 1 a:1'}`, "\n\nerror('x')", `return redis.pcall('sscan', 'set', 'x')`,
		} {
			s := prepareScript(scan + body + "\n--" + strings.Repeat("x", MaxAnalyzedBytes))
			actual := s.RestoreError([]byte(server.evalWrapped(s, []string{"a"}, "b")))
			assert.Equal(t, server.evalBody(s.Original.Body, []string{"a"}, "b"), string(actual), body)
		}
	})

	// Here the command is a stub that returns the cursor that it has received, and ARGV[2] as the node's next cursor.
	t.Run("cursors of any size", func(t *testing.T) {
		body := "local function run(_, _, cursor) return {ARGV[2], cursor} end " + joinPrologues("scan_cursor") + "return run('sscan', 'set', ARGV[1])"
		sha := strings.Fields(server.sendCommand("SCRIPT", "LOAD", body))[1]
		convert := func(cursor, nextNodeCursor string) (nextCursor, nodeCursor string) {
			reply := strings.Fields(server.sendCommand("EVALSHA", sha, "0", cursor, nextNodeCursor))
			return reply[2], reply[4]
		}
		rapid.Check(t, func(t *rapid.T) {
			bitCount := rapid.IntRange(1, 38).Draw(t, "bitCount")
			expected := rapid.Uint64Range(1<<(bitCount-1), 1<<bitCount-1).Draw(t, "nodeCursor")
			// A cursor of 7 is foreign, so the scan restarts.
			cursor, nodeCursor := convert(rapid.SampledFrom([]string{"0", "7"}).Draw(t, "firstCursor"), fmt.Sprint(expected))
			require.Equal(t, "0", nodeCursor)
			number, err := strconv.ParseUint(cursor, 10, 53)
			require.NoError(t, err)
			require.True(t, (bitCount > 16 || number < 1<<31) && (bitCount > 31 || number < 1e14), cursor)
			cursor, nodeCursor = convert(cursor, "0")
			require.Equal(t, []string{"0", fmt.Sprint(expected)}, []string{cursor, nodeCursor})
		})
	})
}

func TestWrapperPrefixesInTheSourceAreNotWrapperFunctions(t *testing.T) {
	body := fmt.Sprintf("redis.log(1, %q, %q) redis.call('sscan', KEYS[1], 0) ", ContextFunctionPrefix, DatabaseFunctionPrefix)
	for _, isAnalyzed := range []bool{true, false} {
		code := formatLibrary(body + "return 1")
		if !isAnalyzed {
			code = formatLibrary(body + "return KEYS[1]" + strings.Repeat("+1", 5000))
		}
		stored, library, err := PrepareLibrary(code, false)
		require.NoError(t, err)
		require.NotEqual(t, code, stored)
		require.Equal(t, isAnalyzed, library != nil)
		assert.False(t, hasContextFunctions(stored))
		assert.False(t, HasDatabaseFunctions(stored))
	}

	// The header does not match the source, so the library is not unwrapped, and it is too deep to analyse.
	prologue := hooksOnlyMarker + fmt.Sprintf("local prefix=%q ", ContextFunctionPrefix)
	edited := assembleLibrary(computeSHA(nil), prologue, []byte(formatLibrary("return KEYS[1]"+strings.Repeat("+1", 5000))))
	stored, _, err := PrepareLibrary(edited, false)
	require.NoError(t, err)
	assert.Equal(t, edited, stored)
}
