package scripts

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/slots"
)

// mappingClient calls scripts and wrapper functions as a proxy with a key mapping does.
type mappingClient struct {
	connection
	keyMapping *slots.Naming
	database   int
}

func newRulesMapping(t require.TestingT, texts ...string) *slots.Naming {
	keyMapping, err := slots.NewRules(texts)
	require.NoError(t, err)
	return keyMapping
}

func newNamespaceMapping(t *testing.T, name string) *slots.Naming {
	keyMapping, err := slots.NewNamespace(name)
	require.NoError(t, err)
	return keyMapping
}

func (c mappingClient) mapKey(key string) string {
	prefix, err := c.keyMapping.AppendPrefix(nil, []byte(key), c.database)
	require.NoError(c.t, err)
	return string(prefix) + key
}

func (c mappingClient) mapKeysWithGuard(keys []string) (stored []string) {
	for _, key := range keys {
		stored = append(stored, c.mapKey(key))
	}
	if len(keys) > 0 {
		return append(stored, stored[0]+":guard")
	}
	if c.keyMapping.Namespace() != "" {
		return []string{c.mapKey(":guard")}
	}
	return nil
}

func (c mappingClient) evalScript(body string, keys []string, argv ...string) string {
	s := Prepare([]byte(body), c.keyMapping)
	require.NotNil(c.t, s.Wrapped)
	return string(s.RestoreError([]byte(c.evalBody(s.Wrapped.Body, c.mapKeysWithGuard(keys), argv...))))
}

func (c mappingClient) callWrapperFunction(function string, keys []string, argv ...string) string {
	stored := c.mapKeysWithGuard(keys)
	call := slices.Concat([]string{"FCALL", WrapperFunctionPrefix + function, strconv.Itoa(len(stored))}, stored, argv)
	return string(RestoreFunctionError([]byte(c.sendCommand(append(call, string(KeyMappingArgument(c.keyMapping)))...))))
}

// listAndFlushKeys returns the server's keys, sorted, and deletes them.
func (c connection) listAndFlushKeys() []string {
	var keys []string
	for lines := strings.Split(c.sendCommand("KEYS", "*"), "\r\n")[1:]; len(lines) > 1; lines = lines[2:] {
		keys = append(keys, lines[1])
	}
	c.sendCommand("FLUSHALL")
	slices.Sort(keys)
	return keys
}

// assertStored checks that the server holds exactly the stored names of names, and then flushes it.
func (c mappingClient) assertStored(names []string, context string) {
	var expected []string
	for _, name := range names {
		expected = append(expected, c.mapKey(name))
	}
	assert.ElementsMatch(c.t, expected, c.listAndFlushKeys(), context)
}

func newMappingClients(t *testing.T, server connection) []mappingClient {
	return []mappingClient{
		{server, newNamespaceMapping(t, "shop"), 0},
		{server, newNamespaceMapping(t, "shop"), 12},
		{server, newRulesMapping(t, "{other}:*", "{a}:*"), 0},
		{server, newRulesMapping(t, "{a:*}:*", "*-{*}"), 0},
	}
}

