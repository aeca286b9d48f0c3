package lua

import (
	"regexp"

	"github.com/yuin/gopher-lua/parse"
)

// fieldUsePattern matches the tokens after the redis table if they read a field, whose name is group 1. If they call that
// with a plain string literal as the first argument, group 2 is its text.
var fieldUsePattern = regexp.MustCompile(`^\s*\.\s*(\w+)(?:\s*\(\s*['"]([\w.-]*)['"]\s*[,)])?`)

// fieldCallPattern matches the tokens after the redis table if they call a field on the same line. Group 1 reads the field.
var fieldCallPattern = regexp.MustCompile(`^([ \t]*\.[ \t]*p?call)[ \t]*\(`)

// MayRunCommand reports whether source, which may have any size, may run a command whose name isSelected accepts. It reads
// only tokens, so it is true unless each use of redis.call is a direct call with a literal name. It is false if source
// has unbalanced brackets or an invalid token.
func MayRunCommand(source []byte, isSelected func(name string) bool) bool {
	mayRun, previousKind := false, 0
	err := scanTokens(source, func(current token, _ int) {
		isField := previousKind == '.' || previousKind == ':'
		if previousKind = current.kind; mayRun || isField || current.kind != parse.TIdent {
			return
		}
		end := current.offset + current.length
		path := resolveGlobal(string(source[current.offset:end])).builtin
		if path != redisTable {
			mayRun = leadsToCommands(path)
			return
		}
		use := fieldUsePattern.FindSubmatch(source[end:])
		mayRun = use == nil || runsCommand(redisTable+"."+string(use[1])) && (use[2] == nil || isSelected(string(use[2])))
	})
	return mayRun && err == nil
}
