// Package resp frames the Redis protocol, versions 2 and 3. Its parsers are bounded and resumable: input may be split
// anywhere, and work stays linear in the number of bytes however small the pieces are.
package resp

import (
	"bytes"
	"math"
	"slices"
)

// The limits that every server enforces.
const (
	maxLineBytes           = 64 << 10
	maxUnauthenticatedArgs = 10
	maxUnauthenticatedBulk = 16 << 10
)

// ProtocolError is input that cannot be framed. Its text is the same as a server's.
type ProtocolError string

func (e ProtocolError) Error() string { return "Protocol error: " + string(e) }

// These errors are returned only under Limits.Unauthenticated.
const (
	ErrUnauthenticatedCount ProtocolError = "unauthenticated multibulk length"
	ErrUnauthenticatedBulk  ProtocolError = "unauthenticated bulk length"
)

// ErrRequestTooLarge is returned for a request that would exceed Limits.MaxSize.
const ErrRequestTooLarge ProtocolError = "request too large"

// argumentOverhead is roughly the memory that indexes one argument while its command is processed.
const argumentOverhead = 64

// Limits bounds one request.
type Limits struct {
	MaxBulk int64
	// MaxSize, if not zero, bounds the memory of an incomplete request: its announced bytes, and the index of its arguments.
	MaxSize         int64
	Unauthenticated bool
}

// Request is one parsed command. Its slices borrow from the parser's input or from the Request itself, and live until
// either is reused.
type Request struct {
	// Args is empty for input that gets no reply, such as a blank line.
	Args [][]byte
	// Frame is the command as an array of bulk strings that every server accepts. Args point into it.
	Frame []byte

	storage []byte
}

// Offset returns where in Frame the argument at index starts.
func (r *Request) Offset(index int) int { return cap(r.Frame) - cap(r.Args[index]) }

// Set makes the request hold args, which must not point into its own storage.
func (r *Request) Set(args [][]byte) {
	r.storage = AppendArgs(r.storage[:0], args)
	r.Index(r.storage)
}

// Splice returns a copy of frame, in the request's storage, with prefix prepended to arg, and the prefixed argument.
// arg is a slice of frame whose bulk header starts at headerOffset.
func (r *Request) Splice(frame []byte, headerOffset int, arg, prefix []byte) (spliced, prefixed []byte) {
	size := len(prefix) + len(arg)
	spliced = AppendHeader(append(r.storage[:0], frame[:headerOffset]...), '$', size)
	offset := len(spliced)
	r.storage = append(append(spliced, prefix...), frame[cap(frame)-cap(arg):]...)
	return r.storage, r.storage[offset:][:size]
}

// DetachFrame reports whether Frame is in the request's own storage. If so, the caller now owns it.
func (r *Request) DetachFrame() bool {
	isOwned := len(r.storage) > 0 && &r.storage[0] == &r.Frame[0]
	if isOwned {
		r.storage = nil
	}
	return isOwned
}

// Index sets Frame to frame, which a parser has already accepted, and rebuilds Args from it.
func (r *Request) Index(frame []byte) {
	r.Frame, r.Args = frame, r.Args[:0]
	for offset := findLineFeed(frame, 0) + 1; offset < len(frame); {
		length := 0
		for offset++; frame[offset] != '\r'; offset++ {
			length = length*10 + int(frame[offset]-'0')
		}
		offset += len("\r\n")
		r.Args = append(r.Args, frame[offset:offset+length])
		offset += length + len("\r\n")
	}
}

// RequestParser remembers how far an incomplete request has been checked. Its zero value is ready to use.
type RequestParser struct {
	parsedBytes   int // bytes of whole headers and arguments
	remainingArgs int // arguments after parsedBytes
	argumentCount int // arguments in all
	minSize       int // see MinSize
	searchOffset  int // where the last search for a line terminator stopped
}

// Parse reads the request at the start of data and returns its size, or 0 if it is incomplete. After 0, the next call
// must pass the same bytes and more.
func (p *RequestParser) Parse(data []byte, limits Limits, request *Request) (size int, err error) {
	switch {
	case len(data) == 0:
		return 0, nil
	case data[0] == '*':
		size, err = p.parseArray(data, limits, request)
	default:
		size, err = p.parseInline(data, request)
	}
	if size > 0 || err != nil {
		*p = RequestParser{}
	}
	return size, err
}

// MinSize returns a lower bound on the size of the incomplete request, or 0.
func (p *RequestParser) MinSize() int { return p.minSize }

// GetRemainingCount returns the number of arguments of the incomplete request that have not been read completely.
func (p *RequestParser) GetRemainingCount() int { return p.remainingArgs }

// suspendAt records that remaining arguments follow offset, and that the request has at least minSize bytes.
func (p *RequestParser) suspendAt(offset, remaining, minSize int, limits Limits) error {
	p.parsedBytes, p.remainingArgs, p.minSize = offset, remaining, minSize
	if limits.MaxSize > 0 && int64(minSize)+int64(p.argumentCount-remaining)*argumentOverhead > limits.MaxSize {
		return ErrRequestTooLarge
	}
	return nil
}

