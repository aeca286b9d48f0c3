package snapshot

import (
	"bytes"
	"iter"
	"slices"

	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/crossslot/compute"
)

// invalidOption is an argument that no command accepts as an option.
var invalidOption = []byte("?")

func cutAtNUL(arg []byte) []byte {
	visible, _, _ := bytes.Cut(arg, []byte{0})
	return visible
}

// newQuery returns the query of a command whose first argument is key.
func newQuery(name string, key []byte, args ...[]byte) compute.Query {
	return compute.Query{Key: key, Frame: formatCommand(name, slices.Concat([][]byte{key}, args)...)}
}

// newSizeQueries returns two queries that measure a key of any type.
func newSizeQueries(key []byte) []compute.Query {
	return []compute.Query{newQuery("TYPE", key), {Key: key, Frame: formatCommand("MEMORY", []byte("USAGE"), key)}}
}

// parseSizeReplies interprets the replies to newSizeQueries. isKnown is false if the nodes have disabled MEMORY.
func parseSizeReplies(replies [][]byte) (typeName string, memoryUsage int, isKnown bool) {
	return string(resp.Text(replies[0])), parseCount(replies[1]), !resp.IsError(replies[1])
}

// newDumpQuery returns the DUMP of key. sizeReplies begin with the replies to its newSizeQueries.
func newDumpQuery(key []byte, sizeReplies [][]byte) compute.Query {
	// A node uses about this many bytes for each byte of a collection's payload.
	const memoryPerPayloadByte = 3
	dump := newQuery("DUMP", key)
	typeName, memoryUsage, _ := parseSizeReplies(sizeReplies)
	if dump.ByteCount = memoryUsage; typeName != "string" {
		dump.ByteCount /= memoryPerPayloadByte
	}
	return dump
}

// parseCount returns the value of an integer reply, and 0 for any other.
func parseCount(reply []byte) int {
	if reply[0] != ':' {
		return 0
	}
	return int(resp.Int(reply))
}

func sumSizes(replies [][]byte) (size int) {
	for _, reply := range replies {
		size += len(reply)
	}
	return size
}

// iterateTexts yields the text of each element of an array reply, and of the arrays nested in it.
func iterateTexts(reply []byte) iter.Seq[[]byte] {
	return func(yield func([]byte) bool) {
		for _, frames := resp.Contents(reply); len(frames) > 0; {
			if frames[0] == '*' {
				_, frames = resp.Contents(frames)
				continue
			}
			var element []byte
			if element, frames = resp.Cut(frames); !yield(resp.Text(element)) {
				return
			}
		}
	}
}

// iterateScores yields each member and its score from an array reply of such pairs, which may be nested.
func iterateScores(reply []byte) iter.Seq2[[]byte, []byte] {
	return func(yield func(member, score []byte) bool) {
		var member []byte
		isScore := false
		for text := range iterateTexts(reply) {
			if isScore && !yield(member, text) {
				return
			}
			member, isScore = text, !isScore
		}
	}
}
