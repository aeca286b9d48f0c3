package lua

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/yuin/gopher-lua/ast"
	"github.com/yuin/gopher-lua/parse"
)

// Hooks holds the Lua expressions that InsertCheckHooks and InsertMappingHooks insert.
type Hooks struct {
	// Arguments is a function that receives a command's arguments and returns them.
	Arguments string
	// ProtectedArguments is Arguments for pcall(redis.call, ...), whose first argument is the function.
	ProtectedArguments string
	// Escape is a function that receives a value that can run commands and its line, and returns a replacement. The
	// replacement of redis.call needs the line only in a tail call.
	Escape string
	// Catch is Escape for a value that can catch errors. CatchCall is Catch for pcall, redis.pcall and coroutine.resume only.
	Catch, CatchCall string
	// Keys is a table from client names to stored names.
	Keys string
	// Comment precedes each closing bracket that InsertMappingHooks inserts, so that the insertion can be removed.
	Comment string
}

// Checks selects the calls that get hooks for run-time checks.
type Checks struct {
	// Checked get a hook around their arguments, unless they are intercepted.
	Checked []Call
	// Intercepted get the Escape hook around their callee.
	Intercepted []Call
	// Fallible may fail with an error that must not be caught. Each expression that can catch it gets the Catch hook.
	Fallible []Call
	// MayRefuseKey is true if the Keys hook may raise such an error, which only an enclosing function can catch.
	MayRefuseKey bool
	// InterceptsRegistration puts the Escape hook around redis.register_function.
	InterceptsRegistration bool
}

// ListArgumentHookCalls returns each element of Checked that is not intercepted, once.
func (c Checks) ListArgumentHookCalls() []Call {
	hasHook := map[*callSite]bool{}
	for _, call := range c.Intercepted {
		hasHook[call.site] = true
	}
	return slices.DeleteFunc(slices.Clone(c.Checked), func(call Call) bool {
		isDuplicate := hasHook[call.site]
		hasHook[call.site] = true
		return isDuplicate
	})
}

var errTokenMismatch = errors.New("the syntax tree does not match the source")

type insertion struct {
	offset int
	text   string
}

// hookInserter collects the insertions for one source. At one offset they are applied in the order of the fields below,
// which nests Escape hooks inside key lookups, and those inside argument hooks.
type hookInserter struct {
	*tokenList
	chunk *Chunk
	hooks Hooks
	// err is errTokenMismatch once a syntax tree node could not be found among the tokens.
	err error

	escapeEnds, keyEnds, argumentHooks, keyStarts, escapeStarts []insertion
}

// insertHooks returns the source of c with the hooks for checks, the insertions that collect adds, and the Escape hook
// around each of escaping.
func (c *Chunk) insertHooks(checks Checks, hooks Hooks, escaping []*ast.IdentExpr, collect func(*hookInserter)) ([]byte, error) {
	tokens, err := tokenizeSource(c.source)
	if err != nil {
		return nil, err
	}
	h := &hookInserter{tokenList: tokens, chunk: c, hooks: hooks}
	h.insertChecks(checks)
	collect(h)
	for _, identifier := range escaping {
		index := h.findRootToken(identifier)
		h.insertValueHook(hooks.Escape, index, index)
	}
	if h.err != nil {
		return nil, h.err
	}
	return h.applyTo(c.source), nil
}

// InsertCheckHooks returns the source with the hooks for checks, and with the Escape hook around each escaping reference.
// Every call stays on its line.
func (c *Chunk) InsertCheckHooks(checks Checks, hooks Hooks) ([]byte, error) {
	escaping := slices.Clone(c.program.escapingReferences)
	if checks.InterceptsRegistration {
		for _, u := range c.program.listBuiltinUses(func(path string) bool { return path == registerFunction }) {
			escaping = append(escaping, getRootIdentifier(u.expression))
		}
	}
	return c.insertHooks(checks, hooks, escaping, func(*hookInserter) {})
}

// insertChecks collects the insertions for checks. A call may be listed more than once.
func (h *hookInserter) insertChecks(checks Checks) {
	hasHook := map[*callSite]bool{}
	for _, call := range checks.Intercepted {
		if !hasHook[call.site] {
			h.insertCalleeHook(h.hooks.Escape, h.findRootToken(call.site.callee))
		}
		hasHook[call.site] = true
	}
	for _, catcher := range h.chunk.findCatchers(checks) {
		h.insertCatchHook(catcher)
	}
	for _, call := range checks.ListArgumentHookCalls() {
		hook := h.hooks.Arguments
		if call.site.protected {
			hook = h.hooks.ProtectedArguments
		}
		// Without parentheses the only argument is a literal, which needs no hook.
		if open, ok := h.findArgumentList(h.findRootToken(call.site.call.Func)); ok {
			h.argumentHooks = append(h.argumentHooks,
				insertion{h.all[open].offset + 1, hook + "("}, insertion{h.all[h.all[open].closerIndex].offset, ")"})
		}
	}
}

// insertCatchHook wraps catcher, or as much of it as is a name with field accesses.
func (h *hookInserter) insertCatchHook(catcher ast.Expr) {
	hook, first := h.hooks.Catch, h.findRootToken(catcher)
	path := h.chunk.program.resolveConstant(catcher).builtin
	root := catcher
	if field, isField := catcher.(*ast.AttrGetExpr); isField && h.matchKinds(first+1, '.', parse.TIdent) {
		root = field.Object
	}
	_, isCovered := root.(*ast.IdentExpr)
	if isCovered && (path == "pcall" || path == redisPcall || path == "coroutine.resume") {
		hook = h.hooks.CatchCall
	}
	h.insertCalleeHook(hook, first)
}

// findRootToken returns the token index of the identifier that e starts with. On a mismatch it sets err and returns 0.
func (h *hookInserter) findRootToken(e ast.Expr) int {
	identifier := getRootIdentifier(e)
	if wordIndex := h.chunk.program.references[identifier].wordIndex; wordIndex < len(h.wordTokens) {
		index := h.wordTokens[wordIndex]
		if bytes.HasPrefix(h.chunk.source[h.all[index].offset:], []byte(identifier.Value)) {
			return index
		}
	}
	h.err = errTokenMismatch
	return 0
}

// insertValueHook wraps the tokens from index first to last in a call of hook, which is the Escape or Catch hook.
func (h *hookInserter) insertValueHook(hook string, first, last int) {
	end := h.all[last]
	h.escapeStarts = append(h.escapeStarts, insertion{h.all[first].offset, hook + "("})
	h.escapeEnds = append(h.escapeEnds, insertion{end.offset + end.length, fmt.Sprintf("%s,%d)", h.hooks.Comment, end.line)})
}

// applyTo returns a copy of source with all collected insertions.
func (h *hookInserter) applyTo(source []byte) []byte {
	insertions := slices.Concat(h.escapeEnds, h.keyEnds, h.argumentHooks, h.keyStarts, h.escapeStarts)
	slices.SortStableFunc(insertions, func(a, b insertion) int { return cmp.Compare(a.offset, b.offset) })
	rewritten, copied := make([]byte, 0, len(source)), 0
	for _, next := range insertions {
		rewritten = append(append(rewritten, source[copied:next.offset]...), next.text...)
		copied = next.offset
	}
	return append(rewritten, source[copied:]...)
}

// insertCalleeHook wraps the identifier at first together with its field accesses, so the hook need not copy a table.
func (h *hookInserter) insertCalleeHook(hook string, first int) {
	last := first
	for h.matchKinds(last+1, '.', parse.TIdent) {
		last += 2
	}
	h.insertValueHook(hook, first, last)
}
