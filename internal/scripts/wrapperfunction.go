package scripts

import (
	"bytes"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/slotwise/slotwise/internal/scripts/lua"
)

// WrapperFunctionPrefix is prepended to a function's name to name its wrapper function. A wrapper function takes stored names, a
// guard key as a wrapped script does, and KeyMappingArgument as an extra last argument.
const WrapperFunctionPrefix = "slotwise_twin_"

// libraryHeader follows the "#!" line of a wrapped library, which is a storage format. It holds the format version, the
// SHA of the source and the length of the prologue. The prologue follows, and then the source with insertions, each of
// which contains the name from formatHookName.
const libraryHeader = "--[[slotwise library 1 %s %d]]"

var libraryHeaderPattern = regexp.MustCompile(`^--\[\[slotwise library 1 ([0-9a-f]{40}) ([0-9]{1,9})\]\]`)

// hooksOnlyMarker starts the prologue of a library that has run-time hooks, but was not prepared for a key mapping. It holds the
// version of the hooks. A proxy that does not know the marker can still unwrap the library.
const hooksOnlyMarker = hooksOnlyPrefix + "2]]"

const hooksOnlyPrefix = "--[[slotwise hooks "

// PrepareLibrary returns the text that is stored for the library code, and its analysis, which is nil if there is none.
// Each function behaves as before. If isMapped is set or code has wrapper functions, each gains a wrapper function for any key
// mapping. Otherwise the library is wrapped only if it needs a run-time hook.
//
// Code that is not Lua or does not parse is returned unchanged, so that the server reports its own error. That is safe,
// because such code has no wrapper functions.
func PrepareLibrary(code string, isMapped bool) (stored string, library *Library, err error) {
	isMapped = isMapped || HasWrapperFunctions(code)
	code, _ = UnwrapLibrary(code)
	source := []byte(code)
	if name, _ := ParseLibraryName(source); name == "" || !bytes.Contains(source, []byte("\n")) {
		return code, nil, nil
	}
	library, chunk, err := analyzeLibrary(source)
	_, isSyntaxError := errors.AsType[*lua.SyntaxError](err)
	switch {
	case isSyntaxError:
		return code, nil, nil
	case err == nil:
		// Only a wrapper function can take a call context, so a library that may use subscriber counts gets those if it can.
		addsWrappers := !isMapped && !newContextPlan(chunk, chunk.Calls, false, 0).isEmpty()
		if stored, err = wrapLibrary(source, chunk, wrapperKinds{forMapping: isMapped, forCounts: addsWrappers}); err != nil && addsWrappers {
			stored, err = wrapLibrary(source, chunk, wrapperKinds{})
		}
	case !isMapped:
		stored, err = hookUnanalyzedLibrary(source)
	}
	switch {
	case err != nil && isMapped:
		return "", nil, fmt.Errorf("the library cannot be prepared for renaming keys: %w", err)
	case err != nil:
		return "", nil, fmt.Errorf("the library cannot be loaded: %s: %w", unhookedText, err)
	}
	if library != nil {
		library.planContexts(chunk, source, stored)
	}
	return stored, library, nil
}

// wrapperKinds says what a library needs wrapper functions for: a key mapping, subscriber counts or emulated databases.
type wrapperKinds struct{ forMapping, forCounts, forDatabases bool }

