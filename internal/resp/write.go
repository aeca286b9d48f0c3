package resp

import (
	"strconv"

	"github.com/tidwall/redcon"
)

// Protocol is a version of RESP. Its methods encode the replies that differ between RESP2 and RESP3.
type Protocol uint8

// The protocol versions.
const (
	RESP2 Protocol = 2
	RESP3 Protocol = 3
)

// Null returns the reply for a missing string.
func (p Protocol) Null() []byte { return p.selectEncoding(nullBulk, "_\r\n") }

// NullArray returns the reply for a missing array.
func (p Protocol) NullArray() []byte { return p.selectEncoding("*-1\r\n", "_\r\n") }

func (p Protocol) selectEncoding(resp2, resp3 string) []byte {
	if p == RESP2 {
		return []byte(resp2)
	}
	return []byte(resp3)
}

// PushType returns the type byte of a published message.
func (p Protocol) PushType() byte {
	if p == RESP2 {
		return '*'
	}
	return '>'
}

// AppendMap appends the header of a map with the given number of pairs.
func (p Protocol) AppendMap(b []byte, pairs int) []byte {
	if p == RESP2 {
		return redcon.AppendArray(b, 2*pairs)
	}
	return AppendHeader(b, '%', pairs)
}

// Verbatim returns the reply for human-readable text: a verbatim string in RESP3.
func (p Protocol) Verbatim(text string) []byte {
	if p == RESP2 {
		return redcon.AppendBulkString(nil, text)
	}
	reply := redcon.AppendBulkString(nil, "txt:"+text)
	reply[0] = '='
	return reply
}

// AppendHeader appends a type byte and a count.
func AppendHeader(b []byte, kind byte, count int) []byte {
	switch {
	case count >= 0 && count < 10:
		return append(b, kind, '0'+byte(count), '\r', '\n')
	case count >= 10 && count < 100:
		return append(b, kind, '0'+byte(count/10), '0'+byte(count%10), '\r', '\n')
	}
	return append(strconv.AppendInt(append(b, kind), int64(count), 10), '\r', '\n')
}

// AppendBulk appends a bulk string.
func AppendBulk(b, text []byte) []byte {
	return append(append(AppendHeader(b, '$', len(text)), text...), '\r', '\n')
}

// AppendArgs appends an array of bulk strings.
func AppendArgs(b []byte, args [][]byte) []byte {
	b = redcon.AppendArray(b, len(args))
	for _, arg := range args {
		b = AppendBulk(b, arg)
	}
	return b
}

// Command returns the frame of a command.
func Command(args ...string) []byte {
	frame := redcon.AppendArray(nil, len(args))
	for _, arg := range args {
		frame = redcon.AppendBulkString(frame, arg)
	}
	return frame
}

// Error returns an error reply. Line breaks in text become spaces.
func Error(text string) []byte { return redcon.AppendError(nil, text) }

// Integer returns an integer reply.
func Integer(n int64) []byte { return redcon.AppendInt(nil, n) }

// Array returns an array of the given frames.
func Array(elements ...[]byte) []byte {
	reply := redcon.AppendArray(nil, len(elements))
	for _, element := range elements {
		reply = append(reply, element...)
	}
	return reply
}

// Bulk returns a bulk string reply.
func Bulk(text string) []byte { return redcon.AppendBulkString(nil, text) }

// AppendBulkInt appends a number as a bulk string, without allocating.
func AppendBulkInt(b []byte, n int) []byte {
	var digits [20]byte
	return AppendBulk(b, strconv.AppendInt(digits[:0], int64(n), 10))
}
