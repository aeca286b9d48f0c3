package lua

import (
	"bytes"
	"crypto/sha1"
	"encoding/hex"
	"math"
	"slices"
	"strconv"
	"strings"
)

// intrinsic is the way in which an Interpreter treats a call of a builtin.
type intrinsic int32

const (
	// unknownIntrinsic may do anything.
	unknownIntrinsic intrinsic = iota
	// pureIntrinsic has unknown results and no effects, unless it is passed a function.
	pureIntrinsic
	// scalarIntrinsic is a pureIntrinsic with one result.
	scalarIntrinsic
	commandIntrinsic
	protectedCommandIntrinsic
	pcallIntrinsic
	errorIntrinsic
	assertIntrinsic
	unpackIntrinsic
	selectIntrinsic
	insertIntrinsic
	removeIntrinsic
	sortIntrinsic
	// These have one result and no effects.
	lengthIntrinsic
	toNumberIntrinsic
	toStringIntrinsic
	typeIntrinsic
	joinIntrinsic
	formatIntrinsic
	lowerIntrinsic
	upperIntrinsic
	substringIntrinsic
	sha1Intrinsic
	floorIntrinsic
	ceilIntrinsic
	minIntrinsic
	maxIntrinsic
)

var intrinsics = map[string]intrinsic{
	redisCall: commandIntrinsic, redisPcall: commandIntrinsic, "redis.sha1hex": sha1Intrinsic,
	"pcall": pcallIntrinsic, "error": errorIntrinsic, "assert": assertIntrinsic, "unpack": unpackIntrinsic, "select": selectIntrinsic,
	"tonumber": toNumberIntrinsic, "tostring": toStringIntrinsic, "type": typeIntrinsic, "pairs": pureIntrinsic, "ipairs": pureIntrinsic,
	"table.insert": insertIntrinsic, "table.remove": removeIntrinsic, "table.sort": sortIntrinsic,
	"table.getn": lengthIntrinsic, "table.concat": joinIntrinsic,
	"string.len": lengthIntrinsic, "string.format": formatIntrinsic, "string.sub": substringIntrinsic,
	"string.lower": lowerIntrinsic, "string.upper": upperIntrinsic, "string.rep": scalarIntrinsic,
	"math.floor": floorIntrinsic, "math.ceil": ceilIntrinsic, "math.min": minIntrinsic, "math.max": maxIntrinsic,
	"cjson.encode": scalarIntrinsic, "cjson.decode": scalarIntrinsic, "cmsgpack.pack": scalarIntrinsic,
}

// findIntrinsic returns the intrinsic for the builtin at path.
func findIntrinsic(path string) intrinsic {
	if known, ok := intrinsics[path]; ok {
		return known
	}
	table, _, _ := strings.Cut(path, ".")
	if described := lookupBuiltin(path); described.result != nil || described.readOnly ||
		described.effects&usesReflection == 0 && slices.Contains([]string{redisTable, "cjson", "cmsgpack"}, table) {
		return pureIntrinsic
	}
	return unknownIntrinsic
}

// findStringMethod returns the intrinsic for a call of the method name on a string.
func findStringMethod(name string) intrinsic {
	if !slices.Contains(strings.Fields("byte find format gmatch gsub len lower match rep reverse sub upper"), name) {
		return unknownIntrinsic
	}
	return findIntrinsic("string." + name)
}

