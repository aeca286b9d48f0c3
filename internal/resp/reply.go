package resp

import (
	"bytes"
	"math"
)

const errBadReply ProtocolError = "malformed reply"

// ReplyScanner finds where a reply ends without decoding it. It needs no stack: nested aggregates only add to the count
// of pending values. Its zero value is ready to use.
type ReplyScanner struct {
	scannedBytes  int // bytes of whole values and aggregate headers
	extraValues   int // the number of pending values minus one, so that zero suits a new reply
	searchedBytes int // bytes of the current line known to hold no terminator
	minSize       int // where an incomplete bulk string ends, or 0
}

// Scan returns the size of the reply at the start of data, or 0 if it is incomplete. After 0, the next call must pass
// the same bytes and more.
func (s *ReplyScanner) Scan(data []byte) (size int, err error) {
	if s.scannedBytes == 0 && s.extraValues == 0 {
		if size := measureShortReply(data); size > 0 {
			*s = ReplyScanner{}
			return size, nil
		}
	} else if s.scannedBytes > len(data) { // inside a string whose start was released
		return 0, nil
	}
	offset, pendingValues, searchFrom := s.scannedBytes, s.extraValues+1, s.scannedBytes+s.searchedBytes
	for ; pendingValues > 0; searchFrom = offset {
		if size := measureShortReply(data[offset:]); size > 0 {
			offset, pendingValues = offset+size, pendingValues-1
			continue
		}
		if offset+4 <= len(data) && data[offset] == '*' && data[offset+1]-'0' <= 9 && data[offset+2] == '\r' && data[offset+3] == '\n' {
			offset, pendingValues = offset+4, pendingValues-1+int(data[offset+1]-'0')
			continue
		}
		end := findLineFeed(data, searchFrom)
		if end < 0 {
			*s = ReplyScanner{scannedBytes: offset, extraValues: pendingValues - 1, searchedBytes: len(data) - offset}
			return 0, nil
		}
		if end-offset < 2 || data[end-1] != '\r' {
			return 0, errBadReply
		}
		next := end + 1
		switch kind := data[offset]; kind {
		case '+', '-', ':', '_', ',', '#', '(':
		case '$', '=', '!', '*', '~', '>', '%', '|':
			n, ok := ParseInt(data[offset+1 : end-1])
			if !ok || n < -1 || n > math.MaxInt64>>16 || pendingValues > math.MaxInt64>>2 {
				return 0, errBadReply
			}
			if !isBulk(kind) {
				pendingValues += countElements(kind, int(n))
			} else if n >= 0 {
				if next += int(n) + 2; next > len(data) {
					*s = ReplyScanner{scannedBytes: offset, extraValues: pendingValues - 1, minSize: next}
					return 0, nil
				}
			}
		default:
			return 0, errBadReply
		}
		offset, pendingValues = next, pendingValues-1
	}
	*s = ReplyScanner{}
	return offset, nil
}

const nullBulk = "$-1\r\n"

// measureShortReply returns the size of the reply at the start of data if it has one of the commonest forms: a complete
// bulk string of under 1,000 bytes, RESP2's null, or a status or integer of up to eight. Otherwise it returns 0.
func measureShortReply(data []byte) int {
	if len(data) < 4 {
		return 0
	}
	if data[0] == '$' {
		length, start, status := parseShortHeader(data, 0)
		if size := start + int(length) + 2; status == lineValid && size <= len(data) {
			return size
		} else if string(data[:min(len(data), len(nullBulk))]) == nullBulk {
			return len(nullBulk)
		}
	} else if data[0] == '+' || data[0] == ':' {
		for i, b := range data[:min(len(data), 11)] {
			if b == '\n' {
				if data[i-1] == '\r' {
					return i + 1
				}
				break
			}
		}
	}
	return 0
}

// Release may follow a Scan that returned 0 for size bytes. It returns how many leading bytes the scanner no longer
// needs; the caller must omit them from the next Scan.
func (s *ReplyScanner) Release(size int) int {
	if s.minSize > 0 { // the string counts as scanned, and its remainder is skipped
		s.scannedBytes, s.extraValues, s.minSize = s.minSize, s.extraValues-1, 0
	}
	size = min(size, s.scannedBytes)
	s.scannedBytes -= size
	return size
}

// MinSize returns a lower bound on the size of the incomplete reply, so that the caller can grow its buffer once for a
// large value.
func (s *ReplyScanner) MinSize() int { return s.minSize }

// findLineFeed returns the index of the first line feed at or after from, or -1. It checks eight bytes inline, since
// most lines are too short to repay a call to IndexByte.
func findLineFeed(data []byte, from int) int {
	stop := min(from+8, len(data))
	for ; from < stop; from++ {
		if data[from] == '\n' {
			return from
		}
	}
	if index := bytes.IndexByte(data[from:], '\n'); index >= 0 {
		return from + index
	}
	return -1
}

func isBulk(kind byte) bool { return kind == '$' || kind == '=' || kind == '!' }

// countElements returns how many values follow an aggregate's header.
func countElements(kind byte, count int) int {
	count = max(count, 0)
	switch kind {
	case '*', '~', '>':
		return count
	case '%':
		return 2 * count
	case '|': // attributes, then the value that they describe
		return 2*count + 1
	}
	return 0
}
