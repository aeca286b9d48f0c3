package lua

import (
	"strconv"

	"github.com/yuin/gopher-lua/ast"
	"github.com/yuin/gopher-lua/parse"
)

// expression is a parsed expression, with the state of the registers that it occupies.
type expression struct {
	node ast.Expr
	operand
	// isAssignable is true for a variable or a field that is not in parentheses.
	isAssignable bool
}

// Operator precedences, from lowest to highest.
const (
	orPrecedence = iota + 1
	andPrecedence
	comparisonPrecedence
	concatenationPrecedence
	sumPrecedence
	productPrecedence
	unaryPrecedence
	powerPrecedence
)

type binaryOperator struct {
	text       string
	precedence int
}

var binaryOperators = map[int]binaryOperator{
	parse.TOr: {"or", orPrecedence}, parse.TAnd: {"and", andPrecedence},
	'<': {"<", comparisonPrecedence}, parse.TLte: {"<=", comparisonPrecedence}, parse.TEqeq: {"==", comparisonPrecedence},
	'>': {">", comparisonPrecedence}, parse.TGte: {">=", comparisonPrecedence}, parse.TNeq: {"~=", comparisonPrecedence},
	parse.T2Comma: {"..", concatenationPrecedence},
	'+':           {"+", sumPrecedence}, '-': {"-", sumPrecedence},
	'*': {"*", productPrecedence}, '/': {"/", productPrecedence}, '%': {"%", productPrecedence},
	'^': {"^", powerPrecedence},
}

func (p *parser) parseExpression() expression { return p.parseOperators(orPrecedence) }

// parsePushedExpression parses an expression whose value goes to the next free register.
func (p *parser) parsePushedExpression() ast.Expr {
	e := p.parseExpression()
	p.pushOperand(&e.operand)
	return e.node
}

// parseExpressionList pushes every expression but the last, whose operand it returns.
func (p *parser) parseExpressionList() (nodes []ast.Expr, last operand) {
	for {
		e := p.parseExpression()
		if nodes = append(nodes, e.node); !p.acceptToken(',') {
			return nodes, e.operand
		}
		p.pushOperand(&e.operand)
	}
}

// parseOperators parses an expression whose binary operators have at least minPrecedence.
func (p *parser) parseOperators(minPrecedence int) (e expression) {
	p.enterLevel()
	if kind := p.current.kind; kind == parse.TNot || kind == '-' || kind == '#' {
		e = p.parseUnaryOperator()
	} else {
		e = p.parseSimpleExpression()
	}
	for binaryOperators[p.current.kind].precedence >= minPrecedence {
		p.parseBinaryOperator(&e)
	}
	p.level--
	return e
}

func (p *parser) parseUnaryOperator() expression {
	kind := p.consumeToken().kind
	e := p.parseOperators(unaryPrecedence)
	line := e.node.Line()
	switch kind {
	case parse.TNot:
		p.applyNot(&e.operand)
		return expression{node: setLine(line, &ast.UnaryNotOpExpr{Expr: e.node}), operand: e.operand}
	case '-':
		if e.node = setLine(line, &ast.UnaryMinusOpExpr{Expr: e.node}); e.isNumeral() {
			e.number = -e.number
			return e
		}
	default:
		e.node = setLine(line, &ast.UnaryLenOpExpr{Expr: e.node})
	}
	p.loadRegister(&e.operand)
	p.releaseOperand(&e.operand)
	return expression{node: e.node}
}

