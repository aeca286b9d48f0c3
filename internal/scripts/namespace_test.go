package scripts

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/slots"
)

const argvCommandScript = `return redis.call(unpack(ARGV))`

func TestKeyspaceCommandsSeeOneDatabase(t *testing.T) {
	cluster, err := localcluster.Start(t.Context(), localcluster.Options{})
	require.NoError(t, err)
	t.Cleanup(func() { cluster.Close() })
	slot := slots.Of([]byte("shop:12"))
	owner, err := cluster.Owner(t.Context(), slot)
	require.NoError(t, err)
	c, admin := mappingClient{dialNode(t, owner), newNamespaceMapping(t, "shop"), 12}, dialNode(t, owner)
	sameSlotTag := "{" + slots.TagFor(slot) + "}"
	admin.evalBody([]byte(`for i = 1, 3000 do redis.call('set', KEYS[1] .. i, 1) end`), []string{sameSlotTag})
	admin.sendCommand("ACL", "SETUSER", "scanner", "on", "nopass", "~*", "+@all", "-keys")

	for _, user := range []string{"default", "scanner"} {
		require.Equal(t, "+OK\r\n", c.sendCommand("AUTH", user, "any"))
		assert.Equal(t, "$-1\r\n", c.evalScript(`return redis.call('RANDOMKEY')`, nil))
		assert.Equal(t, ":1\r\n", c.evalScript(`redis.setresp(3) return redis.call('RANDOMKEY') == nil`, nil))
		c.evalScript(argvCommandScript, nil, "SET", "only", "1")
		assert.Equal(t, "$4\r\nonly\r\n", c.evalScript(argvCommandScript, nil, "RANDOMKEY"))
		assert.Equal(t, "*2\r\n$1\r\n0\r\n*1\r\n$4\r\nonly\r\n", c.evalScript(argvCommandScript, nil, "SCAN", "0", "COUNT", "99999"))
		if user == "default" {
			assert.Equal(t, "*1\r\n$4\r\nonly\r\n", c.evalScript(`return redis.call('KEYS', ARGV[1])`, nil, "*"))
		}
		c.evalScript(`for i = 1, 9000 do redis.call('set', i, 1) end`, nil)
		assert.Contains(t, c.evalScript(argvCommandScript, nil, "FLUSHDB", "NOW"), "-ERR syntax error")
		assert.Equal(t, ":9001\r\n", c.evalScript(`return redis.call('DBSIZE')`, nil))
		assert.Equal(t, "+OK\r\n", c.evalScript(argvCommandScript, nil, "FLUSHDB", "ASYNC"))
		assert.Equal(t, ":3000\r\n", admin.sendCommand("DBSIZE"))
	}

	c.evalScript(argvCommandScript, nil, "SET", "kept", "1")
	admin.sendCommand("ACL", "SETUSER", "scanner", "-dbsize", "-randomkey", "-flushdb")
	for _, command := range []string{"DBSIZE", "RANDOMKEY", "FLUSHDB", "KEYS"} {
		assert.Regexp(t, "^-(ERR|NOPERM) ", c.evalScript(argvCommandScript, nil, command), command)
	}
	for _, command := range [][]string{{"FLUSHALL"}, {"SELECT", "0"}, {"MOVE", "kept", "1"}, {"SWAPDB", "0", "1"}, {"COPY", "kept", "b", "DB", "0"}} {
		assert.Contains(t, c.evalScript(argvCommandScript, nil, command...), "of a namespace", command)
	}
	assert.Equal(t, "+OK\r\n", c.evalScript(argvCommandScript, nil, "SELECT", "12"))
	assert.Equal(t, ":3001\r\n", admin.sendCommand("DBSIZE"))

	assert.Empty(t, Prepare([]byte(argvCommandScript), c.keyMapping).ValidateCall(nil, splitArguments("FLUSHDB")))
	assert.Equal(t, flushAllError, Prepare([]byte(argvCommandScript), c.keyMapping).ValidateCall(nil, splitArguments("FLUSHALL")))
}
