package scripts

import (
	"bytes"
	"fmt"
	"slices"
	"strings"

	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/internal/scripts/lua"
)

// scriptFlags are the flags that the servers accept on the "#!" line of a script.
var scriptFlags = []string{"no-writes", "allow-oom", "allow-stale", "no-cluster", "allow-cross-slot-keys"}

// ValidateShebang returns a *lua.SyntaxError if the "#!" line of source, a script or a library, names another engine, is
// unterminated, or has an option that the servers reject.
func ValidateShebang(source []byte) error {
	newError := func(format string, arguments ...any) error {
		return &lua.SyntaxError{Line: 1, Message: fmt.Sprintf(format, arguments...)}
	}
	if !isLua(source) {
		return newError(`a "#!" line must begin "#!lua", have balanced quotes, and end with LF or CRLF`)
	}
	words := SplitShebang(source)
	if _, isLibrary := ParseLibraryName(source); isLibrary && len(words) > 2 {
		return newError(`the "#!" line of a library takes one name= and no other option`)
	} else if isLibrary || len(words) == 0 {
		return nil
	}
	for _, word := range words[1:] {
		flags, isFlagList := strings.CutPrefix(string(word), "flags=")
		if !isFlagList {
			return newError(`unknown option %.40q on the "#!" line; expected flags= or name=`, word)
		}
		for flag := range strings.SplitSeq(flags, ",") {
			if flags != "" && !slices.Contains(scriptFlags, flag) {
				return newError(`unknown flag %.40q on the "#!" line; expected one of %s`, flag, strings.Join(scriptFlags, ", "))
			}
		}
	}
	return nil
}

// isLua reports whether body is for the Lua engine: servers may have other engines. Valkey ignores the case of the
// engine's name, and so does Redis in a library.
func isLua(body []byte) bool {
	words := SplitShebang(body)
	return len(words) == 0 || bytes.EqualFold(words[0], []byte("#!lua")) && bytes.IndexByte(body, '\n') >= 0
}

// SplitShebang returns the unquoted words of the "#!" line of body, if it has one. A line that the servers cannot split
// is one word.
func SplitShebang(body []byte) [][]byte {
	line, _, _ := bytes.Cut(body[:lua.FindCodeStart(body)], []byte("\n"))
	words, err := resp.SplitWords(line)
	if err != nil || bytes.IndexByte(line, 0) >= 0 {
		return [][]byte{line}
	}
	return words
}

// ParseLibraryName returns the name on the "#!lua name=" line of code, and reports whether there is such a line.
func ParseLibraryName(code []byte) (string, bool) {
	words := SplitShebang(code)
	if len(words) == 0 || !bytes.EqualFold(words[0], []byte("#!lua")) {
		return "", false
	}
	for _, word := range words[1:] {
		if option, name, _ := strings.Cut(string(word), "="); strings.EqualFold(option, "name") {
			return name, true
		}
	}
	return "", false
}
