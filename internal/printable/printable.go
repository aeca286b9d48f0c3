// Package printable escapes control characters in text from users and servers, such as file, key and library names, so
// that printing it cannot send commands to a terminal or forge a line of output.
package printable

import (
	"fmt"
	"io"
	"unicode"
	"unicode/utf16"
	"unicode/utf8"
)

// Escape returns text as one line. An unprintable character has one of JSON's escapes, and a byte that is not UTF-8 has
// the form \xff.
func Escape(text string) string { return string(appendEscaped(nil, text, false)) }

// Writer escapes what it writes to Output like Escape, except for line feeds, so JSON keeps its value. Each Write must
// consist of whole characters.
type Writer struct{ Output io.Writer }

// Write implements io.Writer.
func (w Writer) Write(text []byte) (int, error) {
	if _, err := w.Output.Write(appendEscaped(nil, string(text), true)); err != nil {
		return 0, err
	}
	return len(text), nil
}

func appendEscaped(dst []byte, text string, keepLineFeeds bool) []byte {
	for text != "" {
		character, size := utf8.DecodeRuneInString(text)
		switch {
		case character == utf8.RuneError && size == 1:
			dst = fmt.Appendf(dst, `\x%02x`, text[0])
		case unicode.IsPrint(character), character == '\n' && keepLineFeeds:
			dst = append(dst, text[:size]...)
		case character == '\n':
			dst = append(dst, `\n`...)
		default:
			for _, unit := range utf16.AppendRune(nil, character) {
				dst = fmt.Appendf(dst, `\u%04x`, unit)
			}
		}
		text = text[size:]
	}
	return dst
}
