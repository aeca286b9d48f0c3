// Package scripts caches Lua scripts and prepares them to run safely on a cluster.
//
// A script that is not proven safe is sent as a wrapped variant with one extra key, the guard key, which is in the same
// slot and never exists. During a slot migration, a server then rejects the call before the script starts.
package scripts

import (
	"bytes"
	"crypto/sha1"
	"encoding/hex"
	"slices"

	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/scripts/lua"
	"github.com/slotwise/slotwise/slots"
)

// MaxAnalyzedBytes is the size of the largest script that is analysed. Analysis takes 0.1 to 2 ms per KiB.
const MaxAnalyzedBytes = 256 << 10

const (
	shaLength = 2 * sha1.Size
	// scriptOverhead is the memory, in bytes, of a registered script's structures, SHAs, and list and index nodes.
	scriptOverhead = 512
)

// Variant is a version of a script that a server can run: the original or the wrapped one.
type Variant struct {
	// SHA is 40 lower-case hexadecimal digits.
	SHA  []byte
	Body []byte
}

func newVariant(body []byte) Variant {
	return Variant{SHA: computeSHA(body), Body: bytes.Clone(body)}
}

// SHA returns the hexadecimal SHA-1 by which servers identify the script body.
func SHA(body []byte) string { return string(computeSHA(body)) }

func computeSHA(body []byte) []byte {
	sum := sha1.Sum(body)
	return hex.AppendEncode(nil, sum[:])
}

// Script is an analysed script. It is immutable.
type Script struct {
	Original Variant
	// Wrapped removes the last element of KEYS and then behaves as Original. Pass its errors to RestoreError. It is nil
	// if the body does not parse. It is also nil if the script needs no run-time hook, and exceeds MaxAnalyzedBytes, is
	// nested too deeply (lua.ErrTooDeep) or would exceed Lua's limits once wrapped.
	//
	// Under a key mapping it is never nil. It takes stored names, while the script sees client names. In a namespace
	// even a call without keys needs the guard key, whose hash tag selects the database.
	Wrapped *Variant
	// Simple is true if the script provably returns no error of its own, and runs at most one literal single-key
	// command, on KEYS[1]. With exactly one key, Original is then safe to send, also under a key mapping.
	Simple bool
	// UsesOnlyKeys is true if the script provably changes no key outside KEYS.
	UsesOnlyKeys bool
	// NamesBitfield is true if the body contains BITFIELD, in any case. That command can change a key without an invalidation.
	NamesBitfield bool
	// NeedsNamespaceKey is true if Wrapped takes a namespace's hash tag from the guard key. A call without keys may then pass
	// that key as its first argument instead.
	NeedsNamespaceKey bool
	// NeedsDatabase is true if Wrapped is for emulated databases, and takes the result of AppendDatabaseArgument as the first
	// argument of a call without keys.
	NeedsDatabase bool
	// KeyProgram is the argument for a Predictor. It is nil if the script uses no key outside KEYS, was not analysed, or is
	// wrapped for a namespace.
	KeyProgram *lua.KeyProgram

	keyMapping *slots.Naming
	// wrapError is the error for every call if the body must be wrapped, for keyMapping or for run-time checks, and cannot be.
	wrapError string
	parsed    bool
	// onlyForwardsKeys: Wrapped has no key mapping, because the script only passes KEYS to commands.
	onlyForwardsKeys bool
	// needsHooks: Original must not run in place of Wrapped.
	needsHooks bool
	checks     keyspaceChecks
	context    contextPlan
	variants   *variantSet
	family     *family
	sizeBytes  int64
}

// restoreNamespaceKey starts Wrapped if NeedsNamespaceKey is set.
const restoreNamespaceKey = "if not KEYS[1] then KEYS[1]=table.remove(ARGV,1) end "

// Prepare copies and analyses body, and wraps it for keyMapping, which may be nil.
func Prepare(body []byte, keyMapping *slots.Naming) *Script {
	f := &family{}
	f.registered = analyzeScript(newVariant(body), keyMapping, f)
	return f.registered
}

// analyzeScript is Prepare for a member of f.
func analyzeScript(original Variant, keyMapping *slots.Naming, f *family) *Script {
	s, body := &Script{Original: original, keyMapping: keyMapping, family: f, NamesBitfield: namesBitfield(original.Body)}, original.Body
	var (
		chunk *lua.Chunk
		err   error
	)
	if len(body) <= MaxAnalyzedBytes && isLua(body) {
		chunk, err = lua.Analyze(body)
	}
	if chunk != nil {
		s.parsed, s.checks = true, newKeyspaceChecks(chunk.Calls, true)
		s.UsesOnlyKeys = !chunk.HasIndirectCalls && len(s.checks.calls) == 0 && !slices.ContainsFunc(chunk.Calls, needsPrediction)
		if keyMapping.Namespace() == "" {
			s.KeyProgram = CompileKeyProgram(chunk)
		}
	}
	s.wrapBody(chunk, err, keyMapping != nil && mayNameEventChannel(body))
	if s.Wrapped != nil {
		s.context, s.sizeBytes = planScriptContext(chunk, body, keyMapping != nil), int64(cap(s.Wrapped.Body))
	}
	s.sizeBytes += int64(scriptOverhead + cap(s.Original.Body) + s.checks.estimateBytes() + s.KeyProgram.EstimateBytes() + s.context.estimateBytes())
	if chunk != nil && s.Wrapped != nil {
		s.addVariants(chunk)
	}
	return s
}

