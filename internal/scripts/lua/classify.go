package lua

import (
	"strings"

	"github.com/yuin/gopher-lua/ast"
)

// classifyUses links calls to their callees, and finds effects, escaping references and mutated tables.
func (p *program) classifyUses() {
	callbacks := map[ast.Expr]bool{}
	for _, s := range p.callSites {
		p.linkArguments(s)
		if p.resolveConstant(s.callee).builtin == registerFunction {
			callbacks[p.recordRegistration(s.arguments)] = true
		}
	}
	var mutated []*variable
	for _, u := range p.uses {
		if u.role == argument && u.site.protected {
			if u.position--; u.position < 0 {
				u.role = called
			}
		}
		if field, ok := u.expression.(*ast.AttrGetExpr); ok {
			if key, ok := p.resolveFieldName(field.Key); ok {
				u.enclosing.readsFields = append(u.enclosing.readsFields, key)
			}
		}
		if identifier, ok := u.expression.(*ast.IdentExpr); ok && p.mayMutate(u) {
			mutated = append(mutated, p.references[identifier].variable)
		}
		switch resolved := p.resolveConstant(u.expression); {
		case resolved.builtin != "":
			p.recordBuiltinUse(u, resolved.builtin)
		case resolved.function != nil && !callbacks[u.expression]:
			p.recordFunctionUse(u, resolved.function)
		}
	}
	p.propagateMutation(mutated)
	for _, s := range p.callSites {
		s.enclosing.callsUnknown = s.enclosing.callsUnknown || p.hasUnknownCallee(s)
	}
}

// linkArguments adds the arguments of s to the sources of the callee's parameters. It first unwraps pcall(f, ...).
func (p *program) linkArguments(s *callSite) {
	if p.resolveConstant(s.callee).builtin == "pcall" && len(s.arguments) > 0 && !isMultiValued(s.arguments[0]) {
		s.callee, s.arguments, s.protected = s.arguments[0], s.arguments[1:], true
	}
	f := p.resolveConstant(s.callee).function
	if f == nil {
		return
	}
	// Tracking only a few results of a multi-valued last argument keeps the number of sources linear.
	const maxTrackedResults = 4
	for i, parameter := range f.parameters {
		switch {
		case i >= len(s.arguments) && !endsMultiValued(s.arguments):
			return
		case i >= len(s.arguments)+maxTrackedResults:
			parameter.initialValue = anyValue
		default:
			parameter.sources = append(parameter.sources, source{list: s.arguments, position: i, caller: s.enclosing})
		}
	}
}

// recordRegistration records a redis.register_function call with arguments. It returns the callback expression if both
// the name and the callback are known, and nil otherwise.
func (p *program) recordRegistration(arguments []ast.Expr) ast.Expr {
	name, callback := p.getRegistrationFields(arguments)
	literal, f := p.resolveConstant(name).literal, p.resolveConstant(callback).function
	if literal != nil {
		p.registrations = append(p.registrations, registration{name: literal.Value, callback: f})
	}
	if literal == nil || f == nil {
		p.effects |= registersUnknown
		return nil
	}
	f.isCallback = true
	return callback
}

// getRegistrationFields extracts name and callback from the positional or table arguments of register_function.
func (p *program) getRegistrationFields(arguments []ast.Expr) (name, callback ast.Expr) {
	if len(arguments) == 0 {
		return nil, nil
	}
	if len(arguments) > 1 {
		return arguments[0], arguments[1]
	}
	if table, ok := arguments[0].(*ast.TableExpr); ok {
		for _, field := range table.Fields {
			switch key, _ := p.resolveFieldName(field.Key); strings.ToLower(key) {
			case "function_name":
				name = field.Value
			case "callback":
				callback = field.Value
			}
		}
	}
	return name, callback
}

// isTrackedUse reports whether u only inspects its value or assigns it to an alias, whose uses are analysed too.
func isTrackedUse(u use) bool {
	return u.role == inspected || u.role == assigned && u.target.isAlias()
}

// recordBuiltinUse records the effects of u, a use of the builtin at path, and whether redis.call escapes through it.
func (p *program) recordBuiltinUse(u use, path string) {
	if path == globalTable {
		p.effects |= usesReflection
	}
	if isTrackedUse(u) {
		return
	}
	if u.role == indexed && p.resolveField(&ast.AttrGetExpr{Object: u.expression, Key: u.key}).builtin != "" {
		return // the field is recorded as a separate use
	}
	p.effects |= lookupBuiltin(path).effects
	if lookupBuiltin(path).affectsKeyMapping {
		p.mappingHookReferences = append(p.mappingHookReferences, getRootIdentifier(u.expression))
	}
	switch {
	case path == "error" && (u.role != called || len(u.site.arguments) > 1 || endsMultiValued(u.site.arguments)):
		p.effects |= raisesAtLevel
	case path == registerFunction && u.role != called:
		p.effects |= registersUnknown
	case !leadsToCommands(path), u.role == modified, u.role == called && runsCommand(path):
	case u.role == indexed && runsCommand(path): // an error: functions have no fields
	case u.role == argument && u.position == 0 && lookupBuiltin(p.resolveConstant(u.site.callee).builtin).nonEscaping:
	default:
		p.escapingReferences = append(p.escapingReferences, getRootIdentifier(u.expression))
	}
}

// recordFunctionUse adds f to the call graph of the function that contains u, and records whether f escapes.
func (p *program) recordFunctionUse(u use, f *function) {
	if isTrackedUse(u) {
		return
	}
	u.enclosing.referencedFunctions = append(u.enclosing.referencedFunctions, f)
	if u.role == called {
		return
	}
	if key, ok := p.resolveFieldName(u.key); ok && u.role == stored {
		p.functionsByField[key] = append(p.functionsByField[key], f)
	}
	if !f.escaped {
		f.escaped = true
		p.escapedFunctions = append(p.escapedFunctions, f)
	}
}

// mayMutate reports whether u may directly lead to a mutation of the table that it refers to. Mutation through a local
// or parameter that receives the table is handled by propagateMutation.
func (p *program) mayMutate(u use) bool {
	switch u.role {
	case inspected, indexed:
		return false
	case assigned:
		return u.target.owner == nil
	case argument:
		callee := p.resolveConstant(u.site.callee)
		switch {
		case callee.function != nil:
			return u.position >= callee.function.namedParameterCount
		case callee.builtin == "pairs", callee.builtin == "ipairs":
			return !u.site.isIterator // they return the table too
		}
		return !lookupBuiltin(callee.builtin).readOnly
	default:
		return true
	}
}

// propagateMutation sets mayBeMutated on the variables in worklist and, transitively, on their source variables.
func (p *program) propagateMutation(worklist []*variable) {
	for len(worklist) > 0 {
		v := worklist[len(worklist)-1]
		worklist = worklist[:len(worklist)-1]
		if v.mayBeMutated {
			continue
		}
		v.mayBeMutated = true
		for _, from := range v.sources {
			if identifier, ok := from.getExpression().(*ast.IdentExpr); ok {
				worklist = append(worklist, p.references[identifier].variable)
			}
		}
	}
}

// hasUnknownCallee reports whether s may call any escaped function.
func (p *program) hasUnknownCallee(s *callSite) bool {
	if s.callee == nil || p.resolveConstant(s.callee) != (constant{}) {
		return false
	}
	field, ok := s.callee.(*ast.AttrGetExpr)
	if !ok {
		return true
	}
	key, ok := p.resolveFieldName(field.Key)
	return !ok || len(p.functionsByField[key]) == 0
}
