package scripts

import (
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"
)

// runWrapped runs the wrapped variant of body on the key "set", with the arguments in argv.
func (c connection) runWrapped(body string, argv ...string) string {
	wrapped := Prepare([]byte(body), nil).Wrapped
	require.NotNil(c.t, wrapped, body)
	return c.sendCommand(append([]string{"EVAL", string(wrapped.Body), "2", "set", "guard"}, argv...)...)
}

func TestScanHooks(t *testing.T) {
	conn, command := startStandalone(t), []string{"SADD", "set"}
	for index := range 1000 {
		command = append(command, "member:"+strconv.Itoa(index))
	}
	conn.sendCommand(command...)

	t.Run("a loop within one call sees every member once", func(t *testing.T) {
		for _, call := range []string{
			`redis.call('SSCAN', KEYS[1], cursor)`,
			`redis.pcall("sscan",KEYS[1],tostring(tonumber(cursor)),'COUNT',7)`,
			`redis.call('sscan', KEYS[1], unpack({cursor, 'COUNT', 7}))`,
			`select(2, pcall(redis.call, 'sscan', KEYS[1], cursor + 0))`,
			`(redis.call)('sscan', KEYS[1], cursor)`,
		} {
			body := `local cursor, count = 0, 0 repeat local page = ` + call + ` cursor, count = page[1], count + #page[2] until cursor == '0' return count`
			require.Equal(t, ":1000\r\n", conn.runWrapped(body), call)
		}
	})

	t.Run("invalid arguments get the server's errors", func(t *testing.T) {
		for _, cursor := range []string{`'x'`, `{}`, `nil`, `unpack({})`, `1.5`} {
			body := `return redis.pcall('sscan', KEYS[1], ` + cursor + `)`
			require.Equal(t, conn.sendCommand("EVAL", body, "1", "set"), conn.runWrapped(body), cursor)
		}
	})

	t.Run("a foreign cursor restarts the scan a limited number of times", func(t *testing.T) {
		const body = `return tonumber(redis.call('sscan', KEYS[1], ARGV[1], 'COUNT', 1)[1])`
		parseCursor := func(reply string) int {
			cursor, err := strconv.Atoi(reply[1 : len(reply)-2])
			require.NoError(t, err, reply)
			return cursor
		}
		first := parseCursor(conn.runWrapped(body, "0"))
		cursor := parseCursor(conn.runWrapped(body, "42"))
		for range 6 {
			require.Equal(t, first%(1<<16), cursor%(1<<16), "the position after the first page")
			require.Less(t, cursor, 1<<31)
			cursor = parseCursor(conn.runWrapped(body, strconv.Itoa(cursor^1<<16)))
		}
		require.Contains(t, conn.runWrapped(body, strconv.Itoa(cursor^1<<16)), "-ERR the scan has restarted too often")
	})
}
