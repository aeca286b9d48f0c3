package lua

import (
	"cmp"
	"slices"

	"github.com/yuin/gopher-lua/ast"
)

// findReachable returns the functions that may run when one of roots runs, including roots.
func (p *program) findReachable(roots []*function) map[*function]bool {
	reached, fields := map[*function]bool{}, map[string]bool{}
	worklist, allEscaped := slices.Clone(roots), false
	for len(worklist) > 0 {
		f := worklist[len(worklist)-1]
		worklist = worklist[:len(worklist)-1]
		p.budget--
		if reached[f] {
			continue
		}
		reached[f] = true
		p.budget -= len(f.readsFields) + len(f.callSites)
		worklist = append(worklist, f.referencedFunctions...)
		for _, field := range f.readsFields {
			if !fields[field] {
				fields[field] = true
				worklist = append(worklist, p.functionsByField[field]...)
			}
		}
		if f.callsUnknown && !allEscaped {
			allEscaped = true
			worklist = append(worklist, p.escapedFunctions...)
		}
	}
	return reached
}

// collectCallsFrom returns the Redis calls reachable from roots, with the parameters of callback (if not nil) as KEYS
// and ARGV. It reports false if the work budget is exhausted.
func (p *program) collectCallsFrom(roots []*function, callback *function) ([]Call, bool) {
	if p.budget <= 0 {
		return nil, false
	}
	reached := p.findReachable(roots)
	calls := newEvaluator(p, callback, reached).collectCalls(reached)
	// Literal arguments are evaluated at no cost, but each function stores its own copy of them.
	for _, call := range calls {
		p.budget -= len(call.Arguments)
	}
	return calls, p.budget > 0
}

// collectCalls returns the Redis calls in functions, in source order.
func (e *evaluator) collectCalls(functions map[*function]bool) []Call {
	var sites []*callSite
	for f := range functions {
		for _, s := range f.callSites {
			if runsCommand(e.resolveConstant(s.callee).builtin) {
				sites = append(sites, s)
			}
		}
	}
	slices.SortFunc(sites, func(a, b *callSite) int { return cmp.Compare(a.order, b.order) })
	calls := make([]Call, len(sites))
	for i, s := range sites {
		calls[i] = e.describeCall(s)
	}
	return calls
}

// describeCall evaluates the arguments of s, a call of redis.call or redis.pcall.
func (e *evaluator) describeCall(s *callSite) Call {
	call := Call{Line: s.call.Line(), site: s}
	count := len(s.arguments)
	if endsMultiValued(s.arguments) {
		last, _ := s.arguments[count-1].(*ast.FuncCallExpr)
		call.Rest = e.evaluateRest(e.siteByExpr[last])
		switch {
		case call.Rest.Kind != Unknown:
			count--
		case last == nil:
			count += trackedVarargs - 1
		}
	}
	call.Arguments = make([]Value, count)
	for i := range count {
		call.Arguments[i] = e.evaluateArgument(s.arguments, i)
	}
	return call
}

// evaluateArgument returns the possible strings at position of list. A literal consumes no budget, so a call with
// literal arguments is always resolved.
func (e *evaluator) evaluateArgument(list []ast.Expr, position int) Value {
	if position < len(list) {
		if text := e.resolveConstant(list[position]).literal; text != nil {
			return newLiteralValue(stringKind, text.Value).texts
		}
	}
	return e.evaluateListItem(list, position).texts
}

// evaluateRest describes the results of last, the multi-valued call that ends an argument list (nil for "...").
func (e *evaluator) evaluateRest(last *callSite) *Part {
	if table, first, ok := e.matchUnpack(last); ok {
		if part, ok := e.getInputPart(table, first, 0); ok {
			return &part
		}
	}
	return &Part{Kind: Unknown}
}
