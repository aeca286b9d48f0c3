// Package scriptcall parses and encodes EVAL, EVALSHA and FCALL commands, and the guard that keeps
// them from running while their slot migrates. It is stateless and does not allocate.
package scriptcall

import (
	"bytes"
	"strings"

	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/internal/scripts"
	"github.com/slotwise/slotwise/internal/scripts/lua"
)

// FirstKeyIndex is the index of a call's first key among its arguments.
const FirstKeyIndex = 3

// Kind says how a command names the code that it calls.
type Kind uint8

// The kinds of command.
const (
	NotCall Kind = iota
	Eval         // EVAL and EVAL_RO
	EvalSHA      // EVALSHA and EVALSHA_RO
	FCall        // FCALL and FCALL_RO
)

// GetKind returns the kind of command, which may be nil.
func GetKind(command *commands.Command) Kind {
	switch {
	case command == nil || command.Class != commands.Script:
		return NotCall
	case command.Name[0] == 'f':
		return FCall
	case strings.HasPrefix(command.Name, "evalsha"):
		return EvalSHA
	}
	return Eval
}

// Form says how a call is kept from running partially on a migrating slot, and how an error
// that the script raises is distinguished from a node's.
type Form uint8

// The forms of a call.
const (
	// Opaque: nothing is known about the code, so it runs inside a MULTI.
	Opaque Form = iota
	// Simple: the script is proven to need neither precaution, and is sent unchanged.
	Simple
	// Wrapped: the script is sent with a prologue and a guard key.
	Wrapped
)

// Call describes the frame of a call. Its zero value stands for any other command.
type Call struct {
	// Script is nil for a function, and for a SHA that the proxy has not seen.
	Script *scripts.Script
	// KeyProgram is that of the script or function, or nil.
	KeyProgram *lua.KeyProgram
	KeyCount   int
	frameLayout
	// argumentCount is that of the frame. It shares a word with the next fields, since each call copies this structure several times.
	argumentCount int32

	// Database is the emulated database of a script call without keys, or 0.
	Database uint16

	Kind       Kind
	Form       Form
	IsReadOnly bool
	// BySHA: nodes are sent the SHA rather than the body.
	BySHA bool
	// hasExtraKey: the key mapping has already added the last key, which wrapped code drops.
	hasExtraKey bool
	// HidesExtraKey: the user may not declare that key, which is the only one. Wrapped code then finds it before ARGV.
	HidesExtraKey bool
	// HasBuiltKey: the call has no keys, and is routed by one that its code builds.
	HasBuiltKey bool
	// UsesOnlyKeys: the call is of a function that is known to use no key outside KEYS.
	UsesOnlyKeys bool
}

// frameLayout has offsets in a call's frame: the text of the body, SHA or function name, and the first frames of KEYS and ARGV.
type frameLayout struct {
	targetStart, targetEnd, keysOffset, argvOffset int
}

// ParseKeyCount returns the numkeys argument of a call, or else the server's error text for it.
func ParseKeyCount(kind Kind, args [][]byte) (count int, errorText string) {
	n, ok := resp.ParseInt(args[2])
	switch {
	case !ok && kind == FCall:
		return 0, "ERR Bad number of keys provided"
	case !ok:
		return 0, resp.NotIntegerText
	case n > int64(len(args)-FirstKeyIndex):
		return 0, "ERR Number of keys can't be greater than number of args"
	case n < 0:
		return 0, "ERR Number of keys can't be negative"
	}
	return int(n), ""
}

// New describes the call in parsed, as an opaque one. It has keyCount keys, of which the client sent declaredCount.
func New(command *commands.Command, parsed *resp.Request, keyCount, declaredCount int) Call {
	kind := GetKind(command)
	call := Call{
		Kind: kind, KeyCount: keyCount, BySHA: kind == EvalSHA, IsReadOnly: strings.HasSuffix(command.Name, "_ro"),
		hasExtraKey: keyCount > declaredCount,
	}
	call.SetOffsets(parsed)
	return call
}