// callIntrinsic replaces the arguments in stack[base:] with the results of callee.
func (in *Interpreter) callIntrinsic(callee intrinsic, base int) {
	arguments, result := valueList(in.stack[base:]), runValue{kind: unknownList}
	first := arguments.getValue(0)
	if in.isRaised || in.remainingSteps <= 0 {
		callee = errorIntrinsic
	}
	switch callee {
	case unknownIntrinsic, pureIntrinsic, scalarIntrinsic, sortIntrinsic:
		if callee == unknownIntrinsic || slices.ContainsFunc(arguments, func(v runValue) bool { return v.kind == functionValue }) {
			in.callUnknown(base)
			return
		}
		if callee == scalarIntrinsic {
			result = runValue{}
		} else if callee == sortIntrinsic && in.prepareWrite(first) != nil {
			in.tables[first.index].isGuess = true
		}
	case commandIntrinsic:
		in.visitCommand(arguments)
		result = runValue{}
	case protectedCommandIntrinsic:
		in.visitCommand(arguments)
	case pcallIntrinsic:
		in.callProtected(first, min(base+1, len(in.stack)))
	case errorIntrinsic:
		in.isRaised = true
	case assertIntrinsic:
		if isTrue, isKnown := first.getTruth(); !isKnown || in.speculationDepth > 0 {
			in.markDivergence()
		} else {
			in.isRaised = !isTrue
		}
		return
	case unpackIntrinsic:
		start, end := arguments.getValue(1), arguments.getValue(2)
		in.stack = in.stack[:base]
		in.pushItems(first, start, end)
		return
	case selectIntrinsic:
		if position, ok := first.getInteger(); ok && first.isExact() && position >= 1 && (position < len(arguments) || !arguments.isOpen()) {
			in.stack = append(in.stack[:base], arguments[min(position, len(arguments)):]...)
			return
		}
		if first.isExact() && first.kind == stringValue && !arguments.isOpen() && string(in.getText(first)) == "#" {
			result = newNumber(float64(len(arguments) - 1))
		}
	case insertIntrinsic:
		in.insertItem(arguments)
	case removeIntrinsic:
		result = in.removeItem(arguments)
	default:
		result = in.computeIntrinsic(callee, arguments)
	}
	in.stack = append(in.stack[:base], result)
}

// computeIntrinsic returns the result of callee, which has no effects.
func (in *Interpreter) computeIntrinsic(callee intrinsic, arguments valueList) runValue {
	first := arguments.getValue(0)
	switch callee {
	case lengthIntrinsic:
		return in.getLength(first)
	case toNumberIntrinsic:
		if base := arguments.getValue(1); base == (runValue{kind: nilValue}) || base == newNumber(10) {
			return in.convertToNumber(first)
		}
	case toStringIntrinsic:
		return in.convertToString(first)
	case typeIntrinsic:
		if first.kind > unknownList {
			return in.createString(typeNames[first.kind], first.flags&^isPartial)
		}
	case joinIntrinsic:
		return in.joinItems(arguments)
	case formatIntrinsic:
		return in.formatString(arguments)
	case lowerIntrinsic, upperIntrinsic:
		return in.convertCase(first, callee == upperIntrinsic)
	case substringIntrinsic:
		return in.getSubstring(first, arguments.getValue(1), arguments.getValue(2))
	case sha1Intrinsic:
		if first.kind == stringValue && first.flags&isPartial == 0 {
			start, sum := len(in.arena), sha1.Sum(in.getText(first))
			in.arena = hex.AppendEncode(in.arena, sum[:])
			return in.finishString(start, first.flags)
		}
	default:
		return in.computeMath(callee, arguments)
	}
	return runValue{}
}

var typeNames = [...]string{
	nilValue: "nil", booleanValue: "boolean", numberValue: "number", stringValue: "string", tableValue: "table", functionValue: "function",
}

func (in *Interpreter) createString(text string, flags valueFlags) runValue {
	start := len(in.arena)
	in.arena = append(in.arena, text...)
	return in.finishString(start, flags)
}

// convertToString returns tostring(v).
func (in *Interpreter) convertToString(v runValue) runValue {
	switch v.kind {
	case stringValue:
		return v
	case numberValue:
		return in.concatenateValues(v)
	case nilValue:
		return in.createString("nil", v.flags)
	case booleanValue:
		return in.createString(strconv.FormatBool(v.number != 0), v.flags)
	default:
		return runValue{}
	}
}

// computeMath returns the result of math.floor, math.ceil, math.min or math.max.
func (in *Interpreter) computeMath(callee intrinsic, arguments valueList) runValue {
	result := in.convertToNumber(arguments.getValue(0))
	for _, argument := range arguments {
		if argument = in.convertToNumber(argument); argument.kind != numberValue {
			return runValue{}
		}
		if result.flags |= argument.flags; callee == minIntrinsic && argument.number < result.number || callee == maxIntrinsic && argument.number > result.number {
			result.number = argument.number
		}
	}
	if callee == floorIntrinsic {
		result.number = math.Floor(result.number)
	}
	if callee == ceilIntrinsic {
		result.number = math.Ceil(result.number)
	}
	return result
}

// joinItems returns table.concat(table, separator).
func (in *Interpreter) joinItems(arguments valueList) runValue {
	table, separator, base := arguments.getValue(0), arguments.getValue(1), len(in.stack)
	if len(arguments) > 2 || arguments.isOpen() {
		return runValue{}
	}
	in.pushItems(table, runValue{kind: nilValue}, runValue{kind: nilValue})
	start, flags := len(in.arena), valueFlags(0)
	for i, item := range in.stack[base:] {
		if i > 0 && item.kind != unknownList && separator != (runValue{kind: nilValue}) {
			flags |= in.appendAsText(separator)
		}
		flags |= in.appendAsText(item)
	}
	return in.finishString(start, flags)
}

