package lua

import (
	"math"
	"slices"
	"strconv"
	"strings"
	"unsafe"

	"github.com/yuin/gopher-lua/ast"
)

// CompileKeyPrograms returns the program of the chunk's top level, and one for each of Functions, which is nil if the
// function's callback is unknown.
func (c *Chunk) CompileKeyPrograms(findKeyIndexes KeyIndexFinder) (script *KeyProgram, functions []*KeyProgram) {
	k := &keyCompiler{
		program: c.program, output: &compiledChunk{}, visible: map[string]scopeEntry{},
		functionIndexes: map[*function]int32{}, strings: map[string]node{}, values: map[runValue]node{},
	}
	script = k.newProgram(k.main, k.globals["KEYS"], k.globals["ARGV"])
	body := k.compileBlock(c.program.main.statements)
	k.output.functions[script.entry].body = body
	functions = make([]*KeyProgram, len(c.program.registrations))
	for i, registered := range c.program.registrations {
		if registered.callback != nil {
			functions[i] = k.newProgram(registered.callback, registered.callback.parameters...)
		}
	}
	k.output.nodes = slices.Clone(k.output.nodes) // without the spare capacity
	const stepsPerNode = 16
	remainingSteps := baseSteps + stepsPerNode*len(k.output.nodes)
	for _, p := range append([]*KeyProgram{script}, functions...) {
		if p == nil {
			continue
		}
		p.CertainKeys = findCertainKeys(p, findKeyIndexes, &remainingSteps)
		for _, t := range p.CertainKeys {
			k.output.templateBytes += int(unsafe.Sizeof(t)) + len(t.Prefix) + len(t.Suffix)
		}
	}
	return script, functions
}

// keyCompiler translates a syntax tree into a compiledChunk.
type keyCompiler struct {
	*program
	output *compiledChunk
	// visible has the locals in scope. shadowed has, for each declaration, the entry that it has replaced.
	visible  map[string]scopeEntry
	shadowed []scopeEntry
	// blockDepth is 1 at the top level.
	blockDepth      int
	functionIndexes map[*function]int32
	strings         map[string]node
	values          map[runValue]node
}

// scopeEntry describes a local. A library's top level is never run, so its constants are substituted for their locals.
type scopeEntry struct {
	name string
	// variable is an opVariable node, and initializer is an opConstant node if the local is at the top level and starts as one.
	variable, initializer node
}

// newProgram returns the program that starts in entry, and receives KEYS and ARGV in inputs, of which any may be nil.
func (k *keyCompiler) newProgram(entry *function, inputs ...*variable) *KeyProgram {
	mayBeMutated := k.effects&usesReflection != 0 || slices.ContainsFunc(inputs, func(v *variable) bool { return v != nil && v.mayBeMutated })
	return &KeyProgram{compiledChunk: k.output, entry: k.getFunctionIndex(entry), hasConstantInputs: !mayBeMutated}
}

func (k *keyCompiler) newNode(operation operation, operand int32, children ...node) node {
	n := node{operation, operand, int32(len(k.output.nodes)), int32(len(children))}
	k.output.nodes = append(k.output.nodes, children...)
	return n
}

func (k *keyCompiler) newConstant(v runValue) node {
	if _, ok := k.values[v]; !ok {
		k.values[v] = node{operation: opConstant, operand: int32(len(k.output.constants))}
		k.output.constants = append(k.output.constants, v)
	}
	return k.values[v]
}

func (k *keyCompiler) newString(text string) node {
	if _, ok := k.strings[text]; !ok {
		k.strings[text] = k.newConstant(runValue{kind: stringValue, storage: inLiterals, index: int32(len(k.output.literals)), length: int32(len(text))})
		k.output.literals = append(k.output.literals, text...)
	}
	return k.strings[text]
}

func (k *keyCompiler) getFunctionIndex(f *function) int32 {
	if _, ok := k.functionIndexes[f]; !ok {
		k.functionIndexes[f] = int32(len(k.output.functions))
		k.output.functions = append(k.output.functions, compiledFunction{body: node{operation: opBlock}})
	}
	return k.functionIndexes[f]
}

// declareLocals makes names visible as consecutive new variables, and returns the index of the first.
func (k *keyCompiler) declareLocals(names ...string) (first int32) {
	first = k.output.variableCount
	for _, name := range names {
		previous := k.visible[name]
		previous.name = name
		k.shadowed = append(k.shadowed, previous)
		k.visible[name] = scopeEntry{variable: node{operation: opVariable, operand: k.output.variableCount}}
		k.output.variableCount++
	}
	return first
}

