package scripts

import (
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/slots"
)

var oversizePadding = "\n--" + strings.Repeat("x", MaxAnalyzedBytes)

func TestProvenScriptsGetNoRuntimeChecks(t *testing.T) {
	for _, body := range []string{
		`return redis.pcall('del', KEYS[1], KEYS[2]), pcall(redis.call, 'mget', unpack(KEYS))`,
		`return pcall(function() for _, key in ipairs(KEYS) do redis.call('rename', key, KEYS[1]) end end)`,
		`return redis.pcall('mset', KEYS[1], 'a', KEYS[2], ARGV[1]), redis.pcall('time'), redis.pcall('xinfo', 'groups', KEYS[1])`,
		`return redis.pcall('zunionstore', KEYS[1], 2, KEYS[2], KEYS[3], 'weights', ARGV[1], ARGV[2])`,
		`return redis.pcall('xreadgroup', 'group', ARGV[1], ARGV[2], 'count', ARGV[3], 'streams', KEYS[1], KEYS[2], '>', ARGV[4])`,
		`return redis.pcall('sort', KEYS[1], 'alpha', 'store', KEYS[2]), redis.pcall('georadius', KEYS[1], ARGV[1], ARGV[2], ARGV[3], 'km')`,
		`local _, job = pcall(cjson.decode, ARGV[1]) return redis.call('hset', 'job:' .. job.id, 'a', 1), redis.call('del', ARGV[2])`,
		`return pcall(redis.call, 'get', KEYS[1]), redis.call('get', ARGV[1])`,
	} {
		assert.False(t, prepareScript(body).HasHooks(), body)
		stored, _, err := PrepareLibrary(formatLibrary(body), false)
		require.NoError(t, err)
		assert.Equal(t, formatLibrary(body), stored)
	}
}

func TestLargeScriptIsWrappedOnlyIfItNeedsHooks(t *testing.T) {
	for body, needsHooks := range map[string]bool{
		`return redis.call('get', ARGV[1]), redis.pcall('time')`:  false,
		`return redis.pcall('get', ARGV[1])`:                      true,
		`return redis.pcall('object', 'encoding', ARGV[1])`:       true,
		`return redis.call('del', ARGV[1], ARGV[2])`:              true,
		`return redis.call('dbsize')`:                             true,
		`return pcall(function() redis.call('get', ARGV[1]) end)`: true,
	} {
		assert.Equal(t, needsHooks, prepareScript(body+oversizePadding).Wrapped != nil, body)
	}
}

func TestLibraryThatRetainsKeyGetsSlotCheck(t *testing.T) {
	stored, _, err := PrepareLibrary("#!lua name=l\nlocal previous redis.register_function('f', function(keys) "+
		"redis.call('del', keys[1], previous or keys[1]) previous = keys[1] end)", false)
	require.NoError(t, err)
	assert.Contains(t, stored, "check_slots")
}

// The server's COMMAND GETKEYS is the oracle. A stub of the redis table enables the check on every server.
func TestSlotCheckFindsKeysAsServerDoes(t *testing.T) {
	server := startStandalone(t)
	body := "local redis,last_refusal={VALKEY_VERSION='',pcall=function() return 'node-id' end} " + buildSlotCheck(nil, true) + "check_slots(unpack(ARGV)) return 1"
	sha := strings.Fields(server.sendCommand("SCRIPT", "LOAD", body))[1]
	isRefused := func(command []string) bool {
		return server.sendCommand(append([]string{"EVALSHA", sha, "0"}, command...)...) != ":1\r\n"
	}
	optionsByName := map[string][]string{
		"sort": {"K ALPHA", "K LIMIT 0 1 STORE K", "K BY store GET store STORE K"}, "sort_ro": {"K BY K"},
		"georadius": {"K 0 0 1 km STORE K", "K 0 0 1 km COUNT 1 STOREDIST K"}, "georadiusbymember": {"K store 1 km STORE K"},
		"xread": {"COUNT 1 STREAMS K K 0 0"}, "xreadgroup": {"GROUP streams c NOACK STREAMS K K > >"},
		"migrate": {"host 1 K 0 1 COPY", "host 1  0 1 AUTH2 keys a KEYS K K"}, "msetex": {"2 K 1 K 2 NX"},
	}
	rapid.Check(t, func(t *rapid.T) {
		name := rapid.SampledFrom(slices.Sorted(maps.Keys(getKeyChecks()))).Draw(t, "name")
		template := "K K K K K K K K"
		if spec := commands.Builtin().LookupName(name).KeySpecs(); optionsByName[name] != nil {
			template = rapid.SampledFrom(optionsByName[name]).Draw(t, "options")
		} else if last := spec[len(spec)-1]; last.Counted {
			template = strings.Repeat("K ", last.Start-1) + "2 K K K K"
		} else if arity := commands.Builtin().LookupName(name).Arity; arity > 0 {
			template = template[:2*arity-3]
		}
		command := append([]string{name}, strings.Split(template, " ")...)
		for i := range command {
			if command[i] == "K" {
				command[i] = rapid.SampledFrom([]string{"a", "{a}", "x{a}{b}", "{" + slots.TagFor(slots.Of([]byte("a"))) + "}", "{}{a}", "b"}).Draw(t, "key")
			}
		}
		reply := server.sendCommand(append([]string{"COMMAND", "GETKEYS"}, command...)...)
		if strings.HasPrefix(reply, "-ERR Invalid command specified") {
			return // another server's command
		}
		require.True(t, strings.HasPrefix(reply, "*"), "%q: %s", command, reply)
		usedSlots, lines := map[slots.Slot]bool{}, strings.Fields(reply)
		for i := 2; i < len(lines); i += 2 {
			usedSlots[slots.Of([]byte(lines[i]))] = true
		}
		require.Equal(t, len(usedSlots) > 1, isRefused(command), "%q", command)
	})
}

