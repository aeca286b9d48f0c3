package redisclient

import (
	"bytes"
	"net"
	"runtime"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/slotwise/slotwise/internal/resp"
)

// writeBatch writes batch to socket, and closes socket.
func writeBatch(socket net.Conn, batch *Batch) {
	conn := newConn("pipe", socket)
	defer conn.Close()
	for _, command := range batch.commands {
		conn.writeCommand(command)
	}
	_ = conn.flushOutput()
}

// requireFrames asserts that socket delivers exactly the expected frames.
func requireFrames(t require.TestingT, socket net.Conn, expected []string) {
	conn := newConn("pipe", socket)
	for _, frame := range expected {
		actual, err := conn.Read()
		require.NoError(t, err)
		require.True(t, frame == string(actual), "a frame differs")
	}
	_, err := conn.Read()
	require.ErrorContains(t, err, "EOF")
}

func TestReadReassemblesSplitFrames(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var frames []string
		for _, size := range rapid.SliceOfN(rapid.IntRange(0, 3*minReadSize), 1, 8).Draw(t, "sizes") {
			frames = append(frames, string(resp.Command("SET", strings.Repeat("\n", size))))
		}
		input := strings.Join(frames, rapid.SampledFrom([]string{"", "\n\n"}).Draw(t, "keepalive"))
		chunkSize := rapid.IntRange(50, 2*minReadSize).Draw(t, "chunkSize")
		local, remote := net.Pipe()
		go func() {
			defer remote.Close()
			for ; input != ""; input = input[min(chunkSize, len(input)):] {
				_, _ = remote.Write([]byte(input[:min(chunkSize, len(input))]))
			}
		}()
		requireFrames(t, local, frames)
	})
}

func TestArgumentsOfAnySizeAreEncoded(t *testing.T) {
	sizes := rapid.SliceOfN(rapid.SampledFrom([]int{0, 9, writeBufferSize - 40, writeBufferSize, maxRetainedSize + minReadSize}), 0, 3)
	rapid.Check(t, func(t *rapid.T) {
		var batch Batch
		var expected []string
		for index, argumentSizes := range rapid.SliceOfN(sizes, 1, 4).Draw(t, "commands") {
			command, arguments := []string{"RPUSH", "key"}, [][]byte{}
			for i, size := range argumentSizes {
				arguments = append(arguments, bytes.Repeat([]byte{byte(4*index + i)}, size))
				command = append(command, string(arguments[i]))
			}
			batch.Add("RPUSH", []byte("key"), arguments...)
			expected = append(expected, string(resp.Command(command...)))
		}
		local, remote := net.Pipe()
		go writeBatch(remote, &batch)
		requireFrames(t, local, expected)
	})
}

func TestLargeValueIsAllocatedOnceAndReleased(t *testing.T) {
	value := make([]byte, 16<<20)
	local, remote := net.Pipe()
	defer local.Close()
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	var batch Batch
	batch.Add("SET", []byte("key"), value)
	go writeBatch(remote, &batch)
	conn := newConn("pipe", local)
	frame, err := conn.Read()
	runtime.ReadMemStats(&after)
	require.NoError(t, err)
	require.Greater(t, len(frame), len(value))
	require.Less(t, int(after.TotalAlloc-before.TotalAlloc), len(value)*5/4)
	require.LessOrEqual(t, cap(conn.buffer), maxRetainedSize)
}

func TestDoReturnsNullReplyOnFailure(t *testing.T) {
	local, remote := net.Pipe()
	remote.Close()
	reply, err := newConn("pipe", local).Do(t.Context(), "SMEMBERS", "a")
	require.Error(t, err)
	require.True(t, resp.IsNull(reply))
	require.Empty(t, ParseStrings(reply))
}
