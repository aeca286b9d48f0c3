package resp

import (
	"bytes"
	"fmt"
	"slices"
)

// Error texts that servers use for many commands.
const (
	NotIntegerText  = "ERR value is not an integer or out of range"
	SyntaxErrorText = "ERR syntax error"
	// ExecAbortPrefix precedes the cause, without its "ERR ", when a server rejects EXEC itself.
	ExecAbortPrefix = "EXECABORT Transaction discarded because of: "
)

// Common frames. They must not be modified.
var (
	OKReply         = []byte("+OK\r\n")
	QueuedReply     = []byte("+QUEUED\r\n")
	UnexpectedReply = Error("ERR the node's reply has an unexpected shape")

	PingFrame   = Command("PING")
	HelloFrame  = Command("HELLO")
	AskingFrame = Command("ASKING")
	MultiFrame  = Command("MULTI")
	ExecFrame   = Command("EXEC")
)

// Errorf returns an error reply with a formatted text.
func Errorf(format string, args ...any) []byte { return Error(fmt.Sprintf(format, args...)) }

// HasAnyCode reports whether reply is an error whose first word is one of codes.
func HasAnyCode(reply []byte, codes ...string) bool {
	return slices.ContainsFunc(codes, func(code string) bool { return HasCode(reply, code) })
}

// IsAuthFailure reports whether reply rejects the connection's credentials, or their absence.
func IsAuthFailure(reply []byte) bool { return HasAnyCode(reply, "WRONGPASS", "NOAUTH") }

// IsKeyword reports whether arg equals the lower-case keyword, ignoring case.
func IsKeyword(arg []byte, keyword string) bool {
	return len(arg) == len(keyword) && bytes.EqualFold(arg, []byte(keyword))
}

// Quote escapes and truncates untrusted text for use in a message.
func Quote(text []byte) string {
	const limit = 128
	if len(text) > limit {
		return fmt.Sprintf("%q...", text[:limit])
	}
	return fmt.Sprintf("%q", text)
}

// ReplaceField returns a copy of a map reply, in either protocol, in which the value under
// name, if there is one, is the result of replace.
func ReplaceField(reply []byte, name string, replace func(value []byte) []byte) []byte {
	_, frames := Contents(reply)
	out := slices.Clone(reply[:len(reply)-len(frames)])
	for pair := range slices.Chunk(Elements(reply), 2) {
		if string(Text(pair[0])) == name {
			pair[1] = replace(pair[1])
		}
		out = append(append(out, pair[0]...), pair[1]...)
	}
	return out
}
