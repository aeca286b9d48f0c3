package scripts

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestValidateShebangAgreesWithServer(t *testing.T) {
	t.Parallel()
	server := startStandalone(t)
	for _, line := range []string{
		"#!lua", "#!lua\r", "#!lua\t ", "#!lua\f", "#!lua\u00a0", `#!"lua"`, `#!l"\x75a"`, "#! lua", "#!", "#!luajit", "#!lua\x00", "#!lua '",
		"#!lua flags=", "#!lua flags=,", "#!lua flags=no-writes,", "#!lua flags=NO-WRITES", "#!lua FLAGS=no-writes", "#!lua verbose",
		`#!lua "flags=no-writes" flags='allow-oom'`, "#!lua flags=" + strings.Join(scriptFlags, ","), "#!lua flags=no-writes, allow-oom",
	} {
		source := line + "\nreturn 1"
		reply := server.sendCommand("SCRIPT", "LOAD", source)
		assert.Equal(t, reply[0] != '-', ValidateShebang([]byte(source)) == nil, "%q: %s", line, reply)
	}
	for _, line := range []string{
		"#!lua name=a", "#!LUA NAME=a\r", `#!"lua" 'name=a'`, `#!lua name="\x61"`, "#!lua name=a name=a", "#!lua name=a flags=no-writes",
		"#!lua name='a", "#!lua\u00a0name=a",
	} {
		source := line + "\nredis.register_function('f', function() end)"
		reply := server.sendCommand("FUNCTION", "LOAD", "REPLACE", source)
		if assert.Equal(t, reply[0] != '-', ValidateShebang([]byte(source)) == nil, "%q: %s", line, reply) && reply[0] != '-' {
			name, _ := ParseLibraryName([]byte(source))
			assert.Equal(t, "$1\r\n"+name+"\r\n", reply, "%q", line)
		}
	}
}
