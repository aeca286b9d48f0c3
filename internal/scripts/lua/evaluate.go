package lua

import (
	"strconv"

	"github.com/yuin/gopher-lua/ast"
)

// maxEvaluationDepth bounds recursion through expressions and variables.
const maxEvaluationDepth = 400

// evaluator computes abstract values on demand. It is flow-insensitive: a variable may hold any value assigned to it.
type evaluator struct {
	*program
	// callback and callers, if set, restrict the analysis to one library function and the functions reachable from it.
	callback *function
	callers  map[*function]bool

	cache map[*variable]abstractValue
	depth int
}

func newEvaluator(p *program, callback *function, callers map[*function]bool) *evaluator {
	return &evaluator{program: p, callback: callback, callers: callers, cache: map[*variable]abstractValue{}}
}

// hasMetamethods reports whether operators may run the script's own code.
func (e *evaluator) hasMetamethods() bool {
	return e.effects&(setsMetatables|usesReflection) != 0
}

func (e *evaluator) evaluateExpression(expression ast.Expr) abstractValue {
	return e.evaluateResult(expression, 0)
}

// evaluateListItem returns the value at position of list, whose last expression may be multi-valued.
func (e *evaluator) evaluateListItem(list []ast.Expr, position int) abstractValue {
	if position < len(list) {
		return e.evaluateExpression(list[position])
	}
	if endsMultiValued(list) {
		return e.evaluateResult(list[len(list)-1], position-len(list)+1)
	}
	return abstractValue{}
}

// evaluateResult returns the result of expression at the zero-based position, within the work and depth limits.
func (e *evaluator) evaluateResult(expression ast.Expr, position int) abstractValue {
	if e.budget <= 0 || e.depth >= maxEvaluationDepth {
		return anyValue
	}
	e.depth++
	v := e.evaluateNode(expression, position)
	e.depth--
	e.budget -= 1 + len(v.texts)*len(v.texts)
	return v
}

// evaluateNode is evaluateResult without the limits: it dispatches on the type of expression.
func (e *evaluator) evaluateNode(expression ast.Expr, position int) abstractValue {
	switch x := expression.(type) {
	case *ast.NilExpr, *ast.TrueExpr, *ast.FalseExpr, *ast.RelationalOpExpr, *ast.UnaryNotOpExpr:
		return abstractValue{}
	case *ast.StringExpr:
		return newLiteralValue(stringKind, x.Value)
	case *ast.NumberExpr:
		if number, err := strconv.ParseInt(x.Value, 10, 32); err == nil {
			return newLiteralValue(numberKind, strconv.FormatInt(number, 10))
		}
		return anyNumber
	case *ast.ArithmeticOpExpr, *ast.UnaryMinusOpExpr, *ast.UnaryLenOpExpr:
		if !e.hasMetamethods() {
			return anyNumber
		}
	case *ast.StringConcatOpExpr:
		left, right := e.evaluateExpression(x.Lhs), e.evaluateExpression(x.Rhs)
		if !e.hasMetamethods() || (left.kinds|right.kinds)&^(numberKind|stringKind) == 0 {
			return left.concatenateWith(right)
		}
	case *ast.LogicalOpExpr:
		if x.Operator == "and" {
			return e.evaluateExpression(x.Rhs)
		}
		return e.evaluateExpression(x.Lhs).unionWith(e.evaluateExpression(x.Rhs))
	case *ast.IdentExpr:
		return e.evaluateVariable(e.references[x].variable)
	case *ast.Comma3Expr:
		return e.evaluateVararg(e.varargs[x], position)
	case *ast.AttrGetExpr:
		return e.evaluateElement(e.evaluateExpression(x.Object), x.Key, 0)
	case *ast.TableExpr:
		return e.evaluateTable(x)
	case *ast.FuncCallExpr:
		return e.evaluateCallResult(e.siteByExpr[x], position)
	}
	return anyValue
}

// evaluateVararg returns the value at position of the "..." of f.
func (e *evaluator) evaluateVararg(f *function, position int) abstractValue {
	switch {
	case f == e.main:
		return abstractValue{} // servers pass no varargs to a script
	case position < trackedVarargs:
		return e.evaluateVariable(f.parameters[f.namedParameterCount+position])
	}
	return anyValue
}

// evaluateTable returns tableKind for the constructor x, or otherKind if x may have an "err" field.
func (e *evaluator) evaluateTable(x *ast.TableExpr) abstractValue {
	e.budget -= len(x.Fields)
	for _, field := range x.Fields {
		if field.Key != nil && e.mayBeErrorField(field.Key) {
			return abstractValue{kinds: otherKind}
		}
	}
	return abstractValue{kinds: tableKind}
}