// enterScope starts a scope, and returns the function that ends it.
func (k *keyCompiler) enterScope() (leaveScope func()) {
	start := len(k.shadowed)
	k.blockDepth++
	return func() {
		for _, previous := range slices.Backward(k.shadowed[start:]) {
			k.visible[previous.name] = previous
		}
		k.shadowed = k.shadowed[:start]
		k.blockDepth--
	}
}

func (k *keyCompiler) compileBlock(statements []ast.Stmt) node {
	defer k.enterScope()()
	return k.compileStatements(statements)
}

func (k *keyCompiler) compileStatements(statements []ast.Stmt) node {
	var children []node
	for _, s := range statements {
		if compiled := k.compileStatement(s); compiled.operation != opBlock || compiled.count > 0 {
			children = append(children, compiled)
		}
	}
	return k.newNode(opBlock, 0, children...)
}

func (k *keyCompiler) compileStatement(s ast.Stmt) node {
	switch s := s.(type) {
	case *ast.LocalAssignStmt:
		return k.compileDeclaration(s)
	case *ast.AssignStmt:
		return k.compileAssignment(s.Lhs, s.Rhs)
	case *ast.FuncDefStmt:
		target := s.Name.Func
		if target == nil {
			target = &ast.AttrGetExpr{Object: s.Name.Receiver, Key: &ast.StringExpr{Value: s.Name.Method}}
		}
		return k.compileAssignment([]ast.Expr{target}, []ast.Expr{s.Func})
	case *ast.FuncCallStmt:
		return k.compileExpression(s.Expr)
	case *ast.DoBlockStmt:
		return k.compileBlock(s.Stmts)
	case *ast.IfStmt:
		return k.newNode(opIf, 0, k.compileExpression(s.Condition), k.compileBlock(s.Then), k.compileBlock(s.Else))
	case *ast.WhileStmt:
		return k.newNode(opWhile, 0, k.compileExpression(s.Condition), k.compileBlock(s.Stmts))
	case *ast.RepeatStmt:
		defer k.enterScope()()
		body := k.compileStatements(s.Stmts)
		return k.newNode(opRepeat, 0, k.compileExpression(s.Condition), body)
	case *ast.NumberForStmt:
		head := []node{k.compileExpression(s.Init), k.compileExpression(s.Limit), k.newConstant(newNumber(1))}
		if s.Step != nil {
			head[2] = k.compileExpression(s.Step)
		}
		return k.compileForLoop(opNumericFor, head, []string{s.Name}, s.Stmts)
	case *ast.GenericForStmt:
		return k.compileGenericFor(s)
	case *ast.ReturnStmt:
		return k.newNode(opReturn, 0, k.compileList(s.Exprs)...)
	}
	return node{operation: opBreak}
}

func (k *keyCompiler) compileDeclaration(s *ast.LocalAssignStmt) node {
	var (
		first  int32
		values []node
	)
	if s.LastLine() != 0 { // "local function f", where f is visible in its own body
		first = k.declareLocals(s.Names...)
		values = k.compileList(s.Exprs)
	} else {
		values = k.compileList(s.Exprs)
		first = k.declareLocals(s.Names...)
	}
	for i, name := range s.Names[:min(len(s.Names), len(values))] {
		if entry := k.visible[name]; k.blockDepth == 1 && values[i].operation == opConstant && entry.variable.operand == first+int32(i) {
			entry.initializer = values[i]
			k.visible[name] = entry
		}
	}
	return k.newNode(opDeclare, first, node{operation: opBlock, count: int32(len(s.Names))}, k.newNode(opBlock, 0, values...))
}

func (k *keyCompiler) compileAssignment(left, right []ast.Expr) node {
	targets := make([]node, len(left))
	for i, target := range left {
		switch target := target.(type) {
		case *ast.IdentExpr:
			targets[i] = k.visible[target.Value].variable // opUnknown for a global
		case *ast.AttrGetExpr:
			targets[i] = k.newNode(opIndex, 0, k.compileExpression(target.Object), k.compileExpression(target.Key))
		}
	}
	return k.newNode(opAssign, 0, k.newNode(opBlock, 0, targets...), k.newNode(opBlock, 0, k.compileList(right)...))
}

func (k *keyCompiler) compileForLoop(operation operation, head []node, names []string, body []ast.Stmt) node {
	defer k.enterScope()()
	first := k.declareLocals(names...)
	return k.newNode(operation, first, append(head, k.compileStatements(body))...)
}

