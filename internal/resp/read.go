package resp

// The functions in this file take whole frames that a parser has accepted, and return slices of them.

// IsError reports whether the reply is an error.
func IsError(reply []byte) bool { return reply[0] == '-' }

// HasCode reports whether the reply is an error whose first word is code.
func HasCode(reply []byte, code string) bool {
	end := 1 + len(code)
	return reply[0] == '-' && len(reply) > end && string(reply[1:end]) == code &&
		(reply[end] == ' ' || reply[end] == '\r')
}

// IsNull reports whether the reply is nil in either protocol.
func IsNull(reply []byte) bool {
	return reply[0] == '_' || (reply[0] == '$' || reply[0] == '*') && reply[1] == '-'
}

// Text returns the content of a string, or the first line of anything else without its type byte.
func Text(reply []byte) []byte {
	end := findLineFeed(reply, 0)
	if !isBulk(reply[0]) || reply[1] == '-' {
		return reply[1 : end-1]
	}
	text := reply[end+1 : len(reply)-2]
	if reply[0] == '=' { // skip the format, as in "txt:"
		return text[min(4, len(text)):]
	}
	return text
}

// Int returns the integer that an integer or string reply holds, or 0.
func Int(reply []byte) int64 {
	if n, ok := ParseInt(Text(reply)); ok {
		return n
	}
	return 0
}

// Contents returns the number of values in an aggregate, counting a map's keys and values alike, and their frames in
// one slice. Other replies have none.
func Contents(reply []byte) (count int, frames []byte) {
	end := findLineFeed(reply, 0)
	n, _ := ParseInt(reply[1 : end-1])
	if count = countElements(reply[0], int(n)); count == 0 {
		return 0, nil
	}
	return count, reply[end+1:]
}

// Cut splits the first frame from frames, which must not be empty.
func Cut(frames []byte) (first, rest []byte) {
	var scanner ReplyScanner
	size, _ := scanner.Scan(frames)
	return frames[:size], frames[size:]
}

// AppendElements appends the frame of each value in an aggregate.
func AppendElements(dst [][]byte, reply []byte) [][]byte {
	count, frames := Contents(reply)
	for range count {
		var element []byte
		element, frames = Cut(frames)
		dst = append(dst, element)
	}
	return dst
}

// Elements returns the frame of each value in an aggregate.
func Elements(reply []byte) [][]byte { return AppendElements(nil, reply) }

// Texts returns the Text of each value in an aggregate.
func Texts(reply []byte) [][]byte {
	elements := Elements(reply)
	for i, element := range elements {
		elements[i] = Text(element)
	}
	return elements
}

// Field returns the value under name in a map, or in the flat array that represents a map in RESP2. A missing
// field is a null frame, which reads as 0, "" or an empty aggregate.
func Field(reply []byte, name string) []byte {
	elements := Elements(reply)
	for i := 0; i+1 < len(elements); i += 2 {
		if string(Text(elements[i])) == name {
			return elements[i+1]
		}
	}
	return RESP3.Null()
}

// FieldText returns the text of Field(reply, name).
func FieldText(reply []byte, name string) string { return string(Text(Field(reply, name))) }

// IsPush reports whether frame, which may be incomplete, is a RESP3 push rather than a reply.
func IsPush(frame []byte) bool { return frame[0] == '>' }
