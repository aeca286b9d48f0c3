package scriptcall

import (
	"bytes"

	"github.com/slotwise/slotwise/internal/recordstore"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/internal/scripts"
	"github.com/slotwise/slotwise/slots"
)

// A node that is migrating a slot away rejects any command that names a key it lacks, and the
// importing node rejects all that come without ASKING. So a command that also names a guard key,
// which never exists, runs on neither until the slot migration has ended.
const (
	// maxGuardPrefix bounds the size of a key that its guard key repeats.
	maxGuardPrefix = 1 << 10
)

// AppendGuardKey appends a guard key in slot as a bulk string. Where it can, the guard key starts
// with key, which is in the same slot, so that it matches the user's ACL key patterns.
func AppendGuardKey(b, key []byte, slot slots.Slot) []byte {
	_, hasTag := slots.Tag(key)
	if len(key) > maxGuardPrefix || !hasTag && bytes.IndexByte(key, '{') >= 0 {
		key, hasTag = nil, false
	}
	if hasTag {
		b = append(resp.AppendHeader(b, '$', len(key)+len(recordstore.GuardSuffix)), key...)
	} else {
		tag := slots.TagFor(slot)
		b = append(resp.AppendHeader(b, '$', len(key)+len(tag)+len("{}")+len(recordstore.GuardSuffix)), key...)
		b = append(append(append(b, '{'), tag...), '}')
	}
	return append(b, recordstore.GuardSuffix+"\r\n"...)
}

// AppendGuardCheck appends an EXISTS of key's guard key, which a node rejects exactly when it would reject a guarded call.
func AppendGuardCheck(b, key []byte, slot slots.Slot) []byte {
	return AppendGuardKey(append(b, "*2\r\n$6\r\nEXISTS\r\n"...), key, slot)
}

// AppendLoad appends SCRIPT LOAD for the call's code.
func (c *Call) AppendLoad(b []byte) []byte {
	return append(append(c.AppendLoadHeader(b), c.GetCode().Body...), "\r\n"...)
}

// AppendLoadHeader appends the part of AppendLoad that precedes the body.
func (c *Call) AppendLoadHeader(b []byte) []byte {
	return resp.AppendHeader(append(b, "*3\r\n$6\r\nSCRIPT\r\n$4\r\nLOAD\r\n"...), '$', len(c.GetCode().Body))
}

// Encoding selects how one attempt of a call is encoded.
type Encoding struct {
	// ByBody forces EVAL, and ForceWrapped the wrapped form of a simple script.
	ByBody, ForceWrapped bool
	// Guarded makes the extra key of a wrapped script a guard key. Otherwise it repeats the first key, if there is one.
	Guarded bool
}

// Encode returns the call as a node must receive it, in two parts: head is appended to b, and
// tail is a slice of frame. key is the call's first key or built key, and slot its slot.
func (c Call) Encode(b, frame, key []byte, slot slots.Slot, encoding Encoding) (head, tail []byte) {
	if encoding.ForceWrapped && c.Form == Simple {
		c.Form = Wrapped
	}
	bySHA := c.BySHA && !encoding.ByBody
	if c.HidesExtraKey && c.Script == nil {
		return append(append(b, frame[:c.targetEnd]...), "\r\n$1\r\n0\r\n"...), frame[c.keysOffset:]
	}
	if c.Script == nil || c.Form != Wrapped && bySHA == (c.Kind == EvalSHA) && (!bySHA || bytes.Equal(c.GetTarget(frame), c.Script.Original.SHA)) {
		return b, frame
	}
	extraKeyCount := 0
	if c.Form == Wrapped && !c.hasExtraKey && (c.KeyCount > 0 || c.HasBuiltKey && encoding.Guarded) {
		extraKeyCount = 1
	}
	if c.HidesExtraKey {
		if c.KeyCount = 0; !c.Script.NeedsNamespaceKey {
			c.keysOffset, c.argumentCount = c.argvOffset, c.argumentCount-1
		}
	}
	addsDatabase := c.Database != 0 && c.Script.NeedsDatabase
	if addsDatabase {
		c.argumentCount++
	}
	b = appendName(resp.AppendHeader(b, '*', int(c.argumentCount)+extraKeyCount), c.GetCode(), bySHA, c.IsReadOnly)
	b = append(resp.AppendBulkInt(b, c.KeyCount+extraKeyCount), frame[c.keysOffset:c.argvOffset]...)
	if extraKeyCount > 0 && encoding.Guarded {
		b = AppendGuardKey(b, key, slot)
	} else if extraKeyCount > 0 {
		b = resp.AppendBulk(b, key)
	}
	if addsDatabase {
		b = append(scripts.AppendDatabaseArgument(resp.AppendHeader(b, '$', scripts.DatabaseArgumentLength), int(c.Database)), "\r\n"...)
	}
	return b, frame[c.argvOffset:]
}

// oneKeyPrefixSize is the size of the three arguments that precede the key of a one-key EVALSHA.
const oneKeyPrefixSize = len("$7\r\nEVALSHA\r\n$40\r\n") + 40 + len("\r\n$1\r\n1\r\n")

// AppendGuardedOneKey appends frame, an EVALSHA of script with one key in slot, as a guarded call
// of the wrapped form. Unlike Encode, it needs no parsed Call.
func AppendGuardedOneKey(b, frame []byte, script *scripts.Script, slot slots.Slot, byBody bool) []byte {
	argumentCount, arguments := resp.Contents(frame)
	key, argv := resp.Cut(arguments[oneKeyPrefixSize:])
	b = appendName(resp.AppendHeader(b, '*', argumentCount+1), script.Wrapped, !byBody, false)
	b = AppendGuardKey(append(append(b, "$1\r\n2\r\n"...), key...), resp.Text(key), slot)
	return append(b, argv...)
}

// FindOnlyKey returns the bulk string, with its header, that is the key of frame, an EVALSHA with one key.
func FindOnlyKey(frame []byte) []byte {
	_, arguments := resp.Contents(frame)
	key, _ := resp.Cut(arguments[oneKeyPrefixSize:])
	return key
}

// AppendOneKeyEval appends frame, an EVALSHA of script with one key, as an EVAL of the original body.
func AppendOneKeyEval(b, frame []byte, script *scripts.Script) []byte {
	argumentCount, arguments := resp.Contents(frame)
	b = appendName(resp.AppendHeader(b, '*', argumentCount), &script.Original, false, false)
	return append(append(b, "$1\r\n1\r\n"...), arguments[oneKeyPrefixSize:]...)
}

// appendName appends the first two arguments of a call: the command's name, and code's SHA or body.
func appendName(b []byte, code *scripts.Variant, bySHA, isReadOnly bool) []byte {
	switch {
	case bySHA && isReadOnly:
		return resp.AppendBulk(append(b, "$10\r\nEVALSHA_RO\r\n"...), code.SHA)
	case bySHA:
		return resp.AppendBulk(append(b, "$7\r\nEVALSHA\r\n"...), code.SHA)
	case isReadOnly:
		return resp.AppendBulk(append(b, "$7\r\nEVAL_RO\r\n"...), code.Body)
	}
	return resp.AppendBulk(append(b, "$4\r\nEVAL\r\n"...), code.Body)
}
