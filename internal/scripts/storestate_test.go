package scripts

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestOnlyScriptsThatNeedTheProxyHaveMarkers(t *testing.T) {
	for body, hasMarker := range map[string]bool{
		"return 1": false,
		"redis.call('TYPE', KEYS[1]) return redis.call('INCR', KEYS[2])":         false,
		"return redis.call('KEYS', '*')":                                         true,
		"return redis.call(ARGV[1])":                                             true,
		"return redis.call('GET', 'stock:' .. ARGV[1])":                          true,
		"return redis.call('HSCAN', KEYS[1], ARGV[1])":                           true,
		"return redis.pcall('GET', 'a')" + strings.Repeat(" ", MaxAnalyzedBytes): true,
	} {
		script := Prepare([]byte(body), nil)
		expected := []Variant{script.Original}
		if hasMarker {
			expected = []Variant{NewMarker(SHA([]byte(body))), script.Original}
		}
		require.Equal(t, expected, script.ListCacheEntries(), "%.60s", body)
	}
}
