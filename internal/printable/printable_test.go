package printable

import (
	"encoding/json"
	"strings"
	"testing"
	"unicode"
	"unicode/utf8"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

func TestEscape(t *testing.T) {
	for text, expected := range map[string]string{
		"größe 雪.lua": "größe 雪.lua", "\x1b[2J": `\u001b[2J`, "a\r\nb": `a\u000d\nb`, "\u009b\u202e": `\u009b\u202e`,
		"\x9b": `\x9b`, "\U000e0041": `\udb40\udc41`,
	} {
		require.Equal(t, expected, Escape(text))
	}
}

func TestEscapedTextIsPrintable(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		escaped := Escape(string(rapid.SliceOf(rapid.Byte()).Draw(t, "bytes")) + rapid.String().Draw(t, "text"))
		require.True(t, utf8.ValidString(escaped))
		require.False(t, strings.ContainsFunc(escaped, func(character rune) bool { return !unicode.IsPrint(character) }))
	})
}

func TestWriterKeepsTheValueOfJSON(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		expected := rapid.String().Draw(t, "text")
		var output strings.Builder
		require.NoError(t, json.NewEncoder(Writer{&output}).Encode(expected))
		var decoded string
		require.NoError(t, json.Unmarshal([]byte(output.String()), &decoded))
		require.Equal(t, expected, decoded)
	})
}
