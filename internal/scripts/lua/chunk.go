// Package lua statically analyses a Redis script or function library. Every proof uses an allowlist: a construct that
// is not recognized has an unknown result. Time and memory are linear in the size of the source.
package lua

import (
	"bytes"
	"errors"
	"fmt"

	"github.com/yuin/gopher-lua/ast"
)

// ErrTooDeep is returned for valid source that chains more than about 4,000 operators, calls or elseif branches.
var ErrTooDeep = errors.New("the Lua code is nested too deeply to analyse")

// SyntaxError is a violation of Lua 5.1 syntax or of a limit of its compiler.
type SyntaxError struct {
	Line    int
	Message string
}

func (e *SyntaxError) Error() string {
	return fmt.Sprintf("line %d: %s", e.Line, e.Message)
}

// Call is one call site of redis.call or redis.pcall, direct or through an alias.
type Call struct {
	Line int
	// Arguments start with the command's name.
	Arguments []Value
	// Rest describes a variable number of trailing arguments: KEYS or ARGV from Index on, or Unknown. It may be nil.
	Rest *Part

	site *callSite // retains the syntax tree
}

// CommandNames returns the possible values of the call's first argument.
func (c Call) CommandNames() Value {
	switch {
	case len(c.Arguments) > 0:
		return c.Arguments[0]
	case c.Rest != nil:
		return Value{{*c.Rest}}
	}
	return nil
}

// Detach returns a copy of c that has only Arguments and Rest, and so does not retain the syntax tree.
func (c Call) Detach() Call { return Call{Arguments: c.Arguments, Rest: c.Rest} }

// IsResultUsed reports whether the code may read the call's reply, which it cannot if the call is a whole statement.
func (c Call) IsResultUsed() bool {
	statement, isCallStatement := c.site.statement.(*ast.FuncCallStmt)
	return !isCallStatement || statement.Expr != c.site.call
}

// Chunk is an analysed script or library. It retains the whole syntax tree, and is not safe for concurrent use.
type Chunk struct {
	// Calls are the reachable calls, in source order.
	Calls []Call
	// HasIndirectCalls is true if redis.call may run outside Calls: as a value, or through _G or loadstring.
	HasIndirectCalls bool
	// AtMostOneCall is true if provably no run executes two calls.
	AtMostOneCall bool
	// MayReturnError is false if the script provably never returns an error table.
	MayReturnError bool
	// MayRaiseWithMetatable is true if the script may raise a table with a metatable, which can prevent the server from
	// adding the script's name and line to the error.
	MayRaiseWithMetatable bool
	// MayRaiseAtLevel is true if error may get a level argument, which can expose stack frames outside the script.
	MayRaiseAtLevel bool
	// UsesVarargs is true if the top level uses "...".
	UsesVarargs bool
	// UsesGlobalArg is true if the script refers to a global named arg.
	UsesGlobalArg bool
	// LocalCount is the maximum number of locals in scope at once at the top level.
	LocalCount int
	// UpvalueCount is the maximum number of upvalues of any function.
	UpvalueCount int
	// Functions are the literal function names that a library registers.
	Functions []string

	source      []byte
	program     *program
	isNearLimit bool
}

// IsRewriteValid reports whether the servers can compile rewritten, which is the source of c with hooks, a prologue or a
// frame. It parses rewritten only if c is near a limit of the compiler.
func (c *Chunk) IsRewriteValid(rewritten []byte) bool {
	return !c.isNearLimit || CheckSyntax(rewritten) == nil
}

// FindCodeStart returns the offset of the Lua code in source, after any "#!" line.
func FindCodeStart(source []byte) int {
	if !bytes.HasPrefix(source, []byte("#!")) {
		return 0
	}
	_, code, _ := bytes.Cut(source, []byte("\n"))
	// To Lua, LF CR is one line break.
	return len(source) - len(bytes.TrimPrefix(code, []byte("\r")))
}

// findLexerStart returns the offset from which a server compiles source: it skips the "#!" line but not its line break,
// so line numbers are preserved.
func findLexerStart(source []byte) int {
	if FindCodeStart(source) == 0 {
		return 0
	}
	shebang, _, _ := bytes.Cut(source, []byte("\n"))
	return len(shebang)
}

// Analyze parses and analyses source, which may begin with a "#!" line. The
// error is a *SyntaxError or ErrTooDeep. The chunk borrows source.
func Analyze(source []byte) (*Chunk, error) {
	statements, isNearLimit, err := parseSource(source)
	if err != nil {
		return nil, err
	}
	p, err := resolveNames(statements)
	if err != nil {
		return nil, err
	}
	p.budget = baseBudget + budgetPerByte*len(source)
	p.classifyUses()

	roots, functions := []*function{p.main}, []string(nil)
	for _, registered := range p.registrations {
		functions = append(functions, registered.name)
		if registered.callback != nil {
			roots = append(roots, registered.callback)
		}
	}
	e := newEvaluator(p, nil, nil)
	c := &Chunk{
		Calls:                 e.collectCalls(p.findReachable(roots)),
		HasIndirectCalls:      len(p.escapingReferences) > 0,
		MayRaiseWithMetatable: p.effects&usesReflection != 0 || p.effects&setsMetatables != 0 && p.effects&raisesError != 0,
		MayRaiseAtLevel:       p.effects&raisesAtLevel != 0,
		UsesVarargs:           p.mainUsesVarargs,
		UsesGlobalArg:         p.globals["arg"] != nil,
		LocalCount:            p.main.maxLocalCount,
		UpvalueCount:          p.maxUpvalues,
		Functions:             functions,
		source:                source,
		program:               p,
		isNearLimit:           isNearLimit,
	}
	c.MayReturnError = e.mayReturnError()
	c.AtMostOneCall = !c.HasIndirectCalls && p.effects&usesReflection == 0 && hasAtMostOneCall(statements, c.Calls, p.main)
	return c, nil
}

// CollectFunctionCalls returns the calls reachable from the library function Functions[i], with its two parameters as
// KEYS and ARGV. It reports false once the work budget is exhausted; use Calls then, which covers every function.
func (c *Chunk) CollectFunctionCalls(i int) ([]Call, bool) {
	p := c.program
	callback := p.registrations[i].callback
	if callback == nil {
		return c.CollectUnnamedFunctionCalls()
	}
	return p.collectCallsFrom([]*function{callback}, callback)
}

// CollectUnnamedFunctionCalls is CollectFunctionCalls for a function registered under a computed name.
func (c *Chunk) CollectUnnamedFunctionCalls() ([]Call, bool) {
	if c.program.effects&registersUnknown == 0 {
		return nil, true
	}
	return c.program.collectCallsFrom(c.program.escapedFunctions, nil)
}

// UsesGlobal reports whether the source refers to the global called name.
func (c *Chunk) UsesGlobal(name string) bool { return c.program.globals[name] != nil }

// ListKeyUsers reports, for each of Functions, whether it may use its first parameter, which holds the declared keys.
func (c *Chunk) ListKeyUsers() []bool {
	isReferenced := map[*variable]bool{}
	for _, r := range c.program.references {
		isReferenced[r.variable] = true
	}
	usesKeys := make([]bool, len(c.Functions))
	for i, registered := range c.program.registrations {
		f := registered.callback
		usesKeys[i] = f == nil || len(f.parameters) > 0 && (f.namedParameterCount == 0 || isReferenced[f.parameters[0]])
	}
	return usesKeys
}
