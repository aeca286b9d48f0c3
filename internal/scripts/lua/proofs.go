package lua

import (
	"slices"
	"strings"

	"github.com/yuin/gopher-lua/ast"
)

// errorField makes a table an error reply.
const errorField = "err"

// mayBeErrorField reports whether a table key may be the string "err".
func (e *evaluator) mayBeErrorField(key ast.Expr) bool {
	v := e.evaluateExpression(key)
	if v.kinds&(stringKind|otherKind) == 0 {
		return false
	}
	return slices.ContainsFunc(v.texts, func(text Text) bool {
		prefix, rest := text.LiteralPrefix()
		return prefix == errorField || len(rest) > 0 && strings.HasPrefix(errorField, prefix)
	})
}

// mayReturnError is false if the script creates no error table, or if its top level cannot return one.
func (e *evaluator) mayReturnError() bool {
	if e.hasMetamethods() {
		return true
	}
	errorKinds := otherKind
	if e.effects&writesFields != 0 || slices.ContainsFunc(e.assignedKeys, e.mayBeErrorField) {
		errorKinds |= tableKind | keysKind | argvKind
	} else if e.effects&createsErrorTables == 0 && !slices.ContainsFunc(e.constructedKeys, e.mayBeErrorField) {
		return false
	}
	return e.evaluateVariable(e.getResultVariable(e.main, 0)).kinds&errorKinds != 0
}

// hasAtMostOneCall reports whether no path through statements, the body of main, executes two of calls.
func hasAtMostOneCall(statements []ast.Stmt, calls []Call, main *function) bool {
	counts := callCounts{}
	for _, call := range calls {
		if call.site.enclosing != main || call.site.inLoop {
			return false
		}
		counts[call.site.statement]++
	}
	_, most := counts.countCalls(statements, 0)
	return most <= 1
}

// callCounts holds the number of calls in each statement, excluding its nested blocks.
type callCounts map[ast.Stmt]int

// unreachable is the call count at a point that no path reaches, because every path has returned.
const unreachable = -1

// countCalls returns the maximum number of calls at the end of block and on any path in it, starting from count.
func (c callCounts) countCalls(block []ast.Stmt, count int) (atEnd, maximum int) {
	maximum = count
	for _, statement := range block {
		count += c[statement]
		blockMaximum := count
		switch s := statement.(type) {
		case *ast.ReturnStmt:
			count = unreachable
		case *ast.DoBlockStmt:
			count, blockMaximum = c.countCalls(s.Stmts, count)
		case *ast.IfStmt:
			afterThen, inThen := c.countCalls(s.Then, count)
			afterElse, inElse := c.countCalls(s.Else, count)
			count, blockMaximum = max(afterThen, afterElse), max(inThen, inElse)
		}
		if maximum = max(maximum, blockMaximum); count == unreachable {
			break
		}
	}
	return count, maximum
}
