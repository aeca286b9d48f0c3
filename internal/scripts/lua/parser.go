package lua

import (
	"fmt"
	"slices"

	"github.com/yuin/gopher-lua/ast"
	"github.com/yuin/gopher-lua/parse"
)

// maxSyntaxLevels is the servers' limit of nested blocks and expressions. It bounds the parser's recursion.
const maxSyntaxLevels = 200

// controlVariableCount is the number of hidden locals of a for loop.
const controlVariableCount = 3

// parser builds gopher-lua's syntax tree by recursive descent. gopher-lua's own parser accepts another language than
// the servers, has none of their limits, and takes no external lexer.
//
// After an error the current token is always parse.EOF, so every loop ends.
type parser struct {
	lexer
	*frame
	current token
	// lookahead is the token after current, if hasLookahead is set.
	lookahead    token
	hasLookahead bool
	// previousLine is the lexer's line before current was consumed from it or from lookahead.
	previousLine int
	level        int
	// discardsTree omits statements and table fields from the tree, which saves their memory.
	discardsTree bool
	// isNearLimit is true if inserting hooks and a prologue may make the source invalid.
	isNearLimit bool
}

// CheckSyntax returns a *SyntaxError if the servers cannot compile source, which may begin with a "#!" line.
func CheckSyntax(source []byte) error {
	p := parser{lexer: newLexer(source), discardsTree: true}
	p.parseChunk()
	return p.err
}

// parseSource returns the top-level statements of source and parser.isNearLimit, or the error of CheckSyntax.
func parseSource(source []byte) (statements []ast.Stmt, isNearLimit bool, err error) {
	p := parser{lexer: newLexer(source)}
	statements = p.parseChunk()
	return statements, p.isNearLimit, p.err
}

func (p *parser) parseChunk() []ast.Stmt {
	p.frame = &frame{reporter: p, visible: map[string]*localVariable{}, isVariadic: true}
	p.consumeToken()
	statements := p.parseStatements()
	if p.current.kind != parse.EOF {
		p.reportNearToken("the end of the code expected")
	}
	return statements
}

// consumeToken returns the current token and moves to the next.
func (p *parser) consumeToken() token {
	consumed := p.current
	p.previousLine = p.line
	if p.hasLookahead {
		p.current, p.hasLookahead = p.lookahead, false
	} else {
		p.current = p.scanToken()
	}
	return consumed
}

// acceptToken consumes the current token if it has the given kind.
func (p *parser) acceptToken(kind int) bool {
	matches := p.current.kind == kind
	if matches {
		p.consumeToken()
	}
	return matches
}

// expectToken consumes text, a keyword or one character, and returns its line.
func (p *parser) expectToken(text string) int {
	kind, isKeyword := keywordKinds[text]
	if !isKeyword {
		kind = int(text[0])
	}
	if p.current.kind != kind {
		p.reportNearToken(fmt.Sprintf("%q expected", text))
	}
	return p.consumeToken().line
}

func (p *parser) expectName() string {
	if p.current.kind != parse.TIdent {
		p.reportNearToken("a name expected")
	}
	return string(p.getText(p.consumeToken()))
}

// reportNearToken reports a syntax error at the current token. cause may be empty.
func (p *parser) reportNearToken(cause string) {
	message := fmt.Sprintf("syntax error near %.40q", p.getText(p.current))
	if p.current.kind == parse.EOF {
		message, p.line = "syntax error at the end of the code", p.previousLine
	}
	if cause != "" {
		message += ": " + cause
	}
	p.reportError("%s", message)
	p.current.kind, p.hasLookahead = parse.EOF, false
}

// recordUsage updates isNearLimit. Hooks add up to two levels or registers to each one of the source.
func (p *parser) recordUsage(count, limit int) { p.isNearLimit = p.isNearLimit || count > limit/4 }

// enterLevel increments p.level. The caller decrements it afterwards.
func (p *parser) enterLevel() {
	p.level++
	if p.recordUsage(p.level, maxSyntaxLevels); p.level > maxSyntaxLevels {
		p.reportNearToken("blocks and expressions are nested more than 200 levels deep")
	}
}

// setLine sets the line of node, and returns node.
func setLine[Node ast.PositionHolder](line int, node Node) Node {
	node.SetLine(line)
	return node
}

func (p *parser) isAtBlockEnd() bool {
	kind := p.current.kind
	return kind == parse.EOF || kind == parse.TEnd || kind == parse.TElse || kind == parse.TElseIf || kind == parse.TUntil
}

