package netloop

import (
	"bytes"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestQueuesShareOneCopyOfALargeBroadcast(t *testing.T) {
	const size = 4 * largeChunkSize
	broadcast := &Broadcast{Data: bytes.Repeat([]byte("x"), size)}
	var first, second byteQueue
	first.appendBroadcast(broadcast)
	second.appendBroadcast(broadcast)
	clear(broadcast.Data)
	require.Equal(t, size, first.measureMemory()+second.measureMemory())

	require.Equal(t, bytes.Repeat([]byte("x"), size), first.popBytes(make([]byte, size)))
	second.discardBytes(size - 1)
	require.Zero(t, first.measureMemory())
	require.Equal(t, size, second.measureMemory(), "the last byte keeps the whole copy")
}
