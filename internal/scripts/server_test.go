package scripts

import (
	"bytes"
	"fmt"
	"net"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/tidwall/redcon"
	"pgregory.net/rapid"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/slots"
)

// connection returns replies byte for byte, which client libraries do not.
type connection struct {
	t    *testing.T
	conn net.Conn
	// asking sends ASKING directly before each command.
	asking bool
}

func dialNode(t *testing.T, node *localcluster.Node) connection {
	conn, err := net.Dial("tcp", node.Address())
	require.NoError(t, err)
	t.Cleanup(func() { conn.Close() })
	return connection{t: t, conn: conn}
}

func startStandalone(t *testing.T) connection {
	node, err := localcluster.StartStandalone(t.Context(), localcluster.Options{})
	require.NoError(t, err)
	t.Cleanup(func() { node.Close() })
	return dialNode(t, node)
}

func (c connection) sendCommand(arguments ...string) string {
	const end = "$12\r\nend of reply\r\n"
	var request []byte
	var skipped string
	if c.asking {
		request, skipped = []byte("ASKING\r\n"), "+OK\r\n"
	}
	request = redcon.AppendArray(request, len(arguments))
	for _, argument := range arguments {
		request = redcon.AppendBulkString(request, argument)
	}
	require.NoError(c.t, c.conn.SetDeadline(time.Now().Add(time.Minute)))
	_, err := c.conn.Write(append(request, "*2\r\n$4\r\nECHO\r\n"+end...))
	require.NoError(c.t, err)
	var reply []byte
	for buffer := make([]byte, 4096); !bytes.HasSuffix(reply, []byte(end)); {
		n, err := c.conn.Read(buffer)
		require.NoError(c.t, err, "%q", arguments)
		reply = append(reply, buffer[:n]...)
	}
	return strings.TrimPrefix(strings.TrimSuffix(string(reply), end), skipped)
}

func (c connection) evalBody(body []byte, keys []string, argv ...string) string {
	return c.sendCommand(append(append([]string{"EVAL", string(body), strconv.Itoa(len(keys))}, keys...), argv...)...)
}

func (c connection) evalWrapped(s *Script, keys []string, argv ...string) string {
	require.NotNil(c.t, s.Wrapped, "%s", s.Original.Body)
	if len(keys) > 0 {
		keys = append(keys[:len(keys):len(keys)], "{"+slots.TagFor(slots.Of([]byte(keys[0])))+"}absent")
	}
	return c.evalBody(s.Wrapped.Body, keys, argv...)
}

var equivalenceScripts = []string{
	``,
	`return {KEYS, ARGV, #KEYS, select('#', unpack(KEYS))}`,
	`(function() end)() return cjson.encode(KEYS)`,
	`return 1, 2 -- trailing comment`,
	"return redis.pcall('nope'); --[[ long\ncomment ]] -- and short",
	"#!lua flags=no-writes\nreturn redis.call('set', 'k', 1)",
	"#!lua\r\n\r\nreturn redis.pcall('get', nope)",
	"#!lua\n\rerror('line two')",
	`return {select('#', ...), redis.pcall('ping')}, ...`,
	`local t = {...} return t[1] or redis.pcall('ping')`,
	`return redis.pcall('echo', arg)`,
	`return redis.pcall('echo', r)`,
	`redis.setresp(3) redis.call('hset', 'h', 'err', 'MOVED 1 a:1') return redis.call('hgetall', 'h')`,
	`redis.setresp(3) return cjson.decode('true')`,
	`return cjson.decode('{"double": 1.5}')`,
	`return {1, {err = 'MOVED 1 a:1'}, redis.status_reply('x')}`,
	`return redis.error_reply('custom\r\n')`,
	`return {err = 7}`,
	`return setmetatable({}, {__index = {err = 'MOVED 1 a:1'}})`,
	"local function f()\n return redis.call('nope')\nend\nreturn f() or {err = 'x'}",
	"local t = cjson.decode('{}')\n\nreturn t.a.b",
	"\nerror({err = 'MOVED 1 a:1'})",
	"if ARGV[9] then return {err = 'x'} end\nerror('level two', 2)",
	"local t = setmetatable({}, {})\nerror('plain')",
	"local t = setmetatable({}, {})\n\nif not t then error() end redis.call('incr')",
	"local t = setmetatable({}, {})\nerror(string)",
	"setmetatable(_G, {})",
	"\nredis.call = type",
	"x = 1",
	"function redis.call.a.b() end",
	"local c = ARGV[1]:lower()\nredis.call(c, 'k')\n\nreturn redis.call('incr')",
	"local c = ARGV[2]:lower()\r\n\r\nreturn (redis)[('call')](c, -- (\r\n ')' )",
	"local c = ARGV[2]:lower()\nreturn {pcall(redis.call, c)}",
	"local M = {} function M:run(c) return redis.call(c:lower()) end\nreturn M:run(ARGV[2])",
	"local t = {call = redis.call}\nlocal x = t.call('get', 'k')\nx = t.call('nope')",
	"local call = ARGV[9] and redis.call or redis.pcall\nreturn call('nope')",
	"local t = {redis.call}\nreturn {pcall(t[1], 'nope')}",
	"local function f(r) return r.sha1hex('') .. r.LOG_NOTICE end return f(redis)",
	"return _G['KE' .. 'YS']",
	"return loadstring('return {..., KEYS[1], redis.call(\"ping\")}')(5)",
	"return {loadstring('return (')}",
	"return loadstring('\\nerror(\"x\")')()",
	buildScriptWithLocals(200, "return v199"),
	buildScriptWithLocals(200, "return redis.pcall('echo', v199)"),
	buildScriptWithLocals(200, "return redis.call(ARGV[1]:lower(), v199)"),
	buildScriptWithLocals(199, "return redis.pcall(ARGV[1]:lower(), v198, ...)"),
	buildScriptWithUpvalues(60, "redis.pcall('ping')"),
	buildScriptWithUpvalues(59, "redis.pcall(ARGV[1]:lower(), 'k')"),
	"local x = redis.pcall('ping') if x == 1 then " + strings.Repeat("elseif x == 2 then ", 500) + "end return x",
	"return redis.pcall('ping') and " + strings.Repeat("{", 170) + "err='x'" + strings.Repeat("}", 170),
}