// formatString returns string.format(arguments). The output of a directive other than %s, %% and %d, which may
// have a width, is unknown.
func (in *Interpreter) formatString(arguments valueList) runValue {
	format := arguments.getValue(0)
	if format.kind != stringValue || format.flags&^isGuess != 0 || len(in.arena)+int(format.length) > maxArenaBytes {
		return runValue{}
	}
	rest, start, flags := in.getText(format), len(in.arena), format.flags
	for index := 1; ; in.remainingSteps-- {
		literal, directive, found := bytes.Cut(rest, []byte("%"))
		in.arena = append(in.arena, literal...)
		conversion := bytes.TrimLeft(directive, "-+ #.0123456789")
		if !found || len(conversion) == 0 {
			return in.finishString(start, flags)
		}
		argument := arguments.getValue(index)
		modifiers := directive[:len(directive)-len(conversion)]
		switch rest = conversion[1:]; {
		case directive[0] == '%':
			in.arena = append(in.arena, '%')
			continue
		case conversion[0] == 'd', conversion[0] == 'i':
			flags |= in.appendInteger(argument, modifiers)
		case directive[0] == 's' && (argument.kind != stringValue || bytes.IndexByte(in.getText(argument), 0) < 0): // a NUL cuts a short string
			flags |= in.appendAsText(argument)
		default:
			flags |= in.appendAsText(runValue{})
		}
		index++
	}
}

// appendInteger is appendAsText for the directive %d with modifiers, which stand between its two characters.
func (in *Interpreter) appendInteger(v runValue, modifiers []byte) valueFlags {
	if v.flags&isSample != 0 {
		return in.appendAsText(v)
	}
	const maxExactInteger = 1 << 53
	v = in.convertToNumber(v)
	widthText, isZeroPadded := bytes.CutPrefix(modifiers, []byte("0"))
	isPlain := len(widthText) == 0 || len(widthText) == 1 && '1' <= widthText[0] && widthText[0] <= '9'
	if in.raiseUnlessScalar(v); !isPlain || v.kind != numberValue || math.IsNaN(v.number) || math.Abs(v.number) > maxExactInteger {
		return in.appendAsText(runValue{flags: v.flags})
	}
	start := len(in.arena)
	in.arena = strconv.AppendInt(in.arena, int64(v.number), 10)
	padding, offset := byte(' '), start
	if isZeroPadded {
		if padding = '0'; in.arena[start] == '-' {
			offset++
		}
	}
	for len(widthText) > 0 && len(in.arena)-start < int(widthText[0]-'0') {
		in.arena = slices.Insert(in.arena, offset, padding)
	}
	return v.flags
}

// convertCase returns string.upper(v) or string.lower(v) for ASCII text. For other bytes it depends on the server's locale.
func (in *Interpreter) convertCase(v runValue, isUpper bool) runValue {
	if v.kind != stringValue {
		return runValue{}
	}
	converted := in.concatenateValues(v)
	text := in.getText(converted)
	for i, letter := range text {
		switch {
		case letter >= 0x80:
			return runValue{}
		case isUpper && 'a' <= letter && letter <= 'z', !isUpper && 'A' <= letter && letter <= 'Z':
			text[i] ^= 'a' - 'A'
		}
	}
	return converted
}

// getSubstring returns string.sub(v, first, last).
func (in *Interpreter) getSubstring(v, first, last runValue) runValue {
	if last == (runValue{kind: nilValue}) {
		last = newNumber(-1)
	}
	start, hasStart := first.getInteger()
	end, hasEnd := last.getInteger()
	if v.kind != stringValue || v.flags&^isGuess != 0 || !hasStart || !hasEnd || len(in.arena)+int(v.length) > maxArenaBytes {
		return runValue{}
	}
	text, offset := in.getText(v), len(in.arena)
	if start < 0 {
		start += len(text) + 1
	}
	if end < 0 {
		end += len(text) + 1
	}
	if start, end = max(start, 1), min(end, len(text)); start <= end {
		in.arena = append(in.arena, text[start-1:end]...)
	}
	return in.finishString(offset, v.flags|first.flags|last.flags)
}
