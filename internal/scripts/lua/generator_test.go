package lua

import (
	"math/rand/v2"
	"strings"
)

// grammar maps each nonterminal to its alternatives, whose symbols are separated by spaces. The first alternative
// terminates. Some alternatives are invalid in Lua 5.1, or in some contexts.
var grammar = map[string][]string{
	"BLOCK": {"", "STATEMENT", "STATEMENT BLOCK", "STATEMENT ; BLOCK", "STATEMENT STATEMENT", "return LIST", "STATEMENT return ;"},
	"BODY":  {"BLOCK", "BLOCK", "break", "if EXPRESSION then break ; end BLOCK"},
	"STATEMENT": {"a = 1", "TARGET = LIST", "TARGET , TARGET = LIST", "TARGET , TARGET , NAME = LIST", "CALL", "do BLOCK end",
		"local NAME", "local NAME , NAME = LIST", "local function NAME FUNCTION", "function NAME . NAME : NAME FUNCTION",
		"function NAME FUNCTION", "while EXPRESSION do BODY end", "repeat BODY until EXPRESSION", "if EXPRESSION then BLOCK end",
		"if EXPRESSION then BLOCK elseif EXPRESSION then BLOCK else BLOCK end", "for NAME , NAME in LIST do BODY end",
		"for NAME = EXPRESSION , EXPRESSION do BODY end", "for NAME = EXPRESSION , EXPRESSION , EXPRESSION do BODY end"},
	"FUNCTION":  {"( ) end", "( NAME ) BLOCK end", "( ... ) BLOCK end", "( NAME , NAME , ... ) BLOCK end"},
	"LIST":      {"EXPRESSION", "EXPRESSION", "EXPRESSION , LIST"},
	"TARGET":    {"NAME", "PREFIX . NAME", "PREFIX [ EXPRESSION ]", "NAME [ NAME ]"},
	"PREFIX":    {"NAME", "NAME", "TARGET", "CALL", "( EXPRESSION )"},
	"CALL":      {"NAME ( )", "PREFIX ARGUMENTS", "PREFIX : NAME ARGUMENTS"},
	"ARGUMENTS": {"( )", "( LIST )", "STRING", "{ FIELDS }"},
	"FIELDS":    {"", "FIELD", "FIELD , FIELDS", "FIELD ; FIELDS"},
	"FIELD":     {"EXPRESSION", "NAME = EXPRESSION", "[ EXPRESSION ] = EXPRESSION"},
	"EXPRESSION": {"ATOM", "ATOM", "PREFIX", "( EXPRESSION )", "{ FIELDS }", "function FUNCTION", "UNARY EXPRESSION",
		"EXPRESSION BINARY EXPRESSION", "EXPRESSION BINARY EXPRESSION", "EXPRESSION BINARY EXPRESSION"},
}

// terminals maps each token class to its tokens.
var terminals = map[string][]string{
	"NAME":   {"a", "a", "b", "c", "goto", "_G1", "arg", "self"},
	"ATOM":   {"a", "b", "goto", "nil", "true", "false", "...", "0", "1", "2", "0x1p4", "1e999", ".5", "'s'", "[[t]]"},
	"STRING": {"'s'", `"\x41\065"`, "[==[\n]]]==]", "'a\\\r\nb'"},
	"UNARY":  {"not", "-", "#"},
	"BINARY": {"and", "or", "and", "or", "..", "+", "-", "*", "/", "%", "^", "==", "~=", "<", "<=", ">", ">="},
}

var (
	separators = []string{"", "\n", "\r", "\r\n", "\n\r", "\t", "\f", "\v", " --[==== x ====]\n", " --[=[\n]]]=]", " --\xff\x00\r"}
	// mutations are inserted at any byte offset.
	mutations = strings.Split("; , ( ) { } [ ] [[ ]] [= = . .. ... : :: ::a:: goto break return end local // & ! != ~ \\ ' \" -- --[[ "+
		"\n \r \x00 \x1a \x1b \x85 \xa0 \xef\xbb\xbf 0x e 1 _ #! <const>", " ")
	numeralPieces = strings.Split("0 1 9 00 0x 0X . . e E p P + - f F _ x 308 1074 99999999999999999999 \x00 L", " ")
	stringPieces  = strings.Split("\\ \\ \\ a b f n r t v x z u{41} 0 25 256 9 \n \r \x00 \xff ' \" [ ] = ]] [[", " ")
)

