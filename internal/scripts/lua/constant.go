package lua

import (
	"strings"

	"github.com/yuin/gopher-lua/ast"
)

// constant is the value that an expression always has. At most one field is set. Globals and their fields are read-only
// on the servers, so a builtin's path always refers to that builtin.
type constant struct {
	builtin  string
	function *function
	literal  *ast.StringExpr
}

// resolveConstant returns the constant value of e, if any. It follows aliases: locals that are assigned once.
func (p *program) resolveConstant(e ast.Expr) constant {
	switch e := e.(type) {
	case *ast.StringExpr:
		return constant{literal: e}
	case *ast.FunctionExpr:
		return constant{function: p.functions[e]}
	case *ast.IdentExpr:
		v := p.references[e].variable
		if v.owner == nil {
			return resolveGlobal(v.global)
		}
		if !v.constantResolved && v.isAlias() {
			v.constantResolved = true // set first, so that a cycle resolves to no constant
			v.constant = p.resolveConstant(v.sources[0].getExpression())
		}
		return v.constant
	case *ast.AttrGetExpr:
		return p.resolveField(e)
	}
	return constant{}
}

// maxBuiltinNameLength keeps the cost of building and looking up a path constant.
const maxBuiltinNameLength = 64

// resolveGlobal returns the builtin for the global name. "server" is an alias of "redis".
func resolveGlobal(name string) constant {
	if name == "server" {
		return constant{builtin: redisTable}
	}
	return constant{builtin: name[:min(len(name), maxBuiltinNameLength)]}
}

// resolveField returns the builtin that the field access e refers to, if any.
func (p *program) resolveField(e *ast.AttrGetExpr) constant {
	// The longest path is _G.redis.call.
	if inner, ok := e.Object.(*ast.AttrGetExpr); ok {
		if _, ok := inner.Object.(*ast.IdentExpr); !ok {
			return constant{}
		}
	}
	table := p.resolveConstant(e.Object).builtin
	if table == "" || table == "KEYS" || table == "ARGV" || strings.Contains(table, ".") {
		return constant{}
	}
	key, ok := p.resolveFieldName(e.Key)
	switch {
	case !ok:
		return constant{}
	case table == globalTable:
		return resolveGlobal(key)
	}
	return constant{builtin: table + "." + key}
}

// resolveFieldName returns the constant string value of key, if it could name a builtin.
func (p *program) resolveFieldName(key ast.Expr) (string, bool) {
	literal := p.resolveConstant(key).literal
	if literal == nil || literal.Value == "" || len(literal.Value) > maxBuiltinNameLength || strings.Contains(literal.Value, ".") {
		return "", false
	}
	return literal.Value, true
}
