package compute

import (
	"strconv"

	"github.com/slotwise/slotwise/internal/resp"
)

// A probe reads the size of a key and, within these limits, its value.
const (
	probeMemberCount = 256
	probeByteCount   = 64 << 10
)

// keyType holds the commands that read one type of key. Each is a name and the arguments that follow the key.
type keyType struct {
	// readSize and readPrefix are nil if the whole value is read at once.
	readSize, readPrefix, readAll []string
	// lookupName is the command that looks up given members. It is empty for a string.
	lookupName string
	// hasScores: readPrefix and readAll give a score after each member.
	hasScores bool
}

var (
	setType = &keyType{
		readSize:   []string{"SCARD"},
		readPrefix: []string{"SRANDMEMBER", strconv.Itoa(probeMemberCount)},
		readAll:    []string{"SMEMBERS"},
		lookupName: "SMISMEMBER",
	}
	sortedSetType = &keyType{
		readSize:   []string{"ZCARD"},
		readPrefix: []string{"ZRANGE", "0", strconv.Itoa(probeMemberCount - 1), "WITHSCORES"},
		readAll:    []string{"ZRANGE", "0", "-1", "WITHSCORES"},
		lookupName: "ZMSCORE",
		hasScores:  true,
	}
	stringType = &keyType{
		readSize:   []string{"STRLEN"},
		readPrefix: []string{"GETRANGE", "0", strconv.Itoa(probeByteCount - 1)},
		readAll:    []string{"GET"},
	}
	// hyperLogLogType has no probe, since GETRANGE does not distinguish an empty string from a missing key.
	hyperLogLogType = &keyType{readAll: []string{"GET"}}
)

// sourceState is what is known of a source once its queries have been answered.
type sourceState uint8

const (
	probed      sourceState = iota // the type and size
	typeChecked                    // only while queries are pending: a probe that follows TYPE
	loaded                         // reply has the whole value
	lookedUp                       // reply has an element for each member of another source
	wrongType
)

// source is one distinct key that an operation reads.
type source struct {
	key []byte
	// expectedType is tried first, and actualType is the one being read. They differ for a set that is an input of a
	// sorted-set command.
	expectedType, actualType *keyType
	state                    sourceState
	// queries are the reads of the current round.
	queries []Query
	// size counts members or bytes. It is exact if state is loaded, and otherwise that of the latest probe.
	size int
	// bytesPerMember is the mean in the reply to a probe that did not read the whole value.
	bytesPerMember int
	reply          []byte
	// candidates is the source whose members were looked up, if state is lookedUp.
	candidates *source
}

func (s *source) reset() {
	*s = source{key: s.key, expectedType: s.expectedType}
	s.requestProbe(s.expectedType)
}

func (s *source) isString() bool { return s.actualType.lookupName == "" }

// addQuery adds command, with the key after its name, to the current round. The reply should have expectedSize.
func (s *source) addQuery(command []string, expectedSize int) {
	frame := resp.Command(append([]string{command[0], string(s.key)}, command[1:]...)...)
	query := Query{Key: s.key, Frame: frame, ByteCount: expectedSize}
	if !s.isString() {
		query.ElementCount, query.ByteCount = expectedSize, expectedSize*s.bytesPerMember
	}
	s.queries = append(s.queries, query)
}

func (s *source) requestProbe(t *keyType) {
	s.actualType, s.state = t, probed
	if t.readPrefix == nil {
		s.requestValue()
		return
	}
	s.addQuery(t.readSize, 0)
	s.addQuery(t.readPrefix, 0)
}

// requestValue reads the whole value, unless the source has it.
func (s *source) requestValue() {
	if s.state == probed {
		s.state = loaded
		s.addQuery(s.actualType.readAll, s.size)
	}
}

