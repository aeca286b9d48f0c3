package lua

import (
	"bytes"
	"math"
	"slices"
	"strconv"
	"strings"
	"unsafe"
)

// runValue is what an Interpreter knows of a Lua value. The zero value is unknown. It has no pointers, so an idle
// Interpreter retains neither a program nor a client's buffer.
type runValue struct {
	kind    valueKind
	flags   valueFlags
	storage textStorage
	// index identifies a table or function, or locates a string in its storage.
	index int32
	// length is that of a string. For a closure it is the number of scopes when it was created.
	length int32
	// number is also 1 for true, and for a closure the serial number of the scope that created it.
	number float64
}

type valueKind uint8

const (
	_ valueKind = iota // unknown
	// unknownList ends a list of values, and stands for any number of unknown ones.
	unknownList
	nilValue
	booleanValue
	numberValue
	stringValue
	tableValue
	functionValue
)

type valueFlags uint8

const (
	// isGuess: the value is one of several that are possible.
	isGuess valueFlags = 1 << iota
	// isPartial: the string has an UnknownText byte for each substring that is computed at run time.
	isPartial
	// isSample: the string derives from a placeholder, so it decides no condition.
	isSample
)

// textStorage says where the bytes of a string are.
type textStorage uint8

const (
	inArena textStorage = iota
	inLiterals
	inKeys
	inArgv
)

// UnknownText stands for a substring that is computed at run time, in an argument that is Partial.
const UnknownText = 0

// maxArenaBytes bounds the total length of the strings that one run builds. Further strings are unknown.
const maxArenaBytes = 1 << 20

func newNumber(number float64) runValue { return runValue{kind: numberValue, number: number} }

func newBoolean(isTrue bool) runValue {
	if isTrue {
		return runValue{kind: booleanValue, number: 1}
	}
	return runValue{kind: booleanValue}
}

func (v runValue) withFlags(flags valueFlags) runValue {
	v.flags |= flags
	return v
}

// isExact reports whether v is completely known.
func (v runValue) isExact() bool { return v.kind > unknownList && v.flags == 0 }

// getTruth returns whether v counts as true in a condition, and whether that is known.
func (v runValue) getTruth() (isTrue, isKnown bool) {
	return v.kind > booleanValue || v.number != 0, v.kind > unknownList && v.flags&(isGuess|isSample) == 0
}

// getInteger returns the value of v, which may be a guess, if it is an integer that Lua formats without an exponent.
func (v runValue) getInteger() (integer int, ok bool) {
	const maxPlainInteger = 1e14
	isNegativeZero := v.number == 0 && math.Signbit(v.number)
	return int(v.number), v.kind == numberValue && v.number == math.Trunc(v.number) && math.Abs(v.number) < maxPlainInteger && !isNegativeZero
}

// getText returns the bytes of the string v, and charges the step budget for reading them.
func (in *Interpreter) getText(v runValue) []byte {
	const bytesPerStep = 512
	in.remainingSteps -= int(v.length) / bytesPerStep
	return in.borrowText(v)
}

// borrowText returns the bytes of the string v. They are valid until the run ends.
func (in *Interpreter) borrowText(v runValue) []byte {
	switch v.storage {
	case inLiterals:
		return in.program.literals[v.index:][:v.length]
	case inKeys:
		return in.inputs[keysTable][v.index]
	case inArgv:
		return in.inputs[argvTable][v.index]
	default:
		return in.arena[v.index:][:v.length]
	}
}

// finishString returns the string that has been appended to the arena since start, or unknown if that is over its limit.
func (in *Interpreter) finishString(start int, flags valueFlags) runValue {
	if len(in.arena) > maxArenaBytes {
		in.arena = in.arena[:start]
		return runValue{}
	}
	return runValue{kind: stringValue, flags: flags, index: int32(start), length: int32(len(in.arena) - start)}
}