// keyMappingScripts get the keys a:1:x and a:1:y, and the arguments SET and a:1:z.
var keyMappingScripts = []string{
	`redis.call('set', KEYS[1], KEYS[2]) return {KEYS, #KEYS, redis.call('get', KEYS[1])}`,
	`local key = KEYS[1] redis.call('set', key, 1) return redis.call('exists', unpack(KEYS))`,
	`redis.call('set', ARGV[2] .. ':more', 1) redis.call('set', 'kept', 1) redis.call('set', '{own}tag', 1)`,
	`redis.call('mset', 'a:1:p', 'a:1:value', [[a:1:q]], 2) return redis.call('mget', 'a:1:p', 'a:1:q', 'a:1:r')`,
	`redis.call('mset', unpack({'a:1:p', 1, 'a:1:q', 2})) return redis.call('del', 'a:1:p', unpack(KEYS))`,
	`redis.call('set', (function(a, b) return a, b end)('a:1:p', 1), ({1, 2})[2]) redis.call('set', 7, 1)`,
	`local function put(key, value) redis.call('set', key, value) end put(KEYS[1], KEYS[2]) put('a:1:p', 1) return #KEYS`,
	`local function put(key) redis.call('set', key, 1) return key end local a = KEYS[2] put(KEYS[1]) return {put(a), KEYS[3]}`,
	`local function put(...) redis.call('set', ...) end put(KEYS[1], 1) redis.call('del', KEYS[2], unpack({'a:1:p'}))`,
	`local k = KEYS[1] k = KEYS[2] redis.call('set', k, 1) return {redis.pcall('get', KEYS[3]), redis.call('get', 'a:1:y')}`,
	`local function put(key) redis.call('incr', key) end put(KEYS[1]) put(KEYS[2]) put(1) put(tonumber('2'))`,
	`local function put(key) redis.call('incr', key) end put(KEYS[1]) put('1') put(ARGV[2]) return {pcall(put, KEYS[3])}`,
	`local key = KEYS[2] local function put(KEYS) redis.call('incr', key) end put() redis.call('incr', 'a:1:p')`,
	`local key = (KEYS)[2] redis.call('incr', key) redis.call('rename', (KEYS[1] and key), 'a:1:p')`,
	`return {pcall(redis.call, 'set', 'a:1:p', 1)}`,
	`return {pcall(redis.call, ARGV[1], 'a:1:p', 1)}`,
	`return {redis.pcall('get', nil), redis.pcall('get', {}), redis.pcall(ARGV[1], nil, 1), redis.pcall('get'), redis.pcall()}`,
	`redis.call(ARGV[9] and 'lpush' or 'rpush', 'a:1:l', 1, 2) return redis.call('lmpop', 2, 'a:1:none', 'a:1:l', 'left')`,
	`redis.call('rpush', 'a:1:l', 1, 2) return redis.pcall('blpop', 'a:1:none', 'a:1:l', 0)`,
	`redis.call('zadd', 'a:1:s', 1, 'm', 2, 'n') redis.call('zunionstore', 'a:1:d', 1, 'a:1:s', 'weights', 2)
		return {redis.call('zmpop', '1', 'a:1:d', 'min'), redis.pcall('zunion', 9, 'a:1:s'), redis.pcall('zunion', 'x', 'y')}`,
	`redis.call('xadd', 'a:1:s', '1-1', 'f', 'v') return redis.call('xread', 'count', 1, 'streams', 'a:1:s', 'a:1:t', 0, 0)`,
	`redis.setresp(3) redis.call('xadd', 'a:1:s', '1-1', 'f', 'v') redis.call('xgroup', 'create', 'a:1:s', 'streams', 0)
		return redis.call('xreadgroup', 'group', 'streams', 'c', 'streams', 'a:1:s', '>')`,
	"\nreturn redis.call('xreadgroup', 'group', 'g', 'c', 'streams', 'a:1:s', '>')",
	`return redis.pcall('xpending', KEYS[1], 'g')`,
	`redis.call('set', KEYS[1], 1) redis.call('copy', KEYS[1], 'a:1:c') redis.call('rename', KEYS[1], 'a:1:r')
		redis.call('bitop', 'or', 'a:1:b', 'a:1:r') return {redis.call('object', 'encoding', 'a:1:r'), redis.pcall('object', 'x')}`,
	`redis.call('geoadd', 'a:1:g', 1, 1, 'store') return redis.call('georadiusbymember', 'a:1:g', 'store', 1, 'km', 'store', 'a:1:d')`,
	`redis.call('rpush', 'a:1:l', 1, 2) redis.call('mset', 'a:1:w1', 9, 'a:1:w2', 8) redis.call('hset', 'a:1:h1', 'f', 'v')
		redis.call('sort', 'a:1:l', 'by', 'nosort', 'limit', 0, 1, 'store', 'a:1:d')
		return redis.call('sort', 'a:1:l', 'by', 'a:1:w*', 'get', '#', 'get', 'a:1:h*->f')`,
	`redis.call('set', KEYS[1], 1) return {redis.call('keys', 'a:1:*'), redis.call('keys', KEYS[1]),
		redis.call('scan', 0, 'match', 'a:1:*', 'count', 99)}`,
	`return {redis.call('publish', KEYS[1], 1), redis.call('echo', KEYS[1]), redis.acl_check_cmd('get', 'a:1:x')}`,
	"redis.call('set', KEYS[1], 'x')\n\nreturn redis.call('incr', KEYS[1])",
	"redis.call('set', KEYS[1], 'x')\n\nreturn redis.call(ARGV[1], KEYS[1])",
	"\nreturn redis.call('nope', KEYS[1])",
	"return redis.call('eval', 'return 1', 0)",
	`return redis.error_reply('MOVED 1 ' .. KEYS[1])`,
	`return _G.redis.call('set', 'a:1:p', 1)`,
	`return _G['re' .. 'dis'].call('set', 'a:1:p', 1)`,
	`return _G._G.redis.call('set', _G.KEYS[1], 1)`,
	`return rawget(_G, 'redis').pcall('set', 'a:1:p', 1)`,
	`return (rawget(_G, 'server') or redis).call('set', 'a:1:p', 1)`,
	`return server.call('set', 'a:1:p', 1)`,
	`for name, f in pairs(redis) do if name == 'call' then return f('set', 'a:1:p', 1) end end`,
	`return setmetatable({}, {__index = redis}).call('set', 'a:1:p', 1)`,
	`return select(2, xpcall(function() return coroutine.wrap(function(f) return f('set', 'a:1:p', 1) end)(redis.call) end, tostring))`,
	`return loadstring("return redis.call('set', KEYS[1], 1)")()`,
	`return loadstring("return loadstring('return _G')().redis")().call('set', 'a:1:p', 1)`,
	`local code = {"return redis.call('set', 'a:1:p', 1)"} return load(function() return table.remove(code) end)()`,
	`local r = redis local function f(c, ...) return r.call(c, ...) end f('set', 'a:1:p', 1) return f('get', 'a:1:p')`,
}