// wrapLibrary returns the stored text of the library source, whose analysis is chunk.
func wrapLibrary(source []byte, chunk *lua.Chunk, kinds wrapperKinds) (stored string, err error) {
	isMapped := kinds != wrapperKinds{}
	runtime := planRuntimeChecks(chunk, !chunk.MayRetainKeys())
	hookCount := 1 // the Escape hook
	if isMapped {
		hookCount = mappingLocals
	} else if !runtime.needsHooks(chunk) {
		return string(source), nil
	}
	if chunk.UpvalueCount+hookCount > lua.MaxUpvalues || chunk.LocalCount+hookCount > lua.MaxLocals {
		return "", fmt.Errorf("wrapping adds %d locals and upvalues, which may exceed Lua's limit of %d locals or %d upvalues",
			hookCount, lua.MaxLocals, lua.MaxUpvalues)
	}
	sha := computeSHA(source)
	hooks := newLibraryHooks(sha)
	// UnwrapLibrary of every release must be able to remove the insertions, so all checks are in the Escape hook.
	checkedCalls := slices.Concat(runtime.keyspaceCalls, runtime.multiKeyCalls, runtime.scanCalls)
	var (
		body     []byte
		prologue string
	)
	if isMapped {
		plans := planMappedCalls(chunk, &runtime, mayNameEventChannel(source))
		// The Catch hook of redis.pcall is the Escape hook, which maps the keys itself.
		lua.InterceptCalls(plans, slices.Concat(checkedCalls, chunk.SelectRedisPcalls(runtime.fallibleCalls)))
		if prologue = buildLibraryPrologue(hooks, runtime, defineContextWrapper(chunk), kinds.forDatabases); !kinds.forMapping {
			prologue = hooksOnlyMarker + prologue // so that FUNCTION DUMP shows the source
		}
		body, err = chunk.InsertMappingHooks(plans, lua.Forwarding{}, newMappingChecks(plans, runtime), hooks)
	} else {
		prologue = buildHooksOnlyPrologue(hooks, runtime)
		body, err = chunk.InsertCheckHooks(lua.Checks{
			Intercepted: checkedCalls, Fallible: runtime.fallibleCalls, InterceptsRegistration: runtime.needsKeyspaceCheck(),
		}, hooks)
	}
	if err != nil {
		return "", err
	}
	if stored = assembleLibrary(sha, prologue, body); !chunk.IsRewriteValid([]byte(stored)) {
		return "", errors.New("the hooks exceed a limit of Lua's compiler")
	}
	return stored, nil
}

// hookUnanalyzedLibrary returns the stored text, without wrapper functions, of a library that is too large or too deep to
// analyse. Source that cannot compile or needs no hook is returned unchanged.
func hookUnanalyzedLibrary(source []byte) (stored string, err error) {
	sites, err := lua.FindHookSites(source, isExemptWithoutMapping)
	if err != nil || !sites.NeedsHooks {
		return string(source), nil //nolint:nilerr // the server reports the syntax error
	}
	sha := computeSHA(source)
	hooks := newLibraryHooks(sha)
	stored = assembleLibrary(sha, buildHooksOnlyPrologue(hooks, allRuntimeChecks), sites.InsertHooks(hooks))
	if err = lua.CheckSyntax([]byte(stored)); err != nil && lua.CheckSyntax(source) != nil {
		return string(source), nil
	}
	return stored, err
}

// assembleLibrary returns the stored text of the library whose source has sha. body is that source with insertions.
func assembleLibrary(sha []byte, prologue string, body []byte) string {
	return string(insertPrologue(fmt.Sprintf(libraryHeader, sha, len(prologue))+prologue, body))
}

// buildHooksOnlyPrologue returns Lua code that defines the Escape hook of a library without wrapper functions.
func buildHooksOnlyPrologue(hooks lua.Hooks, runtime runtimeChecks) string {
	return hooksOnlyMarker + "local " + hooks.Escape + " do local home,last_refusal,with_context " +
		"local function new_hook() return " + runtime.buildUnmappedEscapeHook(libraryChunkName) + " end " +
		fillDatabasePlaceholders(joinPrologues("library_home", "library"), false) + hooks.Escape + "=escape end;"
}

func newLibraryHooks(sha []byte) lua.Hooks {
	hooks := newMappingHooks(sha)
	hooks.Catch, hooks.CatchCall, hooks.Comment = hooks.Escape, hooks.Escape, "--[["+hooks.Keys+"]]"
	return hooks
}

