package lua

import (
	"bytes"
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/yuin/gopher-lua/parse"
)

// token is a Lua token and its position in the source.
type token struct {
	// kind is a token constant of package parse, or the byte of a one-character token.
	kind int
	// line is the line on which the token begins.
	offset, line, length int
	// closerIndex is the index of the token that closes a bracket or a block. Only tokenizeSource sets it.
	closerIndex int
}

// keywordKinds holds the reserved words of Lua 5.1, in which goto is an identifier.
var keywordKinds = map[string]int{
	"and": parse.TAnd, "break": parse.TBreak, "do": parse.TDo, "else": parse.TElse, "elseif": parse.TElseIf,
	"end": parse.TEnd, "false": parse.TFalse, "for": parse.TFor, "function": parse.TFunction, "if": parse.TIf,
	"in": parse.TIn, "local": parse.TLocal, "nil": parse.TNil, "not": parse.TNot, "or": parse.TOr,
	"repeat": parse.TRepeat, "return": parse.TReturn, "then": parse.TThen, "true": parse.TTrue,
	"until": parse.TUntil, "while": parse.TWhile,
}

// comparisonKinds maps the first byte of each two-character comparison operator to its kind.
var comparisonKinds = map[byte]int{'=': parse.TEqeq, '~': parse.TNeq, '<': parse.TLte, '>': parse.TGte}

// lexer splits source into the same tokens as the servers' Lua 5.1 lexer does in the C locale.
type lexer struct {
	source       []byte
	offset, line int
	// err is the first error. Every later token is parse.EOF.
	err error
}

func newLexer(source []byte) lexer {
	return lexer{source: source, offset: findLexerStart(source), line: 1}
}

// FindCodeEnd returns the offset in source that follows its last valid token, or 0 if it has none.
func FindCodeEnd(source []byte) (end int) {
	l := newLexer(source)
	for l.scanToken().kind != parse.EOF {
		end = l.offset
	}
	return end
}

// reportError records a *SyntaxError on the current line, unless there is one, and skips the rest of the source.
func (l *lexer) reportError(format string, arguments ...any) {
	if l.err == nil {
		l.err = &SyntaxError{Line: l.line, Message: fmt.Sprintf(format, arguments...)}
	}
	l.offset = len(l.source)
}

// getText returns the source bytes of t.
func (l *lexer) getText(t token) []byte { return l.source[t.offset:][:t.length] }

// scanToken returns the next token. Afterwards l.line is the line on which that token ends.
func (l *lexer) scanToken() token {
	l.skipSpaceAndComments()
	t := token{offset: l.offset, line: l.line}
	if t.kind = l.scanKind(); l.err != nil {
		t.kind = parse.EOF
	}
	t.length = l.offset - t.offset
	return t
}

// scanKind consumes the token at l.offset, and returns its kind.
func (l *lexer) scanKind() int {
	start := l.offset
	if start == len(l.source) {
		return parse.EOF
	}
	first := l.source[start]
	switch {
	case isDigit(first), first == '.' && start+1 < len(l.source) && isDigit(l.source[start+1]):
		l.skipNumeral()
		return parse.TNumber
	case isWordByte(first):
		l.skipWhile(isWordByte)
		if kind, isKeyword := keywordKinds[string(l.source[start:l.offset])]; isKeyword {
			return kind
		}
		return parse.TIdent
	case first == '"', first == '\'':
		l.skipQuotedString()
		return parse.TString
	case first == '[' && l.skipLongBracket("string"):
		return parse.TString
	}
	l.offset++
	switch {
	case first == '[' && l.skipOneOf("="):
		l.reportError("invalid long string delimiter")
	case first == '.' && l.skipOneOf(".\x00"):
		if l.skipOneOf(".\x00") {
			return parse.T3Comma
		}
		return parse.T2Comma
	case comparisonKinds[first] != 0 && l.skipOneOf("="):
		return comparisonKinds[first]
	}
	return int(first)
}

func isDigit(b byte) bool    { return '0' <= b && b <= '9' }
func isWordByte(b byte) bool { return isDigit(b) || 'a' <= b|0x20 && b|0x20 <= 'z' || b == '_' }

func (l *lexer) skipWhile(matches func(byte) bool) {
	for l.offset < len(l.source) && matches(l.source[l.offset]) {
		l.offset++
	}
}

// skipOneOf consumes the next byte if it is in set. Some sets include NUL: the servers test them with strchr, which also
// matches the terminator.
func (l *lexer) skipOneOf(set string) bool {
	if l.offset == len(l.source) || strings.IndexByte(set, l.source[l.offset]) < 0 {
		return false
	}
	l.offset++
	return true
}

// measureLineBreak returns the length of the CR, LF, CR LF or LF CR that text begins with, or 0.
func measureLineBreak(text []byte) int {
	switch {
	case len(text) == 0 || text[0] != '\r' && text[0] != '\n':
		return 0
	case len(text) > 1 && text[0]^text[1] == '\r'^'\n':
		return 2
	}
	return 1
}

