package pipeline_test

import (
	"crypto/sha1"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/slotwise/slotwise/test/harness"
)

// callForms are the commands that call Lua code.
var callForms = []string{"EVAL", "EVALSHA", "FCALL"}

// script is Lua code that can be called in each of callForms.
type script struct {
	name, body string
	// flags is the content of the function's flag table.
	flags string
}

// advanceClock is Lua that runs for tens of microseconds. After it, the next
// command cannot read the same microsecond from TIME, even from a cached clock.
const advanceClock = "for _ = 1, 20000 do end "

var (
	// appendScript makes one call, and so needs no guard. The other scripts do.
	appendScript = script{name: "append", body: "return redis.call('APPEND', KEYS[1], ARGV[1])"}
	// rewriteScript also appends, but would half-run on a migrating slot: its SET would find the key absent.
	rewriteScript = script{name: "rewrite", body: "local value = (redis.call('GET', KEYS[1]) or '') .. ARGV[1] " +
		"redis.call('DEL', KEYS[1]) redis.call('SET', KEYS[1], value) return #value"}
	readScript = script{name: "read", flags: "'no-writes'",
		body: "return {redis.call('GET', KEYS[1]), redis.call('GET', KEYS[2])}"}
	deleteScript = script{name: "delete", flags: "'allow-oom'",
		body: "return {redis.call('STRLEN', KEYS[1]), redis.call('DEL', KEYS[1])}"}
	wakeScript = script{name: "wake",
		body: "redis.call('ZADD', KEYS[1], ARGV[1], 'wake') return redis.call('ZCARD', KEYS[1])"}
	// spinScript runs for at least ARGV[1] milliseconds. It reads the CPU time,
	// because TIME is frozen inside scripts since Redis 7.2. It starts measuring
	// at a tick of that clock, so that a coarse clock cannot shorten the run.
	spinScript = script{name: "spin", body: `
		local function getSeconds()
			local system, user = string.match(redis.call('INFO', 'cpu'), 'used_cpu_sys:([%d.]+)%s+used_cpu_user:([%d.]+)')
			return system + user
		end
		local start = getSeconds()
		while getSeconds() == start do end
		local deadline = getSeconds() + ARGV[1] / 1000
		while getSeconds() < deadline do ` + advanceClock + `end
		return 1`}
)

// withPadding returns an equivalent script with a body of 10 KB.
func (s script) withPadding() script {
	s.name += "_large"
	s.body += " --[[" + strings.Repeat("padding ", 1280) + "]]"
	return s
}

// loadForForms sends the SCRIPT LOAD and FUNCTION LOAD that calls in the given forms require.
func (s script) loadForForms(conn *harness.Conn, forms ...string) {
	if slices.Contains(forms, "EVALSHA") {
		conn.MustDo("SCRIPT", "LOAD", s.body)
	}
	if slices.Contains(forms, "FCALL") {
		conn.MustDo("FUNCTION", "LOAD", "REPLACE", fmt.Sprintf("#!lua name=%s\nredis.register_function"+
			"{function_name='%[1]s', flags={%s}, callback=function(KEYS, ARGV) %s end}", s.name, s.flags, s.body))
	}
}

// makeCall returns a call in the given form. The first keyCount arguments are keys.
func (s script) makeCall(form string, keyCount int, arguments ...string) []string {
	code := s.body
	switch form {
	case "EVALSHA":
		code = fmt.Sprintf("%x", sha1.Sum([]byte(s.body)))
	case "FCALL":
		code = s.name
	}
	return append([]string{form, code, strconv.Itoa(keyCount)}, arguments...)
}