// parseBinaryOperator parses an operator and its right operand, and replaces left with the result.
func (p *parser) parseBinaryOperator(left *expression) {
	kind, line := p.consumeToken().kind, left.node.Line()
	operator := binaryOperators[kind]
	minPrecedence := operator.precedence + 1
	if kind == parse.T2Comma || kind == '^' { // right-associative
		minPrecedence--
	}
	switch operator.precedence {
	case orPrecedence, andPrecedence:
		jumps := p.testCondition(&left.operand, kind == parse.TAnd)
		right := p.parseOperators(minPrecedence)
		p.readField(&right.operand)
		right.jumpsIfFalse = right.jumpsIfFalse || jumps && kind == parse.TAnd
		right.jumpsIfTrue = right.jumpsIfTrue || jumps && kind == parse.TOr
		left.node, left.operand = &ast.LogicalOpExpr{Operator: operator.text, Lhs: left.node, Rhs: right.node}, right.operand
	case comparisonPrecedence:
		p.loadRegisterOrConstant(&left.operand)
		right := p.parseOperators(minPrecedence)
		p.applyInstruction(&left.operand, &right.operand, comparisonOperand)
		left.node = &ast.RelationalOpExpr{Operator: operator.text, Lhs: left.node, Rhs: right.node}
	case concatenationPrecedence:
		p.pushOperand(&left.operand)
		right := p.parseOperators(minPrecedence)
		p.pushOperand(&right.operand)
		p.applyInstruction(&left.operand, &right.operand, computedOperand)
		left.node = &ast.StringConcatOpExpr{Lhs: left.node, Rhs: right.node}
	default:
		if !left.isNumeral() {
			p.loadRegisterOrConstant(&left.operand)
		}
		right := p.parseOperators(minPrecedence)
		p.applyArithmetic(kind, &left.operand, &right.operand)
		left.node = &ast.ArithmeticOpExpr{Operator: operator.text, Lhs: left.node, Rhs: right.node}
	}
	left.node.SetLine(line)
}

// parseSimpleExpression parses an expression without operators. The Value of a NumberExpr is decimal, whatever the source
// has, and an integer below 1e17 has only digits.
func (p *parser) parseSimpleExpression() (e expression) {
	first := p.current
	switch first.kind {
	case parse.TNumber:
		e.kind = numberOperand
		e.number, _ = decodeNumeral(p.getText(first))
		e.node = &ast.NumberExpr{Value: strconv.FormatFloat(e.number, 'g', 17, 64)}
	case parse.TString:
		e = p.newString(first.line, decodeString(p.getText(first)))
	case parse.TNil:
		e.node, e.kind = &ast.NilExpr{}, nilOperand
	case parse.TTrue:
		e.node, e.kind = &ast.TrueExpr{}, trueOperand
	case parse.TFalse:
		e.node, e.kind = &ast.FalseExpr{}, falseOperand
	case parse.T3Comma:
		if e.node = (&ast.Comma3Expr{}); !p.isVariadic {
			p.reportError(`"..." is outside a function that takes it`)
		}
	case '{':
		return p.parseTable()
	case parse.TFunction:
		return expression{node: p.parseFunctionBody(p.consumeToken().line)}
	default:
		return p.parseSuffixedExpression()
	}
	e.node.SetLine(p.consumeToken().line)
	return e
}

func (p *parser) newString(line int, value string) expression {
	return expression{node: setLine(line, &ast.StringExpr{Value: value}), operand: p.poolString(value)}
}

func (p *parser) parseVariable() expression {
	line, name := p.current.line, p.expectName()
	return expression{node: setLine(line, &ast.IdentExpr{Value: name}), operand: p.resolveName(name), isAssignable: true}
}

// parsePrimaryExpression parses a variable, or an expression in parentheses.
func (p *parser) parsePrimaryExpression() expression {
	line := p.current.line
	if !p.acceptToken('(') {
		if p.current.kind != parse.TIdent {
			p.reportNearToken("")
		}
		return p.parseVariable()
	}
	e := p.parseExpression()
	p.expectToken(")")
	p.readField(&e.operand)
	switch node := e.node.(type) {
	case *ast.FuncCallExpr:
		node.AdjustRet, line = true, node.Line()
	case *ast.Comma3Expr:
		node.AdjustRet = true
	}
	return expression{node: setLine(line, e.node), operand: e.operand}
}