// namesBitfield computes Script.NamesBitfield. It does not allocate, since code can be large.
func namesBitfield(code []byte) bool {
	const name = "bitfield"
	for ; len(code) >= len(name); code = code[1:] {
		if (code[0] == 'b' || code[0] == 'B') && bytes.EqualFold(code[:len(name)], []byte(name)) {
			return true
		}
	}
	return false
}

// wrapBody sets Wrapped and the fields that describe it. chunk is the analysis of s, or nil, possibly because of
// analysisErr. mapsEvents is as for planMappedCalls.
func (s *Script) wrapBody(chunk *lua.Chunk, analysisErr error, mapsEvents bool) {
	var wrapped []byte
	needsHooks := true
	if chunk != nil {
		wrapped, needsHooks = s.wrapAnalyzed(chunk, mapsEvents)
	}
	if s.needsHooks = needsHooks; wrapped == nil && needsHooks {
		wrapped, s.wrapError = wrapUnanalyzed(s.Original, s.keyMapping, analysisErr)
	}
	s.NeedsNamespaceKey = s.keyMapping.Namespace() != "" && !s.onlyForwardsKeys && isLua(s.Original.Body)
	s.NeedsDatabase = s.keyMapping.EmulatesDatabases() && !s.onlyForwardsKeys
	if wrapped == nil {
		return
	}
	if s.NeedsNamespaceKey {
		wrapped = insertPrologue(restoreNamespaceKey, wrapped)
	}
	s.Wrapped = new(newVariant(wrapped))
}

// wrapAnalyzed sets Simple and onlyForwardsKeys, and returns the wrapped body or nil. needsHooks is true if the original body
// must not run.
func (s *Script) wrapAnalyzed(chunk *lua.Chunk, mapsEvents bool) (wrapped []byte, needsHooks bool) {
	runtime := planRuntimeChecks(chunk, true)
	s.onlyForwardsKeys = false
	s.Simple = !runtime.mayScan() && chunk.AtMostOneCall && !chunk.MayReturnError &&
		!slices.ContainsFunc(chunk.Calls, func(call lua.Call) bool { return !touchesFirstKeyOnly(call) || namesDatabase(call) })
	if s.keyMapping == nil {
		wrapped = wrapScript(s.Original, chunk, runtime)
	} else if plans := planMappedCalls(chunk, &runtime, mapsEvents); chunk.OnlyForwardsKeys(plans) {
		wrapped = assembleScript(s.Original, chunk, dropLastKey, s.Original.Body, 0)
		s.onlyForwardsKeys = wrapped != nil
	} else {
		wrapped, s.Simple = wrapWithKeyMapping(s.Original, chunk, plans, runtime, s.keyMapping), false
	}
	return wrapped, s.keyMapping != nil || runtime.needsHooks(chunk)
}

// touchesFirstKeyOnly reports whether call always runs a literal single-key command on KEYS[1].
func touchesFirstKeyOnly(call lua.Call) bool {
	if len(call.Arguments) < 2 || len(call.Arguments[1]) != 1 ||
		!slices.Equal(call.Arguments[1][0], lua.Text{{Kind: lua.Key, Index: 1}}) {
		return false
	}
	return !slices.ContainsFunc(call.Arguments[0], func(text lua.Text) bool {
		name, isLiteral := text.Literal()
		command := commands.Builtin().Lookup([][]byte{[]byte(name)})
		return !isLiteral || command == nil || command.SingleKey() != 1
	})
}

// NeedsValidation reports whether ValidateCall or Prediction.ErrorText can reject any call of s, or one may need a context.
func (s *Script) NeedsValidation() bool {
	return s.wrapError != "" || len(s.checks.calls) > 0 || !s.context.isEmpty() || s.KeyProgram != nil && s.KeyProgram.NamesDatabase
}

// ValidateCall returns the error text for a call with keys and argv that would run a whole-keyspace command, and so silently
// cover one shard, or "" for a valid call. Values computed at run time are checked by the wrapped variant, which fails
// with the same text. A script that was not analysed is checked only at run time. It allocates only for a pattern of more than 512
// bytes.
//
// Under a key mapping, keys are client names, any pattern may allocate, and a script that cannot be wrapped fails.
func (s *Script) ValidateCall(keys, argv [][]byte) string {
	if s.wrapError != "" {
		return s.wrapError
	}
	return s.checks.validateCall(invocation{keys, argv, s.keyMapping})
}
