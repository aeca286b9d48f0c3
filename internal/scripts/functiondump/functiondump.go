// Package functiondump rewrites the libraries in a payload of FUNCTION DUMP or FUNCTION RESTORE.
//
// A payload has an opcode and an RDB string for each library, then two bytes of RDB version and a CRC-64 of all that.
package functiondump

import (
	"encoding/binary"
	"errors"
	"hash/crc64"
	"sync"
)

const (
	libraryOpcode = 245
	// The first byte of an RDB string, unless that has a length of 6 or 14 bits.
	length32Marker, length64Marker, compressedMarker = 0x80, 0x81, 0xC3

	versionSize, checksumSize = 2, 8
)

// ErrTooLarge means that a library or the rewritten payload exceeds the maxSize of Rewrite.
var ErrTooLarge = errors.New("the payload is too large to rewrite")

var errMalformed = errors.New("malformed payload")

// getChecksumTable returns the table of the servers' CRC-64, whose polynomial is Jones's.
var getChecksumTable = sync.OnceValue(func() *crc64.Table { return crc64.MakeTable(0x95AC9329AC4BC9B5) })

// computeChecksum undoes the inversions of crc64.Update, which the servers omit.
func computeChecksum(data []byte) uint64 { return ^crc64.Update(^uint64(0), getChecksumTable(), data) }

// Rewrite returns payload with the code of each library replaced by the result of convert, which it calls for one library
// at a time. An empty result removes the library. It returns payload itself if no code changes, or if it is malformed or
// in an unknown format, which a server then reports. The error is ErrTooLarge or that of convert.
func Rewrite(payload []byte, maxSize int, convert func(code string) (string, error)) (rewritten []byte, err error) {
	checksumOffset := len(payload) - checksumSize
	if checksumOffset < versionSize || computeChecksum(payload[:checksumOffset]) != binary.LittleEndian.Uint64(payload[checksumOffset:]) {
		return payload, nil
	}
	// rewritten stands for the first copiedSize bytes of payload.
	entries, copiedSize := payload[:checksumOffset-versionSize], 0
	for start := 0; start < len(entries); {
		code, rest, err := cutLibrary(entries[start:], maxSize)
		if errors.Is(err, errMalformed) {
			return payload, nil
		}
		converted := ""
		if err == nil {
			converted, err = convert(code)
		}
		if err != nil {
			return nil, err
		}
		end := len(entries) - len(rest)
		if converted != code {
			if len(rewritten)+start-copiedSize+len(converted)+len(rest) > maxSize {
				return nil, ErrTooLarge
			}
			if rewritten, copiedSize = append(rewritten, entries[copiedSize:start]...), end; converted != "" {
				rewritten = binary.BigEndian.AppendUint32(append(rewritten, libraryOpcode, length32Marker), uint32(len(converted)))
				rewritten = append(rewritten, converted...)
			}
		}
		start = end
	}
	if copiedSize == 0 {
		return payload, nil
	}
	rewritten = append(rewritten, payload[copiedSize:checksumOffset]...)
	return binary.LittleEndian.AppendUint64(rewritten, computeChecksum(rewritten)), nil
}

// cutLibrary returns the code of the first library in entries, which is not empty, and the entries after it.
func cutLibrary(entries []byte, maxSize int) (code string, rest []byte, err error) {
	if len(entries) < 2 || entries[0] != libraryOpcode {
		return "", nil, errMalformed
	}
	rest = entries[1:]
	isCompressed := rest[0] == compressedMarker
	if isCompressed {
		rest = rest[1:]
	}
	storedSize, rest, ok := cutLength(rest)
	size := storedSize
	if ok && isCompressed {
		size, rest, ok = cutLength(rest)
	}
	switch {
	case !ok || storedSize > uint64(len(rest)):
		return "", nil, errMalformed
	case size > uint64(maxSize):
		return "", nil, ErrTooLarge
	}
	text := rest[:storedSize]
	if isCompressed {
		if text, ok = decompressLZF(text, int(size)); !ok {
			return "", nil, errMalformed
		}
	}
	return string(text), rest[storedSize:], nil
}

// cutLength returns the RDB length at the start of data, and the bytes after it.
func cutLength(data []byte) (length uint64, rest []byte, ok bool) {
	switch {
	case len(data) >= 1 && data[0]>>6 == 0:
		return uint64(data[0]), data[1:], true
	case len(data) >= 2 && data[0]>>6 == 1:
		return uint64(binary.BigEndian.Uint16(data) & (1<<14 - 1)), data[2:], true
	case len(data) >= 5 && data[0] == length32Marker:
		return uint64(binary.BigEndian.Uint32(data[1:])), data[5:], true
	case len(data) >= 9 && data[0] == length64Marker:
		return binary.BigEndian.Uint64(data[1:]), data[9:], true
	}
	return 0, nil, false
}

// decompressLZF returns the size bytes that input encodes. Each item starts with a control byte. If its upper three bits
// are 0, it precedes literal bytes. Otherwise they are the length of a back reference, which a second byte extends from 7.
func decompressLZF(input []byte, size int) (output []byte, ok bool) {
	for len(input) > 1 && len(output) < size {
		length, low := int(input[0]>>5), int(input[0]&0x1F)
		if input = input[1:]; length == 0 {
			if low >= len(input) {
				return nil, false
			}
			output, input = append(output, input[:low+1]...), input[low+1:]
			continue
		}
		if length == 7 {
			length, input = length+int(input[0]), input[1:]
		}
		if len(input) == 0 {
			return nil, false
		}
		start := len(output) - 1 - (low<<8 | int(input[0]))
		if input = input[1:]; start < 0 {
			return nil, false
		}
		for index := start; index < start+length+2; index++ { // the source may overlap the destination
			output = append(output, output[index])
		}
	}
	return output, len(input) == 0 && len(output) == size
}
