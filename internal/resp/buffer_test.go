package resp

import (
	"bytes"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

func TestInputBufferRetainsExactlyWhatWasNotConsumed(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var buffer InputBuffer
		var expected []byte
		for range rapid.IntRange(1, 40).Draw(t, "reads") {
			data := rapid.SliceOfN(rapid.Byte(), 0, 64).Draw(t, "data")
			expected = append(expected, data...)
			actual := buffer.Join(data)
			require.True(t, bytes.Equal(expected, actual), "expected %q, actual %q", expected, actual)

			consumed := rapid.IntRange(0, len(expected)).Draw(t, "consumed")
			expected = expected[consumed:]
			buffer.Retain(actual[consumed:])
			clear(data) // the driver reuses its buffer
			buffer.Reserve(rapid.IntRange(0, 512).Draw(t, "capacity"))
			require.Equal(t, len(expected), buffer.Len())
			if len(expected) == 0 {
				require.Zero(t, buffer, "an idle connection holds no memory")
			}
		}
	})
}
