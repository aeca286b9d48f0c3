package lua

import (
	"fmt"
	"maps"
	"slices"

	"github.com/yuin/gopher-lua/ast"
	"github.com/yuin/gopher-lua/parse"
)

// CallPlan describes how the keys of one call are mapped.
type CallPlan struct {
	Call Call
	// Static is true if KeyIndexes and RestAreKeys cover every key and the reply contains no key name. Any other call
	// goes through the Escape hook.
	Static bool
	// KeyIndexes are indexes among the single-valued arguments. The command name is at index 0.
	KeyIndexes []int
	// RestAreKeys is true if all values of a multi-valued last argument are keys.
	RestAreKeys bool
}

// IsInline reports whether InsertMappingHooks maps the call's keys with lookups in its argument list.
func (p CallPlan) IsInline() bool { return p.Static && !p.RestAreKeys }

// InterceptCalls changes the plans of calls, so that those go through the Escape hook.
func InterceptCalls(plans []CallPlan, calls []Call) {
	isSelected := map[*callSite]bool{}
	for _, call := range calls {
		isSelected[call.site] = true
	}
	for i, plan := range plans {
		if isSelected[plan.Call.site] {
			plans[i] = CallPlan{Call: plan.Call}
		}
	}
}

// CountArguments returns the number of single-valued arguments, and whether a multi-valued one follows them.
func (c Call) CountArguments() (fixedCount int, isVariadic bool) {
	if endsMultiValued(c.site.arguments) {
		return len(c.site.arguments) - 1, true
	}
	return len(c.site.arguments), false
}

// HasIndirectKeyAccess reports whether keys may reach the server other than through Calls.
func (c *Chunk) HasIndirectKeyAccess() bool {
	return c.HasIndirectCalls || len(c.program.mappingHookReferences) > 0
}

// InsertMappingHooks returns the source with hooks that map every key. plans has one element for each of Calls. It only
// inserts text, and never a line break. checks.Intercepted must be the calls whose plans are not inline.
func (c *Chunk) InsertMappingHooks(plans []CallPlan, forwarding Forwarding, checks Checks, hooks Hooks) ([]byte, error) {
	escaping := slices.Concat(c.program.escapingReferences, c.program.mappingHookReferences)
	return c.insertHooks(checks, hooks, escaping, func(h *hookInserter) {
		// A forwarded read that is itself a key argument is left as it is. Any other yields its index in KEYS.
		indirectReads := maps.Clone(forwarding.reads)
		for _, plan := range plans {
			if !plan.IsInline() {
				continue
			}
			h.insertKeyLookups(plan, forwarding)
			for _, index := range plan.KeyIndexes {
				delete(indirectReads, plan.Call.site.arguments[index])
			}
		}
		for read, keyIndex := range indirectReads {
			if index := h.findRootToken(read); h.matchKinds(index, parse.TIdent, '[', parse.TNumber, ']') {
				h.keyEnds = append(h.keyEnds, insertion{h.all[index+3].offset + 1, fmt.Sprintf(" and %d ", keyIndex)})
			} else {
				h.err = errTokenMismatch
			}
		}
	})
}

// insertKeyLookups wraps each key argument of plan in a lookup in the Keys hook, unless it reads a forwarded key.
func (h *hookInserter) insertKeyLookups(plan CallPlan, forwarding Forwarding) {
	s := plan.Call.site
	open, found := h.findArgumentList(h.findRootToken(s.call.Func))
	if len(plan.KeyIndexes) == 0 {
		return
	}
	delimiters := h.findDelimiters(open)
	if !found || len(delimiters) != len(s.call.Args)+1 {
		h.err = errTokenMismatch
		return
	}
	delimiters = delimiters[len(s.call.Args)-len(s.arguments):] // skip the first argument of pcall
	for _, position := range plan.KeyIndexes {
		key := s.arguments[position]
		if forwarding.reads[key] != 0 {
			continue
		}
		// The space prevents "[" from forming a long string opener with the next character.
		start := h.hooks.Keys + "[ "
		if name, ok := key.(*ast.IdentExpr); ok && forwarding.indexVariables[key] {
			start = "KEYS[" + name.Value + "] or " + start
		}
		h.keyStarts = append(h.keyStarts, insertion{delimiters[position] + 1, start})
		h.keyEnds = append(h.keyEnds, insertion{delimiters[position+1], h.hooks.Comment + "]"})
	}
}