// padding makes a script too large to analyse.
var padding = " --" + strings.Repeat("x", MaxAnalyzedBytes)

func TestMappedScriptsMatchOriginalReplies(t *testing.T) {
	server, keys := startStandalone(t), []string{"a:1:x", "a:1:y"}
	for _, body := range keyMappingScripts {
		for _, padded := range []bool{false, true} {
			if padded && strings.HasPrefix(body, "return server") {
				continue // on servers without that global, the shadowing local fails with a different message
			}
			script, clients := body, newMappingClients(t, server)
			if padded {
				script, clients = body+padding, clients[1:3]
			}
			expected := server.evalBody([]byte(script), keys, "SET", "a:1:z")
			require.NotContains(t, expected, "Error compiling", body)
			written := server.listAndFlushKeys()
			for _, c := range clients {
				context := fmt.Sprint(body, c.keyMapping.Rules(), padded)
				assert.Equal(t, expected, c.evalScript(script, keys, "SET", "a:1:z"), context)
				c.assertStored(written, context)
			}
		}
	}
}

func TestKeyMappingPreservesScriptSemantics(t *testing.T) {
	server := startStandalone(t)
	for _, c := range newMappingClients(t, server)[1:3] {
		for _, body := range equivalenceScripts {
			for _, keys := range [][]string{nil, {"a:1", "{a}2", "a:3"}} {
				expected := server.evalBody([]byte(body), keys, "GET", "NOPE")
				server.listAndFlushKeys()
				actual := c.evalScript(body, keys, "GET", "NOPE")
				server.listAndFlushKeys()
				assert.Equal(t, expected, actual, "%.200s", body)
			}
		}
	}
}

