package lua

import "github.com/yuin/gopher-lua/ast"

func (r *resolver) walkExpressions(list []ast.Expr) {
	for _, e := range list {
		r.walkExpression(e, use{role: escaping})
	}
}

func (r *resolver) walkExpression(e ast.Expr, usage use) {
	r.walkWithDepthCost(e, usage, nestingCost)
}

// walkLeftOperand walks e at chainCost, because the servers' compiler finishes a left operand before its operator.
func (r *resolver) walkLeftOperand(e ast.Expr, usage use) {
	r.walkWithDepthCost(e, usage, chainCost)
}

// walkWithDepthCost walks e with cost added to the nesting depth. usage describes how the value of e is used.
func (r *resolver) walkWithDepthCost(e ast.Expr, usage use, cost int) {
	if r.increaseDepth(cost) {
		usage.expression, usage.enclosing = e, r.current
		r.walkNode(usage)
	}
	r.depth -= cost
}

// walkNode dispatches on the type of u.expression, and records u if that is an identifier, field read or function.
func (r *resolver) walkNode(u use) {
	switch e := u.expression.(type) {
	case *ast.StringExpr:
		r.wordCount++
	case *ast.IdentExpr:
		r.bindIdentifier(e)
		r.uses = append(r.uses, u)
	case *ast.AttrGetExpr:
		r.walkLeftOperand(e.Object, use{role: indexed, key: e.Key})
		r.walkExpression(e.Key, use{})
		r.uses = append(r.uses, u)
	case *ast.FunctionExpr:
		r.walkFunction(e)
		r.uses = append(r.uses, u)
	case *ast.Comma3Expr:
		r.varargs[e] = r.current
		if r.current == r.main {
			r.mainUsesVarargs = true
		}
	case *ast.FuncCallExpr:
		r.walkCall(e)
	case *ast.TableExpr:
		r.walkTable(e)
	case *ast.LogicalOpExpr:
		r.walkLogical(e, u.role)
	case *ast.RelationalOpExpr:
		r.walkOperands(e.Lhs, e.Rhs, inspected)
	case *ast.ArithmeticOpExpr: // a metamethod of either operand receives both
		r.walkOperands(e.Lhs, e.Rhs, escaping)
	case *ast.StringConcatOpExpr:
		r.walkOperands(e.Lhs, e.Rhs, escaping)
	case *ast.UnaryMinusOpExpr:
		r.walkExpression(e.Expr, use{role: inspected})
	case *ast.UnaryNotOpExpr:
		r.walkExpression(e.Expr, use{role: inspected})
	case *ast.UnaryLenOpExpr:
		r.walkExpression(e.Expr, use{role: inspected})
	}
}

func (r *resolver) walkOperands(left, right ast.Expr, operandRole role) {
	r.walkLeftOperand(left, use{role: operandRole})
	r.walkExpression(right, use{role: operandRole})
}

// walkLogical walks the operands of "and" or "or". They escape, unless resultRole says that e is only inspected.
func (r *resolver) walkLogical(e *ast.LogicalOpExpr, resultRole role) {
	if resultRole != inspected {
		resultRole = escaping
	}
	leftRole := resultRole
	if e.Operator == "and" {
		leftRole = inspected // only nil or false can be the result
	}
	r.walkLeftOperand(e.Lhs, use{role: leftRole})
	r.walkExpression(e.Rhs, use{role: resultRole})
}

func (r *resolver) walkTable(e *ast.TableExpr) {
	for _, field := range e.Fields {
		if field.Key != nil {
			r.walkExpression(field.Key, use{})
			r.constructedKeys = append(r.constructedKeys, field.Key)
		}
		r.walkExpression(field.Value, use{role: stored, key: field.Key})
	}
}

func (r *resolver) walkCall(e *ast.FuncCallExpr) {
	s := &callSite{
		call: e, callee: e.Func, arguments: e.Args,
		order: len(r.callSites), enclosing: r.current, statement: r.statement, inLoop: r.inLoop,
	}
	r.callSites, r.current.callSites, r.siteByExpr[e] = append(r.callSites, s), append(r.current.callSites, s), s
	if e.Func != nil {
		r.walkLeftOperand(e.Func, use{role: called, site: s})
	} else {
		r.walkLeftOperand(e.Receiver, use{})
		r.wordCount++
		r.current.readsFields = append(r.current.readsFields, e.Method)
	}
	for i, expression := range e.Args {
		r.walkExpression(expression, use{role: argument, site: s, position: i})
	}
}

func (r *resolver) walkFunction(e *ast.FunctionExpr) {
	f := &function{parent: r.current, namedParameterCount: len(e.ParList.Names)}
	f.upvalues, f.results = map[*variable]bool{}, map[int]*variable{}
	r.functions[e] = f
	r.wordCount += f.namedParameterCount
	inLoop := r.inLoop
	r.current, r.inLoop = f, false
	r.walkScope(func() {
		for _, name := range e.ParList.Names {
			f.parameters = append(f.parameters, r.declareLocal(name, &variable{isParameter: true}))
		}
		if e.ParList.HasVargs {
			// Lua 5.1 still gives such a function the local "arg" of Lua 5.0.
			r.declareLocal("arg", &variable{initialValue: anyValue})
			for range trackedVarargs {
				f.parameters = append(f.parameters, &variable{owner: f, isParameter: true, mayBeMutated: true})
			}
		}
		r.walkStatements(e.Stmts, nestingCost)
	})
	r.current, r.inLoop = f.parent, inLoop
}