// buildLibraryPrologue returns Lua code that defines hooks for both key rules and namespaces and, if isForDatabases is set, for
// emulated databases. contextWrapper comes from defineContextWrapper.
func buildLibraryPrologue(hooks lua.Hooks, runtime runtimeChecks, contextWrapper string, isForDatabases bool) string {
	modes, state, wrappers := []string{"namespace", "rules"}, sharedState, contextWrapper
	if isForDatabases {
		modes, state, wrappers = append(modes, "database"), state+databaseState, wrappers+buildDatabaseWrapper()
	}
	return fmt.Sprintf("local %s,%s do local names,twin_prefix,namespace_argument=nil,%s,%s ",
		hooks.Keys, hooks.Escape, quoteLua(WrapperFunctionPrefix), quoteLua(namespaceArgument)) +
		state +
		"local function enter_namespace(keys) local known,forwarded={},0 " + joinPrologues("namespace") + "end " +
		"local function enter_rules(keys) local known,forwarded={},0 " + joinPrologues("rule_matcher", "rules_function") + "end " +
		"local function new_hook() return " + buildEscapeHook(libraryChunkName, getFullLayoutList(), runtime, modes...) + " end " +
		"local function publish() " + hooks.Keys + "=names end " +
		joinPrologues("library_mapping") + wrappers + fillDatabasePlaceholders(joinPrologues("library"), isForDatabases) + hooks.Escape + "=escape end;"
}

// wrappedLibrary has the parts of a library with a libraryHeader. They borrow from its text.
type wrappedLibrary struct {
	// shebang is the "#!" line, and body is the rest of the source, with insertions.
	shebang, sourceSHA, prologue, body string
}

// splitLibrary returns the parts of stored. Without a libraryHeader they are empty, and hasHeader is false.
func splitLibrary(stored string) (parts wrappedLibrary, hasHeader bool) {
	// FindCodeStart needs only the first line and one more byte.
	start := lua.FindCodeStart([]byte(stored[:min(strings.IndexByte(stored, '\n')+2, len(stored))]))
	header := libraryHeaderPattern.FindStringSubmatch(stored[start:])
	if header == nil {
		return parts, false
	}
	rest := stored[start+len(header[0]):]
	length, _ := strconv.Atoi(header[2])
	length = min(length, len(rest))
	return wrappedLibrary{stored[:start], header[1], rest[:length], rest[length:]}, true
}

// HasWrapperFunctions reports whether the library stored was prepared for a key mapping.
func HasWrapperFunctions(stored string) bool {
	parts, hasHeader := splitLibrary(stored)
	return hasHeader && !strings.HasPrefix(parts.prologue, hooksOnlyPrefix)
}

// registersPrefix reports whether the prologue of the library stored registers wrapper functions whose names have prefix.
func registersPrefix(stored, prefix string) bool {
	parts, _ := splitLibrary(stored)
	return strings.Contains(parts.prologue, quoteLua(prefix))
}

// UnwrapLibrary returns the exact source of a library that PrepareLibrary wrapped, and any other code unchanged.
func UnwrapLibrary(stored string) (code string, wrapped bool) {
	parts, hasHeader := splitLibrary(stored)
	if !hasHeader {
		return stored, false
	}
	sha := []byte(parts.sourceSHA)
	hooks := newLibraryHooks(sha)
	insertions := regexp.MustCompile(hooks.Keys + `\[ |` + hooks.Escape + `\(|` + regexp.QuoteMeta(hooks.Comment) + `(\]|,[0-9]+\))`)
	code = parts.shebang + insertions.ReplaceAllLiteralString(parts.body, "")
	if !bytes.Equal(computeSHA([]byte(code)), sha) {
		return stored, false
	}
	return code, true
}

// RestoreFunctionError replaces the wrapper function's name in the error frame reply with the original function's name.
// It never modifies reply.
func RestoreFunctionError(reply []byte) []byte {
	const label = " script: "
	offset := bytes.LastIndex(reply, []byte(label+WrapperFunctionPrefix))
	if offset < 0 || reply[0] != '-' {
		return reply
	}
	offset += len(label)
	return append(reply[:offset:offset], TrimWrapperPrefix(reply[offset:])...)
}
