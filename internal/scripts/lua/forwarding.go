package lua

import (
	"maps"
	"slices"
	"strconv"

	"github.com/yuin/gopher-lua/ast"
)

// OnlyForwardsKeys reports whether every key in plans is provably an element of KEYS, and the script has no other use
// of those elements. Such a script behaves the same on stored names.
func (c *Chunk) OnlyForwardsKeys(plans []CallPlan) bool {
	p := c.program
	if c.HasIndirectKeyAccess() || p.effects&usesReflection != 0 {
		return false
	}
	forwarded := map[ast.Expr]bool{}
	for _, plan := range plans {
		if !plan.Static {
			return false
		}
		arguments := plan.Call.site.arguments
		for _, position := range plan.KeyIndexes {
			if !p.isDeclaredKey(arguments[position]) {
				return false
			}
			forwarded[arguments[position]] = true
		}
		if plan.RestAreKeys {
			last, _ := arguments[len(arguments)-1].(*ast.FuncCallExpr)
			s := p.siteByExpr[last]
			if s == nil || s.protected || p.resolveConstant(s.callee).builtin != "unpack" ||
				len(s.arguments) == 0 || !p.isKeys(s.arguments[0]) {
				return false
			}
			forwarded[s.arguments[0]] = true
		}
	}
	return !slices.ContainsFunc(p.uses, func(u use) bool {
		_, isElement := u.expression.(*ast.AttrGetExpr)
		switch {
		case forwarded[u.expression]:
			return false
		case p.isKeys(u.expression):
			return u.role != indexed && !isTrackedUse(u)
		}
		isNamed := isElement && u.role == assigned && u.target.isAlias()
		return p.isDeclaredKey(u.expression) && !isNamed
	})
}

func (p *program) isKeys(e ast.Expr) bool { return p.resolveConstant(e).builtin == "KEYS" }

// isDeclaredKey reports whether e is KEYS[i] or a direct alias of it.
func (p *program) isDeclaredKey(e ast.Expr) bool {
	if identifier, ok := e.(*ast.IdentExpr); ok && p.references[identifier].variable.isAlias() {
		e = p.references[identifier].variable.sources[0].getExpression()
	}
	element, ok := e.(*ast.AttrGetExpr)
	return ok && p.isKeys(element.Object)
}

// Forwarding lists the elements of KEYS that can keep their stored names, because they flow only through variables and
// parameters into key arguments. InsertMappingHooks passes the index of such an element in those variables and reads
// KEYS at the call, which needs neither a new string nor an entry in the Keys hook.
type Forwarding struct {
	// Keys[i] is true if KEYS[i+1] is forwarded. It extends to the highest index that the script reads.
	Keys []bool

	// reads maps each expression that reads a forwarded element to its index in KEYS.
	reads map[ast.Expr]int
	// indexVariables marks the key arguments that may hold an index in KEYS, and no other number.
	indexVariables map[ast.Expr]bool
}

// FindForwardedKeys returns the Forwarding for plans. It is empty if an index of KEYS is computed or exceeds limit.
func (c *Chunk) FindForwardedKeys(plans []CallPlan, limit int) Forwarding {
	p := c.program
	if c.HasIndirectKeyAccess() || p.effects&usesReflection != 0 || p.shadowsKeys {
		return Forwarding{}
	}
	f := Forwarding{reads: map[ast.Expr]int{}, indexVariables: map[ast.Expr]bool{}}
	mappedInline, values := map[ast.Expr]bool{}, newEvaluator(p, nil, nil)
	for _, plan := range plans {
		for _, position := range plan.KeyIndexes {
			key := plan.Call.site.arguments[position]
			_, isName := key.(*ast.IdentExpr)
			f.indexVariables[key] = isName && values.evaluateExpression(key).kinds == stringKind
			mappedInline[key] = plan.IsInline() && (!isName || f.indexVariables[key])
		}
	}
	// predecessors is the reversed data flow graph. The nil variable represents every use that exposes a value.
	var elements []*variable
	predecessors := map[*variable][]*variable{}
	for _, u := range p.uses {
		if p.isKeys(u.expression) && u.role != indexed && !isTrackedUse(u) {
			return Forwarding{}
		}
		var origin *variable
		switch e := u.expression.(type) {
		case *ast.IdentExpr:
			origin = p.references[e].variable
		case *ast.AttrGetExpr:
			if !p.isKeys(e.Object) {
				continue
			}
			index := 0 // unless e.Key is an integer literal
			if number, ok := e.Key.(*ast.NumberExpr); ok {
				index, _ = strconv.Atoi(number.Value)
			}
			if index < 1 || index > limit {
				return Forwarding{}
			}
			for len(elements) < index {
				elements = append(elements, &variable{})
			}
			origin, f.reads[e] = elements[index-1], index
		}
		if origin != nil && !mappedInline[u.expression] {
			target := p.getCopyTarget(u)
			predecessors[target] = append(predecessors[target], origin)
		}
	}
	exposed := map[*variable]bool{}
	for worklist := slices.Clone(predecessors[nil]); len(worklist) > 0; worklist = worklist[1:] {
		if v := worklist[0]; !exposed[v] {
			exposed[v], worklist = true, append(worklist, predecessors[v]...)
		}
	}
	for _, element := range elements {
		f.Keys = append(f.Keys, !exposed[element])
	}
	maps.DeleteFunc(f.reads, func(_ ast.Expr, index int) bool { return !f.Keys[index-1] })
	return f
}

// getCopyTarget returns the local or parameter to which u only copies its value, or nil.
func (p *program) getCopyTarget(u use) *variable {
	if u.role == assigned && u.target.owner != nil {
		return u.target
	}
	if u.role == argument && !u.site.protected {
		if f := p.resolveConstant(u.site.callee).function; f != nil && u.position < f.namedParameterCount {
			return f.parameters[u.position]
		}
	}
	return nil
}
