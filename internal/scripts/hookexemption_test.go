package scripts

import (
	"bytes"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestSelectVariantOmitsHooksThatCannotTrigger(t *testing.T) {
	const (
		builtKey  = `return redis.pcall('incr', KEYS[1] .. ':' .. math.floor(ARGV[1] / 60))`
		argument  = `return redis.pcall('get', ARGV[1])`
		named     = `redis.call(ARGV[1], ARGV[2], 0)`
		fromReply = `return redis.call('del', unpack(redis.call('smembers', KEYS[1])))`
	)
	for _, test := range []struct {
		body, keys, argv         string
		needsSlotCheck, hasHooks bool
	}{
		{builtKey, "{a}", "1", true, false},
		{builtKey, "a", "1", false, true},
		{builtKey, "{a", "1", false, true},
		{builtKey, "{}{a}", "1", false, true},
		{argument, "a", "{a}1", true, false},
		{argument, "a", "a", true, false},
		{argument, "a", "", true, false},
		{argument, "a", "b", false, true},
		{argument, "", "a", false, true},
		{`return redis.pcall('get', ARGV[1] or 'b')`, "a", "a", false, true},
		{`ARGV[1] = 'b' return redis.pcall('get', ARGV[1])`, "a", "a", false, true},
		{`local _ = setmetatable({}, {__add = function(_, t) t[1] = 'b' end}) + ARGV return redis.pcall('get', ARGV[1])`, "a", "a", false, true},
		{`local _ = ARGV .. setmetatable({}, {__concat = function(t) t[1] = 'b' end}) return redis.pcall('get', ARGV[1])`, "a", "a", false, true},
		{`return redis.call('del', KEYS[1], ARGV[1])`, "a", "{a}1", true, false},
		{`return redis.call('del', KEYS[1], ARGV[1])`, "a", "b", true, true},
		{named, "a", "PUBLISH news", true, false},
		{named, "a", "LPush {a}1", true, false},
		{named, "a", "lpush b", false, true},
		{named, "a", "del a", false, true},
		{named, "a", "sscan a", false, true},
		{named, "a", "keys a", false, true},
		{"return " + named, "a", "publish a", false, true},
		{`return redis.call('p' .. ARGV[1], KEYS[1], unpack(ARGV, 2))`, "a", "ttl", true, false},
		{`return redis.call('p' .. ARGV[1], KEYS[1], unpack(ARGV, 2))`, "a", "ublish message", true, true},
		{`return redis.pcall(unpack(ARGV))`, "a", "get a", true, false},
		{`return redis.pcall(unpack(ARGV))`, "a", "get b", true, true},
		{fromReply, "a", "", false, false},
		{fromReply, "a", "", true, true},
		{`return pcall(function() ` + fromReply + ` end)`, "a", "", false, true},
	} {
		s, keys, argv := prepareScript(test.body), bytes.Fields([]byte(test.keys)), bytes.Fields([]byte(test.argv))
		variant := s.SelectVariant(keys, argv, test.needsSlotCheck)
		assert.Equal(t, test.hasHooks, variant.HasHooks(), "%+v", test)
		assert.Same(t, s, variant.SelectVariant(nil, nil, true), "%+v", test)
		registry := openRegistry(t, Options{MaxBytes: s.sizeBytes})
		registry.RegisterEvaluated(variant)
		assert.Same(t, s, registry.FindBySHA(s.Original.SHA), "%+v", test)
		assert.Zero(t, testing.AllocsPerRun(50, func() { s.SelectVariant(keys, argv, test.needsSlotCheck) }), "%+v", test)
	}
}

// A pipelined call carries the wrapped body, and a node takes about 25 instructions to hash each byte.
func TestHooksOfTypicalScriptsAreSmall(t *testing.T) {
	for body, maxAddedBytes := range map[string]int{
		`redis.pcall('get', redis.call('get', KEYS[1]))`:                900,
		`redis.call('del', unpack(redis.call('smembers', KEYS[1])))`:    1250,
		`redis.call('rpoplpush', KEYS[1], redis.call('lpop', KEYS[1]))`: 1250,
	} {
		assert.LessOrEqual(t, len(prepareScript(body).Wrapped.Body)-len(body), maxAddedBytes, body)
	}
	assert.NotContains(t, string(Prepare([]byte(`redis.pcall('get', ARGV[1])`), newNamespaceMapping(t, "shop")).Wrapped.Body), "rethrow")
}
