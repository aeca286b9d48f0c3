package compute

import (
	"math"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

func TestDoubleIsFormattedAsByEachServer(t *testing.T) {
	for _, test := range []struct {
		value       float64
		long, short string
	}{
		{math.Copysign(0, -1), "-0", "-0"},
		{math.Inf(-1), "-inf", "-inf"},
		{0.1, "0.10000000000000001", "0.1"},
		{1e16, "10000000000000000", "10000000000000000"},
		{1e17, "1e+17", "100000000000000000"},
		{1 << 62, "4.6116860184273879e+18", "4611686018427387904"},
		{1 << 63, "9.2233720368547758e+18", "9223372036854776000"},
		{1e21, "1e+21", "1e+21"},
		{1e23, "9.9999999999999992e+22", "99999999999999990000000"},
		{1e-5, "1.0000000000000001e-05", "0.00001"},
		{1e-7, "9.9999999999999995e-08", "1e-7"},
		{0.00012345678, "0.00012345678000000001", "1.2345678e-4"},
		{1234.123456789, "1234.1234567890001", "1234.123456789"},
		{12345.123456789, "12345.123456789001", "1.2345123456789e+4"},
		{math.SmallestNonzeroFloat64, "4.9406564584124654e-324", "5e-324"},
		{math.MaxFloat64, "1.7976931348623157e+308", "1.7976931348623157e+308"},
	} {
		assert.Equal(t, test.long, string(Dialect{}.appendDouble(nil, test.value)))
		assert.Equal(t, test.short, string(newestDialect.appendDouble(nil, test.value)))
	}
}

func TestFormattedDoubleParsesToTheSameBits(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		value := rapid.Float64Range(math.Inf(-1), math.Inf(1)).Draw(t, "value")
		for _, dialect := range []Dialect{{}, newestDialect} {
			text := dialect.appendDouble(nil, value)
			require.LessOrEqual(t, len(text), maxDoubleSize)
			require.Equal(t, math.Float64bits(value), math.Float64bits(parseScore(text)), "%s", text)
		}
	})
}

func TestWeightHasTheSyntaxOfStrtod(t *testing.T) {
	for text, expected := range map[string]float64{
		"+1": 1, ".5": 0.5, "5.": 5, "007": 7, "1E2": 100, "0e999": 0, "1e-320": 1e-320, "-Infinity": math.Inf(-1), "0X1e": 30, "0x.8p1": 1,
	} {
		value, isValid := Dialect{}.parseDouble(text)
		assert.True(t, isValid, text)
		assert.Equal(t, expected, value, text)
	}
	for text := range strings.SplitSeq(", 1,1 ,1e,++1,0x,0b1,0x_1,1_0,nan,1e400,1e-400,0xep-1090,\u0130nf", ",") {
		_, isValid := Dialect{}.parseDouble(text)
		assert.False(t, isValid, text)
	}
	_, isValid := Dialect{rejectsHexFloats: true}.parseDouble("0x10")
	assert.False(t, isValid)
}
