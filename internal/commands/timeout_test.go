package commands

import (
	"math"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestFindTimeoutLocatesTheTimeoutArgument(t *testing.T) {
	const nonBlocking, unlimited = 0, math.MaxInt64
	for line, expected := range map[string]time.Duration{
		"BLPOP a b 1.5": 1500 * time.Millisecond, "BLMOVE a b LEFT RIGHT 2": 2 * time.Second, "BZMPOP 3 1 a MIN COUNT 9": 3 * time.Second,
		"BLPOP a 0": unlimited, "BLPOP a -1": unlimited, "BLPOP a nan": unlimited, "BLPOP a 1e18": unlimited,
		"XREAD COUNT 1 block 20 STREAMS a 0":                      20 * time.Millisecond,
		"XREAD BLOCK 20 BLOCK 30 STREAMS a 0":                     30 * time.Millisecond,
		"XREADGROUP GROUP streams block BLOCK 40 STREAMS block >": 40 * time.Millisecond,
		"XREADGROUP GROUP block block NOACK STREAMS a >":          nonBlocking,
		"XREAD STREAMS block 5":                                   nonBlocking,
	} {
		args := toArgs(strings.Fields(line)...)
		timeout, mayBlock := Builtin().Lookup(args).FindTimeout(args)
		require.Equal(t, expected != nonBlocking, mayBlock, line)
		if mayBlock {
			require.Equal(t, expected, timeout.GetDeadline(args, 0), line)
		}
		if mayBlock && expected != unlimited {
			require.Equal(t, args[timeout.Index], timeout.Format(expected-time.Microsecond), "Format must round up: %s", line)
		}
	}
}
