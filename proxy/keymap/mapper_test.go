package keymap

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/recordstore"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/slots"
)

// clientKeys generates keys that are renamed, keep their names or are rejected under drawMapper's rule.
var clientKeys = rapid.OneOf(
	rapid.StringMatching(`(\{job:1\})?(job:)?[12{}]{0,2}:?[a*]{0,3}`), rapid.StringMatching(`job:1{1,2}:a{0,3}`))

// drawMapper returns a mapper with a key rule or a namespace, and a database.
func drawMapper(t *rapid.T) (mapper *Mapper, database int) {
	mapping, err := slots.NewRules([]string{"{job:*}:*"})
	if rapid.Bool().Draw(t, "namespace") {
		mapping, err = slots.NewNamespace("app")
	}
	require.NoError(t, err)
	return New(mapping, false), rapid.IntRange(0, 12).Draw(t, "database")
}

func mapArgs(mapper *Mapper, database int, args ...string) (parsed *resp.Request, result Result) {
	parsed = new(resp.Request)
	parsed.Index(resp.Command(args...))
	return parsed, mapper.MapCommand(commands.Builtin(), commands.Builtin().Lookup(parsed.Args), parsed, database)
}

func TestMapRepeatAgreesWithMapCommand(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		mapper, database := drawMapper(t)
		key := clientKeys.Draw(t, "key")
		args, keyIndex := []string{"SET", key, "value"}, 1
		if rapid.Bool().Draw(t, "call") {
			args, keyIndex = []string{"EVALSHA", "sha", "1", key}, 3
		}
		parsed, result := mapArgs(mapper, database, args...)
		var expectedFrame, expectedKey string // both stay empty if MapRepeat must defer to MapCommand
		if result.ErrorText == "" {
			expectedFrame, expectedKey = string(result.Request.Frame), string(result.Request.Args[keyIndex])
		}
		frame, storedKey := mapper.MapRepeat(parsed.Frame, parsed.End(keyIndex-1), parsed.Args[keyIndex], database)
		require.Equal(t, expectedFrame, string(frame))
		require.Equal(t, expectedKey, string(storedKey))
	})
}

func TestRestoreInvertsMapCommand(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		mapper, database := drawMapper(t)
		key := clientKeys.Draw(t, "key")
		// In each format, %s is the key as a bulk string.
		for _, test := range []struct {
			args   []string
			format string
		}{
			{[]string{"BLPOP", "job:2:other", key, "0"}, "*2\r\n%s$1\r\nv\r\n"},
			{[]string{"XREAD", "STREAMS", key, "0"}, "*1\r\n*2\r\n%s*0\r\n"},
			{[]string{"XREAD", "STREAMS", key, "0"}, "%%1\r\n%s*0\r\n"},
		} {
			_, result := mapArgs(mapper, database, test.args...)
			if result.ErrorText != "" {
				t.Skip("the key is rejected")
			}
			storedKey := result.Request.Args[2]
			reply := fmt.Appendf(nil, test.format, resp.AppendBulk(nil, storedKey))
			require.Equal(t, fmt.Sprintf(test.format, resp.Bulk(key)), string(mapper.RestoreReply(result.Command, storedKey, reply)))
			errorReply := mapper.RestoreReply(result.Command, storedKey, resp.Errorf("NOGROUP No such key '%s'", storedKey))
			require.Equal(t, resp.Errorf("NOGROUP No such key '%s'", key), errorReply)

			require.True(t, slots.Glob(mapper.MapPattern([]byte(key), database), storedKey))
			keyList := [][]byte{resp.Bulk(recordstore.MigrationIndexKey), resp.AppendBulk(nil, storedKey)}
			require.Equal(t, [][]byte{resp.Bulk(key)}, mapper.RestoreKeyList(keyList, []byte("*"), database))
			_, isVisible := mapper.GetVisibleName(storedKey, database+1)
			require.Equal(t, !mapper.IsNamespace(), isVisible, "only a namespace separates databases by name")
		}
	})
}