func (l *lexer) skipLineBreak() bool {
	length := measureLineBreak(l.source[l.offset:])
	l.offset, l.line = l.offset+length, l.line+min(length, 1)
	return length > 0
}

func (l *lexer) skipSpaceAndComments() {
	for {
		switch {
		case l.skipOneOf(" \t\f\v"), l.skipLineBreak():
		case bytes.HasPrefix(l.source[l.offset:], []byte("--")):
			if l.offset += len("--"); !l.skipLongBracket("comment") {
				l.skipWhile(func(b byte) bool { return b != '\r' && b != '\n' })
			}
		default:
			return
		}
	}
}

// skipLongBracket consumes the long string or comment, as noun says, that begins at l.offset, if there is one. It
// accepts a nested "[[", which only a server compiled with LUA_COMPAT_LSTR rejects.
func (l *lexer) skipLongBracket(noun string) bool {
	start, startLine := l.offset, l.line
	if !l.skipOneOf("[") {
		return false
	}
	l.skipWhile(func(b byte) bool { return b == '=' })
	level := l.offset - start - 1
	if !l.skipOneOf("[") {
		l.offset = start
		return false
	}
	for l.offset < len(l.source) {
		switch {
		case l.skipLineBreak():
		case l.skipOneOf("]"):
			levelStart := l.offset
			if l.skipWhile(func(b byte) bool { return b == '=' }); l.offset-levelStart == level && l.skipOneOf("]") {
				return true
			}
		default:
			l.offset++
		}
	}
	l.reportError("unfinished long %s from line %d", noun, startLine)
	return true
}

func (l *lexer) skipQuotedString() {
	quote := l.source[l.offset]
	for l.offset++; l.offset < len(l.source) && measureLineBreak(l.source[l.offset:]) == 0; {
		current := l.source[l.offset]
		if l.offset++; current == quote {
			return
		}
		if current == '\\' && l.offset < len(l.source) && !l.skipLineBreak() {
			value, length := decodeEscape(l.source[l.offset:])
			if l.offset += length; value > 0xff {
				l.reportError(`escape sequence \%d is greater than 255`, value)
			}
		}
	}
	l.reportError("unfinished string")
}

// decodeEscape returns the value and length of the escape sequence at the start of text, which follows a backslash and
// is not empty. An unknown sequence such as \x stands for its letter.
func decodeEscape(text []byte) (value, length int) {
	for ; length < min(3, len(text)) && isDigit(text[length]); length++ {
		value = 10*value + int(text[length]-'0')
	}
	if length > 0 {
		return value, length
	}
	if length = measureLineBreak(text); length > 0 {
		return '\n', length
	}
	if index := strings.IndexByte("abfnrtv", text[0]); index >= 0 {
		return int("\a\b\f\n\r\t\v"[index]), 1
	}
	return int(text[0]), 1
}

// decodeString returns the value of literal, the text of a string token.
func decodeString(literal []byte) string {
	isLong, delimiterLength := literal[0] == '[', 1
	if isLong {
		delimiterLength = bytes.IndexByte(literal[1:], '[') + 2
	}
	text := literal[delimiterLength : len(literal)-delimiterLength]
	text = text[measureLineBreak(text):]
	var decoded strings.Builder
	decoded.Grow(len(text))
	for len(text) > 0 {
		value, length := int(text[0]), 1
		if breakLength := measureLineBreak(text); breakLength > 0 {
			value, length = '\n', breakLength
		} else if value == '\\' && !isLong {
			text = text[1:]
			value, length = decodeEscape(text)
		}
		decoded.WriteByte(byte(value))
		text = text[length:]
	}
	return decoded.String()
}

func (l *lexer) skipNumeral() {
	start := l.offset
	l.skipWhile(func(b byte) bool { return isDigit(b) || b == '.' })
	if l.skipOneOf("Ee\x00") {
		l.skipOneOf("+-\x00")
	}
	l.skipWhile(isWordByte)
	if _, isValid := decodeNumeral(l.source[start:l.offset]); !isValid {
		l.reportError("malformed number near %.40q", l.source[start:l.offset])
	}
}

// decodeNumeral returns the value that strtod gives for numeral, the text of a number token.
func decodeNumeral(numeral []byte) (value float64, isValid bool) {
	numeral, _, _ = bytes.Cut(numeral, []byte{0})
	text := string(numeral)
	if strings.ContainsAny(text, "xX") && !strings.ContainsAny(text, "pP") {
		text += "p0" // ParseFloat requires the exponent of a hexadecimal numeral
	}
	value, err := strconv.ParseFloat(text, 64)
	return value, (err == nil || errors.Is(err, strconv.ErrRange)) && !strings.Contains(text, "_")
}
