package compute

import (
	"math"
	"math/bits"
	"slices"
	"time"

	"github.com/slotwise/slotwise/internal/resp"
)

// maxLCSCellCount is the size of the largest table that a server allocates with the default proto-max-bulk-len.
const maxLCSCellCount = 512 << 20 / 4

var (
	lcsWrongTypeReply = resp.Error("ERR The specified keys must contain string values")
	lcsTooLargeReply  = resp.Error("ERR Insufficient memory, transient memory for LCS exceeds proto-max-bulk-len")
)

// lcs is the algorithm of LCS, the longest common subsequence of two strings.
type lcs struct {
	withLength, withIndexes, withMatchLength bool
	minMatchLength                           int64
}

// match is a maximal run of a common subsequence that is contiguous in both strings.
type match struct{ firstStart, secondStart, length int }

func parseLCS(op *Operation, args [][]byte) []byte {
	l := &lcs{}
	op.algorithm, op.wrongTypeReply, op.optionError = l, lcsWrongTypeReply, l.parseOptions(args[3:])
	op.setInputs(args[1:3], stringType)
	return nil
}

func (l *lcs) parseOptions(options [][]byte) (failure []byte) {
	for ; len(options) > 0; options = options[1:] {
		switch name := options[0]; {
		case IsOption(name, "len"):
			l.withLength = true
		case IsOption(name, "idx"):
			l.withIndexes = true
		case IsOption(name, "withmatchlen"):
			l.withMatchLength = true
		case IsOption(name, "minmatchlen") && len(options) > 1:
			var isInteger bool
			if l.minMatchLength, isInteger = resp.ParseInt(options[1]); !isInteger {
				return notIntegerReply
			}
			options = options[1:]
		default:
			return syntaxErrorReply
		}
	}
	if l.withLength && l.withIndexes {
		return resp.Error("ERR If you want both the length and indexes, please just use IDX.")
	}
	return nil
}

func (*lcs) isTooLarge(op *Operation) bool {
	return op.inputs[0].size+1 > maxLCSCellCount/(op.inputs[1].size+1)
}

func (l *lcs) planReads(op *Operation) {
	if !l.isTooLarge(op) {
		op.requestAllValues()
	}
}

func (l *lcs) estimateCost(op *Operation) (memory int, duration time.Duration) {
	if l.isTooLarge(op) {
		return 0, 0
	}
	const matchMemory = 128
	rowCount, columnCount := op.inputs[0].size, op.inputs[1].size
	wordCount := (rowCount + 32) * (columnCount/64 + 1)
	return 8*wordCount + rowCount + matchMemory*min(rowCount, columnCount), time.Duration(4 * (wordCount + rowCount + columnCount))
}

func (l *lcs) computeResult(op *Operation) Result {
	if l.isTooLarge(op) {
		return Result{Reply: lcsTooLargeReply}
	}
	first := op.inputs[0].getText()
	matches := findMatches(first, op.inputs[1].getText())
	var subsequence []byte
	for _, m := range slices.Backward(matches) {
		subsequence = append(subsequence, first[m.firstStart:][:m.length]...)
	}
	length := resp.Integer(int64(len(subsequence)))
	switch {
	case l.withLength:
		return Result{Reply: length}
	case l.withIndexes:
		header := op.protocol.AppendMap(nil, 2)
		return Result{Reply: slices.Concat(header, resp.Bulk("matches"), l.encodeMatches(matches), resp.Bulk("len"), length)}
	}
	return Result{Reply: resp.AppendBulk(nil, subsequence)}
}

func (l *lcs) encodeMatches(matches []match) []byte {
	matches = slices.DeleteFunc(matches, func(m match) bool { return int64(m.length) < l.minMatchLength })
	reply, fieldCount := resp.AppendHeader(nil, '*', len(matches)), 2
	if l.withMatchLength {
		fieldCount++
	}
	for _, m := range matches {
		reply = resp.AppendHeader(reply, '*', fieldCount)
		for _, start := range []int{m.firstStart, m.secondStart} {
			reply = resp.AppendHeader(resp.AppendHeader(append(reply, "*2\r\n"...), ':', start), ':', start+m.length-1)
		}
		if l.withMatchLength {
			reply = resp.AppendHeader(reply, ':', m.length)
		}
	}
	return reply
}

// findMatches returns a longest common subsequence, from its end to its start. Among several it selects the one that
// servers do: it matches equal last bytes, and otherwise shortens second unless that shortens the subsequence.
func findMatches(first, second []byte) (matches []match) {
	table := buildRedundancyTable(first, second)
	for i, j := len(first)-1, len(second)-1; i >= 0 && j >= 0; {
		length := 0
		for i >= 0 && j >= 0 && first[i] == second[j] {
			i, j, length = i-1, j-1, length+1
		}
		switch {
		case length > 0:
			matches = append(matches, match{i + 1, j + 1, length})
		case table[j/64*len(first)+i]>>(j%64)&1 == 1:
			j--
		default:
			i--
		}
	}
	return matches
}

// buildRedundancyTable returns a bit for each i and j, which is set if first[:i+1] has as long a common subsequence
// with second[:j] as with second[:j+1]. That is bit j%64 of the word at j/64×len(first) + i.
//
// The recurrence is from Crochemore et al., "A fast and practical bit-vector algorithm for the longest common
// subsequence problem" (2001). It is evaluated for 64 bytes of second at a time, with a carry for each byte of first.
func buildRedundancyTable(first, second []byte) []uint64 {
	table, carries := make([]uint64, 0, (len(second)+63)/64*len(first)), make([]uint8, len(first))
	for block := range slices.Chunk(second, 64) {
		var positionsByByte [256]uint64
		for j, b := range block {
			positionsByByte[b] |= 1 << j
		}
		word := uint64(math.MaxUint64)
		for i, b := range first {
			sum, carry := bits.Add64(word, word&positionsByByte[b], uint64(carries[i]))
			word, carries[i] = sum|word&^positionsByByte[b], uint8(carry)
			table = append(table, word)
		}
	}
	return table
}
