package scripts

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func loadLibrary(server connection, code string) string {
	stored, _, err := PrepareLibrary(code, true)
	require.NoError(server.t, err)
	unwrapped, _ := UnwrapLibrary(stored)
	require.Equal(server.t, code, unwrapped)
	return server.sendCommand("FUNCTION", "LOAD", "REPLACE", stored)
}

func TestWrapperFunctionsMatchOriginalReplies(t *testing.T) {
	server, keys := startStandalone(t), []string{"a:1:x", "a:1:y"}
	call := func() string { return server.sendCommand("FCALL", "f", "2", keys[0], keys[1], "SET", "a:1:z") }
	for _, body := range keyMappingScripts {
		code := "#!lua name=l\nredis.register_function('f', function(KEYS, ARGV) " + body + "\nend)"
		require.Equal(t, "$1\r\nl\r\n", server.sendCommand("FUNCTION", "LOAD", "REPLACE", code), body)
		expected := call()
		written := server.listAndFlushKeys()
		require.Equal(t, "$1\r\nl\r\n", loadLibrary(server, code), body)
		for _, c := range newMappingClients(t, server) {
			assert.Equal(t, expected, c.callWrapperFunction("f", keys, "SET", "a:1:z"), body)
			c.assertStored(written, body)
			assert.Equal(t, expected, call(), body)
			assert.Equal(t, written, server.listAndFlushKeys(), body)
		}
	}
}

func TestWrapperFunctionsResetStateAndKeepFlags(t *testing.T) {
	server := startStandalone(t)
	require.Equal(t, "$1\r\nl\r\n", loadLibrary(server, `#!lua name=l
		local kept
		local function write(keys, arguments)
			kept = kept or redis.call
			kept('set', arguments[1], #arguments)
			error('after writing')
		end
		local register = redis.register_function
		register('write', write)
		local function add(api, name) api.register_function{function_name = name, callback = write, flags = {'no-writes'}} end
		add(redis, 'read' .. 'only')`))
	clients := newMappingClients(t, server)
	server.sendCommand("FCALL", "write", "0", "a:1:plain")
	for _, c := range clients {
		assert.Contains(t, c.callWrapperFunction("write", nil, "a:1:x"), "user_function:6: after writing")
		assert.Contains(t, c.callWrapperFunction("readonly", nil, "a:1:y"), "Write commands are not allowed")
	}
	server.sendCommand("FCALL", "write", "0", "a:1:again")
	assert.Equal(t, "$1\r\n1\r\n", server.sendCommand("GET", "{shop}a:1:x"))
	assert.ElementsMatch(t, []string{"a:1:plain", "a:1:again", "{shop}a:1:x", "{shop:12}a:1:x", "{a}a:1:x", "{a:1}a:1:x"}, server.listAndFlushKeys())
}

func TestInvalidLibrariesReturnServerError(t *testing.T) {
	server := startStandalone(t)
	for _, code := range []string{
		"return 1", "#!lua\nreturn 1", "#!x name=l\n", "#!lua name=l", "#!lua name=l\n", "#!lua name=l\n\nx = = 1",
		"#!lua name=l\nlocal call = redis.call", "#!lua name=l\nredis.call('ping')",
		"#!lua name=l\nredis.register_function()", "#!lua name=l\nredis.register_function('f')",
		"#!lua name=l\nredis.register_function('f', function() end, 1)",
		"#!lua name=l\nredis.register_function('not a name', function() end)",
		"#!lua name=l\nredis.register_function{function_name = 'f', callback = function() end, flags = {'x'}}",
		"#!lua name=l\nredis.register_function{function_name = 'f', callback = function() end, other = 1}",
	} {
		expected := server.sendCommand("FUNCTION", "LOAD", code)
		require.Regexp(t, "^-ERR ", expected)
		assert.Equal(t, expected, loadLibrary(server, code), code)
	}
	assert.Contains(t, loadLibrary(server, "#!lua name=l\nredis.register_function('f', 'g')"), "function expected")
}

func TestPreloadWrapsLibrariesUnderKeyMapping(t *testing.T) {
	const code = "#!lua name=l\nredis.register_function('f', function() return redis.call('dbsize') end)\n"
	directory, keyMapping := t.TempDir(), newNamespaceMapping(t, "shop")
	require.NoError(t, os.WriteFile(filepath.Join(directory, "l.lua"), []byte(code), 0o600))
	registry, err := NewRegistry(Options{KeyMapping: keyMapping})
	require.NoError(t, err)
	libraries, err := registry.Preload(directory)
	require.NoError(t, err)
	require.Len(t, libraries, 1)
	library := libraries[0]

	source, wrapped := UnwrapLibrary(library.Code)
	assert.True(t, wrapped)
	assert.Equal(t, code, source)
	assert.Equal(t, []string{"f"}, library.Functions)
	assert.Equal(t, getKeyspaceError("DBSIZE"), library.ValidateCall(nil, "f", nil, nil))
	assert.Empty(t, library.ValidateCall(keyMapping, "f", nil, nil))

	again, _, err := PrepareLibrary(library.Code, true)
	require.NoError(t, err)
	assert.Equal(t, library.Code, again)
	_, wrapped = UnwrapLibrary(strings.ReplaceAll(library.Code, "call", "pcall"))
	assert.False(t, wrapped)
}