// appendAsText appends v to the arena as ".." converts it, and returns the flags that the result inherits.
func (in *Interpreter) appendAsText(v runValue) valueFlags {
	if integer, ok := v.getInteger(); ok {
		in.arena = strconv.AppendInt(in.arena, int64(integer), 10)
		return v.flags
	}
	if v.kind == numberValue && v.number != 0 && math.Abs(v.number) <= math.MaxFloat64 {
		in.arena = strconv.AppendFloat(in.arena, v.number, 'g', 14, 64) // LUA_NUMBER_FMT
		return v.flags
	}
	if v.kind == stringValue && len(in.arena)+int(v.length) <= maxArenaBytes {
		in.arena = append(in.arena, in.getText(v)...)
		return v.flags
	}
	in.raiseUnlessScalar(v)
	in.arena = append(in.arena, UnknownText)
	return v.flags&isGuess | isPartial
}

// raiseUnlessScalar raises an error if v is known to be neither a string nor a number.
func (in *Interpreter) raiseUnlessScalar(v runValue) {
	in.isRaised = in.isRaised || v.isExact() && v.kind != stringValue && v.kind != numberValue
}

// concatenateValues returns the result of ".." over operands.
func (in *Interpreter) concatenateValues(operands ...runValue) runValue {
	start, flags := len(in.arena), valueFlags(0)
	for _, operand := range operands {
		flags |= in.appendAsText(operand)
	}
	return in.finishString(start, flags)
}

// convertToNumber returns tonumber(v). Only decimal numerals are converted, since the rest depends on the server's C library.
func (in *Interpreter) convertToNumber(v runValue) runValue {
	const maxNumberLength = 32
	switch {
	case v.kind == numberValue:
		return v
	case v.kind <= unknownList, v.flags&(isPartial|isSample) != 0:
		return runValue{}
	case v.kind != stringValue:
		return runValue{kind: nilValue, flags: v.flags}
	case v.length > maxNumberLength:
		return runValue{}
	}
	text := in.getText(v)
	if !bytes.ContainsAny(text, "0123456789nN") { // "inf" and "nan" are numbers
		return runValue{kind: nilValue, flags: v.flags}
	}
	if !slices.ContainsFunc(text, func(b byte) bool { return (b < '0' || b > '9') && strings.IndexByte("+-.eE", b) < 0 }) {
		if number, err := strconv.ParseFloat(unsafe.String(unsafe.SliceData(text), len(text)), 64); err == nil {
			return newNumber(number).withFlags(v.flags)
		}
	}
	return runValue{}
}

// computeArithmetic returns the result of the binary operator on left and right.
func (in *Interpreter) computeArithmetic(operator int32, left, right runValue) runValue {
	left, right = in.convertToNumber(left), in.convertToNumber(right)
	in.raiseUnlessScalar(left)
	if in.raiseUnlessScalar(right); left.kind != numberValue || right.kind != numberValue {
		return runValue{}
	}
	result := left.withFlags(right.flags)
	switch a, b := left.number, right.number; operator {
	case '+':
		result.number = a + b
	case '-':
		result.number = a - b
	case '*':
		result.number = a * b
	case '/':
		result.number = a / b
	case '%':
		result.number = a - float64(math.Floor(a/b)*b) // the conversion prevents a fused multiply-add
	default:
		return runValue{} // "^" rounds as the server's C library does
	}
	return result
}

// compareValues returns the result of the comparison operation on left and right.
func (in *Interpreter) compareValues(operation operation, left, right runValue) runValue {
	switch {
	case !left.isExact() || !right.isExact():
		return runValue{}
	case operation == opEqual:
		if left.kind == stringValue && right.kind == stringValue {
			return newBoolean(left.length == right.length && bytes.Equal(in.getText(left), in.getText(right)))
		}
		if left.kind == functionValue && right.kind == functionValue {
			return runValue{}
		}
		return newBoolean(left == right)
	case left.kind != numberValue || right.kind != numberValue:
		in.isRaised = in.isRaised || left.kind != stringValue || right.kind != stringValue
		return runValue{} // the order of strings depends on the server's locale
	}
	return newBoolean(left.number < right.number || operation == opLessOrEqual && left.number == right.number)
}
