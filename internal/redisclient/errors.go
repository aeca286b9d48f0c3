package redisclient

import (
	"errors"
	"io"
	"net"
	"slices"
	"strings"

	"github.com/redis/go-redis/v9"

	"github.com/slotwise/slotwise/internal/resp"
)

// ServerError is an error reply, without any arguments that the server quoted.
type ServerError string

func (e ServerError) Error() string { return string(e) }

// RedisError implements redis.Error.
func (ServerError) RedisError() {}

// ParseError returns the ServerError in reply, or nil if reply is not an error.
func ParseError(reply []byte) error {
	if !resp.IsError(reply) {
		return nil
	}
	return Redact(ServerError(resp.Text(reply)))
}

// Redact removes from err the arguments that a server quotes when it does not know a command, because they may
// include a password. It returns any other error, and nil, unchanged.
func Redact(err error) error {
	if err != nil {
		if text, _, quoted := strings.Cut(err.Error(), ", with args beginning with"); quoted {
			return ServerError(text)
		}
	}
	return err
}

// HasCode reports whether err wraps an error reply whose first words are one of codes, such as "BUSY" or
// "ERR unknown command".
func HasCode(err error, codes ...string) bool {
	reply, ok := errors.AsType[redis.Error](err)
	return ok && slices.ContainsFunc(codes, func(code string) bool { return strings.HasPrefix(reply.Error()+" ", code+" ") })
}

// ParseRedirect returns the address in err, if that is a MOVED or ASK reply from the node at senderAddress, and otherwise "".
func ParseRedirect(err error, senderAddress string) string {
	if !HasCode(err, "MOVED", "ASK") {
		return ""
	}
	text := err.Error()
	host, port := splitAddress(text[strings.LastIndexByte(text, ' ')+1:])
	return CompleteAddress(host, port, senderAddress)
}

// IsServerError reports whether err wraps an error reply.
func IsServerError(err error) bool {
	_, ok := errors.AsType[redis.Error](err)
	return ok
}

// isConnectionFailure reports whether err, from go-redis, is the failure of a dial, a read or a write.
func isConnectionFailure(err error) bool {
	_, isNetworkError := errors.AsType[net.Error](err)
	return isNetworkError || errors.Is(err, io.EOF)
}

// IsDenied reports whether err says that the ACL or the server's configuration withholds a command or key, also one
// that a script uses.
func IsDenied(err error) bool {
	return HasCode(err, "NOPERM", "ERR unknown command", "ERR unknown subcommand", "ERR The user executing the script", "ERR ACL failure in script:")
}

// IsDeniedReply is IsDenied for a reply, which need not be an error.
func IsDeniedReply(reply []byte) bool { return IsDenied(ParseError(reply)) }

// IsRejected reports whether err is a permanent rejection of the command, as opposed to a connection failure or a
// transient state of the server.
func IsRejected(err error) bool {
	return HasCode(err, "NOPERM", "ERR") && !IsClientLimit(err)
}

// IsClientLimit reports whether err says that the server has reached its maxclients setting.
func IsClientLimit(err error) bool { return HasCode(err, "ERR max number of clients") }
