package values

import (
	"cmp"
	"strconv"
	"strings"

	"github.com/slotwise/slotwise/internal/resp"
)

// StreamID is the ID of a stream entry.
type StreamID struct{ Milliseconds, Sequence uint64 }

// ParseStreamID parses an ID whose sequence number is optional.
func ParseStreamID(text string) (id StreamID, isValid bool) {
	first, second, _ := strings.Cut(text, "-")
	milliseconds, firstErr := strconv.ParseUint(first, 10, 64)
	sequence, secondErr := strconv.ParseUint(cmp.Or(second, "0"), 10, 64)
	return StreamID{milliseconds, sequence}, firstErr == nil && secondErr == nil
}

// ParseIDReply returns the ID in a string reply, or 0-0 for a null.
func ParseIDReply(reply []byte) StreamID {
	id, _ := ParseStreamID(string(resp.Text(reply)))
	return id
}

func (id StreamID) formatID() []byte {
	return strconv.AppendUint(append(strconv.AppendUint(nil, id.Milliseconds, 10), '-'), id.Sequence, 10)
}

func (id StreamID) String() string { return string(id.formatID()) }

// CompareTo returns -1, 0 or 1 if id is below, equal to or above other.
func (id StreamID) CompareTo(other StreamID) int {
	return cmp.Or(cmp.Compare(id.Milliseconds, other.Milliseconds), cmp.Compare(id.Sequence, other.Sequence))
}

// GetSuccessor returns the lowest ID above id, since exclusive ranges need Redis 6.2. The highest ID has none.
func (id StreamID) GetSuccessor() StreamID {
	if id.Sequence++; id.Sequence == 0 {
		id.Milliseconds++
	}
	return id
}
