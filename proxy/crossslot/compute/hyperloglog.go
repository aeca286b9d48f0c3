package compute

import (
	"encoding/binary"
	"math"
	"math/bits"

	"github.com/slotwise/slotwise/internal/resp"
)

// A stored HyperLogLog is a header and the registers. The header has the magic, an encoding byte, three unused bytes
// and a cached cardinality, whose last bit marks it as stale. The dense encoding packs registers into six bits each,
// least significant first. The sparse encoding is a sequence of runs:
//
//	00nnnnnn           n+1 zeros
//	01nnnnnn nnnnnnnn  n+1 zeros
//	1vvvvvnn           n+1 registers with the value v+1
const (
	indexBitCount = 14
	registerCount = 1 << indexBitCount
	// maxRank is the highest value that hashing gives a register.
	maxRank = 64 - indexBitCount + 1

	hyperLogLogMagic              = "HYLL"
	hyperLogLogHeaderSize         = 16
	denseEncoding, sparseEncoding = 0, 1
	denseSize                     = hyperLogLogHeaderSize + registerCount*6/8

	longZeroRunTag, valueRunTag  = 0b01 << 6, 0b1 << 7
	maxShortZeroRun, maxValueRun = 64, 4
)

var (
	notHyperLogLogReply     = resp.Error("WRONGTYPE Key is not a valid HyperLogLog string value.")
	corruptHyperLogLogReply = resp.Error("INVALIDOBJ Corrupted HLL object detected")
)

// hyperLogLog is a decoded HyperLogLog. Its zero value is empty.
type hyperLogLog struct {
	registers [registerCount]uint8
	// isDense: a register may exceed what the sparse encoding holds, or a server would use the dense one.
	isDense bool
}

// mergeValue adds the elements of a stored value, or returns the server's error reply for it.
func (h *hyperLogLog) mergeValue(value []byte) (failure []byte) {
	if len(value) < hyperLogLogHeaderSize || string(value[:len(hyperLogLogMagic)]) != hyperLogLogMagic {
		return notHyperLogLogReply
	}
	switch encoding, body := value[len(hyperLogLogMagic)], value[hyperLogLogHeaderSize:]; {
	case encoding == denseEncoding && len(value) == denseSize:
		h.mergeDense(body)
	case encoding != sparseEncoding:
		return notHyperLogLogReply
	case !h.mergeSparse(body):
		return corruptHyperLogLogReply
	}
	return nil
}

func (h *hyperLogLog) mergeDense(body []byte) {
	h.isDense = true
	for index := 0; index < registerCount; body = body[3:] {
		group := uint32(body[0]) | uint32(body[1])<<8 | uint32(body[2])<<16
		for range 4 {
			h.registers[index] = max(h.registers[index], uint8(group%64))
			index, group = index+1, group/64
		}
	}
}

// mergeSparse reports whether the runs in body cover exactly all registers.
func (h *hyperLogLog) mergeSparse(body []byte) (isValid bool) {
	start := 0
	for offset := 0; offset < len(body); offset++ {
		code := body[offset]
		length, value := int(code%64)+1, uint8(0)
		if code >= valueRunTag {
			length, value = int(code%4)+1, code/4%32+1
		} else if code >= longZeroRunTag {
			length = int(code%64)<<8 + 1
			if offset++; offset < len(body) { // servers read a missing last byte as zero
				length += int(body[offset])
			}
		}
		if start+length > registerCount {
			return false
		}
		for index := start; value > 0 && index < start+length; index++ {
			h.registers[index] = max(h.registers[index], value)
		}
		start += length
	}
	return start == registerCount
}

// encodeValue returns the stored form, with a stale cached cardinality.
func (h *hyperLogLog) encodeValue() []byte {
	value := make([]byte, hyperLogLogHeaderSize)
	copy(value, hyperLogLogMagic)
	value[hyperLogLogHeaderSize-1] = 1 << 7
	if h.isDense {
		return h.appendDense(value)
	}
	value[len(hyperLogLogMagic)] = sparseEncoding
	return h.appendSparse(value)
}

