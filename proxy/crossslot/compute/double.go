package compute

import (
	"math"
	"strconv"
	"strings"
	"unicode"

	"github.com/slotwise/slotwise/internal/resp"
)

// maxDoubleSize bounds the length of a formatted double.
const maxDoubleSize = 32

// parseScore reads a score that a server has formatted.
func parseScore(text []byte) float64 {
	if integer, isInteger := resp.ParseInt(text); isInteger {
		return float64(integer)
	}
	score, _ := strconv.ParseFloat(string(text), 64)
	return score
}

// parseDouble reads an argument in the syntax of C's strtod. NaN, overflow and underflow to zero are invalid.
func (d Dialect) parseDouble(text string) (value float64, isValid bool) {
	if strings.ContainsFunc(text, func(r rune) bool { return r == '_' || r > unicode.MaxASCII }) {
		return 0, false
	}
	text = strings.ToLower(text)
	mantissa, _, _ := strings.Cut(text, "e")
	isHex := strings.Contains(text, "x")
	if isHex && d.rejectsHexFloats {
		return 0, false
	} else if isHex {
		var hasExponent bool
		if mantissa, _, hasExponent = strings.Cut(text, "p"); !hasExponent {
			text += "p0" // which only Go requires
		}
	}
	value, err := strconv.ParseFloat(text, 64)
	hasUnderflowed := value == 0 && strings.ContainsAny(mantissa, "123456789abcdef")
	return value, err == nil && !math.IsNaN(value) && !hasUnderflowed
}

// ParseSortWeight reads a value that SORT compares as a number.
func (d Dialect) ParseSortWeight(text []byte) (weight float64, isValid bool) {
	if d.hasStrictSortWeights {
		return d.parseDouble(string(text))
	}
	visible, _, _ := strings.Cut(string(text), "\x00")
	weight, isValid = d.parseDouble(strings.TrimLeft(visible, " \t\n\v\f\r"))
	return weight, isValid || visible == ""
}

// appendDouble appends value, which is not NaN, as the server formats it in a reply.
func (d Dialect) appendDouble(b []byte, value float64) []byte {
	if math.Signbit(value) {
		b, value = append(b, '-'), -value
	}
	maxInteger := 1e16
	if d.hasShortDoubles {
		maxInteger = 1 << 62
	}
	switch {
	case math.IsInf(value, 0):
		return append(b, "inf"...)
	case value <= maxInteger && value == math.Trunc(value):
		return strconv.AppendInt(b, int64(value), 10)
	case !d.hasShortDoubles:
		return strconv.AppendFloat(b, value, 'g', 17, 64)
	}
	significand, exponent := convertToDecimal(value)
	var digits [maxDoubleSize]byte
	return appendDecimal(b, strconv.AppendUint(digits[:0], significand, 10), exponent)
}

// appendDecimal appends digits × 10^exponent, in scientific notation unless the decimal point is near the digits.
func appendDecimal(b, digits []byte, exponent int) []byte {
	const zeros = "0000000"
	pointIndex := len(digits) + exponent
	scientificExponent := pointIndex - 1
	isPlainFraction := exponent < 0 && (exponent >= -6 || -3 <= scientificExponent && scientificExponent <= 3)
	switch {
	case 0 <= exponent && exponent <= len(zeros):
		return append(append(b, digits...), zeros[:exponent]...)
	case isPlainFraction && pointIndex <= 0:
		return append(append(append(b, "0."...), zeros[:-pointIndex]...), digits...)
	case isPlainFraction:
		return append(append(append(b, digits[:pointIndex]...), '.'), digits[pointIndex:]...)
	}
	if b = append(b, digits[0]); len(digits) > 1 {
		b = append(append(b, '.'), digits[1:]...)
	}
	if b = append(b, 'e'); scientificExponent >= 0 {
		b = append(b, '+')
	}
	return strconv.AppendInt(b, int64(scientificExponent), 10)
}
