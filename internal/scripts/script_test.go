package scripts

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/scripts/lua"
)

func prepareScript(body string) *Script { return Prepare([]byte(body), nil) }

// splitArguments splits a list of keys or arguments at spaces.
func splitArguments(list string) [][]byte {
	var split [][]byte
	for word := range strings.FieldsSeq(list) {
		split = append(split, []byte(word))
	}
	return split
}

func getKeyspaceError(command string) string {
	for _, known := range keyspaceCommands {
		if known.name == command {
			return known.errorText
		}
	}
	return command
}

func TestSimpleClassification(t *testing.T) {
	for body, expected := range map[string]bool{
		`return 1`:                           true,
		`return {KEYS[1], ARGV[1]}`:          true,
		`return redis.call('INCR', KEYS[1])`: true,
		`local k, c = KEYS[1], server.call return c('set', k, unpack(ARGV))`:                true,
		`if ARGV[1] then return redis.call('GET', KEYS[1]) end redis.call('INCR', KEYS[1])`: true,
		`if redis.pcall('GET', KEYS[1]) then return 1 end`:                                  true,
		`for _, v in ipairs(redis.call('SMEMBERS', KEYS[1])) do return v end`:               true,

		`redis.call('GET', KEYS[1]) redis.call('GET', KEYS[1])`:                      false,
		`if redis.call('GET', KEYS[1]) then redis.call('INCR', KEYS[1]) end`:         false,
		`if ARGV[1] then redis.call('GET', KEYS[1]) end redis.call('INCR', KEYS[1])`: false,
		`redis.call('SET', KEYS[1], redis.call('GET', KEYS[1]))`:                     false,
		`for i = 1, 2 do redis.call('INCR', KEYS[1]) end`:                            false,
		`while redis.call('SPOP', KEYS[1]) do end`:                                   false,
		`repeat until redis.call('SPOP', KEYS[1])`:                                   false,
		`local function f() redis.call('INCR', KEYS[1]) end f() f()`:                 false,
		`redis.call('GET', KEYS[2])`:                                                 false,
		`redis.call('GET', KEYS['1'])`:                                               false,
		`redis.call('GET', KEYS[1] .. 'x')`:                                          false,
		`redis.call('DEL', KEYS[1], 'x')`:                                            false,
		`redis.call('SORT', KEYS[1], 'STORE', 'x')`:                                  false,
		`redis.call(ARGV[1], KEYS[1])`:                                               false,
		`KEYS[1] = 'x' redis.call('GET', KEYS[1])`:                                   false,
		`local k = KEYS table.insert(k, 1, 'x') redis.call('GET', KEYS[1])`:          false,
		`local function f(t) t[1] = 'x' end f(KEYS) redis.call('GET', KEYS[1])`:      false,
		`local KEYS = ARGV redis.call('GET', KEYS[1])`:                               false,
		`local k = KEYS[1] k = 'x' redis.call('GET', k)`:                             false,
		`local t = {redis.call} t[1]('GET', 'x')`:                                    false,
		`loadstring(ARGV[1])()`:                                                      false,
		`return redis.pcall('GET', KEYS[1])`:                                         false,
		`return (`:                                                                   false,
	} {
		assert.Equal(t, expected, prepareScript(body).Simple, body)
	}
}