// parseStatements parses statements up to the end of the block, and leaves their locals in scope.
func (p *parser) parseStatements() (statements []ast.Stmt) {
	p.enterLevel()
	for isLast := false; !isLast && !p.isAtBlockEnd(); {
		first := p.current
		isLast = first.kind == parse.TReturn || first.kind == parse.TBreak
		if statement := setLine(first.line, p.parseStatement()); !p.discardsTree {
			statements = append(statements, statement)
		}
		p.acceptToken(';')
		p.registerCount = len(p.locals)
	}
	p.level--
	return statements
}

func (p *parser) parseBlock() []ast.Stmt {
	defer p.closeScope(len(p.locals))
	return p.parseStatements()
}

// parseLoopBody parses "do block end", in which names are locals. Any control variables come first, and have registers.
func (p *parser) parseLoopBody(names ...string) []ast.Stmt {
	defer p.closeScope(len(p.locals))
	p.declareLocals(names...)
	p.reserveRegisters(max(0, len(names)-controlVariableCount))
	p.expectToken("do")
	p.loopDepth++
	body := p.parseStatements()
	p.loopDepth--
	p.expectToken("end")
	return body
}

func (p *parser) parseCondition() ast.Expr {
	condition := p.parseExpression()
	p.testCondition(&condition.operand, true)
	return condition.node
}

func (p *parser) parseStatement() ast.Stmt {
	switch {
	case p.acceptToken(parse.TLocal):
		return p.parseLocal()
	case p.acceptToken(parse.TIf):
		return p.parseIf()
	case p.acceptToken(parse.TFor):
		return p.parseFor()
	case p.acceptToken(parse.TWhile):
		return &ast.WhileStmt{Condition: p.parseCondition(), Stmts: p.parseLoopBody()}
	case p.acceptToken(parse.TRepeat):
		return p.parseRepeat()
	case p.acceptToken(parse.TDo):
		block := &ast.DoBlockStmt{Stmts: p.parseBlock()}
		p.expectToken("end")
		return block
	case p.acceptToken(parse.TFunction):
		return p.parseFunctionDefinition()
	case p.acceptToken(parse.TReturn):
		return p.parseReturn()
	case p.acceptToken(parse.TBreak):
		if p.loopDepth == 0 {
			p.reportError("break is outside any loop")
		}
		return &ast.BreakStmt{}
	}
	first := p.parseSuffixedExpression()
	if call, isCall := first.node.(*ast.FuncCallExpr); isCall && !call.AdjustRet {
		return &ast.FuncCallStmt{Expr: call}
	}
	return p.parseAssignment(first)
}

// parseIf represents each elseif as an IfStmt without a LastLine, alone in the Else of its predecessor.
func (p *parser) parseIf() ast.Stmt {
	first := &ast.IfStmt{}
	last := first
	for {
		last.Condition = p.parseCondition()
		p.expectToken("then")
		if last.Then = p.parseBlock(); p.current.kind != parse.TElseIf {
			break
		}
		next := setLine(p.consumeToken().line, &ast.IfStmt{})
		last.Else, last = []ast.Stmt{next}, next
	}
	if p.acceptToken(parse.TElse) {
		last.Else = p.parseBlock()
	}
	first.SetLastLine(p.expectToken("end"))
	return first
}

func (p *parser) parseRepeat() ast.Stmt {
	defer p.closeScope(len(p.locals))
	p.loopDepth++
	body := p.parseStatements()
	p.loopDepth--
	p.expectToken("until")
	return &ast.RepeatStmt{Stmts: body, Condition: p.parseCondition()}
}

func (p *parser) parseFor() ast.Stmt {
	controlNames := make([]string, controlVariableCount) // no identifier is empty
	names := p.parseNames()
	if len(names) > 1 || !p.acceptToken('=') {
		p.expectToken("in")
		values, last := p.parseExpressionList()
		p.adjustValues(controlVariableCount, len(values), &last)
		p.reserveRegisters(controlVariableCount) // for the call of the iterator
		p.registerCount -= controlVariableCount
		return &ast.GenericForStmt{Names: names, Exprs: values, Stmts: p.parseLoopBody(append(controlNames, names...)...)}
	}
	loop := &ast.NumberForStmt{Name: names[0], Init: p.parsePushedExpression()}
	p.expectToken(",")
	if loop.Limit = p.parsePushedExpression(); p.acceptToken(',') {
		loop.Step = p.parsePushedExpression()
	} else {
		p.pushOperand(&operand{kind: numberOperand, number: 1})
	}
	loop.Stmts = p.parseLoopBody(append(controlNames, names...)...)
	return loop
}

func (p *parser) parseNames() []string {
	names := []string{p.expectName()}
	for p.acceptToken(',') {
		names = append(names, p.expectName())
		p.checkLimit(len(names), MaxLocals, "local variables")
	}
	return names
}

// adjustValues allocates registers for targetCount targets of valueCount values, of which last is not pushed yet.
func (p *parser) adjustValues(targetCount, valueCount int, last *operand) {
	p.pushOperand(last)
	p.reserveRegisters(max(0, targetCount-valueCount))
}

