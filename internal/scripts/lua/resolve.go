package lua

import "github.com/yuin/gopher-lua/ast"

// The servers' compiler recurses for nesting, but iterates over chains such as a+b+c and elseif, which are nested only
// in the syntax tree. maxDepth bounds the stack of the walk, and only chains can reach it.
const (
	nestingCost = 10
	chainCost   = 1
	maxDepth    = 2 * maxSyntaxLevels * nestingCost
)

// resolver walks the syntax tree once, strictly in source order, and binds identifiers to variables.
type resolver struct {
	*program
	visible  map[string]*variable
	declared []string

	current   *function
	statement ast.Stmt
	inLoop    bool
	depth     int
	wordCount int
	err       error
}

// resolveNames walks statements, the top level of a chunk, and returns their variables, functions and call sites.
func resolveNames(statements []ast.Stmt) (*program, error) {
	main := &function{statements: statements, results: map[int]*variable{}}
	r := resolver{current: main, visible: map[string]*variable{}, program: &program{
		main:             main,
		functions:        map[*ast.FunctionExpr]*function{},
		references:       map[*ast.IdentExpr]reference{},
		varargs:          map[*ast.Comma3Expr]*function{},
		globals:          map[string]*variable{},
		siteByExpr:       map[*ast.FuncCallExpr]*callSite{},
		functionsByField: map[string][]*function{},
	}}
	r.walkBlock(statements, nestingCost)
	return r.program, r.err
}

// increaseDepth adds cost to r.depth, and reports whether the walk may continue. The caller subtracts cost afterwards.
func (r *resolver) increaseDepth(cost int) bool {
	if r.depth += cost; r.depth > maxDepth && r.err == nil {
		r.err = ErrTooDeep
	}
	return r.err == nil
}

// declareLocal makes v visible as name in the current scope, and returns v.
func (r *resolver) declareLocal(name string, v *variable) *variable {
	v.owner, v.shadows = r.current, r.visible[name]
	r.visible[name] = v
	r.shadowsKeys = r.shadowsKeys || name == "KEYS"
	r.declared = append(r.declared, name)
	r.current.localCount++
	r.current.maxLocalCount = max(r.current.maxLocalCount, r.current.localCount)
	return v
}

// walkScope runs walk, and then removes the locals that it declared.
func (r *resolver) walkScope(walk func()) {
	declared, locals := len(r.declared), r.current.localCount
	walk()
	for _, name := range r.declared[declared:] {
		r.visible[name] = r.visible[name].shadows
	}
	r.declared, r.current.localCount = r.declared[:declared], locals
}

// bindIdentifier returns the variable that e refers to, and records it as an upvalue of the functions that capture it.
func (r *resolver) bindIdentifier(e *ast.IdentExpr) *variable {
	v := r.visible[e.Value]
	if v == nil {
		if v = r.globals[e.Value]; v == nil {
			v = &variable{global: e.Value}
			r.globals[e.Value] = v
		}
	}
	for f := r.current; v.owner != nil && f != v.owner && !f.upvalues[v]; f = f.parent {
		f.upvalues[v] = true
		r.maxUpvalues = max(r.maxUpvalues, len(f.upvalues))
	}
	r.references[e] = reference{variable: v, wordIndex: r.wordCount}
	r.wordCount++
	return v
}

func (r *resolver) walkBlock(statements []ast.Stmt, cost int) {
	r.walkScope(func() { r.walkStatements(statements, cost) })
}

func (r *resolver) walkStatements(statements []ast.Stmt, cost int) {
	outer := r.statement
	if r.increaseDepth(cost) {
		for _, s := range statements {
			r.statement = s
			r.walkStatement(s)
		}
	}
	r.depth -= cost
	r.statement = outer
}

func (r *resolver) walkLoop(walk func()) {
	outer := r.inLoop
	r.inLoop = true
	r.walkScope(walk)
	r.inLoop = outer
}

func (r *resolver) walkStatement(s ast.Stmt) {
	switch s := s.(type) {
	case *ast.LocalAssignStmt:
		r.walkLocalDeclaration(s)
	case *ast.AssignStmt:
		r.walkAssignment(s.Lhs, s.Rhs)
	case *ast.FuncDefStmt:
		r.walkFunctionDefinition(s)
	case *ast.FuncCallStmt:
		r.walkExpression(s.Expr, use{role: inspected})
	case *ast.DoBlockStmt:
		r.walkBlock(s.Stmts, nestingCost)
	case *ast.IfStmt:
		r.walkIf(s)
	case *ast.WhileStmt:
		r.walkLoop(func() {
			r.walkExpression(s.Condition, use{role: inspected})
			r.walkStatements(s.Stmts, nestingCost)
		})
	case *ast.RepeatStmt:
		r.walkLoop(func() {
			r.walkStatements(s.Stmts, nestingCost)
			r.walkExpression(s.Condition, use{role: inspected})
		})
	case *ast.NumberForStmt:
		r.walkForLoop([]string{s.Name}, []ast.Expr{s.Init, s.Limit, s.Step}, s.Stmts, anyNumber, nil)
	case *ast.GenericForStmt:
		r.walkGenericFor(s)
	case *ast.ReturnStmt:
		r.current.returns = append(r.current.returns, s.Exprs)
		r.walkExpressions(s.Exprs)
	}
}

