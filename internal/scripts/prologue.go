package scripts

import (
	"embed"
	"io/fs"
	"regexp"
	"strings"
)

//go:embed prologue/*.lua
var prologueFiles embed.FS

// prologueCode maps the base name of each file in prologue/ to its minified code. Some placeholders
// are replaced by other files inline, so only a run that reaches them pays for them.
var prologueCode = func() map[string]string {
	lines := map[string]string{}
	// Reading embedded files cannot fail.
	entries, _ := fs.ReadDir(prologueFiles, "prologue")
	for _, entry := range entries {
		source, _ := prologueFiles.ReadFile("prologue/" + entry.Name())
		lines[strings.TrimSuffix(entry.Name(), ".lua")] = minifyLua(string(source))
	}
	fallback := strings.TrimSpace(strings.ReplaceAll(lines["rule_fallback"], "$RAISE_ERROR", lines["raise_error"]))
	inline := strings.NewReplacer("$NON_STRING_KEY", lines["raise_error"]+lines["non_string_key"], "$RULE_FALLBACK", fallback,
		"$RAISE_ERROR", lines["raise_error"], "$SLOT_FUNCTION", lines["slot"], "$CLUSTER_ERRORS", quoteLua(strings.Join(clusterErrorPatterns, "|")),
		"$UNLISTED_COMMAND", lines["unlisted_command"], "$SERIES_INFO", lines["series_info"], "$GLOB", lines["glob"],
		"$RELAY_PREFIX", quoteLua(RelayChannelPrefix))
	for name, line := range lines {
		lines[name] = inline.Replace(line)
	}
	return lines
}()

// joinPrologues concatenates the code of the named prologue files.
func joinPrologues(names ...string) string {
	var code strings.Builder
	for _, name := range names {
		code.WriteString(prologueCode[name])
	}
	return code.String()
}

// spaceOrStringPattern matches a quoted string, or a comma, bracket or operator with the spaces around it.
var spaceOrStringPattern = regexp.MustCompile(`'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"| *[,=~<>+*/%^(){}] *`)

// minifyLua joins source into one line. It drops optional spaces, and comments, each of which must be on a line of its own.
func minifyLua(source string) string {
	var joined strings.Builder
	for line := range strings.Lines(source) {
		if line = strings.TrimSpace(line); line != "" && !strings.HasPrefix(line, "--") {
			joined.WriteString(spaceOrStringPattern.ReplaceAllStringFunc(line, strings.TrimSpace) + " ")
		}
	}
	return joined.String()
}

var luaEscapes = strings.NewReplacer(`\`, `\\`, `"`, `\"`, "\n", `\n`, "\r", `\r`, "\x00", `\000`)

// quoteLua returns text as a single-line Lua string literal.
func quoteLua(text string) string { return `"` + luaEscapes.Replace(text) + `"` }
