package lua

import (
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"regexp"
	"sort"
	"strconv"
	"strings"
	"testing"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/yuin/gopher-lua/ast"

	"github.com/slotwise/slotwise/internal/localcluster"
)

var seedCount = flag.Uint64("syntax-seeds", 300, "number of seeds that TestParserAgreesWithServer runs")

// syntaxSamples are on either side of each difference between Lua 5.1 and other dialects.
var syntaxSamples = []string{
	"--[==== x ====]\nreturn 1", "local goto = 1 return goto", "goto a", "::a::", "\f\vreturn\f1", "return 0x1p4", "return 0x1p-4",
	"return 0x.8", "return 0x1e+1", "return 1e", "return 1..2", "return 3 .. 2", "return 1_0", "return 0x_1", "return 1LL", "return 1\x00",
	"return 'a'.\x00'b'", "return .\x00\x00", "\x00", "return '\x00\xff'", "local \xc3\xa9", "\xef\xbb\xbfreturn 1", "\x1bLua",
	`return '\256'`, `return '\2555\q\x41'`, "return 'a\\\n\rb'", "return 'a\nb'", "return '\\", "return [[ [[ ]] ]]", "--[[ [[ ]]",
	"return [=[ [[ [=[ ]=]", "return a[=1]", "f\n(g)", "f(\n)\n(g)", "f(g)(function()\n;(h)() end)", "a = {f\n(g)}", "a = {f.g\n(h)}",
	"f[[\n]](g)", "f\n'a'\n{}", ";", "a=1;;", "return;;", "a = {,}", "a = {1,,2}", "a = {1;}", "(f())", "(f)()", "(a) = 1", "(a).b = 1",
	"f() = 1", "a, f() = 1", "break", "while a do break a() end", "while a do f(function() break end) end", "return 1 return 2",
	"repeat until function() break end", "return ...", "return function() return ... end", "function f(..., a) end", "function f(a,) end",
	"function a:b.c() end", "return 1 // 2", "return 1 ~ 2", "return a != b", "local a <const> = 1", "for a, b = 1, 2 do end",
	"#!lua\n\r\n(", "# comment\nreturn 1", "return 1 --", "return 1 --[", "return 1 --[[",
}

// repeatNumbered concatenates format for each number below count.
func repeatNumbered(format string, count int) string {
	var text strings.Builder
	for number := range count {
		fmt.Fprintf(&text, format, number)
	}
	return text.String()
}

// oracle compares the parser with a server's compiler.
type oracle struct{ client *redis.Client }

func startOracle(t testing.TB) oracle {
	node, err := localcluster.StartStandalone(t.Context(), localcluster.Options{})
	require.NoError(t, err)
	t.Cleanup(func() { node.Close() })
	client := redis.NewClient(&redis.Options{Addr: node.Address(), ReadTimeout: -1})
	t.Cleanup(func() { client.Close() })
	return oracle{client}
}

var (
	serverLinePattern = regexp.MustCompile(`user_script:(\d+):`)
	// The parser reports the end of the code on the last line with a token, and a limit up to a few tokens earlier or later.
	otherLinePattern = regexp.MustCompile(`at the end of the code|more than`)
)

// requireSameResult requires that the parser accepts source if SCRIPT LOAD does, and otherwise reports the same line.
func (o oracle) requireSameResult(t *testing.T, source string) (isValid bool) {
	serverErr, err := o.client.ScriptLoad(t.Context(), source).Err(), CheckSyntax([]byte(source))
	if serverErr != nil && strings.Contains(serverErr.Error(), "nesting of [[...]]") {
		return false // depends on the server's build
	}
	require.Equal(t, serverErr == nil, err == nil, "server: %v\nparser: %v\n%.5000q", serverErr, err, source)
	if syntax, ok := errors.AsType[*SyntaxError](err); ok {
		line := serverLinePattern.FindStringSubmatch(serverErr.Error())
		if line != nil && !otherLinePattern.MatchString(syntax.Message) {
			require.Equal(t, line[1], strconv.Itoa(syntax.Line), "%q\nserver: %v\nparser: %v", source, serverErr, err)
		}
	} else if len(source) < 1<<16 {
		_, err := Analyze([]byte(source))
		require.NoError(t, err, "%.2000q", source)
	}
	return err == nil
}

// requireSameLimit requires that the parser and the server both begin to reject buildSource(count) at one count.
func (o oracle) requireSameLimit(t *testing.T, buildSource func(count int) string) (limit int) {
	limit = sort.Search(300, func(count int) bool { return CheckSyntax([]byte(buildSource(count))) != nil })
	o.requireSameResult(t, buildSource(max(0, limit-1)))
	o.requireSameResult(t, buildSource(limit))
	return limit
}

