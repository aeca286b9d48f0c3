package redisclient

import (
	"bytes"
	"context"

	"github.com/slotwise/slotwise/internal/resp"
)

// ReplyHandler receives the reply to the command at index in a batch, including an error reply. reply is valid only
// during the call. A non-nil result stops the batch.
type ReplyHandler func(index int, reply []byte) error

// Runner runs batches on one server (*Conn) or on a cluster (*Router).
type Runner interface {
	Run(ctx context.Context, batch *Batch, handle ReplyHandler) error
}

// Batch is a pipeline of commands. The zero value is empty.
type Batch struct {
	// Idempotent declares that running any of the commands twice is harmless, which lets a Router resend them.
	Idempotent bool
	// Database is the database in which a Router runs the commands.
	Database int

	commands  []batchCommand
	arguments [][]byte // backing storage for the commands' arguments
}

type batchCommand struct {
	name      string
	key       []byte // for routing only
	arguments [][]byte
}

// Add appends a command whose first argument is key. key and rest are not copied, and must not change until Reset.
func (b *Batch) Add(name string, key []byte, rest ...[]byte) {
	start := len(b.arguments)
	b.arguments = append(append(b.arguments, key), rest...)
	b.commands = append(b.commands, batchCommand{name, key, b.arguments[start:]})
}

// AddCommand appends any command. A Router sends it to the owner of routingKey.
func (b *Batch) AddCommand(routingKey string, command ...string) {
	start := len(b.arguments)
	for _, argument := range command[1:] {
		b.arguments = append(b.arguments, []byte(argument))
	}
	b.commands = append(b.commands, batchCommand{command[0], []byte(routingKey), b.arguments[start:]})
}

// Len returns the number of commands.
func (b *Batch) Len() int { return len(b.commands) }

// Reset removes the commands and releases their arguments.
func (b *Batch) Reset() {
	clear(b.commands)
	clear(b.arguments)
	b.commands, b.arguments = b.commands[:0], b.arguments[:0]
}

// Do runs a single command with the Idempotent and Database settings of b, which must be empty. It returns a copy of
// the reply, or a null reply if there is none. An error reply is also returned as a ServerError.
func (b Batch) Do(ctx context.Context, runner Runner, routingKey string, command ...string) (reply []byte, err error) {
	reply = resp.RESP2.Null()
	b.AddCommand(routingKey, command...)
	err = runner.Run(ctx, &b, func(_ int, frame []byte) error {
		reply = bytes.Clone(frame)
		return ParseError(frame)
	})
	return reply, err
}

// FailOnError is the ReplyHandler for commands whose replies matter only if they are errors.
func FailOnError(_ int, reply []byte) error { return ParseError(reply) }

// ParseStrings returns the text of each element of an array reply.
func ParseStrings(reply []byte) (texts []string) {
	for _, element := range resp.Elements(reply) {
		texts = append(texts, string(resp.Text(element)))
	}
	return texts
}

// ParseScanPage splits a reply to SCAN, SSCAN or HSCAN. Any other reply gives the final cursor, "0".
func ParseScanPage(reply []byte) (cursor string, elements [][]byte) {
	parts := resp.Elements(reply)
	if len(parts) != 2 {
		return "0", nil
	}
	return string(resp.Text(parts[0])), resp.Texts(parts[1])
}
