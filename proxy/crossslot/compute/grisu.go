package compute

import (
	"math"
	"math/big"
	"math/bits"
	"strconv"
	"sync"
)

// This file implements Grisu2, from Loitsch, "Printing Floating-Point Numbers Quickly and Accurately with Integers"
// (2010). Servers print scores with it. Its digits are not always the shortest or the closest, so strconv's differ.

// The table of powers has 10^(minPowerExponent + i×powerExponentStep). A power is chosen so that a scaled number has at
// most maxFractionBits binary digits after its point, which leaves room to multiply the fraction by ten.
const (
	minPowerExponent, powerExponentStep, powerCount = -348, 8, 87
	maxFractionBits                                 = 60
)

// powerOfTen approximates 10^decimalExponent by significand × 2^binaryExponent.
type powerOfTen struct {
	significand                     uint64
	binaryExponent, decimalExponent int
}

var getPowersOfTen = sync.OnceValue(func() (powers []powerOfTen) {
	for i := range powerCount {
		decimalExponent := minPowerExponent + i*powerExponentStep
		exact, _ := new(big.Rat).SetString("1e" + strconv.Itoa(decimalExponent))
		rounded := new(big.Float).SetPrec(64).SetRat(exact)
		binaryExponent := rounded.MantExp(nil) - 64
		significand, _ := rounded.SetMantExp(rounded, -binaryExponent).Uint64()
		powers = append(powers, powerOfTen{significand, binaryExponent, decimalExponent})
	}
	return powers
})

// selectPowerOfTen returns the power that scales a 64-bit significand with binaryExponent, and the number of fraction
// bits in the upper half of the product. That is the lowest power that respects maxFractionBits.
func selectPowerOfTen(binaryExponent int) (power powerOfTen, fractionBits int) {
	powers := getPowersOfTen()
	lowerBound := (-(binaryExponent+64+maxFractionBits)*3/10 - minPowerExponent) / powerExponentStep
	for index := max(lowerBound-1, 0); ; index++ {
		if fractionBits = -(binaryExponent + powers[index].binaryExponent + 64); fractionBits <= maxFractionBits {
			return powers[index], fractionBits
		}
	}
}

// scale returns the upper half of the product of x and the significand, rounded.
func (p powerOfTen) scale(x uint64) uint64 {
	high, low := bits.Mul64(x, p.significand)
	return high + low>>63
}

// convertToDecimal returns a number significand × 10^exponent that rounds to value, which is positive and finite.
func convertToDecimal(value float64) (significand uint64, exponent int) {
	const hiddenBit = 1 << 52
	mantissa, biasedExponent := math.Float64bits(value)%hiddenBit, int(math.Float64bits(value)/hiddenBit)
	if biasedExponent > 0 {
		mantissa += hiddenBit
	}
	// The numbers that round to value lie within half a unit of it. The unit is halved below a power of two.
	shift := bits.LeadingZeros64(mantissa)
	center, upperMargin := mantissa<<shift, uint64(1)<<(shift-1)
	lowerMargin := upperMargin
	if mantissa == hiddenBit {
		lowerMargin /= 2
	}
	power, fractionBits := selectPowerOfTen(max(biasedExponent, 1) - 1075 - shift)
	upper, lower := power.scale(center+upperMargin)-1, power.scale(center-lowerMargin)+1
	significand, exponent = generateDigits(lower, power.scale(center), upper, fractionBits)
	return significand, exponent - power.decimalExponent
}

// generateDigits returns a decimal with few digits between lower and upper and near center, which are fixed-point
// numbers with fractionBits.
func generateDigits(lower, center, upper uint64, fractionBits int) (significand uint64, exponent int) {
	width, centerOffset, unit := upper-lower, upper-center, uint64(1)<<fractionBits
	// upper is truncated to a multiple of unit, which is 10^exponent. remainder is the part that is dropped.
	significand, remainder := upper/unit, upper%unit
	if remainder <= width { // the integer part suffices, and its last digits may be dropped too
		for significand >= 10 && remainder+significand%10*unit <= width {
			remainder += significand % 10 * unit
			significand, unit, exponent = significand/10, unit*10, exponent+1
		}
	} else {
		for remainder >= width {
			remainder, width, centerOffset = remainder*10, width*10, centerOffset*10
			significand, remainder, exponent = significand*10+remainder>>fractionBits, remainder&(unit-1), exponent-1
		}
	}
	// Decrement the last digit while that stays in the interval and reduces the distance to center.
	for remainder < centerOffset && width-remainder >= unit && centerOffset-remainder > unit/2 {
		significand, remainder = significand-1, remainder+unit
	}
	return significand, exponent
}