func TestInvalidScriptsReturnServerError(t *testing.T) {
	server := startStandalone(t)
	c := newMappingClients(t, server)[0]
	for _, body := range []string{
		"return (", "\nx = = 1", "#!x\nreturn 1", "#!lua", "#!lua flags=x\nreturn KEYS",
		"end, tostring) redis.call('set', 'stray', 1) xpcall(function()",
		"end, tostring) redis.call('set', 'stray', 1) xpcall(function()" + padding,
		"\nlocal x = = 1" + padding,
	} {
		expected := server.evalBody([]byte(body), nil)
		require.Regexp(t, "^-ERR ", expected)
		assert.Equal(t, expected, c.evalScript(body, nil), "%.100s", body)
	}
	assert.Empty(t, server.listAndFlushKeys())
	assert.Equal(t, notLuaError, Prepare([]byte("#!x\nreturn 1"), c.keyMapping).ValidateCall(nil, nil))
}

func TestScriptsThatOnlyForwardKeysAreNotRewritten(t *testing.T) {
	keyMapping := newNamespaceMapping(t, "shop")
	for body, expected := range map[string]bool{
		`return 1`:                          true,
		`return redis.call('get', KEYS[1])`: true,
		`local k, all = KEYS[1], KEYS redis.call('rename', k, all[#all]) return redis.call('del', unpack(KEYS))`: true,
		`for i = 1, #KEYS do redis.call('set', KEYS[i], ARGV[i]) end`:                                            true,

		`return KEYS`:    false,
		`return KEYS[1]`: false,
		`return redis.call('set', KEYS[1], KEYS[1])`:                       false,
		`redis.call('get', KEYS[1]) return #KEYS[1]`:                       false,
		`local a = KEYS[1] local b = a redis.call('get', a) return b`:      false,
		`local k = KEYS[1] k = 'x' return redis.call('get', k)`:            false,
		`KEYS[1] = 'x' return redis.call('get', KEYS[1])`:                  false,
		`return redis.call('get', KEYS[1] .. 'x')`:                         false,
		`return redis.call('get', KEYS[1]:upper())`:                        false,
		`return redis.call('mset', unpack(KEYS))`:                          false,
		`return redis.call('del', unpack(ARGV))`:                           false,
		`return redis.call('spublish', KEYS[1], 1)`:                        false,
		`return redis.call('move', KEYS[1], 1)`:                            false,
		`return redis.call('dbsize')`:                                      false,
		`return redis.call('lmpop', 1, KEYS[1], 'left')`:                   false,
		`return redis.acl_check_cmd('get', 'x')`:                           false,
		`if KEYS[1] == ARGV[1] then return redis.call('get', KEYS[1]) end`: false,
	} {
		s := Prepare([]byte(body), keyMapping)
		assert.Equal(t, expected, string(s.Wrapped.Body) == dropLastKey+body, body)
		assert.Equal(t, expected && prepareScript(body).Simple, s.Simple, body)
	}
}

func TestCallsWithUnmappableKeysAreRejected(t *testing.T) {
	server := startStandalone(t)
	for _, c := range newMappingClients(t, server) {
		assert.Contains(t, c.evalScript(`redis.call('migrate', 'host', 0, 'a:1:x', 0, 0)`, nil), "cannot run 'migrate'")
		assert.Contains(t, c.evalScript(`redis.call('cluster', 'getkeysinslot', 0, 1)`, nil), "cannot tell which keys")
		assert.Contains(t, c.evalScript(`redis.call('set', 0.1, 1)`, nil), "cannot be renamed")
		assert.Regexp(t, "^-ERR ", c.evalScript(`getfenv(0).redis.call('set', 'a:1:x', 1)`, nil))
	}
	assert.Empty(t, server.listAndFlushKeys())
}