func TestWrappedVariantMatchesOriginalReplies(t *testing.T) {
	server := startStandalone(t)
	for _, protocol := range []string{"2", "3"} {
		server.sendCommand("HELLO", protocol)
		for _, body := range equivalenceScripts {
			for _, keys := range [][]string{nil, {"{a}1"}, {"{a}1", "{a}2", "{a}3", "{a}4"}} {
				s := prepareScript(body)
				expected := server.evalBody(s.Original.Body, keys, "GET", "NOPE")
				require.NotContains(t, expected, "Error compiling", body)
				actual := s.RestoreError([]byte(server.evalWrapped(s, keys, "GET", "NOPE")))
				assert.Equal(t, expected, string(actual), body)
			}
		}
	}
}

func TestScriptErrorsWithRetryableCodesAreMarked(t *testing.T) {
	server := startStandalone(t)
	texts := []string{"-MOVED 1 a:1", "\r\nASK 1 a:1\r\n", "BUSY\nx", "LOADING\x00x", "TRYAGAIN"}
	for _, code := range retryableCodes {
		texts = append(texts, code+" and a message")
	}
	for _, body := range []string{
		`return redis.error_reply(ARGV[1])`,
		`return {err = ARGV[1]}`,
		`return {['e' .. 'rr'] = ARGV[1]}`,
		`local t = {} t[ARGV[2]] = ARGV[1] return t`,
		`local t = redis.call('lrange', 'l', 0, 1) t.err = ARGV[1] return t`,
		`rawset(KEYS, 'err', ARGV[1]) return KEYS`,
		`local function f() return {{err = ARGV[1]}} end return f()[1]`,
		`return cmsgpack.unpack('\129\163err' .. cmsgpack.pack(ARGV[1]))`,
		`return cjson.decode('{"err":' .. cjson.encode(ARGV[1]) .. '}')`,
		`redis.setresp(3) redis.call('hset', 'h', 'err', ARGV[1]) return redis.call('hgetall', 'h').map`,
		`return -setmetatable({}, {__unm = function() return {err = ARGV[1]} end})`,
		`return _G['re' .. 'dis'].error_reply(ARGV[1])`,
		`return loadstring('return {err = ARGV[1]}')()`,
		`error(setmetatable({err = ARGV[1]}, {__newindex = function() end}))`,
		`error(setmetatable({}, {__index = {err = ARGV[1]}, __newindex = function() end}))`,
	} {
		s := prepareScript(body)
		assert.False(t, s.Simple, body)
		for _, text := range texts {
			reply := []byte(server.evalWrapped(s, []string{"a"}, text, "err"))
			// A server may prepend ERR to a one-word text, which then needs no marker.
			assert.Regexp(t, "^-("+markerCode+"|ERR )", string(reply), "%s with %q", body, text)
			assert.Equal(t, server.evalBody(s.Original.Body, []string{"a"}, text, "err"), string(s.RestoreError(reply)), body)
			assert.True(t, s.WasExecuted(reply) || bytes.HasPrefix(reply, []byte("-ERR ")), body)
		}
	}
}

func TestRaisedErrorsIncludeLineNumber(t *testing.T) {
	server := startStandalone(t)
	for _, body := range []string{
		`error({err = ARGV[1]})`,
		`error({err = ARGV[1], source = false, line = false}, 0)`,
		`local function f() return error({err = ARGV[1]}) end return f()`,
		`coroutine.wrap(function() error({err = ARGV[1]}) end)()`,
	} {
		s := prepareScript(body)
		reply := server.evalWrapped(s, nil, "MOVED 1 a:1")
		assert.Regexp(t, `^-MOVED 1 a:1 script: .*on @user_script:1\.\r\n$`, reply, body)
		assert.True(t, s.WasExecuted([]byte(reply)), body)
	}
	for _, body := range []string{"return (", "#!lua flags=x\nreturn 1", "#!x\nreturn 1", "#!lua"} {
		assert.False(t, prepareScript(body).WasExecuted([]byte(server.evalBody([]byte(body), nil))), body)
	}
}