// generator produces random Lua source.
type generator struct{ *rand.Rand }

func (g generator) pickOne(choices []string) string { return choices[g.IntN(len(choices))] }

func (g generator) joinPieces(pieces []string, maxCount int) string {
	var joined strings.Builder
	for range g.IntN(maxCount + 1) {
		joined.WriteString(g.pickOne(pieces))
	}
	return joined.String()
}

// expandSymbols returns tokens derived from the space-separated symbols, by at most depth nested choices.
func (g generator) expandSymbols(symbols string, depth int) (tokens []string) {
	for symbol := range strings.FieldsSeq(symbols) {
		switch alternatives := grammar[symbol]; {
		case terminals[symbol] != nil:
			tokens = append(tokens, g.pickOne(terminals[symbol]))
		case alternatives == nil:
			tokens = append(tokens, symbol)
		case depth <= 0 && symbol != "BODY":
			tokens = append(tokens, g.expandSymbols(alternatives[0], 0)...)
		default:
			tokens = append(tokens, g.expandSymbols(g.pickOne(alternatives), depth-1)...)
		}
	}
	return tokens
}

// generateSource returns a block with varied white space and up to two mutations.
func (g generator) generateSource() string {
	var builder strings.Builder
	builder.WriteString(g.pickOne([]string{"", "", "#!lua\n", "#!lua\r\n"}))
	for _, token := range g.expandSymbols("STATEMENT BLOCK", 5) {
		separator := " "
		if g.IntN(8) == 0 {
			separator = g.pickOne(separators)
		}
		builder.WriteString(token + separator)
	}
	source := builder.String()
	for range g.IntN(3) {
		start := findLexerStart([]byte(source)) + 1
		offset := start + g.IntN(len(source)-start+1)
		source = source[:offset] + g.joinPieces(mutations, 1) + source[min(len(source), offset+g.IntN(3)):]
	}
	return source
}

// generateLiteral returns text that resembles a numeral or a string.
func (g generator) generateLiteral() string {
	if g.IntN(2) == 0 {
		return g.pickOne([]string{"0x", "0x1", "1", "0", ".5"}) + g.joinPieces(numeralPieces, 4)
	}
	delimiters := strings.Fields(g.pickOne([]string{`' '`, `" "`, "[[ ]]", "[=[ ]=]"}))
	return delimiters[0] + g.joinPieces(stringPieces, 6) + delimiters[1]
}

// generatePaddedSource returns a function from a count to source that has that many extra arguments or nesting levels
// around one expression. The constant pool may be nearly too large for an instruction's operand.
func (g generator) generatePaddedSource() func(count int) string {
	prologue := "local a, b "
	if g.IntN(2) == 0 {
		prologue += "a = {" + repeatNumbered("%d.25,", maxOperandConstant-g.IntN(6)) + "} "
	}
	context := strings.Join(g.expandSymbols(g.pickOne([]string{
		"return @", "local NAME , NAME = LIST , @", "TARGET , TARGET , NAME = @", "TARGET = @", "PREFIX : NAME ( LIST , @ )",
		"for NAME = EXPRESSION , @ do end", "for NAME , NAME in LIST do a = @ end", "a = { FIELD , FIELD ; [ EXPRESSION ] = @ }",
		"a = EXPRESSION BINARY @", "repeat local c until @", "function a : b ( c , ... ) STATEMENT ; a = @ end",
	}), 3), " ")
	inner := strings.Join(g.expandSymbols(g.pickOne([]string{"EXPRESSION", "ATOM BINARY ATOM BINARY UNARY ATOM"}), g.IntN(5)), " ")
	padsLevels := g.IntN(4) == 0
	return func(count int) string {
		padded := "a(" + strings.Repeat("a,", count) + inner + ")"
		if padsLevels {
			padded = strings.Repeat("(", count) + inner + strings.Repeat(")", count)
		}
		return prologue + strings.Replace(context, "@", padded, 1)
	}
}
