package lua

import (
	"bytes"
	"fmt"
	"slices"

	"github.com/yuin/gopher-lua/parse"
)

// operandEndKinds are the kinds of token after which an identifier begins a new statement.
var operandEndKinds = []int{
	parse.TIdent, parse.TNumber, parse.TString, parse.TNil, parse.TTrue, parse.TFalse, parse.T3Comma, parse.TEnd, ')', ']', '}',
}

// suffixStartKinds are the kinds of token that index or call the preceding expression.
var suffixStartKinds = []int{'.', ':', '[', '(', '{', parse.TString}

// scanVariables calls visit for each identifier of source that is no field name. isRead is false for a declaration, an
// assignment target and a key in a table constructor. It stores only the open brackets and blocks. usesVarargs is Chunk.UsesVarargs.
func scanVariables(source []byte, visit func(name token, isRead bool)) (usesVarargs bool, err error) {
	// inExpression is false among declared names and assignment targets.
	type level struct{ inExpression, isBracket, inFunction bool }
	var (
		previous, pending token
		levels            = []level{{}}
		inFunctionHeader  bool
	)
	visitPending := func(nextKind int) {
		if pending.kind == parse.TIdent {
			isOperand := levels[len(levels)-1].inExpression && nextKind != '='
			visit(pending, !inFunctionHeader && (isOperand || slices.Contains(suffixStartKinds, nextKind)))
		}
		pending = token{}
	}
	err = scanTokens(source, func(current token, closes int) {
		visitPending(current.kind)
		if closes >= 0 {
			levels = levels[:len(levels)-1]
		} else if closingTokens[current.kind] != 0 {
			isBracket := current.kind == '(' && !inFunctionHeader || current.kind == '[' || current.kind == '{'
			levels = append(levels, level{isBracket, isBracket, levels[len(levels)-1].inFunction || current.kind == parse.TFunction})
		}
		innermost := &levels[len(levels)-1]
		switch current.kind {
		case '=', parse.TReturn, parse.TIn, parse.TIf, parse.TElseIf, parse.TWhile, parse.TUntil:
			innermost.inExpression = true
		case ';', parse.TLocal, parse.TFor, parse.TThen, parse.TElse:
			innermost.inExpression = innermost.isBracket
		case parse.TFunction, ')':
			inFunctionHeader = current.kind == parse.TFunction
		case parse.T3Comma:
			usesVarargs = usesVarargs || !innermost.inFunction
		case parse.TIdent:
			if slices.Contains(operandEndKinds, previous.kind) {
				innermost.inExpression = false
			}
			if previous.kind != '.' && previous.kind != ':' {
				pending = current
			}
		}
		previous = current
	})
	visitPending(parse.EOF)
	return usesVarargs, err
}

// HookSites are the reads of variables that have the name of a builtin that runs commands or catches their errors, in
// source of any size. The Escape hook returns any other value unchanged, so a local of such a name is harmless.
type HookSites struct {
	// UsesVarargs is Chunk.UsesVarargs.
	UsesVarargs bool
	// CanStoreHookInKeys is true if a metatable of KEYS is reachable everywhere, and is never read or replaced.
	CanStoreHookInKeys bool
	// NeedsHooks is true if any site is not a use of redis.register_function.
	NeedsHooks bool

	source []byte
	sites  []hookSite
}

// hookSite is the expression from offset start to end. line is the argument of its hook.
type hookSite struct{ start, end, line int }

// maxLineConstant bounds the distinct line numbers in hooks, each of which takes one of a function's 262,143 constants.
const maxLineConstant = 1 << 12

// FindHookSites scans source once. It skips a read of redis.FIELD that isExempt accepts; command is the literal first
// argument of a call, or "". The error is a *SyntaxError if source is unbalanced, and so could close an enclosing function.
func FindHookSites(source []byte, isExempt func(field, command string) bool) (found HookSites, err error) {
	found = HookSites{source: source, CanStoreHookInKeys: true}
	found.UsesVarargs, err = scanVariables(source, func(name token, isRead bool) {
		end := name.offset + name.length
		text := source[name.offset:end]
		switch string(text) {
		case "KEYS":
			found.CanStoreHookInKeys = found.CanStoreHookInKeys && isRead
		case "setmetatable", "getmetatable", "setfenv":
			found.CanStoreHookInKeys = false
		}
		path := resolveGlobal(string(text)).builtin
		if !isRead || !leadsToCommands(path) && !leadsToCaughtErrors(path) && !lookupBuiltin(path).affectsKeyMapping {
			return
		}
		line, field := name.line, ""
		if path == redisTable {
			if use := fieldUsePattern.FindSubmatch(source[end:]); use != nil {
				if field = string(use[1]); isExempt(field, string(use[2])) {
					return
				}
			}
			// A hook around the callee knows the line of a tail call.
			if call := fieldCallPattern.FindSubmatch(source[end:]); call != nil {
				if end += len(call[1]); field == "call" && !bytes.HasSuffix(bytes.TrimRight(source[:name.offset], " \t\r\n"), []byte("return")) {
					line = min(line, maxLineConstant) // see Hooks.Escape
				}
			}
		}
		found.NeedsHooks = found.NeedsHooks || field != "register_function"
		found.sites = append(found.sites, hookSite{name.offset, end, line})
	})
	return found, err
}

// InsertHooks returns a copy of the source with the Escape hook around each site.
func (h HookSites) InsertHooks(hooks Hooks) []byte {
	hooked, copied := make([]byte, 0, len(h.source)+len(h.sites)*(len(hooks.Escape)+len(hooks.Comment)+len("(,4096)"))), 0
	for _, site := range h.sites {
		hooked = append(append(hooked, h.source[copied:site.start]...), hooks.Escape...)
		hooked = fmt.Appendf(hooked, "(%s%s,%d)", h.source[site.start:site.end], hooks.Comment, site.line)
		copied = site.end
	}
	return append(hooked, h.source[copied:]...)
}
