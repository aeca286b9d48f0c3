package scripts_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/test/harness"
)

// unusualSyntax holds valid Lua 5.1 that other parsers reject or read differently. Each sets the local value.
var unusualSyntax = []string{
	"--[==== x ====]\nlocal value = 1",
	"local goto = {goto = 2} local value = goto.goto",
	"local\fvalue\v= 0x1p4 + 0XaP1 + 1.e1",
	"local value = '\xff\\\r\n' --[=[ \x85 ]=]",
	`local value = '\q\x41\0651' .. [[ [[ ]]`,
	"local value = #{type\n(1)}",
	"local value = tostring((function() local a = tostring(1)\nreturn a end)(\n))",
	"local value = " + strings.Repeat("(", 185) + "1" + strings.Repeat(")", 185),
}

func TestUnusualSyntaxIsAnalyzed(t *testing.T) {
	cluster := harness.AcquireSharedCluster(t)
	oracle := dialNode(t, harness.NewStandalone(t, localcluster.Options{}))
	directory := t.TempDir()
	makeBody := func(statement string) string {
		return statement + " redis.call('SET', KEYS[0x1], value) return {redis.call('GET', KEYS[1]), KEYS[1]}"
	}
	for i, statement := range unusualSyntax {
		for name, source := range map[string]string{"script": makeBody(statement), "library": makeLibrary(fmt.Sprint("file", i), makeBody(statement))} {
			require.NoError(t, os.WriteFile(filepath.Join(directory, fmt.Sprint(name, i, ".lua")), []byte(source), 0o600))
		}
	}
	checked := harness.Run(t, "check", directory)
	assert.Zero(t, checked.ExitCode, checked.Stdout+checked.Stderr)

	for mapping, flags := range map[string][]string{"none": nil, "namespace": {"--namespace", "shop"}} {
		conn := cluster.StartProxy(append(flags, "--scripts", directory)...).Dial()
		for i, statement := range unusualSyntax {
			body, name := makeBody(statement), fmt.Sprint(mapping, i)
			expected := oracle.MustDo("EVAL", body, "1", "a").String()
			conn.MustDo("FUNCTION", "LOAD", makeLibrary(name, body))
			for _, call := range [][2]string{{"EVALSHA", computeSHA1(body)}, {"EVAL", body + " "}, {"FCALL", name}, {"FCALL", fmt.Sprint("file", i)}} {
				assert.Equal(t, expected, conn.Do(call[0], call[1], "1", "a").String(), "%s, %s: %q", mapping, call[0], statement)
			}
			if mapping == "none" {
				assert.Regexp(t, "^ERR.*KEYS", conn.Do("EVAL", statement+` return redis.call('\75EYS', '*')`, "0").Text, "%q", statement)
			}
		}
	}
}

// Wrapping adds registers and nesting levels, which must not break a script that the server compiles.
func TestScriptsAtCompilerLimitsRun(t *testing.T) {
	cluster := harness.AcquireSharedCluster(t)
	oracle := dialNode(t, harness.NewStandalone(t, localcluster.Options{}))
	plain, mapped := cluster.StartProxy().Dial(), cluster.StartProxy("--namespace", "shop").Dial()
	for count := 240; count <= 250; count++ {
		body := "local n = redis.call('EXISTS'" + strings.Repeat(", KEYS[1] .. ''", count) + ") return n"
		expected := oracle.Do("EVAL", body, "1", "a").String()
		assert.Equal(t, expected, plain.Do("EVAL", body, "1", "a").String(), "%d arguments", count)
		assert.Equal(t, expected, mapped.Do("EVAL", body, "1", "a").String(), "%d arguments in a namespace", count)
	}
	for count := 190; count <= 200; count++ {
		body := "return redis.pcall('GET', KEYS[1]) or " + strings.Repeat("(", count) + "1" + strings.Repeat(")", count)
		assert.Equal(t, oracle.Do("EVAL", body, "1", "a").String(), plain.Do("EVAL", body, "1", "a").String(), "%d levels", count)
	}
}