// parseLocal sets a LastLine only for "local function".
func (p *parser) parseLocal() ast.Stmt {
	if line := p.current.line; p.acceptToken(parse.TFunction) {
		name := p.expectName()
		p.declareLocals(name)
		p.reserveRegisters(1)
		function := p.parseFunctionBody(line)
		statement := &ast.LocalAssignStmt{Names: []string{name}, Exprs: []ast.Expr{function}}
		statement.SetLastLine(function.LastLine())
		return statement
	}
	statement := &ast.LocalAssignStmt{Names: p.parseNames()}
	if p.acceptToken('=') {
		var last operand
		statement.Exprs, last = p.parseExpressionList()
		p.adjustValues(len(statement.Names), len(statement.Exprs), &last)
	} else {
		p.reserveRegisters(len(statement.Names))
	}
	p.declareLocals(statement.Names...)
	return statement
}

func (p *parser) parseFunctionDefinition() ast.Stmt {
	line, target := p.previousLine, p.parseVariable()
	for p.acceptToken('.') {
		p.parseFieldName(&target)
	}
	if receiver := target.node; p.acceptToken(':') {
		name := &ast.FuncName{Receiver: receiver, Method: p.parseFieldName(&target)}
		return &ast.FuncDefStmt{Name: name, Func: p.parseFunctionBody(line, "self")}
	}
	return &ast.FuncDefStmt{Name: &ast.FuncName{Func: target.node}, Func: p.parseFunctionBody(line)}
}

// parseFunctionBody parses the parameters and the block of a function that begins on line. implicitNames precede the
// parameters, but are not in the tree.
func (p *parser) parseFunctionBody(line int, implicitNames ...string) *ast.FunctionExpr {
	p.functionCount++
	p.checkLimit(p.functionCount, maxConstants, "nested functions")
	p.frame = &frame{reporter: p, parent: p.frame, visible: p.visible}
	p.declareLocals(implicitNames...)
	parameters := &ast.ParList{}
	p.expectToken("(")
	for hasNext := p.current.kind != ')'; hasNext; hasNext = !p.isVariadic && p.acceptToken(',') {
		name := "arg" // the local that Lua 5.1 adds to a variadic function
		if p.isVariadic = p.acceptToken(parse.T3Comma); !p.isVariadic {
			name = p.expectName()
			parameters.Names = append(parameters.Names, name)
		}
		p.declareLocals(name)
	}
	parameters.HasVargs = p.isVariadic
	p.reserveRegisters(len(p.locals))
	p.expectToken(")")
	function := setLine(line, &ast.FunctionExpr{ParList: parameters, Stmts: p.parseStatements()})
	function.SetLastLine(p.expectToken("end"))
	p.closeScope(0)
	p.frame = p.parent
	return function
}

func (p *parser) parseReturn() ast.Stmt {
	if p.isAtBlockEnd() || p.current.kind == ';' {
		return &ast.ReturnStmt{}
	}
	values, last := p.parseExpressionList()
	if len(values) == 1 {
		p.loadRegister(&last)
	} else {
		p.pushOperand(&last)
	}
	return &ast.ReturnStmt{Exprs: values}
}

// parseAssignment parses the rest of an assignment whose first target is target.
func (p *parser) parseAssignment(target expression) ast.Stmt {
	statement := &ast.AssignStmt{}
	var indexingLocals []uint8 // the locals that earlier targets use as a table or a key
	for {
		if !target.isAssignable {
			p.reportNearToken("a statement must be a call, or an assignment to a variable or field")
		}
		statement.Lhs = append(statement.Lhs, target.node)
		if !p.acceptToken(',') {
			break
		}
		indexingLocals = append(indexingLocals, target.tableLocal, target.keyLocal)
		if target = p.parseSuffixedExpression(); target.local != 0 && slices.Contains(indexingLocals, target.local) {
			p.reserveRegisters(1) // for a copy of the local's old value
			indexingLocals = slices.DeleteFunc(indexingLocals, func(local uint8) bool { return local == target.local })
		}
		p.checkLimit(len(statement.Lhs)+1, maxSyntaxLevels-p.level+1, "variables in one assignment")
	}
	p.expectToken("=")
	var last operand
	statement.Rhs, last = p.parseExpressionList()
	_, isField := target.node.(*ast.AttrGetExpr)
	switch {
	case len(statement.Rhs) != len(statement.Lhs):
		p.adjustValues(len(statement.Lhs), len(statement.Rhs), &last)
	case isField:
		p.loadRegisterOrConstant(&last)
	case target.local != 0:
		p.poolNumber(&last)
	default:
		p.loadRegister(&last)
	}
	return statement
}
