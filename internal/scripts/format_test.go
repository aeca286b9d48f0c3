package scripts

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/slots"
)

// formatSamples together use every prologue file, frame and kind of insertion.
var formatSamples = []string{
	`local key = KEYS[2] redis.call('set', KEYS[1], 1) redis.call('del', key) return redis.call('get', 'a:' .. ARGV[1])`,
	`redis.call('xread', 'streams', KEYS[1], 0) return {err = ARGV[1]}`,
	`local t = {redis.call} pcall(redis.call, ARGV[1]:lower()) redis.call(ARGV[2]:lower()) error(..., 2)`,
	`error(setmetatable({}, {}))`,
	`return redis.call('get', 'a') --` + strings.Repeat("x", MaxAnalyzedBytes),
	`return (`,
}

// Clusters store wrapped libraries, and proxies of different releases compare and call them. A digest changes with
// any byte of the wrapped text, which includes the key layouts of the built-in command table.
func TestWrappedTextIsStable(t *testing.T) {
	for expectedDigest, keyMapping := range map[string]*slots.Naming{
		"befd177dee31ff561b54381fcfe18f76c7924d27": nil,
		"f02a57fa50b915d113c723a504d063e1f77d6d04": newNamespaceMapping(t, "shop"),
		"41457e6ce74b0ef48c6c546990f27ed284a6a1e2": newRulesMapping(t, "{a:*}:*", "*-{*}"),
	} {
		var text []byte
		for _, body := range formatSamples {
			if wrapped := Prepare([]byte(body), keyMapping).Wrapped; wrapped != nil {
				text = append(text, wrapped.Body...)
			}
		}
		assert.Equal(t, expectedDigest, SHA(append(text, KeyMappingArgument(keyMapping)...)))
	}

	code := "#!lua name=l\nredis.register_function('f', function(KEYS, ARGV, ...) " + strings.Join(formatSamples[:3], " end, function(...) ") + " end)"
	stored, _, err := PrepareLibrary(code, true)
	require.NoError(t, err)
	require.NotEqual(t, code, stored)
	assert.Equal(t, "17ac50342b48b2bd286f3540ce8488c1c17f67e9", SHA([]byte(stored)))

	stored, _, err = PrepareLibrary(code, false)
	require.NoError(t, err)
	assert.Equal(t, "418a924c452a94cd3bdb646c1d26ad3a18d4317c", SHA([]byte(stored)))

	stored, _, err = PrepareLibrary(formatLibrary(`pcall(redis.call, ARGV[1]:lower())`), false)
	require.NoError(t, err)
	assert.Equal(t, "bd50ef2b5ef581e633c36c440b74aa7589ce8cff", SHA([]byte(stored)))
}