func TestScriptsAtLimitsGetRuntimeChecks(t *testing.T) {
	server := startStandalone(t)
	const call = "pcall(redis.call, ARGV[1]:lower(), ARGV[2])"
	for name, body := range map[string]string{
		"60 upvalues":                       buildScriptWithUpvalues(60, call),
		"large, 60 upvalues":                buildScriptWithUpvalues(60, call) + oversizePadding,
		"large, 59 upvalues, KEYS shadowed": "local KEYS " + buildScriptWithUpvalues(59, call) + oversizePadding,
		"large, 200 locals":                 buildScriptWithLocals(200, "return (function(...) return "+call+" end)()") + oversizePadding,
	} {
		s := prepareScript(body)
		require.Empty(t, s.ValidateCall(nil, nil), name)
		assert.Equal(t, server.evalBody(s.Original.Body, nil, "ECHO", "a"), server.evalWrapped(s, nil, "ECHO", "a"), name)
		assert.Equal(t, "-"+getKeyspaceError("KEYS")+"\r\n", server.evalWrapped(s, nil, "KEYS", "*"), name)
	}

	code := formatLibrary("return "+call) + " --" + strings.Repeat("x", MaxLibraryBytes)
	stored, _, err := PrepareLibrary(code, false)
	require.NoError(t, err)
	source, _ := UnwrapLibrary(stored)
	require.True(t, source == code)
	require.Equal(t, "$1\r\nl\r\n", server.sendCommand("FUNCTION", "LOAD", stored))
	assert.Equal(t, ":1\r\n", server.sendCommand("FCALL", "f", "1", "a", "KEYS", "{a}*"))
	assert.Equal(t, "-"+getKeyspaceError("KEYS")+"\r\n", server.sendCommand("FCALL", "f", "1", "a", "KEYS", "*"))
}

func TestHooksPreserveErrors(t *testing.T) {
	server := startStandalone(t)
	const undeclared = "redis.call('get', 'undeclared')\n"
	for _, body := range []string{
		`loadstring('\nredis.call("nope")')()`,
		`loadstring('local a\n\nreturn redis.call("nope")', '=named')()`,
		`loadstring('return function(f)\nf() end')()(function() redis.call('nope') end)`,
		`return {pcall(error, 'text'), select('#', pcall(function() return nil, nil end))}`,
		`return {pcall(function() error('level', 2) end)}`,
		`return {pcall(string.rep)}`,
		`return {pcall(function() return nonexistent_slot end)}`,
		`return {xpcall(function() error({code = 7}) end, function(e) return e.code end)}`,
		`return {xpcall(error, nil)}`,
		`return {(pcall(xpcall, tostring))}`,
		`return {pcall(error, 'ERR attempted to access a locked job', 0)}`,
		`local names = {} for name in pairs(coroutine) do names[#names + 1] = name end table.sort(names) return names`,
		`local c = coroutine.create(function(a) error(coroutine.yield(a)) end) return {{coroutine.resume(c, 1)}, {coroutine.resume(c, 'b')}}`,
		`return {redis.pcall('get', 'undeclared') == false, redis.pcall('incr', 'a', 'b')}`,
		`return redis.call('del', 'a', {})`,
	} {
		for _, suffix := range []string{"", oversizePadding} {
			s := prepareScript(undeclared + body + suffix)
			assert.Equal(t, server.evalBody(s.Original.Body, nil), string(s.RestoreError([]byte(server.evalWrapped(s, nil)))), body)
		}
	}
}