// SetOffsets makes the call describe the frame of parsed, which has the call's number of keys.
func (c *Call) SetOffsets(parsed *resp.Request) {
	c.frameLayout = frameLayout{
		targetStart: parsed.Offset(1), targetEnd: parsed.Offset(1) + len(parsed.Args[1]),
		keysOffset: parsed.End(2), argvOffset: parsed.End(2 + c.KeyCount),
	}
	c.argumentCount = int32(len(parsed.Args))
}

// WithoutOffsets returns a value that is equal for calls that differ only in their keys and arguments.
func (c Call) WithoutOffsets() Call {
	c.frameLayout, c.argumentCount = frameLayout{}, 0
	return c
}

// SetScript sets the call's script, and the cheapest form that the script allows. A nil script is opaque.
func (c *Call) SetScript(script *scripts.Script) {
	if script != nil {
		c.KeyProgram = script.KeyProgram
	}
	switch c.Script, c.Form = script, Opaque; {
	case script == nil:
	case script.Simple && c.KeyCount <= 1 && !c.hasExtraKey:
		c.Form = Simple
	case script.Wrapped != nil:
		c.Form = Wrapped
	}
}

// SendBySHA sets whether an EVAL is sent to nodes as EVALSHA.
func (c *Call) SendBySHA(bySHA bool) { c.BySHA = bySHA }

// IsCall reports whether the command is a call.
func (c *Call) IsCall() bool { return c.Kind != NotCall }

// HasSlot reports whether the call is routed by a key.
func (c *Call) HasSlot() bool { return c.KeyCount > 0 || c.HasBuiltKey }

// GetDeclaredCount returns the number of keys that the client has sent.
func (c *Call) GetDeclaredCount() int {
	if c.hasExtraKey {
		return c.KeyCount - 1
	}
	return c.KeyCount
}

// HasOnlyExtraKey reports whether the client has sent the call without keys, and a namespace has added one.
func (c *Call) HasOnlyExtraKey() bool { return c.hasExtraKey && c.KeyCount == 1 }

// IsOpaque reports whether the command is a call of code that has no simple or wrapped form.
func (c *Call) IsOpaque() bool { return c.IsCall() && c.Form == Opaque }

// CanMiss reports whether the node might lack the code.
func (c *Call) CanMiss() bool { return c.BySHA || c.Kind == FCall }

// GetTarget returns the body, SHA or function name in the call's frame.
func (c *Call) GetTarget(frame []byte) []byte { return frame[c.targetStart:c.targetEnd] }

// GetCode returns the script as it is sent to nodes.
func (c *Call) GetCode() *scripts.Variant {
	if c.Form == Wrapped {
		return c.Script.Wrapped
	}
	return &c.Script.Original
}

// IsRaisedByScript reports whether a running script raised the error in reply.
func IsRaisedByScript(reply []byte) bool { return bytes.Contains(reply, []byte(" script: ")) }

// IsUndeclaredKeyError reports whether reply is a node's error about a key outside the script's slot.
func IsUndeclaredKeyError(reply []byte) bool {
	return bytes.Contains(reply, []byte("to access a non local key in a cluster node")) ||
		bytes.Contains(reply, []byte("to access keys that do not hash to the same slot")) ||
		bytes.Contains(reply, []byte("to access keys that don't hash to the same slot"))
}

// ExplainUndeclaredKey appends the remedy to an error reply about a key outside the script's slot.
// It returns any other reply unchanged.
func ExplainUndeclaredKey(reply []byte) []byte {
	if !IsUndeclaredKeyError(reply) {
		return reply
	}
	text := string(resp.Text(reply))
	return resp.Error(text + " (The script used a key or an SPUBLISH channel outside the slot of its KEYS, and its earlier writes stay. " +
		"Pass every key in KEYS and give them one hash tag, as in {tag}a and {tag}b, or run the proxy with --key-rule or --namespace.)")
}
