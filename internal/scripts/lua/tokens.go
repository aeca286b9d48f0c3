package lua

import (
	"github.com/yuin/gopher-lua/parse"
)

// tokenList holds all tokens of one source.
type tokenList struct {
	all []token
	// wordTokens are the indexes in all of the identifiers and strings.
	wordTokens []int
}

// maxOpenBlocks limits nested brackets and blocks. It is far more than any server compiles.
const maxOpenBlocks = 1000

// closingTokens maps each token kind that opens a bracket or block to the kind that closes it.
var closingTokens = map[int]int{
	'(': ')', '[': ']', '{': '}',
	parse.TFunction: parse.TEnd, parse.TDo: parse.TEnd, parse.TIf: parse.TEnd, parse.TRepeat: parse.TUntil,
}

// scanTokens calls visit with each token of source, without closerIndex, and the index of the token that it closes or
// -1. It stores only the open brackets and blocks, and returns a *SyntaxError if they are unbalanced.
func scanTokens(source []byte, visit func(current token, closes int)) error {
	type opener struct{ index, line, closer int }
	var open []opener
	l := newLexer(source)
	for index := 0; ; index++ {
		current, closes := l.scanToken(), -1
		switch current.kind {
		case parse.EOF:
			if l.err == nil && len(open) > 0 {
				return &SyntaxError{Line: open[0].line, Message: "a bracket or block is never closed"}
			}
			return l.err
		case ')', ']', '}', parse.TEnd, parse.TUntil:
			last := len(open) - 1
			if last < 0 || open[last].closer != current.kind {
				return &SyntaxError{Line: current.line, Message: "a bracket or block is closed in the wrong order"}
			}
			closes, open = open[last].index, open[:last]
		default:
			if closer, isOpener := closingTokens[current.kind]; isOpener {
				if len(open) == maxOpenBlocks {
					return &SyntaxError{Line: current.line, Message: "brackets and blocks are nested too deeply"}
				}
				open = append(open, opener{index, current.line, closer})
			}
		}
		visit(current, closes)
	}
}

// tokenizeSource returns the tokens of source, or the error of scanTokens.
func tokenizeSource(source []byte) (*tokenList, error) {
	const usualTokenBytes = 4
	t := &tokenList{all: make([]token, 0, len(source)/usualTokenBytes)}
	return t, scanTokens(source, func(current token, closes int) {
		if closes >= 0 {
			t.all[closes].closerIndex = len(t.all)
		}
		if current.kind == parse.TIdent || current.kind == parse.TString {
			t.wordTokens = append(t.wordTokens, len(t.all))
		}
		t.all = append(t.all, current)
	})
}

// matchKinds reports whether the tokens starting at index have the given kinds.
func (t *tokenList) matchKinds(index int, kinds ...int) bool {
	for i, kind := range kinds {
		if index+i >= len(t.all) || t.all[index+i].kind != kind {
			return false
		}
	}
	return true
}

// findArgumentList returns the index of the "(" that opens the arguments of the callee that starts at index.
func (t *tokenList) findArgumentList(index int) (int, bool) {
	for index++; index < len(t.all); index++ {
		switch t.all[index].kind {
		case '(':
			return index, true
		case '[':
			index = t.all[index].closerIndex
		case '.', ')', parse.TIdent:
		default:
			return 0, false
		}
	}
	return 0, false
}

// findDelimiters returns the source offsets of the parentheses and commas of the argument list at token index open.
func (t *tokenList) findDelimiters(open int) []int {
	offsets, end := []int{t.all[open].offset}, t.all[open].closerIndex
	for index := open + 1; index < end; index = max(index, t.all[index].closerIndex) + 1 {
		if t.matchKinds(index, ',') {
			offsets = append(offsets, t.all[index].offset)
		}
	}
	return append(offsets, t.all[end].offset)
}

// VisitListStrings calls visit with the line and value of each string that begins a list item of a table constructor. It
// stops at an invalid token or an unbalanced bracket.
func VisitListStrings(source []byte, visit func(line int, text string)) {
	var openKinds []int
	previousKind := 0
	_ = scanTokens(source, func(current token, closes int) {
		switch {
		case closes >= 0:
			openKinds = openKinds[:len(openKinds)-1]
		case closingTokens[current.kind] != 0:
			openKinds = append(openKinds, current.kind)
		case current.kind == parse.TString && len(openKinds) > 0 && openKinds[len(openKinds)-1] == '{' &&
			(previousKind == '{' || previousKind == ',' || previousKind == ';'):
			visit(current.line, decodeString(source[current.offset:][:current.length]))
		}
		previousKind = current.kind
	})
}