// requestLookup looks up each member of candidates, which is loaded and not empty.
func (s *source) requestLookup(candidates *source) {
	frame := resp.AppendHeader(make([]byte, 0, len(candidates.reply)+len(s.key)+64), '*', 2+candidates.size)
	frame = resp.AppendBulk(resp.AppendBulk(frame, []byte(s.actualType.lookupName)), s.key)
	for name := range candidates.iterateMembers {
		frame = resp.AppendBulk(frame, name)
	}
	s.state, s.candidates = lookedUp, candidates
	s.queries = append(s.queries, Query{Key: s.key, Frame: frame, ElementCount: candidates.size, ByteCount: candidates.size * maxDoubleSize})
}

// consumeReplies takes the replies to the source's queries from the start of replies, and returns the rest. It adds
// queries only to probe the key as another type.
func (s *source) consumeReplies(replies [][]byte) (rest [][]byte) {
	replies, rest = replies[:len(s.queries)], replies[len(s.queries):]
	if s.queries = nil; len(replies) == 0 {
		return rest
	}
	s.reply = replies[len(replies)-1]
	switch {
	case resp.IsError(s.reply):
		s.handleWrongType(replies)
	case s.state == loaded:
		s.size = s.measureReply()
	case s.state != lookedUp:
		s.recordProbe(replies[len(replies)-2])
	}
	return rest
}

// recordProbe takes the reply to readSize, which is only a hint: the key may have changed before readPrefix ran.
func (s *source) recordProbe(sizeReply []byte) {
	limit := probeMemberCount
	if s.isString() {
		limit = probeByteCount
	}
	if s.state, s.size = loaded, s.measureReply(); s.size >= limit {
		s.bytesPerMember = len(s.reply)/s.size + 1
		s.state, s.size, s.reply = probed, max(s.size, int(resp.Int(sizeReply))), nil
	}
}

// handleWrongType follows a WRONGTYPE reply. A sorted-set command also accepts a set, so only TYPE can prove that
// its input is neither.
func (s *source) handleWrongType(replies [][]byte) {
	switch {
	case s.expectedType != sortedSetType:
		s.state = wrongType
	case s.state != typeChecked:
		s.addQuery([]string{"TYPE"}, 0)
		s.requestProbe(setType)
		s.state = typeChecked
	default:
		s.state = wrongType
		if name := string(resp.Text(replies[0])); name == "zset" || name == "set" || name == "none" {
			s.requestProbe(sortedSetType)
		}
	}
}

// measureReply returns the number of bytes or members in the reply to readPrefix or readAll.
func (s *source) measureReply() int {
	if s.isString() {
		return len(s.getText())
	}
	count, frames := resp.Contents(s.reply)
	if s.actualType.hasScores && count > 0 && frames[0] != '*' { // RESP2 does not nest the pairs
		return count / 2
	}
	return count
}

// getText returns the value of a loaded string, which is empty for a missing key.
func (s *source) getText() []byte {
	if resp.IsNull(s.reply) {
		return nil
	}
	return resp.Text(s.reply)
}

// setScoreText is the score of each member of a set.
var setScoreText = []byte("1")

// iterateMembers yields each member of a loaded collection, and its unparsed score.
func (s *source) iterateMembers(yield func(name, scoreText []byte) bool) {
	_, frames := resp.Contents(s.reply)
	for range s.size {
		var name []byte
		scoreText := setScoreText
		if frames[0] == '*' {
			_, frames = resp.Contents(frames)
		}
		if name, frames = cutText(frames); s.actualType.hasScores {
			scoreText, frames = cutText(frames)
		}
		if !yield(name, scoreText) {
			return
		}
	}
}

// iterateLookups yields the index of each candidate that a lookup has found, and its unparsed score.
func (s *source) iterateLookups(yield func(index int, scoreText []byte) bool) {
	count, frames := resp.Contents(s.reply)
	for index := range count {
		var element []byte
		element, frames = resp.Cut(frames)
		// SMISMEMBER answers 1 for a member, which is also the score of a set's member.
		if !resp.IsNull(element) && string(element) != ":0\r\n" && !yield(index, resp.Text(element)) {
			return
		}
	}
}

func cutText(frames []byte) (text, rest []byte) {
	first, rest := resp.Cut(frames)
	return resp.Text(first), rest
}
