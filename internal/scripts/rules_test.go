package scripts

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/slotwise/slotwise/slots"
)

func generateConcatenation(maxCount int, pieces ...string) *rapid.Generator[string] {
	return rapid.Map(rapid.SliceOfN(rapid.SampledFrom(pieces), 0, maxCount), func(drawn []string) string { return strings.Join(drawn, "") })
}

var (
	rulePart = generateConcatenation(3, "a", "a", ":", ":", "*", "*", "%", "-")
	anyRule  = rapid.Custom(func(t *rapid.T) string {
		return rulePart.Draw(t, "before") + "{" + rulePart.Draw(t, "tag") + "}" + rulePart.Draw(t, "after")
	}).Filter(func(text string) bool { _, err := slots.NewRules([]string{text}); return err == nil })
	anyName = generateConcatenation(6, "a", "a", "a:", ":", "%", "-", "{", "}", "{a}", "\x00")
)

// drawName often fills in a rule, since random text seldom matches one.
func drawName(t *rapid.T, rules []string) string {
	name := anyName.Draw(t, "name")
	if rapid.IntRange(0, 3).Draw(t, "source") == 0 {
		return name
	}
	name = strings.NewReplacer("{", "", "}", "").Replace(rapid.SampledFrom(rules).Draw(t, "rule"))
	for strings.Contains(name, "*") {
		name = strings.Replace(name, "*", generateConcatenation(2, "a", "b", ":", "{", "").Draw(t, "run"), 1)
	}
	return rapid.SampledFrom([]string{"", "", "", "{a}"}).Draw(t, "tag") + name
}

func TestLuaMatchesRulesAsGoDoes(t *testing.T) {
	server := startStandalone(t)
	const body = `redis.call('set', ARGV[1], 1) return KEYS`
	loadLibrary(server, "#!lua name=l\nredis.register_function('f', function(KEYS, ARGV) "+body+" end)")
	rapid.Check(t, func(t *rapid.T) {
		rules := rapid.SliceOfN(anyRule, 1, 3).Draw(t, "rules")
		c := mappingClient{server, newRulesMapping(t, rules...), 0}
		for range 5 {
			var keys []string
			for range 3 {
				if key := drawName(t, rules); func() bool { _, err := c.keyMapping.AppendPrefix(nil, []byte(key), 0); return err == nil }() {
					keys = append(keys, key)
				}
			}
			name, expected := drawName(t, rules), server.evalBody([]byte("return KEYS"), keys)
			prefix, err := c.keyMapping.AppendPrefix(nil, []byte(name), 0)
			for _, call := range []func() string{
				func() string { return c.evalScript(body, keys, name) }, func() string { return c.callWrapperFunction("f", keys, name) },
			} {
				if actual := call(); err != nil {
					require.Contains(t, actual, err.Error()[strings.LastIndex(err.Error(), `" `):])
					require.Empty(t, server.listAndFlushKeys())
				} else {
					require.Equal(t, expected, actual)
					require.Equal(t, []string{string(prefix) + name}, server.listAndFlushKeys())
				}
			}
		}
	})
}

func TestLuaClassifiesPatternsAsGoDoes(t *testing.T) {
	server := startStandalone(t)
	rapid.Check(t, func(t *rapid.T) {
		rules := rapid.SliceOfN(anyRule, 1, 2).Draw(t, "rules")
		c := mappingClient{server, newRulesMapping(t, rules...), 0}
		head := drawName(t, rules)
		pattern := head + generateConcatenation(3, "*", "*", "a", ":", "->", "f").Draw(t, "rest")

		prefix, err := c.keyMapping.AppendSortPrefix(nil, []byte(pattern), 0)
		before, after, _ := strings.Cut(pattern, "*")
		actual := c.evalScript(`return redis.call('sort', '\1', 'get', ARGV[1])`, nil, pattern)
		if _, listErr := c.keyMapping.AppendPrefix(nil, []byte{1}, 0); listErr != nil {
			return
		}
		require.Equal(t, err != nil, strings.HasPrefix(actual, "-ERR pattern"), actual)
		if err == nil && before != pattern && !strings.Contains(pattern, "->") && !strings.Contains(pattern, "\x00") {
			server.sendCommand("RPUSH", c.mapKey("\x01"), "1")
			server.sendCommand("SET", string(prefix)+before+"1"+after, "found")
			require.Contains(t, c.evalScript(`return redis.call('sort', '\1', 'get', ARGV[1])`, nil, pattern), "found")
			server.listAndFlushKeys()
		}

		if _, err := c.keyMapping.AppendPrefix(nil, []byte(head), 0); err != nil {
			return
		}
		if _, err := c.keyMapping.AppendPrefix(nil, []byte(pattern), 0); err != nil && before == pattern {
			require.Regexp(t, "^-ERR ", c.evalScript(argvCommandScript, []string{head}, "keys", pattern))
			return
		}
		expected := "*0\r\n"
		if errorText := Prepare([]byte(argvCommandScript), c.keyMapping).ValidateCall([][]byte{[]byte(head)}, [][]byte{[]byte("keys"), []byte(pattern)}); errorText != "" {
			expected = fmt.Sprintf("-%s\r\n", errorText)
		}
		require.Equal(t, expected, c.evalScript(argvCommandScript, []string{head}, "keys", pattern))
	})
}

func TestKeyspaceCallsUnderRules(t *testing.T) {
	c := mappingClient{startStandalone(t), newRulesMapping(t, "{bull}:*"), 0}
	c.sendCommand("MSET", "{bull}bull:a", "1", "{bull}own", "1")
	assert.Equal(t, "*1\r\n$6\r\nbull:a\r\n", c.evalScript(argvCommandScript, []string{"bull:x"}, "KEYS", "bull:*"))
	assert.Equal(t, "*1\r\n$9\r\n{bull}own\r\n", c.evalScript(argvCommandScript, []string{"bull:x"}, "KEYS", "{bull}*"))
	for _, command := range [][]string{{"KEYS", "b*"}, {"SCAN", "0"}, {"DBSIZE"}, {"FLUSHALL"}} {
		assert.Equal(t, "-"+getKeyspaceError(command[0])+"\r\n", c.evalScript(argvCommandScript, []string{"bull:x"}, command...))
	}
}
