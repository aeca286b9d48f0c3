package pop

import (
	"bytes"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/task"
)

func FuzzParsePop(f *testing.F) {
	for _, seed := range []string{"0.5 2 a b LEFT COUNT 3", "0x1 9 a b MIN", "inf -1 a b MAX COUNT", "1e400 1 a RIGHT COUNT 0"} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, line []byte) {
		args := append([][]byte{nil}, bytes.Split(line, []byte(" "))...)
		if len(args) < 5 {
			return
		}
		for name := range popSyntaxes {
			if call, errorReply := parsePop(name, args); errorReply == nil {
				require.Contains(t, string(call.formatStep(call.keys[0])), "POP")
			}
		}
		if milliseconds, isNumber := parseMilliseconds(string(args[1])); isNumber {
			deadline, errorReply := computeDeadline(0, milliseconds)
			require.True(t, errorReply != nil || deadline > 0 && (deadline == task.Never || deadline.Milliseconds() == int64(milliseconds)))
		}
	})
}

func FuzzParseStreamCall(f *testing.F) {
	for _, seed := range []string{"BLOCK 5 COUNT 1 STREAMS a b 0 $", "GROUP block 5 NOACK OTHER BLOCK 0 STREAMS a >", "BLOCK x STREAMS a"} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, line []byte) {
		call, errorReply := parseStreamCall(append([][]byte{nil}, bytes.Split(line, []byte(" "))...), 0)
		if errorReply != nil {
			require.True(t, resp.IsError(errorReply))
			return
		}
		require.Len(t, call.ids, len(call.keys))
		step, errorReply := parseStreamCall(slices.Concat(call.prefix, call.keys[:1], call.ids[:1]), 0)
		require.Nil(t, errorReply)
		require.False(t, step.isBlocking, "a step would block a shared connection")
	})
}
