package lua

import (
	"slices"
	"strings"

	"github.com/yuin/gopher-lua/ast"
)

// leadsToCaughtErrors reports whether a reference to the builtin at path is enough to catch errors.
func leadsToCaughtErrors(path string) bool {
	return path == "pcall" || path == "xpcall" || path == "coroutine" || path == "coroutine.resume"
}

// listBuiltinUses returns the uses of the builtins whose path isSelected accepts, except those that only inspect the
// value, assign it to an alias or read a known field.
func (p *program) listBuiltinUses(isSelected func(path string) bool) (selected []use) {
	for _, u := range p.uses {
		if u.role == modified || isTrackedUse(u) || !isSelected(p.resolveConstant(u.expression).builtin) {
			continue
		}
		if u.role != indexed || p.resolveField(&ast.AttrGetExpr{Object: u.expression, Key: u.key}).builtin == "" {
			selected = append(selected, u)
		}
	}
	return selected
}

// cannotRunCode reports whether a call of the builtin at path runs neither a command nor a function of the script.
func (p *program) cannotRunCode(path string) bool {
	table, _, _ := strings.Cut(path, ".")
	return p.effects&(setsMetatables|usesReflection) == 0 && slices.Contains([]string{"cjson", "cmsgpack", "struct", "tonumber"}, table)
}

// findCatchers returns each expression that may catch an error of checks.Fallible, of the Keys hook or of an indirect
// call. The callees of checks.Intercepted are omitted, because the Escape hook includes the Catch hook.
func (c *Chunk) findCatchers(checks Checks) (catchers []ast.Expr) {
	if len(checks.Fallible) == 0 && !checks.MayRefuseKey && !c.HasIndirectCalls {
		return nil
	}
	p, isFallible, isIntercepted := c.program, map[*callSite]bool{}, map[*callSite]bool{}
	for _, call := range checks.Intercepted {
		isIntercepted[call.site] = true
	}
	for _, call := range checks.Fallible {
		isFallible[call.site] = true
	}
	for _, call := range c.SelectRedisPcalls(checks.Fallible) {
		if !isIntercepted[call.site] {
			catchers = append(catchers, call.site.callee)
		}
	}
	for _, u := range p.listBuiltinUses(leadsToCaughtErrors) {
		if u.role == called && u.site.protected && !isFallible[u.site] {
			if callee := p.resolveConstant(u.site.callee).builtin; runsCommand(callee) || p.cannotRunCode(callee) {
				continue
			}
		}
		catchers = append(catchers, u.expression)
	}
	return catchers
}

// SelectRedisPcalls returns the elements of calls whose callee is redis.pcall.
func (c *Chunk) SelectRedisPcalls(calls []Call) []Call {
	return slices.DeleteFunc(slices.Clone(calls), func(call Call) bool { return c.program.resolveConstant(call.site.callee).builtin != redisPcall })
}

// NeedsCatchHook reports whether checks lead to an insertion of the Catch hook.
func (c *Chunk) NeedsCatchHook(checks Checks) bool { return len(c.findCatchers(checks)) > 0 }

// MayRetainKeys reports whether a top-level local of a library may hold a declared key, which a later call with other
// keys can then use.
func (c *Chunk) MayRetainKeys() bool {
	values := newEvaluator(c.program, nil, nil)
	for _, f := range c.program.functions {
		for upvalue := range f.upvalues {
			if upvalue.owner != c.program.main {
				continue
			}
			if v := values.evaluateVariable(upvalue); v.kinds&keysKind != 0 || slices.ContainsFunc(v.texts, Text.IsDeclaredKey) {
				return true
			}
		}
	}
	return false
}