func (k *keyCompiler) compileGenericFor(s *ast.GenericForStmt) node {
	if iterator, ok := s.Exprs[0].(*ast.FuncCallExpr); ok && len(s.Exprs) == 1 && len(iterator.Args) == 1 && len(s.Names) <= 2 && !iterator.AdjustRet {
		if operation, ok := tableIterators[k.resolveConstant(iterator.Func).builtin]; ok {
			return k.compileForLoop(operation, k.compileList(iterator.Args), append(slices.Clip(s.Names), "")[:2], s.Stmts)
		}
	}
	// The variables are never set, so they are unknown.
	return k.compileForLoop(opGenericFor, []node{k.newNode(opBlock, 0, k.compileList(s.Exprs)...)}, s.Names, s.Stmts)
}

var tableIterators = map[string]operation{"ipairs": opIpairsFor, "pairs": opPairsFor}

func (k *keyCompiler) compileList(list []ast.Expr) []node {
	compiled := make([]node, len(list))
	for i, e := range list {
		compiled[i] = k.compileExpression(e)
		if compiled[i].operation >= opVarargs && !isMultiValued(e) {
			compiled[i] = k.newNode(opFirstValue, 0, compiled[i])
		}
	}
	return compiled
}

func (k *keyCompiler) compileOperator(operation operation, operand int32, operands ...ast.Expr) node {
	children := make([]node, len(operands))
	for i, e := range operands {
		children[i] = k.compileExpression(e)
	}
	return k.newNode(operation, operand, children...)
}

func (k *keyCompiler) compileExpression(e ast.Expr) node {
	switch e := e.(type) {
	case *ast.NilExpr:
		return k.newConstant(runValue{kind: nilValue})
	case *ast.TrueExpr:
		return k.newConstant(newBoolean(true))
	case *ast.FalseExpr:
		return k.newConstant(newBoolean(false))
	case *ast.StringExpr:
		return k.newString(e.Value)
	case *ast.NumberExpr:
		if number, err := strconv.ParseFloat(e.Value, 64); err == nil && !math.IsNaN(number) {
			return k.newConstant(newNumber(number))
		}
		if number, err := strconv.ParseInt(e.Value, 0, 32); err == nil {
			return k.newConstant(newNumber(float64(number)))
		}
	case *ast.IdentExpr:
		return k.compileIdentifier(e)
	case *ast.Comma3Expr:
		return node{operation: opVarargs}
	case *ast.AttrGetExpr:
		return k.compileOperator(opIndex, 0, e.Object, e.Key)
	case *ast.TableExpr:
		return k.compileTable(e)
	case *ast.FunctionExpr:
		return k.compileFunction(e)
	case *ast.FuncCallExpr:
		return k.compileCall(e)
	case *ast.StringConcatOpExpr:
		return k.compileConcatenation(e)
	case *ast.ArithmeticOpExpr:
		return k.compileOperator(opArithmetic, int32(e.Operator[0]), e.Lhs, e.Rhs)
	case *ast.RelationalOpExpr:
		return k.compileComparison(e)
	case *ast.LogicalOpExpr:
		if e.Operator == "and" {
			return k.compileOperator(opAnd, 0, e.Lhs, e.Rhs)
		}
		return k.compileOperator(opOr, 0, e.Lhs, e.Rhs)
	case *ast.UnaryMinusOpExpr:
		return k.newNode(opArithmetic, '*', k.compileExpression(e.Expr), k.newConstant(newNumber(-1)))
	case *ast.UnaryNotOpExpr:
		return k.compileOperator(opNot, 0, e.Expr)
	case *ast.UnaryLenOpExpr:
		return k.compileOperator(opLength, 0, e.Expr)
	}
	return node{}
}

func (k *keyCompiler) compileIdentifier(e *ast.IdentExpr) node {
	v, entry := k.references[e].variable, k.visible[e.Value]
	switch {
	case v.global == "KEYS":
		return k.newConstant(runValue{kind: tableValue, index: keysTable})
	case v.global == "ARGV":
		return k.newConstant(runValue{kind: tableValue, index: argvTable})
	case entry.initializer.operation == opConstant && v.isAlias():
		return entry.initializer
	}
	return entry.variable
}

// compileComparison expresses e by opEqual, opLess or opLessOrEqual. An operand of 1 swaps the evaluated operands.
func (k *keyCompiler) compileComparison(e *ast.RelationalOpExpr) node {
	switch e.Operator {
	case "==":
		return k.compileOperator(opEqual, 0, e.Lhs, e.Rhs)
	case "<":
		return k.compileOperator(opLess, 0, e.Lhs, e.Rhs)
	case ">":
		return k.compileOperator(opLess, 1, e.Lhs, e.Rhs)
	case "<=":
		return k.compileOperator(opLessOrEqual, 0, e.Lhs, e.Rhs)
	case ">=":
		return k.compileOperator(opLessOrEqual, 1, e.Lhs, e.Rhs)
	}
	return k.newNode(opNot, 0, k.compileOperator(opEqual, 0, e.Lhs, e.Rhs))
}