// requireSameValue requires that literal has the same value in the syntax tree as on the server, if it is one token.
func (o oracle) requireSameValue(t *testing.T, literal string) {
	source := "return " + literal
	if !o.requireSameResult(t, source) {
		return
	}
	statements, _, err := parseSource([]byte(source))
	require.NoError(t, err)
	switch e := statements[0].(*ast.ReturnStmt).Exprs[0].(type) {
	case *ast.StringExpr:
		require.Equal(t, o.client.Eval(t.Context(), source, nil).Val(), e.Value, "%q", literal)
	case *ast.NumberExpr:
		expected := o.client.Eval(t.Context(), "return string.format('%.17g', "+literal+"\n)", nil).Val()
		require.Equal(t, expected, strings.Replace(e.Value, "+Inf", "inf", 1), "%q", literal)
	}
}

func TestParserAgreesWithServer(t *testing.T) {
	o := startOracle(t)
	t.Run("samples", func(t *testing.T) {
		for _, source := range syntaxSamples {
			o.requireSameResult(t, source)
		}
	})
	t.Run("limits", func(t *testing.T) {
		for name, buildSource := range map[string]func(count int) string{
			"locals":                func(n int) string { return repeatNumbered("local a%d ", n) },
			"parameters":            func(n int) string { return "function a:b(" + repeatNumbered("a%d,", n) + "...) end" },
			"loop names":            func(n int) string { return "for " + repeatNumbered("a%d,", n) + "b in c do end" },
			"targets":               func(n int) string { return "do " + repeatNumbered("a%d,", n) + "b = 1 end" },
			"results":               func(n int) string { return "return " + strings.Repeat("1,", n) + "..." },
			"blocks":                func(n int) string { return strings.Repeat("do ", n) + strings.Repeat("end ", n) },
			"concatenation":         func(n int) string { return "return a" + strings.Repeat("..a", n) },
			"functions":             func(n int) string { return strings.Repeat("return function() ", n) + strings.Repeat("end ", n) },
			"iterator":              func(n int) string { return "for a in " + strings.Repeat("1,", n) + "1 do end" },
			"fourth iterator value": func(n int) string { return "for a in 1, 2, 3, 4 do f(" + strings.Repeat("1,", n) + "1) end" },
			"list items": func(n int) string {
				return "f(" + strings.Repeat("1,", n) + "{" + strings.Repeat("1,", 120) + "})"
			},
			"upvalues": func(n int) string {
				return repeatNumbered("local a%d ", 99) + "return function() return function() " + repeatNumbered("a%d = 1 ", n) + "end end"
			},
		} {
			limit := o.requireSameLimit(t, buildSource)
			assert.True(t, 0 < limit && limit < 300, "%s: %d", name, limit)
		}
		for excess := range 2 {
			declarations := strings.Repeat("do local a end ", maxDeclarations+excess)
			assert.Equal(t, excess == 0, o.requireSameResult(t, declarations))
			constants := "return {" + repeatNumbered("%d,", maxConstants+excess) + "}"
			assert.Equal(t, excess == 0, o.requireSameResult(t, constants))
		}
	})
	t.Run("generated", func(t *testing.T) {
		const sourcesPerSeed = 4
		validCount := 0
		for seed := range *seedCount {
			g := generator{rand.New(rand.NewPCG(seed, 0))}
			for range sourcesPerSeed {
				if o.requireSameResult(t, g.generateSource()) {
					validCount++
				}
				o.requireSameValue(t, g.generateLiteral())
			}
			o.requireSameLimit(t, g.generatePaddedSource())
			if seed%1000 == 0 {
				require.NoError(t, o.client.ScriptFlush(t.Context()).Err())
			}
		}
		assert.InDelta(t, 0.5, float64(validCount)/float64(*seedCount*sourcesPerSeed), 0.3, "the fraction of valid sources")
	})
}

func FuzzParserAgreesWithServer(f *testing.F) {
	for _, source := range syntaxSamples {
		f.Add(source)
	}
	o := startOracle(f)
	f.Fuzz(func(t *testing.T, source string) {
		if strings.HasPrefix(source, "#!") {
			source = "#!lua\n" + source[FindCodeStart([]byte(source)):] // the parser skips the options
		}
		if o.requireSameResult(t, source) {
			require.NoError(t, o.client.ScriptFlush(t.Context()).Err())
		}
	})
}
