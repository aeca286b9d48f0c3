package crossslot

import (
	"bytes"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/slots"
)

// modelServer is a standalone server that holds strings.
type modelServer map[string]string

// runCommand returns the reply to the MSET, MGET, DEL or EXISTS in args.
func (s modelServer) runCommand(args [][]byte) []byte {
	if string(args[0]) == "MSET" {
		for pair := range slices.Chunk(args[1:], 2) {
			s[string(pair[0])] = string(pair[1])
		}
		return resp.OKReply
	}
	values, foundCount := slices.Repeat([][]byte{resp.RESP2.Null()}, len(args)-1), int64(0)
	for i, key := range args[1:] {
		if value, exists := s[string(key)]; exists {
			values[i], foundCount = resp.Bulk(value), foundCount+1
		}
		if string(args[0]) == "DEL" {
			delete(s, string(key))
		}
	}
	if string(args[0]) == "MGET" {
		return resp.Array(values...)
	}
	return resp.Integer(foundCount)
}

func TestSplitAndJoinAgreeWithOneServer(t *testing.T) {
	argument := rapid.SampledFrom([]string{"", "a", "{a}2", "b", "{b}2", "c", "\r\n$1\r\n", "a key of over nine bytes"})
	rapid.Check(t, func(t *rapid.T) {
		splitter, standalone, cluster := new(Splitter), modelServer{}, modelServer{}
		for range 10 {
			name := rapid.SampledFrom([]string{"MSET", "MGET", "DEL", "EXISTS"}).Draw(t, "command")
			count := 2 * rapid.IntRange(2, 6).Draw(t, "argument pairs")
			var parsed, parsedPart resp.Request
			parsed.Index(resp.Command(append([]string{name}, rapid.SliceOfN(argument, count, count).Draw(t, "args")...)...))
			command := commands.Builtin().Lookup(parsed.Args)
			keyIndexes, _ := command.Keys(parsed.Args, nil)

			frames, replies := make([][]byte, count), make([][]byte, count)
			parts, order := splitter.Split(&parsed, keyIndexes, nil, func(index int) *[]byte { return &frames[index] })
			for i, part := range parts {
				require.Equal(t, i, slices.IndexFunc(parts, func(p Part) bool { return p.Slot == part.Slot }), "one part per slot")
				parsedPart.Index(frames[i])
				keyIndexes, _ = command.Keys(parsedPart.Args, nil)
				require.Len(t, keyIndexes, part.KeyCount)
				for _, index := range keyIndexes {
					require.Equal(t, part.Slot, slots.Of(parsedPart.Args[index]))
				}
				require.Equal(t, parsedPart.Args[1], frames[i][part.KeyStart:part.KeyEnd])
				replies[i] = cluster.runCommand(parsedPart.Args)
			}
			actual := splitter.Join(nil, command.MayWrite(), order, len(parts), func(index int) []byte { return replies[index] })
			require.Equal(t, string(standalone.runCommand(parsed.Args)), string(actual))
			require.Equal(t, standalone, cluster)
		}
	})
}

func TestJoinReportsAPartiallyAppliedWrite(t *testing.T) {
	for _, test := range []struct {
		isWrite           bool
		replies, expected string
	}{
		{true, "-OOM\r\n :1\r\n", "-OOM (the command was applied to its keys in other slots)\r\n"},
		{true, "-OOM\r\n -OOM\r\n", "-OOM\r\n"},
		{false, ":1\r\n -NOPERM\r\n", "-NOPERM\r\n"},
	} {
		replies := bytes.Split([]byte(test.replies), []byte(" "))
		actual := new(Splitter).Join(nil, test.isWrite, []uint16{0, 1}, 2, func(index int) []byte { return replies[index] })
		require.Equal(t, test.expected, string(actual))
	}
}