// compileConcatenation flattens a chain of "..", and folds it if it has only a few bytes of constant strings.
func (k *keyCompiler) compileConcatenation(e *ast.StringConcatOpExpr) node {
	var operands []node
	rest := ast.Expr(e)
	for link, ok := e, true; ok; link, ok = rest.(*ast.StringConcatOpExpr) {
		operands, rest = append(operands, k.compileExpression(link.Lhs)), link.Rhs
	}
	operands = append(operands, k.compileExpression(rest))
	var folded strings.Builder
	for _, operand := range operands {
		if operand.operation != opConstant {
			return k.newNode(opConcatenate, 0, operands...)
		}
		v := k.output.constants[operand.operand]
		if v.kind != stringValue || folded.Len()+int(v.length) > maxLiteralBytes {
			return k.newNode(opConcatenate, 0, operands...)
		}
		folded.Write(k.output.literals[v.index:][:v.length])
	}
	return k.newString(folded.String())
}

func (k *keyCompiler) compileTable(e *ast.TableExpr) node {
	var keyed, positional []node
	for i, field := range e.Fields {
		switch {
		case field.Key != nil:
			keyed = append(keyed, k.compileExpression(field.Key), k.compileExpression(field.Value))
		case i < len(e.Fields)-1 && isMultiValued(field.Value):
			positional = append(positional, k.compileOperator(opFirstValue, 0, field.Value))
		default:
			positional = append(positional, k.compileList([]ast.Expr{field.Value})...)
		}
	}
	return k.newNode(opTable, int32(len(keyed)/2), append(keyed, positional...)...)
}

func (k *keyCompiler) compileFunction(e *ast.FunctionExpr) node {
	index, isTopLevel := k.getFunctionIndex(k.functions[e]), k.blockDepth == 1
	defer k.enterScope()()
	if e.ParList.HasVargs {
		k.declareLocals("arg") // never set, so it is unknown
	}
	compiled := compiledFunction{firstParameter: k.declareLocals(e.ParList.Names...), parameterCount: int32(len(e.ParList.Names))}
	compiled.body = k.compileStatements(e.Stmts)
	k.output.functions[index] = compiled
	if isTopLevel {
		return k.newConstant(runValue{kind: functionValue, index: index})
	}
	return node{operation: opClosure, operand: index}
}

func (k *keyCompiler) compileCall(e *ast.FuncCallExpr) node {
	if e.Func == nil {
		head := []node{k.compileExpression(e.Receiver), k.newString(e.Method), k.guessFieldFunction(e.Method)}
		return k.newNode(opMethod, int32(findStringMethod(e.Method)), append(head, k.compileList(e.Args)...)...)
	}
	path := k.resolveConstant(e.Func).builtin
	if path == "pcall" && len(e.Args) > 0 && runsCommand(k.resolveConstant(e.Args[0]).builtin) {
		return k.newNode(opBuiltin, int32(protectedCommandIntrinsic), k.compileList(e.Args[1:])...)
	}
	if path == "pcall" && len(e.Args) > 0 {
		if callee := findIntrinsic(k.resolveConstant(e.Args[0]).builtin); callee == pureIntrinsic || callee == scalarIntrinsic {
			return k.newNode(opBuiltin, int32(pureIntrinsic), k.compileList(e.Args[1:])...)
		}
	}
	if path != "" {
		return k.newNode(opBuiltin, int32(findIntrinsic(path)), k.compileList(e.Args)...)
	}
	head := []node{k.compileExpression(e.Func), {}}
	if f := k.resolveConstant(e.Func).function; f != nil {
		head[1] = k.guessFunction(f)
	} else if field, ok := e.Func.(*ast.AttrGetExpr); ok {
		name, _ := k.resolveFieldName(field.Key)
		head[1] = k.guessFieldFunction(name)
	}
	return k.newNode(opCall, 0, append(head, k.compileList(e.Args)...)...)
}

// guessFieldFunction returns the only function that the chunk stores in a field with that name, for a call through a table
// that is unknown, such as one of a library's top level. It returns an opUnknown node if there is not exactly one.
func (k *keyCompiler) guessFieldFunction(name string) node {
	if candidates := k.functionsByField[name]; len(candidates) == 1 {
		return k.guessFunction(candidates[0])
	}
	return node{}
}

func (k *keyCompiler) guessFunction(f *function) node {
	return k.newConstant(runValue{kind: functionValue, flags: isGuess, index: k.getFunctionIndex(f)})
}