// parseSuffixedExpression parses a primary expression with its field accesses and calls.
func (p *parser) parseSuffixedExpression() expression {
	e := p.parsePrimaryExpression()
	for {
		switch p.current.kind {
		case '.':
			p.consumeToken()
			p.parseFieldName(&e)
		case '[':
			p.loadRegister(&e.operand)
			p.applyIndex(&e, p.parseIndex())
		case ':':
			p.consumeToken()
			call := &ast.FuncCallExpr{Receiver: e.node, Method: p.expectName()}
			method := p.poolString(call.Method)
			p.pushOperand(&e.operand)
			p.reserveRegisters(1) // for the receiver
			p.loadRegisterOrConstant(&method)
			p.releaseOperand(&method)
			p.parseArguments(&e, call)
			p.registerCount--
		case '(', '{', parse.TString:
			p.pushOperand(&e.operand)
			p.parseArguments(&e, &ast.FuncCallExpr{Func: e.node})
		default:
			return e
		}
	}
}

// parseFieldName parses and returns a name, and replaces table with the access of that field.
func (p *parser) parseFieldName(table *expression) string {
	p.loadRegister(&table.operand)
	line, name := p.current.line, p.expectName()
	p.applyIndex(table, p.newString(line, name))
	return name
}

// parseIndex parses "[ expression ]".
func (p *parser) parseIndex() expression {
	p.consumeToken()
	key := p.parseExpression()
	p.expectToken("]")
	return key
}

func (p *parser) applyIndex(table *expression, key expression) {
	p.indexOperand(&table.operand, key.operand)
	table.node, table.isAssignable = setLine(table.node.Line(), &ast.AttrGetExpr{Object: table.node, Key: key.node}), true
}

// parseArguments parses the arguments of call, and replaces callee, which is pushed, with call.
func (p *parser) parseArguments(callee *expression, call *ast.FuncCallExpr) {
	registerCount := p.registerCount
	if kind := p.current.kind; kind == '{' || kind == parse.TString {
		only := p.parseSimpleExpression()
		p.pushOperand(&only.operand)
		call.Args = []ast.Expr{only.node}
	} else {
		if kind == '(' && p.line != p.previousLine {
			p.reportNearToken(`ambiguous syntax: move "(" to the previous line for a call, or put ";" before it`)
		}
		if p.expectToken("("); p.current.kind != ')' {
			var last operand
			call.Args, last = p.parseExpressionList()
			p.pushOperand(&last)
		}
		p.expectToken(")")
	}
	p.registerCount = registerCount
	callee.node, callee.isAssignable = setLine(callee.node.Line(), call), false
}

func (p *parser) parseTable() expression {
	// The compiler keeps this many list items in registers before it stores them.
	const itemsPerFlush = 50
	table := setLine(p.consumeToken().line, &ast.TableExpr{})
	e := expression{node: table}
	p.pushOperand(&e.operand)
	registerCount := p.registerCount
	for hasNext := true; hasNext && p.current.kind != '}'; hasNext = p.acceptToken(',') || p.acceptToken(';') {
		if field := p.parseTableField(); !p.discardsTree {
			table.Fields = append(table.Fields, field)
		}
		if p.registerCount == registerCount+itemsPerFlush {
			p.registerCount = registerCount
		}
	}
	p.expectToken("}")
	p.registerCount = registerCount
	return e
}

// parseTableField parses one field of a table constructor. A list item stays pushed.
func (p *parser) parseTableField() *ast.Field {
	if p.current.kind == parse.TIdent {
		p.lookahead, p.hasLookahead = p.scanToken(), true
		// The lookahead hides the line break of an ambiguous call, but not once the name is in a hook.
		p.isNearLimit = p.isNearLimit || p.lookahead.kind == '(' && p.line != p.current.line
	}
	var key expression
	switch line := p.current.line; {
	case p.current.kind == '[':
		key = p.parseIndex()
	case p.hasLookahead && p.lookahead.kind == '=':
		key = p.newString(line, p.expectName())
	default:
		return &ast.Field{Value: p.parsePushedExpression()}
	}
	p.expectToken("=")
	p.loadRegisterOrConstant(&key.operand)
	value := p.parseExpression()
	p.applyInstruction(&key.operand, &value.operand, computedOperand)
	return &ast.Field{Key: key.node, Value: value.node}
}