var validationCases = []struct{ body, keys, argv, rejectedCommand string }{
	{`return redis.call('keys', '*')`, "a", "", "KEYS"},
	{`local call = redis.call return call('DbSize')`, "", "", "DBSIZE"},
	{`local r = server return r['pcall']"randomkey"`, "", "", "RANDOMKEY"},
	{`return _G.redis.call('FLUSH' .. 'ALL')`, "", "", "FLUSHALL"},
	{`return pcall(redis.call, 'flushdb')`, "", "", "FLUSHDB"},
	{`local function run(...) return redis.call(...) end run('keys', '*')`, "a", "", "KEYS"},
	{"-- redis.call('keys', '*')\nreturn \"redis.call('dbsize')\"", "", "", ""},
	{`local function unused() redis.call('dbsize') end return 1`, "", "", ""},
	{`local redis = {call = type} return redis.call('dbsize')`, "", "", ""},
	{`return redis.call(ARGV[1], KEYS[1])`, "a", "get", ""},
	{`return redis.call(ARGV[1], KEYS[1])`, "a", "keys", "KEYS"},
	{`return redis.call(ARGV[1], KEYS[1])`, "a", "", ""},
	{`return redis.call(ARGV[1])`, "a", "randomkeys", ""},
	{`return redis.call(unpack(ARGV))`, "{a}", "keys {a}*", ""},
	{`return redis.call(unpack(ARGV))`, "{a}", "keys *", "KEYS"},
	{`return redis.call(unpack(ARGV, 2))`, "{a}", "x flushall", "FLUSHALL"},
	{`return redis.call(unpack(ARGV))`, "{a}", "scan 0 count 5 match {a}*", ""},
	{`return redis.call(unpack(ARGV))`, "{a}", "scan 0 match {a}* match *", "SCAN"},
	{`return redis.call(unpack(ARGV))`, "{a}", "scan 0 match {a}* match\x00x *", "SCAN"},
	{`return redis.call(unpack(ARGV))`, "{a}", "scan 0 type match", "SCAN"},
	{`return redis.call('scan', 0)`, "{a}", "", "SCAN"},
	{`return redis.call('scan', tonumber(ARGV[1]), 'MATCH', KEYS[1] .. '*')`, "x{a}", "0", ""},
	{`return redis.call('keys', KEYS[1] .. '*')`, "a", "", "KEYS"},
	{`return redis.call('keys', '{' .. KEYS[1] .. '}*')`, "a", "", ""},
	{`return redis.call('keys', ARGV[1])`, "{a}", "{b}*", "KEYS"},
	{`return redis.call('keys', ARGV[1])`, "{a}", "*{a}", "KEYS"},
	{`return redis.call('keys', ARGV[1])`, "{a}", "{}{a}*", "KEYS"},
	{`return redis.call('keys', ARGV[1])`, "{a?}", "{a?}*", "KEYS"},
	{`return redis.call('keys', ARGV[1])`, "{a}", `\{a}*`, "KEYS"},
	{`return redis.call('keys', ARGV[1])`, "", "{a}*", "KEYS"},
	{`return redis.call('keys', ARGV[1])`, "{a}", strings.Repeat("x", 600) + "{a}*", ""},
	{`return redis.call('keys', ARGV[1])`, "{a}", strings.Repeat("x", 600) + "{b}*", "KEYS"},
	{`return redis.call('keys', '*' .. math.random())`, "{a}", "", "KEYS"},
	{`return redis.call('keys', ARGV[1]:lower())`, "{a}", "*", ""},
	{`table.remove(ARGV, 1) return redis.call(ARGV[1], KEYS[1])`, "a", "keys get", ""},
	{`local c = ARGV[1] if c == 'keys' then c = 'hkeys' end return redis.call(c, KEYS[1])`, "a", "keys", ""},
}

func TestValidateCall(t *testing.T) {
	for _, c := range validationCases {
		assert.Equal(t, getKeyspaceError(c.rejectedCommand), prepareScript(c.body).ValidateCall(splitArguments(c.keys), splitArguments(c.argv)), "%+v", c)
	}
}

func TestValidateCallDoesNotAllocate(t *testing.T) {
	for _, c := range validationCases {
		if s, keys, argv := prepareScript(c.body), splitArguments(c.keys), splitArguments(c.argv); len(c.argv) < 512 {
			assert.Zero(t, testing.AllocsPerRun(50, func() { s.ValidateCall(keys, argv) }), "%+v", c)
		}
	}
}

func TestTypicalScriptsOnlyDropGuardKey(t *testing.T) {
	for _, body := range []string{
		`if redis.call('get', KEYS[1]) == ARGV[1] then return redis.call('del', KEYS[1]) end return 0`,
		`local t = {} for i, k in ipairs(KEYS) do t[i] = redis.call('get', k) end return t`,
		`local o = cjson.decode(ARGV[1]) redis.call(o.lifo and 'RPUSH' or 'LPUSH', KEYS[1], o.id) return o.id .. ''`,
		`local function push(c) redis.call(c, KEYS[1], 1) end push('LPUSH') push('RPUSH')`,
		`return redis.call(ARGV[1]:sub(1, 1) .. 'POP', KEYS[1])`,
		`return redis.call('keys', KEYS[1] .. '*')`,
	} {
		assert.Equal(t, dropLastKey+body, string(prepareScript(body).Wrapped.Body))
	}
}

func TestBodiesThatAreNotWrapped(t *testing.T) {
	for name, body := range map[string]string{
		"syntax":        "return (",
		"unbalanced":    "return 1 end)() or (function()",
		"goto":          "goto x",
		"other engine":  "#!js\nreturn 1",
		"shebang alone": "#!lua",
		"large":         "--" + strings.Repeat("x", MaxAnalyzedBytes),
		"deep":          "return " + strings.Repeat("{", 200) + strings.Repeat("}", 200),
		"long chain":    "return 1" + strings.Repeat("+1", 100_000),
	} {
		s := prepareScript(body)
		assert.Nil(t, s.Wrapped, name)
		assert.False(t, s.Simple, name)
	}
}

