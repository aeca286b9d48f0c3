package scripts

import (
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/slotwise/slotwise/slots"
)

func TestLuaGlobAgreesWithGo(t *testing.T) {
	server := startStandalone(t)
	script := []byte(joinPrologues("glob") + `local results = ''
for i = 2, #ARGV do results = results .. (matches_glob(ARGV[1], ARGV[i]) and 'y' or 'n') end
return redis.status_reply(results)`)
	drawText := func(t *rapid.T, alphabet string, minLength, maxLength int) string {
		return string(rapid.SliceOfN(rapid.SampledFrom([]byte(alphabet)), minLength, maxLength).Draw(t, "text"))
	}
	for range 10 {
		rapid.Check(t, func(t *rapid.T) {
			arguments, expected := []string{drawText(t, "ab**?[[]]^--\\\xf0", 0, 7)}, "+"
			for range 30 {
				text := drawText(t, "aab*[]^-\\\x00\xf0", 1, 3)
				arguments = append(arguments, text)
				expected += map[bool]string{true: "y", false: "n"}[slots.Glob([]byte(arguments[0]), []byte(text))]
			}
			require.Equal(t, expected+"\r\n", server.evalBody(script, nil, arguments...))
		})
	}
}