func TestComputedKeyspaceCallsFailAtRunTime(t *testing.T) {
	server := startStandalone(t)
	server.sendCommand("SET", "kept", "1")
	for _, body := range []string{
		`return redis.call(ARGV[1]:lower())`,
		`return redis.pcall(ARGV[1]:lower())`,
		`return pcall(redis.call, ARGV[1]:lower())`,
		`local command = {ARGV[1]} return redis.call(unpack(command))`,
		`local t = {run = redis.call} return t.run(ARGV[1])`,
		`local function f(r) return r.pcall(ARGV[1]) end return f(redis)`,
		`return redis['ca' .. 'll'](ARGV[1])`,
		`return rawget(_G, 'redis').call(ARGV[1])`,
		`return loadstring('return redis.call(ARGV[1])')()`,
		`local code = {'return _G.redis.', 'call(ARGV[1])'} return load(function() return table.remove(code, 1) end)()`,
	} {
		s := prepareScript(body)
		require.Empty(t, s.ValidateCall(nil, splitArguments("FLUSHALL")), body)
		assert.Equal(t, "-"+getKeyspaceError("FLUSHALL")+"\r\n", server.evalWrapped(s, nil, "FLUSHALL"), body)
	}
	assert.Equal(t, ":1\r\n", server.sendCommand("EXISTS", "kept"))
}

func TestStaticAndRuntimeChecksAgree(t *testing.T) {
	server := startStandalone(t)
	staticallyChecked, runtimeChecked := prepareScript(`redis.pcall(unpack(ARGV))`), prepareScript(`local c = {unpack(ARGV)} redis.pcall(unpack(c))`)
	piece := rapid.SampledFrom([]string{"{a}", "{a}", "{b}", "{", "}", "a", "*", "?", "[", `\`, "\xff", "\x00"})
	text := rapid.Map(rapid.SliceOfN(piece, 1, 3), func(pieces []string) string { return strings.Join(pieces, "") })
	option := rapid.SampledFrom([]string{"match", "MATCH", "match\x00x", "matches", "count"})
	rapid.Check(t, func(t *rapid.T) {
		key, argv := text.Draw(t, "key"), []string{"keys", text.Draw(t, "pattern")}
		if options := rapid.IntRange(-1, 2).Draw(t, "options"); options >= 0 {
			argv = []string{"Scan", "0"}
			for range options {
				argv = append(argv, option.Draw(t, "option"), text.Draw(t, "operand"))
			}
		}
		expected := "$-1\r\n"
		if errorText := staticallyChecked.ValidateCall(splitArguments(key), splitArguments(strings.Join(argv, " "))); errorText != "" {
			expected = fmt.Sprintf("-%s\r\n", errorText)
		}
		require.Equal(t, expected, server.evalWrapped(runtimeChecked, []string{key}, argv...))
	})
}

func TestGuardKeyBlocksScriptsDuringSlotMigration(t *testing.T) {
	ctx := t.Context()
	cluster, err := localcluster.Start(ctx, localcluster.Options{})
	require.NoError(t, err)
	t.Cleanup(func() { cluster.Close() })
	slot, nodes := slots.Of([]byte("a")), cluster.Nodes()
	owner, err := cluster.Owner(ctx, slot)
	require.NoError(t, err)
	require.NotSame(t, nodes[0], owner)
	source, target := dialNode(t, owner), dialNode(t, nodes[0])
	target.asking = true
	source.sendCommand("MSET", "{a}stays", "1", "{a}moves", "1")

	slotMigration, err := cluster.BeginSlotMigration(ctx, slot, nodes[0])
	require.NoError(t, err)
	require.NoError(t, slotMigration.MigrateKeys(ctx, "{a}moves"))
	s := prepareScript(`redis.call('del', KEYS[1]) redis.call('set', KEYS[1], 2) return #KEYS`)
	for _, key := range []string{"{a}stays", "{a}moves", "{a}new"} {
		assert.Regexp(t, "^-(ASK|TRYAGAIN) ", source.evalWrapped(s, []string{key}), key)
		assert.Regexp(t, "^-TRYAGAIN ", target.evalWrapped(s, []string{key}), key)
	}

	require.NoError(t, slotMigration.Finish(ctx))
	assert.Equal(t, "*3\r\n$1\r\n1\r\n$1\r\n1\r\n$-1\r\n", target.sendCommand("MGET", "{a}stays", "{a}moves", "{a}new"))
	assert.Equal(t, ":1\r\n", target.evalWrapped(s, []string{"{a}stays"}))
}
