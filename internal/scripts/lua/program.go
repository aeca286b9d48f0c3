package lua

import "github.com/yuin/gopher-lua/ast"

// program is a syntax tree flattened into the lists that the analysis reads.
type program struct {
	// Set by resolveNames.
	main            *function
	functions       map[*ast.FunctionExpr]*function
	references      map[*ast.IdentExpr]reference
	varargs         map[*ast.Comma3Expr]*function
	globals         map[string]*variable
	callSites       []*callSite
	siteByExpr      map[*ast.FuncCallExpr]*callSite
	uses            []use
	assignedKeys    []ast.Expr // k of every t[k] = v
	constructedKeys []ast.Expr // k of every {[k] = v}
	mainUsesVarargs bool
	shadowsKeys     bool // some local is named KEYS
	maxUpvalues     int

	// Set by classifyUses.
	effects            effect
	escapingReferences []*ast.IdentExpr // identifiers through which redis.call escapes the analysis
	// mappingHookReferences refer to builtins that run no command, but need a hook under a key mapping.
	mappingHookReferences []*ast.IdentExpr
	escapedFunctions      []*function // functions whose callers are not all known
	functionsByField      map[string][]*function
	registrations         []registration

	// budget is the remaining work for evaluation. Once it is exhausted, all values are unknown.
	budget int
}

const (
	baseBudget    = 1 << 14
	budgetPerByte = 8
)

// reference is one occurrence of a variable's identifier.
type reference struct {
	variable *variable
	// wordIndex counts the preceding identifiers and strings. It locates the token: the syntax tree has no columns.
	wordIndex int
}

// variable is a local, a parameter, a global or one result of a function.
type variable struct {
	global  string    // the name, if it is a global
	owner   *function // nil for a global
	shadows *variable
	sources []source
	// initialValue is the value apart from sources, such as that of a loop variable.
	initialValue abstractValue
	// elementOf is t for the v of "for _, v in ipairs(t)", and likewise for pairs.
	elementOf   ast.Expr
	isParameter bool
	// mayBeMutated is true if a table in the variable may be modified.
	mayBeMutated bool

	constant         constant
	constantResolved bool
}

// source is a value assigned to a variable: the one at position of list.
type source struct {
	list     []ast.Expr
	position int
	// caller is the function that contains the call, if the value is an argument.
	caller *function
}

// getExpression returns the expression of s, or nil if s is an additional result of the list's last expression.
func (s source) getExpression() ast.Expr {
	if s.position < len(s.list) {
		return s.list[s.position]
	}
	return nil
}

// isAlias reports whether v is a local that is assigned exactly once, from one expression.
func (v *variable) isAlias() bool {
	return v.owner != nil && !v.isParameter && v.initialValue.kinds == 0 &&
		len(v.sources) == 1 && v.sources[0].getExpression() != nil
}

// trackedVarargs is the number of values of "..." that are tracked: a command name and its first argument.
const trackedVarargs = 2

type function struct {
	parent *function
	// statements is set only for the top level.
	statements []ast.Stmt
	// parameters end with trackedVarargs extra ones if the function takes "...".
	parameters          []*variable
	namedParameterCount int
	returns             [][]ast.Expr
	results             map[int]*variable
	callSites           []*callSite

	localCount, maxLocalCount int
	upvalues                  map[*variable]bool

	escaped, isCallback bool
	// The call graph: a run may reach referencedFunctions, the functions stored under readsFields and, if callsUnknown
	// is set, any escaped function.
	referencedFunctions []*function
	readsFields         []string
	callsUnknown        bool
}

// callSite is a call expression. For pcall(f, ...), callee and arguments are f's.
type callSite struct {
	call      *ast.FuncCallExpr
	callee    ast.Expr // nil for a method call
	arguments []ast.Expr
	protected bool // through pcall

	order     int
	enclosing *function
	statement ast.Stmt
	inLoop    bool
	// isIterator marks the call that heads a generic for.
	isIterator bool
}

// role is how the enclosing code uses the value of an expression.
type role int

const (
	escaping  role = iota // any use not listed below
	inspected             // tested, compared, measured or negated
	indexed               // read at use.key
	modified              // written at some key
	called                // the callee of use.site
	argument              // at use.position of use.site, as written
	assigned              // to use.target
	stored                // in a table, at use.key
)

// use is an occurrence of an identifier, field read or function literal, with its role.
type use struct {
	role     role
	key      ast.Expr
	site     *callSite
	position int
	target   *variable

	expression ast.Expr
	enclosing  *function
}

// registration is a redis.register_function whose name is literal.
type registration struct {
	name     string
	callback *function // nil if unknown
}

// isMultiValued reports whether e yields a variable number of values at the end of a list.
func isMultiValued(e ast.Expr) bool {
	switch e := e.(type) {
	case *ast.FuncCallExpr:
		return !e.AdjustRet
	case *ast.Comma3Expr:
		return !e.AdjustRet
	}
	return false
}

// endsMultiValued reports whether list may yield more values than it has expressions.
func endsMultiValued(list []ast.Expr) bool {
	return len(list) > 0 && isMultiValued(list[len(list)-1])
}

// getRootIdentifier returns a for the expressions a, a.b and a.b.c, and nil if the root of e is no identifier.
func getRootIdentifier(e ast.Expr) *ast.IdentExpr {
	if field, ok := e.(*ast.AttrGetExpr); ok {
		return getRootIdentifier(field.Object)
	}
	root, _ := e.(*ast.IdentExpr)
	return root
}
