package lua

import (
	"cmp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestInsertCheckHooksFindsTokens(t *testing.T) {
	chunk := mustAnalyze(t, "local t = {redis = 'redis', [ [[redis]] ] = redis} -- redis.call(\r\n"+
		"function t:redis(redis, ...) end for a, b in t.redis, t:redis() do\n\r"+
		"pcall(redis.call, (a), ')') redis['call'](b) end")
	rewritten, err := chunk.InsertCheckHooks(Checks{Checked: chunk.Calls}, Hooks{Arguments: "A", ProtectedArguments: "P", Escape: "E"})
	require.NoError(t, err)
	assert.Equal(t, "local t = {redis = 'redis', [ [[redis]] ] = E(redis,1)} -- redis.call(\r\n"+
		"function t:redis(redis, ...) end for a, b in t.redis, t:redis() do\n\r"+
		"pcall(P(redis.call, (a), ')')) redis['call'](A(b)) end", string(rewritten))
}

func TestEscapeHookNestsInsideArgumentHook(t *testing.T) {
	for source, expected := range map[string]string{
		"redis.call('DEL', ARGV[1] or redis)":        "redis.call(A('DEL', ARGV[1] or E(redis,1)))",
		"redis.call(redis or 'DEL', ARGV[1])":        "redis.call(A(E(redis,1) or 'DEL', ARGV[1]))",
		"pcall(redis.call, 'DEL', ARGV[1] or redis)": "pcall(P(redis.call, 'DEL', ARGV[1] or E(redis,1)))",
	} {
		chunk := mustAnalyze(t, source)
		rewritten, err := chunk.InsertCheckHooks(Checks{Checked: chunk.Calls}, Hooks{Arguments: "A", ProtectedArguments: "P", Escape: "E"})
		require.NoError(t, err)
		assert.Equal(t, expected, string(rewritten))
	}
}

func TestFindHookSites(t *testing.T) {
	isExempt := func(field, command string) bool { return field == "log" || command == "GET" }
	for source, expected := range map[string]string{
		"#!lua\n\rif a then return redis.call('A') end\r--[[\n\n]] redis.call('B')\r\nreturn server\n.call('C')": "#!lua\n\rif a then return E(redis.call,2)('A') end\r--[[\n\n]] E(redis.call,5)('B')\r\nreturn E(server,6)\n.call('C')",
		"redis.log(1) redis.call('GET', t.pcall, t:load())":                                                      "",
		"local pcall, load, a = pcall, load, 1 pcall, load, a = load, 1 load = 2":                                "local pcall, load, a = E(pcall,1), E(load,1), 1 pcall, load, a = E(load,1), 1 load = 2",
		"for load, a in load, 1 do load, a = 1 end function redis.f(load, a) load, a = 1 end":                    "for load, a in E(load,1), 1 do load, a = 1 end function redis.f(load, a) load, a = 1 end",
		"t = {load = load; load, [load] = function(load) return load end, load}":                                 "t = {load = E(load,1); E(load,1), [E(load,1)] = function(load) return E(load,1) end, E(load,1)}",
		"if load then load, a = 1 else load'x' end repeat until load; load, a = 1 load[1] = 2":                   "if E(load,1) then load, a = 1 else E(load,1)'x' end repeat until E(load,1); load, a = 1 E(load,1)[1] = 2",
		"local function load() end return load":                                                                  "local function load() end return E(load,1)",
	} {
		sites, err := FindHookSites([]byte(source), isExempt)
		require.NoError(t, err)
		assert.Equal(t, expected != "", sites.NeedsHooks, source)
		assert.Equal(t, cmp.Or(expected, source), string(sites.InsertHooks(Hooks{Escape: "E"})))
	}

	for source, expected := range map[string]string{
		"f()\nend)(":                      "line 2: a bracket or block is closed in the wrong order",
		"\ndo\nf(":                        "line 2: a bracket or block is never closed",
		"x=" + strings.Repeat("{", 1<<20): "line 1: brackets and blocks are nested too deeply",
	} {
		_, err := FindHookSites([]byte(source), isExempt)
		assert.EqualError(t, err, expected)
	}
}