func buildScriptWithLocals(count int, rest string) string {
	var body strings.Builder
	for i := range count {
		fmt.Fprintf(&body, "local v%d = %d\n", i, i)
	}
	return body.String() + rest
}

func buildScriptWithUpvalues(count int, result string) string {
	sum := "0"
	for i := range count {
		sum += fmt.Sprintf("+v%d", i)
	}
	return buildScriptWithLocals(count, "return (function() local _ = "+sum+" return "+result+" end)()")
}

func TestWasExecuted(t *testing.T) {
	s := prepareScript(`if ARGV[1] then return redis.error_reply('ERR sold out') end return {err = ARGV[2]}`)
	for reply, expected := range map[string]bool{
		":1":            true,
		"$-1":           true,
		"-ERR sold out": true,
		"-EMPTY stock":  true,
		"-" + formatMarker(s.Original) + "MOVED 1 a:1": true,
		"-OOM not allowed script: on @user_script:12.": true,
		"+QUEUED":                               false,
		"-MOVED 1 a:1":                          false,
		"-NOPERM no":                            false,
		"-BUSY Redis is busy running a script.": false,
		"-OOM command not allowed":              false,
		"-ERR unknown command 'EVAL'":           false,
		"-ERR Error compiling script (new function): x":         false,
		"-ERR Unknown lua shebang option: x on @user_script:1.": false,
	} {
		assert.Equal(t, expected, s.WasExecuted([]byte(reply+"\r\n")), reply)
	}
}

func TestLibraryValidateCall(t *testing.T) {
	library, err := ParseLibrary(`#!lua name=shop
local function run(command, argument) return redis.call(command, argument) end
local function pattern(keys) return keys[1] .. '*' end
local M = {}
function M.size() return redis.call('dbsize') end
function M.one() return 1 end
local function register(name, f) redis.register_function(name, f) end
redis.register_function('get', function(keys) return run('GET', keys[1]) end)
redis.register_function('All', function() return run('KEYS', '*') end)
redis.register_function{function_name = 'own', callback = function(k) return run('KEYS', pattern(k)) end}
redis.register_function('any', function(_, args) return redis.call(unpack(args)) end)
redis.register_function('pattern', function(_, args) return redis.call('keys', args[1]:lower()) end)
redis.register_function('command', function(_, args) return redis.call(args[1]:lower()) end)
redis.register_function('size', function() return M.size() end)
redis.register_function('one', function() return M.one() end)
register('indirect', function() return redis.call('dbsize') end)`)
	require.NoError(t, err)
	assert.Equal(t, "shop", library.Name)
	for _, c := range []struct {
		function, keys, argv, rejectedCommand string
		restricted                            bool
	}{
		{"get", "a", "", "", false},
		{"aLL", "a", "", "KEYS", true},
		{"own", "{a}", "", "", true},
		{"own", "a", "", "KEYS", true},
		{"any", "a", "get a", "", true},
		{"any", "a", "flushdb", "FLUSHDB", true},
		{"pattern", "{a}", "{a}*", "KEYS", true},
		{"command", "a", "dbsize", "", false},
		{"size", "", "", "DBSIZE", true},
		{"one", "", "", "", false},
		{"indirect", "", "", "DBSIZE", true},
	} {
		keys, argv := splitArguments(c.keys), splitArguments(c.argv)
		assert.Equal(t, getKeyspaceError(c.rejectedCommand), library.ValidateCall(nil, c.function, keys, argv), "%+v", c)
		assert.Equal(t, c.restricted, library.NeedsValidation(c.function), "%+v", c)
		assert.Zero(t, testing.AllocsPerRun(50, func() { library.ValidateCall(nil, c.function, keys, argv) }))
	}
	_, err = ParseLibrary("return 1")
	require.ErrorContains(t, err, "#!lua name=")
}

// FuzzPrepare checks that no body causes a panic, and that wrapping never fails, breaks the syntax or shifts a line.
func FuzzPrepare(f *testing.F) {
	for _, c := range validationCases {
		f.Add(c.body)
	}
	for _, body := range equivalenceScripts {
		f.Add(body)
	}
	f.Fuzz(func(t *testing.T, body string) {
		_, _ = ParseLibrary("#!lua name=x\n" + body)
		s := prepareScript(body)
		s.ValidateCall(splitArguments("{a}"), splitArguments("scan 0 match"))
		if s.parsed && len(body) < 150 { // too short to come near a limit of Lua
			require.NotNil(t, s.Wrapped)
			require.NoError(t, lua.CheckSyntax(s.Wrapped.Body), "%s", s.Wrapped.Body)
			added := strings.Count(string(s.Wrapped.Body), "\n") - strings.Count(body, "\n")
			require.Contains(t, []int{0, 1}, added)
		}
	})
}
