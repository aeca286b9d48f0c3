package compute

import (
	"encoding/binary"
	"slices"
	"strings"
	"time"

	"github.com/slotwise/slotwise/internal/resp"
)

// bitSummary describes the same 64 bit positions in all inputs.
type bitSummary struct {
	// The bits that are set in the first input, in another input, in all inputs, and in an odd number of inputs.
	first, others, all, odd uint64
	// repeated has the bits that are set in two inputs or more.
	repeated uint64
}

// bitOperator is the algorithm of BITOP with one operator.
type bitOperator struct {
	name string
	// isExtended: only a dialect with hasExtendedBitOp has the operator.
	isExtended    bool
	minInputCount int
	selectBits    func(bitSummary) uint64
}

var bitOperators = []bitOperator{
	{"and", false, 1, func(s bitSummary) uint64 { return s.all }},
	{"or", false, 1, func(s bitSummary) uint64 { return s.first | s.others }},
	{"xor", false, 1, func(s bitSummary) uint64 { return s.odd }},
	{"not", false, 1, func(s bitSummary) uint64 { return ^s.first }},
	{"diff", true, 2, func(s bitSummary) uint64 { return s.first &^ s.others }},
	{"diff1", true, 2, func(s bitSummary) uint64 { return s.others &^ s.first }},
	{"andor", true, 2, func(s bitSummary) uint64 { return s.first & s.others }},
	{"one", true, 1, func(s bitSummary) uint64 { return s.odd &^ s.repeated }},
}

func parseBitOp(op *Operation, args [][]byte) []byte {
	index := slices.IndexFunc(bitOperators, func(o bitOperator) bool { return IsOption(args[1], o.name) })
	if index < 0 || bitOperators[index].isExtended && !op.dialect.hasExtendedBitOp {
		return syntaxErrorReply
	}
	operator, keys := bitOperators[index], args[3:]
	if operator.name == "not" && len(keys) > 1 {
		return resp.Error("ERR BITOP NOT must be called with a single source key.")
	} else if len(keys) < operator.minInputCount {
		return resp.Errorf("ERR BITOP %s must be called with at least two source keys.", strings.ToUpper(operator.name))
	}
	op.algorithm = operator
	op.setDestination(args[2])
	op.setInputs(keys, stringType)
	return nil
}

func (bitOperator) planReads(op *Operation) { op.requestAllValues() }

func (bitOperator) estimateCost(op *Operation) (memory int, duration time.Duration) {
	for _, s := range op.sources {
		memory = max(memory, s.size)
	}
	return memory, time.Duration(memory) * time.Duration(1+len(op.inputs)) / 4
}

func (o bitOperator) computeResult(op *Operation) Result {
	texts, length := make([][]byte, len(op.inputs)), 0
	for i, s := range op.inputs {
		texts[i], length = s.getText(), max(length, s.size)
	}
	if length == 0 {
		return Result{Reply: resp.Integer(0), Value: &Value{Kind: Empty}}
	}
	result := make([]byte, 0, length+7)
	for offset := 0; offset < length; offset += 8 {
		first := loadPaddedWord(texts[0], offset)
		var others, repeated uint64
		all, odd := first, first
		for _, text := range texts[1:] {
			word := loadPaddedWord(text, offset)
			others, all, odd, repeated = others|word, all&word, odd^word, repeated|odd&word
		}
		result = binary.LittleEndian.AppendUint64(result, o.selectBits(bitSummary{first, others, all, odd, repeated}))
	}
	return Result{Reply: resp.Integer(int64(length)), Value: &Value{Kind: String, Text: result[:length]}}
}

// loadPaddedWord returns the eight bytes of text at offset, little-endian. Bytes beyond its end are zero.
func loadPaddedWord(text []byte, offset int) uint64 {
	if offset+8 <= len(text) {
		return binary.LittleEndian.Uint64(text[offset:])
	}
	var word [8]byte
	copy(word[:], text[min(offset, len(text)):])
	return binary.LittleEndian.Uint64(word[:])
}
