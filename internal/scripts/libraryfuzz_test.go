package scripts

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/scripts/lua"
)

var scanFuzzSeeds = []string{
	"return 1",
	"return redis.call('GET', KEYS[1])",
	"return redis.call('hscan', KEYS[1], 0)",
	"return 'a'..redis . pcall --\n(\"SSCAN\", KEYS[1], 0)[1]",
	"return (redis.call)(ARGV[1], KEYS[1])",
	"return pcall(redis.call, 'z' .. 'scan', KEYS[1], 0)",
	"local call = _G['redis'].call\r\nreturn call[[scan]]",
}

func FuzzPrepareLibrary(f *testing.F) {
	for _, seed := range scanFuzzSeeds {
		f.Add("redis.register_function('f', function(KEYS, ARGV) "+seed+" end)", false)
		f.Add(seed, true)
	}
	f.Fuzz(func(t *testing.T, body string, isMapped bool) {
		code := "#!lua name=library\n" + body
		stored, library, err := PrepareLibrary(code, isMapped)
		if err != nil || library == nil {
			return
		}
		unwrapped, _ := UnwrapLibrary(stored)
		require.Equal(t, code, unwrapped)
		_, err = lua.Analyze([]byte(stored))
		require.NotErrorAs(t, err, new(*lua.SyntaxError))
		storedAgain, _, err := PrepareLibrary(stored, false)
		require.NoError(t, err)
		require.Equal(t, stored, storedAgain)
	})
}

// The token-based lua.MayRunCommand must find each scan that the full analysis finds with a literal name.
func FuzzMayRunCommand(f *testing.F) {
	for _, seed := range scanFuzzSeeds {
		f.Add([]byte(seed))
	}
	isLiteralScan := func(text lua.Text) bool {
		name, isLiteral := text.Literal()
		return isLiteral && isScanCommand(name)
	}
	f.Fuzz(func(t *testing.T, source []byte) {
		mayScan := lua.MayRunCommand(source, isScanCommand)
		chunk, err := lua.Analyze(source)
		if err != nil {
			return
		}
		for _, call := range chunk.Calls {
			require.True(t, mayScan || !slices.ContainsFunc(call.CommandNames(), isLiteralScan))
		}
	})
}