// parseArray is Parse for a request that is an array of bulk strings.
func (p *RequestParser) parseArray(data []byte, limits Limits, request *Request) (int, error) {
	offset, remaining := p.parsedBytes, p.remainingArgs
	resumed := offset > 0
	args := request.Args[:0]
	if !resumed {
		count, next, status := parseShortHeader(data, 0)
		if status != lineValid {
			count, next, status = p.parseHeader(data, 0)
		}
		switch {
		case status == lineIncomplete:
			return 0, nil
		case status == lineTooLong:
			return 0, ProtocolError("too big mbulk count string")
		case status == lineInvalid || count > math.MaxInt32:
			return 0, ProtocolError("invalid multibulk length")
		case limits.Unauthenticated && count > maxUnauthenticatedArgs:
			return 0, ErrUnauthenticatedCount
		}
		offset, remaining = next, int(max(count, 0))
		if p.argumentCount = remaining; limits.MaxSize > 0 && min(count, int64(len(data)/len("$0\r\n\r\n")))*argumentOverhead > limits.MaxSize {
			return 0, ErrRequestTooLarge
		}
	}
	for ; remaining > 0; remaining-- {
		length, start, status := parseShortHeader(data, offset)
		if status != lineValid {
			length, start, status = p.parseHeader(data, offset)
		}
		switch {
		case status == lineIncomplete:
			return 0, p.suspendAt(offset, remaining, offset, limits)
		case status == lineTooLong:
			return 0, ProtocolError("too big bulk count string")
		case data[offset] != '$':
			return 0, ProtocolError("expected '$', got '" + string(data[offset:offset+1]) + "'")
		case status == lineInvalid || length < 0 || length > limits.MaxBulk:
			return 0, ProtocolError("invalid bulk length")
		case limits.Unauthenticated && length > maxUnauthenticatedBulk:
			return 0, ErrUnauthenticatedBulk
		case length > int64(len(data)-start-2):
			return 0, p.suspendAt(offset, remaining, start+int(min(length, math.MaxInt64>>2))+2, limits)
		}
		end := start + int(length)
		if data[end] != '\r' || data[end+1] != '\n' {
			return 0, ProtocolError("invalid CRLF in request")
		}
		args, offset = append(args, data[start:end]), end+2
	}
	request.Frame, request.Args = data[:offset], args
	if resumed {
		request.Args = slices.Grow(args[:0], p.argumentCount)
		request.Index(data[:offset])
	}
	return offset, nil
}

// ParseShortArguments reads the last count arguments of a request, which start at data[offset:], and returns the first of
// them and the size of the request. A size of 0 means that the request needs a RequestParser: it is incomplete,
// invalid, or has an argument of 1,000 bytes or more.
func ParseShortArguments(data []byte, offset, count int) (first []byte, size int) {
	for i := range count {
		length, start, status := parseShortHeader(data, offset)
		end := start + int(length)
		if status != lineValid || data[offset] != '$' || end+2 > len(data) || data[end] != '\r' || data[end+1] != '\n' {
			return nil, 0
		}
		if offset = end + 2; i == 0 {
			first = data[start:end]
		}
	}
	return first, offset
}

type lineStatus uint8

const (
	lineValid lineStatus = iota
	lineIncomplete
	lineInvalid
	lineTooLong
)

// parseShortHeader reads a header at data[offset:] with a length of up to three digits. Any status but lineValid means
// only that the header is not of that form.
func parseShortHeader(data []byte, offset int) (n int64, next int, status lineStatus) {
	if len(data)-offset < 5 {
		return 0, 0, lineIncomplete
	}
	line := data[offset : offset+5]
	first, second := line[1]-'0', line[2]-'0'
	switch {
	case first <= 9 && line[2] == '\r' && line[3] == '\n':
		return int64(first), offset + 4, lineValid
	case first-1 <= 8 && second <= 9 && line[3] == '\r' && line[4] == '\n':
		return int64(first*10 + second), offset + 5, lineValid
	case first-1 <= 8 && second <= 9 && line[3]-'0' <= 9 && line[4] == '\r' && len(data)-offset > 5 && data[offset+5] == '\n':
		return int64(first)*100 + int64(second*10+line[3]-'0'), offset + 6, lineValid
	}
	return 0, 0, lineIncomplete
}

// parseHeader reads the line at data[offset:]: a type byte, an integer and CRLF.
func (p *RequestParser) parseHeader(data []byte, offset int) (n int64, next int, status lineStatus) {
	end, status := p.findTerminator(data, offset, '\r')
	if status != lineValid {
		return 0, 0, status
	}
	if end+1 == len(data) {
		return 0, 0, lineIncomplete
	}
	n, ok := ParseInt(data[min(offset+1, end):end])
	if !ok || data[end+1] != '\n' {
		return 0, 0, lineInvalid
	}
	return n, end + 2, lineValid
}

// findTerminator returns the index of the terminator that ends the line at data[offset:].
func (p *RequestParser) findTerminator(data []byte, offset int, terminator byte) (int, lineStatus) {
	from, end := max(offset, p.searchOffset), min(len(data), offset+maxLineBytes+1)
	switch index := bytes.IndexByte(data[from:end], terminator); {
	case index >= 0:
		return from + index, lineValid
	case end-offset > maxLineBytes:
		return 0, lineTooLong
	}
	p.searchOffset = end
	return 0, lineIncomplete
}

// ParseInt reads a decimal integer as servers do: no plus sign, no leading zeros, no spaces.
func ParseInt(text []byte) (n int64, ok bool) {
	digits, negative := text, len(text) > 0 && text[0] == '-'
	limit := uint64(math.MaxInt64)
	if negative {
		digits, limit = text[1:], limit+1
	}
	if len(digits) == 0 || len(digits) > 19 || digits[0] == '0' && len(text) > 1 {
		return 0, false
	}
	var magnitude uint64
	for _, digit := range digits {
		if digit-'0' > 9 {
			return 0, false
		}
		magnitude = magnitude*10 + uint64(digit-'0')
	}
	if negative {
		return -int64(magnitude), magnitude <= limit
	}
	return int64(magnitude), magnitude <= limit
}

// End returns the offset in Frame at which the frame of the argument after index starts.
func (r *Request) End(index int) int { return r.Offset(index) + len(r.Args[index]) + len("\r\n") }
