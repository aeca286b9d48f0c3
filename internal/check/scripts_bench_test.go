package check

import (
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/scripts"
	"github.com/slotwise/slotwise/slots"
)

// repeatToSize fills size bytes with copies of piece, in which @ is replaced by the index of the copy.
func repeatToSize(size int, piece string) string {
	var text strings.Builder
	for n := 0; text.Len() < size; n++ {
		text.WriteString(strings.ReplaceAll(piece, "@", fmt.Sprint(n)))
	}
	return text.String()
}

func nestText(depth int, open, inside, end string) string {
	return strings.Repeat(open, depth) + inside + strings.Repeat(end, depth)
}

// scriptGenerators each build a script of about the given size. No server compiles the "endless" ones.
var scriptGenerators = []struct {
	name  string
	build func(size int) string
}{
	{"locals", func(size int) string {
		return repeatToSize(size, "do local a, b = KEYS[1], ARGV[2] local c = a .. ':' .. b .. '@' redis.call('GET', c) end\n")
	}},
	{"calls", func(size int) string {
		return repeatToSize(size, "redis.call('HSET', 'user:' .. ARGV[1], 'f@', ARGV[2])\n")
	}},
	{"functions", func(size int) string {
		return "local m = {}\n" +
			repeatToSize(size, "function m.f@(k, n) if n > 0 then return m.f1@(k, n - 1) end return redis.call('GET', k) end\n") +
			"return m.f0(KEYS[1], 3)"
	}},
	{"nesting", func(size int) string {
		return repeatToSize(size, nestText(80, "if ARGV[1] then ", "redis.call('GET', KEYS[1])", " end")+"\n")
	}},
	{"concatenations", func(size int) string {
		return repeatToSize(size, "redis.call('GET', 'k@'"+strings.Repeat(" .. ':' .. ARGV[1]", 50)+")\n")
	}},
	{"table", func(size int) string {
		return "local t = {" + repeatToSize(size, "{id = @, name = 'n@'},\n") + "} return redis.call('GET', t[1].name)"
	}},
	{"numbers", func(size int) string { return "return {" + repeatToSize(size, "1,") + "}" }},
	{"arguments", func(size int) string {
		return "local k = ARGV[1] .. ':x'\n" + repeatToSize(size, "redis.call('DEL'"+strings.Repeat(",k", 200)+")\n")
	}},
	{"alternatives", func(size int) string {
		return "local k " + repeatToSize(300, "k = 'name@:' .. ARGV[1] ") + repeatToSize(size, "redis.call('DEL', k, k .. '@')\n")
	}},
	{"endless parentheses", func(size int) string { return "return " + nestText(size/2, "(", "1", ")") }},
	{"endless tables", func(size int) string { return "return " + nestText(size/2, "{", "", "}") }},
	{"endless concatenation", func(size int) string { return "return " + repeatToSize(size, "a..") + "a" }},
	{"endless negation", func(size int) string { return "return " + repeatToSize(size, "- ") + "1" }},
}

func benchmarkCheck(b *testing.B, path string) {
	b.ReportAllocs()
	for b.Loop() {
		report, err := Run(b.Context(), &Options{Paths: []string{path}})
		require.NoError(b, err)
		require.NoError(b, report.WriteText(io.Discard))
	}
}

func BenchmarkOneFile(b *testing.B) {
	for _, generator := range scriptGenerators {
		for _, size := range []int{100_000, 1_000_000, 4_000_000} {
			b.Run(fmt.Sprintf("%s/%dKB", generator.name, size/1000), func(b *testing.B) {
				path := filepath.Join(b.TempDir(), "script.lua")
				require.NoError(b, os.WriteFile(path, []byte(generator.build(size)), 0o600))
				b.SetBytes(int64(size))
				benchmarkCheck(b, path)
			})
		}
	}
}

func BenchmarkDirectory(b *testing.B) {
	for _, files := range []int{1000, 10_000} {
		b.Run(fmt.Sprint(files), func(b *testing.B) {
			directory, script := b.TempDir(), []byte(scriptGenerators[0].build(1000))
			for n := range files {
				require.NoError(b, os.WriteFile(filepath.Join(directory, fmt.Sprint(n, ".lua")), script, 0o600))
			}
			benchmarkCheck(b, directory)
		})
	}
}

// BenchmarkPrepare times the same analysis where the proxy runs it, for a body that it has not seen.
func BenchmarkPrepare(b *testing.B) {
	rule, err := slots.NewRules([]string{"{user:*}:*"})
	require.NoError(b, err)
	for setting, keyMapping := range map[string]*slots.Naming{"plain": nil, "rule": rule} {
		registry, err := scripts.NewRegistry(scripts.Options{KeyMapping: keyMapping})
		require.NoError(b, err)
		for _, generator := range scriptGenerators {
			for _, size := range []int{25_000, 250_000, 2_500_000} {
				b.Run(fmt.Sprintf("%s/%s/%dKB", setting, generator.name, size/1000), func(b *testing.B) {
					body := []byte(generator.build(size))
					b.SetBytes(int64(size))
					b.ReportAllocs()
					for b.Loop() {
						registry.Prepare(body)
					}
				})
			}
		}
	}
}
