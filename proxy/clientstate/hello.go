package clientstate

import (
	"bytes"
	"slices"

	"github.com/slotwise/slotwise/internal/resp"
)

// Hello is a parsed HELLO command.
type Hello struct {
	Protocol resp.Protocol
	// Credentials holds the user and password of the AUTH option, or is nil.
	Credentials [][]byte
	name        []byte
}

// ParseHello parses args, or returns the server's error reply. current is the protocol if args names none.
func ParseHello(args [][]byte, current resp.Protocol) (hello Hello, errorReply []byte) {
	if hello.Protocol = current; len(args) == 1 {
		return hello, nil
	}
	version, ok := resp.ParseInt(args[1])
	if !ok {
		return hello, resp.Error("ERR Protocol version is not an integer or out of range")
	}
	if version != 2 && version != 3 {
		return hello, resp.Error("NOPROTO unsupported protocol version")
	}
	hello.Protocol = resp.Protocol(version)
	for rest := args[2:]; len(rest) > 0; {
		switch {
		case resp.IsKeyword(rest[0], "auth") && len(rest) >= 3:
			hello.Credentials, rest = rest[1:3], rest[3:]
		case resp.IsKeyword(rest[0], "setname") && len(rest) >= 2:
			if hello.name, rest = rest[1], rest[2:]; !isPrintableWord(hello.name) {
				return hello, resp.Error(invalidNameText)
			}
		default:
			return hello, resp.Errorf("ERR Syntax error in HELLO option '%.128s'", rest[0])
		}
	}
	return hello, nil
}

// ApplyHello applies the SETNAME option of a successful HELLO.
func (a *Attributes) ApplyHello(hello Hello) {
	if hello.name != nil {
		a.name = string(hello.name)
	}
}

// FormatReply converts a node's reply to HELLO into that of a standalone server to the client with the given ID.
func (h Hello) FormatReply(nodeReply []byte, clientID int64) []byte {
	fields := resp.Elements(nodeReply)
	reply := h.Protocol.AppendMap(nil, len(fields)/2)
	for pair := range slices.Chunk(fields, 2) {
		value := pair[1]
		switch string(resp.Text(pair[0])) {
		case "proto":
			value = resp.Integer(int64(h.Protocol))
		case "id":
			value = resp.Integer(clientID)
		case "mode":
			value = resp.Bulk("standalone")
		case "role":
			value = resp.Bulk("master")
		case "modules":
			var modules [][]byte
			for _, module := range resp.Elements(value) {
				count, frames := resp.Contents(module)
				modules = append(modules, append(h.Protocol.AppendMap(nil, count/2), frames...))
			}
			value = resp.Array(modules...)
		}
		reply = append(append(reply, pair[0]...), value...)
	}
	return reply
}

var pongReply = []byte("+PONG\r\n")

// FormatPong returns the reply to a PING with args. isSubscribed says that the connection is in RESP2's subscribed mode.
func FormatPong(args [][]byte, isSubscribed bool) []byte {
	switch {
	case len(args) > 2:
		return resp.Error("ERR wrong number of arguments for 'ping' command")
	case isSubscribed:
		return resp.AppendArgs(nil, [][]byte{[]byte("pong"), bytes.Join(args[1:], nil)})
	case len(args) == 2:
		return resp.AppendBulk(nil, args[1])
	}
	return pongReply
}