// evaluateVariable returns the union of the initial value and all sources of v, and caches it.
func (e *evaluator) evaluateVariable(v *variable) abstractValue {
	if cached, ok := e.cache[v]; ok {
		return cached
	}
	e.cache[v] = anyValue // the result for a cyclic reference
	result := e.getInitialValue(v)
	for _, from := range v.sources {
		if e.budget--; e.budget <= 0 {
			return anyValue
		}
		if e.callers == nil || from.caller == nil || from.caller == e.main || e.callers[from.caller] {
			result = result.unionWith(e.evaluateListItem(from.list, from.position))
		}
	}
	e.cache[v] = result
	return result
}

// getInitialValue returns the value that v holds apart from its sources.
func (e *evaluator) getInitialValue(v *variable) abstractValue {
	switch f := v.owner; {
	case v.global == "KEYS":
		return e.getInputTable(v, keysKind)
	case v.global == "ARGV":
		return e.getInputTable(v, argvKind)
	case v.elementOf != nil:
		return abstractValue{v.initialValue.kinds, describeAnyElement(e.evaluateExpression(v.elementOf))}
	case f == nil, v.isParameter && f.escaped:
		return anyValue
	case v.isParameter && e.callers != nil && !e.callers[f]:
		return anyValue // captured by a closure during some other call
	case v.isParameter && f.isCallback && (e.callback == nil || e.callback == f):
		for i, table := range []typeSet{keysKind, argvKind} {
			if i < len(f.parameters) && f.parameters[i] == v {
				return e.getInputTable(v, table)
			}
		}
	}
	return v.initialValue
}

// getInputTable returns the value of v, which receives KEYS or ARGV according to table, or anyValue if it may change.
func (e *evaluator) getInputTable(v *variable, table typeSet) abstractValue {
	if v.mayBeMutated || e.effects&usesReflection != 0 {
		return anyValue
	}
	return abstractValue{kinds: table}
}

// getInputPart returns table[key+offset] if table is KEYS or ARGV and key is a known number. A nil key means 1.
func (e *evaluator) getInputPart(table abstractValue, key ast.Expr, offset int) (Part, bool) {
	part := Part{Kind: Key, Index: 1 + offset}
	if table.kinds == argvKind {
		part.Kind = Argument
	} else if table.kinds != keysKind {
		return Part{}, false
	}
	if key == nil {
		return part, true
	}
	index := e.evaluateExpression(key)
	if index.kinds != numberKind || len(index.texts) != 1 {
		return Part{}, false
	}
	text, _ := index.texts[0].Literal()
	number, err := strconv.Atoi(text)
	part.Index = number + offset
	return part, err == nil && number >= 1
}

// evaluateElement returns the value of table[key+offset].
func (e *evaluator) evaluateElement(table abstractValue, key ast.Expr, offset int) abstractValue {
	if part, ok := e.getInputPart(table, key, offset); ok {
		return abstractValue{stringKind, Value{{part}}}
	}
	if table.kinds&^(keysKind|argvKind) == 0 {
		return abstractValue{anyScalar.kinds, describeAnyElement(table)}
	}
	return anyValue
}

// describeAnyElement describes an element of table at an unknown index.
func describeAnyElement(table abstractValue) Value {
	switch table.kinds {
	case keysKind:
		return Value{{{Kind: Unknown, Table: Key}}}
	case argvKind:
		return Value{{{Kind: Unknown, Table: Argument}}}
	}
	return unknownText
}

// matchUnpack returns the table and the first index if s is unpack(table[, first]).
func (e *evaluator) matchUnpack(s *callSite) (table abstractValue, first ast.Expr, ok bool) {
	if s == nil || s.protected || e.resolveConstant(s.callee).builtin != "unpack" || endsMultiValued(s.arguments) {
		return abstractValue{}, nil, false
	}
	switch len(s.arguments) {
	case 1:
		return e.evaluateExpression(s.arguments[0]), nil, true
	case 2:
		// first must be a literal: a variable might be nil, which abstractValue omits and unpack treats as 1.
		_, ok := s.arguments[1].(*ast.NumberExpr)
		return e.evaluateExpression(s.arguments[0]), s.arguments[1], ok
	}
	return abstractValue{}, nil, false
}

// evaluateCallResult returns the result of the call s at the zero-based position.
func (e *evaluator) evaluateCallResult(s *callSite, position int) abstractValue {
	if s.protected {
		return anyValue
	}
	if table, first, ok := e.matchUnpack(s); ok {
		return e.evaluateElement(table, first, position)
	}
	callee := e.resolveConstant(s.callee)
	if callee.function != nil {
		return e.evaluateVariable(e.getResultVariable(callee.function, position))
	}
	if result := lookupBuiltin(callee.builtin).result; result != nil {
		return *result
	}
	return anyValue
}

// getResultVariable returns a synthetic variable whose sources are the results of f at position.
func (e *evaluator) getResultVariable(f *function, position int) *variable {
	if f.results[position] == nil {
		v := &variable{owner: f}
		for _, list := range f.returns {
			v.sources = append(v.sources, source{list: list, position: position})
		}
		e.budget -= len(f.returns)
		f.results[position] = v
	}
	return f.results[position]
}
