package netloop

import (
	"bytes"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

func TestByteQueueMatchesBytesBuffer(t *testing.T) {
	original := bytes.Clone(payload[:4*largeChunkSize])
	sizes := rapid.IntRange(0, 3*largeChunkSize)
	rapid.Check(t, func(t *rapid.T) {
		var q byteQueue
		var model bytes.Buffer
		add := func(method func([]byte)) func(*rapid.T) {
			return func(t *rapid.T) {
				data := payload[rapid.IntRange(0, 100).Draw(t, "offset"):][:sizes.Draw(t, "size")]
				method(data)
				model.Write(data)
			}
		}
		t.Repeat(map[string]func(*rapid.T){
			"appendCopy":  add(q.appendCopy),
			"appendOwned": add(q.appendOwned),
			"popBytes": func(t *rapid.T) {
				size := sizes.Draw(t, "size")
				require.True(t, bytes.Equal(model.Next(size), q.popBytes(make([]byte, size))))
			},
			"": func(t *rapid.T) {
				require.Equal(t, model.Len(), q.size)
				require.Equal(t, q.size == 0, q.head == nil)
				require.True(t, bytes.HasPrefix(model.Bytes(), bytes.Join(q.peekSegments(make([][]byte, 3)), nil)))
			},
		})
	})
	require.True(t, bytes.HasPrefix(payload, original), "a slice passed to appendOwned was modified")
}