func (h *hyperLogLog) appendDense(b []byte) []byte {
	for rest := h.registers[:]; len(rest) > 0; rest = rest[4:] {
		group := uint32(rest[0]) | uint32(rest[1])<<6 | uint32(rest[2])<<12 | uint32(rest[3])<<18
		b = append(b, byte(group), byte(group>>8), byte(group>>16))
	}
	return b
}

func (h *hyperLogLog) appendSparse(b []byte) []byte {
	for rest := h.registers[:]; len(rest) > 0; {
		value, length := rest[0], 1
		for length < len(rest) && rest[length] == value && (value == 0 || length < maxValueRun) {
			length++
		}
		switch {
		case value > 0:
			b = append(b, valueRunTag|(value-1)<<2|byte(length-1))
		case length > maxShortZeroRun:
			b = binary.BigEndian.AppendUint16(b, longZeroRunTag<<8|uint16(length-1))
		default:
			b = append(b, byte(length-1))
		}
		rest = rest[length:]
	}
	return b
}

// addElement does what PFADD does.
func (h *hyperLogLog) addElement(element []byte) {
	hash := hashElement(element)
	index, rank := hash%registerCount, min(bits.TrailingZeros64(hash/registerCount)+1, maxRank)
	h.registers[index], h.isDense = max(h.registers[index], uint8(rank)), true
}

// hashElement is Appleby's MurmurHash64A, with the seed that the format prescribes.
func hashElement(element []byte) uint64 {
	const seed, multiplier, shift = 0xadc83b19, 0xc6a4a7935bd1e995, 47
	hash := seed ^ uint64(len(element))*multiplier
	for ; len(element) >= 8; element = element[8:] {
		word := binary.LittleEndian.Uint64(element) * multiplier
		hash = (hash ^ (word^word>>shift)*multiplier) * multiplier
	}
	if len(element) > 0 {
		hash = (hash ^ loadPaddedWord(element, 0)) * multiplier
	}
	hash = (hash ^ hash>>shift) * multiplier
	return hash ^ hash>>shift
}

// estimateCardinality is algorithm 6 of Ertl, "New cardinality estimation algorithms for HyperLogLog sketches" (2017).
// Explicit conversions in it and in its series prevent fused multiply-adds, which round differently.
func (h *hyperLogLog) estimateCardinality() int64 {
	var histogram [64]int
	for _, value := range &h.registers {
		histogram[value]++
	}
	denominator := float64(registerCount * computeTau(1-float64(histogram[maxRank])/registerCount))
	for rank := maxRank - 1; rank > 0; rank-- {
		denominator = (denominator + float64(histogram[rank])) / 2
	}
	denominator += float64(registerCount * computeSigma(float64(histogram[0])/registerCount))
	estimate := math.Round(registerCount * registerCount / (2 * math.Ln2) / denominator)
	if estimate >= 1<<63 {
		return math.MinInt64 // the result of the servers' overflow on x86-64
	}
	return int64(estimate)
}

// computeSigma returns x + Σ x^(2^k) × 2^(k-1), for k from 1.
func computeSigma(x float64) float64 {
	if x == 1 {
		return math.Inf(1)
	}
	sum := x
	for factor, previousSum := 1.0, math.NaN(); sum != previousSum; factor *= 2 {
		x *= x
		previousSum, sum = sum, sum+float64(x*factor)
	}
	return sum
}

// computeTau returns (1 - x - Σ (1 - x^(2^-k))² × 2^-k) / 3, for k from 1.
func computeTau(x float64) float64 {
	if x == 0 || x == 1 {
		return 0
	}
	sum := 1 - x
	for factor, previousSum := 0.5, math.NaN(); sum != previousSum; factor /= 2 {
		x = math.Sqrt(x)
		previousSum, sum = sum, sum-float64((1-x)*(1-x)*factor)
	}
	return sum / 3
}
