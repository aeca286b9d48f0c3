package compute

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

// sparseValue is what a server stores after PFADD key a b c.
const sparseValue = "HYLL\x01\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x80\x60\xf3\x80\x50\xb1\x84\x4b\xfb\x80\x42\x5a"

func TestAddedElementsGiveTheServersRegistersAndEstimate(t *testing.T) {
	var added, decoded hyperLogLog
	for _, element := range []string{"a", "b", "c"} {
		added.addElement([]byte(element))
	}
	require.Nil(t, decoded.mergeValue([]byte(sparseValue)))
	require.Equal(t, added.registers, decoded.registers)
	require.Equal(t, sparseValue, string(decoded.encodeValue()))

	var large hyperLogLog
	for i := range 5000 {
		large.addElement(fmt.Append(nil, "element-", i))
	}
	require.EqualValues(t, 4972, large.estimateCardinality())
}

func requireRoundTrip(t require.TestingT, original *hyperLogLog) {
	var decoded hyperLogLog
	require.Nil(t, decoded.mergeValue(original.encodeValue()))
	require.True(t, *original == decoded)
}

func TestHyperLogLogSurvivesEncoding(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		h, maxValue := hyperLogLog{isDense: rapid.Bool().Draw(t, "isDense")}, byte(32)
		if h.isDense {
			maxValue = 63
		}
		for range rapid.IntRange(0, 20).Draw(t, "runCount") {
			run := h.registers[rapid.IntRange(0, registerCount-1).Draw(t, "start"):]
			value := rapid.ByteRange(0, maxValue).Draw(t, "value")
			for i := range min(len(run), rapid.IntRange(1, 70).Draw(t, "length")) {
				run[i] = value
			}
		}
		requireRoundTrip(t, &h)
	})
}

func FuzzHyperLogLogDecoder(f *testing.F) {
	f.Add([]byte(sparseValue))
	f.Add([]byte(sparseValue[:len(sparseValue)-1]))
	f.Add([]byte(sparseValue + "\xff"))
	f.Add((&hyperLogLog{isDense: true}).encodeValue())
	f.Fuzz(func(t *testing.T, value []byte) {
		var h hyperLogLog
		if h.mergeValue(value) == nil {
			requireRoundTrip(t, &h)
			require.Equal(t, h.registers == [registerCount]uint8{}, h.estimateCardinality() == 0)
		}
	})
}