func (r *resolver) walkIf(s *ast.IfStmt) {
	r.walkExpression(s.Condition, use{role: inspected})
	r.walkBlock(s.Then, nestingCost)
	cost := nestingCost
	if len(s.Else) == 1 {
		// The parser sets LastLine for "if" but not for "elseif".
		if next, ok := s.Else[0].(*ast.IfStmt); ok && next.LastLine() == 0 {
			cost = chainCost
		}
	}
	r.walkBlock(s.Else, cost)
}

func (r *resolver) walkGenericFor(s *ast.GenericForStmt) {
	first, table := anyValue, ast.Expr(nil)
	iterator, _ := s.Exprs[0].(*ast.FuncCallExpr)
	if iterator != nil {
		if callee, ok := iterator.Func.(*ast.IdentExpr); ok && r.visible[callee.Value] == nil {
			if callee.Value == "ipairs" {
				first = anyNumber
			}
			if (callee.Value == "ipairs" || callee.Value == "pairs") && len(s.Exprs) == 1 && len(iterator.Args) == 1 {
				table = iterator.Args[0]
			}
		}
	}
	r.walkForLoop(s.Names, s.Exprs, s.Stmts, first, table)
	if head := r.siteByExpr[iterator]; head != nil {
		head.isIterator = true
	}
}

// walkForLoop walks a numeric or generic for loop. The first of names has the value first, and the second has the
// elements of table, unless table is nil.
func (r *resolver) walkForLoop(names []string, head []ast.Expr, body []ast.Stmt, first abstractValue, table ast.Expr) {
	r.wordCount += len(names)
	r.walkExpressions(head)
	r.walkLoop(func() {
		r.current.localCount += controlVariableCount
		r.declareLocal(names[0], &variable{initialValue: first})
		for _, name := range names[1:] {
			r.declareLocal(name, &variable{initialValue: anyValue, elementOf: table})
		}
		r.walkStatements(body, nestingCost)
	})
}

func (r *resolver) walkLocalDeclaration(s *ast.LocalAssignStmt) {
	r.wordCount += len(s.Names)
	targets := make([]use, len(s.Names))
	for i := range targets {
		targets[i] = use{role: assigned, target: &variable{}}
	}
	// Only "local function f" has a LastLine, and only there is f visible in its own body.
	recursive := s.LastLine() != 0
	if !recursive {
		r.walkAssignedValues(targets, s.Exprs)
	}
	for i, name := range s.Names {
		r.declareLocal(name, targets[i].target)
	}
	if recursive {
		r.walkAssignedValues(targets, s.Exprs)
	}
}

func (r *resolver) walkAssignment(left, right []ast.Expr) {
	targets := make([]use, len(left))
	for i, target := range left {
		targets[i] = r.walkAssignmentTarget(target)
	}
	r.walkAssignedValues(targets, right)
}

func (r *resolver) walkFunctionDefinition(s *ast.FuncDefStmt) {
	if s.Name.Func != nil {
		r.walkAssignment([]ast.Expr{s.Name.Func}, []ast.Expr{s.Func})
		return
	}
	s.Func.ParList.Names = append([]string{"self"}, s.Func.ParList.Names...)
	method := &ast.AttrGetExpr{Object: s.Name.Receiver, Key: &ast.StringExpr{Value: s.Name.Method}}
	target := r.walkAssignmentTarget(method)
	r.wordCount-- // self is not in the source
	r.walkExpression(s.Func, target)
}

// walkAssignmentTarget walks e, the left side of an assignment, and returns the use for the right side.
func (r *resolver) walkAssignmentTarget(e ast.Expr) use {
	switch e := e.(type) {
	case *ast.IdentExpr:
		return use{role: assigned, target: r.bindIdentifier(e)}
	case *ast.AttrGetExpr:
		r.walkExpression(e.Object, use{role: modified})
		r.walkExpression(e.Key, use{})
		r.assignedKeys = append(r.assignedKeys, e.Key)
		return use{role: stored, key: e.Key}
	}
	return use{}
}

// walkAssignedValues walks values, and adds each to the sources of the corresponding variable in targets.
func (r *resolver) walkAssignedValues(targets []use, values []ast.Expr) {
	open := endsMultiValued(values)
	for i, target := range targets {
		if target.target != nil && (i < len(values) || open) {
			target.target.sources = append(target.target.sources, source{list: values, position: i})
		}
	}
	for i, e := range values {
		if i < len(targets) {
			r.walkExpression(e, targets[i])
		} else {
			r.walkExpression(e, use{role: inspected})
		}
	}
}
