package replicaread

import (
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/resp"
)

// missingKeyValues are the values, in both protocols, of which a self-evident command's reply for a missing key consists.
var missingKeyValues = []string{"$-1\r\n", "*-1\r\n", "_\r\n", "*0\r\n", "%0\r\n", "~0\r\n", "$0\r\n\r\n", ":0\r\n", ":-1\r\n", ":-2\r\n", "#f\r\n", "+none\r\n"}

func drawMissingKeyValues(t *rapid.T) (values [][]byte) {
	for _, value := range rapid.SliceOfN(rapid.SampledFrom(missingKeyValues), 1, 5).Draw(t, "values") {
		values = append(values, []byte(value))
	}
	return values
}

func TestOnlyDataProvesThatAKeyExists(t *testing.T) {
	command := commands.Builtin().LookupName("hmget")
	rapid.Check(t, func(t *rapid.T) {
		values := drawMissingKeyValues(t)
		require.False(t, ProvesKeysExist(command, values[0]))
		require.False(t, ProvesKeysExist(command, resp.Array(resp.Array(values...), values[0])))

		data := rapid.SampledFrom([]string{"$4\r\nnone\r\n", "$1\r\n0\r\n", ":1\r\n", ",0\r\n", "+hash\r\n"}).Draw(t, "data")
		values[rapid.IntRange(0, len(values)-1).Draw(t, "index")] = []byte(data)
		require.True(t, ProvesKeysExist(command, resp.Array(resp.Array(values...))))
	})
}

func TestMGETNeedsAValueForEveryKey(t *testing.T) {
	command := commands.Builtin().LookupName("mget")
	require.True(t, IsSelfEvident(command, true))
	require.True(t, ProvesKeysExist(command, resp.Array(resp.Bulk("a"), resp.Bulk(""))))
	require.False(t, ProvesKeysExist(command, resp.Array(resp.Bulk("a"), resp.RESP3.Null())))
}

func TestSelfEvidentCommandsAreReadsOfOneKey(t *testing.T) {
	for name := range singleKeyReads {
		if command := commands.Builtin().LookupName(name); name != "json.get" {
			require.True(t, command.Has(commands.ReadOnly) && !command.Has(commands.PartialKeys), name)
			require.False(t, IsSelfEvident(command, true), name)
		}
	}
}
